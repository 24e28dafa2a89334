"""CopT's options in force for one call of `generate`."""

from collections.abc import Sequence
from typing import Any

from hf_copt.core.config import OPTION_NAMES, CoptConfig, resolve_config
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.in_force import options_in_force
from hf_copt.core.presets import AUTO, FAST
from hf_copt.core.validation import generation_setting
from hf_copt.engine.call.speed import LOOKUP_TOKENS, hedging_pays, lookup_pays

_LOOKUP = "prompt_lookup_num_tokens"


def take_options(model: Any, kwargs: dict[str, Any], stored: list[Any], vocabulary: Vocabulary) -> CoptConfig:
    """Remove CopT's options from a call's `kwargs`, and resolve them. Prompt lookup is added where a preset has it."""
    *kept, together, flat = take_places(stored, kwargs, "copt_config", OPTION_NAMES)
    prompts = len(kwargs["inputs" if "inputs" in kwargs else "input_ids"])
    fast = resolve_config(together, flat, stored=kept).preset == FAST
    if fast and generation_setting(model, kwargs, _LOOKUP) is None and lookup_pays(model, kwargs, prompts):
        kwargs.setdefault(_LOOKUP, LOOKUP_TOKENS)  # an explicit None stays
    config = options_in_force(model.name_or_path, vocabulary, [together, flat], kept)
    config.hedge = False if config.hedge == AUTO and not hedging_pays(model, kwargs, prompts) else config.hedge
    return config


def take_places(stored: list[Any], kwargs: dict[str, Any], key: str, names: Sequence[str]) -> list[Any]:
    """The options under `key`, then the flat ones, of each generation config and of the call, which loses its own."""
    places = []
    for config in stored:
        places += [getattr(config, key, None), {name: getattr(config, name, None) for name in names}]
    return [*places, kwargs.pop(key, None), {name: kwargs.pop(name, None) for name in names}]
