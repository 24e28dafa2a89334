"""`evaluate` on the test-bed models."""

import copy
import csv
import errno
import json
import math
import os
import shlex
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import scripted
import torch
from evaluations import OPTIONS, QUESTIONS, ROWS, copt, evaluate, results, table_of
from testbed import MODELS, encode, load, run, sums

import hf_copt
from hf_copt.backends.on_transformers import TransformersBackend
from hf_copt.cli.main import main
from hf_copt.evaluation.runs.settings import METHODS
from hf_copt.evaluation.runs.store import RunFolder


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return out, evaluate(out, methods=METHODS, thinking_budgets=[12])


def test_combined_results_equal_real_runs(name, tmp_path):
    evaluate(tmp_path, name, methods=[], batch_size=8)
    table = table_of(tmp_path)
    middle = sorted(table.scores["kappa"])[3:5]
    for tau_a, outcomes in ((sum(middle) / 2, copt(table, tau_a=sum(middle) / 2)), (math.inf, table.draft)):
        traces = run(name, QUESTIONS, tau_a=tau_a).traces
        assert list(outcomes.tokens) == [trace.total_tokens for trace in traces]
        right = [trace.answer.endswith(f" {row['answer']}.") for row, trace in zip(ROWS, traces, strict=True)]
        assert list(outcomes.correct) == right


def test_always_thinking_costs_what_stock_generate_does(tmp_path):
    evaluate(tmp_path, "qwen2", ROWS[:4], methods=[])
    model, tokenizer = load("qwen2")
    inputs = encode(tokenizer, QUESTIONS[:4])
    new = model.generate(**inputs, max_new_tokens=160)[:, inputs["input_ids"].shape[1] :]
    assert list(table_of(tmp_path).always.tokens) == (new != tokenizer.pad_token_id).sum(1).tolist()


def test_capped_drafts_are_rejected_but_never_thinking_finishes_them(finished, tmp_path):
    summary = evaluate(tmp_path, draft_max_new_tokens=2, tau_a="inf", methods=METHODS, batch_size=8)
    by_method = {entry["method"]: entry for entry in summary["methods"]}
    assert [by_method[gate]["accepted"] for gate in ("copt", "agreement", "logprob")] == [0, 0, 0]
    assert by_method["never"]["tokens"] == finished[1]["methods"][0]["tokens"]


def test_the_log_probability_gate_judges_drafts_of_one_token(tmp_path):
    summary = evaluate(tmp_path, "gpt_oss", stop_strings=[" sum"], methods=["logprob"], tau_a=0.0)
    table = table_of(tmp_path)
    assert table.always_accepted.all()
    assert (table.scores["logprob"] > 0).all()
    assert not copt(table, gate="logprob", tau_a=0.0).accepted.any()
    assert [entry["accepted"] for entry in summary["methods"] if entry["method"] in ("copt", "logprob")] == [1, 1]


def test_rivals_pay_for_their_drafts_and_a_budget_holds(finished):
    table, rows = table_of(finished[0]), results(finished[0])
    agreed = table.otherwise_thinking(table.drafts_agree, table.draft).after(table.attempts["second draft"])
    assert [entry["tokens"] for entry in finished[1]["methods"] if entry["method"] == "agreement"] == [
        agreed.tokens.mean()
    ]
    for row, agreement, logprob in zip(rows, agreed.tokens, copt(table, gate="logprob", tau_a=-1).tokens, strict=True):
        cost = {key: attempt["tokens"] for key, attempt in row["attempts"].items()}
        assert agreement == cost["draft"] + cost["second draft"] + (0 if row["drafts_agree"] else cost["always"])
        assert logprob == cost["draft"] + cost["always"]
    assert max(row["attempts"]["budget 12"]["trace"]["thinking_tokens"] for row in rows) == 12


def test_a_new_sweep_generates_nothing(finished, calls):
    summary = evaluate(finished[0], thinking_budgets=[12], tau_a=[-math.inf, 0.02, math.inf])
    accepted = [entry["accepted"] for entry in summary["methods"] if entry["method"] == "copt"]
    assert (calls, accepted[0], accepted[2]) == ([], 0, 1)


def test_a_killed_sampled_run_resumes_with_nothing_lost_or_doubled(tmp_path, calls):
    options = {"methods": [], "batch_size": 2, "temperature": 1.0}
    evaluate(tmp_path / "whole", **options)

    def kill():
        if len(calls) == 3:
            raise KeyboardInterrupt

    calls.clear()
    calls.before = kill
    with pytest.raises(KeyboardInterrupt):
        evaluate(tmp_path / "killed", **options)
    part = tmp_path / "killed" / "results.part0.jsonl"
    part.write_bytes(part.read_bytes()[:-20])
    evaluate(tmp_path / "killed", **options)
    assert results(tmp_path / "killed") == results(tmp_path / "whole")
    assert not part.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"seed": 1}, "seed was 0 and is now 1"), ({"limit": 3}, "prompts or answers"), ({"name": "qwen2"}, "weights")],
)
def test_other_settings_are_refused(finished, change, message):
    before = (finished[0] / "run.json").read_bytes()
    with pytest.raises(ValueError, match=message):
        evaluate(finished[0], thinking_budgets=[12], **change)
    assert (finished[0] / "run.json").read_bytes() == before


def test_a_folder_in_use_or_with_other_files_is_refused(tmp_path):
    with RunFolder(tmp_path).locked(), pytest.raises(ValueError, match="Another command"):
        evaluate(tmp_path)
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(ValueError, match=r"holds a report\.html"):
        evaluate(tmp_path)


def test_a_failed_start_does_not_claim_the_folder(tmp_path):
    with pytest.raises(ValueError, match=r"row 1.* closes thinking"):
        evaluate(tmp_path, template_args={"enable_thinking": False})
    with pytest.raises(ValueError, match="no room to think"):
        evaluate(tmp_path, max_new_tokens=4)
    assert evaluate(tmp_path, limit=1)["settings"]["prompts"] == 1


def test_out_of_memory_halves_the_batch(finished, tmp_path, calls):
    def fit(most):
        if calls.options[-1]["max_running_rows"] > most:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    calls.before = lambda: fit(0)
    with pytest.raises(MemoryError, match="row 1 does not fit"):
        evaluate(tmp_path, methods=[], batch_size=8)
    calls.clear()
    calls.before = lambda: fit(4)
    evaluate(tmp_path, methods=[], batch_size=8)
    assert [options["max_running_rows"] for options in calls.options[-3:]] == [8, 4, 4]
    assert list(table_of(tmp_path).always.tokens) == list(table_of(finished[0]).always.tokens)


def test_bad_data_is_refused_before_the_model_loads(tmp_path, capsys):
    (data := tmp_path / "a.csv").write_text("question,answer\nq,1,2\n")
    assert main(["eval", "--model", str(tmp_path / "none"), "--data", str(data), "--out", str(tmp_path / "o")]) == 2
    assert "line 2" in capsys.readouterr().err
    assert not (tmp_path / "o").exists()


def test_a_prompt_that_is_too_long_is_named_before_anything_is_generated(tmp_path, calls, monkeypatch):
    monkeypatch.setattr(load("qwen3")[0].config, "max_position_embeddings", 512)
    with pytest.raises(ValueError, match=r"row 9: the prompt has [\d,]+ tokens"):
        evaluate(tmp_path, rows=[*ROWS, {"question": "sum" + " a 1" * 300, "answer": 1}])
    assert calls == []


def test_a_full_disk_names_the_file_and_loses_nothing(finished, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    folder = shutil.copytree(finished[0], tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"Cannot write .*plot\.svg: No space"):
        patch.setattr(os, "fsync", full)
        evaluate(folder, thinking_budgets=[12])
    assert results(folder) == results(finished[0])
    assert not list(folder.glob(".*.partial"))


def test_groups_part_the_table_and_other_columns_stay(finished, tmp_path, calls):
    rows = [row | {"id": at, "Size": "long" if len(row["question"]) > 30 else "<short>"} for at, row in enumerate(ROWS)]
    folder = shutil.copytree(finished[0], tmp_path / "run")
    summary = evaluate(folder, rows=rows, thinking_budgets=[12], group_by="size")
    assert (calls, [row["columns"]["id"] for row in results(folder)]) == ([], list(range(8)))
    assert {group["value"] for group in summary["groups"]} == {"long", "<short>"}
    for group in summary["groups"]:
        own = [
            row["attempts"]["always"]["tokens"] for row in results(folder) if row["columns"]["Size"] == group["value"]
        ]
        assert (group["prompts"], group["methods"][1]["tokens"]) == (len(own), sum(own) / len(own))
    assert "&lt;short&gt;" in (folder / "report.html").read_text(encoding="utf-8")
    with pytest.raises(ValueError, match=r"no column 'topic'.*'Size'"):
        evaluate(tmp_path / "other", rows=rows, group_by="topic")


def test_the_report_opens_with_a_command_that_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"question": question, "answer": total} for question, total in sums(40)]
    summary = evaluate("my run", rows=rows, methods=["never"], batch_size=40)
    conclusion, page = summary["conclusion"], (tmp_path / "my run" / "report.html").read_text(encoding="utf-8")
    assert page.index(conclusion["headline"]) < page.index("<svg")
    assert main(shlex.split(conclusion["command"])[1:]) == 0
    assert json.loads((tmp_path / "my run" / "calibration.json").read_text())["conclusion"] == conclusion["headline"]
    for entry in summary["methods"]:
        assert (
            0
            < entry["first_token_seconds"]["median"]
            <= entry["reply_seconds"]["median"]
            <= entry["reply_seconds"]["p95"]
        )


def test_what_may_be_misread_or_misgraded_is_warned_of(tmp_path):
    rows = [
        {
            "hint": "Take the digits one at a time, from the left.",
            "question": question,
            "answer": "Add the digits up, and say what they come to.",
        }
        for question in QUESTIONS
    ]
    with pytest.warns(UserWarning) as caught:
        summary = evaluate(tmp_path, rows=rows, grader="auto", methods=[], batch_size=8)
    for text in ("does not see 'hint'", "could read no answer from 8 of the drafts"):
        assert any(text in str(warning.message) for warning in caught)
        assert any(text in note for note in summary["notes"])
    assert summary["methods"][0]["unreadable"] == 8


def test_tools_reach_the_template_or_are_refused(tmp_path):
    model, tokenizer = load("qwen3")
    tokenizer = copy.deepcopy(tokenizer)
    tools = [{"name": "sum a 9 b 9"}]
    tokenizer.chat_template = (
        "{% set messages = [{'role': 'user', 'content': tools[0].function.name}] if tools else messages %}"
    ) + tokenizer.chat_template
    rows = [{"question": "sum a 1 b 1", "tools": each, "answer": 18} for each in (tools, None)]
    hf_copt.evaluate(model, rows, tmp_path / "a", tokenizer=tokenizer, **OPTIONS)
    assert [row["attempts"]["always"]["correct"] for row in results(tmp_path / "a")] == [True, False]
    with pytest.raises(ValueError, match=r"row 1: .* no place for tools"):
        evaluate(tmp_path / "b", rows=rows)


def test_markup_stays_text_in_every_output(tmp_path, capsys):
    question = "=1+1 <script>alert(1)</script> \x1b[2J"
    with (data := tmp_path / "<img src=x>\x1b[31m.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), (question, "</pre><iframe>")])
    flags = ["--model", str(MODELS / "qwen3"), "--data", str(data), "--out", str(tmp_path), "--max-new-tokens", "80"]
    assert main(["eval", *flags, "--tau-a", "-inf", "-1e-3"]) == 0
    assert "\x1b" not in capsys.readouterr().out
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert "svg" in tags
    assert not tags & {"script", "img", "iframe", "link"}
    assert question.replace("\x1b", "\\x1b") in texts
    assert results(tmp_path)[0]["messages"][0]["content"] == question


def test_two_processes_give_the_results_of_one(finished, tmp_path):
    (data := tmp_path / "sums.json").write_text(json.dumps(ROWS))
    # This is what `accelerate launch` runs, on a port that is free.
    launch = [
        sys.executable,
        *shlex.split("-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"),
    ]
    flags = "--grader exact --tau-r 0.003 --max-new-tokens 160 --batch-size 4 --thinking-budgets 12 --device cpu"
    paths = ["--model", MODELS / "qwen3", "--data", data, "--out", tmp_path]
    command = [*launch, "-m", "hf_copt", "eval", *paths, *flags.split(), "--methods", *METHODS]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("AUC for spotting") == 1
    assert "process 1: 100%" in done.stderr
    both = results(tmp_path), results(finished[0])
    for row in (*both[0], *both[1]):  # A second draft is sampled by its group's seed, and the groups differ.
        del row["drafts_agree"], row["attempts"]["second draft"]
    assert both[0] == both[1]


def test_an_earlier_tool_call_is_not_dropped_by_a_template_that_has_no_place_for_it():
    template = "{% for message in messages %}{{ message.content }}|{% endfor %}"
    backend = TransformersBackend(scripted.model(), scripted.byte_tokenizer(template=template), {})
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
    chat = [{"role": "user", "content": "Q"}, call, {"role": "tool", "content": "R"}]
    prompt = backend.vocabulary.decode(backend.prompt_ids(chat))
    assert prompt == 'Q|<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>|R|'
