"""From a run's replies to the options and the figures of a calibration file."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hf_copt.common.defaults import COSTS
from hf_copt.common.prompting import STOCK_SAMPLING
from hf_copt.core.calibrated import sampling_of
from hf_copt.core.config import SELF_CHECK_OPTIONS
from hf_copt.core.gates import GATES
from hf_copt.core.presets import AUTO, CALIBRATION_VERSION
from hf_copt.evaluation.calibration.recommending import recommend
from hf_copt.evaluation.calibration.risk import cheapest_policy, costs, lost, share_threshold, shared_confidence
from hf_copt.evaluation.measures.chance import random_choice, rate_gates
from hf_copt.evaluation.measures.notes import grading_fault, notes
from hf_copt.evaluation.measures.outcomes import WAITS, Drafts, Table
from hf_copt.evaluation.measures.statistics import allowed_events, proportion, saving, upper_bound
from hf_copt.evaluation.measures.summary import measure
from hf_copt.evaluation.runs.policy import Policy

# With too few prompts to test every gate, those that come first here are tested, after the one in force.
GATE_PRIORITY = ("mixed", "logprob", "self_check", "entropy", "kappa")
SHARE_TOLERANCE = 0.05
MOST_RISK = 0.999
DRAFT_OPTIONS = ("hedge", "judge_after", "draft_max_new_tokens")


class NoThreshold(ValueError):
    """No `tau_a` keeps within the risk, for this `cause`."""

    def __init__(self, max_risk: float, cause: str) -> None:
        super().__init__(f"No tau_a keeps the risk within {max_risk:g}, so no calibration was written. {cause}")
        self.cause = cause


def choose_by_share(drafts: Drafts, run: Mapping[str, Any], gate: str | None, share: float) -> dict[str, Any]:
    """The threshold at which this `share` of the prompts think, counting those that think at any."""
    gate, count = _scored(drafts, gate or drafts.gate), run["settings"]["prompts"]
    kept = np.isinf(drafts.given_up_at(drafts.policy.give_up))
    judged = drafts.ranked(gate) & kept
    certain = int((~judged & ~(drafts.accepted(gate, -math.inf) & kept)).sum())
    tau_a = share_threshold(drafts.scores[gate][judged], round(share * count) - certain)
    thinks, remarks = proportion(~(drafts.accepted(gate, tau_a) & kept)), notes(drafts, run)
    if abs(thinks["value"] - share) > SHARE_TOLERANCE:
        remarks.append(
            f"No threshold comes nearer to {share:.0%}: too few drafts have scores, or too many have the same."
        )
    policy = replace(drafts.policy, gate=gate, tau_a=tau_a, tau_r=drafts.policy.tau_r if gate == drafts.gate else None)
    return {
        **_options(drafts, run, policy),
        "think_share": {"asked": share, **thinks},
        "tau_r_compared": [],
        "notes": remarks,
        **_provenance(drafts, run),
    }


def choose_by_risk(
    table: Table, run: Mapping[str, Any], gate: str | None, max_risk: float, confidence: float, cost: str
) -> tuple[Policy, dict[str, Any]]:
    """The options of least `cost` within the risk, and their file, for `run`, which is the contents of run.json."""
    settings, count = run["settings"], run["settings"]["prompts"]
    if fault := grading_fault(table, run):
        raise ValueError(f"These grades cannot bound a risk, so no calibration was written. {fault}")
    tested = _candidates(table, run, gate, max_risk, confidence)
    each = shared_confidence(confidence, len(tested))
    allowed = allowed_events(count, max_risk, each)
    certain = {policy: int(lost(table, policy).sum()) for policy in tested}
    if (least := min(certain.values())) > allowed:
        # A higher risk lets more candidates be tested, and they share the confidence.
        most = len(_candidates(table, run, gate, MOST_RISK, confidence))
        enough = min(upper_bound(least, count, shared_confidence(confidence, most)) + 5e-4, MOST_RISK)
        cause = "no room to think: raise --max-new-tokens" if table.no_room.any() else "no score: use another --gate"
        raise NoThreshold(
            max_risk,
            f"Thinking overturns {least} drafts that are the answer at any threshold, and {count} prompts allow "
            f"{allowed}. Such a draft has {cause}. Or calibrate with --max-risk {enough:.3f}.",
        )

    def price(policy: Policy) -> float:
        return float(costs(table, policy, cost).sum())

    def figures(policy: Policy) -> dict[str, Any]:
        """Those of a file with these options, which pays for its hedge if it has one."""
        beside = measure(table, policy)
        return measure(table, table.copt(policy)) | {name: beside[name] for name in ("hedged", "hedges")}

    def entry(policy: Policy) -> dict[str, Any]:
        return {
            "tau_r": None,
            **policy.chosen(),
            "overturned": int(lost(table, policy).sum()),
            **figures(policy),
        }

    # tau_r acts only after a rejection, so choosing it on the same prompts leaves the bound as it is.
    values = settings["tau_r"][: None if settings["standard"] == "answers" else 1]
    by_tau_r: dict[Policy, list[Policy]] = {}
    for strictest in (policy for policy in tested if certain[policy] <= allowed):
        tried = [replace(strictest, tau_r=value) for value in values] if strictest.gate == table.gate else [strictest]
        tried = [cheapest_policy(table, policy, allowed, cost, settings["copt"]) for policy in tried]
        own = max(tried, key=lambda policy: (table.copt(policy).correct.sum(), -price(policy)))
        if _showing_harms(table, settings, own, allowed):
            own = cheapest_policy(table, replace(strictest, show_draft="never"), allowed, cost, settings["copt"])
        by_tau_r[own] = tried
    ranking = sorted(by_tau_r, key=price)
    best, losses = ranking[0], int(lost(table, ranking[0]).sum())
    outcomes, expected, baseline = table.copt(best), figures(best), measure(table, table.always)
    timed = [name for name in COSTS if baseline[name] is not None]
    saved = {name: saving(getattr(outcomes, name), getattr(table.always, name)) for name in timed}
    gates = list(dict.fromkeys(policy.gate for policy in tested))
    remarks = notes(table, run) + _remarks(expected, max_risk, allowed, count)
    if cost == "seconds" and len(table.scores) > 2:
        remarks.append(
            "Every draft's time includes the passes of all the gates that were scored, so a cheap gate looks slower "
            "than it is. To time one alone, calibrate with --gate in a new folder."
        )
    return best, {
        **_options(table, run, best),
        "minimised": cost,
        "pays": saved[cost]["value"] > 0,
        # The time of a hedge's second row was never measured.
        "faster": saved["seconds"]["value"] > 0 if "seconds" in saved and not expected["hedges"] else None,
        **recommend(table, settings, outcomes, cost, max_risk),
        "gates": rate_gates(table, {best.gate: table.suspicion(best.gate)}) if best.draft else None,
        "random": random_choice(outcomes, table.draft, table.always) if best.draft else None,
        "risk": {
            "max_risk": max_risk,
            "confidence": confidence,
            "prompts": count,
            "gates_tested": gates,
            "exits_tested": list(dict.fromkeys(policy.chosen().get("early_exit") for policy in tested)),
            "confirm_tested": any(policy.confirm is not None for policy in tested),
            "overturned": losses,
            "allowed": allowed,
            "upper_bound": min(max_risk, upper_bound(losses, count, each)),
        },
        "expected": {
            **expected,
            "may_hedge": best.draft and best.hedge is None and table.policy.hedge is not None,
            "time_saving": saved.get("seconds"),
            **{f"always_{name}": baseline[name] for name in (*COSTS, *WAITS)},
        },
        "gates_compared": [entry(same[0]) for name in gates if (same := [p for p in ranking if p.gate == name])],
        "tau_r_compared": [entry(policy) for policy in by_tau_r[best]],
        "notes": remarks,
        **_provenance(table, run),
    }


def _candidates(
    table: Table, run: Mapping[str, Any], gate: str | None, max_risk: float, confidence: float
) -> list[Policy]:
    """Each gate and exit threshold to test, with and without `confirm`, at `tau_a=-inf`.

    This depends on the settings and the number of prompts, never on a grade.
    """
    settings = run["settings"]
    # Only the gate in force was run with its draft in view, so a caller who has asked for that keeps it.
    shows = run.get("in_force", settings["copt"]).get("show_draft", "adaptive") == "adaptive"
    if gate or (shows and (settings["tau_r"] != [None] or "show_draft" in settings["copt"])):
        gates = [_scored(table, gate or table.gate)]
    else:
        gates = list(dict.fromkeys([table.gate, *(gate for gate in GATE_PRIORITY if gate in table.scores)]))
    give_up = table.policy.give_up if "give_up" in settings["copt"] else None
    hedge = table.policy.hedge if _keeps_hedge(run) else None
    strictest = replace(table.policy, tau_a=-math.inf, tau_r=None, give_up=give_up, hedge=hedge)
    tested = [
        replace(strictest, gate=gate, confirm=confirm, early_exit=early_exit)
        for gate in (gates if strictest.draft else gates[:1])
        for confirm in dict.fromkeys([None, strictest.confirm])
        for early_exit in dict.fromkeys([None, strictest.early_exit, *table.exits])
    ]
    while tested[1:] and allowed_events(settings["prompts"], max_risk, shared_confidence(confidence, len(tested))) < 0:
        tested.pop()
    return tested


def _keeps_hedge(run: Mapping[str, Any]) -> bool:
    """Whether every call with the file hedges. With "auto", as a preset has it, only calls with rows to spare do."""
    return bool(run["settings"]["copt"].get("hedge", AUTO) != AUTO)


def _showing_harms(table: Table, settings: Mapping[str, Any], policy: Policy, allowed: int) -> bool:
    """Whether thinking that sees its draft by default takes the net loss past what the bound allows.

    The bound covers only the drafts that stand. Thinking that starts afresh is always thinking, and adds no loss.
    """
    asked = "show_draft" in settings["copt"] or settings["copt"].get("ensure_answer") is False
    net_loss = int(table.always.correct.sum()) - int(table.copt(policy).correct.sum())
    return not (asked or table.hides_draft(policy)) and net_loss > allowed


def _scored(drafts: Drafts, gate: str) -> str:
    if gate not in drafts.scores:
        raise ValueError(f"This run has no scores by the gate {gate!r}. Choose from: {', '.join(drafts.scores)}.")
    return gate


def _options(drafts: Drafts, run: Mapping[str, Any], policy: Policy) -> dict[str, Any]:
    """The head of the file: what `preset=` reads."""
    asks = policy.gate in GATES and "self_check" in GATES[policy.gate].needs
    unused = {"preset", "record_gates", "calibrated_for", "tau_r", "confirm", "early_exit", "give_up"}
    unused |= {*(() if asks else SELF_CHECK_OPTIONS), *(() if policy.draft else DRAFT_OPTIONS)}
    if not _keeps_hedge(run):
        unused.add("hedge")
    in_force = run.get("in_force", {}).get("options", run["settings"]["copt"])
    options = {name: value for name, value in in_force.items() if name not in unused}
    if policy.gate != drafts.gate or drafts.policy.confirm is not None:
        options["show_draft"] = "never"  # as it was measured
    return {"format_version": CALIBRATION_VERSION, **policy.chosen(), **options} | policy.chosen()


def _provenance(drafts: Drafts, run: Mapping[str, Any]) -> dict[str, Any]:
    settings = STOCK_SAMPLING | run.get("model_defaults", {}) | run["settings"]["generation"]
    sampling = run.get("in_force", {}).get("sampling") or sampling_of(settings)
    made_for = {"model": run["settings"]["model"], "sampling": sampling}
    if budget := run.get("in_force", {}).get("max_new_tokens") or run["settings"]["generation"].get("max_new_tokens"):
        unfinished = isinstance(drafts, Table) and not drafts.always.completed.all()
        ran_out = bool(unfinished or (drafts.no_room | drafts.thinking_cut).any())
        made_for |= {"max_new_tokens": budget, "budget_ran_out": ran_out}
    return {
        "calibrated_for": made_for,
        **{key: run.get(key, {}) for key in ("source", "settings", "versions", "hardware")},
    }


def _remarks(expected: Mapping[str, Any], max_risk: float, allowed: int, count: int) -> list[str]:
    remarks = []
    if expected["accuracy_difference"]["value"] < -max_risk:
        remarks.append(
            "CopT loses more than --max-risk against always thinking. The bound covers accepted drafts only, and "
            "thinking after a rejected draft did worse here than plain thinking. Try --show-draft never."
        )
    if allowed < max_risk * count / 2:
        remarks.append(
            f"With {count} prompts the bound allows only {allowed} lost answers, under half of --max-risk. "
            "More prompts may allow a higher tau_a."
        )
    return remarks
