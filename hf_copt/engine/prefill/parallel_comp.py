"""ParallelComp (arXiv 2502.14317): the other way to reach the prompts' end.

Each window of a document is encoded alone, at the same positions. Those that best predict the question are joined,
and the question is run over them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from hf_copt.core.events import WindowEvent
from hf_copt.core.trace import Window
from hf_copt.engine.cache.build import LayerFactory, build_cache, stock_layers
from hf_copt.engine.cache.kinds import layer_kind
from hf_copt.engine.cache.layers import AttentionLayer
from hf_copt.engine.call.request import Request
from hf_copt.engine.decoding.batch import Prefilled
from hf_copt.engine.model.runner import ModelRunner
from hf_copt.engine.prefill.document import Layout
from hf_copt.engine.prefill.eviction import OBSERVED_TOKENS, AttentionReader, most_used, take_columns
from hf_copt.engine.prefill.pieces import Past, cut, joined, length_of
from hf_copt.engine.prefill.prefix_tree import Found, Tokens
from hf_copt.engine.prefill.prompt_cache import CacheHandle
from hf_copt.engine.prefill.resumed import ResumedCache
from hf_copt.engine.prefill.shared_prefix import can_reuse, variant_of

# A CPU gains nothing from passes of more tokens than this.
PASS_TOKENS = {"cpu": 1024}
ACCELERATOR_PASS_TOKENS = 16384
PIECE_TOKENS = 1024
# A token that a `PromptCache` holds is only copied, so a pass can take this many of them for one that it runs.
CACHED_TOKENS_PER_TOKEN = 8


@dataclass(frozen=True)
class _Joined:
    past: Past
    next_position: int
    logits: Tensor
    windows: list[Window]


@dataclass(frozen=True)
class _Chunk:
    """A window's range in the document. `parts` has the prefix, and its first `num_cached_tokens`."""

    start: int
    stop: int
    num_cached_tokens: int
    parts: Sequence[Past]


def check_windows(request: Request, runner: ModelRunner) -> None:
    """Raise, before any work, if ParallelComp cannot serve this model or this call."""
    model, config = request.model, request.window_config
    layers = stock_layers(model)
    for layer in layers:
        if layer_kind(layer) != "full":
            kind = "sliding-window" if layer_kind(layer) == "sliding" else "recurrent or shared"
            raise ValueError(
                f"{type(model).__name__} has {kind} layers ({type(layer).__name__}), whose states cannot be joined. "
                "ParallelComp needs a model with full attention in every layer."
            )
    if (config.capacity or config.attention_calibration) and not runner.uses_custom_attention:
        raise ValueError(
            "`capacity` and `attention_calibration` read the attention, which this model's set-up does not allow. "
            "Load it with attn_implementation='sdpa' and without wrapping its `forward`, or drop them."
        )
    for _, (_, stop) in config.attention_calibration or ():
        if stop > len(layers):
            raise ValueError(f"`attention_calibration` reaches layer {stop}, but must stop at {len(layers)} at most.")
    if runner.adapters.activated:
        raise ValueError("Activated LoRA counts from a prompt's end, so it cannot serve windows. Use a plain LoRA.")
    extra = request.extra_inputs
    if request.holds_prefix or request.mask.shape != request.ids.shape or extra:
        what = f"`{min(extra)}`" if extra else "A cache that already holds tokens"
        raise ValueError(f"{what} cannot be combined with a document's windows. Pass the whole prompt as `input_ids`.")
    if request.synced and request.prompt_cache is not None:
        raise ValueError("`prompt_cache` cannot be combined with weights that are sharded over processes. Drop it.")


def prefill_windows(
    request: Request, runner: ModelRunner, layouts: list[Layout], make_layer: LayerFactory
) -> tuple[Prefilled, list[list[Window]]]:
    """The state after each row's question, left-padded into one cache, and each row's windows."""
    rows: list[_Joined] = []
    reuses = request.prompt_cache is not None and can_reuse(request, runner, max(map(Layout.reach, layouts)))
    handle = request.prompt_cache._visit(request.model) if reuses else None
    for row, layout in enumerate(layouts):
        repeated = row > 0 and layout == layouts[row - 1] and not runner.adapters.names
        rows.append(rows[-1] if repeated else _Encoder(request, runner, row, layout, handle).join())
    device = request.ids.device
    lengths = torch.tensor([item.past[0][0].shape[2] for item in rows], device=device)
    width = int(lengths.max())
    cache = build_cache(request.model, make_layer)
    for index, layer in enumerate(cache.attention):
        parts = zip(*(item.past[index] for item in rows), strict=True)
        keys, values, *bias = (torch.cat([pad(t, (0, 0, width - t.shape[2], 0)) for t in part]) for part in parts)
        layer.load([keys, values], width)
        if bias:
            layer.add_bias(bias[0][..., 0])
            runner.context.biased = cache
        for item in rows:
            item.past[index] = []
    mask = torch.arange(width, device=device) >= width - lengths[:, None]
    positions = torch.tensor([[item.next_position] for item in rows], device=device)
    logits = torch.cat([item.logits for item in rows]).to(device, torch.float32)
    return Prefilled(cache, mask, positions, logits), [item.windows for item in rows]


class _Encoder:
    """One row's windows."""

    def __init__(
        self, request: Request, runner: ModelRunner, row: int, layout: Layout, handle: CacheHandle | None
    ) -> None:
        self._request, self._runner, self._row, self._layout = request, runner, row, layout
        self._config, self._device = request.window_config, request.ids.device
        self._handle, self._variant = handle, variant_of(runner, row, offload=False)
        found = self._find(0, 0)
        self._prefix = found.pieces  # the parts before every window
        if found.length < len(layout.prefix):
            (self._prefix,), _ = self._run([layout.prefix[found.length :]], [found.pieces], found.length, 1, None)

    def _tokens(self, start: int, stop: int) -> Tokens:
        """A window is encoded alone, so to a `PromptCache` it is a prompt like any other."""
        return (*self._layout.prefix, *self._layout.document[start:stop])

    def _find(self, start: int, stop: int) -> Found:
        return Found() if self._handle is None else self._handle.find(self._variant, self._tokens(start, stop))

    def join(self) -> _Joined:
        layout, config = self._layout, self._config
        losses, kept = self._rank()
        windows = [Window(layout.span(index), loss, index in kept) for index, loss in enumerate(losses)]
        self._report(len(windows), windows)
        longest = max(layout.chunks[index][1] - layout.chunks[index][0] for index in kept)
        count, position = len(kept), len(layout.prefix) + longest
        parts: Sequence[Past] = [*self._prefix, *(kept.pop(index) for index in sorted(kept))]

        staged = config.capacity is not None and config.eviction == "stage"
        reader = AttentionReader(staged, config.attention_calibration or ())
        tap = reader if staged or config.attention_calibration else None
        (parts,), logits = self._run([layout.question], [parts], position, 1, tap, whole=True)
        past = joined(parts)
        del parts
        for layer, flagged in reader.flagged.items():
            past[layer].append(torch.where(flagged, -torch.inf, 0.0).to(past[layer][0].dtype)[..., None])
        if staged:
            past = [self._thin_stage(tensors, reader.usage[i], count) for i, tensors in enumerate(past)]
        return _Joined(past, position + len(layout.question), logits[:, -1], windows)

    def _rank(self) -> tuple[list[float], dict[int, Past]]:
        """Every window's loss, and the keys and values of the best. No more than those are ever held."""
        layout, config = self._layout, self._config
        # A window that ends in half a fact predicts the question well, and would beat the neighbour that has it whole.
        # So the question sees no margin that lies nearer to another window's middle. Its first token follows one.
        margin = layout.overlap // 2 if len(layout.chunks) > 1 and len(layout.question) > 1 else 0
        ranked = layout.question[bool(margin) :][-(config.rank_tokens or len(layout.question)) :]
        targets = torch.tensor(ranked, device=self._device)
        evict = config.capacity is not None and config.eviction != "stage"
        losses: list[float] = []
        kept: dict[int, Past] = {}
        self._report(0)
        # The window's last token predicts the question's first, and a short question is not all that is observed.
        rerun = 0 if margin else max(1, OBSERVED_TOKENS - len(layout.question) if evict else 0)
        for chunks in self._passes(rerun):
            reader = AttentionReader(observe=True) if evict else None
            ids = [
                layout.document[chunk.start + chunk.num_cached_tokens : chunk.stop] + layout.question
                for chunk in chunks
            ]
            unseen = self._margins(chunks, margin) if margin else None
            parts, position = [chunk.parts for chunk in chunks], len(layout.prefix) + chunks[0].num_cached_tokens
            pasts, logits = self._run(ids, parts, position, len(ranked) + 1, reader, unseen=unseen)
            for slot, chunk in enumerate(chunks):
                loss = float(cross_entropy(logits[slot, -len(ranked) - 1 : -1].float(), targets.to(logits.device)))
                if math.isnan(loss):
                    raise ValueError("A window's loss is not a number. Load the model in bfloat16 or float32.")
                losses.append(loss)
                if self._handle is not None:
                    self._handle.store(self._variant, self._tokens(chunk.start, chunk.stop), pasts[slot], {})
                if len(kept) == layout.keep:
                    worst = max(kept, key=lambda index: (losses[index], index))
                    if loss >= losses[worst]:
                        continue
                    del kept[worst]
                kept[len(losses) - 1] = self._chunk(pasts[slot], slot, chunk.stop - chunk.start, reader)
            del pasts, logits
            if len(losses) < len(layout.chunks):
                self._report(len(losses))
        return losses, kept

    def _margins(self, chunks: list[_Chunk], margin: int) -> Tensor:
        """`(windows, tokens)`: true for the `margin` tokens at each end that a window shares with another."""
        length, total = chunks[0].stop - chunks[0].start, len(self._layout.document)
        own = [(margin if c.start else 0, length - margin if c.stop < total else length) for c in chunks]
        bounds, columns = torch.tensor(own, device=self._device), torch.arange(length, device=self._device)
        return (columns < bounds[:, :1]) | (columns >= bounds[:, 1:])

    def _report(self, done: int, windows: Sequence[Window] = ()) -> None:
        if self._request.on_event:
            self._request.on_event(WindowEvent(self._row, done, len(self._layout.chunks), tuple(windows)))

    def _passes(self, rerun: int) -> Iterator[list[_Chunk]]:
        """Chunks of which equally much is cached and left, a bounded number at a time. `rerun` tokens are left."""
        tokens = PASS_TOKENS.get(self._request.model.device.type, ACCELERATOR_PASS_TOKENS)
        around = len(self._layout.prefix) + len(self._layout.question)
        # All are looked up before any is stored, so that none that is cached makes way for another.
        every = [self._look_up(start, stop, rerun) for start, stop in self._layout.chunks]
        for (length, cached), group in groupby(
            every, key=lambda chunk: (chunk.stop - chunk.start, chunk.num_cached_tokens)
        ):
            weight = around + length - cached + cached // CACHED_TOKENS_PER_TOKEN
            chunks, size = list(group), self._config.window_batch_size or max(1, tokens // weight)
            yield from (chunks[first : first + size] for first in range(0, len(chunks), size))

    def _look_up(self, start: int, stop: int, rerun: int) -> _Chunk:
        found, before = self._find(start, stop), len(self._layout.prefix)
        cached = min(found.length - before, stop - start - rerun)
        # Windows that happen to begin like others would each take a pass of their own.
        if cached * CACHED_TOKENS_PER_TOKEN < stop - start:
            return _Chunk(start, stop, 0, self._prefix)
        return _Chunk(start, stop, cached, cut(found.pieces, 0, before + cached))

    def _chunk(self, pieces: Sequence[Past], slot: int, length: int, reader: AttentionReader | None) -> Past:
        """A copy of a window's own keys and values, thinned to `capacity`."""
        first, capacity = len(self._layout.prefix), self._config.capacity
        past = joined(cut(pieces, first, first + length))
        if reader is not None and capacity is not None and length > capacity:
            for index, tensors in enumerate(past):
                usage = reader.usage[index][slot : slot + 1, :, first : first + length]
                best = most_used(usage, tensors[0].shape[1], capacity)
                past[index] = [take_columns(tensor, best) for tensor in tensors]
        return past

    def _thin_stage(self, tensors: list[Tensor], usage: Tensor, windows: int) -> list[Tensor]:
        """Keep the prefix, and `capacity` slots for each window, the last tokens among them."""
        heads, length = tensors[0].shape[1:3]
        first, stop = len(self._layout.prefix), length - OBSERVED_TOKENS
        count = max(0, (self._config.capacity or 0) * windows - OBSERVED_TOKENS)
        if stop - first <= count:
            return tensors
        slots = torch.arange(length, device=usage.device).expand(1, heads, -1)
        best = first + most_used(usage[:, :, first:stop], heads, count)
        columns = torch.cat([slots[..., :first], best, slots[..., stop:]], -1)
        return [take_columns(tensor, columns) for tensor in tensors]

    def _run(
        self,
        ids: list[list[int]],
        parts: Sequence[Sequence[Past]],
        position: int,
        keep: int,
        reader: AttentionReader | None,
        whole: bool = False,
        unseen: Tensor | None = None,
    ) -> tuple[Sequence[Sequence[Past]], Tensor]:
        """Run `ids` from `position` after each row's `parts`. Returns those extended, and the last `keep` logits.

        `unseen` covers the tokens between the prefix and the question. Where true, the question does not see them.
        """
        runner, rows, length = self._runner, len(ids), len(ids[0])
        cached = sum(map(length_of, parts[0]))
        empty = build_cache(runner.model, AttentionLayer)
        mask = torch.ones(rows, cached + length, dtype=torch.bool, device=self._device)
        positions = torch.arange(position, position + length, device=self._device).expand(rows, -1)
        inputs = runner.last_logits(keep)
        tokens = torch.tensor(ids, device=self._device)
        # A long window goes in pieces, so that its mask grows with its length and not with the square of it.
        piece = length if whole else max(PIECE_TOKENS, keep)
        split = length if unseen is None else length - len(self._layout.question)
        for first, stop in pairwise(sorted({0, *range(split, 0, -piece), length})):
            if unseen is not None and first == split:
                mask[:, len(self._layout.prefix) : cached + split] = ~unseen
            taken = slice(first, stop)
            runner.context.tap = reader if stop == length else None
            seen, cache = mask[:, : cached + stop], ResumedCache(empty, parts)
            logits = runner.forward(
                [self._row] * rows, cache, seen, positions[:, taken], input_ids=tokens[:, taken], **inputs
            )
            parts = [cache.pieces(slot, stop - first) for slot in range(rows)]
        runner.context.tap = None
        return parts, logits
