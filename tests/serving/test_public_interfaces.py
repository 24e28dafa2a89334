"""A server with no worker extension, on a model with a real tokenizer and no thinking block."""

import json

import pytest
from testbed import SMOL, run
from vllm_support import assert_same_trace, serving

pytestmark = pytest.mark.vllm

APPLES = "Tom has 5 apples and eats 2. How many are left?"
THINK, STAND = {"tau_a": "-inf", "max_thinking_tokens": 12}, {"tau_a": "inf"}
SCHEMA = {
    "type": "object",
    "properties": {"left": {"enum": [2, 3, 4]}},
    "required": ["left"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "report", "parameters": SCHEMA, "strict": True}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--gate", "logprob", "--max-model-len", "512", "--kv-cache-memory-bytes", "256M")
    tools = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    tight = ("--structured-outputs-config", json.dumps({"backend": "xgrammar", "disable_any_whitespace": True}))
    with serving(tmp_path_factory.mktemp("smol"), SMOL, *flags, *tools, *tight) as own:
        yield own


@pytest.mark.parametrize("options", [STAND, THINK, THINK | {"gate": "self_check"}], ids=str)
def test_a_reply_and_its_stream_equal_generate(server, options):
    (want,) = run(SMOL, [APPLES], **{"gate": "logprob"} | options).traces
    choice = server.ask(APPLES, options).choices[0]
    assert_same_trace(choice.copt, want)
    assert (choice.message.content, choice.message.reasoning or "") == (want.answer, want.thinking)
    deltas = [chunk.choices[0].delta for chunk in server.ask(APPLES, options, stream=True)]
    assert "".join(delta.content or "" for delta in deltas) == want.answer
    assert "".join(getattr(delta, "reasoning", None) or "" for delta in deltas).rstrip() == want.thinking


@pytest.mark.parametrize("options", [STAND, THINK], ids=str)
def test_response_format_binds_the_answer_and_not_the_thinking(server, options):
    shape = {"type": "json_schema", "json_schema": {"name": "apples", "schema": SCHEMA}}
    choice = server.ask(APPLES, options, response_format=shape).choices[0]
    assert json.loads(choice.message.content)["left"] in (2, 3, 4)
    assert choice.copt["accepted"] or "apples" in choice.message.reasoning


@pytest.mark.parametrize("options", [STAND, THINK], ids=str)
def test_a_tool_call_is_parsed_whole_and_streamed(server, options):
    request = {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "report"}}}
    choice = server.ask(APPLES, options, parallel_tool_calls=False, **request).choices[0]
    (call,) = choice.message.tool_calls
    assert (call.function.name, choice.copt["accepted"]) == ("report", options is STAND)
    chunks = server.ask(APPLES, options, parallel_tool_calls=False, stream=True, **request)
    parts = [own.function.arguments or "" for chunk in chunks for own in chunk.choices[0].delta.tool_calls or ()]
    assert json.loads("".join(parts)) == json.loads(call.function.arguments)


def test_kappa_is_refused_by_name_and_no_extension_is_loaded(server):
    from openai import BadRequestError

    with pytest.raises(BadRequestError, match="--worker-extension"):
        server.ask(APPLES, {"gate": "kappa"})
    assert "on public interfaces only" in server.log.read_text()
