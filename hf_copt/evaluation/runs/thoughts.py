"""Think once for each problem, and get from that thought the reply of any options that would close it sooner.

A `Row` with those options is given the thought token by token, with no model, until it closes thinking. So the place
and the closing words are those of a real call. Only the answer that follows is generated.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hf_copt.core.gates import SpanScores
from hf_copt.core.rows.row import Row
from hf_copt.core.trace import CoptTrace
from hf_copt.evaluation.runs.generating import UNSCORED, Attempt, Caller
from hf_copt.evaluation.runs.timing import Timeline

THINK = {**UNSCORED, "draft": False}


class Thoughts:
    """The longest thought that each problem may have: it never exits early, and leaves its answer the least room."""

    def __init__(self, caller: Caller, asks: bool) -> None:
        """If it `asks`, the thought has the side passes of `early_exit`."""
        self._caller = caller
        longest = {"early_exit": math.inf if asks else False, "min_answer_tokens": caller.answer_reserve(0)}
        self._traces, clock = caller.clocked(THINK | longest, caller.prompts)
        self._asking = clock.timelines()
        # A side pass holds up every running row, and must not be charged to a method that makes none.
        self._quiet = clock.timelines((at, step) for at in range(len(self._traces)) for step, _ in self.side_passes(at))
        self._answers: dict[tuple[int, ...], tuple[CoptTrace, Timeline]] = {}

    def side_passes(self, problem: int) -> list[tuple[int, int]]:
        """The length of the raw stream at each, and its tokens."""
        trace, opening = self._traces[problem], self._asking[problem].starts.get("thinking", 0)
        return [(opening + length, trace.side_tokens // len(trace.readiness)) for length, _ in trace.readiness]

    def replies(self, options: Sequence[Mapping[str, Any]]) -> list[Attempt]:
        """Each problem's reply with its own `options`, with no draft."""
        rows = [self._follow(problem, THINK | dict(each)) for problem, each in enumerate(options)]
        self._generate([row for row in rows if self._diverges(row) and not row.done])
        return [self._reply(row) for row in rows]

    def _follow(self, problem: int, options: Mapping[str, Any]) -> Row:
        """The row, at the end of the closing that it forces, or else at the end of the thought."""
        row, trace = self._caller.row(problem, options), self._traces[problem]
        readiness = iter(trace.readiness)
        for token in trace.raw_ids[: self._asking[problem].ends.get("thinking", 0)]:
            if row.done or row.phase != "thinking":
                break
            row.advance(token)
            if row.due:
                yes = min(max(next(readiness)[1], 1e-300), 1 - 1e-16)
                row.resolve(SpanScores([], no_log_odds=math.log1p(-yes) - math.log(yes)))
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
        timeline = (self._asking if row.rules.config.early_exit is not False else self._quiet)[row.index]
        if not self._diverges(row):
            trace = _ended(row)
            trace, cost = replace(whole, readiness=trace.readiness, side_tokens=trace.side_tokens), timeline.whole()
        elif row.done:
            trace, cost = row.trace(), timeline.until(closed)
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


def _ended(row: Row) -> CoptTrace:
    if not row.done:
        row.interrupt("cancelled")
    return row.trace()
