"""The events that `on_event=` receives. `row` is the row's index in the returned tensor."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Literal

from hf_copt.core.trace import CoptTrace, Verdict, Window

Phase = Literal["draft", "thinking", "answer"]


@dataclass(frozen=True)
class TokenEvent:
    """A token joined the raw stream.

    `marker` is true for forced tokens, end tokens and the token that completes a close marker. `visible` says
    whether the model could see its rejected draft when it chose the token.
    """

    row: int
    phase: Phase
    token_id: int
    marker: bool
    visible: bool


@dataclass(frozen=True)
class VerdictEvent:
    """The draft was accepted or rejected. `tau_a` is the threshold that applied; the rest is as in `CoptTrace`."""

    row: int
    accepted: bool
    verdict: Verdict
    kappa_a: float | None
    # Not compared, so that an event made from the first four fields equals the one that was sent.
    gate: str = field(default="kappa", compare=False)
    score: float | None = field(default=None, compare=False)
    tau_a: float | None = field(default=None, compare=False)


@dataclass(frozen=True)
class ChunkEvent:
    """A chunk after the rejection was scored, and the draft is now `visible` or not."""

    row: int
    kappa_r: float | None
    visible: bool


@dataclass(frozen=True)
class ConfirmEvent:
    """The thought gave the rejected draft's `result` this `probability`. If `confirmed`, the draft is the answer."""

    row: int
    result: str
    probability: float
    confirmed: bool


@dataclass(frozen=True)
class TraceEvent:
    """A row has finished. Rows may finish in any order."""

    row: int
    trace: CoptTrace


@dataclass(frozen=True)
class WindowEvent:
    """`done` of the `total` windows of the row's document have been read. The last event has the `windows`."""

    row: int
    done: int
    total: int
    windows: tuple[Window, ...] = ()


Event = TokenEvent | VerdictEvent | ChunkEvent | ConfirmEvent | TraceEvent | WindowEvent


class TraceRecorder:
    """An `on_event=` callback that collects traces, for hosts such as `pipeline` that return only text.

    `traces` grows by one for each generated sequence, in the order of the results.
    """

    def __init__(self) -> None:
        self.traces: list[CoptTrace] = []
        self._finished: list[int] = []  # the rows of the latest call that have their traces, in order

    def __call__(self, event: Event) -> None:
        place = bisect_left(self._finished, event.row)
        if self._finished[place : place + 1] == [event.row]:  # a finished row sends no more, so this is another call
            self._finished, place = [], 0
        # By field, not by class: a self-contained recipe has its own copy of the event classes.
        if (trace := getattr(event, "trace", None)) is not None:
            self.traces.insert(len(self.traces) - len(self._finished) + place, trace)
            self._finished.insert(place, event.row)
