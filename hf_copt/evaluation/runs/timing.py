"""Time the rows of a call: how long each was waited for once it had a slot, and its share of the call's time."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from hf_copt.core.events import Event, Phase, TokenEvent, VerdictEvent

clock = time.perf_counter


@dataclass(frozen=True)
class Cost:
    """What an attempt took, as results.jsonl has it. `seconds` is its share of the call's time; the rest are waits."""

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
    """One row's moments, in seconds from when it was given a slot.

    Attributes:
        moments: Those of the tokens of its raw stream.
        starts, ends: Where in that stream each phase has its tokens that are not markers.
        share: What the row has used of the call's time by a moment.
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

    def __init__(self, on_token: Callable[[Phase], None]) -> None:
        self._start, self._on_token = clock(), on_token
        self._admitted: list[float] = []
        self._rows: list[Timeline] = []  # with moments from the start of the call

    def admitting(self, prompts: Iterable[Sequence[int]]) -> Iterator[Sequence[int]]:
        """The same prompts. A back end reads each when it has a slot for it, and that starts the row's time."""
        for prompt in prompts:
            self._admitted.append(now := clock() - self._start)
            self._rows.append(Timeline(verdict=now))
            yield prompt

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

    def timelines(self, delayed: Iterable[tuple[int, int]] = ()) -> list[Timeline]:
        """Each row's timeline.

        Args:
            delayed: The row and the index of each token that waited for work that is not to count. That held up every
                running row, so for all of them the wait is cut to the mean time of the other tokens.
        """
        marks = [[start, *row.moments] for start, row in zip(self._admitted, self._rows, strict=True)]
        even = _evening(marks, [(row, at) for row, at in delayed if at + 1 < len(marks[row])])
        times = [even([row.verdict, *own]) for row, own in zip(self._rows, marks, strict=True)]
        used = sharing([own[1] for own in times], [max(own) for own in times])
        return [
            replace(
                row,
                moments=[moment - start for moment in moments],
                verdict=verdict - start,
                share=partial(_since, used, start),
            )
            for row, (verdict, start, *moments) in zip(self._rows, times, strict=True)
        ]


def _since(used: Callable[[float], float], start: float, moment: float) -> float:
    return used(start + moment) - used(start)


def _evening(marks: list[list[float]], delayed: list[tuple[int, int]]) -> Callable[[list[float]], list[float]]:
    """Moments as they would be without the delays. `marks` has each row's admission, and then its tokens' moments."""
    if not delayed:
        return list
    edges = np.unique(np.concatenate(marks))
    waits = [np.searchsorted(edges, marks[row][at : at + 2]) for row, at in delayed]
    late = np.zeros(len(edges))  # whether the time just before each edge is part of a delay
    for first, last in waits:
        late[first + 1 : last + 1] = 1
    # A first token waits for the prefill, and is no ordinary one.
    late_before = np.cumsum(late)
    ordinary = np.concatenate(
        [np.diff(own[1:])[np.diff(late_before[np.searchsorted(edges, own[1:])]) == 0] for own in marks]
    )
    if not len(ordinary):
        return list
    pace, mean = np.ones(len(edges)), ordinary.mean()
    for first, last in waits:
        if (wait := edges[last] - edges[first]) > mean:
            pace[first + 1 : last + 1] = np.minimum(pace[first + 1 : last + 1], mean / wait)
    saved = np.cumsum(np.diff(edges, prepend=edges[0]) * (1 - pace))
    return lambda moments: [float(moment) for moment in moments - np.interp(moments, edges, saved)]


def sharing(starts: Sequence[float], ends: Sequence[float]) -> Callable[[float], float]:
    """What one slot has used by a moment, if every instant is split evenly among the rows that are running."""
    edges = np.unique([0.0, *starts, *ends])
    running = np.searchsorted(sorted(starts), edges[:-1], "right") - np.searchsorted(sorted(ends), edges[:-1], "right")
    used = np.cumsum([0.0, *(np.diff(edges) / np.maximum(running, 1))])
    return lambda moment: float(np.interp(moment, edges, used))
