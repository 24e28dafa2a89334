"""A side pass feeds the model some tokens after a row's own, reads log-probabilities, and leaves the row as it was.

The self-check, the early exit and the confirmation of a draft are all side passes. A back end need not tell them apart.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class SidePass:
    """Feed `tokens`. The reply is the log-probability of each of the last `scored`, then of each `named` token as next.

    At least one token comes before those that are scored.
    """

    tokens: tuple[int, ...]
    named: tuple[int, ...]
    scored: int = 0

    def probability(self, logprobs: Sequence[float]) -> float:
        """That of the scored tokens, followed by any of the named ones."""
        return math.exp(sum(logprobs[: self.scored]) + _log_sum(logprobs[self.scored :]))


@dataclass(frozen=True, kw_only=True)
class YesOrNo(SidePass):
    """A question. The first `yes_count` of the named tokens start a yes, and the others a no."""

    yes_count: int

    @property
    def yes(self) -> tuple[int, ...]:
        return self.named[: self.yes_count]

    @property
    def no(self) -> tuple[int, ...]:
        return self.named[self.yes_count :]

    def no_log_odds(self, logprobs: Sequence[float]) -> float:
        return _log_sum(logprobs[self.yes_count :]) - _log_sum(logprobs[: self.yes_count])


def _log_sum(logprobs: Sequence[float]) -> float:
    most = max(logprobs)
    return most if most == -math.inf else most + math.log(sum(math.exp(logprob - most) for logprob in logprobs))
