"""A summary and a calibration in words, for the terminal and the report."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from hf_copt.evaluation.reporting.outcomes import WAITS
from hf_copt.evaluation.reporting.statistics import Estimate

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
TIME_COLUMNS = ("Method", "Reply, median", "95th", "First token, median", "95th")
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
        f"{entry['seconds']:.3f}",
        "-" if entry["accepted"] is None else f"{100 * entry['accepted']:.0f}",
        str(entry["incomplete"]),
        str(entry["unreadable"]),
    ]


def time_cells(methods: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """The text under `TIME_COLUMNS`, for each method whose waits are known."""
    known = (entry for entry in methods if entry["reply_seconds"])
    return [[e["label"], *(f"{value:.3f}" for wait in WAITS for value in e[wait].values())] for e in known]


def time_key(run: Mapping[str, Any]) -> str:
    """How the waits were taken."""
    hardware = run.get("hardware", {})
    return (
        f"Wall-clock seconds on {hardware.get('device')}, from the start of a batch of up to "
        f"{hardware.get('batch_size')} to a reply's end, and to the first token of its answer. A draft is seen once "
        "it is accepted, and thinking is not seen. A gate's times are added up from separate calls, and include the "
        "passes of all the gates that were scored. For one user's wait, pass --batch-size 1, and one gate as --gates."
    )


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
    if times := time_cells(summary["methods"]):
        lines += ["", *_aligned([TIME_COLUMNS, *times]), _wrapped(time_key(summary))]
    lines += ["", f"AUC for spotting a wrong draft ({gates['wrong']} of {gates['drafts']} are wrong; 0.5 is chance)"]
    lines += _aligned(gate_cells(summary))
    for group in summary["groups"]:
        rows = [COLUMNS, *map(method_cells, group["methods"])] if group["methods"] else gate_cells({**summary, **group})
        lines += ["", group_title(group), *_aligned(rows)]
    advice = [conclusion["headline"], *conclusion["findings"], conclusion["action"], f"  {conclusion['command']}"]
    return "\n".join([*lines, *_noted(summary["notes"]), "", *advice])


def calibration_text(calibration: Mapping[str, Any]) -> str:
    chosen = ", ".join(f"{name} = {calibration[name]}" for name in ("gate", "tau_a", "tau_r") if name in calibration)
    if "think_share" in calibration:
        return "\n".join([f"Chosen: {chosen}", "", calibration["conclusion"], *_noted(calibration["notes"])])
    risk, expected = calibration["risk"], calibration["expected"]
    measure = "Accuracy" if calibration["settings"]["standard"] == "answers" else "Agreement"
    rows = {
        "Chosen": chosen,
        "Risk": f"at most {risk['upper_bound']:.2%} with {100 * risk['confidence']:g}% confidence (limit "
        f"{100 * risk['max_risk']:g}%)",
        "Drafts accepted": f"{expected['accepted']:.0%} of {risk['prompts']}; thinking overturns {risk['overturned']}",
        "Tokens a prompt": f"{expected['tokens']:.1f}, against {expected['always_tokens']:.1f} for always thinking",
        "Tokens saved, %": interval(expected["token_saving"]),
        "Seconds a prompt": f"{expected['seconds']:.3f}, against {expected['always_seconds']:.3f} (an estimate)",
        **{
            title: "median {:.3f} and 95th percentile {:.3f}, against {:.3f} and {:.3f}".format(
                *own.values(), *other.values()
            )
            for title, wait in zip(("Reply, seconds", "First token, seconds"), WAITS, strict=True)
            if (own := expected[wait]) and (other := expected[f"always_{wait}"])
        },
        f"{measure}, points": f"{interval(expected['accuracy_difference'], '+.1f')} against always thinking",
    }
    lines = [f"{name + ':':<{max(map(len, rows)) + 2}}{text}" for name, text in rows.items()]
    for name, compared in (("gate", calibration["gates_compared"]), ("tau_r", calibration["tau_r_compared"])):
        if len(compared) > 1:
            entries = [{"method": "copt", "label": f"{name}={entry[name]}", **entry} for entry in compared]
            lines += ["", *_aligned([COLUMNS, *map(method_cells, entries)])]
    if expected["reply_seconds"]:
        lines += ["", _wrapped(time_key(calibration))]
    return "\n".join([*lines, "", calibration["conclusion"], *_noted(calibration["notes"])])


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False)


def _noted(notes: Sequence[str]) -> list[str]:
    return ["", *(f"Note: {note}" for note in notes)] if notes else []
