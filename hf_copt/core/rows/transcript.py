"""The tokens that one row returns."""

from collections.abc import Sequence

from hf_copt.core.formats.vocabulary import Vocabulary


class Transcript:
    """Returned tokens, never more than `limit`. They only grow, except that a criterion can cut the answer short.

    Attributes:
        sources: For each token, the index in the raw stream at which it was chosen, or `None` if it was put in.
        answer_start: Where in `ids` the answer's text starts, after its leading whitespace, once it has.
        watched: The indices in `ids` of the tokens that stopping criteria are shown: the answer and its end token.
        overflowed: Whether `limit` kept tokens out.
    """

    def __init__(self, vocabulary: Vocabulary, limit: int, strip_answer: bool) -> None:
        self.ids: list[int] = []
        self.sources: list[int | None] = []
        self.watched: list[int] = []
        self.answer_start: int | None = None
        self.overflowed = False
        self._vocabulary, self._limit, self._strip_answer = vocabulary, limit, strip_answer
        self._end_index: int | None = None

    def add(self, tokens: Sequence[int], source: int | None = None) -> None:
        """Return `tokens`. `source` is that of the first."""
        start, room = len(self.ids), self._limit - len(self.ids)
        self.overflowed |= len(tokens) > room
        self.ids += tokens[:room]
        self.sources += [source if index == start else None for index in range(start, len(self.ids))]
        if self.answer_start is not None:
            self.watched += range(start, len(self.ids))

    def add_answer(self, token: int, source: int | None) -> None:
        if self.answer_start is not None:
            self.add([token], source)
        elif self._vocabulary.piece(token).strip():
            self.answer_start = len(self.ids)
            self.add(self._vocabulary.without_leading_space(token) if self._strip_answer else [token], source)
        elif not self._strip_answer:
            self.add([token], source)

    def add_end(self, token: int, source: int | None) -> None:
        self._end_index = len(self.ids)
        self.add([token], source)

    def cut_answer(self, length: int) -> int:
        """End after `length` of the `watched` tokens, and return how many tokens of the answer's text were dropped."""
        before, stop = len(self.answer_ids), self.watched[length - 1] + 1
        del self.ids[stop:], self.sources[stop:], self.watched[length:]
        return before - len(self.answer_ids)

    @property
    def answer_ids(self) -> list[int]:
        return [] if self.answer_start is None else self.ids[self.answer_start : self._end_index]
