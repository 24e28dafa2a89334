"""Find a row's columns, and read its cells."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from hf_copt.core.validation import suggestion

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_CHAT_START = re.compile(
    r"""[\[{].{0,2000}?["']((role|from)["']\s*:\s*["'](system|user|assistant|human|gpt)["']|arguments["']\s*:)""", re.S
)


class Number(str):
    """A JSON number in its own spelling, since `1.10` and `1e3` are answers, not measurements."""


def parse_json(text: str, place: str) -> Any:
    """JSON, with a `Number` for each number."""
    try:
        return json.loads(text, parse_int=Number, parse_float=Number, parse_constant=lambda _: None)
    except RecursionError as error:
        raise ValueError(f"{place}: the JSON is nested too deeply. Give each row as a flat object.") from error
    except json.JSONDecodeError as error:
        line = f", line {error.lineno}" if "\n" in text.rstrip() else ""
        raise ValueError(f"{place}{line}: invalid JSON ({error.msg}, column {error.colno}). Correct it.") from error


def decoded(value: Any) -> Any:
    """The list or object that a cell holds as JSON text, as in a CSV export. Any other cell as it is."""
    if isinstance(value, str) and re.match(r'\s*"?[\[{]', value):
        with suppress(ValueError):  # Then it is text.
            if isinstance(found := decoded(parse_json(value, "")), list | dict):
                return found
    return value


def refuse_broken_chat(text: str) -> None:
    """Messages that were cut short, or saved as Python prints them, must not pass for a question or an answer."""
    if _CHAT_START.match(text):
        try:
            json.JSONDecoder().raw_decode(text)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"the cell {text[:40]!r} holds messages or calls, but is not JSON ({error}). Save it with json.dumps."
            ) from error


def as_json(value: Any) -> Any:
    """`value` in strict JSON types, with numbers as numbers."""
    if isinstance(value, Number):
        value = json.loads(value)
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    return value if isinstance(value, str | int | None) else str(value)


@lru_cache(maxsize=1 << 16)
def column_key(name: object) -> str:
    """A column's name without regard to letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def field_key(name: object) -> str:
    """The `column_key` of the last part of a dotted name."""
    return column_key(str(name).rpartition(".")[2])


def with_fields(row: Mapping[str, Any], name: str) -> dict[str, Any]:
    """`row`, with a column `name.field` for each field or item that the column `name` holds."""
    value = decoded(row[name])
    fields = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list) else ()
    return {f"{name}.{field}": cell for field, cell in fields} | dict(row)


def with_path(row: Mapping[str, Any], path: str) -> dict[str, Any]:
    """`row`, with a column for a dotted `path` such as `response.choices.0.text`, and for those beside it."""
    if path not in row and re.search(r"[.\[]-\d", path):
        raise ValueError(f"{path!r} counts from the end of a list. Count from 0, or name the whole list.")
    for dot in re.finditer(r"[.\[]", path):
        names = {column_key(name): name for name in row}
        if column_key(path) not in names and (parent := column_key(path[: dot.start()])) in names:
            row = with_fields(row, names[parent])
    return dict(row)


def find_column(row: Mapping[str, Any], flag: str, named: str | None, *tiers: tuple[str, ...]) -> str | None:
    """The column that the user `named` with `flag`, or else the only one in the first tier of keys that has any.

    Clients and merged data sets write unset fields as nulls, so a blank column counts only if all are blank.
    """
    if named is not None and named in row:
        return named
    keyed = [
        [name for name in row if column_key(name) in keys] for keys in ([(column_key(named),)] if named else tiers)
    ]
    filled = [[name for name in names if not blank(row[name])] for names in keyed]
    if found := next(filter(None, filled + keyed), None):
        if len(found) > 1:
            join = ", or join them with --template" if flag == "--question-column" else ""
            raise ValueError(f"each of {found} could be the right column. Choose one with {flag}{join}.")
        return found[0]
    if named is not None:
        raise ValueError(f"there is no column {named!r} for {flag}. {suggestion(named, map(str, row))}")
    return None


def blank(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(not isinstance(cell, Mapping) and blank(cell) for cell in value.values())
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())


def cell_text(value: Any, what: str) -> str:
    if isinstance(value, Mapping | list | tuple | bytes):
        raise ValueError(f"the {what} is a {type(value).__name__}. Give it as text or a number.")
    if blank(value):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    if re.search("[\ud800-\udfff]", text):
        raise ValueError(f"the {what} holds half of a surrogate pair, which is not text. Remove it.")
    return text.replace("\r\n", "\n").strip()


def template_columns(template: str) -> list[str]:
    return [name for name in _PLACEHOLDER.findall(template) if name]


def fill(template: str, row: Mapping[str, Any]) -> tuple[str, list[str]]:
    """`template` with a cell for each `{column}`, and the columns used. A doubled brace is a brace."""
    used: list[str] = []

    def cell(placeholder: re.Match[str]) -> str:
        if placeholder[1] is None:
            return placeholder[0][0]
        used.append(str(find_column(row, "--template", placeholder[1])))
        value = row[used[-1]]
        return "\n".join(
            json.dumps(as_json(item), ensure_ascii=False)
            if isinstance(item, Mapping | list)
            else cell_text(item, f"column {used[-1]!r}")
            for item in (value if isinstance(value, list) else [value])
        )

    cells = [cell(placeholder) for placeholder in _PLACEHOLDER.finditer(template) if placeholder[1] is not None]
    if not any(text.strip() for text in cells):
        raise ValueError(f"every column of --template is empty ({', '.join(used)}). Fill one in, or remove the row.")
    return _PLACEHOLDER.sub(cell, template), list(dict.fromkeys(used))
