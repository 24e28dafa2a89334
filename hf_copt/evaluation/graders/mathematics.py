"""Compare two final results with math-verify."""

import re
import signal
import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from hf_copt.common.extras import require
from hf_copt.evaluation.graders.results import Result, final_result
from hf_copt.evaluation.graders.text import ANSWER_CUE, folded, is_sentence, same_text, stated, truth
from hf_copt.evaluation.graders.units import same_label

MATH_SECONDS = 5
MAX_DIGITS = 10_000
DECIMALS, PRECISION = 6, 15  # math-verify's defaults, which suit numbers near 1

# Dates, times, ranges and versions are no sums. Towers and huge powers would take for ever to work out.
_LITERAL = re.compile(r"\d+(?:[-:]\d+)+|\d+/\d+/\d+|\d+(?:\.\d+){2,}")
_HUGE = re.compile(r"\^[{(]? ?\d+ ?\^|\^[{(]?\d{6}|\d{6}!|!\)?!")
_WORDS = re.compile(r"(?:\\text\w*\{)?[^\W\d_]{2}[^\d\\^=+*/]*")


def same_result(reply: str, expected: str, bare: bool, question: str = "") -> bool | None:
    """Whether two texts have equal final results. `None` if one has none that can be read, or if that is in doubt."""
    given, gold = final_result(reply, question), final_result(expected, question)
    if bare and _WORDS.fullmatch(expected) and ((verdict := same_text(reply, expected, bare)) is not False or not gold):
        return verdict
    if given is None and gold and gold.marked and folded(stated(reply)) != folded(stated(expected)):
        return None  # Its first line may be the result, but what follows has put that in doubt.
    if given is None or gold is None:
        return same_text(reply, expected, bare) or (False if bare and gold is None else None)
    if {truth(reply), truth(expected)} == {True, False}:
        return False
    # A number among words, as in "April 5" or "Yes, within 30 days", is not all that those words say.
    solves = gold.marked or "=" in expected or (ANSWER_CUE.search(expected) if bare else given.marked)
    if not (solves or (given.marked and is_sentence(expected))):
        return same_text(reply, expected, bare) or None
    if given.label != gold.label or given.letter != gold.letter:
        given, gold = _unless_unit(given, gold), _unless_unit(gold, given)
    values, labels = _same_value(given.value, gold.value), same_label(given.label, gold.label)
    # Other numbers with other units may be the same amount, as 15:00 is 3 PM.
    if not values and ("pm" in given.label) != ("pm" in gold.label):
        return None
    return values if labels else labels if values else None


def _unless_unit(result: Result, other: Result) -> Result:
    """`2m` is a product, unless it stands in a sentence or the other result has a unit too."""
    if result.letter and result.marked and (not other.label or other.letter):
        return Result(result.value + result.letter, marked=True)
    return result


def _same_value(given: str, gold: str) -> bool | None:
    if _squeezed(given) == _squeezed(gold):
        return True
    if _WORDS.fullmatch(given) and _WORDS.fullmatch(gold):  # As products of letters, "no" would equal "on".
        return folded(given) == folded(gold)
    if _LITERAL.fullmatch(given) or _LITERAL.fullmatch(gold):
        return False
    bases = [re.findall(r"(?<=\d)_\{?(\d+)", value) for value in (given, gold)]
    if all(bases) and bases[0] != bases[1]:  # math-verify drops the base of 101_2.
        return None
    if not (_parsed(given) and _parsed(gold)):
        return None
    return _verified(gold, given)


def _squeezed(result: str) -> str:
    result = re.sub(r"\s|\\text\{([^{}]*)\}", r"\1", result)
    return re.sub(r"(?<![\d.])([1-9][\d.]*)\\?%\Z|(?<=\d):00\Z", r"\1", result)  # 12.5% is 12.5, and 3:00 is 3.


def _verified(gold: str, given: str) -> bool | None:
    library = require("math_verify", "Grading")
    parsed = _parsed(gold), _parsed(given)
    try:
        # It rounds decimals, and takes a small difference for none, so it is given as many digits as these need.
        sizes = [size for (expression, *_) in parsed for size in _magnitudes(expression)]
        zeros, span = max([0, *(-size for size, whole in sizes if whole)]), max([0, *(abs(size) for size, _ in sizes)])
        if span > MAX_DIGITS:
            return None
        written = min(map(len, re.findall(r"(?<=\.)\d+", f"{gold} {given}")), default=0)
        precision = {
            "float_rounding": max(DECIMALS + zeros, min(written, 2 * DECIMALS + zeros)),
            "numeric_precision": PRECISION + 2 * span,
        }
        return bool(library.verify(*parsed, **precision, timeout_seconds=_seconds(), raise_on_error=True))
    except (library.errors.TimeoutException, Exception):  # noqa: BLE001  (SymPy fails in many ways; it is counted)
        return None


def _magnitudes(expression: Any, whole: bool = True) -> Iterator[tuple[int, bool]]:
    """The power of ten of each constant in a SymPy expression, and whether it is no part of a larger constant."""
    sympy = require("sympy", "Grading")
    constant = getattr(expression, "is_number", False) and not expression.has(sympy.Integral, sympy.Sum, sympy.Product)
    if constant and (size := abs(expression.evalf())).is_Float and size:
        yield int(sympy.log(size, 10).evalf()), whole
    for part in expression.flat() if isinstance(expression, sympy.MatrixBase) else getattr(expression, "args", ()):
        yield from _magnitudes(part, whole and not constant)


@lru_cache(maxsize=64)
def _parsed(result: str) -> list[Any]:
    if _HUGE.search(result):
        return []
    library = require("math_verify", "Grading")
    # It would take the `t` of `5t` for a unit, and drop it.
    normalization = replace(library.LatexExtractionConfig().normalization_config, units=False)
    latex = [library.LatexExtractionConfig(boxed_match_priority=0, normalization_config=normalization)]
    options = {"fallback_mode": "no_fallback", "extraction_mode": "first_match", "parsing_timeout": _seconds()}
    return list(library.parse(f"$\\boxed{{{' '.join(result.split())}}}$", latex, **options))


def _seconds() -> int | None:
    # The deadline is a signal, which only the main thread receives. Without signals math-verify would start a process
    # that it cannot start, and find nothing in any reply.
    return (
        MATH_SECONDS if hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread() else None
    )
