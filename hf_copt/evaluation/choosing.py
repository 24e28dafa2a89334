"""From a run's replies to the contents of a calibration file."""

import math
from collections.abc import Mapping
from typing import Any

from hf_copt.core.calibrated import sampling_of
from hf_copt.core.config import SELF_CHECK_OPTIONS
from hf_copt.core.gates import GATES
from hf_copt.core.presets import CALIBRATION_VERSION
from hf_copt.core.validation import stored_threshold
from hf_copt.evaluation.reporting.notes import notes
from hf_copt.evaluation.reporting.outcomes import WAITS, Drafts, Table
from hf_copt.evaluation.reporting.statistics import Estimate, allowed_events, proportion, saving, upper_bound
from hf_copt.evaluation.reporting.summary import measure
from hf_copt.evaluation.reporting.wording import change
from hf_copt.evaluation.risk import cheapest_threshold, share_threshold, shared_confidence
from hf_copt.evaluation.running.settings import Settings, Threshold
from hf_copt.prompting import STOCK_SAMPLING

DEFAULT_MAX_RISK = 0.02
DEFAULT_CONFIDENCE = 0.95
COSTS = ("tokens", "seconds")
# With too few prompts to test every gate, those that come first here are tested, after the one in force.
GATE_PRIORITY = ("mixed", "logprob", "self_check", "entropy", "kappa")
SHARE_TOLERANCE = 0.05


class NoThreshold(ValueError):
    """No `tau_a` keeps within the risk, for this `cause`."""

    def __init__(self, max_risk: float, cause: str) -> None:
        super().__init__(f"No tau_a keeps the risk within {max_risk:g}, so no calibration was written. {cause}")
        self.cause = cause


def choose_by_share(drafts: Drafts, run: Mapping[str, Any], gate: str | None, share: float) -> dict[str, Any]:
    """The threshold at which this `share` of the prompts think, counting those that think at any."""
    settings, gate = Settings(**run["settings"]), _scored(drafts, gate or drafts.gate)
    judged = drafts.ranked(gate)
    certain = int((~judged & ~drafts.accepted(gate, -math.inf)).sum())
    tau_a = share_threshold(drafts.scores[gate][judged], round(share * settings.prompts) - certain)
    thinks, remarks = proportion(~drafts.accepted(gate, tau_a)), notes(drafts, run)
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
    table: Table, run: Mapping[str, Any], gate: str | None, max_risk: float, confidence: float, cost: str
) -> dict[str, Any]:
    """The gate and thresholds of least `cost` within the risk, for `run`, which is the contents of run.json."""
    settings = Settings(**run["settings"])
    overturned, count = table.overturned(), settings.prompts
    gates = [_scored(table, gate)] if gate else _candidates(table, run, max_risk, confidence)
    each = shared_confidence(confidence, len(gates))
    allowed = allowed_events(count, max_risk, each)
    certain = {gate: int((overturned & table.accepted(gate, -math.inf)).sum()) for gate in gates}
    if (least := min(certain.values())) > allowed:
        raise NoThreshold(
            max_risk,
            f"Thinking overturns {least} drafts that CopT accepts at any threshold, and {count} prompts allow "
            f"{allowed}. Such a draft has one token (use another --gate than kappa) or no room to think (raise "
            f"--max-new-tokens). Or raise --max-risk to {upper_bound(least, count, each) + 5e-4:.3f}.",
        )

    def best_at(gate: str, tau_r: Threshold | None) -> dict[str, Any]:
        judged = table.ranked(gate)
        savings = getattr(table.thinking(gate, tau_r), cost) - getattr(table.draft, cost)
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
    compared = [max(entries, key=lambda e: (e["accuracy"]["value"], -e[cost])) for entries in by_gate.values()]
    expected = dict(min(compared, key=lambda entry: entry[cost]))
    best, tau_a, tau_r, lost = (expected.pop(name) for name in ("gate", "tau_a", "tau_r", "overturned"))
    baseline = measure(table.always, table.always)
    chosen = table.copt(float(tau_a), tau_r, best)
    saved = {name: saving(getattr(chosen, name), getattr(table.always, name)) for name in COSTS}
    remarks = notes(table, run) + _remarks(expected, max_risk, allowed, count)
    if cost == "seconds" and len(table.scores) > 2:
        remarks.append(
            "Every draft's time includes the passes of all the gates that were scored, so a cheap gate looks slower "
            "than it is. To time one alone, calibrate with --gate in a new folder."
        )
    return {
        **_options(table, settings, best, tau_a, tau_r),
        "minimised": cost,
        "pays": saved[cost]["value"] > 0,
        "faster": saved["seconds"]["value"] > 0,
        "conclusion": _conclusion(saved, cost, max_risk),
        "risk": {
            "max_risk": max_risk,
            "confidence": confidence,
            "prompts": count,
            "gates_tested": gates,
            "overturned": lost,
            "allowed": allowed,
            "upper_bound": min(max_risk, upper_bound(lost, count, each)),
        },
        "expected": {
            **expected,
            "time_saving": saved["seconds"],
            **{f"always_{name}": baseline[name] for name in (*COSTS, *WAITS)},
        },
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
    settings = STOCK_SAMPLING | run.get("model_defaults", {}) | run["settings"]["generation"]
    sampling = run.get("in_force", {}).get("sampling") or sampling_of(settings)
    made_for = {"model": run["settings"]["model"], "sampling": sampling}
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
            f"With {count} prompts the bound lets thinking overturn only {allowed}, under half of --max-risk. "
            "More prompts may allow a higher tau_a."
        )
    return remarks


def _conclusion(saved: Mapping[str, Estimate], cost: str, max_risk: float) -> str:
    """Whether CopT pays in the `cost` that was minimised, and what that does to the other."""
    other = next(name for name in COSTS if name != cost)
    main, side = (change(saved[name]["value"], name) for name in (cost, other))
    takes = f"at a risk of {100 * max_risk:g}% it takes {main} than always thinking"
    if saved[cost]["value"] <= 0:
        return f"CopT does not pay here: {takes}. Think always, or accept a higher --max-risk."
    both = f"{takes}, {'and' if saved[other]['value'] > 0 else 'but'} {side}"
    if saved[cost]["low"] <= 0:
        return f"CopT may not pay here: {both}. The saving is within sampling error, so add prompts."
    if saved[other]["value"] <= 0:
        return f"CopT saves only {'time' if cost == 'seconds' else cost} here: {both}."
    return f"CopT pays here: {both}."
