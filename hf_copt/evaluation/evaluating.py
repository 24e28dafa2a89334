"""`evaluate`: CopT beside its rivals on the same prompts."""

import json
import os
from collections.abc import Sequence
from typing import Any

from hf_copt.common.prompting import ModelSource
from hf_copt.evaluation.data.records import Data
from hf_copt.evaluation.measures.groups import find_groups
from hf_copt.evaluation.reports.report import write_results
from hf_copt.evaluation.runs.finished import finished, refuse_changes
from hf_copt.evaluation.runs.plan import prepare
from hf_copt.evaluation.runs.runner import complete
from hf_copt.evaluation.runs.settings import thresholds
from hf_copt.evaluation.runs.store import SUMMARY_FILE, RunFolder


def evaluate(
    model: ModelSource | None,
    data: Data | None,
    out: str | os.PathLike[str],
    *,
    tau_a: float | Sequence[float] | None = None,
    group_by: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Compare never thinking, always thinking, a thinking budget, CopT and its other gates, and return the summary.

    The same call resumes an unfinished run. On a finished one it generates nothing, and only summarises again; with
    another grader, it first grades the stored replies again. With `None` for both `model` and `data`, it summarises
    the finished run in `out`.

    Args:
        model: A Hub name, a folder or a loaded model.
        data: A file, a Hub data set's name, or rows: questions, or mappings of columns.
        out: The run's folder. It receives results.jsonl, summary.json, report.html and plot.svg, which shows accuracy
            against waiting.
        tau_a: The thresholds to report, at no extra cost. By default, several across the drafts' scores.
        group_by: A column of the data. The summary then has the table for each of its values.
        options: The flags of `hf-copt eval` by their Python names (docs/evaluation.md), `tokenizer`, and any
            argument of `generate` that JSON can hold. `grader` may be a function of `(reply, answer)`.
    """
    sweep, folder = thresholds("tau_a", tau_a), RunFolder(out)
    if model is None and data is None and folder.exists():
        refuse_changes(options, "a finished run")
        _check_sweep(sweep, folder.settings().drafts_only)
        with finished(folder):
            write_results(folder, sweep, None, find_groups(group_by, (row.get("columns", {}) for row in folder.rows())))
    elif model is None or data is None:
        raise ValueError("Give both --model and --data, or only --out with the folder of a finished run.")
    else:
        _check_sweep(sweep, options.get("drafts_only", False))
        plan = prepare(model, data, folder, graded=True, **options)
        groups = find_groups(group_by, (problem.columns for problem in plan.problems))
        complete(plan, folder, lambda: write_results(folder, sweep, plan.tau_a, groups))
    return dict(json.loads((folder.path / SUMMARY_FILE).read_bytes()))


def _check_sweep(sweep: Sequence[float], drafts_only: bool) -> None:
    if sweep and drafts_only:
        raise ValueError("--tau-a needs thinking to compare with. Leave it out, or leave out --drafts-only.")
