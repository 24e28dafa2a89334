"""CopT on vLLM against plain requests that choose as many tokens, on the same engine.

Every draft is made to end at the same length, so every one is scored. A share of them is rejected and thinks on.
"""

import math
import time
from collections.abc import Callable
from copy import copy
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from itertools import cycle, islice
from typing import Any

import psutil
import torch

from hf_copt.benchmarks.decoding import SAMPLING, WARM_UP_TOKENS
from hf_copt.benchmarks.measure import describe_device, spread
from hf_copt.benchmarks.texts import QUESTIONS
from hf_copt.common.prompting import prompt_ids
from hf_copt.core.config import CoptConfig
from hf_copt.core.events import Event, TokenEvent, VerdictEvent
from hf_copt.serving.job import Job
from hf_copt.serving.offline import load_llm, run_jobs, service_of
from hf_copt.serving.service import needs_extension


@dataclass(frozen=True)
class Traffic:
    """`batch_size` requests draft `draft_cap` tokens each. `think_share` of them go on to `new_tokens` in all."""

    batch_size: int = 16
    new_tokens: int = 192
    draft_cap: int = 64
    think_share: float = 0.5
    gate: str = "kappa"
    show_draft: str = "never"
    greedy: bool = False
    repeats: int = 3
    engine_args: dict[str, Any] = field(default_factory=dict)


def compare_serving(model: str, dtype: str, trust_remote_code: bool, traffic: Traffic) -> dict[str, Any]:
    """Run both methods `repeats` times, changing which goes first. The prefix cache is emptied before each run."""
    if not 0 <= traffic.think_share <= 1:
        raise ValueError(f"--think-share is {traffic.think_share}. Give a share from 0 to 1.")
    if traffic.think_share and traffic.new_tokens <= traffic.draft_cap + WARM_UP_TOKENS:
        raise ValueError("--new-tokens leaves no room to think after the draft. Raise it, or lower --draft-cap.")
    options: dict[str, Any] = {"gate": traffic.gate, "show_draft": traffic.show_draft}
    llm = load_llm(model, needs_extension(CoptConfig(**options)), dtype, trust_remote_code, traffic.engine_args)
    bench = _Bench(llm, traffic, options)
    bench.copt(WARM_UP_TOKENS, 3 * WARM_UP_TOKENS)
    bench.plain()
    ours, plain = [], []
    for turn in range(2 * traffic.repeats):
        llm.reset_prefix_cache()
        if turn % 4 in (0, 3):
            ours.append(_timed(lambda: bench.copt(traffic.draft_cap, traffic.new_tokens)))
        else:
            plain.append(_timed(bench.plain))

    def summary(runs: list[tuple[float, ...]], names: tuple[str, ...]) -> dict[str, Any]:
        return {name: spread(values) for name, values in zip(names, zip(*runs, strict=True), strict=True)}

    config = llm.llm_engine.vllm_config
    ratios = [(a[0] / b[0], a[1] / b[1]) for a, b in zip(ours, plain, strict=True)]
    return {
        "machine": {
            "model": model,
            "device": describe_device(torch.device(config.device_config.device)),
            "dtype": str(config.model_config.dtype).removeprefix("torch."),
            "versions": ", ".join(f"{name} {version(name)}" for name in ("torch", "vllm", "hf-copt")),
        },
        "settings": asdict(traffic)
        | {
            "engine_args": str(traffic.engine_args),
            "prompt_tokens": sum(map(len, bench.prompts)),
            "chosen_tokens": sum(bench.chosen),
        },
        "copt": summary(ours, ("seconds", "cpu_seconds")),
        "plain": summary(plain, ("seconds", "cpu_seconds")),
        "copt_over_plain": summary(list(ratios), ("time", "cpu_time")),
    }


def _timed(call: Callable[[], object]) -> tuple[float, ...]:
    """The seconds that pass, and the CPU seconds of this process and of the engine's."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]

    def read() -> tuple[float, float]:
        return time.perf_counter(), sum(sum(process.cpu_times()[:2]) for process in processes)

    before = read()
    call()
    return tuple(now - then for now, then in zip(read(), before, strict=True))


class _Bench:
    def __init__(self, llm: Any, traffic: Traffic, options: dict[str, Any]) -> None:
        self._llm, self._traffic, self._service = llm, traffic, service_of(llm)
        self._options = options | {"ensure_answer": False, "draft_max_new_tokens": 0}
        sampling = {name: value for name, value in SAMPLING.items() if name != "do_sample"}
        self._sampling = {"temperature": 0.0} if traffic.greedy else sampling | {"seed": 0}
        questions = enumerate(islice(cycle(QUESTIONS), traffic.batch_size), 1)
        chats = ([{"role": "user", "content": f"{number}. {text}"}] for number, text in questions)
        self.prompts = [prompt_ids(self._service.vocabulary, chat, {}) for chat in chats]
        self.chosen: list[int] = []  # for each request of the last run of CopT

    def copt(self, draft: int, total: int) -> None:
        from vllm import SamplingParams

        # The end token is forbidden until the draft has its length, and is certain from then on.
        ending = {self._service.vocabulary.tokenizer.eos_token_id: 100.0}
        params = SamplingParams(max_tokens=total, min_tokens=draft, logit_bias=ending, **self._sampling)
        thinking = SamplingParams(max_tokens=total, min_tokens=total, **self._sampling)
        jobs: list[Job] = []
        self.chosen = [1] * len(self.prompts)  # the draft's end token

        def follow(event: Event) -> None:
            if isinstance(event, TokenEvent):
                self.chosen[event.row] += not event.marker
            elif isinstance(event, VerdictEvent) and not event.accepted:
                jobs[event.row].params = copy(thinking)

        for index, prompt in enumerate(self.prompts):
            rejects = index < round(self._traffic.think_share * len(self.prompts))
            config = self._service.config(self._options | {"tau_a": -math.inf if rejects else math.inf})
            jobs += self._service.jobs(prompt, params, config, index, on_event=follow)
        if any(trace.score is None for trace in run_jobs(self._llm, jobs)):
            raise ValueError("A draft was not scored, so the times cannot be compared. Raise max_model_len.")

    def plain(self) -> None:
        from vllm import SamplingParams

        fixed = {"ignore_eos": True, "detokenize": False, **self._sampling}
        params = [SamplingParams(max_tokens=count, **fixed) for count in self.chosen]
        self._llm.generate([{"prompt_token_ids": prompt} for prompt in self.prompts], params, use_tqdm=False)
