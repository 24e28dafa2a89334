"""Hooks on a model's modules: the caller's, which tuning must not disturb, and PEFT's, which name rows' adapters."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

# Their hooks capture outputs, shard weights, name adapters or time a benchmark, and work on a view of the model too.
_LIBRARIES = ("transformers", "peft", "accelerate", "torch", "hf_copt")


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def has_caller_hooks(module: nn.Module) -> bool:
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        function = hook.func if isinstance(hook, partial) else hook
        if str(getattr(function, "__module__", "")).partition(".")[0] not in _LIBRARIES:
            return True
    return False


def has_inner_hooks(model: Any) -> bool:
    """Whether the caller has hooked the model's layers. Such a hook may steer the last position of every pass."""
    outer = model, model.base_model, model.get_input_embeddings()
    return has_global_hooks() or any(has_caller_hooks(module) for module in model.modules() if module not in outer)


def _adapter_names(module: nn.Module) -> list[str]:
    hooks = (hook for hook in module._forward_pre_hooks.values() if isinstance(hook, partial))
    return next((list(hook.keywords["adapter_names"]) for hook in hooks if "adapter_names" in hook.keywords), [])


class AdapterRows:
    """PEFT's `adapter_names=`, for passes that hold only some of the call's rows.

    Attributes:
        names: One for each row of the call, or none if PEFT was given none.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modules = [module for module in model.modules() if has_hooks(module) and _adapter_names(module)]
        self.names = _adapter_names(self._modules[0]) if self._modules else []
        self._selected = self.names

    def applies_to(self, module: nn.Module) -> bool:
        return module in self._modules

    def select(self, rows: Sequence[int]) -> None:
        if self.names:
            self._selected = [self.names[row] for row in rows]

    @contextmanager
    def following(self) -> Iterator[None]:
        """Within this, the adapters are those of the rows that were last selected."""

        def override(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, kwargs | {"adapter_names": self._selected}

        with ExitStack() as stack:
            for module in self._modules:
                stack.enter_context(module.register_forward_pre_hook(override, with_kwargs=True))
            yield
