"""Steps of a fixed shape: equal to the eager ones, and captured whole."""

from itertools import pairwise

import pytest
import torch
from slow_reference import assert_same
from testbed import HARD, MIXED, load, run
from torch.overrides import TorchFunctionMode
from transformers import CompileConfig

from hf_copt.engine.decoding import batch


@pytest.mark.parametrize("show_draft", ["adaptive", "never"])
def test_fixed_steps_equal_the_eager_ones(name, show_draft):
    fixed = run(name, MIXED[:3], show_draft=show_draft, cache_implementation="static").traces
    assert_same(fixed, run(name, MIXED[:3], show_draft=show_draft).traces)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5", "gpt_oss"])
def test_one_graph_without_breaks_serves_every_step_of_two_calls(name):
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
            compiled = run(name, questions, cache_implementation="static", compile_config=config).traces
            assert_same(compiled, run(name, questions).traces)
    finally:
        model.config._experts_implementation = experts
    assert len(graphs) == 1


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

    def counted_feed(self, tokens):
        steps.append((reads.count, len(self.rows[0].chunks.scores) + (self.rows[0].phase != "draft")))
        feed(self, tokens)

    monkeypatch.setattr(batch.Batch, "feed", counted_feed)
    with reads:
        run(name, [HARD], tau_a=-1.0, do_sample=True, top_k=5, top_p=0.9, temperature=0.3, cache_implementation=cache)
    assert len(steps) > 40
    for (before, scored), (after, now_scored) in pairwise(steps):
        # A recurrent model looks at the mask of a pass with several tokens.
        assert after - before <= 1 + (now_scored - scored) * (2 if name == "qwen3_5" else 1)
