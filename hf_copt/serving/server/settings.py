"""What `hf-copt serve` passes on to the plugin in vLLM's processes."""

from collections.abc import Mapping
from typing import Any

from hf_copt.common.functions import load_function
from hf_copt.core.share import ThinkShare

SETTINGS = "HF_COPT_SERVE"  # the environment variable that holds them, as JSON


def live_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The flags' JSON values, with `think_share` and a gate's `FILE.py:NAME` turned into objects."""
    live = dict(options)
    if "think_share" in live:
        if "tau_a" in live:
            raise ValueError("--think-share moves the threshold by itself. Leave out --tau-a.")
        live["tau_a"] = ThinkShare(live.pop("think_share"))
    if ":" in live.get("gate", ""):
        live["gate"] = load_function(live["gate"], "--gate", "draft")
    return live
