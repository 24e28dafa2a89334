"""Decide whether a reply gives the expected answer."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from hf_copt.common.extras import require
from hf_copt.common.functions import load_function, plain_name
from hf_copt.core.validation import suggestion
from hf_copt.evaluation.graders.choice import chosen_letters
from hf_copt.evaluation.graders.dates import same_date
from hf_copt.evaluation.graders.mathematics import same_result
from hf_copt.evaluation.graders.results import final_result, has_words
from hf_copt.evaluation.graders.text import (
    ANSWER_CUE,
    SPARE_WORDS,
    asserted,
    boxes,
    hashed_result,
    literal_text,
    opening_truth,
    same_literal,
    same_text,
    stated,
)
from hf_copt.evaluation.graders.tool_calls import calls_tool, same_calls

GRADERS = ("auto", "math", "choice", "exact", "judge")
# Raise it when a built-in grader's verdicts change, so that stored runs are graded again.
GRADING_REVISION = 5
MAX_JUDGED_CHARACTERS = 20_000

GradingFunction = Callable[..., Any]


@dataclass(frozen=True)
class Pair:
    """A reply and what it should say: the data's answer if `is_answer`, or else another reply.

    Attributes:
        question, row: The problem's last question, and all its columns.
        cut_short: Whether the reply stopped before its end, so that only an answer that it marks can be read.
    """

    reply: str
    expected: str
    is_answer: bool
    choices: tuple[str, ...] = ()
    question: str = ""
    row: Mapping[str, Any] = field(default_factory=dict, compare=False)
    cut_short: bool = False


class Grader:
    """A named way to compare replies. Tool calls are compared by name and arguments, unless a function grades.

    Args:
        grader: `math`, `choice`, `exact`, `judge`, a function, or its place as `file.py:name` or `module:name`. A
            function takes `(reply, answer)`, and is given the problem's columns too if it has a parameter `row`.
        answer_regex: Finds the answer in a reply first: the last match, or its first group.
        guessed: Whether `grader` only seems to suit the data. Free text then goes to the judge.
    """

    def __init__(self, grader: str | GradingFunction, answer_regex: str | None = None, guessed: bool = False) -> None:
        try:
            self._regex = None if answer_regex is None else re.compile(answer_regex)
        except re.error as error:
            raise ValueError(f"--answer-regex {answer_regex!r} is not a regular expression: {error}.") from error
        self.function: GradingFunction | None = None
        self.guessed, self.reads_row = guessed, False
        if isinstance(grader, str) and ":" not in grader:
            if grader not in GRADERS:
                raise ValueError(f"There is no grader {grader!r}. {suggestion(grader, GRADERS)} Or give file.py:name.")
            if grader == "math":
                require("math_verify", "Grading mathematics (unlike --grader exact)")
            self.name = grader
        else:
            self.function = load_function(grader, "--grader", "reply, answer") if isinstance(grader, str) else grader
            self.name = f"{plain_name(self.function)}()"
            with suppress(ValueError):  # Some built-in functions have no signature.
                self.reads_row = "row" in inspect.signature(self.function).parameters

    def correct(self, reply: str, answer: str, choices: Sequence[str] = ()) -> bool:
        """Whether `reply` gives `answer`, which may be a bare result or a worked solution."""
        return self.verdict(Pair(reply, answer, True, tuple(choices))) is True

    def agree(self, reply: str, standard: str, choices: Sequence[str] = ()) -> bool:
        """Whether two replies give the same answer. One that gives none agrees with nothing."""
        return self.verdict(Pair(reply, standard, False, tuple(choices))) is True

    def verdict(self, pair: Pair) -> bool | Pair | None:
        """Whether the two agree, `None` if no answer can be read from one, or the texts that a judge must compare."""
        if self.function is not None:
            return self._call(self.function, pair)
        if pair.reply and (calls_tool(pair.reply) or calls_tool(pair.expected)):
            return same_calls(pair.reply, pair.expected)
        reply, expected, bare = self._extract(pair.reply).strip(), pair.expected, pair.is_answer
        if bare:
            expected = hashed_result(expected) or (has_words(expected) and self._extract(expected).strip()) or expected
        else:
            expected = self._extract(expected).strip()
        if not reply or not expected or (pair.cut_short and self._regex is None and stated(reply) == reply):
            return None
        pair = replace(pair, reply=reply, expected=expected)
        if self.name == "judge":
            return reply == expected or _for_judge(pair)
        if reply != expected and not (asserted(reply) and asserted(expected) and (bare or _marks_say_all(pair))):
            return _for_judge(pair) if self.guessed and self.name != "choice" else None
        if self.name == "choice" and (wanted := chosen_letters(expected, pair.choices)) is not None:
            return None if (given := chosen_letters(reply, pair.choices)) is None else given == wanted
        if (verdict := same_literal(reply, expected if bare else literal_text(expected))) is not None:
            return verdict
        if (verdict := same_date(reply, expected)) is not None:
            return verdict
        if self.name == "math" and not (self.guessed and _is_free_text(pair)):
            return same_result(reply, expected, bare, pair.question)
        if self.name == "choice" and not bare:
            return None
        verdict = same_text(reply, expected, bare) or same_text(reply, expected, bare=False)
        # Two wordings of a model's own may say the same, however short they are.
        in_doubt = verdict is None or not (verdict or (_is_fixed(pair) and not _same_amount(pair)))
        return _for_judge(pair) if self.guessed and in_doubt else verdict

    def _call(self, function: GradingFunction, pair: Pair) -> bool | None:
        reply, expected = self._extract(pair.reply), pair.expected if pair.is_answer else self._extract(pair.expected)
        if not reply.strip() or not (expected or pair.is_answer):
            return None
        verdict = function(reply, expected, **({"row": deepcopy(pair.row)} if self.reads_row else {}))
        if verdict not in (True, False):
            raise ValueError(f"The grader {self.name} returned {verdict!r}. It must return True or False.")
        return bool(verdict)

    def _extract(self, reply: str) -> str:
        """The part of `reply` to grade, with the indentation of its first line."""
        found = reply if self._regex is None else ""
        for match in self._regex.finditer(reply) if self._regex else ():
            found = next((group for group in match.groups() if group is not None), match[0])
        return found.rstrip() if self._regex is None or "\n" in found.strip() else found.strip()


def _for_judge(pair: Pair) -> Pair | None:
    """A judge must see all of a text that does not mark its answer, since any part could be the one that differs."""
    too_long = any(len(stated(text)) > MAX_JUDGED_CHARACTERS for text in (pair.reply, pair.expected))
    return None if too_long else pair


def _is_free_text(pair: Pair) -> bool:
    """Whether the texts may say more than a result. An answer that is a bare result says that they need not."""
    texts = [pair.expected] if pair.is_answer else [pair.expected, pair.reply]
    if pair.is_answer and ("=" in pair.expected or ANSWER_CUE.search(pair.expected)):
        return False
    return not all((result := final_result(text, pair.question)) and result.marked for text in texts)


def _marks_say_all(pair: Pair) -> bool:
    """Whether two replies can be compared by their last marks: none has opposite words or other parts before that."""
    texts = (pair.reply, pair.expected)
    if {opening_truth(text) for text in texts} == {True, False} and any(stated(text) != text for text in texts):
        return False
    ours, theirs = ({contents for *_, contents in boxes(text)} for text in texts)
    return ours == theirs or min(len(ours), len(theirs)) < 2


def _same_amount(pair: Pair) -> bool:
    """Whether the texts spell one number in two ways. That is the same answer if it is a count, but not a code."""
    results = [final_result(text) for text in (pair.reply, pair.expected)]
    values = [each.value for each in results if each and re.fullmatch(r"-?\d+(?:\.\d+|/[1-9]\d*)?", each.value)]
    return len(values) == 2 and Fraction(values[0]) == Fraction(values[1])


def _is_fixed(pair: Pair) -> bool:
    """Whether the wording of the answer is given: by the data, or by the few words that both replies mark."""
    return pair.is_answer or all(
        stated(text) != text and len(stated(text).split()) <= SPARE_WORDS for text in (pair.reply, pair.expected)
    )
