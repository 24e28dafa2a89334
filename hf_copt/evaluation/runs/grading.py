"""Grade a run's stored replies. That is apart from generating them, so that a new grader costs no new replies."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from hf_copt.evaluation.data import Problem
from hf_copt.evaluation.graders.grader import GRADING_REVISION, Grader, Pair
from hf_copt.evaluation.graders.judge import judge_prompt
from hf_copt.evaluation.runs.judging import Case, Verdicts, identify_judge
from hf_copt.evaluation.runs.plan import RunPlan
from hf_copt.evaluation.runs.store import RunFolder

ROWS_AT_ONCE = 64
_AGREEMENT = "drafts_agree"

Row = dict[str, Any]


def grade(plan: RunPlan, folder: RunFolder) -> None:
    """Bring the grades and the other columns of a merged run up to date with `plan`."""
    run, settings = folder.description(), plan.settings
    grader = {"grader": settings.grader, "answer_regex": settings.answer_regex}
    judge = identify_judge(plan) if settings.grader == "judge" else None
    wanted = {**grader, "revision": GRADING_REVISION, "judge": judge, "columns": plan.problems.columns_digest}
    if run.get("graded_by") != wanted:
        if run.get("graded_by", True):
            plan.say("Grading the stored replies again, as the grader or the other columns have changed.")
        folder.note(graded_by=None)
        verdicts = Verdicts(plan, folder) if judge else None
        folder.rewrite(lambda rows: _graded(plan, rows, verdicts))
        trusted = {"judge_passed_test": verdicts.passes_controls()} if verdicts else {}
        folder.note(graded_by=wanted, settings=run["settings"] | grader, **trusted)
    if run.get("cautions", []) != plan.cautions:
        folder.note(cautions=plan.cautions)


def _graded(plan: RunPlan, rows: Iterator[Row], verdicts: Verdicts | None) -> Iterator[Row]:
    paired = zip(plan.problems, rows, strict=True)
    while chunk := list(islice(paired, ROWS_AT_ONCE)):
        if plan.grader is not None:
            _grade_rows(plan.grader, chunk, verdicts, "agreement" in plan.settings.methods)
        yield from (row | {"columns": problem.columns} for problem, row in chunk)


def _grade_rows(
    grader: Grader, chunk: Sequence[tuple[Problem, Row]], verdicts: Verdicts | None, with_agreement: bool
) -> None:
    undecided: list[tuple[Row, str, Case]] = []
    for problem, row in chunk:
        pairs = _pairs(problem, row)
        found = {pair: _verdict(grader, pair, problem) for pair in dict.fromkeys(pairs.values())}
        row[_AGREEMENT] = False if with_agreement else None
        for key, pair in pairs.items():
            if isinstance(verdict := found[pair], Pair):
                undecided.append((row, key, Case(problem.place, judge_prompt(problem.question, verdict))))
            else:
                _record(row, key, verdict)
    if verdicts is not None:
        for (row, key, _), same in zip(undecided, verdicts.of([case for *_, case in undecided]), strict=True):
            _record(row, key, same)


def _pairs(problem: Problem, row: Row) -> dict[str, Pair]:
    """What to compare for each attempt, and for the two drafts' agreement."""
    attempts, choices = row["attempts"], tuple(problem.choices)
    standard = attempts["always"]["text"] if problem.answer is None else problem.answer
    pairs = {key: Pair(each["text"], standard, problem.answer is not None, choices) for key, each in attempts.items()}
    if (second := attempts.get("second draft")) and second["completed"]:
        pairs[_AGREEMENT] = Pair(second["text"], attempts["draft"]["text"], False, choices)
    return pairs


def _verdict(grader: Grader, pair: Pair, problem: Problem) -> bool | Pair | None:
    try:
        return grader.verdict(pair)
    except Exception as error:  # It may be any function of the user's.
        raise ValueError(
            f"{problem.place}: the grader failed with {error!r}. The replies are kept: mend it, and repeat the command."
        ) from error


def _record(row: Row, key: str, verdict: bool | None) -> None:
    if key == _AGREEMENT:
        row[key] = verdict is True
        return
    attempt = row["attempts"][key]
    # Without answers, always thinking is the standard, and is right even if it says nothing.
    is_standard = row["answer"] is None and attempt["text"] == row["attempts"]["always"]["text"]
    attempt.update(correct=is_standard or verdict is True, unreadable=verdict is None)
