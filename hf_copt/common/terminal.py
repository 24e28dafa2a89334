"""Write other people's text to a terminal."""

import os
import re
from typing import TextIO

# Control characters start escape sequences or move the cursor, and direction overrides reorder the line.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with every character that a terminal would act on, newline and tab aside, spelt as an escape."""
    return _ACTIVE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def takes_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
