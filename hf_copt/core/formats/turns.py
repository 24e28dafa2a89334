"""What follows a reply in a chat: the token that ends the turn, and the self-check's question."""

from collections.abc import Sequence
from dataclasses import dataclass

from hf_copt.core.formats.detection import prompt_state
from hf_copt.core.formats.families import FORMATS
from hf_copt.core.formats.format import ThinkingFormat
from hf_copt.core.formats.markers import answer_lead
from hf_copt.core.formats.vocabulary import Vocabulary

SELF_CHECK_TEXT = "Is your final answer correct? Reply Yes or No."
SELF_CHECK_ANSWERS = ("Yes", "No")


def turn_end(vocabulary: Vocabulary) -> int | None:
    """The token with which the chat format ends the model's turn, if there is such a format."""
    if not vocabulary.has_chat_format:
        return None
    after = (vocabulary.follow_up("?") or "").lstrip()
    token = max((token for token in vocabulary.special if after.startswith(token)), key=len, default=None)
    # gpt-oss ends an earlier turn with the token that also ends its thinking.
    closes = (fmt.close_marker for fmt in FORMATS.values() if fmt.turn_header and fmt.turn_header in after)
    if token is None or any(token in close for close in closes):
        own: int | None = vocabulary.tokenizer.eos_token_id
        return own
    return vocabulary.added[token]


@dataclass(frozen=True)
class SelfCheck:
    """The `question` that is fed after a draft, and the tokens with which the reply may start."""

    question: tuple[int, ...]
    yes: tuple[int, ...]
    no: tuple[int, ...]


def encode_self_check(
    fmt: ThinkingFormat, vocabulary: Vocabulary, text: str | None, answers: Sequence[str] | None
) -> SelfCheck | None:
    """A new user turn with `text`, and the model's turn up to its answer. `None` if the tokenizer cannot spell it."""
    text = text or SELF_CHECK_TEXT
    turn = vocabulary.follow_up(text)
    if turn is None:
        turn = f"\n\n{text}\n{'' if fmt.phrases else fmt.turn_header or ''}"
    if fmt.phrases:
        turn += fmt.skip
    elif prompt_state(fmt, vocabulary, turn) in ("fresh", "open"):
        turn += answer_lead(fmt, vocabulary, turn) + fmt.skip + fmt.after_close
    question = vocabulary.encode(turn)
    yes, no = (_first_tokens(vocabulary, word.strip()) for word in answers or SELF_CHECK_ANSWERS)
    if question is None or not (yes - no and no - yes):
        return None
    return SelfCheck(tuple(question), tuple(sorted(yes - no)), tuple(sorted(no - yes)))


def _first_tokens(vocabulary: Vocabulary, word: str) -> set[int]:
    spellings = (space + case for space in ("", " ") for case in (word, word.lower()))
    return {ids[0] for text in spellings if (ids := vocabulary.encode(text)) and vocabulary.piece(ids[0]).strip()}
