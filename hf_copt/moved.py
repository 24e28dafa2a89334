"""Pickles name a class by its module, so the modules that public classes have left must still be found."""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

_MOVED = {
    "engine.config": "core.config",
    "engine.events": "core.events",
    "engine.formats": "core.formats.format",
    "engine.guard": "engine.decoding.guard",
    "engine.output": "engine.call.output",
    "engine.trace": "core.trace",
    "engine.window_config": "core.window_config",
    "reading": "api.interactive.document",
}


def _find(module: str, name: str) -> Any:
    if name.startswith("__"):  # tools that walk `sys.modules` ask for these
        raise AttributeError(name)
    return getattr(importlib.import_module(f"hf_copt.{module}"), name)


def alias_old_modules() -> None:
    for old, new in _MOVED.items():
        alias = sys.modules[f"hf_copt.{old}"] = ModuleType(f"hf_copt.{old}")
        vars(alias)["__getattr__"] = partial(_find, new)
