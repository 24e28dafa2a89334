"""Replays that ride in a step's pass, against replays in passes of their own."""

import pytest
from slow_reference import assert_same
from testbed import encode, load, run, sums
from tiny_models import FAMILIES, end_drafts, family

from hf_copt.engine.steps import carrying

QUESTIONS = [question for question, _ in sums(12)]


@pytest.mark.parametrize("cache", ["dynamic", "quantized", "offloaded"])
@pytest.mark.parametrize("name", ["qwen3", "gpt_oss"])
def test_only_drafts_need_passes_of_their_own(name, cache, monkeypatch):
    carried = run(name, QUESTIONS, tau_a=-1.0, cache_implementation=cache)
    monkeypatch.setattr(carrying, "MODEL_TYPES", ())
    apart = run(name, QUESTIONS, tau_a=-1.0, cache_implementation=cache)
    assert_same(carried.traces, apart.traces)
    steps = max(trace.total_tokens for trace in carried.traces) - 1
    assert carried._passes == steps + len({trace.draft_steps for trace in carried.traces}) < apart._passes


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_layer_types_that_the_model_does_not_read_change_nothing(cache):
    tokenizer = load("qwen3")[1]
    options = {"custom_generate": "copt", "tokenizer": tokenizer, "tau_a": -1e9, "logits_processor": [end_drafts]}
    listed, plain = (
        model.generate(**encode(tokenizer, QUESTIONS[:2]), max_new_tokens=50, cache_implementation=cache, **options)
        for model in (family("Llama", layer_types=["full_attention"] * 2), family("Llama"))
    )
    assert listed.tolist() == plain.tolist()


def test_every_model_that_carries_replays_is_checked_against_the_slow_reference():
    assert set(carrying.MODEL_TYPES) <= {model_type for model_type, _ in FAMILIES.values()}
