"""Attention that reads INT8 keys and values without first writing them out at full precision.

A model's attention gets whatever the cache returns, so the cache returns a `Packed` tensor. Scaled dot-product
attention on it runs the fused kernel; any other operation sees the dequantised tensor, and is merely slower.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_map_only

from hf_copt.engine.cache.int8_store import dequantise

FUSED_DEVICES = ("cuda",)

Parts = tuple[Tensor, Tensor, Tensor]  # codes, scales and recent columns, as `Int8Store.parts` gives them


class Packed(Tensor):
    """Stands for `dequantise(*parts)[:, :, lead:]`."""

    parts: Parts
    lead: int

    @staticmethod
    def __new__(cls, codes: Tensor, scales: Tensor, recent: Tensor, lead: int) -> "Packed":
        shape = (*recent.shape[:2], codes.shape[2] - lead + recent.shape[2], recent.shape[3])
        packed: Packed = Tensor._make_wrapper_subclass(cls, shape, dtype=recent.dtype, device=recent.device)
        packed.parts, packed.lead = (codes, scales, recent), lead
        return packed

    def unpack(self) -> Tensor:
        return dequantise(*self.parts)[:, :, self.lead :].contiguous()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention and len(args) == 3 and _can_fuse(args[1], args[2], kwargs):
            return _attend(args[0], args[1], args[2], kwargs.get("attn_mask"), kwargs.get("scale"))
        if getattr(func, "__name__", "") not in ("__get__", "size", "dim"):
            args, kwargs = tree_map_only(Packed, Packed.unpack, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Packed, Packed.unpack, (args, kwargs or {}))
        return func(*args, **kwargs)


def _can_fuse(keys: Tensor, values: Tensor, options: dict[str, Any]) -> bool:
    packed = isinstance(keys, Packed) and isinstance(values, Packed)
    return packed and not options.get("is_causal") and not options.get("dropout_p")


def _attend(query: Tensor, keys: Packed, values: Packed, mask: Tensor | None, scale: float | None) -> Tensor:
    rows, heads, length, width = query.shape
    folded = (rows, keys.shape[1], heads // keys.shape[1] * length)
    if mask is None:
        mask = query.new_zeros(1, 1, 1, keys.shape[2])
    elif mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf)
    bias = torch.nn.functional.pad(mask.float(), (keys.lead, 0), value=-torch.inf)
    bias = bias.expand(rows, heads, length, -1).reshape(*folded, -1)
    query = query.reshape(*folded, width).float() * (width**-0.5 if scale is None else scale)
    return _kernel()(query, keys.parts, values.parts, bias).reshape(rows, heads, length, -1).to(keys.dtype)


def fused_attention(query: Tensor, keys: Parts, values: Parts, bias: Tensor) -> Tensor:
    """Attention of a scaled `(rows, kv heads, queries, width)` query, with `bias` over all keys.

    The products are written as sums over elementwise terms, not as matrix products. That lets the compiler fuse the
    conversion from INT8 into the reduction, so that only the codes are read from memory.
    """

    def widen(codes: Tensor, scales: Tensor) -> Tensor:
        block = torch.arange(codes.shape[2], device=codes.device) // (codes.shape[2] // scales.shape[2])
        return (codes.float() * scales[:, :, block].float())[:, :, None]

    key_parts = widen(*keys[:2]), keys[2].float()[:, :, None]
    scores = torch.cat([(query[:, :, :, None] * part).sum(-1) for part in key_parts], -1) + bias
    weights = scores.softmax(-1).nan_to_num(0.0)[..., None]
    count = values[0].shape[2]
    old = (weights[:, :, :, :count] * widen(*values[:2])).sum(3)
    return old + (weights[:, :, :, count:] * values[2].float()[:, :, None]).sum(3)


@cache
def _kernel() -> Callable[[Tensor, Parts, Parts, Tensor], Tensor]:
    return torch.compile(fused_attention, dynamic=True)
