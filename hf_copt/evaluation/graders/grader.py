"""Decide whether a reply gives the expected answer."""

import re
import threading
import unicodedata
from collections.abc import Callable, Sequence
from functools import lru_cache
from string import ascii_uppercase
from typing import Any

from hf_copt.common.functions import function_name, load_function
from hf_copt.core.validation import suggestion
from hf_copt.evaluation.extras import require

GRADERS = ("auto", "math", "choice", "exact")
MATH_SECONDS = 5

GradingFunction = Callable[[str, str], Any]

_HASHED_RESULT = re.compile(r"^#### *(\S[^\n]*)\Z", re.MULTILINE)
_ANSWER_CUE = r"\b(?i:answer)(?:\s+(?i:is)\b[\s:*]*|[ *]*:[\s*]*)"
# In order of trust. A lone "A" or "I" before a lower-case word is English, not a choice.
_LETTER = r"(?![AI] (?!is\b|because\b)[a-z])([A-Z]|[a-z](?=[).]|\s*\Z))(?![\w'])"
_CHOICE_PATTERNS = (
    r"\\boxed\{(?:\\\w+\{)?\(?([A-Za-z])\b",
    rf"{_ANSWER_CUE}(?i:option |choice )?[(\[$*]*{_LETTER}",
    r"\A[(\[*]*([A-Za-z])(?:[)\].:*]+(?:\s|\Z)|\s*\n|\Z)",
    r"\b(?i:option|choice) \(?([A-Z])\b",
    r"(?<!\w)\(([A-Z])\)",
    r"(?:\bis|\n)[\s:*]*([A-Z])(?:[.)*]|\Z)",
)


class Grader:
    """A named way to compare replies.

    Args:
        grader: `math`, `choice`, `exact`, a function of `(reply, answer)`, or its place as `file.py:name` or
            `module:name`.
        answer_regex: Finds the answer in a reply first: the last match, or its first group.
    """

    def __init__(self, grader: str | GradingFunction, answer_regex: str | None = None) -> None:
        try:
            self._regex = None if answer_regex is None else re.compile(answer_regex)
        except re.error as error:
            raise ValueError(f"--answer-regex {answer_regex!r} is not a regular expression: {error}.") from error
        self._function: GradingFunction | None = None
        if isinstance(grader, str) and ":" not in grader:
            if grader not in GRADERS:
                raise ValueError(f"There is no grader {grader!r}. {suggestion(grader, GRADERS)} Or give file.py:name.")
            if grader == "math":
                require("math_verify", "Grading mathematics (unlike --grader exact)")
            self.name = grader
        else:
            self._function = load_function(grader, "--grader", "reply, answer") if isinstance(grader, str) else grader
            self.name = function_name(self._function)

    def correct(self, reply: str, answer: str, choices: Sequence[str] = ()) -> bool:
        """Whether `reply` gives `answer`, which may be a bare result or a worked solution."""
        if self._function is None:
            if hashed := _HASHED_RESULT.search(answer):
                answer = hashed[1]
            elif _is_prose(answer):
                return self._compare(self._extract(reply), self._extract(answer) or answer, choices)
        return self._compare(self._extract(reply), answer, choices, bare=True)

    def agree(self, reply: str, standard: str, choices: Sequence[str] = ()) -> bool:
        """Whether two replies give the same answer. One that gives none agrees with nothing."""
        return self._compare(self._extract(reply), self._extract(standard), choices)

    def _extract(self, reply: str) -> str:
        if self._regex is None:
            return reply.strip()
        found = ""
        for match in self._regex.finditer(reply):
            found = next((group for group in match.groups() if group is not None), match[0])
        return found.strip()

    def _compare(self, reply: str, expected: str, choices: Sequence[str], bare: bool = False) -> bool:
        if not reply or not expected:
            return False
        if self._function is not None:
            verdict = self._function(reply, expected)
            if verdict not in (True, False):
                raise ValueError(f"The grader {self.name} returned {verdict!r}. It must return True or False.")
            return bool(verdict)
        if self.name == "choice":
            letter = _chosen_letter(expected, choices)
            return letter is not None and letter == _chosen_letter(reply, choices)
        if _normalise(reply) == _normalise(expected):
            return True
        if self.name == "exact":
            return _normalise(_after_cue(reply)) == _normalise(expected if bare else _after_cue(expected))
        gold, given = _parse_math(expected, bare), _parse_math(reply, False)
        return bool(require("math_verify", "Grading").verify(gold, given, timeout_seconds=_math_seconds()))


def _normalise(text: str) -> str:
    words = unicodedata.normalize("NFC", text).casefold().split()
    return " ".join(words).rstrip(".!").strip("*`\"' ").rstrip(".!") or text


def _after_cue(reply: str) -> str:
    return re.split(_ANSWER_CUE, reply)[-1] or reply


def _is_prose(text: str) -> bool:
    """Whether `text` has words outside LaTeX's braces, as a sentence does and a bare result does not."""
    outside = re.sub(r"\{[^{}]*\}|\\[a-zA-Z]+", "#", text)
    return bool(re.search(r"[^\W\d_]{2}[:,]? [^\W\d_]{2}|\b(?i:answer)\b", outside))


def _chosen_letter(reply: str, choices: Sequence[str]) -> str | None:
    letters = ascii_uppercase[: len(choices) or None]
    for pattern in _CHOICE_PATTERNS:
        if found := [letter.upper() for letter in re.findall(pattern, reply) if letter.upper() in letters]:
            return str(found[-1])
    texts, said = [_normalise(text) for text in choices], _normalise(_after_cue(reply))
    return letters[texts.index(said)] if texts.count(said) == 1 else None


def _math_seconds() -> int | None:
    # math-verify's deadline is a signal, which only the main thread can receive.
    return MATH_SECONDS if threading.current_thread() is threading.main_thread() else None


@lru_cache(maxsize=64)
def _parse_math(text: str, bare: bool) -> list[Any]:
    if (hashed := _HASHED_RESULT.search(text)) and not _is_prose(hashed[1]):
        text, bare = hashed[1], True
    # Neither SymPy nor Python reads "007", which is how AIME writes 7.
    text = re.sub(r"(?<![\w.,\\!])(?<!\{,\})(?<!\d )0+(?=\d+(?![\w:]))", "", text)
    text = re.sub(r"\A(-?[\d.]+)[eE]\+?(-?\d+)\Z", r"\1\\times10^{\2}", text)
    text = re.sub(r"\A(-?\d+) (\d+)/(\d+)\Z", r"\1\\frac{\2}{\3}", text)
    bare = bare and not re.fullmatch(r"\D?[\d.,]+ [^\W\d_]{3,}", text)  # As LaTeX, "18 dollars" is a product.
    if (bare or not re.search(r"[^\W\d_]{2}|\n", re.sub(r"\\[a-zA-Z]+", "", text))) and "\\boxed" not in text:
        text = "\\boxed{" + re.sub(r"(?<!\\)\$|\\[()\[\]]", "", text).removesuffix(".") + "}"
    parsed: list[Any] = require("math_verify", "Grading").parse(text, parsing_timeout=_math_seconds())
    return parsed
