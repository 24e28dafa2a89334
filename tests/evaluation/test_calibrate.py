"""`calibrate` on a test-bed model."""

import json
import shutil

import pytest
from testbed import MODELS, encode, load, sums

import hf_copt
from hf_copt.cli.main import main
from hf_copt.common.defaults import COSTS

OPTIONS = {"grader": "exact", "max_new_tokens": 160, "batch_size": 200, "progress": False}


def calibrate(data, out, **options):
    model, tokenizer = load("qwen3_5")
    return hf_copt.calibrate(model, data, out, tokenizer=tokenizer, **OPTIONS | options)


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    out = tmp_path_factory.mktemp("calibration") / "sums.json"
    return out, calibrate([question for question, _ in sums(400, seed=1)], out, max_risk=0.05, tau_r=0.003)


def edited_run(calibrated, tmp_path, edit):
    folder = shutil.copytree(calibrated[0].with_name("sums-run"), tmp_path / "run")
    rows = [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
    for row in rows:
        edit(row)
    (folder / "results.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def test_fresh_sums_lose_at_most_5_points_and_use_fewer_tokens(calibrated):
    path, calibration = calibrated
    assert calibration["pays"]
    assert calibration["risk"]["overturned"] <= calibration["risk"]["allowed"] == 12
    model, tokenizer = load("qwen3_5")
    questions, totals = zip(*sums(200, seed=2), strict=True)
    inputs = encode(tokenizer, questions)
    stock = model.generate(**inputs, max_new_tokens=160)[:, inputs["input_ids"].shape[1] :]
    out = model.generate(
        **inputs, custom_generate="copt", preset=path, max_new_tokens=160, return_dict_in_generate=True
    )

    def accuracy(texts):
        return sum(f"answer is {total}." in text for total, text in zip(totals, texts, strict=True)) / len(totals)

    assert accuracy(trace.answer for trace in out.traces) >= accuracy(tokenizer.batch_decode(stock)) - 0.05 > 0.9
    assert sum(trace.total_tokens for trace in out.traces) < (stock != tokenizer.pad_token_id).sum()


def test_a_run_is_reused_without_a_model(calibrated, tmp_path, capsys):
    run = calibrated[0].with_name("sums-run")
    assert main(["calibrate", "--run", str(run), "--max-risk", "0.15", "--out", str(tmp_path / "loose.json")]) == 0
    assert "fewer tokens than always thinking" in capsys.readouterr().out
    assert json.loads((tmp_path / "loose.json").read_text())["tau_a"] > calibrated[1]["tau_a"]
    with pytest.raises(ValueError, match="--seed cannot change a finished run"):
        hf_copt.calibrate(run=run, out=tmp_path / "other.json", seed=1)


def test_it_says_when_copt_does_not_pay(calibrated, tmp_path):
    run = edited_run(calibrated, tmp_path, lambda row: row["attempts"]["draft"].update(correct=False))
    calibration = hf_copt.calibrate(run=run, out=tmp_path / "out.json", max_risk=0.01)
    assert not calibration["pays"]
    assert "does not pay" in calibration["conclusion"]
    assert hf_copt.CoptConfig(preset=tmp_path / "out.json").tau_a == float(calibration["tau_a"])


def test_drafts_that_no_threshold_rejects_count_against_the_bound(calibrated, tmp_path):
    def unscore(row):
        row.update(scores={}, kappa_a=None, verdict="too_short", always_accepted=True)
        row["attempts"]["copt tau_r=0.003"] = row["attempts"]["draft"]

    with pytest.raises(ValueError, match="No tau_a keeps the risk"):
        hf_copt.calibrate(run=edited_run(calibrated, tmp_path, unscore), out=tmp_path / "out.json")
    assert not (tmp_path / "out.json").exists()


def test_the_risk_that_a_refusal_suggests_is_enough(calibrated, tmp_path):
    def leave_no_room(row):
        if row["index"] < 5:
            row.update(verdict="budget", always_accepted=True)
            row["attempts"]["draft"]["correct"] = False
            row["attempts"]["copt tau_r=0.003"] = row["attempts"]["draft"]

    run = edited_run(calibrated, tmp_path, leave_no_room)
    described = json.loads((run / "run.json").read_text())
    described["settings"]["copt"]["show_draft"] = described["in_force"]["show_draft"] = "never"  # so all gates compete
    (run / "run.json").write_text(json.dumps(described))
    with pytest.raises(ValueError, match="no room to think") as refusal:
        hf_copt.calibrate(run=run, out=tmp_path / "out.json", max_risk=0.008)
    risk = hf_copt.calibrate(run=run, out=tmp_path / "out.json", max_risk=float(str(refusal.value).split()[-1][:-1]))
    assert len(risk["risk"]["gates_tested"]) > 1 and risk["risk"]["allowed"] >= 5


@pytest.mark.parametrize(
    ("draft_seconds", "minimise", "pays", "words"),
    [
        (0.1, "tokens", True, "CopT pays here"),
        (2, "tokens", True, "saves only tokens"),
        (2, "seconds", False, "not pay"),
    ],
)
def test_it_pays_without_qualification_only_if_it_is_faster(calibrated, tmp_path, draft_seconds, minimise, pays, words):
    def retime(row):
        for key, attempt in row["attempts"].items():
            attempt["seconds"] = {"draft": draft_seconds, "always": 1}.get(key, draft_seconds + 1)

    run = edited_run(calibrated, tmp_path, retime)
    calibration = hf_copt.calibrate(run=run, out=tmp_path / "out.json", max_risk=0.1, minimise=minimise)
    assert (calibration["pays"], calibration["faster"]) == (pays, draft_seconds < 1)
    assert words in calibration["conclusion"]


def test_minimising_seconds_does_not_accept_drafts_that_save_none(calibrated, tmp_path):
    def retime(row):
        for key, attempt in row["attempts"].items():
            attempt["seconds"] = 2 if key == "draft" and float(row["scores"]["kappa"]) > 0 else 1.5 - (key == "draft")

    run = edited_run(calibrated, tmp_path, retime)
    tokens, seconds = (
        hf_copt.calibrate(run=run, out=tmp_path / "o.json", max_risk=0.1, minimise=cost) for cost in COSTS
    )
    assert seconds["expected"]["seconds"] < tokens["expected"]["seconds"]
    assert seconds["expected"]["tokens"] > tokens["expected"]["tokens"]


def test_a_share_is_met_on_new_prompts_without_thinking_or_grading(tmp_path):
    model, tokenizer = load("qwen3_5")
    asked = [question for question, _ in sums(200, seed=4)]
    options = {"max_new_tokens": 160, "batch_size": 200, "progress": False}
    hf_copt.calibrate(model, asked, tmp_path / "c.json", tokenizer=tokenizer, think_share=0.3, **options)
    stored = json.loads((tmp_path / "c-run" / "results.jsonl").read_text().splitlines()[0])
    assert (set(stored["attempts"]), stored["attempts"]["draft"]["correct"]) == ({"draft", "copt"}, None)
    inputs = encode(tokenizer, [question for question, _ in sums(200, seed=5)])
    options = {"preset": tmp_path / "c.json", "max_new_tokens": 160, "return_dict_in_generate": True}
    traces = model.generate(**inputs, custom_generate="copt", _role="draft", **options).traces
    assert 0.22 < sum(not trace.accepted for trace in traces) / 200 < 0.38


def test_with_answers_tau_r_is_compared(tmp_path):
    rows = [{"question": question, "answer": total} for question, total in sums(20)]
    calibration = calibrate(rows, tmp_path / "out.json", max_risk=0.3, tau_r=["-inf", "inf"], draft_max_new_tokens=64)
    compared = {entry["tau_r"]: entry["accuracy"]["value"] for entry in calibration["tau_r_compared"]}
    assert list(compared) == ["-inf", "inf"]
    assert compared[calibration["tau_r"]] == max(compared.values())
    assert hf_copt.CoptConfig(preset=tmp_path / "out.json").draft_max_new_tokens == 64


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Too few prompts: 100 .* at least 149, or raise --max-risk to 0.030"),
        ({"max_risk": 2}, "between 0 and 1"),
        ({"max_risk": 0.1, "tau_r": [0, 1]}, "takes answers"),
        ({"tau_a": 1}, "what calibration chooses"),
        ({"out": MODELS / "qwen3" / "config.json"}, "is not a calibration"),
    ],
)
def test_a_hopeless_request_is_refused_before_the_model_loads(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        hf_copt.calibrate(tmp_path / "no-model", ["q"] * 100, **{"out": tmp_path / "out.json"} | options)
    assert not list(tmp_path.iterdir())
