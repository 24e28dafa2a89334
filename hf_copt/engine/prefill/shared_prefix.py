"""Read once what prompts have in common: with each other, and with those in a `PromptCache`."""

import warnings
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hf_copt.core.formats.headers import turn_edges
from hf_copt.engine.cache.build import LayerFactory, offloads, stock_layers
from hf_copt.engine.cache.kinds import layer_kind
from hf_copt.engine.call.request import Request
from hf_copt.engine.compat import to_device
from hf_copt.engine.decoding.batch import Prefilled
from hf_copt.engine.model.hooks import has_inner_hooks
from hf_copt.engine.model.longrope import steady_limit
from hf_copt.engine.model.runner import Runner
from hf_copt.engine.prefill.plan import Limits, Prompt, cost, plan_passes
from hf_copt.engine.prefill.prefix_tree import Found
from hf_copt.engine.prefill.prompt_cache import Visit
from hf_copt.engine.prefill.reader import Reader, Reading

# How many tokens must be saved to repay one more pass.
MIN_SAVED_TOKENS = {"cpu": 128}
MIN_ACCELERATOR_SAVED_TOKENS = 1024
# Passes before the last have a mask of queries by keys, so they go in pieces.
PIECE_TOKENS = {"cpu": 1024}
ACCELERATOR_PIECE_TOKENS = 4096


def prefill_once(request: Request, runner: Runner, make_layer: LayerFactory, positions: Tensor) -> Prefilled | None:
    """The state at the prompts' end, or `None` if one pass over the whole batch is the better or the only way."""
    if request.prompt_cache is None and (len(request.ids) == 1 or has_inner_hooks(request.model)):
        return None
    if obstacle := _obstacle(request, positions):
        if request.prompt_cache is not None:
            raise ValueError(f"`prompt_cache` cannot be combined with {obstacle}. Leave out one or the other.")
        return None
    longest = max(map(len, request.prompts))
    visit = visit_cache(request, longest)
    if visit is None and _rotation_follows_length(request.model, longest):
        return None

    limits, offload = _limits(request, runner), offloads(request.cache, request.cache_implementation)
    keys = [(variant_of(runner, row, offload), tuple(tokens)) for row, tokens in enumerate(request.prompts)]
    slots = {key: slot for slot, key in enumerate(dict.fromkeys(keys))}
    prompts, readings = [Prompt(*key) for key in slots], [Reading(keys.index(key), key[1]) for key in slots]
    if visit is not None:
        for slot, prompt in enumerate(prompts):
            found = visit.find(prompt.variant, prompt.tokens[:-1])
            readings[slot].pieces, readings[slot].state = found.pieces, found.state
            prompts[slot] = _resumed(request, prompt, found, limits)
    if any(prompt.held for prompt in prompts):
        # Only a pass from the first token can do without a mask, and a long prompt may share just a header.
        limits = replace(limits, last_piece=limits.piece)
    passes = plan_passes(prompts, limits)
    shares = len(prompts) < len(keys) or any(step.heirs for step in passes)
    if visit is None and not (shares and cost(passes, limits) < request.ids.numel() + limits.pass_tokens):
        return None

    device = request.ids.device
    cache, logits = Reader(runner, make_layer, device, visit is not None, offload).read(readings, passes)
    if visit is not None:
        for prompt, reading in zip(prompts, readings, strict=True):
            visit.store(prompt.variant, prompt.tokens, reading.pieces, reading.snapshots)
    del readings
    order = [slots[key] for key in keys]
    for layer in cache.stateful if len(prompts) < len(keys) else ():
        layer.select(order)
    lengths = to_device([[len(tokens)] for tokens in request.prompts], device)
    mask = torch.arange(longest, device=device) >= longest - lengths
    following = lengths.expand(*positions.shape[:-2], -1, -1).clone()
    return Prefilled(cache, mask, following, logits.to(device, torch.float32)[order])


def visit_cache(request: Request, reach: int) -> Visit | None:
    """The call's way into its `prompt_cache`, if it has one that can serve passes of `reach` positions."""
    if request.prompt_cache is None:
        return None
    visit: Visit = request.prompt_cache._visit(request.model)
    if not _rotation_follows_length(request.model, reach):
        return visit
    warnings.warn(
        "Beyond its trained positions, dynamic rotary scaling gives every length of prompt other keys, so this one "
        "is read without `prompt_cache`. Shorten it, or use a fixed scaling such as YaRN.",
        stacklevel=2,
    )
    return None


def variant_of(runner: Runner, row: int, offload: bool) -> Hashable:
    """Rows can share keys and values only if they agree in this."""
    return runner.adapters.names[row] if runner.adapters.names else None, runner.long_rotation, offload


def _obstacle(request: Request, positions: Tensor) -> str | None:
    """What makes the prompts more than their tokens."""
    mask = request.mask
    if request.extra_inputs:
        return f"`{min(request.extra_inputs)}`, since it tells prompts apart by their tokens alone"
    if request.holds_prefix or mask.shape != request.ids.shape:
        return "a cache that already holds tokens, or a mask that is longer than `input_ids`"
    if request.synced:
        return "weights that are sharded over processes"
    if not bool(((positions == mask.cumsum(1) - 1) | ~mask).all()):
        return "`position_ids` that do not count each prompt's tokens from 0"
    if bool((mask[:, 0] + (mask[:, 1:] & ~mask[:, :-1]).sum(1) > 1).any()):
        return "an `attention_mask` that has a gap inside a prompt"
    return None


def _rotation_follows_length(model: Any, length: int) -> bool:
    return (limit := steady_limit(model)) is not None and length >= limit


def _limits(request: Request, runner: Runner) -> Limits:
    device, whole = request.model.device.type, request.ids.shape[1]
    chunk = request.generation_config.prefill_chunk_size
    return Limits(
        pass_tokens=MIN_SAVED_TOKENS.get(device, MIN_ACCELERATOR_SAVED_TOKENS),
        piece=chunk or (whole if runner.stepwise else PIECE_TOKENS.get(device, ACCELERATOR_PIECE_TOKENS)),
        last_piece=chunk or whole,
        recurrent=any(layer_kind(layer) == "recurrent" for layer in stock_layers(request.model)),
        stepwise=runner.stepwise,
    )


def _resumed(request: Request, prompt: Prompt, found: Found, limits: Limits) -> Prompt:
    """Say how much of `prompt` is held. A recurrent state cannot be cropped, so also say where it will be of use."""
    if not limits.recurrent:
        return replace(prompt, held=found.length)
    first_turn, header = turn_edges(request.vocabulary, prompt.tokens)
    # The next turn of this chat goes on from the header. Other chats may share the system message, or whatever this
    # prompt has in common with an earlier one. A stepwise model would need a pass for each token after such a stop.
    stops, last = [min(header, len(prompt.tokens) - 1)], found.state_length
    for stop in () if limits.stepwise else sorted((first_turn, found.length)):
        if last + limits.pass_tokens <= stop < stops[0]:
            stops.append(last := stop)
    return replace(prompt, held=found.state_length, stops=stops)
