"""One spelling for a reply's text, and the places in which a reply states its answer."""

import ast
import re
import unicodedata
import warnings
from itertools import pairwise
from typing import Any

ANSWER_CUE = re.compile(
    r"\b(?:answer|(?:correct|right|best) (?:option|choice))(?: is\b| would be\b| ?:)[ :]*\n?", re.IGNORECASE
)
# Words that a reply may have beyond the expected ones, and still be another answer rather than a sentence.
SPARE_WORDS = 3
MENTION_CHARACTERS = 200

_ANSWER_TAG = re.compile(r"<(/?)answer>", re.IGNORECASE)
_STYLE = re.compile(r"\\(?:text|math)(?:bf|it|rm|sf|tt|normal)?\{([^{}]*)\}")
_DECORATION = re.compile(r"[`\"“”„«»「」$]|\\[()\[\]]|\*\*+|(?<![^\W_])[_*]|[_*](?![^\W_])")
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_HASHED_RESULT = re.compile(r"^#### *(\S[^\n]*)\Z", re.MULTILINE)
_SENTENCE_END = re.compile(r"(?<=[.!?。] )(?<!\b[DM]r\. )(?<!\bMs\. )(?<!\bMrs\. )|(?<=\n)")
_OTHERS_ANSWER = r"\b(?:wrong|incorrect|common|tempting|naive|worst|least likely) answer (?:is|would be)\b"
_SUPPOSING = re.compile(
    r"\W*(?:(?:but|note|and)\W+(?:that )?)?(?:if|had|were|otherwise|unless|suppose)\b"
    rf"|(?=.*\bwould\b).*\b(?:if|had|were|otherwise)\b|.*{_OTHERS_ANSWER}",
    re.IGNORECASE,
)
_DOUBTING = re.compile(
    r"(?:(?:n't|\bnot) (?:think|believe|sure|certain|clear|know|say|tell)|\bI doubt|\bunsure|\bunclear|\bunlikely"
    r"|\b(?i:some|many|people|others|students|might|may) (?:think|believe|say|claim|argue|assume))\b"
    r"[^,;]{0,40}\b(?:answer is|is correct|it is \W?\d|it's \W?\d)"
    rf"|\b(?i:if|whether|suppose|assume) (?:that )?the answer is\b|{_OTHERS_ANSWER}"
)
_RETRACTING = re.compile(
    r"\W*(?:(?:but|no|oh|hmm+)\W+)*(?:wait|actually|correction|oops|on second thought|scratch that"
    r"|sorry(?! for)|I apologi[sz]e|my mistake"
    r"|I made an? (?:mistake|error)|I was wrong|(?:that|this)(?: is|'s) (?:wrong|incorrect|not (?:right|correct)))\b",
    re.IGNORECASE,
)
_CONCLUDING = re.compile(r"\b(?:final|so|therefore|thus|hence|wait|actually|correction|mistake)\b", re.IGNORECASE)
_TRUTHS = {"yes": True, "true": True, "no": False, "false": False}
_TRUTH = re.compile(r"(?:so,? )?\b(?<!not )(?<!n't )(yes|no|true|false)(?: ?[,.;:!()]| [-\u2014]|$)")


def tidy(text: str) -> str:
    """`text` in Unicode's plain forms, with single spaces and no blank lines. An `<answer>` tag becomes a cue."""
    text = _ANSWER_TAG.sub(lambda tag: "\n" if tag[1] else " Answer: ", unicodedata.normalize("NFKC", text))
    return "\n".join(filter(None, (" ".join(line.split()) for line in text.splitlines())))


def plain(text: str) -> str:
    """Tidy text without the quotes, emphasis and delimiters of Markdown, JSON and LaTeX."""
    return tidy(_DECORATION.sub("", _STYLE.sub(r"\1", tidy(text))))


def folded(text: str) -> str:
    """What is compared when two texts must be the same, but for case, spacing, emphasis and a full stop."""
    return " ".join(plain(text).casefold().split()).strip("' ").rstrip(".!。").strip("' ") or text


def sentences(text: str) -> list[str]:
    """The parts of `text` up to each line's or sentence's end. Joined, they are `text`."""
    return _SENTENCE_END.split(text)


def asserted(text: str) -> str:
    """What a reply holds to be so.

    That starts after any doubt of an answer, and ends before any remark on what the answer would be in another case.
    It is empty if the reply takes back an answer that it marked, and marks no other.
    """
    kept: list[str] = []
    answered = retracted = False
    for sentence in sentences(text):
        answers = bool(ANSWER_CUE.search(sentence) or _BOX.search(sentence))
        if answers and answered and _SUPPOSING.match(sentence[:MENTION_CHARACTERS]):
            break
        kept.append(sentence)
        retracted = not answers and (retracted or (answered and bool(_RETRACTING.match(sentence))))
        answered |= answers
        if _DOUBTING.search(sentence):
            kept, answered = [], False
    return "" if retracted else "".join(kept)


def statements(text: str) -> list[str]:
    """What follows each "answer is" or "Answer:" that still holds. One that concludes or corrects ends the earlier."""
    found: list[str] = []
    parts = ANSWER_CUE.split(text)
    for before, rest in pairwise(parts):
        if _CONCLUDING.search("".join(sentences(before)[-2:])):
            found.clear()
        found += [rest] if rest.strip() else []
    return found


def hashed_result(text: str) -> str | None:
    """The result of a worked solution that ends as GSM8K's do."""
    return found[1] if (found := _HASHED_RESULT.search(text)) else None


def boxes(text: str) -> list[tuple[int, int, str]]:
    """The start, end and contents of each outermost `\\boxed{}` that is closed."""
    found, position = [], 0
    while box := _BOX.search(text, position):
        depth = 1
        for brace in re.compile(r"\\.|[{}]").finditer(text, box.end()):
            if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
                found.append((box.start(), position := brace.end(), text[box.end() : brace.start()]))
                break
        else:
            break
    return found


def stated(text: str) -> str:
    """The part of a reply that it marks as its answer, or else all of it."""
    held = asserted(text)
    if boxed := boxes(held):
        return boxed[-1][2]
    return [text, *statements(plain(held))][-1].removesuffix("}" * text.startswith("{"))


def truth(text: str) -> bool | None:
    """Whether a reply's answer opens with yes or true, or with no or false. `None` if neither, or if it says both."""
    return opening_truth(stated(text))


def opening_truth(text: str) -> bool | None:
    said = plain(text).casefold()
    found = {_TRUTHS[word] for word in _TRUTH.findall(said.replace("\n", ". "))}
    return found.pop() if len(found) == 1 and _TRUTH.match(said.partition("\n")[0]) else None


def literal(text: str) -> list[Any]:
    """A list of the value that `text` spells in Python, or an empty one."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # LaTeX is full of what Python takes for bad escapes.
            return [ast.literal_eval(text)]
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return []


def literal_text(reply: str) -> str:
    """A reply's answer as it is written, with its quotes and spaces: all of it if that is a literal, or its line."""
    reply = asserted(reply)
    said = [reply, *statements(re.sub(r"(?i)(?<=answer)\*\*|(?<=answer:)\*\*", "", reply))][-1]
    said = re.sub(r"\A\s*```\w*\n|\n```\s*\Z", "", boxed[-1][2] if (boxed := boxes(reply)) else said).strip()
    return said if literal(said) or said == reply else said.partition("\n")[0].removesuffix(".").strip("`* ")


def same_literal(reply: str, expected: str) -> bool | None:
    """Compare by value if the answer is a quoted text or a container, in which case, order and quotes all count."""
    if not (expected.startswith(("'", '"', "b'", "[", "(", "{")) and (wanted := literal(expected))):
        return None
    if given := literal(said := literal_text(reply)):
        return given == wanted
    return wanted[0] == said if isinstance(wanted[0], str) and folded(said) == folded(wanted[0]) else None


def same_text(reply: str, expected: str, bare: bool) -> bool | None:
    """Whether `reply` states the `expected` text, which is an answer if `bare`, or else another reply.

    `None` where letters cannot settle it: either is a sentence, or one has the other's words among more.
    """
    if folded(reply) == folded(expected):
        return True
    whole, wanted = stated(reply), folded(expected if bare else stated(expected))
    if whole == reply != asserted(reply):  # It doubts an answer, and marks no other.
        return None
    if wanted in _TRUTHS and (given := truth(reply)) is not None:
        return given == _TRUTHS[wanted]
    said, (line, _, below) = folded(whole), whole.strip().partition("\n")
    if len({folded(each.partition("\n")[0]) for each in statements(plain(asserted(reply)))}) > 1:
        return None
    # Beneath an answer of its own line, a reply may explain it. Beneath any other first line, it may list more.
    if wanted == said or (wanted == folded(line) and (whole != reply or is_sentence(below))):
        return True
    fewer, more = sorted(({word.rstrip(",;:.!") for word in each.split()} for each in (said, wanted)), key=len)
    return None if fewer <= more or is_sentence(wanted) or _words(said) > _words(wanted) + SPARE_WORDS else False


def is_sentence(text: str) -> bool:
    return _words(text) > 2 * SPARE_WORDS


def _words(text: str) -> int:
    # Scripts that are written without spaces have about two characters to a word.
    return len(text.split()) + len(re.findall("[\u0e00-\u0e7f\u3040-\u9fff]", text)) // 2
