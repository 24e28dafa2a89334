"""Put each method's result for every prompt together from the stored attempts. Nothing is generated here."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hf_copt.core.config import DEFAULTS
from hf_copt.core.gates import FUNCTION, GATES, accepts
from hf_copt.evaluation.measures.statistics import Flags, Numbers
from hf_copt.evaluation.runs.policy import Policy, copt_key, thought_key

WAITS = ("steps", "reply_seconds", "first_token_seconds")
_FLAGS = ("correct", "completed", "unreadable")
_COSTS = ("tokens", "seconds", *WAITS)
_MEASURES = (*_FLAGS, *_COSTS)
_GATES = (FUNCTION, *GATES)
_NOTHING = dict.fromkeys(_MEASURES, 0)
_SHORT_DRAFT = 2  # tokens


@dataclass(frozen=True)
class Outcomes:
    """What one method gave for each prompt. `accepted` is where a gate let the draft stand; `None` without a gate.

    Times are NaN in rows that were stored without them.
    """

    correct: Flags
    tokens: Numbers
    seconds: Numbers
    completed: Flags
    unreadable: Flags
    steps: Numbers
    reply_seconds: Numbers
    first_token_seconds: Numbers
    accepted: Flags | None = None

    def after(self, other: "Outcomes") -> "Outcomes":
        """These replies, if `other` has to be generated before them."""
        costs: dict[str, Any] = {name: getattr(self, name) + getattr(other, name) for name in _COSTS}
        costs["first_token_seconds"] = self.first_token_seconds + other.reply_seconds
        return replace(self, **costs)

    def until(self, steps: Numbers) -> "Outcomes":
        """The cost of a draft that stops after at most so many `steps`. Times are taken in proportion."""
        steps = np.minimum(steps, self.steps)
        costs: dict[str, Any] = {name: getattr(self, name) * (steps / np.maximum(self.steps, 1)) for name in _COSTS}
        costs.update(steps=steps, tokens=steps)
        return replace(self, **costs)

    def among(self, rows: Flags | slice) -> "Outcomes":
        return replace(self, **{name: values[rows] for name, values in vars(self).items() if values is not None})


def _choose(accepted: Flags, draft: Outcomes, thinking: Outcomes) -> Outcomes:
    chosen = {name: np.where(accepted, getattr(draft, name), getattr(thinking, name)) for name in _MEASURES}
    return Outcomes(**chosen, accepted=accepted)


def _column(values: Numbers, measure: str) -> Any:
    return values == 1 if measure in _FLAGS else values


def _all_attempts(stored: Mapping[str, Any], exits: Iterable[float], confirm: float | None) -> dict[str, Any]:
    """A row's attempts, with those that are stored only where they differ from another."""
    draft = stored["draft"]
    implied = {"second draft": _NOTHING, "never": draft | draft.get("ungated", {}), "rejected draft": draft}
    if "always" in stored:
        for each in (None, *exits):
            implied |= {thought_key(each, True, asked): stored[thought_key(each)] for asked in (None, confirm)}
    return {key: {"steps": attempt["tokens"], **attempt} for key, attempt in (implied | dict(stored)).items()}


class Drafts:
    """A run's drafts as columns of numbers, one entry a prompt.

    Attributes:
        attempts: By their keys in results.jsonl.
        policy, gate: Those that were in force.
        exits: The thresholds of `early_exit` for which there are answers.
        shows_draft: Thinking after a rejection by the gate in force was generated with the draft before it.
        scores: By each gate that scored the run, that one first. NaN where a draft has no score.
        always_accepted: The gate in force lets the draft stand at any `tau_a`.
        no_room: The budget, and not a score, made the draft stand.
        thinking_cut: The budget closed the thinking of always thinking.
        lengths, skip_lengths: The draft's tokens at its verdict, and those before it. NaN in rows before format 3.
    """

    def __init__(self, rows: Iterable[Mapping[str, Any]], run: Mapping[str, Any]) -> None:
        """`run` is the contents of run.json."""
        # Format 1 kept only the model's own config.
        in_force = run.get("in_force") or run.get("model_defaults", {}).get("copt_config") or {}
        self.exits: list[float] = list(map(float, in_force.get("exits", ())))
        self.shows_draft = "in_force" not in run or not in_force.get("hides_draft", in_force["show_draft"] == "never")
        columns: defaultdict[Any, array[float]] = defaultdict(lambda: array("d"))
        ragged: dict[str, list[tuple[int, int, float]]] = {"running_scores": [], "side_passes": []}
        for index, row in enumerate(rows):
            self.gate: str = row["gate"]
            attempts = _all_attempts(row["attempts"], self.exits, in_force.get("confirm"))
            for key, attempt in attempts.items():
                for name in _MEASURES:
                    columns[key, name].append(attempt.get(name, math.nan) or 0)
            for gate in _GATES:
                columns[f"{gate} score"].append(float(row["scores"].get(gate, math.nan)))
                columns[f"{gate} scored"].append(gate in row["scores"])
            for name in ("always_accepted", "drafts_agree", "capped"):
                columns[name].append(bool(row.get(name)))
            for name in ("draft_tokens", "skip_tokens"):
                columns[name].append(row.get(name, math.nan))
            columns["no_room"].append(row["verdict"] == "budget")
            columns["thinking_cut"].append(attempts.get("always", {}).get("trace", {}).get("thinking_end") == "budget")
            for name in ("self_check_tokens", "result_tokens"):
                columns[name].append(row.get(name, 0))
            for name, entries in ragged.items():
                entries += [(index, at, float(value)) for at, value in row.get(name, ())]
        values = {name: np.array(column) for name, column in columns.items()}
        self.attempts = {
            key: Outcomes(**{name: _column(values[key, name], name) for name in _MEASURES})
            for key in dict.fromkeys(name[0] for name in values if isinstance(name, tuple))
        }
        tau_a, tau_r = in_force.get("tau_a"), run["settings"]["tau_r"][0]
        known = {"gate": self.gate, "tau_a": DEFAULTS["tau_a"] if tau_a is None else tau_a, "tau_r": tau_r}
        known |= {name: in_force.get(name) for name in ("confirm", "early_exit")}
        self.policy = Policy.of(in_force.get("options", {}) | known)
        self.draft = self.attempts["draft"]
        self._scored: dict[str, Flags] = {gate: values[f"{gate} scored"] == 1 for gate in _GATES}
        # A run that was begun by an earlier release has some gates' scores for only part of its drafts. Those gates
        # are left out, or a draft with no score would seem to stand. Only kappa leaves the shortest drafts unscored.
        missing = {gate: self._scored["logprob"] & ~scored for gate, scored in self._scored.items()}
        self._capped: Flags = values["capped"] == 1  # Kappa rejects these unread.
        missing["kappa"] &= (values["draft_tokens"] > _SHORT_DRAFT) & ~self._capped
        usable = (gate for gate in _GATES if self._scored[gate].any() and not missing[gate].any())
        self.scores: dict[str, Numbers] = {gate: values[f"{gate} score"] for gate in (self.gate, *usable, "logprob")}
        self.always_accepted: Flags = values["always_accepted"] == 1
        self.drafts_agree: Flags = values["drafts_agree"] == 1
        self.no_room: Flags = values["no_room"] == 1
        self.thinking_cut: Flags = values["thinking_cut"] == 1
        self.lengths: Numbers = values["draft_tokens"]
        self.skip_lengths: Numbers = values["skip_tokens"]
        self._self_checks: Numbers = values["self_check_tokens"]
        self._result_checks: Numbers = values["result_tokens"]
        self._checks, self._side_passes = (np.array(entries).reshape(-1, 3) for entries in ragged.values())

    def stands(self, gate: str) -> Flags:
        """Where the draft stands at any threshold: it has no score by this gate, or there is no room to think."""
        return self.no_room | (self.draft.completed & ~self._scored[gate] & ~self._capped)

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

    def peaks(self) -> Numbers:
        """Each draft's highest running score, or -inf if it was never checked."""
        peaks = np.full(len(self.lengths), -math.inf)
        np.maximum.at(peaks, self._checks[:, 0].astype(int), np.nan_to_num(self._checks[:, 2], nan=math.inf))
        return peaks

    def given_up_at(self, give_up: float | None) -> Numbers:
        """The length at which each draft's running score first passes `give_up`, or inf if it never does."""
        lengths = np.full(len(self.lengths), math.inf)
        if give_up is not None and give_up < math.inf:
            failed = self._checks[~(self._checks[:, 2] <= give_up)]
            np.minimum.at(lengths, failed[:, 0].astype(int), failed[:, 1])
        return lengths


class Table(Drafts):
    """A run in which the model thought too."""

    @property
    def always(self) -> Outcomes:
        return self.attempts["always"]

    def hides_draft(self, policy: Policy) -> bool:
        """Whether thinking starts afresh after a rejection. Only the gate in force may show its draft."""
        return policy.gate != self.gate or policy.show_draft == "never" or not self.shows_draft

    def copt(self, policy: Policy) -> Outcomes:
        """What `generate` gives with these options. One that hedges or gives up must hide the draft."""
        thought = self.attempts[thought_key(policy.early_exit)]
        if not policy.draft:
            return replace(thought, accepted=np.zeros(len(thought.tokens), bool))
        cap, given_up = policy.draft_max_new_tokens or math.inf, self.given_up_at(policy.give_up)
        stop = np.minimum(given_up, np.where(self.lengths >= cap, cap, math.inf))
        accepted = self.accepted(policy.gate, policy.tau_a) & np.isinf(stop)
        # At the same length, giving up comes before the cap.
        gave_up = np.isfinite(given_up) & (given_up <= cap)
        thought = _choose(gave_up, thought, self.attempts[thought_key(policy.early_exit, after_draft=True)])
        thought = _choose(
            np.isfinite(stop), thought, self.attempts[thought_key(policy.early_exit, True, policy.confirm)]
        )
        draft = self.attempts["rejected draft"].until(stop + np.nan_to_num(self.skip_lengths))
        if not self.hides_draft(policy):
            outcomes = _choose(accepted, self._standing(), self.attempts[copt_key(policy.tau_r)])
        elif policy.hedge is None:
            outcomes = _choose(accepted, self._standing(), thought.after(draft))
        else:
            outcomes = self._hedged(policy.hedge, accepted, draft, thought)
        asks = policy.gate in GATES and "self_check" in GATES[policy.gate].needs
        side_tokens = self._self_checks * asks + self._result_checks * (policy.confirm is not None)
        return replace(outcomes, tokens=outcomes.tokens + side_tokens * np.isinf(stop))

    def overturned(self) -> Flags:
        """Where the draft, were it to stand, is wrong and always thinking may be right."""
        wrong: Flags = ~self._standing().correct
        return wrong & self._may_be_right()

    def lost_in_thinking(self, policy: Policy) -> Flags:
        """Where a thought that exits early or confirms its draft has a wrong answer, and a whole one may be right."""
        keys = [thought_key(policy.early_exit, after) for after in (False, True) if policy.early_exit is not None]
        wrong = np.zeros_like(self.always.correct)
        for key in keys:
            wrong |= ~self.attempts[key].correct
        if policy.confirm is not None:
            plain, asked = (
                self.attempts[thought_key(policy.early_exit, True, each)] for each in (None, policy.confirm)
            )
            wrong |= (asked.steps < plain.steps) & ~asked.correct  # only a confirmation makes it shorter
        return wrong & self._may_be_right()

    def otherwise_thinking(self, accepted: Flags, draft: Outcomes) -> Outcomes:
        """A rival method: this `draft` where it is `accepted`, and elsewhere the thinking in force after it."""
        return _choose(accepted, draft, self.attempts[thought_key(self.policy.early_exit, True)].after(draft))

    def _may_be_right(self) -> Flags:
        # An answer that the grader could not read counts as wrong in an accuracy. A bound cannot take that for granted.
        return self.always.correct | (self.always.unreadable & self.always.completed)

    def _standing(self) -> Outcomes:
        # A draft that stands at any threshold may have gone on past its cap: its whole row is the outcome.
        return _choose(self.always_accepted, self.attempts[copt_key(self.policy.tau_r)], self.draft)

    def _hedged(self, after: int, accepted: Flags, draft: Outcomes, thought: Outcomes) -> Outcomes:
        """The replies if `thought` starts beside `draft` so many tokens in, and a second row takes no time."""
        alone = draft.until(np.nan_to_num(self.skip_lengths) + after if after else np.zeros(len(accepted)))
        beside, reached = thought.after(alone), np.minimum(draft.steps - alone.steps, thought.steps)
        rows, steps, tokens = self._side_passes.T
        asked = np.bincount(rows.astype(int), tokens * (steps <= reached[rows.astype(int)]), len(accepted))
        dropped = reached + np.minimum(asked, thought.tokens - thought.steps)
        costs: dict[str, Any] = {name: np.maximum(getattr(beside, name), getattr(draft, name)) for name in _COSTS}
        costs["tokens"] = draft.tokens + thought.tokens
        thinking, standing = replace(beside, **costs), self._standing()
        return _choose(accepted, replace(standing, tokens=standing.tokens + dropped), thinking)
