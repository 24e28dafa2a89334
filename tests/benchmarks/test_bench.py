"""The benchmark runs and reports. Its figures are not judged here."""

import json
from dataclasses import replace

import pytest
from testbed import MODELS, SMOL, load
from transformers import AutoTokenizer

from hf_copt.benchmarks import decoding
from hf_copt.benchmarks.measure import measure
from hf_copt.benchmarks.texts import prose
from hf_copt.cli.main import main
from hf_copt.engine.model.runner import ModelRunner

RANDOM = ["--random-weights", "--model"]
SHORT = ["--new-tokens", "20", "--draft-cap", "8", "--repeats", "1", "--batch-size", "2"]


def bench(capsys, *arguments):
    assert main(["bench", "--json", "--device", "cpu", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--model", str(MODELS / "gpt_oss"), "--greedy", "--dtype", "bfloat16"],
        [*RANDOM, "hybrid", "--context", "90"],
        [*RANDOM, "sliding", "--cache", "static", "--stock-cache", "int8"],
        [*RANDOM, str(MODELS / "qwen3" / "config.json"), "--even-drafts", "--score-draft"],
    ],
)
def test_decoding_is_compared_over_the_same_steps(capsys, arguments):
    report = bench(capsys, *SHORT, *arguments)
    assert report["settings"]["steps"] in (21, 23)
    assert report["settings"]["chunks_scored"] >= 3


def test_a_ratio_pairs_the_runs_that_took_turns(capsys, monkeypatch):
    # The two warm-ups, then CopT, stock, stock, CopT, CopT, stock, and the two gates.
    seconds, measure = iter([9, 9, 1, 2, 8, 2, 3, 4, 9, 9]), decoding.measure
    monkeypatch.setattr(decoding, "measure", lambda *args: replace(measure(*args), seconds=next(seconds)))
    report = bench(capsys, *SHORT, *RANDOM, "dense", "--repeats", "3")
    assert report["copt_over_stock"]["time"] == {"median": 0.5, "min": 0.25, "max": 0.75}


def test_drafts_are_uneven_unless_asked_and_fixed_steps_need_no_more_passes(capsys):
    def passes(*flags):
        return bench(capsys, *SHORT, *RANDOM, str(MODELS / "qwen3" / "config.json"), *flags)["copt"]["passes_a_step"]

    assert passes() > passes("--even-drafts", "--score-draft") > passes("--cache", "static") == 1


def test_the_lookup_mode_gives_stock_the_same_text_to_write(capsys):
    report = bench(capsys, "--mode", "lookup", "--trials", "1", "--new-tokens", "24", "--dtype", "float32")
    assert report["replies"]["same_tokens_as_stock"] == "1 of 1"
    assert report["replies"]["tokens_a_pass"] > 1


def test_the_document_mode_finds_the_key_unless_it_is_cut_out(capsys):
    sizes = ["--document-tokens", "100", "--window-size", "60", "--window-overlap", "20", "--truncate-to", "20"]
    report = bench(capsys, "--mode", "document", *sizes, "--keep-windows", "2", "--trials", "1", "--dtype", "float32")
    found = [report[name]["found"] for name in ("parallel_comp", "stock_whole", "stock_truncated")]
    assert found == ["1 of 1", "1 of 1", "0 of 1"]
    assert report["stock_whole"]["tokens_read"] > report["stock_truncated"]["tokens_read"] + 60


def test_the_int8_mode_prints_a_table(capsys):
    options = ["--mode", "int8", "--context", "300", "--recent-window", "0", "--repeats", "1"]
    assert main(["bench", "--model", str(MODELS / "qwen3"), *options]) == 0
    assert "same top choice" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--trials", "2"], "does not apply to --mode decode"), (["--repeats", "0"], "at least 1")],
)
def test_a_flag_that_cannot_apply_is_refused(capsys, arguments, message):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("source", ["It rained.\r\nWe stayed  in!\n\n" * 300, "no full stop " * 900, "x" * 9000])
def test_a_users_text_fills_the_length_however_it_is_punctuated(source):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    text = " ".join(prose(tokenizer, 600, source=source))
    assert 500 < len(tokenizer.encode(text)) <= 600
    assert "".join(source.split()).startswith("".join(text.split()))


def test_a_text_that_is_not_utf8_is_refused_by_name(capsys, tmp_path):
    (tmp_path / "book.txt").write_text("It rained.", encoding="utf-16")
    assert main(["bench", "--mode", "int8", "--text", str(tmp_path / "book.txt")]) == 2
    assert "book.txt is not UTF-8" in capsys.readouterr().err


def test_timing_a_call_leaves_it_tuned():
    model = load("qwen3")[0]
    assert measure(model, lambda: ModelRunner(model, synced=False, compiled=False)).result.uses_custom_attention
