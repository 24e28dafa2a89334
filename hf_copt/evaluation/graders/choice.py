"""Find the choices that a reply picks.

A letter is picked only where a reply asserts it: in a box, after "the answer is" or "I choose", before "is correct", or
standing by itself. A letter that is only mentioned picks nothing, and neither does a reply that picks in two ways.
"""

import re
from collections.abc import Iterator, Sequence
from string import ascii_uppercase

from hf_copt.evaluation.graders.text import asserted, boxes, folded, plain, sentences, stated, statements

NEAR = 300  # the characters around a letter that can bear on it

# Scripts without spaces set a letter right beside their own characters, so only alphabets continue a word.
_IN_WORD = "0-9A-Za-z\u00c0-\u052f"
_LETTER = rf"(?<![{_IN_WORD}\\])(?<![{_IN_WORD}]['\u2019.-])[A-Z](?![{_IN_WORD}]|['\u2019.-][A-Za-z]| ?[=^+])"
_AS_WORD = re.compile(r"[AI] (?!is |or |and )[a-z]")
_LEAD = r"(?i:both |options? |choices? |letter )?[(\[]?"
_LETTERS = rf"{_LEAD}{_LETTER}[)\]]?(?:(?:,? and |[,;、] ?| & | ){_LEAD}{_LETTER}(?! (?!and |are )[a-z])[)\]]?)*"
_LINE_LABEL = re.compile(rf"{_LEAD}([A-Za-z])(?:[)\].:]| [-\u2013\u2014] |$)")
_OPENING = re.compile(rf"{_LETTERS}|[A-Z]{{2,}}(?=\.?$)|[(\[]?[a-z](?=[)\].]|$)", re.MULTILINE)
# What may follow a picked letter: the clause's end, or a reason.
_ENDS = re.compile(
    r"(?<=[)\]])(?! [a-z])|$|[.,;:!)\]}。]| [-\u2013\u2014(]| (?:because|since|as|parce|porque|weil)\b"
    r"| (?:is|are) (?:the )?(?:correct|right|best)\b",
    re.MULTILINE,
)
_AFFIRMED = re.compile(
    rf"(?:^|, |\b(?i:so|that|think|only|but|thus|hence|therefore) )({_LETTERS})(?: \([^()]*\))? "
    r"(?:(?:is|are) (?:the )?(?:correct|right|best|answer)(?: answers?| choices?| options?| one)?|fits(?: best)?)"
    r"(?=$|[.,;:!]| because| since| as )"
)
_PICKS = re.compile(
    r"(?i:\b(?:choose|pick|select|go with|answers are|it is|it's|must be|so|therefore|thus|hence|réponse|est|es|ist|é)"
    r",? |(?:选择?|答案[是为]|(?:正解|答え)は|정답은|ответ ?[-\u2014]?) ?)"
)
# In any language, a reply concludes with a letter that ends its last line, after a colon or alone.
_CONCLUSION = re.compile(rf"(?:^|: ?)({_LETTERS})[.。}}]*\Z", re.MULTILINE)
_DENIAL = re.compile(
    r"(?i)\b(?:not|cannot|never|neither|nor|wrong|incorrect|false|unlikely|ruled? out|eliminat\w+|exclud\w+"
    r"|tempting|however|might|may|maybe|perhaps|could|if|whether|pas|nicht|no es|não)\b|n't|\?|不|错"
)
_CLAUSE_END = re.compile(r"[,;\uff0c] ?| (?:because|since|as|but|which) ")


def chosen_letters(reply: str, choices: Sequence[str]) -> str | None:
    """The letters of the choices that `reply` picks, in order, or `None` if that is in any doubt."""
    letters, text = ascii_uppercase[: len(choices) or None], asserted(plain(reply))
    texts, said = [folded(choice) for choice in choices], stated(reply)
    for whole in (folded(said), folded(said.strip().partition("\n")[0]) if said != reply else ""):
        if whole and texts.count(whole) == 1 and whole.upper() not in list(letters):
            return letters[texts.index(whole)]
    for choice in map(plain, choices):
        if len(choice) > 1 and re.search(_LETTER, choice):  # The C of "Vitamin C" names no choice.
            text = text.replace(choice, choice.lower())
    for picks in _picks(text, texts):
        if picks := {each for each in picks if each != ""}:
            found = picks.pop() if len(picks) == 1 else None
            return found if found and set(found) <= set(letters) else None
    return None


def _picks(text: str, texts: Sequence[str]) -> Iterator[set[str | None]]:
    """What the reply picks in each way, the plainest way first. `None` is a pick in doubt, and "" is none."""
    boxed = boxes(text)
    joined = re.fullmatch(r"(?:,| |and|or)*", text[boxed[-2][1] : boxed[-1][0]]) if len(boxed) > 1 else None
    last = (joined[0] or " ").join(box[2] for box in boxed[-2:]) if joined else boxed[-1][2] if boxed else ""
    yield {_opening(last, texts)}
    said = statements(text)
    if marked := {_opening(each, texts) for each in said} - {""}:
        yield marked | _affirmed(said[-1], texts) - {None}
    found, lines = _affirmed(text, texts), text.splitlines()
    labels = [label[1] for line in lines if (label := _LINE_LABEL.match(line))]
    if len(labels) < 2:
        if (end := _CONCLUSION.search(text)) and not _DENIAL.search(sentences(text)[-1]):
            found.add(_letters(end[1]))
        found.add(_opening(text, texts) if labels or _OPENING.fullmatch(text.rstrip(".")) else "")
    # A last line that is one choice, whole, is a pick, unless it only ends a list of them.
    label = _LINE_LABEL.match(lines[-1]) if lines else None
    if label and (len(labels) == 1 or labels.count(label[1]) > 1) and folded(lines[-1][label.end() :]) in ("", *texts):
        found.add(_opening(lines[-1], texts))
    yield found
    named = [each for each in re.finditer(_LETTER, text) if not _AS_WORD.match(text, each.start())]
    if len(named) == 1 and text.endswith((" is ", " is ("), 0, at := named[0].start()):
        yield {_opening(text[at:], texts) if _affirms(lead := sentences(text[:at])[-1], len(lead)) else None}
    yield {_by_text(text, texts)}


def _affirmed(text: str, texts: Sequence[str]) -> set[str | None]:
    """The picks in sentences such as "I choose B" and "B is correct"."""
    found: set[str | None] = set()
    for sentence in map(str.strip, sentences(text)):
        found |= {_letters(each[1]) for each in _AFFIRMED.finditer(sentence) if _affirms(sentence, each.end())}
        for cue in _PICKS.finditer(sentence):
            said = sentence[cue.end() : cue.end() + NEAR]
            if _affirms(sentence, cue.end()) and re.match(_LETTERS, said):
                found.add(_opening(said, texts))
    return found


def _affirms(sentence: str, end: int) -> bool:
    """Whether the clause that runs up to `end` is free of denial and doubt."""
    clause = _CLAUSE_END.split(sentence[max(0, end - NEAR) : end].rstrip(", "))[-1]
    return not (_DENIAL.search(clause) or sentence.rstrip().endswith("?"))


def _opening(said: str, texts: Sequence[str]) -> str | None:
    """The letters that `said` opens with, if the rest of its sentence leaves them standing."""
    if not (found := _OPENING.match(said)):
        return ""
    picked, rest = _letters(found[0]), said[found.end() : found.end() + NEAR].partition("\n")[0]
    own = [text for letter, text in zip(ascii_uppercase, texts, strict=False) if letter in picked]
    bare = folded(rest.lstrip(" .:)]-\u2013\u2014(")).removesuffix(")")
    if any(text and re.match(rf"{re.escape(text)}(?!\w)", bare) for text in own):
        rest = re.sub(re.escape(own[0]), "", rest, count=1, flags=re.IGNORECASE)
    elif bare in texts:  # The letter is that of one choice, and the text that of another.
        return None
    elif not (_ENDS.match(said, found.end()) or rest[:1] > "\u3000"):
        return "" if _AS_WORD.match(said) else None
    sentence = sentences(rest.lstrip(". "))[0]
    if rest.startswith(".") and not re.match(r"(?i)(?:no|not|wrong|incorrect|is|that is|this is)\b", sentence):
        sentence = ""  # The next sentence is about something else.
    first = next(filter(str.strip, _CLAUSE_END.split(sentence)), "")
    reason = re.match(r"[ ,]*(?:because|since|as|which(?! is (?:wrong|incorrect)))\b", sentence)
    denied = not reason and _DENIAL.search(first) and not re.match(rf"\W*not {_LETTERS}", first)
    turns = re.search(
        rf"(?:\b(?:or|so|but|maybe|perhaps|rather|instead|actually|wait|it is|it's),?|/) ?{_LEAD}({_LETTER})", rest
    )
    others = "|".join(re.escape(text) for text in texts if text and text not in own)
    if others and re.search(rf"\b(?:or|but|actually),? (?:the |an? )?(?:{others})(?!\w)", folded(sentences(bare)[0])):
        return None
    return None if denied or (turns and turns[1] not in (*picked, "I")) else picked


def _letters(listed: str) -> str:
    return "".join(sorted(set(re.sub(r"(?i)\b(?:both|options?|choices?|letter|and)\b|[^a-z]", "", listed).upper())))


def _by_text(text: str, texts: Sequence[str]) -> str | None:
    """The one choice whose words end an assertion, as in "It must be Paris", if the reply has those of no other."""
    edge, said = f"[{_IN_WORD}]", re.sub(", not [^,.]*$", "", folded(stated(text)))
    spots = {
        choice: spot
        for choice in filter(None, texts)
        if (spot := re.search(rf"(?<!{edge})(?<!\d[.,])(?<!-){re.escape(choice)}(?![.,]\d|{edge})", said))
    }
    whole = [choice for choice in spots if not any(choice != other and choice in other for other in spots)]
    if len(whole) != 1 or _DENIAL.search(said.replace(whole[0], "")) or texts.count(whole[0]) > 1:
        return None
    before, after = said[: spots[whole[0]].start()], said[spots[whole[0]].end() :]
    is_subject = re.fullmatch("(?:the |an? )?", before) and re.match(
        r"$|[.,]| is (?:the )?(?:correct|right|answer)", after
    )
    is_object = re.search(r"(?:\b(?:is|are|be|choose|pick)|'s) (?:the |an? )?\Z", before) and _ENDS.match(after)
    return ascii_uppercase[texts.index(whole[0])] if is_subject or is_object else None
