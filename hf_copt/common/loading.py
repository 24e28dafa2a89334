"""Load a model and its tokenizer for the commands."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

DTYPES = ("auto", "float32", "bfloat16", "float16")


def choose_placement(device: str = "auto", dtype: str = "auto") -> tuple[str, str]:
    """Resolve `"auto"`: all accelerators in the checkpoint's dtype, or else the CPU in float32.

    Many CPUs have no fast half-precision arithmetic.
    """
    if dtype not in DTYPES:
        raise ValueError(f"dtype cannot be {dtype!r}. Choose from: {', '.join(DTYPES)}.")
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if device == "auto":
        device = "auto" if accelerator else "cpu"
    elif (kind := device.partition(":")[0]) != "cpu" and (accelerator is None or kind != accelerator.type):
        raise ValueError(f"This machine has no device {device!r}. Use {accelerator.type if accelerator else 'cpu'!r}.")
    return device, "float32" if (device, dtype) == ("cpu", "auto") else dtype


def load_tokenizer(name: str, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    """A tokenizer that can pad a batch on the left."""
    tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
        name, padding_side="left", trust_remote_code=trust_remote_code
    )
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def load_model(
    name: str, device: str = "auto", dtype: str = "auto", trust_remote_code: bool = False
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load the model with this Hub name or in this folder."""
    device, dtype = choose_placement(device, dtype)
    tokenizer = load_tokenizer(name, trust_remote_code)
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, device_map=device, trust_remote_code=trust_remote_code
    )
    # An attached recipe would replace `generate`. The commands choose their own strategy, stock decoding included.
    vars(model).pop("generate", None)
    return model, tokenizer
