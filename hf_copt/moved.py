"""Pickles name a class by its module, so the modules that public classes have left must still be found."""

import sys

_MOVED = {
    "engine.config": "core.config",
    "engine.events": "core.events",
    "engine.formats": "core.formats.format",
    "engine.guard": "engine.decoding.guard",
    "engine.output": "engine.call.output",
    "engine.trace": "core.trace",
    "engine.window_config": "core.window_config",
}


def alias_old_modules() -> None:
    for old, new in _MOVED.items():
        sys.modules[f"hf_copt.{old}"] = sys.modules[f"hf_copt.{new}"]
