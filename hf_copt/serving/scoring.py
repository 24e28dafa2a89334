"""Measure a draft or a chunk: with the worker extension if there is one, or else from vLLM's log-probabilities."""

import math
import uuid
from collections.abc import Generator, Mapping
from typing import Any

import numpy as np

from hf_copt.core.formats.side_passes import SidePass
from hf_copt.core.gates import SpanScores
from hf_copt.core.rows.state import ScoreRequest
from hf_copt.serving.context import Context
from hf_copt.serving.steps import Logprobs, Measures, Subrequest, logprobs_of, measures_of, measuring, one_token

ENTROPY_TOKENS = 20  # vLLM's default `max_logprobs`
MAX_NAMED_TOKENS = 256  # vLLM's limit for `logprob_token_ids`
# Side passes pause while they have prefilled more than this many times a row's length. They get that far only where the
# prefix cache is off or too small, and their cost would grow with the square of the thought.
MAX_PREFILLS = 4


class Scorer:
    """Answers a row's `ScoreRequest`s.

    Under a constraint, log-probabilities and entropies are those after its mask. The worker's kappa compares raw ones.

    Attributes:
        max_states: The most hidden states that the worker keeps for a span, or 0 if it is not needed.
    """

    def __init__(self, context: Context, params: Any, extension: bool, max_model_len: int) -> None:
        rules = context.row.rules
        self._context, self._params, self._max_model_len = context, params, max_model_len
        self._exact_entropy = "entropy" in rules.needs and extension and not rules.constrained
        self._least_entropy = "entropy" in rules.needs and not self._exact_entropy
        self.max_states = self._prefilled = 0
        if context.row.draft and (rules.replays or self._exact_entropy):
            longest = min(rules.config.draft_max_new_tokens or rules.max_new_tokens, rules.max_new_tokens)
            # A chunk's span has one token more than the chunk.
            self.max_states = min(longest + 1, max_model_len - len(context.prompt))

    def logprob_params(self) -> dict[str, Any]:
        """What the row's next request must report, for the caller and for the gate."""
        wanted = self._params.logprobs
        if self._context.row.phase != "draft":
            return {"logprobs": wanted, "detokenize": wanted is not None}
        if 0 < len(self._allowed) <= MAX_NAMED_TOKENS and wanted is None:
            return {"logprob_token_ids": sorted(self._allowed)}
        own = ENTROPY_TOKENS if self._least_entropy or self._allowed else 0
        return {"logprobs": -1 if wanted == -1 else max(wanted or 0, own), "detokenize": wanted is not None}

    @property
    def _allowed(self) -> set[int]:
        return set(self._params.allowed_token_ids or ()) if self._context.row.next_choice().constrained else set()

    def score(self, due: ScoreRequest, chosen_from: Mapping[int, Logprobs]) -> Generator[Subrequest, None, SpanScores]:
        """`chosen_from` has what the draft's requests returned, by index in the raw stream."""
        row, indices = self._context.row, range(due.start, due.start + due.length)
        hard = [0.0] * due.length  # of a chunk only the differences count
        entropy = soft = None
        if row.phase == "draft":
            steps = [after_mask(chosen_from[index], self._allowed) for index in indices]
            hard = [step[row.raw[index]] for step, index in zip(steps, indices, strict=True)]
            entropy = [least_entropy(step) for step in steps] if self._least_entropy else None
        if due.replayed or (self._exact_entropy and row.phase == "draft" and not due.running):
            means = yield from self._measure(due)
            entropy = [means.entropy] * due.length if self._exact_entropy else entropy
            soft = [value - means.kappa for value in hard[1 : due.replayed + 1]]
        sides = {}
        for name, side_pass in due.side_passes.items():
            if reply := (yield from self._side_pass(side_pass)):
                sides[name] = reply
        return SpanScores(hard, soft, entropy, sides)

    def _measure(self, due: ScoreRequest) -> Generator[Subrequest, None, Measures]:
        context = self._context
        ids, args = context.view(due.start + due.replayed)
        args.update({"span": context.position(due.start), "tokens": context.row.raw[due.start :][: due.length]})
        if due.replayed:
            args["replay"] = offset = len(ids) - due.replayed
            args["salts"] = [*args.get("salts", ()), (offset, uuid.uuid4().hex)]
        # Without a replay the request only carries the result.
        yield (request := measuring(ids if due.replayed else ids[:1], args))
        return measures_of(request)

    def _side_pass(self, side: SidePass) -> Generator[Subrequest, None, list[float] | None]:
        """Each scored token takes a request of its own, since vLLM scores a prompt without its prefix cache."""
        ids, args = self._context.view(-1)
        ids += side.tokens
        if len(ids) >= self._max_model_len:
            return None
        reply = []
        for stop in range(len(ids) - side.scored, len(ids) + 1):
            if self._prefilled > MAX_PREFILLS * len(ids):
                return None
            wanted = ids[stop : stop + 1] or list(side.named)
            yield (request := one_token(ids[:stop], args, logprob_token_ids=wanted))
            self._prefilled += stop - (request.cached_tokens or 0)
            reply += logprobs_of(request, wanted)
        return reply


def after_mask(step: Logprobs, allowed: set[int]) -> dict[int, float]:
    """A step's log-probabilities among the `allowed` tokens, if any are given. vLLM has applied only a grammar.

    If some of those were not reported, each counts as the least likely of the top tokens, which errs towards doubt.
    """
    raw = {token: float(entry.logprob) for token, entry in step.items()}
    if not allowed:
        return raw
    kept = {token: logprob for token, logprob in raw.items() if token in allowed}
    total = float(np.logaddexp.reduce(list(kept.values())))
    if unreported := len(allowed) - len(kept):
        top = sorted(raw.values(), reverse=True)[:ENTROPY_TOKENS]
        rest = min(unreported * math.exp(top[-1]), 1 - sum(map(math.exp, raw.values())))
        total = math.log(math.exp(total) + rest) if rest > 0 else total
    return {token: logprob - total for token, logprob in kept.items()}


def least_entropy(step: Mapping[int, float]) -> float:
    """The least entropy of a distribution with these likeliest tokens: no other can be likelier than the last."""
    known = sorted(step.values(), reverse=True)[:ENTROPY_TOKENS]
    known = [logprob for logprob in known if logprob > -math.inf]
    rest = 1 - sum(map(math.exp, known))
    tail = -rest * min(known[-1], math.log(rest)) if rest > 0 else 0.0
    return tail - sum(math.exp(logprob) * logprob for logprob in known)
