"""Hooks and PEFT see the caller's own objects, and a call keeps nothing of the model."""

import copy
import gc
import weakref

import peft
import pytest
import torch
from slow_reference import assert_same
from testbed import EASY, HARD, MIXED, OPTIONS, encode, load, run, usual
from torch.nn.modules.module import register_module_forward_hook

from hf_copt.engine.model.runner import ModelRunner

COPT = {"custom_generate": "copt", "return_dict_in_generate": True, **OPTIONS}


@pytest.mark.parametrize("target", ["model.layers.0", "model.layers.0.mlp.up_proj", None])
def test_a_hook_gets_its_own_module_and_ordinary_tensors_at_every_pass(target):
    module, seen = load("qwen3")[0].get_submodule(target or "model.norm"), []
    register = module.register_forward_hook if target else register_module_forward_hook
    with register(lambda hooked, args, output: seen.append(output) if hooked is module else None):
        (trace,) = run("qwen3", [HARD]).traces
    assert len(seen) == trace.total_tokens + 1 + len(trace.kappa_r)
    assert not any(output.is_inference() for output in seen)
    assert_same([trace], usual("qwen3", [HARD]))


def test_our_attention_can_be_switched_off(monkeypatch):
    model, _ = load("qwen3")
    assert ModelRunner(model, synced=False, compiled=False).model_view is not model
    monkeypatch.setenv("HF_COPT_CUSTOM_ATTENTION", "0")
    assert ModelRunner(model, synced=False, compiled=False).model_view is model


@pytest.mark.parametrize("hooked", [False, True])
def test_each_row_has_its_own_adapter_on_the_embeddings_too(hooked):
    shared, tokenizer = load("qwen3")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules=["embed_tokens", "q_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(copy.deepcopy(shared), config)
    model.add_adapter("other", copy.deepcopy(config))
    for name, weight in model.named_parameters():
        if "lora" in name:
            weight.data.normal_(std=0.05)
    if hooked:
        model.get_base_model().model.register_forward_hook(lambda *_: None)
    names, traces = ["default", "other", "__base__"], []
    together = model.eval().generate(**encode(tokenizer, MIXED[:3]), adapter_names=names, **COPT).traces
    for question, name in zip(MIXED, names, strict=False):
        traces += model.generate(**encode(tokenizer, [question]), adapter_names=[name], **COPT).traces
    assert_same(together, traces)
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"document": "sum a", "gate": "entropy"}])
def test_del_frees_the_model_without_the_cycle_collector(options):
    shared, tokenizer = load("qwen3")
    run("qwen3", [EASY], **options)  # imports leave cycles of their own
    model = copy.deepcopy(shared)
    gc.disable()
    try:
        output = model.generate(**encode(tokenizer, [EASY, HARD]), **COPT, **options)
        weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
        del model
        assert weight() is None and output.traces
    finally:
        gc.enable()
