"""Draw tokens as transformers does, with its own warpers, but on the top-k candidates instead of the vocabulary."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers as tf
from torch import Tensor

# These look only at the scores, so they give the same result on any set of candidates that holds the top k.
WARPERS = (
    tf.TemperatureLogitsWarper,
    tf.TopKLogitsWarper,
    tf.TopPLogitsWarper,
    tf.MinPLogitsWarper,
    tf.TypicalLogitsWarper,
    tf.EpsilonLogitsWarper,
    tf.EtaLogitsWarper,
    tf.LogitNormalization,
)
CUTTING_WARPERS = (*WARPERS[1:-1], tf.TopHLogitsWarper)
# transformers keeps every token that ties with the k-th, which is common in half precision.
TIE_MARGIN = 32
TOO_MANY_TIES = -1


def split_warpers(processors: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The processors that need the histories or the whole vocabulary, and the plain warpers that follow them."""
    count = len(processors)
    while count and type(processors[count - 1]) in WARPERS:
        count -= 1
    return list(processors[:count]), list(processors[count:])


class Sampler:
    """Greedy choice, or a draw after `warpers`."""

    def __init__(self, warpers: Sequence[Any], do_sample: bool) -> None:
        self._warpers, self._do_sample = list(warpers), do_sample
        first = next((warper for warper in warpers if type(warper) is not tf.TemperatureLogitsWarper), None)
        drops = isinstance(first, tf.TopKLogitsWarper) and first.filter_value == -torch.inf
        self._top_k: int | None = first.top_k if first is not None and drops else None

    def warp(self, scores: Tensor) -> Tensor:
        for warper in self._warpers:
            scores = warper(None, scores)
        return scores

    def candidates(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        """Candidate ids, their warped scores, and for each row whether a tie reaches beyond them.

        `None` if there is no top-k to narrow the vocabulary by.
        """
        if self._top_k is None or self._top_k + TIE_MARGIN >= scores.shape[1]:
            return None
        best, ids = scores.topk(self._top_k + TIE_MARGIN)
        overflow = (best[:, -1] == best[:, self._top_k - 1]) & best[:, -1].isfinite()
        return ids, self.warp(best), overflow

    def draw(self, scores: Tensor, narrow: bool = True) -> Tensor:
        """One token for each row of `scores`, or `TOO_MANY_TIES` where it must be drawn again without `narrow`."""
        if not self._do_sample:
            return self.warp(scores).argmax(-1)
        if not narrow or (candidates := self.candidates(scores)) is None:
            return torch.multinomial(self.warp(scores).softmax(-1), 1)[:, 0]
        ids, warped, overflow = candidates
        return ids.gather(1, torch.multinomial(warped.softmax(-1), 1))[:, 0].masked_fill(overflow, TOO_MANY_TIES)
