"""Compare two final results with math-verify."""

import re
import signal
import threading
from functools import lru_cache
from typing import Any

from hf_copt.common.extras import require
from hf_copt.evaluation.graders.results import final_result
from hf_copt.evaluation.graders.text import folded, same_text

MATH_SECONDS = 5
DECIMALS, PRECISION = 6, 15  # math-verify's defaults, which suit numbers near 1

# Dates, times and ranges are no sums. Towers and huge powers would take for ever to work out.
_LITERAL = re.compile(r"\d+(?:[-:]\d+)+|\d+/\d+/\d+")
_HUGE = re.compile(r"\^[{(]? ?\d+ ?\^|\^[{(]?\d{6}|\d{6}!|!\)?!")
_WORDS = re.compile(r"(?:\\text\w*\{)?[^\W\d_]{2}[^\d\\^=+*/]*")


def same_result(reply: str, expected: str, bare: bool) -> bool | None:
    """Whether two texts have equal final results. `None` if one has none that can be read."""
    if bare and _WORDS.fullmatch(expected) and (verdict := same_text(reply, expected, bare)) is not False:
        return verdict
    given, gold = final_result(reply), final_result(expected)
    if given is None or gold is None:
        return same_text(reply, expected, bare) or (False if bare and gold is None else None)
    if _squeezed(given) == _squeezed(gold):
        return True
    if _WORDS.fullmatch(given) and _WORDS.fullmatch(gold):  # As products of letters, "no" would equal "on".
        return folded(given) == folded(gold)
    if _LITERAL.fullmatch(given) or _LITERAL.fullmatch(gold):
        return False
    if not (_parsed(given) and _parsed(gold)):
        return None
    return _verified(gold, given)


def _squeezed(result: str) -> str:
    return re.sub(r"\s|\\text\{([^{}]*)\}", r"\1", result)


def _verified(gold: str, given: str) -> bool | None:
    library = require("math_verify", "Grading")
    # It rounds to decimal places, by which all small numbers are equal, so it is given as many more as they need.
    small = re.findall(r"(?<!\d)0?\.(0+)[1-9]|10\^\{?-?(\d{1,3})", f"{gold} {given}")
    extra = max((len(zeros) or int(power) for zeros, power in small), default=0)
    precision = {"float_rounding": DECIMALS + extra, "numeric_precision": PRECISION + extra}
    try:
        return bool(
            library.verify(_parsed(gold), _parsed(given), **precision, timeout_seconds=_seconds(), raise_on_error=True)
        )
    except (library.errors.TimeoutException, Exception):  # noqa: BLE001  (SymPy fails in many ways; it is counted)
        return None


@lru_cache(maxsize=64)
def _parsed(result: str) -> list[Any]:
    if _HUGE.search(result):
        return []
    library = require("math_verify", "Grading")
    latex = [library.LatexExtractionConfig(boxed_match_priority=0)]
    options = {"fallback_mode": "no_fallback", "extraction_mode": "first_match", "parsing_timeout": _seconds()}
    return list(library.parse(f"$\\boxed{{{' '.join(result.split())}}}$", latex, **options))


def _seconds() -> int | None:
    # The deadline is a signal, which only the main thread receives. Without signals math-verify would start a process
    # that it cannot start, and find nothing in any reply.
    return (
        MATH_SECONDS if hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread() else None
    )
