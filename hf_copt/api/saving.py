"""Saving a generation config that holds CopT's options."""

import functools
from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

from hf_copt.core.share import is_share


def register_saving() -> None:
    save = GenerationConfig.save_pretrained

    # json's own error names neither the option nor a remedy, and offers an object no way to give one.
    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> None:
        for options in (self, getattr(self, "copt_config", None)):
            check_storable(options if isinstance(options, Mapping) else getattr(options, "__dict__", {}))
        save(self, *args, **kwargs)

    GenerationConfig.save_pretrained = save_pretrained  # type: ignore[method-assign]


def check_storable(options: Mapping[str, Any]) -> None:
    if callable(options.get("gate")) or is_share(options.get("tau_a")):
        raise ValueError("A gate function or a ThinkShare cannot be stored in a file. Pass it to each call instead.")
