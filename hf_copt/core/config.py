"""CopT's options, and how those from several places combine."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Any, Literal

from hf_copt.core.calibrated import check_calibrated_for
from hf_copt.core.formats.families import FORMATS
from hf_copt.core.formats.format import ThinkingFormat
from hf_copt.core.formats.turns import EARLY_EXIT_TEXT
from hf_copt.core.gates import FUNCTION, GATES, GateFunction, find_gate
from hf_copt.core.presets import AUTO, BY_MODEL, FAST, FAST_OPTIONS, load_preset
from hf_copt.core.share import ThinkShare, is_share
from hf_copt.core.validation import as_options, one_of, stored_threshold, suggestion, threshold, whole_number

# Those of the paper's gate. Another gate has its own `tau_a`, and never shows a rejected draft.
DEFAULTS: dict[str, Any] = {
    "gate": "kappa",
    "tau_a": GATES["kappa"].default_threshold,
    "tau_r": 0.4,
    "draft_max_new_tokens": 1024,
    "task_type": "default",
    "ensure_answer": True,
    "show_draft": "adaptive",
}
SELF_CHECK_OPTIONS = ("self_check_text", "self_check_answers")
_SET_BY_AUTO = ("gate", "tau_a", "tau_r")
_COUNTS = {"draft_max_new_tokens": 0, "max_thinking_tokens": 0, "min_answer_tokens": 1, "judge_after": 1}  # minimums


def _unset() -> Any:
    """A field that `__post_init__` fills, so that an option left alone differs from one set to its default."""
    return field(default=None)


@dataclass
class CoptConfig:
    """CopT's options. Each can also be passed to `generate` as a flat argument.

    Only options that were set, directly or through `preset`, override those stored with the model. Those that
    `preset="auto"` or `"fast"` decides are `None` here, since they depend on the model.

    Attributes:
        tau_a: Reject a draft whose score is above this; each gate has its default. Or a `ThinkShare`.
        tau_r: Show the rejected draft after a chunk whose score is below this. Default 0.4.
        draft_max_new_tokens: Reject a draft that reaches this length; 0 for no cap. Default 1024.
        task_type: `"math"` ends a row when thinking closes.
        end_of_thinking_text, restart_think_text, restart_end_think_text: Replace the format's skip, open and close
            marker.
        thinking_format: A format's name or a `ThinkingFormat`. Detected by default.
        preset: `"fast"` for the quickest mix that is known for the model and the call, `"auto"` for its best gate
            alone, a name in `PRESETS`, or the path of a file from `hf-copt calibrate`.
        max_thinking_tokens: Close thinking after this many tokens.
        min_answer_tokens: The room that thinking must leave for the answer.
        ensure_answer: Keep room for an answer, and do not charge a rejected draft to the budget. Default true.
        show_draft: `"adaptive"` (the default with `"kappa"`), or `"never"` to remove a rejected draft altogether.
        gate: The draft's score: `"kappa"` (default), `"logprob"`, `"entropy"`, `"self_check"`, `"mixed"`, or a
            function of a `Draft` that returns a number, higher for more doubt.
        self_check_text, self_check_answers: The self-check's question, and its words for yes and for no.
        record_gates: More gates to score the draft with, for the trace alone.
        calibrated_for: Set by a calibration file: its model and sampling. It goes with that file's `tau_a`.
        early_exit: Close thinking once the model says that it has its answer. A number is the probability of "yes"
            that this takes, so a lower one stops sooner.
        early_exit_text: Other words for it, by the keys of `EARLY_EXIT_TEXT`.
        wrap_up: End a thought that a cap or the budget cuts with the same last sentence as an early exit.
        hedge: Think beside the draft and drop the loser: at once if true, or after so many draft tokens. `"auto"`
            hedges at once, where the back end finds that it costs next to nothing. It makes `show_draft="never"` the
            default, and needs it.
        draft: False to think at once.
        give_up: Reject a long draft as soon as its mean negative log-probability so far is above this.
        judge_after: Let the gate judge a draft's first so many tokens. If they pass, it stands and is streamed.
    """

    tau_a: float | ThinkShare = _unset()  # noqa: RUF009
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
    gate: str | GateFunction = _unset()  # noqa: RUF009
    self_check_text: str | None = None
    self_check_answers: Sequence[str] | None = None
    record_gates: Sequence[str] | None = None
    calibrated_for: dict[str, Any] | None = None
    early_exit: bool | float | None = None
    early_exit_text: dict[str, str] | None = None
    wrap_up: bool | None = None
    hedge: bool | int | Literal["auto"] | None = None
    draft: bool | None = None
    give_up: float | None = None
    judge_after: int | None = None

    def __post_init__(self) -> None:
        preset = {} if self.preset is None else load_preset(self.preset, OPTION_NAMES)
        if self.gate is not None and gate_name(self.gate) != preset.get("gate"):
            self._check_gate()
            preset = _for_gate(preset, self.gate)
        if self.tau_a is not None:
            preset.pop("calibrated_for", None)
        for name, value in preset.items():
            if getattr(self, name) is None:
                setattr(self, name, value)
        defaults = dict(DEFAULTS)
        if self.gate not in (None, "kappa"):
            self._check_gate()
            defaults |= {"tau_a": find_gate(self.gate).default_threshold, "show_draft": "never"}
        elif self.gate is None and self.preset in BY_MODEL:
            defaults = {name: value for name, value in defaults.items() if name not in (*_SET_BY_AUTO, "show_draft")}
        if self.preset == FAST:
            del defaults["draft_max_new_tokens"]
        if is_on(self.hedge):
            defaults["show_draft"] = "never"
        self._defaulted = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        for name, value in self._defaulted.items():
            setattr(self, name, value)
        self._validate()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A config that was pickled before there were gates has no `gate`, and only the names of its defaults.
        if "gate" not in state:
            state = state | {"gate": "kappa", "_defaulted": {n: DEFAULTS[n] for n in (*state["_defaulted"], "gate")}}
        vars(self).update(state)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in OPTION_NAMES and name != "_defaulted":
            raise AttributeError(f"CoptConfig has no option {name!r}. {suggestion(name, OPTION_NAMES)}")
        if name == "preset" and "_defaulted" in vars(self):
            raise AttributeError("`preset` is applied when a CoptConfig is made. Make a new one with preset=...")
        super().__setattr__(name, value)

    def _check_gate(self) -> None:
        if self.gate == FUNCTION:
            raise ValueError("This threshold is for a gate that is a function. Pass that function too, as `gate=`.")
        if not callable(self.gate):
            one_of("gate", self.gate, GATES)

    def _validate_gate_options(self) -> None:
        text, answers, recorded = self.self_check_text, self.self_check_answers, self.record_gates
        if text is not None and not _has_text(text):
            raise ValueError(f"`self_check_text` is {text!r}. Give a question, or None for the default.")
        if answers is not None:
            if not (isinstance(answers, list | tuple) and len(answers) == 2 and all(map(_has_text, answers))):
                raise ValueError(f"`self_check_answers` is {answers!r}. Give two words, such as ('Yes', 'No').")
            self.self_check_answers = list(answers)
        if recorded is not None:
            self.record_gates = list(recorded) if isinstance(recorded, list | tuple) else [str(recorded)]
            for name in self.record_gates:
                one_of("record_gates", name, GATES)

    def _validate_savings(self) -> None:
        if self.early_exit is not None and not isinstance(self.early_exit, bool):
            self.early_exit = threshold("early_exit", self.early_exit)
        if self.hedge not in (None, AUTO) and not isinstance(self.hedge, bool):
            self.hedge = whole_number("hedge", self.hedge, 0)
        if self.give_up is not None:
            self.give_up = threshold("give_up", self.give_up)
        for name, text in as_options("early_exit_text", self.early_exit_text, EARLY_EXIT_TEXT).items():
            if not isinstance(text, str) or not (text or name == "wrap_up"):
                raise ValueError(f"`early_exit_text` has {name}={text!r}. Give some text, or leave that key out.")

    def _validate(self) -> None:
        for name in ("tau_a", "tau_r"):
            if (value := getattr(self, name)) is not None and not (name == "tau_a" and is_share(value)):
                setattr(self, name, threshold(name, value))
        self._validate_gate_options()
        self._validate_savings()
        check_calibrated_for(self.calibrated_for or {})
        for name, minimum in _COUNTS.items():
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(name, getattr(self, name), minimum))
        one_of("task_type", self.task_type, ("default", "math"))
        one_of("show_draft", "never" if self.show_draft is None else self.show_draft, ("adaptive", "never"))
        for name in ("ensure_answer", "wrap_up", "draft"):
            if not isinstance(getattr(self, name), bool | None):
                raise ValueError(f"`{name}` must be True or False, but is {getattr(self, name)!r}.")
        for name in ("end_of_thinking_text", "restart_think_text", "restart_end_think_text"):
            text = getattr(self, name)
            if text is not None and not _has_text(text):
                raise ValueError(f"`{name}` is {text!r}. Give a marker with text in it, or None for the format's.")
        given: Any = self.thinking_format
        if isinstance(given, dict):
            self.thinking_format = ThinkingFormat.from_dict(given)
        elif is_dataclass(given) and not isinstance(given, type):
            self.thinking_format = ThinkingFormat.from_dict(asdict(given))
        elif given is not None:
            one_of("thinking_format", given, FORMATS)

    def to_dict(self) -> dict[str, Any]:
        """The options that were set, as strict JSON types, unless they are a function or a `ThinkShare`.

        A preset appears as its values, except one that depends on the model.
        """
        options = self._options()
        # Recipes that are already published refuse these names, and such a preset needs neither of them there.
        if self.preset not in (None, *BY_MODEL) and self.gate == "kappa":
            options.pop("gate", None)
            if "sampling" not in options.get("calibrated_for", {}):
                options.pop("calibrated_for", None)
        return options

    def _options(self) -> dict[str, Any]:
        options = {}
        for name in OPTION_NAMES:
            value = getattr(self, name)
            if value is None or value == self._defaulted.get(name) or (name == "preset" and value not in BY_MODEL):
                continue
            value = asdict(value) if isinstance(value, ThinkingFormat) else value
            options[name] = stored_threshold(value) if isinstance(value, float) else value
        return options


OPTION_NAMES = tuple(option.name for option in fields(CoptConfig))


def is_on(switch: bool | float | str | None) -> bool:
    """Whether an option that takes True or a number is on. Zero is a number."""
    return switch is not None and switch is not False


def _has_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def resolve_config(
    *places: Any, stored: Sequence[Any] = (), auto: Callable[[str], dict[str, Any]] | None = None
) -> CoptConfig:
    """Merge options from several places, the later over the earlier. A preset counts in the place that names it.

    A threshold does not outlive its gate: it is dropped when a later place chooses another.

    Args:
        stored: Places that rank below `places`, and in which a threshold without a gate is `kappa_a`'s.
        auto: Gives the options of a preset that depends on the model. Without it, that preset stays in the result.
    """
    merged = _merge({}, stored)
    if "tau_a" in merged and "preset" not in merged:
        merged.setdefault("gate", "kappa")
    if "calibrated_for" in merged:  # Whoever stored it with the model has vouched for that, under any name.
        merged["calibrated_for"] = {"sampling": merged["calibrated_for"].get("sampling", {})}
    merged = _merge(merged, places)
    if auto is not None and (preset := merged.pop("preset", None)):
        merged = _merge(auto(preset), [merged])
    return CoptConfig(**merged)


def _merge(merged: dict[str, Any], places: Sequence[Any]) -> dict[str, Any]:
    for place in places:
        given = place._options() if hasattr(place, "_options") else place
        options = CoptConfig(**as_options("copt_config", given, OPTION_NAMES))._options()
        earlier = merged.get("gate", merged.get("preset"))
        if "preset" in options:
            replaced = (*_SET_BY_AUTO, *FAST_OPTIONS) if options["preset"] == FAST else _SET_BY_AUTO
            merged = {name: value for name, value in merged.items() if name not in replaced}
        elif "gate" in options and earlier is not None and gate_name(options["gate"]) != gate_name(earlier):
            merged = _for_gate(merged, options["gate"])
        if {"tau_a", "preset"} & options.keys():
            merged.pop("calibrated_for", None)
        merged |= options
    return merged


def _for_gate(options: dict[str, Any], gate: str | GateFunction) -> dict[str, Any]:
    """`options`, which were chosen for another gate, without those that would be wrong for this one."""
    unused = () if "self_check" in find_gate(gate).needs else SELF_CHECK_OPTIONS
    return {name: value for name, value in options.items() if name not in ("tau_a", "calibrated_for", *unused)}


def gate_name(gate: str | GateFunction) -> str:
    return FUNCTION if callable(gate) else gate
