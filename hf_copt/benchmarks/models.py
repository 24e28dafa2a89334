"""Models with random weights, for measuring sizes and architectures whose checkpoints are not at hand."""

from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from hf_copt.common.loading import choose_dtype, choose_placement

_SMALL = {
    "vocab_size": 8192,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "max_position_embeddings": 32768,
}
SHAPES: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "qwen3", **_SMALL},
    "hybrid": {
        "model_type": "qwen3_5_text",
        **_SMALL,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        **{f"linear_{part}_head_dim": 32 for part in ("key", "value")},
        **{f"linear_num_{part}_heads": 4 for part in ("key", "value")},
    },
    "sliding": {
        "model_type": "qwen3",
        **_SMALL,
        "use_sliding_window": True,
        "sliding_window": 128,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "wide-vocabulary": {"model_type": "qwen3", **_SMALL, "vocab_size": 150_000, "hidden_size": 64},
    "qwen3-8b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
    },
}


def random_model(source: str, device: str, dtype: str, trust_remote_code: bool = False) -> tuple[Any, Any]:
    """A model of a shape in `SHAPES`, or of the config at `source`, and a tokenizer with one token for each word."""
    if source in SHAPES:
        config = AutoConfig.for_model(**SHAPES[source])
    else:
        config = AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    device = choose_placement(device, dtype)
    dtype = choose_dtype(config, device, dtype, trust_remote_code)
    torch.manual_seed(0)
    with torch.device(str(torch.accelerator.current_accelerator()) if device == "auto" else device):
        model = AutoModelForCausalLM.from_config(
            config, dtype=getattr(torch, "bfloat16" if dtype == "auto" else dtype), trust_remote_code=trust_remote_code
        )
    words = ["<pad>", "<unk>", "<think>", "</think>"]
    words += [f"w{index}" for index in range(len(words), config.get_text_config(decoder=True).vocab_size)]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_tokens(["<think>", "</think>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", unk_token="<unk>", padding_side="left"
    )
    return model.eval(), tokenizer
