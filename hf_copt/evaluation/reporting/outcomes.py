"""Put each method's result for every prompt together from the stored attempts. Nothing is generated here."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hf_copt.core.gates import FUNCTION, GATES, accepts
from hf_copt.evaluation.reporting.statistics import Flags, Numbers
from hf_copt.evaluation.running.attempts import copt_key
from hf_copt.evaluation.running.settings import Settings, Threshold

WAITS = ("reply_seconds", "first_token_seconds")
_FLAGS = ("correct", "completed", "unreadable")
_MEASURES = (*_FLAGS, "tokens", "seconds", *WAITS)
_GATES = (FUNCTION, *GATES)
_NOTHING = dict.fromkeys(_MEASURES, 0)


@dataclass(frozen=True)
class Outcomes:
    """What one method gave for each prompt. `accepted` is where a gate let the draft stand; `None` without a gate.

    The `WAITS` are NaN in rows that were stored without them.
    """

    correct: Flags
    tokens: Numbers
    seconds: Numbers
    completed: Flags
    unreadable: Flags
    reply_seconds: Numbers
    first_token_seconds: Numbers
    accepted: Flags | None = None

    def plus_cost(self, other: "Outcomes") -> "Outcomes":
        """These replies, if `other` has to be generated before them."""
        waits = {name: getattr(self, name) + other.reply_seconds for name in WAITS}
        return replace(self, tokens=self.tokens + other.tokens, seconds=self.seconds + other.seconds, **waits)

    def among(self, rows: Flags) -> "Outcomes":
        return replace(self, **{name: values[rows] for name, values in vars(self).items() if values is not None})


def _choose(accepted: Flags, draft: Outcomes, thinking: Outcomes) -> Outcomes:
    chosen = {name: np.where(accepted, getattr(draft, name), getattr(thinking, name)) for name in _MEASURES}
    return Outcomes(**chosen, accepted=accepted)


def _column(values: Numbers, measure: str) -> Any:
    return values == 1 if measure in _FLAGS else values


class Drafts:
    """A run's drafts as columns of numbers, one entry a prompt.

    Attributes:
        attempts: By their keys in results.jsonl.
        gate: The one that was in force.
        scores: By each gate that scored the run, that one first. NaN where a draft has no score.
        always_accepted: The gate in force lets the draft stand at any `tau_a`.
        no_room: The budget, and not a score, made the draft stand.
        thinking_cut: The budget closed the thinking of always thinking.
    """

    def __init__(self, rows: Iterable[Mapping[str, Any]], settings: Settings) -> None:
        columns: defaultdict[Any, array[float]] = defaultdict(lambda: array("d"))
        for row in rows:
            self.gate: str = row["gate"]
            attempts = {"second draft": _NOTHING, **row["attempts"]}
            attempts.setdefault("never", attempts["draft"] | attempts["draft"].get("ungated", {}))
            for key, attempt in attempts.items():
                for name in _MEASURES:
                    columns[key, name].append(attempt.get(name, math.nan) or 0)
            for gate in _GATES:
                columns[f"{gate} score"].append(float(row["scores"].get(gate, math.nan)))
                columns[f"{gate} scored"].append(gate in row["scores"])
            for name in ("always_accepted", "drafts_agree"):
                columns[name].append(bool(row[name]))
            columns["no_room"].append(row["verdict"] == "budget")
            cut = "always" in attempts and attempts["always"]["trace"]["thinking_end"] == "budget"
            columns["thinking_cut"].append(cut)
        values = {name: np.array(column) for name, column in columns.items()}
        self.attempts = {
            key: Outcomes(**{name: _column(values[key, name], name) for name in _MEASURES})
            for key in dict.fromkeys(name[0] for name in values if isinstance(name, tuple))
        }
        self.draft, self._first = self.attempts["draft"], self.attempts[copt_key(settings.tau_r[0])]
        self._scored: dict[str, Flags] = {gate: values[f"{gate} scored"] == 1 for gate in _GATES}
        # A run that was begun by an earlier release has some gates' scores for only part of its drafts.
        whole = [gate for gate in _GATES if np.array_equal(self._scored[gate], self._scored["logprob"])]
        usable = (gate for gate in _GATES if self._scored[gate].any() and gate in (*whole, "kappa"))
        self.scores: dict[str, Numbers] = {gate: values[f"{gate} score"] for gate in (self.gate, *usable, "logprob")}
        self.always_accepted: Flags = values["always_accepted"] == 1
        self.drafts_agree: Flags = values["drafts_agree"] == 1
        self.no_room: Flags = values["no_room"] == 1
        self.thinking_cut: Flags = values["thinking_cut"] == 1

    def stands(self, gate: str) -> Flags:
        """Where the draft stands at any threshold: it has no score by this gate, or there is no room to think."""
        return self.no_room | (self.draft.completed & ~self._scored[gate])

    def gated(self, gate: str) -> Flags:
        """Where the threshold decides."""
        return self._scored[gate] & ~self.no_room

    def ranked(self, gate: str) -> Flags:
        """Where some finite thresholds accept the draft, and others reject it."""
        finite: Flags = np.isfinite(self.scores[gate])
        return self.gated(gate) & finite

    def accepted(self, gate: str, threshold: float) -> Flags:
        passed: Flags = np.array([accepts(score, threshold) for score in self.scores[gate].tolist()])
        return self.stands(gate) | (self.gated(gate) & passed)

    def suspicion(self, gate: str) -> Numbers:
        """The scores in an order that holds for every draft: none is the least, and NaN the greatest."""
        return np.where(self._scored[gate], np.nan_to_num(self.scores[gate], nan=math.inf), -math.inf)


class Table(Drafts):
    """A run in which the model thought too."""

    @property
    def always(self) -> Outcomes:
        return self.attempts["always"]

    def thinking(self, gate: str, tau_r: Threshold | None) -> Outcomes:
        """What follows a rejection, with the draft's cost. Only the gate in force may show its draft."""
        return self.attempts[copt_key(tau_r)] if gate == self.gate else self.always.plus_cost(self.draft)

    def copt(self, tau_a: float, tau_r: Threshold | None, gate: str | None = None) -> Outcomes:
        """What CopT gives at these thresholds, by `gate` or else by the one in force."""
        gate = gate or self.gate
        return _choose(self.accepted(gate, tau_a), self._standing(), self.thinking(gate, tau_r))

    def overturned(self) -> Flags:
        """Where the draft, were it to stand, is wrong and always thinking is right."""
        wrong: Flags = ~self._standing().correct
        return wrong & self.always.correct

    def agreement_gate(self) -> Outcomes:
        """Think unless two drafts agree. Both are paid for."""
        outcomes = _choose(self.drafts_agree, self.draft, self.always.plus_cost(self.draft))
        return outcomes.plus_cost(self.attempts["second draft"])

    def _standing(self) -> Outcomes:
        # A draft that stands at any threshold may have gone on past its cap: its whole row is the outcome.
        return _choose(self.always_accepted, self._first, self.draft)
