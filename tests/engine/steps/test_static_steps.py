"""Steps of a fixed shape: equal to the eager ones, free of replays, and captured whole."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
from slow_reference import assert_same
from testbed import HARD, MIXED, OPTIONS, encode, load, run, sums, usual
from tiny_models import end_drafts, family
from torch.overrides import TorchFunctionMode
from transformers import CompileConfig

from hf_copt.engine.decoding import batch
from hf_copt.engine.steps import static, static_pool
from hf_copt.engine.steps.static_step import StaticStep

STATIC = {"cache_implementation": "static"}


def generate(model, questions, **options):
    tokenizer = load("qwen3")[1]
    options = {"tokenizer": tokenizer, "custom_generate": "copt", "return_dict_in_generate": True} | OPTIONS | options
    return model.generate(**encode(tokenizer, questions), **options)


@pytest.fixture
def steps(monkeypatch):
    """The static step of each pass."""
    seen, forward = [], StaticStep.forward
    monkeypatch.setattr(StaticStep, "forward", lambda step, *args: seen.append(step) or forward(step, *args))
    return seen


@pytest.fixture
def compiled(monkeypatch):
    """Calls behave as compiled ones do, without the wait."""
    monkeypatch.setattr(static, "would_compile", lambda *_: True)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


@pytest.mark.parametrize("show_draft", ["adaptive", "never"])
def test_fixed_steps_equal_the_eager_ones(name, show_draft):
    assert_same(run(name, MIXED, show_draft=show_draft, **STATIC).traces, usual(name, MIXED, show_draft))


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss"])
def test_a_batch_of_uneven_drafts_makes_one_pass_a_step_and_halves_as_rows_finish(name, steps):
    questions = [question for question, _ in sums(32)]
    fixed, eager = run(name, questions, **STATIC), run(name, questions)
    assert_same(fixed.traces, eager.traces)
    fed = [trace.total_tokens - 1 for trace in fixed.traces]
    assert fixed._passes == max(fed) < eager._passes
    for index, step in enumerate(steps):
        running = sum(count > index for count in fed)
        assert running <= len(step.tokens) < 2 * running


@pytest.mark.parametrize("name", ["Qwen3", "gpt-oss", "Mistral", "Qwen3.5"])
def test_buffers_grow_and_reclaim_their_columns(name, steps, monkeypatch):
    monkeypatch.setattr(static, "CAPACITY_STEP", 4)
    monkeypatch.setattr(static, "SLACK", 2)
    model, options = family(name), {"tau_a": -1e9, "tau_r": 0.3, "max_new_tokens": 90, "logits_processor": [end_drafts]}
    assert_same(generate(model, MIXED[:3], **options, **STATIC).traces, generate(model, MIXED[:3], **options).traces)
    assert len({step.extents for step in steps}) > 1


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_the_models_own_attention_takes_fixed_steps_too(name, wrapped):
    model, tokenizer, widths = copy.deepcopy(load(name)[0]), load(name)[1], []
    model.register_forward_hook(lambda _, __, output: widths.append(output.logits.shape[1]))
    if wrapped:
        forward = model.model.forward
        model.model.forward = lambda **inputs: forward(**inputs)
    options = {"custom_generate": "copt", "return_dict_in_generate": True} | OPTIONS | STATIC
    fixed = model.generate(**encode(tokenizer, MIXED[:3]), **options)
    assert_same(fixed.traces, usual(name, MIXED[:3]))
    assert (max(widths) == 2) != wrapped


def test_the_soft_input_is_dropped_once_nothing_can_be_scored(steps):
    options = {"show_draft": "never", "tau_a": -1.0}
    (trace,) = run("qwen3", [HARD], **options, **STATIC).traces
    assert [step.soft is not None for step in steps] == [n < trace.draft_steps - 1 for n in range(len(steps))]
    assert len(steps) > trace.draft_steps


@pytest.mark.parametrize("show_draft", ["adaptive", "never"])
def test_compiled_steps_serve_the_next_call_and_only_one_thread_at_a_time(name, show_draft, steps, compiled):
    def call(questions):
        traces = run(name, questions, show_draft=show_draft, **STATIC).traces
        assert_same(traces, usual(name, questions, show_draft))

    call(MIXED[:2])
    first = steps[0]
    steps.clear()
    call(MIXED[1:3])
    assert steps[0] is first
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(call, (MIXED[:2], MIXED[1:3])))


def test_a_compiled_call_may_have_nothing_to_score_from_its_first_step(compiled):
    model, tokenizer = load("qwen3")
    prompt = tokenizer.decode(encode(tokenizer, [HARD])["input_ids"][0])
    inputs = tokenizer([prompt, prompt + "<think>\n\n</think>\n\n"], padding=True, return_tensors="pt")
    with pytest.warns(UserWarning, match="without CopT"):
        fixed, eager = (
            model.generate(**inputs, custom_generate="copt", max_new_tokens=3, **cache) for cache in (STATIC, {})
        )
    assert fixed.tolist() == eager.tolist()


def test_a_step_that_was_kept_does_not_serve_another_precision(steps, compiled):
    model = family("Llama")
    generate(model, [HARD], max_new_tokens=8, **STATIC)
    with torch.autocast("cpu", torch.bfloat16):
        generate(model, [HARD], max_new_tokens=8, **STATIC)
    assert steps[0] is not steps[-1]


def test_a_shrinking_batch_is_not_held_to_the_compilers_limit_on_graphs():
    config = CompileConfig(fullgraph=True, dynamic=False, backend="eager", mode=None)
    config._compile_all_devices = True
    torch._dynamo.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        compiled = run("qwen3", MIXED[:2], compile_config=config, **STATIC).traces
    assert_same(compiled, usual("qwen3", MIXED[:2]))


def test_kept_steps_go_with_their_weights_and_stay_within_their_memory(steps, compiled, monkeypatch):
    model = copy.deepcopy(load("qwen3")[0])
    generate(model, [HARD], max_new_tokens=8, **STATIC)
    generate(model.double(), [HARD], max_new_tokens=8, **STATIC)
    old, new = weakref.ref(steps[0]), weakref.ref(steps[-1])
    steps.clear()
    gc.collect()
    assert old() is None
    assert new() is not None
    del model
    gc.collect()
    assert new() is None

    monkeypatch.setattr(static_pool, "MIN_KEPT_BYTES", 0)
    monkeypatch.setattr(static_pool, "WEIGHT_SHARE", 1000)
    model = copy.deepcopy(load("qwen3")[0])
    for _ in range(2):
        generate(model, [HARD], max_new_tokens=8, **STATIC)
    assert steps[0] is not steps[-1]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5", "gpt_oss"])
def test_a_graph_without_breaks_serves_each_batch_size_of_two_calls(name):
    graphs = []
    config = CompileConfig(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward, mode=None)
    config._compile_all_devices = True
    torch._dynamo.reset()
    model = load(name)[0]
    # Looking up which experts are in use is data-dependent. On a GPU transformers decodes with this implementation too.
    experts = model.config._experts_implementation
    if name == "gpt_oss":
        model.set_experts_implementation("batched_mm")
    try:
        for questions in (MIXED[:2], MIXED[1:3]):
            assert_same(run(name, questions, compile_config=config, **STATIC).traces, usual(name, questions))
    finally:
        model.config._experts_implementation = experts
    assert len(graphs) == 2


class HostReads(TorchFunctionMode):
    """Counts the operations that would make a host wait for an accelerator."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in (
            "tolist",
            "item",
            "__bool__",
            "__int__",
            "__float__",
            "__index__",
            "nonzero",
            "cpu",
        )
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5"])
def test_a_step_reads_from_the_device_once_and_a_scoring_pass_once_more(name, cache, monkeypatch):
    feed, steps, reads = batch.Batch.feed, [], HostReads()

    def counted_feed(self, *args):
        steps.append((reads.count, len(self.rows[0].chunks.scores) + (self.rows[0].phase != "draft")))
        feed(self, *args)

    monkeypatch.setattr(batch.Batch, "feed", counted_feed)
    with reads:
        run(name, [HARD], tau_a=-1.0, do_sample=True, top_k=5, top_p=0.9, temperature=0.3, cache_implementation=cache)
    assert len(steps) > 40
    for (before, scored), (after, now_scored) in pairwise(steps):
        # A recurrent model looks at the mask of a pass with several tokens.
        assert after - before <= 1 + (now_scored - scored) * (2 if name == "qwen3_5" else 1)
