"""Read a row's choices, and the letter of its answer."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from hf_copt.evaluation.data.answers import listed_text
from hf_copt.evaluation.data.cells import as_json, blank, cell_text, column_key, decoded, field_key, find_column

CHOICES_KEYS = ("choices", "options", "questionchoices", "answerchoices", "answeroptions", "endings", "alternatives")
# These name the answer only beside choices. Elsewhere `correct` may well be the grade of an earlier reply.
PICK_KEYS = ("correct", "correctoption", "correctchoice", "correctanswernum", "cop", "answerindex", "answeridx")
CHOICE_NUMBERS = ("from-0", "from-1", "text")

_LETTERED = re.compile(r"(?:options?|choices?|op|answer|ans|alternative)?([a-z])")
_NUMBERED = re.compile(r"(?:option|choice|sol|ending|alternative)(\d\d?)")
_NUMBERED_ANSWER = re.compile(r"(?:mc)?ans(?:wer)?(\d\d?)")
_WRONG = re.compile(r"(?:(?:incorrect|wrong|false)(?:answer|option|choice)|distractor)s?(?:\d|[a-h])?")
_CHOICE_LIKE = re.compile("choice|option|candidate|distractor|target")
_LABEL = re.compile(r"[(\[\uff08]?([A-Za-z]) ?[)\].:\uff09\uff0e\uff1a、] *(?=\S)")


@dataclass(frozen=True)
class Choices:
    """The choices' `texts`, the data's own `labels` for them if it has any, and the `columns` that held them.

    Attributes:
        right: The letters of those that their own column marks as right, if it does.
    """

    texts: list[str]
    labels: list[str]
    columns: list[str]
    right: str = ""

    def listed(self, question: str) -> str:
        """The lettered list to add to `question`, or nothing if it has that already."""
        lettered = list(zip(ascii_uppercase, self.texts, strict=False))
        if all(re.search(rf"\b{letter}[).:] ?{re.escape(text)}", question) for letter, text in lettered):
            return ""
        return "\n\n" + "\n".join(f"{letter}. {text}" for letter, text in lettered)

    def letters(self, answers: list[str], numbers: str | None) -> str:
        """The right choices, as "B" or as "A, C". One of `answers` may name several, as "AC" and "A and C" do."""
        if len(answers) == 1 and answers[0].casefold() not in map(str.casefold, self.texts):
            parts = list(answers[0]) if answers[0].isalpha() and answers[0].isupper() else _parts(answers[0])
            if len(parts) == len(set(parts)) and set(parts) <= set(self.labels or ascii_uppercase[: len(self.texts)]):
                answers = parts or answers
        return ", ".join(sorted({self._letter(answer, numbers) for answer in answers}))

    def _letter(self, answer: str, numbers: str | None) -> str:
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


def _parts(answer: str) -> list[str]:
    return [part for part in re.split(r"[\s,;、&()\[\]'\"]+|\bAND\b", answer.upper()) if part]


def choices_from_wrong_answers(
    row: Mapping[str, Any], named: str | None, answer_keys: tuple[str, ...], question: str
) -> Choices | None:
    """The right answer among the wrong ones of other columns."""
    columns = [name for name in row if _WRONG.fullmatch(column_key(name))]
    cells = [cell for name in columns for cell in (row[name] if isinstance(row[name], list) else [row[name]])]
    wrong = [cell_text(cell, "choice") for cell in cells if not blank(cell)]
    answer_in = wrong and find_column(row, "--answer-column", named, answer_keys)
    # Beside a list of accepted answers, as in TruthfulQA, the wrong ones are examples and no choices.
    if not answer_in or field_key(answer_in).endswith("answers") or not (right := cell_text(row[answer_in], "answer")):
        return None
    return _shuffled(dict.fromkeys(wrong, False) | {right: True}, [*columns, answer_in], question)


def _shuffled(marks: Mapping[str, bool], columns: list[str], question: str) -> Choices:
    """Data that marks its right choices often lists them first. Only the texts decide the new order."""
    if len(marks) > len(ascii_uppercase):
        raise ValueError(f"{columns} hold more than 26 choices. Remove some.")
    order = sorted(marks, key=lambda text: hashlib.sha256(f"{question}{text}".encode()).digest())
    return Choices(order, [], columns, ", ".join(ascii_uppercase[at] for at, text in enumerate(order) if marks[text]))


def _marks(value: Any) -> dict[str, bool]:
    """Whether each choice is right, if `value` scores them with 1 and 0, as TruthfulQA and BIG-bench do."""
    if not isinstance(value, dict):
        return {}
    texts, scores = value.get("choices", list(value)), value.get("labels", list(value.values()))
    if not (isinstance(texts, list) and isinstance(scores, list) and len(texts) == len(scores) > 1):
        return {}
    is_lettered = "".join(map(str, texts)).upper() == ascii_uppercase[: len(texts)]
    if is_lettered or 1 not in scores or any(score not in (0, 1) for score in scores):
        return {}
    return {cell_text(text, "choice"): bool(score) for text, score in zip(texts, scores, strict=True)}


def refuse_unsent_choices(unsent: Mapping[str, Any], answer: str | None, prompt: str, waiver: str) -> None:
    """A column may hold the choices if its name says so, or if it is a list and the answer is a letter."""
    for name, cell in unsent.items():
        value = decoded(cell)
        listed = list(value) if isinstance(value, list | Mapping) else []
        likely = _CHOICE_LIKE.search(field_key(name)) or (
            isinstance(value, list) and re.fullmatch("[A-J]", answer or "")
        )
        if likely and len(listed) > 1 and not all(str(each) in prompt for each in listed):
            raise ValueError(
                f"the model would not see {name!r}, which seems to hold choices. Send them with "
                f'--choices-column "{name}". If the question needs none, say so with {waiver}.'
            )


def read_choices(row: Mapping[str, Any], named: str | None, question: str) -> Choices:
    labels: Any = []
    if (column := find_column(row, "--choices-column", named, CHOICES_KEYS)) is None:
        keys = {name: column_key(name) for name in row}
        lettered = {found[1]: name for name, key in keys.items() if (found := _LETTERED.fullmatch(key))}
        numbered = {int(found[1]): name for name, key in keys.items() if (found := _NUMBERED.fullmatch(key))}
        if not numbered and not {"label", *PICK_KEYS}.isdisjoint(keys.values()):  # Else they may all be right.
            numbered = {int(found[1]): name for name, key in keys.items() if (found := _NUMBERED_ANSWER.fullmatch(key))}
        count = next(at for at, letter in enumerate([*ascii_lowercase, None]) if letter not in lettered)
        columns = [lettered[letter] for letter in ascii_lowercase[:count]] or [numbered[at] for at in sorted(numbered)]
        columns = columns[: len(ascii_uppercase)] if len(columns) > 1 else []
        cells = [row[name] for name in columns]
    elif blank(value := row[column]):
        columns, cells = [column], []
    elif marks := _marks(as_json(decoded(value))):
        return _shuffled(marks, [column], question)
    else:
        value = listed_text(value) or decoded(value)
        if isinstance(value, Mapping) and "text" in value:
            value, labels = value["text"], value.get("label", [])
        elif isinstance(value, Mapping):
            value, labels = list(value.values()), list(value)
        elif isinstance(value, list) and all(isinstance(each, Mapping) and "text" in each for each in value):
            value, labels = [each["text"] for each in value], [each["label"] for each in value if "label" in each]
        if not isinstance(value, list) or not isinstance(labels, list) or not 2 <= len(value) <= 26:
            raise ValueError(
                f"column {column!r} must hold a list of 2 to 26 choices. If it is text that letters them already, "
                "join it to the question with --template."
            )
        columns, cells = [column], value
    texts = [cell_text(cell, "choice") for cell in cells]
    while texts and not texts[-1] and not labels:  # Rows with fewer choices are padded.
        texts.pop()
    if "" in texts:
        raise ValueError(f"choice {ascii_uppercase[texts.index('')]} is empty. Fill it in, or remove the row.")
    own = [label for text in texts if (label := _LABEL.match(text))]
    if "".join(label[1].upper() for label in own) == ascii_uppercase[: len(texts)]:
        texts = [label.string[label.end() :] for label in own]
    if labels and len(labels) != len(texts):
        raise ValueError(f"column {column!r} has {len(texts)} choices and {len(labels)} labels. Give one for each.")
    return Choices(texts, [cell_text(label, "label").upper() for label in labels], columns)
