"""Models as users load them: precision, attention, offloading, quantisation and several processes."""

import os
import subprocess
import sys
from pathlib import Path

import accelerate
import pytest
import torch
from slow_reference import ChunkEnds, assert_same, check_scores
from testbed import HARD, MIXED, MODELS, OPTIONS, encode, load, run, usual
from transformers import AutoModelForCausalLM, TorchAoConfig

from hf_copt.engine.model import cpu_kernels
from hf_copt.engine.model.runner import ModelRunner
from hf_copt.engine.prefill.model_state import weights_mark

QUESTIONS = MIXED[:2]


def generate(model, name, questions=QUESTIONS, **options):
    inputs = encode(load(name)[1], questions)
    return model.generate(**inputs, custom_generate="copt", return_dict_in_generate=True, **OPTIONS | options).traces


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_gives_the_same_drafts_and_near_scores(name, dtype):
    half = generate(AutoModelForCausalLM.from_pretrained(MODELS / name, dtype=dtype), name, MIXED[:1], tau_a=-1.0)
    (full,) = run(name, MIXED[:1], tau_a=-1.0).traces
    assert (half[0].draft, half[0].answer) == (full.draft, full.answer)
    assert half[0].kappa_a == pytest.approx(full.kappa_a, abs=0.01)


@pytest.mark.parametrize("questions", [MIXED[:1], MIXED[:1] * 2], ids=["alone", "shared"])
def test_a_prompt_in_an_emulated_dtype_is_prefilled_in_float32(monkeypatch, name, questions):
    model = AutoModelForCausalLM.from_pretrained(MODELS / name, dtype="float16")
    widths, product = set(), cpu_kernels._product
    monkeypatch.setattr(cpu_kernels, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(
        cpu_kernels, "_product", lambda hidden, *rest: widths.add(len(hidden)) or product(hidden, *rest)
    )
    monkeypatch.setattr(cpu_kernels, "is_emulated", lambda dtype: True)
    assert generate(model, name, questions)[0].draft == run(name, questions).traces[0].draft
    assert encode(load(name)[1], questions)["input_ids"].shape[1] in widths


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5"])
def test_eager_attention_equals_sdpa(name):
    model = AutoModelForCausalLM.from_pretrained(MODELS / name, attn_implementation="eager")
    assert_same(generate(model, name), usual(name, QUESTIONS))
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("name", ["qwen2", "qwen3_5"])
@pytest.mark.parametrize("place", ["disk", "cpu"])
def test_offloaded_weights_the_embedding_table_included(name, place, tmp_path):
    if place == "disk":
        places = {"model.embed_tokens": "disk", "lm_head": "disk", "model.norm": "cpu", "model.rotary_emb": "cpu"}
        places |= {f"model.layers.{index}": "disk" if index < 2 else "cpu" for index in range(4)}
        model = AutoModelForCausalLM.from_pretrained(MODELS / name, device_map=places, offload_folder=tmp_path)
    else:
        model = accelerate.cpu_offload(AutoModelForCausalLM.from_pretrained(MODELS / name), torch.device("cpu"))
    options = {"max_thinking_tokens": 9, "tau_a": -1.0}
    assert_same(generate(model, name, **options), run(name, QUESTIONS, **options).traces)
    assert model.get_input_embeddings().weight.is_meta
    assert ModelRunner(model, synced=False, compiled=False).uses_custom_attention


@pytest.mark.hosts
def test_weights_quantised_with_torchao():
    from torchao.quantization import Int8WeightOnlyConfig

    config = TorchAoConfig(Int8WeightOnlyConfig())
    model = AutoModelForCausalLM.from_pretrained(MODELS / "qwen3", quantization_config=config, device_map="cpu")
    assert type(model.model.layers[0].mlp.up_proj.weight) is not torch.nn.Parameter
    chunks = ChunkEnds()
    (trace,) = generate(model, "qwen3", [HARD], on_event=chunks, tau_a=-1.0, max_thinking_tokens=20)
    prompt = encode(load("qwen3")[1], [HARD])["input_ids"][0].tolist()
    assert check_scores(model, prompt, trace, chunks.ends[0], 1, opened=False) > 2
    assert weights_mark(model) == weights_mark(model)  # or a `PromptCache` would start afresh at every call


@pytest.mark.parametrize("implementation", ["offloaded", "quantized"])
def test_cache_implementations(name, implementation):
    assert_same(run(name, QUESTIONS, cache_implementation=implementation).traces, usual(name, QUESTIONS))


def test_tensor_parallel_and_sharded_models_in_two_processes(tmp_path):
    command = [sys.executable, Path(__file__).parents[1] / "support" / "two_processes.py", tmp_path / "store"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count("matches") == 4
