"""One row's way through vLLM, as a series of requests."""

from collections.abc import Generator, Iterator
from typing import Any

from hf_copt.core.rows.hedging import catch_up, fork, hedge_due, must_wait
from hf_copt.core.rows.row import Row
from hf_copt.serving.context import Context
from hf_copt.serving.sampling import MAX_VETOES, request_params
from hf_copt.serving.scoring import Scorer
from hf_copt.serving.steps import Logprobs, Subrequest, Work, WorkerArgs, one_token


class Job(Work):
    """Drives a row. One request decodes until the row forces a token, vetoes one or is rejected; then another follows.

    That request runs on while a score or a side pass is due, and its tokens wait. A new one would start its penalties
    and its grammar again. A hedge is a second job, whose request this one takes over after a rejection.

    Attributes:
        params: The caller's `vllm.SamplingParams`.
        chosen_from: By index in the raw stream, the log-probabilities that came with a token, if any were asked for.
        cached_tokens: How much of the prompt was in the prefix cache, once the first request has answered.
        newly_cached_tokens: How much more of it that request has put there.
    """

    def __init__(self, prompt: list[int], row: Row, params: Any, extension: bool, max_model_len: int) -> None:
        super().__init__()
        self.prompt, self.row, self.params, self._max_model_len = prompt, row, params, max_model_len
        self.chosen_from: dict[int, Logprobs] = {}
        self.cached_tokens: int | None = None
        self.newly_cached_tokens = 0
        self._context = Context(prompt, row, self.name)
        self._scorer = Scorer(self._context, params, extension, max_model_len)
        self._decoding: Subrequest | None = None
        self._sent_for = self._setting()
        self._hedge: Job | None = None
        self._hedged: Row | None = None  # the row for which this job is a hedge
        self._vetoed: list[int] = []
        self._after_forced = False

    @property
    def states(self) -> int:
        row, keeping = self.row, self._decoding is not None and "keep" in self._decoding.worker_args
        uses_worker = keeping or row.scores_ahead or row.rules.config.show_draft == "adaptive"
        return self._scorer.max_states if uses_worker and not row.done else 0

    def poll(self, spare: bool = False) -> list[Subrequest]:
        row = self.row
        hedging = self._hedge.poll() if self._hedge and row.hedge else []
        wanted = [] if row.done else super().poll()
        if wanted and self._decoding and not self._decoding.finished and self._decoding not in wanted:
            wanted.append(self._decoding)
        if spare and hedge_due(row):
            self._hedge = Job(self.prompt, fork(row), self.params, False, self._max_model_len)
            self._hedge._hedged = row
            hedging = self._hedge.poll()
        return wanted + hedging if row.hedge else wanted

    @property
    def paused(self) -> bool:
        return self._hedged is not None and must_wait(self.row, self._hedged)

    def steps(self) -> Iterator[Subrequest]:
        row = self.row
        while not row.done:
            if self._hedge and row.rejected:
                self._take_over(self._hedge)
            elif row.due:
                row.resolve((yield from self._scorer.score(row.due, self.chosen_from)))
            elif row.next_choice().forced:
                row.advance(0)
                self._after_forced = True
            elif self._decoding is None:
                self._decoding = yield from self._next_request()
            elif self._decoding.tokens and not self.paused:
                self._take(self._decoding)
            elif self._decoding.finished and not self._decoding.tokens:
                self._decoding = None
            else:
                yield self._decoding
            if self._setting() != self._sent_for:
                self._decoding = None

    def _setting(self) -> tuple[object, ...]:
        """A request fits the row only while this stays the same."""
        row = self.row
        ended = row.phase == "draft" and row.draft is not None and row.draft.ended
        choice = row.next_choice()
        return ended, bool(choice.forced), row.past_draft, choice.constrained, self.params.min_tokens and row.phase

    def _next_request(self) -> Generator[Subrequest, None, Subrequest]:
        if self.row.next_choice().constrained:
            self.row.stop_chunks()  # each would start the grammar again
        ids, worker_args = self._context.view()
        if self._scorer.max_states and self.row.scores_ahead:
            worker_args.update((yield from self._states_to_keep()))
        self._after_forced, self._sent_for = False, self._setting()
        params = request_params(self.params, self.row, self._vetoed) | self._scorer.logprob_params()
        return Subrequest(ids, params, worker_args)

    def _states_to_keep(self) -> Generator[Subrequest, None, WorkerArgs]:
        """Those of the span that is being collected. Forced tokens at its start get theirs as part of the prompt."""
        row, context = self.row, self._context
        start = len(row.raw) if row.span_start is None else row.span_start
        first, following = context.position(start), context.position(len(row.raw))
        if self._after_forced and start == row.draft_steps and row.rejected:
            # The first chunk starts at an open marker of one token, which is predicted from the ending token.
            ending, worker_args = context.ending()
            yield one_token(ending, worker_args | {"forget": first, "keep": first})
        elif self._after_forced:
            following = first
        return {"forget": first, "keep": following, "until": first + self._scorer.max_states}

    def _take(self, request: Subrequest) -> None:
        """Offer the row the request's next token. If it takes another, or none, the request is over."""
        row, (token, logprobs) = self.row, request.tokens.popleft()
        if self.cached_tokens is None:
            self.cached_tokens = min(request.cached_tokens or 0, len(self.prompt))
            self.newly_cached_tokens = min(request.newly_cached_tokens, len(self.prompt) - self.cached_tokens)
        # A token that comes again in spite of its ban is the only one allowed.
        choice = row.next_choice()
        may_veto = not choice.constrained and token not in self._vetoed and len(self._vetoed) < MAX_VETOES
        if may_veto and choice.vetoes(token):
            self._vetoed.append(token)
            self._decoding = None
            return
        self._vetoed = []
        if row.advance(token) != token:
            self._after_forced, self._decoding = True, None
        elif logprobs:
            self.chosen_from[len(row.raw) - 1] = logprobs

    def _take_over(self, hedge: "Job") -> None:
        self._hedge = None
        if catch_up(self.row):
            self._decoding, self._sent_for, self._vetoed = hedge._decoding, hedge._sent_for, hedge._vetoed
            self.chosen_from |= {self.row.draft_steps + index: step for index, step in hedge.chosen_from.items()}
