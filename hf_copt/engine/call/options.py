"""CopT's options in force for one call of `generate`."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from hf_copt.core.config import OPTION_NAMES, CoptConfig
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.in_force import options_in_force
from hf_copt.core.presets import NAMES
from hf_copt.core.validation import generation_setting
from hf_copt.engine.call.speed import LOOKUP_TOKENS, lookup_pays

_LOOKUP = "prompt_lookup_num_tokens"


def take_options(model: Any, kwargs: dict[str, Any], stored: list[Any], vocabulary: Vocabulary) -> CoptConfig:
    """Remove CopT's options from a call's `kwargs`, and resolve them. Prompt lookup is added where they ask for it.

    Args:
        stored: The model's generation config, and then the call's if it has one.
    """
    places = take_places(stored, kwargs, "copt_config", OPTION_NAMES)
    _refuse_files_of_clients(places[:2], places[2:])
    config = options_in_force(model.name_or_path, vocabulary, places[-2:], places[:-2])
    prompts = len(kwargs["inputs" if "inputs" in kwargs else "input_ids"])
    if (
        config.auto_lookup
        and generation_setting(model, kwargs, _LOOKUP) is None
        and lookup_pays(model, kwargs, prompts)
    ):
        kwargs.setdefault(_LOOKUP, LOOKUP_TOKENS)  # an explicit None stays
    return config


def _refuse_files_of_clients(of_model: Sequence[Any], of_call: Sequence[Any]) -> None:
    """`transformers serve` hands a request's JSON to `generate`, where nothing else tells it from a program's call."""
    if "transformers.cli" not in sys.modules:
        return
    allowed = [None, *NAMES, *(place.get("preset") for place in of_model if isinstance(place, Mapping))]
    if any(isinstance(place, Mapping) and place.get("preset") not in allowed for place in of_call):
        raise ValueError(
            f"A request can only name a built-in `preset`: {', '.join(NAMES)}. To serve a calibration, store it with "
            "the model: `hf-copt recipe attach MODEL_DIR --preset FILE`."
        )


def take_places(stored: list[Any], kwargs: dict[str, Any], key: str, names: Sequence[str]) -> list[Any]:
    """The options under `key`, then the flat ones, of each generation config and of the call, which loses its own."""
    places = []
    for config in stored:
        places += [getattr(config, key, None), {name: getattr(config, name, None) for name in names}]
    return [*places, kwargs.pop(key, None), {name: kwargs.pop(name, None) for name in names}]
