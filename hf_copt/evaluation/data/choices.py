"""Read a row's choices, and the letter of its answer."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from hf_copt.evaluation.data.cells import blank, cell_text, column_key, find_column, parse_json

CHOICES_KEYS = ("choices", "options")
CHOICE_NUMBERS = ("from-0", "from-1", "text")

_LABEL = re.compile(r"[(\[\uff08]?([A-Za-z]) ?[)\].:\uff09\uff0e\uff1a、] *(?=\S)")


@dataclass(frozen=True)
class Choices:
    """The choices' `texts`, the data's own `labels` for them if it has any, and the `columns` that held them."""

    texts: list[str]
    labels: list[str]
    columns: list[str]

    def listed(self, question: str) -> str:
        """The lettered list to add to `question`, or nothing if it has that already."""
        lettered = list(zip(ascii_uppercase, self.texts, strict=False))
        if all(re.search(rf"\b{letter}[).:] ?{re.escape(text)}", question) for letter, text in lettered):
            return ""
        return "\n\n" + "\n".join(f"{letter}. {text}" for letter, text in lettered)

    def letter(self, answer: str, numbers: str | None) -> str:
        letters, texts = list(ascii_uppercase[: len(self.texts)]), [text.casefold() for text in self.texts]
        if (label := answer.strip("(). ").upper()) in (self.labels or letters):
            return ascii_uppercase[(self.labels or letters).index(label)]
        if answer.isdecimal() and numbers != "text":
            if numbers is None:
                raise ValueError(
                    f"the answer {answer} could count the choices from 0 or from 1, or be a choice's text. Say which "
                    f"with --choice-numbers: {', '.join(CHOICE_NUMBERS)}."
                )
            if 0 <= (position := int(answer) - (numbers == "from-1")) < len(texts):
                return letters[position]
        elif texts.count(answer.casefold()) == 1:
            return letters[texts.index(answer.casefold())]
        elif (both := _LABEL.match(answer)) and (both[1].upper(), answer[both.end() :].casefold()) in zip(
            letters, texts, strict=True
        ):
            return both[1].upper()
        raise ValueError(f"the answer {answer[:80]!r} is not one of the {len(texts)} choices. Give its letter.")


def read_choices(row: Mapping[str, Any], named: str | None) -> Choices:
    labels: Any = []
    if (column := find_column(row, "--choices-column", named, CHOICES_KEYS)) is None:
        lettered = {column_key(name).removeprefix("option").removeprefix("choice"): name for name in row}
        count = next(at for at, letter in enumerate([*ascii_lowercase, None]) if letter not in lettered)
        columns = [lettered[letter] for letter in ascii_lowercase[:count]] if count > 1 else []
        cells = [row[name] for name in columns]
        while cells and blank(cells[-1]):
            cells.pop()
    elif blank(value := row[column]):
        columns, cells = [column], []
    else:
        value = parse_json(value, f"column {column!r}") if isinstance(value, str) else value
        if isinstance(value, Mapping) and "text" in value:
            value, labels = value["text"], value.get("label", [])
        elif isinstance(value, Mapping):
            value, labels = list(value.values()), list(value)
        if not isinstance(value, list) or not isinstance(labels, list) or not 2 <= len(value) <= 26:
            raise ValueError(f"column {column!r} must hold a list of 2 to 26 choices.")
        columns, cells = [column], value
    texts = [cell_text(cell, "choice") for cell in cells]
    own = [label for text in texts if (label := _LABEL.match(text))]
    if "".join(label[1].upper() for label in own) == ascii_uppercase[: len(texts)]:
        texts = [label.string[label.end() :] for label in own]
    return Choices(texts, [cell_text(label, "label").upper() for label in labels], columns)
