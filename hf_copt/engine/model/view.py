"""A call's private view of the model: the same weights and hooks, with this package's attention.

transformers picks a model's attention from its configuration, which other threads share. So a call decodes on a
shallow copy of the module tree that has a configuration of its own, and the model itself is never changed.
"""

import copy
from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

from hf_copt.engine.model.attention import IMPLEMENTATION, AttentionContext
from hf_copt.engine.model.cpu_kernels import quicken


def make_twin(model: Any, context: AttentionContext, adapter_names: list[str], compiled: bool) -> Any | None:
    """The view of `model`, or `None` if the model must be called as it is.

    A view that may be `compiled` keeps the model's own linear layers and norms, which the compiler knows best.
    If PEFT was given `adapter_names=`, they are copied into `adapter_names`, and the view reads that list instead.
    """
    if not _replaceable(model):
        return None
    text_config = model.config.get_text_config(decoder=True)
    configs = {id(text_config): copy.copy(text_config)}
    configs[id(text_config)]._attn_implementation_internal = IMPLEMENTATION
    if model.config is not text_config:
        outer = configs[id(model.config)] = copy.copy(model.config)
        outer._attn_implementation_internal = IMPLEMENTATION
        vars(outer).update({name: configs[id(text_config)] for name, v in vars(outer).items() if v is text_config})

    def view(module: nn.Module) -> nn.Module:
        if not module._modules:
            return module if compiled else quicken(module)
        twin = object.__new__(type(module))
        state = vars(twin)
        state.update(vars(module), copt_context=context)
        state["_modules"] = {name: None if child is None else view(child) for name, child in module._modules.items()}
        if id(state.get("config")) in configs:
            state["config"] = configs[id(state["config"])]
        if _has_accelerate_hook(module):
            state["forward"] = partial(state["forward"].func, twin)
            state["_old_forward"] = MethodType(state["_old_forward"].__func__, twin)
        elif "forward" in state:
            state["forward"] = MethodType(state["forward"].__func__, twin)
        if any(_adapter_names(hook) for hook in module._forward_pre_hooks.values()):
            hooks = state["_forward_pre_hooks"] = copy.copy(module._forward_pre_hooks)
            for key, hook in module._forward_pre_hooks.items():
                if names := _adapter_names(hook):
                    adapter_names[:] = names
                    hooks[key] = partial(hook, adapter_names=adapter_names)
        return twin

    return view(model)


def _adapter_names(hook: Any) -> list[str] | None:
    return hook.keywords.get("adapter_names") if isinstance(hook, partial) else None


def _is_method_of(function: Any, module: nn.Module) -> bool:
    return isinstance(function, MethodType) and function.__self__ is module


def _has_accelerate_hook(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    bound = isinstance(forward, partial) and forward.args == (module,)
    return bound and _is_method_of(vars(module).get("_old_forward"), module)


def _replaceable(model: Any) -> bool:
    """Whether the attention computes what `grouped_attention` does, and every `forward` can be bound to a copy."""
    config = model.config.get_text_config(decoder=True)
    implementation = config._attn_implementation or "eager"
    standard = implementation in ("eager", "sdpa", "flex_attention") or "flash" in implementation
    plain_softmax = model._supports_sdpa or config.model_type in ("gpt_oss", "gemma2")  # sinks, and a logit cap
    sharded = is_fsdp_managed_module(model) or is_deepspeed_zero3_enabled()
    if sharded or not (standard and plain_softmax and model._can_set_attn_implementation()):
        return False
    for module in model.modules():
        forward = vars(module).get("forward")
        wrapped = not (forward is None or _is_method_of(forward, module) or _has_accelerate_hook(module))
        if module._modules and (wrapped or module._compiled_call_impl is not None or hasattr(module, "_orig_mod")):
            return False
    return True
