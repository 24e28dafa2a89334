"""`ask` and `chat`: put questions to a model, and watch CopT answer them."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TextIO

import torch
from transformers import PreTrainedTokenizerBase

from hf_copt.api.interactive.defaults import savings
from hf_copt.api.interactive.document import DocumentTrace, Reading, check_document, document_options, with_document
from hf_copt.api.interactive.live import LiveView
from hf_copt.backends.on_transformers import TransformersBackend
from hf_copt.backends.protocol import budget_of
from hf_copt.common.prompting import Chat, ModelSource, prompt_ids, split_options
from hf_copt.common.tokenising import tokenise
from hf_copt.core.config import CoptConfig
from hf_copt.core.events import Event
from hf_copt.core.formats.families import FORMATS
from hf_copt.core.formats.format import ThinkingFormat
from hf_copt.core.trace import CoptTrace


def ask(question: str, model: ModelSource, **options: Any) -> CoptTrace:
    """Answer one question with CopT, and return its trace. The options are those of `chat`."""
    _check(question)
    options.setdefault("prompt_cache", None)  # there is no later turn to keep the prompt for
    return next(chat([question], model, **options))


def chat(
    questions: Iterable[str],
    model: ModelSource,
    *,
    show: bool | TextIO = False,
    system: str | None = None,
    document: str | None = None,
    seed: int | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    template_args: Mapping[str, Any] | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    **generate_kwargs: Any,
) -> Iterator[CoptTrace]:
    """Hold a conversation: yield a trace for each question, and take the next only after that.

    Later turns see the earlier questions and answers, but no draft and no thinking. They read only what is new, through
    a `PromptCache`: the chat's own, unless `prompt_cache` is given. `prompt_cache=None` turns that off.
    Prompt lookup is on where that pays, unless `prompt_lookup_num_tokens=None`.

    Args:
        model: A Hub name, a folder or a loaded model. `device`, `dtype` and `trust_remote_code` say how to load it.
        show: Write each reply as it is generated: to standard output if true, or to this stream.
        system: A system message.
        document: A text, of any length, that goes before the first question and is read in windows. Each trace then
            has the `passages` that were kept.
        seed: Seeds torch, once.
        template_args: Arguments for the chat template, over `enable_thinking=True`.
        generate_kwargs: CopT's options and any other argument of `generate`. `temperature=0` is greedy.
    """
    if isinstance(questions, str):
        raise TypeError("`questions` is one string. Pass a list of questions, or call `ask`.")
    config, others = split_options(generate_kwargs)
    check_document(document, others)
    backend = TransformersBackend.open(model, tokenizer, template_args, device, dtype, trust_remote_code)
    if document is not None:
        others |= document_options(backend, document, others)
    others |= savings(backend.model, generate_kwargs)
    stream = sys.stdout if show is True else show or None
    if seed is not None:
        torch.manual_seed(seed)

    def turns() -> Iterator[CoptTrace]:
        messages = [] if system is None else [{"role": "system", "content": system}]
        for turn, question in enumerate(questions):
            _check(question)
            if document is not None:  # Only the document may exceed the model's positions.
                tokenise(backend.tokenizer, question, backend.positions)
            content = with_document(document, question) if document and not turn else question
            messages.append({"role": "user", "content": content})
            trace = _reply(backend, messages, config, others, stream)
            messages.append({"role": "assistant", "content": trace.answer})
            yield trace

    return turns()


def _check(question: str) -> None:
    if not isinstance(question, str) or not question.strip():
        raise ValueError(f"The question is {question!r}. Give some text.")


def _reply(
    backend: TransformersBackend, messages: Chat, config: CoptConfig, others: Mapping[str, Any], stream: TextIO | None
) -> CoptTrace:
    if "document" in others:  # It is read in windows, and need not fit the model's positions.
        prompt = prompt_ids(backend.vocabulary, messages, backend.template_args)
    else:
        prompt = backend.prompt_ids(messages)
    reading = Reading(backend, prompt, stream)
    listeners: list[Callable[[Event], object]] = [reading]
    if stream is not None:
        in_force = backend.config(config.to_dict())
        listeners.append(
            LiveView(stream, backend.tokenizer, _close_markers(in_force), in_force.show_draft == "adaptive")
        )
    if "on_event" in others:
        listeners.append(others["on_event"])

    def on_event(event: Event) -> None:
        for listener in listeners:
            listener(event)

    arguments = {**config.to_dict(), **others, "on_event": on_event, "return_dict_in_generate": True}
    if "max_length" not in others:
        arguments["max_new_tokens"] = budget_of(others, backend.positions, len(prompt))
    ids = torch.tensor([prompt], device=backend.device)
    generate: Any = backend.model.generate
    output = generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        custom_generate="copt",
        tokenizer=backend.tokenizer,
        **arguments,
    )
    trace: CoptTrace = output.traces[0]
    return DocumentTrace(**vars(trace), passages=reading.passages) if "document" in others else trace


def _close_markers(config: CoptConfig) -> list[str]:
    if config.restart_end_think_text is not None:
        return [config.restart_end_think_text]
    own = config.thinking_format
    return [entry.close_marker for entry in ([own] if isinstance(own, ThinkingFormat) else FORMATS.values())]
