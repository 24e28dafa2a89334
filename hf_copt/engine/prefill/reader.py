"""Run planned passes, in which each row goes on from what has been read of its prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hf_copt.engine.cache.build import DecodeCache, LayerFactory, build_cache
from hf_copt.engine.cache.layers import AttentionLayer, RecurrentLayer, WindowedLayer
from hf_copt.engine.compat import to_device
from hf_copt.engine.model.runner import Runner
from hf_copt.engine.prefill.pieces import Past, State, cut, stacked, stacked_state
from hf_copt.engine.prefill.plan import Pass
from hf_copt.engine.prefill.prefix_tree import Tokens


@dataclass
class Reading:
    """One distinct prompt, and what has been read of it.

    Attributes:
        row: The first of the call's rows that has it.
        snapshots: Recurrent states that a later call could go on from, by their number of tokens.
    """

    row: int
    tokens: Tokens
    pieces: Sequence[Past] = ()
    state: State | None = None
    snapshots: dict[int, State] = field(default_factory=dict)


@dataclass(frozen=True)
class Reader:
    """With `keep`, each reading ends with all its pieces and its snapshots. With `offload`, pieces are on the host."""

    runner: Runner
    make_layer: LayerFactory
    device: torch.device
    keep: bool
    offload: bool

    def read(self, readings: Sequence[Reading], passes: Sequence[Pass]) -> tuple[DecodeCache, Tensor]:
        """A cache with a left-padded row for each reading, and `(readings, vocabulary)` logits for the next token."""
        for step in passes[:-1]:
            self._run(readings, step, last=False)
        return self._run(readings, passes[-1], last=True)

    def _run(self, readings: Sequence[Reading], step: Pass, last: bool) -> tuple[DecodeCache, Tensor]:
        rows, ends = [readings[index] for index in step.ends], list(step.ends.values())
        starts = [max(0, end - step.width) for end in ends]
        pasts = [cut(row.pieces, 0, start) for row, start in zip(rows, starts, strict=True)]
        cache = self._cache([row.state if start else None for row, start in zip(rows, starts, strict=True)])
        views = {
            id(layer): _ResumedLayer(layer, index, pasts, max(starts), last, self.keep or not last, self.offload)
            for index, layer in enumerate(cache.attention)
        }
        logits = self._forward(rows, step, cache.derive(lambda layer: views.get(id(layer), layer)), last)

        for slot, (index, row) in enumerate(zip(step.ends, rows, strict=True)) if self.keep or not last else ():
            own, count = slice(slot, slot + 1), ends[slot] - starts[slot]
            row.pieces = [*pasts[slot], [[new[own, :, -count:] for new in view.new] for view in views.values()]]
            if cache.recurrent and not last:
                row.state = [layer.lookahead_view(own) for layer in cache.recurrent]
                if self.keep and (step.heirs or index in step.snapshots):
                    row.snapshots[ends[slot]] = row.state
        for index in step.heirs:
            readings[index].pieces, readings[index].state = rows[0].pieces, rows[0].state
        return cache, logits

    def _cache(self, states: Sequence[State | None]) -> DecodeCache:
        """Empty attention layers, and recurrent layers that hold `states`."""
        cache = build_cache(self.runner.model, self.make_layer)
        if not any(states):
            return cache
        filled = (stacked_state([state and state[index] for state in states]) for index in range(len(cache.recurrent)))
        return DecodeCache([next(filled) if isinstance(layer, RecurrentLayer) else layer for layer in cache.layers])

    def _forward(self, rows: Sequence[Reading], step: Pass, cache: Any, last: bool) -> Tensor:
        runner, ends = self.runner, list(step.ends.values())
        fed = [row.tokens[max(0, end - step.width) : end] for row, end in zip(rows, ends, strict=True)]
        ids = to_device([(0,) * (step.width - len(tokens)) + tokens for tokens in fed], self.device)
        places = to_device(ends, self.device)[:, None] + torch.arange(-max(ends), 0, device=self.device)
        mask, positions = places >= 0, places[:, -step.width :].clamp_min(0)
        indices, inputs = [row.row for row in rows], {"input_ids": ids, **runner.last_logits(1)}
        if not last:
            return runner.forward(indices, cache, mask, positions, **inputs)[:, -1]
        # The last pass may be of any width, so it gets the attention that the caller chose, as a whole prompt does.
        runner.announce(indices, cache, step=False)
        logits: Tensor = runner.model(**runner.inputs(cache, mask.long(), positions, **inputs)).logits
        return logits[:, -1]


class _ResumedLayer(WindowedLayer):
    """An attention layer for one pass, which lays out its rows' `pasts` only while its attention needs them.

    The pass sees them at full precision, however `layer` holds them, as one pass over the whole prompt would.

    Args:
        fill: Whether `layer` gets all the keys and values.
        keep: Whether `new` gets those of this pass.
    """

    def __init__(
        self,
        layer: AttentionLayer,
        index: int,
        pasts: Sequence[Sequence[Past]],
        length: int,
        fill: bool,
        keep: bool,
        offload: bool,
    ) -> None:
        super().__init__(layer.window)
        self._layer, self._index, self._pasts, self._length = layer, index, pasts, length
        self._fill, self._keep, self._offload = fill, keep, offload
        self.new: list[Tensor] = []

    def get_seq_length(self) -> int:
        return self._length

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        first, fresh = self.first_seen(self._length), (key_states, value_states)
        keys, values = stacked(self._pasts, self._index, self._length, fresh)
        self._length = keys.shape[2]
        if self._keep:
            # They may be views of a larger projection.
            self.new = [new.to("cpu" if self._offload else new.device, copy=True) for new in fresh]
        if self._fill:
            self._layer.load([keys, values], self._length)
        return keys[:, :, first:], values[:, :, first:]
