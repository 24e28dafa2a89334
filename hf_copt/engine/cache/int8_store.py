"""A column store that holds all but its latest columns as INT8."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_copt.engine.cache.store import ALL_ROWS, BatchIndex, Columns

# For each granularity: the tokens in a block, and the axes of `(rows, heads, blocks, tokens, width)` with one scale.
GRANULARITIES = {"token": (1, (4,)), "head": (64, (3, 4)), "channel": (64, (3,))}
LEVELS = 127
SPARE_COLUMNS = 32


class Int8Store:
    """A `Store` of whole INT8 blocks, followed by at least `recent_window` columns at full precision.

    Blocks are numbered in the order of their quantisation, and block 0 starts at column `_origin`.
    """

    def __init__(self, recent_window: int, granularity: str) -> None:
        self._recent_window = recent_window
        self.block, self._axes = GRANULARITIES[granularity]
        self._start_at(0)

    def _start_at(self, column: int) -> None:
        self.start = self.end = self._origin = column
        self._codes = Columns(spare=SPARE_COLUMNS)
        self._scales = Columns(spare=SPARE_COLUMNS // self.block)
        self._recent = torch.empty(0, 0, 0, 0)

    @property
    def _boundary(self) -> int:
        """The first column at full precision."""
        return self.end - self._recent.shape[2]

    def append(self, columns: Tensor) -> None:
        if len(self._recent):
            recent = torch.cat([self._recent, columns], 2)
        else:
            recent, self._origin = columns, self.end
        count = max(0, recent.shape[2] - self._recent_window) // self.block * self.block
        if count:
            codes, scales = self._quantise(recent[:, :, :count])
            self._codes.append(codes)
            self._scales.append(scales)
        # A slice would keep the quantised columns' memory alive.
        self._recent = recent[:, :, count:].clone() if count or recent is columns else recent
        self.end += columns.shape[2]

    def _quantise(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        blocks = columns.unflatten(2, (-1, self.block)).float()
        scales = (blocks.abs().amax(self._axes, keepdim=True) / LEVELS).to(columns.dtype)
        scales = scales.clamp_min(torch.finfo(columns.dtype).tiny)
        codes = (blocks / scales).round_().clamp_(-LEVELS, LEVELS).to(torch.int8)
        return codes.flatten(2, 3), scales.squeeze(3)

    def _parts(self, first: int, stop: int, rows: BatchIndex = ALL_ROWS) -> tuple[Tensor, Tensor, Tensor, int]:
        """The blocks that overlap the columns, their scales, the recent columns, and the codes before `first`."""
        recent = self._recent[:, :, max(0, first - self._boundary) : max(0, stop - self._boundary)]
        recent = recent[rows if isinstance(rows, slice) else rows.to(recent.device)]
        if first >= self._boundary:
            return recent[:, :, :0].to(torch.int8), recent[:, :, :0], recent, 0
        low, lead = divmod(first - self._origin, self.block)
        high = -((self._origin - min(stop, self._boundary)) // self.block)
        codes = self._codes.read(low * self.block, high * self.block, rows)
        return codes, self._scales.read(low, high, rows), recent, lead

    def read(self, first: int, stop: int | None = None, rows: BatchIndex = ALL_ROWS) -> Tensor:
        stop = self.end if stop is None else stop
        codes, scales, recent, lead = self._parts(first, stop, rows)
        return _dequantise(codes, scales, recent)[:, :, lead : lead + stop - first]

    def followed_by(self, first: int, columns: Tensor, rows: BatchIndex) -> Tensor:
        return torch.cat([self.read(first, rows=rows), columns], 2)

    def shares(self, rows: BatchIndex) -> bool:
        return False

    def write(self, row: int, first: int, columns: Tensor) -> None:
        stop = first + columns.shape[2]
        if stop > self._boundary:
            at = max(first, self._boundary)
            self._recent[row, :, at - self._boundary : stop - self._boundary] = columns[0, :, at - first :]
        if first < self._boundary:
            codes, scales, recent, lead = self._parts(first, stop, slice(row, row + 1))
            blocks = _dequantise(codes, scales, recent[:, :, :0])
            count = min(stop, self._boundary) - first
            blocks[:, :, lead : lead + count] = columns[:, :, :count]
            for view, new in zip((codes, scales), self._quantise(blocks), strict=True):
                view.copy_(new)

    def forget(self, before: int) -> None:
        self.start = max(self.start, before)
        blocks = (min(self.start, self._boundary) - self._origin) // self.block
        self._codes.forget(blocks * self.block)
        self._scales.forget(blocks)

    def widen(self, first: int) -> None:
        if first >= self.start:
            return
        # Whole blocks are put in front, so that the others are quantised to the codes that they had.
        held = min(self.start, self._boundary)
        held -= (held - self._origin) % self.block
        added = max(0, -((first - held) // self.block)) * self.block
        columns = pad(self.read(held), (0, 0, added, 0))
        self._start_at(held - added)
        self.append(columns)
        self.start = first

    def renumber(self, shift: int) -> None:
        self.start, self.end, self._origin = self.start - shift, self.end - shift, self._origin - shift

    def select(self, rows: Sequence[int]) -> None:
        self._codes.select(rows)
        self._scales.select(rows)
        if len(self._recent):
            self._recent = self._recent[list(rows)]

    def crop(self, count: int) -> None:
        """Remove the last `count` columns. A block that this splits goes back to the recent columns."""
        stop = self.end - count
        if stop < self._boundary:
            blocks = (stop - self._origin) // self.block
            self._recent = self.read(self._origin + blocks * self.block, stop).clone()
            self._codes.end, self._scales.end = blocks * self.block, blocks
        else:
            self._recent = self._recent[:, :, : stop - self._boundary]
        self.end = stop

    def clone(self) -> "Int8Store":
        return copy.deepcopy(self)


def _dequantise(codes: Tensor, scales: Tensor, recent: Tensor) -> Tensor:
    """The blocks as `recent`'s dtype, followed by `recent`, in one new tensor."""
    count = codes.shape[2]
    columns = recent.new_empty(*recent.shape[:2], count + recent.shape[2], recent.shape[3])
    if count:
        columns[:, :, :count] = codes
        columns[:, :, :count].unflatten(2, (scales.shape[2], -1)).mul_(scales[:, :, :, None])
    columns[:, :, count:] = recent
    return columns
