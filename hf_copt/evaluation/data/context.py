"""The columns beside a question without which it cannot be answered. They are sent with it, or the row is refused."""

import json
from collections.abc import Mapping
from typing import Any

from hf_copt.evaluation.data.cells import as_json, blank, cell_text, decoded, field_key
from hf_copt.evaluation.graders.text import is_sentence

CONTEXT_KEYS = (
    *("context", "contexts", "ctxs", "retrievedcontexts", "passage", "passages", "story", "paragraph", "paragraphs"),
    *("article", "document", "documents", "body", "background", "premise", "hypothesis", "table", "schema"),
)
# These may as well hold the solution, or a label.
DOUBTFUL_KEYS = ("text", "code", "content", "sentence", "snippet", "startercode", "dialogue", "dialog", "transcript")
# What these hold cannot be joined to a question as text.
UNSENDABLE_KEYS = ("history", "chathistory", "conversation", "previousresponseid", "image", "images", "audio", "video")
CODE_QUESTION = (
    'What is the output of this code for this input? End with "Answer:" and the value.\n\nCode:\n{}\n\nInput:\n{}'
)


def with_context(question: str, asked_in: str, others: Mapping[str, Any]) -> tuple[str, list[str]]:
    """`question` after the context that it does not hold already, and the columns that were joined to it."""
    code = next((name for name in others if field_key(name) == "code" and _is_passage(others[name])), None)
    if code and field_key(asked_in) == "input" and not is_sentence(_words(question)):
        return CODE_QUESTION.format(others[code], question), [code]
    texts = {name: _text(others[name]) for name in others if field_key(name) in CONTEXT_KEYS}
    new = {name: text for name, text in texts.items() if text not in question}
    parts = [f"{name}:\n{text}" if len(new) > 1 else text for name, text in new.items()]
    return "\n\n".join([*parts, question]) if question else "", list(texts)


def refuse_missing_context(prompt: str, asked_in: str, unsent: Mapping[str, Any]) -> None:
    for name, value in unsent.items():
        key = field_key(name)
        needed = key in CONTEXT_KEYS or key in UNSENDABLE_KEYS or (key in DOUBTFUL_KEYS and _is_passage(value))
        if needed and decoded(value) and _text(value) not in prompt:
            join = "" if key in UNSENDABLE_KEYS else f'Send it with --template "{{{name}}} {{{asked_in}}}". '
            raise ValueError(
                f"the model would not see {name!r}, which may be part of the problem. {join}If the question needs "
                f'nothing of it, say so with --question-column "{asked_in}".'
            )


def _is_passage(value: Any) -> bool:
    return isinstance(value, str) and (is_sentence(value) or "\n" in value.strip() or "return " in value)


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
