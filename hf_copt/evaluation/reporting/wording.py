"""A summary and a calibration in words, for the terminal and the report."""

from collections.abc import Mapping, Sequence
from typing import Any

from hf_copt.evaluation.reporting.statistics import Estimate

COLUMNS = ("Method", "Accuracy %", "vs always think", "Tokens", "Saved %", "Seconds", "Accepted %", "Incomplete")
GATE_NAMES = {"kappa": "CopT's kappa_a", "logprob": "draft log-prob", "agreement": "two drafts agree"}
KEY = "Tokens and seconds are means per prompt, rejected drafts included. Brackets hold 95% intervals."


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
    ]


def gate_cells(summary: Mapping[str, Any]) -> list[list[str]]:
    areas = {summary["gate"] if gate == "copt" else gate: area for gate, area in summary["gates"]["auc"].items()}
    return [[GATE_NAMES.get(gate, gate), interval(area, ".2f", 1)] for gate, area in areas.items()]


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def summary_text(summary: Mapping[str, Any]) -> str:
    settings, gates = summary["settings"], summary["gates"]
    lines = [
        f"{settings['model']} on {settings['prompts']} prompts of {summary['source']}, grader {settings['grader']}",
        "",
        *([*_aligned([COLUMNS, *map(method_cells, summary["methods"])]), KEY, ""] if summary["methods"] else []),
        f"AUC for spotting a wrong draft ({gates['wrong']} of {gates['drafts']} are wrong; 0.5 is chance)",
        *_aligned(gate_cells(summary)),
    ]
    return "\n".join(lines + _noted(summary["notes"]))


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
        f"{measure}, points": f"{interval(expected['accuracy_difference'], '+.1f')} against always thinking",
    }
    lines = [f"{name + ':':<{max(map(len, rows)) + 2}}{text}" for name, text in rows.items()]
    for name, compared in (("gate", calibration["gates_compared"]), ("tau_r", calibration["tau_r_compared"])):
        if len(compared) > 1:
            entries = [{"method": "copt", "label": f"{name}={entry[name]}", **entry} for entry in compared]
            lines += ["", *_aligned([COLUMNS, *map(method_cells, entries)])]
    return "\n".join([*lines, "", calibration["conclusion"], *_noted(calibration["notes"])])


def _noted(notes: Sequence[str]) -> list[str]:
    return ["", *(f"Note: {note}" for note in notes)] if notes else []
