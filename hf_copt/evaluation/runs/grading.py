"""Grade a run's stored replies. That is apart from generating them, so that a new grader costs no new replies."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from hf_copt.evaluation.data import Problem
from hf_copt.evaluation.data.cells import as_json
from hf_copt.evaluation.graders.grader import GRADING_REVISION, Grader, Pair
from hf_copt.evaluation.graders.judge import judge_prompt
from hf_copt.evaluation.runs.judging import Case, Verdicts, identify_judge
from hf_copt.evaluation.runs.plan import RunPlan
from hf_copt.evaluation.runs.store import RunFolder

ROWS_AT_ONCE = 64
_AGREEMENT = "drafts_agree"

Row = dict[str, Any]


def grade(plan: RunPlan, folder: RunFolder) -> None:
    """Bring the grades and the other columns of a merged run up to date with `plan`.

    A function may read anything, so nothing can show that its grades still hold: it grades each time.
    """
    run, settings = folder.description(), plan.settings
    grader = {"grader": settings.grader, "answer_regex": settings.answer_regex}
    guessed = plan.grader is not None and plan.grader.guessed
    wanted: dict[str, Any] = {**grader, "revision": GRADING_REVISION, "guessed": guessed}
    wanted["columns"] = plan.problems.columns_digest
    before = run.get("graded_by") or {}
    is_function = plan.grader is not None and plan.grader.function is not None
    changed = before != wanted | {"judge": before.get("judge") and identify_judge(plan)}
    if changed or is_function or run.get("judge_passed_test") is False:
        if before and changed:
            plan.say("Grading the stored replies again, as the grader or the other columns have changed.")
        folder.note(graded_by=None)
        verdicts = Verdicts(plan, folder)
        folder.rewrite(lambda rows: _graded(plan, rows, verdicts))
        wanted["judge"] = identify_judge(plan) if verdicts.trusted or settings.grader == "judge" else None
        folder.note(graded_by=wanted, settings=run["settings"] | grader, judge_passed_test=verdicts.trusted)
    if run.get("cautions", []) != plan.cautions:
        folder.note(cautions=plan.cautions)


def _graded(plan: RunPlan, rows: Iterator[Row], verdicts: Verdicts) -> Iterator[Row]:
    paired = zip(plan.problems, rows, strict=True)
    while chunk := list(islice(paired, ROWS_AT_ONCE)):
        if plan.grader is not None:
            _grade_rows(plan, plan.grader, chunk, verdicts)
        yield from (row | {"columns": problem.columns} for problem, row in chunk)


def _grade_rows(plan: RunPlan, grader: Grader, chunk: Sequence[tuple[Problem, Row]], verdicts: Verdicts) -> None:
    undecided: list[tuple[Row, str, Case]] = []
    for problem, row in chunk:
        row[_AGREEMENT] = False if "agreement" in plan.settings.methods else None
        found: dict[Pair, bool | Pair | None] = {}
        for key, pair in _pairs(plan, grader, problem, row).items():
            if pair not in found:
                found[pair] = _best_verdict(grader, pair, problem)
            if isinstance(verdict := found[pair], Pair):
                undecided.append((row, key, Case(problem.place, judge_prompt(problem.question, verdict))))
            else:
                _record(plan, row, key, verdict)
    for (row, key, _), same in zip(undecided, verdicts.of([case for *_, case in undecided]), strict=True):
        _record(plan, row, key, same)


def _pairs(plan: RunPlan, grader: Grader, problem: Problem, row: Row) -> dict[str, Pair]:
    """What to compare for each attempt, and for the two drafts' agreement."""
    attempts, is_answer = row["attempts"], plan.settings.standard == "answers"
    texts = {key: each["text"] for key, each in attempts.items()}
    if grader.function is not None:
        texts = {key: _indented(plan, text, attempts, key) for key, text in texts.items()}
    standard = problem.answer or "" if is_answer else texts["always"]
    common = Pair("", standard, is_answer, tuple(problem.choices), problem.question, as_json(problem.row))
    pairs = {key: replace(common, reply=texts[key], cut_short=not each["completed"]) for key, each in attempts.items()}
    if (second := attempts.get("second draft")) and second["completed"]:
        pairs[_AGREEMENT] = replace(common, reply=texts["second draft"], expected=texts["draft"], is_answer=False)
    return pairs


def _indented(plan: RunPlan, text: str, attempts: Mapping[str, Row], key: str) -> str:
    """`text` with the indentation of its first line, which only the reply's tokens still have."""
    own = attempts[key].get("trace")
    # A draft has no trace of its own. It opens that of CopT.
    trace = own or next((each["trace"] for name, each in attempts.items() if name.startswith("copt")), None)
    if not (text and trace):
        return text
    raw = plan.model.decode(trace["raw_ids"] if own else trace["raw_ids"][: trace["draft_steps"]])
    before = raw.rpartition(text)[0]
    indentation = before[len(before.rstrip(" \t")) :]
    return text if indentation == " " else indentation + text  # One space only parts a word from a marker.


def _best_verdict(grader: Grader, pair: Pair, problem: Problem) -> bool | Pair | None:
    """A reply is right if it gives any accepted answer. The judge is shown all that are in doubt at once."""
    if grader.reads_row and not pair.is_answer:  # It checks a reply against its row, and cannot compare two.
        return pair.reply == pair.expected
    answers = [pair.expected, *(problem.other_answers if pair.is_answer else ())]
    found = [_verdict(grader, replace(pair, expected=answer), problem) for answer in answers]
    if True in found:
        return True
    if doubts := [each for each in found if isinstance(each, Pair)]:
        return replace(doubts[0], expected=" or ".join(each.expected for each in doubts))
    return None if None in found else False


def _verdict(grader: Grader, pair: Pair, problem: Problem) -> bool | Pair | None:
    try:
        return grader.verdict(pair)
    except Exception as error:  # It may be any function of the user's.
        raise ValueError(
            f"{problem.place}: the grader failed with {error!r}. The replies are kept: mend it, and repeat the command."
        ) from error


def _record(plan: RunPlan, row: Row, key: str, verdict: bool | None) -> None:
    if key == _AGREEMENT:
        row[key] = verdict is True
        return
    attempt = row["attempts"][key]
    # Without answers, always thinking is the standard, and is right even if it says nothing.
    is_standard = plan.settings.standard == "thinking" and attempt["text"] == row["attempts"]["always"]["text"]
    attempt.update(correct=is_standard or verdict is True, unreadable=verdict is None)
