"""The report's plots, as SVG that needs no script, font or style sheet from elsewhere."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from hf_copt.core.gates import GATES as BUILT_IN_GATES
from hf_copt.evaluation.measures.statistics import Flags, Numbers

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = {
    "never": "#777777",
    "always": "#000000",
    "budget": "#009e73",
    "copt": "#0072b2",
    "agreement": "#cc79a7",
    "logprob": "#e69f00",
    "kappa": "#d55e00",
    "entropy": "#56b4e9",
    "self_check": "#882255",
    "mixed": "#332288",
    "early_exit": "#999933",
    "whole_draft": "#44aa99",
    "calibrated": "#cc3311",
}
GATES = ("copt", *BUILT_IN_GATES)  # Those with a threshold, which are drawn as lines.
RIGHT, WRONG = "#0072b2", "#d55e00"
DASHES = ("none", "7 3", "2 3", "9 3 2 3")
LEFT, TOP, BOTTOM = 58, 16, 48
RIGHT_MARGIN, LINE = 24, 22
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

    def svg(self, x_label: str, y_label: str, marks: Sequence[str]) -> str:
        right, bottom = LEFT + self.width, TOP + self.height
        size = f"{right + RIGHT_MARGIN} {bottom + BOTTOM + LINE * math.ceil(self.entries / 2) + 6}"
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {size}" font-family="sans-serif" font-size="13" '
            f'role="img" aria-label="{escape(y_label)} against {escape(x_label)}">',
            '<rect width="100%" height="100%" fill="#fff"/>',
        ]
        for tick in self.y_ticks:
            parts.append(f'<path d="M{LEFT} {self.y(tick)}H{right}" stroke="#e4e4e4"/>')
            parts.append(_text(LEFT - 7, self.y(tick) + 4, f"{tick:g}", "end"))
        for tick, label in zip(self.x_ticks, self.x_labels or [f"{tick:g}" for tick in self.x_ticks], strict=True):
            parts.append(f'<path d="M{self.x(tick)} {TOP}V{bottom}" stroke="#e4e4e4"/>')
            parts.append(_text(self.x(tick), bottom + 18, label, "middle"))
        parts.append(_text(LEFT + self.width / 2, bottom + 40, x_label, "middle"))
        parts.append(f'<g transform="rotate(-90)">{_text(-TOP - self.height / 2, 15, y_label, "middle")}</g>')
        return "\n".join([*parts, *marks, "</svg>\n"])


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="#222">{escape(text)}</text>'


def _dot(x: float, y: float, method: str, tip: str) -> str:
    radius = 4 if method in GATES else 6
    return f'<circle cx="{x}" cy="{y}" r="{radius}" fill="{COLOURS[method]}"><title>{escape(tip)}</title></circle>'


def accuracy_plot(summary: Mapping[str, Any]) -> str:
    """Accuracy against tokens: a line for each gate with a threshold, and a dot for each row of the table."""
    methods, curves = summary["methods"], summary["curves"]
    points = [point for curve in curves for point in curve["points"]]
    tokens = [entry["tokens"] for entry in (*methods, *points)]
    shares = [point["accuracy"] for point in points] + [e["accuracy"][end] for e in methods for end in ("low", "high")]
    entries = len(curves) + sum(entry["method"] not in GATES for entry in methods)
    axes = Axes(ticks(0, max(tokens)), ticks(100 * min(shares), 100 * max(shares)), 420, 280, entries)
    marks: list[str] = []
    places = axes.legend()
    for number, curve in enumerate(curves):
        dashes = DASHES[number % len(DASHES)] if curve["method"] == "copt" else "none"
        style = f'fill="none" stroke="{COLOURS[curve["method"]]}" stroke-width="2" stroke-dasharray="{dashes}"'
        line = " ".join(f"{axes.x(point['tokens'])},{axes.y(100 * point['accuracy'])}" for point in curve["points"])
        left, row = next(places)
        marks += [f'<polyline points="{line}" {style}/>', f'<path d="M{left} {row}h24" {style}/>']
        marks.append(_text(left + 32, row + 4, curve["label"]))
    # A gate's last dot falls on that of never thinking, which must stay on top.
    for entry in sorted(methods, key=lambda entry: entry["method"] not in GATES):
        method, accuracy, x = entry["method"], entry["accuracy"], axes.x(entry["tokens"])
        if method not in GATES:
            low, high, (left, row) = axes.y(100 * accuracy["low"]), axes.y(100 * accuracy["high"]), next(places)
            marks.append(f'<path d="M{x} {low}V{high}" stroke="{COLOURS[method]}"/>')
            marks += [_dot(left + 12, row, method, entry["label"]), _text(left + 32, row + 4, entry["label"])]
        tip = f"{entry['label']}: {accuracy['value']:.1%}, {entry['tokens']:.1f} tokens"
        marks.append(_dot(x, axes.y(100 * accuracy["value"]), method, tip))
    measure = "Accuracy" if summary["settings"]["standard"] == "answers" else "Agreement with thinking"
    return axes.svg("Tokens per prompt, rejected drafts included", f"{measure}, %", marks)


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
    return axes.svg(f"{label}, by rank", "Share of the group, %", marks)
