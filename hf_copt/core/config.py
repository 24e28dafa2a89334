"""CopT's options and presets."""

import json
import os
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal

from hf_copt.core.formats.families import FORMATS
from hf_copt.core.formats.format import ThinkingFormat
from hf_copt.core.validation import as_options, one_of, stored_threshold, suggestion, threshold, whole_number

CALIBRATION_VERSION = 1
MAX_CALIBRATION_BYTES = 16 << 20

# The values that the CopT authors report for each task.
PRESETS: dict[str, dict[str, float]] = {
    "gsm8k": {"tau_a": 0.6, "tau_r": 0.7},
    "math500": {"tau_a": 0.6, "tau_r": 0.4},
    "aime": {"tau_a": 1.0, "tau_r": 0.3},
    "gpqa": {"tau_a": 1.0, "tau_r": 0.6},
    "agent": {"tau_a": 1.5, "tau_r": 0.0, "draft_max_new_tokens": 512},
}
DEFAULTS: dict[str, Any] = {
    "tau_a": 0.6,
    "tau_r": 0.4,
    "draft_max_new_tokens": 1024,
    "task_type": "default",
    "ensure_answer": True,
    "show_draft": "adaptive",
}


def _unset() -> Any:
    """A field that `__post_init__` fills, so that an option left alone differs from one set to its default."""
    return field(default=None)


@dataclass
class CoptConfig:
    """CopT's options. Each can also be passed to `generate` as a flat argument.

    Only options that were set, directly or through `preset`, override those stored with the model.

    Attributes:
        tau_a: Reject a draft whose score is above this. Default 0.6.
        tau_r: Show the rejected draft after a chunk whose score is below this. Default 0.4.
        draft_max_new_tokens: Reject a draft that reaches this length; 0 for no cap. Default 1024.
        task_type: `"math"` ends a row when thinking closes.
        end_of_thinking_text, restart_think_text, restart_end_think_text: Replace the format's skip, open and close
            marker.
        thinking_format: A format's name or a `ThinkingFormat`. Detected by default.
        preset: A name in `PRESETS`, or the path of a file from `hf-copt calibrate`.
        max_thinking_tokens: Close thinking after this many tokens.
        min_answer_tokens: The room that thinking must leave for the answer.
        ensure_answer: Keep room for an answer, and do not charge a rejected draft to the budget. Default true.
        show_draft: `"adaptive"` (default), or `"never"` to remove a rejected draft altogether.
    """

    tau_a: float = _unset()
    tau_r: float = _unset()
    draft_max_new_tokens: int = _unset()
    task_type: Literal["default", "math"] = _unset()
    end_of_thinking_text: str | None = None
    restart_think_text: str | None = None
    restart_end_think_text: str | None = None
    thinking_format: str | ThinkingFormat | None = None
    preset: str | os.PathLike[str] | None = None
    max_thinking_tokens: int | None = None
    min_answer_tokens: int | None = None
    ensure_answer: bool = _unset()
    show_draft: Literal["adaptive", "never"] = _unset()

    def __post_init__(self) -> None:
        preset = {} if self.preset is None else load_preset(self.preset)
        self._defaulted = {name for name in DEFAULTS if getattr(self, name) is None and name not in preset}
        for name, value in (DEFAULTS | preset).items():
            if getattr(self, name) is None:
                setattr(self, name, value)
        self._validate()

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in OPTION_NAMES and name != "_defaulted":
            raise AttributeError(f"CoptConfig has no option {name!r}. {suggestion(name, OPTION_NAMES)}")
        if name == "preset" and "_defaulted" in vars(self):
            raise AttributeError("`preset` is applied when a CoptConfig is made. Make a new one with preset=...")
        super().__setattr__(name, value)

    def _validate(self) -> None:
        self.tau_a, self.tau_r = threshold("tau_a", self.tau_a), threshold("tau_r", self.tau_r)
        for name, minimum in (("draft_max_new_tokens", 0), ("max_thinking_tokens", 0), ("min_answer_tokens", 1)):
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(name, getattr(self, name), minimum))
        one_of("task_type", self.task_type, ("default", "math"))
        one_of("show_draft", self.show_draft, ("adaptive", "never"))
        if not isinstance(self.ensure_answer, bool):
            raise ValueError(f"`ensure_answer` must be True or False, but is {self.ensure_answer!r}.")
        for name in ("end_of_thinking_text", "restart_think_text", "restart_end_think_text"):
            text = getattr(self, name)
            if text is not None and not (isinstance(text, str) and text.strip()):
                raise ValueError(f"`{name}` is {text!r}. Give a marker with text in it, or None for the format's.")
        given: Any = self.thinking_format
        if isinstance(given, dict):
            self.thinking_format = ThinkingFormat.from_dict(given)
        elif is_dataclass(given) and not isinstance(given, type):
            self.thinking_format = ThinkingFormat.from_dict(asdict(given))
        elif given is not None:
            one_of("thinking_format", given, FORMATS)

    def to_dict(self) -> dict[str, Any]:
        """The options that were set, as strict JSON types. A preset appears as its values."""
        options = {}
        for name, value in asdict(self).items():
            if value is None or name == "preset" or (name in self._defaulted and value == DEFAULTS[name]):
                continue
            options[name] = stored_threshold(value) if isinstance(value, float) else value
        return options


OPTION_NAMES = tuple(option.name for option in fields(CoptConfig))


def load_preset(preset: object) -> dict[str, Any]:
    """The options that a named preset or a calibration file sets."""
    if isinstance(preset, str) and preset in PRESETS:
        return dict(PRESETS[preset])
    if not isinstance(preset, str | os.PathLike) or not (path := Path(preset)).is_file():
        raise ValueError(f"`preset` {preset!r} is neither a preset's name nor a file. {suggestion(preset, PRESETS)}")
    remedy = "Write one with `hf-copt calibrate`."
    if path.stat().st_size > MAX_CALIBRATION_BYTES:
        raise ValueError(f"`preset` {path} is over {MAX_CALIBRATION_BYTES >> 20} MiB: not a calibration. {remedy}")
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"`preset` {path} is not a JSON file ({error}). {remedy}") from error
    if not isinstance(data, dict) or data.get("tau_a") is None:
        raise ValueError(f"`preset` {path} has no `tau_a` at its top level. {remedy}")
    if data.get("format_version", CALIBRATION_VERSION) != CALIBRATION_VERSION:
        raise ValueError(
            f"`preset` {path} has format_version {data['format_version']!r}, and this hf-copt reads "
            f"{CALIBRATION_VERSION}. Upgrade hf-copt."
        )
    return {name: data[name] for name in OPTION_NAMES if name != "preset" and data.get(name) is not None}


def resolve_config(*places: Any) -> CoptConfig:
    """Merge options from several places, the later over the earlier. A preset counts in the place that names it."""
    merged: dict[str, Any] = {}
    for place in places:
        merged |= CoptConfig(**as_options("copt_config", place, OPTION_NAMES)).to_dict()
    return CoptConfig(**merged)
