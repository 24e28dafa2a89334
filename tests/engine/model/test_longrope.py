"""Models with a short and a long rotation, across the length at which they change."""

import pytest
import torch
from slow_reference import ChunkEnds, assert_same, check_scores
from testbed import load
from tiny_models import build, end_drafts
from transformers import DynamicCache

from hf_copt.engine.compat import cache_keyword

LONG = [1.0, 2.0, 4.0, 8.0]
INF = float("inf")


def phi(short=(1.0,) * 4, limit=32, **options):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": list(short), "long_factor": LONG}
    rope |= {"attention_factor": 1.2}
    return build("phi3", original_max_position_embeddings=limit, rope_parameters=rope, **options)


def prompts(*lengths):
    torch.manual_seed(1)
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(2, 100, mask.shape) * mask, "attention_mask": mask.long()}


def generate(model, inputs, **options):
    settings = {"tau_a": INF, "ensure_answer": False, "max_new_tokens": 24, "thinking_format": "qwen3"}
    settings |= {"custom_generate": "copt", "tokenizer": load("qwen3")[1], "return_dict_in_generate": True}
    return model.generate(**inputs, **settings | options)


@pytest.mark.parametrize("length", [20, 31, 32, 40])
def test_each_token_is_that_of_a_pass_with_no_cache(length):
    model, inputs = phi(), prompts(length)
    ids = torch.cat([inputs["input_ids"], torch.tensor([[147]])], 1)
    with torch.no_grad():
        for _ in range(24):
            ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    for options in ({}, {"prompt_lookup_num_tokens": 6}):
        assert generate(model, inputs, eos_token_id=999, **options).traces[0].raw_ids == ids[0, length:].tolist()


@pytest.mark.parametrize("window", [None, 12])
@pytest.mark.parametrize("options", [{}, {"show_draft": "never"}, {"cache_implementation": "static"}])
def test_encoding_again_keeps_what_each_token_saw(options, window):
    """With two equal rotations the change must alter nothing, whichever phase each row is in."""
    changing, steady = (phi(LONG, limit, sliding_window=window) for limit in (32, 1000))
    settings = {"tau_a": -INF, "tau_r": 1.0, "max_new_tokens": 40, "logits_processor": [end_drafts], **options}
    for lengths in ((22, 13, 7), (21, 20), (8, 6, 11)):
        inputs = prompts(*lengths)
        traces = generate(changing, inputs, **settings).traces
        assert_same(traces, generate(steady, inputs, **settings).traces)
    assert options.get("show_draft") or {shown for trace in traces for shown in trace.visible} == {True, False}


def test_a_short_rows_replay_keeps_the_rotation_of_its_batch():
    chunks, inputs = ChunkEnds(), prompts(40, 5)
    options = {"tau_a": -INF, "max_new_tokens": 20, "logits_processor": [end_drafts], "on_event": chunks}
    trace = generate(phi(), inputs, **options).traces[1]
    assert check_scores(phi(LONG), inputs["input_ids"][1, -5:].tolist(), trace, chunks.ends[1], 1, False) > 1


def test_a_cache_of_the_short_rotation_is_never_used_for_a_long_prompt():
    model, inputs = phi(), prompts(40)
    given = {cache_keyword(model): DynamicCache(config=model.config)}
    with torch.no_grad():
        model(inputs["input_ids"][:, :20], **given)
    assert_same(generate(model, inputs, **given).traces, generate(model, inputs).traces)
    with pytest.raises(ValueError, match="short rotation"):
        generate(model, inputs | {"input_ids": inputs["input_ids"][:, 20:]}, **given)


def test_padding_that_passes_the_limit_changes_nothing():
    model, ids = phi(), prompts(20)["input_ids"].expand(8, -1)
    padded = torch.nn.functional.pad(ids, (20, 0))
    traces = generate(model, {"input_ids": padded, "attention_mask": padded.sign()}, max_new_tokens=5).traces
    assert_same(traces, generate(model, {"input_ids": ids}, max_new_tokens=5).traces)


def test_a_model_that_leaves_no_cache_is_refused(monkeypatch):
    model = build("llama")
    prepare = model.prepare_inputs_for_generation

    def forgetful(input_ids, **kwargs):
        return prepare(input_ids, **kwargs | {cache_keyword(model): None, "use_cache": False})

    monkeypatch.setattr(model, "prepare_inputs_for_generation", forgetful)
    with pytest.raises(ValueError, match="did not leave the whole prompt"):
        generate(model, prompts(5))
