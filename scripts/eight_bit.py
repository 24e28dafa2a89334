"""SmolLM3-3B with its linear layers in 8-bit integers, for hours of evaluation on a small CPU.

Weights and inputs use seven of those bits, so that two can be added. On random inputs a layer's error is 2%.
It needs gcc, and AVX-512 with VNNI and BF16. Only the model changes, so stock `generate` runs on it as hf-copt does.
"""

import ctypes
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

BLOCK, PANEL, HEAD, GROUP = 256, 32, 128, 4  # as in eight_bit.c


@cache
def _library() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/eight_bit.so"
        flags = ["-O2", "-march=native", "-fopenmp", "-fno-strict-aliasing", "-shared", "-fPIC"]
        subprocess.run(["gcc", *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def _call(name: str, *arguments: int | Tensor) -> None:
    numbers = (each if isinstance(each, int) else each.data_ptr() for each in arguments)
    getattr(_library(), name)(*map(ctypes.c_int64, numbers))


class Int8Linear(nn.Module):
    """`linear(hidden, weight)`, or with a `gate`, that times `silu(linear(hidden, gate))`."""

    def __init__(self, weight: Tensor, gate: Tensor | None = None) -> None:
        super().__init__()
        self._outputs, self._gated, blocks = len(weight), gate is not None, weight.shape[1] // BLOCK
        if gate is not None:
            weight = torch.stack([each.view(-1, PANEL // 2, weight.shape[1]) for each in (gate, weight)], 1)
        shape = blocks, weight.shape[:-1].numel() // PANEL, PANEL
        codes = torch.empty(*shape, BLOCK // 4, dtype=torch.int32)
        scales, surplus = torch.empty(shape), torch.empty(shape, dtype=torch.int32)
        _call("quantise", shape[1] * PANEL, blocks, True, weight, codes, scales, surplus)
        self.codes = nn.Buffer(codes.permute(1, 0, 3, 2).contiguous())
        self.scales, self.surplus = (nn.Buffer(each.transpose(0, 1).contiguous()) for each in (scales, surplus))

    def forward(self, hidden: Tensor) -> Tensor:
        result = hidden.new_empty(*hidden.shape[:-1], self._outputs)
        sizes = hidden.shape[:-1].numel(), *self.codes.shape[:2], self._gated
        _call("linear", *sizes, self.codes, self.scales, self.surplus, hidden.contiguous(), result)
        return result


def _normalised(weight: Tensor, hidden: Tensor) -> Tensor:
    result = hidden.new_empty(hidden.shape)
    _call("normalise", hidden.shape[:-1].numel(), len(weight), weight, hidden.contiguous(), result)
    return result


def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **_: Any) -> tuple[Tensor, None]:
    """In transformers' calling convention. It reads no key that the mask hides."""
    if key.stride() != value.stride() or key.stride(2) != HEAD:
        key, value = key.contiguous(), value.contiguous()
    query, mask = query.transpose(1, 2).contiguous(), mask.expand(len(query), -1, -1, -1).contiguous()
    result = torch.empty_like(query)
    _call("attention", *key.shape[:3], query.shape[1], *key.stride()[:2], query, key, value, mask, result)
    return result, None


def _whole_mask(**options: Any) -> Any:
    return sdpa_mask(**options | {"allow_is_causal_skip": False})


def convert(model: Any) -> None:
    """Change `model` in place."""
    config = model.config
    shape = config.hidden_size // config.num_attention_heads, config.num_attention_heads // config.num_key_value_heads
    if (config.model_type, model.dtype, model.device.type, shape) != ("smollm3", torch.bfloat16, "cpu", (HEAD, GROUP)):
        raise ValueError("These kernels take only SmolLM3-3B in bfloat16 on a CPU. Leave out --eight-bit.")
    for layer in model.model.layers:
        mlp, attends = layer.mlp, layer.self_attn
        gated = Int8Linear(mlp.up_proj.weight, mlp.gate_proj.weight)
        layer.mlp = nn.Sequential(gated, Int8Linear(mlp.down_proj.weight))
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
            setattr(attends, name, Int8Linear(getattr(attends, name).weight))
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.forward = partial(_normalised, norm.weight)
    model.lm_head = Int8Linear(model.lm_head.weight)
    AttentionInterface.register("eight_bit", attention)
    AttentionMaskInterface.register("eight_bit", _whole_mask)
    model.set_attn_implementation("eight_bit")
