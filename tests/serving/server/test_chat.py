"""Chat completions against `generate`, and the fields that only they have."""

from itertools import cycle, islice

import pytest
from testbed import EASY, HARD, MIXED, load, run
from vllm_support import BAD_OPTIONS, assert_as_recorded, assert_same_trace, at_once, cases_of, close, reference

pytestmark = pytest.mark.vllm

THINK = {"tau_a": "-inf"}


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
        {"judge_after": 6, "gate": "logprob", "tau_a": 0.01},
        {"give_up": 0.01, "gate": "logprob", "tau_a": 0.01},
        {"draft": False},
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
        assert (choice.message.reasoning or "") == want.thinking
        if "task_type" not in options:
            assert (choice.message.content or "") == want.answer
        assert choice.finish_reason == ("stop" if want.completed else "length")
        assert reply.usage.completion_tokens == (len(choice.token_ids) if want.stood else want.total_tokens)
        details = reply.usage.completion_tokens_details
        assert details.reasoning_tokens == want.thinking_tokens
        assert details.rejected_prediction_tokens == (0 if want.stood else want.draft_steps)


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
    answer = choice.token_ids[-choice.copt["answer_tokens"] - (choice.finish_reason == "stop") :]
    assert choice.message.content.startswith("the") and set(answer) <= set(allowed)
    assert load("qwen3")[1].decode(answer, skip_special_tokens=True).strip() == choice.message.content
    assert options["tau_a"] == "inf" or "a 6" in choice.message.reasoning


def test_min_tokens_and_vetoes_equal_those_of_generate(server):
    (want,) = reference([EASY], min_new_tokens=30, tau_a="inf")
    assert_same_trace(server.ask(EASY, {"tau_a": "inf"}, {"min_tokens": 30}).choices[0].copt, want)
    close_marker = load("qwen3")[1].convert_tokens_to_ids("</think>")
    (want,) = reference([EASY], sequence_bias=[[[close_marker], 50.0]], **THINK)
    assert_same_trace(server.ask(EASY, THINK, logit_bias={close_marker: 50}).choices[0].copt, want)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_before_min_tokens_stays_in_the_text(server, stream):
    reply = server.ask(EASY, {"tau_a": "inf"}, {"min_tokens": 14}, stop=[" is"], stream=stream)
    content = gathered(reply)[0]["content"] if stream else reply.choices[0].message.content
    assert content == reference([EASY], tau_a="inf")[0].answer.rpartition(" is")[0]
    assert " is" in content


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
    refused += [({"copt": {"show_draft": "adaptive"}, "presence_penalty": 1}, "presence_penalty")]
    refused += [({"extra": {"allowed_token_ids": [3] * 1025}}, "allowed_token_ids")]
    refused += [({"n": 129, "temperature": 1}, "`n`")]
    for request, cause in refused:
        with pytest.raises(BadRequestError, match=cause):
            server.ask(EASY, stream=stream, **request)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("begun", "field"), [("the sum of", "content"), ("<think>\n a 3", "reasoning")])
def test_a_begun_answer_or_thought_goes_on_in_its_own_field_with_its_space(server, begun, field, stream):
    chat = [{"role": "user", "content": "sum a 3 b 5"}, {"role": "assistant", "content": begun}]
    reply = server.client.chat.completions.create(
        model=server.model,
        messages=chat,
        temperature=0,
        max_tokens=60,
        stream=stream,
        extra_body={"continue_final_message": True, "add_generation_prompt": False},
    )
    texts = gathered(reply)[0] if stream else reply.choices[0].message.model_dump()
    assert texts[field].startswith(" is 3" if field == "reasoning" else " a")
    assert texts["content"] and bool(texts["reasoning"]) == (field == "reasoning")


def test_a_request_may_choose_markers_that_vllm_s_parser_does_not_know(server):
    options = THINK | {"restart_think_text": "<think>\n a", "restart_end_think_text": "."}
    (want,) = reference([EASY], **options)
    message = server.ask(EASY, options).choices[0].message
    assert (message.reasoning, message.content) == (want.thinking, want.answer)


def test_invocations_run_copt(server):
    reply = server.post("/invocations", {"messages": [{"role": "user", "content": EASY}], "temperature": 0})[1]
    assert reply["choices"][0]["copt"]["accepted"]
