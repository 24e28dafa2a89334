"""Tokenise a text of any length in bounded memory.

A fast tokenizer needs hundreds of bytes for each character of one call, and aborts the process when it cannot get them.
"""

import re
from typing import Any

SLICE_CHARACTERS = 1 << 19
LEAD_CHARACTERS = 64
# No usual token spans the end of a word that a space follows, or else the start of a line.
_LAST_BOUNDARY = re.compile(r".*\w(?= \w)|.*\n(?=\w)", re.DOTALL)
# Python keeps the bytes of an argument or of standard input that it could not decode as these.
_SURROGATE = re.compile("[\ud800-\udfff]")


def tokenise(tokenizer: Any, text: str, positions: int | None = None, add_special_tokens: bool = False) -> list[int]:
    """The tokens of `text`. A text that is far longer than the model's `positions` is refused before all is read."""

    def encode(start: int, stop: int) -> list[int]:
        special = add_special_tokens and not start
        return list(tokenizer(text[start:stop], add_special_tokens=special, verbose=False)["input_ids"])

    if broken := _SURROGATE.search(text):
        raise ValueError(f"The prompt is not valid text at {text[broken.start() :][:20]!r}. Give it in UTF-8.")
    start = _slice_end(text, 0)
    ids = encode(0, start)
    while start < len(text):
        if positions is not None and len(ids) > positions:
            raise ValueError(
                f"The prompt has {len(text):,} characters, far more than fit the model's {positions:,} positions. "
                "Shorten it, or give the long text as a document (`hf-copt ask --document FILE`)."
            )
        # Some tokenizers put a space before a text, so each slice is read after a little of the last.
        stop, first = _slice_end(text, start), start - LEAD_CHARACTERS
        lead, both = encode(first, start), encode(first, stop)
        ids += both[len(lead) :] if both[: len(lead)] == lead else encode(start, stop)
        start = stop
    return ids


def _slice_end(text: str, start: int) -> int:
    stop = start + SLICE_CHARACTERS
    if stop >= len(text):
        return len(text)
    boundary = _LAST_BOUNDARY.match(text, start + SLICE_CHARACTERS // 2, stop)
    return boundary.end() if boundary else stop
