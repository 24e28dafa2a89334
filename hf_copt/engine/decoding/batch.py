"""The tensors of the running batch, kept in step with its rows.

Every running row feeds one token at every step. So the last `n` columns are the last `n` tokens that each row has
fed, whenever it joined, and a prompt that joins is written into the last columns of its slot.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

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
        refills: Whether more rows may join.
        most_rows: Up to how many slots the batch may grow for hedges.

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
        refills: bool,
        most_rows: float,
    ) -> None:
        self.runner, self.rows, self._make_stepper, self._reencode = runner, list(rows), make_stepper, reencode
        self.stepper = make_stepper(start.cache)
        rules = rows[0].rules
        self.cache, self.mask, self.positions, self.logits = start.cache, start.mask, start.positions, start.logits
        self.refills, self._most_rows, self._steps = refills, most_rows, 0
        self._erase, self._replays = rules.config.show_draft == "never", rules.replays and not self.stepper.pairs
        self._soft_logits = self.logits if self.stepper.pairs else None  # no span is scored on these first ones
        self._first_columns: list[int] = self.mask.int().argmax(1).tolist()
        self._hidden = [range(0)] * len(rows)  # what the mask hides of each raw stream
        self._prompt_gaps = bool((self.mask[:, :-1] & ~self.mask[:, 1:]).any())
        self._drafting = refills or any(row.phase == "draft" for row in rows)  # now, or perhaps later
        self._prompt_logits: dict[int, Tensor] = {}  # by the index of a row that would think from them
        self.tokens_a_pass = max(1, runner.scratch_bytes // (4 * self.logits.shape[1]))
        self.records = None
        if self._drafting:
            embed = SoftEmbedder(runner) if rules.replays else None
            pending_bytes = runner.scratch_bytes // 2 if self._replays else 0
            self.records = StepRecords([row.index for row in rows], embed, "entropy" in rules.needs, pending_bytes)
            self._mark_prompts(rows, start)

    def admit(self, rows: list[Row], start: Prefilled) -> None:
        """Give `rows`, which `start` has prefilled, the slots of finished ones."""
        slots = [slot for slot, row in enumerate(self.rows) if row.done][: len(rows)]
        for row in (self.rows[slot] for slot in slots):
            self._prompt_logits.pop(row.index, None)
        self._mark_prompts(rows, start)
        for layer, other in zip(self.cache.stateful, start.cache.stateful, strict=True):
            layer.join(other, slots)
        width, own = max(self.mask.shape[1], start.mask.shape[1]), self.mask.shape[1]
        self._first_columns = [first + width - own for first in self._first_columns]
        self.mask = pad(self.mask, (width - own, 0))
        self.mask[slots] = pad(start.mask, (width - start.mask.shape[1], 0))
        self.positions[..., slots, :], self.logits[slots] = start.positions, start.logits
        for slot, row in zip(slots, rows, strict=True):
            self.rows[slot], self._hidden[slot], self._first_columns[slot] = row, range(0), width - len(row.prompt.ids)
        if self.records is not None:
            self.records.follow([row.index for row in self.rows])

    def record(self, tokens: Tensor, allowed_logits: Tensor | None) -> None:
        """Note the `(slots,)` tokens that were taken from the current logits, or those that a constraint allowed."""
        if self.records is not None and (self.stepper.pairs or any(row.scores_ahead for row in self.rows)):
            self.records.record(self.logits, tokens, self._soft_logits, allowed_logits)

    def start_hedges(self) -> None:
        """Give each row that is due a hedge, in a copy of its slot that goes back to the prompt."""
        if not self._drafting or len(self.rows) >= self._most_rows:
            return
        due = [slot for slot, row in enumerate(self.rows) if hedge_due(row)]
        if not (due := due[: int(min(len(due), self._most_rows - len(self.rows)))]):
            return
        slots = [*range(len(self.rows)), *due]
        self._select(slots)
        self.logits = self.logits[slots]
        self._soft_logits = None if self._soft_logits is None else self._soft_logits[slots]
        for slot in range(len(slots) - len(due), len(slots)):
            fed, self.rows[slot] = len(self.rows[slot].raw), fork(self.rows[slot])
            self.mask[slot, self.mask.shape[1] - fed :] = False
            self._restart(slot, fed)

    def settle_hedges(self) -> None:
        """A row whose draft was rejected takes over the slot of its hedge, and leaves its own to be dropped."""
        for slot, row in enumerate(self.rows):
            if (hedge := row.hedge) and catch_up(row) and not row.done:
                other = self.rows.index(hedge)
                self.rows[slot], self.rows[other], self._hidden[other] = hedge, row, row.hidden()

    def feed(self, tokens: Tensor, joining: int) -> None:
        """Feed the running rows their `(slots,)` tokens. Finished rows leave, but for `joining` slots."""
        tokens = self._drop_finished(tokens, joining)
        if self.refills or not self.stepper.fixed:
            self._free_unseen_columns()
        if self._reencode is not None and self._reencode.is_due(self.positions):
            self.cache = self._reencode(self.rows, self.mask, self.positions, self._steps)
            self.stepper.close()
            self.stepper = self._make_stepper(self.cache)
        running = [(slot, row) for slot, row in enumerate(self.rows) if not row.done]
        rejected = [slot for slot, row in running if row.just_rejected]
        self.mask = torch.cat([self.mask, self.mask.new_ones(len(self.rows), 1)], 1)
        remasked = self._show_or_hide(running, rejected)
        self._prepare_replays(running)

        soft = self.records.embeddings(1, ALL_ROWS) if self.records and self.stepper.pairs else None
        widths, sees_all = [self.mask.shape[1] - first for first in self._first_columns], self._sees_all(rejected)
        logits = self.stepper(
            Step(self.rows, tokens[:, None], self.mask, self.positions, soft, widths, remasked, sees_all)
        )
        logits = logits.to(self.mask.device, torch.float32)
        self.logits, self._soft_logits = logits[:, -1], None if soft is None else logits[:, 0]
        self.positions = self.positions + 1
        self._steps += 1

        for slot, row in enumerate(self.rows):
            if row.done:
                self.positions[..., slot, :] = 0  # an idle row must not run past the model's positions
        for slot in rejected:
            self._restart(slot, len(self.rows[slot].raw))
        if self._drafting and not (self.refills or any(row.phase == "draft" for _, row in running)):
            self._drafting, self._prompt_logits = False, {}
            for layer in self.cache.stateful:
                layer.release_prompt()

    def _mark_prompts(self, rows: list[Row], start: Prefilled) -> None:
        """Keep what going back to the prompts' end will need."""
        for layer in start.cache.stateful:
            layer.mark_prompt(self._erase)
        for row, logits in zip(rows, start.logits, strict=True):
            if row.thinks_from_prompt:
                self._prompt_logits[row.index] = logits.clone()

    def _show_or_hide(self, running: list[tuple[int, Row]], rejected: list[int]) -> bool:
        """Apply rejections and the verdicts of chunks to the mask, and return whether that changed it."""
        for slot in rejected:
            for layer in self.cache.stateful:
                layer.hide(slot)
        changed = [(slot, row.hidden()) for slot, row in running if row.hidden() != self._hidden[slot]]
        for slot, hidden in changed:
            raw_start = self.mask.shape[1] - len(self.rows[slot].raw)
            self.mask[slot, raw_start : raw_start + hidden.start] = True
            self.mask[slot, raw_start + hidden.start : raw_start + hidden.stop] = False
            self._hidden[slot] = hidden
        return bool(changed)

    def _sees_all(self, rejected: list[int]) -> bool:
        """Whether the mask hides nothing, known with no look at the device. An erased draft is left padding."""
        hides_draft = bool(rejected) if self._erase else any(self._hidden)
        return not (hides_draft or self._prompt_gaps or any(self._first_columns))

    def _prepare_replays(self, running: list[tuple[int, Row]]) -> None:
        spans = {slot: len(row.raw) - row.span_start for slot, row in running if row.span_start is not None}
        longest = max(spans.values(), default=0)
        self.cache.lookback.columns = longest if self._replays else 0
        starting = [slot for slot, length in spans.items() if length == 1]
        if self._replays and self.cache.recurrent and starting:
            slots = to_device(starting, self.mask.device)
            for layer in self.cache.stateful:
                layer.checkpoint(slots)
        if self.records is not None and (self.refills or any(row.scores_ahead for _, row in running)):
            self.records.keep_last(max(1, longest))
        else:
            self.records = None

    def _restart(self, slot: int, fed: int) -> None:
        """Go on from the prompt: the mask hides the `fed` tokens since."""
        for layer in self.cache.stateful:
            if self._erase:
                layer.erase(slot, fed)
            else:
                layer.hide(slot)
        if self._erase:
            # The prompt moves to the last columns, and what was the draft becomes left padding.
            self.mask[slot] = self.mask[slot].roll(fed)
            self.positions[..., slot, :] -= fed
            self._first_columns[slot] += fed
        if (logits := self._prompt_logits.get(self.rows[slot].index)) is not None:
            self.logits[slot] = logits

    def _drop_finished(self, tokens: Tensor, joining: int) -> Tensor:
        running = [slot for slot, row in enumerate(self.rows) if not row.done]
        needed = len(running) + joining
        size = 1 << (needed - 1).bit_length() if self.stepper.fixed else needed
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
        if count := min(first for first, row in zip(self._first_columns, self.rows, strict=True) if not row.done):
            for layer in self.cache.stateful:
                layer.trim(count)
            self.mask = self.mask[:, count:]
            self._first_columns = [first - count for first in self._first_columns]
