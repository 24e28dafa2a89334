"""Time the rows of a batch: how long each was waited for, and its share of the batch's time."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from hf_copt.core.events import Event, Phase, TokenEvent, VerdictEvent

clock = time.perf_counter


@dataclass(frozen=True)
class Cost:
    """What an attempt took, as results.jsonl has it. `seconds` is its share of the batch's time; the rest are waits."""

    tokens: int
    steps: int
    seconds: float
    reply_seconds: float
    first_token_seconds: float

    def then(self, later: "Cost") -> "Cost":
        """The cost of this, of which nothing is shown, followed by `later`."""
        sums = Cost(*(own + other for own, other in zip(vars(self).values(), vars(later).values(), strict=True)))
        return replace(sums, first_token_seconds=self.reply_seconds + later.first_token_seconds)


@dataclass
class Timeline:
    """One row's moments, in seconds from the start of its batch.

    Attributes:
        moments: Those of the tokens of its raw stream.
        starts, ends: Where in that stream each phase has its tokens that are not markers.
        share: What the row has used of the batch's time by a moment.
    """

    moments: list[float] = field(default_factory=list)
    verdict: float = 0.0
    starts: dict[Phase, int] = field(default_factory=dict)
    ends: dict[Phase, int] = field(default_factory=dict)
    share: Callable[[float], float] = float

    def until(self, steps: int, shown: Phase | None = None, judged: bool = False) -> Cost:
        """The cost of the first `steps` tokens, with their verdict if they are `judged`.

        A user first sees the phase `shown`, or else nothing before the end.
        """
        end = max([*self.moments[:steps][-1:], self.verdict if judged else 0.0])
        first = self.moments[self.starts[shown]] if shown in self.starts else end
        return Cost(steps, steps, self.share(end), end, min(first, end))

    def whole(self, shown: Phase = "answer") -> Cost:
        return self.until(len(self.moments), shown, judged=True)


class RowClock:
    """An `on_event=` callback that notes each row's `Timeline`, and tells `on_token` of each token's phase."""

    def __init__(self, rows: int, on_token: Callable[[Phase], None]) -> None:
        self._start, self._on_token = clock(), on_token
        self._rows = [Timeline() for _ in range(rows)]

    def __call__(self, event: Event) -> None:
        if isinstance(event, VerdictEvent):
            self._rows[event.row].verdict = clock() - self._start
        elif isinstance(event, TokenEvent):
            row = self._rows[event.row]
            if not event.marker:
                row.starts.setdefault(event.phase, len(row.moments))
                row.ends[event.phase] = len(row.moments) + 1
            row.moments.append(clock() - self._start)
            self._on_token(event.phase)

    def timelines(self, delayed: Collection[int] = ()) -> list[Timeline]:
        """The tokens at the indices `delayed` waited for work that is not to count, and get the others' mean time."""
        rows = [replace(row, moments=_evened(row.moments, delayed)) for row in self._rows]
        share = sharing([max([row.verdict, *row.moments[-1:]]) for row in rows])
        return [replace(row, share=share) for row in rows]


def _evened(moments: list[float], delayed: Collection[int]) -> list[float]:
    gaps, late = np.diff([0.0, *moments]), np.isin(np.arange(len(moments)), list(delayed))
    ordinary = gaps[1:][~late[1:]]  # The first token waits for the prefill.
    if not late.any() or not len(ordinary):
        return moments
    return [float(moment) for moment in np.cumsum(np.where(late, ordinary.mean(), gaps))]


def sharing(ends: Sequence[float]) -> Callable[[float], float]:
    """What a row has used by a moment, if every instant is split evenly among the rows yet to end."""
    edges = np.array([0.0, *sorted(ends)])
    used = np.cumsum([0.0, *(np.diff(edges) / np.arange(len(ends), 0, -1))])
    return lambda moment: float(np.interp(moment, edges, used))
