"""Write English numbers in digits."""

import re

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_PARTS = "half third quarter fifth sixth seventh eighth ninth tenth"
_VALUES = {word: at for at, word in enumerate(_SMALL.split())}
_VALUES |= {word: 10 * at for at, word in enumerate(_TENS.split(), 2)}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_DENOMINATORS = {word: at for at, word in enumerate(_PARTS.split(), 2)} | {"fourth": 4}

_DIGIT = "|".join(_SMALL.split()[1:10])
_BELOW_100 = rf"(?:(?:{_TENS.replace(' ', '|')})(?:[- ](?:{_DIGIT}))?|{_SMALL.replace(' ', '|')})\b"
_SCALE = rf"(?: (?:{'|'.join(_SCALES)})\b)"
_NUMBER = re.compile(
    rf"(?<![\w\\-])(?P<whole>(?:{_BELOW_100}|a(?={_SCALE}))(?:{_SCALE}{{1,2}}(?:(?:,| and)? {_BELOW_100})?){{0,9}})"
    rf"(?: point(?P<decimals>(?: (?:zero|{_DIGIT})\b)+)|[- ](?P<part>{'|'.join(_DENOMINATORS)})s?\b)?(?!-\w)",
    re.IGNORECASE,
)
_AND_A_HALF = re.compile(r"(?<![\d.])(\d+) and (?:a half|1/2)\b")
# "One" is more often a pronoun or an article. It is a number where it is all that a clause says, or counts.
_BEFORE_ONE = re.compile(r"(?:\A|[\n:={]|\b(?:is|be|only|exactly|has|have|negative|minus))[ *]*\Z", re.IGNORECASE)
_AFTER_ONE = re.compile(r" (?:of|that|who|which|can|could|may|might|must|should|would|way|another)\b")


def in_digits(text: str) -> str:
    return _AND_A_HALF.sub(r"\1.5", _NUMBER.sub(_digits, text))


def _digits(found: re.Match[str]) -> str:
    if found[0].lower() == "one" and not _counts(found):
        return found[0]
    total = group = 0
    for word in re.findall("[a-z]+", found["whole"].lower()):
        if word == "hundred":
            group = 100 * (group or 1)
        elif word in _SCALES:
            total, group = total + (group or 1) * _SCALES[word], 0
        else:
            group += _VALUES.get(word, 0)
    if found["part"]:
        return f"{total + group}/{_DENOMINATORS[found['part'].lower()]}"
    decimals = "".join(str(_VALUES[word]) for word in (found["decimals"] or "").lower().split())
    return f"{total + group}.{decimals}".rstrip(".")


def _counts(one: re.Match[str]) -> bool:
    before, after = one.string[max(0, one.start() - 12) : one.start()], one.string[one.end() : one.end() + 12]
    is_subject = before.endswith(", ") and re.match(r" (?:is|was|remains)\b", after)
    return bool(is_subject or (_BEFORE_ONE.search(before) and not _AFTER_ONE.match(after)))
