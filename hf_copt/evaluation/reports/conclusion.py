"""What a run shows, in a few sentences, and the command that acts on it."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_copt.evaluation.calibration.choosing import DEFAULT_CONFIDENCE, DEFAULT_MAX_RISK, NoThreshold, choose_by_risk
from hf_copt.evaluation.measures.outcomes import Outcomes, Table
from hf_copt.evaluation.measures.statistics import allowed_events, fewest_trials, paired_difference
from hf_copt.evaluation.measures.summary import Method, measure
from hf_copt.evaluation.reports import wording
from hf_copt.evaluation.runs.policy import Policy

RISKS = (DEFAULT_MAX_RISK, 0.05, 0.1)
# A bound that lets fewer drafts be overturned is too strict to show what CopT can do.
USEFUL_ALLOWANCE = 3
SUGGESTED_SHARE = "0.3"


def conclude(table: Table, run: Mapping[str, Any], folder: Path) -> tuple[dict[str, Any], list[Method]]:
    """The `headline`, more `findings` and the `command`; and the table's row for the setting that they recommend."""
    settings, count = run["settings"], run["settings"]["prompts"]

    def against(method: Policy | Outcomes) -> str:
        return _against(measure(table, method), measure(table, table.always), settings["standard"])

    findings = [f"As it is set now ({wording.options_text(table.policy.chosen())}), CopT {against(table.policy)}."]
    if "whole draft" in table.attempts:
        gain = paired_difference(table.copt(table.policy).correct, table.judged_whole().correct)
        findings.append(f"Against judging whole drafts, judge_after gives {wording.interval(gain, '+.1f')} points.")
    if "never" in settings["methods"]:
        findings.append(f"Never thinking {against(table.attempts['never'])}.")
    # The risk follows from the number of prompts alone. Picking it by its result would void the bound.
    allowed = {risk: allowed_events(count, risk, DEFAULT_CONFIDENCE) for risk in RISKS}
    risk = next((risk for risk in RISKS if allowed[risk] >= USEFUL_ALLOWANCE), RISKS[-1])
    if allowed[risk] < 0:
        needed = fewest_trials(risk, DEFAULT_CONFIDENCE)
        headline = f"Too few prompts to tell whether CopT pays: a safe threshold takes {needed} or more, not {count}."
        return _by_share(headline, findings, folder), []
    try:
        policy, best = choose_by_risk(table, run, settings["copt"].get("gate"), risk, DEFAULT_CONFIDENCE, "tokens")
    except NoThreshold as error:
        return _by_share(f"No threshold keeps the risk within {risk:.0%}.", [error.cause, *findings], folder), []
    options = wording.options_text(policy.chosen())
    findings.insert(0, f"Calibrated to a risk of {risk:.0%} ({options}), CopT {against(policy)}.")
    gate = ["--gate", policy.gate] if "gate" in settings["copt"] else []
    command = _command(folder, *gate, "--max-risk", f"{risk:g}")
    action = "To save the calibration, for --preset:" if best["pays"] else "To save the calibration all the same:"
    conclusion = {"headline": best["conclusion"], "findings": findings, "action": action, "command": command}
    return conclusion, [("calibrated", f"calibrated to {risk:.0%} risk", policy.chosen(), policy)]


def conclude_drafts(summary: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The same for a run in which nothing thought."""
    areas = {gate: area for gate, area in wording.gate_areas(summary).items() if area is not None}
    if not areas:
        return _by_share("The gates cannot be compared, as that takes both right and wrong drafts.", [], folder)
    best = max(areas, key=lambda gate: areas[gate]["value"])
    headline = (
        f"The gate {best} spots wrong drafts best here, with an AUC of {wording.interval(areas[best], '.2f', 1)}."
    )
    findings = ["That may be chance. Add prompts."] if areas[best]["low"] <= 0.5 else []
    return _by_share(headline, findings, folder, *(["--gate", best] if best != summary["gate"] else []))


def _by_share(headline: str, findings: list[str], folder: Path, *flags: str) -> dict[str, Any]:
    action = f"To think on the most doubtful {float(SUGGESTED_SHARE):.0%} of the prompts, with no bound on the risk:"
    command = _command(folder, *flags, "--think-share", SUGGESTED_SHARE)
    return {"headline": headline, "findings": findings, "action": action, "command": command}


def _command(folder: Path, *flags: str) -> str:
    place = f"./{folder}" if str(folder).startswith("-") else folder.as_posix()
    return shlex.join(["hf-copt", "calibrate", "--run", place, *flags, "--out", f"{place}/calibration.json"])


def _against(figures: Mapping[str, Any], always: Mapping[str, Any], standard: str) -> str:
    what = "accuracy" if standard == "answers" else "agreement"
    time = 1 - figures["seconds"] / (always["seconds"] or 1)
    return (
        f"takes {wording.change(figures['token_saving']['value'], 'tokens')} and {wording.change(time, 'seconds')} "
        f"than always thinking, with {what} {wording.interval(figures['accuracy_difference'], '+.1f')} points"
    )
