"""The attention function of decode steps and replays. It never copies keys or values for grouped heads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

# (layer index, query, key, additive mask, scale) -> the mask to use
Tap = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]

# Beyond this many queries a CPU shares key heads itself at no loss, and the mask need not be repeated for each.
MAX_FOLDED_QUERIES = 64
# A CPU attends row by row if that skips this many numbers of the keys for each row, which repays one more call.
MIN_SKIPPED_NUMBERS = 20_000


@dataclass
class AttentionContext:
    """What one call's attention reads beside its arguments.

    Attributes:
        softcap: Whether the model's own attention applies its logit cap. Its sdpa path does not.
        biased: The cache of the running pass, if its layers add a bias to the scores.
        widths: During a step, how many of the last columns each row has. The others are its padding.
    """

    softcap: bool
    tap: Tap | None = None
    biased: Any = None
    widths: Sequence[int] = ()


def additive_mask(dtype: torch.dtype = torch.float32, **options: Any) -> Tensor | None:
    """A `(rows, 1, queries, keys)` mask of 0 and -inf, made once for all layers, with no look at its values.

    `None` for a single query that was given no mask: a cache layer returns only the keys in its window.
    """
    if options.get("attention_mask") is None and options["q_length"] == 1:
        return None
    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    allowed: Any = sdpa_mask(**options)
    return torch.where(allowed, 0.0, -torch.inf).to(dtype)


def grouped_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    dropout: float = 0.0,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Attention in transformers' calling convention. A query that sees no key gives zeros.

    The query heads that share a key head are folded into the query axis, so each key is read once.
    """
    context: AttentionContext = module.copt_context
    rows, _, length, width = query.shape
    scale = width**-0.5 if scaling is None else scaling
    sinks, softcap = kwargs.get("s_aux"), kwargs.get("softcap") if context.softcap else None
    mask = attention_mask
    for bias in (
        kwargs.get("position_bias"),
        None if context.biased is None else context.biased.layers[module.layer_idx].bias,
    ):
        if bias is not None:
            mask = bias if mask is None else mask + bias
    if context.tap is not None:
        seen = query.new_zeros(rows, 1, length, key.shape[2]) if mask is None else mask
        mask = context.tap(module.layer_idx, query, key, seen, scale)
    if mask is not None and mask.dtype not in (query.dtype, torch.bool):
        mask = mask.to(query.dtype)

    attend = partial(_attend, scale=scale, dropout=dropout, sinks=sinks, softcap=softcap)
    if mask is None or not _skipping_pays(context.widths, key):
        output = attend(query, key, value, mask)
    else:
        parts = zip(context.widths, query.split(1), key.split(1), value.split(1), mask.split(1), strict=True)
        output = torch.cat([attend(q, k[:, :, -n:], v[:, :, -n:], m[..., -n:]) for n, q, k, v, m in parts])
    return output.transpose(1, 2).contiguous(), None


def _skipping_pays(widths: Sequence[int], key: Tensor) -> bool:
    """Where rows join at different times, most of the cache is padding. One row has work for a thread on each head."""
    if not widths or not key.is_cpu or key.shape[1] < torch.get_num_threads():
        return False
    rows, heads, columns, width = key.shape
    return sum(max(0, columns - own) for own in widths) * heads * width >= rows * MIN_SKIPPED_NUMBERS


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    dropout: float,
    sinks: Tensor | None,
    softcap: float | None,
) -> Tensor:
    """`(rows, query heads, queries, width)`."""
    rows, heads, length, width = query.shape
    groups = heads // key.shape[1]
    if sinks is not None or softcap is not None:
        output = _explicit_attention(query, key, value, mask, scale, sinks, softcap)
    elif length > MAX_FOLDED_QUERIES and query.is_cpu:
        output = scaled_dot_product_attention(
            query, key, value, attn_mask=mask, dropout_p=dropout, scale=scale, enable_gqa=True
        )
    else:
        if mask is not None and mask.shape[1] > 1:
            mask = mask.expand(rows, heads, length, -1).reshape(rows, heads // groups, groups * length, -1)
        elif mask is not None and length > 1 and groups > 1:
            mask = mask.repeat(1, 1, groups, 1)
        folded = query.reshape(rows, heads // groups, groups * length, width)
        output = scaled_dot_product_attention(folded, key, value, attn_mask=mask, dropout_p=dropout, scale=scale)
    return output.reshape(rows, heads, length, -1)


def attention_scores(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """`(rows, query heads, queries, keys)` in float32, before any mask."""
    rows, heads, length, width = query.shape
    scores = query.reshape(rows, key.shape[1], -1, width) @ key.mT
    return scores.view(rows, heads, length, -1).float() * scale


def _explicit_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    sinks: Tensor | None,
    softcap: float | None,
) -> Tensor:
    scores = attention_scores(query, key, scale)
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    if mask is not None:
        scores = scores + mask
    if sinks is None:
        weights = scores.softmax(-1).nan_to_num(0.0)
    else:
        sink = sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
        weights = torch.cat([scores, sink], -1).softmax(-1)[..., :-1]
    return weights.to(value.dtype).reshape(len(query), key.shape[1], -1, key.shape[2]) @ value


# The name is unique to this copy of the module, since recipes of other versions may be loaded beside it.
IMPLEMENTATION = f"copt_{id(grouped_attention):x}"
AttentionInterface.register(IMPLEMENTATION, grouped_attention)
AttentionMaskInterface.register(IMPLEMENTATION, additive_mask)
