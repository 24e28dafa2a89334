"""The scores that can decide whether a draft stands. In all of them, higher means more doubt."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

# What a back end measures for a gate, beyond the log-probabilities of the draft's tokens.
Need = Literal["soft", "entropy", "self_check"]

FUNCTION = "function"  # the name, in traces and files, of any gate that is a user's function
# In the mixed gate, entropy multiplies the odds of "No" by `(entropy / NEUTRAL_ENTROPY) ** ENTROPY_POWER`.
NEUTRAL_ENTROPY = 0.09
ENTROPY_POWER = 2
MAX_WORD_CHARACTERS = 24  # some scripts have no spaces, so length has to tell a word from a text
_CALCULATION = re.compile(r"=[\s\\$(*-]{0,6}(?:d?frac\{)?\d|\\boxed\{")


@dataclass(frozen=True)
class Draft:
    """What a gate function is given.

    Attributes:
        text: The draft, stripped.
        token_ids: Its tokens, without markers or the end token.
        logprobs: Their log-probabilities, at temperature 1 and before any logits processor. Under a constraint
            they are taken among the tokens that it allows.
        row: Its index among the sequences of the call.
        prompt: The text before the draft, as the chat template wrote it.
    """

    text: str
    token_ids: list[int]
    logprobs: list[float]
    row: int
    prompt: str = field(default="", compare=False, repr=False)


GateFunction = Callable[[Draft], Any]


@dataclass(frozen=True)
class SpanScores:
    """What a back end measured on a draft or a chunk. Anything that was not asked for is `None`.

    Attributes:
        hard, entropy: For each token of the span, from the raw logits of the tokens that a constraint allows.
        soft: The replay's log-probabilities, which start at the span's second token.
        sides: The reply to each side pass, by its name in the request. One that was skipped is missing.
        no_log_odds: `log P(No) - log P(Yes)` of the self-check, which the row works out from `sides`.
        unconstrained: `hard` among all tokens, as the replay has them, if there is a constraint.
    """

    hard: Sequence[float]
    soft: Sequence[float] | None = None
    entropy: Sequence[float] | None = None
    sides: Mapping[str, Sequence[float]] = field(default_factory=dict)
    no_log_odds: float | None = None
    unconstrained: Sequence[float] | None = None

    @property
    def kappa(self) -> float | None:
        """`mean(hard - soft)`, the paper's score (arXiv 2605.20075)."""
        if not self.soft:
            return None
        pairs = zip((self.unconstrained or self.hard)[1:], self.soft, strict=False)
        return sum(hard - soft for hard, soft in pairs) / len(self.soft)


@dataclass(frozen=True)
class Gate:
    """A way to score drafts. `score` gives `None` for one that it cannot judge, or if a need was not measured."""

    name: str
    needs: frozenset[Need]
    default_threshold: float
    score: Callable[[Draft, SpanScores], float | None]


def word_score(text: str, logprobs: Sequence[float]) -> float | None:
    """The least that the `kappa` gate gives a one-word draft: `-log P(word)`. `None` for any other draft.

    `kappa` sees doubt about a token only in the tokens after it, and none follow a choice or a label. Were the model
    to repeat the word, the replay would lose just this much.

    Args:
        logprobs: Of the tokens of the stripped `text`.
    """
    is_word = len(logprobs) == 1 or (len(text) <= MAX_WORD_CHARACTERS and len(text.split()) == 1)
    return -sum(logprobs) if is_word else None


def _entropy(draft: Draft, span: SpanScores) -> float | None:
    return fmean(span.entropy) if span.entropy else None


def probability(log_odds: float) -> float:
    odds = math.exp(-abs(log_odds))
    return (odds if log_odds < 0 else 1) / (1 + odds)


def _self_check(draft: Draft, span: SpanScores) -> float | None:
    return None if span.no_log_odds is None else probability(span.no_log_odds)


def _mixed(draft: Draft, span: SpanScores) -> float | None:
    """The self-check, weighed by the entropy if the draft calculates.

    Prose can be worded in many ways, so its entropy is high however sure the model is, and says little.
    """
    if span.no_log_odds is None or (entropy := _entropy(draft, span)) is None:
        return None
    weight = math.log(max(entropy, 1e-6) / NEUTRAL_ENTROPY) if _CALCULATION.search(draft.text) else 0.0
    return probability(span.no_log_odds + ENTROPY_POWER * weight)


GATES = {
    gate.name: gate
    for gate in (
        Gate("kappa", frozenset({"soft"}), 0.6, lambda draft, span: span.kappa),
        Gate("logprob", frozenset(), 0.25, lambda draft, span: -fmean(span.hard)),
        Gate("entropy", frozenset({"entropy"}), 0.4, _entropy),
        Gate("self_check", frozenset({"self_check"}), 0.1, _self_check),
        Gate("mixed", frozenset({"entropy", "self_check"}), 0.3, _mixed),
    )
}


def find_gate(gate: str | GateFunction) -> Gate:
    """The built-in gate of this name, or the one that calls this function."""
    if isinstance(gate, str):
        return GATES[gate]

    def score(draft: Draft, span: SpanScores) -> float:
        value = gate(draft)
        if not hasattr(value, "__float__"):
            raise TypeError(f"The `gate` function returned {value!r}. It must return a number: higher for more doubt.")
        return float(value)

    # A half lets a function return True for "think".
    return Gate(FUNCTION, frozenset(), 0.5, score)


def score_draft(gates: Iterable[Gate], draft: Draft, span: SpanScores) -> dict[str, float]:
    """By name, the scores of `gates`, and of every built-in gate whose needs happen to have been measured."""
    scorers = GATES | {gate.name: gate for gate in gates}
    return {name: score for name, gate in scorers.items() if (score := gate.score(draft, span)) is not None}


def accepts(score: float | None, threshold: float) -> bool:
    """Whether a draft stands. One without a score does. NaN comes from an overflow, and vouches for nothing."""
    return score is None or threshold == math.inf or score <= threshold
