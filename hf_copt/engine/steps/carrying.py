"""Steps that carry the replays of chunks, so that rows whose chunks end at different steps need no passes of their own.

On a CPU, much of a short pass goes on reading the weights. A chunk's length is known, and so are all its soft inputs
one step before it is scored. Each joins that step's pass as a row of one token. Only attention tells them apart.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from hf_copt.engine.cache.layers import AttentionLayer, WindowedLayer
from hf_copt.engine.cache.store import as_index
from hf_copt.engine.model.runner import Runner
from hf_copt.engine.steps.plain import Step, Stepper

# Their attention takes keys and values just as the cache returns them, and their layers have no other state.
MODEL_TYPES = (
    *("llama", "qwen2", "qwen3", "qwen3_moe", "smollm3", "mistral", "gpt_oss", "gemma2", "gemma3_text", "glm4"),
    *("phi", "phi3", "gpt2"),
)


def can_carry(runner: Runner) -> bool:
    model = runner.model
    return model.device.type == "cpu" and runner.unobserved and model.config.model_type in MODEL_TYPES


class _SplitLayer(WindowedLayer):
    """Gives `layer` the keys and values of the first `rows`, and holds the `rest`."""

    def __init__(self, layer: AttentionLayer, rows: int) -> None:
        super().__init__(layer.window)
        self.layer, self._rows = layer, rows
        self.rest: tuple[Tensor, ...] = ()

    def get_seq_length(self) -> int:
        return self.layer.get_seq_length()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.rest = key_states[self._rows :], value_states[self._rows :]
        return self.layer.update(key_states[: self._rows], value_states[: self._rows])


class CarryingSteps(Stepper):
    @property
    def carries(self) -> bool:  # type: ignore[override]
        return self._runner.context.biased is None

    def __call__(self, step: Step) -> Tensor:
        if not step.spans:
            return super().__call__(step)
        runner, rows = self._runner, len(step.rows)
        positions, indices = [step.positions], [row.index for row in step.rows]
        runner.adapters.select(indices)
        embeddings = [runner.model_view.get_input_embeddings()(step.tokens)]
        for span in step.spans:
            length = span.embeddings.shape[1]
            embeddings.append(span.embeddings.flatten(0, 1)[:, None])
            positions.append((step.positions[span.slots] + torch.arange(1 - length, 1)).view(-1, 1))
            indices += [step.rows[slot].index for slot in span.slots for _ in range(length)]
        windows = {layer.window for layer in self._cache.attention}
        masks = runner.by_layer_type({window: _mask(step.mask, 1, window, runner.dtype) for window in windows})
        view = self._cache.derive(partial(_SplitLayer, rows=rows))
        runner.context.split = _SplitAttention(step, view.layers, runner.dtype)
        logits = runner.forward(indices, view, masks, torch.cat(positions), inputs_embeds=torch.cat(embeddings))
        runner.context.split = None
        _, *carried = logits.split([len(part) for part in embeddings])
        for span, part in zip(step.spans, carried, strict=True):
            span.logits = part.view(*span.embeddings.shape[:2], -1)
        return logits[:rows].clone()  # a view would keep the spans' logits alive through the next pass


class _SplitAttention:
    """The step's rows attend as ever. Then each span does, as in a replay of its own."""

    def __init__(self, step: Step, layers: list[Any], dtype: torch.dtype) -> None:
        self._layers, self._size = layers, len(step.rows)
        spans = [(as_index(s.slots, step.mask.device), len(s.slots), s.embeddings.shape[1]) for s in step.spans]
        self._spans = [
            (rows, count, length, cache(partial(_mask, step.mask[rows], length, dtype=dtype)))
            for rows, count, length in spans
        ]

    def __call__(
        self, attend: Callable[..., Tensor], index: int, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
    ) -> Tensor:
        split: _SplitLayer = self._layers[index]
        outputs, first = [attend(query[: self._size], key, value, mask)], 0
        carried = query[self._size :], *split.rest
        for rows, count, length, masks in self._spans:
            parts = (part[first : first + count * length, :, 0] for part in carried)
            queries, keys, values = (part.unflatten(0, (count, length)).transpose(1, 2) for part in parts)
            replay = split.layer.replay_view(rows, length, None)
            output = attend(queries, *replay.update(keys, values), masks(split.window))
            replay.restore()
            outputs.append(output.flatten(0, 1)[:, None])
            first += count * length
        split.rest = ()
        return torch.cat(outputs)


def _mask(seen: Tensor, length: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """`(rows, 1, length, keys)`, additive, for the last `length` columns of `seen`, over the keys in their windows."""
    width = seen.shape[1]
    first = 0 if window is None else max(0, width - length - window + 1)
    age = torch.arange(width - length, width)[:, None] - torch.arange(first, width)
    allowed = seen[:, None, None, first:] & (age >= 0) & (age < (window or width))
    return torch.where(allowed, 0.0, -torch.inf).to(dtype)
