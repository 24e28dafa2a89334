"""A used folder never reports another model's or another grader's results."""

import copy
import json
import shutil
from dataclasses import replace

import pytest
import torch
from evaluations import OPTIONS, ROWS, evaluate, results
from testbed import MODELS, load

import hf_copt
from hf_copt.backends.on_transformers import TransformersBackend
from hf_copt.evaluation.runs.store import RunFolder

SMALL = OPTIONS | {"methods": ["agreement"], "limit": 4}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    out = tmp_path_factory.mktemp("used")
    evaluate(out, **SMALL)
    return out


@pytest.fixture
def used(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def nudge(model, tokenizer):
    weight = model.model.layers[0].mlp.up_proj.weight.data
    weight[3, 5] = torch.nextafter(weight[3, 5], torch.tensor(9.0))


def add_lora(model, tokenizer):
    peft = pytest.importorskip("peft")
    peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))


CHANGES = {
    "weights": nudge,
    "adapters": add_lora,
    "generation config": lambda model, _: setattr(model.generation_config, "repetition_penalty", 1.3),
    "tokenizer": lambda _, tokenizer: setattr(tokenizer, "chat_template", tokenizer.chat_template + " "),
}


@pytest.mark.parametrize("part", CHANGES)
def test_a_model_that_changed_in_memory_is_refused(used, calls, part):
    model, tokenizer = copy.deepcopy(load("qwen3"))
    hf_copt.evaluate(model, ROWS, used, tokenizer=tokenizer, **SMALL)
    CHANGES[part](model, tokenizer)
    with pytest.raises(ValueError, match=f"the model's {part} changed"):
        hf_copt.evaluate(model, ROWS, used, tokenizer=tokenizer, **SMALL)
    assert calls == []


def test_a_model_by_name_is_loaded_only_if_its_files_were_touched(tmp_path, monkeypatch):
    folder, opened, original = shutil.copytree(MODELS / "qwen3", tmp_path / "model"), [], TransformersBackend.open
    monkeypatch.setattr(TransformersBackend, "open", lambda *args: opened.append(1) or original(*args))

    def loads():
        opened.clear()
        hf_copt.evaluate(folder, ROWS[:1], tmp_path / "run", **SMALL)
        return len(opened)

    assert (loads(), loads()) == (1, 0)
    (folder / "README.md").write_text("Mine")
    assert (loads(), loads()) == (1, 0)
    (path := folder / "generation_config.json").write_text(
        json.dumps(json.loads(path.read_text()) | {"do_sample": True})
    )
    with pytest.raises(ValueError, match="generation config changed"):
        loads()


def test_another_grader_grades_the_stored_replies_again(used, calls):
    before = results(used)
    for verdict in (False, True):
        summary = evaluate(used, **SMALL | {"grader": lambda reply, answer, verdict=verdict: verdict})
        assert {entry["accuracy"]["value"] for entry in summary["methods"]} == {verdict}
        assert {row["drafts_agree"] for row in results(used)} == {verdict}
    evaluate(used, **SMALL)
    assert (calls, results(used)) == ([], before)


def test_a_grader_that_fails_names_the_row_and_costs_no_reply(used, calls):
    with pytest.raises(ValueError, match=r"row 1: the grader failed with ZeroDivisionError"):
        evaluate(used, **SMALL | {"grader": lambda reply, answer: 1 / 0})
    with pytest.raises(ValueError, match="not graded yet"):
        hf_copt.calibrate(run=used, out=used / "c.json", max_risk=0.9)
    assert evaluate(used, **SMALL)["methods"][0]["accuracy"]["value"] > 0
    assert calls == []


def test_a_run_of_format_1_is_summarised_and_stays_in_its_format(tmp_path, calls):
    folder = shutil.copytree(MODELS.parent / "evaluation" / "format_1", tmp_path / "run")
    stored = json.loads((folder / "summary.json").read_text())
    calibration = hf_copt.calibrate(run=folder, out=tmp_path / "c.json", max_risk=0.9, gate="kappa")
    assert calibration["calibrated_for"] == {"model": "qwen3", "sampling": {"do_sample": False}}
    summary = evaluate(folder, rows=ROWS[:3], methods=["never", "logprob"])
    for old, new in zip(stored["methods"], summary["methods"], strict=True):
        assert old == {key: new[key] for key in old}
        assert new["reply_seconds"] is None
    assert calls == []
    assert {row["format_version"] for row in (*results(folder), json.loads((folder / "run.json").read_text()))} == {1}


def test_a_gate_function_resumes_under_the_name_that_format_2_stored(used):
    settings = RunFolder(used).settings()
    old, now, other = (replace(settings, gate_function=name) for name in ("f@1", "f@1+2", "f@1+3"))
    assert now.differences(old) == now.differences(now) == []
    assert now.differences(other) == ["gate_function was 'f@1+3' and is now 'f@1+2'"]
