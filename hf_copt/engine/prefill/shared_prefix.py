"""Prefill once what prompts have in common: with each other, and with those in a `PromptCache`."""

import warnings
from collections.abc import Hashable

import torch
from torch import Tensor

from hf_copt.core.formats.headers import turn_edges
from hf_copt.engine.cache.build import LayerFactory
from hf_copt.engine.call.request import Request
from hf_copt.engine.compat import to_device
from hf_copt.engine.decoding.batch import Prefilled
from hf_copt.engine.model.hooks import has_inner_hooks
from hf_copt.engine.model.longrope import steady_limit
from hf_copt.engine.model.runner import ModelRunner
from hf_copt.engine.prefill.common_start import CommonStart
from hf_copt.engine.prefill.prefiller import DistinctPrompt, Prefiller
from hf_copt.engine.prefill.prompt_cache import CacheHandle


def prefill_once(
    request: Request, runner: ModelRunner, make_layer: LayerFactory, positions: Tensor, common: CommonStart | None
) -> Prefilled | None:
    """The state at the prompts' end, or `None` if one pass over the whole batch is the better or the only way.

    `common` carries what prompts share from one group of a call to the next, unless a `PromptCache` does.
    """
    alone = len(request.ids) == 1 and common is None
    if request.prompt_cache is None and (alone or has_inner_hooks(request.model)):
        return None
    if obstacle := more_than_tokens(request):
        if request.prompt_cache is not None:
            raise ValueError(f"`prompt_cache` cannot be combined with {obstacle}. Leave out one or the other.")
        return None
    longest = max(map(len, request.prompts))
    if not can_reuse(request, runner, longest):
        return None
    handle = request.prompt_cache and (common.visit(request) if common else request.prompt_cache._visit(request.model))
    if handle is None and has_inner_hooks(request.model):
        return None
    prefiller = Prefiller(request, runner, make_layer, keep=handle is not None)
    rows = zip(request.indices, request.prompts, strict=True)
    keys = [(variant_of(runner, row, prefiller.offload), tuple(tokens)) for row, tokens in rows]
    slots = {key: slot for slot, key in enumerate(dict.fromkeys(keys))}
    prompts = [DistinctPrompt(request.indices[keys.index(key)], *key) for key in slots]
    variants = [[p for p in prompts if p.variant == variant] for variant in dict.fromkeys(key[0] for key in keys)]
    if handle is not None:
        _look_up(request, runner, prefiller, handle, prompts)
    elif common is not None:
        for alike in variants:
            common.resume(prefiller, alike)
    _resume_states_if_repaid(prefiller, prompts)
    for alike in variants:
        prefiller.share_prefix(alike)
    del variants, alike
    if handle is None and len(prompts) == len(keys) and not any(prompt.num_cached_tokens for prompt in prompts):
        return None

    cache, logits = prefiller.advance({prompt: len(prompt.tokens) for prompt in prompts})
    if handle is not None:
        for prompt in prompts:
            handle.store(prompt.variant, prompt.tokens, prompt.pieces, prompt.snapshots)
    del prompts
    order, device = [slots[key] for key in keys], request.ids.device
    if len(slots) < len(keys):
        for layer in cache.stateful:
            layer.select(order)
    lengths = to_device([[len(tokens)] for tokens in request.prompts], device)
    mask = torch.arange(longest, device=device) >= longest - lengths
    following = lengths.expand(*positions.shape[:-2], -1, -1).clone()
    return Prefilled(cache, mask, following, logits.to(device, torch.float32)[order])


def can_reuse(request: Request, runner: ModelRunner, reach: int) -> bool:
    """Whether a prefix has the same keys and values whatever follows it, in passes of `reach` positions."""
    if runner.adapters.activated:
        cause = "Activated LoRA starts at a prompt's last invocation, which changes the keys of what came before"
    elif (limit := steady_limit(request.model)) is not None and reach >= limit:
        cause = "Beyond its trained positions, dynamic rotary scaling, unlike YaRN, gives each length other keys"
    else:
        return True
    if request.prompt_cache is not None:
        warnings.warn(f"{cause}, so this call does not use `prompt_cache`.", stacklevel=2)
    return False


def variant_of(runner: ModelRunner, row: int, offload: bool) -> Hashable:
    """Rows can share keys and values only if they agree in this."""
    return runner.adapters.names[row] if runner.adapters.names else None, runner.long_rotation, offload


def more_than_tokens(request: Request) -> str | None:
    """What makes the prompts more than their tokens."""
    mask = request.mask
    if request.extra_inputs:
        return f"`{min(request.extra_inputs)}`, which makes a prompt more than its tokens"
    if request.holds_prefix or mask.shape != request.ids.shape:
        return "a cache that already holds tokens, or a mask that is longer than `input_ids`"
    if request.synced:
        return "weights that are sharded over processes"
    counted = mask.cumsum(1) - 1
    if not bool(((request.model_inputs.get("position_ids", counted) == counted) | ~mask).all()):
        return "`position_ids` that do not count each prompt's tokens from 0"
    if bool((mask[:, 0] + (mask[:, 1:] & ~mask[:, :-1]).sum(1) > 1).any()):
        return "an `attention_mask` that has a gap inside a prompt"
    return None


def _look_up(
    request: Request, runner: ModelRunner, prefiller: Prefiller, handle: CacheHandle, prompts: list[DistinctPrompt]
) -> None:
    """Start `prompts` from what is cached. A recurrent state cannot be cropped, so also say where to save one."""
    for prompt in prompts:
        found = handle.find(prompt.variant, prompt.tokens[:-1])
        prompt.pieces, prompt.state = found.pieces, found.state
        prompt.num_cached_tokens = found.state_length if prefiller.recurrent else found.length
        if prefiller.recurrent:
            first_turn, header = turn_edges(request.vocabulary, prompt.tokens)
            # The chat's next turn goes on from the header. Other chats may share the system message, or what this one
            # has in common with an earlier one. A stepwise model would need a pass for each token after such a stop.
            stops, last = [min(header, len(prompt.tokens) - 1)], found.state_length
            for stop in sorted((first_turn, found.length)):
                if last + prefiller.min_saved <= stop < stops[0] and not runner.stepwise:
                    stops.append(last := stop)
            prompt.stops = stops


def _resume_states_if_repaid(prefiller: Prefiller, prompts: list[DistinctPrompt]) -> None:
    resumed = [prompt for prompt in prompts if prompt.state is not None]
    rests = [len(prompt.tokens) - prompt.num_cached_tokens for prompt in resumed]
    if resumed and not prefiller.repays(sum(prompt.num_cached_tokens for prompt in resumed), rests, free_passes=1):
        for prompt in resumed:
            prompt.num_cached_tokens, prompt.state = 0, None
