"""A user's function that a flag names, such as a grader or a gate."""

import importlib
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any


def load_function(place: str, flag: str, parameters: str) -> Callable[..., Any]:
    """The function at `file.py:name` or `module:name`. `flag` and `parameters` are for the error messages."""
    source, _, name = place.rpartition(":")
    if source.endswith(".py") and not Path(source).is_file():
        raise FileNotFoundError(f"{flag} {place}: there is no file {source}.")
    names = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    if not callable(names.get(name)):
        raise ValueError(f"{flag} {place}: {source} has no function {name!r}. Define {name}({parameters}).")
    function: Callable[..., Any] = names[name]
    return function


def plain_name(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__qualname__", type(function).__qualname__))
