"""Share the wall-clock time of a batch among its rows."""

import time
from collections.abc import Sequence

import numpy as np

from hf_copt.core.events import Event, TokenEvent, VerdictEvent

clock = time.perf_counter


class RowClock:
    """An `on_event=` callback that notes when each row had its verdict and its last token."""

    def __init__(self, rows: int) -> None:
        self._start = clock()
        self._verdicts, self._ends = [0.0] * rows, [0.0] * rows

    def __call__(self, event: Event) -> None:
        if isinstance(event, TokenEvent | VerdictEvent):
            self._ends[event.row] = clock() - self._start
        if isinstance(event, VerdictEvent):
            self._verdicts[event.row] = self._ends[event.row]

    def seconds(self) -> list[tuple[float, float]]:
        """Each row's share up to its verdict, and in all."""
        return list(zip(shares(self._verdicts, self._ends), shares(self._ends, self._ends), strict=True))


def shares(moments: Sequence[float], ends: Sequence[float]) -> list[float]:
    """What a row has used by each of `moments`, if every instant is split evenly among the rows yet to end."""
    edges = np.array([0.0, *sorted(ends)])
    used = np.cumsum([0.0, *(np.diff(edges) / np.arange(len(ends), 0, -1))])
    return [float(share) for share in np.interp(moments, edges, used)]
