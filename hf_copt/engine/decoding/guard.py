"""`GenerationGuard`: a deadline and a loop detector."""

import inspect
import time
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import StoppingCriteria

from hf_copt.core.validation import threshold, whole_number

GuardReason = Literal["time_limit", "repeated_block"]

RULER_VARIETY = 8  # a drawing has at most one distinct token for this many
# A drawing must occur this many times as often, unless it is one unbroken run.
RULER_PATIENCE = 4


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
    # For `generate_bounded`: each row's count of returned tokens, and why it ended if this package's loop ran it.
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

    def __call__(self, input_ids: Tensor, scores: Any = None, **kwargs: Any) -> Any:
        rows, width = input_ids.shape
        caller = _stock_loop()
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

    # CopT drives the guard through the next three methods, with the tokens of each phase.

    def _start_call(self, rows: int) -> None:
        self.reasons, self._endings = [None] * rows, []
        self._started = time.monotonic()
        self._prompt = self._checks = self._lengths = 0
        self._previous = self._call = None

    def _expired(self) -> bool:
        return self.max_seconds is not None and time.monotonic() - self._started >= self.max_seconds

    def _phase_loops(self, tokens: Sequence[int]) -> bool:
        return len(tokens) % self.check_every == 0 and self._repeats(tokens[-self.window :])

    def _repeats(self, tokens: Sequence[int]) -> bool:
        span = self.block_size * self.repeats
        if len(tokens) < span:
            return False
        # As a string, with a character for each token, the search runs in C.
        text = "".join(map(chr, tokens))
        block = text[-self.block_size :]
        count = text.count(block)
        if count < self.repeats or not _is_drawing(block):
            return count >= self.repeats
        run = text[-span:]
        unbroken = any(run[period:] == run[:-period] for period in range(1, self.block_size + 1))
        return unbroken or count >= RULER_PATIENCE * self.repeats

    def _is_new_call(self, input_ids: Tensor, call: object) -> bool:
        previous = self._previous
        if previous is None or len(previous) != len(input_ids):
            return True
        if call is not None:
            return self._call is None or self._call() is not call
        return not torch.equal(previous, input_ids[:, :-1][:, : previous.shape[1]])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_previous": None, "_call": None}


def _is_drawing(block: str) -> bool:
    """Whether a block has so little variety that it may be a ruler, a table's divider or part of a box."""
    counts = Counter(block).values()
    few_kinds = len(counts) <= len(block) // RULER_VARIETY
    return len(block) >= RULER_VARIETY and (few_kinds or 2 * max(counts) > len(block))


def _stock_loop() -> dict[str, Any]:
    """The variables of the transformers loop that is calling the guard, if one is.

    A criterion is told neither when a new call starts nor which rows have finished. From the tokens alone, a finished
    row's padding looks like a loop, and a call that continues the last one's output looks like the same call.
    """
    frame = inspect.currentframe()
    for _ in range(4):
        frame = frame.f_back if frame else None
        if frame and frame.f_globals.get("__name__") == "transformers.generation.utils":
            return frame.f_locals if "generation_config" in frame.f_locals else {}
    return {}
