"""Prefill distinct prompts: their common prefix once, and then the rest. A pass is added only if it saves enough."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hf_copt.engine.cache.build import DecodeCache, LayerFactory, build_cache, offloads
from hf_copt.engine.cache.layers import RecurrentLayer
from hf_copt.engine.call.request import Request
from hf_copt.engine.compat import to_device
from hf_copt.engine.model.runner import ModelRunner
from hf_copt.engine.prefill.pieces import Past, State, cut, stacked_state
from hf_copt.engine.prefill.prefix_tree import Tokens, common_length
from hf_copt.engine.prefill.resumed import ResumedCache

# How many tokens must be saved to repay one more pass.
MIN_SAVED_TOKENS = {"cpu": 128}
MIN_ACCELERATOR_SAVED_TOKENS = 1024
# Any pass but one over whole prompts has a mask of queries by keys, so a long one is split.
PIECE_TOKENS = {"cpu": 1024}
ACCELERATOR_PIECE_TOKENS = 4096


@dataclass(eq=False)
class DistinctPrompt:
    """One distinct prompt, of whose first `num_cached_tokens` there are `pieces` and any recurrent `state`.

    Attributes:
        row: The first of the call's rows that has it.
        stops: The numbers of tokens after which a later call could use the recurrent state. `snapshots` gets those.
    """

    row: int
    variant: Hashable
    tokens: Tokens
    num_cached_tokens: int = 0
    pieces: Sequence[Past] = ()
    state: State | None = None
    stops: Sequence[int] = ()
    snapshots: dict[int, State] = field(default_factory=dict)


class Prefiller:
    """Runs the passes. With `keep`, each prompt ends with all its pieces and its snapshots."""

    def __init__(self, request: Request, runner: ModelRunner, make_layer: LayerFactory, keep: bool) -> None:
        self._runner, self._make_layer, self._keep, self._device = runner, make_layer, keep, request.ids.device
        self._chunk: int | None = request.generation_config.prefill_chunk_size
        self._piece = PIECE_TOKENS.get(runner.model.device.type, ACCELERATOR_PIECE_TOKENS)
        self.min_saved = MIN_SAVED_TOKENS.get(runner.model.device.type, MIN_ACCELERATOR_SAVED_TOKENS)
        self.offload = offloads(request.cache, request.cache_implementation)
        self.recurrent = bool(build_cache(runner.model, make_layer).recurrent)

    def repays(self, saved: int, rests: Sequence[int], free_passes: int = 0) -> bool:
        """Whether `saved` tokens repay the passes in which prompts go on from a prefix for `rests` more tokens."""
        # Padding would change a recurrent state, so there each length takes a pass.
        passes = max(rests) if self._runner.stepwise else len(set(rests)) if self.recurrent else 1
        return saved >= self.min_saved * (passes - free_passes)

    def share_prefix(self, prompts: Sequence[DistinctPrompt]) -> None:
        """Prefill as one row what all of `prompts` start with, if that pays."""
        texts = [prompt.tokens for prompt in prompts]
        # The last token is always left to run, for its logits.
        length = min(common_length(min(texts), max(texts)), min(map(len, texts)) - 1)
        leader, *shared_with = sorted(prompts, key=lambda prompt: -prompt.num_cached_tokens)
        saved = sum(length - prompt.num_cached_tokens for prompt in shared_with)
        if leader.num_cached_tokens >= length or not self.repays(saved, [len(text) - length for text in texts]):
            return
        if self._keep and self.recurrent:
            leader.stops = [*leader.stops, length]
        self.advance({leader: length})
        for prompt in shared_with:
            prompt.num_cached_tokens, prompt.pieces, prompt.state = length, leader.pieces, leader.state

    def advance(self, goals: dict[DistinctPrompt, int]) -> tuple[DecodeCache, Tensor]:
        """Prefill each prompt up to its goal. Returns the last pass's left-padded cache, and its logits.

        Rows are aligned at their goals, as they will be for decoding. A row that has less left than the others joins
        them as padding or by running some tokens again, unless it has a recurrent state, or a later start pays.
        """
        rests = [goal - prompt.num_cached_tokens for prompt, goal in goals.items()]
        # An edge between two passes is a number of tokens before the goals.
        needed = {
            0,
            *(goal - stop for p, goal in goals.items() for stop in p.stops if p.num_cached_tokens < stop < goal),
        }
        needed |= {rest for rest, prompt in zip(rests, goals, strict=True) if prompt.state is not None}
        left = max(rests)
        while left:
            paying = (at for count, at in enumerate(sorted(rests), 1) if self.repays((left - at) * count, [at]))
            edge = max(at for at in (*needed, *paying) if at < left)
            edge = max(edge, left - (self._widest(_ends(goals, edge)) or left))
            result = self._run(_ends(goals, edge), left - edge)
            left = edge
        return result

    def _widest(self, ends: dict[DistinctPrompt, int]) -> int | None:
        """The most columns that a pass towards these ends may have, if there is a limit."""
        resumes = any(prompt.num_cached_tokens for prompt in ends)
        if self._runner.stepwise:
            return 1 if resumes else self._chunk
        is_whole = not resumes and all(end == len(prompt.tokens) for prompt, end in ends.items())
        return self._chunk or (None if is_whole else self._piece)

    def _run(self, ends: dict[DistinctPrompt, int], width: int) -> tuple[DecodeCache, Tensor]:
        """One pass of `width` columns, which brings each prompt up to its end."""
        last = all(end == len(prompt.tokens) for prompt, end in ends.items())
        cache, keep = self._cache([prompt.state for prompt in ends]), self._keep or not last
        pasts = [cut(prompt.pieces, 0, max(0, end - width)) for prompt, end in ends.items()]
        resumed = ResumedCache(cache, pasts, fill=last, keep=keep, offload=self.offload)
        logits = self._forward(ends, width, resumed, last)
        for slot, (prompt, end) in enumerate(ends.items()):
            prompt.num_cached_tokens = end
            if keep:
                prompt.pieces = resumed.pieces(slot, min(end, width))
            if self.recurrent and not last:
                prompt.state = [layer.lookahead_view(slice(slot, slot + 1)) for layer in cache.recurrent]
                if end in prompt.stops:
                    prompt.snapshots[end] = prompt.state
        return cache, logits

    def _cache(self, states: Sequence[State | None]) -> DecodeCache:
        """Empty attention layers, and recurrent layers that hold `states`."""
        cache = build_cache(self._runner.model, self._make_layer)
        if not any(states):
            return cache
        filled = (stacked_state([state and state[index] for state in states]) for index in range(len(cache.recurrent)))
        return DecodeCache([next(filled) if isinstance(layer, RecurrentLayer) else layer for layer in cache.layers])

    def _forward(self, ends: dict[DistinctPrompt, int], width: int, cache: ResumedCache, last: bool) -> Tensor:
        runner, device = self._runner, self._device
        fed = [prompt.tokens[max(0, end - width) : end] for prompt, end in ends.items()]
        ids = to_device([(0,) * (width - len(tokens)) + tokens for tokens in fed], device)
        places = to_device(list(ends.values()), device)[:, None] + torch.arange(-max(ends.values()), 0, device=device)
        mask, positions = places >= 0, places[:, -width:].clamp_min(0)
        rows, inputs = [prompt.row for prompt in ends], {"input_ids": ids, **runner.last_logits(1)}
        if not last:
            return runner.forward(rows, cache, mask, positions, **inputs)[:, -1]
        # The last pass may be of any width, so it gets the attention that the caller chose, as a whole prompt does.
        runner.announce(rows, cache, step=False)
        logits: Tensor = runner.prefill_model(**runner.inputs(cache, mask.long(), positions, **inputs)).logits
        return logits[:, -1]


def _ends(goals: dict[DistinctPrompt, int], edge: int) -> dict[DistinctPrompt, int]:
    """The prompts that have tokens to run before `edge`, and how many of their tokens lie before it."""
    return {prompt: goal - edge for prompt, goal in goals.items() if goal - edge > prompt.num_cached_tokens}
