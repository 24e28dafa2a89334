"""The benchmarks of prompts count what is read. Their times are not judged here."""

import json

import pytest
from testbed import SMOL
from tiny_models import build
from transformers import AutoTokenizer

from hf_copt.cli.main import main
from hf_copt.engine.prefill.model_state import PROBE_TOKENS

SIZES = ["--batch-size", "3", "--system-tokens", "200"]


def bench(capsys, mode, *arguments):
    assert main(["bench", "--json", "--device", "cpu", "--repeats", "1", "--mode", mode, *arguments]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("shape", ["sliding", "hybrid"])
def test_a_batch_reads_its_system_message_once(capsys, shape):
    report = bench(capsys, "prefix", "--random-weights", "--model", shape, *SIZES)
    ours, stock = report["copt"], report["stock"]
    assert (stock["passes"], stock["tokens_read"]) == (1, 3 * report["settings"]["prompt_tokens"])
    assert 200 < ours["tokens_read"] <= stock["tokens_read"] - 2 * 200
    assert report["copt_over_stock"]["tokens_read"] < 0.5


def test_a_chats_last_turn_reads_what_was_added(capsys):
    report = bench(capsys, "chat", "--random-weights", "--model", "dense", "--system-tokens", "50", "--turns", "4")
    read = report["copt"]["tokens_read"] - len(PROBE_TOKENS)
    assert read == report["settings"]["changed_or_added"] < report["stock"]["tokens_read"] / 3


def test_a_second_question_reads_no_window(capsys, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    for part in (tokenizer, build("llama", vocab_size=len(tokenizer))):
        part.save_pretrained(tmp_path)
    report = bench(capsys, "questions", "--model", str(tmp_path), "--document-tokens", "200", "--window-size", "100")
    assert report["second"]["tokens_read"] < 100 and report["first"]["tokens_read"] > 200
