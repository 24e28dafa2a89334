"""A user's function that a flag names, such as a grader or a gate."""

import hashlib
import importlib
import re
import runpy
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from functools import partial
from inspect import getmodule
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_PLAIN = (str, bytes, int, float, complex, type(None), PurePath, range)
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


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


def function_name(function: Callable[..., Any]) -> str:
    """A name that changes with the function's code, and with the helpers and the values that it refers to.

    It ends in `+hash` if those include objects with a state, such as arrays or models; names that earlier releases
    stored have only what precedes that. Other packages' code, and files that the function reads, do not count.
    """
    plain, whole = _digest(function, _parts), _digest(function, _parts_and_state)
    name = f"{getattr(function, '__qualname__', type(function).__qualname__)}@{plain}"
    return name if whole == plain else f"{name}+{whole}"


def _digest(function: Any, parts: Callable[[Any, str], list[Any]]) -> str:
    digest, seen = hashlib.sha256(), {}
    own = str(getattr(function, "__module__", "")).partition(".")[0]
    pending: list[Any] = [function]
    while pending:
        value = pending.pop()
        if isinstance(value, _PLAIN):
            digest.update(repr(value).encode())
        elif id(value) not in seen:
            seen[id(value)] = value  # Kept, so that its id is not used again.
            pending += parts(value, own)
    return digest.hexdigest()[:8]


def _parts_and_state(value: Any, own: str) -> list[Any]:
    """`_parts`, and the state of an object: what pickle would store of it."""
    parts, torch = _parts(value, own), sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):  # Its pickle holds an address.
        bits = value.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        return [str(value.dtype), *value.shape, hashlib.sha256(bits).hexdigest()]
    if isinstance(value, Set):
        return parts + sorted(_digest(item, _parts_and_state) for item in value if not isinstance(item, _PLAIN))
    if isinstance(value, type) and (value.__module__ not in sys.modules or _is_users(getmodule(value), own)):
        return [*parts, *(item for cls in value.__mro__ for name, item in vars(cls).items() if name[:2] != "__")]
    if isinstance(value, FunctionType):
        return parts + list(vars(value).values())
    if not isinstance(value, type | Mapping | list | tuple | re.Pattern | MethodType):
        with suppress(Exception):  # What cannot be pickled, such as a lock or a connection, counts by its name.
            state = value.__reduce_ex__(4)
            parts += [list(part) if isinstance(part, Iterator) else part for part in state]
    return parts


def _parts(value: Any, own: str) -> list[Any]:
    """What decides how `value` behaves. `own` is a package that counts as the user's even if it is installed."""
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    if isinstance(value, Set):
        return sorted(repr(item) for item in value if isinstance(item, (*_PLAIN, tuple)))
    if isinstance(value, list | tuple):
        return [len(value), *value]
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, FunctionType) and _is_users(value, own):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_referred_to(value, own)]
    if isinstance(value, type):
        members = (getattr(member, "__func__", member) for cls in value.__mro__ for member in vars(cls).values())
        return [value.__qualname__, *(member for member in members if _is_users(member, own))]
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    if any(_is_users(member, own) for member in vars(type(value)).values()):
        return [type(value), getattr(value, "__dict__", None)]
    return [str(getattr(value, "__name__", type(value).__qualname__))]


def _is_users(value: object, own: str) -> bool:
    if isinstance(value, FunctionType):
        file, module = value.__code__.co_filename, value.__globals__.get("__name__", "")
    elif isinstance(value, ModuleType):
        file, module = vars(value).get("__file__") or "<frozen", value.__name__
    else:
        return False
    return module.partition(".")[0] == own or not file.startswith((*_LIBRARY_FOLDERS, "<frozen"))


def _referred_to(function: FunctionType, own: str) -> Iterator[Any]:
    names = sorted(set(_names(function.__code__)))
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    values += [function.__globals__[name] for name in names if name in function.__globals__]
    for value in values:
        yield value
        if isinstance(value, ModuleType) and _is_users(value, own):
            yield from (vars(value)[name] for name in names if name in vars(value))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
