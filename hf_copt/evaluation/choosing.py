"""From a run's replies to the contents of a calibration file."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hf_copt.core.calibrated import sampling_of
from hf_copt.core.config import SELF_CHECK_OPTIONS
from hf_copt.core.gates import GATES
from hf_copt.core.presets import CALIBRATION_VERSION
from hf_copt.core.validation import stored_threshold
from hf_copt.evaluation.reporting.outcomes import Drafts, Table
from hf_copt.evaluation.reporting.statistics import allowed_events, proportion, upper_bound
from hf_copt.evaluation.reporting.summary import draft_notes, measure, notes
from hf_copt.evaluation.risk import cheapest_threshold, share_threshold, shared_confidence
from hf_copt.evaluation.running.settings import Settings, Threshold

# With too few prompts to test every gate, those that come first here are tested, after the one in force.
GATE_PRIORITY = ("mixed", "logprob", "self_check", "entropy", "kappa")
SHARE_TOLERANCE = 0.05
STOCK_SAMPLING = {"top_k": 50}  # what transformers applies where neither the model nor the call says


def choose_by_share(drafts: Drafts, run: Mapping[str, Any], gate: str | None, share: float) -> dict[str, Any]:
    """The threshold at which this `share` of the prompts think, counting those that think at any."""
    settings, gate = Settings(**run["settings"]), _scored(drafts, gate or drafts.gate)
    judged = drafts.gated(gate) & ~np.isnan(drafts.scores[gate])
    certain = int((~judged & ~drafts.stands(gate)).sum())
    tau_a = share_threshold(drafts.scores[gate][judged], round(share * settings.prompts) - certain)
    thinks, remarks = proportion(~drafts.accepted(gate, tau_a)), draft_notes(drafts, settings)
    if abs(thinks["value"] - share) > SHARE_TOLERANCE:
        remarks.append(
            f"No threshold comes nearer to {share:.0%}: too few drafts have scores, or too many have the same."
        )
    tau_r = settings.tau_r[0] if gate == drafts.gate else None
    return {
        **_options(drafts, settings, gate, stored_threshold(tau_a), tau_r),
        "conclusion": f"It thinks on {thinks['value']:.0%} of these {settings.prompts} prompts. On others like them, "
        f"expect {thinks['low']:.0%} to {thinks['high']:.0%}.",
        "think_share": {"asked": share, **thinks},
        "tau_r_compared": [],
        "notes": remarks,
        **_provenance(run),
    }


def choose_by_risk(
    table: Table, run: Mapping[str, Any], gate: str | None, max_risk: float, confidence: float
) -> dict[str, Any]:
    """The cheapest gate and thresholds within the risk, for `run`, which is the contents of run.json."""
    settings = Settings(**run["settings"])
    overturned, count = table.overturned(), settings.prompts
    gates = [_scored(table, gate)] if gate else _candidates(table, run, max_risk, confidence)
    each = shared_confidence(confidence, len(gates))
    allowed = allowed_events(count, max_risk, each)
    certain = {gate: int((overturned & table.stands(gate)).sum()) for gate in gates}
    if (least := min(certain.values())) > allowed:
        raise ValueError(
            f"No tau_a keeps the risk within {max_risk:g}, so no calibration was written. Thinking overturns {least} "
            f"drafts that CopT accepts at any threshold, and {count} prompts allow {allowed}. Such a draft has one "
            "token (use another --gate than kappa) or no room to think (raise --max-new-tokens). Or raise "
            f"--max-risk to {upper_bound(least, count, each) + 5e-4:.3f}."
        )

    def best_at(gate: str, tau_r: Threshold | None) -> dict[str, Any]:
        judged = table.gated(gate) & ~np.isnan(table.scores[gate])
        savings = table.thinking(gate, tau_r).tokens - table.draft.tokens
        spare = allowed - certain[gate]
        tau_a = cheapest_threshold(table.scores[gate][judged], overturned[judged], savings[judged], spare)
        outcomes = table.copt(tau_a, tau_r, gate)
        chosen = {"gate": gate, "tau_a": stored_threshold(tau_a), "tau_r": tau_r}
        return {**chosen, "overturned": int(overturned[outcomes.accepted].sum()), **measure(outcomes, table.always)}

    # tau_r acts only after a rejection, so choosing it on the same prompts leaves the bound as it is.
    values = settings.tau_r[: None if settings.standard == "answers" else 1]
    by_gate = {
        gate: [best_at(gate, tau_r) for tau_r in (values if gate == table.gate else [None])]
        for gate in gates
        if certain[gate] <= allowed
    }
    compared = [max(entries, key=lambda e: (e["accuracy"]["value"], -e["tokens"])) for entries in by_gate.values()]
    expected = dict(min(compared, key=lambda entry: entry["tokens"]))
    best, tau_a, tau_r, lost = (expected.pop(name) for name in ("gate", "tau_a", "tau_r", "overturned"))
    baseline = measure(table.always, table.always)
    remarks = notes(table, settings) + _remarks(expected, baseline, max_risk, allowed, count)
    return {
        **_options(table, settings, best, tau_a, tau_r),
        "pays": expected["token_saving"]["value"] > 0,
        "conclusion": _conclusion(expected["token_saving"]),
        "risk": {
            "max_risk": max_risk,
            "confidence": confidence,
            "prompts": count,
            "gates_tested": gates,
            "overturned": lost,
            "allowed": allowed,
            "upper_bound": min(max_risk, upper_bound(lost, count, each)),
        },
        "expected": expected | {f"always_{cost}": baseline[cost] for cost in ("tokens", "seconds")},
        "gates_compared": compared,
        "tau_r_compared": by_gate[best],
        "notes": remarks,
        **_provenance(run),
    }


def _candidates(table: Table, run: Mapping[str, Any], max_risk: float, confidence: float) -> list[str]:
    """The gates to test. This depends on the settings and the number of prompts, never on a grade."""
    settings = Settings(**run["settings"])
    # Only the gate in force was run with its draft in view, so a caller who has asked for that keeps it.
    shows = run.get("in_force", settings.copt).get("show_draft", "adaptive") == "adaptive"
    if shows and (settings.tau_r != [None] or "show_draft" in settings.copt):
        return [table.gate]
    gates = list(dict.fromkeys([table.gate, *(gate for gate in GATE_PRIORITY if gate in table.scores)]))
    while len(gates) > 1 and allowed_events(settings.prompts, max_risk, shared_confidence(confidence, len(gates))) < 0:
        gates.pop()
    return gates


def _scored(drafts: Drafts, gate: str) -> str:
    if gate not in drafts.scores:
        raise ValueError(f"This run has no scores by the gate {gate!r}. Choose from: {', '.join(drafts.scores)}.")
    return gate


def _options(
    drafts: Drafts, settings: Settings, gate: str, tau_a: Threshold, tau_r: Threshold | None
) -> dict[str, Any]:
    """The head of the file: what `preset=` reads."""
    asks = gate in GATES and "self_check" in GATES[gate].needs
    unused = ("preset", "record_gates", "gate", *(() if asks else SELF_CHECK_OPTIONS))
    options = {name: value for name, value in settings.copt.items() if name not in unused}
    if gate != drafts.gate:
        options["show_draft"] = "never"  # as it was measured
    thresholds = {"tau_a": tau_a} if tau_r is None else {"tau_a": tau_a, "tau_r": tau_r}
    return {"format_version": CALIBRATION_VERSION, "gate": gate, **thresholds, **options}


def _provenance(run: Mapping[str, Any]) -> dict[str, Any]:
    sampling = sampling_of(STOCK_SAMPLING | run.get("model_defaults", {}) | run["settings"]["generation"])
    made_for = {"model": run["settings"]["model"], "sampling": sampling}
    return {"calibrated_for": made_for, **{key: run[key] for key in ("source", "settings", "versions")}}


def _remarks(
    expected: Mapping[str, Any], baseline: Mapping[str, Any], max_risk: float, allowed: int, count: int
) -> list[str]:
    remarks = []
    if expected["token_saving"]["value"] > 0 and expected["seconds"] > baseline["seconds"]:
        remarks.append("The saving is in tokens only: scoring takes time too, and here CopT was the slower.")
    if expected["accuracy_difference"]["value"] < -max_risk:
        remarks.append(
            "CopT loses more than --max-risk against always thinking. The bound covers accepted drafts only, and "
            "thinking after a rejected draft did worse here than plain thinking. Try --show-draft never."
        )
    if allowed < max_risk * count / 2:
        remarks.append(
            f"With {count} prompts the bound lets thinking overturn only {allowed}, under half of --max-risk. "
            "More prompts may allow a higher tau_a."
        )
    return remarks


def _conclusion(saving: Mapping[str, float]) -> str:
    if saving["value"] <= 0:
        return (
            f"CopT does not pay here: at this risk it uses {abs(saving['value']):.0%} more tokens than always "
            "thinking. Think always, or accept a higher --max-risk."
        )
    if saving["low"] <= 0:
        return f"CopT may not pay here: its saving of {saving['value']:.0%} is within sampling error. Add prompts."
    return f"CopT pays here: it uses {saving['value']:.0%} fewer tokens than always thinking."
