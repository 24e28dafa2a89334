"""A server with no worker extension, on a model with a real tokenizer and no thinking block.

It runs as a shadow, so only the requests that name an option of CopT get its replies.
"""

import json

import pytest
from clients import CLIENTS, ROUTES, chat
from testbed import SMOL, run
from vllm_support import assert_same_trace, close, serving, wait_for

pytestmark = pytest.mark.vllm

APPLES = "Tom has 5 apples and eats 2. How many are left?"
THINK, STAND = {"tau_a": "-inf", "max_thinking_tokens": 12}, {"tau_a": "inf"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--gate", "logprob", "--max-model-len", "512", "--kv-cache-memory-bytes", "256M")
    tools = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    tight = ("--structured-outputs-config", json.dumps({"backend": "xgrammar", "disable_any_whitespace": True}))
    folder = tmp_path_factory.mktemp("smol")
    with serving(folder, SMOL, *flags, *tools, *tight, "--shadow", "--log", folder / "records.jsonl") as own:
        yield own


@pytest.mark.parametrize("options", [STAND, THINK, THINK | {"gate": "self_check"}], ids=str)
def test_a_reply_and_its_stream_equal_generate(server, options):
    (want,) = run(SMOL, [APPLES], **{"gate": "logprob"} | options).traces
    choice = server.ask(APPLES, options).choices[0]
    assert_same_trace(choice.copt, want)
    assert (choice.message.content, choice.message.reasoning or "") == (want.answer, want.thinking)
    deltas = [chunk.choices[0].delta for chunk in server.ask(APPLES, options, stream=True)]
    assert "".join(delta.content or "" for delta in deltas) == want.answer
    assert "".join(getattr(delta, "reasoning", None) or "" for delta in deltas) == want.thinking


@pytest.mark.parametrize("client", ROUTES)
def test_a_schema_binds_the_answer_and_not_the_thinking(server, client):
    for options, stream in ((STAND, False), (THINK, True)):
        got = client(server, APPLES, options, stream, wants="json")
        assert json.loads(got.answer)["left"] in (2, 3, 4)
        assert ("apples" in got.thinking) == (options is THINK)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_tool_is_called_from_a_draft_and_after_thinking(server, client):
    for options, stream in ((STAND, True), (THINK, False)):
        got = client(server, APPLES, options, stream, wants="tool")
        ((name, arguments),) = got.calls
        assert (name, arguments["left"] in (2, 3, 4), bool(got.thinking)) == ("report", True, options is THINK)


def test_a_shadow_leaves_replies_to_vllm_and_has_the_model_judge_its_drafts(server):
    question = "What is the capital of France?"
    (draft,) = run(SMOL, [question], gate="logprob").traces
    ordinary = chat(server, question, {"enabled": False})
    # CopT would refuse `echo`. With no room to think, this says nothing of any threshold, and has no record.
    assert server.ask(question, extra={"echo": True}, max_tokens=1).choices[0].message.content
    for client in ROUTES:
        assert client(server, question, stream=client is not chat) == ordinary
    wait_for(lambda: len(server.records()) == len(ROUTES))
    for record in server.records():
        assert (record["draft"], record["answer"]) == (draft.draft, ordinary.answer)
        assert (record["shadow"], record["agrees"], record["scores"]) == (True, True, close(draft.scores))
    assert draft.draft != ordinary.answer  # so it took the judge


def test_kappa_is_refused_by_name_and_no_extension_is_loaded(server):
    from openai import BadRequestError

    with pytest.raises(BadRequestError, match="--worker-extension"):
        server.ask(APPLES, {"gate": "kappa"})
    assert "on public interfaces only" in server.log.read_text()


def test_a_shadow_logs_the_reply_that_ends_while_it_drains(server):
    """This ends the server."""
    before, stream = len(server.records()), server.ask("What is the capital of France?", stream=True)
    chunks = [next(stream)]
    server.process.terminate()
    answer = "".join(chunk.choices[0].delta.content or "" for chunk in (*chunks, *stream))
    assert server.process.wait(120) == 0
    assert [(record["answer"], record["agrees"]) for record in server.records()[before:]] == [(answer, True)]
