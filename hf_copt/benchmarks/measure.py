"""Time and peak memory of one call, and a description of the machine."""

import ctypes
import gc
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import hf_copt

MIB = 1 << 20


@dataclass(frozen=True)
class Measurement:
    """`peak` is the device's allocated bytes, or on a Linux CPU the process's resident bytes, weights included.

    `resting` is the same before the call. Both are `None` where they cannot be measured.
    """

    result: Any
    seconds: float
    after_prefill: float
    peak: int | None
    resting: int | None


def measure(model: Any, call: Callable[[], Any]) -> Measurement:
    """Run `call`. The prefill is taken to end with the first forward pass of `model`."""
    device, prefilled = model.device, []

    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def note_prefill(module: Any, *_: Any) -> None:
        if module.config is model.config:  # a shared prefix is read first, on a view with a config of its own
            prefilled.append(now())
            hook.remove()

    resting = _reset_peak(device)
    with model.register_forward_hook(note_prefill) as hook:
        started = now()
        result = call()
        ended = now()
    return Measurement(result, ended - started, ended - (prefilled or [started])[0], _peak(device), resting)


def _reset_peak(device: torch.device) -> int | None:
    gc.collect()
    if device.type == "cuda":
        for index in range(torch.cuda.device_count()):
            torch.cuda.reset_peak_memory_stats(index)
    elif device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # What the last method freed must not be charged to this one.
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return _peak(device)


def _peak(device: torch.device) -> int | None:
    if device.type == "cuda":
        return sum(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count())))
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return None


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def peak_mib(runs: Sequence[Measurement]) -> dict[str, float]:
    """The median peak of `runs`, in all and above the resting level. Empty if memory was not measured."""
    pairs = [(run.peak, run.resting) for run in runs if run.peak is not None and run.resting is not None]
    if not pairs:
        return {}
    return {
        "peak_mib": statistics.median(peak for peak, _ in pairs) / MIB,
        "above_resting_mib": statistics.median(peak - resting for peak, resting in pairs) / MIB,
    }


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        cpuinfo = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
        name = next(iter(re.findall(r"model name\s*: (.*)", cpuinfo)), platform.machine())
    return f"{device} ({name})"


def describe_machine(model: Any) -> dict[str, Any]:
    return {
        "device": describe_device(model.device),
        "threads": torch.get_num_threads(),
        "dtype": str(model.dtype).removeprefix("torch."),
        "attention": model.config._attn_implementation,
        "versions": ", ".join(f"{module.__name__} {module.__version__}" for module in (torch, transformers, hf_copt)),
    }
