"""Generate the replies behind docs/results.md. A step skips the problems that are done.

    python scripts/real_results.py DATA_FOLDER GSM8K:drafts GSM8K:thinking GSM8K:budget GSM8K:off StrategyQA:drafts ...

DATA_FOLDER holds gsm8k_test.jsonl, strategyqa_dev.jsonl and cruxeval.jsonl. Replies go to docs/results/replies/.
Every method that thinks uses the same sampled thought, cut at its own place, so that their differences are not luck.
"""

import copy
import math
import sys
import warnings
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import smollm3
import torch
from hf_copt.core.rows.early_exit import DEFAULT_THRESHOLD
from real_tasks import BUDGETS, LIMITS, SAMPLING, load_replies, problems, save_reply

from hf_copt.core.formats.turns import EARLY_EXIT_TEXT
from hf_copt.core.rows.row import Row
from hf_copt.engine.decoding.batch import Batch

load = cache(smollm3.load)
BATCH = 60  # a batch's last few rows run nearly alone, so large ones are cheaper


def prompt_of(question: str, thinking: bool = True) -> list[int]:
    template = {"add_generation_prompt": True, "enable_thinking": thinking, "return_dict": False}
    return load()[1].apply_chat_template([{"role": "user", "content": question}], **template)


def generate(step: str, prompts: dict[str, list[int]], before_step: Any = None, given: int = 0, **options: Any) -> None:
    """Run one batch, and store each reply as it ends. `before_step` may add rows, and name the steps of their files.

    The last `given` tokens of each prompt are the start of its reply.
    """
    done = load_replies(step)
    if not (keys := [key for key in prompts if key not in done]):
        return
    steps: dict[Row, str] = {}

    class Storing(Batch):
        def start_hedges(self) -> None:
            if before_step:
                before_step(self, keys, steps)

        def settle_hedges(self) -> None:
            for row in self.rows:
                if row.done:
                    save_reply(steps.get(row, step), keys[row.index], row.trace().to_dict() | {"given_tokens": given})

    model, tokenizer = load()
    inputs = tokenizer.pad({"input_ids": [prompts[key] for key in keys]}, padding_side="left", return_tensors="pt")
    torch.manual_seed(0)
    with patch("hf_copt.engine.strategies.Batch", Storing):
        model.generate(**inputs, custom_generate="copt", tokenizer=tokenizer, **SAMPLING, **options)


def drafts(task: str, questions: dict[str, str]) -> None:
    prompts = {key: prompt_of(question) for key, question in questions.items()}
    generate("drafts", prompts, preset="fast", max_new_tokens=LIMITS["max_new_tokens"], _role="draft")


def off(task: str, questions: dict[str, str]) -> None:
    prompts = {key: prompt_of(question, thinking=False) for key, question in questions.items()}
    generate("off", prompts, max_new_tokens=1024)


def thinking(task: str, questions: dict[str, str]) -> None:
    """Whole thoughts. Where an early exit would close one, a copy of its row answers at once."""
    stood = {key for key, reply in load_replies("drafts").items() if reply["accepted"]}

    def branch(batch: Batch, keys: list[str], steps: dict[Row, str]) -> None:
        for slot, row in enumerate(list(batch.rows)):
            if row.phase != "thinking" or not (watch := row.thinking.exit):
                continue
            if keys[row.index] in stood:
                row.thinking.exit = None  # "fast" would not think here, so the side passes are spared
            elif any(ready >= DEFAULT_THRESHOLD for _, ready in watch.readiness):
                twin = copy.deepcopy(row, {id(shared): shared for shared in (row.rules, row.rules.vocabulary)})
                twin.thinking._force_close("confident")
                slots = [*range(len(batch.rows)), slot]
                batch._select(slots)
                batch.rows[-1], batch.logits, steps[twin], row.thinking.exit = twin, batch.logits[slots], "exit", None

    prompts = {key: prompt_of(question) for key, question in questions.items()}
    generate("always", prompts, branch, draft=False, early_exit=math.inf, wrap_up=True, **LIMITS)


def budget(task: str, questions: dict[str, str]) -> None:
    """Only the answers, to those thoughts that reach the task's budget. They are closed as `wrap_up` does."""
    encode, thoughts = partial(load()[1].encode, add_special_tokens=False), load_replies("always")
    closing = (
        encode(EARLY_EXIT_TEXT["after"]) + encode(EARLY_EXIT_TEXT["wrap_up"]) + encode("\n") + encode("</think>\n")
    )
    cut = len(encode("<think>\n")) + BUDGETS[task]
    prompts = {
        key: prompt_of(question) + thoughts[key]["raw_ids"][:cut] + closing
        for key, question in questions.items()
        if thoughts[key]["thinking_tokens"] >= BUDGETS[task]
    }
    generate("budget", prompts, given=cut + len(closing), max_new_tokens=1024)


if __name__ == "__main__":
    folder, *steps = sys.argv[1:]
    warnings.filterwarnings("ignore", "A prompt has closed thinking")
    for task, _, name in (step.partition(":") for step in steps):
        asked = [(key, question) for key, (question, _) in problems(Path(folder), task).items()]
        for first in range(0, len(asked), BATCH):
            {"drafts": drafts, "off": off, "thinking": thinking, "budget": budget}[name](
                task, dict(asked[first : first + BATCH])
            )
