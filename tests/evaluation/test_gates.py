"""Gates in `evaluate` and `calibrate`."""

import math

import numpy as np
import pytest
from evaluations import OPTIONS, QUESTIONS, ROWS, copt, evaluate, results, table_of
from testbed import load, run

import hf_copt
from hf_copt.core.gates import GATES

# The test bed's few words have no Yes and No.
CHECK = {"self_check_text": "sum a 1 b 2", "self_check_answers": ["3", "4"]}


def large_total(draft):
    return int(draft.text.split()[-1].rstrip(".")) / 40


def assert_equals_a_real_run(table, gate, /, **options):
    tau_a = float(np.mean(np.unique(table.scores[gate])[2:4]))
    traces = run("qwen3", QUESTIONS, **{"gate": gate, "tau_a": tau_a} | options).traces
    outcomes = copt(table, gate=gate, tau_a=tau_a)
    assert 0 < outcomes.accepted.sum() < len(traces)
    assert list(outcomes.accepted) == [trace.accepted for trace in traces]
    assert list(outcomes.tokens) == [trace.total_tokens + trace.side_tokens for trace in traces]
    assert list(outcomes.correct) == [
        t.answer.endswith(f" {row['answer']}.") for row, t in zip(ROWS, traces, strict=True)
    ]


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    out = tmp_path_factory.mktemp("gates")
    return out, evaluate(out, gate="mixed", methods=["logprob"], gates=list(GATES), batch_size=8, **CHECK)


@pytest.mark.parametrize("gate", GATES)
def test_combined_results_equal_real_runs_for_every_gate(scored, gate):
    asks = "self_check" in GATES[gate].needs
    assert_equals_a_real_run(table_of(scored[0]), gate, show_draft="never", **(CHECK if asks else {}))


def test_a_draft_that_is_never_shown_is_thought_about_once(tmp_path, calls):
    evaluate(tmp_path, show_draft="never", methods=[], tau_r=[0, 1], batch_size=8)
    assert [(len(traces), sum(bool(trace.thinking) for trace in traces)) for traces in calls.traces] == [(8, 0), (8, 8)]


def test_a_function_is_the_gate_of_a_run_and_of_its_calibration(tmp_path):
    model, tokenizer = load("qwen3")
    options = OPTIONS | {"tokenizer": tokenizer, "gate": large_total, "run": tmp_path / "run", "max_risk": 0.9}
    calibration = hf_copt.calibrate(model, ROWS, tmp_path / "c.json", **options)
    assert_equals_a_real_run(table_of(tmp_path / "run"), "function", gate=large_total)
    assert hf_copt.CoptConfig(preset=tmp_path / "c.json", gate=large_total).tau_a == float(calibration["tau_a"])
    with pytest.raises(ValueError, match="Pass that function too"):
        hf_copt.CoptConfig(preset=tmp_path / "c.json")
    with pytest.raises(ValueError, match="gate_function was"):
        hf_copt.calibrate(model, ROWS, tmp_path / "c.json", **options | {"gate": lambda draft: 0})


def test_drafts_alone_compare_the_gates_as_a_whole_run_does(scored, tmp_path):
    summary = evaluate(tmp_path, gate="mixed", gates=list(GATES), drafts_only=True, tau_r=None, batch_size=8, **CHECK)
    assert summary["gates"] == scored[1]["gates"]
    assert not any(attempt["trace"]["thinking"] for row in results(tmp_path) for attempt in [row["attempts"]["copt"]])
    with pytest.raises(ValueError, match="Nothing thought"):
        hf_copt.calibrate(run=tmp_path, out=tmp_path / "c.json")


def test_a_score_that_is_not_a_number_rejects_its_draft_and_names_it(tmp_path):
    summary = evaluate(tmp_path, gate=lambda draft: math.nan if draft.row % 4 == 1 else 0.0, methods=[], tau_a=1.0)
    assert [entry["accepted"] for entry in summary["methods"] if entry["method"] == "copt"] == [0.75]
    assert any("(prompts 2, 6) had a function score that is not a number" in note for note in summary["notes"])
