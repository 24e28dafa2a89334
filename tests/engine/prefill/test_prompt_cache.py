"""A `PromptCache` changes how much is read, and nothing else."""

# ruff: noqa: F811  (a test names an imported fixture as its parameter)

import copy
import gc
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate
import peft
import pytest
import torch
from prompt_reading import assert_equal, free_passes, generate, prompt_passes, text, tokens_in, unshared  # noqa: F401
from slow_reference import assert_same
from testbed import EASY, HARD, MIXED, OPTIONS, load, run
from tiny_models import BASE, DELTA, FAMILIES, build, family
from torch.nn.modules.module import register_module_forward_hook
from transformers import DynamicCache, GenerationConfig, Qwen3_5Config, Qwen3_5ForConditionalGeneration, pipeline
from transformers.models.qwen3 import modeling_qwen3

import hf_copt
from hf_copt import Int8Cache, PromptCache
from hf_copt.backends.on_transformers import TransformersBackend
from hf_copt.backends.on_vllm import check_generation
from hf_copt.engine.compat import cache_keyword
from hf_copt.engine.prefill import model_state, prefiller, prefix_tree

FIRST = text(40, 0)
SECOND = FIRST + text(9, 1)
KINDS = ["Qwen3", "gpt-oss", "Qwen3.5"]
THINKING = {"max_new_tokens": 18}  # enough for a draft, its score and some thinking
TOKEN_BYTES = 2 * 2 * 2 * 8 * 4  # of the tiny Qwen3: layers, keys and values, heads, width, float32


def read(model, rows, cache, **options):
    """How many tokens a call reads. Its results must be those of a call with no cache."""
    options = {"max_new_tokens": 3} | options
    with prompt_passes(model) as shapes:
        out = generate(model, rows, prompt_cache=cache, **options)
    assert_equal(out, unshared(model, rows, **options))
    return tokens_in(shapes)


@pytest.mark.parametrize("name", FAMILIES)
def test_only_what_is_new_is_read(name, free_passes):
    model, cache = family(name), PromptCache()
    assert read(model, [FIRST], cache) == 40
    # A recurrent state is kept from before the last token.
    assert read(model, [SECOND], cache, **THINKING) in (9, 10)
    assert read(model, [SECOND], cache) == 1


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("implementation", [None, "static", "offloaded"])
def test_each_row_of_a_batch_goes_on_from_its_own_prefix(name, implementation, free_passes):
    model, cache, other = family(name), PromptCache(), text(25, 2)
    read(model, [FIRST, other], cache, cache_implementation=implementation)
    rows = [other + text(3, 3), text(6, 4), SECOND, SECOND]
    assert read(model, rows, cache, cache_implementation=implementation, **THINKING) in (3 + 6 + 9, 4 + 6 + 10)


@pytest.mark.parametrize("name", ["Qwen3-Next", "Qwen3.5", "Granite hybrid", "NemotronH", "LFM2"])
def test_a_new_row_is_padded_beside_one_with_a_recurrent_state(name, monkeypatch):
    monkeypatch.setitem(prefiller.MIN_SAVED_TOKENS, "cpu", 12)
    model, cache = family(name), PromptCache()
    read(model, [FIRST], cache)
    assert read(model, [SECOND, text(4, 2)], cache) == 2 * 10


def test_a_long_rest_is_read_in_pieces(monkeypatch):
    """One pass would need a mask of its length squared."""
    monkeypatch.setitem(prefiller.PIECE_TOKENS, "cpu", 16)
    model, cache, row = family("Qwen3"), PromptCache(), FIRST[:3] + text(40, 1)
    with prompt_passes(model) as shapes:
        out = [generate(model, [prompt], prompt_cache=cache) for prompt in (FIRST, row)][1]
    assert shapes == [(1, 40), (1, 16), (1, 16), (1, 8)]
    assert_equal(out, unshared(model, [row]))


def test_a_stepwise_model_does_not_stop_far_from_the_end(monkeypatch):
    monkeypatch.setitem(prefiller.MIN_SAVED_TOKENS, "cpu", 12)
    model, cache = family("Jamba"), PromptCache()
    read(model, [FIRST], cache)
    with prompt_passes(model) as shapes:
        generate(model, [FIRST[:20] + text(30, 1)], prompt_cache=cache)
    assert shapes == [(1, 49), (1, 1)]


def test_it_holds_full_precision_beside_an_int8_cache():
    model, cache = family("Qwen3"), PromptCache()
    small = {cache_keyword(model): Int8Cache(model.config, recent_window=2)}
    generate(model, [FIRST], prompt_cache=cache, **small)
    assert read(model, [SECOND], cache) == 9
    assert_equal(generate(model, [SECOND], prompt_cache=cache, **small), generate(model, [SECOND], **small), 5e-3)


@pytest.mark.parametrize(("name", "counts"), [("Qwen3", [5, 5]), ("Mistral", [5, 5]), ("Qwen3.5", [25, 5])])
def test_a_prompt_may_leave_an_earlier_one_anywhere(name, counts, free_passes):
    """That is far behind Mistral's window. A recurrent model learns where prompts part."""
    model, cache = family(name), PromptCache()
    read(model, [FIRST], cache)
    assert [read(model, [FIRST[:20] + text(5, seed)], cache) for seed in (1, 2)] == counts


def test_a_recurrent_model_keeps_its_state_after_the_system_message(free_passes):
    (model, tokenizer), cache = load("qwen3_5"), PromptCache()
    with prompt_passes(model) as shapes:
        for question in (EASY, MIXED[3]):
            shapes.clear()
            trace = hf_copt.ask(question, model, system=HARD, prompt_cache=cache, **OPTIONS)
    assert_same([trace], [hf_copt.ask(question, model, system=HARD, **OPTIONS)])
    rest = f"\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n<think>\n"
    assert tokens_in(shapes) == len(tokenizer.encode(rest))


def test_the_fifth_turn_of_a_chat_reads_only_what_the_template_changed_or_added(name, monkeypatch):
    model, prompts, prompt_ids = load(name)[0], [], TransformersBackend.prompt_ids
    options = OPTIONS | {"max_new_tokens": 40, "draft_max_new_tokens": 8}
    expected = list(hf_copt.chat(MIXED, model, prompt_cache=None, **options))
    monkeypatch.setattr(
        TransformersBackend, "prompt_ids", lambda *args: prompts.append(prompt_ids(*args)) or prompts[-1]
    )
    turns = hf_copt.chat(MIXED, model, **options)
    traces = [next(turns) for _ in range(4)]
    with prompt_passes(model) as shapes:
        traces.append(next(turns))
    assert_same(traces, expected)
    kept = prefix_tree.common_length(*prompts[3:])
    assert (kept < len(prompts[3])) == (name in ("qwen2", "qwen3_5"))  # their prompts open thinking
    assert tokens_in(shapes) == len(prompts[4]) - kept


def test_a_chat_that_starts_from_a_filled_cache_keeps_none_of_its_own():
    model, tokenizer = load("qwen3")
    given = {cache_keyword(model): DynamicCache(config=model.config)}
    with torch.no_grad():
        model(torch.tensor([tokenizer.encode("<|im_start|>user")]), **given)
    assert_same(list(hf_copt.chat([EASY], model, **OPTIONS, **given)), run("qwen3", [EASY]).traces)


def test_a_chat_with_a_quantised_cache_keeps_no_copy_at_full_precision(monkeypatch):
    monkeypatch.delattr(PromptCache, "_visit")
    (trace,) = hf_copt.chat([EASY], load("qwen3")[0], cache_implementation="quantized", **OPTIONS)
    assert trace.answer == run("qwen3", [EASY]).traces[0].answer


def test_the_commands_that_cannot_use_it_say_so(tmp_path):
    rows, options = [{"question": EASY, "answer": 3}], {"prompt_cache": PromptCache()}
    with pytest.raises(ValueError, match="`prompt_cache` cannot be stored"):
        hf_copt.evaluate(load("qwen3")[0], rows, tmp_path, grader="exact", **options)
    with pytest.raises(ValueError, match="`prompt_cache` does not work with --backend vllm"):
        check_generation(options)


def test_a_pipeline_shares_the_cache_that_it_was_built_with():
    (model, tokenizer), cache = load("qwen3"), PromptCache()
    options = {"custom_generate": "copt", "do_sample": False, **OPTIONS}
    pipe = pipeline("text-generation", model=model, tokenizer=tokenizer, prompt_cache=cache, **options)
    chat = [{"role": "user", "content": HARD}]
    first = pipe(chat)
    with prompt_passes(model) as shapes:
        assert pipe(chat) == first
    assert shapes == [(1, 1)]
    assert copy.deepcopy({"prompt_cache": cache})["prompt_cache"] is cache
    sent = pickle.loads(pickle.dumps(cache))
    assert (sent.max_bytes, sent.used_bytes) == (cache.max_bytes, 0) and cache.used_bytes


def test_a_shared_prefix_is_stored_once_and_the_least_recently_used_goes_first():
    model, cache = family("Qwen3"), PromptCache(max_bytes=75 * TOKEN_BYTES)
    a, b, c, d = (FIRST + text(10, seed) for seed in range(4))
    assert [read(model, [row], cache) for row in (a, b, c, a)] == [50, 10, 10, 1]
    assert cache.used_bytes == 70 * TOKEN_BYTES
    assert [read(model, [row], cache) for row in (d, a, c, b)] == [10, 1, 1, 10]
    assert cache.used_bytes <= cache.max_bytes


def test_a_prompt_that_is_too_large_keeps_its_beginning(monkeypatch):
    monkeypatch.setattr(prefix_tree, "NODE_TOKENS", 8)
    model, cache = family("Qwen3"), PromptCache(max_bytes=27 * TOKEN_BYTES)
    assert [read(model, [FIRST], cache) for _ in range(3)] == [40, 16, 16]


def held_bytes(cache):
    """Counted from the storages, so that a view of something larger would show."""
    nodes, tensors = [cache._tree._root], []
    for node in nodes:
        nodes += node.children.values()
        tensors += [tensor for layer in node.piece for tensor in layer]
        tensors += [tensor for layer in node.state or () for tensor in layer.states()]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


@pytest.mark.parametrize("name", ["Gemma 3", "Qwen3.5"])
def test_threads_share_a_cache_that_is_too_small_for_them(name, free_passes, monkeypatch):
    monkeypatch.setattr(prefix_tree, "NODE_TOKENS", 8)
    model, cache, rng = family(name), PromptCache(max_bytes=25_000), random.Random(0)
    batches = [[FIRST[: rng.randrange(40)] + text(12, rng.randrange(3)) for _ in range(2)] for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda rows: generate(model, rows, prompt_cache=cache, max_new_tokens=4), batches))
    for out, rows in zip(outs, batches, strict=True):
        assert_equal(out, unshared(model, rows, max_new_tokens=4))
    assert 0 < held_bytes(cache) == cache.used_bytes <= cache.max_bytes


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3.5"])
@pytest.mark.parametrize("failing", ["pass", "copy", "step"])
def test_a_failed_call_leaves_it_sound(name, failing, free_passes, monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    model, cache = family(name), PromptCache()
    read(model, [FIRST], cache)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if failing == "pass":
            patch.setattr(model.model.layers[-1].mlp.act_fn, "forward", fail)
        elif failing == "copy":
            patch.setattr(prefix_tree, "joined", fail)
        generate(model, [SECOND], prompt_cache=cache, on_event=fail if failing == "step" else None)
    assert read(model, [SECOND], cache) <= {"pass": 10, "copy": 49, "step": 1}[failing]
    assert held_bytes(cache) == cache.used_bytes


def test_another_model_is_refused_until_the_cache_is_cleared():
    model, cache = family("Qwen3"), PromptCache()
    read(model, [FIRST], cache)
    gone = weakref.ref(model)
    model = family("Qwen3")
    gc.collect()
    assert gone() is None
    with pytest.raises(ValueError, match="another model"):
        generate(model, [FIRST], prompt_cache=cache)
    cache.clear()
    assert cache.used_bytes == 0
    assert read(model, [FIRST], cache) == 40


def first_weight(model):
    return model.model.layers[0].self_attn.v_proj.weight


def edited(model):
    """A copy of that weight, which differs in one value."""
    weight = first_weight(model).detach().clone()
    weight[0, 1] += 5
    return weight


@pytest.mark.parametrize(
    "change",
    [
        lambda model: first_weight(model).detach()[3, 4].add_(1),
        lambda model: first_weight(model).data.mul_(1.5),
        lambda model: model.load_state_dict(family("Qwen3", initializer_range=0.3).state_dict(), assign=True),
        lambda model: setattr(model.model.layers[0].self_attn.v_proj, "weight", torch.nn.Parameter(edited(model))),
        lambda model: setattr(first_weight(model), "data", edited(model)),
        lambda model: model.double(),
        lambda model: model.get_input_embeddings().weight.data[FIRST[3]].neg_(),
        lambda model: model.model.rotary_emb.inv_freq.data[-1:].mul_(4),
    ],
    ids=["in place", "data", "replaced", "one value replaced", "one value's data", "dtype", "one token", "buffer"],
)
def test_it_starts_afresh_when_the_weights_change(change):
    model, cache = family("Qwen3"), PromptCache()
    model.load_state_dict({name: weight.clone() for name, weight in model.state_dict().items()}, assign=True)
    read(model, [FIRST], cache)
    change(model)
    assert [read(model, [SECOND], cache) for _ in range(2)] == [49, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_the_checksum_sees_every_small_edit(dtype):
    rng, layer = random.Random(0), torch.nn.Module()
    values = torch.randn(1 + 96 * 256, generator=torch.Generator().manual_seed(0)).mul(30).to(dtype)
    layer.register_buffer("weight", weight := values[1:].view(96, 256))  # not aligned, as in a mapped file
    before, original = model_state.weights_mark(layer), weight.clone()
    for _ in range(30):
        a, b = rng.sample(range(96), 2)
        for edit in ("row", "column", "rows", "columns", "bit"):
            target = weight.T if edit.startswith("column") else weight
            if edit == "bit":
                weight.view(torch.uint8)[a, b] ^= 1 << rng.randrange(8)
            elif edit.endswith("s"):
                target[[a, b]] = target[[b, a]]
            else:
                target[a].neg_()
            assert model_state.weights_mark(layer) != before
            weight.copy_(original)
    assert model_state.weights_mark(layer) == before


def test_it_sees_an_edit_of_an_offloaded_weight():
    model, cache = accelerate.cpu_offload(family("Qwen3"), torch.device("cpu")), PromptCache()
    assert [read(model, [FIRST], cache) for _ in range(2)] == [40, 1]
    model.get_input_embeddings()._hf_hook.weights_map["weight"][FIRST[3]].neg_()
    assert read(model, [FIRST], cache) == 40


def without_one_token(model):
    forward = model.get_input_embeddings().forward
    return lambda ids: forward(ids) * (ids != FIRST[3])[..., None]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: (model.model.layers[0].self_attn, "scaling", 3.0),
        lambda model: (model.model.layers[0].mlp, "act_fn", torch.nn.ReLU()),
        lambda model: (model.model.layers[0].input_layernorm, "variance_epsilon", 0.5),
        lambda model: (modeling_qwen3, "rotate_half", lambda x: x),
        lambda model: (model.get_input_embeddings(), "forward", without_one_token(model)),
    ],
    ids=["attribute", "module", "epsilon", "function", "forward"],
)
def test_a_change_of_the_computation_has_its_own_prompts(change, monkeypatch):
    model, cache = family("Qwen3"), PromptCache()
    read(model, [FIRST], cache)
    monkeypatch.setattr(*change(model))
    assert [read(model, [SECOND], cache) for _ in range(2)] == [49, 1]


def test_a_setting_that_only_long_prompts_show_has_its_own_prompts():
    model, cache = family("Mistral"), PromptCache()
    read(model, [FIRST], cache)
    model.config.sliding_window += 5
    assert [read(model, [SECOND], cache) for _ in range(2)] == [49, 1]


@pytest.mark.parametrize("target", ["model.embed_tokens", "model.layers.0.mlp", None])
def test_a_hook_sees_and_does_what_it_would_without_a_cache(target):
    model, cache, seen = family("Qwen3"), PromptCache(), []
    module = model.get_submodule(target or "model.embed_tokens")

    def steer(hooked, args, output):
        if hooked is module:
            seen.append(output.shape[:2])
            if output.shape[1] > 3:  # so a few fixed tokens would not show it
                output[:, 3] *= strength

    read(model, [FIRST], cache)
    with (module.register_forward_hook if target else register_module_forward_hook)(steer):
        for strength in (-1, 4):  # noqa: B007
            seen.clear()
            with pytest.warns(UserWarning, match="forward hooks"):
                out = generate(model, [SECOND], prompt_cache=cache)
            count = len(seen)
            assert_equal(out, generate(model, [SECOND]))
            assert seen[:count] == seen[count:]
    assert read(model, [SECOND], cache) == 9


def test_each_adapter_has_its_own_prompts():
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", target_modules=["v_proj"])
    model, cache = peft.get_peft_model(family("Qwen3"), config), PromptCache()
    model.add_adapter("other", config)
    model.eval()
    for count in (40, 1):
        for adapter in ("default", "other"):
            model.set_adapter(adapter)
            assert read(model, [FIRST], cache) == count
        with model.disable_adapter():
            assert read(model, [FIRST], cache) == count
        assert read(model, [FIRST, FIRST], cache, adapter_names=["default", "__base__"]) == 2 * count


def test_autocast_has_its_own_prompts_and_inference_mode_needs_none(free_passes):
    model, cache = family("Qwen3.5"), PromptCache()
    with torch.autocast("cpu", torch.bfloat16):
        generate(model, [FIRST], prompt_cache=cache, max_new_tokens=2)
    with torch.inference_mode():
        assert read(model, [FIRST], cache) == 40
    assert read(model, [SECOND], cache) == 10


def test_each_of_two_rotations_has_its_own_prompts():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 4.0, 8.0]}
    model, cache = build("phi3", original_max_position_embeddings=45, rope_parameters=rope), PromptCache()
    assert [read(model, [row], cache) for row in (FIRST, SECOND, FIRST, SECOND)] == [40, 49, 1, 1]


def test_a_prompt_whose_rotation_follows_its_length_is_read_whole():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model, cache = build("llama", max_position_embeddings=45, rope_parameters=rope), PromptCache()
    read(model, [FIRST], cache, max_new_tokens=2)
    with pytest.warns(UserWarning, match="dynamic rotary"):
        assert read(model, [SECOND], cache, max_new_tokens=2) == 49


def test_a_vision_model_uses_it_for_text_and_refuses_it_for_images(free_passes):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "temporal_patch_size": 1, "num_position_embeddings": 16}
    config = Qwen3_5Config(
        text_config=BASE | DELTA | {"rope_parameters": rope}, vision_config=vision, image_token_id=140
    )
    torch.manual_seed(0)
    model, cache = Qwen3_5ForConditionalGeneration(config).eval(), PromptCache()
    assert [read(model, rows, cache) for rows in ([FIRST], [SECOND, text(7, 2)])] == [40, 10 + 7]
    row = [*FIRST, *[140] * 6, 5]
    image = {"pixel_values": torch.randn(24, 12), "image_grid_thw": torch.tensor([[1, 4, 6]])}
    with pytest.raises(ValueError, match="more than its tokens"):
        generate(model, [row], prompt_cache=cache, mm_token_type_ids=(torch.tensor([row]) == 140).int(), **image)


def test_what_it_cannot_serve_is_refused():
    model, cache = family("Qwen3"), PromptCache()
    key, filled, ids = cache_keyword(model), DynamicCache(config=model.config), torch.tensor([FIRST])
    with torch.no_grad():
        model(ids[:, :5], **{key: filled})
    for options, message in (
        ({key: filled}, "already holds tokens"),
        ({"inputs_embeds": torch.ones(1, 40, 32)}, "`inputs_embeds`"),
        ({"position_ids": torch.arange(3, 43)[None]}, "`position_ids`"),
        ({"attention_mask": (torch.arange(40) != 7).long()[None]}, "gap"),
        ({"prompt_cache": True}, "must be an `hf_copt.PromptCache"),
        ({"prompt_cache": PromptCache}, "must be an `hf_copt.PromptCache"),
        ({"prompt_cache": None, key: cache}, "Pass it as `prompt_cache`"),
        ({"prompt_cache": type("Later", (PromptCache,), {"_protocol": 2})()}, "another release"),
        ({"generation_config": GenerationConfig(prompt_cache=cache)}, "Pass it to the call"),
        ({"prompt_cach": cache}, "Did you mean `prompt_cache`"),
    ):
        settings = {"custom_generate": "copt", "tokenizer": load("qwen3")[1], "prompt_cache": cache}
        with pytest.raises((ValueError, TypeError), match=message):
            model.generate(ids, max_new_tokens=2, **settings | options)
    assert cache.used_bytes == 0
    with pytest.raises(ValueError, match="max_bytes"):
        PromptCache(max_bytes=0)


DOCUMENT = text(96, 5)


def ask(model, question, prefix=4, **options):
    """ParallelComp's output, and how many tokens it read."""
    ids = torch.tensor([FIRST[:prefix] + DOCUMENT + question])
    settings = {"custom_generate": "parallel_comp", "document_span": (prefix, prefix + 96), "window_size": 24}
    settings |= {"window_overlap": 0}
    settings |= {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True, "eos_token_id": 999}
    with prompt_passes(model) as shapes:
        return model.generate(ids, **settings | options), tokens_in(shapes)


def ask_both(model, question, cache, **options):
    (out, count), (expected, _) = ask(model, question, prompt_cache=cache, **options), ask(model, question, **options)
    (windows,), (plain,) = out.windows, expected.windows
    assert [(window.span, window.kept) for window in windows] == [(window.span, window.kept) for window in plain]
    assert [window.loss for window in windows] == pytest.approx([window.loss for window in plain], abs=1e-4)
    torch.testing.assert_close(out.logits, expected.logits, atol=1e-4, rtol=1e-4)
    return count


@pytest.mark.parametrize(
    ("options", "windows", "again"),
    [
        ({}, 4, 1),
        ({"prefix": 0, "window_batch_size": 3}, 4, 1),
        ({"window_overlap": 6}, 5, 0),
        ({"capacity": 10}, 4, 3),
        ({"capacity": 10, "window_overlap": 6}, 5, 0),
        ({"capacity": 10, "eviction": "stage", "attention_calibration": [("all", (0, 2))]}, 4, 1),
    ],
    ids=str,
)
def test_a_second_question_does_not_encode_the_windows_again(options, windows, again):
    model, cache = family("Llama"), PromptCache()
    assert ask_both(model, text(9, 6), cache, **options) > 96
    assert ask_both(model, text(5, 7), cache, **options) == windows * (again + 5) + 5


def test_windows_of_the_default_size_move_only_when_their_number_does():
    model, cache = family("Llama", max_position_embeddings=66), PromptCache()
    counts = [ask_both(model, text(length, length), cache, window_size=None) for length in (3, 9, 12)]
    assert counts[1] == 2 * (1 + 9) + 9
    assert counts[2] == (1 + 32 + 32) + 4 * 12  # the first of three windows is the beginning of the first of two


def test_a_document_that_is_too_large_keeps_its_first_windows():
    model, cache = family("Llama"), PromptCache(max_bytes=80 * TOKEN_BYTES)
    counts = [ask_both(model, text(5, seed), cache) for seed in range(3)]
    assert counts[1:] == [3 * 1 + 24 + 5 * 5] * 2
    assert held_bytes(cache) == cache.used_bytes == 76 * TOKEN_BYTES
