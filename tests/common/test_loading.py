"""Loading models and tokenizers as the commands and `generate` do."""

import shutil
from pathlib import Path

import mistral_common
import peft
import pytest
import torch
import transformers as tf
from huggingface_hub import constants
from testbed import EASY, MODELS, load
from tiny_models import build

import hf_copt
from hf_copt.backends.on_transformers import TransformersBackend
from hf_copt.common import loading
from hf_copt.engine.call import tokenizer as own_tokenizer


@pytest.mark.parametrize(
    ("stored", "native", "gigabytes", "expected"),
    [
        ("bfloat16", True, 64, "bfloat16"),
        ("bfloat16", False, 64, "float32"),
        ("bfloat16", False, 32, "bfloat16"),
        ("float16", True, 64, "float32"),
        ("float16", True, 32, "float16"),
        ("float32", True, 32, "float32"),
        ("none", False, 32, "auto"),
    ],
)
def test_a_cpu_keeps_16_bits_that_are_native_or_if_32_would_not_fit(monkeypatch, stored, native, gigabytes, expected):
    monkeypatch.setattr(loading, "_has_bfloat16", lambda: native)
    monkeypatch.setattr(loading, "_free_memory", lambda: gigabytes << 30)
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    config = tf.Qwen3Config(**sizes, dtype=getattr(torch, stored, None))  # 8B parameters
    assert loading.choose_dtype(config, "cpu", "auto") == expected
    assert loading.choose_dtype(config, "cuda", "auto") == "auto"
    assert loading.choose_dtype(config, "cpu", "float32") == "float32"


def test_a_model_that_comes_only_with_its_vision_tower_loads(tmp_path):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = shape | {"model_type": "mistral", "vocab_size": 148, "num_key_value_heads": 2}
    config = tf.Mistral3Config(text_config=text, vision_config=shape | {"model_type": "pixtral", "head_dim": 8})
    tf.Mistral3ForConditionalGeneration(config).save_pretrained(tmp_path)
    load("qwen3")[1].save_pretrained(tmp_path)
    assert hf_copt.ask(EASY, tmp_path, max_new_tokens=8, tau_a="inf").draft_tokens > 0


def test_an_adapters_folder_loads_with_its_base_model(tmp_path):
    base = tf.AutoModelForCausalLM.from_pretrained(MODELS / "qwen3")
    peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained(tmp_path)
    load("qwen3")[1].save_pretrained(tmp_path)
    assert hf_copt.ask(EASY, tmp_path, max_new_tokens=40).answer.endswith("answer is 9.")


def test_mistral_commons_tokenizer_gives_control_tokens_and_the_end_of_a_turn(tmp_path):
    shutil.copy(Path(mistral_common.__path__[0], "data", "tekken_240911.json"), tmp_path / "tekken.json")
    build("mistral", vocab_size=131072, hidden_size=8, num_hidden_layers=1).save_pretrained(tmp_path)
    backend, chat = (
        TransformersBackend.open(tmp_path, None, None, "cpu", "auto", False),
        [{"role": "user", "content": "Hi"}],
    )
    assert type(backend.tokenizer).__name__ == "MistralCommonBackend"
    ids = backend.prompt_ids(chat)
    assert ids == backend.vocabulary.encode("<s>[INST]Hi[/INST]") == [1, 3, ids[2], 4]
    options = {"max_new_tokens": 9, "gate": "self_check", "sequence_bias": [[[2], 99.0]], "tau_a": 1.0}
    ((_, trace),) = backend.run([ids], options)
    assert (trace.raw_ids[-1], trace.finish_reason, trace.verdict) == (2, "eos", "score")


def test_the_tokenizer_of_a_pinned_revision_is_found_and_doubt_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    snapshots = tmp_path / "models--me--tiny" / "snapshots"
    shutil.copytree(MODELS / "qwen3", snapshots / ("a" * 40))
    model = build("llama")
    model.name_or_path = "me/tiny"
    assert own_tokenizer.tokenizer_of(model).get_vocab() == load("qwen3")[1].get_vocab()
    shutil.copytree(MODELS / "gpt_oss", snapshots / ("b" * 40))
    with pytest.warns(UserWarning, match="Several revisions"):
        own_tokenizer._cached_revision("me/tiny")
