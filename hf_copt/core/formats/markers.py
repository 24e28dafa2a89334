"""A thinking format as token ids, for one prompt."""

import re
from dataclasses import dataclass

from hf_copt.core.formats.detection import prompt_state
from hf_copt.core.formats.format import ThinkingFormat
from hf_copt.core.formats.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class Markers:
    """What is forced into the raw stream, and what the returned transcript holds in its place.

    Attributes:
        skip, open, close: The markers. `open` is empty if the prompt ends in it.
        before_close, after_close: The whitespace of the full closing sequence.
        draft_lead: What the transcript holds before an accepted draft.
        thinking_lead: What it holds before thinking.
        tool_skip: The marker that a draft may take instead of `skip`, if the prompt offers tools.
        header_tags: If the close marker is the header of a new message, as gpt-oss's is, the control tokens in it.
    """

    format: ThinkingFormat
    skip: list[int]
    open: list[int]
    close: list[int]
    before_close: list[int]
    after_close: list[int]
    draft_lead: list[int]
    thinking_lead: list[int]
    tool_skip: list[int]
    tool_ends: frozenset[int]
    header_tags: tuple[str, ...]

    @property
    def closing(self) -> list[int]:
        return self.before_close + self.close + self.after_close


def encode_markers(fmt: ThinkingFormat, vocabulary: Vocabulary, prompt: str, vocab_size: int) -> Markers:
    """Encode `fmt` for a row with this `prompt`, for a model that embeds `vocab_size` tokens."""

    def encode(text: str, option: str = "thinking_format") -> list[int]:
        ids = vocabulary.encode(text)
        if ids is None or (text.strip() and not ids) or any(token >= vocab_size for token in ids):
            raise ValueError(
                f"The marker {text!r} (format {fmt.name!r}) encodes to nothing, or to tokens that are unknown to the "
                f"tokenizer or the model. Set `{option}` to text that they know, and check that `tokenizer` is the "
                "model's own."
            )
        return ids

    def encode_before(marker: str, space: str, option: str) -> tuple[list[int], list[int]]:
        """A marker and the whitespace after it. A token that spans both, as the model writes it, ends the marker."""
        alone, joined = encode(marker, option), encode(marker + space, option)
        if joined[: len(alone)] == alone or marker != marker.rstrip():
            return alone, encode(space)
        stop = next(n for n in range(len(joined), 0, -1) if marker.strip() not in vocabulary.decode(joined[: n - 1]))
        return joined[:stop], joined[stop:]

    skip, _ = encode_before(fmt.skip, fmt.after_close, "end_of_thinking_text")
    opener, _ = encode_before(fmt.open_marker, fmt.after_open, "restart_think_text")
    close, after_close = encode_before(fmt.close_marker, fmt.after_close, "restart_end_think_text")
    opened = prompt_state(fmt, vocabulary, prompt) == "open"
    offers_tools = any(sign in prompt for sign in fmt.tool_signs)
    is_header = fmt.turn_header is not None and fmt.turn_header in fmt.close_marker
    return Markers(
        format=fmt,
        skip=skip,
        open=[] if opened else opener,
        close=close,
        before_close=encode(fmt.before_close),
        after_close=after_close,
        draft_lead=[] if fmt.phrases else encode(answer_lead(fmt, vocabulary, prompt)) + skip,
        thinking_lead=[] if opened else encode(fmt.before_open) + opener,
        tool_skip=encode(fmt.tool_skip_marker) if fmt.tool_skip_marker and offers_tools else [],
        tool_ends=frozenset(vocabulary.added[text] for text in fmt.tool_call_ends if text in vocabulary.added),
        header_tags=tuple(re.findall(r"<\|\w+\|>", fmt.close_marker)) if is_header else (),
    )


def answer_lead(fmt: ThinkingFormat, vocabulary: Vocabulary, prompt: str) -> str:
    """The text that makes `prompt + text + skip marker` hold one empty block."""
    block = fmt.block
    if prompt_state(fmt, vocabulary, prompt) == "open":
        _, found, rest = block.partition(fmt.open_marker.strip())
        block = rest.removeprefix(prompt[len(prompt.rstrip()) :]) if found else fmt.close_marker
    if fmt.skip.strip().startswith(fmt.open_marker.strip()):
        return ""
    for shared in (fmt.skip.strip(), fmt.close_marker, fmt.block):
        if shared in fmt.skip and block.endswith(shared):
            return block.removesuffix(shared)
    return block + fmt.after_close
