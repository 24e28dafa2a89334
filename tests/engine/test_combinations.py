"""Greedy float32: a row is the same alone on the plain path as under any mix of the ways to save time."""

import math
import random
from functools import cache

import pytest
import torch
from scripted import Recorder
from testbed import EXIT_TEXT, NAMES, SELF_CHECK, load, question

import hf_copt

SEEDS = 12  # for each model
CONFIRMING_SEEDS = 4  # those after them, with `confirm` and room for it
SAME = (
    *("raw_ids", "draft", "thinking", "answer", "accepted", "verdict", "visible", "thinking_end", "finish_reason"),
    *("draft_steps", "thinking_tokens", "answer_tokens", "result"),
)


@cache
def prompt_cache(name):
    return hf_copt.PromptCache(400_000)


def digits(rng):
    return question([rng.randrange(10) for _ in range(rng.randint(2, 12))])


def chat(rng):
    """The same few beginnings recur, so that rows and calls have prefixes in common."""
    earlier, turns = random.Random(rng.randrange(2)), []
    for _ in range(rng.choice([0, 0, 1, 6])):
        turns += [{"role": "user", "content": digits(earlier)}, {"role": "assistant", "content": "the answer is 7."}]
    return [*turns, {"role": "user", "content": digits(rng)}]


class Cycle:
    """A grammar with a state: six tokens, every second a number, and then the end."""

    def __init__(self, end):
        self.end, self.calls = end, 0

    def __call__(self, ids, scores):
        self.calls += 1
        allowed = [self.end] if self.calls > 6 else list(range(35, 144) if self.calls % 2 else range(12, 23))
        kept = torch.full_like(scores, -math.inf)
        kept[:, allowed] = scores[:, allowed].clamp_min(-99)
        return kept


def method(rng, end, confirming):
    """Options that decide the reply."""
    options = {
        "gate": rng.choice(["kappa", "kappa", "logprob", "entropy", "mixed"]),
        "tau_a": rng.choice([-math.inf, -math.inf, -math.inf, 0.003, 0.02]),
        "max_new_tokens": rng.choice([rng.choice([1, 9, 30]), 45, 60, 80]),
        "show_draft": rng.choice(["adaptive", "never", "never", "never"]),
        "tau_r": 0.003,
        "early_exit_text": EXIT_TEXT,
    }
    if options["gate"] == "mixed":
        options |= SELF_CHECK
    extras = {
        "early_exit": [0.0, 0.5],
        "wrap_up": [True],
        "draft": [False],
        "judge_after": [2, 4],
        "draft_max_new_tokens": [1, 2, 4],
        "max_thinking_tokens": [0, 5, 17],
        "ensure_answer": [False],
        "task_type": ["math"],
        "repetition_penalty": [1.3],
        "no_repeat_ngram_size": [3],
        "min_new_tokens": [14, 29],
        "stop_strings": [[" is"], ["."]],
        "min_answer_tokens": [2, 9],
        "begin_suppress_tokens": [[13]],
        "constraint_factory": [lambda: Cycle(end)],
    }
    if confirming:
        options |= {"confirm": rng.choice([0.0, 0.0, 0.0, 0.5]), "show_draft": "never", "tau_a": -math.inf}
        options["max_new_tokens"] = rng.choice([70, 100])
        for name in ("draft", "judge_after", "draft_max_new_tokens", "max_thinking_tokens", "task_type"):
            del extras[name]  # nothing could be confirmed
    return options | {name: rng.choice(extras[name]) for name in rng.sample(sorted(extras), rng.choice([0, 1, 2, 3]))}


def savings(rng, name, options, rows):
    """Options that must not."""
    chosen = {"streamer": Recorder()}
    if options["show_draft"] == "never":
        chosen["hedge"] = rng.choice([True, True, 1, 3])
    if "early_exit" not in options and rng.random() < 0.7:
        chosen["early_exit"] = math.inf
    if rng.random() < 0.5:
        chosen["prompt_cache"] = prompt_cache(name)
    if rows == 1 and name != "qwen3_5" and rng.random() < 0.6:
        chosen["prompt_lookup_num_tokens"] = rng.choice([1, 4, 30])
    elif rng.random() < 0.4:
        chosen |= {"cache_implementation": "static", "disable_compile": True}
    return chosen


def generate(name, chats, **options):
    model, tokenizer = load(name)
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    outputs = {"return_dict_in_generate": True, "output_logits": True}
    out = model.generate(**inputs, custom_generate="copt", tokenizer=tokenizer, **outputs, **options)
    return out, out.sequences[:, inputs["input_ids"].shape[1] :]


def check(name, seed):
    """Compare one random call, and return its traces."""
    rng = random.Random(f"{name} {seed}")
    options = method(rng, load(name)[1].eos_token_id, seed >= SEEDS)
    chats = [chat(rng) for _ in range(rng.choice([1, 1, 2, 3]))]
    fast = savings(rng, name, options, len(chats))
    got, got_ids = generate(name, chats, **options, **fast)
    where = seed, options, fast
    assert torch.equal(fast["streamer"].tokens(), got.sequences), where
    for row, trace in enumerate(got.traces):
        want, (ids,) = generate(name, [chats[row]], **options)
        (plain,) = want.traces
        assert [getattr(trace, field) for field in SAME] == [getattr(plain, field) for field in SAME], where
        assert trace.scores == pytest.approx(plain.scores, abs=3e-4, rel=5e-3), where
        assert dict(trace.confirmations) == pytest.approx(dict(plain.confirmations), abs=3e-4, rel=5e-3), where
        assert got_ids[row].tolist() == ids.tolist() + [0] * (got_ids.shape[1] - len(ids)), where
        logits = torch.stack(got.logits)[: len(ids), row]
        torch.testing.assert_close(logits, torch.cat(want.logits), atol=5e-3, rtol=1e-3, msg=str(where))
        if fast.get("hedge") is True:
            assert trace.steps == max(plain.draft_steps, plain.total_tokens - plain.draft_steps) or not options.get(
                "ensure_answer", True
            ), where
    return got.traces


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", NAMES)
def test_side_passes_hedges_and_other_savings_change_no_reply(name, toy_confirm):
    traces = [trace for seed in range(SEEDS + CONFIRMING_SEEDS) for trace in check(name, seed)]
    assert any(trace.hedged_tokens for trace in traces) and any(trace.readiness for trace in traces)
    assert any(trace.confirmed for trace in traces)


def check_refill(name, seed):
    """Compare one random call with and without a limit on its running rows, and return its traces."""
    rng = random.Random(f"refill {name} {seed}")
    options = method(rng, load(name)[1].eos_token_id, seed >= SEEDS)
    chats, slots = [chat(rng) for _ in range(rng.choice([4, 5]))], rng.choice([1, 2, 2, 3, 3])
    fast = savings(rng, name, options, slots) | {"streamer": None, "max_running_rows": slots}
    if rng.random() < 0.3:
        options["stopping_criteria"] = [hf_copt.GenerationGuard(None, None, 1, block_size=2, repeats=4)]
    (got, _), (want, _) = generate(name, chats, **options, **fast), generate(name, chats, **options)
    where = seed, options, fast
    assert torch.equal(got.sequences, want.sequences), where
    torch.testing.assert_close(got.logits, want.logits, atol=5e-3, rtol=1e-3, msg=str(where))
    for trace, plain in zip(got.traces, want.traces, strict=True):
        assert [getattr(trace, field) for field in SAME] == [getattr(plain, field) for field in SAME], where
        assert trace.scores == pytest.approx(plain.scores, abs=3e-4, rel=5e-3), where
        assert dict(trace.confirmations) == pytest.approx(dict(plain.confirmations), abs=3e-4, rel=5e-3), where
        chunks, plain_chunks = ([score or 0.0 for score in each.kappa_r] for each in (trace, plain))
        assert chunks == pytest.approx(plain_chunks, abs=3e-4, rel=5e-3), where
    return got.traces


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", NAMES)
def test_refill_changes_no_reply(name, toy_confirm):
    traces = [trace for seed in range(SEEDS + CONFIRMING_SEEDS) for trace in check_refill(name, seed)]
    assert any(trace.thinking for trace in traces) and any(trace.readiness for trace in traces)
    assert any(trace.confirmed for trace in traces)
