"""`ask` about a document: its prompt, a progress bar, and the passages that were kept."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TextIO, TypedDict

from tqdm import tqdm

from hf_copt.backends.on_transformers import TransformersBackend
from hf_copt.common.defaults import DEFAULT_MAX_NEW_TOKENS, DEFAULT_WINDOW_SIZE
from hf_copt.common.terminal import printable
from hf_copt.common.tokenising import tokenise
from hf_copt.core.events import Event, WindowEvent
from hf_copt.core.trace import CoptTrace
from hf_copt.core.window_config import WINDOW_OPTION_NAMES, resolve_window_config
from hf_copt.engine.call.support import position_limit

# It says nothing of the question, or every window would predict the question well.
INSTRUCTION = "Read the text and answer the question after it."


class Passage(TypedDict):
    window: int  # counted from 1
    loss: float
    text: str


@dataclass(frozen=True, kw_only=True)
class DocumentTrace(CoptTrace):
    """A trace with the `passages` of the document that the model answered from, in their order."""

    passages: list[Passage]


def with_document(document: str, question: str) -> str:
    return f"{INSTRUCTION}\n\n{document.strip()}\n\n{question}"


def check_document(document: object, options: Mapping[str, Any]) -> None:
    """Raise for what can be seen to be wrong before a model is loaded."""
    given = {name: options[name] for name in WINDOW_OPTION_NAMES if name in options}
    if document is None and given:
        raise ValueError(f"`{next(iter(given))}` applies to a document. Give one with --document.")
    if document is not None and not (isinstance(document, str) and document.strip()):
        raise ValueError("The document has no text. Give a text file with --document, or its text in Python.")
    resolve_window_config(options.get("parallel_comp_config"), given)


def document_options(backend: TransformersBackend, document: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """What `generate` needs beside `options`: the document, and defaults that suit a person who is waiting.

    Nothing is dropped of a document that fits the model's positions, unless `options` ask for windows.
    """
    stored = getattr(backend.model.generation_config, "parallel_comp_config", None)
    flat = {name: options.get(name) for name in WINDOW_OPTION_NAMES}
    config = resolve_window_config(stored, options.get("parallel_comp_config"), flat)
    positions, length = position_limit(backend.model), len(tokenise(backend.tokenizer, document))
    extra: dict[str, Any] = {"document": document}
    budget = min(DEFAULT_MAX_NEW_TOKENS, positions // 4)
    if config.window_size is None:
        held = positions if config.keep_windows is None else DEFAULT_WINDOW_SIZE * config.keep_windows
        if length > min(held, positions):
            extra["window_size"] = DEFAULT_WINDOW_SIZE
        else:
            # The default window takes all the room that the reply and its draft leave.
            budget = min(budget, max(budget // 4, (positions - length) // 3))
    if "max_new_tokens" not in options and "max_length" not in options:
        extra["max_new_tokens"] = budget
    return extra


class Reading:
    """An `on_event=` callback. It shows progress on a terminal, and writes the kept passages to `stream`.

    If nothing was dropped, one line says so instead.
    """

    def __init__(self, backend: TransformersBackend, prompt: list[int], stream: TextIO | None) -> None:
        self._tokenizer, self._prompt, self._stream = backend.tokenizer, prompt, stream
        self._bar: tqdm[Any] | None = None
        self.passages: list[Passage] = []

    def __call__(self, event: Event) -> None:
        if not isinstance(event, WindowEvent):
            return
        if self._bar is None:
            self._bar = tqdm(desc="Reading", total=event.total, unit="window", disable=None)
        self._bar.update(event.done - self._bar.n)
        if not event.windows:
            return
        self._bar.close()
        for number, window in enumerate(event.windows, 1):
            if window.kept:
                text = str(self._tokenizer.decode(self._prompt[slice(*window.span)])).strip()
                self.passages.append(Passage(window=number, loss=window.loss, text=text))
        if self._stream is not None:
            print(self._summary(event.total), end="\n\n", file=self._stream, flush=True)

    def _summary(self, total: int) -> str:
        if len(self.passages) == total:
            return "The answer draws on the whole document."
        return "\n\n".join(
            f"Passage {passage['window']} of {total} (loss {passage['loss']:.3f})\n{printable(passage['text'])}"
            for passage in self.passages
        )
