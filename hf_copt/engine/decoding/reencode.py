"""Fill a new cache with all that a batch has been fed, when a LongRoPE model changes to its long rotation."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from hf_copt.core.rows.row import Row
from hf_copt.engine.cache.build import DecodeCache
from hf_copt.engine.compat import to_device
from hf_copt.engine.model.runner import ModelRunner

PIECE_TOKENS = 1024


class Reencoder:
    """As in stock `generate`, the whole batch changes when its longest row does."""

    def __init__(self, runner: ModelRunner, new_cache: Callable[[], DecodeCache]) -> None:
        self._runner, self._new_cache = runner, new_cache

    def is_due(self, positions: Tensor) -> bool:
        runner = self._runner
        return (
            not runner.long_rotation and runner.short_limit is not None and int(positions.max()) >= runner.short_limit
        )

    def __call__(self, rows: list[Row], mask: Tensor, positions: Tensor, steps: int) -> DecodeCache:
        """A cache in which each of the last `steps` columns has seen a rejected draft only if it did the first time."""
        runner, cache, width = self._runner, self._new_cache(), mask.shape[1]
        runner.long_rotation, cache.lookback.columns = True, steps
        erases, raw_start = rows[0].rules.config.show_draft == "never", width - steps
        filled, tokens = mask.clone(), torch.zeros_like(mask, dtype=torch.long)
        hiding: dict[int, Row] = {}
        for slot, row in enumerate(rows):
            if row.done:
                continue
            past_draft = row.rejected and not row.just_rejected
            if past_draft and not erases:
                filled[slot, raw_start:] = True
                hiding[slot] = row
            fed = [*row.prompt.ids, *(row.context(-1) if past_draft and erases else row.raw[:-1])]
            tokens[slot, filled[slot]] = to_device(fed, mask.device)
        places = (positions - filled.flip(1).cumsum(1).flip(1)).clamp_min(0)

        edges = {*range(0, width, PIECE_TOKENS), width, max(0, raw_start)}
        for row in hiding.values():
            edges.update(raw_start + index for index in range(steps) if row.hidden(index) != row.hidden(index - 1))
        for first, stop in pairwise(sorted(edges)):
            seen = filled[:, :stop].clone()
            for slot, row in hiding.items():
                hidden = row.hidden(first - raw_start)
                seen[slot, raw_start + hidden.start : raw_start + hidden.stop] = False
            inputs = {"input_ids": tokens[:, first:stop], **runner.last_logits(1)}
            runner.forward([row.index for row in rows], cache, seen, places[..., first:stop], **inputs)
            if stop == raw_start:
                for layer in cache.stateful:
                    layer.mark_prompt(erases)
        return cache
