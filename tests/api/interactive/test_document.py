import json

import pytest
import torch
from scripted import byte_tokenizer, model
from testbed import EASY, load

import hf_copt
from hf_copt import CoptTrace
from hf_copt.cli.main import main

TEXT = "The mill is shut.\nThe \x1b[31mkey is red.\nThe ferry is late.\n"
FLAGS = ["--window-size", "20", "--keep-windows", "2", "--max-new-tokens", "6", "--draft-max-new-tokens", "9"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    model().save_pretrained(path)
    byte_tokenizer((), template="{{ messages[-1].content }}<|im_end|>").save_pretrained(path)
    return str(path)


def ask(capsys, folder, path, *flags):
    status = main(["ask", "What is red?", "--model", folder, "--document", str(path), *FLAGS, *flags])
    return status, *capsys.readouterr()


def test_the_kept_passages_are_shown_as_text_before_the_answer(capsys, folder, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    status, out, _ = ask(capsys, folder, tmp_path / "text", "--window-overlap", "0")
    assert status == 0
    assert out.startswith("Passage ") and out[: out.index("Answer")].count(" of 3 (loss ") == 2
    assert "\x1b" not in out and "\\x1b" in out
    out = ask(capsys, folder, tmp_path / "text", "--keep-windows", "9")[1]
    assert out.startswith("The answer draws on the whole document.\n\n") and "Passage" not in out


def long_text(tokens):
    return "sum" + "".join(f" {'abcdefghijkl'[n % 12]} {n * n % 10}" for n in range(tokens // 2))


@pytest.mark.parametrize(("tokens", "windows"), [(1700, 1), (2300, 1), (4000, 2)])
def test_nothing_is_dropped_of_a_document_that_fits(tokens, windows, monkeypatch):
    (reasoner, tokenizer), text = load("qwen3"), long_text(tokens)
    monkeypatch.setattr(reasoner.config, "max_position_embeddings", 4096)
    options = {"tau_a": float("inf"), "stop_strings": [" "], "draft_max_new_tokens": 1024 if windows == 1 else 8}
    first, *others = hf_copt.ask(EASY, reasoner, tokenizer=tokenizer, document=text, **options).passages
    assert 1 + len(others) == windows
    last = [first, *others][-1]
    assert text.startswith(first["text"]) and text.endswith(last["text"])
    assert len(first["text"]) + len(last["text"]) > len(text)


def test_a_document_that_does_not_fit_is_read_in_small_windows(monkeypatch):
    reasoner, tokenizer = load("qwen3")
    monkeypatch.setattr(reasoner.config, "max_position_embeddings", 2048)
    passages = hf_copt.ask(EASY, reasoner, document=long_text(2100), max_new_tokens=8).passages
    assert [400 < len(tokenizer.encode(passage["text"])) <= 512 for passage in passages] == [True] * 3


def test_a_huge_document_gives_the_inputs_of_one_call_of_the_tokenizer(monkeypatch):
    tokenizer, texts = load("qwen3")[1], [long_text(400), long_text(300)]
    chats = [[{"role": "user", "content": f"{text} {EASY}"}] for text in texts]
    whole = hf_copt.document_inputs(tokenizer, chats, texts)
    for module in ("api.documents", "common.tokenising"):
        monkeypatch.setattr(f"hf_copt.{module}.SLICE_CHARACTERS", 256)
    torch.testing.assert_close(hf_copt.document_inputs(tokenizer, chats, texts), whole)


def test_windows_overlap_by_default(capsys, folder, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    out = ask(capsys, folder, tmp_path / "text", "--json", "--keep-windows", "9")[1]
    first, second, *_ = json.loads(out)["passages"]
    assert first["text"].endswith("shut.") and second["text"].startswith("hut.")


def test_json_has_the_passages_however_the_file_was_saved(capsys, folder, tmp_path):
    results = []
    text = TEXT.replace("e", "\xe9", 2)
    for content in (text, "\ufeff\r\n" + text.replace("\n", "\r\n").replace("\xe9", "e\u0301")):
        (tmp_path / "text").write_bytes(content.encode())
        results.append(json.loads(ask(capsys, folder, tmp_path / "text", "--json")[1]))
    assert results[0] == results[1]
    assert len(results[0]["passages"]) == 2
    assert all(passage["text"] in text for passage in results[0]["passages"])
    assert CoptTrace.from_dict(results[0]).answer == results[0]["answer"]


@pytest.mark.parametrize(("content", "message"), [(b" \n", "has no text"), (TEXT.encode("utf-16"), "not UTF-8")])
def test_a_bad_document_is_refused_before_the_model_loads(capsys, tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    status, _, err = ask(capsys, "no-such-model", tmp_path / "text")
    assert (status, message in err) == (2, True)
