"""The report's plots, as SVG that needs no script, font or style sheet from elsewhere."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from hf_copt.common.terminal import printable
from hf_copt.core.gates import GATES as BUILT_IN_GATES
from hf_copt.core.presets import short_name
from hf_copt.evaluation.measures.statistics import Flags, Numbers

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = {
    "never": "#8a8a8a",
    "always": "currentColor",
    "budget": "#009e73",
    "copt": "#1a85d0",
    "agreement": "#cc79a7",
    "logprob": "#e69f00",
    "kappa": "#d55e00",
    "entropy": "#56b4e9",
    "self_check": "#882255",
    "mixed": "#332288",
    "early_exit": "#999933",
    "calibrated": "#e0452b",
    "random": "#8a8a8a",
}
GATES = ("copt", *BUILT_IN_GATES)  # Those with a threshold, which are drawn as lines.
RIGHT, WRONG = "#0072b2", "#d55e00"
DASHES = ("none", "7 3", "2 3", "9 3 2 3")
# A picture keeps its own background, so it can be read even where the page's theme is not the system's.
DARK_THEME = "@media (prefers-color-scheme: dark) { svg { color: #e6edf3 } .paper { fill: #0d1117 } }"
LEFT, TOP, BOTTOM = 58, 36, 48
RIGHT_MARGIN, LINE = 24, 22
GRID = 'stroke="currentColor" stroke-opacity="0.13"'
BINS = 12
QUARTILES = (0, 0.25, 0.5, 0.75, 1)


def ticks(low: float, high: float) -> list[float]:
    """About six round values that enclose `low` and `high`."""
    span = high - low or abs(high) or 1.0
    power = 10.0 ** math.floor(math.log10(span / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 6)
    first = math.floor(low / step + 1e-9)
    return [round(at * step, 12) for at in range(first, max(first + 1, math.ceil(high / step - 1e-9)) + 1)]


@dataclass
class Axes:
    """A drawing area of `width` by `height` pixels, with a legend of so many `entries` below it."""

    x_ticks: Sequence[float]
    y_ticks: Sequence[float]
    width: int
    height: int
    entries: int
    x_labels: Sequence[str] = ()

    def x(self, value: float) -> float:
        return round(LEFT + self.width * (value - self.x_ticks[0]) / (self.x_ticks[-1] - self.x_ticks[0]), 1)

    def y(self, value: float) -> float:
        return round(TOP + self.height * (self.y_ticks[-1] - value) / (self.y_ticks[-1] - self.y_ticks[0]), 1)

    def legend(self) -> Iterator[tuple[float, float]]:
        """The left end of each entry, in two columns."""
        for entry in range(self.entries):
            yield 20 + (LEFT + self.width) / 2 * (entry % 2), TOP + self.height + BOTTOM + 14 + LINE * (entry // 2)

    def svg(self, title: str, x_label: str, y_label: str, marks: Sequence[str]) -> str:
        right, bottom = LEFT + self.width, TOP + self.height
        size = f"{right + RIGHT_MARGIN} {bottom + BOTTOM + LINE * math.ceil(self.entries / 2) + 6}"
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {size}" font-family="sans-serif" font-size="13" '
            f'color="#222" role="img" aria-label="{escape(y_label)} against {escape(x_label)}">',
            '<rect class="paper" width="100%" height="100%" rx="6" fill="#fff"/>',
            f'<g font-weight="bold">{_text(LEFT, 22, title)}</g>',
        ]
        for tick in self.y_ticks:
            parts.append(f'<path d="M{LEFT} {self.y(tick)}H{right}" {GRID}/>')
            parts.append(_text(LEFT - 7, self.y(tick) + 4, f"{tick:g}", "end"))
        for tick, label in zip(self.x_ticks, self.x_labels or [f"{tick:g}" for tick in self.x_ticks], strict=True):
            parts.append(f'<path d="M{self.x(tick)} {TOP}V{bottom}" {GRID}/>')
            parts.append(_text(self.x(tick), bottom + 18, label, "middle"))
        parts.append(_text(LEFT + self.width / 2, bottom + 40, x_label, "middle"))
        parts.append(f'<g transform="rotate(-90)">{_text(-TOP - self.height / 2, 15, y_label, "middle")}</g>')
        return "\n".join([*parts, *marks, "</svg>\n"])


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="currentColor">{escape(text)}</text>'


@dataclass(frozen=True)
class Line:
    """Its `points` are pairs of a cost and an accuracy."""

    method: str
    label: str
    points: Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Dot:
    """A row of the table. One that is `named` has an entry in the legend, and a bar for its accuracy's interval."""

    row: Mapping[str, Any]
    cost: float
    named: bool


def token_plot(summary: Mapping[str, Any]) -> str:
    """Accuracy against tokens: a line for each gate and one for a random choice, and a dot for each method."""
    lines = [
        Line(curve["method"], curve["label"], [(point["tokens"], point["accuracy"]) for point in curve["points"]])
        for curve in summary["curves"]
    ]
    dots = [Dot(row, row["tokens"], row["method"] not in GATES) for row in summary["methods"]]
    lines += _random_line(summary, lambda row: row["tokens"])
    return _accuracy_plot(summary, "Tokens per prompt, rejected drafts included", lines, dots)


def wait_plot(summary: Mapping[str, Any]) -> str:
    """Accuracy against the steps waited: CopT as it was set and at other thresholds, and the methods with no gate."""

    def steps(row: Mapping[str, Any]) -> float:
        return float((row["hedged"] if row["hedges"] else row)["steps"]["mean"])

    def label(entry: Mapping[str, Any], suffix: str = "") -> str:
        return f"{entry['label']}{suffix}{', hedged' * entry['hedges']}"

    lines = [
        Line("copt", label(curve, " at any tau_a"), [(point["steps"], point["accuracy"]) for point in curve["points"]])
        for curve in summary["curves"]
        if curve["method"] == "copt"
    ]
    # Of each sweep, only the row in force gets a dot.
    in_force = {
        "copt": ("tau_a", summary["random"] and summary["random"]["tau_a"]),
        "early_exit": ("early_exit", summary.get("in_force", {}).get("early_exit")),
    }
    rows = [row for row in summary["methods"] if row["method"] in ("never", "always", "budget", "calibrated")]
    for method, (option, value) in in_force.items():
        rows += [row for row in summary["methods"] if row["method"] == method and row[option] == value]
    dots = [Dot({**row, "label": label(row)}, steps(row), True) for row in rows]
    lines += _random_line(summary, steps)
    return _accuracy_plot(summary, "Waiting: passes of the model per prompt (further left is quicker)", lines, dots)


def standalone(plot: str) -> str:
    """A plot as a file of its own, which has a size and follows the reader's light or dark theme."""
    head, _, body = plot.partition(">")
    return f'{head} width="720">\n<style>{DARK_THEME}</style>{body}'


def _random_line(summary: Mapping[str, Any], cost: Callable[[Mapping[str, Any]], float]) -> list[Line]:
    """From the drafts alone to always thinking, if the run has drafts."""
    if not summary["random"]:
        return []
    ends = summary["random"]["drafts"], next(row for row in summary["methods"] if row["method"] == "always")
    return [Line("random", "random choice: draft or think", [(cost(row), row["accuracy"]["value"]) for row in ends])]


def _accuracy_plot(summary: Mapping[str, Any], x_label: str, lines: Sequence[Line], dots: Sequence[Dot]) -> str:
    points = [point for line in lines for point in line.points]
    points += [(dot.cost, dot.row["accuracy"][end]) for dot in dots for end in ("low", "high")]
    costs, shares = zip(*points, strict=True)
    entries = len(lines) + sum(dot.named for dot in dots)
    axes = Axes(ticks(0, max(costs)), ticks(100 * min(shares), 100 * max(shares)), 560, 280, entries)
    marks: list[str] = []
    places = axes.legend()
    for number, line in enumerate(lines):
        dashes = {"copt": DASHES[number % len(DASHES)], "random": "4 4"}.get(line.method, "none")
        style = f'fill="none" stroke="{COLOURS[line.method]}" stroke-width="2" stroke-dasharray="{dashes}"'
        path = " ".join(f"{axes.x(cost)},{axes.y(100 * share)}" for cost, share in line.points)
        left, top = next(places)
        marks += [f'<polyline points="{path}" {style}/>', f'<path d="M{left} {top}h24" {style}/>']
        marks.append(_text(left + 32, top + 4, line.label))
    # A gate's last dot falls on that of never thinking, which must stay on top. Others often fall on that of always
    # thinking, which is therefore larger.
    for dot in sorted(dots, key=lambda dot: dot.named):
        label, accuracy, colour = dot.row["label"], dot.row["accuracy"], COLOURS[dot.row["method"]]
        x, y = axes.x(dot.cost), axes.y(100 * accuracy["value"])
        if dot.named:
            low, high, (left, top) = axes.y(100 * accuracy["low"]), axes.y(100 * accuracy["high"]), next(places)
            marks.append(f'<path d="M{x} {low}V{high}" stroke="{colour}"/>')
            marks += [_dot(left + 12, top, 6, colour, label), _text(left + 32, top + 4, label)]
        radius = 9 if dot.row["method"] == "always" else 6 if dot.named else 4
        marks.append(_dot(x, y, radius, colour, f"{label}: {accuracy['value']:.1%} at {dot.cost:.1f}"))
    settings = summary["settings"]
    title = f"{printable(short_name(settings['model']))[:40]}, {settings['prompts']} prompts"
    measure = "Accuracy" if settings["standard"] == "answers" else "Agreement with thinking"
    return axes.svg(title, x_label, f"{measure}, % (bars: 95% intervals)", marks)


def _dot(x: float, y: float, radius: int, colour: str, tip: str) -> str:
    return f'<circle cx="{x}" cy="{y}" r="{radius}" fill="{colour}"><title>{escape(tip)}</title></circle>'


def score_plot(scores: Numbers, correct: Flags, label: str) -> str | None:
    """Histograms of a score for right and for wrong drafts, or `None` if no draft has one.

    Scores span orders of magnitude, and some gates' go below zero, so the axis is their rank.
    """
    known = np.isfinite(scores)
    if not known.any():
        return None
    ordered, edges = np.sort(scores[known]), np.linspace(0, 1, BINS + 1)
    ranks = (np.searchsorted(ordered, scores) + 0.5) / len(ordered)
    groups = {"right": (known & correct, RIGHT), "wrong": (known & ~correct, WRONG)}
    heights = {
        name: 100 * np.histogram(ranks[rows], edges)[0] / max(1, rows.sum()) for name, (rows, _) in groups.items()
    }
    labels = [f"{score:.2g}" for score in np.quantile(ordered, QUARTILES, method="lower")]
    axes = Axes(QUARTILES, ticks(0, max(float(bars.max()) for bars in heights.values())), 320, 180, 2, labels)
    marks, width = [], round(axes.width / BINS / 2 - 0.5, 1)
    for side, (name, (rows, colour)) in enumerate(groups.items()):
        for edge, height in zip(edges, heights[name], strict=False):
            corner = f"{axes.x(edge) + side * width:.1f} {axes.y(0)}"
            marks.append(f'<path d="M{corner}V{axes.y(height)}h{width}V{axes.y(0)}z" fill="{colour}"/>')
        left, row = list(axes.legend())[side]
        marks.append(f'<rect x="{left + LEFT}" y="{row - 7}" width="12" height="12" fill="{colour}"/>')
        marks.append(_text(left + LEFT + 17, row + 4, f"{name} ({rows.sum()})"))
    return axes.svg(label, "Score, spaced by rank", "Share of the group, %", marks)
