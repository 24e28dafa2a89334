"""A prefix that the rows of a batch share is read once."""

import pytest
import torch
from slow_reference import assert_same
from testbed import load
from tiny_models import end_drafts, family

from hf_copt.engine.prefill import shared_prefix


@pytest.mark.parametrize("name", ["Qwen3", "gpt-oss", "Gemma 4 with per-layer embeddings and shared keys", "GPT-2"])
def test_the_results_are_those_of_reading_every_row(name, monkeypatch):
    model, tokenizer = family(name), load("qwen3")[1]
    torch.manual_seed(0)
    prefix = torch.randint(2, 100, (70,)).tolist()
    rows = [prefix + torch.randint(2, 100, (length,)).tolist() for length in (1, 90, 5)]
    inputs, fed = tokenizer.pad({"input_ids": rows}, return_tensors="pt"), []
    options = {"tau_a": -9.0, "max_new_tokens": 20, "ensure_answer": False, "logits_processor": [end_drafts]}
    options |= {"custom_generate": "copt", "tokenizer": tokenizer, "return_dict_in_generate": True}
    with model.get_input_embeddings().register_forward_hook(lambda _, args, out: fed.append(tuple(args[0].shape))):
        traces = model.generate(**inputs, **options).traces
    assert fed[:2] == [(1, 70), (3, 90)]
    monkeypatch.setattr(shared_prefix, "MIN_SAVED_TOKENS", 1 << 20)
    assert_same(traces, model.generate(**inputs, **options).traces)
