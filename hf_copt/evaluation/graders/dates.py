"""Compare dates however they are spelt."""

import re

from hf_copt.evaluation.graders.text import plain, stated
from hf_copt.evaluation.graders.units import MONTHS

_NUMBERS = {month[:3]: number for number, month in enumerate(MONTHS.split("|"), 1)}
_MONTH = rf"(?:{MONTHS}|{'|'.join(_NUMBERS)})\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_DATE = re.compile(
    rf"\b(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}"
    rf"|(?:{_DAY}[- ](?:of )?{_MONTH}|{_MONTH} {_DAY}),?[- ]\d{{4}})\b",
    re.IGNORECASE,
)


def same_date(reply: str, expected: str) -> bool | None:
    """Whether a reply that states only a date gives the `expected` one. `None` unless both are sure to be one day."""
    given, wanted = _days(plain(stated(reply))), _days(expected)
    return given == wanted if len(given) == len(wanted) == 1 else None


def _days(text: str) -> set[tuple[int, ...]]:
    """The year, month and day that `text` could mean: 1/2/2024 has two."""
    if not _DATE.fullmatch(text := text.strip().removesuffix(".")):
        return set()
    numbers = [int(number) for number in re.findall(r"\d+", text)]
    if month := re.search(_MONTH, text.lower()):
        return {(numbers[1], _NUMBERS[month[0][:3]], numbers[0])}
    first, second, third = numbers
    days = {(first, second, third)} if first > 31 else {(third, first, second), (third, second, first)}
    return {day for day in days if day[1] <= len(_NUMBERS)}
