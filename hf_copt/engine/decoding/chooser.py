"""From a step's logits to each row's choice, with one transfer to the host."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_copt.core.rows.row import Row
from hf_copt.engine.decoding.processors import Constraints, Processors, keep_only
from hf_copt.engine.decoding.sampler import TOO_MANY_TIES, Sampler


@dataclass
class Chooser:
    """Processors, then constraints, then the sampler.

    Attributes:
        fallback: The end token, taken when every token that is allowed is one that the row vetoes.
        scores, logits: If not `None`, each step's processed scores and raw logits are added, for all `size` rows.
    """

    processors: Processors
    constraints: Constraints | None
    sampler: Sampler
    fallback: int | None
    size: int
    scores: list[Tensor] | None = None
    logits: list[Tensor] | None = None

    def __call__(self, rows: list[Row], logits: Tensor) -> list[int]:
        """A token for each slot. That of a finished row, or of one with a forced token, means nothing."""
        if all(row.done or row.forced for row in rows):
            return [0] * len(rows)
        scores = self.processors(rows, logits)
        if self.constraints is not None:
            scores = self.constraints(rows, scores)
        if restricted := {slot: allowed for slot, row in enumerate(rows) if (allowed := row.allowed)}:
            scores = scores.clone()
            for slot, allowed in restricted.items():
                keep_only(scores[slot], allowed)
        self._keep_outputs(rows, logits, scores)
        choices: list[int] = self.sampler.draw(scores).tolist()
        for slot, row in enumerate(rows):
            if not (row.done or row.forced) and (choices[slot] == TOO_MANY_TIES or row.vetoes(choices[slot])):
                uncut = None if self.constraints is not None and row.constrained else self.processors.uncut
                sources = [source[slot : slot + 1].clone() for source in (scores, uncut) if source is not None]
                choices[slot] = self._choose_again(row, sources, choices[slot])
        return choices

    def _choose_again(self, row: Row, sources: list[Tensor], token: int) -> int:
        """Draw from the first of `sources` with a token left. Vetoes are too rare to pay for a mask at each step."""
        while token == TOO_MANY_TIES or row.vetoes(token):
            for scores in sources if token != TOO_MANY_TIES else ():
                scores[0, token] = -torch.inf
            left = next((scores for scores in sources if bool(scores.isfinite().any())), None)
            if left is None:
                return token if self.fallback is None else self.fallback
            token = int(self.sampler.draw(left, narrow=False))
        return token

    def _keep_outputs(self, rows: list[Row], logits: Tensor, scores: Tensor) -> None:
        for kept, tensor in ((self.logits, logits), (self.scores, scores)):
            if kept is not None:
                kept.append(tensor.new_zeros(self.size, tensor.shape[1]))
                kept[-1][[row.index for row in rows]] = self.sampler.warp(tensor) if kept is self.scores else tensor
