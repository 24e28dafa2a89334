"""Prompt lookup against stock `generate`, one question at a time, greedily and for as many tokens.

Its gain depends on the text, so the model writes its real replies. Stock `generate` starts where the reply does:
after the skip marker if the draft stood, so that it writes the same text, and otherwise at the prompt's end, to think.
"""

from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_copt.backends.on_transformers import TransformersBackend
from hf_copt.benchmarks.decoding import WARM_UP_TOKENS
from hf_copt.benchmarks.measure import Measurement, measure, spread
from hf_copt.benchmarks.texts import QUESTIONS
from hf_copt.core.events import Event, TokenEvent
from hf_copt.core.gates import GATES
from hf_copt.core.validation import one_of

INSTRUCTION = "Please reason step by step, and put your final answer within \\boxed{}."


@dataclass(frozen=True)
class Lookup:
    """Each of `trials` questions is answered once by each method, in at most `new_tokens`, with `guesses` a pass."""

    guesses: int = 4
    new_tokens: int = 1024
    trials: int = 3
    gate: str = "kappa"


def compare_lookup(model: Any, tokenizer: Any, test: Lookup) -> dict[str, Any]:
    one_of("--gate", test.gate, GATES)
    backend, lookup = TransformersBackend(model, tokenizer, {}), {"prompt_lookup_num_tokens": test.guesses}

    def generate(ids: Tensor, **options: Any) -> Any:
        options |= {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
        return model.generate(ids, **options)

    copt = partial(generate, custom_generate="copt", tokenizer=tokenizer, gate=test.gate, return_dict_in_generate=True)
    runs: dict[str, list[Measurement]] = {"copt_lookup": [], "stock": [], "stock_lookup": []}
    same = 0
    for trial in range(test.trials):
        question = f"{QUESTIONS[trial % len(QUESTIONS)]}\n\n{INSTRUCTION}"
        ids = torch.tensor([backend.prompt_ids([{"role": "user", "content": question}])], device=model.device)
        if not trial:
            generate(ids[:, -WARM_UP_TOKENS:], max_new_tokens=2, **lookup)
        events: list[Event] = []
        ours = measure(model, partial(copt, ids, max_new_tokens=test.new_tokens, on_event=events.append, **lookup))
        runs["copt_lookup"].append(ours)
        (trace,) = ours.result.traces
        markers = (event.marker for event in events if isinstance(event, TokenEvent))
        lead = next((index for index, marker in enumerate(markers) if not marker), 0) if trace.stood else 0
        start: Tensor = torch.cat([ids, ids.new_tensor([trace.raw_ids[:lead]])], 1)
        beyond = model.config.get_text_config(decoder=True).vocab_size
        stock = partial(generate, start, max_new_tokens=trace.total_tokens - lead, eos_token_id=beyond)
        runs["stock"].append(measure(model, stock))
        runs["stock_lookup"].append(measure(model, partial(stock, **lookup)))
        same += runs["stock"][-1].result[0, ids.shape[1] :].tolist() == trace.raw_ids

    outputs = [run.result for run in runs["copt_lookup"]]
    tokens = sum(output.traces[0].total_tokens for output in outputs)
    report: dict[str, Any] = {"settings": asdict(test)}
    report["replies"] = {
        "tokens": tokens,
        "tokens_a_pass": tokens / max(1, sum(output._passes for output in outputs)),
        "drafts_accepted": f"{sum(output.traces[0].accepted for output in outputs)} of {test.trials}",
        "same_tokens_as_stock": f"{same} of {test.trials}",
    }
    report["seconds"] = {name: sum(run.seconds for run in measured) for name, measured in runs.items()}
    for name in ("copt_lookup", "stock_lookup"):
        pairs = list(zip(runs[name], runs["stock"], strict=True))
        report[f"{name}_over_stock"] = {
            "time": spread([a.seconds / b.seconds for a, b in pairs]),
            "step_time": spread([a.after_prefill / b.after_prefill for a, b in pairs]),
        }
    return report
