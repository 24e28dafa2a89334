"""SmolLM3-3B for hours of evaluation on a small CPU with AVX2 and no bfloat16. It needs gcc.

Linear layers run in 16-bit integers, which takes half of float32's memory and less time. On random inputs their
relative error is 0.05%, against 0.24% for bfloat16 arithmetic. Everything else is float32.
On other hardware, load the model in the ordinary way.
"""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hf_copt.common.loading import load_model

NAME = "HuggingFaceTB/SmolLM3-3B"
BLOCK, PANEL = 256, 16
WEIGHT_LEVELS, INPUT_LEVELS = 2047, 4095  # a block's sum of products must fit in 32 bits


@cache
def _kernel() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("int16_linear.c"), f"{folder}/int16_linear.so"
        flags = ["-O2", "-mavx2", "-mfma", "-fopenmp", "-fno-strict-aliasing", "-shared", "-fPIC"]
        subprocess.run(["gcc", *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library).linear


def _quantise(blocks: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    scales = blocks.abs().amax(-1, keepdim=True).clamp_(min=1e-30) / levels
    return (blocks / scales).round_().to(torch.int16), scales


class Int16Linear(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self._panels, self._blocks = weight.shape[0] // PANEL, weight.shape[1] // BLOCK
        codes, scales = _quantise(weight.float().view(self._panels, PANEL, self._blocks, BLOCK), WEIGHT_LEVELS)
        self._codes = codes.view(torch.int32).permute(0, 2, 3, 1).contiguous()
        self._scales = scales.transpose(1, 2).contiguous()

    def forward(self, hidden: Tensor) -> Tensor:
        blocks = hidden.reshape(-1, self._blocks, BLOCK).transpose(0, 1).contiguous()
        result = hidden.new_empty(*hidden.shape[:-1], self._panels * PANEL)
        tensors = (self._codes, self._scales, *_quantise(blocks, INPUT_LEVELS), result)
        sizes = map(ctypes.c_int64, (blocks.shape[1], self._panels, self._blocks))
        _kernel()(*sizes, *(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors))
        return result


def load() -> tuple[Any, Any]:
    model, tokenizer = load_model(NAME, "cpu", "bfloat16")
    for module in [module for module in model.modules() if not isinstance(module, nn.Linear)]:
        for name, child in list(module.named_children()):
            if isinstance(child, nn.Linear):
                setattr(module, name, Int16Linear(child.weight.detach()))
    return model.float(), tokenizer
