"""Apply logits processors and constraints, each to the history that it should see."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from hf_copt.core.rows.row import Row
from hf_copt.engine.compat import to_device
from hf_copt.engine.decoding.sampler import CUTTING_WARPERS

_MINIMUMS = (tf.MinLengthLogitsProcessor, tf.MinNewTokensLengthLogitsProcessor)
# These read only the length of the history, which for them is the prompt's plus that of the returned tokens.
_BY_LENGTH = (
    *_MINIMUMS,
    tf.ForcedBOSTokenLogitsProcessor,
    tf.ForcedEOSTokenLogitsProcessor,
    tf.ExponentialDecayLengthPenalty,
    tf.SuppressTokensAtBeginLogitsProcessor,
)


class UnpaddedPenalty(tf.RepetitionPenaltyLogitsProcessor):
    """Stands for the penalty that `repetition_penalty=` makes. It is shown histories without their padding."""


class Histories:
    """Every row's prompt and raw stream without a rejected draft, left-padded. Finished rows go on with padding."""

    ids: Tensor

    def __init__(self, rows: list[Row], prompts: list[list[int]], width: int, pad: int, device: torch.device) -> None:
        self._rows, self._prompts, self._width, self._pad, self._device = rows, prompts, width, pad, device
        self._rebuild()

    def advance(self) -> None:
        """Follow the step that the rows have just taken."""
        if any(row.just_rejected and not row.done for row in self._rows):
            self._rebuild()
            return
        latest = [[self._pad if row.done else row.raw[-1]] for row in self._rows]
        self.ids = torch.cat([self.ids, to_device(latest, self._device)], 1)

    def unpadded(self) -> Tensor:
        """The histories with each row's first token in place of its padding, for what counts distinct tokens."""
        padding = torch.arange(self.ids.shape[1], device=self._device) < self._pads
        return torch.where(padding, self.ids.gather(1, self._pads), self.ids)

    def _rebuild(self) -> None:
        histories = [prompt + row.history for prompt, row in zip(self._prompts, self._rows, strict=True)]
        width = self._width + max(len(row.history) for row in self._rows)
        self.ids = torch.tensor([[self._pad] * (width - len(ids)) + ids for ids in histories], device=self._device)
        self._pads = torch.tensor([[width - len(ids)] for ids in histories], device=self._device)


class Processors:
    """A call's logits processors. They get the whole batch at every step, since some are bound to its size."""

    def __init__(
        self, processors: Sequence[Any], rows: list[Row], ids: Tensor, prompts: list[list[int]], pad: int
    ) -> None:
        self._size, self._width = len(rows), ids.shape[1]
        self._processors = processors
        # The last step's scores before any warper among the processors cut their tail off.
        self.uncut: Tensor | None = None
        self._histories = None
        if any(type(processor) not in _BY_LENGTH for processor in processors):
            self._histories = Histories(rows, prompts, self._width, pad, ids.device)

    def advance(self) -> None:
        if self._histories is not None:
            self._histories.advance()

    def __call__(self, running: list[Row], logits: Tensor) -> Tensor:
        """The processed scores of the `running` rows. `logits` is left as it is."""
        if not self._processors:
            return logits
        indices = to_device([row.index for row in running], logits.device)
        scores = logits.new_zeros(self._size, logits.shape[1]).index_copy_(0, indices, logits)
        self.uncut = None
        for processor in self._processors:
            if self.uncut is None and type(processor) in CUTTING_WARPERS:
                self.uncut = scores.index_select(0, indices)
            if self._histories is None or type(processor) in _BY_LENGTH:
                scores = self._by_length(processor, running, scores)
            else:
                scores = processor(
                    self._histories.unpadded() if type(processor) is UnpaddedPenalty else self._histories.ids, scores
                )
        return scores.index_select(0, indices)

    def _by_length(self, processor: Any, running: list[Row], scores: Tensor) -> Tensor:
        groups: dict[int, list[int]] = {}
        for row in running:
            # An end token in thinking only closes it, so no minimum length has a reason to forbid one.
            closes_thinking = row.phase == "thinking" and row.rules.config.ensure_answer
            if type(processor) is tf.SuppressTokensAtBeginLogitsProcessor:
                # What a caller sees begin is the text of a draft or an answer, after the markers.
                if row.at_first_word and not row.allowed:
                    groups.setdefault(processor.begin_index - self._width, []).append(row.index)
            elif not (closes_thinking and type(processor) in _MINIMUMS):
                groups.setdefault(row.returned_length, []).append(row.index)
        for length, indices in groups.items():
            shape = scores.new_zeros((), dtype=torch.long).expand(len(indices), self._width + length)
            if len(indices) == self._size:
                return processor(shape, scores)  # type: ignore[no-any-return]
            scores[indices] = processor(shape, scores[indices])
        return scores


class Constraints:
    """Constraints on the draft and the answer. Each sees one row's prompt and that text alone."""

    def __init__(
        self,
        prompts: Tensor,
        sequences_per_prompt: int,
        allowed_tokens: Callable[[int, Tensor], Sequence[int]] | None,
        factory: Callable[[], Callable[[Tensor, Tensor], Tensor]] | None,
    ) -> None:
        self._prompts, self._per_prompt = prompts, sequences_per_prompt
        self._allowed_tokens, self._factory = allowed_tokens, factory
        self._grammars: dict[int, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {}

    def __call__(self, running: list[Row], scores: Tensor) -> Tensor:
        scores = scores.clone()
        for slot, row in enumerate(running):
            if row.done or not row.constrained:
                continue
            seen = torch.cat([self._prompts[row.index], self._prompts.new_tensor(row.text)])
            if self._allowed_tokens is not None:
                allowed = list(self._allowed_tokens(row.index // self._per_prompt, seen))
                if not allowed:
                    raise ValueError(
                        f"`prefix_allowed_tokens_fn` allows no token for row {row.index}. Allow an end token at least."
                    )
                keep_only(scores[slot], allowed)
            if self._factory is not None:
                if self._grammars.get(row.index, ("",))[0] != row.phase:
                    self._grammars[row.index] = row.phase, self._factory()
                scores[slot] = self._grammars[row.index][1](seen[None], scores[slot][None])[0]
        return scores


def keep_only(scores: Tensor, allowed: list[int]) -> None:
    """Rule out all other tokens in one row's `scores`. If processors ruled out these too, they come back."""
    kept = scores[allowed]
    scores.fill_(-torch.inf)
    scores[allowed] = torch.where(kept.isneginf().all(), 0.0, kept)
