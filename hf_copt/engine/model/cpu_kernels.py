"""Quicker ways to run a model's linear layers on the few tokens of a step or a replay.

They read the model's own weights, copy none for good, and differ from its own results only by rounding.
They are no part of CopT, and `HF_COPT_CPU_KERNELS=0` turns them off.
"""

import ctypes
import logging
import os
import platform
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from hf_copt.engine.model.hooks import has_hooks

MIN_WEIGHTS = 1 << 16  # below this a product is all overhead
TILE_ROWS = range(48, 193)
MIN_ONEDNN_TOKENS = 4  # fewer do not repay its packing of the weights
MIN_WIDENED_TOKENS = 8
WIDENED_WEIGHTS = 1 << 20  # how many are converted at a time
# More tokens repay a library's repacking of the weights; sooner, if it has vectors of twice the width.
MAX_STREAMED_TOKENS, MAX_NARROWLY_STREAMED_TOKENS = 48, 16
FLOAT32, WIDENED_BFLOAT16, NATIVE_BFLOAT16 = range(3)  # the methods of streamed_linear.c
CACHE_LINE = 64

Forward = Callable[[Tensor], Tensor]


def kernels_enabled() -> bool:
    return os.environ.get("HF_COPT_CPU_KERNELS") != "0"


@cache
def tiling_pays() -> bool:
    """Whether this is MKL on an AMD processor, where it gives a product with few rows hardly more than one core."""
    cpuinfo = Path("/proc/cpuinfo")
    vendor = cpuinfo.read_text() if cpuinfo.exists() else platform.processor()
    return bool(torch.backends.mkl.is_available()) and "AuthenticAMD" in vendor


@cache
def _onednn_pays() -> bool:
    """Whether oneDNN multiplies a few float32 tokens faster than MKL, which is torch's own choice for them."""
    wide = torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return bool(torch.backends.mkldnn.is_available() and (wide or tiling_pays()))


@cache
def is_emulated(dtype: torch.dtype) -> bool:
    """Whether this x86 CPU has no fast matrix product in `dtype`."""
    if platform.machine().lower() not in ("x86_64", "amd64") or not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float16 and not torch.ops.mkldnn._is_mkldnn_fp16_supported()


@cache
def _streaming_library() -> Any:
    """streamed_linear.c, if pip could compile it and this system can load it. A recipe has none."""
    for path in sorted(Path(__file__).parent.glob("streamed_linear*.so")):
        try:
            library = ctypes.CDLL(str(path))
            library.methods.restype = ctypes.c_int
            library.linear.argtypes, library.linear.restype = [ctypes.c_int64] * 5 + [ctypes.c_void_p] * 4, None
        except (OSError, AttributeError) as error:
            # It may be another system's build, or lack its OpenMP library. torch's own products give the same results.
            logging.getLogger(__name__).info("The optional CPU kernel is not used: %s", error)
        else:
            return library
    return None


@cache
def streaming_method(dtype: torch.dtype) -> int | None:
    """The library's best method for weights in `dtype` on this processor, if it has one."""
    available = library.methods() if (library := _streaming_library()) else 0
    suitable = {torch.float32: [FLOAT32], torch.bfloat16: [NATIVE_BFLOAT16, WIDENED_BFLOAT16]}.get(dtype, [])
    return next((method for method in suitable if method < available), None)


@cache
def _tile_count(outputs: int, threads: int) -> int | None:
    return next((outputs // rows for rows in TILE_ROWS if outputs % (rows * threads) == 0), None)


def _product(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` in bfloat16, or in float32 for at least `MIN_ONEDNN_TOKENS` tokens."""
    if not (_onednn_pays() and torch.backends.mkldnn.enabled):
        return linear(hidden, weight, bias)
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(hidden, weight, bias, "none", [], "")
    return result


def _streamed(weight: Tensor, bias: Tensor | None, otherwise: Forward) -> Forward | None:
    """A product that reads the weights once for a few tokens, if the library can take them."""
    (outputs, inputs), dtype, method = weight.shape, weight.dtype, streaming_method(weight.dtype)
    width, threads = inputs * dtype.itemsize, torch.get_num_threads()
    plain_bias = bias is None or (bias.dtype == dtype and bias.is_cpu and bias.is_contiguous())
    if method is None or not plain_bias or outputs % 4 or width % CACHE_LINE:
        return None
    narrow = method != NATIVE_BFLOAT16 and torch.backends.cpu.get_cpu_capability() == "AVX512"
    most, kernel = MAX_NARROWLY_STREAMED_TOKENS if narrow else MAX_STREAMED_TOKENS, _streaming_library().linear

    def product(hidden: Tensor) -> Tensor:
        # The kernel reads raw memory, so torch must be left to refuse what does not fit.
        if hidden.dtype != dtype or hidden.shape[-1] != inputs or not hidden.is_cpu or not hidden.numel():
            return linear(hidden, weight, bias)
        if (tokens := hidden.numel() // inputs) > most:
            return otherwise(hidden)
        hidden, result = hidden.contiguous(), hidden.new_empty(*hidden.shape[:-1], outputs)
        offsets = None if bias is None else bias.data_ptr()
        kernel(
            method, tokens, outputs, width, threads, hidden.data_ptr(), weight.data_ptr(), offsets, result.data_ptr()
        )
        return result

    return product


def _linear(module: nn.Linear) -> Forward | None:
    weight, bias = module.weight, module.bias
    if type(weight) is not nn.Parameter or not weight.is_cpu or not weight.is_contiguous():
        return None
    if weight.numel() < MIN_WEIGHTS or torch.is_autocast_enabled("cpu"):
        return None
    in_torch = _in_torch(weight, bias)
    return _streamed(weight, bias, in_torch or module.forward) or in_torch


def _in_torch(weight: Tensor, bias: Tensor | None) -> Forward | None:
    """A quicker product among torch's own operators, if there is one."""
    outputs, inputs = weight.shape
    count = _tile_count(outputs, torch.get_num_threads()) if tiling_pays() else None
    tiles = None if count is None else weight.detach().view(count, -1, inputs)

    def in_float32(hidden: Tensor) -> Tensor:
        tokens = hidden.numel() // inputs
        if tokens >= MIN_ONEDNN_TOKENS:
            return _product(hidden, weight, bias)
        if tiles is None or not tokens:
            return linear(hidden, weight, bias)
        result = torch.bmm(tiles, hidden.reshape(1, tokens, inputs).mT.expand(len(tiles), -1, -1))
        if tokens > 1:
            result = result.view(outputs, tokens).T.contiguous()
        result = result.view(*hidden.shape[:-1], outputs)
        return result if bias is None else result + bias

    def widened(hidden: Tensor) -> Tensor:
        if hidden.numel() < MIN_WIDENED_TOKENS * inputs:
            return linear(hidden, weight, bias)
        tokens = hidden.reshape(-1, inputs).float()
        result = hidden.new_empty(len(tokens), outputs)
        step = max(256, WIDENED_WEIGHTS // inputs // 256 * 256)
        for first in range(0, outputs, step):
            part = _product(tokens, weight[first : first + step].float(), None)
            result[:, first : first + step] = part if bias is None else part + bias[first : first + step]
        return result.view(*hidden.shape[:-1], outputs)

    def in_bfloat16(hidden: Tensor) -> Tensor:
        fits = hidden.dtype == weight.dtype and hidden.numel()
        return (_product if fits else linear)(hidden, weight, bias)

    if weight.dtype == torch.float32:
        return in_float32 if tiles is not None or _onednn_pays() else None
    if is_emulated(weight.dtype):
        return widened
    return in_bfloat16 if weight.dtype == torch.bfloat16 else None


class _FastLinear(nn.Linear):
    shortcut: Forward

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.shortcut(hidden)


def with_fast_forward(module: nn.Module) -> nn.Module:
    """A Linear with the same weights and a faster kernel, or else `module` itself.

    It skips the dispatch to hooks, so it must not be used while there are global ones.
    """
    if type(module) is not nn.Linear or has_hooks(module) or "forward" in vars(module):
        return module
    if (shortcut := _linear(module)) is None:
        return module
    stand_in = object.__new__(_FastLinear)
    vars(stand_in).update(vars(module), shortcut=shortcut)
    return stand_in
