"""CopT for Hugging Face transformers. Importing this package makes `custom_generate="copt"` work."""

import importlib
import sys
from typing import TYPE_CHECKING

# The command reads its flags before it waits for torch, and then runs this file again.
if not getattr(sys.modules.get("_hf_copt_command"), "reading_flags", False):
    from hf_copt.api.bounded import BoundedResult, generate_bounded
    from hf_copt.api.documents import document_inputs
    from hf_copt.api.plugin import Strategy, register
    from hf_copt.core.config import CoptConfig
    from hf_copt.core.events import (
        ChunkEvent,
        ConfirmEvent,
        TokenEvent,
        TraceEvent,
        TraceRecorder,
        VerdictEvent,
        WindowEvent,
    )
    from hf_copt.core.formats.format import ThinkingFormat
    from hf_copt.core.gates import Draft
    from hf_copt.core.share import ThinkShare
    from hf_copt.core.trace import CoptTrace, Window
    from hf_copt.core.window_config import ParallelCompConfig
    from hf_copt.engine.cache.int8 import Int8Cache, cache_memory_bytes
    from hf_copt.engine.call.output import CoptOutput
    from hf_copt.engine.decoding.guard import GenerationGuard
    from hf_copt.engine.prefill.prompt_cache import PromptCache

    copt = Strategy("copt")
    parallel_comp = Strategy("parallel_comp")
    register()

# The commands' functions are imported on first use, so that `import hf_copt` pays only for the engine.
_COMMANDS = {
    "ask": "hf_copt.api.interactive.ask",
    "chat": "hf_copt.api.interactive.ask",
    "batch": "hf_copt.batching.job",
    "evaluate": "hf_copt.evaluation.evaluating",
    "calibrate": "hf_copt.evaluation.calibrating",
    "generate_vllm": "hf_copt.serving.offline",
    "bench": "hf_copt.benchmarks.run",
    "attach_recipe": "hf_copt.recipes.folders",
    "build_recipe": "hf_copt.recipes.folders",
    "push_recipe": "hf_copt.recipes.hub",
}
if TYPE_CHECKING:
    from hf_copt.api.interactive.ask import ask, chat
    from hf_copt.batching.job import batch
    from hf_copt.benchmarks.run import bench
    from hf_copt.evaluation.calibrating import calibrate
    from hf_copt.evaluation.evaluating import evaluate
    from hf_copt.recipes.folders import attach_recipe, build_recipe
    from hf_copt.recipes.hub import push_recipe
    from hf_copt.serving.offline import generate_vllm
else:

    def __getattr__(name: str) -> object:
        if name not in _COMMANDS:
            raise AttributeError(f"module 'hf_copt' has no attribute {name!r}")
        return getattr(importlib.import_module(_COMMANDS[name]), name)


__version__ = "0.1.0"
__all__ = [
    "BoundedResult",
    "ChunkEvent",
    "ConfirmEvent",
    "CoptConfig",
    "CoptOutput",
    "CoptTrace",
    "Draft",
    "GenerationGuard",
    "Int8Cache",
    "ParallelCompConfig",
    "PromptCache",
    "ThinkShare",
    "ThinkingFormat",
    "TokenEvent",
    "TraceEvent",
    "TraceRecorder",
    "VerdictEvent",
    "Window",
    "WindowEvent",
    "ask",
    "attach_recipe",
    "batch",
    "bench",
    "build_recipe",
    "cache_memory_bytes",
    "calibrate",
    "chat",
    "copt",
    "document_inputs",
    "evaluate",
    "generate_bounded",
    "generate_vllm",
    "parallel_comp",
    "push_recipe",
]
