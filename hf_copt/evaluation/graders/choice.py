"""Find the one choice that a reply picks."""

import re
from collections.abc import Iterable, Sequence
from string import ascii_uppercase

from hf_copt.evaluation.graders.text import ANSWER_CUE, boxes, folded, plain, stated

# Scripts without spaces set a letter right beside their own characters, so only alphabets continue a word.
_IN_WORD = "0-9A-Za-z\u00c0-\u052f"
_LONE_LETTER = re.compile(
    rf"(?<![{_IN_WORD}\\])(?<![{_IN_WORD}]['\u2019.-])[A-Z](?![{_IN_WORD}]|['\u2019.-][A-Za-z]| ?[=^+])"
)
# An article, a preposition or "I". They start a sentence; only "I" is a capital anywhere else.
_AS_WORD = re.compile(r"(?:I|(?:^|(?<=[.!?:] ))[AEOUY]) (?!is\b|because\b|or\b|and\b)[a-zà-ÿ]", re.MULTILINE)
_DISMISSED = re.compile(r"\)? (?:is not|isn't|is (?:wrong|incorrect|false))\b")
_LEAD = r"(?i:option |choice |letter )?[(\[]?"
_BARE = re.compile(rf"{_LEAD}([A-Za-z])(?:[)\].:。]+(?: |$)| [-\u2013\u2014] |$)", re.MULTILINE)
_AFTER_CUE = re.compile(rf"(?i:{ANSWER_CUE.pattern}){_LEAD}([A-Z]|[a-z](?=[).]|$))", re.MULTILINE)
_ANOTHER = re.compile(rf"\)?(?:,| or| and| ?/) ?\(?[A-Z](?![{_IN_WORD}]| [a-z])")
_BEFORE_CUE = re.compile(r"([A-Z])\)? is (?:the )?(?:correct|right|best|answer)\b")
# In any language, a reply concludes with a letter that ends its last line, after a colon or alone.
_CONCLUSION = re.compile(r"(?:^|: ?)[(\[]?([A-Z])[)\].。}]*\Z", re.MULTILINE)


def chosen_letter(reply: str, choices: Sequence[str]) -> str | None:
    """The letter of the choice that `reply` picks, or `None` if it picks none, or several alike."""
    letters, text = ascii_uppercase[: len(choices) or None], plain(reply)
    for _, _, boxed in reversed(boxes(text)):
        if (label := _BARE.match(boxed)) and label[1].upper() in letters:
            return label[1].upper()
    texts, said = [folded(choice) for choice in choices], folded(stated(reply))
    line = folded(stated(reply).partition("\n")[0])
    for whole in (said, line):
        if texts.count(whole) == 1 and whole.upper() not in list(letters):
            return letters[texts.index(whole)]
    for choice in map(plain, choices):
        if len(choice) > 1:  # The C of "Vitamin C" names no choice.
            text = text.replace(choice, choice.lower()) if _LONE_LETTER.search(choice) else text
    named = _named(text, letters)
    cued = [
        found
        for cue in (_AFTER_CUE, _BEFORE_CUE, _CONCLUSION)
        for found in cue.finditer(text)
        if found.start(1) in named or (found[1].islower() and found[1].upper() in letters)
    ]
    if last := max(cued, key=lambda found: found.start(1), default=None):
        return None if _ANOTHER.match(text, last.end(1)) else last[1].upper()
    labels = [label[1].upper() for line in text.splitlines() if (label := _BARE.match(line))]
    if _BARE.match(text) and len(labels) == 1 and labels[0] in letters:
        return labels[0]
    return _only(named.values()) if named else _by_text(said, texts)


def _named(text: str, letters: str) -> dict[int, str]:
    """By position, the letters that stand for a choice, other than to dismiss it."""
    return {
        at: found[0]
        for found in _LONE_LETTER.finditer(text)
        if found[0] in letters
        and not (_AS_WORD.match(text, at := found.start()) or _DISMISSED.match(text, found.end()))
        and not text.endswith(("not ", "not (", "not option ", "Not "), 0, at)
    }


def _by_text(said: str, texts: Sequence[str]) -> str | None:
    edge = f"[{_IN_WORD}]"
    found = [
        text
        for text in texts
        if text and re.search(rf"(?<!{edge})(?<!not )(?<!\d[.,]){re.escape(text)}(?![.,]\d|{edge})", said)
    ]
    whole = [text for text in found if not any(text != other and text in other for other in found)]
    return ascii_uppercase[texts.index(whole[0])] if len(whole) == 1 else None


def _only(letters: Iterable[str]) -> str | None:
    return distinct.pop() if len(distinct := set(letters)) == 1 else None
