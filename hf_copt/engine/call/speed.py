"""Where more tokens in a pass cost next to nothing, so that `preset="fast"` hedges and looks tokens up."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor
from transformers import Cache, StaticCache

from hf_copt.core.validation import generation_setting
from hf_copt.engine.cache.int8 import cache_memory_bytes
from hf_copt.engine.call.support import lookup_obstacle
from hf_copt.engine.compat import CACHE_NAMES, wants_synced_steps
from hf_copt.engine.model.cpu_kernels import WIDENED_BFLOAT16, kernels_enabled, streaming_method
from hf_copt.engine.model.hooks import has_inner_hooks

LOOKUP_TOKENS = 4
# How many tokens a pass takes in little more time than its read of the weights. The last is not measured.
CPU_TOKENS, WIDENED_TOKENS, ACCELERATOR_TOKENS = 6, 3, 32
# Prompts are copied for hedges if they are this short together, or add no more than this part of the weights.
SHORT_PROMPT_TOKENS, COPY_SHARE = 512, 25
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def free_tokens(model: Any, arguments: Mapping[str, Any]) -> int:
    """How many tokens a pass of this call can hold for the price of one."""
    config = model.config.get_text_config(decoder=True)
    has_experts = any(getattr(config, name, None) for name in _EXPERT_COUNTS)  # more tokens would read more of them
    # Hooks may steer the last position of a pass, or count its rows.
    if has_experts or has_inner_hooks(model) or wants_synced_steps(model, arguments.get("synced_gpus")):
        return 1
    if model.device.type != "cpu":
        return ACCELERATOR_TOKENS
    if getattr(model, "hf_quantizer", None) is not None:
        return 1
    # Without our kernel, x86 takes half as long again for a second token.
    if not kernels_enabled() or (method := streaming_method(model.dtype)) is None:
        return 1
    return WIDENED_TOKENS if method == WIDENED_BFLOAT16 else CPU_TOKENS


def hedging_pays(model: Any, arguments: Mapping[str, Any], cache: Cache, mask: Tensor) -> bool:
    """Whether a hedge beside each row of this prefilled `cache` costs next to nothing, in time and in memory.

    A hedge has its own copy of the prompt's keys and values, which each step must read too.
    """
    if 2 * len(mask) > free_tokens(model, arguments):
        return False
    weights = sum(weight.numel() * weight.element_size() for weight in model.parameters())
    return mask.numel() <= SHORT_PROMPT_TOKENS or cache_memory_bytes(cache) <= weights // COPY_SHARE


def lookup_pays(model: Any, arguments: Mapping[str, Any], prompts: int) -> bool:
    setting = partial(generation_setting, model, arguments)
    caches = (arguments.get(name) for name in CACHE_NAMES)
    static = setting("cache_implementation") == "static" or any(type(cache) is StaticCache for cache in caches)
    rows = prompts * (setting("num_return_sequences") or 1)
    rows = min(rows, setting("max_running_rows") or rows)
    return free_tokens(model, arguments) > LOOKUP_TOKENS and not lookup_obstacle(model, rows, static)
