"""A general plugin that keeps blocks made from soft embeddings, or at moved positions, from other requests.

vLLM knows a block by its tokens. `cache_salt` would tell these apart too, but then no step could share the prompt.
"""

from typing import Any

from hf_copt.serving.steps import marks_of
from hf_copt.serving.worker.support import version_is_tested


def install() -> None:
    """vLLM calls this in each of its processes, wherever hf-copt is installed. Unmarked requests are not affected."""
    if not version_is_tested():
        return  # the worker extension refuses to start, so no request has marks
    from vllm.v1.core import kv_cache_utils

    stock = kv_cache_utils.generate_block_hash_extra_keys

    def extra_keys(request: Any, start: int, stop: int, mm_index: int) -> tuple[Any, int]:
        keys, mm_index = stock(request, start, stop, mm_index)
        marks = marks_of(request.sampling_params)
        salts = [("copt", key) for offset, key in marks.get("salts", ()) if stop > offset]
        return ((*(keys or ()), *salts) if salts else keys), mm_index

    kv_cache_utils.generate_block_hash_extra_keys = extra_keys
