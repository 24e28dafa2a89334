"""ParallelComp (arXiv 2502.14317): the other way to reach the prompts' end.

Each window of a document is encoded alone, at the same positions. Those that best predict the question are joined,
and the question is run over them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from hf_copt.core.events import WindowEvent
from hf_copt.core.trace import Window
from hf_copt.core.window_config import DEFAULT_KEEP_WINDOWS
from hf_copt.engine.cache.build import DecodeCache, LayerFactory, build_cache, stock_layers
from hf_copt.engine.cache.kinds import layer_kind
from hf_copt.engine.cache.layers import AttentionLayer
from hf_copt.engine.cache.store import ALL_ROWS, Columns
from hf_copt.engine.call.request import Request
from hf_copt.engine.decoding.batch import Prefilled
from hf_copt.engine.model.runner import Runner
from hf_copt.engine.prefill.document import Layout
from hf_copt.engine.prefill.eviction import OBSERVED_TOKENS, AttentionReader, most_used, take_columns
from hf_copt.engine.prefill.pieces import Past, cut, length_of, stacked
from hf_copt.engine.prefill.prefix_tree import Found, Tokens
from hf_copt.engine.prefill.prompt_cache import Visit
from hf_copt.engine.prefill.shared_prefix import variant_of, visit_cache

# A CPU gains nothing from passes of more tokens than this.
PASS_TOKENS = {"cpu": 1024}
ACCELERATOR_PASS_TOKENS = 16384
PIECE_TOKENS = 1024
# A token that a `PromptCache` holds is only copied, so a pass can take this many of them for one that it reads.
HELD_TOKENS_PER_TOKEN = 8


@dataclass(frozen=True)
class _Joined:
    past: Past
    next_position: int
    logits: Tensor
    windows: list[Window]


@dataclass(frozen=True)
class _Chunk:
    """A window's range in the document. `parts` has the prefix, and the first `held` of its tokens."""

    start: int
    stop: int
    held: int
    parts: Sequence[Past]


def check_windows(request: Request, runner: Runner) -> None:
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
    extra = request.extra_inputs
    if request.holds_prefix or request.mask.shape != request.ids.shape or extra:
        what = f"`{min(extra)}`" if extra else "A cache that already holds tokens"
        raise ValueError(f"{what} cannot be combined with a document's windows. Pass the whole prompt as `input_ids`.")
    if request.synced and request.prompt_cache is not None:
        raise ValueError("`prompt_cache` cannot be combined with weights that are sharded over processes. Drop it.")


def prefill_windows(
    request: Request, runner: Runner, layouts: list[Layout], make_layer: LayerFactory
) -> tuple[Prefilled, list[list[Window]]]:
    """The state after each row's question, left-padded into one cache, and each row's windows."""
    joined: list[_Joined] = []
    visit = visit_cache(request, max(map(Layout.reach, layouts)))
    for row, layout in enumerate(layouts):
        repeated = row > 0 and layout == layouts[row - 1] and not runner.adapters.names
        joined.append(joined[-1] if repeated else _Encoder(request, runner, row, layout, visit).join())
    device = request.ids.device
    lengths = torch.tensor([item.past[0][0].shape[2] for item in joined], device=device)
    width = int(lengths.max())
    cache = build_cache(request.model, make_layer)
    for index, layer in enumerate(cache.attention):
        parts = zip(*(item.past[index] for item in joined), strict=True)
        keys, values, *bias = (torch.cat([pad(t, (0, 0, width - t.shape[2], 0)) for t in part]) for part in parts)
        layer.load([keys, values], width)
        if bias:
            layer.add_bias(bias[0][..., 0])
            runner.context.biased = cache
        for item in joined:
            item.past[index] = []
    mask = torch.arange(width, device=device) >= width - lengths[:, None]
    positions = torch.tensor([[item.next_position] for item in joined], device=device)
    logits = torch.cat([item.logits for item in joined]).to(device, torch.float32)
    return Prefilled(cache, mask, positions, logits), [item.windows for item in joined]


def _past(cache: DecodeCache, rows: slice = ALL_ROWS) -> Past:
    return [[store.read(0, rows=rows) for store in layer.stores] for layer in cache.attention]


class _Encoder:
    """One row's windows."""

    def __init__(self, request: Request, runner: Runner, row: int, layout: Layout, visit: Visit | None) -> None:
        self._request, self._runner, self._row, self._layout = request, runner, row, layout
        self._config, self._device = request.window_config, request.ids.device
        self._visit, self._variant = visit, variant_of(runner, row, offload=False)
        found = self._find(0, 0)
        self._prefix = found.pieces  # the parts before every window
        if found.length < len(layout.prefix):
            cache, _ = self._run([layout.prefix[found.length :]], [found.pieces], found.length, 1, None)
            self._prefix = [_past(cache)]

    def _tokens(self, start: int, stop: int) -> Tokens:
        """A window is encoded alone, so to a `PromptCache` it is a prompt like any other."""
        return (*self._layout.prefix, *self._layout.document[start:stop])

    def _find(self, start: int, stop: int) -> Found:
        return Found() if self._visit is None else self._visit.find(self._variant, self._tokens(start, stop))

    def join(self) -> _Joined:
        layout, config = self._layout, self._config
        losses, kept = self._rank()
        windows = [Window(layout.span(index), loss, index in kept) for index, loss in enumerate(losses)]
        self._report(len(windows), windows)
        longest = max(layout.chunks[index][1] - layout.chunks[index][0] for index in kept)
        count, position = len(kept), len(layout.prefix) + longest
        parts = [*self._prefix, *(kept.pop(index) for index in sorted(kept))]

        staged = config.capacity is not None and config.eviction == "stage"
        reader = AttentionReader(staged, config.attention_calibration or ())
        cache, logits = self._run(
            [layout.question],
            [parts],
            position,
            1,
            reader if staged or config.attention_calibration else None,
            whole=True,
        )
        past = _past(cache)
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
        margin = (config.window_overlap or 0) // 2 if len(layout.chunks) > 1 and len(layout.question) > 1 else 0
        ranked = layout.question[bool(margin) :][-(config.rank_tokens or len(layout.question)) :]
        targets = torch.tensor(ranked, device=self._device)
        evict = config.capacity is not None and config.eviction != "stage"
        losses: list[float] = []
        kept: dict[int, Past] = {}
        self._report(0)
        # The window's last token predicts the question's first, and a short question is not all that is observed.
        reread = 0 if margin else max(1, OBSERVED_TOKENS - len(layout.question) if evict else 0)
        for chunks in self._passes(reread):
            reader = AttentionReader(observe=True) if evict else None
            ids = [layout.document[chunk.start + chunk.held : chunk.stop] + layout.question for chunk in chunks]
            unseen = self._margins(chunks, margin) if margin else None
            parts, position = [chunk.parts for chunk in chunks], len(layout.prefix) + chunks[0].held
            cache, logits = self._run(ids, parts, position, len(ranked) + 1, reader, unseen=unseen)
            for slot, chunk in enumerate(chunks):
                loss = float(cross_entropy(logits[slot, -len(ranked) - 1 : -1].float(), targets.to(logits.device)))
                if math.isnan(loss):
                    raise ValueError("A window's loss is not a number. Load the model in bfloat16 or float32.")
                losses.append(loss)
                if self._visit is not None:
                    past = _past(cache, slice(slot, slot + 1))
                    self._visit.store(self._variant, self._tokens(chunk.start, chunk.stop), [past], {})
                    del past
                if len(kept) == (config.keep_windows or DEFAULT_KEEP_WINDOWS):
                    worst = max(kept, key=lambda index: (losses[index], index))
                    if loss >= losses[worst]:
                        continue
                    del kept[worst]
                kept[len(losses) - 1] = self._chunk(cache, slot, chunk.stop - chunk.start, reader)
            del cache, logits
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

    def _passes(self, reread: int) -> Iterator[list[_Chunk]]:
        """Chunks of which equally much is held and left, a bounded number at a time. `reread` tokens are left."""
        tokens = PASS_TOKENS.get(self._request.model.device.type, ACCELERATOR_PASS_TOKENS)
        around = len(self._layout.prefix) + len(self._layout.question)
        # All are looked up before any is stored, so that none that is held makes way for another.
        every = [self._look_up(start, stop, reread) for start, stop in self._layout.chunks]
        for (length, held), group in groupby(every, key=lambda chunk: (chunk.stop - chunk.start, chunk.held)):
            weight = around + length - held + held // HELD_TOKENS_PER_TOKEN
            chunks, size = list(group), self._config.window_batch_size or max(1, tokens // weight)
            yield from (chunks[first : first + size] for first in range(0, len(chunks), size))

    def _look_up(self, start: int, stop: int, reread: int) -> _Chunk:
        found, before = self._find(start, stop), len(self._layout.prefix)
        held = min(found.length - before, stop - start - reread)
        # Windows that happen to begin like others would each take a pass of their own.
        if held * HELD_TOKENS_PER_TOKEN < stop - start:
            return _Chunk(start, stop, 0, self._prefix)
        return _Chunk(start, stop, held, cut(found.pieces, 0, before + held))

    def _chunk(self, cache: DecodeCache, slot: int, length: int, reader: AttentionReader | None) -> Past:
        first, row, capacity = len(self._layout.prefix), slice(slot, slot + 1), self._config.capacity
        past = []
        for index, layer in enumerate(cache.attention):
            tensors = [store.read(first, first + length, row) for store in layer.stores]
            if reader is not None and capacity is not None and length > capacity:
                best = most_used(reader.usage[index][row, :, first : first + length], tensors[0].shape[1], capacity)
                past.append([take_columns(tensor, best) for tensor in tensors])
            else:
                past.append([tensor.clone() for tensor in tensors])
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
    ) -> tuple[DecodeCache, Tensor]:
        """Run `ids` from `position` after each row's `parts`. Returns the cache, and the last `keep` logits.

        `unseen` covers the tokens between the prefix and the question. Where true, the question does not see them.
        """
        runner, rows, length = self._runner, len(ids), len(ids[0])
        cached = sum(map(length_of, parts[0]))
        cache = build_cache(runner.model, partial(AttentionLayer, make_store=partial(Columns, cached + length)))
        for index, layer in enumerate(cache.attention if cached else ()):
            nothing = [tensor[:, :, :0].expand(rows, -1, -1, -1) for tensor in parts[0][0][index]]
            layer.load(stacked(parts, index, cached, nothing), cached)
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
            seen = mask[:, : cached + stop]
            logits = runner.forward(
                [self._row] * rows, cache, seen, positions[:, taken], input_ids=tokens[:, taken], **inputs
            )
        runner.context.tap = None
        return cache, logits
