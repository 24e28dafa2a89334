"""What a calibration was made for, and a warning when it is used for something else."""

import warnings
from collections.abc import Mapping
from typing import Any

from hf_copt.core.presets import short_name

# Each with the value at which it does nothing.
_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_PENALTIES = {"repetition_penalty": 1.0}

_warned: set[str] = set()


def sampling_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`do_sample`, and those of a generation config's `settings` that then have an effect."""
    sampled = bool(settings.get("do_sample"))
    neutral = (_SAMPLING if sampled else {}) | _PENALTIES
    active = {name: settings[name] for name, value in neutral.items() if settings.get(name) not in (None, value)}
    return {"do_sample": sampled, **active}


def warn_of_other_use(calibrated_for: Mapping[str, Any] | None, model_name: str, settings: Mapping[str, Any]) -> bool:
    """Warn, once for each difference, if a calibration was made with another model, sampling or budget, and say so.

    Args:
        calibrated_for: The option of that name, from the config in force.
        model_name: A Hub name or a folder. Models are told apart by its last part.
        settings: The generation settings in force, by transformers' names.
    """
    made, used = [], []
    model, sampling = ((calibrated_for or {}).get(name) for name in ("model", "sampling"))
    if model and model_name and short_name(model).casefold() != short_name(model_name).casefold():
        made.append(repr(short_name(model)))
        used.append(repr(short_name(model_name)))
    if sampling and sampling != sampling_of(settings):
        made.append(_spelt(sampling))
        used.append(_spelt(sampling_of(settings)))
    budget, given = (calibrated_for or {}).get("max_new_tokens"), settings.get("max_new_tokens")
    # More room changes nothing if no reply of the calibration was short of it.
    if budget and given and (given < budget or (given > budget and (calibrated_for or {}).get("budget_ran_out"))):
        made.append(f"max_new_tokens={budget}")
        used.append(f"max_new_tokens={given}")
    message = (
        f"The calibration was made with {' and '.join(made)}, but is used with {' and '.join(used)}. Its share of "
        "accepted drafts and its risk bound may not hold. Use the same as it did, or run `hf-copt calibrate` again."
    )
    if warns := bool(made) and message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=2)
    return warns


def _spelt(sampling: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in sampling.items())
