"""A used folder never reports another model's or another grader's results."""

import copy
import json
import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from evaluations import OPTIONS, ROWS, evaluate, results
from testbed import MODELS, load

import hf_copt
from hf_copt.backends.on_transformers import TransformersBackend
from hf_copt.evaluation.runs.fingerprint import changed_parts, files_stamp, fingerprint
from hf_copt.evaluation.runs.grading import _indented
from hf_copt.evaluation.runs.plan import prepare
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
    summary = evaluate(folder, rows=ROWS[:3], methods=["never", "logprob"])
    calibration = hf_copt.calibrate(run=folder, out=tmp_path / "c.json", max_risk=0.9, gate="kappa")
    assert calibration["calibrated_for"]["model"] == "qwen3"
    assert calibration["calibrated_for"]["sampling"] == {"do_sample": False}
    for old, new in zip(stored["methods"], summary["methods"], strict=True):
        assert old == {key: new[key] for key in old}
        assert new["reply_seconds"] is None
    assert calls == []
    assert {row["format_version"] for row in (*results(folder), json.loads((folder / "run.json").read_text()))} == {1}


@pytest.mark.parametrize("earlier_format", [False, True])
def test_a_gate_function_must_give_its_stored_scores_again(tmp_path, calls, earlier_format):
    weights = [1.0]

    def gate(draft):
        return weights[0] * (len(draft.text) + sum(draft.token_ids) - sum(draft.logprobs))

    options = {"rows": ROWS[:2], "methods": [], "gate": gate}
    evaluate(tmp_path, **options)
    folder = RunFolder(tmp_path)
    with folder.gate_file(0).open("a") as file:
        file.write('\n{"draft": {"te')  # as a kill leaves it
    if earlier_format:
        folder.gate_file(0).unlink()
        settings = folder.description()["settings"]
        folder.note(settings=settings | {"gate_function": settings["gate_function"] + "@1+2"})
    calls.clear()
    evaluate(tmp_path, **options)
    weights[0] = 2.0
    with pytest.raises(ValueError, match=r"the gate function scored the draft .* and now scores it"):
        evaluate(tmp_path, **options)
    assert calls == []


def test_a_function_grades_again_each_time_and_may_read_the_row(tmp_path, calls):
    accepted = set()

    def is_right(reply, answer, row):
        return answer == "" and row["question"] in accepted

    rows = [{"question": row["question"]} for row in ROWS[:2]]
    for right in (1, 2):
        accepted.add(rows[right - 1]["question"])
        calls.clear()
        summary = evaluate(tmp_path, rows=rows, grader=is_right, methods=[])
        assert {entry["accuracy"]["value"] for entry in summary["methods"]} == {right / 2}
    assert calls == []


def test_any_accepted_answer_is_right(tmp_path):
    rows = [row | {"answer": ["none", row["answer"]]} for row in ROWS[:2]]
    evaluate(tmp_path, rows=rows, methods=[])
    assert all(row["attempts"]["always"]["correct"] for row in results(tmp_path))


def test_a_function_gets_the_first_lines_indentation():
    plan = SimpleNamespace(model=SimpleNamespace(decode="".join))
    raw = ["</think>", "\n\n", "  a\n  b", "<think>", "a\n  b", "</think>", "\n", "\ta\n  b", "<end>"]
    attempts = {"draft": {}, "copt": {"trace": {"raw_ids": raw, "draft_steps": 3}}}
    assert [_indented(plan, "a\n  b", attempts, key) for key in attempts] == ["  a\n  b", "\ta\n  b"]


def test_an_adapters_stamp_follows_its_base_model(tmp_path):
    base, adapter = shutil.copytree(MODELS / "qwen3", tmp_path / "base"), tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    before = files_stamp(str(adapter))
    assert files_stamp(str(adapter)) == before
    os.utime(base / "model.safetensors", (0, 0))
    assert files_stamp(str(adapter)) != before


def test_offloaded_weights_are_read_from_their_files(tmp_path):
    folder = shutil.copytree(MODELS / "qwen3", tmp_path / "model")
    backend = TransformersBackend.open(folder, None, None, "cpu", "auto", False)
    backend.model.model.layers[0].to("meta")
    run = {"fingerprint": fingerprint(backend)}
    with (folder / "model.safetensors").open("ab") as file:
        file.write(b" ")
    assert changed_parts(run, backend) == ["weight files"]


def test_engine_arguments_that_may_change_a_reply_are_settings(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_copt.evaluation.runs.source.vllm_loader", lambda *args, **loading: None)
    first, faster, other = (
        prepare(MODELS / "qwen3", ROWS, RunFolder(tmp_path), backend="vllm", engine_args={"max_model_len": 512} | more)
        for more in ({}, {"tensor_parallel_size": 2, "hf_token": "secret"}, {"hf_overrides": {"rms_norm_eps": 1.0}})
    )
    assert faster.settings == first.settings
    assert "engine_args was" in other.settings.differences(first.settings)[0]
    # A run of an earlier format has no such setting. Its model is then loaded, and compared.
    assert other.settings.differences(replace(first.settings, engine_args=None)) == []
    assert other.model.stamp() != first.model.stamp()
