"""One row's way through vLLM, as a series of requests."""

from collections.abc import Iterator
from typing import Any

from hf_copt.core.rows.row import Row
from hf_copt.serving.context import Context
from hf_copt.serving.sampling import MAX_VETOES, request_params, under_constraint
from hf_copt.serving.scoring import Logprobs, Scorer
from hf_copt.serving.steps import Marks, Step, one_token


class Job:
    """Drives a row. A request runs until the row forces a token, vetoes one or wants a score; then another follows.

    Attributes:
        params: The caller's `vllm.SamplingParams`.
        chosen_from: By index in the raw stream, the log-probabilities that came with a token, if any were asked for.
        cached_tokens: How much of the prompt was in the prefix cache, once the first request has answered.
    """

    def __init__(self, prompt: list[int], row: Row, params: Any, extension: bool, max_model_len: int) -> None:
        self.row, self.params = row, params
        self.context = Context(prompt, row)
        self.scorer = Scorer(row, self.context, extension, max_model_len)
        self.chosen_from: dict[int, Logprobs] = {}
        self.cached_tokens: int | None = None
        self._vetoed: list[int] = []
        self._after_forced = False

    def steps(self) -> Iterator[Step]:
        """The requests that finish the row. Each must be over before the next is asked for."""
        row = self.row
        while not row.done:
            if row.due:
                row.resolve((yield from self.scorer.score(row.due, self.chosen_from)))
            elif row.forced:
                row.advance(0)
                self._after_forced = True
            else:
                if under_constraint(row):
                    row.chunks.size = 0  # no more chunks, since each would start the grammar again
                yield from self._decode()

    def _decode(self) -> Iterator[Step]:
        row, context = self.row, self.context
        ids, marks = context.view()
        if self.scorer.uses_worker and row.scores_ahead:
            marks["keep"] = context.position(len(row.raw))
            if (anchor := row.state.anchor) is not None:
                marks["forget"] = context.position(anchor)
            if self._after_forced and anchor == row.draft_steps and row.rejected:
                # The first chunk starts at an open marker of one token, which is predicted from the ending token.
                ending, own = context.ending()
                own["keep"] = context.position(anchor)
                yield one_token(ending, own)
            elif self._after_forced and anchor is not None:
                marks["keep"] = context.position(anchor)
        self._after_forced = False
        yield Step(ids, self._params(), _needed(marks), self._consume)

    def _params(self) -> dict[str, Any]:
        params = request_params(self.params, self.row, self._vetoed)
        wanted = (self.params.logprobs, self.scorer.draft_logprobs if self.row.phase == "draft" else None)
        counts = [count for count in wanted if count is not None]
        logprobs = -1 if -1 in counts else max(counts, default=None)
        return params | {"logprobs": logprobs, "detokenize": self.params.logprobs is not None}

    def _consume(self, output: Any) -> bool:
        """Give the row a request's new tokens, and say whether that request still matches it."""
        row, completion = self.row, output.outputs[0]
        if self.cached_tokens is None:
            self.cached_tokens = min(output.num_cached_tokens or 0, len(self.context.prompt))
        for at, token in enumerate(completion.token_ids):
            phase, constrained = row.phase, under_constraint(row)
            # A token that comes again in spite of its ban is the only one allowed.
            may_veto = not constrained and token not in self._vetoed and len(self._vetoed) < MAX_VETOES
            if may_veto and row.vetoes(token):
                self._vetoed.append(token)
                return False
            self._vetoed = []
            if row.advance(token) != token:
                self._after_forced = True
                return False
            if completion.logprobs:
                self.chosen_from[len(row.raw) - 1] = completion.logprobs[at]
            if row.done or row.due or row.forced or row.just_rejected or under_constraint(row) != constrained:
                return False
            if row.phase != phase and self.params.min_tokens:
                return False
        return True


def _needed(marks: Marks) -> Marks | None:
    return marks if marks.keys() - {"job"} else None
