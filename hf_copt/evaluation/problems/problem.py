"""Turn one row of data into a problem: chat messages, and perhaps tools, an answer and choices."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hf_copt.core.validation import one_of, whole_number
from hf_copt.evaluation.problems.cells import (
    as_json,
    cell_text,
    column_key,
    fill,
    find_column,
    parse_json,
    template_columns,
)
from hf_copt.evaluation.problems.chats import Message, calls_in, read_messages, read_tools, reply_text
from hf_copt.evaluation.problems.choices import CHOICE_NUMBERS, read_choices
from hf_copt.evaluation.problems.records import Record

CHAT_KEYS = ("messages", "conversation", "conversations", "chat")
QUESTION_KEYS = ("question", "questions", "problem", "prompt", "prompts", "input", "query", "instruction", *CHAT_KEYS)
ANSWER_KEYS = (
    *("answer", "answers", "expectedanswer", "finalanswer", "correctanswer", "answerkey", "groundtruth"),
    *("target", "expected", "reference", "gold"),
)
# These often stand beside a better column, as MATH-500's `solution` does beside `answer`.
SPARE_QUESTION_KEYS = ("text",)
SPARE_ANSWER_KEYS = ("solution", "label", "output")
CHOICE_INSTRUCTION = "Answer with the letter of the correct choice."


@dataclass(frozen=True)
class Problem:
    """`answer` is a letter when there are `choices`. `place` says where the row stands, for messages.

    Attributes:
        columns: The row's cells other than its question, answer, choices and tools.
        unsent: The names of those that the prompt does not hold.
    """

    index: int
    place: str
    messages: list[Message]
    answer: str | None
    choices: list[str]
    tools: list[dict[str, Any]]
    columns: dict[str, Any]
    unsent: list[str]

    @property
    def question(self) -> str:
        return str(_asking(self.messages)["content"])


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How rows become problems. docs/evaluation.md describes each option."""

    question_column: str | None = None
    template: str | None = None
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
        if self.template is not None and self.question_column is not None:
            raise ValueError("--template and --question-column each give the question. Give one of them.")
        if self.template is not None and not template_columns(self.template):
            raise ValueError(f'--template {self.template!r} names no column. Write it as "{{Body}} {{Question}}".')


def read_problem(index: int, record: Record, options: DataOptions) -> Problem:
    row = record.value if isinstance(record.value, Mapping) else {"question": record.value}
    messages, asked_in = _chat(row, options)
    answer = reply_text(messages.pop()) if len(messages) > 1 and messages[-1]["role"] == "assistant" else None
    if messages[-1]["role"] == "assistant":
        raise ValueError("the chat has no question to answer. End it with a user's message.")
    others = {name: value for name, value in row.items() if name not in asked_in}
    choices, tools_in = read_choices(others, options.choices_column), find_column(others, "tools", None, ("tools",))
    tools = [] if tools_in is None else read_tools(row[tools_in], tools_in)
    answer_in = None
    if options.ignore_answers:
        answer = None
    else:
        answer_in = find_column(others, "--answer-column", options.answer_column, ANSWER_KEYS, SPARE_ANSWER_KEYS)
    if answer_in is not None:
        answer = _answer(row[answer_in], record.separator)
    asking = _asking(messages)
    if choices.texts:
        answer = answer and choices.letter(answer, options.choice_numbers)
        asking["content"] += choices.listed(asking["content"])
    if instruction := options.instruction or (CHOICE_INSTRUCTION if choices.texts else None):
        asking["content"] += f"\n\n{instruction}"
    if options.system is not None:
        if messages[0]["role"] == "system":
            raise ValueError("the chat has a system message already. Leave out --system.")
        messages.insert(0, {"role": "system", "content": options.system})
    used = {answer_in, tools_in, *choices.columns, *(() if options.template else asked_in)}
    columns = {str(name): as_json(value) for name, value in row.items() if name not in used}
    unsent = [name for name in columns if name not in asked_in]
    return Problem(index, record.place, messages, answer, choices.texts, tools, columns, unsent)


def _chat(row: Mapping[str, Any], options: DataOptions) -> tuple[list[Message], list[str]]:
    """The row's messages, and the columns that they come from."""
    if options.template is not None:
        question, used = fill(options.template, row)
        return read_messages(question), used
    column = find_column(row, "--question-column", options.question_column, QUESTION_KEYS, SPARE_QUESTION_KEYS)
    if column is None:
        raise ValueError(f"no column holds the question. Name one with --question-column: {list(row)}.")
    value = row[column]
    if isinstance(value, str) and column_key(column) in CHAT_KEYS:
        value = parse_json(value, f"column {column!r}")
    return read_messages(value), [column]


def _asking(messages: list[Message]) -> Message:
    """The last message that is not a tool's result or a call for one."""
    return next((each for each in reversed(messages) if each["role"] not in ("tool", "assistant")), messages[-1])


def _answer(value: Any, separator: str | None) -> str | None:
    if (calls := calls_in(value)) is not None:
        return calls
    answer = cell_text(value[0] if isinstance(value, list) and len(value) == 1 else value, "answer")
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
