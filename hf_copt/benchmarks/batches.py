"""Many prompts whose replies are as uneven as a real model's: refilled slots against fixed batches and transformers.

Every method chooses greedily, and is made to end each reply at a recorded length. So the times do not depend on how
well the model reasons, and say nothing about accuracy.
"""

import math
import os
import random
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.resources import files
from itertools import cycle, islice
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig, pipeline

from hf_copt.api.pipeline import CoptPipeline
from hf_copt.benchmarks.measure import measure, peak_mib, spread
from hf_copt.benchmarks.texts import QUESTIONS
from hf_copt.core.config import CoptConfig
from hf_copt.core.events import Event, TokenEvent, TraceEvent
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.gates import GATES
from hf_copt.core.in_force import can_self_check

MORE_PROMPTS = 10  # the memory is measured again with so many times the prompts
PAGE_TOKENS = 256  # of the manager's cache


@dataclass(frozen=True)
class ManyPrompts:
    """`shorten` divides the lengths of questions and replies. A draft is rejected if it scored above `tau_a`."""

    prompts: int = 256
    batch_size: int = 8
    shorten: int = 8
    tau_a: float = GATES["mixed"].default_threshold


@dataclass(frozen=True)
class _Script:
    """One prompt, and the steps that its draft and its thought with the answer take."""

    text: str
    ids: list[int]
    draft: int
    rejected: bool
    thought: int


def compare_batches(model: Any, tokenizer: Any, workload: ManyPrompts) -> dict[str, Any]:
    """CopT with refill runs first, in the middle and last, so that a drift of the machine shows in its ratios."""
    job = _Job(model, tokenizer, workload, workload.prompts)
    _Job(model, tokenizer, workload, 2).copt()
    first = measure(model, job.copt)
    ours = [first.seconds]
    others: dict[str, Callable[[], object]] = {"fixed_batches": job.fixed_batches, "stock_pipeline": job.stock_pipeline}
    seconds = {name: measure(model, run).seconds for name, run in others.items()}
    ours.append(measure(model, job.copt).seconds)
    others = {"stock_generate_batch": job.stock_manager, "always_thinking": job.always_thinking}
    if model.device.type == "cpu":
        others["no_cpu_kernels"] = patch.dict(os.environ, HF_COPT_CPU_KERNELS="0")(job.copt)
    seconds |= {name: measure(model, run).seconds for name, run in others.items()}
    ours.append(measure(model, job.copt).seconds)
    return {
        "settings": job.settings(),
        "slots": {"idle_while_prompts_wait": first.result},
        "seconds": {"copt": spread(ours), **seconds},
        "copt_over": {name: spread([own / other for own in ours]) for name, other in seconds.items()},
    }


def compare_growth(model: Any, tokenizer: Any, workload: ManyPrompts) -> dict[str, Any]:
    """The idle slots, and the peak memory with the workload's prompts and with `MORE_PROMPTS` times as many."""
    jobs = [_Job(model, tokenizer, workload, workload.prompts * times) for times in (1, MORE_PROMPTS)]
    few, many = (measure(model, job.copt) for job in jobs)
    report = {"settings": jobs[0].settings(), "slots": {"idle_while_prompts_wait": few.result}}
    if peaks := peak_mib([few]):
        more = peak_mib([many])
        ratio = {"peak_memory": more["peak_mib"] / peaks["peak_mib"]}
        report |= {"few_prompts": peaks, "many_prompts": more, "many_over_few": ratio}
    return report


class _Job:
    def __init__(self, model: Any, tokenizer: Any, workload: ManyPrompts, count: int) -> None:
        self._model, self._tokenizer, self._workload = model, tokenizer, workload
        self._scripts = _scripts(tokenizer, workload, count)
        self._end = model.config.get_text_config(decoder=True).vocab_size - 1
        self._budget = max(script.draft + script.thought for script in self._scripts) + 64
        self._thinking: set[int] = set()  # the scripts whose drafts have been rejected
        self._head = min(len(script.ids) for script in self._scripts)
        self._numbers = {tuple(script.ids[: self._head]): number for number, script in enumerate(self._scripts)}
        self._options = {"do_sample": False, "max_new_tokens": self._budget, "eos_token_id": self._end}
        self._options["pad_token_id"] = tokenizer.pad_token_id
        self._options |= {"logits_processor": [self._end_rows], "add_special_tokens": False, "return_tensors": True}
        make: Any = CoptPipeline
        self._pipe = make(model=model, tokenizer=tokenizer, device=model.device, batch_size=workload.batch_size)

    def settings(self) -> dict[str, Any]:
        scripts, count = self._scripts, len(self._scripts)
        return asdict(self._workload) | {
            "prompt_tokens": sum(len(script.ids) for script in scripts) / count,
            "share_that_thinks": sum(script.rejected for script in scripts) / count,
            "copt_tokens": sum(script.draft + script.rejected * script.thought for script in scripts) / count,
            "thinking_tokens": sum(script.thought for script in scripts) / count,
        }

    def copt(self, first: int = 0, count: int | None = None) -> float:
        """Returns the share of the slots that fed no running row, over the steps at which a prompt was waiting."""
        scripts, self._thinking = self._scripts[first:][:count], set()
        slots = _Occupancy(len(scripts) - 1)

        def gate(draft: Any) -> bool:
            self._thinking.update([first + draft.row] if scripts[draft.row].rejected else [])
            return bool(scripts[draft.row].rejected)

        # The verdicts are the recorded ones, but the real gate's side pass is paid for.
        paid = ["mixed" if can_self_check(Vocabulary(self._tokenizer), CoptConfig()) else "entropy"]
        options = {"gate": gate, "record_gates": paid, "draft_max_new_tokens": 0, "ensure_answer": False}
        results = self._pipe((script.text for script in scripts), **self._options, **options, on_event=slots.on_event)
        with self._model.register_forward_pre_hook(slots.on_pass, with_kwargs=True):
            for script, (result,) in zip(scripts, results, strict=True):
                _check(result["trace"].total_tokens, script.draft + script.rejected * script.thought)
        return slots.idle_share(self._workload.batch_size)

    def fixed_batches(self) -> None:
        for first in range(0, len(self._scripts), self._workload.batch_size):
            self.copt(first, self._workload.batch_size)

    def always_thinking(self) -> None:
        self._think(lambda texts: self._pipe(texts, copt_enabled=False, **self._options))

    def stock_pipeline(self) -> None:
        stock = pipeline("text-generation", self._model, tokenizer=self._tokenizer, device=self._model.device)
        self._think(lambda texts: stock(texts, batch_size=self._workload.batch_size, **self._options))

    def stock_manager(self) -> None:
        """`generate_batch` takes one budget for all prompts, so this hands them to its manager one by one."""
        slots, longest = self._workload.batch_size, max(len(s.ids) + s.thought for s in self._scripts)
        pages = 2 * slots * math.ceil(longest / PAGE_TOKENS)
        sizes = ContinuousBatchingConfig(num_blocks=pages, max_batch_tokens=PAGE_TOKENS, max_requests_per_batch=slots)
        settings = GenerationConfig(do_sample=False, eos_token_id=-1)
        with self._model.continuous_batching_context_manager(settings, continuous_batching_config=sizes) as manager:
            for number, script in enumerate(self._scripts):
                manager.add_request(script.ids, str(number), max_new_tokens=script.thought)
            for _ in self._scripts:
                result = manager.get_result()
                _check(len(result.generated_tokens), self._scripts[int(result.request_id)].thought)

    def _think(self, run: Callable[[list[str]], Any]) -> None:
        self._thinking = set(range(len(self._scripts)))
        for script, (result,) in zip(self._scripts, run([script.text for script in self._scripts]), strict=True):
            ids = result["generated_token_ids"]
            _check(ids.index(self._end) + 1 - _padding(ids, self._tokenizer) - len(script.ids), script.thought)

    def _end_rows(self, ids: Tensor, scores: Tensor) -> Tensor:
        """Makes the end token each row's choice at its recorded length, and at no other."""
        ends = []
        for history in ids.tolist():
            history = history[_padding(history, self._tokenizer) :]
            script = self._scripts[number := self._numbers[tuple(history[: self._head])]]
            steps = script.thought if number in self._thinking else script.draft
            ends.append(1e4 if len(history) - len(script.ids) + 1 >= steps else -math.inf)
        scores[:, self._end] = torch.tensor(ends)
        return scores


class _Occupancy:
    """Counts the steps, and the tokens that they feed, until the `last` row starts and no prompt waits any more."""

    def __init__(self, last: int) -> None:
        self._last, self._waiting = last, True
        self._steps = self._fed = 0

    def on_event(self, event: Event) -> None:
        self._waiting &= event.row != self._last
        if self._waiting:  # a row's last token is not fed
            self._fed += isinstance(event, TokenEvent) - isinstance(event, TraceEvent)

    def on_pass(self, model: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._steps += self._waiting and kwargs["position_ids"].shape[-1] == 1

    def idle_share(self, slots: int) -> float:
        return max(0.0, 1 - self._fed / (slots * self._steps)) if self._steps else 0.0


def _scripts(tokenizer: Any, workload: ManyPrompts, count: int) -> list[_Script]:
    recorded = files("hf_copt.benchmarks").joinpath("reply_lengths.txt").read_text(encoding="utf-8").splitlines()
    lines = [line.split() for line in recorded if not line.startswith("#")]
    random.Random(0).shuffle(lines)
    scripts = []
    for number, ((draft, score, thought), question) in enumerate(islice(zip(cycle(lines), cycle(QUESTIONS)), count)):
        words = question.split()
        text = " ".join([f"w{1000 + number}", *words[: math.ceil(len(words) / workload.shorten)]])
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, enable_thinking=True)
        # Each must have room for its marker and its end token.
        lengths = max(6, round(int(draft) / workload.shorten)), max(10, round(int(thought) / workload.shorten))
        ids = tokenizer.encode(text, add_special_tokens=False)
        scripts.append(_Script(text, ids, lengths[0], float(score) > workload.tau_a, lengths[1]))
    return scripts


def _padding(ids: list[int], tokenizer: Any) -> int:
    pad = tokenizer.pad_token_id
    return next(index for index, token in enumerate(ids) if token != pad)


def _check(steps: int, wanted: int) -> None:
    if steps != wanted:
        raise ValueError(
            f"A reply took {steps} steps and not {wanted}, so the times cannot be compared. Lower --shorten."
        )
