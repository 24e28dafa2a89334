"""Turn one row of data into a problem: chat messages, and perhaps tools, an answer and choices."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

from hf_copt.core.validation import one_of, whole_number
from hf_copt.evaluation.data.answers import listed_text, logged_reply, read_answers, reply_text
from hf_copt.evaluation.data.cells import (
    as_json,
    blank,
    cell_text,
    column_key,
    decoded,
    field_key,
    fill,
    find_column,
    parse_json,
    refuse_broken_chat,
    template_columns,
    with_fields,
    with_path,
)
from hf_copt.evaluation.data.chats import ROLES, Message, is_chat, names_functions, read_messages, read_tools
from hf_copt.evaluation.data.choices import (
    CHOICE_NUMBERS,
    PICK_KEYS,
    choices_from_wrong_answers,
    read_choices,
    refuse_unsent_choices,
)
from hf_copt.evaluation.data.context import refuse_missing_context, with_context
from hf_copt.evaluation.data.records import Record

CHAT_KEYS = ("messages", "conversation", "conversations", "chat")
QUESTION_KEYS = (
    *("question", "questions", "problem", "prompt", "prompts", "input", "query", "instruction", "stem", "questionstem"),
    *CHAT_KEYS,
)
ANSWER_KEYS = (
    *("answer", "answers", "expectedanswer", "finalanswer", "correctanswer", "answerkey", "groundtruth"),
    *("target", "expected", "reference", "gold", "goldenanswers", "correctanswers", "acceptedanswers"),
    *("expectedoutput", "rightanswer", "possibleanswers", "finaldecision"),
)
# These often stand beside a better column, as MATH-500's `solution` does beside `answer`.
SPARE_QUESTION_KEYS = ("text", "turns")
SPARE_ANSWER_KEYS = ("solution", "label", "output")
# These count only if they hold a logged request, or a logged reply.
REQUEST_KEYS = ("request", "requestbody", "body", "params", "inputs")
REPLY_KEYS = ("response", "responsebody", "result", "outputs", "completion", "choices", "body")
SYSTEM_KEYS = ("system", "systemprompt", "instructions")
ID_KEYS = ("customid", "id")
CHOICE_INSTRUCTION = "Answer with the letter of the correct choice."
CHOICES_INSTRUCTION = "Answer with the letters of all the correct choices."


@dataclass(frozen=True)
class Problem:
    """With `choices`, `answer` is a letter, or several as in "A, C". `place` says where the row stands, for messages.

    Attributes:
        id: The row's `custom_id` or `id` as the data gives it, or else its number, counted from 1.
        columns: The row's cells other than its question, answer, choices and tools.
        unsent: The names of those that the prompt does not hold.
        left_out: Phrases for the parts of its chat that neither the prompt nor the answer holds.
        other_answers: Those that are accepted beside `answer`.
        row: All its cells, as the data has them.
        asked_in, answer_in: The columns of its question and its answer.
    """

    index: int
    id: str | int | float
    place: str
    messages: list[Message]
    answer: str | None
    choices: list[str]
    tools: list[dict[str, Any]]
    columns: dict[str, Any]
    unsent: list[str]
    left_out: list[str]
    other_answers: list[str]
    row: Mapping[str, Any]
    asked_in: str
    answer_in: str | None

    @property
    def question(self) -> str:
        return str(_asking(self.messages)["content"])


@dataclass(frozen=True)
class Unreadable:
    """A row that makes no problem, and the `reason`. The other fields are those of a `Problem`."""

    index: int
    id: str | int | float
    place: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How rows become problems. docs/data.md describes each option."""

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

    @property
    def question_columns(self) -> list[str]:
        return [self.question_column] if self.question_column else template_columns(self.template or "")

    @property
    def other_columns(self) -> list[str]:
        return [name for name in (self.answer_column, self.choices_column) if name]


def read_row(index: int, record: Record, options: DataOptions) -> Problem | Unreadable:
    try:
        return read_problem(index, record, options)
    except ValueError as error:
        reason = str(error)
    except RecursionError:
        return Unreadable(index, index + 1, record.place, "the JSON is nested too deeply. Flatten the row.")
    given = record.value if isinstance(record.value, Mapping) else {}
    return Unreadable(index, _identity(given, index + 1), record.place, reason)


def read_problem(index: int, record: Record, options: DataOptions) -> Problem:
    given = record.value if isinstance(record.value, Mapping) else {"question": record.value}
    row = reduce(with_path, options.question_columns + options.other_columns, dict(given))
    left_out: list[str] = []
    row, sent, messages = _read_chat(row, options, left_out)
    asked_in, logged = sent[0], _pop_reply(messages)
    opened = {name.rpartition(".")[0] for name in row if name not in given}
    others = {name: value for name, value in row.items() if name not in sent and name not in opened}
    reply_in = next((name for name in others if field_key(name) in REPLY_KEYS and logged_reply(row[name])), None)
    # A column `function` may as well hold a formula or a job title.
    functions = [n for n in _beside(others, asked_in, "functions", "function") if names_functions(decoded(row[n]))]
    tools_in = [*_beside(others, asked_in, "tools"), *functions]
    tools = [tool for name in tools_in for tool in read_tools(row[name], name)]
    asking, answers = _asking(messages), [] if logged is None or options.ignore_answers else [logged]
    beside = {name: value for name, value in others.items() if name != reply_in}
    choices = read_choices(beside, options.choices_column, asking["content"])
    answer_in, cell = None, None
    if not options.ignore_answers:
        answer_in, cell = _find_answer(others, asked_in, reply_in, options, bool(choices.texts))
    if answer_in is not None:
        names = [str(tool["function"].get("name")) for tool in tools if isinstance(tool["function"], dict)]
        cell = _as_list(cell, answer_in, bool(choices.texts), record.separator, options)
        answers = read_answers(cell, names, record.separator)
        for name in _beside(others, asked_in, "answeraliases") if answers and not choices.texts else ():
            aliases = read_answers(listed_text(row[name]) or decoded(row[name]), (), None)
            answers = list(dict.fromkeys(answers + aliases))
        if logged is not None and logged not in answers:
            if column_key(answer_in) == "label" and options.answer_column is None:
                raise ValueError(
                    f"{answer_in!r} could be the answer, or a rating of the chat's last message. Name it with "
                    "--answer-column if it is the answer, and otherwise rename it."
                )
            left_out.append(f"the assistant's last message, since {answer_in!r} gives the answer")
    if not choices.texts:
        choices = choices_from_wrong_answers(others, options.answer_column, ANSWER_KEYS, asking["content"]) or choices
    if choices.right and not options.ignore_answers:
        answers = [choices.right]
    elif choices.texts and answers:
        answers = [choices.letters(answers, options.choice_numbers)]
    if choices.texts:
        asking["content"] += choices.listed(asking["content"])
    used = {answer_in, *tools_in, *choices.columns, *opened, *(() if options.template else [asked_in])}
    used |= {name for name in sent if field_key(name) in SYSTEM_KEYS and not options.template}
    columns = {str(name): as_json(value) for name, value in row.items() if name not in used}
    unsent = {name: value for name, value in columns.items() if name not in sent}
    unsent = {name: value for name, value in unsent.items() if not _restates(value, row[asked_in], answers)}
    # Naming a column that would not have been found says where the question is, but not that it is all there.
    is_found = field_key(asked_in) in QUESTION_KEYS + SPARE_QUESTION_KEYS or is_chat(decoded(row[asked_in]))
    if options.template is None and not (options.question_column and is_found):
        waiver = f'--question-column "{asked_in}"' if is_found else f'--template "{{{asked_in}}}"'
        about_answer = ANSWER_KEYS + SPARE_ANSWER_KEYS
        beside = {name: unsent[name] for name in unsent if name != reply_in and field_key(name) not in about_answer}
        _refuse_partial(messages, asked_in, beside, answers, waiver, may_choose=not (choices.texts or tools))
    _instruct(messages, options, bool(choices.texts), several="," in "".join(answers))
    return Problem(
        index=index,
        id=_identity(given, index + 1),
        place=record.place,
        messages=messages,
        answer=next(iter(answers), None),
        choices=choices.texts,
        tools=tools,
        columns=columns,
        unsent=list(unsent),
        left_out=left_out,
        other_answers=answers[1:],
        row=given,
        asked_in=asked_in,
        answer_in=answer_in,
    )


def _restates(cell: Any, question: Any, answers: list[str]) -> bool:
    """Whether a cell is the question and its answer written out as one text for training."""
    return isinstance(cell, str) and str(question).strip() in cell and cell.rstrip().endswith(tuple(answers))


def _refuse_partial(
    messages: list[Message], asked_in: str, unsent: Mapping[str, Any], answers: list[str], waiver: str, may_choose: bool
) -> None:
    """Refuse a row of which the model may not see a part that it needs."""
    if odd := next((message["role"] for message in messages if message["role"] not in ROLES), None):
        raise ValueError(
            f"a chat template may drop a message whose role is {odd!r}. Use {', '.join(ROLES)} or, if the model "
            f"knows that role, say so with {waiver}."
        )
    prompt = "\n".join(message["content"] for message in messages)
    if may_choose:
        refuse_unsent_choices(unsent, next(iter(answers), None), prompt, waiver)
    refuse_missing_context(prompt, asked_in, unsent, waiver)


def _instruct(messages: list[Message], options: DataOptions, has_choices: bool, several: bool) -> None:
    default = (CHOICES_INSTRUCTION if several else CHOICE_INSTRUCTION) if has_choices else None
    if instruction := options.instruction or default:
        _asking(messages)["content"] += f"\n\n{instruction}"
    if options.system is not None:
        if messages[0]["role"] == "system":
            raise ValueError("the chat has a system message already. Leave out --system.")
        messages.insert(0, {"role": "system", "content": options.system})


def _find_answer(
    row: Mapping[str, Any], asked_in: str, reply_in: str | None, options: DataOptions, has_choices: bool
) -> tuple[str | None, Any]:
    """The column of the answer, or else the field one level down that holds it, and its cell."""
    if column_key(asked_in) == "turns" and options.answer_column is None:
        return None, None  # MT-Bench has a `reference` for a few of its rows, with a text for each turn.
    names = (ANSWER_KEYS, PICK_KEYS if has_choices else (), SPARE_ANSWER_KEYS)
    column = find_column(row, "--answer-column", options.answer_column, *names) or reply_in
    if column is None or (blank(row[column]) and options.answer_column is None):
        holders = [name for name in row if isinstance(decoded(row[name]), Mapping) and name != reply_in]
        row = reduce(with_fields, holders, dict(row))
        inner = [name for name in row if "." in str(name) and not blank(row[name])]
        tiers = (("groundtruth",), ANSWER_KEYS)
        keys = (tuple(column_key(name) for name in inner if field_key(name) in tier) for tier in tiers)
        column = find_column(row, "--answer-column", None, *keys) or column
    cell = None if column is None else row[column]
    return column, cell[:1] if column_key(asked_in) == "turns" and isinstance(cell, list) else cell


def _as_list(cell: Any, column: str, has_choices: bool, separator: str | None, options: DataOptions) -> Any:
    """A table has only text, so a cell that spells a list of texts could be accepted answers, or the answer itself."""
    plural = field_key(column).endswith(("answers", "aliases"))
    if separator and plural and isinstance(found := decoded(cell), Mapping):
        return found
    listed = listed_text(cell)
    if plural and not (listed or has_choices or options.answer_column) and isinstance(cell, str) and "; " in cell:
        raise ValueError(
            f"the answer {cell[:80]!r} could be one value or several accepted ones. Write accepted ones as a list, "
            'such as ["a", "b"], or name a column of single answers with --answer-column.'
        )
    if listed is None or not (separator or plural):
        return cell
    if field_key(column) == "answer" and not has_choices and options.answer_column is None:
        raise ValueError(
            f"the answer {cell[:80]} could be one value or several accepted ones. For one value, pass "
            f'--answer-column "{column}". For accepted ones, call the column `answers`.'
        )
    return listed if plural or has_choices else cell


def _identity(row: Mapping[str, Any], number: int) -> str | int | float:
    given = (as_json(cell) for key in ID_KEYS for name, cell in row.items() if column_key(name) == key)
    return next((cell for cell in given if isinstance(cell, str | int | float) and not blank(cell)), number)


def _read_chat(
    row: dict[str, Any], options: DataOptions, left_out: list[str]
) -> tuple[dict[str, Any], list[str], list[Message]]:
    """The row with the fields of any request in it as columns, the columns that hold its messages, and those."""
    if options.template is not None:
        question, sent = fill(options.template, row)
        return row, sent, read_messages(question, left_out)
    row, asked_in, chat = _find_chat(row, options.question_column)
    joined: list[str] = []
    if not is_chat(chat):
        if column_key(asked_in) == "turns" and isinstance(turns := decoded(chat), list) and turns:
            chat = turns[0]
            left_out += ["the turns after the first, which need the model's replies"] * (len(turns) > 1)
        taken = {column_key(name) for name in (asked_in, *options.other_columns)}
        beside = {name: cell for name, cell in row.items() if column_key(name) not in taken}
        beside = {name: cell for name, cell in beside.items() if not asked_in.startswith(f"{name}.")}
        beside = {name: cell for name, cell in beside.items() if not logged_reply(cell)}
        if not isinstance(chat, list):
            chat, joined = with_context(cell_text(chat, "question"), asked_in, beside)
    messages = read_messages(chat, left_out)
    # Beside a bare question, a `system` of a word or two could mean anything.
    keys = ["systemprompt"]
    if is_chat(chat) or any(len(str(row[name]).split()) > 2 for name in _beside(row, asked_in, "system")):
        keys.append("system")
    if field_key(asked_in) == "input" and (is_chat(chat) or _beside(row, asked_in, "model")):
        keys.append("instructions")
    if options.system is None and messages and messages[0]["role"] != "system":
        for name in _beside(row, asked_in, *keys):
            system = decoded(row[name]) if is_chat(decoded(row[name])) else row[name]
            if is_chat(system) or (isinstance(system, str) and system.strip()):
                return row, [asked_in, name, *joined], read_messages(system, left_out, "system") + messages
    return row, [asked_in, *joined], messages


def _find_chat(row: dict[str, Any], named: str | None) -> tuple[dict[str, Any], str, Any]:
    """Go down through requests to the question or the chat. Gives the wider row, the column, and what it holds."""
    instructs = not named and any(column_key(name) == "instruction" and not blank(row[name]) for name in row)
    asking = {name: cell for name, cell in row.items() if not (instructs and _is_bare_input(name, cell))}
    column = find_column(asking, "--question-column", named, QUESTION_KEYS, SPARE_QUESTION_KEYS, REQUEST_KEYS)
    column = column or next((name for name in row if field_key(name) in CHAT_KEYS), None)
    while column is not None:
        cell, is_request = row[column], field_key(column) in REQUEST_KEYS
        value = decoded(cell)
        if is_chat(value):
            return row, column, value
        if isinstance(value, Mapping):
            inner = find_column(value, "--question-column", None, QUESTION_KEYS, REQUEST_KEYS)
            # Other JSON text may be the question as it stands.
            if inner and (value is cell or is_request or "model" in value or is_chat(value[inner])):
                row, column = with_fields(row, column), f"{column}.{inner}"
                continue
        if isinstance(cell, str):
            refuse_broken_chat(cell)
            cell = parse_json(cell, f"column {column!r}") if field_key(column) in CHAT_KEYS else cell
        if is_request and named is None and not isinstance(value, Mapping | list):
            raise ValueError(f"{column!r} holds no request in JSON, and no other {_no_question(row)}")
        if isinstance(cell, Mapping) or (is_request and named is None):
            row = with_fields(row, column)
            break
        return row, column, cell
    raise ValueError(f"no {_no_question(row)}")


def _no_question(row: Mapping[str, Any]) -> str:
    return (
        f"column holds the question. Name one with --question-column: {list(row)}. To send several, join them as in "
        '--template "{Subject}: {Body}".'
    )


def _is_bare_input(name: str, cell: Any) -> bool:
    return column_key(name) == "input" and isinstance(cell, str) and not is_chat(decoded(cell))


def _beside(row: Mapping[str, Any], column: str, *keys: str) -> list[str]:
    """The columns with one of `keys` that are in the same request as `column`, or in what holds that."""
    return [name for name in row if field_key(name) in keys and column.startswith(str(name).rpartition(".")[0])]


def _pop_reply(messages: list[Message]) -> str | None:
    """Take the assistant's message off the end of a chat, and give its answer."""
    last = messages[-1] if messages else {}
    is_reply = last.get("role") == "assistant"
    if not (last.get("content") or last.get("tool_calls") or last.get("role") == "tool"):
        raise ValueError(f"the {'logged reply' if is_reply else 'question'} is empty. Fill it in, or remove the row.")
    answer = reply_text(messages.pop()) if is_reply else None
    if not messages or messages[-1]["role"] == "assistant":
        raise ValueError("the chat has no question to answer. End it with a user's message.")
    return answer


def _asking(messages: list[Message]) -> Message:
    """The last message that is not a tool's result or a call for one."""
    return next((each for each in reversed(messages) if each["role"] not in ("tool", "assistant")), messages[-1])
