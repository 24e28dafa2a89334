"""The ordinary way to reach the prompts' end: one pass of the model as the caller has set it up."""

from typing import Any

import torch
from torch import Tensor

from hf_copt.engine.cache.build import DecodeCache, LayerFactory, build_cache, cache_rows
from hf_copt.engine.call.request import PER_TOKEN_EXTRAS, Request
from hf_copt.engine.compat import CACHE_NAMES, stock_prefill
from hf_copt.engine.decoding.batch import Prefilled
from hf_copt.engine.model.runner import ModelRunner
from hf_copt.engine.prefill.common_start import CommonStart
from hf_copt.engine.prefill.shared_prefix import prefill_once


def prefill(request: Request, runner: ModelRunner, make_layer: LayerFactory, common: CommonStart | None) -> Prefilled:
    model, ids, mask = request.model, request.ids, request.mask
    inputs = dict(request.model_inputs)
    if "token_type_ids" in inputs and model.config.get_text_config(decoder=True) is model.config:
        raise ValueError("`token_type_ids` is not supported for this model. Tokenise with return_token_type_ids=False.")
    inputs.setdefault("position_ids", (mask.cumsum(1) - 1).clamp_min(0))
    runner.long_rotation = runner.short_limit is not None and int(inputs["position_ids"].max()) >= runner.short_limit
    cache = build_cache(model, make_layer, request.cache, len(ids))
    if (start := prefill_once(request, runner, make_layer, inputs["position_ids"], common)) is not None:
        return start
    cached = cache.get_seq_length()
    if runner.long_rotation and 0 < cached <= (runner.short_limit or 0):
        if ids.shape != mask.shape:
            raise ValueError(
                f"The cache was filled under this model's short rotation, and the prompt passes {runner.short_limit} "
                "positions, where that changes. Pass the whole prompt as `input_ids`."
            )
        cache, cached = build_cache(model, make_layer), 0
    if cached and ids.shape[1] == mask.shape[1] <= cached:
        raise ValueError(
            f"The cache holds {cached} tokens and the prompt has {ids.shape[1]}. Pass a cache of a shorter prefix, "
            "since the prompt's last token must be run."
        )
    if ids.shape[1] < mask.shape[1] != cached + ids.shape[1]:
        raise ValueError(
            f"`attention_mask` has {mask.shape[1]} columns, but the cache holds {cached} tokens and `input_ids` "
            f"{ids.shape[1]}. Pass the whole prompt, or a mask as long as the two together."
        )
    positions = inputs["position_ids"]
    inputs["position_ids"] = positions.expand(*positions.shape[:-2], len(ids), -1)
    shared = cached > 0 and ids.shape == mask.shape and cache_rows(request.cache) == 1
    if shared and not bool((mask[:, :cached] == mask[:1, :cached]).all()):
        # One cached prefix serves rows of different lengths, so their padding goes behind it.
        ranks = torch.where(mask, 2 * (mask.cumsum(1) > cached), 1)
        ids, mask = _reorder(ids, mask, inputs, ranks)
    elif not bool(mask[:, -1].all()):
        ids, mask = _reorder(ids, mask, inputs, mask[:, cached:].int())
    if runner.adapters.activated and (mask is not request.mask or len(runner.adapters.offsets) != len(ids)):
        raise ValueError("Activated LoRA counts from each prompt's end. Pad on the left, and ask for one sequence.")
    if shared and not bool((ids[:, :cached] == ids[:1, :cached]).all() and mask[:, cached:].any(1).all()):
        raise ValueError(
            f"The cache holds one prefix of {cached} tokens, but not every prompt starts with it and goes on beyond "
            "it. Pass a cache of what they share."
        )
    if cached and cache.recurrent and not bool(mask[:, cached:].all()):
        raise ValueError(
            "Padding after a cached prefix would change this model's recurrent state. Pass the rows one at a time, "
            "or without the cache."
        )

    positions = inputs["position_ids"]
    inputs |= {runner.cache_key: cache, "attention_mask": mask.long(), "use_cache": True}
    if runner.adapters.names:
        runner.adapters.select(request.indices)
    output = stock_prefill(runner.prefill_model, ids, request.generation_config, inputs)
    if cache.get_seq_length() != mask.shape[1]:
        cache = _adopt_cache(request, output, make_layer)
    logits = output.logits[:, -1].to(mask.device, torch.float32, copy=True)
    return Prefilled(cache, mask, positions[..., -1:] + 1, logits)


def _adopt_cache(request: Request, output: Any, make_layer: LayerFactory) -> DecodeCache:
    """Copy the cache that the model filled instead of ours. Phi drops the one it is given when a prompt is long."""
    own = next((output[name] for name in CACHE_NAMES if name in output), None)
    if own is None or int(own.get_seq_length()) != request.mask.shape[1]:
        raise ValueError(
            f"{type(request.model).__name__} did not leave the whole prompt in its cache, so the reply would ignore "
            "it. Leave out `prefill_chunk_size` and any cache of your own, or use stock `generate` for this model."
        )
    return build_cache(request.model, make_layer, own, len(request.ids))


def _reorder(ids: Tensor, mask: Tensor, inputs: dict[str, Any], ranks: Tensor) -> tuple[Tensor, Tensor]:
    """Sort by `ranks` the last columns of everything that has one for each token, `inputs` in place."""
    order, count = ranks.argsort(dim=1, stable=True), ranks.shape[1]

    def reorder(tensor: Tensor) -> Tensor:
        tail = tensor[..., -count:]
        return torch.cat([tensor[..., :-count], tail.gather(-1, order.expand_as(tail))], -1)

    for name in PER_TOKEN_EXTRAS:
        if name in inputs:
            inputs[name] = reorder(inputs[name])
    if "inputs_embeds" in inputs:
        inputs["inputs_embeds"] = reorder(inputs["inputs_embeds"].permute(2, 0, 1)).permute(1, 2, 0)
    return reorder(ids), reorder(mask)
