"""The columns beside a question without which it cannot be answered. They are sent with it, or the row is refused."""

import json
import re
from collections.abc import Mapping
from typing import Any

from hf_copt.evaluation.data.cells import as_json, blank, cell_text, decoded, field_key
from hf_copt.evaluation.graders.text import is_sentence

CONTEXT_KEYS = (
    *("context", "contexts", "ctxs", "retrievedcontexts", "passage", "passages", "story", "paragraph", "paragraphs"),
    *("article", "document", "documents", "body", "background", "premise", "hypothesis", "table", "schema"),
)
# Prose under any other name may be a context too, unless the name says that it is about the answer or the row.
_NO_CONTEXT = re.compile(
    ".*(answer|solution|explanation|rationale|output).*|exp|cot(content)?|reasoning|.*response|completion|rubrics?"
    "|chosen|rejected|tests?(list|cases)?|kwargs|meta(data|info)?|extrainfo|rewardmodel"
)
# What these hold cannot be joined to a question as text.
UNSENDABLE_KEYS = ("history", "chathistory", "conversation", "previousresponseid", "image", "images", "audio", "video")
# These fields of a request say what its reply must be, unless they have one of these values.
_DEMANDS = ("responseformat", "toolchoice", "functioncall", "stop", "stopsequences")
_NO_DEMAND = ("auto", "text", {"type": "auto"}, {"type": "text"})
CODE_QUESTION = (
    'What is the output of this code for this input? End with "Answer:" and the value.\n\nCode:\n{}\n\nInput:\n{}'
)


def with_context(question: str, asked_in: str, others: Mapping[str, Any]) -> tuple[str, list[str]]:
    """`question` after the context that it does not hold already, and the columns that were joined to it.

    An instruction is followed by its `input`, as in Alpaca.
    """
    if field_key(asked_in) == "instruction" and (given := [name for name in others if field_key(name) == "input"]):
        question, joined = with_context(question, "", others)
        return f"{question}\n\n{_text(others[given[0]])}".strip(), [*joined, given[0]]
    code = next((name for name in others if field_key(name) == "code" and _is_passage(others[name])), None)
    if code and field_key(asked_in) == "input" and not is_sentence(_words(question)):
        return CODE_QUESTION.format(others[code], question), [code]
    texts = {name: _text(others[name]) for name in others if field_key(name) in CONTEXT_KEYS}
    new = {name: text for name, text in texts.items() if text not in question}
    parts = [f"{name}:\n{text}" if len(new) > 1 else text for name, text in new.items()]
    return "\n\n".join([*parts, question]) if question else "", list(texts)


def refuse_missing_context(prompt: str, asked_in: str, unsent: Mapping[str, Any], waiver: str) -> None:
    """`waiver` is the flag with which the user says that the question stands by itself."""
    for name, value in unsent.items():
        if _demands(field_key(name), decoded(value)):
            raise ValueError(
                f"the model would not be held to {name!r}. Ask for what you need with --instruction, and say that "
                f"the rows can run without it with {waiver}."
            )
        # A hint is help that the question can do without, and the user's own --system replaces the rows'.
        if field_key(name) not in ("hint", "hints", "system", "systemprompt") and may_be_context(name, value, prompt):
            can_join = field_key(name) not in UNSENDABLE_KEYS
            join = f'Send it with --template "{{{name}}} {{{asked_in}}}". ' * can_join
            raise ValueError(
                f"the model would not see {name!r}, which may be part of the problem. {join}If the question needs "
                f"nothing of it, say so with {waiver}."
            )


def may_be_context(name: str, value: Any, prompt: str) -> bool:
    """Whether a column holds something that `prompt` lacks, and may need."""
    if (key := field_key(name)) in CONTEXT_KEYS + UNSENDABLE_KEYS:
        return bool(decoded(value)) and _text(value) not in prompt
    return not _NO_CONTEXT.fullmatch(key) and _has_new_prose(decoded(value), prompt)


def _has_new_prose(value: Any, prompt: str) -> bool:
    if isinstance(value, Mapping):
        return any(may_be_context(name, cell, prompt) for name, cell in value.items())
    if isinstance(value, list):
        return any(_has_new_prose(item, prompt) for item in value)
    return _is_passage(value) and _text(value) not in prompt


def _demands(key: str, value: Any) -> bool:
    if key in ("text", "outputconfig") and isinstance(value, Mapping):
        key, value = "responseformat", value.get("format")
    return key in _DEMANDS and bool(value) and value not in _NO_DEMAND


def _is_passage(value: Any) -> bool:
    """Whether a cell is prose or code, rather than a name or a label."""
    if not isinstance(value, str):
        return False
    is_short_sentence = len(value.split()) > 2 and value.rstrip().endswith((".", "?", "!"))
    return is_sentence(value) or is_short_sentence or "\n" in value.strip() or ("return " in value and "(" in value)


def _words(text: str) -> str:
    """The words of `text`, unless it opens as a call's arguments do."""
    return text if text[:1].isupper() and not text.startswith(("True", "False", "None")) else ""


def _text(value: Any) -> str:
    if blank(value) or value == []:
        return ""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(cell_text(item, "context") for item in value)
    if isinstance(value, Mapping | list):
        return json.dumps(as_json(value), ensure_ascii=False)
    return cell_text(as_json(value), "context")
