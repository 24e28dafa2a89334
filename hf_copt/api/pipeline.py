"""The pipeline task `copt-text-generation`: `text-generation` with refilled slots, and replies without markers."""

import inspect
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import regex  # type: ignore[import-untyped]  # the dialect of response templates
from torch.utils.data import Dataset, IterableDataset
from transformers import AutoModelForCausalLM, TextGenerationPipeline
from transformers.pipelines import PIPELINE_REGISTRY
from transformers.pipelines.text_generation import ReturnType
from transformers.utils.chat_template_utils import Chat

from hf_copt.common.prompting import as_template_takes, check_tools, default_budget, with_thinking
from hf_copt.core.config import DEFAULT_RUNNING_ROWS, OPTION_NAMES
from hf_copt.core.formats.quoting import is_quoting
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.rows.rules import Role
from hf_copt.core.validation import generation_setting, whole_number
from hf_copt.engine.call.support import position_limit
from hf_copt.engine.replies import Reply, generate_replies

TASK = "copt-text-generation"
Result = list[dict[str, Any]]  # a record for each of `num_return_sequences`
_STOCK: Any = TextGenerationPipeline  # its methods have no annotations

# What `text-generation` takes and this task cannot honour: the values that ask for nothing, and the remedy.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "num_workers": ((0,), "Leave it out: each prompt is read when a slot becomes free."),
    "max_running_rows": ((), "Use `batch_size`, which is the number of running rows."),
    "handle_long_generation": ((), "Shorten the prompt, or pass `truncation=True` with `max_length`."),
    "skip_special_tokens": ((True,), "Pass `return_tensors=True` for the tokens with their markers."),
    "clean_up_tokenization_spaces": ((False,), "Pass `return_tensors=True`, and decode the tokens yourself."),
    "custom_generate": (("copt",), "Use the task `text-generation` for another strategy."),
}


class CoptPipeline(TextGenerationPipeline):
    """Takes the inputs and arguments of `text-generation`, CopT's options, and `copt_enabled=False` to run without it.

    Sampling is the model's own unless it is given, and `max_new_tokens` leaves room to think.
    """

    # The base class would add defaults that cut a thought short, and keeps generation options in a place that differs
    # between versions. This way they all reach `_sanitize_parameters`.
    _pipeline_calls_generate = False
    prefix = assistant_model = assistant_tokenizer = None

    def _sanitize_parameters(self, **given: Any) -> Any:  # type: ignore[override]
        for name, (neutral, remedy) in _REFUSED.items():
            if given.pop(name, None) not in (None, *neutral):
                raise ValueError(f"`{name}` is not supported by the task {TASK!r}. {remedy}")
        if (stop := given.pop("stop_sequence", None)) is not None:
            given["stop_strings"] = stop
        reading, running, writing = _STOCK._sanitize_parameters(self, **given)
        running.pop("prefix_length", None)
        return reading, running, writing

    def __call__(self, text_inputs: Any, *, batch_size: int | None = None, **kwargs: Any) -> Any:  # type: ignore[override]
        """The result for one prompt, a list of them for a list, and otherwise an iterator that reads lazily."""
        slots = next(size for size in (batch_size, self._batch_size, DEFAULT_RUNNING_ROWS) if size is not None)
        own = self._preprocess_params, self._forward_params, self._postprocess_params
        reading, running, writing = [
            {**first, **later} for first, later in zip(own, self._sanitize_parameters(**kwargs), strict=True)
        ]
        if running.get("copt_enabled") is False and (unused := sorted({*OPTION_NAMES, "copt_config"} & kwargs.keys())):
            raise ValueError(f"`{unused[0]}` has no effect with copt_enabled=False. Leave one out.")
        results = partial(self._results, whole_number("batch_size", slots, 1), reading, running, writing)
        if isinstance(text_inputs, str | Chat) or _is_chat(text_inputs):
            (result,) = results([text_inputs])
            return result
        if isinstance(text_inputs, list | tuple):
            return list(results(text_inputs))
        if isinstance(text_inputs, Dataset) and not isinstance(text_inputs, IterableDataset):
            return results(map(text_inputs.__getitem__, range(len(text_inputs))))  # type: ignore[arg-type]
        if isinstance(text_inputs, Mapping) or not isinstance(text_inputs, Iterable):
            raise TypeError(
                f"Pass a string, a list of messages, or many of either, not a {type(text_inputs).__name__}."
            )
        return results(text_inputs)

    def _results(
        self,
        slots: int,
        reading: dict[str, Any],
        running: dict[str, Any],
        writing: dict[str, Any],
        items: Iterable[Any],
    ) -> Iterator[Result]:
        """In the order of `items`. A result waits only for those before it."""
        arguments = {"tokenizer": self.tokenizer, **running}
        enabled = arguments.pop("copt_enabled", True)
        if not isinstance(enabled, bool):
            raise ValueError(f"`copt_enabled` must be True or False, but is {enabled!r}.")
        setting = partial(generation_setting, self.model, arguments)
        if setting("max_new_tokens") is None and setting("max_length") is None:
            arguments["max_new_tokens"] = partial(default_budget, position_limit(self.model))
        if setting("pad_token_id") is None:
            arguments["pad_token_id"] = getattr(self.tokenizer, "pad_token_id", None)
        copies = setting("num_return_sequences") or 1
        asked: dict[int, tuple[str | Chat, list[int]]] = {}

        def read() -> Iterator[list[int]]:
            for number, item in enumerate(items):
                asked[number] = self._prompt(item, reading)
                yield asked[number][1]

        role: Role = "reply" if enabled else "ordinary"
        finished, due = dict[int, Reply](), 0
        for reply in generate_replies(self.model, read(), max_running_rows=slots, role=role, **arguments):
            finished[reply.index] = reply
            while all(index in finished for index in range(due * copies, (due + 1) * copies)):
                prompt, ids = asked.pop(due)
                yield [self._record(prompt, ids, finished.pop(due * copies + k), **writing) for k in range(copies)]
                due += 1

    def _prompt(self, item: Any, reading: dict[str, Any]) -> tuple[str | Chat, list[int]]:
        """The item as it is returned, and its tokens. A chat is rendered with thinking switched on."""
        if isinstance(item, str):
            return item, _unpadded(_STOCK.preprocess(self, item, **reading))
        if not isinstance(item, Chat) and not _is_chat(item):
            raise TypeError(
                f"Each prompt must be a string or a list of messages, but one is a {type(item).__name__}. For a column "
                "of a data set, pass KeyDataset(dataset, 'column')."
            )
        chat = item if isinstance(item, Chat) else Chat(item)
        vocabulary = Vocabulary(self.tokenizer)
        check_tools(vocabulary, reading.get("tools"))
        template = vocabulary.template
        given = reading.get("tokenizer_encode_kwargs", {})
        arguments = with_thinking(given) if template else given
        taken: Any = [as_template_takes(message, template) for message in chat.messages]
        inputs = _STOCK.preprocess(self, Chat(taken), **reading | {"tokenizer_encode_kwargs": arguments})
        return chat, _unpadded(inputs)

    def _record(
        self,
        prompt: str | Chat,
        ids: list[int],
        reply: Reply,
        return_type: ReturnType = ReturnType.FULL_TEXT,
        continue_final_message: bool | None = None,
        tools: Sequence[Any] | None = None,
    ) -> dict[str, Any]:
        trace, tokenizer = reply.trace, self.tokenizer
        record = {"finish_reason": trace.finish_reason, "trace": trace}
        if return_type == ReturnType.TENSORS:
            return {"generated_token_ids": ids + reply.tokens, **record}
        parts: dict[str, Any] = {"content": trace.answer, "reasoning_content": trace.thinking}
        if trace.completed:
            parts |= _tool_calls(tokenizer, ids, reply, tools)
        if return_type == ReturnType.NEW_TEXT:
            return {"generated_text": parts.pop("content"), **parts, **record}
        if isinstance(prompt, str):
            return {"generated_text": _continued(prompt, parts.pop("content"), reply, tokenizer), **parts, **record}
        *earlier, last = prompt.messages
        if continue_final_message or (continue_final_message is None and last["role"] == "assistant"):
            last = {**last, **parts, "content": _continued(last["content"], parts["content"], reply, tokenizer)}
            return {"generated_text": [*earlier, last], **record}
        return {"generated_text": [*prompt.messages, {"role": "assistant", **parts}], **record}


def _unpadded(inputs: Mapping[str, Any]) -> list[int]:
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    return list((ids[0] if mask is None else ids[mask.bool()]).tolist())


def _is_chat(item: object) -> bool:
    return isinstance(item, list | tuple) and bool(item) and isinstance(item[0], Mapping) and "role" in item[0]


def _continued(text: str, answer: str, reply: Reply, tokenizer: Any) -> str:
    """`text` and its answer. An answer has no whitespace in front, so this puts back what parts the two."""
    if reply.trace.verdict == "no_draft" and not reply.trace.thinking:
        written: str = tokenizer.decode(reply.tokens, skip_special_tokens=True)
        return text + written[: len(written) - len(written.lstrip())] + answer
    return text + ("" if text[-1:].isspace() or not answer else " ") + answer


def _tool_calls(tokenizer: Any, prompt: list[int], reply: Reply, tools: Sequence[Any] | None) -> dict[str, Any]:
    """The reply's calls and the content beside them, if it has any that the tokenizer can parse."""
    field = (getattr(tokenizer, "response_template", None) or {}).get("fields", {}).get("tool_calls")
    if not field or _quotes_a_call(reply.trace.answer, field):
        return {}
    typed = {"tools": tools} if "tools" in inspect.signature(tokenizer.parse_response).parameters else {}
    try:
        parsed = tokenizer.parse_response(tokenizer.decode(reply.tokens), prefix=tokenizer.decode(prompt), **typed)
    except ValueError as error:
        warnings.warn(f"A reply's tool call is malformed ({error}), so it is left in `content`.", stacklevel=2)
        return {}
    calls = parsed.get("tool_calls")
    return {"content": (parsed.get("content") or "").strip(), "tool_calls": calls} if calls else {}


def _quotes_a_call(answer: str, field: Mapping[str, Any]) -> bool:
    """The tokenizer would take an example of a call for a real one, which the caller would then run."""
    openers = field.get("open") or []
    pattern = field.get("open_pattern") or "|".join(
        map(regex.escape, [openers] if isinstance(openers, str) else openers)
    )
    return bool(pattern) and any(is_quoting(answer[: found.start()]) for found in regex.finditer(pattern, answer))


def register_pipeline() -> None:
    PIPELINE_REGISTRY.register_pipeline(TASK, CoptPipeline, AutoModelForCausalLM, type="text")
    # With this, `save_pretrained` would copy this file beside the model, which would then need `trust_remote_code`.
    del CoptPipeline._registered_impl  # type: ignore[attr-defined]
