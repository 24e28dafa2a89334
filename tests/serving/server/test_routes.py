"""What holds on each of the three routes, with its real client."""

import json
import re

import pytest
from clients import CLIENTS, ROUTES, chat
from testbed import EASY, HARD, sums
from vllm_support import reference

pytestmark = pytest.mark.vllm

each_route = pytest.mark.parametrize("client", ROUTES)
whole_and_streamed = pytest.mark.parametrize("stream", [False, True])


def bodies(server, question, **fields):
    """By path, the JSON of a greedy request."""
    fields |= {"model": server.model, "temperature": 0}
    turns = fields | {"messages": [{"role": "user", "content": question}], "max_tokens": 160}
    return {"/v1/chat/completions": turns, "/v1/messages": turns, "/v1/responses": fields | {"input": question}}


@whole_and_streamed
@pytest.mark.parametrize("client", CLIENTS)
def test_a_draft_that_stands_and_one_that_is_rejected_equal_those_of_generate(server, client, stream):
    easy, hard = reference([EASY, HARD])
    assert easy.accepted and not hard.accepted
    for question, want in ((EASY, easy), (HARD, hard)):
        got = client(server, question, stream=stream)
        assert (got.answer, got.thinking) == (want.answer, want.thinking)
        assert got.tokens == want.total_tokens + 2 * want.accepted  # for the start of the empty thought
        assert client not in ROUTES or got.copt["accepted"] == want.accepted


@each_route
def test_no_effort_never_thinks_and_high_effort_always_does(server, client):
    none, medium, high = (client(server, HARD, effort=effort) for effort in ("none", "medium", "high"))
    assert (none.thinking, none.copt["thinking_tokens"]) == ("", 0)
    assert "answer is" in none.answer
    assert medium == client(server, HARD)
    assert (high.thinking, high.answer, high.copt["draft_steps"]) == (medium.thinking, medium.answer, 0)
    assert "a 6" in client(server, EASY, effort="high").thinking


def test_no_effort_never_thinks_even_if_the_template_leaves_thinking_on(server):
    got = chat(server, HARD, effort="none", chat_template_kwargs={"enable_thinking": True})
    assert (got.thinking, got.copt["accepted"], got.answer) == ("", True, reference([HARD])[0].draft)


@each_route
def test_low_effort_accepts_up_to_twice_the_threshold(server, client):
    questions = [question for question, _ in sums(40, seed=1)]
    scores = {question: trace.score for question, trace in zip(questions, reference(questions), strict=True)}
    between = next(question for question, score in scores.items() if 0.011 < score < 0.019)
    assert client(server, between, effort="low").copt["accepted"]
    assert not client(server, between).copt["accepted"]
    assert not client(server, max(scores, key=scores.get), effort="low").copt["accepted"]


def test_without_a_thinking_budget_no_draft_is_thrown_away(server):
    got = chat(server, HARD, {"tau_a": "-inf"}, thinking_token_budget=0)
    assert (got.thinking, got.copt["draft_steps"] in (0, got.copt["total_tokens"])) == ("", True)


@each_route
def test_an_option_works_in_vllm_xargs_and_beside_it(server, client):
    assert client(server, EASY, {"enabled": False}).copt is None
    assert client(server, EASY, vllm_xargs={"copt_enabled": False}).copt is None
    assert client(server, HARD, vllm_xargs={"copt_tau_a": "inf"}).copt["accepted"]


@whole_and_streamed
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"copt_tau": 1}, "copt_tau"),
        ({"extra_body": {"copt_tau_a": 1}}, "top level"),
        ({"copt_end_of_thinking_text": "Hmm"}, "end_of_thinking_text"),  # found only once the prompt is known
    ],
    ids=str,
)
def test_a_refusal_is_a_400_on_each_route(server, fields, cause, stream):
    for path, body in bodies(server, EASY, stream=stream, **fields).items():
        status, reply = server.post(path, body)
        assert (status, cause in reply["error"]["message"]) == (400, True), path


def test_a_shown_draft_s_rejection_is_streamed_before_the_thinking(server):
    (want,) = reference([HARD])
    for path, body in bodies(server, HARD, stream=True, copt_return_draft=True).items():
        with server.open(path, body) as response:
            events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
        deltas = [event["choices"][0]["delta"] if event.get("choices") else event for event in events]
        (at,) = (index for index, delta in enumerate(deltas) if "copt_verdict" in delta)
        assert deltas[at]["copt_verdict"]["accepted"] is False
        assert "".join(delta.get("copt_draft", "") for delta in deltas[:at]) == want.draft
        assert not re.search('thinking_delta|reasoning_text|"reasoning": "', json.dumps(deltas[:at]))


def test_a_draft_that_is_judged_early_streams_from_there(server):
    def pieces(options):
        return [text for chunk in server.ask(HARD, options, stream=True) if (text := chunk.choices[0].delta.content)]

    options = {"gate": "logprob", "tau_a": 9.0, "draft_max_new_tokens": 0}
    late, early = pieces(options), pieces(options | {"judge_after": 4})
    assert "".join(early) == "".join(late)
    assert len(early) > len(late) == 1


@whole_and_streamed
def test_usage_says_how_much_of_the_prompt_was_read_from_the_cache_and_written_to_it(server, stream):
    def usages(path, salt, **fields):
        body = bodies(server, f"{HARD} {HARD}", cache_salt=f"{path[4:8]}{salt}{stream}", **fields)[path]
        body |= {"stream": stream, "max_tokens": 12, "max_output_tokens": 12}
        body |= {"stream_options": {"include_usage": True}} if stream and "chat" in path else {}
        for _ in range(2):
            with server.open(path, body) as response:
                text = re.findall(rb'.*"usage": ?\{.*', response.read())[-1].removeprefix(b"data: ")
            usage = (data := json.loads(text)).get("response", data)["usage"]
            yield {name: value for name, value in usage.items() if "input" in name or "prompt" in name}

    for path in bodies(server, HARD):
        first, again = usages(path, "own", copt_max_thinking_tokens=1)  # which no audit repeats
        assert [first, again] == list(usages(path, "stock", copt_enabled=False))
        if path == "/v1/messages":
            assert first["cache_creation_input_tokens"] == again["cache_read_input_tokens"] > 0


def test_other_routes_refuse_copt_s_options(server):
    assert server.post("/v1/completions", {"prompt": EASY, "max_tokens": 2})[0] == 200
    batch = {"messages": [[{"role": "user", "content": EASY}]], "copt_tau_a": 1}
    requests = [("/v1/chat/completions/batch", batch), ("/v1/completions", {"prompt": EASY, "copt_tau_a": 1})]
    requests += [("/v1/completions", {"prompt": EASY, "vllm_xargs": {key: 1}}) for key in ("copt_tau_a", "copt_step")]
    for path, body in requests:
        status, reply = server.post(path, body | {"max_tokens": 2})
        assert (status, "does not run CopT" in reply["error"]["message"]) == (400, True)
