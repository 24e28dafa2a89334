"""`bench`: load a model and run one benchmark."""

from dataclasses import fields
from typing import Any

from hf_copt.benchmarks.batches import ManyPrompts, compare_batches, compare_growth
from hf_copt.benchmarks.decoding import Workload, compare_decoding
from hf_copt.benchmarks.documents import PassKey, compare_documents
from hf_copt.benchmarks.int8 import CacheTest, compare_caches
from hf_copt.benchmarks.lookup import Lookup, compare_lookup
from hf_copt.benchmarks.measure import describe_machine
from hf_copt.benchmarks.models import random_model
from hf_copt.benchmarks.prompts import (
    Conversation,
    SharedPrefix,
    TwoQuestions,
    compare_prefixes,
    compare_questions,
    compare_turns,
)
from hf_copt.benchmarks.serving import Traffic, compare_serving
from hf_copt.common.loading import load_model
from hf_copt.core.validation import one_of, whole_number

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHES = ("dynamic", "static", "int8")
MODES: dict[str, tuple[Any, Any]] = {
    "decode": (Workload, compare_decoding),
    "batches": (ManyPrompts, compare_batches),
    "growth": (ManyPrompts, compare_growth),
    "prefix": (SharedPrefix, compare_prefixes),
    "chat": (Conversation, compare_turns),
    "questions": (TwoQuestions, compare_questions),
    "document": (PassKey, compare_documents),
    "lookup": (Lookup, compare_lookup),
    "int8": (CacheTest, compare_caches),
    "vllm": (Traffic, compare_serving),
}


def bench(
    model: str = DEFAULT_MODEL,
    *,
    mode: str = "decode",
    random_weights: bool = False,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    **settings: Any,
) -> dict[str, dict[str, Any]]:
    """Run `hf-copt bench`, and return its report. The arguments are its flags; `text` is the prose, not its file."""
    one_of("mode", mode, MODES)
    kind, compare = MODES[mode]
    text = [settings.pop("text")] if "text" in settings and mode in ("document", "int8") else []
    types = {option.name: option.type for option in fields(kind)}
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        if name not in types:
            raise ValueError(f"{flag} does not apply to --mode {mode}. Drop it, or change the mode.")
        if types[name] in (int, int | None):
            whole_number(flag, value, 0 if name in ("recent_window", "window_overlap") else 1)
        elif name.endswith("cache"):
            one_of(flag, value, CACHES)
    if mode == "vllm":
        if random_weights or device != "auto":
            raise ValueError("vLLM loads the model and picks the device. Drop --random-weights and --device.")
        return compare_serving(model, dtype, trust_remote_code, Traffic(**settings))
    loaded, tokenizer = (random_model if random_weights else load_model)(model, device, dtype, trust_remote_code)
    machine = {"model": model + (" (random weights)" if random_weights else ""), **describe_machine(loaded)}
    return {"machine": machine, **compare(loaded, tokenizer, kind(**settings), *text)}
