"""Read a row's expected answer: text, tool calls, or what a logged reply says after its thought."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from hf_copt.core.formats.families import FAMILIES
from hf_copt.evaluation.data.cells import Number, as_json, cell_text, decoded, refuse_broken_chat
from hf_copt.evaluation.data.chats import Message, is_chat, names_functions, read_messages
from hf_copt.evaluation.graders.text import literal
from hf_copt.evaluation.graders.tool_calls import ANY_OF, as_call, calls_tool, read_calls, spelt

_WRAPPERS = ("choices", "message", "messages", "output", "body")
# The fields under which SQuAD, TriviaQA and their like keep the wordings of an answer.
_WORDINGS = ("text", "value", "aliases", "target", "spans")
_QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')\s*,?""")
_CUT_SHORT = {"finish_reason": "length", "stop_reason": "max_tokens", "status": "incomplete"}
_THOUGHT_MARKERS = {family.format.open_marker: family.format.close_marker for family in FAMILIES} | {
    f"<{tag}>": f"</{tag}>" for tag in ("thinking", "thought", "reasoning")
}


def logged_reply(value: Any, whole: bool = False) -> Any:
    """The messages in an API's response, or in its first choice. `None` if `value` is nothing of the kind.

    With `whole`, one that was cut short is refused.
    """
    value = decoded(value)
    first = value[0] if isinstance(value, list) and value else value
    fields = first if isinstance(first, Mapping) else {}
    inside = (logged_reply(fields[name], whole) for name in _WRAPPERS if name in fields)
    reply = value if is_chat(value) else next(filter(None, inside), None)
    if whole and reply and any(fields.get(name) == reason for name, reason in _CUT_SHORT.items()):
        raise ValueError(
            "the logged reply ran out of tokens, so it is no answer. Remove the row, or pass --ignore-answers."
        )
    return reply


def listed_text(value: Any) -> list[str] | None:
    """The texts of a list that a table's cell spells in JSON, in Python or, without commas, as NumPy prints it."""
    found = literal(value) if isinstance(value, str) and value.startswith("[") else []
    is_list = found and isinstance(found[0], list) and found[0] and all(isinstance(each, str) for each in found[0])
    return next(iter(literal(_QUOTED.sub(r"\1,", value))), None) if is_list else None


def read_answers(value: Any, tools: Collection[str], separator: str | None) -> list[str]:
    """Each accepted answer in a cell. `tools` are the row's tools' names, and `separator` is that of delimited text."""
    data = value if isinstance(value, str) and calls_tool(value) else decoded(value)
    # JSON text is a call only if it has arguments: {"function": "..."} may well be the answer as it stands.
    if names_functions(data) and (data is value or re.search(r'"(arguments|input|args)"', value)):
        return [spelt([as_call(call) for call in as_json(data if isinstance(data, list) else [data])])]
    if reply := logged_reply(data, whole=True):
        return list(filter(None, [reply_text(read_messages(reply, [], "assistant")[-1])]))
    if calls := _calls_by_name(data if isinstance(data, list) else [data], tools):
        return [calls]
    return list(dict.fromkeys(filter(None, (_answer(each, separator) for each in _wordings(value)))))


def _wordings(value: Any) -> list[Any]:
    if isinstance(value, Mapping) and not value.keys().isdisjoint(_WORDINGS):
        return [each for name in _WORDINGS if name in value for each in _wordings(value[name])]
    if not isinstance(value, list):
        return [value]
    if len(value) > 1 and all(isinstance(each, Number | int | float | list) for each in value):
        raise ValueError(
            "the answer is a list, which could be one value or several accepted ones. Write one value as text, such "
            'as "[1, 2]", and accepted ones as a list of texts, such as ["1", "2"].'
        )
    return [each for item in value for each in (_wordings(item) if isinstance(item, Mapping) else [item])]


def _answer(value: Any, separator: str | None) -> str:
    answer = cell_text(value, "answer")
    refuse_broken_chat(answer)
    answer = _after_thought(answer).replace("\N{NO-BREAK SPACE}", " ")
    if separator == ";" and re.fullmatch(
        r"\W{0,3}\d[\d.\s'\u2019]*,\d+(?:[eE][-+]?\d+|\s?[^\d\s,)\]}]{1,12})?", answer
    ):
        raise ValueError(
            f"the comma in the answer {answer!r} could mark decimals or thousands. Write a decimal point, and no "
            "thousands separator."
        )
    if separator and re.fullmatch(r"\d\d?[-. ]+(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)", answer):
        raise ValueError(
            f"the answer {answer!r} looks like a fraction that a spreadsheet turned into a date. Format the column "
            "as text and type it again; spell out the month of a real date."
        )
    return answer


def reply_text(message: Message) -> str | None:
    """What an assistant's message answers: its tool calls, if it makes any."""
    if message["role"] != "assistant":
        raise ValueError("the logged reply does not end with the assistant's message. Name another --answer-column.")
    calls = [as_call(call) for call in message.get("tool_calls", ())]
    return spelt(calls) or _after_thought(message["content"]) or None


def _after_thought(text: str) -> str:
    """`text` less the thought that it starts with. A thought that was cut short leaves nothing."""
    for opening, closing in _THOUGHT_MARKERS.items():
        thought, closed, rest = text.partition(closing)
        # Where the prompt opens the thought, the reply has only its end. A marker that is quoted ends nothing.
        ends = closed and rest and thought[-1:] not in (" ", "`", "'", '"') and opening not in thought
        if ends or (text.startswith(opening) and (closed or "\n" in text)):
            return rest.strip()
    return text


def _calls_by_name(items: list[Any], tools: Collection[str]) -> str | None:
    """Calls of `tools` that are given as Python, `f(a=1)`, or with each argument's right values, `{f: {a: [1]}}`."""
    calls = [re.fullmatch(r"\[?([\w.]+)\(.*\)\]?", item.strip(), re.S) for item in items if isinstance(item, str)]
    if calls and all(call and call[1] in tools for call in calls):
        if not (text := spelt(read_calls("\n".join(["<tool_call>", *map(str, items)])))):
            raise ValueError(f"the call {items[0][:80]!r} cannot be read. Name each argument, as in f(a=1).")
        return text
    if items and all(isinstance(item, Mapping) and len(item) == 1 and next(iter(item)) in tools for item in items):
        return spelt([(name, _any_of(given)) for item in as_json(items) for name, given in item.items()])
    return None


def _any_of(value: Any) -> Any:
    """BFCL lists the right values of each argument, and of each field inside one. "" means that it may be left out."""
    if isinstance(value, dict) and all(isinstance(listed, list) for listed in value.values()):
        return {name: {ANY_OF: [None if v == "" else _any_of(v) for v in listed]} for name, listed in value.items()}
    return [_any_of(item) for item in value] if isinstance(value, list) else value
