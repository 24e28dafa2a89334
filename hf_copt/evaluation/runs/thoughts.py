"""Think once for each problem, and get from that thought the reply of any options that would close it sooner.

A `Row` with those options is given the thought token by token, with no model, until it closes thinking. So the place
and the closing words are those of a real call. Only the answer that follows is generated.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hf_copt.core.formats.side_passes import SidePass, YesOrNo
from hf_copt.core.formats.turns import encode_result
from hf_copt.core.gates import SpanScores
from hf_copt.core.rows.row import Row
from hf_copt.core.short_result import Claim, Claims
from hf_copt.core.trace import CoptTrace
from hf_copt.evaluation.runs.generating import UNSCORED, Attempt, Caller
from hf_copt.evaluation.runs.timing import Timeline

THINK = {**UNSCORED, "draft": False}


class Thoughts:
    """The longest thought that each problem may have: it never exits early, and leaves its answer the least room."""

    def __init__(self, caller: Caller, asks: bool, drafts: Sequence[CoptTrace]) -> None:
        """If it `asks`, the thought has the side passes of `early_exit`. It is asked of its draft's result, if any."""
        self._caller, self._claims = caller, list(map(partial(_claim, caller), drafts))
        longest = {"early_exit": math.inf if asks else False, "min_answer_tokens": caller.answer_reserve(0)}
        self._traces, clock = caller.clocked(THINK | longest | self.confirming(math.inf), caller.prompts)
        self._asking = clock.timelines()
        # A side pass holds up every running row, and must not be charged to a method that makes none.
        self._quiet = clock.timelines(
            (at, self._opening(at) + length)
            for at, trace in enumerate(self._traces)
            for length, _ in (*trace.readiness, *trace.confirmations)
        )
        self._answers: dict[tuple[int, ...], tuple[CoptTrace, Timeline]] = {}

    def confirming(self, threshold: float) -> dict[str, Any]:
        """The options with which a thought ends, with no answer of its own, once it agrees with its draft."""
        return {"confirm": Claims(threshold, self._claims)} if any(self._claims) else {}

    def side_passes(self, problem: int) -> list[tuple[int, int]]:
        """The length of the raw stream at each of the early exit's, and its tokens. A hedge makes no others."""
        if not (readiness := self._traces[problem].readiness):
            return []
        words = self._caller.row(problem, {"early_exit": True}).prompt.early_exit
        return [(self._opening(problem) + length, 1 + len(words.check.tokens)) for length, _ in readiness if words]

    def _opening(self, problem: int) -> int:
        return self._asking[problem].starts.get("thinking", 0)

    def replies(self, options: Sequence[Mapping[str, Any]]) -> list[Attempt]:
        """Each problem's reply with its own `options`, with no draft."""
        rows = [self._follow(problem, THINK | dict(each)) for problem, each in enumerate(options)]
        self._generate([row for row in rows if self._diverges(row) and not row.done])
        return [self._reply(row) for row in rows]

    def _follow(self, problem: int, options: Mapping[str, Any]) -> Row:
        """The row, at the end of the closing that it forces, or else at the end of the thought."""
        row, trace = self._caller.row(problem, options), self._traces[problem]
        recorded = {"exit": dict(trace.readiness), "confirm": dict(trace.confirmations)}
        for token in trace.raw_ids[: self._asking[problem].ends.get("thinking", 0)]:
            if row.done or row.phase != "thinking":
                break
            row.advance(token)
            if row.due:
                asked, length = row.due.side_passes.items(), len(row.text)
                sides = {
                    name: _reply_of(side, recorded[name][length]) for name, side in asked if length in recorded[name]
                }
                row.resolve(SpanScores([], sides=sides))
        while (forced := row.next_choice().forced) and not row.done:
            row.advance(forced[0])
        return row

    def _diverges(self, row: Row) -> bool:
        return row.raw != self._traces[row.index].raw_ids[: len(row.raw)]

    def _context(self, row: Row) -> tuple[int, ...]:
        return (*self._caller.prompts[row.index], *row.raw)

    def _generate(self, rows: Sequence[Row]) -> None:
        """A prompt stops short of its close marker, so that its answer is decoded as one that follows thinking."""
        if not (rows := [row for row in rows if self._context(row) not in self._answers]):
            return
        markers = self._caller.markers
        options = {"thinking_format": replace(markers.format, before_close=""), "max_thinking_tokens": 0}
        prompts = [list(self._context(row)[: -len(markers.close + markers.after_close)]) for row in rows]
        traces, clock = self._caller.clocked(THINK | options, prompts, 2 + len(self._answers), role="thought")
        timelines = clock.timelines((at, 0) for at in range(len(rows)))  # A real call would not prefill the thought.
        self._answers |= zip(map(self._context, rows), zip(traces, timelines, strict=True), strict=True)

    def _reply(self, row: Row) -> Attempt:
        whole, closed = self._traces[row.index], len(row.raw)
        asks = row.rules.config.early_exit is not False or bool(row.thinking and row.thinking.confirm)
        timeline = (self._asking if asks else self._quiet)[row.index]
        if row.done and (self._diverges(row) or row.trace().confirmed):
            trace, cost = row.trace(), timeline.until(closed)
        elif not self._diverges(row):
            own = {name: getattr(_ended(row), name) for name in ("readiness", "confirmations", "side_tokens")}
            trace, cost = replace(whole, **own), timeline.whole()
        else:
            answer, later = self._answers[self._context(row)]
            closing = len(self._caller.markers.close + self._caller.markers.after_close)
            # It had the whole budget. The row takes as much of it as it has room for.
            for token in answer.raw_ids[closing:]:
                if not row.done:
                    row.advance(token)
            trace, steps = _ended(row), len(row.raw) - closed + closing
            if steps == len(answer.raw_ids):
                ending = ("answer", "answer_tokens", "finish_reason")
                trace = replace(trace, **{name: getattr(answer, name) for name in ending})
            cost = timeline.until(closed - closing).then(later.until(steps, shown="answer"))
        return Attempt(trace, replace(cost, tokens=trace.total_tokens + trace.side_tokens))


def _claim(caller: Caller, draft: CoptTrace) -> Claim | None:
    if draft.result is None or (side_pass := encode_result(caller.backend.vocabulary, draft.result)) is None:
        return None
    return Claim(draft.result, side_pass, draft.draft_tokens, draft.draft_steps)


def _reply_of(side: SidePass, probability: float) -> list[float]:
    """Log-probabilities from which a row reads this `probability` again."""
    yes = min(max(probability, 1e-300), 1 - 1e-16)
    reply = [0.0] * side.scored + [math.log(yes)] + [-math.inf] * (len(side.named) - 1)
    return [*reply[:-1], math.log1p(-yes)] if isinstance(side, YesOrNo) else reply


def _ended(row: Row) -> CoptTrace:
    if not row.done:
        row.interrupt("cancelled")
    return row.trace()
