"""The token that ends a turn, and the questions that the model is asked about its draft and its thinking."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hf_copt.core.formats.detection import prompt_state
from hf_copt.core.formats.families import FORMATS
from hf_copt.core.formats.format import ThinkingFormat
from hf_copt.core.formats.markers import answer_lead
from hf_copt.core.formats.side_passes import SidePass, YesOrNo
from hf_copt.core.formats.vocabulary import Vocabulary

SELF_CHECK_TEXT = "Is your final answer correct? Reply Yes or No."
SELF_CHECK_ANSWERS = ("Yes", "No")
EARLY_EXIT_TEXT = {
    "after": "\n\n",
    "question": "Have I reached the final answer yet? Yes or no:",
    "yes": "Yes",
    "no": "No",
    "wrap_up": "I have thought enough. Now I will write the final reply, following the user's instructions exactly.",
}
# A draft and a thought are asked how likely they are to go on with the cue, the draft's result and a closer.
RESULT_CUE, RESULT_CLOSER = "The final answer is \\boxed{", "}"
_AFTER_CLOSER = ("", ".", "\n", "\n\n", ".\n", ".\n\n", "$", "$.", ",", "\\")  # often one token with the closer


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


def encode_self_check(
    fmt: ThinkingFormat, vocabulary: Vocabulary, text: str | None, answers: Sequence[str] | None
) -> YesOrNo | None:
    """A new user turn with `text`, and the model's turn up to its answer. `None` if the tokenizer cannot spell it."""
    text = text or SELF_CHECK_TEXT
    turn = vocabulary.follow_up(text)
    if turn is None:
        turn = f"\n\n{text}\n{'' if fmt.phrases else fmt.turn_header or ''}"
    if fmt.phrases:
        turn += fmt.skip
    elif prompt_state(fmt, vocabulary, turn) in ("fresh", "open"):
        turn += answer_lead(fmt, vocabulary, turn) + fmt.skip + fmt.after_close
    return _encode_question(vocabulary, turn, answers or SELF_CHECK_ANSWERS)


@dataclass(frozen=True)
class EarlyExit:
    """How a thought is asked whether it has its answer, and how it is ended.

    Attributes:
        pause: The tokens that end a paragraph.
        wrap_up: A last sentence, without which a model that is cut off tends to go on working in its answer.
    """

    check: YesOrNo
    pause: tuple[int, ...]
    wrap_up: tuple[int, ...]


def encode_early_exit(vocabulary: Vocabulary, text: Mapping[str, str] | None) -> EarlyExit | None:
    """With the entries of `text` over those of `EARLY_EXIT_TEXT`. `None` if the tokenizer cannot spell them."""
    words = {**EARLY_EXIT_TEXT, **(text or {})}
    check = _encode_question(vocabulary, words["question"], (words["yes"], words["no"]))
    pause, wrap_up = vocabulary.encode(words["after"]), vocabulary.encode(words["wrap_up"])
    if check is None or pause is None or wrap_up is None:
        return None
    return EarlyExit(check, tuple(pause), tuple(wrap_up))


def encode_result(vocabulary: Vocabulary, result: str) -> SidePass | None:
    """The side pass that scores `result` as the final answer, after a blank line. `None` if it cannot be spelt."""
    body = result.rstrip(RESULT_CLOSER)  # a formula's last brace is one token with the closer
    closer = result[len(body) :] + RESULT_CLOSER
    cue, tokens = vocabulary.encode(RESULT_CUE), vocabulary.encode(RESULT_CUE + body)
    # After a digit, since some tokenizers put a space before any text.
    digit, endings = vocabulary.encode("0") or [], (vocabulary.encode(f"0{closer}{text}") for text in _AFTER_CLOSER)
    firsts = {token for ids in endings if ids and ids[: len(digit)] == digit for token in ids[len(digit) :][:1]}
    closers = sorted(token for token in firsts if vocabulary.piece(token).startswith(RESULT_CLOSER))
    if cue is None or tokens is None or not closers:
        return None
    shared = next((index for index, (a, b) in enumerate(zip(cue, tokens, strict=False)) if a != b), len(cue))
    return SidePass(tuple(tokens), tuple(closers), len(tokens) - shared)


def _encode_question(vocabulary: Vocabulary, text: str, answers: Sequence[str]) -> YesOrNo | None:
    question = vocabulary.encode(text)
    yes, no = (_first_tokens(vocabulary, word.strip()) for word in answers)
    if question is None or not (yes - no and no - yes):
        return None
    return YesOrNo(tuple(question), (*sorted(yes - no), *sorted(no - yes)), yes_count=len(yes - no))


def _first_tokens(vocabulary: Vocabulary, word: str) -> set[int]:
    spellings = (space + case for space in ("", " ") for case in (word, word.lower()))
    return {ids[0] for text in spellings if (ids := vocabulary.encode(text)) and vocabulary.piece(ids[0]).strip()}
