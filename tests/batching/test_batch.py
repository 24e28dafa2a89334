"""`hf-copt batch` on the test-bed models."""

import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import time

import pytest
import scripted
import torch
from testbed import CONFIRMING, HARD, MODELS, encode, load, run, sums

import hf_copt
from hf_copt.backends import on_transformers
from hf_copt.backends.on_transformers import TransformersBackend
from hf_copt.batching.output import ReplyFile
from hf_copt.cli.main import main
from hf_copt.common import loading
from hf_copt.engine.replies import generate_replies
from hf_copt.evaluation.graders.tool_calls import read_calls

QUESTIONS = [question for question, _ in sums(10, seed=3)]
ROWS = [{"id": f"q{at}", "question": question} for at, question in enumerate(QUESTIONS)]
OPTIONS = {"tau_a": 0.01, "tau_r": 0.003, "max_new_tokens": 160, "batch_size": 4, "progress": False}
FLAGS = ["--model", str(MODELS / "qwen3"), *shlex.split("--tau-a 0.01 --tau-r 0.003 --max-new-tokens 160 --device cpu")]
TOO_LONG = "sum" + " a 1" * 5000


def batch(out, rows=ROWS, name="qwen3", **options):
    model, tokenizer = load(name)
    return hf_copt.batch(model, rows, out, tokenizer=tokenizer, **OPTIONS | options)


def lines(out):
    """In the data's order, and without the name of their job."""
    found = [json.loads(line) | {"job": None} for line in out.read_text().splitlines()]
    return sorted(found, key=lambda line: line["row"])


def saved(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("batch") / "replies.jsonl"
    return out, batch(out)


@pytest.fixture
def used(finished, tmp_path):
    return shutil.copytree(finished[0].parent, tmp_path / "copy") / "replies.jsonl"


@pytest.fixture
def watch(monkeypatch):
    """Call a function with the running prompts and the number of slots, whenever one more has been admitted."""

    def install(check):
        original = TransformersBackend.run

        def watched(self, prompts, options):
            running = {}

            def admitted():
                for index, prompt in enumerate(prompts):
                    running[index] = self.vocabulary.decode(prompt)
                    yield prompt

            for index, trace in original(self, admitted(), options):
                check(list(running.values()), options["max_running_rows"])
                del running[index]
                yield index, trace

        monkeypatch.setattr(TransformersBackend, "run", watched)

    return install


def test_the_lines_are_the_replies_of_generate_in_the_order_that_they_finish(finished):
    out, summary = finished
    traces = run("qwen3", QUESTIONS, tau_a=0.01).traces
    lengths = encode(load("qwen3")[1], QUESTIONS)["attention_mask"].sum(1).tolist()
    for line, row, trace, length in zip(lines(out), ROWS, traces, lengths, strict=True):
        assert (line["format_version"], line["id"], line["prompt_tokens"]) == (1, row["id"], length)
        for name in ("answer", "thinking", "accepted", "finish_reason", "thinking_tokens", "total_tokens"):
            assert line[name] == getattr(trace, name)
        assert "error" not in line
    assert [json.loads(line)["row"] for line in out.read_text().splitlines()] != list(range(1, 11))
    assert 0 < summary["thought"] == sum(not trace.accepted for trace in traces) < summary["prompts"] == 10
    assert (summary["total_tokens"], summary["errors"]) == (sum(trace.total_tokens for trace in traces), 0)


def test_ids_come_from_the_data_and_rows_that_share_one_are_all_answered(tmp_path):
    rows = [{"custom_id": "a"}, {"id": 7, "answer": 3}, {}, {"id": 7}]
    with pytest.warns(UserWarning, match="row 4: the id 7 is an earlier row's too"):
        batch(out := tmp_path / "new" / "out.jsonl", [row | {"question": QUESTIONS[0]} for row in rows])
    assert [(line["row"], line["id"]) for line in lines(out)] == [(1, "a"), (2, 7), (3, 3), (4, 7)]


@pytest.mark.parametrize(("whole", "kept"), [(0, 5), (8, 0), (8, 60), (9, -1)])
def test_a_line_that_was_cut_anywhere_is_written_again_and_no_other(finished, used, whole, kept, watch):
    before, admitted = used.read_bytes().splitlines(keepends=True), set()
    used.write_bytes(b"".join(before[:whole]) + before[whole][:kept])
    watch(lambda running, _: admitted.update(running))
    assert batch(used, batch_size=8) == finished[1]
    assert used.read_bytes().startswith(b"".join(before[:whole]))
    assert (lines(used), len(admitted)) == (lines(finished[0]), 10 - whole)


def test_a_killed_command_goes_on_and_a_second_one_is_kept_out(finished, tmp_path, capsys):
    data, out = saved(tmp_path / "data.jsonl", ROWS), tmp_path / "out.jsonl"
    arguments = ["batch", *FLAGS, "--data", data, "--out", str(out)]
    # Its gate keeps it from finishing, so the kill cannot come too late.
    (gate := tmp_path / "gate.py").write_text(
        "import os, time\n"
        "def gate(draft):\n"
        "    while os.environ.get('STALL') and os.path.exists(os.environ['STALL']):\n"
        "        time.sleep(0.1)\n"
        "    return -min(draft.logprobs)\n"
    )
    arguments += ["--gate", f"{gate}:gate", "--show-draft", "adaptive", "--batch-size", "3"]
    with subprocess.Popen([sys.executable, "-m", "hf_copt", *arguments], env=os.environ | {"STALL": str(out)}) as first:
        try:
            while first.poll() is None and not (out.exists() and out.stat().st_size):
                time.sleep(0.05)
            assert main(arguments) == 2
        finally:
            first.kill()
    assert "Another command is writing" in capsys.readouterr().err
    before = out.read_text()
    assert 0 < before.count("\n") < 10
    assert main(arguments) == 0
    assert "Prompts:   10" in capsys.readouterr().out
    assert main([*arguments, "--out", str(tmp_path / "whole.jsonl")]) == 0
    assert out.read_text().startswith(before)
    assert lines(out) == lines(tmp_path / "whole.jsonl")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_new_tokens": 99}, "160.*99"),
        ({"tau_a": math.inf}, "tau_a"),
        ({"temperature": 0.5}, "temperature"),
        ({"instruction": "sum"}, "prompts"),
        ({"rows": ROWS[::-1]}, "prompts"),
        ({"rows": [row | {"id": row["id"].upper()} for row in ROWS]}, "prompts"),
        ({"name": "qwen2"}, "weights"),
    ],
)
def test_other_settings_data_or_weights_are_refused(used, change, message):
    used.write_bytes(used.read_bytes()[:-9])
    before = {path: path.read_bytes() for path in used.parent.glob("replies*")}
    with pytest.raises(ValueError, match=f"other settings.*{message}"):
        batch(used, **change)
    assert {path: path.read_bytes() for path in before} == before


def test_a_gate_function_that_scores_in_another_way_is_refused(tmp_path):
    scores = [0.0]
    options = {"out": tmp_path / "out.jsonl", "limit": 2, "gate": lambda draft: scores[0], "show_draft": "adaptive"}
    assert batch(**options) == batch(**options)
    scores[0] = -1.0
    with pytest.raises(ValueError, match="now scores it -1"):
        batch(**options)
    options["out"].unlink()
    assert batch(**options) == batch(**options)


def test_a_job_goes_on_in_its_own_dtype_when_less_memory_is_free(tmp_path, monkeypatch):
    out = tmp_path / "out.jsonl"
    options = OPTIONS | {"device": "cpu", "data": ROWS[:2], "model": MODELS / "qwen3", "out": out}
    whole = hf_copt.batch(**options)
    out.write_bytes(out.read_bytes()[:-9])
    monkeypatch.setattr(loading, "choose_dtype", lambda _, device, dtype, *__: dtype.replace("auto", "bfloat16"))
    assert hf_copt.batch(**options) == whole


def test_a_model_that_was_changed_in_memory_is_refused(used, monkeypatch):
    weight = load("qwen3")[0].model.norm.weight
    monkeypatch.setattr(weight, "data", weight.data + 1)
    with pytest.raises(ValueError, match="the model's weights changed"):
        batch(used)


@pytest.mark.parametrize("text", ['{"id": 1, "question": "q"}', '{"row": 1}\n', "notes\n", "\x89PNG\0"])
def test_a_file_that_is_not_ours_is_left_as_it_is(used, tmp_path, text):
    for out in (used, tmp_path / "other.jsonl"):
        out.write_text(text)
        with pytest.raises(ValueError, match="Choose another --out"):
            batch(out)
        assert out.read_text() == text
    (settings := tmp_path / "third.settings").write_text(text)
    with pytest.raises(ValueError, match="is not hf-copt's"):
        batch(tmp_path / "third")
    assert settings.read_text() == text


def test_deleting_the_file_starts_again_and_another_jobs_lines_are_not_taken(finished, used):
    used.unlink()
    assert batch(used, limit=2)["prompts"] == 2
    shutil.copy(finished[0], used)
    with pytest.raises(ValueError, match="line 1 is not a reply of the job"):
        batch(used, limit=2)


def test_prompts_that_cannot_run_get_errors_and_the_status_says_so_every_time(finished, tmp_path, capsys, monkeypatch):
    bad = [{"question": TOO_LONG}, {"question": "sum", "tools": [{"name": "f"}]}, {"id": "x", "question": " "}]
    data, out = saved(tmp_path / "data.jsonl", [*ROWS[:2], *bad, ROWS[2]]), tmp_path / "out.jsonl"
    arguments = ["batch", *FLAGS, "--data", data, "--out", str(out)]
    assert main(arguments) == 1
    found = lines(out)
    assert ["error" in line for line in found] == [False, False, True, True, True, False]
    assert "data.jsonl, line 3: the prompt has" in found[2]["error"] and found[2]["answer"] is None
    assert found[4]["id"] == "x" and "the question is empty" in found[4]["error"]
    assert found[5]["answer"] == lines(finished[0])[2]["answer"]
    monkeypatch.setattr(TransformersBackend, "open", lambda *_: pytest.fail("A finished job needs no model."))
    assert main(arguments) == 1
    assert (lines(out), capsys.readouterr().out.count("Errors:    3")) == (found, 2)


def test_a_fault_of_the_whole_command_blames_no_prompt_and_claims_no_file(tmp_path):
    with pytest.raises(ValueError, match="num_beams"):
        batch(out := tmp_path / "out.jsonl", num_beams=2)
    with pytest.raises(ValueError, match="row 1: no column holds the question"):
        batch(out, rows=[{"a": 1}, {"a": 2}])
    assert batch(out, limit=1)["errors"] == 0


def test_when_memory_runs_out_fewer_rows_run(finished, tmp_path, watch):
    slots = []

    def fit(running, given):
        slots.append(given)
        if len(running) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    watch(fit)
    batch(out := tmp_path / "out.jsonl")
    assert (lines(out), slots[0], slots[-1]) == (lines(finished[0]), 4, 2)


@pytest.mark.parametrize(("error", "message"), [(MemoryError(), "even alone"), (ValueError("odd"), "odd")])
def test_one_prompt_that_breaks_its_call_costs_the_others_nothing(finished, tmp_path, watch, error, message):
    slots = []

    def fit(running, given):
        slots.append(given)
        if any(QUESTIONS[0] + "<" in prompt.replace(" <", "<") for prompt in running):
            raise error

    watch(fit)
    assert batch(out := tmp_path / "out.jsonl")["errors"] == 1
    assert message in lines(out)[0]["error"]
    assert (lines(out)[1:], slots[-1]) == (lines(finished[0])[1:], 4)


CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
HEADED_CALL = ' to=functions.add<|message|>{"a": 1}<|call|>'
LEAVING = "hm<|end|><|start|>assistant<|channel|>commentary"
HARMONY = (scripted.HARMONY, "<|start|>developer<|message|># Tools<|end|>" + scripted.HARMONY_PROMPT)


@pytest.mark.parametrize(
    ("family", "phases"),
    [
        ((scripted.TOKENS, scripted.CHATML), {"draft": CALL}),
        ((scripted.TOKENS, scripted.CHATML), {"draft": "maybe", "thinking": "hm</think>", "answer": CALL}),
        (HARMONY, {"draft": "commentary" + HEADED_CALL}),
        (HARMONY, {"draft": "maybe", "thinking": LEAVING, "answer": HEADED_CALL}),
    ],
)
def test_a_tool_call_is_the_answer(tmp_path, monkeypatch, family, phases):
    tokenizer = scripted.byte_tokenizer(family[0], template="{# tools <think> #}" + family[1])
    script = scripted.Script(tokenizer, [phases])

    def scripted_replies(*args, **options):
        return generate_replies(*args, **options | {"logits_processor": [script], "on_event": script.on_event})

    monkeypatch.setattr(on_transformers, "generate_replies", scripted_replies)
    options = {"tokenizer": tokenizer, "tau_a": -math.inf if "thinking" in phases else math.inf, "max_new_tokens": 200}
    rows = [{"question": "q", "tools": [{"name": "add"}]}]
    hf_copt.batch(scripted.model(), rows, out := tmp_path / "out.jsonl", progress=False, **options)
    assert read_calls(lines(out)[0]["answer"]) == [("add", {"a": 1})]


def test_a_seed_repeats_sampled_replies(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        batch(tmp_path / name, limit=4, temperature=3.0, max_new_tokens=40, tau_a=math.inf, seed=seed)
    assert lines(tmp_path / "a") == lines(tmp_path / "b") != lines(tmp_path / "c")


def test_a_process_does_not_append_to_the_torn_line_of_another(used):
    used.write_bytes(torn := used.read_bytes()[:-9])
    with pytest.raises(OSError, match="middle of a line"):
        ReplyFile(used, shared=True).append("job", {})
    assert used.read_bytes() == torn


def test_two_processes_finish_what_one_began(finished, tmp_path):
    data, out = saved(tmp_path / "data.jsonl", ROWS), tmp_path / "out.jsonl"
    arguments = ["batch", *FLAGS, "--data", data, "--out", str(out), "--batch-size", "2"]
    assert main(arguments) == 0
    out.write_bytes(out.read_bytes()[:1000])
    # This is what `accelerate launch` runs, on a port that is free.
    launch = shlex.split("-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 -m hf_copt")
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, *launch, *arguments], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Prompts:   10") == 1
    assert "process 1: 100%" in done.stderr
    assert lines(out) == lines(finished[0])


def test_a_confirmed_draft_is_the_answer(tmp_path, toy_confirm):
    batch(tmp_path / "replies.jsonl", [{"question": HARD}], **CONFIRMING)
    (line,), (trace,) = lines(tmp_path / "replies.jsonl"), run("qwen3", [HARD], **CONFIRMING).traces
    assert trace.confirmed and (line["answer"], line["finish_reason"]) == (trace.draft, "eos")
