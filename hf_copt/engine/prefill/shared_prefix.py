"""Read once the tokens with which all the prompts of a batch start."""

from itertools import takewhile

import torch
from torch import Tensor

from hf_copt.engine.cache.build import DecodeCache, build_cache
from hf_copt.engine.cache.layers import AttentionLayer
from hf_copt.engine.call.request import Request
from hf_copt.engine.model.runner import Runner

MIN_SAVED_TOKENS = 128  # fewer do not repay a second pass


def read_shared_prefix(
    request: Request, runner: Runner, cache: DecodeCache, ids: Tensor, mask: Tensor, positions: Tensor
) -> None:
    """Fill the first columns of the empty `cache`, if that pays. A padded row gets less of the prefix."""
    if cache.recurrent or runner.adapters.names or request.extra_inputs or request.synced or positions.ndim != 2:
        return
    # The last token is always left to run, for its logits.
    starts = zip(*(prompt[:-1] for prompt in request.prompts), strict=False)
    prefix = [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, starts)]
    length, counted = len(prefix), mask.cumsum(1) - 1
    if length * (len(ids) - 1) < MIN_SAVED_TOKENS or not bool((positions == counted)[mask].all()):
        return
    if not bool((mask[:, 1:] >= mask[:, :-1]).all()) or request.generation_config.prefill_chunk_size:
        return
    single = build_cache(request.model, AttentionLayer)
    single.lookback.columns = length
    tokens, places = ids.new_tensor([prefix]), torch.arange(length, device=ids.device)[None]
    runner.forward([0], single, mask.new_ones(1, length), places, input_ids=tokens, **runner.last_logits(1))
    columns = counted[:, :length].clamp_min(0)
    for layer, source in zip(cache.attention, single.attention, strict=True):
        if source.get_seq_length():
            keys, values = (store.read(0)[0] for store in source.stores)
            layer.load([part[:, columns.to(part.device)].transpose(0, 1) for part in (keys, values)], length)
