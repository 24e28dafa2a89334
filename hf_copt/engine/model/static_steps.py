"""Decode steps of one shape on buffers that never move, which `torch.compile` and CUDA graphs can capture."""

from typing import Any

import torch
from torch import Tensor
from transformers import CompileConfig
from transformers.masking_utils import create_masks_for_generate

from hf_copt.engine.cache.build import DecodeCache
from hf_copt.engine.cache.layers import AttentionLayer, WindowedLayer
from hf_copt.engine.cache.store import Columns
from hf_copt.engine.compat import would_compile
from hf_copt.engine.model.runner import Runner

# Capacities are rounded up to this, so that calls of similar lengths share one compiled step.
CAPACITY_STEP = 256


class StaticStepLayer(WindowedLayer):
    """An `AttentionLayer` as a captured step sees it: whole buffers, written at the index that `slot` holds."""

    is_compileable = True

    def __init__(self, layer: AttentionLayer, capacity: int, slots: dict[Any, Tensor]) -> None:
        super().__init__(layer.window)
        self.stores = [store for store in layer.all_stores if isinstance(store, Columns)]
        for store in self.stores:
            store.pin(capacity)
            torch._dynamo.mark_static_address(store.buffer)
        self.buffers = [store.buffer for store in self.stores]
        self.bias = None if layer.key_bias is None else layer.key_bias.buffer.mT
        device = self.buffers[0].device
        self.slot = slots.setdefault((layer.window, device), torch.zeros(1, dtype=torch.long, device=device))
        torch._dynamo.mark_static_address(self.slot)

    def get_seq_length(self) -> int:
        return self.stores[0].end

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.buffers[0].shape[2], self.stores[0].offset

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.buffers[:2]
        return keys.index_copy_(2, self.slot, key_states), values.index_copy_(2, self.slot, value_states)


def _step(module: Any, inputs: dict[str, Any]) -> Tensor:
    logits: Tensor = module(**inputs).logits
    return logits


class StaticSteps:
    """Runs steps on `cache` for at most `most` columns, with replays that go back at most `lookback`.

    Masks are built outside the captured step, as in stock `generate` with a static cache.
    """

    def __init__(self, runner: Runner, cache: DecodeCache, most: int, lookback: int, generation_config: Any) -> None:
        def fix(layer: Any) -> Any:
            if not isinstance(layer, AttentionLayer):
                return layer
            needed = most if layer.window is None else min(most, layer.window + lookback + CAPACITY_STEP // 2)
            return StaticStepLayer(layer, -(-needed // CAPACITY_STEP) * CAPACITY_STEP, slots)

        slots: dict[Any, Tensor] = {}
        self._runner, self._main, self._cache = runner, cache, cache.derive(fix)
        layers = [layer for layer in self._cache.layers if isinstance(layer, StaticStepLayer)]
        self._stores = [store for layer in layers for store in layer.stores]
        self._writers = list({id(layer.slot): layer for layer in layers}.values())
        self._step = _step
        if would_compile(runner.model, self._cache, generation_config):
            self._step = torch.compile(_step, **(generation_config.compile_config or CompileConfig()).to_dict())

    def __call__(self, tokens: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
        runner = self._runner
        for store in self._stores:
            store.reserve(1)
        for layer in self._writers:
            layer.slot.fill_(layer.stores[0].end - layer.stores[0].offset)
        shape = torch.empty(len(tokens), 1, 0, dtype=runner.model.dtype, device=tokens.device)
        masks = create_masks_for_generate(runner.model_view.config, shape, mask, self._cache)
        runner.announce(range(len(tokens)), self._cache)
        # A CUDA graph writes its output to the same memory at every step.
        logits = self._step(runner.model_view, runner.inputs(self._cache, masks, positions, input_ids=tokens)).clone()
        for store in self._stores:
            store.end += 1
        for main in self._main.attention:
            main.slide()
        return logits
