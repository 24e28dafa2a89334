"""One spelling for a reply's text, and the places in which a reply states its answer."""

import re
import unicodedata

ANSWER_CUE = re.compile(
    r"\b(?:answer|(?:correct|right|best) (?:option|choice))(?: is\b| would be\b| ?:)[ :]*\n?", re.IGNORECASE
)
# Words that a reply may have beyond the expected ones, and still be another answer rather than a sentence.
SPARE_WORDS = 3
MENTION_CHARACTERS = 200

_ANSWER_TAG = re.compile(r"<(/?)answer>", re.IGNORECASE)
_STYLE = re.compile(r"\\(?:text|math)(?:bf|it|rm|sf|tt|normal)?\{([^{}]*)\}")
_DECORATION = re.compile(r"[*`\"“”„«»「」$]|\\[()\[\]]|(?<![^\W_])_|_(?![^\W_])")
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_HASHED_RESULT = re.compile(r"^#### *(\S[^\n]*)\Z", re.MULTILINE)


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


def after_cue(text: str) -> str | None:
    """What follows the last "answer is" or "Answer:"."""
    *before, rest = ANSWER_CUE.split(text)
    return rest if before and rest else None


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
    boxed = boxes(text)
    return boxed[-1][2] if boxed else (after_cue(plain(text)) or text).removesuffix("}" * text.startswith("{"))


def same_text(reply: str, expected: str, bare: bool) -> bool | None:
    """Whether `reply` states the `expected` text, which is an answer if `bare`, or else another reply.

    `None` where letters cannot settle it: either is a sentence, or the reply has the expected words among others.
    """
    said, wanted = folded(stated(reply)), folded(expected if bare else stated(expected))
    if folded(reply) == folded(expected) or wanted in (said, folded(stated(reply).partition("\n")[0])):
        return True
    mentioned = re.search(rf"(?<!\S){re.escape(wanted[:MENTION_CHARACTERS])}[,;:.!]?(?!\S)", said)
    return None if mentioned or is_sentence(wanted) or _words(said) > _words(wanted) + SPARE_WORDS else False


def is_sentence(text: str) -> bool:
    return _words(text) > 2 * SPARE_WORDS


def _words(text: str) -> int:
    # Scripts that are written without spaces have about two characters to a word.
    return len(text.split()) + len(re.findall("[\u0e00-\u0e7f\u3040-\u9fff]", text)) // 2
