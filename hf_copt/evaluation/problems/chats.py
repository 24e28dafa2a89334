"""Read a chat and its tools, as transformers' chat templates take them."""

import json
from collections.abc import Mapping
from typing import Any

from hf_copt.evaluation.graders.tool_calls import as_call, spelt
from hf_copt.evaluation.problems.cells import as_json, blank, cell_text, column_key, parse_json

Message = dict[str, Any]


def read_messages(value: Any) -> list[Message]:
    """The messages in a list of them, or the one that asks a bare question."""
    given = value if isinstance(value, list) else [{"role": "user", "content": value}]
    messages = [_message(message) for message in given]
    last = messages[-1] if messages else {}
    if not (last.get("content") or last.get("tool_calls") or last.get("role") == "tool"):
        raise ValueError("the question is empty. Fill it in, or remove the row.")
    return messages


def read_tools(value: Any, column: str) -> list[dict[str, Any]]:
    """Each tool as `{"type": "function", "function": schema}`."""
    value = [] if blank(value) else parse_json(value, f"column {column!r}") if isinstance(value, str) else value
    tools = _without_nulls(as_json(value))
    if not isinstance(tools, list) or not all(isinstance(t, dict) and ("function" in t or "name" in t) for t in tools):
        raise ValueError(f'column {column!r} must hold a list of {{"type": "function", "function": {{...}}}}.')
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def reply_text(message: Message) -> str:
    """What an assistant's message answers: its tool calls, if it makes any."""
    return spelt([as_call(call) for call in message.get("tool_calls", ())]) or str(message["content"])


def calls_in(value: Any) -> str | None:
    """The text of the tool calls that an answer's cell holds, if it holds any."""
    calls = value if isinstance(value, list) else [value]
    if calls and all(isinstance(call, Mapping) and {"function", "name"} & call.keys() for call in calls):
        return spelt([as_call(call) for call in as_json(calls)])
    return None


def _message(message: Any) -> Message:
    fields = {column_key(key): item for key, item in message.items()} if isinstance(message, Mapping) else {}
    calls = fields.get("toolcalls") or []
    if not isinstance(fields.get("role"), str) or not isinstance(calls, list) or not ("content" in fields or calls):
        raise ValueError('each message must be {"role": "...", "content": "..."}, perhaps with a list of "tool_calls".')
    role = fields["role"].strip().lower()
    result: Message = {"role": role, "content": _content(fields.get("content"), role)}
    if calls:
        result["tool_calls"] = [_call(call) for call in as_json(calls)]
    if role == "tool":
        named = {name: fields.get(column_key(name)) for name in ("tool_call_id", "name")}
        result |= {name: cell_text(item, name) for name, item in named.items() if not blank(item)}
    return result


def _content(value: Any, role: str) -> str:
    parts = value if isinstance(value, list) else []
    if parts and all(isinstance(part, Mapping) and part.get("type") == "text" for part in parts):
        return "\n".join(cell_text(part.get("text"), "question") for part in parts)
    if role == "tool" and isinstance(value, Mapping | list):
        return json.dumps(as_json(value), ensure_ascii=False)
    return cell_text(value, "question")


def _call(call: Any) -> dict[str, Any]:
    name, arguments = as_call(call)
    identity = {"id": str(call["id"])} if call.get("id") is not None else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": _without_nulls(arguments)}}


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
