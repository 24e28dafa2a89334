"""The figures of summary.json."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hf_copt.core.validation import stored_threshold
from hf_copt.evaluation.reporting.groups import Groups
from hf_copt.evaluation.reporting.notes import notes
from hf_copt.evaluation.reporting.outcomes import WAITS, Drafts, Outcomes, Table
from hf_copt.evaluation.reporting.statistics import (
    Flags,
    Numbers,
    auc,
    paired_difference,
    percentiles,
    proportion,
    saving,
)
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
        **{name: percentiles(getattr(outcomes, name)) for name in WAITS},
        "accepted": None if outcomes.accepted is None else float(outcomes.accepted.mean()),
        "incomplete": int((~outcomes.completed).sum()),
        "unreadable": int(outcomes.unreadable.sum()),
    }


def default_sweep(table: Table, configured: float) -> list[float]:
    """The threshold in force, and round values across the scores, whose scale depends on the model."""
    return sorted(
        {configured, *(float(f"{score:.2g}") for score in _quantiles(table.scores[table.gate], SWEEP_QUANTILES))}
    )


def summarise_drafts(drafts: Drafts, run: Mapping[str, Any], groups: Groups) -> dict[str, Any]:
    """The summary of a run in which nothing thought: it compares only the gates."""
    settings = Settings(**run["settings"])
    found: dict[str, Any] = {
        "methods": [],
        "gates": _gates(drafts, settings),
        "curves": [],
        "notes": notes(drafts, run),
    }
    found["groups"] = [group | {"methods": [], "gates": _gates(drafts, settings, rows)} for group, rows in groups]
    return {**run, "format_version": RUN_VERSION, "gate": drafts.gate, **found}


def summarise(
    table: Table, run: Mapping[str, Any], tau_a: Sequence[float], configured: float, groups: Groups
) -> dict[str, Any]:
    """Every method of `run`, which is the contents of run.json, with CopT at each `tau_a`.

    Each other gate is set to accept as many drafts as CopT does at `configured`; the log-probability, at every `tau_a`.
    """
    settings = Settings(**run["settings"])
    methods: dict[str, tuple[dict[str, Any], Outcomes]] = {}

    def add(method: str, label: str, outcomes: Outcomes, **parameters: Any) -> None:
        if method in (*settings.methods, *_rivals(table, settings)):
            methods.setdefault(label, ({"method": method, "label": label, **parameters}, outcomes))

    def figures(rows: Flags) -> dict[str, Any]:
        always = table.always.among(rows)
        measured = [entry | measure(outcomes.among(rows), always) for entry, outcomes in methods.values()]
        return {"methods": measured, "gates": _gates(table, settings, rows)}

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
        **figures(np.ones(settings.prompts, bool)),
        "groups": [group | figures(rows) for group, rows in groups],
        "curves": _curves(table, settings),
        "notes": notes(table, run),
    }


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
    scores = np.sort(table.scores[gate][table.ranked(gate)])
    passed = min(len(scores), int(table.accepted(table.gate, tau_a).sum() - table.accepted(gate, -math.inf).sum()))
    return float(scores[passed - 1]) if passed > 0 else -math.inf


def _gates(drafts: Drafts, settings: Settings, rows: Flags | bool = True) -> dict[str, Any]:
    """Each gate's AUC for a wrong draft, over the drafts that ended. `copt` is the gate in force."""
    suspicion = {"copt": drafts.suspicion(drafts.gate)}
    suspicion |= {gate: drafts.suspicion(gate) for gate in _rivals(drafts, settings)}
    if "agreement" in settings.methods:
        suspicion["agreement"] = (~drafts.drafts_agree).astype(np.float64)
    judged, wrong = drafts.draft.completed & rows, ~drafts.draft.correct
    return {
        "drafts": int(judged.sum()),
        "wrong": int((wrong & judged).sum()),
        "unreadable": int((drafts.draft.unreadable & judged).sum()),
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
