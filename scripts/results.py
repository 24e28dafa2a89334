"""Run preset="fast" on five tasks, and print how it does against its targets. docs/results.md has the data's sources.

    python scripts/results.py OUT --data FOLDER   runs, or resumes, and then prints
    python scripts/results.py OUT                 prints from the stored runs

IFEval's checkers need `pip install "lm-eval[ifeval]"`, and fetch a sentence splitter when they are first imported.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

import hf_copt
from hf_copt.evaluation.measures.chance import random_choice
from hf_copt.evaluation.measures.outcomes import Outcomes, Table
from hf_copt.evaluation.measures.statistics import paired_difference
from hf_copt.evaluation.runs.policy import budget_key
from hf_copt.evaluation.runs.store import RunFolder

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
    "thinking_budgets": [200, 350, 500, 750],
    "gates": [],
    "batch_size": 32,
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


# Each task's file, its first row, its question and answer, and its grader. No setting was chosen on these rows.
TASKS: dict[str, tuple[str, int, Callable[[Row], tuple[str, str]], Any]] = {
    "GSM8K": ("gsm8k_test.jsonl", 1000, gsm8k, "math"),
    "StrategyQA": ("strategyqa_dev.jsonl", 140, strategyqa, "exact"),
    "CRUXEval": ("cruxeval.jsonl", 400, cruxeval, "exact"),
    "ARC-Challenge": ("arc_challenge_test_300.jsonl", 200, arc, "choice"),
    "IFEval": ("ifeval_300.jsonl", 200, ifeval, keeps_instructions),
}


def prepare(data: Path, task: str) -> list[Row]:
    name, first, pose, _ = TASKS[task]
    if len(lines := (data / name).read_bytes().splitlines()) < first + PROMPTS:
        raise ValueError(
            f"{data / name} has {len(lines)} rows, and {task} takes rows {first} to {first + PROMPTS - 1}."
        )
    posed = (pose(json.loads(line)) for line in lines[first : first + PROMPTS])
    return [{"question": question, "answer": answer} for question, answer in posed]


def run(model: str, data: Path, out: Path) -> None:
    rows = {task: prepare(data, task) for task in TASKS}
    for row in rows["IFEval"]:  # so that whatever the checkers lack shows now, and not after hours
        keeps_instructions("A reply.", row["answer"])
    for task, (*_, grader) in TASKS.items():
        hf_copt.evaluate(model, rows[task], out / task, grader=grader, **SETTINGS)


def fast(table: Table) -> Outcomes:
    """Steps are those with the hedge. Tokens count side passes, and no dropped hedge."""
    return replace(table.copt(replace(table.policy, hedge=None)), steps=table.copt(table.policy).steps)


def by_task(tables: dict[str, Table]) -> Iterator[str]:
    yield "| Task | Method | Right | Tokens | Steps waited |\n|---|---|---|---|---|"
    for task, table in tables.items():
        methods = {"Always think": table.always, "Thinking off": table.attempts["never"], '"fast"': fast(table)}
        for name, each in methods.items():
            right = f"{each.correct.sum()} of {len(each.correct)}"
            yield f"| {task} | {name} | {right} | {each.tokens.mean():.0f} | {each.steps.mean():.0f} |"


def targets(table: Table, instructions: Table) -> Iterator[tuple[str, str, str, bool]]:
    """Each target's name, its limit, what was measured, and whether that meets it."""
    own, always = fast(table), table.always
    points = {name: 100 * share for name, share in paired_difference(own.correct, always.correct).items()}
    measured = "{value:+.1f} [{low:+.1f}, {high:+.1f}]".format(**points)
    yield "Accuracy against always thinking, paired", "at most 1.5 points lower", measured, points["value"] >= -1.5
    for name, limit, share in (
        ("Steps waited, over always thinking's", 0.6, own.steps.mean() / always.steps.mean()),
        ("Their 95th percentile", 1.0, np.percentile(own.steps, 95) / np.percentile(always.steps, 95)),
        ("Tokens", 0.75, own.tokens.mean() / always.tokens.mean()),
    ):
        yield name, f"at most {limit}", f"{share:.2f}", share <= limit
    # The budgets were fixed beforehand, so the one with just these tokens is interpolated between its neighbours.
    budgets = [*(table.attempts[budget_key(budget)] for budget in SETTINGS["thinking_budgets"]), always]
    tokens, accuracies = zip(*sorted((each.tokens.mean(), each.correct.mean()) for each in budgets), strict=True)
    budget, right = np.interp(own.tokens.mean(), tokens, accuracies), own.correct.mean()
    coin = random_choice(own, table.draft, always)["accuracy"]["value"]
    measured = f"{right:.1%}, against {coin:.1%} and {budget:.1%}"
    yield "A random choice, and a fixed budget, at the same tokens", "more right", measured, right > max(coin, budget)
    own, always = fast(instructions), instructions.always
    kept, share = int(own.correct.sum()) - int(always.correct.sum()), own.tokens.mean() / always.tokens.mean()
    measured = f"{kept:+} prompts, {share:.2f} of the tokens"
    yield "IFEval: instructions kept, and tokens", "no worse than always thinking", measured, kept >= 0 and share <= 1


def report(out: Path) -> None:
    folders = {task: RunFolder(out / task) for task in TASKS}
    if left := [
        task for task, folder in folders.items() if not (folder.exists() and folder.description()["graded_by"])
    ]:
        raise SystemExit(f"{out} has no finished run of {', '.join(left)}. Pass --data to make or resume it.")
    tables = {task: Table(folder.rows(), folder.description()) for task, folder in folders.items()}
    pooled = Table(chain.from_iterable(folder.rows() for folder in folders.values()), folders["GSM8K"].description())
    print(*by_task(tables), sep="\n")
    print(f"\n| Over all {len(pooled.always.correct)} | Target | Measured | Met |\n|---|---|---|---|")
    for name, limit, measured, met in targets(pooled, tables["IFEval"]):
        print(f"| {name} | {limit} | {measured} | {'yes' if met else 'no'} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder for the five runs")
    parser.add_argument("--data", type=Path, help="the folder of the data files")
    parser.add_argument("--model", default=MODEL, help=f"a Hub name or a folder (default: {MODEL})")
    args = parser.parse_args()
    if args.data:
        run(args.model, args.data, args.out)
    report(args.out)
