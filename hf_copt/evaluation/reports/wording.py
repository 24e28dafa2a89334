"""A summary and a calibration in words, for the terminal and the report."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from hf_copt.evaluation.measures.statistics import Estimate

COLUMNS = (
    "Method",
    "Accuracy %",
    "vs always think",
    "Tokens",
    "Saved %",
    "Seconds",
    "Accepted %",
    "Incomplete",
    "Unread",
)
WAIT_COLUMNS = ("Method", "Tokens", "Steps", "Seconds", "First token", "Hedged: tokens", "steps", "seconds")
GATE_NAMES = {"kappa": "CopT's kappa_a", "logprob": "draft log-prob", "agreement": "two drafts agree"}
KEY = "Tokens and seconds are means per prompt, rejected drafts included. Brackets hold 95% intervals."
UNREAD_KEY = "Unread: replies from which the grader could read no answer. They count as wrong."


def interval(estimate: Estimate | None, style: str = ".1f", scale: int = 100) -> str:
    if estimate is None:
        return "none (it takes both right and wrong drafts)"
    value, low, high = (format(scale * part, style) for part in (estimate["value"], estimate["low"], estimate["high"]))
    return f"{value} [{low}, {high}]"


def method_cells(entry: Mapping[str, Any]) -> list[str]:
    """One method's text under each of `COLUMNS`."""
    baseline = entry["method"] == "always"
    return [
        entry["label"],
        interval(entry["accuracy"]),
        "-" if baseline else interval(entry["accuracy_difference"], "+.1f"),
        f"{entry['tokens']:.1f}",
        "-" if baseline else f"{round(100 * entry['token_saving']['value'])}",
        "-" if entry["seconds"] is None else f"{entry['seconds']:.3f}",
        "-" if entry["accepted"] is None else f"{100 * entry['accepted']:.0f}",
        str(entry["incomplete"]),
        str(entry["unreadable"]),
    ]


def wait_cells(entry: Mapping[str, Any]) -> list[str]:
    """One method's text under each of `WAIT_COLUMNS`."""

    def cells(costs: Mapping[str, Any]) -> list[str]:
        return [f"{costs['tokens']:.0f}", _spread(costs["steps"], ".0f"), _spread(costs["reply_seconds"], ".2f")]

    hedged = cells(entry["hedged"]) if entry.get("hedged") else ["-"] * 3
    return [entry["label"], *cells(entry), _spread(entry["first_token_seconds"], ".2f"), *hedged]


def _spread(wait: Mapping[str, float] | None, style: str) -> str:
    return "-" if wait is None else f"{wait['mean']:{style}} / {wait['p95']:{style}}"


def wait_key(run: Mapping[str, Any]) -> str:
    """How the waits were taken."""
    key = "Waits are the mean / the 95th percentile. Tokens include side passes, and those that a hedge drops."
    if not (hardware := run.get("hardware")):
        return key
    return (
        f"{key} Seconds are wall-clock on {hardware['device']}, from the start of a batch of up to "
        f"{hardware['batch_size']} to a reply's end, and to the first token that is shown. They are added up from "
        "separate calls, include the passes of all the gates that were scored, and take a hedge's second row to be "
        "free. For one user's wait, pass --batch-size 1, and one gate as --gates."
    )


def options_text(options: Mapping[str, Any]) -> str:
    """What a calibration chose."""
    names = ("gate", "tau_a", "tau_r", "early_exit", "give_up", "draft_max_new_tokens")
    shown = names if options.get("draft", True) else ("draft", "early_exit")
    return ", ".join(f"{name} = {options[name]}" for name in shown if options.get(name) is not None)


def change(saved: float, measure: str) -> str:
    """A saving, as "12% fewer tokens" or "3% more time"."""
    less, noun = {"tokens": ("fewer", "tokens"), "seconds": ("less", "time")}[measure]
    return f"{abs(saved):.0%} {less if saved > 0 else 'more'} {noun}"


def grader_name(settings: Mapping[str, Any]) -> str:
    return "judge (model-graded)" if settings["grader"] == "judge" else str(settings["grader"])


def group_title(group: Mapping[str, Any]) -> str:
    return f"{group['column']} = {' '.join(group['value'].split())[:80]} ({group['prompts']} prompts)"


def gate_areas(summary: Mapping[str, Any]) -> dict[str, Any]:
    return {summary["gate"] if gate == "copt" else gate: area for gate, area in summary["gates"]["auc"].items()}


def gate_cells(summary: Mapping[str, Any]) -> list[list[str]]:
    return [[GATE_NAMES.get(gate, gate), interval(area, ".2f", 1)] for gate, area in gate_areas(summary).items()]


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def summary_text(summary: Mapping[str, Any]) -> str:
    settings, gates, conclusion = summary["settings"], summary["gates"], summary["conclusion"]
    lines = [
        f"{settings['model']} on {settings['prompts']} prompts of {summary['source']}, grader {grader_name(settings)}"
    ]
    if summary["methods"]:
        lines += ["", *_aligned([COLUMNS, *map(method_cells, summary["methods"])]), KEY, UNREAD_KEY]
        lines += ["", *_aligned([WAIT_COLUMNS, *map(wait_cells, summary["methods"])]), _wrapped(wait_key(summary))]
    if gates["drafts"]:
        title = f"AUC for spotting a wrong draft ({gates['wrong']} of {gates['drafts']} are wrong; 0.5 is chance)"
        lines += ["", title, *_aligned(gate_cells(summary))]
    for group in summary["groups"]:
        rows = [COLUMNS, *map(method_cells, group["methods"])] if group["methods"] else gate_cells({**summary, **group})
        lines += ["", group_title(group), *_aligned(rows)]
    advice = [conclusion["headline"], *conclusion["findings"], conclusion["action"], f"  {conclusion['command']}"]
    return "\n".join([*lines, *_noted(summary["notes"]), "", *advice])


def calibration_text(calibration: Mapping[str, Any]) -> str:
    chosen = options_text(calibration)
    if "think_share" in calibration:
        return "\n".join([f"Chosen: {chosen}", "", calibration["conclusion"], *_noted(calibration["notes"])])
    risk, expected = calibration["risk"], calibration["expected"]
    measure = "Accuracy" if calibration["settings"]["standard"] == "answers" else "Agreement"
    rows = {
        "Chosen": chosen,
        "Risk": f"at most {risk['upper_bound']:.2%} with {100 * risk['confidence']:g}% confidence (limit "
        f"{100 * risk['max_risk']:g}%)",
        "Drafts accepted": f"{expected['accepted']:.0%} of {risk['prompts']}; answers lost: {risk['overturned']}",
        "Tokens saved, %": interval(expected["token_saving"]),
        f"{measure}, points": f"{interval(expected['accuracy_difference'], '+.1f')} against always thinking",
    }
    lines = [f"{name + ':':<{max(map(len, rows)) + 2}}{text}" for name, text in rows.items()]
    for name, compared in (("gate", calibration["gates_compared"]), ("tau_r", calibration["tau_r_compared"])):
        if len(compared) > 1:
            entries = [{"method": "copt", "label": f"{name}={entry[name]}", **entry} for entry in compared]
            lines += ["", *_aligned([COLUMNS, *map(method_cells, entries)])]
    always = {name.removeprefix("always_"): value for name, value in expected.items() if name.startswith("always_")}
    waits = map(wait_cells, [{"label": "always think", **always}, {"label": "calibrated", **expected}])
    lines += ["", *_aligned([WAIT_COLUMNS, *waits]), _wrapped(wait_key(calibration))]
    return "\n".join([*lines, "", calibration["conclusion"], *_noted(calibration["notes"])])


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False)


def _noted(notes: Sequence[str]) -> list[str]:
    return ["", *(f"Note: {note}" for note in notes)] if notes else []
