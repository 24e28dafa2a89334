"""Stream the rows of a data file, a Hub data set or a list, each with the place where it stands."""

import csv
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from hf_copt.common.extras import require
from hf_copt.evaluation.data.cells import column_key, parse_json

MAX_ROW_CHARACTERS = 4_000_000
MAX_JSON_BYTES = 256 << 20
HEADER_SEARCH_LINES = 50
SEPARATORS = ",;\t|"

Data = str | os.PathLike[str] | Iterable[str | Mapping[str, Any]]


@dataclass(frozen=True)
class Record:
    """One row. `value` is a mapping of columns, or a bare question. `separator` is set for delimited text."""

    place: str
    value: Any
    separator: str | None = None


def open_records(
    data: Data, question_keys: Collection[str], other_keys: Collection[str], split: str | None, subset: str | None
) -> Callable[[], Iterable[Record]]:
    """A function that reads `data` from its start, each time that it is called.

    The keys are the `column_key`s by which a table's header is told from a title above it.
    """
    if isinstance(data, str | os.PathLike) and not Path(data).is_file():
        return partial(_numbered, f"{data}, row", _load_dataset(os.fspath(data), split, subset))
    if split is not None or subset is not None:
        raise ValueError("--split and --subset apply to a Hub data set or its folder. Leave them out for a file.")
    if isinstance(data, Mapping):
        raise ValueError("`data` is a mapping. Pass a list of rows, or one split of a data set.")
    if not isinstance(data, str | os.PathLike):
        return partial(_numbered, "row", list(data) if isinstance(data, Iterator) else data)
    path = Path(data)
    delimited = partial(_delimited, question_keys=question_keys, other_keys=other_keys)
    readers: dict[str, Callable[[Path], Iterable[Record]]] = {
        ".jsonl": _json_lines,
        ".ndjson": _json_lines,
        ".json": _json,
        ".csv": delimited,
        ".tsv": delimited,
        ".parquet": _parquet,
        ".txt": _text,
    }
    if path.suffix.lower() not in readers:
        raise ValueError(f"{path}: cannot read this kind of file. Save it as one of: {', '.join(readers)}.")
    return lambda: map(_within_limit, readers[path.suffix.lower()](path))


def _numbered(prefix: str, rows: Iterable[Any]) -> Iterator[Record]:
    return (Record(f"{prefix} {number}", row) for number, row in enumerate(rows, 1))


def _lines(path: Path) -> Iterator[str]:
    # Undecodable bytes are kept as surrogates, so that the error can name their line.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise ValueError(f"{path}, line {number}: over {MAX_ROW_CHARACTERS:,} characters. Shorten the row.")
            if re.search("[\0\udc80-\udcff]", line):
                raise ValueError(f"{path}, line {number}: this is not UTF-8, or holds a NUL. Save it as UTF-8 text.")
            yield line


def _text(path: Path) -> Iterator[Record]:
    for record in _numbered(f"{path}, line", _lines(path)):
        if "\t" in record.value.strip():
            raise ValueError(f"{record.place}: a .txt file holds one question a line. Name a table with tabs .tsv.")
        yield record


def _json_lines(path: Path) -> Iterator[Record]:
    for line in _numbered(f"{path}, line", _lines(path)):
        if re.fullmatch(r"\s*\[\s*", line.value) or re.match(r'\s*\[\s*\{\s*"(?!role|content)', line.value):
            raise ValueError(f"{line.place}: this is a list of rows, not one row a line. Name the file .json.")
        if line.value.strip():
            yield Record(line.place, parse_json(line.value, line.place))


def _json(path: Path) -> Iterator[Record]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"{path} is over {MAX_JSON_BYTES >> 20} MiB. Save it as JSON Lines (.jsonl), which streams.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error
    if re.match(r"\s*\{.*\}\s*\n\s*\{", text):  # What `datasets` writes under the name .json
        return _json_lines(path)
    rows = parse_json(text, str(path))
    if isinstance(rows, dict):
        lists = [value for value in rows.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        rows = lists[0] if len(lists) == 1 else None
    if not isinstance(rows, list):
        raise ValueError(f'{path} must hold one list of rows, such as [{{"question": "...", "answer": "..."}}].')
    return _numbered(f"{path}, row", rows)


def _within_limit(record: Record) -> Record:
    size, pending = 0, [record.value]
    while pending:
        value = pending.pop()
        size += len(value) if isinstance(value, str) else 1
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    if size > MAX_ROW_CHARACTERS:
        raise ValueError(f"{record.place}: over {MAX_ROW_CHARACTERS:,} characters. Shorten the row.")
    return record


def _parquet(path: Path) -> Iterator[Record]:
    parquet = require("pyarrow.parquet", "Reading Parquet")
    try:
        with parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            yield from _numbered(f"{path}, row", rows)
    except (ValueError, OSError) as error:
        raise ValueError(f"{path} is not a readable Parquet file ({error}). Export it again.") from error


def _find_header(path: Path, question_keys: Collection[str], other_keys: Collection[str]) -> tuple[int, str]:
    """The number of lines above the header, and the separator: those that give the most known column names."""
    separators = sorted(SEPARATORS, key=lambda separator: separator != "\t" or path.suffix.lower() != ".tsv")
    top = list(islice(_lines(path), HEADER_SEARCH_LINES))
    found = {}
    for above, line in enumerate(top):
        for separator in separators:
            keys = [column_key(cell) for cell in line.split(separator)]
            if any(key in question_keys for key in keys):
                known = sum(key in question_keys or key in other_keys for key in keys)
                found[above, separator] = (known, len(keys) > 1, -above, len(keys))
    if not found:
        first = next((line.strip() for line in top if line.strip()), "")
        raise ValueError(
            f"{path}: no header in the first {HEADER_SEARCH_LINES} lines names a question column (the file starts "
            f"{first[:80]!r}). Add the header `question`, or name the column with --question-column."
        )
    return max(found, key=found.__getitem__)


def _delimited(path: Path, question_keys: Collection[str], other_keys: Collection[str]) -> Iterator[Record]:
    above, separator = _find_header(path, question_keys, other_keys)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(islice(_lines(path), above, None), delimiter=separator, strict=True, skipinitialspace=True)
    header: list[str] = []
    while True:
        place = f"{path}, line {above + reader.line_num + 1}"
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise ValueError(
                f'{place}: a quoted cell is malformed ({error}). Enclose the cell in "...", and double its quotes.'
            ) from error
        if not header:
            header = cells
            names = Counter(column_key(name) for name in header)
            if twice := [key for key in (*question_keys, *other_keys) if names[key] > 1]:
                raise ValueError(f"{place}: two columns are called {twice[0]!r}. Rename one.")
            while not header[-1]:
                header.pop()
        elif any(cells[len(header) :]):
            raise ValueError(
                f"{place}: {len(cells)} cells under {len(header)} column names. Put quotes around a cell that holds "
                f"{separator!r}, or name every column."
            )
        elif cells[: len(header)] != header:  # Files that were joined repeat their header.
            padded = cells + [""] * len(header)
            yield Record(place, dict(zip(header, padded, strict=False)), separator)


def _load_dataset(name: str, split: str | None, subset: str | None) -> Iterable[Any]:
    looks_like_file = re.search(r"\.(jsonl?|ndjson|[ct]sv|parquet|txt|xlsx?)$", name, re.IGNORECASE)
    if not Path(name).is_dir() and (looks_like_file or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)):
        raise FileNotFoundError(f"There is no file {name}. Check its path.")
    datasets = require("datasets", f"{name!r} is not a file, and reading it as a Hub data set")
    splits = datasets.load_dataset(name, subset)
    if split is None:
        split = next(iter(splits)) if len(splits) == 1 else "test"
    if split not in splits:
        raise ValueError(f"{name} has no split {split!r}. Choose one with --split: {', '.join(splits)}.")
    rows: Iterable[Any] = splits[split]
    return rows
