"""Jobs on the public interfaces, without vLLM: a transformers model answers each request from its tokens alone."""

import math
import random
from itertools import islice, pairwise
from types import SimpleNamespace

import pytest
import torch
from testbed import EASY, EXIT_TEXT, HARD, SELF_CHECK, SMOL, encode, load, run
from vllm_support import assert_same_trace

from hf_copt.core.rows import draft
from hf_copt.serving import scoring
from hf_copt.serving.scoring import after_mask, least_entropy
from hf_copt.serving.service import Service

PARAMS = {
    **dict.fromkeys(("seed", "logprobs", "logit_bias", "extra_args", "watermarking", "thinking_token_budget")),
    **dict.fromkeys(
        ("structured_outputs", "allowed_token_ids", "repetition_detection", "trace_decode_token_ids", "stream_interval")
    ),
    **dict.fromkeys(("prompt_logprobs", "prompt_logprob_token_ids", "logprob_token_ids")),
    **dict.fromkeys(("temperature", "top_k", "min_p", "presence_penalty", "frequency_penalty", "min_tokens"), 0),
    "n": 1,
    "top_p": 1,
    "repetition_penalty": 1,
    "ignore_eos": False,
    "max_tokens": 160,
    "stop": [],
    "stop_token_ids": [],
    "bad_words": [],
}


def service_for(name):
    model, tokenizer = load(name)
    described = SimpleNamespace(
        model=name,
        max_model_len=512,
        max_logprobs=20,
        logprobs_mode="raw_logprobs",
        hf_text_config=model.config.get_text_config(),
        get_vocab_size=lambda: model.config.get_text_config().vocab_size,
        try_get_generation_config=model.generation_config.to_diff_dict,
    )
    config = SimpleNamespace(
        model_config=described,
        parallel_config=SimpleNamespace(worker_extension_cls=""),
        structured_outputs_config=SimpleNamespace(reasoning_parser=""),
        scheduler_config=SimpleNamespace(max_num_seqs=4),
    )
    return Service(config, tokenizer)


def entries(logprobs, token, top, named=()):
    ids = [token, *logprobs.topk(top).indices.tolist(), *named]
    return {own: SimpleNamespace(logprob=float(logprobs[own])) for own in ids}


@torch.no_grad()
def answer(model, request):
    """Greedy outputs, one token at a time."""
    params, ids = request.params, request.ids
    for count in range(1, params["max_tokens"] + 1):
        out = model(torch.tensor([ids]), use_cache=False)
        logprobs, scores = out.logits[0].log_softmax(-1), out.logits[0, -1].clone()
        for token, bias in (params.get("logit_bias") or {}).items():
            scores[token] += bias
        if count <= params.get("min_tokens", 0):
            scores[params["stop_token_ids"]] = -math.inf
        token = max(params.get("allowed_token_ids") or range(len(scores)), key=scores.tolist().__getitem__)
        top, named = params.get("logprobs"), params.get("logprob_token_ids", ())
        chosen = None if top is None and not named else [entries(logprobs[-1], token, top or 0, named)]
        yield SimpleNamespace(
            outputs=[SimpleNamespace(token_ids=[token], logprobs=chosen, finish_reason=None)],
            finished=count == params["max_tokens"] or token in params.get("stop_token_ids", ()),
            num_cached_tokens=0,
            num_cache_creation_tokens=0,
        )
        ids = [*ids, token]


def served(name, question, options, spare=True, hedge_pace=1, **params):
    """The trace as a dict, and the requests that it took, each of which made one token a step, unless a hedge's."""
    model, tokenizer = load(name)
    service, prompt = service_for(name), encode(tokenizer, [question])["input_ids"][0].tolist()
    (job,) = service.jobs(prompt, SimpleNamespace(**PARAMS | params), service.config(options))
    sent = {}
    while wanted := job.poll(spare):
        for request in wanted:
            assert not request.finished and request.worker_args.keys() <= {"job"}
            request.take(next(sent.setdefault(request, answer(model, request))))
            if job.row.hedge and request.ids == prompt + job.row.markers.open:
                for output in islice(sent[request], hedge_pace - 1):
                    request.take(output)
    return job.row.trace().to_dict(), list(sent)


@pytest.mark.parametrize(("question", "tau_a", "requests"), [(EASY, 0.01, 1), (HARD, 0.001, 2)])
def test_a_reply_equals_that_of_generate_and_takes_one_or_two_requests(name, question, tau_a, requests):
    options = {"gate": "logprob", "tau_a": tau_a}
    trace, sent = served(name, question, options)
    assert_same_trace(trace, run(name, [question], **options).traces[0])
    assert len(sent) == requests


@pytest.mark.parametrize(
    ("options", "params", "arguments"),
    [
        ({"max_thinking_tokens": 5}, {}, {}),
        ({}, {"thinking_token_budget": 5}, {"max_thinking_tokens": 5}),
        ({"draft_max_new_tokens": 4, "task_type": "math"}, {}, {}),
        ({"ensure_answer": False}, {"max_tokens": 40}, {"max_new_tokens": 40}),
        ({}, {"stop": [" is"]}, {"stop_strings": [" is"]}),
        ({"tau_a": math.inf}, {"min_tokens": 40}, {"min_new_tokens": 40}),
        ({}, {"logit_bias": {146: 40.0}, "max_tokens": 90}, {"sequence_bias": [[[146], 40.0]], "max_new_tokens": 90}),
        ({}, {"logit_bias": {145: 40.0}}, {"sequence_bias": [[[145], 40.0]]}),
    ],
    ids=str,
)
def test_budgets_stops_and_vetoes_equal_those_of_generate(options, params, arguments):
    options = {"gate": "logprob", "tau_a": -1.0} | options
    want = run("qwen3", [HARD], tokenizer=load("qwen3")[1], **options, **arguments).traces[0]
    assert_same_trace(served("qwen3", HARD, options, **params)[0], want)


@pytest.mark.parametrize("logprobs", [None, 2])
@pytest.mark.parametrize("gate", ["logprob", "entropy"])
def test_a_token_that_a_constraint_forces_is_no_doubt(gate, logprobs):
    allowed = load("qwen3")[1].encode(" 7")
    trace, sent = served("qwen3", EASY, {"gate": gate}, allowed_token_ids=allowed, stop=["7 7"], logprobs=logprobs)
    assert (trace["answer"], trace["score"], len(sent)) == ("7 7", pytest.approx(0, abs=1e-9), 1)


@pytest.mark.parametrize("size", [1, 5, 200])
def test_log_probabilities_among_allowed_tokens_are_exact_if_all_are_reported_and_never_too_high(size):
    logprobs = 3 * torch.randn(500, generator=torch.Generator().manual_seed(size)).double()
    logprobs, allowed = logprobs.log_softmax(-1), set(range(size))
    exact = float(logprobs[:size].log_softmax(-1)[0])
    assert after_mask(entries(logprobs, 0, 0, allowed), allowed)[0] == pytest.approx(exact)
    assert float(logprobs[0]) < after_mask(entries(logprobs, 0, 20), allowed)[0] <= exact + 1e-9


THINK = {"gate": "logprob", "tau_a": -1.0, "early_exit_text": EXIT_TEXT}
STAND = THINK | {"tau_a": 9.0}
HEDGED = ("hedged_tokens", "dropped_tokens", "steps")  # here a forced token takes no step


@pytest.mark.parametrize(
    ("options", "decodings"),
    [
        (THINK | {"early_exit": math.inf}, 2),
        (THINK | {"early_exit": 0.0}, 3),
        (THINK | {"draft": False, "gate": "kappa", "early_exit": math.inf}, 1),
        (THINK | {"hedge": True}, 2),
        (THINK | {"hedge": 2, "max_thinking_tokens": 1, "wrap_up": True}, 3),
        (THINK | {"hedge": True, "early_exit": 0.0, "gate": "mixed", **SELF_CHECK}, 3),
        (THINK | {"judge_after": 2}, 2),
        (THINK | {"give_up": -1.0, "hedge": True}, 2),
        (STAND | {"hedge": True}, 2),
        (STAND | {"judge_after": 2, "draft_max_new_tokens": 3, "gate": "self_check", **SELF_CHECK}, 1),
        (STAND | {"give_up": math.inf}, 1),
        (THINK | {"preset": "fast"}, None),
    ],
    ids=lambda own: " ".join(sorted(own.keys() - THINK.keys())) if isinstance(own, dict) else None,
)
def test_savings_give_the_reply_of_generate_and_start_no_request_again(options, decodings, monkeypatch):
    monkeypatch.setattr(draft, "GIVE_UP_FROM", 2)
    monkeypatch.setattr(draft, "GIVE_UP_EVERY", 2)
    trace, sent = served("qwen3", HARD, options)
    assert_same_trace(trace, run("qwen3", [HARD], tokenizer=load("qwen3")[1], **options).traces[0], HEDGED)
    assert decodings in (None, sum("stop_token_ids" in request.params for request in sent))
    assert bool(trace["hedged_tokens"] + trace["dropped_tokens"]) == ("hedge" in options or "preset" in options)
    assert bool(trace["readiness"]) == ("early_exit" in options)
    assert bool(trace["running_scores"]) == ("give_up" in options)


@pytest.mark.parametrize("hedge_pace", [0, 1, 4])
@pytest.mark.parametrize("asked", [{"confirm": 0.0}, {"confirm": 1.0, "early_exit": math.inf}], ids=str)
def test_a_confirmation_is_that_of_generate_however_quick_the_hedge(asked, hedge_pace, toy_confirm, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_PREFILLS", math.inf)  # this engine has no prefix cache
    trace, _ = served("qwen3", HARD, THINK | asked | {"hedge": hedge_pace > 0}, hedge_pace=hedge_pace)
    (want,) = run("qwen3", [HARD], **THINK, **asked).traces
    assert_same_trace(trace, want, HEDGED)
    assert want.confirmations and want.confirmed == (asked["confirm"] == 0)
    assert bool(trace["hedged_tokens"]) == bool(hedge_pace)


@pytest.mark.parametrize("cached", [False, True])
def test_side_passes_prefill_in_proportion_to_the_thought_and_all_run_if_it_is_cached(cached):
    """The engine is a script: a thought of 3,000 tokens that is never ready. Its cache has whole blocks of 16."""
    tokenizer, service = load("qwen3")[1], service_for("qwen3")
    service.model.max_model_len = 4096
    words = [token for token in range(tokenizer.vocab_size) if tokenizer.decode([token]).strip().isalnum()]
    rng, (comma,) = random.Random(0), tokenizer.encode(EXIT_TEXT["after"])
    config = service.config({"gate": "logprob", "draft": False, "early_exit": math.inf, "early_exit_text": EXIT_TEXT})
    prompt = encode(tokenizer, [HARD])["input_ids"][0].tolist()
    (job,) = service.jobs(prompt, SimpleNamespace(**PARAMS | {"max_tokens": 3000}), config)
    asked, prefilled = [], 0
    while wanted := job.poll():
        request = wanted[0]
        if named := request.params.get("logprob_token_ids"):
            request.cached_tokens, request.finished = cached * (len(request.ids) - 16), True
            request.tokens.append((0, dict.fromkeys(named, SimpleNamespace(logprob=-1.0))))
            asked.append(len(request.ids))
            prefilled += len(request.ids) - request.cached_tokens
        else:
            request.tokens.append((comma if len(job.row.raw) % 10 == 0 else rng.choice(words), {}))
    assert asked[-1] > 1800 and prefilled <= 5 * asked[-1]
    assert (sum(asked) > 12 * asked[-1]) == cached
    assert (len({later - earlier for earlier, later in pairwise(asked)}) == 1) == cached


def test_a_gate_function_sees_the_prompt():
    seen, tokenizer = [], load("qwen3")[1]
    served("qwen3", EASY, {"gate": lambda draft: seen.append(draft.prompt) or 0.0})
    assert seen == [tokenizer.decode(encode(tokenizer, [EASY])["input_ids"][0])]


def test_a_draft_under_a_grammar_is_scored_with_no_second_pass_over_the_prompt():
    trace, (request,) = served("qwen3", EASY, STAND, structured_outputs="grammar")
    assert trace["score"] > 0 and request.params["structured_outputs"] == "grammar"


def test_no_hedge_starts_without_spare_room():
    trace, sent = served("qwen3", EASY, STAND | {"hedge": True}, spare=False)
    assert (trace["dropped_tokens"], len(sent)) == (0, 1)


@pytest.mark.parametrize("options", [STAND, THINK | {"max_thinking_tokens": 0}], ids=["draft", "answer"])
def test_a_stop_string_is_passed_over_within_min_tokens(options):
    lengths = [served("qwen3", EASY, options, stop=[" is"], min_tokens=least)[0]["answer_tokens"] for least in (0, 14)]
    assert lengths[0] < 8 < lengths[1]


def test_thinking_has_a_seed_of_its_own():
    def seeds(**options):
        return [request.params["seed"] for request in served("qwen3", EASY, THINK | options, seed=7)[1]]

    first, second = seeds()
    assert first == 7 and second > 1 << 32
    assert seeds(hedge=True) == [first, second] and seeds(draft=False) == [second]


def test_the_self_check_equals_that_of_generate_and_the_entropy_is_a_little_less():
    options, question = {"gate": "mixed", "tau_a": math.inf}, "What is 2 + 2?"
    scores = served(SMOL, question, options)[0]["scores"]
    want = run(SMOL, [question], **options).traces[0].scores
    assert scores["self_check"] == pytest.approx(want["self_check"], abs=1e-3)
    assert 0.8 * want["entropy"] < scores["entropy"] <= want["entropy"]


@pytest.mark.parametrize("size", [3, 20, 21, 500])
def test_the_entropy_from_the_likeliest_tokens_is_a_bound_that_is_exact_with_all_of_them(size):
    logprobs = torch.randn(size, generator=torch.Generator().manual_seed(size)).double().log_softmax(-1)
    exact = float(-(logprobs.exp() * logprobs).sum())
    least = least_entropy(after_mask(entries(logprobs, 0, min(size, 20)), set()))
    assert least == pytest.approx(exact) if size <= 21 else least < exact


@pytest.mark.parametrize("options", [{}, {"gate": "logprob", "show_draft": "adaptive"}], ids=str)
def test_what_needs_the_worker_extension_is_refused_with_both_remedies(options):
    with pytest.raises(ValueError, match=r"--worker-extension.*'logprob'"):
        service_for("qwen3").config(options)
