"""Run a call on static steps: choose their shapes, move the cache into their buffers, and write their inputs."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import CompileConfig
from transformers.masking_utils import create_masks_for_generate

from hf_copt.engine.cache.build import DecodeCache
from hf_copt.engine.cache.store import Columns
from hf_copt.engine.compat import more_recompiles, to_device, would_compile
from hf_copt.engine.model.runner import ModelRunner
from hf_copt.engine.steps.plain import Step, Stepper
from hf_copt.engine.steps.static_pool import step_pool
from hf_copt.engine.steps.static_step import Extent, StaticStep

# Capacities are rounded up to this, so that calls of similar lengths share one step.
CAPACITY_STEP = 256
# Freed columns are reclaimed by a copy of the others, which this much room makes rare.
SLACK = 64


class _Compilable:
    is_compileable = True


class StaticStepper(Stepper):
    """At most `steps` steps on `cache`, with spans of at most `longest_span`, which is 0 without replays.

    Buffers double as they fill, unless the step is compiled: a new shape would then cost more than unused columns do.
    """

    fixed = True

    def __init__(self, runner: ModelRunner, cache: DecodeCache, steps: int, longest_span: int, settings: Any) -> None:
        super().__init__(runner, cache)
        self._most, self._longest_span = cache.get_seq_length() + steps, longest_span
        # Two inputs would enter one recurrent state, and a change of rotation would outdate the soft columns.
        self.pairs = longest_span > 0 and runner.takes_masks and not cache.recurrent and runner.short_limit is None
        self._forward: Callable[..., Tensor] = StaticStep.forward
        self._compiled = would_compile(runner.model, _Compilable(), settings)
        if self._compiled:
            self._forward = torch.compile(StaticStep.forward, **(settings.compile_config or CompileConfig()).to_dict())
        self._pool = step_pool(runner.model) if self._compiled and runner.plain_weights else None
        self._hard: list[list[Any]] = [layer.all_stores for layer in cache.attention]
        self._soft = [[Columns(), Columns()] if self.pairs else [] for _ in cache.attention]
        self._first_with = {layer.window: index for index, layer in reversed(list(enumerate(cache.attention)))}
        self._step: StaticStep | None = None
        self._shape: Hashable = None
        self._selected = False  # which may have moved the cache out of the step's buffers

    def __call__(self, step: Step) -> Tensor:
        runner = self._runner
        spans = [0 if row.done or row.span_start is None else len(row.raw) - 1 - row.span_start for row in step.rows]
        # A compiled step stays paired, which saves compiling another.
        if self.pairs and step.soft is None and not (self._compiled and self._step):
            self._soft = [[] for _ in self._soft]
        for layer, stores in zip(self._cache.attention, self._soft, strict=True):
            for store in stores:
                store.forget(store.end - min(max(spans), (layer.window or self._most) - 1))
        last, fixed = self._step, self._fitting(step)
        stores = [store for group in (*self._hard, *self._soft) for store in group]
        for store in stores:
            store.reserve(1)
        self._write_inputs(fixed, step, spans)

        runner.announce([row.index for row in step.rows], fixed.cache, step=True)
        masks = None if runner.takes_masks else self._stock_masks(fixed, step.mask)
        # A CUDA graph writes its output to the same memory at every step.
        with more_recompiles() if self._compiled and fixed is not last else nullcontext():
            logits = self._forward(fixed, runner, masks).clone()
        for store in stores:
            store.end += 1
        for layer in self._cache.attention:
            layer.slide()
        return logits

    def select(self, slots: Sequence[int]) -> None:
        self._selected = True
        for stores in self._soft:
            for store in stores:
                store.select(slots)

    def expect(self, columns: int, longest_span: int) -> None:
        self._most, self._longest_span = max(self._most, columns), max(self._longest_span, longest_span)

    def close(self) -> None:
        if self._pool is not None and self._step is not None:
            self._pool.give_back(self._shape, self._step)
        self._step = None

    def _fitting(self, step: Step) -> StaticStep:
        """The present step, or a new one if the rows have changed or the columns no longer fit."""
        extents = tuple(map(self._extent, self._first_with))
        if self._step is not None and extents == self._step.extents and not self._selected:
            return self._step
        soft = step.soft
        if soft is None and extents[0].soft and self._step is not None and self._step.soft is not None:
            soft = self._step.soft[:1].expand(len(step.rows), -1, -1)
        kinds = tuple(tuple(store.buffer.dtype for store in stores) for stores in self._hard)
        shape = extents, kinds, step.positions.shape, torch.is_inference_mode_enabled()
        fixed = self._pool and self._pool.take(shape)
        fixed = fixed or StaticStep(self._cache, extents, step.positions, soft)
        for layer, hard, soft_stores in zip(fixed.attention, self._hard, self._soft, strict=True):
            split = layer.frame.extent.hard
            for store, buffer in zip(hard, layer.buffers, strict=True):
                store.pin(buffer[:, :, :split])
            for store, buffer in zip(soft_stores, layer.buffers, strict=False):
                store.pin(buffer[:, :, split:])
        for running, home in zip(self._cache.recurrent, fixed.recurrent, strict=True):
            running.pin(home)
        self.close()
        self._step, self._shape, self._selected = fixed, shape, False
        return fixed

    def _extent(self, window: int | None) -> Extent:
        index = self._first_with[window]
        hard, soft = self._hard[index][0], self._soft[index]
        back = 0 if self.pairs else self._longest_span
        most_hard = self._most if window is None else min(self._most, window + back + SLACK)
        most_soft = min(self._longest_span, window or self._most) + SLACK
        now = self._step.frames[window].extent if self._step else Extent(window, 0, 0)
        soft_columns = self._capacity(soft[0], now.soft, most_soft) if soft else 0
        return Extent(window, self._capacity(hard, now.hard, most_hard), soft_columns)

    def _capacity(self, store: Columns, present: int, most: int) -> int:
        needed = most if self._compiled else store.end - store.start + SLACK
        doubled = max(present, CAPACITY_STEP, 1 << (needed - 1).bit_length())
        return min(doubled, -(-most // CAPACITY_STEP) * CAPACITY_STEP)

    def _write_inputs(self, fixed: StaticStep, step: Step, spans: list[int]) -> None:
        device = step.mask.device
        fixed.tokens.copy_(step.tokens)
        fixed.positions.copy_(step.positions)
        if fixed.soft is not None and step.soft is not None:
            fixed.soft.copy_(step.soft)
            fixed.spans.copy_(to_device(spans, device)[:, None])
        for window, frame in fixed.frames.items():
            index = self._first_with[window]
            hard = self._hard[index][0]
            slots = [frame.extent.hard + store.end - store.offset for store in self._soft[index][:1]]
            frame.slots.copy_(to_device([*slots, hard.end - hard.offset], device))
            frame.seen[:, : hard.end + 1 - hard.offset] = step.mask[:, hard.offset :]

    def _stock_masks(self, fixed: StaticStep, mask: Tensor) -> Any:
        """The masks of the model's own attention, made outside the step as in stock `generate`."""
        for layer, (keys, *_) in zip(fixed.attention, self._hard, strict=True):
            layer.length, layer.offset = keys.end, keys.offset
        shape = torch.empty(len(mask), 1, 0, dtype=self._runner.dtype, device=mask.device)
        return create_masks_for_generate(self._runner.model_view.config, shape, mask, fixed.cache)
