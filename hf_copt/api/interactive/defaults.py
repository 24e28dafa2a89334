"""The savings that `ask` and `chat` turn on by themselves, where the model and the other options allow them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from hf_copt.core.validation import generation_setting
from hf_copt.engine.call.speed import LOOKUP_TOKENS, lookup_pays
from hf_copt.engine.compat import CACHE_NAMES, wants_synced_steps
from hf_copt.engine.model.hooks import has_inner_hooks
from hf_copt.engine.prefill.prompt_cache import PromptCache


def savings(model: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments of `generate` to add to `options`. One that is there already, even as `None`, keeps its value."""
    if has_inner_hooks(model) or wants_synced_steps(model, options.get("synced_gpus")):
        return {}
    setting, added = partial(generation_setting, model, options), dict[str, Any]()
    given_cache = any(name in options for name in CACHE_NAMES)
    # The caller's cache may hold a prefix. A quantised one is there to save memory, which a full copy would undo.
    if not given_cache and setting("cache_implementation") != "quantized":
        added["prompt_cache"] = PromptCache()
    if model.device.type == "cpu" and lookup_pays(model, options, 1):
        added["prompt_lookup_num_tokens"] = setting("prompt_lookup_num_tokens") or LOOKUP_TOKENS
    return added | {name: options[name] for name in ("prompt_cache", "prompt_lookup_num_tokens") if name in options}
