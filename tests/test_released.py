"""The two promises: programs written against a release keep working, and what it stored opens whole.

Each folder of tests/released was written by the commit that names it, with the test bed's qwen3 on `ROWS`.
"""

import json
import pickle
import shutil

import pytest
from surface import surface
from testbed import MODELS, ROOT, run, sums

import hf_copt

ROWS = [{"question": question, "answer": total} for question, total in sums(4, seed=3)]
SETTINGS = {"grader": "exact", "max_new_tokens": 160, "preset": "gsm8k", "device": "cpu", "progress": False}


@pytest.fixture(params=sorted((ROOT / "tests" / "released").iterdir()), ids=lambda path: path.name)
def release(request):
    return request.param


def read(path):
    return json.loads(path.read_bytes())


def holds(new, old):
    """Whether `new` has all that `old` has, format versions aside."""
    if isinstance(old, dict):
        return all(key == "format_version" or (key in new and holds(new[key], old[key])) for key in old)
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == (pytest.approx(old) if isinstance(old, float) else old)


def test_every_name_argument_and_flag_is_still_there(release):
    old, new = read(release / "surface.json"), surface()
    assert set(old["flags"]) <= set(new["flags"])
    for name, members in old["members"].items():
        assert set(members) <= set(new["members"][name]), name
    for name, parameters in old["parameters"].items():
        now = new["parameters"][name]
        positional = [parameter for parameter in parameters if parameter[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[: len(positional)] == positional, name
        assert all(parameter in now for parameter in parameters), name
        assert all(parameter in parameters or parameter[2] != "required" for parameter in now), name


def test_traces_open_whole(release):
    stored = [json.loads(line) for line in (release / "traces.jsonl").read_text().splitlines()]
    traces = [hf_copt.CoptTrace.from_dict(data) for data in stored]
    assert holds([trace.to_dict() for trace in traces], stored)
    assert [(trace.gate, trace.score) for trace in traces] == [("kappa", data["kappa_a"]) for data in stored]
    pickled = pickle.loads(bytes.fromhex((release / "pickle.hex").read_text()))
    assert pickled["trace"] == traces[0]
    assert pickled["config"].to_dict() == {"tau_a": 0.02}


def test_a_run_is_summarised_as_it_was_and_calibrates_again(release, tmp_path, monkeypatch):
    folder = shutil.copytree(release / "run", tmp_path / "run")
    monkeypatch.delattr(hf_copt.engine.strategies, "decode")  # nothing may be generated
    old, new = read(folder / "summary.json"), hf_copt.evaluate(MODELS / "qwen3", ROWS, folder, **SETTINGS)
    assert holds(new, old)
    calibration = hf_copt.calibrate(run=folder, out=tmp_path / "again.json", max_risk=0.7, gate="kappa")
    kept = ("tau_a", "tau_r", "pays", "risk", "expected")
    assert holds(calibration, {key: read(release / "calibration.json")[key] for key in kept})


@pytest.mark.filterwarnings("ignore:.*calibrat")
def test_a_calibration_still_sets_kappas_threshold(release):
    path = release / "calibration.json"
    config = hf_copt.CoptConfig(preset=path)
    # A recipe that the release built reads a config through `to_dict`, and refuses a name that it does not know.
    known = set(read(release / "surface.json")["members"]["CoptConfig"])
    assert {*config.to_dict(), *hf_copt.CoptConfig(preset="agent").to_dict()} <= known
    assert (config.gate, config.tau_a, config.tau_r) == ("kappa", read(path)["tau_a"], 0.7)
    traces = run("qwen3", [row["question"] for row in ROWS], preset=path, tau_a=None, tau_r=None).traces
    assert sum(trace.accepted for trace in traces) / len(ROWS) == read(path)["expected"]["accepted"]
