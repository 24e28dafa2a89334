"""All the problems in a user's data."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from hf_copt.evaluation.data.cells import blank, column_key
from hf_copt.evaluation.data.choices import CHOICES_KEYS
from hf_copt.evaluation.data.problem import (
    ANSWER_KEYS,
    QUESTION_KEYS,
    REQUEST_KEYS,
    SPARE_ANSWER_KEYS,
    SPARE_QUESTION_KEYS,
    DataOptions,
    Problem,
    Unreadable,
    read_row,
)
from hf_copt.evaluation.data.records import Data, open_records
from hf_copt.evaluation.data.survey import Survey


class Problems:
    """The problems in `data`. Every row is checked at once, and read again on iteration: none is kept in memory.

    A row that makes no problem is refused. If `lenient`, it is passed over instead, unless all rows are such,
    and it does not matter which column holds the answers.

    Attributes:
        source: The data's name.
        count, has_answers: How many problems there are, and whether all (or none) have an answer.
        digest: A hash of their content, the same however the file was saved.
        columns_digest: A hash of their other columns.
        kind: The grader that suits them: `choice`, `math` or `exact`.
        reading_cautions: As in `Survey`.
    """

    def __init__(self, data: Data, options: DataOptions, lenient: bool = False) -> None:
        self._options, self._lenient = options, lenient
        self.source = Path(data).name if isinstance(data, str | os.PathLike) else "rows from Python"
        questions = _header_keys(options.question_columns) or (*QUESTION_KEYS, *SPARE_QUESTION_KEYS, *REQUEST_KEYS)
        others = (*_header_keys(options.other_columns), *ANSWER_KEYS, *SPARE_ANSWER_KEYS, *CHOICES_KEYS)
        self._records = open_records(data, questions, others, options.split, options.subset)
        digest, columns, survey = hashlib.sha256(), hashlib.sha256(), Survey()
        places: dict[bool, str] = {}
        self.count, first = 0, None
        for problem in self:
            places.setdefault(problem.answer is not None, problem.place)
            if len(places) == 2:
                raise ValueError(
                    f"{places[False]}: the answer is missing, though other rows have one. Fill it in, remove the "
                    "row, or pass --ignore-answers."
                )
            _check_columns(problem, first := first or problem)
            content = [problem.messages, problem.answer, problem.choices, *problem.tools, *problem.other_answers]
            digest.update(json.dumps(content).encode())
            columns.update(json.dumps(problem.columns).encode())
            self.count += 1
            survey.add(problem)
        if not self.count:
            if isinstance(row := next(self.rows(), None), Unreadable):
                raise ValueError(f"{row.place}: {row.reason}")
            raise ValueError("The data has no rows. Give a file with at least one question.")
        if not (lenient or options.ignore_answers or options.answer_column):
            survey.refuse_doubtful_answers()
        self.digest, self.columns_digest = digest.hexdigest(), columns.hexdigest()[:16]
        self.has_answers = True in places
        self.kind, self.reading_cautions = survey.kind, survey.reading_cautions(options)

    def __iter__(self) -> Iterator[Problem]:
        for row in self.rows():
            if isinstance(row, Problem):
                yield row
            elif not self._lenient:
                raise ValueError(f"{row.place}: {row.reason}")

    def rows(self) -> Iterator[Problem | Unreadable]:
        records = (record for record in self._records() if not blank(record.value))
        for index, record in enumerate(islice(records, self._options.limit)):
            yield read_row(index, record, self._options)


def _check_columns(problem: Problem, first: Problem) -> None:
    """A spare column, such as `label`, must not stand in for a cell that one row has left blank."""
    for what, spare, columns in (
        ("question", SPARE_QUESTION_KEYS, (first.asked_in, problem.asked_in)),
        ("answer", SPARE_ANSWER_KEYS, (first.answer_in, problem.answer_in)),
    ):
        if None not in columns and len({column_key(name) in spare for name in columns}) > 1:
            raise ValueError(
                f"{problem.place}: the {what} is in {columns[1]!r}, but that of the first row is in {columns[0]!r}. "
                f"Fill in the blank cell, or name the column with --{what}-column."
            )


def _header_keys(paths: list[str]) -> list[str]:
    """The keys of the columns that may hold what `paths` name: `a.b` is in a column `a.b`, or in a column `a`."""
    return [column_key(path[: end.start()]) for path in paths for end in re.finditer(r"(?<=\w)[.\[]|$", path)]
