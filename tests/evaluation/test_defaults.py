"""What a default run pays for, how its slots are refilled, and that a used folder keeps its own choices."""

import json
import shutil

import pytest
from evaluations import ROWS, evaluate, results
from record_release import ROWS as RELEASED_ROWS
from record_release import RUNS, SETTINGS
from testbed import MODELS, ROOT

import hf_copt
from hf_copt.evaluation.runs import runner

CHEAP = {"rows": ROWS[:2], "gate": "logprob", "tau_r": None}


def test_a_second_draft_and_a_replay_are_paid_for_only_when_asked_for_and_then_kept(tmp_path, calls):
    evaluate(tmp_path / "default", **CHEAP)
    (default, _), made = results(tmp_path / "default"), len(calls)
    assert "second draft" not in default["attempts"]
    assert "entropy" in default["scores"] and "kappa" not in default["scores"]
    methods = ["never", "budget", "agreement", "logprob"]
    asked = evaluate(tmp_path / "asked", **CHEAP, methods=methods, gates=["kappa"])
    row, _ = results(tmp_path / "asked")
    assert "second draft" in row["attempts"] and "kappa" in row["scores"]
    assert len(calls) == 2 * made + 1
    assert evaluate(tmp_path / "asked", **CHEAP)["settings"] == asked["settings"]
    with pytest.raises(ValueError, match=r"gates was \['kappa'\]"):
        evaluate(tmp_path / "asked", **CHEAP, gates=["entropy"])


@pytest.mark.parametrize("suffix", ["", "_fast"])
def test_a_run_that_a_release_left_half_finished_goes_on_with_its_own_methods_and_gates(tmp_path, suffix):
    stored = ROOT / "tests" / "released" / "b86db38" / f"run{suffix}"
    shutil.copy(stored / "run.json", tmp_path)
    lines = (stored / "results.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "results.part0.jsonl").write_text(lines[0] + lines[1] + lines[2][:50])
    hf_copt.evaluate(MODELS / "qwen3", RELEASED_ROWS, tmp_path, **SETTINGS, **RUNS[suffix])
    for got, want in zip(results(tmp_path), results(stored), strict=True):
        assert (got["scores"], got["attempts"].keys()) == (want["scores"], want["attempts"].keys())
        assert got["attempts"]["always"]["text"] == want["attempts"]["always"]["text"]
    kept = json.loads((tmp_path / "results.jsonl").read_text().splitlines()[0])
    assert kept["attempts"]["draft"]["seconds"] == json.loads(lines[0])["attempts"]["draft"]["seconds"]


@pytest.mark.parametrize(("slots", "groups"), [(1, [1] * 5), (2, [3, 2]), (3, [5])])
def test_a_group_holds_more_prompts_than_there_are_slots(tmp_path, calls, slots, groups):
    assert runner.ROUNDS["cpu"] == 2
    evaluate(tmp_path, rows=ROWS[:5], drafts_only=True, tau_r=None, batch_size=slots)
    assert (calls, {options["max_running_rows"] for options in calls.options}) == (groups, {slots})
