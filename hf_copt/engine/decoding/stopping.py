"""Stopping criteria, deadlines and guards.

Criteria see the prompt and the answers so far, one column at a time, because many of them remember a match for good.
A column is shown once every row has reached it or finished, so a row that is ahead may be cut back.
"""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import MaxTimeCriteria

from hf_copt.core.rows.row import Row


def is_guard(criterion: object) -> bool:
    # Not by class: a self-contained recipe has its own copy of it.
    return hasattr(criterion, "_phase_loops")


class Watch:
    """Ends rows from outside. Call `step` after each step."""

    def __init__(self, criteria: Sequence[Any], rows: list[Row], prompts: Tensor, pad: int) -> None:
        self._rows, self._seen, self._pad = rows, prompts, pad
        self._guards = [criterion for criterion in criteria if is_guard(criterion)]
        self._clocks = [criterion for criterion in criteria if type(criterion) is MaxTimeCriteria]
        self._criteria = [c for c in criteria if not is_guard(c) and type(c) is not MaxTimeCriteria]
        self._shown = 0
        self._watched = {row.index for row in rows} if self._criteria else set()
        for guard in self._guards:
            guard._start_call(len(rows))
        self._ordinary = all(row.phase == "answer" for row in rows)
        self._true_of_prompt = [] if self._ordinary else [self._poll(criterion) for criterion in self._criteria]

    def settled_length(self, row: Row) -> int:
        """How many of the row's returned tokens no criterion can take back."""
        start, length = row.transcript.answer_start, len(row.transcript.ids)
        return length if start is None or row.index not in self._watched else min(length, start + self._shown)

    def step(self) -> None:
        late = any(time.time() - clock.initial_timestamp > clock.max_time for clock in self._clocks)
        if late or any(guard._expired() for guard in self._guards):
            for row in self._rows:
                if not row.done:
                    row.interrupt("time_limit")
        if not self._criteria:
            return
        # Asking before the first column tells a cancel from a match, so that a cancel keeps a whole draft.
        if not self._ordinary and (self._shown == 0 or not self._column_ready()):
            self._look_for_cancel()
        while self._column_ready():
            self._show_column()

    def report(self) -> None:
        """Tell each guard which rows it stopped."""
        for guard in self._guards:
            guard._lengths = torch.tensor([len(row.transcript.ids) for row in self._rows])
            guard._endings = [row.finish_reason for row in self._rows]
            own = ("repeated_block", "time_limit") if guard._expired() else ("repeated_block",)
            guard.reasons = [row.finish_reason if row.finish_reason in own else None for row in self._rows]

    def _ask(self, criterion: Any) -> list[bool]:
        return torch.as_tensor(criterion(self._seen, None)).expand(len(self._rows)).tolist()

    def _poll(self, criterion: Any) -> list[bool]:
        """Ask with no new column. smolagents' criterion adds the last token to a text at every call: undo that."""
        texts = {name: value for name, value in getattr(criterion, "__dict__", {}).items() if isinstance(value, str)}
        fired = self._ask(criterion)
        for name, value in texts.items():
            if str(getattr(criterion, name)).startswith(value):
                setattr(criterion, name, value)
        return fired

    def _has_column(self, row: Row) -> bool:
        return row.index in self._watched and row.transcript.answer_length > self._shown

    def _column_ready(self) -> bool:
        return any(map(self._has_column, self._rows)) and all(row.done or self._has_column(row) for row in self._rows)

    def _look_for_cancel(self) -> None:
        for criterion, ignored in zip(self._criteria, self._true_of_prompt, strict=True):
            for row, fired in zip(self._rows, self._poll(criterion), strict=True):
                if fired and not (ignored[row.index] and self._shown == 0):
                    self._watched.discard(row.index)
                    if not row.done:
                        row.interrupt("cancelled")

    def _show_column(self) -> None:
        showing = list(filter(self._has_column, self._rows))
        column = [self._pad] * len(self._rows)
        for row in showing:
            column[row.index] = row.transcript.ids[self.settled_length(row)]
        self._seen = torch.cat([self._seen, self._seen.new_tensor(column)[:, None]], 1)
        self._shown += 1
        answers = [self._ask(criterion) for criterion in self._criteria]
        for row in showing:
            if any(fired[row.index] for fired in answers):
                self._watched.discard(row.index)
                row.stop_at(self._shown)
