"""Print the tables of docs/results.md from the stored replies.

python scripts/real_report.py DATA_FOLDER
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from real_tasks import BUDGETS, TASKS, Reply, is_right, load_replies, problems

from hf_copt.evaluation.measures.statistics import Estimate, paired_difference, percentiles, proportion, saving

STORED = {step: load_replies(step) for step in ("drafts", "always", "exit", "budget", "off")}
# The question is always the same, and the traces of format 2 do not count it.
SELF_CHECK_TOKENS = max(draft.get("side_tokens", 0) for draft in STORED["drafts"].values())


@dataclass
class Outcome:
    """`tokens` count side passes but no dropped hedge. In `steps` each side pass is one."""

    answer: str
    tokens: int
    steps: int


def plain(reply: Reply) -> Outcome:
    return Outcome(reply["answer"], reply["total_tokens"], reply["total_tokens"])


def within_budget(task: str, key: str) -> Outcome:
    if STORED["always"][key]["thinking_tokens"] < BUDGETS[task]:
        return plain(STORED["always"][key])
    reply = STORED["budget"][key]
    tokens = reply["given_tokens"] + reply["total_tokens"]
    return Outcome(reply["answer"], tokens, tokens)


def thought_of(key: str) -> Reply:
    """The thinking and the answer that `preset="fast"` would give after a rejection."""
    return STORED["exit"].get(key, STORED["always"][key])


def fast(key: str, hedge: bool) -> Outcome:
    draft = STORED["drafts"][key]
    checks = int(draft["verdict"] == "score")
    tokens, steps = draft["total_tokens"] + checks * SELF_CHECK_TOKENS, draft["total_tokens"]
    if draft["accepted"]:
        return Outcome(draft["answer"], tokens, steps + checks)
    thought = thought_of(key)
    steps = max(steps, thought["total_tokens"]) if hedge else steps + thought["total_tokens"]
    tokens += thought["total_tokens"] + thought["side_tokens"]
    return Outcome(thought["answer"], tokens, steps + checks + len(thought["readiness"]))


def methods(task: str, key: str) -> dict[str, Outcome]:
    return {
        "Always think": plain(STORED["always"][key]),
        "Thinking off": plain(STORED["off"][key]),
        f"Thinking budget of {BUDGETS[task]}": within_budget(task, key),
        '`preset="fast"`': fast(key, hedge=True),
        "The same, `hedge=False`": fast(key, hedge=False),
    }


def percent(estimate: Estimate, sign: str = "") -> str:
    value, low, high = (f"{100 * share:{sign}.0f}" for share in (estimate["value"], estimate["low"], estimate["high"]))
    return f"{value} [{low}, {high}]"


def report(data: Path, task: str) -> None:
    expected = {key: answer for key, (_, answer) in problems(data, task).items()}
    if missing := [key for key in expected if not all(key in STORED[step] for step in ("drafts", "always", "off"))]:
        print(f"\n{task} lacks replies to {len(missing)} problems. Run real_results.py.")
        return
    rows = [methods(task, key) for key in expected]
    print(f"\n{task}: {sum(STORED['drafts'][key]['accepted'] for key in expected)} of {len(rows)} drafts stood\n")
    print("| Method | Right, % | Points | Tokens | Steps | Steps saved, % | 95th percentile |\n" + "|---" * 7 + "|")
    baseline = None
    for name in rows[0]:
        outcomes = [row[name] for row in rows]
        right = np.array([is_right(task, o.answer, gold) for o, gold in zip(outcomes, expected.values(), strict=True)])
        steps, tokens = np.array([(outcome.steps, outcome.tokens) for outcome in outcomes], float).T
        points = percent(paired_difference(right, baseline[0]), "+") if baseline else ""
        saved = percent(saving(steps, baseline[1])) if baseline else ""
        baseline, waits = baseline or (right, steps), percentiles(steps)
        costs = f"{tokens.mean():,.0f} | {waits['mean']:,.0f} | {saved} | {waits['p95']:,.0f}"
        print(f"| {name} | {percent(proportion(right))} | {points} | {costs} |")


if __name__ == "__main__":
    for task in TASKS:
        report(Path(sys.argv[1]), task)
