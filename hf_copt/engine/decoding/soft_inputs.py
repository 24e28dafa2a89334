"""What gates and replays need of each step: a token's log-probability, and its entropy and soft embedding."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hf_copt.engine.cache.store import BatchIndex, Columns
from hf_copt.engine.model.cpu_kernels import kernels_enabled, tiling_pays
from hf_copt.engine.model.hooks import has_hooks
from hf_copt.engine.model.runner import ModelRunner

MAX_PENDING_STEPS = 64
# Probabilities below exp(-60) change no sum, and would be slow subnormal numbers in the product.
MIN_LOGPROB = -60.0
TABLE_SLICE = 2048


class SoftEmbedder:
    """`probabilities @ embedding_table`, with the table as the model's embedding module applies it."""

    def __init__(self, runner: ModelRunner) -> None:
        model, adapters = runner.model, runner.adapters
        module = model.get_input_embeddings()
        weight = getattr(module, "weight", None)
        scale = getattr(module, "embed_scale", 1.0)
        simple = type(module).forward is nn.Embedding.forward or (
            isinstance(module, nn.Embedding) and hasattr(module, "embed_scale")
        )
        # The adapter of each of the call's rows, if adapters change the embeddings.
        self._adapters = adapters.names if adapters.applies_to(module) else []
        if simple and type(weight) is nn.Parameter and not weight.is_meta and not has_hooks(module):
            self._tables = {"": weight.detach()}
            self._scale = torch.as_tensor(scale).to(weight.device, weight.dtype)
        else:
            # Offloaded, sharded, quantised or adapted: only the module knows its rows.
            size = model.config.get_text_config(decoder=True).vocab_size
            device = "cpu" if model.device.type == "meta" else model.device
            self._tables = {}
            for adapter, row in ({name: row for row, name in enumerate(self._adapters)} or {"": 0}).items():
                adapters.select([row])
                self._tables[adapter] = module(torch.arange(size, device=device)[None])[0]
            self._scale = self._tables[adapter].new_ones(())

    def __call__(self, probabilities: Tensor, rows: Sequence[int]) -> Tensor:
        """`(steps, rows, vocabulary)` in float32 to `(steps, rows, hidden)`, for these rows of the call."""
        if self._adapters:
            tables = (self._tables[self._adapters[row]] for row in rows)
            return torch.stack([self._embed(probabilities[:, slot], table) for slot, table in enumerate(tables)], 1)
        return self._embed(probabilities.flatten(0, 1), self._tables[""]).view(*probabilities.shape[:2], -1)

    def _embed(self, probabilities: Tensor, table: Tensor) -> Tensor:
        size = min(probabilities.shape[1], len(table))
        table, probabilities = table[:size], probabilities[:, :size].to(table.device)
        if not table.is_cpu or table.dtype == torch.float32:
            return _mix(probabilities.to(table.dtype), table) * self._scale
        # Half-precision products are very slow on many CPUs. Widening a slice at a time avoids a second table.
        mixed = probabilities.new_zeros(len(probabilities), table.shape[1])
        for weights, rows in zip(probabilities.split(TABLE_SLICE, 1), table.split(TABLE_SLICE), strict=True):
            mixed.addmm_(weights, rows.float())
        return mixed.to(table.dtype) * self._scale


def _mix(probabilities: Tensor, table: Tensor) -> Tensor:
    if not (table.is_cpu and table.is_contiguous() and tiling_pays() and kernels_enabled()):
        return probabilities @ table
    count = torch.get_num_threads()
    size = len(table) // count * count
    parts = probabilities[:, :size].unflatten(1, (count, -1)).transpose(0, 1)
    mixed = torch.bmm(parts, table[:size].unflatten(0, (count, -1))).sum(0)
    return mixed.addmm_(probabilities[:, size:], table[size:])


class StepRecords:
    """One column for each step. Memory grows with `steps x hidden size`, never with the vocabulary.

    Distributions wait until they fill `pending_bytes`, so that one product reads the embedding table for many steps.
    Without `embed`, no soft embeddings are kept.
    """

    def __init__(self, rows: Sequence[int], embed: SoftEmbedder | None, entropy: bool, pending_bytes: int) -> None:
        self._rows, self._embed, self._entropy = list(rows), embed, entropy
        self._pending_bytes = pending_bytes
        self._measures, self._soft = Columns(), Columns(spare=64)
        self._names: list[str] = []
        self._pending = torch.empty(0, 0, 0)  # (steps, slots, vocabulary)
        self._waiting = 0

    def record(self, logits: Tensor, tokens: Tensor, soft_logits: Tensor | None, allowed_logits: Tensor | None) -> None:
        """Take a step's raw `(slots, vocabulary)` logits and the `(slots,)` tokens that were chosen.

        `soft_logits` followed the soft input, if the step was paired. `allowed_logits` are under a constraint, if any.
        """
        if self._pending.shape[1:] != logits.shape:
            steps = min(MAX_PENDING_STEPS, max(1, self._pending_bytes // (4 * logits.numel())))
            self._pending = logits.new_empty(steps, *logits.shape)
        logprobs = torch.log_softmax(logits, -1, out=self._pending[self._waiting])
        allowed = logprobs if allowed_logits is None else allowed_logits.log_softmax(-1)
        measures = {"hard": allowed.gather(1, tokens[:, None])}
        if allowed_logits is not None:
            measures["unconstrained"] = logprobs.gather(1, tokens[:, None])
        if self._entropy:
            clamped = allowed.clamp_(min=MIN_LOGPROB)
            measures["entropy"] = -clamped.exp().mul_(clamped).sum(1, keepdim=True)
        if soft_logits is not None:
            measures["soft"] = soft_logits.log_softmax(-1).gather(1, tokens[:, None])
        self._names = list(measures)
        self._measures.append(torch.cat(list(measures.values()), 1)[:, None, None])
        if self._embed is not None:
            logprobs.clamp_(min=MIN_LOGPROB).exp_()
            self._waiting += 1
            if self._waiting == len(self._pending):
                self._flush()

    def measures(self, slot: int, back: int, count: int) -> dict[str, Tensor]:
        """`(count,)` each, from the first of the last `back` steps on, by the names of the fields of `SpanScores`."""
        first = self._measures.end - back
        values = self._measures.read(first, first + count, slice(slot, slot + 1))[0, 0].T
        return dict(zip(self._names, values, strict=False))

    def embeddings(self, steps: int, rows: BatchIndex) -> Tensor:
        """`(rows, steps, hidden)`: the soft embeddings of the last `steps`."""
        self._flush()
        return self._soft.read(self._soft.end - steps, rows=rows)[:, 0]

    def keep_last(self, steps: int) -> None:
        for columns in (self._measures, self._soft):
            columns.forget(self._measures.end - steps)

    def follow(self, rows: Sequence[int]) -> None:
        """The slots now hold these rows of the call. Nothing is read of a slot from before its row joined."""
        self._rows = list(rows)

    def select(self, slots: Sequence[int]) -> None:
        self._flush()
        self._measures.select(slots)
        self._soft.select(slots)
        self._rows = [self._rows[slot] for slot in slots]

    def _flush(self) -> None:
        if self._waiting and self._embed is not None:
            with torch.autocast("cpu", enabled=False):
                soft = self._embed(self._pending[: self._waiting], self._rows)
            self._soft.append(soft.transpose(0, 1)[:, None])
            self._waiting = 0
