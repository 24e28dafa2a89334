"""Write a finished run's summary, plot and HTML report."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from hf_copt.common.terminal import printable
from hf_copt.core.config import DEFAULTS
from hf_copt.evaluation.reporting import wording
from hf_copt.evaluation.reporting.conclusion import conclude, conclude_drafts
from hf_copt.evaluation.reporting.groups import Groups
from hf_copt.evaluation.reporting.notes import grading_warnings
from hf_copt.evaluation.reporting.outcomes import Drafts, Table
from hf_copt.evaluation.reporting.plots import accuracy_plot, score_plot
from hf_copt.evaluation.reporting.summary import default_sweep, summarise, summarise_drafts
from hf_copt.evaluation.running.attempts import copt_key
from hf_copt.evaluation.running.settings import Settings
from hf_copt.evaluation.running.store import PLOT_FILE, REPORT_FILE, SUMMARY_FILE, RunFolder, write_json, write_text

EXAMPLES_PER_GROUP = 50
EXAMPLE_CHARACTERS = 4000
GROUPS = {
    "overturned": "Draft wrong, thinking right",
    "spoilt": "Draft right, thinking wrong",
    "right": "Both right",
    "wrong": "Both wrong",
}
DRAFT_GROUPS = {"right": "Draft right", "wrong": "Draft wrong"}


def write_results(folder: RunFolder, tau_a: Sequence[float], configured: float | None, groups: Groups) -> None:
    """Summarise a merged run at each `tau_a`; with none, across the scores and at the `configured` one."""
    run, settings, plot = folder.description(), folder.settings(), None
    if settings.drafts_only:
        table = Drafts(folder.rows(), settings)
        summary = summarise_drafts(table, run, groups)
        summary["conclusion"] = conclude_drafts(summary, folder.path)
    else:
        table = Table(folder.rows(), settings)
        if configured is None:
            configured = _threshold_in_force(run)
        matched = configured if configured in tau_a or not tau_a else tau_a[0]
        summary = summarise(table, run, tau_a or default_sweep(table, configured), matched, groups)
        summary["conclusion"] = conclude(table, run, matched, folder.path)
        plot = accuracy_plot(summary)
        write_text(folder.path / PLOT_FILE, plot)
    write_json(folder.path / SUMMARY_FILE, summary)
    write_text(folder.path / REPORT_FILE, _page(summary, plot, table, folder))
    for warning in grading_warnings(table, run):
        warnings.warn(warning, stacklevel=2)


def _threshold_in_force(run: Mapping[str, Any]) -> float:
    # Format 1 kept only the model's own config.
    options = run.get("in_force") or run.get("model_defaults", {}).get("copt_config") or {}
    return float(DEFAULTS["tau_a"] if options.get("tau_a") is None else options["tau_a"])


def _page(summary: Mapping[str, Any], plot: str | None, table: Drafts, folder: RunFolder) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["shown"] = _shown
    environment.filters["json"] = lambda value: json.dumps(value, ensure_ascii=False)
    environment.filters["cells"] = wording.method_cells
    template = environment.from_string(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    draft = table.draft.correct
    titles, members = DRAFT_GROUPS, {"right": draft, "wrong": ~draft}
    if isinstance(table, Table):
        always, titles = table.always.correct, GROUPS
        members = dict(zip(GROUPS, (~draft & always, draft & ~always, draft & always, ~draft & ~always), strict=True))
    unread = table.draft.unreadable | (table.always.unreadable if isinstance(table, Table) else False)
    if unread.any():
        titles = titles | {"unread": "No answer read"}
        members = {group: rows & ~unread for group, rows in members.items()} | {"unread": unread}
    chosen = {int(at): group for group, rows in members.items() for at in np.flatnonzero(rows)[:EXAMPLES_PER_GROUP]}
    scores = {f"Score by the {gate} gate": values for gate, values in table.scores.items()}
    described = {key: value for key, value in summary.items() if key in ("settings", "versions", "hardware")}
    return template.render(
        summary=summary,
        wording=wording,
        plot=plot,
        score_plots=[svg for label, values in scores.items() if (svg := score_plot(values, draft, label))],
        groups=[(group, titles[group], int(rows.sum())) for group, rows in members.items()],
        examples=_examples(folder, chosen, Settings(**summary["settings"])),
        per_group=EXAMPLES_PER_GROUP,
        described=json.dumps(described, indent=2),
    )


def _examples(folder: RunFolder, chosen: Mapping[int, str], settings: Settings) -> Iterator[dict[str, Any]]:
    titles = {"draft": "Draft", copt_key(settings.tau_r[0]): "CopT, if it rejects the draft", "always": "Always think"}
    titles = {"draft": "Draft"} if settings.drafts_only else titles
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
