"""Decide whether a reply gives the expected answer."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hf_copt.common.extras import require
from hf_copt.common.functions import function_name, load_function
from hf_copt.core.validation import suggestion
from hf_copt.evaluation.graders.choice import chosen_letter
from hf_copt.evaluation.graders.mathematics import same_result
from hf_copt.evaluation.graders.results import has_words
from hf_copt.evaluation.graders.text import folded, hashed_result, same_text
from hf_copt.evaluation.graders.tool_calls import calls_tool, same_calls

GRADERS = ("auto", "math", "choice", "exact", "judge")
# Raise it when a built-in grader's verdicts change, so that stored runs are graded again.
GRADING_REVISION = 3

GradingFunction = Callable[[str, str], Any]


@dataclass(frozen=True)
class Pair:
    """A reply and what it should say: the data's answer if `is_answer`, or else another reply."""

    reply: str
    expected: str
    is_answer: bool
    choices: tuple[str, ...] = ()


class Grader:
    """A named way to compare replies. Tool calls are compared by name and arguments, unless a function grades.

    Args:
        grader: `math`, `choice`, `exact`, `judge`, a function of `(reply, answer)`, or its place as `file.py:name` or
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
        return self.verdict(Pair(reply, answer, True, tuple(choices))) is True

    def agree(self, reply: str, standard: str, choices: Sequence[str] = ()) -> bool:
        """Whether two replies give the same answer. One that gives none agrees with nothing."""
        return self.verdict(Pair(reply, standard, False, tuple(choices))) is True

    def verdict(self, pair: Pair) -> bool | Pair | None:
        """Whether the two agree, or `None` if no answer can be read from one of them.

        The grader `judge` gives back the texts that it needs a model to compare.
        """
        if self._function is None and pair.reply and (calls_tool(pair.reply) or calls_tool(pair.expected)):
            return same_calls(pair.reply, pair.expected)
        reply, expected, bare = self._extract(pair.reply), pair.expected, pair.is_answer
        if not bare:
            expected = self._extract(expected)
        elif self._function is None:
            expected = hashed_result(expected) or (has_words(expected) and self._extract(expected)) or expected
        if not reply or not expected:
            return None
        if self._function is not None:
            verdict = self._function(reply, expected)
            if verdict not in (True, False):
                raise ValueError(f"The grader {self.name} returned {verdict!r}. It must return True or False.")
            return bool(verdict)
        if self.name == "judge":
            return folded(reply) == folded(expected) or replace(pair, reply=reply, expected=expected)
        if self.name == "math":
            return same_result(reply, expected, bare)
        if self.name == "choice":
            if (wanted := chosen_letter(expected, pair.choices)) is not None:
                return None if (given := chosen_letter(reply, pair.choices)) is None else given == wanted
            if not bare:
                return None
        return same_text(reply, expected, bare) or same_text(reply, expected, bare=False)

    def _extract(self, reply: str) -> str:
        if self._regex is None:
            return reply.strip()
        found = ""
        for match in self._regex.finditer(reply):
            found = next((group for group in match.groups() if group is not None), match[0])
        return found.strip()
