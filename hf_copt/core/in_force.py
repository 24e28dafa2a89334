"""The options in force for a model, once the presets that depend on it are worked out."""

import warnings
from collections.abc import Sequence
from typing import Any

from hf_copt.core.config import CoptConfig, is_on, resolve_config
from hf_copt.core.formats.families import PLAIN
from hf_copt.core.formats.format import ThinkingFormat
from hf_copt.core.formats.turns import (
    SELF_CHECK_TEXT,
    encode_early_exit,
    encode_self_check,
)
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.presets import AUTO, CANNOT_SKIP_THINKING, FAST, FAST_OPTIONS, known_preset, short_name

_noticed: set[str] = set()


def config_for(
    model_name: str, vocabulary: Vocabulary, places: Sequence[Any], stored: Sequence[Any] = (), advise: bool = True
) -> CoptConfig:
    """`options_in_force`, with True for `hedge="auto"`: evaluation reads the hedge as a number."""
    config = options_in_force(model_name, vocabulary, places, stored, advise)
    return resolve_config(config, {"hedge": True}) if config.hedge == AUTO else config


def options_in_force(
    model_name: str, vocabulary: Vocabulary, places: Sequence[Any], stored: Sequence[Any] = (), advise: bool = True
) -> CoptConfig:
    """The options in force for a model, as `resolve_config` merges them, with `"auto"` and `"fast"` worked out.

    Args:
        advise: Whether to warn, once for each model, if the gate has to be guessed.
    """
    given = resolve_config(*places, stored=stored).to_dict()

    def best_gate(preset: str) -> dict[str, Any]:
        if {"gate", "tau_a"} <= given.keys():
            return {}
        # The paper's gate is known for a model only by its authors' word, and saved next to nothing where measured.
        if (known := known_preset(model_name)) and not (preset == FAST and known["gate"] == "kappa"):
            return known
        gate = "mixed" if can_self_check(vocabulary, CoptConfig(**given)) else "logprob"
        if advise and not {"gate", "tau_a"} & given.keys() and model_name not in _noticed:
            _noticed.add(model_name)
            warnings.warn(
                f"preset={preset!r} has no calibration for {model_name or 'this model'}, so it uses gate={gate!r} with "
                "its default threshold. `hf-copt calibrate` finds the gate and the threshold for your prompts.",
                stacklevel=2,
            )
        return {"gate": gate}

    def options(preset: str) -> dict[str, Any]:
        if preset != FAST:
            return best_gate(preset)
        drafts = given.get("draft", not CANNOT_SKIP_THINKING.search(short_name(model_name)))
        fast = FAST_OPTIONS | (best_gate(preset) if drafts else {"gate": "logprob", "draft": False})
        if not drafts or given.get("show_draft") == "adaptive":
            del fast["hedge"]
        if "early_exit_text" not in given and encode_early_exit(vocabulary, None) is None:
            del fast["early_exit"], fast["wrap_up"]
        return fast

    config = resolve_config(given, auto=options)
    if is_on(config.hedge) and config.show_draft == "adaptive":
        if config.hedge == AUTO:
            return resolve_config(config, {"hedge": False})
        raise ValueError("`hedge` thinks before there is a draft to show. Pass show_draft='never', or drop `hedge`.")
    return config


def can_self_check(vocabulary: Vocabulary, config: CoptConfig) -> bool:
    """Whether the tokenizer can spell the self-check's question and tell its answers apart."""
    unmarked = ThinkingFormat.from_dict(vars(PLAIN) | {"skip_marker": config.self_check_text or SELF_CHECK_TEXT})
    return encode_self_check(unmarked, vocabulary, config.self_check_text, config.self_check_answers) is not None
