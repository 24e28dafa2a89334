"""A threshold that moves with the traffic, so that a given share of the rows think."""

import math
import threading
from collections import deque
from numbers import Real
from typing import Any

RECENT_SCORES = 256
# The share aimed at moves by 1 / PAYBACK_ROWS for each row that has thought too few or too many.
PAYBACK_ROWS = 40


def think_share(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"The share that thinks is {value!r}. Give a number between 0 and 1: 0.3 is 30%.")
    return float(value)


class ThinkShare:
    """Pass one object as `tau_a` to every call, from any thread, to think on the most doubtful `share` of drafts.

    A draft is ranked among the latest 256. Drafts that are rejected or kept without a score count towards the share.
    """

    def __init__(self, share: float) -> None:
        self.share = think_share(share)
        self._recent: dict[str, deque[float]] = {}  # by gate, since their scales differ
        self._owed = 0.0  # how many more rows should have thought by now
        self._lock = threading.Lock()

    def _threshold(self, gate: str, score: float) -> float:
        """The threshold for this score, which joins the recent ones. The caller then reports the verdict."""
        with self._lock:
            recent = self._recent.setdefault(gate, deque(maxlen=RECENT_SCORES))
            if not math.isnan(score):
                recent.append(score)
            ranked, wanted = sorted(recent), self.share + self._owed / PAYBACK_ROWS
        # Equal scores fall on one side together, until what is owed moves the threshold across them.
        standing = min(len(ranked), round((1 - wanted) * len(ranked)))
        return ranked[standing - 1] if standing > 0 else -math.inf

    def _snapshot(self, share: float) -> "ThinkShare":
        """One that aims at `share`, and starts from a copy of this one's history."""
        other = ThinkShare(share)
        with self._lock:
            other._recent, other._owed = {gate: recent.copy() for gate, recent in self._recent.items()}, self._owed
        return other

    def _count(self, thinks: bool) -> None:
        with self._lock:
            # Bounded, or a long stretch of drafts that no threshold decides would be paid back for as long.
            self._owed = max(-PAYBACK_ROWS, min(PAYBACK_ROWS, self._owed + self.share - thinks))

    def __repr__(self) -> str:
        return f"ThinkShare({self.share})"

    def __deepcopy__(self, memo: Any) -> "ThinkShare":
        """Configs are copied at every call, and must go on sharing the history."""
        return self


def is_share(value: object) -> bool:
    # Not by class: a self-contained recipe has its own copy of it.
    return hasattr(value, "_threshold") and hasattr(value, "share")
