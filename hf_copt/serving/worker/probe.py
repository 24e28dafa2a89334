"""The check that the worker extension passes at start-up, on the real model and cache."""

import uuid
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from hf_copt.serving.service import Service
from hf_copt.serving.steps import Marks, Step, measures_of, measuring, one_token
from hf_copt.serving.worker.support import WITHOUT_EXTENSION

TEXT = " the sum of 2, 3 and 4 is 9, so the answer is"
TOKENS = 8
TOLERANCE = 0.25  # nats a token. Half precision stays well below it, and a wrong embedding costs several


def probe(job: str, service: Service, block_size: int) -> Iterator[Step]:
    """Decode a few tokens, and replay them on one-hot embeddings under other token ids. Nothing may change.

    Run the steps under a fresh `cache_salt`, and free `job` afterwards. Raises `ValueError` if the check fails.
    """
    text_ids = service.vocabulary.tokenizer.encode(TEXT, add_special_tokens=False)
    # The replay crosses the edge of a block, so that a block with soft embeddings enters the prefix cache.
    edge = -(-max(len(text_ids), TOKENS) // block_size) * block_size
    length = max(1, min(edge - TOKENS // 2, service.model.max_model_len - TOKENS))
    prompt = (text_ids * length)[-length:]
    tokens: list[int] = []
    logprobs: list[float] = []

    def collect(output: Any) -> bool:
        new = output.outputs[0]
        tokens.extend(new.token_ids)
        logprobs.extend(step[token].logprob for step, token in zip(new.logprobs, new.token_ids, strict=True))
        return True

    params = {"max_tokens": TOKENS, "temperature": 0.0, "ignore_eos": True, "logprobs": 0}
    yield Step(prompt, params, {"job": job, "keep": length}, collect)

    decoy = prompt + [int(token == 0) for token in tokens[:-1]]
    marks: Marks = {"job": job, "span": length, "tokens": tokens, "replay": length, "one_hot": True}
    marks["salts"] = [(length, uuid.uuid4().hex)]
    yield (replay := measuring(decoy, marks))
    measures = measures_of(replay)
    if not abs(measures.logprob - fmean(logprobs)) <= TOLERANCE:
        raise _failure(f"it finds a log-probability of {measures.logprob:.3f} where vLLM has {fmean(logprobs):.3f}")
    if not abs(measures.kappa) <= TOLERANCE:
        raise _failure(f"a replay on hard embeddings scores {measures.kappa:.3f}, not 0")

    yield (plain := one_token(decoy))
    if (plain.output.num_cached_tokens or 0) > length:
        raise _failure(
            "a replay's cache blocks reached another request. If VLLM_PLUGINS is set, it must name hf_copt_cache"
        )


def _failure(cause: str) -> ValueError:
    return ValueError(f"hf-copt's worker extension failed its check on this engine: {cause}. {WITHOUT_EXTENSION}")
