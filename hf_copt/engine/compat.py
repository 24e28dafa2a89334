"""All that the engine takes from transformers' private names, and what differs between its versions and devices."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def cache_keyword(model: Any) -> str:
    parameters = inspect.signature(model.forward).parameters
    for name in CACHE_NAMES:
        if name in parameters:
            return name
    raise ValueError(f"{type(model).__name__} takes no cache, so it is not supported. Use stock `generate` for it.")


def stock_prefill(model: Any, ids: Tensor, generation_config: Any, inputs: dict[str, Any]) -> Any:
    """The model's output for the prompt, as `generate` gets it."""
    return model._prefill(ids, generation_config, inputs)


def end_ids(generation_config: Any) -> list[int]:
    """The end tokens of a config that `generate` has prepared."""
    ends = generation_config._eos_token_tensor
    return [] if ends is None else ends.flatten().tolist()


def pad_id(generation_config: Any) -> int:
    pad = generation_config._pad_token_tensor
    return 0 if pad is None else int(pad)


def wants_synced_steps(model: Any, given: bool | None) -> bool:
    return bool(model._extract_generation_mode_kwargs(None, {}, given, None, None)["synced_gpus"])


def would_compile(model: Any, cache: Any, generation_config: Any) -> bool:
    """Whether stock `generate` would compile its step on this cache."""
    return bool(model._valid_auto_compile_criteria({cache_keyword(model): cache}, generation_config))


def more_recompiles() -> AbstractContextManager[Any]:
    """Raise dynamo's limit of 8 graphs for one function. A batch that shrinks needs one for each size."""
    config: Any = torch._dynamo.config
    name = "recompile_limit" if hasattr(config, "recompile_limit") else "cache_size_limit"  # torch 2.6
    return config.patch({name: max(getattr(config, name), 64)})  # type: ignore[no-any-return]


def takes_dynamic_cache(model: Any) -> bool:
    return bool(model._supports_default_dynamic_cache())


def attention_name(config: Any) -> str:
    return str(config._attn_implementation or "eager")


def set_attention(config: Any, name: str) -> None:
    config._attn_implementation_internal = name


def attention_is_replaceable(model: Any) -> bool:
    return bool(model._can_set_attn_implementation())


def supports_sdpa(model: Any) -> bool:
    return bool(model._supports_sdpa)


def switches_experts(model: Any, config: Any) -> bool:
    """Whether stock `generate` changes the experts' kernel for its steps. In later versions, layers choose."""
    on_accelerator = model.device.type not in ("cpu", "meta")
    older = hasattr(model, "_optimize_model_for_decode")
    return older and on_accelerator and config._experts_implementation == "grouped_mm"


def set_experts(config: Any, one_token: bool) -> None:
    config._experts_implementation_internal = "batched_mm" if one_token else "grouped_mm"


def loaded_revision(model: Any) -> str | None:
    """The Hub commit that `model` came from. Later versions do not keep it."""
    revision: str | None = getattr(model.config, "_commit_hash", None)
    return revision


def stock_loop_variables() -> dict[str, Any]:
    """The variables of the transformers loop that is calling a stopping criterion, if one is.

    A criterion is told neither the end tokens, nor when a new call starts, nor which rows have finished. From the
    tokens alone, a finished row's padding looks like a loop, and a call that continues the last one's output looks
    like the same call.
    """
    frame = inspect.currentframe()
    for _ in range(4):
        frame = frame.f_back if frame else None
        if frame and frame.f_globals.get("__name__") == "transformers.generation.utils":
            return frame.f_locals if "generation_config" in frame.f_locals else {}
    return {}


def to_device(values: Any, device: torch.device) -> Tensor:
    """A tensor of Python `values`, copied without waiting for the device where that is safe.

    CUDA stages the source before it returns. MPS may read it after it has been freed (pytorch#139550).
    """
    return torch.tensor(values).to(device, non_blocking=device.type == "cuda")


def left_padded(prompts: Sequence[Sequence[int]], pad: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """`(rows, tokens)`: the ids, and a mask that is false on their padding."""
    width = max(map(len, prompts))
    ids = torch.tensor([[pad] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=device)
    return ids, torch.arange(width, device=device) >= ids.new_tensor([[width - len(prompt)] for prompt in prompts])
