"""Find the final result in a reply to a mathematical question."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from hf_copt.evaluation.graders.notation import as_latex
from hf_copt.evaluation.graders.text import ANSWER_CUE, asserted, boxes, hashed_result, sentences, statements
from hf_copt.evaluation.graders.units import CURRENCY_SIGNS, MONTHS, Label, is_unit, read_label

MAX_RESULT_CHARACTERS = 1000

_MONEY = f"[{CURRENCY_SIGNS}]"
_DELIMITED = (
    r"\$\$([^$]{1,1000})\$\$|\$([^$\n]{1,1000})\$"
    r"|\\[(\[]((?:[^\\]|\\[^()\[\]]){1,1000})\\[)\]]"
)
_ATOM = r"(?:\d|\.(?=\d)|\\[a-zA-Z]+(?: (?=[a-z]\b))?|\\?%|[{}()^]|(?<![A-Za-z'])[A-Za-z](?![A-Za-z']|/[a-z]))"
_OPERATOR = r"(?: ?(?:[-+*/=]|\\times|\\cdot|\\div) ?-?|(?<=\d)[:,](?=\d)|(?<=[{(^])-)"
_TUPLE = r"[(\[](?:[-\d./ ]|\\[a-z]+|[{}]){1,40}(?:,(?:[-\d./ ]|\\[a-z]+|[{}]){1,40}){1,9}[)\]]"
_RUN = rf"(?:(?<![\w)])-)?(?:{_MONEY} ?-?)?(?<![A-Za-z^])(?<!\^\{{){_ATOM}(?:{_OPERATOR}{_MONEY}?{_ATOM}|{_ATOM})*"
_QUANTITY = re.compile(rf"{_DELIMITED}|({_TUPLE})|({_RUN})")
_WORDS = re.compile(
    r"(?<![\w+\-*/^=(])(?!and |or )[A-Za-z]{2,}(?:[:,.]?\s(?![-+*/^=<>])|[:'\u2019])|[\w#%] (?!and |or )[A-Za-z]{2}"
    r"|[^\W\x00-\x7f\u0370-\u03ff]|\n"
)
_LABELLED = re.compile(
    r"(.*?[\d})%]|.*?\\pi)((?:\\[ ,;:!]|[ ~])*)"
    rf"((?:°|{_MONEY}|\\(?:text[a-z]*|mathrm|mbox) ?\{{(?:[^\d{{}}]|\^[23])*\}}|[^\W\d_]|\.)"
    r"(?:\\(?:text[a-z]*|mathrm|mbox)|\\[ ,;:!]|\^\{?[23]|[^\W\d_]|[ /.{}°])*)",
    re.DOTALL,
)
_UNIT_POWER = re.compile(r"(?:(?<=\d )|(?<=[a-z]/))[ms]\^|(?<=[A-Za-z]{2})\^")
_NUMBER = re.compile(r"-?[\d.:/]+")
_REMARK = re.compile(r" \([^()]{0,200}\)")
_BETWEEN_BOXES = re.compile(r"(?:[ $,{}]|\\[(),;]|\\q?quad|\\text|and|or|[a-z](?:_\d)? ?=){0,20}")
# What stands before a number, or after it, to say that it is not the result.
_DENIED = re.compile(
    r"(?:\b(?:not|cannot|never)|n't)(?: be| equal)?(?: to)? \Z|\b(?:step|question|problem) \Z"
    r"|\b(?:I cannot|I can't|unable to|mistake)\b[^,;:]*\Z",
    re.IGNORECASE,
)
_LARGER_UNIT = " ?(?:years?|days?|hours?|h|minutes?|feet|foot|ft|dollars?) (?:and )?"  # as in 2 hours 30 minutes
_BOUNDED = re.compile(
    r"(?:\b(?:than|over|under|above|below|before|between|at least|at most|or)|[<>]|\\[lgn]eq?) ?\Z"
    rf"|\b(?:twice|double|(?:half|root|square|cube) of) \Z|\d{_LARGER_UNIT}\Z",
    re.IGNORECASE,
)
_DOUBTED = re.compile(
    r"[^,;\d]{0,20}?,? (?:or|to) (?:maybe |perhaps |possibly )?\W?\d| (?:is|would be) (?:not|wrong|incorrect)| isn't"
    r"| or (?:more|less|fewer)|[^\d]{0,20} (?:below|squared|cubed|factorial)\b|[^.\d]{0,20}\?"
    rf"|{_LARGER_UNIT}\d"
)
_SETTING = re.compile(r"\b(?:the|these|those|all|after|for|per|every|each|than) \Z", re.IGNORECASE)
_ROUGHLY = re.compile(r"(?:[ :=~]|about|approximately|roughly|around|exactly|just|only|equal to)*", re.IGNORECASE)
_NEW_CLAUSE = re.compile(
    r"\b(?:so|therefore|thus|hence|which is|which gives|which rounds|that is|leaving|giving)\b", re.IGNORECASE
)
_REVISING = re.compile(r"\b(?:so|therefore|thus|hence|however|should be)\b", re.IGNORECASE)
_MONTH = re.compile(rf"\b({MONTHS.title()}|{'|'.join(month[:3] for month in MONTHS.title().split('|'))})\.? \Z")


@dataclass(frozen=True)
class Result:
    """A `value` in LaTeX, and its `label`.

    Attributes:
        marked: Whether the text gives it as its whole answer, as in a box. Otherwise it was picked from a sentence.
        letter: A letter at the value's end that may be a unit or a variable, as in `5m`.
    """

    value: str
    label: Label = ()
    marked: bool = False
    letter: str = ""


@dataclass(frozen=True)
class _Mention:
    """A quantity in a sentence, and the text on either side."""

    result: Result
    before: str
    after: str
    calculated: bool


@lru_cache(maxsize=64)
def final_result(text: str, question: str = "") -> Result | None:
    """What `text` boxes, or else states as its answer, or else concludes with. `None` unless that is one thing.

    The numbers of the `question` are passed over in a conclusion that has others.
    """
    hashed = hashed_result(text)
    text = asserted(as_latex(text if hashed is None or re.match(r"\W*[^\W\d]{2}", hashed) else hashed))
    # A reply may box its steps, and then state its answer.
    rest = text[max((end for _, end, _ in boxes(text)), default=len(text)) :]
    later = _unboxed(rest, question) if statements(rest) else None
    result = later if later and later.marked else _boxed(text) or _unboxed(text, question)
    return result if result and 0 < len(result.value) <= MAX_RESULT_CHARACTERS and _stands(result, text) else None


def _stands(result: Result, text: str) -> bool:
    """Whether a reply that marks a number does not go on to conclude with another."""
    marks = [end for _, end, _ in boxes(text)] + [cue.end() for cue in ANSWER_CUE.finditer(text)]
    later = [each for each in sentences(text[max(marks, default=len(text)) :])[1:] if re.search(r"\d", each)]
    if not (later and _NUMBER.fullmatch(result.value) and _REVISING.search(later[-1])):
        return True
    return _plain(result.value) in map(_plain, re.findall(r"-?\d+(?:[.:/]\d+)*", later[-1]))


def has_words(text: str) -> bool:
    """Whether `text` has words outside LaTeX's commands and braces, as a sentence does and a formula does not."""
    return bool(_WORDS.search(re.sub(r"\{[^{}]*\}|\\[a-zA-Z]+", "#", text)))


def _boxed(text: str) -> Result | None:
    found = [box for box in boxes(text) if box[2].strip()]
    first = len(found) - 1
    while first > 0 and _BETWEEN_BOXES.fullmatch(text, found[first - 1][1], found[first][0]):
        first -= 1
    if not found:
        return None
    contents = ",".join(dict.fromkeys(contents for _, _, contents in found[first:]))
    return replace(_result(contents, text[found[-1][1] :]), marked=True)


def _result(formula: str, after: str = "") -> Result:
    """A formula apart from its label, which may be at its end or start the text `after` it."""
    signs, own, letter = tuple(re.findall(_MONEY, formula)[-1:]), "", ""
    formula = re.sub(rf"{_MONEY} ?", "", formula).strip()
    formula = re.sub(r"\A\\text\w*\{ ?(-?\d[^{}]*)\}\Z", r"\1", formula)
    if len(formula) <= MAX_RESULT_CHARACTERS and (parts := _LABELLED.fullmatch(formula)):
        value, gap, words = parts.groups()
        word = re.split(r"[ /^.]", words)[0]
        plain_number = _NUMBER.fullmatch(value.rpartition("=")[2].strip())
        is_label = not word.isalpha() or (plain_number and ((gap and len(word) > 1) or is_unit(word)))
        if is_label and value.count("{") == value.count("}") and read_label(words):
            formula, own, letter = value, words, words * (len(word) == 1 and word.isalpha() and not gap)
    signs += ("%",) * formula.endswith("%")
    return Result(formula.replace("°", ""), signs + read_label(own + after[:200]), letter=letter)


def _unboxed(text: str, question: str) -> Result | None:
    bold = {each.result.value for part in text.split("**")[1::2] for each in _mentions(part)}
    text = text.replace("**", "").replace("`", "").replace('"', "")
    if re.search(r"(?m)^1[.)] ", text):  # The numbers of a list's items are no results.
        text = re.sub(r"(?m)^\d\d?[.)] ", "", text)
    text = _REMARK.sub(lambda remark: "" if has_words(remark[0]) and " or " not in remark[0] else remark[0], text)
    said = [each.removesuffix("}" * text.startswith("{")) for each in statements(text)]
    firsts = [each if each.startswith(("$$", r"\[")) else sentences(each)[0] for each in said]
    if results := [
        _alone(each) or _opening(each) or _conclusion(each, bold, question) for each in firsts if _has(each)
    ]:
        return results[-1] if len({result and result.value for result in results}) == 1 else None
    return _alone(text) or _conclusion(text, bold, question)


def _has(text: str) -> bool:
    return bool(_alone(text) or _mentions(text))


def _alone(text: str) -> Result | None:
    """All of `text`, if it is nothing but a formula and its label."""
    text = re.sub(r"\$|\\[()]|(?<!\\)\\[\[\]]", "", text).strip().rstrip(".。")
    if not re.search(r"[\d\\]|\b[A-Za-z]\b", text) or "\n" in text.replace("\\\\\n", ""):
        return None
    result = _result(text[len(_ROUGHLY.match(text)[0]) :])  # type: ignore[index]
    goes_on = len(re.findall(r"[^\W\d_]{2,}", re.sub(r"\\[a-zA-Z]+", "", text))) > len(result.label) + 1
    if has_words(result.value) or (result.label and (goes_on or _DOUBTED.search(text.removeprefix(result.value)[:60]))):
        return None
    return replace(result, marked=True)


def _opening(sentence: str) -> Result | None:
    """The quantity that a statement starts with, unless a calculation, a second one or a doubt follows it."""
    first, *_ = mentions = _mentions(sentence)
    more = any(each.calculated or each.before.endswith(" and ") for each in mentions[1:])
    goes_on = more and not re.search(r", |because|since|\bas\b", sentence)
    return first.result if _ROUGHLY.fullmatch(first.before) and not goes_on and _affirmed(first) else None


def _conclusion(text: str, bold: set[str], question: str) -> Result | None:
    """The result in the last clause that has numbers. Of several, some sign must single one out."""
    clauses = (clause for sentence in reversed(sentences(text)) for clause in reversed(_NEW_CLAUSE.split(sentence)))
    mentions = next(filter(None, map(_mentions, clauses)), [])
    mentions = [each for each in mentions if not _DENIED.search(each.before)]
    if not mentions or _DOUBTED.match(mentions[-1].after) or mentions[-1].before.endswith(" or "):
        return None
    calculated = [each.result.value for each in _mentions(text[-4 * MAX_RESULT_CHARACTERS :]) if each.calculated][-1:]
    given = {each.result.value for each in _mentions(as_latex(question))} if len(mentions) > 1 else set()
    for sign in (
        lambda each: _plain(each.result.value) in map(_plain, calculated),
        lambda each: each.result.value in bold,
        lambda each: each.result.value not in given,
        lambda each: not _SETTING.search(each.before),
    ):
        mentions = list(filter(sign, mentions)) or mentions
    return (
        mentions[-1].result if len({each.result.value for each in mentions}) == 1 and _affirmed(mentions[-1]) else None
    )


def _plain(value: str) -> str:
    return re.sub(r"\.0*\Z", "", value.rpartition("=")[2].strip())


def _affirmed(mention: _Mention) -> bool:
    return not (_BOUNDED.search(mention.before) or _DOUBTED.match(mention.after))


def _mentions(text: str) -> list[_Mention]:
    found = []
    for quantity in _QUANTITY.finditer(text):
        if re.search(r"\d|\\pi|\\infty", quantity[0]) and not _UNIT_POWER.match(text, quantity.start()):
            before, after = (
                text[max(0, quantity.start() - 40) : quantity.start()],
                text[quantity.end() : quantity.end() + 200],
            )
            result = _result(quantity[1] or quantity[2] or quantity[3] or quantity[4] or _typed(quantity[5]), after)
            if month := _MONTH.search(before):
                result = replace(result, label=read_label(month[1]) + result.label)
            found.append(
                _Mention(result, before, after, "=" in quantity[0] or bool(re.search(r"(?:=|equals) ?\Z", before)))
            )
    return found


def _typed(run: str) -> str:
    """A run of figures and signs in a sentence, less the sentence's brackets. There, "2,5" is a decimal."""
    run = run.rpartition("=")[2].strip()
    for opening, closing in ("()", "{}"):
        unclosed = run.count(opening) - run.count(closing)
        run = run.removeprefix(opening * unclosed).removesuffix(closing * -unclosed)
    return run.replace(",", ".") if run.count(",") == 1 else run
