"""`generate_bounded`: one call with a token budget, a deadline and a loop guard, and results as plain dicts."""

import time
from collections.abc import Mapping
from functools import partial
from math import inf
from typing import Any, TypedDict

import torch
from transformers import StoppingCriteriaList

from hf_copt.core.trace import COMPLETED, FinishReason
from hf_copt.core.validation import generation_setting, whole_number
from hf_copt.engine.decoding.guard import GenerationGuard


class BoundedResult(TypedDict):
    """One row's result.

    `text` is the reply without special tokens: under CopT, the answer alone. `raw_output` is all of the
    `output_tokens` returned tokens, markers included. `seconds` is the time of the whole call.
    """

    text: str
    raw_output: str
    completed: bool
    finish_reason: FinishReason
    output_tokens: int
    seconds: float


def generate_bounded(
    model: Any,
    tokenizer: Any,
    inputs: Mapping[str, Any],
    max_new_tokens: int = 1024,
    max_seconds: float = 45,
    **generate_kwargs: Any,
) -> list[BoundedResult]:
    """Generate under a `GenerationGuard`, greedily unless `do_sample` is given.

    `inputs` is what the tokenizer returned. Pass `custom_generate="copt"` for CopT. A row that the guard stops is not
    `completed`, and keeps its text.
    """
    whole_number("max_new_tokens", max_new_tokens, 1)
    if max_seconds is None:
        raise ValueError("`max_seconds` must be positive. For no deadline, pass float('inf').")
    if not isinstance(inputs, Mapping) or "input_ids" not in inputs:
        raise TypeError("`inputs` must be the tokenizer's output. Tokenise with return_dict=True, return_tensors='pt'.")
    if model.config.is_encoder_decoder or generate_kwargs.get("num_beams", 1) not in (None, 1):
        raise ValueError("`generate_bounded` does not support `num_beams` or encoder-decoder models. Use `generate`.")
    width = inputs["input_ids"].shape[1]
    guard = GenerationGuard(width, max_seconds)
    criteria = StoppingCriteriaList([*(generate_kwargs.pop("stopping_criteria", None) or ()), guard])
    options = {"do_sample": False, "num_beams": 1, **generate_kwargs, "return_dict_in_generate": True}
    started = time.monotonic()
    output = model.generate(
        **inputs, max_new_tokens=max_new_tokens, stopping_criteria=criteria, tokenizer=tokenizer, **options
    )
    seconds = time.monotonic() - started

    setting = partial(generation_setting, model, options)
    end_ids = torch.as_tensor([] if (ends := setting("eos_token_id")) is None else ends).flatten().tolist()
    stops = [stops] if isinstance(stops := setting("stop_strings"), str) else stops or ()
    traces = getattr(output, "traces", None)
    results = []
    for row, returned in enumerate(output.sequences[:, width:].tolist()):
        # Padding can be an end token, so only the guard knows where a row ended.
        length, ending = guard._ending(row)
        ids = returned[:length]
        raw_output = tokenizer.decode(ids)
        reason: FinishReason
        if ending:
            reason = ending
        elif ids[-1] in end_ids:
            reason = "eos"
        elif stopped := guard.reasons[row]:
            reason = stopped
        elif any(stop in raw_output for stop in stops):
            reason = "stop"
        elif len(ids) >= max_new_tokens:
            reason = "token_limit"
        else:
            reason = "time_limit" if len(ids) == len(returned) and seconds > (setting("max_time") or inf) else "stop"
        results.append(
            BoundedResult(
                text=traces[row].answer if traces else tokenizer.decode(ids, skip_special_tokens=True).strip(),
                raw_output=raw_output,
                completed=reason in COMPLETED,
                finish_reason=reason,
                output_tokens=len(ids),
                seconds=seconds,
            )
        )
    return results
