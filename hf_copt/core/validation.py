"""Option objects that can be given flat, together or in a generation config, and the checks they share."""

import difflib
import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any


def suggestion(name: object, known: Iterable[str]) -> str:
    """A remedy for an unknown `name`: the nearest known one, or else all of them."""
    names = list(known)
    near = difflib.get_close_matches(str(name).lower(), names, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(names)}."


def whole_number(name: str, value: object, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"`{name}` must be a whole number of at least {minimum}, but is {value!r}.")
    return int(value)


def threshold(name: str, value: object) -> float:
    """A real number. The infinities may be spelt as text, since strict JSON has no other way to hold them."""
    if isinstance(value, str) and value.lower().lstrip("+-") in ("inf", "infinity"):
        return float(value)
    if isinstance(value, bool) or not isinstance(value, Real) or math.isnan(value):
        raise ValueError(f"`{name}` must be a number (inf and -inf are allowed), but is {value!r}.")
    return float(value)


def stored_threshold(value: float) -> float | str:
    """The inverse of `threshold`: `value` as strict JSON holds it."""
    return str(value) if math.isinf(value) else value


def one_of(name: str, value: object, choices: Iterable[str]) -> None:
    known = list(choices)
    if value not in known:
        raise ValueError(f"`{name}` cannot be {value!r}. {suggestion(value, known)}")


def generation_setting(model: Any, arguments: Mapping[str, Any], name: str) -> Any:
    """The value in force: the call's, even if that is `None`, or else its `generation_config`'s, or the model's."""
    if name in arguments:
        return arguments[name]
    stored = (getattr(config, name, None) for config in (arguments.get("generation_config"), model.generation_config))
    return next((value for value in stored if value is not None), None)


def as_options(key: str, value: Any, known: Iterable[str]) -> dict[str, Any]:
    """The options that `value` sets. It came under `key`, and is a config object, a mapping or `None`."""
    if value is None:
        return {}
    options = value.to_dict() if hasattr(value, "to_dict") else value
    if not isinstance(options, Mapping):
        raise TypeError(f"`{key}` must be a config object or a dict, but is {value!r}.")
    names = list(known)
    for name in options:
        if name not in names:
            raise ValueError(f"`{key}` has no option {name!r}. {suggestion(name, names)}")
    return {name: option for name, option in options.items() if option is not None}
