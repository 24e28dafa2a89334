"""Many clients at once, clients that leave, a full queue, and a shutdown."""

import random
import signal
from itertools import count, islice

import pytest
from clients import ROUTES
from testbed import EASY, HARD, sums
from vllm_support import BAD_OPTIONS, at_once, close, reference, wait_for

pytestmark = pytest.mark.vllm

ENDLESS = {"extra": {"ignore_eos": True}, "copt": {"draft_max_new_tokens": 8}, "max_tokens": 200}
BY_LOGPROB = {"gate": "logprob", "tau_a": 0.01}
KINDS = [
    {},  # half of these are audited
    {"hedge": True},
    BY_LOGPROB | {"hedge": 4, "early_exit": 0.0},
    {"tau_a": -1.0, "early_exit": "inf"},
    {"gate": "entropy", "tau_a": 0.02},
    {"show_draft": "adaptive", "tau_r": -9.0, "max_thinking_tokens": 24},
]
QUESTIONS = [question for question, _ in sums(20, seed=3)]


@pytest.fixture(scope="module")
def expected():
    return [reference(QUESTIONS, **options) for options in KINDS]


def wait_until_idle(server):
    wait_for(lambda: server.held() == [0] and server.metric("vllm:num_requests_running") == 0)


def test_an_easy_request_behind_four_hard_ones_is_answered_first(server):
    def ended():
        return server.metric("copt:replies_total")

    before, hard = ended(), [server.ask(HARD, stream=True, **ENDLESS) for _ in range(4)]
    for stream in hard:
        next(stream)
    assert server.ask(EASY).choices[0].copt["accepted"]
    assert ended() == before + 1
    assert [list(stream)[-1].choices[0].finish_reason for stream in hard] == ["length"] * 4


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses"])
def test_a_client_that_leaves_cancels_its_request(server, path, stream):
    from openai import APITimeoutError

    before = server.metric("copt:replies_total", finish_reason="cancelled")
    body = {"messages": [{"role": "user", "content": HARD}], "input": HARD, "ignore_eos": True, "stream": stream}
    if stream:
        with server.open(path, body | {"copt_return_draft": True}) as response:
            next(line for line in response if b"copt_draft" in line)
    else:
        with pytest.raises(APITimeoutError):
            server.client.post(path.removeprefix("/v1"), body=body, cast_to=object, options={"timeout": 0.1})
    wait_for(lambda: server.metric("copt:replies_total", finish_reason="cancelled") == before + 1)
    wait_until_idle(server)
    assert "Exception in ASGI application" not in server.log.read_text()


def test_limits_priority_hedging_and_keep_alives_on_a_full_server(server):
    """The queue takes 136 choices. A crowd of 128 does not end by itself while this lasts."""
    from openai import InternalServerError

    def urgent(n):
        return server.ask(HARD, extra={"priority": -1, "top_k": 1}, n=n, temperature=1).choices

    wait_until_idle(server)
    assert server.ask(EASY, {"hedge": True}).choices[0].copt["dropped_tokens"] > 0
    before = server.metric("copt:replies_total")
    crowd = {"messages": [{"role": "user", "content": HARD}], "ignore_eos": True, "stream": True, "n": 128}
    with server.open("/v1/chat/completions", crowd | {"copt_draft_max_new_tokens": 0}):
        wait_for(lambda: server.metric("copt:waiting") > 0)
        with pytest.raises(InternalServerError, match="busy"):
            urgent(9 + int(server.metric("copt:replies_total") - before) + 32)
        behind = {"model": server.model, "stream": True, "max_tokens": 9, "input": EASY, "messages": crowd["messages"]}
        with server.open("/v1/responses", behind) as first, server.open("/v1/messages", behind) as second:
            assert all(b": keep-alive\n" in response for response in (first, second))
        wait_for(lambda: server.metric("copt:replies_total") >= before + 2)
        # These fill the queue, and each has several steps to take.
        assert [choice.finish_reason for choice in urgent(8)] == ["stop"] * 8
        assert server.ask(EASY, {"hedge": True}, {"priority": -1}).choices[0].copt["dropped_tokens"] == 0
        assert server.metric("copt:waiting") > 0
    wait_until_idle(server)


def mixed_request(server, expected, number):
    """One in five leaves, one in ten is refused, and the others must get the reply of `generate`."""
    import anthropic
    import openai

    rng = random.Random(number)
    kind, which, client = rng.randrange(len(KINDS)), rng.randrange(len(QUESTIONS)), rng.choice(ROUTES)
    if number % 5 == 0:
        with server.ask(QUESTIONS[which], KINDS[kind] | {"return_draft": True}, stream=True) as chunks:
            list(islice(chunks, rng.randrange(24)))
    elif number % 10 == 1:
        options, cause = rng.choice(BAD_OPTIONS)
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match=cause):
            client(server, QUESTIONS[which], options)
    else:
        got, want = client(server, QUESTIONS[which], KINDS[kind], stream=number % 2 == 0), expected[kind][which]
        assert (got.answer, got.thinking, got.copt["score"]) == (want.answer, want.thinking, close(want.score))
        assert (got.copt["total_tokens"], got.copt["thinking_end"]) == (want.total_tokens, want.thinking_end)


def test_500_mixed_requests_with_hedges_early_exits_audits_and_preemption(server, expected):
    def read():
        tokens = [server.metric("copt:tokens_total", phase=phase) for phase in ("dropped", "side")]
        return [*tokens, server.metric("copt:audits_total"), server.metric("vllm:num_preemptions_total")]

    assert any(trace.thinking_end == "confident" for trace in expected[2])
    before = read()
    # A full server starts no hedge, and an empty one preempts nothing.
    at_once(lambda number: mixed_request(server, expected, number), range(100), clients=10)
    at_once(lambda number: mixed_request(server, expected, number), range(100, 500), clients=48)
    wait_until_idle(server)
    assert all(now > then for now, then in zip(read(), before, strict=True))
    assert server.metric("copt:waiting") == server.metric("copt:audits_total", outcome="failed") == 0


def test_a_sigterm_amid_500_mixed_requests_lets_every_admitted_reply_end_whole(server, expected):
    import anthropic
    import openai

    signalled, turns = [], count()

    def request(number):
        """Whether it was served after the signal, or `None` if it was turned away before it began."""
        if next(turns) == 150:
            server.process.send_signal(signal.SIGTERM)
            signalled.append(True)
        began_before = not signalled
        try:
            mixed_request(server, expected, number)
        except (openai.InternalServerError, anthropic.InternalServerError) as error:
            assert (error.status_code, "shutting down" in str(error)) == (503, True)
            return None
        except (openai.APIConnectionError, anthropic.APIConnectionError):
            assert not began_before  # the server has gone
            return None
        return began_before and bool(signalled)

    outcomes = at_once(request, range(500, 1000), clients=48)
    assert outcomes.count(True) > 24
    assert outcomes.count(None) > 250
    assert server.process.wait(120) == 0
    assert "Traceback" not in server.log.read_text().rpartition("shutdown triggered")[2]
