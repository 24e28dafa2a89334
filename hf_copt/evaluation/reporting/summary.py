"""The figures of summary.json."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hf_copt.core.validation import stored_threshold
from hf_copt.evaluation.reporting.outcomes import Drafts, Outcomes, Table
from hf_copt.evaluation.reporting.statistics import Numbers, auc, paired_difference, proportion, saving
from hf_copt.evaluation.running.attempts import budget_key
from hf_copt.evaluation.running.settings import Settings, Threshold
from hf_copt.evaluation.running.store import RUN_VERSION

SWEEP_QUANTILES = (0.25, 0.5, 0.75, 0.9)
CURVE_POINTS = 41


def measure(outcomes: Outcomes, always: Outcomes) -> dict[str, Any]:
    """One method's figures, alone and paired with always thinking."""
    return {
        "accuracy": proportion(outcomes.correct),
        "accuracy_difference": paired_difference(outcomes.correct, always.correct),
        "tokens": float(outcomes.tokens.mean()),
        "token_saving": saving(outcomes.tokens, always.tokens),
        "seconds": float(outcomes.seconds.mean()),
        "accepted": None if outcomes.accepted is None else float(outcomes.accepted.mean()),
        "incomplete": int((~outcomes.completed).sum()),
    }


def default_sweep(table: Table, configured: float) -> list[float]:
    """The threshold in force, and round values across the scores, whose scale depends on the model."""
    return sorted(
        {configured, *(float(f"{score:.2g}") for score in _quantiles(table.scores[table.gate], SWEEP_QUANTILES))}
    )


def summarise_drafts(drafts: Drafts, run: Mapping[str, Any]) -> dict[str, Any]:
    """The summary of a run in which nothing thought: it compares only the gates."""
    settings = Settings(**run["settings"])
    found = {"methods": [], "gates": _gates(drafts, settings), "curves": [], "notes": draft_notes(drafts, settings)}
    return {**run, "format_version": RUN_VERSION, "gate": drafts.gate, **found}


def summarise(table: Table, run: Mapping[str, Any], tau_a: Sequence[float], configured: float) -> dict[str, Any]:
    """Every method of `run`, which is the contents of run.json, with CopT at each `tau_a`.

    Each other gate is set to accept as many drafts as CopT does at `configured`; the log-probability, at every `tau_a`.
    """
    settings = Settings(**run["settings"])
    methods: list[dict[str, Any]] = []

    def add(method: str, label: str, outcomes: Outcomes, **parameters: Any) -> None:
        if method in (*settings.methods, *_rivals(table, settings)) and all(
            entry["label"] != label for entry in methods
        ):
            methods.append({"method": method, "label": label, **parameters, **measure(outcomes, table.always)})

    add("never", "never think", table.attempts["never"])
    add("always", "always think", table.always)
    for budget in settings.thinking_budgets:
        add("budget", f"think up to {budget} tokens", table.attempts[budget_key(budget)], thinking_budget=budget)
    for tau_r in settings.tau_r:
        for value in tau_a:
            label = f"{_title(table)} tau_a={value!r}{_tau_r_suffix(settings, tau_r)}"
            add("copt", label, table.copt(value, tau_r), tau_a=stored_threshold(value), tau_r=tau_r)
    add("agreement", "two drafts agree", table.agreement_gate())
    for value in tau_a:
        if "logprob" in _rivals(table, settings):
            matched = _matching(table, "logprob", value)
            outcomes = table.copt(matched, None, "logprob")
            add("logprob", f"log-prob >= {-matched:.4g}", outcomes, lowest=stored_threshold(-matched))
    for gate in _rivals(table, settings):
        if gate != "logprob":
            matched = _matching(table, gate, configured)
            add(gate, f"{gate} <= {matched:.4g}", table.copt(matched, None, gate), tau_a=stored_threshold(matched))
    return {
        **run,
        "format_version": RUN_VERSION,
        "gate": table.gate,
        "methods": methods,
        "gates": _gates(table, settings),
        "curves": _curves(table, settings),
        "notes": notes(table, settings),
    }


def notes(table: Table, settings: Settings) -> list[str]:
    """What a reader must know before trusting the figures."""
    found = []
    if settings.standard == "thinking":
        found.append("There are no answers, so accuracy is agreement with the answer of always thinking.")
    if settings.standard == "thinking" and settings.grader == "math":
        found.append("Replies agree if their final numbers or formulas do. For other tasks, choose a --grader.")
    if not table.draft.correct.any() or not table.always.correct.any():
        found.append(
            f"No {'draft' if table.always.correct.any() else 'answer after thinking'} was graded correct. Read some "
            "replies: the task may need another --grader, or --answer-regex."
        )
    found += draft_notes(table, settings)
    endings = int((~table.always.completed | table.thinking_cut).sum())
    if endings:
        found.append(f"The budget cut short {endings} of the replies of always thinking. Raise --max-new-tokens.")
    return found


def draft_notes(drafts: Drafts, settings: Settings) -> list[str]:
    gated, stands = drafts.gated(drafts.gate), drafts.stands(drafts.gate)
    counted = {
        "stood at every tau_a for want of room to think. Raise --max-new-tokens.": drafts.no_room,
        "had one token, hence no score, and stood at every tau_a.": stands & ~drafts.no_room,
        "never ended, or were blank, and were rejected at every tau_a.": ~gated & ~stands,
        "had a score that is not a number, and were rejected. The model may overflow in this dtype.": gated
        & np.isnan(drafts.scores[drafts.gate]),
    }
    return [f"{rows.sum()} of the drafts {what}" for what, rows in counted.items() if rows.any()]


def _title(table: Table) -> str:
    return "CopT" if table.gate == "kappa" else f"CopT ({table.gate})"


def _rivals(drafts: Drafts, settings: Settings) -> list[str]:
    """The gates to set beside the one in force."""
    wanted = settings.drafts_only or "logprob" in settings.methods or "logprob" in (settings.gates or ())
    return [gate for gate in drafts.scores if gate != drafts.gate and (wanted or gate != "logprob")]


def _tau_r_suffix(settings: Settings, tau_r: Threshold | None) -> str:
    return f" tau_r={tau_r}" if len(settings.tau_r) > 1 else ""


def _quantiles(scores: Numbers, levels: Sequence[float]) -> list[float]:
    known = scores[np.isfinite(scores)]
    return sorted({float(score) for score in np.quantile(known, levels, method="lower")}) if len(known) else []


def _matching(table: Table, gate: str, tau_a: float) -> float:
    """The threshold at which `gate` accepts as many drafts as the gate in force does at `tau_a`."""
    scores = np.sort(table.suspicion(gate)[table.gated(gate)])
    passed = min(len(scores), int(table.accepted(table.gate, tau_a).sum() - table.stands(gate).sum()))
    return float(scores[passed - 1]) if passed > 0 else -math.inf


def _gates(drafts: Drafts, settings: Settings) -> dict[str, Any]:
    """Each gate's AUC for a wrong draft, over the drafts that ended. `copt` is the gate in force."""
    suspicion = {"copt": drafts.suspicion(drafts.gate)}
    suspicion |= {gate: drafts.suspicion(gate) for gate in _rivals(drafts, settings)}
    if "agreement" in settings.methods:
        suspicion["agreement"] = (~drafts.drafts_agree).astype(np.float64)
    judged, wrong = drafts.draft.completed, ~drafts.draft.correct
    return {
        "drafts": int(judged.sum()),
        "wrong": int((wrong & judged).sum()),
        "auc": {gate: auc(scores[judged], wrong[judged]) for gate, scores in suspicion.items()},
    }


def _curves(table: Table, settings: Settings) -> list[dict[str, Any]]:
    """Tokens and accuracy as each gate's threshold goes from rejecting all drafts to accepting all."""
    levels = [step / (CURVE_POINTS - 1) for step in range(CURVE_POINTS)]

    def curve(method: str, label: str, gate: str, tau_r: Threshold | None = None) -> dict[str, Any]:
        points = []
        for value in (-math.inf, *_quantiles(table.scores[gate], levels)):
            outcomes = table.copt(value, tau_r, gate)
            # The method `logprob` reports the lowest log-probability that passes.
            shown = stored_threshold(-value if method == "logprob" else value)
            means = {"tokens": float(outcomes.tokens.mean()), "accuracy": float(outcomes.correct.mean())}
            points.append({"threshold": shown, **means})
        return {"method": method, "label": label, "points": points}

    own = [curve("copt", _title(table) + _tau_r_suffix(settings, at), table.gate, at) for at in settings.tau_r]
    return own + [curve(gate, f"{gate.replace('logprob', 'log-prob')} gate", gate) for gate in _rivals(table, settings)]
