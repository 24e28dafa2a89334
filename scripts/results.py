"""Evaluate preset="fast" on five tasks, and print how it does against its targets.

docs/results.md has the data's sources. IFEval's checkers need `pip install "lm-eval[ifeval]"`.
"""

import argparse
import json
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

from eight_bit import convert
from results_tables import overall, targets, tasks
from transformers import AutoModelForCausalLM

import hf_copt
from hf_copt.evaluation.graders import Grader
from hf_copt.evaluation.runs.runner import ROUNDS

MODEL, PROMPTS = "HuggingFaceTB/SmolLM3-3B", 80
SETTINGS: dict[str, Any] = {
    "preset": "fast",
    "max_thinking_tokens": 2048,
    "max_new_tokens": 3072,
    "do_sample": True,
    "temperature": 0.6,
    "top_k": 20,
    "top_p": 0.95,
    "seed": 0,
    "methods": ["never", "budget"],
    "thinking_budgets": [750],
    "gates": [],
    "batch_size": 56,
    "group_by": "task",
}

Row = dict[str, Any]


def gsm8k(row: Row) -> tuple[str, str]:
    instruction = "Please reason step by step, and put your final answer within \\boxed{}."
    return f"{row['question']}\n\n{instruction}", row["answer"].rpartition("####")[2].strip()


def strategyqa(row: Row) -> tuple[str, str]:
    instruction = 'End your reply with the line "Answer: Yes" or "Answer: No".'
    return f"{row['question']}\n\n{instruction}", "Yes" if row["answer"] else "No"


def cruxeval(row: Row) -> tuple[str, str]:
    instruction = 'End your reply with the line "Answer: " and the value as a Python literal.'
    return f"```python\n{row['code']}\n```\n\nWhat does `f({row['input']})` return? {instruction}", row["output"]


def arc(row: Row) -> tuple[str, str]:
    """Some questions number their choices, and all get letters."""
    choices = dict(zip("ABCDE", row["question"]["choices"], strict=False))
    listed = "\n".join(f"{letter}. {choice['text']}" for letter, choice in choices.items())
    instruction = 'End your reply with the line "Answer: " and the letter of your choice.'
    right = next(letter for letter, choice in choices.items() if choice["label"] == row["answerKey"])
    return f"{row['question']['stem']}\n\n{listed}\n\n{instruction}", right


def ifeval(row: Row) -> tuple[str, str]:
    return row["prompt"], json.dumps(row)


def keeps_instructions(reply: str, answer: str) -> bool:
    """IFEval's strict check of a whole prompt."""
    from lm_eval.tasks.ifeval.utils import InputExample, test_instruction_following_strict

    return bool(test_instruction_following_strict(InputExample(**json.loads(answer)), reply).follow_all_instructions)


# Each task's file, its first row, its question and answer, and its grader.
TASKS: dict[str, tuple[str, int, Callable[[Row], tuple[str, str]], Any]] = {
    "GSM8K": ("gsm8k_test.jsonl", 1000, gsm8k, "math"),
    "StrategyQA": ("strategyqa_dev.jsonl", 140, strategyqa, "exact"),
    "CRUXEval": ("cruxeval.jsonl", 400, cruxeval, "exact"),
    "ARC-Challenge": ("arc_challenge_test_300.jsonl", 200, arc, "choice"),
    "IFEval": ("ifeval_300.jsonl", 200, ifeval, keeps_instructions),
}


def grade(reply: str, answer: str, row: Row) -> bool:
    grader = TASKS[row["task"]][-1]
    return bool(grader(reply, answer) if callable(grader) else Grader(grader).correct(reply, answer))


def posed(data: Path, task: str) -> list[Row]:
    name, first, pose, _ = TASKS[task]
    if len(lines := (data / name).read_bytes().splitlines()) < first + PROMPTS:
        raise ValueError(
            f"{data / name} has {len(lines)} rows, and {task} takes rows {first} to {first + PROMPTS - 1}."
        )
    pairs = (pose(json.loads(line)) for line in lines[first : first + PROMPTS])
    return [{"question": question, "answer": answer, "task": task} for question, answer in pairs]


def prompts(data: Path) -> list[Row]:
    """The tasks take turns, so that any part of a run has them all."""
    return list(chain.from_iterable(zip(*(posed(data, task) for task in TASKS), strict=True)))


def load(name: str, eight_bit: bool) -> Any:
    model = AutoModelForCausalLM.from_pretrained(name, device_map="auto")
    if eight_bit:
        convert(model)
    return model


def run(name: str, eight_bit: bool, rows: list[Row], out: Path) -> None:
    for row in rows:  # so that whatever the graders lack shows now, and not after hours
        grade("A reply.", row["answer"], row)
    hf_copt.evaluate(load(name, eight_bit), rows, out, grader=grade, **SETTINGS)


def model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="the folder of the data files")
    parser.add_argument("--model", default=MODEL, help=f"a Hub name or a folder (default: {MODEL})")
    parser.add_argument("--eight-bit", action="store_true", help="run it with the CPU kernels of eight_bit.py")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the run's folder")
    model_flags(parser)
    args = parser.parse_args()
    ROUNDS["cpu"] = ROUNDS["accelerator"]  # All prompts are then one group, so slots wait for a long reply only once.
    run(args.model, args.eight_bit, prompts(args.data), args.out)
    print(overall(args.out), tasks(args.out), targets(args.out), sep="\n\n")
