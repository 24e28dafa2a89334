import random

import pytest
import torch
from slow_reference import assert_same
from testbed import CONFIRMING, HARD, MIXED, encode, load, run, usual
from tiny_models import family
from transformers import DynamicCache, StaticCache

from hf_copt import Int8Cache, cache_memory_bytes
from hf_copt.engine.cache.int8_store import GRANULARITIES, Int8Store
from hf_copt.engine.compat import cache_keyword


def with_cache(name, **settings):
    model = load(name)[0]
    return {cache_keyword(model): Int8Cache(model.config, **settings)}


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("window", [0, 5])
def test_a_store_follows_a_plain_tensor_through_random_operations(granularity, window):
    rng, store, plain = random.Random(0), Int8Store(window, granularity), torch.empty(3, 2, 0, 8)
    torch.manual_seed(0)
    for _ in range(120):
        operation, length = rng.random(), plain.shape[2]
        if operation < 0.7 or length - store.start < 9:
            new = torch.rand(3, 2, rng.choice([1, 1, 20]), 8) * 2 - 1
            store.append(new)
            plain = torch.cat([plain, new], 2)
            assert torch.equal(store.read(store.end - 1), new[:, :, -1:]) or not window
        elif operation < 0.8:
            store.forget(store.start + 4)
        elif operation < 0.85:
            store.crop(7)
            plain = plain[:, :, :-7]
        elif operation < 0.9:
            store.select([2, 0, 0])
            plain = plain[[2, 0, 0]]
        else:
            first = rng.randrange(store.start, length - 8)
            plain[1:2, :, first : first + 8] = torch.rand(1, 2, 8, 8)
            store.write(1, first, plain[1:2, :, first : first + 8])
        torch.testing.assert_close(store.read(store.start), plain[:, :, store.start :], atol=0.02, rtol=0)


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_each_token_is_quantised_once_however_it_arrives(granularity):
    columns, at_once, in_steps = torch.randn(1, 2, 200, 8), Int8Store(9, granularity), Int8Store(9, granularity)
    at_once.append(columns)
    for column in columns.split(1, 2):
        in_steps.append(column)
    assert torch.equal(at_once.read(0), in_steps.read(0))
    assert not torch.equal(at_once.read(0), columns)


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("step", [2048, 1])
def test_2048_tokens_take_at_most_0_58_of_the_bytes(granularity, step):
    config = family("Llama", num_hidden_layers=1).config
    small, standard = Int8Cache(config, granularity=granularity), DynamicCache(config=config)
    keys = torch.randn(1, 3, 2048, 64).bfloat16()
    standard.update(keys, keys.clone(), 0)
    for part in [keys[:, :, :1900], *keys[:, :, 1900:].split(1, 2)] if step == 1 else [keys]:
        small.update(part, part, 0)
    assert cache_memory_bytes(standard) == 2 * keys.nbytes
    assert 0.5 < cache_memory_bytes(small) / cache_memory_bytes(standard) <= 0.58


def test_any_cache_can_be_measured():
    model, _ = load("qwen3_5")
    caches = [DynamicCache(config=model.config), StaticCache(model.config, max_cache_len=100)]
    assert cache_memory_bytes(caches[0]) == 0
    for cache in caches:
        with torch.no_grad():
            model(torch.ones(1, 10, dtype=torch.long), **{cache_keyword(model): cache})
    column = 2 * 2 * 2 * 16 * 4  # layers, keys and values, heads, width, bytes
    assert cache_memory_bytes(caches[0]) > 10 * column
    assert cache_memory_bytes(caches[1]) - cache_memory_bytes(caches[0]) == 90 * column


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
def test_stock_generate_gives_the_same_tokens(name, options):
    model, tokenizer = load(name)
    inputs = {**encode(tokenizer, MIXED[:2]), "max_new_tokens": 25, **options}
    assert torch.equal(model.generate(**inputs, **with_cache(name, recent_window=4)), model.generate(**inputs))


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss"])
def test_assisted_decoding_crops_it(name):
    model, tokenizer = load(name)
    inputs = {**encode(tokenizer, [HARD]), "max_new_tokens": 30}
    assisted = model.generate(**inputs, prompt_lookup_num_tokens=3, **with_cache(name, recent_window=2))
    assert torch.equal(assisted, model.generate(**inputs))


@pytest.mark.parametrize("show_draft", ["adaptive", "never"])
def test_copt_is_exact_within_the_recent_window_and_close_beyond_it(name, show_draft):
    options = {"show_draft": show_draft, "tau_a": -1.0, "tau_r": -99.0, "max_thinking_tokens": 12}
    exact = run(name, MIXED[:2], **options).traces
    assert_same(run(name, MIXED[:2], **options, **with_cache(name)).traces, exact)
    rounded = run(name, MIXED[:2], **options, **with_cache(name, recent_window=0)).traces
    assert [trace.raw_ids for trace in rounded] == [trace.raw_ids for trace in exact]
    assert rounded[1].kappa_a != exact[1].kappa_a
    assert rounded[1].kappa_a == pytest.approx(exact[1].kappa_a, abs=0.05)
    assert_same(rounded[1:], run(name, MIXED[1:2], **options, **with_cache(name, recent_window=0)).traces, 1e-2)


def test_copt_goes_on_from_a_filled_int8_cache():
    model, tokenizer = load("gpt_oss")
    cache = with_cache("gpt_oss", recent_window=3)
    with torch.no_grad():
        model(encode(tokenizer, [HARD])["input_ids"][:, :26], **cache)
    assert run("gpt_oss", [HARD], **cache).traces[0].answer == usual("gpt_oss", [HARD])[0].answer
    assert next(iter(cache.values())).get_seq_length() == 26


def test_a_sliding_layer_stays_bounded():
    cache, column = Int8Cache(family("Mistral").config, recent_window=4), torch.randn(1, 2, 1, 8)
    sizes = []
    for _ in range(600):
        assert cache.update(column, column, 0)[0].shape[2] <= 12
        sizes.append(cache_memory_bytes(cache))
    assert max(sizes[300:]) <= max(sizes[:100])


@pytest.mark.parametrize("name", ["Llama", "Gemma 3", "DeepSeek-V3"])
def test_whole_blocks_stay_close_in_windows_sliding_layers_and_latent_attention(name):
    model = family(name, **({"sliding_window": 70} if name == "Gemma 3" else {}))
    ids = torch.randint(2, 140, (1, 135), generator=torch.Generator().manual_seed(0))
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    options |= {"custom_generate": "parallel_comp", "document_span": (1, 130)} if name == "Llama" else {}
    exact = model.generate(ids, **options).logits[1]
    for granularity in GRANULARITIES:
        cache = {cache_keyword(model): Int8Cache(model.config, 2, granularity)}
        assert 0 < (model.generate(ids, **options, **cache).logits[1] - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("options", [{"recent_window": -1}, {"granularity": "tokens"}])
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        with_cache("qwen3", **options)


def test_a_thought_confirms_its_draft_from_rounded_keys_too(name, toy_confirm):
    exact = run(name, [HARD], **CONFIRMING).traces[0]
    rounded = run(name, [HARD], **CONFIRMING, hedge=True, **with_cache(name, recent_window=0)).traces[0]
    assert rounded.confirmed and rounded.raw_ids == exact.raw_ids
    assert dict(rounded.confirmations) == pytest.approx(dict(exact.confirmations), abs=0.05)
