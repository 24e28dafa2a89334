"""Part a run's prompts by the value of one of the data's columns."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from hf_copt.evaluation.data.cells import blank, find_column, with_path
from hf_copt.evaluation.measures.statistics import Flags

MAX_GROUPS = 100

# For each group: its `column`, its `value` and its number of `prompts`; and which prompts those are.
Groups = list[tuple[dict[str, Any], Flags]]


def find_groups(column: str | None, rows: Iterable[Mapping[str, Any]]) -> Groups:
    """The groups in the order of their first rows. `rows` are the prompts' other columns."""
    if column is None:
        return []
    numbers: dict[str, int] = {}
    members, is_known = [], False
    others: Mapping[str, Any] = {}
    for row in (with_path(row, column) for row in rows):
        try:
            value, is_known = row[str(find_column(row, "--group-by", column))], True
        except ValueError:  # A row of JSON may lack a key that others have.
            value, others = None, row or others
        name = "(blank)" if blank(value) else value.strip() if isinstance(value, str) else json.dumps(value)
        members.append(numbers.setdefault(name, len(numbers)))
        if len(numbers) > MAX_GROUPS:
            raise ValueError(f"--group-by {column} gives over {MAX_GROUPS} groups. Name a column with fewer values.")
    if not is_known:
        raise ValueError(f"--group-by: there is no column {column!r} among the data's other columns, {list(others)}.")
    masks = {name: np.array(members) == number for name, number in numbers.items()}
    return [({"column": column, "value": name, "prompts": int(mask.sum())}, mask) for name, mask in masks.items()]
