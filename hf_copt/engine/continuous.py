"""Make transformers' continuous batching run CopT or refuse it. Left alone, it ignores CopT in silence."""

import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching import ContinuousMixin
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus
from transformers.utils.logging import tqdm

from hf_copt.core.config import DEFAULT_RUNNING_ROWS, OPTION_NAMES
from hf_copt.core.validation import generation_setting
from hf_copt.engine.call.room import positions_left
from hf_copt.engine.call.support import position_limit
from hf_copt.engine.replies import generate_replies

_OWN_ARGUMENTS = (*OPTION_NAMES, "copt_config", "max_running_rows")
_MARK = f"wrapped by {__name__}"


def register_continuous_batching() -> None:
    """Wrap `generate_batch`, and the start of a manager, which `transformers serve --continuous-batching` uses."""
    stock_batch, stock_manager = ContinuousMixin.generate_batch, ContinuousMixin.init_continuous_batching
    if _MARK in vars(stock_batch):  # transformers may run a recipe's entry file at every call
        return

    @functools.wraps(stock_batch)
    def batch(model: Any, *args: Any, custom_generate: Any = None, **kwargs: Any) -> Any:
        if custom_generate == "copt" or (custom_generate is None and _has_recipe(model)):
            return generate_batch(model, *args, **kwargs)
        if custom_generate is not None:
            raise ValueError(
                f"`generate_batch` cannot run custom_generate={custom_generate!r}. It takes only 'copt'; use "
                "`generate` for any other."
            )
        if own := [name for name in _OWN_ARGUMENTS if name in kwargs]:
            raise ValueError(f"`{own[0]}` is an option of CopT. Pass custom_generate='copt' too.")
        return stock_batch(model, *args, **kwargs)

    @functools.wraps(stock_manager)
    def manager(model: Any, *args: Any, **kwargs: Any) -> Any:
        if _has_recipe(model):
            raise ValueError(
                "This model has CopT attached, which transformers' continuous batching manager cannot run. Call "
                "`generate_batch`, serve it with `hf-copt serve`, or leave out --continuous-batching."
            )
        return stock_manager(model, *args, **kwargs)

    setattr(batch, _MARK, True)
    ContinuousMixin.generate_batch = batch  # type: ignore[method-assign,assignment]
    ContinuousMixin.init_continuous_batching = manager  # type: ignore[method-assign,assignment]


def generate_batch(
    model: Any,
    inputs: Sequence[Sequence[int]],
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    record_timestamps: bool = False,
    progress_bar: bool = False,
    persistent_manager: bool = False,
    warmup: bool = True,
    **arguments: Any,
) -> dict[str, GenerationOutput]:
    """transformers' results, in its order and under its names. Each also has its `trace`.

    `arguments` are those of `generate`. There is no manager, and so nothing to warm up.
    """
    arguments["generation_config"], limit = generation_config, position_limit(model)
    setting = functools.partial(generation_setting, model, arguments)
    slots = _running_rows(continuous_batching_config, setting("max_running_rows"))
    arguments.pop("max_running_rows", None)
    for name, given in (("record_timestamps", record_timestamps), ("persistent_manager", persistent_manager)):
        if given:
            raise ValueError(f"`{name}` belongs to transformers' manager, on which CopT does not run. Leave it out.")
    for prompt in inputs:
        positions_left(len(prompt), limit)
    if setting("max_new_tokens") is None and setting("max_length") is None:
        arguments["max_new_tokens"] = lambda length: limit - length  # the manager has no other bound either
    copies = setting("num_return_sequences") or 1
    created, started, results = time.perf_counter(), list[float](), dict[int, GenerationOutput]()

    def read() -> Iterator[Sequence[int]]:
        for prompt in inputs:
            started.append(time.perf_counter())
            yield prompt

    replies = generate_replies(model, read(), max_running_rows=slots, **arguments)
    for reply in tqdm(replies, total=len(inputs) * copies, unit="request") if progress_bar else replies:
        number, copy = divmod(reply.index, copies)
        output: Any = GenerationOutput(
            request_id=f"req_{number}" + (f"__child#{copy}" if copy < copies - 1 else ""),
            prompt_ids=list(inputs[number]),
            generated_tokens=reply.tokens,
            status=RequestStatus.FINISHED,
            created_time=created,
            lifespan=(started[number], time.perf_counter()),
        )
        output.trace, results[reply.index] = reply.trace, output
    return {output.request_id: output for _, output in sorted(results.items())}


def _running_rows(config: Any, given: int | None) -> int:
    if config is None:
        return DEFAULT_RUNNING_ROWS if given is None else given
    plain = ContinuousBatchingConfig()
    for name in (field.name for field in fields(plain) if field.name != "max_requests_per_batch"):
        if getattr(config, name) != getattr(plain, name):
            raise ValueError(
                f"`continuous_batching_config.{name}` belongs to transformers' manager, on which CopT does not run. "
                "Leave it out, and bound the memory with `max_running_rows`."
            )
    return _running_rows(None, getattr(config, "max_requests_per_batch", None) if given is None else given)


def _has_recipe(model: Any) -> bool:
    # Not by identity: a self-contained recipe has its own copy of the entry, in a module with a flattened name.
    entry = getattr(vars(model).get("generate"), "func", None)
    module = str(getattr(entry, "__module__", "")).replace("_", ".")
    return getattr(entry, "__name__", None) == "recipe" and module.endswith("engine.strategies")
