"""Replies to any number of prompts, each as soon as it is finished. The pipeline and the commands run on this."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import torch

from hf_copt.core.events import TraceEvent
from hf_copt.core.rows.row import Row
from hf_copt.core.rows.rules import Role
from hf_copt.core.trace import CoptTrace
from hf_copt.core.validation import generation_setting, whole_number
from hf_copt.engine.call.request import PER_TOKEN_EXTRAS, read_request
from hf_copt.engine.call.room import budget_within
from hf_copt.engine.compat import CACHE_NAMES, left_padded, wants_synced_steps
from hf_copt.engine.decoding.stopping import sees_whole_batch
from hf_copt.engine.running import Call
from hf_copt.engine.strategies import copt

Budget = Callable[[int], int]  # `max_new_tokens`, from the length of a prompt

# These are tied to the rows of one call of `generate`, or to its width. Each has the value that asks for nothing.
_OF_ONE_BATCH: dict[str, Any] = {"encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "min_length": 0}
_OF_ONE_BATCH |= dict.fromkeys(("streamer", "document", "document_span", "adapter_names", "forced_eos_token_id"))
_ONLY_IN_GENERATE = ("output_scores", "output_logits", "attention_mask", "inputs_embeds", *PER_TOKEN_EXTRAS)


@dataclass(frozen=True)
class Reply:
    """`tokens` are those that `generate` returns after the prompt. `index` counts the returned sequences."""

    index: int
    tokens: list[int]
    trace: CoptTrace


@torch.no_grad()
def generate_replies(
    model: Any, prompts: Iterable[Sequence[int]], *, max_running_rows: int, role: Role = "reply", **arguments: Any
) -> Iterator[Reply]:
    """Run CopT on `prompts`, which are read as slots become free, and yield the replies as their rows finish.

    `arguments` are those of `generate`, but `max_new_tokens` may be a `Budget`, and a deadline holds for each row
    from when it starts. Where an argument needs whole batches, such as a stopping criterion, no slot is refilled.
    If a prompt cannot be read or run, the rows before it are finished first.
    """
    slots = whole_number("max_running_rows", max_running_rows, 1)
    for name in _ONLY_IN_GENERATE:
        if arguments.get(name) is not None and arguments[name] is not False:
            raise ValueError(f"`{name}` belongs to one batch of tensors, which these prompts are not. Call `generate`.")
    copies = generation_setting(model, arguments, "num_return_sequences") or 1
    budget, failures = _budget(model, arguments), list[Exception]()
    arguments |= {"_role": role}
    readable = _until_failure((_checked(prompt, budget) for prompt in prompts), failures)
    if first := list(islice(readable, max(1, slots // copies))):
        if _needs_whole_batches(model, arguments):
            yield from _in_batches(model, first, readable, budget, arguments)
        else:
            inner = model.get_base_model() if hasattr(model, "active_peft_config") else model
            given = _inputs(first, budget) | arguments | {"max_running_rows": slots}
            call = Call(read_request(inner, given, copt=True))
            rows = _rows(call, chain(first, readable), copies, budget)
            for row in call.run(_until_failure(rows, failures)):
                reply = Reply(row.index, row.transcript.ids, row.trace())
                row.emit(TraceEvent(row.index, reply.trace))
                call.warn([row])
                yield reply
    if failures:
        raise failures[0]


def _until_failure(items: Iterator[Any], failures: list[Exception]) -> Iterator[Any]:
    try:
        yield from items
    except Exception as error:  # noqa: BLE001  (it is raised once the running rows are safe)
        failures.append(error)


def _checked(prompt: Sequence[int], budget: Budget | None) -> list[int]:
    if not len(prompt):
        raise ValueError("A prompt is empty. Give each at least one token.")
    if budget is not None:
        budget(len(prompt))  # which raises if there is no room
    return list(map(int, prompt))


def _budget(model: Any, arguments: dict[str, Any]) -> Budget | None:
    """Take out of `arguments` a budget that differs between prompts."""
    setting = partial(generation_setting, model, arguments)
    if callable(arguments.get("max_new_tokens")):
        budget: Budget = arguments.pop("max_new_tokens")
        return budget
    if setting("max_new_tokens") is not None or (most := setting("max_length")) is None:
        return None
    arguments.pop("max_new_tokens", None)
    arguments["max_length"] = None
    return partial(budget_within, most)


def _inputs(prompts: list[list[int]], budget: Budget | None) -> dict[str, Any]:
    ids, mask = left_padded(prompts, 0, torch.device("cpu"))
    inputs = {"input_ids": ids, "attention_mask": mask.long()}
    return inputs if budget is None else inputs | {"max_new_tokens": budget(ids.shape[1])}


def _rows(call: Call, prompts: Iterator[list[int]], copies: int, budget: Budget | None) -> Iterator[Row]:
    for number, prompt in enumerate(prompts):
        for index in range(number * copies, (number + 1) * copies):
            yield call.row(index, prompt, len(prompt), budget and budget(len(prompt)))


def _needs_whole_batches(model: Any, arguments: dict[str, Any]) -> bool:
    adapter = getattr(model, "active_peft_config", None)
    caches = (arguments.get(name) for name in CACHE_NAMES)
    return (
        any(generation_setting(model, arguments, name) not in (None, off) for name, off in _OF_ONE_BATCH.items())
        or any(map(sees_whole_batch, arguments.get("stopping_criteria") or ()))
        or any(cache is not None and int(cache.get_seq_length()) for cache in caches)
        or wants_synced_steps(model, arguments.get("synced_gpus"))
        # These adapters act in PEFT's own `generate`.
        or bool(getattr(adapter, "is_prompt_learning", False) or getattr(adapter, "alora_invocation_tokens", None))
    )


def _in_batches(
    model: Any, group: list[list[int]], later: Iterator[list[int]], budget: Budget | None, arguments: dict[str, Any]
) -> Iterator[Reply]:
    """One call of `generate` for each batch, with the rows numbered through."""
    if arguments.get("streamer") is not None and next(later, None) is not None:
        raise ValueError("A `streamer` follows one batch. Pass fewer prompts, or follow each row with `on_event`.")
    generate = model.generate if hasattr(model, "active_peft_config") else partial(copt, model=model)
    on_event, allowed = arguments.get("on_event"), arguments.get("prefix_allowed_tokens_fn")
    size, prompts, rows = len(group), 0, 0
    while group:
        own = {"custom_generate": "copt", "return_dict_in_generate": True}
        if on_event is not None:
            own["on_event"] = lambda event, first=rows: on_event(replace(event, row=first + event.row))
        if allowed is not None:
            own["prefix_allowed_tokens_fn"] = lambda prompt, ids, first=prompts: allowed(first + prompt, ids)
        output: Any = generate(**_inputs(group, budget) | arguments | own)
        for index, (tokens, trace) in enumerate(zip(output._tokens, output.traces, strict=True), rows):
            yield Reply(index, tokens, trace)
        prompts, rows, group = prompts + len(group), rows + len(output.traces), list(islice(later, size))
