"""The options that a request sets through `vllm_xargs`. None can name a file, a function or a worker's marks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hf_copt.core.gates import GATES
from hf_copt.core.presets import AUTO, PRESETS
from hf_copt.core.validation import one_of, suggestion

PREFIX = "copt"
MAX_VALUE_CHARACTERS = 200

_SWITCHES = ("enabled", "return_draft", "ensure_answer")
_OPTIONS = (
    *("gate", "preset", "tau_a", "tau_r", "record_gates", "show_draft", "task_type"),
    *("draft_max_new_tokens", "max_thinking_tokens", "min_answer_tokens"),
    *("thinking_format", "end_of_thinking_text", "restart_think_text", "restart_end_think_text"),
)
_NAMES = {f"{PREFIX}_{name}": name for name in (*_SWITCHES, *_OPTIONS)}


@dataclass(frozen=True)
class RequestOptions:
    """`config` holds options of `CoptConfig`, whose values it has still to check. `others` are not CopT's."""

    enabled: bool
    return_draft: bool
    config: dict[str, Any]
    others: dict[str, Any]


def is_ours(key: str) -> bool:
    return key == PREFIX or key.startswith(f"{PREFIX}_")


def read_options(xargs: Mapping[str, Any]) -> RequestOptions:
    own = {}
    for key, value in xargs.items():
        if not is_ours(key):
            continue
        if key not in _NAMES:
            shown = key[:MAX_VALUE_CHARACTERS]
            raise ValueError(f"A request cannot set {shown!r} in `vllm_xargs`. {suggestion(shown, _NAMES)}")
        if len(str(value)) > MAX_VALUE_CHARACTERS:
            raise ValueError(f"`{key}` has more than {MAX_VALUE_CHARACTERS} characters. Shorten it.")
        if isinstance(value, list) and _NAMES[key] != "record_gates":
            raise ValueError(f"`{key}` takes one value, but is {value!r}.")
        if _NAMES[key] in _SWITCHES:
            # vLLM has turned JSON's true and false into numbers.
            if value not in (0, 1):
                raise ValueError(f"`{key}` must be true or false, but is {value!r}.")
            value = bool(value)
        own[_NAMES[key]] = value
    for name, choices in (("gate", GATES), ("preset", [AUTO, *PRESETS])):
        if name in own:
            one_of(f"{PREFIX}_{name}", own[name], choices)
    if not (enabled := own.pop("enabled", True)) and own:
        raise ValueError(f"`{PREFIX}_{next(iter(own))}` has no effect with {PREFIX}_enabled=false. Leave one out.")
    others = {key: value for key, value in xargs.items() if not is_ours(key)}
    return RequestOptions(enabled, own.pop("return_draft", False), own, others)
