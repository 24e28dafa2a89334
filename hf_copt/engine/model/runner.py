"""Forward passes after the prompt, and what differs between models and versions in making them."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from hf_copt.engine.compat import attention_name, cache_keyword, set_experts, switches_experts
from hf_copt.engine.model.attention import AttentionContext
from hf_copt.engine.model.cpu_kernels import kernels_enabled
from hf_copt.engine.model.cudnn import without_cudnn_attention
from hf_copt.engine.model.hooks import AdapterRows, has_caller_hooks, has_global_hooks
from hf_copt.engine.model.longrope import short_limit, with_rotation
from hf_copt.engine.model.view import is_standard, make_view, view_enabled, with_fast_leaves

# These use their cached state only for inputs of one token.
_STEPWISE_MODELS = ("jamba",)
_MASKED_TYPES = {"full_attention", "sliding_attention", "linear_attention"}
# Scoring works in pieces whose size follows the model's, so that it adds only a few percent to the peak.
SCRATCH_SHARE = 25
MIN_SCRATCH_BYTES = {"cpu": 24 << 20}
MIN_ACCELERATOR_SCRATCH_BYTES = 128 << 20
MAX_SCRATCH_BYTES = 512 << 20


class ModelRunner:
    """Calls one model for one `generate`.

    The caller's hooks must see the caller's modules and ordinary tensors, so tuning gives way to them.

    Args:
        reads_attention: Whether the call cannot do without our attention, hooks or no hooks.

    Attributes:
        model: The caller's model.
        model_view: What is called: a shallow copy if it `uses_custom_attention`, or else the model.
        prefill_model: What is called on a whole prompt. It has the attention that the caller chose.
        takes_masks: Whether a pass can be given additive masks of our own, through `by_layer_type`.
        scratch_bytes: How large a tensor over the vocabulary may be.
        inference_mode_safe: Whether the view is in use, and only transformers' own code sees its tensors.
        passes: How many forward passes it has made.
        stepwise: Whether a pass on a filled cache must go one token at a time.
        short_limit, long_rotation: For a model with two rotations, where the short one ends, and which is in use.
    """

    def __init__(self, model: Any, synced: bool, compiled: bool, reads_attention: bool = False) -> None:
        config = model.config.get_text_config(decoder=True)
        self.model, self.cache_key, self._synced = model, cache_keyword(model), synced
        self.context = AttentionContext(softcap=attention_name(config) != "sdpa")
        self.adapters, self.passes = AdapterRows(model), 0
        hooked, everywhere = list(filter(has_caller_hooks, model.modules())), has_global_hooks()
        view, fast_leaves = None, kernels_enabled() and not (compiled or everywhere)
        unwatched = view_enabled() and not everywhere and not any(module._modules for module in hooked)
        # A view shares the model's leaves. The compiler knows the model's own linear layers and norms best.
        if reads_attention or unwatched:
            view = make_view(model, self.context, fast_leaves)
        self.uses_custom_attention, self.model_view = view is not None, model if view is None else view
        on_cpu = view is not None and unwatched and fast_leaves and model.device.type == "cpu"
        self.prefill_model = with_fast_leaves(model, self.context) if on_cpu else model
        self.dtype, self._layer_types = model.dtype, getattr(config, "layer_types", None)
        additive = self.uses_custom_attention or (attention_name(config) in ("eager", "sdpa") and is_standard(model))
        self.takes_masks = additive and set(self._layer_types or ()) <= _MASKED_TYPES
        # Offloaded, quantised and remote modules can keep tensors from a pass, which training could not use later.
        weights = list(model.parameters())
        self.plain_weights = all(type(weight) is nn.Parameter and not weight.is_meta for weight in weights)
        may_keep_tensors = hooked or everywhere or compiled or model.training or model.is_remote_code()
        self.inference_mode_safe = self.uses_custom_attention and self.plain_weights and not may_keep_tensors
        resident = sum(weight.numel() * weight.element_size() for weight in weights if not weight.is_meta)
        least = MIN_SCRATCH_BYTES.get(model.device.type, MIN_ACCELERATOR_SCRATCH_BYTES)
        self.scratch_bytes = min(max(least, resident // SCRATCH_SHARE), MAX_SCRATCH_BYTES)
        switches = self.uses_custom_attention and switches_experts(model, config)
        self._experts_config = self.model_view.config.get_text_config(decoder=True) if switches else None
        self.short_limit, self.long_rotation = short_limit(model), False
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self.stepwise = config.model_type in _STEPWISE_MODELS
        self._per_layer = model.get_decoder() if getattr(config, "hidden_size_per_layer_input", 0) else None

    def inference_mode(self) -> AbstractContextManager[Any]:
        """`torch.inference_mode()`, unless a module may keep tensors. It saves a twentieth of a small step."""
        return torch.inference_mode() if self.inference_mode_safe else nullcontext()

    def last_logits(self, count: int) -> dict[str, Any]:
        """The input that asks for the logits of only the last `count` tokens, if the model takes it."""
        return {"logits_to_keep": count} if self._keeps_logits else {}

    def inputs(self, cache: Any, mask: Any, positions: Tensor, **inputs: Any) -> dict[str, Any]:
        if self.short_limit is not None:
            positions = with_rotation(positions, self.long_rotation)
        given = {self.cache_key: cache, "attention_mask": mask, "position_ids": positions, **inputs}
        return given | {"use_cache": True, "return_dict": True}

    def forward(self, rows: Sequence[int], cache: Any, mask: Any, positions: Tensor, **inputs: Any) -> Tensor:
        """The logits for the call's `rows`. `mask` spans the cache and the new tokens."""
        self.announce(rows, cache, step=positions.shape[-1] == 1)
        with without_cudnn_attention():
            logits: Tensor = self.model_view(**self.inputs(cache, mask, positions, **inputs)).logits
        return logits

    def by_layer_type(self, masks: dict[int | None, Tensor]) -> Any:
        """A step's masks, by the size of the sliding window, in the form that the model takes."""
        # A config may list layer types that its model never reads. Every model takes a single mask as it is.
        if len(masks) == 1 and "linear_attention" not in (self._layer_types or ()):
            return next(iter(masks.values()))
        sliding = next((mask for window, mask in masks.items() if window is not None), None)
        return {"full_attention": masks.get(None), "sliding_attention": sliding, "linear_attention": None}

    def announce(self, rows: Sequence[int], cache: Any, step: bool) -> None:
        """Say which of the call's rows and which cache the next pass is for, and whether it is a single step."""
        if self._experts_config is not None:
            set_experts(self._experts_config, one_token=step)
        self.passes += 1
        self.adapters.select(rows)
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
        self.adapters.select([0])
        while self._synced and self._any_peer_running(False):
            self.model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.model.device), use_cache=False)

    def _any_peer_running(self, running: bool) -> bool:
        flag = torch.tensor(float(running), device=self.model.device)
        torch.distributed.all_reduce(flag)
        return bool(flag)
