"""Respell the numbers and signs in a text as plain LaTeX, whether they were typed, typeset or spelt out."""

import re
import unicodedata
from decimal import Decimal

from hf_copt.evaluation.graders.number_words import in_digits
from hf_copt.evaluation.graders.text import tidy

_SIGNS = str.maketrans(
    dict.fromkeys("\u2212\u2010\u2011\u2012\u2013", "-")
    | dict.fromkeys("\u00d7\u00b7\u22c5", r"\times ")
    | {"\u2044": "/", "÷": "/", "π": r"\pi ", "∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "±": r"\pm "}
    | {"≈": "=", "\u222a": r"\cup "}
)
DOLLAR = "\u00a4"  # It stands for a dollar sign that is money, and no delimiter.
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12, "万": 4, "亿": 8}
_SCALES |= {"lakh": 5, "crore": 7, "tenth": -1, "hundredth": -2, "thousandth": -3}
_NUMBER = r"(?<![\d.^_])(\d{1,40}(?:\.\d{1,40})?)"
_SCALED = re.compile(rf"{_NUMBER}((?:\\[ ,;)]|[ $*}}]|\\text\{{){{0,6}})({'|'.join(_SCALES)})s?(?![a-z])", re.I)
_SCIENTIFIC = re.compile(
    rf"{_NUMBER}(?:[eE]([-+]?\d{{1,3}})"
    r"| ?(?:\\times|\\cdot|[x*]) ?10\^(?:[{(]([-+]?\d{1,3})[})]|(-?\d{1,3})))(?![\d^])"
)
_SEPARATOR = r"(?:,\\! ?|\{,\}|\\[, ]|[, '])"
_GROUPED = re.compile(rf"(?<![\d.])(?<!\d,)[1-9]\d{{0,2}}(?:{_SEPARATOR}\d{{3}})+(?!\d|,\d)")
_DECIMAL_COMMA = re.compile(r"(?<![\d.,])([1-9]\d{0,2}(?:[ .']\d{3})+),(\d+)(?![.,]?\d)")
# As in Pandoc, a dollar sign before a digit closes no formula.
_PRICE = re.compile(r"\$\$|\$[^$\n]{1,1000}\$(?!\d)|\$(?= ?\d)|(?<=\d)\$|(?<=\d )\$(?=[\s.,]|\Z)")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\^\{\\circ\}|\^\\circ|\\degree\b", "°"),
        (r"(?i)\bnegative (?=\W?\d)|(?:^|(?<=\bis )|(?<=\bbe )|(?<=\bto )|(?<=\bof )|(?<=[=:{] )|(?<=\{))minus ", "-"),
        (r"(?i)(?<=\d) ?([ap])\.m\b(?:\.(?= [a-z]))?", r" \1m"),
        (r"\bAD (\d+)", r"\1 AD"),
        (r"(?<=\d) minus (?=\d)", " - "),
        (r"(?<=\d) plus (?=\d)", " + "),
        (r"(?<=\d) divided by (?=\d)", "/"),
        (r"(?<=\d)(?:st|nd|rd|th)\b", ""),
        (r"\\left(?![a-z])|\\right(?![a-z])|\\displaystyle", ""),
        (r"(?<=\d)\{,\}(?=\d)", "."),
        (r"(?<=\d)\*\*(?=\d)", "^"),
        (r"\\approx", "="),
        (r"(?<=\d) ?(?:percent|per cent)\b", "%"),
        (r"(?:√ ?|(?<![\\A-Za-z])sqrt(?=\())(?:\(([^()]{1,80})\)|([\d.]*\d|[a-z]))", r"\\sqrt{\1\2}"),
        (r"(?<![\\A-Za-z])(sqrt|sin|cos|tan|log|ln)(?=\()|(?<![\\A-Za-z])(pi)\b", r"\\\1\2"),
        (r"(?<![\d./])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
        (r"(?<![\w.,:])0+(?=\d)", ""),  # Neither SymPy nor Python reads "007", which is how AIME writes 7.
    )
]


def as_latex(text: str) -> str:
    """`text`, with its other words as they were. Every number in it is written out in full, without separators."""
    text = re.sub("[⁰¹²³⁴-⁹⁺⁻]+", lambda raised: f"^{{{raised[0]}}}", text)
    text = tidy(tidy(re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)).translate(_SIGNS))
    text = re.sub(r"(?![0-9])\d", lambda digit: str(unicodedata.decimal(digit[0])), text)
    text = _PRICE.sub(_price, in_digits(text).replace("\\$", DOLLAR))
    text = _DECIMAL_COMMA.sub(lambda found: re.sub(r"\D", "", found[1]) + f".{found[2]}", text)
    text = _GROUPED.sub(_ungrouped, text)
    text = _SCIENTIFIC.sub(lambda found: _shifted(found[1], int(found[2] or found[3] or found[4])), text)
    text = _SCALED.sub(_scaled, text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return tidy(text)


def _price(found: re.Match[str]) -> str:
    """Two dollar signs enclose a formula, unless the first stands before a number and words follow that."""
    is_formula = len(found[0]) > 1 and not re.match(r"\$\d[^\\{]*? [A-Za-z]{2,}\b", found[0])
    return found[0] if is_formula else found[0].replace("$", DOLLAR, 1)


def _ungrouped(found: re.Match[str]) -> str:
    around = found.string[found.start() - 1 : found.start()] + found.string[found.end() : found.end() + 1]
    is_tuple = around in ("()", "[]", "(]", "[)") and re.fullmatch(r"[\d,]+", found[0])
    return found[0] if is_tuple else re.sub(r"\D", "", found[0])


def _scaled(found: re.Match[str]) -> str:
    return _shifted(found[1], _SCALES[found[3].lower()]) + found[2]


def _shifted(number: str, places: int) -> str:
    return format(Decimal(f"{number}e{places}"), "f")
