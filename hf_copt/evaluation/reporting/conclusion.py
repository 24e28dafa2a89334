"""What a run shows, in a few sentences, and the command that acts on it."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_copt.evaluation.choosing import DEFAULT_CONFIDENCE, DEFAULT_MAX_RISK, NoThreshold, choose_by_risk
from hf_copt.evaluation.reporting import wording
from hf_copt.evaluation.reporting.outcomes import Table
from hf_copt.evaluation.reporting.statistics import allowed_events, fewest_trials
from hf_copt.evaluation.reporting.summary import measure

RISKS = (DEFAULT_MAX_RISK, 0.05, 0.1)
# A bound that lets fewer drafts be overturned is too strict to show what CopT can do.
USEFUL_ALLOWANCE = 3
SUGGESTED_SHARE = "0.3"


def conclude(table: Table, run: Mapping[str, Any], tau_a: float, folder: Path) -> dict[str, Any]:
    """The `headline`, more `findings`, and the `command`, for a run in which the threshold in force is `tau_a`."""
    settings = run["settings"]
    count, always = settings["prompts"], measure(table.always, table.always)
    in_force = measure(table.copt(tau_a, settings["tau_r"][0]), table.always)
    findings = [f"As it is set now (gate {table.gate}, tau_a {tau_a:g}), CopT {_against(in_force, always, run)}."]
    if "never" in settings["methods"]:
        findings.append(f"Never thinking {_against(measure(table.attempts['never'], table.always), always, run)}.")
    # The risk follows from the number of prompts alone. Picking it by its result would void the bound.
    allowed = {risk: allowed_events(count, risk, DEFAULT_CONFIDENCE) for risk in RISKS}
    risk = next((risk for risk in RISKS if allowed[risk] >= USEFUL_ALLOWANCE), RISKS[-1])
    if allowed[risk] < 0:
        needed = fewest_trials(risk, DEFAULT_CONFIDENCE)
        headline = f"Too few prompts to tell whether CopT pays: a safe threshold takes {needed} or more, not {count}."
        return _by_share(headline, findings, folder)
    try:
        best = choose_by_risk(table, run, settings["copt"].get("gate"), risk, DEFAULT_CONFIDENCE, "tokens")
    except NoThreshold as error:
        return _by_share(f"No threshold keeps the risk within {risk:.0%}.", [error.cause, *findings], folder)
    calibrated = (
        f"Calibrated to a risk of {risk:.0%} (gate {best['gate']}, tau_a {best['tau_a']}), CopT "
        f"{_against(best['expected'], always, run)}."
    )
    gate = ["--gate", best["gate"]] if "gate" in settings["copt"] else []
    command = _command(folder, *gate, "--max-risk", f"{risk:g}")
    action = "To save the calibration, for --preset:" if best["pays"] else "To save the calibration all the same:"
    return {"headline": best["conclusion"], "findings": [calibrated, *findings], "action": action, "command": command}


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


def _against(figures: Mapping[str, Any], always: Mapping[str, Any], run: Mapping[str, Any]) -> str:
    what = "accuracy" if run["settings"]["standard"] == "answers" else "agreement"
    time = 1 - figures["seconds"] / (always["seconds"] or 1)
    return (
        f"takes {wording.change(figures['token_saving']['value'], 'tokens')} and {wording.change(time, 'seconds')} "
        f"than always thinking, with {what} {wording.interval(figures['accuracy_difference'], '+.1f')} points"
    )
