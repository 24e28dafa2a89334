"""How a model family writes its thinking."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from hf_copt.core.validation import as_options


@dataclass(frozen=True, kw_only=True)
class ThinkingFormat:
    """The markers of one family, and the whitespace that its template puts around them.

    A finished turn reads `before_open open_marker after_open THOUGHT before_close close_marker after_close ANSWER`.

    Attributes:
        skip_marker: Forced before a draft. By default the close marker.
        empty_block: What precedes an answer that had no thinking, up to its last marker. By default the turn above
            without a thought.
        turn_header: The text that starts the assistant's turn. What follows its last occurrence tells whether a
            prompt has opened or closed thinking. Without it, only markers after the last special token do.
        phrases: The markers are ordinary phrases and the template has no thinking block, so only the answer is
            returned.
        tool_call_openers: Text that starts a tool call. Inside thinking, the close marker is put before them.
        tool_call_closers: Text with which the model leaves thinking for a tool call instead of an answer.
        tool_call_ends: Single tokens that end a tool call, and with it the turn.
        tool_result_ends: Text that ends a tool's result, after which a turn starts with no header.
        tool_skip_marker, tool_signs: If the prompt holds one of the signs, a draft may start with this marker instead.
    """

    name: str = "custom"
    open_marker: str
    close_marker: str
    skip_marker: str | None = None
    before_open: str = ""
    after_open: str = ""
    before_close: str = ""
    after_close: str = ""
    empty_block: str | None = None
    turn_header: str | None = None
    phrases: bool = False
    tool_call_openers: tuple[str, ...] = ()
    tool_call_closers: tuple[str, ...] = ()
    tool_call_ends: tuple[str, ...] = ()
    tool_result_ends: tuple[str, ...] = ()
    tool_skip_marker: str | None = None
    tool_signs: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if option.default == ():
                valid = isinstance(value, tuple | list) and all(isinstance(text, str) and text for text in value)
                wanted = "a list of strings"
            elif option.name == "phrases":
                valid, wanted = isinstance(value, bool), "True or False"
            elif option.default == "":
                valid, wanted = isinstance(value, str), "a string"
            else:
                valid = (isinstance(value, str) and bool(value.strip())) or (value is option.default is None)
                wanted = "a string with text in it"
            if not valid:
                raise ValueError(f"ThinkingFormat's `{option.name}` must be {wanted}, but is {value!r}.")
            if isinstance(value, list):
                object.__setattr__(self, option.name, tuple(value))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "ThinkingFormat":
        options = as_options("thinking_format", data, (option.name for option in fields(cls)))
        if missing := sorted({"open_marker", "close_marker"} - options.keys()):
            raise ValueError(f"`thinking_format` needs {' and '.join(missing)}.")
        return cls(**options)

    @property
    def skip(self) -> str:
        return self.skip_marker or self.close_marker

    @property
    def block(self) -> str:
        return self.empty_block or "".join(
            (self.before_open, self.open_marker, self.after_open, self.before_close, self.close_marker)
        )
