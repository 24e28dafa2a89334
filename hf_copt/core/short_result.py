"""The short result with which a draft ends, if it has one. Only such a draft can be confirmed by a thought.

A thought can repeat a function's name, a title or a greeting however wrong the draft is. So words are never a result,
but for yes and no, and a draft must itself present the value as its one conclusion. In doubt there is no result.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from hf_copt.core.formats.side_passes import SidePass

MAX_RESULT_CHARACTERS = 32
MAX_CONCLUSION_CHARACTERS = 1000
_CODE = re.compile(
    r"```|~~~|\A[{<]|\A\[\s*[{\"]|[;{][ \t]*$|^[ \t]*(?:def|class|import|return|function|SELECT|#include)\b", re.M
)
_BOX = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]{0,40}\}){0,60})\}")
_LABEL = re.compile(r"\b[Aa]nswer\**( is\b:?|:)(.*)")
_NUMBER = r"-?\d+(?:,\d{3})*(?:\.\d+)?"
_CALCULATED = re.compile(rf"=[\s\\$(*]{{0,6}}({_NUMBER})")
_LIST_ITEM = re.compile(r"\s*(?:[-*] |\(?\w[.)] )")
_DECORATION = re.compile(r"\\?\$|\\[()\[\]]|\*\*|`|\\text\{(\w+)\}")
_YES_OR_NO = ("yes", "no", "true", "false")


@dataclass(frozen=True)
class Claim:
    """A draft's `result`, the side pass that scores it, and the draft's length in `tokens` and in `steps`."""

    result: str
    side_pass: SidePass
    tokens: int
    steps: int


@dataclass(frozen=True)
class Claims:
    """Evaluation thinks apart from its drafts. As the value of `confirm`, this gives each row its draft's claim."""

    threshold: float
    by_row: Sequence[Claim | None]


def short_result(draft: str) -> str | None:
    """The number, formula, choice, or yes or no that the last line of this stripped text gives as the answer."""
    lines = [line for line in draft.splitlines() if any(map(str.isalnum, line))]
    if not lines or len(conclusion := lines[-1]) > MAX_CONCLUSION_CHARACTERS or _CODE.search(draft):
        return None
    if "\\boxed" in draft:
        boxes = _BOX.findall(draft)
        single = len(boxes) == draft.count("\\boxed") and len(set(map(_value, boxes))) == 1
        return _value(boxes[-1]) if single and _BOX.search(conclusion) else None
    if len(lines) == 1 and (whole := _value(conclusion)):
        return whole
    if len({_value(text) for _, text in _LABEL.findall(draft)} - {None}) > 1:
        return None
    if (label := _LABEL.search(conclusion)) and (value := _value(label[2])):
        # An essay may well end in "the answer is no".
        return None if value.lower() in _YES_OR_NO and label[1] != ":" else value
    return _calculated(draft, conclusion)


def _value(text: str) -> str | None:
    """`text` without its markup, unless it has words in it."""
    value = _DECORATION.sub(r"\1", text).strip().removesuffix(".").strip()
    if re.fullmatch(_NUMBER, value):
        value = value.replace(",", "")
    if value.lower() in _YES_OR_NO or re.fullmatch(r"[A-J]|\([A-J]\)", value):
        return value.strip("()")
    has_words = re.search(r"[A-Za-z]{2}|[^\x00-\x7f]", re.sub(r"\\[a-z]+", " ", value))
    return value if len(value) <= MAX_RESULT_CHARACTERS and re.search(r"\d", value) and not has_words else None


def _calculated(draft: str, conclusion: str) -> str | None:
    """The only number in a closing sentence, if the draft's last calculation gave it."""
    stated, results = set(map(_plain, re.findall(_NUMBER, conclusion))), _CALCULATED.findall(draft)
    if not results or "=" in conclusion or _LIST_ITEM.match(conclusion) or stated != {_plain(results[-1])}:
        return None
    return _value(stated.pop())


def _plain(number: str) -> str:
    return re.sub(r"\.0+$", "", number.replace(",", ""))
