"""The savings that `ask` and `chat` turn on by themselves, where the model and the other options allow them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from hf_copt.core.validation import generation_setting
from hf_copt.engine.call.support import lookup_obstacle
from hf_copt.engine.compat import CACHE_NAMES, wants_synced_steps
from hf_copt.engine.model.cpu_kernels import is_emulated
from hf_copt.engine.model.hooks import has_inner_hooks
from hf_copt.engine.prefill.prompt_cache import PromptCache

GUESSES = 4
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def savings(model: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments of `generate` to add to `options`. One that is there already, even as `None`, keeps its value."""
    # A recipe that has replaced the model's `generate` may be older than these arguments.
    is_recipe = isinstance(model.generate, partial)
    if is_recipe or has_inner_hooks(model) or wants_synced_steps(model, options.get("synced_gpus")):
        return {}
    setting, added = partial(generation_setting, model, options), dict[str, Any]()
    given_cache = any(name in options for name in CACHE_NAMES)
    # The caller's cache may hold a prefix. A quantised one is there to save memory, which a full copy would undo.
    if not given_cache and setting("cache_implementation") != "quantized":
        added["prompt_cache"] = PromptCache()
    static = given_cache or setting("cache_implementation") == "static"
    if _guessing_pays(model) and not lookup_obstacle(model, setting("num_return_sequences") or 1, static):
        added["prompt_lookup_num_tokens"] = setting("prompt_lookup_num_tokens") or GUESSES
    return added | {name: options[name] for name in ("prompt_cache", "prompt_lookup_num_tokens") if name in options}


def _guessing_pays(model: Any) -> bool:
    """Whether a pass of five tokens is known to cost little more than one of a single token."""
    config = model.config.get_text_config(decoder=True)
    has_experts = any(getattr(config, name, None) for name in _EXPERT_COUNTS)  # more tokens would read more of them
    quantized = getattr(model, "hf_quantizer", None) is not None
    return model.device.type == "cpu" and not (has_experts or quantized or is_emulated(model.dtype))
