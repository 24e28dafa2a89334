"""The words that say what a number counts, such as `km`, `PM` or `north`, and whether two such labels agree.

Nothing is converted. The names below only let two spellings of one unit agree, and tell a unit from a variable.
"""

import re

from hf_copt.evaluation.graders.notation import DOLLAR

Label = tuple[str, ...]

CURRENCY_SIGNS = f"{DOLLAR}€£¥₹₩₽¢"
MONTHS = "january|february|march|april|may|june|july|august|september|october|november|december"
_MONEY = (
    f"{DOLLAR} dollar USD buck, € euro EUR, ¥ yen yuan 元, ₹ rupee Rs, ₩ won, ₽ ruble, ¢ cent, "
    "£ pound GBP lb"  # One word is both the money and the weight.
)
_MEASURES = (
    "m meter metre, km kilometer kilometre, cm centimeter centimetre, mm millimeter millimetre, "
    "nm nanometer nanometre, mi mile, ft foot feet, inch inches in, yd yard, g gram, kg kilogram kilo, mg milligram, "
    "oz ounce, ton tonne, L l liter litre, mL ml milliliter millilitre, gal gallon, s sec second, ms millisecond, "
    "min minute, h hr hour, day, wk week, month, yr year, ° degree deg, rad radian, C celsius, F fahrenheit, K kelvin, "
    "N newton, J joule, W watt, V volt, Hz hertz, kJ kilojoule, kW kilowatt, Pa pascal, mol mole, am AM, pm PM, "
    "BC BCE, AD CE, sq square squared ^2, cu cubic cubed ^3, per /, % percent percentage pct"
)
_NAMES = {name: names.split()[0] for names in f"{_MONEY}, {_MEASURES}".split(", ") for name in names.split()}
_NAMES |= {name: month for month in MONTHS.split("|") for name in (month, month[:3], month[:3].title())}
_COMPOUNDS = {"mph": "mi / h", "kph": "km / h", "kmph": "km / h"}
_PHRASES = {"in the morning": "am", "in the (?:afternoon|evening)": "pm", "an?(?= (?:hour|minute|second))": "per"}
# A label ends where the sentence goes on.
_GOES_ON = re.compile(
    "a|an|the|and|or|but|so|as|if|is|are|was|were|be|has|have|had|will|would|can|do|does|of|in|on|at|to|for|from|by|with"
    "|after|before|than|that|which|when|because|since|each|every|it|he|she|they|we|you|i|there|this|then|now|today"
    "|remain|remains|remaining|total|altogether|overall|long|old|away|exactly|only"
)
_TOKEN = re.compile(rf" ?([^\W\d_]+|\^[23]\b|[/°{CURRENCY_SIGNS}])")
MAX_WORDS = 6


def is_unit(word: str) -> bool:
    return _name(word) in _NAMES or word in _COMPOUNDS


def read_label(text: str) -> Label:
    """The label that `text` starts with, with one spelling for each word."""
    text = re.sub(r"\\(?:text|math)[a-z]*|\\mbox|\\[ ,;:!()]|[{}$*~]", " ", text[:200])
    text = re.sub(" +", " ", text).replace("^ ", "^")
    for phrase, word in _PHRASES.items():
        text = re.sub(rf" {phrase}\b", f" {word}", text)
    words: list[str] = []
    position = 0
    while (token := _TOKEN.match(text, position)) and len(words) < MAX_WORDS:
        position = token.end()
        ends_label = token[1] in ("in", "before", "after") and not re.match(r" \w", text[position:])
        if _GOES_ON.fullmatch(token[1]) and not ends_label:
            break
        words += map(_name, _COMPOUNDS.get(token[1], token[1]).split())
    return tuple(word for word in words if word != "°" or not {"C", "F"} & {*words})


def _name(word: str) -> str:
    if word in _NAMES or len(word) < 3:  # In a symbol, case counts: mW is not MW.
        return _NAMES.get(word, word)
    single = re.sub("ies$", "y", word.lower()).removesuffix("s")
    return _NAMES.get(word.lower()) or _NAMES.get(single) or single.removesuffix("e")


def same_label(one: Label, other: Label) -> bool | None:
    """Whether equal numbers with these labels are the same answer. A number without a label is taken to imply it."""
    if not one or not other:
        return True
    units, other_units = (_units(label) for label in (one, other))
    if units != other_units:
        return False if len(units) == len(other_units) else None
    words, other_words = ({word for word in label if word not in _NAMES} for label in (one, other))
    return words <= other_words or other_words <= words or None


def _units(label: Label) -> list[tuple[int, str]]:
    """Each unit, after the number of times that "per" comes before it. A price is the same with "per day" added."""
    if label[0] in CURRENCY_SIGNS and "per" in label:
        label = label[: label.index("per")]
    return sorted({(label[:at].count("per"), word) for at, word in enumerate(label) if word in _NAMES})
