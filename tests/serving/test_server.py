"""One real server with the worker extension, a prefix cache, and too little cache for 32 requests."""

import random
from itertools import cycle, islice

import pytest
from testbed import EASY, HARD, MIXED, MODELS, load, run, sums
from vllm_support import assert_as_recorded, assert_same_trace, at_once, cases_of, close, serving, wait_for

pytestmark = pytest.mark.vllm

THINK = {"tau_a": "-inf"}
ENDLESS = {"extra": {"ignore_eos": True}, "copt": {"draft_max_new_tokens": 8}, "max_tokens": 200}
BAD_OPTIONS = [
    ({"tau_a": "high"}, "tau_a"),
    ({"tau_a": [1, 2]}, "copt_tau_a"),
    ({"tau": 1}, "Did you mean 'copt_tau_"),
    ({"preset": str(MODELS / "qwen3" / "config.json")}, "copt_preset"),
    ({"gate": "os:getcwd"}, "copt_gate"),
    ({"gate": "function"}, "copt_gate"),
    ({"step": "x"}, "copt_step"),
    ({"self_check_text": "Sure?"}, "copt_self_check_text"),
    ({"draft_max_new_tokens": -1}, "draft_max_new_tokens"),
    ({"ensure_answer": "no"}, "true or false"),
    ({"restart_think_text": "x" * 300}, "200 characters"),
    ({"end_of_thinking_text": "Hmm"}, "end_of_thinking_text"),
    ({"thinking_format": "plain"}, "reasoning parser"),
    ({"enabled": False, "tau_a": 1}, "no effect"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--tau-a", "0.01", "--tau-r", "0.003", "--max-model-len", "256", "--kv-cache-memory-bytes", "1536K")
    # So few tokens a step that replays are split.
    with serving(tmp_path_factory.mktemp("qwen3"), MODELS / "qwen3", *flags, "--max-num-batched-tokens", "96") as own:
        yield own


def reference(questions, **options):
    return run("qwen3", questions, **{"show_draft": "never"} | options).traces


def gathered(chunks, index=0):
    """The texts of a stream by field, how many pieces each came in, and its last entry."""
    entries = [entry for chunk in chunks for entry in chunk.choices if entry.index == index]
    fields = ("content", "reasoning", "copt_draft")
    pieces = {name: [text for entry in entries if (text := getattr(entry.delta, name, None))] for name in fields}
    return {name: "".join(texts) or None for name, texts in pieces.items()}, pieces, entries[-1]


def test_scores_and_verdicts_equal_the_recorded_ones_alone_and_at_once(server):
    cases = cases_of("qwen3")
    for case in cases:
        assert_as_recorded(case, server.recorded(case, max_thinking_tokens=2))
    crowd = list(islice(cycle(cases), 64))
    for case, trace in zip(crowd, at_once(server.recorded, crowd), strict=True):
        assert_as_recorded(case, trace)
    assert server.metric("vllm:prefix_cache_hits_total") > 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gate": "logprob", "tau_a": 0.01},
        {"gate": "entropy", "tau_a": 0.02, "record_gates": ["kappa"]},
        {"tau_a": -1.0, "max_thinking_tokens": 9},
        {"draft_max_new_tokens": 13},
        {"tau_a": -1.0, "task_type": "math"},
        {"tau_a": -1.0, "max_new_tokens": 75},
        {"max_new_tokens": 9},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:A draft would have been rejected")
def test_greedy_replies_equal_those_of_generate(server, options):
    own = {name: value for name, value in options.items() if name != "max_new_tokens"}
    replies = at_once(lambda text: server.ask(text, own, max_tokens=options.get("max_new_tokens", 160)), MIXED)
    for reply, want in zip(replies, reference(MIXED, **options), strict=True):
        choice = reply.choices[0]
        assert_same_trace(choice.copt, want)
        assert (choice.message.reasoning or "").rstrip() == want.thinking
        if "task_type" not in options:
            assert (choice.message.content or "") == want.answer
        assert choice.finish_reason == ("stop" if want.completed else "length")
        assert reply.usage.completion_tokens == want.total_tokens
        details = reply.usage.completion_tokens_details
        assert details.reasoning_tokens == want.thinking_tokens
        assert details.rejected_prediction_tokens == (0 if want.accepted else want.draft_steps)


def test_adaptive_equals_generate_while_the_draft_stays_hidden(server):
    options = {"show_draft": "adaptive", "tau_a": -1.0, "tau_r": -9.0}
    replies = at_once(lambda text: server.ask(text, options), MIXED)
    for reply, want in zip(replies, reference(MIXED, **options), strict=True):
        got = reply.choices[0].copt
        assert got["raw_ids"] == want.raw_ids
        # The first chunk starts from the ending token, which here sees itself.
        assert got["kappa_r"][1:] == [close(kappa) for kappa in want.kappa_r[1:]]


def test_adaptive_is_near_the_recorded_runs(server):
    cases = [case for case in cases_of("qwen3") if case["kappa_r"]]
    traces = at_once(lambda case: server.recorded(case, show_draft="adaptive"), cases)
    same = sum(trace["raw_ids"] == case["raw_ids"] for trace, case in zip(traces, cases, strict=True))
    print(f"adaptive: {same} of {len(cases)} rows have the recorded tokens")
    assert any(True in trace["visible"] for trace in traces)
    assert same >= 0.7 * len(cases)


@pytest.mark.parametrize("question", [EASY, HARD])
def test_a_stream_adds_up_to_the_whole_reply(server, question):
    whole = server.ask(question, {"return_draft": True})
    chunks = list(server.ask(question, {"return_draft": True}, stream=True, stream_options={"include_usage": True}))
    texts, _, last = gathered(chunks)
    message = whole.choices[0].message
    assert texts == {"content": message.content, "reasoning": message.reasoning, "copt_draft": message.copt_draft}
    assert not any(text[0].isspace() for text in texts.values() if text)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert (last.finish_reason, last.copt["accepted"]) == ("stop", question == EASY)
    assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens


def test_the_draft_the_thinking_and_the_answer_stream_in_pieces(server):
    _, pieces, _ = gathered(server.ask(HARD, {"return_draft": True}, stream=True))
    assert all(len(texts) > 1 for texts in pieces.values())


@pytest.mark.parametrize("options", [{"tau_a": "inf"}, THINK], ids=str)
def test_a_stop_string_cuts_the_answer_and_not_the_thinking(server, options):
    (want,) = reference([HARD], stop_strings=["r is", ","], tokenizer=load("qwen3")[1], **options)
    choice = server.ask(HARD, options, stop=["r is", ","]).choices[0]
    assert_same_trace(choice.copt, want)
    assert choice.message.content + choice.stop_reason == want.answer
    streamed = gathered(server.ask(HARD, options, stop=["r is", ","], stream=True))[0]
    assert streamed["content"] == choice.message.content


def test_a_seed_repeats_a_reply_and_its_choices_differ(server):
    def sample(**request):
        return server.ask(HARD, temperature=1.5, seed=7, n=4, **request)

    first, second = ([choice.copt["raw_ids"] for choice in sample().choices] for _ in range(2))
    assert first == second
    assert len(set(map(tuple, first))) > 1
    chunks = list(sample(stream=True))
    assert [gathered(chunks, index)[2].copt["raw_ids"] for index in range(4)] == first


@pytest.mark.parametrize("question", [EASY, HARD])
def test_logprobs_equal_those_of_generate(server, question):
    out = run("qwen3", [question], show_draft="never", output_logits=True)
    tokens = out.sequences[0, -len(out.logits) :].tolist()
    choice = server.ask(question, logprobs=True, top_logprobs=2).choices[0]
    assert choice.token_ids == tokens
    want = [float(logits[0].log_softmax(-1)[token]) for logits, token in zip(out.logits, tokens, strict=True)]
    assert [entry.logprob for entry in choice.logprobs.content] == [close(value) for value in want]
    assert len(choice.logprobs.content[-1].top_logprobs) == 2


@pytest.mark.parametrize("options", [{"tau_a": "inf"}, THINK, THINK | {"show_draft": "adaptive"}], ids=str)
def test_a_constraint_binds_the_draft_and_the_answer_but_not_the_thinking(server, options):
    allowed = load("qwen3")[1].encode("the answer is 9.<|im_end|>")
    choice = server.ask(EASY, options, {"allowed_token_ids": allowed}, max_tokens=60).choices[0]
    assert set(load("qwen3")[1].encode(choice.message.content)) <= set(allowed)
    assert options["tau_a"] == "inf" or "a 6" in choice.message.reasoning


def test_min_tokens_and_vetoes_equal_those_of_generate(server):
    (want,) = reference([EASY], min_new_tokens=30, tau_a="inf")
    assert_same_trace(server.ask(EASY, {"tau_a": "inf"}, {"min_tokens": 30}).choices[0].copt, want)
    close_marker = load("qwen3")[1].convert_tokens_to_ids("</think>")
    (want,) = reference([EASY], sequence_bias=[[[close_marker], 50.0]], **THINK)
    assert_same_trace(server.ask(EASY, THINK, logit_bias={close_marker: 50}).choices[0].copt, want)


def test_a_request_can_turn_copt_or_thinking_off(server):
    plain = server.ask(EASY, {"enabled": False}).choices[0]
    assert not hasattr(plain, "copt")
    assert "a 6" in plain.message.reasoning
    closed = server.ask(EASY, extra={"chat_template_kwargs": {"enable_thinking": False}}).choices[0]
    assert closed.copt["verdict"] == "no_draft"
    assert closed.message.content.endswith(" 9.")


@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_work_gets_a_400_that_names_it(server, stream):
    from openai import BadRequestError

    refused = [({"copt": options}, cause) for options, cause in BAD_OPTIONS]
    refused += [({"extra": {name: 1}}, name) for name in ("echo", "use_beam_search", "prompt_logprobs")]
    refused += [({"copt": {"show_draft": "adaptive"}, "presence_penalty": 1}, "presence_penalty"), ({"n": 129}, "`n`")]
    refused += [({"extra": {"allowed_token_ids": [3] * 1025}}, "allowed_token_ids")]
    for request, cause in refused:
        with pytest.raises(BadRequestError, match=cause):
            server.ask(EASY, stream=stream, **request)


def test_other_routes_say_that_they_do_not_run_copt(server):
    assert "CopT does NOT run on any other route" in server.log.read_text()
    assert server.post("/v1/completions", {"prompt": EASY, "max_tokens": 2})[0] == 200
    chat = [{"role": "user", "content": EASY}]
    for path, body in {"/v1/completions": {"prompt": EASY}, "/v1/responses": {"input": EASY}}.items():
        for key in ("copt_tau_a", "copt_step"):
            status, reply = server.post(path, body | {"max_tokens": 2, "vllm_xargs": {key: 1}})
            assert (status, key in reply["error"]["message"]) == (400, True)
    assert server.post("/invocations", {"messages": chat, "temperature": 0})[1]["choices"][0]["copt"]["accepted"]


def test_metrics_count_verdicts_scores_and_tokens(server):
    def read():
        drafts = [server.metric("copt:drafts_total", accepted=accepted) for accepted in ("true", "false")]
        tokens = [server.metric("copt:tokens_total", **labels) for labels in ({}, {"phase": "thinking"})]
        return [*drafts, *tokens, server.metric("copt:score_sum", gate="kappa")]

    before, traces = read(), [server.ask(question).choices[0].copt for question in (EASY, HARD)]
    totals = [sum(trace[name] for trace in traces) for name in ("total_tokens", "thinking_tokens", "kappa_a")]
    assert [now - then for now, then in zip(read(), before, strict=True)] == pytest.approx([1, 1, *totals])


def test_an_easy_request_behind_four_hard_ones_is_answered_first(server):
    def ended():
        return server.metric("copt:replies_total")

    before, hard = ended(), [server.ask(HARD, stream=True, **ENDLESS) for _ in range(4)]
    for stream in hard:
        next(stream)
    assert server.ask(EASY).choices[0].copt["accepted"]
    assert ended() == before + 1
    assert [gathered(stream)[2].finish_reason for stream in hard] == ["length"] * 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_request(server, stream):
    from openai import APITimeoutError

    before = server.metric("copt:replies_total", finish_reason="cancelled")
    if stream:
        with server.ask(HARD, stream=True, **ENDLESS) as chunks:
            next(chunks)
    else:
        with pytest.raises(APITimeoutError):
            server.ask(HARD, timeout=0.1, **ENDLESS)
    wait_for(lambda: server.metric("copt:replies_total", finish_reason="cancelled") == before + 1)
    wait_for(lambda: server.held() == [0] and server.metric("vllm:num_requests_running") == 0)


def test_500_mixed_requests_with_leaving_clients_bad_options_and_preemption(server):
    from openai import BadRequestError

    questions = [question for question, _ in sums(20, seed=3)]
    hidden = {"show_draft": "adaptive", "tau_r": -9.0, "max_thinking_tokens": 24}
    kinds = [{}, {"gate": "logprob", "tau_a": 0.01}, {"gate": "entropy", "tau_a": 0.02}, {"tau_a": -1.0}, hidden]
    expected = [reference(questions, **options) for options in kinds]
    preemptions = server.metric("vllm:num_preemptions_total")

    def client(number):
        rng = random.Random(number)
        kind, which = rng.randrange(len(kinds)), rng.randrange(len(questions))
        if number % 5 == 0:
            with server.ask(questions[which], kinds[kind] | {"return_draft": True}, stream=True) as chunks:
                list(islice(chunks, rng.randrange(24)))
        elif number % 10 == 1:
            options, cause = rng.choice(BAD_OPTIONS)
            with pytest.raises(BadRequestError, match=cause):
                server.ask(questions[which], options)
        else:
            reply = server.ask(questions[which], kinds[kind], stream=number % 2 == 0)
            entry, want = gathered(reply)[2] if number % 2 == 0 else reply.choices[0], expected[kind][which]
            assert (entry.copt["raw_ids"], entry.copt["score"]) == (want.raw_ids, close(want.score))

    at_once(client, range(500), clients=48)
    print(f"preemptions: {server.metric('vllm:num_preemptions_total') - preemptions}")
    assert server.metric("vllm:num_preemptions_total") > preemptions
    wait_for(lambda: server.held() == [0])
    assert server.metric("copt:waiting") == 0
    assert server.ask(EASY).choices[0].message.content.endswith(" 9.")
