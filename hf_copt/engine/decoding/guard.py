"""`GenerationGuard`: a deadline and a loop detector."""

import time
import weakref
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import StoppingCriteria

from hf_copt.core.validation import threshold, whole_number
from hf_copt.engine.compat import stock_loop_variables

GuardReason = Literal["time_limit", "repeated_block"]

MIN_DRAWING = 8  # a shorter block has too few tokens to judge its variety by
# The identical rows of an empty grid must occur this many times as often as other text.
DRAWING_PATIENCE = 4


class GenerationGuard(StoppingCriteria):
    """Stop a row at a deadline or in a loop. It works with stock `generate` and with CopT.

    A guard starts over at each call, and serves one call at a time.

    Args:
        prompt_length: The width of the prompt, which never counts. By default it is read from each call.
        max_seconds: The deadline on a monotonic clock; `None` for none. Under stock `generate` it runs from the
            first new token.
        check_every: Look for a loop whenever this many more tokens have been generated.
        block_size, repeats, window: A row loops if its last `block_size` tokens occur `repeats` times, without
            overlap, within its last `window`.

    Attributes:
        reasons: For each row of the latest call, why the guard stopped it, or `None`.
    """

    reasons: list[GuardReason | None]
    _checks: int
    _previous: Tensor | None
    _call: "weakref.ref[Any] | None"
    _lengths: Any
    _endings: list[Any]

    def __init__(
        self,
        prompt_length: int | None = None,
        max_seconds: float | None = 45,
        check_every: int = 16,
        *,
        block_size: int = 48,
        repeats: int = 3,
        window: int = 1536,
    ) -> None:
        self.prompt_length = None if prompt_length is None else whole_number("prompt_length", prompt_length, 0)
        self.max_seconds = None if max_seconds is None else threshold("max_seconds", max_seconds)
        if self.max_seconds is not None and self.max_seconds <= 0:
            raise ValueError(f"`max_seconds` must be positive, or None for no deadline, but is {max_seconds!r}.")
        self.check_every = whole_number("check_every", check_every, 1)
        self.block_size, self.repeats = whole_number("block_size", block_size, 1), whole_number("repeats", repeats, 2)
        self.window = whole_number("window", window, self.block_size * self.repeats)
        self._start_call(0)

    @property
    def reason(self) -> GuardReason | None:
        """Why the only row was stopped, or `None`."""
        if len(self.reasons) > 1:
            raise ValueError(f"The latest call had {len(self.reasons)} rows. Read `reasons`, which has one for each.")
        return self.reasons[0] if self.reasons else None

    def reset(self) -> None:
        """Restart the clock and forget the history. `generate` needs no such call, but a loop of your own may."""
        self._start_call(0)

    def __call__(self, input_ids: Tensor, scores: Any = None, **kwargs: Any) -> Any:
        rows, width = input_ids.shape
        caller = stock_loop_variables()
        if self._is_new_call(input_ids, caller.get("generation_config")):
            self._start_call(rows)
            self._prompt = width - 1 if self.prompt_length is None else self.prompt_length
        self._previous, self._call = input_ids, weakref.ref(caller["generation_config"]) if caller else None

        if "unfinished_sequences" in caller:
            self._lengths = torch.where(caller["unfinished_sequences"].bool(), width - self._prompt, self._lengths)

        found: list[GuardReason | None] = [None] * rows
        if self._expired():
            found = ["time_limit"] * rows
        elif (checks := (width - self._prompt) // self.check_every) > self._checks:
            self._checks = checks
            tails = input_ids[:, max(self._prompt, width - self.window) :].tolist()
            found = ["repeated_block" if self._repeats(tail) else None for tail in tails]
        if any(found):
            running = caller["unfinished_sequences"].tolist() if "unfinished_sequences" in caller else [True] * rows
            self.reasons = [
                old or (new if on else None) for old, new, on in zip(self.reasons, found, running, strict=True)
            ]
        if not any(self.reasons):
            return torch.zeros(rows, dtype=torch.bool, device=input_ids.device)
        return torch.tensor([reason is not None for reason in self.reasons], device=input_ids.device)

    # CopT drives the guard through the next four methods. Recipes that are already published call them too.

    def _start_call(self, rows: int) -> None:
        self.reasons, self._endings = [None] * rows, []
        self._started = time.monotonic()
        self._prompt = self._checks = self._lengths = 0
        self._previous = self._call = None

    def _end_call(self, lengths: list[int], endings: list[Any]) -> None:
        self._lengths, self._endings = torch.tensor(lengths), endings
        own = ("repeated_block", "time_limit") if self._expired() else ("repeated_block",)
        self.reasons = [ending if ending in own else None for ending in endings]

    def _expired(self) -> bool:
        return self.max_seconds is not None and time.monotonic() - self._started >= self.max_seconds

    def _phase_loops(self, tokens: Sequence[int]) -> bool:
        return len(tokens) % self.check_every == 0 and self._repeats(tokens[-self.window :])

    def _ending(self, row: int) -> tuple[int | None, Any]:
        """How many tokens a row of the latest call returned, and why it ended, as far as the guard was told."""
        length = int(self._lengths[row]) if torch.is_tensor(self._lengths) else None
        return length, self._endings[row] if self._endings else None

    def _repeats(self, tokens: Sequence[int]) -> bool:
        span = self.block_size * self.repeats
        if len(tokens) < span:
            return False
        # As a string, with a character for each token, the search runs in C.
        text = "".join(map(chr, tokens))
        block = text[-self.block_size :]
        count = text.count(block)
        if count < self.repeats or not _has_little_variety(block):
            return count >= self.repeats
        # A table repeats its divider any number of times. In a loop, what lies between repeats too.
        if any(_ends_in_copies(text, period, span) for period in range(1, self.block_size + 1)):
            return True
        periods = range(self.block_size + 1, len(text) // self.repeats + 1)
        return any(
            _ends_in_copies(text, period, min(self.window, period * self.repeats * DRAWING_PATIENCE))
            for period in periods
            if text.endswith(block, 0, -period)
        )

    def _is_new_call(self, input_ids: Tensor, call: object) -> bool:
        previous = self._previous
        if previous is None or len(previous) != len(input_ids):
            return True
        if call is not None:
            return self._call is None or self._call() is not call
        return not torch.equal(previous, input_ids[:, :-1][:, : previous.shape[1]])


def _has_little_variety(block: str) -> bool:
    """Whether a block may be a ruler, a table's divider or part of a box, however its characters are tokenised."""
    pairs = set(pairwise(block))
    return len(block) >= MIN_DRAWING and (
        len(pairs) <= len(block) // 3 or 2 * max(Counter(block).values()) > len(block)
    )


def _ends_in_copies(text: str, period: int, length: int) -> bool:
    """Whether the last `length` characters repeat with this period."""
    return len(text) >= length and text[-length + period :] == text[-length:-period]
