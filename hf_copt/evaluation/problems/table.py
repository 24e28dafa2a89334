"""Turn rows of data into problems: chat messages, and perhaps an answer and choices."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from hf_copt.core.validation import one_of, suggestion, whole_number
from hf_copt.evaluation.problems.records import Data, Record, column_key, open_records, parse_json

CHAT_KEYS = ("messages", "conversation", "conversations", "chat")
QUESTION_KEYS = ("question", "questions", "problem", "prompt", "prompts", "input", "query", "instruction", *CHAT_KEYS)
ANSWER_KEYS = (
    *("answer", "answers", "expectedanswer", "finalanswer", "correctanswer", "answerkey", "groundtruth"),
    *("target", "expected", "reference", "gold"),
)
# These often stand beside a better column, as MATH-500's `solution` does beside `answer`.
SPARE_QUESTION_KEYS = ("text",)
SPARE_ANSWER_KEYS = ("solution", "label", "output")
CHOICES_KEYS = ("choices", "options")
CHOICE_NUMBERS = ("from-0", "from-1", "text")
CHOICE_INSTRUCTION = "Answer with the letter of the correct choice."


@dataclass(frozen=True)
class Problem:
    """`answer` is a letter when there are `choices`. `place` says where the row stands, for messages."""

    index: int
    place: str
    messages: list[dict[str, str]]
    answer: str | None
    choices: list[str]


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How rows become problems. docs/evaluation.md describes each option."""

    question_column: str | None = None
    answer_column: str | None = None
    choices_column: str | None = None
    choice_numbers: str | None = None
    ignore_answers: bool = False
    split: str | None = None
    subset: str | None = None
    limit: int | None = None
    system: str | None = None
    instruction: str | None = None

    def __post_init__(self) -> None:
        if self.limit is not None:
            whole_number("limit", self.limit, 1)
        if self.choice_numbers is not None:
            one_of("choice_numbers", self.choice_numbers, CHOICE_NUMBERS)
        if self.ignore_answers and self.answer_column is not None:
            raise ValueError("--answer-column and --ignore-answers contradict each other. Give one of them.")


class Problems:
    """The problems in `data`. Every row is checked at once, and read again on iteration: none is kept in memory.

    Attributes:
        source: The data's name.
        count, has_answers: How many problems there are, and whether all (or none) have an answer.
        digest: A hash of their content, the same however the file was saved.
        kind: The grader that suits them: `choice`, `math` or `exact`.
    """

    def __init__(self, data: Data, options: DataOptions) -> None:
        self._options = options
        self.source = Path(data).name if isinstance(data, str | os.PathLike) else "rows from Python"
        named = [column_key(name) for name in (options.answer_column, options.choices_column) if name]
        questions = [column_key(options.question_column)] if options.question_column else None
        others = (*named, *ANSWER_KEYS, *SPARE_ANSWER_KEYS, *CHOICES_KEYS)
        self._records = open_records(
            data, questions or QUESTION_KEYS + SPARE_QUESTION_KEYS, others, options.split, options.subset
        )
        digest = hashlib.sha256()
        places: dict[bool, str] = {}
        self.count = lettered = numeric = 0
        for problem in self:
            places.setdefault(problem.answer is not None, problem.place)
            if len(places) == 2:
                raise ValueError(
                    f"{places[False]}: the answer is missing, though other rows have one. Fill it in, remove the "
                    "row, or pass --ignore-answers."
                )
            digest.update(json.dumps([problem.messages, problem.answer, problem.choices]).encode())
            self.count += 1
            lettered += bool(problem.choices or re.fullmatch(r"\(?[A-Ja-j]\)?", problem.answer or ""))
            numeric += bool(re.search(r"[\d\\]", problem.answer or problem.messages[-1]["content"]))
        if not self.count:
            raise ValueError("The data has no rows. Give a file with at least one question.")
        self.digest = digest.hexdigest()
        self.has_answers = True in places
        self.kind = "choice" if lettered == self.count else "math" if 2 * numeric >= self.count else "exact"

    def __iter__(self) -> Iterator[Problem]:
        records = (record for record in self._records() if not _blank(record.value))
        for index, record in enumerate(islice(records, self._options.limit)):
            try:
                yield _problem(index, record, self._options)
            except ValueError as error:
                raise ValueError(f"{record.place}: {error}") from error


def _problem(index: int, record: Record, options: DataOptions) -> Problem:
    row = record.value if isinstance(record.value, Mapping) else {"question": record.value}
    column = _column(row, "question", options.question_column, QUESTION_KEYS, SPARE_QUESTION_KEYS)
    if column is None:
        raise ValueError(f"no column holds the question. Name one with --question-column: {list(row)}.")
    messages = _messages(row[column], column)
    answer = messages.pop()["content"] if len(messages) > 1 and messages[-1]["role"] == "assistant" else None
    if messages[-1]["role"] == "assistant":
        raise ValueError("the chat has no question to answer. End it with a user's message.")
    others = {name: value for name, value in row.items() if name != column}
    choices, labels = _choices(others, options.choices_column)
    if options.ignore_answers:
        answer = None
    elif (column := _column(others, "answer", options.answer_column, ANSWER_KEYS, SPARE_ANSWER_KEYS)) is not None:
        answer = _answer(row[column], record.separator)
    if choices:
        answer = answer and _letter(answer, choices, labels, options.choice_numbers)
        listed = "\n".join(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, choices, strict=False))
        messages[-1]["content"] += f"\n\n{listed}"
    if instruction := options.instruction or (CHOICE_INSTRUCTION if choices else None):
        messages[-1]["content"] += f"\n\n{instruction}"
    if options.system is not None:
        if messages[0]["role"] == "system":
            raise ValueError("the chat has a system message already. Leave out --system.")
        messages.insert(0, {"role": "system", "content": options.system})
    return Problem(index, record.place, messages, answer, choices)


def _column(row: Mapping[str, Any], role: str, named: str | None, *tiers: tuple[str, ...]) -> str | None:
    """The column that the user `named`, or else the only one in the first tier of keys that has any."""
    if named is not None and named in row:
        return named
    for keys in tiers if named is None else [(column_key(named),)]:
        found = [name for name in row if column_key(name) in keys]
        if len(found) > 1:
            raise ValueError(f"each of {found} could hold the {role}. Choose one with --{role}-column.")
        if found:
            return found[0]
    if named is not None:
        raise ValueError(f"there is no column {named!r} for the {role}. {suggestion(named, map(str, row))}")
    return None


def _blank(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(not isinstance(cell, Mapping) and _blank(cell) for cell in value.values())
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())


def _text(value: Any, what: str) -> str:
    if isinstance(value, Mapping | list | tuple | bytes):
        raise ValueError(f"the {what} is a {type(value).__name__}. Give it as text or a number.")
    if _blank(value):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    if re.search("[\ud800-\udfff]", text):
        raise ValueError(f"the {what} holds half of a surrogate pair, which is not text. Remove it.")
    return text.replace("\r\n", "\n").strip()


def _messages(value: Any, column: str) -> list[dict[str, str]]:
    if isinstance(value, str) and column_key(column) in CHAT_KEYS:
        value = parse_json(value, f"column {column!r}")
    if not isinstance(value, list):
        value = [{"role": "user", "content": value}]
    messages = []
    for message in value:
        fields = {column_key(key): item for key, item in message.items()} if isinstance(message, Mapping) else {}
        if not isinstance(fields.get("role"), str) or "content" not in fields or fields.get("toolcalls"):
            raise ValueError('each message must be {"role": "...", "content": "..."}, without tool calls.')
        messages.append({"role": fields["role"].strip().lower(), "content": _text(fields["content"], "question")})
    if not messages or not messages[-1]["content"]:
        raise ValueError("the question is empty. Fill it in, or remove the row.")
    return messages


def _answer(value: Any, separator: str | None) -> str | None:
    answer = _text(value[0] if isinstance(value, list) and len(value) == 1 else value, "answer")
    answer = answer.replace("\N{NO-BREAK SPACE}", " ")
    if separator == ";" and re.fullmatch(r"-?[\d.]+,\d+", answer):
        raise ValueError(
            f"the comma in the answer {answer!r} could mark decimals or thousands. Write a decimal point, and no "
            "thousands separator."
        )
    if separator and re.fullmatch(r"\d\d?[-. ]+(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)", answer):
        raise ValueError(
            f"the answer {answer!r} looks like a fraction that a spreadsheet turned into a date. Format the column "
            "as text and type it again; spell out the month of a real date."
        )
    return answer or None


def _choices(row: Mapping[str, Any], named: str | None) -> tuple[list[str], list[str]]:
    """The choices' texts, and the data's own labels for them if it has any."""
    labels: Any = []
    if (column := _column(row, "choices", named, CHOICES_KEYS)) is None:
        lettered = {column_key(name).removeprefix("option").removeprefix("choice"): row[name] for name in row}
        count = next(at for at, letter in enumerate([*ascii_uppercase.lower(), None]) if letter not in lettered)
        texts = [lettered[letter] for letter in ascii_uppercase.lower()[:count]] if count > 1 else []
        while texts and _blank(texts[-1]):
            texts.pop()
    elif _blank(value := row[column]):
        texts = []
    else:
        value = parse_json(value, f"column {column!r}") if isinstance(value, str) else value
        if isinstance(value, Mapping) and "text" in value:
            value, labels = value["text"], value.get("label", [])
        elif isinstance(value, Mapping):
            value, labels = list(value.values()), list(value)
        if not isinstance(value, list) or not isinstance(labels, list) or not 2 <= len(value) <= 26:
            raise ValueError(f"column {column!r} must hold a list of 2 to 26 choices.")
        texts = value
    return [_text(text, "choice") for text in texts], [_text(label, "label").upper() for label in labels]


def _letter(answer: str, choices: list[str], labels: list[str], numbers: str | None) -> str:
    letters = list(ascii_uppercase[: len(choices)])
    label = answer.strip("(). ").upper()
    if label in (labels or letters):
        return ascii_uppercase[(labels or letters).index(label)]
    if answer.isdecimal() and numbers != "text":
        if numbers is None:
            raise ValueError(
                f"the answer {answer} could count the choices from 0 or from 1, or be a choice's text. Say which "
                f"with --choice-numbers: {', '.join(CHOICE_NUMBERS)}."
            )
        if 0 <= (position := int(answer) - (numbers == "from-1")) < len(choices):
            return letters[position]
    elif (texts := [text.casefold() for text in choices]).count(answer.casefold()) == 1:
        return letters[texts.index(answer.casefold())]
    raise ValueError(f"the answer {answer[:80]!r} is not one of the {len(choices)} choices. Give its letter.")
