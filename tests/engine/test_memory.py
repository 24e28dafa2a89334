"""What the cache holds and copies as a call goes on."""

import pytest
import torch
from testbed import EASY, HARD, MIXED, encode, load, run
from tiny_models import family

from hf_copt import cache_memory_bytes
from hf_copt.engine.decoding import batch, loop


@pytest.fixture
def each_step(monkeypatch):
    """Registers a function to call with the batch after each step. Returns the list of its results."""

    def register(look):
        feed, seen = batch.Batch.feed, []
        monkeypatch.setattr(batch.Batch, "feed", lambda self, *args: feed(self, *args) or seen.append(look(self)))
        return seen

    return register


def test_no_step_moves_the_keys_even_when_rows_finish(each_step):
    seen = each_step(lambda b: (len(b.rows), b.cache.attention[0].stores[0].buffer.data_ptr()))
    run("qwen3", MIXED)
    assert len({rows for rows, _ in seen}) > 2
    assert len({address for _, address in seen}) == 1


def test_scoring_leaves_the_cache_as_it_was(name, monkeypatch):
    def state(cache):
        tensors = [t for layer in cache.attention for t in (layer.keys, layer.values)]
        return [t.clone() for t in tensors + [t for layer in cache.recurrent for t in layer.states()]]

    def score(running):
        before, due = state(running.cache), any(row.due for row in running.rows)
        score_due(running)
        checks.extend([all(map(torch.equal, before, state(running.cache)))] if due else [])

    score_due, checks = loop.score_due, []
    monkeypatch.setattr(loop, "score_due", score)
    run(name, [HARD, EASY, HARD], tau_a=-1.0, max_thinking_tokens=12)
    assert len(checks) > 3
    assert all(checks)


def test_padding_and_erased_drafts_are_freed_once_no_row_sees_them(each_step):
    _, tokenizer = load("qwen3")
    seen = each_step(lambda b: (b.cache.get_seq_length(), bool(b.mask.all())))
    trace = run("qwen3", [MIXED[2], HARD], tau_a=-1.0, show_draft="never", max_thinking_tokens=9).traces[1]
    prompt = encode(tokenizer, [HARD])["input_ids"].shape[1]
    assert seen[-1] == (prompt + trace.total_tokens - trace.draft_steps - 1, True)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_sliding_layers_stay_bounded_through_long_thinking(each_step, cache):
    model, (_, tokenizer) = family("Mistral", num_hidden_layers=1), load("qwen3")
    seen = each_step(lambda b: cache_memory_bytes(b.cache))
    options = {"draft_max_new_tokens": 40, "ensure_answer": False, "eos_token_id": 999, "tokenizer": tokenizer}
    options |= {"custom_generate": "copt", "max_new_tokens": 620, "return_dict_in_generate": True}
    (trace,) = model.generate(**encode(tokenizer, [EASY]), cache_implementation=cache, **options).traces
    assert max(seen[400:]) <= 1.2 * max(seen[:100])
    options["max_new_tokens"] = 330
    (short,) = model.generate(**encode(tokenizer, [EASY]), **options).traces
    assert trace.raw_ids[:331] == short.raw_ids
