"""Sets of options: the authors' values, the best that is known for a model, and calibration files."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hf_copt.core.validation import suggestion

AUTO, FAST = "auto", "fast"
BY_MODEL = (AUTO, FAST)  # their options are known only once the model is
CALIBRATION_VERSION = 3
MAX_CALIBRATION_BYTES = 16 << 20

# The values that the CopT authors report for each task.
PRESETS: dict[str, dict[str, Any]] = {
    "gsm8k": {"gate": "kappa", "tau_a": 0.6, "tau_r": 0.7},
    "math500": {"gate": "kappa", "tau_a": 0.6, "tau_r": 0.4},
    "aime": {"gate": "kappa", "tau_a": 1.0, "tau_r": 0.3},
    "gpqa": {"gate": "kappa", "tau_a": 1.0, "tau_r": 0.6},
    "agent": {"gate": "kappa", "tau_a": 1.5, "tau_r": 0.0, "draft_max_new_tokens": 512},
}
# By the name of a checkpoint or of a quantised copy. A fine-tune has other scores, and must not match.
KNOWN_MODELS: dict[str, dict[str, Any]] = {
    "SmolLM3-3B": {"gate": "mixed", "tau_a": 0.3},  # docs/results.md tells how this was chosen
    "Qwen3-8B": PRESETS["math500"],
}
# What `fast` adds to a gate. docs/results.md tells how these were chosen.
FAST_OPTIONS: dict[str, Any] = {"draft_max_new_tokens": 450, "hedge": AUTO, "early_exit": True, "wrap_up": True}
CANNOT_SKIP_THINKING = re.compile("R1-Distill", re.IGNORECASE)
_QUANTISED = r"(?:[-_.](?:fp8|awq|gptq|int[48]|bnb|[48]bit|bf16|w\d+a\d+))*"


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


def load_preset(preset: object, option_names: Iterable[str]) -> dict[str, Any]:
    """The options that a named preset or a calibration file sets. Those `BY_MODEL` set none yet."""
    if isinstance(preset, str) and (preset in PRESETS or preset in BY_MODEL):
        return dict(PRESETS.get(preset, {}))
    if not isinstance(preset, str | os.PathLike) or not Path(preset).is_file():
        raise ValueError(
            f"`preset` {preset!r} is neither a preset's name nor a file. {suggestion(preset, [*BY_MODEL, *PRESETS])}"
        )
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
    # Version 1 had no other gate, and named its model only among the settings of its run.
    model = settings.get("model") if isinstance(settings := data.get("settings"), dict) else None
    return {"gate": "kappa", "calibrated_for": model and {"model": model}, **data}
