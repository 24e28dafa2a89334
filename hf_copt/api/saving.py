"""Make the options in a generation config survive `save_pretrained` and `from_pretrained`."""

import copy
import functools
import os
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from typing import Any

from transformers import GenerationConfig

from hf_copt.core.config import OPTION_NAMES, resolve_config
from hf_copt.core.share import is_share
from hf_copt.core.window_config import WINDOW_OPTION_NAMES, resolve_window_config

# By the key under which a generation config holds them together: the options' names, and how they are merged.
OPTION_GROUPS: dict[str, tuple[tuple[str, ...], Any]] = {
    "copt_config": (OPTION_NAMES, resolve_config),
    "parallel_comp_config": (WINDOW_OPTION_NAMES, resolve_window_config),
}


def register_saving() -> None:
    """transformers drops every key that it does not know from a file that is marked `_from_model_config`.

    So a file with options is saved without that mark, which serves recipes too, and a marked one keeps its groups.
    """
    save, load = GenerationConfig.save_pretrained, vars(GenerationConfig)["from_dict"].__func__

    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> None:
        if options := _storable(vars(self)):
            self = copy.copy(self)
            vars(self).update(options, _from_model_config=None)
        save(self, *args, **kwargs)

    @functools.wraps(load)
    def from_dict(cls: Any, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        result = load(cls, config_dict, **kwargs)
        config: GenerationConfig = result[0] if isinstance(result, tuple) else result
        for key in OPTION_GROUPS.keys() & config_dict.keys():
            vars(config).setdefault(key, config_dict[key])
        return result

    GenerationConfig.save_pretrained = save_pretrained  # type: ignore[method-assign]
    GenerationConfig.from_dict = classmethod(from_dict)  # type: ignore[method-assign, assignment, arg-type]


def _storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The options among `settings`, as JSON types. transformers would fail on others once it had emptied the file."""
    found: dict[str, Any] = {}
    for key, (names, resolve) in OPTION_GROUPS.items():
        # Flat ones are not checked, since another library may use the same name.
        found |= {name: _as_json(settings[name]) for name in names if settings.get(name) is not None}
        if settings.get(key) is not None:
            found[key] = resolve(settings[key]).to_dict()
            check_storable(found[key])
    check_storable(found)
    return found


def _as_json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) and not callable(value) else value


def check_storable(options: Mapping[str, Any]) -> None:
    if callable(options.get("gate")) or is_share(options.get("tau_a")):
        raise ValueError("A gate function or a ThinkShare cannot be stored in a file. Pass it to each call instead.")
