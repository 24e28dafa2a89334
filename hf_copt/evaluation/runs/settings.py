"""Everything that decides a run's results. Two runs may share a folder only if they generate alike."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from hf_copt.core.gates import GATES
from hf_copt.core.validation import one_of, threshold, whole_number
from hf_copt.evaluation.runs.policy import Threshold

METHODS = ("never", "always", "budget", "copt", "agreement", "logprob")
# A second draft and a replay on soft embeddings are paid for only when they are asked for.
DEFAULT_METHODS = [method for method in METHODS if method != "agreement"]
DEFAULT_GATES = [name for name, gate in GATES.items() if "soft" not in gate.needs]
# Arguments of vLLM that say where and how fast it runs. Any other may change a reply.
_PLACEMENT = re.compile(
    r"\w+_parallel_size|gpu_memory_utilization|kv_cache_memory_bytes|cpu_offload_gb|swap_space|block_size|enforce_eager"
    r"|max_num_seqs|max_num_batched_tokens|enable_prefix_caching|enable_chunked_prefill|distributed_executor_backend"
    r"|download_dir|hf_token|disable_log_stats|use_tqdm_on_load"
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All values are strict JSON types.

    Attributes:
        model, weights: The model's Hub name or its folder's name, and for a folder a hash of samples of its weights.
        data, prompts: A hash of the problems, and their number.
        standard: What a reply is graded against: the data's `answers`, or the answer of always `thinking`.
        tau_r: Each value with which a rejected draft is thought about. `None` is the model's own or the default.
        copt, generation: CopT's options other than the thresholds, and the other arguments of `generate`.
        gates: The gates that score each draft beside the one in force. `None`, the default before format 4, is all.
            Either default leaves out those that the model cannot use.
        gate_function: If the gate in force is a function, its name.
        drafts_only: Whether nothing thinks. Without answers, nothing is graded either, and `standard` is `none`.
        engine_args: Those of vLLM that may change a reply. Before format 4 they were not stored.
    """

    model: str
    weights: str | None
    dtype: str
    template_args: dict[str, Any]
    data: str
    prompts: int
    standard: str
    grader: str
    answer_regex: str | None
    methods: list[str]
    tau_r: list[Threshold | None]
    thinking_budgets: list[int]
    copt: dict[str, Any]
    generation: dict[str, Any]
    seed: int
    gates: list[str] | None = None
    gate_function: str | None = None
    drafts_only: bool = False
    backend: str = "transformers"
    engine_args: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        whole_number("seed", self.seed, 0)
        check_storable(self.generation, self.template_args)

    def differences(self, stored: "Settings") -> list[str]:
        """One phrase for each setting with which `stored` would generate other replies."""
        theirs, ours = (json.loads(json.dumps(vars(settings))) for settings in (stored, self))
        for settings in (theirs, ours):
            settings["copt"].setdefault("gate", "kappa")  # a preset names it, but did not in format 1
        if theirs["gate_function"]:  # Before format 4, a hash followed the name.
            theirs["gate_function"] = theirs["gate_function"].partition("@")[0]
        if theirs["engine_args"] is None:  # The model's fingerprint is then all that can tell.
            theirs["engine_args"] = ours["engine_args"]
        return differences(theirs, {name: ours[name] for name in ours if name not in ("grader", "answer_regex")})


def check_storable(generation: Mapping[str, Any], template_args: Mapping[str, Any]) -> None:
    """Refuse arguments with which a run could not be stored, a reply for each prompt, and resumed."""
    for name, value in {**generation, **template_args}.items():
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise ValueError(f"`{name}` cannot be stored with the run ({error}). Give a JSON value.") from error
    if generation.get("num_return_sequences", 1) != 1:
        raise ValueError("A run has one reply a prompt. Leave out `num_return_sequences`, and vary `seed`.")
    if "max_running_rows" in generation:
        raise ValueError("Here `batch_size` is the number of running rows. Pass that in place of `max_running_rows`.")


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """One phrase for each of the `wanted` settings that is not as `stored`, once it has been through JSON."""
    hashed = {"data": "the prompts or answers differ", "weights": "the model's weights differ"}
    return [
        hashed.get(name, f"{name} was {stored[name]!r} and is now {value!r}")
        for name, value in json.loads(json.dumps(wanted)).items()
        if stored[name] != value
    ]


def deciding_arguments(engine_args: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of vLLM that may change a reply, as JSON types. An access token is none, and is not stored."""
    deciding = {name: value for name, value in engine_args.items() if not _PLACEMENT.fullmatch(name)}
    return dict(json.loads(json.dumps(deciding, default=repr), parse_constant=str))


def as_list(value: Any) -> list[Any]:
    """`None` as no values, and one value as a list of one. Repeats are dropped."""
    if value is None:
        return []
    return list(dict.fromkeys(value)) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def thresholds(name: str, values: Any) -> list[float]:
    return [threshold(name, value) for value in as_list(values)]


def chosen_methods(methods: Iterable[str]) -> list[str]:
    """The methods in their usual order, with the two that every comparison needs."""
    chosen = as_list(methods)
    for method in chosen:
        one_of("methods", method, METHODS)
    return [method for method in METHODS if method in (*chosen, "always", "copt")]
