"""One step of the batch, as the decode loop asks for it. The plain way is one forward pass on a growing cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from hf_copt.core.rows.row import Row
from hf_copt.engine.cache.build import DecodeCache
from hf_copt.engine.model.runner import ModelRunner


@dataclass(frozen=True)
class Step:
    """What is fed, by slot.

    Attributes:
        tokens: `(slots, 1)`.
        mask: `(slots, columns)`, with the new column.
        soft: `(slots, 1, hidden)`: the tokens' soft embeddings, if the stepper `pairs` and a score may still be due.
        widths: For each slot, how many of the last columns are not its padding.
        remasked: Whether a draft has been hidden or shown since the last step.
        sees_all: Whether `mask` is true throughout. No mask is passed then, since any rules out flash attention.
    """

    rows: Sequence[Row]
    tokens: Tensor
    mask: Tensor
    positions: Tensor
    soft: Tensor | None
    widths: Sequence[int]
    remasked: bool
    sees_all: bool


class Stepper:
    """Adds one column to `cache` at each call.

    Attributes:
        pairs: Whether a step feeds the soft embeddings too, so that no replay is needed.
        fixed: Whether a change of shape is costly. Finished rows then idle until the others fit a smaller power of two.
    """

    pairs = fixed = False

    def __init__(self, runner: ModelRunner, cache: DecodeCache) -> None:
        self._runner, self._cache = runner, cache

    def __call__(self, step: Step) -> Tensor:
        """`(slots, inputs, vocabulary)`: the logits after the soft embedding, if it was fed, and after the token."""
        indices, mask = [row.index for row in step.rows], None if step.sees_all else step.mask
        self._runner.context.widths = step.widths
        logits = self._runner.forward(indices, self._cache, mask, step.positions, input_ids=step.tokens)
        self._runner.context.widths = ()
        return logits

    def select(self, slots: Sequence[int]) -> None:
        """Keep these slots, in this order."""

    def expect(self, columns: int, longest_span: int) -> None:
        """Rows are joining that may come to fill so many columns, with spans of this length."""

    def close(self) -> None:
        """Neither this nor its cache will be used again."""
