"""Put each method's result for every prompt together from the stored attempts. Nothing is generated here."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hf_copt.evaluation.reporting.statistics import Flags, Numbers
from hf_copt.evaluation.running.attempts import copt_key
from hf_copt.evaluation.running.settings import Settings, Threshold

_MEASURES = ("correct", "tokens", "seconds", "completed")
_FACTS = ("kappa_a", "draft_logprob", "always_accepted", "drafts_agree")
_NOTHING = dict.fromkeys(_MEASURES, 0)


@dataclass(frozen=True)
class Outcomes:
    """What one method gave for each prompt. `accepted` is where a gate let the draft stand; `None` without a gate."""

    correct: Flags
    tokens: Numbers
    seconds: Numbers
    completed: Flags
    accepted: Flags | None = None

    def plus_cost(self, other: "Outcomes") -> "Outcomes":
        return replace(self, tokens=self.tokens + other.tokens, seconds=self.seconds + other.seconds)


def _choose(accepted: Flags, draft: Outcomes, thinking: Outcomes) -> Outcomes:
    chosen = {name: np.where(accepted, getattr(draft, name), getattr(thinking, name)) for name in _MEASURES}
    return Outcomes(**chosen, accepted=accepted)


class Table:
    """A run as columns of numbers, one entry a prompt.

    Attributes:
        attempts: By their keys in results.jsonl.
        kappa_a, draft_logprob: NaN where the draft has no score. A draft of one token has only the second.
        always_accepted: CopT lets the draft stand at any `tau_a`: it has one token, or there is no room to think.
        gated: `tau_a` decides.
        no_room: The budget, and not a score, made the draft stand.
        thinking_cut: The budget closed the thinking of always thinking.
    """

    def __init__(self, rows: Iterable[Mapping[str, Any]], settings: Settings) -> None:
        columns: defaultdict[Any, array[float]] = defaultdict(lambda: array("d"))
        for row in rows:
            attempts = {"second draft": _NOTHING, **row["attempts"]}
            attempts.setdefault("never", attempts["draft"])
            for key, attempt in attempts.items():
                for name in _MEASURES:
                    columns[key, name].append(attempt[name])
            for name in _FACTS:
                columns[name].append(math.nan if row[name] is None else row[name])
            columns["no_room"].append(row["verdict"] == "budget")
            columns["thinking_cut"].append(attempts["always"]["trace"]["thinking_end"] == "budget")
        values = {name: np.array(column) for name, column in columns.items()}
        self.attempts = {
            key: Outcomes(
                values[key, "correct"] == 1,
                values[key, "tokens"],
                values[key, "seconds"],
                values[key, "completed"] == 1,
            )
            for key in dict.fromkeys(name[0] for name in values if isinstance(name, tuple))
        }
        self.draft, self.always = self.attempts["draft"], self.attempts["always"]
        self.kappa_a: Numbers = values["kappa_a"]
        self.draft_logprob: Numbers = values["draft_logprob"]
        self.always_accepted: Flags = values["always_accepted"] == 1
        self.drafts_agree: Flags = values["drafts_agree"] == 1
        self.no_room: Flags = values["no_room"] == 1
        self.thinking_cut: Flags = values["thinking_cut"] == 1
        self.gated: Flags = ~np.isnan(self.kappa_a) & ~self.always_accepted
        self._first = self.attempts[copt_key(settings.tau_r[0])]

    def copt(self, tau_a: float, tau_r: Threshold | None) -> Outcomes:
        """What CopT gives at these thresholds."""
        passed = self.gated & (self.kappa_a <= tau_a)
        # A draft that stands at any threshold may have gone on past its cap: its whole row is the outcome.
        thinking = _choose(self.always_accepted, self._first, self.attempts[copt_key(tau_r)])
        return replace(_choose(passed, self.draft, thinking), accepted=passed | self.always_accepted)

    def overturned(self) -> Flags:
        """Where the draft, were it to stand, is wrong and always thinking is right."""
        return ~np.where(self.always_accepted, self._first.correct, self.draft.correct) & self.always.correct

    def agreement_gate(self) -> Outcomes:
        """Think unless two drafts agree. Both are paid for."""
        return self._rival(self.drafts_agree).plus_cost(self.attempts["second draft"])

    def logprob_gate(self, lowest: float) -> Outcomes:
        """Think if the draft's mean log-probability is under `lowest`."""
        return self._rival(self.draft.completed & ~(self.draft_logprob < lowest))

    def _rival(self, accepted: Flags) -> Outcomes:
        return _choose(accepted, self.draft, self.always.plus_cost(self.draft))
