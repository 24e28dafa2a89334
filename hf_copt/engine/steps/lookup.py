"""Steps of one row that feed guessed tokens behind the chosen one, so that a right guess needs no pass of its own.

The loop still chooses every token from the model's own logits. A guess decides only whether those are already there,
so greedy tokens, scores and the distribution of samples are those of plain steps. It pauses while a hedge runs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_copt.core.rows.ngrams import NgramProposer
from hf_copt.core.rows.row import Row
from hf_copt.engine.cache.build import DecodeCache
from hf_copt.engine.cache.layers import AttentionLookahead
from hf_copt.engine.cache.store import ALL_ROWS
from hf_copt.engine.compat import to_device
from hf_copt.engine.model.longrope import steady_limit
from hf_copt.engine.model.runner import ModelRunner
from hf_copt.engine.steps.plain import Step, Stepper


class LookupStepper(Stepper):
    """Guesses up to `count` tokens a pass. Their keys and values join the cache only as the guesses come true."""

    def __init__(self, runner: ModelRunner, cache: DecodeCache, proposer: NgramProposer, count: int) -> None:
        super().__init__(runner, cache)
        self._proposer, self._count, self._steady_limit = proposer, count, steady_limit(runner.model)
        self._fed: list[int] = []  # the last pass's tokens
        self._used = self._known = 0  # how many of those have been used, and how many of the row's the proposer has
        self._logits = torch.empty(0)
        self._views: list[AttentionLookahead] = []

    def __call__(self, step: Step) -> Tensor:
        if len(step.rows) > 1:
            return super().__call__(step)
        (row,) = step.rows
        for token in row.raw[self._known :]:
            self._proposer.add(token)
        token, self._known = row.raw[-1], len(row.raw)
        if step.remasked or self._fed[self._used : self._used + 1] != [token]:
            self._fed, self._used = [token, *self._guesses(row, step.positions)], 0
            if len(self._fed) == 1:
                self._fed = []
                return super().__call__(step)
            self._look_ahead(step)
        for view in self._views:
            view.keep(self._used)
        self._used += 1
        return self._logits[:, self._used - 1 : self._used]

    def select(self, slots: Sequence[int]) -> None:
        self._fed = []

    def _guesses(self, row: Row, positions: Tensor) -> list[int]:
        if row.just_rejected:  # what follows sees another context
            return []
        room = row.positions_left - 1
        # A guess must not change the rotation of the tokens before it.
        limit = self._steady_limit if self._runner.long_rotation else self._runner.short_limit or self._steady_limit
        if limit is not None:
            room = min(room, limit - int(positions.max()) - 1)
        return (row.next_choice().forced or self._proposer.propose(self._count))[: max(0, room)]

    def _look_ahead(self, step: Step) -> None:
        device, length = step.mask.device, len(self._fed)
        view = self._cache.derive(lambda layer: layer.lookahead_view(ALL_ROWS))
        self._views = [layer for layer in view.layers if isinstance(layer, AttentionLookahead)]
        mask = torch.cat([step.mask, step.mask.new_ones(1, length - 1)], 1)
        positions = step.positions + torch.arange(length, device=device)
        ids = to_device([self._fed], device)
        self._logits = self._runner.forward([step.rows[0].index], view, mask, positions, input_ids=ids)
