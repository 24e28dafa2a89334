"""A caller's `SamplingParams`, as the parameters of a row's requests."""

from copy import copy
from typing import Any

from hf_copt.core.config import CoptConfig
from hf_copt.core.rows.row import Row

BANNED = -1e4  # a bias, not -inf, so that a constraint which allows nothing else still gets its token
# vLLM's sampler has room for 1,024 biases, 1,024 allowed tokens and 128 stop tokens, and more would end the engine.
# CopT adds its own to a caller's.
MAX_VETOES = 256
_MOST = {"logit_bias": 512, "allowed_token_ids": 1024, "stop_token_ids": 100}

_IN_EVERY_PHASE = (
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("bad_words", "ignore_eos", "watermarking", "stream_interval"),
)
_UNSUPPORTED = (
    *("prompt_logprobs", "prompt_logprob_token_ids", "logprob_token_ids"),
    *("repetition_detection", "trace_decode_token_ids"),
)


def is_constrained(params: Any) -> bool:
    return params.structured_outputs is not None or params.allowed_token_ids is not None


def sampling_settings(params: Any) -> dict[str, Any]:
    """By transformers' names."""
    same = {name: getattr(params, name) for name in ("temperature", "top_p", "min_p", "repetition_penalty")}
    return {"do_sample": params.temperature > 0, "top_k": max(0, params.top_k), **same}


def check_sampling(params: Any, config: CoptConfig) -> None:
    """Refuse what a reply made of several requests cannot honour."""
    for name in _UNSUPPORTED:
        if getattr(params, name) is not None:
            raise ValueError(f"`{name}` does not work with CopT. Leave it out, or turn CopT off.")
    for name, most in _MOST.items():
        if (count := len(getattr(params, name) or ())) > most:
            raise ValueError(f"`{name}` has {count} tokens, and CopT takes at most {most}. Give fewer.")
    for name in ("presence_penalty", "frequency_penalty"):
        if getattr(params, name) and config.show_draft == "adaptive":
            raise ValueError(
                f"`{name}` does not work with show_draft='adaptive', where it would start again at each chunk. Use "
                "`repetition_penalty`, or show_draft='never'."
            )


def request_params(params: Any, row: Row, vetoed: list[int]) -> dict[str, Any]:
    """What to sample the row's next tokens with. If tokens have been `vetoed`, that is only the very next."""
    choice, own = row.next_choice(), {name: getattr(params, name) for name in _IN_EVERY_PHASE}
    own |= {
        "seed": _seed(params.seed, row),
        "extra_args": params.extra_args or {},
        "stop_token_ids": sorted(row.end_ids),
        "max_tokens": 1 if vetoed or choice.allowed else _most_tokens(row),
    }
    banned = list(vetoed)
    if choice.allowed:
        own["allowed_token_ids"] = choice.allowed
    elif choice.constrained:
        own |= {"structured_outputs": copy(params.structured_outputs), "allowed_token_ids": params.allowed_token_ids}
        banned += _marker_tokens(row)
    if not choice.end_only_closes:
        own["min_tokens"] = min(max(0, params.min_tokens - choice.returned_length), own["max_tokens"])
    own["logit_bias"] = (params.logit_bias or {}) | dict.fromkeys(banned, BANNED) or None
    return own


def _seed(seed: int | None, row: Row) -> int | None:
    """vLLM's noise depends only on the seed and the position, and thinking takes the positions of a hidden draft."""
    thinks = row.past_draft or row.rules.config.draft is False
    return None if seed is None else (seed + row.index + (2**62 if thinks else 0)) % 2**63


def _marker_tokens(row: Row) -> list[int]:
    """Under a constraint there is no second choice, so what the row would veto is banned beforehand."""
    if row.markers is None or row.continues or row.markers.format.phrases or not row.rules.config.ensure_answer:
        return []
    fmt, added = row.markers.format, row.rules.vocabulary.added
    return [added[text] for text in (fmt.open_marker.strip(), fmt.close_marker.strip()) if text in added]


def _most_tokens(row: Row) -> int:
    """How many tokens the row can take before it needs another request, as far as that is known."""
    config, limits = row.rules.config, [row.rules.max_new_tokens, row.positions_left]
    if row.next_choice().constrained:
        return min(limits)
    may_go_on = config.judge_after or row.rules.judges_at_cap
    if row.phase == "draft" and not may_go_on and config.draft_max_new_tokens > len(row.text):
        limits.append(config.draft_max_new_tokens - len(row.text))
    if row.phase == "thinking" and config.max_thinking_tokens:
        limits.append(config.max_thinking_tokens - len(row.text))
    if row.chunk_left:
        limits.append(row.chunk_left)
    return max(1, min(limits))
