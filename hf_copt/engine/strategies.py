"""The two `custom_generate` strategies: from a call's arguments to its result."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from hf_copt.core.events import TraceEvent
from hf_copt.core.rows.row import Row
from hf_copt.core.trace import CoptTrace
from hf_copt.core.validation import one_of
from hf_copt.engine.call.output import CoptOutput
from hf_copt.engine.call.request import Request, read_request
from hf_copt.engine.decoding.stopping import sees_whole_batch
from hf_copt.engine.prefill.shared_prefix import more_than_tokens
from hf_copt.engine.running import Call

# The positional parameters of `generate`, which reach a recipe as they are when it replaces a model's `generate`.
_POSITIONAL = (
    *("inputs", "generation_config", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"),
    *("synced_gpus", "assistant_model", "streamer"),
)


def copt(*args: Any, model: Any, **kwargs: Any) -> Tensor | CoptOutput:
    """Draft, score, and think if need be. It takes the arguments of `generate`, and a document's too."""
    return _generate(model, args, kwargs, copt=True)


def parallel_comp(*args: Any, model: Any, **kwargs: Any) -> Tensor | CoptOutput:
    """Ordinary decoding over the best windows of a document. It takes the arguments of `generate`."""
    return _generate(model, args, kwargs, copt=False)


def recipe(*args: Any, model: Any, strategy: str = "copt", **kwargs: Any) -> Any:
    """The entry of a Hub recipe, which may stand in for a model's whole `generate`."""
    asked = kwargs.get("custom_generate")
    if asked is not None and asked not in STRATEGIES:
        if "transformers.cli" in sys.modules:  # `transformers serve` passes on what a request names
            raise ValueError(f"A request can only name {' or '.join(STRATEGIES)} as `custom_generate`. Leave it out.")
        return GenerationMixin.generate(model, *args, **kwargs)
    one_of("strategy", strategy, STRATEGIES)
    return STRATEGIES[asked or strategy](*args, model=model, **kwargs)


STRATEGIES = {"copt": copt, "parallel_comp": parallel_comp}


def _generate(model: Any, args: Sequence[Any], kwargs: dict[str, Any], copt: bool) -> Tensor | CoptOutput:
    arguments = dict(**dict(zip(_POSITIONAL[: len(args)], args, strict=True)), **kwargs)
    streamer = arguments.pop("streamer", None)
    try:
        with torch.no_grad():
            call = Call(read_request(model, arguments, copt), streamer)
            _check_rows(call, streamer)
            with call.runner.adapters.following():
                return _run(call)
    finally:
        if streamer is not None:
            streamer.end()


def _check_rows(call: Call, streamer: Any) -> None:
    request, adapters, count = call.request, call.runner.adapters, len(call.request.ids)
    if adapters.names and len(adapters.names) != count:
        raise ValueError(f"`adapter_names` has {len(adapters.names)} names, but needs one for each of {count}.")
    rows_wait = (request.max_running_rows or count) < count
    if rows_wait and (obstacle := _needs_all_rows(request, streamer, adapters.activated)):
        raise ValueError(
            f"`max_running_rows` cannot be combined with {obstacle}. Leave out one or the other, or pass at most "
            f"{request.max_running_rows} rows."
        )


def _needs_all_rows(request: Request, streamer: Any, activated_lora: bool) -> str | None:
    """What rules out that rows run at different times."""
    if streamer is not None:
        return "a `streamer`, which takes a token of every row at once (`on_event` follows each row by itself)"
    if any(map(sees_whole_batch, request.criteria)):
        return (
            "`stopping_criteria` that take a token of every row at once (`stop_strings`, `max_time` and a "
            "`GenerationGuard` work)"
        )
    if request.has_document:
        return "a document"
    return "activated LoRA" if activated_lora else more_than_tokens(request)


def _run(call: Call) -> Tensor | CoptOutput:
    request, as_dict = call.request, call.request.generation_config.return_dict_in_generate
    lengths = request.mask.sum(1).tolist()
    rows = [call.row(index, prompt, lengths[index]) for index, prompt in enumerate(request.prompts)]
    traces: dict[int, CoptTrace] = {}
    for row in call.run(rows):
        if request.config and (as_dict or request.on_event):
            traces[row.index] = row.trace()
            row.emit(TraceEvent(row.index, traces[row.index]))
    call.warn(rows)
    return _result(call, rows, [trace for _, trace in sorted(traces.items())])


def _result(call: Call, rows: list[Row], traces: list[CoptTrace]) -> Tensor | CoptOutput:
    request, width = call.request, max(len(row.transcript.ids) for row in rows)
    padded = [row.transcript.ids + [call.pad] * (width - len(row.transcript.ids)) for row in rows]
    sequences: Any = torch.cat([request.ids, request.ids.new_tensor(padded)], 1).to(request.caller_device)
    if not request.generation_config.return_dict_in_generate:
        return sequences  # type: ignore[no-any-return]
    steps: Any = [kept and kept.aligned(rows, padded) for kept in (call.choose.scores, call.choose.logits)]
    output = CoptOutput(sequences, *steps)
    output.traces, output.windows, output._passes = traces, call.windows, call.runner.passes
    output._tokens = [row.transcript.ids for row in rows]
    return output
