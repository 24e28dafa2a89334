"""The figures of summary.json."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hf_copt.core.validation import stored_threshold
from hf_copt.evaluation.reporting.outcomes import Outcomes, Table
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
    return sorted({configured, *(float(f"{score:.2g}") for score in _quantiles(table.kappa_a, SWEEP_QUANTILES))})


def summarise(table: Table, run: Mapping[str, Any], tau_a: Sequence[float]) -> dict[str, Any]:
    """Every method of `run`, which is the contents of run.json, with CopT at each `tau_a`."""
    settings = Settings(**run["settings"])
    methods: list[dict[str, Any]] = []

    def add(method: str, label: str, outcomes: Outcomes, **parameters: Any) -> None:
        if method in settings.methods and all(entry["label"] != label for entry in methods):
            methods.append({"method": method, "label": label, **parameters, **measure(outcomes, table.always)})

    add("never", "never think", table.attempts["never"])
    add("always", "always think", table.always)
    for budget in settings.thinking_budgets:
        add("budget", f"think up to {budget} tokens", table.attempts[budget_key(budget)], thinking_budget=budget)
    for tau_r in settings.tau_r:
        for value in tau_a:
            label = f"CopT tau_a={value!r}{_tau_r_suffix(settings, tau_r)}"
            add("copt", label, table.copt(value, tau_r), tau_a=stored_threshold(value), tau_r=tau_r)
    add("agreement", "two drafts agree", table.agreement_gate())
    for value in tau_a:
        lowest = _matching_logprob(table, value)
        add("logprob", f"log-prob >= {lowest:.4g}", table.logprob_gate(lowest), lowest=stored_threshold(lowest))
    return {
        **run,
        "format_version": RUN_VERSION,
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
    counted = {
        "stood at every tau_a for want of room to think. Raise --max-new-tokens.": table.no_room,
        "had one token, hence no score, and stood at every tau_a.": table.always_accepted & ~table.no_room,
        "never ended, or were blank, and were rejected at every tau_a.": ~table.gated & ~table.always_accepted,
    }
    found += [f"{rows.sum()} of the drafts {what}" for what, rows in counted.items() if rows.any()]
    endings = int((~table.always.completed | table.thinking_cut).sum())
    if endings:
        found.append(f"The budget cut short {endings} of the replies of always thinking. Raise --max-new-tokens.")
    return found


def _tau_r_suffix(settings: Settings, tau_r: Threshold | None) -> str:
    return f" tau_r={tau_r}" if len(settings.tau_r) > 1 else ""


def _quantiles(scores: Numbers, levels: Sequence[float]) -> list[float]:
    known = scores[~np.isnan(scores)]
    return sorted({float(score) for score in np.quantile(known, levels, method="lower")}) if len(known) else []


def _matching_logprob(table: Table, tau_a: float) -> float:
    """The log-probability at which that gate passes as many of the drafts that it judges as CopT does at `tau_a`."""
    passed = int((~np.isnan(table.draft_logprob) & (np.isnan(table.kappa_a) | (table.kappa_a <= tau_a))).sum())
    return float(-np.sort(-table.draft_logprob)[passed - 1]) if passed else math.inf


def _gates(table: Table, settings: Settings) -> dict[str, Any]:
    """Each gate's AUC for a wrong draft, over the drafts that ended. One without a score is never suspected."""
    suspicion = {
        "copt": table.kappa_a,
        "logprob": -table.draft_logprob,
        "agreement": (~table.drafts_agree).astype(np.float64),
    }
    judged, wrong = table.draft.completed, ~table.draft.correct
    return {
        "drafts": int(judged.sum()),
        "wrong": int((wrong & judged).sum()),
        "auc": {
            gate: auc(np.where(np.isnan(scores), -math.inf, scores)[judged], wrong[judged])
            for gate, scores in suspicion.items()
            if gate in settings.methods
        },
    }


def _curves(table: Table, settings: Settings) -> list[dict[str, Any]]:
    """Tokens and accuracy as each gate's threshold goes from rejecting all drafts to accepting all."""
    levels = [step / (CURVE_POINTS - 1) for step in range(CURVE_POINTS)]

    def point(value: float, outcomes: Outcomes) -> dict[str, Any]:
        means = {"tokens": float(outcomes.tokens.mean()), "accuracy": float(outcomes.correct.mean())}
        return {"threshold": stored_threshold(value), **means}

    curves = [
        {
            "method": "copt",
            "label": f"CopT{_tau_r_suffix(settings, tau_r)}",
            "points": [point(at, table.copt(at, tau_r)) for at in (-math.inf, *_quantiles(table.kappa_a, levels))],
        }
        for tau_r in settings.tau_r
    ]
    if "logprob" in settings.methods:
        values = (math.inf, *reversed(_quantiles(table.draft_logprob, levels)))
        points = [point(value, table.logprob_gate(value)) for value in values]
        curves.append({"method": "logprob", "label": "log-prob gate", "points": points})
    return curves
