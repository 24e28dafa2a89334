"""The tensors of the running batch, kept in step with its rows.

Every running row feeds one token at every step. So index `i` of any row's raw stream is the same cache column, and
the last `n` columns are the last `n` tokens that each row has fed.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_copt.core.rows.row import Row
from hf_copt.engine.cache.build import DecodeCache
from hf_copt.engine.cache.store import ALL_ROWS, as_index
from hf_copt.engine.compat import to_device
from hf_copt.engine.decoding.reencode import Reencoder
from hf_copt.engine.decoding.soft_inputs import SoftEmbedder, Tape
from hf_copt.engine.model.runner import Runner
from hf_copt.engine.steps.plain import Span, Step, Stepper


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
    """The rows that are running, by slot, with their cache, mask, positions and tape.

    Args:
        make_stepper: Gives what runs the steps on a cache.
        reencode: Fills a new cache once a row outgrows the model's short rotation, if one can.

    Attributes:
        tokens_a_pass: How many tokens' logits a replay may hold at once.
        carried: By slot, the `(length, vocabulary)` logits of a replay that the last step has made.
    """

    def __init__(
        self,
        runner: Runner,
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
        self._showing = [False] * len(rows)
        self._drafting = any(row.phase == "draft" for row in rows)
        self._prompt_logits = self.logits if any(row.thinks_from_prompt for row in rows) else None
        self.tokens_a_pass = max(1, runner.scratch_bytes // (4 * self.logits.shape[1]))
        self.carried: dict[int, Tensor] = {}
        self.tape = None
        if self._drafting:
            embed = SoftEmbedder(runner) if rules.replays else None
            pending_bytes = runner.scratch_bytes // 2 if self._replays else 0
            self.tape = Tape([row.index for row in rows], embed, "entropy" in rules.needs, pending_bytes)
        for layer in self.cache.stateful if self._drafting else ():
            layer.mark_prompt(self._erase)

    def record(self, tokens: Tensor) -> None:
        """Note the `(slots,)` tokens that were taken from the current logits."""
        if self.tape is not None:
            self.tape.record(self.logits, tokens, self._soft_logits)

    def feed(self, tokens: Tensor) -> None:
        """Drop finished rows, apply what the others have decided, and feed them their `(slots,)` tokens."""
        tokens, self.carried = self._drop_finished(tokens), {}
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

        soft = self.tape.embeddings(self.steps, ALL_ROWS) if self.tape and self.stepper.pairs else None
        spans = self._ending_spans(self.tape, running) if self.tape and self.stepper.carries else []
        logits = self.stepper(Step(self.rows, tokens[:, None], self.mask, self.positions, soft, remasked, spans))
        self.carried = {slot: span.logits[at] for span in spans for at, slot in enumerate(span.slots)}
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
            self.mask[slot, raw_start:] = False
            for layer in self.cache.stateful:
                layer.hide(slot)
        switched = [(slot, row) for slot, row in running if row.state.visible != self._showing[slot]]
        for slot, row in switched:
            # The ending token is never shown again.
            self.mask[slot, raw_start : raw_start + row.draft_steps - 1] = self._showing[slot] = row.state.visible
        return bool(rejected or switched)

    def _prepare_replays(self, running: list[tuple[int, Row]]) -> None:
        anchors = {slot: row.state.anchor for slot, row in running if row.state.anchor is not None}
        oldest = min(anchors.values(), default=self.steps + 1)
        self.cache.lookback.columns = self.steps + 1 - oldest if self._replays else 0
        starting = [slot for slot, anchor in anchors.items() if anchor == self.steps]
        if self._replays and self.cache.recurrent and starting:
            slots = to_device(starting, self.mask.device)
            for layer in self.cache.stateful:
                layer.checkpoint(slots)
        if self.tape is not None and any(row.scores_ahead for _, row in running):
            self.tape.forget(min(oldest, self.steps))
        else:
            self.tape = None

    def _ending_spans(self, tape: Tape, running: list[tuple[int, Row]]) -> list[Span]:
        """The chunks that the next token will end, unless they are too many for one pass."""
        by_anchor: dict[int, list[int]] = {}
        for slot, row in running:
            if row.chunks.ends_next and row.state.anchor is not None:
                by_anchor.setdefault(row.state.anchor, []).append(slot)
        if sum((self.steps + 1 - anchor) * len(slots) for anchor, slots in by_anchor.items()) > self.tokens_a_pass:
            return []
        device = self.mask.device
        return [Span(slots, tape.embeddings(anchor, as_index(slots, device))) for anchor, slots in by_anchor.items()]

    def _restart(self, slot: int) -> None:
        """A rejected draft's ending token has been fed. Go on from the prompt."""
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
        self.stepper.select(slots)
        for layer in self.cache.stateful:
            layer.select(slots)
        if self.tape is not None:
            self.tape.select(slots)
        self.rows = [self.rows[slot] for slot in slots]
        self._first_columns = [self._first_columns[slot] for slot in slots]
        self._showing = [self._showing[slot] for slot in slots]
        self.mask, self.positions = self.mask[slots], self.positions[..., slots, :]
        return tokens[slots]

    def _free_unseen_columns(self) -> None:
        if count := min(self._first_columns):
            for layer in self.cache.stateful:
                layer.trim(count)
            self.mask = self.mask[:, count:]
            self._first_columns = [first - count for first in self._first_columns]
