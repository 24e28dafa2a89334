"""The figures of docs/results.md follow from its recordings and today's "fast", and its script runs."""

import gzip
import importlib.util
import json
import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from testbed import MODELS, ROOT, sums

import hf_copt
from hf_copt.core.config import DEFAULTS
from hf_copt.core.presets import CAREFUL_TAU_A
from hf_copt.core.rows.draft import OWN_RESULT
from hf_copt.core.rows.questions import CONFIRM_THRESHOLD
from hf_copt.core.short_result import short_result
from hf_copt.evaluation.measures.statistics import auc, paired_difference

FOLDER = ROOT / "docs" / "results"
RECORDS = [json.loads(line) for line in gzip.decompress((FOLDER / "recordings.jsonl.gz").read_bytes()).splitlines()]


def whole(reply):
    """Whether it is right, its tokens, and the steps that it is waited for."""
    return reply["right"], reply["tokens"], reply["tokens"]


def gated(record, tau_a=CAREFUL_TAU_A, confirm=CONFIRM_THRESHOLD, gate="mixed"):
    """Likewise. A draft that was recorded unfinished has no score, and counts as rejected at the cap."""
    draft, thinking = record["draft"], record["thinking"]
    if draft["scores"].get(gate, math.inf) <= tau_a:
        return whole(draft)
    length, result = draft["tokens"] if draft["scores"] else DEFAULTS["draft_max_new_tokens"], draft["result"]
    if (
        draft["scores"]
        and result
        and result == short_result(draft["text"])
        and draft["result_probability"] >= OWN_RESULT
    ):
        for at, probability in thinking["confirmations"]:
            if at > length and probability >= confirm:
                return draft["right"], length + at, at
    return thinking["right"], length + thinking["tokens"], max(length, thinking["tokens"])


def columns(method, task=None):
    return np.array([method(record) for record in RECORDS if task in (None, record["task"])], float).T


METHODS = {
    "Always think": lambda record: whole(record["thinking"]),
    "Thinking off": lambda record: whole(record["off"]),
    '`preset="fast"`': gated,
}


def table_rows():
    for task in (None, "GSM8K", "StrategyQA", "CRUXEval"):
        for name, method in METHODS.items():
            right, tokens, steps = columns(method, task)
            costs = f"{tokens.mean():,.0f} | {steps.mean():,.0f} | {np.percentile(steps, 95):,.0f}"
            yield f"| {task or 'All'} | {name} | {right.sum():.0f} of {len(right)} | {costs} |"
    always = columns(METHODS["Always think"])[0] == 1
    points = paired_difference(columns(gated)[0] == 1, always)
    points = {name: 100 * share for name, share in points.items()}
    yield "{value:+.1f} points, with a 95% interval from {low:+.1f} to {high:+.1f}".format(**points)
    others = [("mixed", tau_a, confirm) for tau_a in (0.1, 0.15, 0.2, 0.3) for confirm in (math.inf, 0.8)]
    others.remove(("mixed", CAREFUL_TAU_A, CONFIRM_THRESHOLD))  # "fast" itself
    for gate, tau_a, confirm in [*others, ("logprob", 0.15, 0.8), ("logprob", 0.25, 0.8)]:
        right, tokens, steps = columns(lambda record: gated(record, tau_a, confirm, gate))  # noqa: B023
        figures = f"{right.sum():.0f} | {(always & (right == 0)).sum()} | {tokens.mean():,.0f} | {steps.mean():,.0f}"
        yield f"| `{gate}` | {tau_a} | {'off' if confirm > 1 else confirm} | {figures} |"
    for gate in ("mixed", "self_check", "entropy", "logprob", "kappa"):
        cells = []
        for needed in ("mixed", "kappa"):
            drafts = [record["draft"] for record in RECORDS if {gate, needed} <= record["draft"]["scores"].keys()]
            area = auc(
                np.array([each["scores"][gate] for each in drafts]), ~np.array([each["right"] for each in drafts])
            )
            cells.append("" if gate == "kappa" != needed else "{value:.2f} [{low:.2f}, {high:.2f}]".format(**area))
        yield f"| `{gate}` | {cells[0] or 'not scored'} | {cells[1]} |"


def test_the_tables_follow_from_the_recordings():
    page = (ROOT / "docs" / "results.md").read_text()
    assert [row for row in table_rows() if row not in page] == []


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_script_runs_five_tasks_and_resumes(tmp_path, monkeypatch, capsys):
    spec = importlib.util.spec_from_file_location("results", ROOT / "scripts" / "results.py")
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    monkeypatch.setattr(script, "PROMPTS", 2)
    script.SETTINGS |= {"max_new_tokens": 50, "thinking_budgets": [4], "progress": False}
    checkers = SimpleNamespace(
        InputExample=SimpleNamespace,
        test_instruction_following_strict=lambda example, reply: SimpleNamespace(follow_all_instructions=example.key),
    )
    monkeypatch.setitem(sys.modules, "lm_eval.tasks.ifeval.utils", checkers)  # the real ones download a file
    ((question, total),) = sums(1)
    choices = [{"label": "1", "text": "3"}, {"label": "2", "text": "4"}]
    rows = {
        "GSM8K": {"question": question, "answer": f"So\n#### {total}"},
        "StrategyQA": {"question": question, "answer": False},
        "CRUXEval": {"code": "def f(x): return x", "input": "1", "output": "1"},
        "ARC-Challenge": {"question": {"stem": question, "choices": choices}, "answerKey": "2"},
        "IFEval": {"key": 1, "prompt": question, "instruction_id_list": [], "kwargs": []},
    }
    for task, (name, first, *_) in script.TASKS.items():
        (tmp_path / name).write_text("\n" * first + f"{json.dumps(rows[task])}\n" * 2)
    assert [script.prepare(tmp_path, task)[0]["answer"] for task in rows][:4] == [str(total), "No", "1", "B"]
    with pytest.raises(SystemExit, match="no finished run of GSM8K"):
        script.report(tmp_path / "runs")
    script.run(str(MODELS / "qwen3"), tmp_path, tmp_path / "runs")
    monkeypatch.delattr(hf_copt.engine.replies, "Call")  # nothing more may be generated
    script.run(str(MODELS / "qwen3"), tmp_path, tmp_path / "runs")
    script.report(tmp_path / "runs")
    printed = capsys.readouterr().out
    assert "| IFEval | Always think | 2 of 2 |" in printed and "| Over all 10 |" in printed
    assert printed.count("| yes |") + printed.count("| no |") == 6
