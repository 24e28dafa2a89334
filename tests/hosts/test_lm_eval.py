"""lm-eval, through `gen_kwargs`, on a local task."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from testbed import MIXED, MODELS, run

import hf_copt

pytestmark = pytest.mark.hosts

PROBLEMS = [(text, sum(map(int, text.split()[2::2]))) for text in MIXED]
# Thinking holds "," on every step and "\n\n" follows its end, so neither may stop a row before its answer.
TASK = r"""
task: sums
dataset_path: json
test_split: test
output_type: generate_until
doc_to_text: "{{question}}"
doc_to_target: "{{answer}}"
generation_kwargs: {until: ["\n\n", ","], max_gen_toks: 160, do_sample: false}
filter_list:
  - name: number
    filter: [{function: regex, regex_pattern: 'is (\d+)', group_select: -1}, {function: take_first}]
metric_list: [{metric: exact_match}]
"""
THRESHOLDS = {"tau_a": 0.01, "tau_r": 0.003}


@pytest.fixture
def task(tmp_path):
    data, folder = tmp_path / "sums.jsonl", tmp_path / "tasks"
    data.write_text("".join(json.dumps({"question": text, "answer": str(total)}) + "\n" for text, total in PROBLEMS))
    folder.mkdir()
    paths = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "datasets")}
    (folder / "sums.yaml").write_text(f"{TASK}dataset_kwargs: {json.dumps(paths)}\n")
    return str(folder)


def assert_equal_to_the_direct_call(name, samples):
    traces = run(name, [text for text, _ in PROBLEMS], **THRESHOLDS).traces
    assert {trace.accepted for trace in traces} == {True, False}
    replies = [sample["resps"][0][0] for sample in sorted(samples, key=lambda sample: sample["doc_id"])]
    assert replies == [trace.answer.partition(",")[0] for trace in traces]


@pytest.mark.parametrize(("name", "batch_size"), [("qwen3", 1), ("qwen3_5", 4)])
def test_the_python_interface(task, name, batch_size, monkeypatch):
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    results = lm_eval.simple_evaluate(
        model="hf",
        model_args={"pretrained": str(MODELS / name), "dtype": "float32", "think_end_token": "</think>"},
        device="cpu",
        batch_size=batch_size,
        tasks=["sums"],
        task_manager=TaskManager(include_path=task, include_defaults=False),
        apply_chat_template=True,
        gen_kwargs={"custom_generate": "copt", **THRESHOLDS},
    )
    assert_equal_to_the_direct_call(name, results["samples"]["sums"])


def test_the_command_with_a_built_recipe(task, tmp_path):
    recipe = hf_copt.build_recipe(tmp_path / "recipe")
    command = [sys.executable, "-m", "lm_eval", "run", "--model", "hf", "--device", "cpu", "--batch_size", "4"]
    command += ["--model_args", f"pretrained={MODELS / 'qwen3'},dtype=float32,think_end_token=</think>"]
    command += ["--tasks", str(Path(task, "sums.yaml")), "--apply_chat_template"]
    command += ["--gen_kwargs", f"custom_generate={recipe},trust_remote_code=True,tau_a=0.01,tau_r=0.003"]
    command += ["--log_samples", "--output_path", str(tmp_path / "results")]
    env = os.environ | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (samples,) = (tmp_path / "results").rglob("samples_sums_*.jsonl")
    assert_equal_to_the_direct_call("qwen3", map(json.loads, samples.read_text().splitlines()))
