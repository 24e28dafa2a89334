"""Storage for one tensor that grows by columns: keys, values, or what is recorded for a replay."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_copt.engine.compat import to_device

BatchIndex = slice | Tensor
ALL_ROWS = slice(None)
MIN_SPARE_COLUMNS = 256


class Store(Protocol):
    """Columns `start` to `end` of a `(rows, heads, columns, width)` tensor."""

    start: int
    end: int

    def append(self, columns: Tensor) -> None: ...

    def read(self, first: int, stop: int | None = None, rows: BatchIndex = ALL_ROWS) -> Tensor:
        """Columns `first` to `stop` of `rows`."""

    def followed_by(self, first: int, columns: Tensor, rows: BatchIndex) -> Tensor:
        """What `read` would give for `rows` if `columns` had been appended. It may be overwritten by the next call."""

    def shares(self, rows: BatchIndex) -> bool:
        """Whether `read` gives a view for these rows, rather than a copy."""

    def write(self, row: int, first: int, columns: Tensor) -> None:
        """Overwrite one row from column `first` on. `columns` is `(1, heads, n, width)`."""

    def forget(self, before: int) -> None:
        """Columns before this one will not be read again."""

    def widen(self, first: int) -> None:
        """Hold the columns from `first` on. Those that are new are zeros."""

    def renumber(self, shift: int) -> None:
        """Subtract `shift` from every column's number."""

    def select(self, rows: Sequence[int]) -> None:
        """Keep these rows, in this order."""


class Columns:
    """A preallocated `Store`. Appending copies nothing, except when the spare eighth is used up.

    Args:
        most: An upper bound on `end`, beyond which no room is reserved.
        offload: Hold the columns in host memory, and bring them to the device for each read.
    """

    def __init__(self, most: int | None = None, offload: bool = False, spare: int = MIN_SPARE_COLUMNS) -> None:
        self.start = self.end = 0
        self.offset = 0  # the number of the buffer's first column
        self.buffer = torch.empty(0, 0, 0, 0)
        self._most, self._offload, self._min_spare = most, offload, spare
        self._device = self.buffer.device
        self._pinned = False

    def append(self, columns: Tensor) -> None:
        count = columns.shape[2]
        if self.buffer.shape[0] == 0:
            self._device = columns.device
            # No spare room yet: it would add to the peak that a prompt's pass makes.
            self.buffer = columns.new_empty(columns.shape, device="cpu" if self._offload else columns.device)
            self.start = self.offset = self.end
        self.reserve(count)
        self.buffer.narrow(2, self.end - self.offset, count).copy_(columns)
        self.end += count

    def reserve(self, count: int) -> None:
        if self.end + count - self.offset <= self.buffer.shape[2]:
            return
        if self._pinned:
            self._move_to_front(self._live().clone())
        else:
            self._reallocate(self._capacity(count))

    def pin(self, buffer: Tensor) -> None:
        """Move into `buffer` and stay there, for captured steps. They read all of it, so the rest is zeroed."""
        count = self.end - self.start
        if count:
            buffer[:, :, :count] = self._live()
        buffer[:, :, count:] = 0
        self.buffer, self.offset, self._pinned = buffer, self.start, True

    def read(self, first: int, stop: int | None = None, rows: BatchIndex = ALL_ROWS) -> Tensor:
        if first < self.start:
            raise RuntimeError(f"Column {first} was freed: the cache holds {self.start} to {self.end}.")
        columns = self.buffer.narrow(2, first - self.offset, (self.end if stop is None else stop) - first)
        if rows is not ALL_ROWS:
            columns = columns[rows if isinstance(rows, slice) else rows.to(columns.device)]
        return columns.to(self._device, copy=True) if self._offload else columns

    def followed_by(self, first: int, columns: Tensor, rows: BatchIndex) -> Tensor:
        if self._pinned or not self.shares(rows):
            return torch.cat([self.read(first, rows=rows), columns], 2)
        count = columns.shape[2]
        self.reserve(count)
        seen = self.read(first, self.end + count, rows)
        seen[:, :, -count:] = columns
        return seen

    def shares(self, rows: BatchIndex) -> bool:
        return isinstance(rows, slice) and not self._offload

    def write(self, row: int, first: int, columns: Tensor) -> None:
        self.buffer[row : row + 1].narrow(2, first - self.offset, columns.shape[2]).copy_(columns)

    def forget(self, before: int) -> None:
        if before > self.start:
            self.start = min(before, self.end)
            if not self._pinned and self.start - self.offset > self._spare():
                self._reallocate(self._capacity(0))

    def widen(self, first: int) -> None:
        if first < self.start:
            live, self.start = pad(self._live(), (0, 0, self.start - first, 0)), first
            self._move_to_front(live)

    def renumber(self, shift: int) -> None:
        self.start, self.end, self.offset = self.start - shift, self.end - shift, self.offset - shift
        if self._pinned and self.offset < 0:  # a captured step has a column of the mask for each of the buffer's
            self._move_to_front(self._live().clone())

    def select(self, rows: Sequence[int]) -> None:
        if self.buffer.shape[0] == 0:
            return
        if not moves_in_place(rows, len(self.buffer)):
            self.buffer = self.buffer[list(rows)]
            return
        live = self._live()
        for slot, row in enumerate(rows):
            if slot != row:
                live[slot] = live[row]
        self.buffer = self.buffer[: len(rows)]

    def _live(self) -> Tensor:
        return self.buffer[:, :, self.start - self.offset : self.end - self.offset]

    def _move_to_front(self, live: Tensor) -> None:
        """Hold `live`, a copy of the columns: in the pinned buffer, if there is one and they fit."""
        home, self.buffer, self.offset = self.buffer, live, self.start
        self._pinned = self._pinned and live.shape[2] <= home.shape[2]
        if self._pinned:
            self.pin(home)

    def _spare(self) -> int:
        return max(self._min_spare, (self.end - self.start) * self._min_spare // (8 * MIN_SPARE_COLUMNS))

    def _capacity(self, count: int) -> int:
        stop = self.end + count + self._spare()
        if self._most is not None and self._most >= self.end + count:
            stop = min(stop, self._most)
        return stop - self.start

    def _reallocate(self, capacity: int) -> None:
        live = self._live()
        self.buffer = live.new_empty(*live.shape[:2], capacity, live.shape[3])
        self.buffer[:, :, : live.shape[2]] = live
        self.offset = self.start


def join_rows(store: Store, source: Store, slots: Sequence[int], first: int) -> None:
    """Put the rows of `source` in place of `slots`, so that they end at the last column. `first` is the first needed.

    The rest of those slots is zeroed, since a mask would not hide a NaN that an earlier row had left there.
    """
    store.widen(first)
    width = store.end - store.start
    for row, slot in enumerate(slots):
        columns = source.read(max(source.start, source.end - width), rows=slice(row, row + 1))
        store.write(slot, store.start, pad(columns, (0, 0, width - columns.shape[2], 0)))


def as_index(slots: Sequence[int], device: torch.device) -> BatchIndex:
    """Ascending `slots` as a slice if they are adjacent, since that selects without a copy."""
    return slice(slots[0], slots[-1] + 1) if slots[-1] - slots[0] == len(slots) - 1 else to_device(slots, device)


def moves_in_place(rows: Sequence[int], size: int) -> bool:
    """Whether selecting `rows` only moves rows from beyond the new end into the slots before it."""
    return len(rows) <= size and all(row == slot or row >= len(rows) for slot, row in enumerate(rows))
