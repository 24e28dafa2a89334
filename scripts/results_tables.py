"""The tables of docs/results.md, from the folder of a run of results.py."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from hf_copt.evaluation.measures.chance import random_choice
from hf_copt.evaluation.measures.outcomes import Outcomes, Table
from hf_copt.evaluation.measures.statistics import Flags, auc, paired_difference
from hf_copt.evaluation.runs.policy import budget_key
from hf_copt.evaluation.runs.store import RunFolder

ALL = "All"
OTHER_SETTINGS = {"mixed": (0.05, 0.075, 0.1, 0.125, 0.15, 0.3), "logprob": (0.15, 0.2)}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


@cache
def read(run: Path) -> tuple[Table, dict[str, Flags], int]:
    """The run's replies, the prompts of each task, and its fixed thinking budget."""
    folder = RunFolder(run)
    names = [row["columns"]["task"] for row in folder.rows()]
    groups = {ALL: np.ones(len(names), bool)} | {name: np.array(names) == name for name in names}
    return Table(folder.rows(), folder.description()), groups, folder.settings().thinking_budgets[0]


def fast(replies: Table, **changes: Any) -> Outcomes:
    """Steps are those with the hedge. Tokens count side passes, and no dropped hedge."""
    policy = replace(replies.policy, **changes)
    return replace(replies.copt(replace(policy, hedge=None)), steps=replies.copt(policy).steps)


def methods(run: Path) -> dict[str, Outcomes]:
    replies, _, budget = read(run)
    return {
        "Always think": replies.always,
        '`preset="fast"`': fast(replies),
        f"Think up to {budget} tokens": replies.attempts[budget_key(budget)],
        "Thinking off": replies.attempts["never"],
    }


def figures(outcomes: Outcomes) -> list[str]:
    costs = outcomes.tokens.mean(), outcomes.steps.mean(), np.percentile(outcomes.steps, 95)
    return [f"{outcomes.correct.sum()} of {len(outcomes.correct)}", *(f"{cost:,.0f}" for cost in costs)]


FIGURES = ("Right", "Tokens", "Steps waited", "Their 95th percentile")


def overall(run: Path) -> str:
    return table(("Method", *FIGURES), [(name, *figures(each)) for name, each in methods(run).items()])


def tasks(run: Path) -> str:
    groups, compared = read(run)[1], methods(run).items()
    listed = [task for task in groups if task != ALL]
    rows = [(task, name, *figures(each.among(groups[task]))) for task in listed for name, each in compared]
    return table(("Task", "Method", *FIGURES), rows)


def points(outcomes: Outcomes, always: Outcomes) -> str:
    difference = paired_difference(outcomes.correct, always.correct)
    return "{:+.1f} [{:+.1f}, {:+.1f}]".format(*(100 * difference[end] for end in ("value", "low", "high")))


def _targets(run: Path) -> Iterator[tuple[str, str, str, bool]]:
    replies, groups, budget = read(run)
    own, always = fast(replies), replies.always
    close = paired_difference(own.correct, always.correct)["value"] >= -0.015
    yield "Accuracy against always thinking, in points", "at most 1.5 lower", points(own, always), close
    for name, limit, share in (
        ("Steps waited, over always thinking's", 0.6, own.steps.mean() / always.steps.mean()),
        ("Their 95th percentile, likewise", 1.0, np.percentile(own.steps, 95) / np.percentile(always.steps, 95)),
        ("Tokens, likewise", 0.75, own.tokens.mean() / always.tokens.mean()),
    ):
        yield name, f"at most {limit}", f"{share:.2f}", share <= limit
    # The budget was fixed beforehand, so the one with just these tokens is interpolated. A draft has a budget of 0.
    known = (replies.draft, replies.attempts[budget_key(budget)], always)
    tokens, accuracies = zip(*sorted((each.tokens.mean(), each.correct.mean()) for each in known), strict=True)
    for name, rival in (
        ("A random choice between draft and thought", random_choice(own, replies.draft, always)["accuracy"]["value"]),
        ("A fixed thinking budget", np.interp(own.tokens.mean(), tokens, accuracies)),
    ):
        right = own.correct.mean()
        yield f"{name}, at the same tokens", "more right", f"{right:.1%} against {rival:.1%}", right > rival
    own, always = own.among(groups["IFEval"]), always.among(groups["IFEval"])
    kept, share = (own.correct.sum(), always.correct.sum()), own.tokens.mean() / always.tokens.mean()
    yield "IFEval: instructions kept", "as often as always thinking", "{} against {}".format(*kept), kept[0] >= kept[1]
    yield "IFEval: tokens, over always thinking's", "at most 1.0", f"{share:.2f}", share <= 1


def targets(run: Path) -> str:
    rows = [(*cells, "yes" if met else "**no**") for *cells, met in _targets(run)]
    return table(("Measure", "Target", "Measured", "Met"), rows)


def sweep(run: Path) -> str:
    replies, rows = read(run)[0], []
    for gate, thresholds in OTHER_SETTINGS.items():
        for tau_a in thresholds:
            own, always = fast(replies, gate=gate, tau_a=tau_a), replies.always
            shares = own.tokens.mean() / always.tokens.mean(), own.steps.mean() / always.steps.mean()
            rows.append((f"`{gate}`", str(tau_a), points(own, always), *(f"{share:.2f}" for share in shares)))
    return table(("Gate", "`tau_a`", "Accuracy against always thinking", "Share of its tokens", "Of its steps"), rows)


def gates(run: Path) -> str:
    replies, groups, _ = read(run)
    rows = []
    for task, members in groups.items():
        ended = members & replies.draft.completed
        wrong = ~replies.draft.correct[ended]
        areas = (auc(replies.suspicion(gate)[ended], wrong) for gate in replies.scores)
        cells = ("{value:.2f} [{low:.2f}, {high:.2f}]".format(**area) if area else "" for area in areas)
        rows.append((task, f"{wrong.sum()} of {len(wrong)}", *cells))
    return table(("Task", "Wrong drafts", *(f"`{gate}`" for gate in replies.scores)), rows)


def stopwatch(run: Path) -> str:
    """From the file of stopwatch.py, which is kept in the run's folder."""
    lines = [json.loads(line) for line in (run / "stopwatch.jsonl").read_bytes().splitlines()]
    rows = []
    for side, name in {"stock": "Stock `generate`", "fast": '`preset="fast"`'}.items():
        right, seconds, tokens = np.array(
            [[line[side][key] for line in lines] for key in ("right", "seconds", "tokens")]
        )
        costs = (f"{cost:,.0f}" for cost in (tokens.mean(), seconds.mean(), np.median(seconds), seconds.max()))
        rows.append((name, f"{right.sum():.0f} of {len(lines)}", *costs))
    return table(("Method", "Right", "Tokens returned", "Mean seconds", "Median", "Longest"), rows)


TABLES = (overall, tasks, targets, sweep, gates, stopwatch)
