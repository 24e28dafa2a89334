"""The figures of summary.json."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hf_copt.core.validation import stored_threshold
from hf_copt.evaluation.measures.chance import random_choice, rate_gates
from hf_copt.evaluation.measures.groups import Groups
from hf_copt.evaluation.measures.notes import notes
from hf_copt.evaluation.measures.outcomes import WAITS, Drafts, Outcomes, Table
from hf_copt.evaluation.measures.statistics import (
    Flags,
    paired_difference,
    percentiles,
    proportion,
    quantiles,
    saving,
)
from hf_copt.evaluation.runs.policy import Policy, Threshold, budget_key
from hf_copt.evaluation.runs.settings import DEFAULT_GATES, Settings
from hf_copt.evaluation.runs.store import RUN_VERSION

SWEEP_QUANTILES = (0.25, 0.5, 0.75, 0.9)
CURVE_POINTS = 41

# A row of the table: its method, its label, its thresholds, and either its options or its replies.
Method = tuple[str, str, dict[str, Any], Policy | Outcomes]


def measure(table: Table, method: Policy | Outcomes, rows: Flags | slice = slice(None)) -> dict[str, Any]:
    """One method's figures on some `rows`, alone and paired with always thinking.

    A hedge changes no reply, so the figures are without one, and its costs are beside them in `hedged`. `hedges` says
    whether the method's own options ask for one.
    """
    hedged, hedges = None, False
    if isinstance(method, Policy):
        if method.draft and table.hides_draft(method):
            hedged = _costs(table.copt(replace(method, hedge=method.hedge or 0)).among(rows))
            hedges = method.hedge is not None
        method = table.copt(replace(method, hedge=None))
    outcomes, always = method.among(rows), table.always.among(rows)
    return {
        "accuracy": proportion(outcomes.correct),
        "accuracy_difference": paired_difference(outcomes.correct, always.correct),
        "token_saving": saving(outcomes.tokens, always.tokens),
        **_costs(outcomes),
        "hedged": hedged,
        "hedges": hedges,
        "accepted": None if outcomes.accepted is None else float(outcomes.accepted.mean()),
        "incomplete": int((~outcomes.completed).sum()),
        "unreadable": int(outcomes.unreadable.sum()),
    }


def _costs(outcomes: Outcomes) -> dict[str, Any]:
    seconds = float(outcomes.seconds.mean())
    return {
        "tokens": float(outcomes.tokens.mean()),
        "seconds": None if math.isnan(seconds) else seconds,
        **{name: percentiles(getattr(outcomes, name)) for name in WAITS},
    }


def summarise(drafts: Drafts, run: Mapping[str, Any], methods: Sequence[Method], groups: Groups) -> dict[str, Any]:
    """The summary of `run`, which is the contents of run.json. One in which nothing thought compares only the gates."""
    settings = Settings(**run["settings"])

    def figures(rows: Flags) -> dict[str, Any]:
        measured = [
            {"method": method, "label": label, **thresholds, **measure(drafts, result, rows)}
            for method, label, thresholds, result in methods
            if isinstance(drafts, Table)
        ]
        random = _random(drafts, rows) if isinstance(drafts, Table) and drafts.policy.draft else None
        return {"methods": measured, "random": random, "gates": _gates(drafts, settings, rows)}

    return {
        **run,
        "format_version": RUN_VERSION,
        "gate": drafts.gate,
        **figures(np.ones(settings.prompts, bool)),
        "groups": [group | figures(rows) for group, rows in groups],
        "curves": _curves(drafts, settings) if isinstance(drafts, Table) and drafts.policy.draft else [],
        "notes": notes(drafts, run),
    }


def _random(table: Table, rows: Flags) -> dict[str, Any]:
    """The table's row for a random choice at the cost of the options in force, with the `drafts` that it draws on."""
    copt = table.copt(replace(table.policy, hedge=None))
    return {
        "method": "random",
        "label": f"random, at the cost of tau_a={table.policy.tau_a!r}",
        "tau_a": stored_threshold(table.policy.tau_a),
        **random_choice(*(outcomes.among(rows) for outcomes in (copt, table.draft, table.always))),
        "drafts": measure(table, table.draft, rows),
    }


def compared(table: Table, settings: Settings, tau_a: Sequence[float]) -> list[Method]:
    """The run's methods, with CopT at each `tau_a`; with none, at the one in force and across the scores."""
    methods: list[Method] = [
        ("never", "never think", {}, table.attempts["never"]),
        ("always", "always think", {}, table.always),
    ]
    for budget in settings.thinking_budgets:
        outcomes = table.attempts[budget_key(budget)]
        methods.append(("budget", f"think up to {budget} tokens", {"thinking_budget": budget}, outcomes))
    for value in table.exits:
        policy = replace(table.policy, draft=False, early_exit=value)
        methods.append(
            ("early_exit", f"no draft, early_exit={value:g}", {"early_exit": stored_threshold(value)}, policy)
        )
    if table.policy.draft:
        across = (float(f"{score:.2g}") for score in quantiles(table.scores[table.gate], SWEEP_QUANTILES))
        methods += _gated(table, settings, tau_a or sorted({table.policy.tau_a, *across}))
    by_label = {method[1]: method for method in methods if method[0] != "never" or "never" in settings.methods}
    return list(by_label.values())


def _gated(table: Table, settings: Settings, tau_a: Sequence[float]) -> Iterator[Method]:
    """Each other gate is set to accept as many drafts as the one in force; the log-probability, at every `tau_a`."""
    for tau_r in settings.tau_r:
        for value in tau_a:
            label = f"{_title(table)} tau_a={value!r}{_tau_r_suffix(settings, tau_r)}"
            thresholds = {"tau_a": stored_threshold(value), "tau_r": tau_r}
            yield "copt", label, thresholds, replace(table.policy, tau_a=value, tau_r=tau_r)
    if "agreement" in settings.methods:
        agreed = table.otherwise_thinking(table.drafts_agree, table.draft).after(table.attempts["second draft"])
        yield "agreement", "two drafts agree", {}, agreed
    rivals = _rivals(table, settings)
    if "logprob" in rivals:
        for policy in (_matching(table, "logprob", value) for value in tau_a):
            yield "logprob", f"log-prob >= {-policy.tau_a:.4g}", {"lowest": stored_threshold(-policy.tau_a)}, policy
    for policy in (_matching(table, gate, table.policy.tau_a) for gate in rivals if gate != "logprob"):
        yield policy.gate, f"{policy.gate} <= {policy.tau_a:.4g}", {"tau_a": stored_threshold(policy.tau_a)}, policy


def _title(table: Table) -> str:
    return "CopT" if table.gate == "kappa" else f"CopT ({table.gate})"


def _rivals(drafts: Drafts, settings: Settings) -> list[str]:
    """The gates to set beside the one in force."""
    named = settings.gates != DEFAULT_GATES and "logprob" in (settings.gates or ())
    wanted = settings.drafts_only or "logprob" in settings.methods or named
    return [gate for gate in drafts.scores if gate != drafts.gate and (wanted or gate != "logprob")]


def _tau_r_suffix(settings: Settings, tau_r: Threshold | None) -> str:
    return f" tau_r={tau_r}" if len(settings.tau_r) > 1 else ""


def _matching(table: Table, gate: str, tau_a: float) -> Policy:
    """The options with which `gate` accepts as many drafts as the gate in force does at `tau_a`."""
    scores = np.sort(table.scores[gate][table.ranked(gate)])
    passed = min(len(scores), int(table.accepted(table.gate, tau_a).sum() - table.accepted(gate, -math.inf).sum()))
    return replace(table.policy, gate=gate, tau_a=float(scores[passed - 1]) if passed > 0 else -math.inf)


def _gates(drafts: Drafts, settings: Settings, rows: Flags) -> dict[str, Any]:
    """How well each gate spots a wrong draft. `copt` is the gate in force."""
    suspicion = {"copt": drafts.suspicion(drafts.gate)}
    suspicion |= {gate: drafts.suspicion(gate) for gate in _rivals(drafts, settings)}
    if "agreement" in settings.methods:
        suspicion["agreement"] = (~drafts.drafts_agree).astype(np.float64)
    return rate_gates(drafts, suspicion, rows)


def _curves(table: Table, settings: Settings) -> list[dict[str, Any]]:
    """Tokens, steps and accuracy as each gate's threshold goes from rejecting all drafts to accepting all.

    As in the table, tokens are without a hedge. The steps that a user waits are with the one in force, if any.
    """
    levels = [step / (CURVE_POINTS - 1) for step in range(CURVE_POINTS)]

    def curve(method: str, label: str, gate: str, tau_r: Threshold | None = None) -> dict[str, Any]:
        points = []
        for value in (-math.inf, *quantiles(table.scores[gate], levels)):
            policy = replace(table.policy, gate=gate, tau_a=value, tau_r=tau_r)
            outcomes, steps = table.copt(replace(policy, hedge=None)), float(table.copt(policy).steps.mean())
            # The method `logprob` reports the lowest log-probability that passes.
            shown = stored_threshold(-value if method == "logprob" else value)
            means = {"tokens": float(outcomes.tokens.mean()), "accuracy": float(outcomes.correct.mean())}
            points.append({"threshold": shown, **means, "steps": steps})
        return {"method": method, "label": label, "hedges": table.policy.hedge is not None, "points": points}

    own = [curve("copt", _title(table) + _tau_r_suffix(settings, at), table.gate, at) for at in settings.tau_r]
    return own + [curve(gate, f"{gate.replace('logprob', 'log-prob')} gate", gate) for gate in _rivals(table, settings)]
