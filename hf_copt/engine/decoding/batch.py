"""The tensors of the running batch, kept in step with its rows.

Every running row feeds one token at every step. So the last `n` columns are the last `n` tokens that each row has
fed, and index `i` of any draft or chunk in a raw stream is the same cache column.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_copt.core.rows.hedging import catch_up, fork, hedge_due
from hf_copt.core.rows.row import Row
from hf_copt.engine.cache.build import DecodeCache
from hf_copt.engine.cache.store import ALL_ROWS
from hf_copt.engine.compat import to_device
from hf_copt.engine.decoding.reencode import Reencoder
from hf_copt.engine.decoding.soft_inputs import SoftEmbedder, StepRecords
from hf_copt.engine.model.runner import ModelRunner
from hf_copt.engine.steps.plain import Step, Stepper


@dataclass
class Prefilled:
    """The state at the prompts' end, however it was reached.

    Attributes:
        mask: `(rows, columns)`, true where the cache holds a token. The last column is a token in every row.
        positions: `(rows, 1)`, or `(axes, rows, 1)`: the position of the next token.
        logits: `(rows, vocabulary)`, for the next token.
    """

    cache: DecodeCache
    mask: Tensor
    positions: Tensor
    logits: Tensor


class Batch:
    """The rows that are running, by slot, with their cache, mask, positions and records.

    Args:
        make_stepper: Gives what runs the steps on a cache.
        reencode: Fills a new cache once a row outgrows the model's short rotation, if one can.

    Attributes:
        tokens_a_pass: How many tokens' logits a replay may hold at once.
    """

    def __init__(
        self,
        runner: ModelRunner,
        rows: list[Row],
        start: Prefilled,
        make_stepper: Callable[[DecodeCache], Stepper],
        reencode: Reencoder | None,
    ) -> None:
        self.runner, self.rows, self._make_stepper, self._reencode = runner, list(rows), make_stepper, reencode
        self.stepper = make_stepper(start.cache)
        rules = rows[0].rules
        self.cache, self.mask, self.positions, self.logits = start.cache, start.mask, start.positions, start.logits
        self.steps = 0  # how many tokens each row has fed since the prompt
        self._erase, self._replays = rules.config.show_draft == "never", rules.replays and not self.stepper.pairs
        self._soft_logits = self.logits if self.stepper.pairs else None  # no span is scored on these first ones
        self._first_columns: list[int] = self.mask.int().argmax(1).tolist()
        self._hidden = [range(0)] * len(rows)  # what the mask hides of each raw stream
        self._prompt_gaps = bool((self.mask[:, :-1] & ~self.mask[:, 1:]).any())
        self._drafting = any(row.phase == "draft" for row in rows)
        self._prompt_logits = self.logits if any(row.thinks_from_prompt for row in rows) else None
        self.tokens_a_pass = max(1, runner.scratch_bytes // (4 * self.logits.shape[1]))
        self.records = None
        if self._drafting:
            embed = SoftEmbedder(runner) if rules.replays else None
            pending_bytes = runner.scratch_bytes // 2 if self._replays else 0
            self.records = StepRecords([row.index for row in rows], embed, "entropy" in rules.needs, pending_bytes)
            for layer in self.cache.stateful:
                layer.mark_prompt(self._erase)

    def record(self, tokens: Tensor, allowed_logits: Tensor | None) -> None:
        """Note the `(slots,)` tokens that were taken from the current logits, or those that a constraint allowed."""
        if self.records is not None:
            self.records.record(self.logits, tokens, self._soft_logits, allowed_logits)

    def start_hedges(self) -> None:
        """Give each row that is due a hedge, in a copy of its slot that goes back to the prompt."""
        if not self._drafting or not (due := [slot for slot, row in enumerate(self.rows) if hedge_due(row)]):
            return
        slots = [*range(len(self.rows)), *due]
        self._select(slots)
        self.logits = self.logits[slots]
        self._soft_logits = None if self._soft_logits is None else self._soft_logits[slots]
        for slot in range(len(slots) - len(due), len(slots)):
            self.rows[slot] = fork(self.rows[slot])
            self.mask[slot, self.mask.shape[1] - self.steps :] = False
            self._restart(slot)

    def settle_hedges(self) -> None:
        """A row whose draft was rejected takes over the slot of its hedge, and leaves its own to be dropped."""
        for slot, row in enumerate(self.rows):
            if (hedge := row.hedge) and catch_up(row) and not row.done:
                other = self.rows.index(hedge)
                self.rows[slot], self.rows[other], self._hidden[other] = hedge, row, row.hidden()

    def feed(self, tokens: Tensor) -> None:
        """Drop finished rows, apply what the others have decided, and feed them their `(slots,)` tokens."""
        tokens = self._drop_finished(tokens)
        if not self.stepper.fixed:
            self._free_unseen_columns()
        if self._reencode is not None and self._reencode.is_due(self.positions):
            self.cache = self._reencode(self.rows, self.mask, self.positions, self.steps)
            self.stepper.close()
            self.stepper = self._make_stepper(self.cache)
        running = [(slot, row) for slot, row in enumerate(self.rows) if not row.done]
        rejected = [slot for slot, row in running if row.just_rejected]
        self.mask = torch.cat([self.mask, self.mask.new_ones(len(self.rows), 1)], 1)
        remasked = self._show_or_hide(running, rejected)
        self._prepare_replays(running)

        soft = self.records.embeddings(self.steps, ALL_ROWS) if self.records and self.stepper.pairs else None
        logits = self.stepper(
            Step(self.rows, tokens[:, None], self.mask, self.positions, soft, remasked, self._sees_all(rejected))
        )
        logits = logits.to(self.mask.device, torch.float32)
        self.logits, self._soft_logits = logits[:, -1], None if soft is None else logits[:, 0]
        self.positions = self.positions + 1
        self.steps += 1

        for slot, row in enumerate(self.rows):
            if row.done:
                self.positions[..., slot, :] = 0  # an idle row must not run past the model's positions
        for slot in rejected:
            self._restart(slot)
        if self._drafting and not any(row.phase == "draft" for _, row in running):
            self._drafting, self._prompt_logits = False, None
            for layer in self.cache.stateful:
                layer.release_prompt()

    def _show_or_hide(self, running: list[tuple[int, Row]], rejected: list[int]) -> bool:
        """Apply rejections and the verdicts of chunks to the mask, and return whether that changed it."""
        raw_start = self.mask.shape[1] - 1 - self.steps
        for slot in rejected:
            for layer in self.cache.stateful:
                layer.hide(slot)
        changed = [(slot, row.hidden()) for slot, row in running if row.hidden() != self._hidden[slot]]
        for slot, hidden in changed:
            self.mask[slot, raw_start : raw_start + hidden.start] = True
            self.mask[slot, raw_start + hidden.start : raw_start + hidden.stop] = False
            self._hidden[slot] = hidden
        return bool(changed)

    def _sees_all(self, rejected: list[int]) -> bool:
        """Whether the mask hides nothing, known with no look at the device. An erased draft is left padding."""
        hides_draft = bool(rejected) if self._erase else any(self._hidden)
        return not (hides_draft or self._prompt_gaps or any(self._first_columns))

    def _prepare_replays(self, running: list[tuple[int, Row]]) -> None:
        anchors = {slot: row.span_start for slot, row in running if row.span_start is not None}
        oldest = min(anchors.values(), default=self.steps + 1)
        self.cache.lookback.columns = self.steps + 1 - oldest if self._replays else 0
        starting = [slot for slot, anchor in anchors.items() if anchor == self.steps]
        if self._replays and self.cache.recurrent and starting:
            slots = to_device(starting, self.mask.device)
            for layer in self.cache.stateful:
                layer.checkpoint(slots)
        if self.records is not None and any(row.scores_ahead for _, row in running):
            self.records.forget(min(oldest, self.steps))
        else:
            self.records = None

    def _restart(self, slot: int) -> None:
        """Go on from the prompt: the mask hides all that the slot has been fed since."""
        row = self.rows[slot]
        for layer in self.cache.stateful:
            if self._erase:
                layer.erase(slot, self.steps)
            else:
                layer.hide(slot)
        if self._erase:
            # The prompt moves to the last columns, and what was the draft becomes left padding.
            self.mask[slot] = self.mask[slot].roll(self.steps)
            self.positions[..., slot, :] -= self.steps
            self._first_columns[slot] += self.steps
        if self._prompt_logits is not None and row.thinks_from_prompt:
            self.logits[slot] = self._prompt_logits[row.index]

    def _drop_finished(self, tokens: Tensor) -> Tensor:
        running = [slot for slot, row in enumerate(self.rows) if not row.done]
        size = 1 << (len(running) - 1).bit_length() if self.stepper.fixed else len(running)
        if size >= len(self.rows):
            return tokens
        # The last rows fill the gaps, so that the others' keys and values stay where they are.
        spare = (slot for slot in running if slot >= size)
        slots = [next(spare, slot) if row.done else slot for slot, row in enumerate(self.rows[:size])]
        self._select(slots)
        return tokens[slots]

    def _select(self, slots: list[int]) -> None:
        self.stepper.select(slots)
        for layer in self.cache.stateful:
            layer.select(slots)
        if self.records is not None:
            self.records.select(slots)
        self.rows = [self.rows[slot] for slot in slots]
        self._first_columns = [self._first_columns[slot] for slot in slots]
        self._hidden = [self._hidden[slot] for slot in slots]
        self.mask, self.positions = self.mask[slots], self.positions[..., slots, :]

    def _free_unseen_columns(self) -> None:
        if count := min(self._first_columns):
            for layer in self.cache.stateful:
                layer.trim(count)
            self.mask = self.mask[:, count:]
            self._first_columns = [first - count for first in self._first_columns]
