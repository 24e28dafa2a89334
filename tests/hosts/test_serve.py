"""`transformers serve` with an attached model, on loopback, through the openai client."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest
from recipe_support import copy_model
from testbed import EASY, HARD, encode, load, run

import hf_copt

pytestmark = pytest.mark.hosts


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """A function from a question to the server's chat completion."""
    from openai import OpenAI

    folder = copy_model("qwen3", home := tmp_path_factory.mktemp("serve"))
    hf_copt.attach_recipe(folder, tau_a=0.01, tau_r=0.003)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(folder), "--trust-remote-code"]
    command += ["--device", "cpu", "--host", "127.0.0.1", "--port", str(port)]
    env, log = os.environ | {"HF_HOME": str(home), "HF_HUB_OFFLINE": "1"}, home / "log"
    with log.open("w") as output, subprocess.Popen(command, env=env, stdout=output, stderr=output) as server:
        try:
            wait_for(server, port, log)
            with OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0) as client:
                yield lambda text, **request: client.chat.completions.create(
                    model=str(folder), messages=[{"role": "user", "content": text}], max_tokens=160, **request
                )
        finally:
            server.terminate()


def wait_for(server, port, log):
    deadline = time.monotonic() + 300
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    pytest.fail(f"The server did not start:\n{log.read_text()}")


def options(**values):
    return {"generation_config": json.dumps(values)}


def text_of(parts, field):
    return "".join(getattr(part, field, None) or "" for part in parts).strip()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("text", "accepted"), [(EASY, True), (HARD, False)])
def test_a_reply_equals_the_direct_call(ask, text, accepted, stream):
    out, reply = run("qwen3", [text]), ask(text, stream=stream)
    chunks = list(reply) if stream else [reply]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    parts = [choice.delta if stream else choice.message for choice in choices]
    (trace,) = out.traces
    assert trace.accepted == accepted
    assert (text_of(parts, "reasoning_content"), text_of(parts, "content")) == (trace.thinking, trace.answer)
    assert choices[-1].finish_reason == "stop"
    if not stream:
        prompt = encode(load("qwen3")[1], [text])["input_ids"].shape[1]
        assert reply.usage.completion_tokens == out.sequences.shape[1] - prompt


def test_a_request_overrides_the_stored_options(ask):
    message = ask(HARD, extra_body=options(tau_a="inf")).choices[0].message
    assert message.content.strip() == run("qwen3", [HARD]).traces[0].draft
    assert text_of([message], "reasoning_content") == ""


def test_a_stop_string_does_not_cut_thinking(ask):
    stops = [" 7 is", " answer"]
    message = ask(HARD, stop=stops, extra_body=options(tau_a="-inf")).choices[0].message
    thinking = run("qwen3", [HARD], stop_strings=stops, tau_a="-inf").traces[0].thinking
    assert stops[0] in thinking and text_of([message], "reasoning_content") == thinking
    assert message.content.strip() == "the answer"


def test_a_bad_option_and_a_client_that_leaves_do_not_harm_the_server(ask):
    from openai import BadRequestError

    with pytest.raises(BadRequestError) as refusal:
        ask(EASY, extra_body=options(tau_aa=1))
    assert "Did you mean `tau_a`" in refusal.value.response.text
    with ask(HARD, stream=True) as stream:
        next(stream)
    assert ask(EASY).choices[0].message.content.strip() == run("qwen3", [EASY]).traces[0].answer


def test_a_request_names_no_file(ask, tmp_path):
    from openai import BadRequestError

    (tmp_path / "calibration.json").write_text('{"tau_a": 0.25}')
    assert ask(EASY, extra_body=options(copt_config={"preset": "gsm8k"})).choices[0].message.content
    with pytest.raises(BadRequestError):
        ask(EASY, extra_body=options(copt_config={"preset": str(tmp_path / "calibration.json")}))
