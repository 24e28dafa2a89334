"""Sets of options: the authors' values, the best that is known for a model, and calibration files."""

import json
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hf_copt.core.validation import suggestion

AUTO, FAST = "auto", "fast"
BY_MODEL = (AUTO, FAST)  # their options are known only once the model is
CALIBRATION_VERSION = 4
MAX_CALIBRATION_BYTES = 16 << 20

# The values that the CopT authors report for each task.
PRESETS: dict[str, dict[str, Any]] = {
    "gsm8k": {"gate": "kappa", "tau_a": 0.6, "tau_r": 0.7},
    "math500": {"gate": "kappa", "tau_a": 0.6, "tau_r": 0.4},
    "aime": {"gate": "kappa", "tau_a": 1.0, "tau_r": 0.3},
    "gpqa": {"gate": "kappa", "tau_a": 1.0, "tau_r": 0.6},
    "agent": {"gate": "kappa", "tau_a": 1.5, "tau_r": 0.0, "draft_max_new_tokens": 512},
}
NAMES = (FAST, AUTO, *PRESETS)
# At these thresholds the gates were about as accurate as thinking, where their own defaults were not.
CAREFUL_TAU_A = {"mixed": 0.1, "logprob": 0.15}
# By the name of a checkpoint or of a quantised copy. A fine-tune has other scores, and must not match.
KNOWN_MODELS: dict[str, dict[str, Any]] = {
    "SmolLM3-3B": {"gate": "mixed", "tau_a": CAREFUL_TAU_A["mixed"]},
    "Qwen3-8B": PRESETS["math500"],
}
# What `fast` adds to a gate. docs/results.md tells how these and the threshold were chosen. The first two change no
# greedy reply, and the back end uses each only where it pays.
_FREE_SAVINGS: dict[str, Any] = {"hedge": AUTO, "auto_lookup": True}
FAST_OPTIONS: dict[str, Any] = {**_FREE_SAVINGS, "confirm": True, "wrap_up": True}
# These cost accuracy, and a calibration leaves out those that were off when its risk was bounded.
_BOUNDED = ("confirm", "early_exit", "give_up", "judge_after", "draft", "draft_max_new_tokens")
_QUANTISED = r"(?:[-_.](?:fp8|awq|gptq|int[48]|bnb|[48]bit|bf16|w\d+a\d+))*"

_noticed: set[str] = set()


class Model(NamedTuple):
    """Its Hub name or folder, and what its tokenizer can spell and the other options allow."""

    name: str
    can_self_check: bool
    can_wrap_up: bool
    can_confirm: bool


def model_preset(preset: str, given: Mapping[str, Any], model: Model, advise: bool) -> dict[str, Any]:
    """What `"auto"` or `"fast"` sets for this model, beneath the options that were `given`."""
    if preset != FAST:
        return _best_gate(preset, given, model, advise)
    possible = {"confirm": model.can_confirm, "wrap_up": model.can_wrap_up}
    fast = {name: value for name, value in FAST_OPTIONS.items() if possible.get(name, True)}
    return fast | (_best_gate(preset, given, model, advise) if given.get("draft", True) else {"gate": "logprob"})


def _best_gate(preset: str, given: Mapping[str, Any], model: Model, advise: bool) -> dict[str, Any]:
    if {"gate", "tau_a"} <= given.keys():
        return {}
    # The paper's gate is known for a model only by its authors' word, and saved next to nothing where measured.
    if (known := known_preset(model.name)) and not (preset == FAST and known["gate"] == "kappa"):
        return known
    gate = "mixed" if model.can_self_check else "logprob"
    if advise and not {"gate", "tau_a"} & given.keys() and model.name not in _noticed:
        _noticed.add(model.name)
        warnings.warn(
            f"preset={preset!r} has no calibration for {model.name or 'this model'}, so it uses gate={gate!r} with "
            "a careful threshold. `hf-copt calibrate` finds the gate and the threshold for your prompts.",
            stacklevel=2,
        )
    return {"gate": gate, "tau_a": CAREFUL_TAU_A[gate]}


def decided_by(preset: object, gate_is_given: bool = False) -> tuple[str, ...]:
    """The options that this preset may set once the model is known."""
    of_gate = ("gate", "tau_a", "tau_r") if preset in BY_MODEL and not gate_is_given else ()
    return (*of_gate, *(FAST_OPTIONS if preset == FAST else ()))


def beneath_calibration(options: Mapping[str, Any]) -> dict[str, Any]:
    """What is left of earlier `options` when a calibration follows: nothing that would undo its bound on the risk."""
    kept = {name: value for name, value in options.items() if name not in ("preset", *_BOUNDED)}
    return _FREE_SAVINGS | kept if options.get("preset") == FAST else kept


def short_name(model_name: str) -> str:
    """The last part of a Hub name or a folder; for a snapshot in the Hub's cache, that of its repository."""
    name = re.sub(r"[/\\]snapshots[/\\]\w+$", "", model_name.rstrip("/\\"))
    return re.split(r"[/\\]|--", name)[-1]


def known_preset(model_name: str) -> dict[str, Any] | None:
    """The options for the model with this Hub name or in this folder, if any are known."""
    name = short_name(model_name)
    for known, options in KNOWN_MODELS.items():
        if re.fullmatch(re.escape(known) + _QUANTISED, name, re.IGNORECASE):
            return dict(options)
    return None


def preset_or_file(name: str, value: object) -> object:
    if value not in NAMES and not (isinstance(value, str | os.PathLike) and Path(value).is_file()):
        raise ValueError(f"`{name}` {value!r} is neither a preset's name nor a file. {suggestion(value, NAMES)}")
    return value


def load_preset(preset: str | os.PathLike[str], option_names: Iterable[str]) -> dict[str, Any]:
    """The options that a named preset or a calibration file sets. Those `BY_MODEL` set none yet."""
    if preset in NAMES:
        return dict(PRESETS.get(str(preset), {}))
    data = read_calibration(Path(preset))
    return {name: data[name] for name in option_names if name != "preset" and data.get(name) is not None}


def read_calibration(path: Path) -> dict[str, Any]:
    """The contents of a calibration file of any version, as the current one has them."""
    remedy = "Write one with `hf-copt calibrate`."
    if path.stat().st_size > MAX_CALIBRATION_BYTES:
        raise ValueError(f"`preset` {path} is over {MAX_CALIBRATION_BYTES >> 20} MiB: not a calibration. {remedy}")
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"`preset` {path} is not a JSON file ({error}). {remedy}") from error
    if not isinstance(data, dict) or data.get("tau_a") is None:
        raise ValueError(f"`preset` {path} has no `tau_a` at its top level. {remedy}")
    if data.get("format_version", CALIBRATION_VERSION) not in range(1, CALIBRATION_VERSION + 1):
        raise ValueError(
            f"`preset` {path} has format_version {data['format_version']!r}, and this hf-copt reads up to "
            f"{CALIBRATION_VERSION}. Upgrade hf-copt."
        )
    settings = _section(data, "settings")
    # Version 1 had no other gate, and named its model only among the settings of its run.
    implied = {"gate": "kappa", "calibrated_for": (model := settings.get("model")) and {"model": model}}
    # Whether these pay depends on the machine, so a run records them only through the name of its preset.
    asked = _section(settings, "copt")
    savings = _FREE_SAVINGS if asked.get("preset") == FAST else {}
    return implied | savings | data | {name: asked[name] for name in _FREE_SAVINGS if name in asked}


def _section(data: Mapping[str, Any], name: str) -> dict[str, Any]:
    return section if isinstance(section := data.get(name), dict) else {}
