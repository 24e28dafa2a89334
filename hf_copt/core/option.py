"""All that is known of one option: its help, the check of its values, its flag, and its rules on the server."""

import argparse
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from functools import partial
from typing import Any

from hf_copt.core.validation import one_of, threshold, whole_number


class Server(Flag):
    """An option's rules under `hf-copt serve`. Without any, only whoever starts the server can set it."""

    NONE = 0
    REQUEST = auto()  # A request may set it.
    FORM = auto()  # It says what a reply looks like, so it holds at any reasoning effort.
    VERDICT = auto()  # It can change whether a draft stands, so such a request does not move `--think-share`.


@dataclass(frozen=True)
class Values:
    """The values that an option takes.

    Attributes:
        check: Takes the option's name and a value other than `None`. Returns the value to keep, or raises.
        flag: The arguments of argparse's `add_argument`, or `None` if the option has no flag.
        names: If there are any, a request to the server can give nothing else.
    """

    check: Callable[[str, Any], Any]
    flag: Mapping[str, Any] | None = None
    names: Collection[str] = ()


@dataclass(frozen=True)
class Option:
    """One field of `CoptConfig`.

    Attributes:
        help: Whole sentences in Markdown. The first stands alone as the help of the flag.
        default: The value when it is not set, unless the gate or a preset has its own.
        default_text: The default in words, for the manual and for `--help`.
    """

    help: str
    values: Values
    server: Server
    default: Any
    default_text: str
    name: str = ""


def option(help: str, values: Values, server: Server = Server.NONE, default: Any = None, default_text: str = "") -> Any:
    """A field that starts as `None`, so that an option left alone differs from one that is set to its default."""
    text = default_text or ("off" if default is None else f"`{default!r}`".replace("'", '"'))
    return field(default=None, metadata={"option": Option(help, values, server, default, text)})


def has_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _text(name: str, value: object) -> object:
    if not has_text(value):
        raise ValueError(f"`{name}` is {value!r}. Give some text, or None for the default.")
    return value


def _switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"`{name}` must be True or False, but is {value!r}.")
    return value


TEXT = Values(_text, {"metavar": "TEXT"})
SWITCH = Values(_switch, {"action": argparse.BooleanOptionalAction})
THRESHOLD = Values(threshold, {"type": float, "metavar": "X"})


def count(minimum: int) -> Values:
    return Values(partial(whole_number, minimum=minimum), {"type": int, "metavar": "N"})


def choice(*names: str) -> Values:
    def check(name: str, value: Any) -> Any:
        one_of(name, value, names)
        return value

    return Values(check, {"choices": names})


def switch_or(numbers: Values, *words: str) -> Values:
    """True, False, one of `words`, or one of `numbers`. The bare flag means True."""

    def check(name: str, value: Any) -> Any:
        return value if isinstance(value, bool) or value in words else numbers.check(name, value)

    def switch_or_number(text: str) -> bool | float | str:
        spelt: dict[str, bool | str] = {"true": True, "false": False, **{word: word for word in words}}
        return spelt[text.lower()] if text.lower() in spelt else int(text) if text.isdecimal() else float(text)

    metavar = "|".join([(numbers.flag or {})["metavar"], *words])
    return Values(check, {"nargs": "?", "const": True, "type": switch_or_number, "metavar": metavar})


def without_flag(values: Values) -> Values:
    return replace(values, flag=None)
