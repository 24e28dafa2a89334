"""The little that decoding needs of a tokenizer."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

PARTIAL_CHARACTER = "\N{REPLACEMENT CHARACTER}"
THINKING_SWITCHES = ("enable_thinking", "thinking")  # chat templates take one or the other
_QUESTION = "hf-copt's stand-in for a question"
_REPLY = "hf-copt's stand-in for a reply"


class Vocabulary:
    """Text to ids and back, with no special token added or skipped."""

    def __init__(self, tokenizer: Any, load: Callable[[], Any] | None = None) -> None:
        """Without a `tokenizer`, `load` is called when one is first needed."""
        self._given, self._load = tokenizer, load
        self._pieces: dict[int, str] = {}
        self._follow_ups: dict[str, str | None] = {}

    @cached_property
    def tokenizer(self) -> Any:
        if self._given is None and self._load is not None:
            return self._load()
        # vLLM's tokenizer for Mistral wraps that of transformers, and a multimodal processor holds one.
        given = getattr(self._given, "transformers_tokenizer", self._given)
        for tokenizer in (given, getattr(given, "tokenizer", None)):
            if hasattr(tokenizer, "convert_tokens_to_ids"):
                return tokenizer
        raise TypeError(f"`tokenizer` must be a transformers tokenizer or processor, but is {self._given!r}.")

    @cached_property
    def template(self) -> str:
        return str(getattr(self._given, "chat_template", None) or getattr(self.tokenizer, "chat_template", None) or "")

    @cached_property
    def _spells_control_tokens(self) -> bool:
        """False for mistral-common, which has its chat format in code, and never reads a control token from text."""
        return hasattr(self.tokenizer, "get_added_vocab")

    @property
    def has_chat_format(self) -> bool:
        return bool(self.template) or not self._spells_control_tokens

    @cached_property
    def added(self) -> dict[str, int]:
        if self._spells_control_tokens:
            return dict(self.tokenizer.get_added_vocab())
        return dict(zip(self.tokenizer.all_special_tokens, self.tokenizer.all_special_ids, strict=True))

    @cached_property
    def special(self) -> list[str]:
        if not self._spells_control_tokens:
            return list(self.added)
        return [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]

    def follow_up(self, question: str) -> str | None:
        """The text from the end of a reply to the start of the next, if the user asks `question` in between.

        `None` if there is no chat format, or it cannot hold such a chat.
        """
        if question not in self._follow_ups:
            turns = zip(("user", "assistant", "user"), ("?", _REPLY, question), strict=True)
            _, found, rest = self._render([{"role": role, "content": text} for role, text in turns]).partition(_REPLY)
            self._follow_ups[question] = rest if found else None
        return self._follow_ups[question]

    @cached_property
    def reply_lead(self) -> list[int]:
        """The tokens between a question and its reply, once that turn is over. Empty without a chat format."""
        turns = zip(("user", "assistant", "user"), (_QUESTION, _REPLY, "?"), strict=True)
        text = self._render([{"role": role, "content": text} for role, text in turns])
        lead, found, _ = text.partition(_QUESTION)[2].partition(_REPLY)
        return self._encode(lead) if found else []

    @cached_property
    def unthinking_prompts(self) -> list[str]:
        """A question as the template renders it by default, and with thinking switched off in each known way."""
        chat = [{"role": "user", "content": "?"}]
        prompts = (
            self._render(chat),
            self._render(chat, thinking_budget=0, **dict.fromkeys(THINKING_SWITCHES, False)),
            self._render(chat, reasoning_effort="none") if "reasoning_effort" in self.template else "",
            self._render([{"role": "system", "content": "/no_think"}, *chat]) if "/no_think" in self.template else "",
        )
        return list(filter(None, prompts))

    def _render(self, chat: list[dict[str, str]], **switches: object) -> str:
        if not self._spells_control_tokens:
            return self.decode(self.tokenizer.apply_chat_template(chat, return_dict=False))
        if not self.template:
            return ""
        options = switches | ({} if self.tokenizer.chat_template else {"chat_template": self.template})
        try:
            return str(self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **options))
        except Exception as error:
            # A template is a program, and may insist on another shape of chat. The caller's own chat is not at fault.
            if isinstance(error, TypeError | ValueError) or type(error).__module__.startswith("jinja2"):
                return ""
            raise

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def knows(self, token: int) -> bool:
        # `len` of a fast tokenizer is slow, and most tokens lie below the added ones.
        return bool(token < self.tokenizer.vocab_size or self.piece(token))

    def piece(self, token: int) -> str:
        if token not in self._pieces:
            self._pieces[token] = self.decode([token])
        return self._pieces[token]

    def encode(self, text: str) -> list[int] | None:
        """The ids of `text`, or `None` if the tokenizer cannot spell it."""
        ids = self._encode(text) if text else []
        unknown = self.tokenizer.unk_token_id in ids and self.tokenizer.unk_token not in text
        return None if unknown or "".join(self.decode(ids).split()).lower() != "".join(text.split()).lower() else ids

    def _encode(self, text: str) -> list[int]:
        if self._spells_control_tokens:
            return list(self.tokenizer.encode(text, add_special_tokens=False))
        ids: list[int] = []
        for part in filter(None, re.split(f"({'|'.join(map(re.escape, self.added))})", text)):
            ids += [self.added[part]] if part in self.added else self.tokenizer.encode(part, add_special_tokens=False)
        return ids

    def without_leading_space(self, token: int) -> list[int]:
        """Tokens for the same text less its leading whitespace, or the token itself if there are none."""
        piece = self.piece(token)
        if piece == piece.lstrip():
            return [token]
        if PARTIAL_CHARACTER not in piece:
            return self.encode(piece.lstrip()) or [token]
        # Half a character does not survive decoding, so work on the byte-level spelling, in which "Ġ" is a space.
        spelling = self.tokenizer.convert_ids_to_tokens(token).lstrip("Ġ")
        ids: list[int | None] = self.tokenizer.convert_tokens_to_ids(list(spelling))
        known = [i for i in ids if i is not None and i != self.tokenizer.unk_token_id]
        return known if len(known) == len(ids) else [token]

    def completed(self, needles: Sequence[str], ids: Sequence[int], token: int, strip: bool = False) -> str | None:
        """The first of `needles` that `token` completes after `ids`, however it is split into tokens.

        With `strip`, whitespace at the start of the text does not match.
        """
        piece = self.piece(token)
        for needle in needles:
            if needle[-1] not in piece and PARTIAL_CHARACTER not in piece and needle[-1] != " ":
                continue
            reach = len(needle.encode()) + 1
            before, after = self.decode(ids[-reach:]), self.decode([*ids[-reach:], token])
            if strip and len(ids) <= reach:
                before, after = before.lstrip(), after.lstrip()
            if needle in after[max(0, len(before.rstrip(PARTIAL_CHARACTER)) - len(needle) + 1) :]:
                return needle
        return None
