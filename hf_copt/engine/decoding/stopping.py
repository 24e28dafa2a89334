"""Stopping criteria, deadlines and guards, and the streaming of the tokens that they can no longer take back.

Criteria see the prompt and the answers so far, one column at a time, because many of them remember a match for good.
A column is shown once every row has reached it or finished, so a row that is ahead may be cut back.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from transformers import MaxTimeCriteria, StoppingCriteria, StoppingCriteriaList

from hf_copt.core.rows.row import Row
from hf_copt.core.trace import FinishReason

SNAPSHOT_DEPTH = 4
MAX_COPIED_ITEMS = 1024  # a record of matches has an entry for each row; anything larger is a table


def is_guard(criterion: object) -> bool:
    # Not by class: a self-contained recipe has its own copy of it.
    return hasattr(criterion, "_phase_loops")


def sees_whole_batch(criterion: object) -> bool:
    """Whether it must be shown all rows at once. Deadlines and guards are applied row by row."""
    return not is_guard(criterion) and type(criterion) is not MaxTimeCriteria


class StoppingChecks:
    """Applies stopping criteria and deadlines to the answers. Call `step` after each step.

    Args:
        rows: All of the call's, or none if they are read lazily. The call may then have no end, so each row has a
            deadline of its own, and there are no criteria that see the whole batch.
    """

    def __init__(self, criteria: Sequence[Any], rows: list[Row], prompts: Tensor, pad: int) -> None:
        self._rows, self._seen, self._pad = rows, prompts, pad
        self._admitted: dict[Row, float] = {}  # when, for those that are not final yet
        self._endings: dict[int, tuple[int, FinishReason | None]] = {}  # for the guards
        self._guards = [criterion for criterion in criteria if is_guard(criterion)]
        self._clocks = [criterion for criterion in criteria if type(criterion) is MaxTimeCriteria]
        self._criteria = list(filter(sees_whole_batch, criteria))
        self._shown = 0
        self._watched = {row.index for row in rows} if self._criteria else set()
        for guard in self._guards:
            guard._start_call(len(rows))
        self._ordinary = all(row.markers is None for row in rows)
        self._true_of_prompt = [] if self._ordinary else [self._poll(criterion) for criterion in self._criteria]

    def settled_length(self, row: Row) -> int:
        """How many of the row's returned tokens no criterion can take back."""
        return row.transcript.watched[self._shown] if self._has_column(row) else len(row.transcript.ids)

    def admit(self, rows: list[Row]) -> None:
        self._admitted |= dict.fromkeys(rows, time.monotonic())

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The rows' own deadlines do not run while the caller works on a reply, or on the next prompt."""
        start = time.monotonic()
        yield
        pause = time.monotonic() - start
        self._admitted = {row: since + pause for row, since in self._admitted.items()}

    def call_is_late(self) -> bool:
        late = any(time.time() - clock.initial_timestamp > clock.max_time for clock in self._clocks)
        return bool(self._rows) and (late or any(guard._expired() for guard in self._guards))

    def final_rows(self) -> list[Row]:
        """The rows that have finished, and that no criterion can cut back any more. Each is returned once."""
        final = [row for row in self._admitted if row.done and not self._has_column(row)]
        for row in final:
            del self._admitted[row]
            if self._guards:
                self._endings[row.index] = len(row.transcript.ids), row.finish_reason
        return final

    def step(self) -> None:
        limits = [*(clock.max_time for clock in self._clocks), *(guard.max_seconds for guard in self._guards)]
        late, allowed = self.call_is_late(), min((limit for limit in limits if limit is not None), default=math.inf)
        for row, since in self._admitted.items():
            if not row.done and (late or time.monotonic() - since > allowed):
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
        endings = [ending for _, ending in sorted(self._endings.items())]
        for guard in self._guards:
            guard._end_call([length for length, _ in endings], [reason for _, reason in endings])

    def _ask(self, criterion: Any, ids: Tensor) -> list[bool]:
        return torch.as_tensor(criterion(ids, None)).expand(len(self._rows)).tolist()

    def _poll(self, criterion: Any, ids: Tensor | None = None) -> list[bool]:
        """Ask with no new column. If that only adds the last token to a text again, as in smolagents, undo it."""
        ids = self._seen if ids is None else ids
        if self._ordinary:  # such a call may have no tokenizer
            return self._ask(criterion, ids)
        texts = {name: value for name, value in getattr(criterion, "__dict__", {}).items() if isinstance(value, str)}
        fired = self._ask(criterion, ids)
        for name, text in texts.items():
            now = getattr(criterion, name, None)
            if isinstance(now, str) and now != text and now.startswith(text):
                last = (self._rows[0].rules.vocabulary.piece(token).strip() for token in ids[:, -1].tolist())
                if now.removeprefix(text).strip() in last:
                    setattr(criterion, name, text)
                    fired = [False] * len(fired)
        return fired

    def _has_column(self, row: Row) -> bool:
        return row.index in self._watched and len(row.transcript.watched) > self._shown

    def _column_ready(self) -> bool:
        return any(map(self._has_column, self._rows)) and all(row.done or self._has_column(row) for row in self._rows)

    def _look_for_cancel(self) -> None:
        for criterion, ignored in zip(self._criteria, self._true_of_prompt, strict=True):
            for row, fired in zip(self._rows, self._poll(criterion), strict=True):
                if fired and not (ignored[row.index] and self._shown == 0):
                    self._cancel(row)

    def _show_column(self) -> None:
        showing = list(filter(self._has_column, self._rows))
        column = [self._pad] * len(self._rows)
        for row in showing:
            column[row.index] = row.transcript.ids[self.settled_length(row)]
        before, self._seen = self._seen, torch.cat([self._seen, self._seen.new_tensor(column)[:, None]], 1)
        self._shown += 1
        matched: dict[int, bool] = {}
        for criterion in self._criteria:
            earlier = _snapshot(criterion)
            fired = self._ask(criterion, self._seen)
            if stopped := [row.index for row in showing if fired[row.index]]:
                # One that would have fired without the new token has not matched it, but is cancelling.
                anyway = self._poll(earlier, before) if self._shown > 1 else [False] * len(fired)
                matched |= {index: matched.get(index, False) or not anyway[index] for index in stopped}
        for index, match in matched.items():
            if match:
                self._watched.discard(index)
                self._rows[index].stop_at(self._shown)
            else:
                self._cancel(self._rows[index])

    def _cancel(self, row: Row) -> None:
        self._watched.discard(row.index)
        if not row.done:
            row.interrupt("cancelled")


def _copy_cell(cell: CellType, copy: Callable[[Any], Any]) -> CellType:
    try:
        contents = cell.cell_contents
    except ValueError:  # a variable that has no value yet
        return cell
    return CellType(copy(contents))


def _snapshot(value: Any, depth: int = SNAPSHOT_DEPTH) -> Any:
    """A copy of a criterion with its own record of matches. It shares flags, events and tokenizers."""
    inner = partial(_snapshot, depth=depth - 1)
    if depth < 0 or isinstance(value, type):
        return value
    if isinstance(value, MethodType) and depth == SNAPSHOT_DEPTH:
        return MethodType(value.__func__, _snapshot(value.__self__))
    if isinstance(value, FunctionType):
        cells = tuple(_copy_cell(cell, inner) for cell in value.__closure__ or ())
        function = FunctionType(value.__code__, value.__globals__, None, inner(value.__defaults__), cells)
        function.__kwdefaults__ = value.__kwdefaults__
        return function
    if type(value) in (list, tuple, StoppingCriteriaList):
        return type(value)(map(inner, value)) if len(value) <= MAX_COPIED_ITEMS else value
    if isinstance(value, set | dict) or (hasattr(type(value), "__array__") and getattr(value, "ndim", 0) == 1):
        return value if len(value) > MAX_COPIED_ITEMS else value.clone() if isinstance(value, Tensor) else value.copy()
    kind: Any = type(value)
    plain = kind.__new__ is object.__new__ and not getattr(kind, "__slots__", ())
    if plain and hasattr(value, "__dict__") and (depth == SNAPSHOT_DEPTH or isinstance(value, StoppingCriteria)):
        twin = object.__new__(kind)
        vars(twin).update({name: inner(member) for name, member in vars(value).items()})
        return twin
    return value


class Stream:
    """Hands the returned tokens to a streamer, column by column, as soon as they are final."""

    def __init__(self, streamer: Any, rows: list[Row], checks: StoppingChecks, pad: int) -> None:
        self._streamer, self._rows, self._checks, self._pad = streamer, rows, checks, pad
        self._sent = 0

    def flush(self) -> None:
        final = [self._checks.settled_length(row) for row in self._rows]
        waiting = [n for n, row in zip(final, self._rows, strict=True) if not row.done or n < len(row.transcript.ids)]
        while self._sent < min(waiting, default=max(final)):
            column = (row.transcript.ids[self._sent : self._sent + 1] or [self._pad] for row in self._rows)
            self._streamer.put(torch.tensor([token for (token,) in column]))
            self._sent += 1
