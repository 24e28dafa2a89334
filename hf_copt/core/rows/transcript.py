"""The tokens that one row returns."""

from collections.abc import Sequence

from hf_copt.core.formats.vocabulary import Vocabulary


class Transcript:
    """Returned tokens, never more than `limit`. They only grow, except that a criterion can cut the answer short.

    Attributes:
        answer_start: Where in `ids` the answer's text starts, after its leading whitespace, once it has.
        overflowed: Whether `limit` kept tokens out.
    """

    def __init__(self, vocabulary: Vocabulary, limit: int, strip_answer: bool) -> None:
        self.ids: list[int] = []
        self.answer_start: int | None = None
        self.overflowed = False
        self._vocabulary, self._limit, self._strip_answer = vocabulary, limit, strip_answer
        self._end_index: int | None = None

    def add(self, tokens: Sequence[int]) -> None:
        room = self._limit - len(self.ids)
        self.overflowed |= len(tokens) > room
        self.ids += tokens[:room]

    def add_answer(self, token: int) -> None:
        if self.answer_start is not None:
            self.add([token])
        elif self._vocabulary.piece(token).strip():
            self.answer_start = len(self.ids)
            self.add(self._vocabulary.without_leading_space(token) if self._strip_answer else [token])
        elif not self._strip_answer:
            self.add([token])

    def add_end(self, token: int) -> None:
        self._end_index = len(self.ids)
        self.add([token])

    def cut_answer(self, length: int) -> int:
        """Keep `length` tokens of the answer, and return how many tokens of its text were dropped."""
        before = len(self.answer_ids)
        del self.ids[(self.answer_start or 0) + length :]
        return before - len(self.answer_ids)

    @property
    def answer_length(self) -> int:
        """How many returned tokens there are from the start of the answer, the end token included."""
        return 0 if self.answer_start is None else len(self.ids) - self.answer_start

    @property
    def answer_ids(self) -> list[int]:
        return [] if self.answer_start is None else self.ids[self.answer_start : self._end_index]
