import json

import pytest
from scripted import byte_tokenizer, model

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
    status, out, _ = ask(capsys, folder, tmp_path / "text", "--keep-windows", "3", "--window-overlap", "0")
    assert status == 0
    assert out.startswith("Passage 1 of 3 (loss ")
    assert out.index("ferry is late.") < out.index("Answer")
    assert "\x1b" not in out


def test_windows_overlap_by_default(capsys, folder, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    out = ask(capsys, folder, tmp_path / "text", "--json", "--keep-windows", "9")[1]
    first, second, *_ = json.loads(out)["passages"]
    assert first["text"].endswith("shut.") and second["text"].startswith("hut.")


def test_json_has_the_passages_however_the_file_was_saved(capsys, folder, tmp_path):
    results = []
    for content in (TEXT, "\ufeff\r\n" + TEXT.replace("\n", "\r\n")):
        (tmp_path / "text").write_bytes(content.encode())
        results.append(json.loads(ask(capsys, folder, tmp_path / "text", "--json")[1]))
    assert results[0] == results[1]
    assert len(results[0]["passages"]) == 2
    assert all(passage["text"] in TEXT for passage in results[0]["passages"])
    assert CoptTrace.from_dict(results[0]).answer == results[0]["answer"]


@pytest.mark.parametrize(("content", "message"), [(b" \n", "has no text"), (TEXT.encode("utf-16"), "not UTF-8")])
def test_a_bad_document_is_refused_before_the_model_loads(capsys, tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    status, _, err = ask(capsys, "no-such-model", tmp_path / "text")
    assert (status, message in err) == (2, True)
