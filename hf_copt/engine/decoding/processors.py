"""Apply logits processors, each to the history that it should see."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from hf_copt.core.rows.row import Row
from hf_copt.engine.compat import left_padded, to_device
from hf_copt.engine.decoding.sampler import CUTTING_WARPERS, WARPERS

Processor = Callable[[Tensor, Tensor], Tensor]

_MINIMUMS = (tf.MinLengthLogitsProcessor, tf.MinNewTokensLengthLogitsProcessor)
# These read only the length of the history, which for them is the prompt's plus that of the returned tokens.
_BY_LENGTH = (
    *_MINIMUMS,
    tf.ForcedBOSTokenLogitsProcessor,
    tf.ForcedEOSTokenLogitsProcessor,
    tf.ExponentialDecayLengthPenalty,
    tf.SuppressTokensAtBeginLogitsProcessor,
)
_GRAMMAR_HINT = (
    "(A logits processor raised this when CopT went from its draft to thinking. If it keeps its place in a grammar, "
    "pass `constraint_factory=lambda: ...`, so that the draft and the answer each get a fresh one.)"
)


class UnpaddedPenalty(tf.RepetitionPenaltyLogitsProcessor):
    """Stands for the penalty that `repetition_penalty=` makes. It is shown histories without their padding."""


_ROW_BLIND = {
    *(*_BY_LENGTH, *WARPERS, *CUTTING_WARPERS, UnpaddedPenalty, tf.NoRepeatNGramLogitsProcessor),
    *(tf.SequenceBiasLogitsProcessor, tf.NoBadWordsLogitsProcessor, tf.SuppressTokensLogitsProcessor),
    *(tf.InfNanRemoveLogitsProcessor, tf.WatermarkLogitsProcessor),
}


def may_tell_rows_apart(processors: Sequence[Any]) -> bool:
    """Whether one of them may keep something for each row, by its place in the batch."""
    return any(type(processor) not in _ROW_BLIND for processor in processors)


class Histories:
    """Every row's prompt and raw stream without a rejected draft, left-padded. Finished rows go on with padding."""

    ids: Tensor

    def __init__(self, width: int, pad: int, device: torch.device) -> None:
        self._width, self._pad, self._device = width, pad, device
        self.restart()

    def restart(self) -> None:
        self._rows: list[Row] = []
        self._rejected: list[bool] = []

    def follow(self, rows: list[Row]) -> None:
        """Take the step that `rows` have just made, or start again if they are others, or one has lost its draft."""
        losses = (row.rejected and not (was or row.done) for row, was in zip(rows, self._rejected, strict=True))
        if rows != self._rows or any(losses):
            self._rows, self._rejected = rows, [row.rejected for row in rows]
            self._rebuild()
            return
        latest = [[self._pad if row.done else row.raw[-1]] for row in rows]
        self.ids = torch.cat([self.ids, to_device(latest, self._device)], 1)

    def unpadded(self) -> Tensor:
        """The histories with each row's first token in place of its padding, for what counts distinct tokens."""
        padding = torch.arange(self.ids.shape[1], device=self._device) < self._pads
        return torch.where(padding, self.ids.gather(1, self._pads), self.ids)

    def _rebuild(self) -> None:
        histories = [[*row.prompt.ids, *row.history] for row in self._rows]
        width = max(self._width + max(len(row.history) for row in self._rows), *map(len, histories))
        self.ids = torch.tensor([[self._pad] * (width - len(ids)) + ids for ids in histories], device=self._device)
        self._pads = torch.tensor([[width - len(ids)] for ids in histories], device=self._device)


class OwnAges:
    """Calls a processor of the caller's on rows that joined at different steps, once for each length of history.

    Such a processor may count a reply's tokens by the width of what it is shown, so no history is padded to another's.

    Args:
        prompts: All of the call's, left-padded, if they are known. The processor may then have something for each row
            by its index, so it is shown as many rows, of which only the running ones mean anything.
    """

    def __init__(self, prompts: Tensor | None, pad: int) -> None:
        self._prompts, self._pad = prompts, pad
        self._scores: Tensor | None = None

    def __call__(self, processor: Processor, rows: list[Row], scores: Tensor) -> Tensor:
        ages: dict[int, list[int]] = {}
        for slot, row in enumerate(rows):
            ages.setdefault(len(row.history), []).append(slot)
        for slots in ages.values():
            scores[slots] = self._of_one_age(processor, [rows[slot] for slot in slots], scores[slots])
        return scores

    def _of_one_age(self, processor: Processor, rows: list[Row], scores: Tensor) -> Tensor:
        if self._prompts is None:
            ids, _ = left_padded([[*row.prompt.ids, *row.history] for row in rows], self._pad, scores.device)
            return processor(ids, scores)
        if self._scores is None:
            self._scores = scores.new_zeros(len(self._prompts), scores.shape[1])
        indices, histories = [row.index for row in rows], self._prompts.new_tensor([row.history for row in rows])
        ids = torch.nn.functional.pad(self._prompts, (0, histories.shape[1]), value=self._pad)
        ids[indices, self._prompts.shape[1] :], self._scores[indices] = histories, scores
        return processor(ids, self._scores)[indices]


class Processors:
    """A call's logits processors. They get as many rows at every step, since some are bound to that number.

    While hedges run, they get them a second time, with each hedge in its row's place.

    Args:
        rows: The rows that they are shown at first. Any other takes the place of a finished one.
        width: That of the prompts from which the processors were made.
        own_ages: Calls those of the caller's, if rows join late.
    """

    def __init__(
        self,
        processors: Sequence[Any],
        rows: list[Row],
        width: int,
        pad: int,
        device: torch.device,
        own_ages: OwnAges | None,
    ) -> None:
        self._rows, self._size, self._width = list(rows), len(rows), width
        self._places = {row.index: place for place, row in enumerate(rows)}
        self._processors, self._own_ages = processors, own_ages
        # The last step's scores before any warper among the processors cut their tail off.
        self.uncut: Tensor | None = None
        self._reads_ids = any(type(processor) not in _BY_LENGTH for processor in processors)
        self._histories, self._hedges = (Histories(width, pad, device) for _ in range(2))

    def admit(self, rows: list[Row]) -> None:
        """Call this when `rows` are about to take their first step."""
        free = (place for place, row in enumerate(self._rows) if row.done)
        for row in rows:
            self._places[row.index] = place = next(free)
            del self._places[self._rows[place].index]
            self._rows[place] = row
        self._histories.restart()

    def advance(self) -> None:
        """Call this once before each step."""
        if self._reads_ids:
            self._histories.follow(self._rows)
            if any(row.hedge for row in self._rows):
                self._hedges.follow([row.hedge or row for row in self._rows])

    def __call__(self, running: list[Row], logits: Tensor) -> Tensor:
        """The processed scores of the `running` rows. `logits` is left as it is."""
        if not self._processors:
            return logits
        if not any(row.is_hedge or row.done for row in running):
            scores, self.uncut = self._apply(running, logits, self._histories)
            return scores
        scores, uncut = logits.clone(), logits.clone()
        for is_hedge, histories in ((False, self._histories), (True, self._hedges)):
            if slots := [slot for slot, row in enumerate(running) if row.is_hedge == is_hedge and not row.done]:
                scores[slots], before_cut = self._apply([running[slot] for slot in slots], logits[slots], histories)
                uncut[slots] = scores[slots] if before_cut is None else before_cut
        self.uncut = uncut
        return scores

    def _apply(self, running: list[Row], logits: Tensor, histories: Histories) -> tuple[Tensor, Tensor | None]:
        """The scores of rows whose indices differ, and those before any cut."""
        indices = to_device([self._places[row.index] for row in running], logits.device)
        scores, uncut = logits.new_zeros(self._size, logits.shape[1]).index_copy_(0, indices, logits), None
        for processor in self._processors:
            if uncut is None and type(processor) in CUTTING_WARPERS:
                uncut = scores.index_select(0, indices)
            if type(processor) in _BY_LENGTH:
                scores = self._by_length(processor, running, scores)
            elif self._own_ages is not None and may_tell_rows_apart([processor]):
                scores[indices] = self._own_ages(partial(self._by_history, processor), running, scores[indices])
            else:
                ids = histories.unpadded() if type(processor) is UnpaddedPenalty else histories.ids
                scores = self._by_history(processor, ids, scores)
        return scores.index_select(0, indices), uncut

    def _by_history(self, processor: Processor, ids: Tensor, scores: Tensor) -> Tensor:
        try:
            return processor(ids, scores)
        except Exception as error:
            # The error keeps its class, since callers may catch it.
            if any(row.rejected or row.hedge for row in self._rows) and all(isinstance(a, str) for a in error.args):
                error.args = (" ".join([*error.args[:1], _GRAMMAR_HINT]), *error.args[1:])
            raise

    def _by_length(self, processor: Any, running: list[Row], scores: Tensor) -> Tensor:
        groups: dict[int, list[int]] = {}
        for row in running:
            choice, place = row.next_choice(), self._places[row.index]
            if type(processor) is tf.SuppressTokensAtBeginLogitsProcessor:
                # What a caller sees begin is the text of a draft or an answer, after the markers.
                if choice.at_first_word and not choice.allowed:
                    groups.setdefault(processor.begin_index - self._width, []).append(place)
            elif not (choice.end_only_closes and type(processor) in _MINIMUMS):
                groups.setdefault(choice.returned_length, []).append(place)
        for length, indices in groups.items():
            shape = scores.new_zeros((), dtype=torch.long).expand(len(indices), self._width + length)
            if len(indices) == self._size:
                return processor(shape, scores)  # type: ignore[no-any-return]
            scores[indices] = processor(shape, scores[indices])
        return scores
