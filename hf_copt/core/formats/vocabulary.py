"""The little that decoding needs of a tokenizer, and where that tokenizer comes from."""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from transformers import AutoTokenizer

PARTIAL_CHARACTER = "\N{REPLACEMENT CHARACTER}"

_loaded: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_loading = threading.Lock()


def tokenizer_of(model: Any) -> Any:
    """The tokenizer saved with `model`, loaded once. It never uses the network."""
    remedy = "Pass it to the call: generate(..., tokenizer=tokenizer)."
    if not model.name_or_path:
        raise ValueError(f"The tokenizer is needed, and this model has no path to load one from. {remedy}")
    with _loading:
        if model not in _loaded:
            revision = getattr(model.config, "_commit_hash", None)
            try:
                tokenizer = AutoTokenizer.from_pretrained(
                    model.name_or_path, revision=revision, local_files_only=True, trust_remote_code=False
                )
            except (OSError, ValueError) as error:
                raise ValueError(f"No tokenizer could be loaded from {model.name_or_path!r}. {remedy}") from error
            # Without its files a tokenizer still loads, and knows only its special tokens.
            if len(tokenizer) <= len(tokenizer.all_special_tokens):
                raise ValueError(f"There is no tokenizer in {model.name_or_path!r}. {remedy}")
            _loaded[model] = tokenizer
        return _loaded[model]


class Vocabulary:
    """Text to ids and back, with no special token added or skipped."""

    def __init__(self, tokenizer: Any, model: Any = None) -> None:
        """Without a `tokenizer`, `model`'s is loaded when one is first needed."""
        self._given, self._model = tokenizer, model
        self._pieces: dict[int, str] = {}

    @cached_property
    def tokenizer(self) -> Any:
        if self._given is None:
            return tokenizer_of(self._model)
        # A multimodal processor holds its tokenizer.
        for tokenizer in (self._given, getattr(self._given, "tokenizer", None)):
            if hasattr(tokenizer, "get_added_vocab"):
                return tokenizer
        raise TypeError(f"`tokenizer` must be a transformers tokenizer or processor, but is {self._given!r}.")

    @cached_property
    def template(self) -> str:
        return str(getattr(self._given, "chat_template", None) or self.tokenizer.chat_template or "")

    @cached_property
    def added(self) -> dict[str, int]:
        return dict(self.tokenizer.get_added_vocab())

    @cached_property
    def special(self) -> list[str]:
        return [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def piece(self, token: int) -> str:
        if token not in self._pieces:
            self._pieces[token] = self.decode([token])
        return self._pieces[token]

    def encode(self, text: str) -> list[int] | None:
        """The ids of `text`, or `None` if the tokenizer cannot spell it."""
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False) if text else []
        unknown = self.tokenizer.unk_token_id in ids and self.tokenizer.unk_token not in text
        return None if unknown or "".join(self.decode(ids).split()).lower() != "".join(text.split()).lower() else ids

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
