"""Measure a draft or a chunk: with the worker extension if there is one, or else from vLLM's log-probabilities."""

import math
import uuid
from collections.abc import Generator, Mapping
from typing import Any

import numpy as np

from hf_copt.core.formats.turns import SelfCheck
from hf_copt.core.gates import SpanScores
from hf_copt.core.rows.row import Row
from hf_copt.core.rows.state import ScoreRequest
from hf_copt.serving.context import Context
from hf_copt.serving.steps import Measures, Step, logprobs_of, measures_of, measuring, one_token

ENTROPY_TOKENS = 20  # vLLM's default `max_logprobs`

Logprobs = Mapping[int, Any]  # a step's `vllm.Logprob` objects, by token


class Scorer:
    """Answers a row's `ScoreRequest`s.

    Attributes:
        uses_worker: Whether the worker must keep the states from which spans are chosen.
        draft_logprobs: The `logprobs` that a draft's requests must ask for, if any.
    """

    def __init__(self, row: Row, context: Context, extension: bool, max_model_len: int) -> None:
        rules = row.rules
        self._row, self._context, self._max_model_len = row, context, max_model_len
        self._entropy = "entropy" in rules.needs
        self.uses_worker = extension and row.draft is not None and (rules.replays or self._entropy or rules.constrained)
        # The worker returns only means, and a function may read each token's log-probability.
        self._by_token = not self.uses_worker or callable(rules.config.gate)
        self._top = ENTROPY_TOKENS if self._entropy and not self.uses_worker else 0
        self.draft_logprobs = self._top if self._by_token and not rules.constrained else None

    def score(self, due: ScoreRequest, chosen_from: Mapping[int, Logprobs]) -> Generator[Step, None, SpanScores]:
        """`chosen_from` has what the draft's requests returned, by index in the raw stream."""
        tokens, drafting = self._row.raw[due.start : due.start + due.length], self._row.phase == "draft"
        hard: list[float] = []
        entropy = soft = log_odds = None
        if drafting and self._by_token:
            steps = yield from self._raw_logprobs(due, chosen_from)
            hard = [step[token].logprob for step, token in zip(steps, tokens, strict=True)]
            entropy = [least_entropy(step) for step in steps] if self._top else None
        if self.uses_worker:
            means = yield from self._measure(due, tokens)
            hard = hard or [means.logprob] * due.length
            entropy = [means.entropy] * due.length if drafting and self._entropy else None
            soft = [value - means.kappa for value in hard[1 : due.replayed + 1]]
        if due.self_check:
            log_odds = yield from self._self_check(due.self_check)
        return SpanScores(hard, soft, entropy, log_odds)

    def _raw_logprobs(
        self, due: ScoreRequest, chosen_from: Mapping[int, Logprobs]
    ) -> Generator[Step, None, list[Logprobs]]:
        if self.draft_logprobs is not None:
            return [chosen_from[index] for index in range(due.start, due.start + due.length)]
        # vLLM applies a grammar before it takes log-probabilities, so read the draft again as a prompt.
        yield (step := one_token(self._context.view(due.start + due.length)[0], prompt_logprobs=self._top))
        return list(step.output.prompt_logprobs[-due.length :])

    def _measure(self, due: ScoreRequest, tokens: list[int]) -> Generator[Step, None, Measures]:
        ids, marks = self._context.view(due.start + due.replayed)
        marks.update({"span": self._context.position(due.start), "tokens": tokens})
        if due.replayed:
            marks["replay"] = offset = len(ids) - due.replayed
            marks["salts"] = [*marks.get("salts", ()), (offset, uuid.uuid4().hex)]
        # Without a replay the request only carries the result.
        yield (step := measuring(ids if due.replayed else ids[:1], marks))
        return measures_of(step)

    def _self_check(self, check: SelfCheck) -> Generator[Step, None, float | None]:
        ids = [*self._context.view(-1)[0], *check.question]
        if len(ids) >= self._max_model_len:
            return None
        yield (step := one_token(ids, logprob_token_ids=[*check.no, *check.yes]))
        no, yes = (np.logaddexp.reduce(logprobs_of(step, answer)) for answer in (check.no, check.yes))
        return float(no - yes)


def least_entropy(step: Logprobs) -> float:
    """The least entropy of a distribution with these likeliest tokens: no other can be likelier than the last."""
    known = sorted((entry.logprob for entry in step.values()), reverse=True)[:ENTROPY_TOKENS]
    known = [logprob for logprob in known if logprob > -math.inf]
    rest = 1 - sum(map(math.exp, known))
    tail = -rest * min(known[-1], math.log(rest)) if rest > 0 else 0.0
    return tail - sum(math.exp(logprob) * logprob for logprob in known)
