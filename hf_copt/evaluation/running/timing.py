"""Time the rows of a batch: how long each was waited for, and its share of the batch's time."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hf_copt.core.events import Event, TokenEvent, VerdictEvent

clock = time.perf_counter


@dataclass
class Times:
    """One row's seconds. The moments count from the start of its batch, and are `None` if they never came.

    Attributes:
        draft_began, draft_ended: The moments of the draft's first and last token.
        verdict, answer_began, end: Those of the verdict, of the first token after thinking, and of the last event.
        draft_share, share: Its share of the batch's time up to the verdict, and in all.
    """

    draft_began: float | None = None
    draft_ended: float = 0.0
    verdict: float = 0.0
    answer_began: float | None = None
    end: float = 0.0
    draft_share: float = 0.0
    share: float = 0.0

    def then(self, thought: "Times") -> "Times":
        """The times of this draft, rejected and followed by `thought`."""
        began = None if thought.answer_began is None else self.verdict + thought.answer_began
        return replace(self, answer_began=began, end=self.verdict + thought.end, share=self.draft_share + thought.share)

    def of_reply(self, unheld: bool) -> dict[str, Any]:
        """As results.jsonl has them. A draft is seen at its verdict, unless it is `unheld` as nothing can reject it."""
        first = self.answer_began or (self.draft_began if unheld else None) or self.end
        return {"seconds": self.share, "reply_seconds": self.end, "first_token_seconds": first}

    def of_draft(self) -> dict[str, Any]:
        """Those of the draft if a gate lets it stand, and in `ungated` if there were no gate."""
        ungated = {"reply_seconds": self.draft_ended, "first_token_seconds": self.draft_began or self.draft_ended}
        return {"seconds": self.draft_share, **dict.fromkeys(ungated, self.verdict), "ungated": ungated}


class RowClock:
    """An `on_event=` callback that notes each row's `Times`."""

    def __init__(self, rows: int) -> None:
        self._start = clock()
        self._rows = [Times() for _ in range(rows)]

    def __call__(self, event: Event) -> None:
        if not isinstance(event, TokenEvent | VerdictEvent):
            return
        row = self._rows[event.row]
        row.end = now = clock() - self._start
        if isinstance(event, VerdictEvent):
            row.verdict = now
        elif event.phase == "draft":
            row.draft_ended = now
            if row.draft_began is None and not event.marker:
                row.draft_began = now
        elif event.phase == "answer" and row.answer_began is None and not event.marker:
            row.answer_began = now

    def times(self) -> list[Times]:
        ends = [row.end for row in self._rows]
        drafts, wholes = shares([row.verdict for row in self._rows], ends), shares(ends, ends)
        return [replace(row, draft_share=drafts[at], share=wholes[at]) for at, row in enumerate(self._rows)]


def shares(moments: Sequence[float], ends: Sequence[float]) -> list[float]:
    """What a row has used by each of `moments`, if every instant is split evenly among the rows yet to end."""
    edges = np.array([0.0, *sorted(ends)])
    used = np.cumsum([0.0, *(np.diff(edges) / np.arange(len(ends), 0, -1))])
    return [float(share) for share in np.interp(moments, edges, used)]
