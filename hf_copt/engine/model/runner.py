"""Forward passes after the prompt, and what differs between models and versions in making them."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from hf_copt.engine.model.attention import AttentionContext
from hf_copt.engine.model.view import make_twin

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# These use their cached state only for inputs of one token.
_STEPWISE_MODELS = ("jamba",)
# Scoring works in pieces whose size follows the model's, so that it adds only a few percent to the peak.
SCRATCH_SHARE = 25
MIN_SCRATCH_BYTES = {"cpu": 24 << 20}
MIN_ACCELERATOR_SCRATCH_BYTES = 128 << 20
MAX_SCRATCH_BYTES = 512 << 20


def cache_keyword(model: Any) -> str:
    parameters = inspect.signature(model.forward).parameters
    for name in CACHE_NAMES:
        if name in parameters:
            return name
    raise ValueError(f"{type(model).__name__} takes no cache, so it is not supported. Use stock `generate` for it.")


class Runner:
    """Calls one model for one `generate`.

    Attributes:
        model: The caller's model.
        module: What is called: its twin, if `tuned`.
        scratch_bytes: How large a tensor over the vocabulary may be.
        stepwise: Whether a replay must go one token at a time.
    """

    def __init__(self, model: Any, synced: bool, compiled: bool) -> None:
        config = model.config.get_text_config(decoder=True)
        self.model, self.cache_key, self._synced = model, cache_keyword(model), synced
        self.context = AttentionContext(softcap=config._attn_implementation != "sdpa")
        self._pass_adapters: list[str] = []
        twin = make_twin(model, self.context, self._pass_adapters, compiled)
        self.tuned, self.module = twin is not None, model if twin is None else twin
        self.adapter_names = list(self._pass_adapters)
        # Offloaded, quantised and remote modules can keep tensors from a pass, which training could not use later.
        weights = list(model.parameters())
        plain_weights = all(type(weight) is nn.Parameter and not weight.is_meta for weight in weights)
        self._plain = self.tuned and plain_weights and not (compiled or model.training or model.is_remote_code())
        resident = sum(weight.numel() * weight.element_size() for weight in weights if not weight.is_meta)
        least = MIN_SCRATCH_BYTES.get(model.device.type, MIN_ACCELERATOR_SCRATCH_BYTES)
        self.scratch_bytes = min(max(least, resident // SCRATCH_SHARE), MAX_SCRATCH_BYTES)
        # On an accelerator, older transformers switches the experts' kernel for its own steps. Later, layers choose.
        switches = hasattr(model, "_optimize_model_for_decode") and model.device.type not in ("cpu", "meta")
        grouped = self.tuned and switches and config._experts_implementation == "grouped_mm"
        self._experts_config = self.module.config.get_text_config(decoder=True) if grouped else None
        self.stepwise = config.model_type in _STEPWISE_MODELS
        self._per_layer = model.get_decoder() if getattr(config, "hidden_size_per_layer_input", 0) else None

    def bookkeeping_off(self) -> AbstractContextManager[Any]:
        """A context without autograd's records of views and versions, which cost a twentieth of a small step."""
        return torch.inference_mode() if self._plain else nullcontext()

    def inputs(self, cache: Any, mask: Any, positions: Tensor, **inputs: Any) -> dict[str, Any]:
        if self._experts_config is not None:
            self._experts_config._experts_implementation_internal = (
                "batched_mm" if positions.shape[-1] == 1 else "grouped_mm"
            )
        given = {self.cache_key: cache, "attention_mask": mask, "position_ids": positions, **inputs}
        return given | {"use_cache": True, "return_dict": True}

    def forward(self, rows: Sequence[int], cache: Any, mask: Tensor, positions: Tensor, **inputs: Any) -> Tensor:
        """The logits for the call's `rows`. `mask` spans the cache and the new tokens."""
        self.announce(rows, cache)
        logits: Tensor = self.module(**self.inputs(cache, mask, positions, **inputs)).logits
        return logits

    def announce(self, rows: Sequence[int], cache: Any) -> None:
        """Say which of the call's rows, and which cache, the next pass is for."""
        if self.adapter_names:
            self._pass_adapters[:] = [self.adapter_names[row] for row in rows]
        if self.context.biased is not None:
            self.context.biased = cache
        if self._synced:
            self._any_peer_running(True)

    def soft_inputs(self, embeddings: Tensor, tokens: Tensor) -> dict[str, Tensor]:
        """The inputs of a replay. Per-layer embeddings (Gemma 4) are those of the chosen `tokens`."""
        if self._per_layer is None:
            return {"inputs_embeds": embeddings}
        return {"inputs_embeds": embeddings, "per_layer_inputs": self._per_layer.get_per_layer_inputs(tokens, None)}

    def wait_for_peers(self) -> None:
        """With sharded weights every process takes part in every pass, so idle until all have finished."""
        while self._synced and self._any_peer_running(False):
            self.model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.model.device), use_cache=False)

    def _any_peer_running(self, running: bool) -> bool:
        flag = torch.tensor(float(running), device=self.model.device)
        torch.distributed.all_reduce(flag)
        return bool(flag)
