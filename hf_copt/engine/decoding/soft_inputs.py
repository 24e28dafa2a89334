"""Each chosen token's hard log-probability and soft embedding, kept until no replay can need them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hf_copt.engine.cache.store import Columns, Rows
from hf_copt.engine.model.cpu_kernels import has_hooks, tiling_pays

MAX_PENDING_STEPS = 64
# Probabilities below exp(-60) change no sum, and would be slow subnormal numbers in the product.
MIN_LOGPROB = -60.0
TABLE_SLICE = 2048


class SoftEmbedder:
    """`probabilities @ embedding_table`, with the table as the model's embedding module applies it."""

    def __init__(self, model: Any) -> None:
        module = model.get_input_embeddings()
        weight = getattr(module, "weight", None)
        scale = getattr(module, "embed_scale", 1.0)
        simple = type(module).forward is nn.Embedding.forward or (
            isinstance(module, nn.Embedding) and hasattr(module, "embed_scale")
        )
        if simple and type(weight) is nn.Parameter and not weight.is_meta and not has_hooks(module):
            self._table: Tensor = weight.detach()
            self._scale = torch.as_tensor(scale).to(weight.device, weight.dtype)
        else:
            # Offloaded, sharded, quantised or adapted: only the module knows its rows.
            size = model.config.get_text_config(decoder=True).vocab_size
            device = "cpu" if model.device.type == "meta" else model.device
            self._table = module(torch.arange(size, device=device)[None])[0]
            self._scale = self._table.new_ones(())

    def __call__(self, probabilities: Tensor) -> Tensor:
        """`(n, vocabulary)` in float32 to `(n, hidden)` in the table's dtype."""
        size = min(probabilities.shape[1], len(self._table))
        table, probabilities = self._table[:size], probabilities[:, :size].to(self._table.device)
        if not table.is_cpu or table.dtype == torch.float32:
            return _mix(probabilities.to(table.dtype), table) * self._scale
        # Half-precision products are very slow on many CPUs. Widening a slice at a time avoids a second table.
        mixed = probabilities.new_zeros(len(probabilities), table.shape[1])
        for weights, rows in zip(probabilities.split(TABLE_SLICE, 1), table.split(TABLE_SLICE), strict=True):
            mixed.addmm_(weights, rows.float())
        return mixed.to(table.dtype) * self._scale


def _mix(probabilities: Tensor, table: Tensor) -> Tensor:
    if not (table.is_cpu and table.is_contiguous() and tiling_pays()):
        return probabilities @ table
    count = torch.get_num_threads()
    size = len(table) // count * count
    parts = probabilities[:, :size].unflatten(1, (count, -1)).transpose(0, 1)
    mixed = torch.bmm(parts, table[:size].unflatten(0, (count, -1))).sum(0)
    return mixed.addmm_(probabilities[:, size:], table[size:])


class Tape:
    """One column for each step. Memory grows with `steps x hidden size`, never with the vocabulary.

    Distributions wait until they fill `pending_bytes`, so that one product reads the embedding table for many steps.
    """

    def __init__(self, embed: SoftEmbedder, pending_bytes: int) -> None:
        self._embed, self._pending_bytes = embed, pending_bytes
        self._hard, self._soft = Columns(), Columns(spare=64)
        self._pending = torch.empty(0, 0, 0)  # (steps, slots, vocabulary)
        self._waiting = 0

    def record(self, logits: Tensor, tokens: Tensor) -> None:
        """Take a step's raw `(slots, vocabulary)` logits and the `(slots,)` tokens that were chosen."""
        if self._pending.shape[1:] != logits.shape:
            steps = min(MAX_PENDING_STEPS, max(1, self._pending_bytes // (4 * logits.numel())))
            self._pending = logits.new_empty(steps, *logits.shape)
        logprobs = torch.log_softmax(logits, -1, out=self._pending[self._waiting])
        self._hard.append(logprobs.gather(1, tokens[:, None])[:, None, None])
        logprobs.clamp_(min=MIN_LOGPROB).exp_()
        self._waiting += 1
        if self._waiting == len(self._pending):
            self._flush()

    def read(self, first: int, rows: Rows) -> tuple[Tensor, Tensor]:
        """From step `first` on: soft embeddings `(rows, steps, hidden)` and hard log-probabilities `(rows, steps)`."""
        self._flush()
        return self._soft.read(first, rows=rows)[:, 0], self._hard.read(first, rows=rows)[:, 0, :, 0]

    def forget(self, before: int) -> None:
        self._hard.forget(before)
        self._soft.forget(before)

    def select(self, slots: Sequence[int]) -> None:
        self._flush()
        self._hard.select(slots)
        self._soft.select(slots)

    def _flush(self) -> None:
        if self._waiting:
            pending = self._pending[: self._waiting]
            with torch.autocast("cpu", enabled=False):
                soft = self._embed(pending.flatten(0, 1)).unflatten(0, pending.shape[:2])
            self._soft.append(soft.transpose(0, 1)[:, None])
            self._waiting = 0
