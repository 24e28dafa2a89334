"""What prefilling a prompt once saves: within a batch, over the turns of a chat, and between questions on a document.

Times run from the call to the logits of the first token that the model chooses, so they include CopT's skip marker.
"""

import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from hf_copt.api.documents import document_inputs
from hf_copt.api.interactive.document import with_document
from hf_copt.benchmarks.measure import Measurement, measure, peak_mib, spread
from hf_copt.benchmarks.texts import QUESTIONS, prose
from hf_copt.common.prompting import Chat, prompt_ids
from hf_copt.core.events import Event, TokenEvent
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.engine.prefill.prefix_tree import common_length
from hf_copt.engine.prefill.prompt_cache import PromptCache

DOCUMENT_QUESTIONS = ("What did the council agree to repair?", "Why was the ferry late, and what was promised?")
ANSWER_TOKENS = 100  # of each earlier turn of a chat


@dataclass(frozen=True)
class SharedPrefix:
    """`batch_size` questions of different lengths, each after the same system message."""

    batch_size: int = 8
    system_tokens: int = 600
    repeats: int = 3


@dataclass(frozen=True)
class Conversation:
    """A chat with fixed answers, of which the last turn is timed."""

    turns: int = 5
    system_tokens: int = 600
    repeats: int = 3


@dataclass(frozen=True)
class TwoQuestions:
    """Two questions on one document, with a `PromptCache` of the default size."""

    document_tokens: int = 8000
    window_size: int = 512
    window_overlap: int = 0
    keep_windows: int = 3
    repeats: int = 3


@dataclass(frozen=True)
class Run:
    seconds: float
    tokens_read: int  # padding included
    passes: int
    call: Measurement


def compare_prefixes(model: Any, tokenizer: Any, test: SharedPrefix) -> dict[str, Any]:
    """A batch under CopT and under stock `generate`. No cache is kept between calls."""
    system = _system(tokenizer, test.system_tokens)
    rows = [_ids(tokenizer, [system, _question(index)]) for index in range(test.batch_size)]
    inputs = _inputs(model, tokenizer, rows)
    copt, stock = (partial(first_token, model, **inputs, **options) for options in (_copt(tokenizer), {}))
    _warm_up(model, tokenizer)
    settings = asdict(test) | {"prompt_tokens": inputs["input_ids"].shape[1]}
    return {"settings": settings, **_take_turns(copt, stock, test.repeats)}


def compare_turns(model: Any, tokenizer: Any, test: Conversation) -> dict[str, Any]:
    """The last turn under CopT, with a cache that has seen the others, and under stock `generate` with none."""
    chat, prompts = [_system(tokenizer, test.system_tokens)], []
    for turn in range(test.turns):
        prompts.append(_ids(tokenizer, [*chat, _question(turn)]))
        chat += [_question(turn), {"role": "assistant", "content": " ".join(prose(tokenizer, ANSWER_TOKENS, turn + 1))}]
    inputs = [_inputs(model, tokenizer, [prompt]) for prompt in prompts]

    def copt() -> Run:
        options = _copt(tokenizer) | {"prompt_cache": PromptCache()}
        return [first_token(model, **turn, **options) for turn in inputs][-1]

    _warm_up(model, tokenizer)
    kept = common_length(*prompts[-2:]) if test.turns > 1 else 0
    settings = asdict(test) | {"prompt_tokens": len(prompts[-1]), "changed_or_added": len(prompts[-1]) - kept}
    return {"settings": settings, **_take_turns(copt, partial(first_token, model, **inputs[-1]), test.repeats)}


def compare_questions(model: Any, tokenizer: Any, test: TwoQuestions) -> dict[str, Any]:
    """ParallelComp's first and second question. The two questions take turns at being the first."""
    if not tokenizer.chat_template:
        raise ValueError("Questions on a document need a model with a chat template.")
    document = " ".join(prose(tokenizer, test.document_tokens))
    chats = [[{"role": "user", "content": with_document(document, question)}] for question in DOCUMENT_QUESTIONS]
    inputs = [document_inputs(tokenizer, chat, document, model.device, enable_thinking=False) for chat in chats]
    options = {name: getattr(test, name) for name in ("window_size", "window_overlap", "keep_windows")}
    _warm_up(model, tokenizer)
    first: list[Run] = []
    second: list[Run] = []
    for repeat in range(test.repeats):
        cache = PromptCache()
        for runs, given in zip((first, second), inputs[:: -1 if repeat % 2 else 1], strict=True):
            runs.append(first_token(model, **given, **options, custom_generate="parallel_comp", prompt_cache=cache))
    settings = asdict(test) | {"cache_mib": cache.used_bytes / (1 << 20)}
    report = {"settings": settings, "first": summary(first), "second": summary(second)}
    return report | {"second_over_first": _ratios(second, first)}


def _take_turns(copt: Callable[[], Run], stock: Callable[[], Run], repeats: int) -> dict[str, Any]:
    ours: list[Run] = []
    theirs: list[Run] = []
    for repeat in range(repeats):
        for runs, call in ((ours, copt), (theirs, stock))[:: -1 if repeat % 2 else 1]:
            runs.append(call())
    return {"copt": summary(ours), "stock": summary(theirs), "copt_over_stock": _ratios(ours, theirs)}


def summary(runs: Sequence[Run]) -> dict[str, Any]:
    counts = {"tokens_read": runs[0].tokens_read, "passes": runs[0].passes}
    seconds = spread([run.seconds for run in runs])
    return {"first_token_seconds": seconds, **counts, **peak_mib([run.call for run in runs])}


def _ratios(runs: Sequence[Run], others: Sequence[Run]) -> dict[str, Any]:
    seconds = spread([run.seconds / other.seconds for run, other in zip(runs, others, strict=True)])
    return {"first_token": seconds, "tokens_read": runs[0].tokens_read / others[0].tokens_read}


def first_token(model: Any, **options: Any) -> Run:
    """Time a greedy call up to its first token."""
    times: list[float] = []
    passes: list[int] = []
    events: list[Event] = []

    def note_time(input_ids: Tensor, scores: Tensor) -> Tensor:
        if scores.device.type != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter())
        return scores

    def note_pass(module: Any, inputs: Any, output: Any) -> None:
        if len(times) == 1 and not any(isinstance(event, TokenEvent) for event in events):
            passes.append(inputs[0].numel())

    def call() -> Any:
        times.append(time.perf_counter())
        return model.generate(**options, do_sample=False, logits_processor=LogitsProcessorList([note_time]))

    options.setdefault("max_new_tokens", 1)
    if "custom_generate" in options:
        options["on_event"] = events.append
    with model.get_input_embeddings().register_forward_hook(note_pass):
        measured = measure(model, call)
    return Run(times[1] - times[0], sum(passes), len(passes), measured)


def _copt(tokenizer: Any) -> dict[str, Any]:
    # This gate probes no embeddings, which would count as read. The gate makes no difference before the first token.
    return {"custom_generate": "copt", "tokenizer": tokenizer, "ensure_answer": False, "gate": "logprob"}


def _warm_up(model: Any, tokenizer: Any) -> None:
    inputs = _inputs(model, tokenizer, [_ids(tokenizer, [_question(0)])] * 2)
    for options in (_copt(tokenizer), {}):
        first_token(model, **inputs, **options)


def _system(tokenizer: Any, tokens: int) -> dict[str, str]:
    ids = tokenizer.encode(" ".join(prose(tokenizer, tokens + 64)), add_special_tokens=False)
    return {"role": "system", "content": tokenizer.decode(ids[:tokens])}


def _question(index: int) -> dict[str, str]:
    """No two are the same, or they would be read only once."""
    lap, place = divmod(index, len(QUESTIONS))
    return {"role": "user", "content": f"{index}. {QUESTIONS[place]}" if lap else QUESTIONS[place]}


def _ids(tokenizer: Any, chat: Chat) -> list[int]:
    if tokenizer.chat_template:
        return prompt_ids(Vocabulary(tokenizer), chat, {})
    # The tokenizer of a model with random weights knows no words, so each gets one of the upper half of its tokens.
    half = len(tokenizer) // 2
    return [half + zlib.crc32(word.encode()) % half for message in chat for word in message["content"].split()]


def _inputs(model: Any, tokenizer: Any, rows: list[list[int]]) -> dict[str, Any]:
    batch = tokenizer.pad({"input_ids": rows}, padding_side="left", return_tensors="pt").to(model.device)
    return {**batch, "pad_token_id": tokenizer.pad_token_id}
