"""What the rows of a batch have in common is read once."""

# ruff: noqa: F811  (a test names an imported fixture as its parameter)

import random

import peft
import pytest
import torch
from prompt_reading import assert_equal, free_passes, generate, prompt_passes, text, tokens_in, unshared  # noqa: F401
from tiny_models import FAMILIES, build, family

from hf_copt import Int8Cache, PromptCache
from hf_copt.engine.compat import cache_keyword
from hf_copt.engine.prefill import prefiller

SYSTEM, EXAMPLES = text(30, 0), text(14, 1)
# A repeated row, a row that is the start of others, and rows that share more than all do.
ROWS = [
    SYSTEM + EXAMPLES + text(5, 2),
    SYSTEM + text(1, 3),
    SYSTEM + text(9, 4),
    SYSTEM + EXAMPLES + text(17, 5),
    SYSTEM + text(1, 3),
    SYSTEM + EXAMPLES[:6],
]
KINDS = ["Qwen3", "gpt-oss", "Qwen3.5"]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_results_are_those_of_reading_every_row(name, free_passes):
    model = family(name)
    with prompt_passes(model) as shapes:
        out = generate(model, ROWS)
    assert_equal(out, unshared(model, ROWS))
    assert tokens_in(shapes) == len(SYSTEM) + sum(len(row) - len(SYSTEM) for row in set(map(tuple, ROWS)))


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    "options",
    [
        {"cache_implementation": "static"},
        {"cache_implementation": "offloaded"},
        {"show_draft": "never"},
        {"side": "right"},
        {"prefill_chunk_size": 4},
    ],
    ids=str,
)
def test_they_are_with_every_cache_and_layout(name, options, monkeypatch):
    monkeypatch.setitem(prefiller.MIN_SAVED_TOKENS, "cpu", 12)
    monkeypatch.setitem(prefiller.PIECE_TOKENS, "cpu", 16)
    model = family(name)
    with prompt_passes(model) as shapes:
        out = generate(model, ROWS, **options)
    assert_equal(out, unshared(model, ROWS, **options | {"prefill_chunk_size": None}))
    assert shapes[0][0] == 1
    assert max(width for _, width in shapes[:-1]) <= options.get("prefill_chunk_size", 16)


@pytest.mark.parametrize("name", KINDS)
def test_the_prompt_sees_its_prefix_unrounded_under_an_int8_cache(name, free_passes):
    model = family(name)
    small = {cache_keyword(model): Int8Cache(model.config, recent_window=2)}
    out, expected, plain = generate(model, ROWS, **small), unshared(model, ROWS, **small), generate(model, ROWS)
    assert_equal(out, expected, tolerance=5e-3)  # a value may round the other way
    assert not torch.allclose(torch.stack(out.logits), torch.stack(plain.logits), atol=5e-3)


@pytest.mark.parametrize("name", [*KINDS, "Jamba"])
def test_each_prompt_is_read_once_for_all_its_sequences(name):
    model, rows = family(name), [text(12, 0), text(7, 1)]
    options = {"do_sample": True, "num_return_sequences": 3}
    with prompt_passes(model) as shapes:
        torch.manual_seed(0)
        out = generate(model, rows, **options)
    torch.manual_seed(0)
    assert_equal(out, unshared(model, rows, **options))
    assert shapes == [(2, 12)]
    assert len({tuple(row) for row in out.sequences.tolist()}) == 6


@pytest.mark.parametrize(
    ("name", "lengths", "expected"),
    [
        ("Qwen3", (20, 3, 9), [(3, 40)]),  # a pass would cost more than the prefix does
        ("Qwen3", (150, 3, 9), [(3, 170)]),
        ("Qwen3.5", (20, 3, 9), [(3, 40)]),
    ],
)
def test_a_short_prefix_is_left_to_the_one_pass(name, lengths, expected):
    model = family(name)
    with prompt_passes(model) as shapes:
        generate(model, [text(20, 0) + text(length, seed) for seed, length in enumerate(lengths)], max_new_tokens=2)
    assert shapes == expected


@pytest.mark.parametrize(
    ("name", "expected"), [("Qwen3", [(1, 300), (1, 191), (3, 9)]), ("Qwen3.5", [(1, 300), (1, 191), (2, 6), (3, 3)])]
)
def test_a_long_row_does_not_make_the_others_read_the_prefix_again(name, expected):
    model, rows = family(name), [text(300, 0) + text(length, seed) for seed, length in enumerate((200, 3, 9))]
    with prompt_passes(model) as shapes:
        out = generate(model, rows)
    assert shapes == expected
    assert_equal(out, unshared(model, rows))


def test_rows_share_only_under_the_same_adapter(free_passes):
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", target_modules=["v_proj"])
    model = peft.get_peft_model(family("Qwen3"), config).eval()
    rows = [SYSTEM + text(4, seed) for seed in (1, 1, 2, 2)]
    options = {"adapter_names": ["default", "__base__", "__base__", "default"]}
    with prompt_passes(model) as shapes:
        out = generate(model, rows, **options)
    assert_equal(out, unshared(model, rows, **options))
    assert shapes == [(1, 30), (1, 30), (4, 4)]


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 4.0, 8.0]},
        {"rope_type": "dynamic", "factor": 4.0},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_a_prefix_gets_the_rotation_of_the_whole_batch(rope, free_passes):
    kind, limit = ("phi3", "original_") if rope["rope_type"] == "longrope" else ("llama", "")
    settings = {f"{limit}max_position_embeddings": 40, "rope_parameters": rope | {"rope_theta": 1e4}}
    assert_equal(generate(build(kind, **settings), ROWS), unshared(build(kind, **settings), ROWS))


def test_positions_of_the_callers_own_are_kept(free_passes):
    model, rows = family("Qwen3"), [SYSTEM + text(4, seed) for seed in (1, 2)]
    options = {"position_ids": torch.arange(34) * torch.tensor([[1], [2]])}
    assert_equal(generate(model, rows, **options), unshared(model, rows, **options))


@pytest.mark.parametrize("name", ["Mistral", "Qwen3.5", "Jamba"])
def test_any_batches_with_a_cache_or_none_get_the_logits_of_one_pass(name, monkeypatch):
    model, cache, rng = family(name), PromptCache(), random.Random(0)
    for _ in range(12):
        monkeypatch.setitem(prefiller.MIN_SAVED_TOKENS, "cpu", rng.choice((1, 5, 50)))
        monkeypatch.setitem(prefiller.PIECE_TOKENS, "cpu", rng.choice((5, 99)))
        rows = [rng.choices((3, 4), (9, 1), k=rng.randint(1, 25)) for _ in range(rng.randint(1, 5))]
        out = generate(model, rows, prompt_cache=rng.choice((cache, cache, None)), max_new_tokens=2)
        assert_equal(out, unshared(model, rows, max_new_tokens=2))


def test_a_hook_that_steers_the_last_position_sees_each_prompt_whole(free_passes):
    def steer(module, args, output):
        output[:, -1] *= -1

    model, rows = family("Qwen3"), [text(30, 0) + text(4, seed) for seed in (1, 2)]
    model.model.layers[0].register_forward_hook(steer)
    assert_equal(generate(model, rows), unshared(model, rows))
    with pytest.warns(UserWarning, match="forward hooks"):
        assert_equal(generate(model, rows, prompt_cache=PromptCache()), unshared(model, rows))
