"""What ParallelComp reads from attention: which keys to keep, and which to mask (arXiv 2502.14317)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_copt.engine.model.attention import attention_scores

OBSERVED_TOKENS = 8
POOL_SIZE = 7
REGION_SLOTS = 100
CALIBRATION_THRESHOLD = 0.1


def _last_attention(query: Tensor, key: Tensor, mask: Tensor, scale: float, count: int) -> Tensor:
    return (attention_scores(query[:, :, -count:], key, scale) + mask[:, :, -count:]).softmax(-1)


class AttentionReader:
    """A tap on one forward pass. It measures the use of each key if `observe`, and applies `calibration`.

    Attributes:
        usage: For each layer, `(rows, query heads, keys)`: the attention that the last tokens gave each key.
        flagged: For each calibrated layer, the same shape: true for the keys that are masked.
    """

    def __init__(self, observe: bool, calibration: Sequence[tuple[str, Sequence[int]]] = ()) -> None:
        self._observe, self._calibration = observe, calibration
        self.usage: dict[int, Tensor] = {}
        self.flagged: dict[int, Tensor] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, mask: Tensor, scale: float) -> Tensor:
        if regions := [region for region, layers in self._calibration if layer in range(*layers)]:
            heavy = _last_attention(query, key, mask, scale, 1)[:, :, 0] > CALIBRATION_THRESHOLD
            flagged = heavy & _in_regions(regions, key.shape[2]).to(key.device)
            flagged &= ~flagged.all(-1, keepdim=True)
            self.flagged[layer] = flagged
            thinned = torch.where(flagged[:, :, None], -torch.inf, mask)
            mask = torch.where(thinned.isneginf().all(-1, keepdim=True), mask, thinned)
        if self._observe:
            self.usage[layer] = _last_attention(query, key, mask, scale, OBSERVED_TOKENS).sum(2)
        return mask


def _in_regions(regions: Sequence[str], length: int) -> Tensor:
    slots = torch.arange(length)
    sink, recent = slots < REGION_SLOTS, slots >= length - REGION_SLOTS
    masks = {"sink": sink, "recent": recent, "middle": ~(sink | recent), "all": slots >= 0}
    return torch.stack([masks[region] for region in regions]).any(0)


def most_used(usage: Tensor, key_heads: int, count: int) -> Tensor:
    """`(rows, key_heads, count)`: the candidates to keep, in their order, from `(rows, query heads, candidates)`."""
    shared = usage.unflatten(1, (key_heads, -1)).mean(2)
    pooled = torch.nn.functional.max_pool1d(shared, POOL_SIZE, stride=1, padding=POOL_SIZE // 2)
    # Pooling makes ties common. A stable sort gives them to the earlier key.
    return pooled.argsort(dim=-1, descending=True, stable=True)[..., :count].sort().values


def take_columns(tensor: Tensor, columns: Tensor) -> Tensor:
    """Gather `(rows, key heads, n)` columns from `(rows, heads, columns, width)`, for key heads or query heads."""
    columns = columns.repeat_interleave(tensor.shape[1] // columns.shape[1], 1).to(tensor.device)
    return tensor.gather(2, columns[..., None].expand(-1, -1, -1, tensor.shape[3]))
