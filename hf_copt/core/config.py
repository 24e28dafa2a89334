"""CopT's options, and how those from several places combine.

To add an option, add a field to `CoptConfig`. Its flag, its rules on the server and its row in the manual follow.
"""

# ruff: noqa: RUF009  # `option` makes a field

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import FrozenInstanceError, asdict, dataclass, fields, replace
from typing import Any, Literal

from hf_copt.core.formats.families import FORMATS
from hf_copt.core.formats.format import ThinkingFormat
from hf_copt.core.formats.turns import EARLY_EXIT_TEXT, SELF_CHECK_ANSWERS, SELF_CHECK_TEXT
from hf_copt.core.gates import FUNCTION, GATES, GateFunction, find_gate
from hf_copt.core.option import (
    SWITCH,
    TEXT,
    THRESHOLD,
    Option,
    Server,
    Values,
    choice,
    count,
    option,
    switch_or,
    without_flag,
)
from hf_copt.core.option_checks import (
    exit_words,
    format_or_name,
    gate_names,
    gate_or_function,
    model_and_sampling,
    probability_or_claims,
    threshold_or_share,
    two_words,
)
from hf_copt.core.presets import AUTO, BY_MODEL, NAMES, beneath_calibration, decided_by, load_preset, preset_or_file
from hf_copt.core.share import ThinkShare
from hf_copt.core.short_result import Claims
from hf_copt.core.validation import as_options, stored_threshold, suggestion

SELF_CHECK_OPTIONS = ("self_check_text", "self_check_answers")
_OF_THINKING, _OF_FORM, _OF_VERDICT = Server.REQUEST, Server.REQUEST | Server.FORM, Server.REQUEST | Server.VERDICT


@dataclass
class CoptConfig:
    """CopT's options. Each can also be passed to `generate` as a flat argument, and `OPTIONS` has its help.

    Only options that were set, directly or through `preset`, override those stored with the model. Those that
    `preset="auto"` or `"fast"` decides are `None` here, since they depend on the model. The config that is in force
    for a call, as `resolve_config` makes it, is frozen.
    """

    tau_a: float | ThinkShare = option(
        "Reject a draft whose score is above this threshold. A score of NaN is rejected too, and `inf` accepts every "
        "scored draft. A `ThinkShare` moves the threshold so that a given share of the drafts are rejected.",
        replace(THRESHOLD, check=threshold_or_share),
        _OF_VERDICT,
        GATES["kappa"].default_threshold,
        f"the gate's own, which is {GATES['kappa'].default_threshold} for `kappa`",
    )
    tau_r: float = option(
        "Show the rejected draft to the model after a chunk of thinking whose score is below this threshold.",
        THRESHOLD,
        _OF_THINKING,
        0.4,
    )
    draft_max_new_tokens: int = option(
        "Judge a draft once it has this many tokens, or never with 0. The gate `kappa` rejects it there unread, as in "
        "the paper. Under any other gate, a draft that passes is finished.",
        count(0),
        _OF_VERDICT,
        1024,
    )
    task_type: Literal["default", "math"] = option(
        'With `"math"`, the reply ends when thinking closes. The thinking is then also the answer.',
        choice("default", "math"),
        _OF_FORM,
        "default",
    )
    end_of_thinking_text: str | None = option(
        "Use this marker to skip thinking before a draft.", TEXT, _OF_FORM, default_text="the format's own"
    )
    restart_think_text: str | None = option(
        "Use this marker to open thinking.", TEXT, _OF_FORM, default_text="the format's own"
    )
    restart_end_think_text: str | None = option(
        "Use this marker to close thinking.", TEXT, _OF_FORM, default_text="the format's own"
    )
    thinking_format: str | ThinkingFormat | None = option(
        f"Name the way in which the model marks its thinking: {', '.join(FORMATS)}. In Python it can also be a "
        "`ThinkingFormat`.",
        Values(format_or_name, {"metavar": "NAME"}),
        _OF_FORM,
        default_text="detected from the tokenizer",
    )
    preset: str | os.PathLike[str] | None = option(
        f"Start from a file that `hf-copt calibrate` wrote, or from a named set of options: {', '.join(NAMES)}. "
        '`"fast"` is the quickest mix that is known for the model, and `"auto"` is its best gate alone. The other '
        "names stand for the thresholds that the authors of CopT chose for those tasks.",
        Values(preset_or_file, {"metavar": "NAME|FILE"}, NAMES),
        _OF_VERDICT,
        default_text="none",
    )
    max_thinking_tokens: int | None = option(
        "Close thinking after this many tokens.", count(0), _OF_FORM, default_text="no limit"
    )
    min_answer_tokens: int | None = option(
        "Close thinking in time to leave this many tokens for the answer.",
        count(1),
        _OF_FORM,
        default_text="the draft's length but at least 16, or with no draft a fifth of the budget",
    )
    ensure_answer: bool = option(
        "Keep room for an answer, and do not charge a rejected draft to the budget. Without this, CopT runs exactly "
        "as it was published.",
        SWITCH,
        _OF_FORM | _OF_VERDICT,
        True,
    )
    show_draft: Literal["adaptive", "never"] = option(
        'Choose whether the model may see a rejected draft while it thinks. With `"adaptive"`, `tau_r` decides that '
        'after each chunk of thinking. With `"never"`, the model thinks as if there had been no draft.',
        choice("adaptive", "never"),
        _OF_THINKING,
        "adaptive",
        '`"adaptive"` with `kappa` unless `hedge` or `confirm` is on, otherwise `"never"`',
    )
    gate: str | GateFunction = option(
        f"Score the draft with one of {', '.join(GATES)}, or with a function, given as `FILE.py:NAME` on the command "
        "line. A function takes a `Draft` and returns a number, which is higher for more doubt.",
        Values(gate_or_function, {"metavar": "NAME"}, GATES),
        _OF_VERDICT,
        "kappa",
    )
    self_check_text: str | None = option(
        "Ask this question when the model checks its own draft.", TEXT, default_text=f'"{SELF_CHECK_TEXT}"'
    )
    self_check_answers: Sequence[str] | None = option(
        "Take these two words for yes and no when the model checks its own draft. Their first tokens are compared, "
        "with and without a leading space or a capital letter.",
        Values(two_words, {"nargs": 2, "metavar": ("YES", "NO")}),
        default_text=" and ".join(SELF_CHECK_ANSWERS),
    )
    record_gates: Sequence[str] | None = option(
        "Score the draft with these gates too. Their scores appear in the trace, and decide nothing.",
        Values(gate_names, {"nargs": "+", "metavar": "NAME"}),
        _OF_THINKING,
        default_text="none",
    )
    calibrated_for: dict[str, Any] | None = option(
        "A calibration sets this to the model, the sampling and the budget that it was made with. A call with others "
        "is warned.",
        Values(model_and_sampling),
        default_text="none",
    )
    confirm: bool | float | Claims | None = option(
        "Stop thinking once the thought agrees with the rejected draft's result, and return that draft. It is asked "
        "at the ends of paragraphs, and a number is the probability of the result that this takes. Only a draft that "
        'ends in a number, a formula, a choice, or yes or no can be confirmed. This needs `show_draft="never"`, and '
        "makes that the default.",
        switch_or(replace(THRESHOLD, check=probability_or_claims)),
        _OF_THINKING,
    )
    early_exit: bool | float | None = option(
        "Close thinking once the model says that it has its answer. It is asked at the ends of paragraphs. A number "
        'is the probability of "yes" that this takes, so a lower one stops sooner.',
        switch_or(THRESHOLD),
        _OF_THINKING,
    )
    early_exit_text: dict[str, str] | None = option(
        f"Give the early exit other words, under the keys {', '.join(EARLY_EXIT_TEXT)}. The key `after` holds the "
        "text that ends a paragraph.",
        Values(exit_words, {"type": json.loads, "metavar": "JSON"}),
        Server.FORM,
        default_text="English",
    )
    wrap_up: bool | None = option(
        "End a thought that a limit cuts short with the same last sentence as an early exit.", SWITCH, _OF_FORM
    )
    hedge: bool | int | Literal["auto"] | None = option(
        "Think beside the draft, at once or after this many tokens of it, and drop whichever is not needed. "
        '`"auto"` does so at once, but only where that costs next to nothing. A hedge needs `show_draft="never"`, '
        "and makes that the default.",
        switch_or(count(0), AUTO),
        _OF_THINKING,
    )
    draft: bool | None = option(
        "Write a draft first. Without one, the model thinks at once.",
        SWITCH,
        _OF_VERDICT,
        default_text="on, if the model can answer without thinking",
    )
    give_up: float | None = option(
        "Reject a long draft as soon as its `logprob` score so far is above this threshold.", THRESHOLD, _OF_VERDICT
    )
    judge_after: int | None = option(
        "Let the gate judge a draft by this many of its first tokens. If they pass, the draft stands and the rest of "
        "it is streamed.",
        count(1),
        _OF_VERDICT,
    )
    auto_lookup: bool | None = option(
        "Turn on prompt lookup in `generate` wherever it costs next to nothing. An explicit "
        "`prompt_lookup_num_tokens` overrides this.",
        without_flag(SWITCH),
    )

    def __post_init__(self) -> None:
        preset = {} if self.preset is None else load_preset(self.preset, OPTION_NAMES)
        if self.gate is not None and gate_name(self.gate) != preset.get("gate"):
            preset = _for_gate(preset, self.gate)
        if self.tau_a is not None:
            preset.pop("calibrated_for", None)
        self._fill(preset)
        defaults = dict(DEFAULTS)
        if self.gate not in (None, "kappa"):
            defaults |= {"tau_a": find_gate(self.gate).default_threshold, "show_draft": "never"}
        for name in decided_by(self.preset, gate_is_given=self.gate is not None):
            defaults.pop(name, None)
        if self.gate is None and self.preset in BY_MODEL:
            del defaults["show_draft"]
        if is_on(self.hedge) or is_on(self.confirm):
            defaults["show_draft"] = "never"
        self._defaulted = self._fill(defaults)

    def _fill(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Take those of `options` that are not set yet, and return them."""
        taken = {name: value for name, value in options.items() if getattr(self, name) is None}
        for name, value in taken.items():
            setattr(self, name, value)
        return taken

    def __setattr__(self, name: str, value: Any) -> None:
        if "_frozen" in vars(self):
            raise FrozenInstanceError(f"These options are in force. Use resolve_config(config, {{{name!r}: ...}}).")
        if name == "preset" and "_defaulted" in vars(self):
            raise AttributeError("`preset` is applied when a CoptConfig is made. Make a new one with preset=...")
        if name not in OPTIONS and name != "_defaulted":
            raise AttributeError(f"CoptConfig has no option {name!r}. {suggestion(name, OPTIONS)}")
        vars(self)[name] = OPTIONS[name].values.check(name, value) if name in OPTIONS and value is not None else value

    def to_dict(self) -> dict[str, Any]:
        """The options that were set, as strict JSON types, unless they are a function or a `ThinkShare`.

        A preset appears as its values, except one that depends on the model.
        """
        options = {}
        for name in OPTIONS:
            value = getattr(self, name)
            if value is None or value == self._defaulted.get(name) or (name == "preset" and value not in BY_MODEL):
                continue
            value = asdict(value) if isinstance(value, ThinkingFormat) else value
            options[name] = stored_threshold(value) if isinstance(value, float) else value
        return options


OPTIONS: dict[str, Option] = {
    entry.name: replace(entry.metadata["option"], name=entry.name) for entry in fields(CoptConfig)
}
OPTION_NAMES = tuple(OPTIONS)
DEFAULT_RUNNING_ROWS = 8  # on transformers, wherever prompts are read as slots become free
# Those of the paper's gate. Another gate has its own `tau_a`, and never shows a rejected draft.
DEFAULTS: dict[str, Any] = {name: entry.default for name, entry in OPTIONS.items() if entry.default is not None}


def is_on(switch: object) -> bool:
    """Whether an option that takes True or a number is on. Zero is a number."""
    return switch is not None and switch is not False


def gate_name(gate: str | GateFunction) -> str:
    return FUNCTION if callable(gate) else gate


def resolve_config(*places: Any, stored: Sequence[Any] = ()) -> CoptConfig:
    """The frozen config with the options of `merge_options`."""
    config = CoptConfig(**merge_options(*places, stored=stored))
    vars(config)["_frozen"] = True
    return config


def merge_options(*places: Any, stored: Sequence[Any] = ()) -> dict[str, Any]:
    """The options that several places set, the later over the earlier. A preset counts in the place that names it.

    A threshold does not outlive its gate: it is dropped when a later place chooses another. A preset that depends
    on the model stays in the result by its name.

    Args:
        places: Each is a config, a mapping or `None`.
        stored: Places that rank below `places`, and in which a threshold without a gate is `kappa_a`'s.
    """
    merged = _merge({}, stored)
    if "tau_a" in merged and "preset" not in merged:
        merged.setdefault("gate", "kappa")
    if "calibrated_for" in merged:  # Whoever stored it with the model has vouched for that, under any name.
        merged["calibrated_for"] = _without(merged["calibrated_for"], "model")
    return _merge(merged, places)


def _merge(merged: dict[str, Any], places: Sequence[Any]) -> dict[str, Any]:
    for place in places:
        if not (given := as_options("copt_config", place, OPTIONS)):
            continue
        options = CoptConfig(**given).to_dict()
        earlier = merged.get("gate", merged.get("preset"))
        if "preset" in options:
            merged = _without(merged, *decided_by(options["preset"]))
        elif "gate" in options and earlier is not None and gate_name(options["gate"]) != gate_name(earlier):
            merged = _for_gate(merged, options["gate"])
        if {"tau_a", "preset"} & options.keys():
            merged.pop("calibrated_for", None)
        if "calibrated_for" in options:
            merged = beneath_calibration(merged)
        merged |= options
    return merged


def _for_gate(options: dict[str, Any], gate: str | GateFunction) -> dict[str, Any]:
    """`options`, which were chosen for another gate, without those that would be wrong for this one."""
    unused = () if "self_check" in find_gate(gate).needs else SELF_CHECK_OPTIONS
    return _without(options, "tau_a", "calibrated_for", *unused)


def _without(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}
