"""Where the worker extension can run."""

from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

EXTENSION = "hf_copt.serving.worker.extension.CoptExtension"
TESTED_VERSION = "0.35"
WITHOUT_EXTENSION = (
    "Or do without it: the gates 'logprob', 'entropy', 'self_check' and 'mixed', with show_draft='never', use only "
    "vLLM's public interfaces."
)


def require_vllm() -> None:
    if find_spec("vllm") is None:
        raise ImportError('This needs vLLM: pip install "hf-copt[vllm]". With no GPU, see scripts/serve-cpu.')


def version_is_tested() -> bool:
    return version("vllm").startswith(f"{TESTED_VERSION}.")


def check_version() -> None:
    if not version_is_tested():
        raise ValueError(
            f"hf-copt's worker extension wraps private names of vLLM {TESTED_VERSION}, and this is vLLM "
            f"{version('vllm')}. Install 'vllm=={TESTED_VERSION}.*', or upgrade hf-copt. {WITHOUT_EXTENSION}"
        )


def check_engine(config: Any) -> None:
    """Refuse a `VllmConfig` under which the extension's hooks would miss tokens, or spoil a cache."""
    check_version()
    parallel, model = config.parallel_config, config.model_config
    conflicts = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1,
        "micro-batching": parallel.use_ubatching,
        "speculative decoding": config.speculative_config is not None,
        "LoRA": config.lora_config is not None,
        "a KV connector": config.kv_transfer_config is not None,
        "kv_sharing_fast_prefill": config.cache_config.kv_sharing_fast_prefill,
    }
    if found := [name for name, used in conflicts.items() if used]:
        raise ValueError(f"hf-copt's worker extension does not work with {found[0]}. Turn it off. {WITHOUT_EXTENSION}")
    if not (model.enable_prompt_embeds or model.enforce_eager):
        raise ValueError(
            "hf-copt's worker extension feeds embeddings, which a compiled model takes only with "
            f"enable_prompt_embeds=True. Pass that, or enforce_eager=True. {WITHOUT_EXTENSION}"
        )
