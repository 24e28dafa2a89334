"""Turn a chat in any usual layout into the one that transformers' chat templates take.

The layouts differ in their names, and in whether a call, a result or a thought is a field of a message, a block of its
content or an item between messages. So each becomes a block first, and one function builds messages from blocks.
"""

import json
from collections.abc import Mapping
from typing import Any

from hf_copt.evaluation.data.cells import as_json, blank, cell_text, column_key, decoded, parse_json
from hf_copt.evaluation.graders.tool_calls import as_call

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_NAMES = (
    {role: role for role in ROLES}
    | {"human": "user"}
    | dict.fromkeys(("gpt", "ai", "model", "function_call"), "assistant")
    | dict.fromkeys(("function", "function_response", "observation"), "tool")
)
# The types of blocks.
_TEXTS = ("text", "input_text", "output_text", "refusal")
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")
_CALLS = ("tool_use", "function_call", "tool_call")
_RESULTS = ("tool_result", "function_call_output")
# The `column_key`s of fields.
_CONTENT_FIELDS = ("content", "value", "toolcalls", "functioncall", "refusal")
_BLOCK_FIELDS = ("text", "thinking", "summary", "name", "content", "output")
_THOUGHT_FIELDS = ("reasoningcontent", "reasoning", "thinking")
_BOOKKEEPING = ("id", "status", "phase", "annotations", "cachecontrol", "timestamp", "weight")


def is_chat(value: Any) -> bool:
    """Whether `value` is a message or a block, or a list that holds one."""
    if isinstance(value, list):
        return any(map(is_chat, value))
    fields = _fields(value)
    if role := _role(fields):
        return "content" in fields or (role in ROLES and not fields.keys().isdisjoint(_CONTENT_FIELDS))
    return fields.get("type") in _TEXTS + _THOUGHTS + _CALLS + _RESULTS and not fields.keys().isdisjoint(_BLOCK_FIELDS)


def read_messages(value: Any, left_out: list[str], role: str = "user") -> list[Message]:
    """The messages in `value`. Bare text is spoken by `role`. What no message can hold is named in `left_out`."""
    single = value if isinstance(value, list) or is_chat(value) else {"role": role, "content": value}
    items: Any = single if isinstance(single, list) else [single]
    if items and all(isinstance(turn, list) for turn in items):
        if len(items) > 1:
            raise ValueError(f"the chat has {len(items)} lists of turns, without the replies between them. Give one.")
        items = items[0]
    turns: list[tuple[str, list[Any]]] = []
    after_block = False
    for item in items:
        fields = _fields(item)
        if item_role := _role(fields):
            blocks = _blocks(item, item_role, left_out)
        elif isinstance(fields.get("type"), str):
            item_role, blocks = role if fields["type"] in (*_TEXTS, *_RESULTS) else "assistant", [item]
        else:
            raise ValueError('each message must be {"role": "...", "content": "..."}.')
        # A thought, a text and calls that are logged as separate items are one turn.
        is_block = not _role(fields)
        if turns and turns[-1][0] == item_role and (is_block or (after_block and item_role == "assistant")):
            turns[-1][1].extend(blocks)
        else:
            turns.append((item_role, blocks))
        after_block = is_block
    return [message for turn in turns for message in _messages(*turn, left_out)]


def read_tools(value: Any, column: str) -> list[dict[str, Any]]:
    """Each tool as `{"type": "function", "function": schema}`."""
    value = [] if blank(value) else parse_json(value, f"column {column!r}") if isinstance(value, str) else value
    tools = _without_nulls(as_json([value] if isinstance(value, Mapping) else value))
    if not names_functions(tools) and tools != []:
        raise ValueError(f'column {column!r} must hold a list of {{"type": "function", "function": {{...}}}}.')
    for tool in tools:
        if "input_schema" in tool:
            tool["parameters"] = tool.pop("input_schema")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def names_functions(value: Any) -> bool:
    """Whether `value` is a tool or a call of one, or a list of those."""
    items = value if isinstance(value, list) else [value]
    return bool(items) and all(
        isinstance(item, Mapping) and ("function" in item or "name" in item) and not _role(_fields(item))
        for item in items
    )


def _fields(item: Any) -> dict[str, Any]:
    return {column_key(key): value for key, value in item.items()} if isinstance(item, Mapping) else {}


def _role(fields: Mapping[str, Any]) -> str | None:
    name = fields.get("role") or fields.get("from")
    if isinstance(name, str):
        return _ROLE_NAMES.get(name.strip().lower(), name.strip().lower())
    if fields.get("type") in ("system", "human", "ai", "tool"):
        return _ROLE_NAMES[fields["type"]]
    return "assistant" if fields.get("toolcalls") else None


def _blocks(message: Mapping[str, Any], role: str, left_out: list[str]) -> list[Any]:
    """The fields of a message, as blocks."""
    fields = _fields(message)
    content, calls = fields.get("content", fields.get("value")), fields.get("toolcalls") or fields.get("functioncall")
    if fields.keys().isdisjoint(_CONTENT_FIELDS):
        raise ValueError('each message must be {"role": "...", "content": "..."}, perhaps with "tool_calls".')
    if "function_call" in (fields.get("role"), fields.get("from")):
        content, calls = None, content
    thought = next((name for name in _THOUGHT_FIELDS if isinstance(fields.get(name), str) and fields[name]), None)
    used = {"role", "from", "type", *_CONTENT_FIELDS, *_BOOKKEEPING, *(_THOUGHT_FIELDS if thought else ())}
    used |= {"toolcallid", "name"} if role == "tool" else set()
    left_out += [f"a message's {name!r}" for name, value in message.items() if value and column_key(name) not in used]
    if role == "tool":
        named = {"call_id": fields.get("toolcallid"), "name": fields.get("name")}
        return [{"type": "tool_result", "content": content, **named}]
    blocks = list(content) if isinstance(content, list) else [{"type": "text", "text": content}]
    if blank(content):
        blocks = [{"type": "text", "text": fields["refusal"]}] if fields.get("refusal") else []
    if thought:
        blocks.append({"type": "thinking", "thinking": fields[thought]})
    calls = decoded(calls) or []
    return blocks + [{"type": "tool_call", "call": call} for call in (calls if isinstance(calls, list) else [calls])]


def _messages(role: str, blocks: list[Any], left_out: list[str]) -> list[Message]:
    """A message for each tool's result in one turn, and then one for the rest of it."""
    results, texts, thoughts, calls = [], [], [], []
    for block in blocks:
        kind = block.get("type") if isinstance(block, Mapping) else None
        if kind in _RESULTS:
            results.append(_result(block, left_out))
        elif kind in _CALLS:
            calls.append(_call(as_json(block.get("call", block))))
        elif kind in _THOUGHTS:
            thought = next(filter(None, map(block.get, ("thinking", "text", "content", "summary"))), "")
            parts = thought if isinstance(thought, list) else [{"type": "text", "text": thought}]
            thoughts.append("\n".join(map(_text, parts)))
            left_out += [] if thoughts[-1] else ["encrypted reasoning"]
        else:
            texts.append(_text(block))
    message: Message = {"role": role, "content": "\n".join(texts)}
    if calls:
        message["tool_calls"] = calls
    if any(thoughts):
        message["reasoning_content"] = "\n".join(filter(None, thoughts))
    return results if results and len(results) == len(blocks) else [*results, message]


def _text(block: Any) -> str:
    kind = block.get("type") if isinstance(block, Mapping) else type(block).__name__
    if kind not in (*_TEXTS, "summary_text", "reasoning_text"):
        raise ValueError(f"a message has a part of type {kind!r}, and only text and tool calls are read. Remove it.")
    return cell_text(block.get("refusal" if block.get("text") is None else "text"), "message")


def _result(block: Mapping[str, Any], left_out: list[str]) -> Message:
    value: Any = block.get("output") if block.get("content") is None else block["content"]
    kinds = [_fields(part).get("type") for part in value] if isinstance(value, list) else []
    parts = (*_TEXTS, "image_url", "input_image", "input_file")  # Any other list is the tool's own JSON.
    if kinds and all(kind in parts or (kind and "tool_use_id" in block) for kind in kinds):
        value = "\n".join(map(_text, value))
    elif isinstance(value, Mapping | list):
        value = json.dumps(as_json(value), ensure_ascii=False)
    else:
        value = cell_text(value, "tool's result")
    left_out += ["a result's 'is_error'"] if block.get("is_error") else []
    named = {"tool_call_id": block.get("call_id") or block.get("tool_use_id"), "name": block.get("name")}
    return {"role": "tool", "content": value} | {k: cell_text(item, k) for k, item in named.items() if not blank(item)}


def _call(call: Any) -> dict[str, Any]:
    name, arguments = as_call(call)
    number = call.get("call_id" if call.get("type") == "function_call" else "id")
    identity = {} if number is None else {"id": str(number)}
    return {**identity, "type": "function", "function": {"name": name, "arguments": _without_nulls(arguments)}}


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
