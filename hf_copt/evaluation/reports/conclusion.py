"""What a calibration shows, in a few sentences, and the command that acts on it.

The sentences are made from a calibration's own figures and no others. So those of `eval` are those of the file that
its command writes.
"""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_copt.common.defaults import DEFAULT_CONFIDENCE, DEFAULT_MAX_RISK
from hf_copt.evaluation.calibration.choosing import NoThreshold, choose_by_risk
from hf_copt.evaluation.calibration.recommending import recommend
from hf_copt.evaluation.measures.notes import grading_fault
from hf_copt.evaluation.measures.outcomes import Table
from hf_copt.evaluation.measures.statistics import allowed_events, fewest_trials
from hf_copt.evaluation.measures.summary import Method
from hf_copt.evaluation.reports import findings, wording

RISKS = (DEFAULT_MAX_RISK, 0.05, 0.1)
# A bound that lets fewer drafts be overturned is too strict to show what CopT can do.
USEFUL_ALLOWANCE = 3
SUGGESTED_SHARE = "0.3"


def conclude(table: Table, run: Mapping[str, Any], folder: Path) -> tuple[dict[str, Any], list[Method]]:
    """The `headline`, more `findings`, the `recommended` method and the `command`; and the calibration's table row."""
    settings, count = run["settings"], run["settings"]["prompts"]
    if fault := grading_fault(table, run):
        return _by_share("Nothing can be concluded until the grading is mended.", [fault], folder), []
    # The risk follows from the number of prompts alone. Picking it by its result would void the bound.
    allowed = {risk: allowed_events(count, risk, DEFAULT_CONFIDENCE) for risk in RISKS}
    risk = next((risk for risk in RISKS if allowed[risk] >= USEFUL_ALLOWANCE), RISKS[-1])

    def uncalibrated(*sentences: str) -> tuple[dict[str, Any], list[Method]]:
        advice = recommend(table, settings, None, "tokens", risk)
        figures = {**run, **advice, "minimised": "tokens"}
        headline, *rest = (*findings.of_rivals(figures), *sentences) if findings.rival_leads(figures) else sentences
        return _by_share(headline, rest, folder) | {"recommended": advice["recommended"]}, []

    if allowed[risk] < 0:
        needed = fewest_trials(risk, DEFAULT_CONFIDENCE)
        return uncalibrated(
            f"Too few prompts to tell whether CopT pays: a safe threshold takes {needed} or more, not {count}."
        )
    try:
        policy, figures = choose_by_risk(table, run, settings["copt"].get("gate"), risk, DEFAULT_CONFIDENCE, "tokens")
    except NoThreshold as error:
        headline = f"Think always for now: at any threshold, CopT may lose the answer to over {risk:.0%} of prompts."
        return uncalibrated(headline, error.cause)
    calibration, gate = concluded(figures), ["--gate", policy.gate] if "gate" in settings["copt"] else []
    uses_copt = calibration["recommended"]["method"] == "copt"
    conclusion = {
        "headline": calibration["conclusion"],
        "findings": calibration["findings"],
        "recommended": calibration["recommended"],
        "action": f"To save CopT's calibration{', for --preset' if uses_copt else ' all the same'}:",
        "command": _command(folder, *gate, "--max-risk", f"{risk:g}"),
    }
    return conclusion, [("calibrated", f"calibrated to {risk:.0%} risk", policy.chosen(), policy)]


def concluded(figures: Mapping[str, Any]) -> dict[str, Any]:
    """A calibration file's contents: its `figures`, and what they show as `conclusion` and `findings`."""
    if share := figures.get("think_share"):
        sentences = [
            f"It thinks on {share['value']:.0%} of these {figures['settings']['prompts']} prompts. On others like "
            f"them, expect {share['low']:.0%} to {share['high']:.0%}."
        ]
    elif findings.rival_leads(figures):
        sentences = [*findings.of_rivals(figures), *findings.of_copt(figures)]
    else:
        sentences = [*findings.of_copt(figures), *findings.of_rivals(figures)]
    return {**figures, "conclusion": sentences[0], "findings": sentences[1:]}


def conclude_drafts(summary: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The same as `conclude`, for a run in which nothing thought."""
    areas = {gate: area for gate, area in wording.by_gate(summary, "auc").items() if area is not None}
    if not areas:
        return _by_share("The gates cannot be compared, as that takes both right and wrong drafts.", [], folder)
    verdicts = wording.by_gate(summary, "against_chance")
    if not (good := [gate for gate in areas if verdicts[gate] == "better"]):
        if all(verdicts[gate] == "chance" for gate in areas):
            return _by_share("No gate spots wrong drafts better than chance here.", [], folder)
        counts = f"{summary['gates']['wrong']} of the {summary['gates']['drafts']} drafts are wrong"
        return _by_share(f"No gate can be told from chance yet: {counts}. Add prompts.", [], folder)
    best = max(good, key=lambda gate: areas[gate]["value"])
    headline = (
        f"The gate {best} spots wrong drafts best here, with an AUC of {wording.interval(areas[best], '.2f', 1)}."
    )
    close = [gate for gate in areas if gate != best and areas[gate]["value"] >= areas[best]["low"]]
    doubts = [f"With so few prompts, these may be as good: {', '.join(close)}."] if close else []
    return _by_share(headline, doubts, folder, *(["--gate", best] if best != summary["gate"] else []))


def _by_share(headline: str, sentences: list[str], folder: Path, *flags: str) -> dict[str, Any]:
    action = f"To try CopT with no bound on the risk, thinking on the most doubtful {float(SUGGESTED_SHARE):.0%}:"
    command = _command(folder, *flags, "--think-share", SUGGESTED_SHARE)
    return {"headline": headline, "findings": sentences, "recommended": None, "action": action, "command": command}


def _command(folder: Path, *flags: str) -> str:
    place = f"./{folder}" if str(folder).startswith("-") else folder.as_posix()
    return shlex.join(["hf-copt", "calibrate", "--run", place, *flags, "--out", f"{place}/calibration.json"])
