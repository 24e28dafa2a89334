"""Where the document lies in each prompt, and how it is cut into windows."""

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from hf_copt.core.formats.vocabulary import PARTIAL_CHARACTER, Vocabulary
from hf_copt.core.window_config import DEFAULT_KEEP_WINDOWS, DEFAULT_OVERLAP
from hf_copt.engine.call.request import Request


@dataclass(frozen=True)
class Layout:
    """One prompt without its padding. `chunks` are index ranges into `document`, whose `columns` are the caller's."""

    prefix: list[int]
    document: list[int]
    question: list[int]
    columns: list[int]
    chunks: list[tuple[int, int]]
    overlap: int  # how many tokens each chunk shares with the next
    keep: int  # how many chunks the answer is drawn from

    def columns_needed(self) -> int:
        """The length of the cache if every window is kept."""
        return len(self.prefix) + sum(stop - start for start, stop in self.chunks) + len(self.question)

    def reach(self) -> int:
        """How many positions the prompt takes up."""
        return len(self.prefix) + max(stop - start for start, stop in self.chunks) + len(self.question)

    def span(self, window: int) -> tuple[int, int]:
        start, stop = self.chunks[window]
        return self.columns[start], self.columns[stop - 1] + 1


def find_span(vocabulary: Vocabulary, ids: Sequence[int], documents: Sequence[str]) -> tuple[int, int]:
    """The tokens of `ids` that overlap the longest of `documents` that they hold."""
    text = vocabulary.decode(ids)
    for document in sorted(documents, key=len, reverse=True):
        wanted = document.strip()
        if wanted not in text:
            # The tokenizer may normalise text, so look for the document as it would come back.
            wanted = vocabulary.decode(vocabulary.tokenizer.encode(wanted, add_special_tokens=False)).strip()
        if not wanted or (start := text.find(wanted)) < 0:
            continue
        if text.find(wanted, start + len(wanted)) >= 0:
            raise ValueError("The document occurs more than once in the prompt. Pass `document_span` instead.")

        # A token with part of a character counts as that character at the start, and as none at the end.
        counts, stop = range(len(ids) + 1), start + len(wanted)
        first = bisect_right(counts, start, key=lambda count: len(vocabulary.decode(ids[:count]))) - 1
        last = bisect_left(
            counts, stop, key=lambda count: len(vocabulary.decode(ids[:count]).rstrip(PARTIAL_CHARACTER))
        )
        return first, last
    raise ValueError("The document is not in the prompt. Put its text into a message, exactly as it is given here.")


def lay_out(request: Request, limit: int, reserve: int) -> list[Layout]:
    """Split each prompt. A window and `reserve` new tokens must fit in `limit` positions."""
    layouts = []
    prompts, masks = request.ids.tolist(), request.mask.tolist()
    for row, (start, end) in enumerate(_spans(request, prompts)):
        if not 0 <= start < end <= len(prompts[row]):
            raise ValueError(
                f"`document_span` {(start, end)} of row {row} is out of range. It needs 0 <= start < end <= "
                f"{len(prompts[row])}, in columns of `input_ids`."
            )
        parts = range(start), range(start, end), range(end, len(prompts[row]))
        columns = [[column for column in part if masks[row][column]] for part in parts]
        prefix, document, question = ([prompts[row][column] for column in part] for part in columns)
        if not question:
            raise ValueError(f"Row {row} has an empty question. Put the question after the document, outside the span.")
        if not document:
            raise ValueError(f"`document_span` {(start, end)} covers only padding in row {row}. Give a span for each.")
        room = limit - len(prefix) - len(question) - reserve
        size = request.window_config.window_size or room
        if not 0 < size <= room:
            remedy = f"Set `window_size` to at most {room}" if room > 0 else "Shorten the prefix or the question"
            raise ValueError(
                f"The windows do not fit: the prefix ({len(prefix)}), a window ({max(size, 1)}), the question "
                f"({len(question)}) and the new tokens ({reserve}) exceed the model's {limit} positions. {remedy}, or "
                "lower `max_new_tokens` (under CopT, also `draft_max_new_tokens`)."
            )
        if (overlap := request.window_config.window_overlap) is None:
            overlap = min(DEFAULT_OVERLAP, size // 4)
        if overlap >= size and len(document) > size:
            raise ValueError(f"`window_overlap` ({overlap}) must be less than a window ({size} tokens). Lower it.")
        chunks = cut_windows(len(document), size, overlap)
        # Where only the reply's share of the positions splits a document, none of it is dropped unless the call asks.
        fits = request.window_config.window_size is None and len(document) <= limit
        keep = request.window_config.keep_windows or (len(chunks) if fits else DEFAULT_KEEP_WINDOWS)
        layouts.append(Layout(prefix, document, question, columns[1], chunks, overlap, keep))
    return layouts


def cut_windows(length: int, size: int, overlap: int) -> list[tuple[int, int]]:
    """The fewest ranges of at most `size`, as even as can be, of which each shares `overlap` with the next."""
    if length <= size:
        return [(0, length)]
    count = -(-(length - overlap) // (size - overlap))
    base, longer = divmod(length - overlap, count)
    edges = [window * base + min(window, longer) for window in range(count + 1)]
    return [(start, stop + overlap) for start, stop in pairwise(edges)]


def _spans(request: Request, prompts: list[list[int]]) -> list[tuple[int, int]]:
    given, document = request.document_span, request.document
    if (given is None) == (document is None):
        raise ValueError(
            "Say where the document is, with either `document_span=(start, end)` or `document=` and its text. "
            "`hf_copt.document_inputs` builds the inputs and the span from chat messages."
        )
    if document is not None:
        texts = [document] if isinstance(document, str) else document
        if not isinstance(texts, list | tuple) or not all(isinstance(text, str) and text.strip() for text in texts):
            raise ValueError("`document` must be the document's text, or a list of such texts, and not empty.")
        return [find_span(request.vocabulary, prompt, texts) for prompt in prompts]
    copies = request.generation_config.num_return_sequences
    pairs: Any = given.tolist() if hasattr(given, "tolist") else given
    try:
        if not hasattr(pairs[0], "__len__") or getattr(pairs[0], "ndim", 1) == 0:
            pairs = [pairs] * (len(prompts) // copies)
        spans = [(operator.index(start), operator.index(end)) for start, end in pairs for _ in range(copies)]
    except (TypeError, ValueError, LookupError) as error:
        raise ValueError(f"`document_span` must be (start, end), or a list of such pairs, but is {given!r}.") from error
    if len(spans) != len(prompts):
        raise ValueError(
            f"`document_span` has {len(pairs)} pairs for {len(prompts) // copies} rows. Give one for each."
        )
    return spans
