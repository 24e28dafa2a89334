"""Find the final result in a reply to a mathematical question."""

import re
from functools import lru_cache

from hf_copt.evaluation.graders.notation import as_latex
from hf_copt.evaluation.graders.text import after_cue, boxes, hashed_result

MAX_RESULT_CHARACTERS = 1000

# As in Pandoc, a dollar sign before a space opens nothing, and one before a digit closes nothing.
_DELIMITED = (
    r"\$\$([^$]{1,1000})\$\$|\$(?! )([^$\n]{1,1000})(?<! )\$(?!\d)"
    r"|\\[(\[]((?:[^\\]|\\[^()\[\]]){1,1000})\\[)\]]"
)
_ATOM = r"(?:\d|\.(?=\d)|\\[a-zA-Z]+(?: (?=[a-z]\b))?|\\?%|[{}()^]|(?<![A-Za-z'])[A-Za-z](?![A-Za-z']))"
_OPERATOR = r"(?: ?(?:[-+*/=]|\\times|\\cdot|\\div) ?-?|(?<=\d)[:,](?=\d)|(?<=[{(^])-)"
_TUPLE = r"[(\[](?:[-\d./ ]|\\[a-z]+|[{}]){1,40}(?:,(?:[-\d./ ]|\\[a-z]+|[{}]){1,40}){1,9}[)\]]"
_QUANTITY = re.compile(rf"{_DELIMITED}|({_TUPLE})|((?:(?<![\w)])-\$?)?{_ATOM}(?:{_OPERATOR}\$?{_ATOM}|{_ATOM})*)")
_WORDS = re.compile(
    r"(?<![\w+\-*/^=(])(?!and |or )[A-Za-z]{2,}(?:[:,.]?\s(?![-+*/^=<>])|[:'\u2019])|[\w#%] (?!and |or )[A-Za-z]{2}"
    r"|[^\W\x00-\x7f\u0370-\u03ff]|\n"
)
_UNIT = re.compile(r"(?<=\d) [A-Za-z]{3}[A-Za-z /]*\Z")
_DENIED = re.compile(r"\bnot [-$]{0,2}[\d.]*\d")
_REMARK = re.compile(r" \([^()]{0,200}\)")
_BETWEEN_BOXES = re.compile(r"(?:[ $,]|\\[()]|and|or){1,12}")


@lru_cache(maxsize=64)
def final_result(text: str) -> str | None:
    """The result as LaTeX, or `None` if there is none.

    It is what the text boxes, or else states as its answer, or else its last number or formula.
    """
    hashed = hashed_result(text)
    text = as_latex(text if hashed is None or re.match(r"\W*[^\W\d]{2}", hashed) else hashed)
    result = _boxed(text) or _unboxed(text)
    return _UNIT.sub("", result.strip()) if result and len(result) <= MAX_RESULT_CHARACTERS else None


def has_words(text: str) -> bool:
    """Whether `text` has words outside LaTeX's commands and braces, as a sentence does and a formula does not."""
    return bool(_WORDS.search(re.sub(r"\{[^{}]*\}|\\[a-zA-Z]+", "#", text)))


def _boxed(text: str) -> str | None:
    found = boxes(text)
    first = len(found) - 1
    while first > 0 and _BETWEEN_BOXES.fullmatch(text, found[first - 1][1], found[first][0]):
        first -= 1
    return ",".join(dict.fromkeys(contents for _, _, contents in found[first:]))


def _unboxed(text: str) -> str | None:
    bold = [part for part in text.rpartition("\n")[2].split("**")[1::2] if re.match(r"[-$]*\d", part)]
    text = text.replace("**", "").replace("`", "").replace('"', "")
    text = _REMARK.sub(lambda remark: "" if has_words(remark[0]) else remark[0], _DENIED.sub("not", text))
    if (said := after_cue(text)) is not None:
        said = said.removesuffix("}" * text.startswith("{"))
        sentence = said if said.startswith(("$$", r"\[")) else re.split(r"\n|\. ", said, maxsplit=1)[0]
        if found := _formula(sentence) or _first_stated(sentence):
            return found
    found = _formula(text) or (_first_stated(bold[0]) if len(bold) == 1 else None)
    # A last sentence that calculates may go on to name other numbers: "9 + 6 = 15 of the 24".
    _, equals, worked = re.split(r"\n|\. ", text)[-1].rpartition("=")
    calculated = _quantities(worked)[:1] if equals and not re.search(r"[,;] |\\|\$(?!\d)", worked) else []
    return found or next(reversed(calculated or _quantities(text)), None)


def _formula(text: str) -> str | None:
    """All of `text`, if it is nothing but a formula."""
    text = re.sub(r"\$|\\[()]|(?<!\\)\\[\[\]]", "", text).strip().rstrip(".。")
    return None if has_words(text) or not re.search(r"[\d\\]|\b[A-Za-z]\b", text) else text


def _first_stated(sentence: str) -> str | None:
    """The first quantity, or the one that a calculation in words ends in."""
    before, equals, after = sentence.rpartition(" = ")
    worked = equals and len(_quantities(before)) > 1 and not re.search(r", |because|since", before)
    return next(iter(_quantities(after if worked else sentence)), None)


def _quantities(text: str) -> list[str]:
    found, position = [], 0
    while quantity := _QUANTITY.search(text, position):
        delimited, position = quantity[1] or quantity[2] or quantity[3], quantity.end()
        if delimited and quantity[2] and has_words(delimited):  # Those were two prices.
            position = quantity.start() + 1
        elif re.search(r"\d|\\pi|\\infty", quantity[0]):
            found.append(delimited or quantity[4] or _typed(quantity[5]))
    return found


def _typed(run: str) -> str:
    """A run of figures and signs in a sentence, less the sentence's brackets. There, "2,5" is a decimal."""
    run = run.rpartition("=")[2].replace("$", "").strip()
    for opening, closing in ("()", "{}"):
        unclosed = run.count(opening) - run.count(closing)
        run = run.removeprefix(opening * unclosed).removesuffix(closing * -unclosed)
    return run.replace(",", ".") if run.count(",") == 1 else run
