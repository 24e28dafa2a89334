"""What a reader must know before trusting a run's figures."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hf_copt.evaluation.measures.outcomes import Drafts, Table
from hf_copt.evaluation.measures.statistics import Flags
from hf_copt.evaluation.runs.finished import has_old_grades

MANY_UNREADABLE = 0.05
TOO_MANY_UNREADABLE = 0.25
NAMED_ROWS = 3


def notes(drafts: Drafts, run: Mapping[str, Any]) -> list[str]:
    """The remarks on `run`, which is the contents of run.json."""
    settings, found = run["settings"], list(run.get("cautions", ()))
    if settings["standard"] == "thinking":
        found.append("There are no answers, so accuracy is agreement with the answer of always thinking.")
    if settings["standard"] != "none":
        found += grading_warnings(drafts, run) + _grading_notes(drafts, run)
    if drafts.policy.draft:
        found += _draft_notes(drafts)
    if isinstance(drafts, Table) and (endings := int((~drafts.always.completed | drafts.thinking_cut).sum())):
        found.append(f"A limit cut always thinking's thought or answer on {endings} prompts. Raise --max-new-tokens.")
    return found


def grading_warnings(drafts: Drafts, run: Mapping[str, Any]) -> list[str]:
    """Signs that the grades are wrong, which must not wait for someone to read the notes."""
    replies = {"drafts": drafts.draft.unreadable & drafts.draft.completed}
    if isinstance(drafts, Table):
        replies["replies after thinking"] = drafts.always.unreadable
    many = [
        f"{rows.sum()} of the {what} ({_named(rows)})"
        for what, rows in replies.items()
        if rows.mean() > MANY_UNREADABLE
    ]
    found, no_judge = [], run.get("judge_passed_test") is False
    if many:
        effect = "count as wrong" if run["settings"]["standard"] == "answers" else "agree with no other reply"
        found.append(
            f"The grader could read no answer from {' and '.join(many)}. They {effect}. Read some: the task "
            f"may need {'' if no_judge else '--grader judge, '}--answer-regex, or an --instruction on how to answer."
        )
    if no_judge and (many or run["settings"]["grader"] == "judge"):
        found.append("The judge failed a simple test, so do not trust these grades. Name a stronger --judge-model.")
    return found


def grading_fault(table: Table, run: Mapping[str, Any]) -> str | None:
    """Why nothing can be concluded from these grades, if so. With a broken grader, every method looks as good."""
    relies_on_judge = (table.draft.unreadable & table.draft.completed).mean() > TOO_MANY_UNREADABLE
    if run.get("judge_passed_test") is False and (relies_on_judge or run["settings"]["grader"] == "judge"):
        return "The judge failed a simple test. Name a stronger --judge-model."
    if (unread := table.always.unreadable & table.always.completed).mean() > TOO_MANY_UNREADABLE:
        return (
            f"The grader could read no answer from {unread.sum()} of the replies after thinking. Use --grader judge, "
            "--answer-regex, or an --instruction on how to answer."
        )
    if not table.always.correct.any():
        return "No answer after thinking was graded correct. Check the answers' column, --grader and --max-new-tokens."
    return None


def _grading_notes(drafts: Drafts, run: Mapping[str, Any]) -> list[str]:
    found = []
    if has_old_grades(run):
        found.append("An earlier release graded these replies. To grade them again, repeat the run's command.")
    if judge := (run.get("graded_by") or {}).get("judge"):
        found.append(f"These figures are model-graded, by {judge['model']}. Read some examples to check its verdicts.")
    thought = not isinstance(drafts, Table) or drafts.always.correct.any()
    if not thought or (drafts.policy.draft and not drafts.draft.correct.any()):
        found.append(
            f"No {'draft' if thought else 'answer after thinking'} was graded correct. Read some replies: the task "
            "may need another --grader, or --answer-regex."
        )
    return found


def _draft_notes(drafts: Drafts) -> list[str]:
    gated, stands = drafts.gated(drafts.gate), drafts.stands(drafts.gate)
    counted = {
        "stood at every tau_a for want of room to think. Raise --max-new-tokens.": drafts.no_room,
        "had one token, hence no score, and stood at every tau_a.": stands & ~drafts.no_room,
        "never ended, or were blank, and were rejected at every tau_a.": ~gated & ~stands,
    }
    for gate, scores in drafts.scores.items():
        what = f"had a {gate} score that is not a number, which rejects them. The model may overflow in this dtype."
        counted[what] = drafts.gated(gate) & np.isnan(scores)
    return [f"{rows.sum()} of the drafts ({_named(rows)}) {what}" for what, rows in counted.items() if rows.any()]


def _named(rows: Flags) -> str:
    """The first of these prompts, counted from 1 as in the report."""
    numbers = [str(at + 1) for at in np.flatnonzero(rows)[: NAMED_ROWS + 1]]
    shown = [*numbers[:NAMED_ROWS], "..."] if len(numbers) > NAMED_ROWS else numbers
    return f"prompt{'s' * (len(numbers) > 1)} {', '.join(shown)}"
