"""From a step's logits to each row's choice, with one transfer to the host."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_copt.core.rows.choice import Choice
from hf_copt.core.rows.row import Row
from hf_copt.engine.decoding.constraints import Constraints, keep_only
from hf_copt.engine.decoding.processors import Processors
from hf_copt.engine.decoding.sampler import TOO_MANY_TIES, Sampler


class StepOutputs:
    """A tensor over the vocabulary for each token that a row has chosen."""

    def __init__(self) -> None:
        self._chosen_from: dict[tuple[int, bool, int], Tensor] = {}
        self.like = torch.empty(0)  # one row of a step's logits, for its width and device

    def keep(self, row: Row, values: Tensor) -> None:
        self._chosen_from[_place(row, len(row.raw))] = values

    def aligned(self, rows: list[Row], returned: list[list[int]]) -> tuple[Tensor, ...]:
        """A `(rows, vocabulary)` tensor for each column of the padded `returned` tokens.

        Markers that were put in, and padding, are certain: 0 for that token and -inf for all others.
        """
        columns = []
        for column, tokens in enumerate(zip(*returned, strict=True)):
            columns.append(self.like.new_full((len(rows), len(self.like)), -torch.inf))
            for row, token, values in zip(rows, tokens, columns[-1], strict=True):
                source = row.transcript.sources[column] if column < len(row.transcript.ids) else None
                if source is None or (kept := self._chosen_from.pop(_place(row, source), None)) is None:
                    values[token : token + 1] = 0.0
                    continue
                values.copy_(kept)
                if (chosen := row.raw[source]) != token:  # it is returned without its leading space
                    values[token], values[chosen] = kept[chosen], kept[token]
        return tuple(columns)


def _place(row: Row, index: int) -> tuple[int, bool, int]:
    """A name for `row.raw[index]`, which is the same in a hedge and in the row that takes its tokens over."""
    skipped = row.draft_steps if row.rejected and index >= row.draft_steps else 0
    return row.index, row.is_hedge or skipped > 0, index - skipped


@dataclass
class Chooser:
    """Processors, then constraints, then the sampler.

    Attributes:
        fallback: The end token, taken when every token that is allowed is one that the row vetoes.
        scores, logits: Where to keep each step's processed scores and raw logits, if anywhere.
        allowed_logits: With constraints, the last step's logits less the tokens that they ruled out.
    """

    processors: Processors
    constraints: Constraints | None
    sampler: Sampler
    fallback: int | None
    scores: StepOutputs | None = None
    logits: StepOutputs | None = None
    allowed_logits: Tensor | None = None

    def __call__(self, rows: list[Row], logits: Tensor) -> list[int]:
        """A token for each slot. That of a finished row, or of one with a forced token, means nothing."""
        self.allowed_logits = None if self.constraints is None else logits
        for outputs in filter(None, (self.logits, self.scores)):
            outputs.like = logits[0]
        choices = [row.next_choice() for row in rows]
        if not any(choice.is_open for choice in choices):
            return [0] * len(rows)
        scores = self.processors(rows, logits)
        if self.constraints is not None:
            free, scores = scores, self.constraints(rows, choices, scores)
            self.allowed_logits = logits.masked_fill(scores.isneginf() & ~free.isneginf(), -torch.inf)
        if restricted := {slot: choice.allowed for slot, choice in enumerate(choices) if choice.allowed}:
            scores = scores.clone()
            for slot, allowed in restricted.items():
                keep_only(scores[slot], allowed)
        self._keep_outputs(rows, choices, logits, scores)
        tokens: list[int] = self.sampler.draw(scores).tolist()
        for slot, (row, choice) in enumerate(zip(rows, choices, strict=True)):
            if choice.is_open and (tokens[slot] == TOO_MANY_TIES or choice.vetoes(tokens[slot])):
                uncut = None if choice.constrained else self.processors.uncut
                sources = [source[slot : slot + 1].clone() for source in (scores, uncut) if source is not None]
                tokens[slot] = self._choose_again(row, choice, sources, tokens[slot])
        return tokens

    def _choose_again(self, row: Row, choice: Choice, sources: list[Tensor], token: int) -> int:
        """Draw from the first of `sources` with a token left. Vetoes are too rare to pay for a mask at each step."""
        while token == TOO_MANY_TIES or choice.vetoes(token):
            if token != TOO_MANY_TIES:
                for scores in sources:
                    scores[0, token] = -torch.inf
            left = next((scores for scores in sources if bool(scores.isfinite().any())), None)
            if left is None:
                return token if self.fallback is None else self.fallback
            token = int(self.sampler.draw(left, narrow=False))
            if self.scores is not None:
                self.scores.keep(row, self.sampler.warp(left)[0].clone())
        return token

    def _keep_outputs(self, rows: list[Row], choices: list[Choice], logits: Tensor, scores: Tensor) -> None:
        for outputs in (self.logits, self.scores):
            if outputs is not None:
                kept = self.sampler.warp(scores) if outputs is self.scores else logits
                for row, choice, values in zip(rows, choices, kept, strict=True):
                    if choice.is_open:
                        outputs.keep(row, values.clone())
