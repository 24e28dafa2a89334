"""Write a finished run's summary, plot and HTML report."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from hf_copt.common.terminal import printable
from hf_copt.evaluation.measures.groups import Groups
from hf_copt.evaluation.measures.notes import grading_warnings
from hf_copt.evaluation.measures.outcomes import Drafts, Table
from hf_copt.evaluation.measures.summary import compared, summarise
from hf_copt.evaluation.reports import wording
from hf_copt.evaluation.reports.conclusion import conclude, conclude_drafts
from hf_copt.evaluation.reports.plots import score_plot, standalone, token_plot, wait_plot
from hf_copt.evaluation.runs.policy import copt_key
from hf_copt.evaluation.runs.store import PLOT_FILE, REPORT_FILE, SUMMARY_FILE, RunFolder, write_json, write_text

EXAMPLES_PER_GROUP = 50
EXAMPLE_CHARACTERS = 4000
GROUPS = {
    "overturned": "{} wrong, thinking right",
    "spoilt": "{} right, thinking wrong",
    "right": "Both right",
    "wrong": "Both wrong",
}
DRAFT_GROUPS = {"right": "Draft right", "wrong": "Draft wrong"}


def write_results(folder: RunFolder, tau_a: Sequence[float], configured: float | None, groups: Groups) -> None:
    """Summarise a merged run at each `tau_a`; with none, across the scores and at the `configured` one."""
    run = folder.description()
    if run["settings"].get("drafts_only"):
        table = Drafts(folder.rows(), run)
        summary = summarise(table, run, [], groups)
        summary["conclusion"] = conclude_drafts(summary, folder.path)
    else:
        table = Table(folder.rows(), run)
        configured = table.policy.tau_a if configured is None else configured
        table.policy = replace(table.policy, tau_a=configured if configured in tau_a or not tau_a else tau_a[0])
        conclusion, recommended = conclude(table, run, folder.path)
        summary = summarise(table, run, compared(table, folder.settings(), tau_a) + recommended, groups)
        summary["conclusion"] = conclusion
        write_text(folder.path / PLOT_FILE, standalone(wait_plot(summary)))
    write_json(folder.path / SUMMARY_FILE, summary)
    write_text(folder.path / REPORT_FILE, _page(summary, table, folder))
    for warning in grading_warnings(table, run):
        warnings.warn(warning, stacklevel=2)


def _page(summary: Mapping[str, Any], table: Drafts, folder: RunFolder) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["shown"] = _shown
    environment.filters["json"] = lambda value: json.dumps(value, ensure_ascii=False)
    environment.filters["cells"] = wording.method_cells
    environment.filters["waits"] = wording.wait_cells
    template = environment.from_string(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    shown, first = {"draft": "Draft"}, table.draft
    titles, members, unread = DRAFT_GROUPS, {"right": first.correct, "wrong": ~first.correct}, first.unreadable
    if isinstance(table, Table):
        own = copt_key(table.policy.tau_r)
        shown |= {own: "CopT, if it rejects the draft", "always": "Always think"}
        if not table.policy.draft:
            shown, first = {own: "CopT", "always": "Always think"}, table.attempts[own]
        titles = {group: title.format(next(iter(shown.values()))) for group, title in GROUPS.items()}
        right, always, unread = first.correct, table.always.correct, first.unreadable | table.always.unreadable
        members = dict(zip(GROUPS, (~right & always, right & ~always, right & always, ~right & ~always), strict=True))
    if unread.any():
        titles = titles | {"unread": "No answer read"}
        members = {group: rows & ~unread for group, rows in members.items()} | {"unread": unread}
    chosen = {int(at): group for group, rows in members.items() for at in np.flatnonzero(rows)[:EXAMPLES_PER_GROUP]}
    scores = {f"Score by the {gate} gate": values for gate, values in table.scores.items()}
    described = {key: value for key, value in summary.items() if key in ("settings", "versions", "hardware")}
    return template.render(
        summary=summary,
        wording=wording,
        plot=summary["methods"] and token_plot(summary),
        wait_plot=summary["methods"] and wait_plot(summary),
        score_plots=[svg for label, values in scores.items() if (svg := score_plot(values, first.correct, label))],
        groups=[(group, titles[group], int(rows.sum())) for group, rows in members.items()],
        examples=_examples(folder, chosen, shown),
        per_group=EXAMPLES_PER_GROUP,
        described=json.dumps(described, indent=2),
    )


def _examples(folder: RunFolder, chosen: Mapping[int, str], titles: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    for row in folder.rows():
        if row["index"] in chosen:
            shown = [(title, row["attempts"][key]) for key, title in titles.items()]
            question = next((m["content"] for m in reversed(row["messages"]) if m["role"] == "user"), "")
            yield {"columns": {}, **row, "group": chosen[row["index"]], "shown": shown, "question": question}


def _shown(text: str) -> str:
    """Printable text, without its middle if it is long."""
    if (extra := len(text) - EXAMPLE_CHARACTERS) > 0:
        half = EXAMPLE_CHARACTERS // 2
        text = f"{text[:half]}\n[... {extra:,} more characters in results.jsonl ...]\n{text[-half:]}"
    return printable(text)
