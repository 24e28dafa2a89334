"""Each row's wait, and its share of a call's time, on a clock that the tests move."""

import pytest

from hf_copt.core.events import TokenEvent, VerdictEvent
from hf_copt.evaluation.runs import timing
from hf_copt.evaluation.runs.timing import Cost, RowClock


def clocked(monkeypatch, *rows):
    """A clock that has seen rows, each given as the moment of its admission and then those of its tokens."""
    now = [0]
    monkeypatch.setattr(timing, "clock", lambda: now[0])
    clock = RowClock(lambda phase: None)
    admitting = clock.admitting([[0]] * len(rows))
    for now[0], row, at in sorted((moment, row, at) for row, own in enumerate(rows) for at, moment in enumerate(own)):
        if at:
            clock(TokenEvent(row, "answer", 0, False, True))
        else:
            next(admitting)
    return clock


def test_a_row_waits_from_its_admission_and_shares_each_instant_with_those_that_run(monkeypatch):
    costs = [line.whole() for line in clocked(monkeypatch, [0, 1, 2], [0, 1, 2, 4, 8], [2, 4]).timelines()]
    assert [(cost.first_token_seconds, cost.reply_seconds) for cost in costs] == [(1, 2), (1, 8), (2, 2)]
    assert [cost.seconds for cost in costs] == pytest.approx([1, 1 + 1 + 4, 1])


def test_one_rows_side_pass_is_taken_off_the_wait_of_every_row_that_it_held_up(monkeypatch):
    clock = clocked(monkeypatch, [0, 1, 2, 3, 9, 15, 16], [2, 3, 9, 15, 16], [16, 17])
    lines = clock.timelines(delayed=[(0, 3), (1, 2), (2, 5)])
    assert [line.moments for line in lines] == [pytest.approx(range(1, tokens + 1)) for tokens in (6, 4, 1)]
    assert sum(line.whole().seconds for line in lines) == pytest.approx(7)


def test_a_reply_is_first_seen_at_its_verdict_or_after_its_thinking(monkeypatch):
    monkeypatch.setattr(timing, "clock", iter(range(100)).__next__)
    clock = RowClock(lambda phase: None)
    list(clock.admitting([[0]]))
    for phase, marker in (("draft", True), ("draft", False), ("draft", False)):
        clock(TokenEvent(0, phase, 0, marker, True))
    clock(VerdictEvent(0, False, "score", 1.0))
    for phase, marker in (("thinking", False), ("answer", True), ("answer", False), ("answer", False)):
        clock(TokenEvent(0, phase, 0, marker, True))
    (timeline,) = clock.timelines()
    assert timeline.until(3, judged=True) == Cost(3, 3, 4, 4, 4)
    assert (timeline.whole(), timeline.whole("draft").first_token_seconds) == (Cost(7, 7, 8, 8, 7), 2)
    assert timeline.until(3, judged=True).then(timeline.whole()) == Cost(10, 10, 12, 12, 11)
    assert clock.timelines(delayed=[(0, 3)])[0].moments == pytest.approx([1, 2, 3, 4, 5, 6, 7])
