"""A stand-in accelerator whose tensors live in host memory. Run as a script, it prints what CopT does on it, as JSON.

Like CUDA it refuses an operation on tensors of two devices, and it counts the reads that would make a host wait.
It says nothing about kernels, graphs or speed. torch cannot unregister a device, so it needs a process of its own.
"""

import json
import sys

import torch
from testbed import MIXED, MODELS, encode, load
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from transformers import AutoModelForCausalLM

import hf_copt

aten = torch.ops.aten
# An index may be on the host, and a copy may cross.
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
WAITING = {aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default, aten.masked_select.default}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    reads = 0

    def __new__(cls, host):
        layout = host.shape, host.stride(), host.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device="privateuseone:0")
        tensor.host = host
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        target = kwargs.get("device")
        operands = tree_leaves((args[0], args[2:3]) if func in INDEXING else (args, kwargs))
        to_host = target is not None and target.type == "cpu"
        if not any(isinstance(leaf, Remote) for leaf in tree_leaves((args, kwargs))):
            if target is None or to_host:
                return func(*args, **kwargs)
        elif func is not aten.copy_.default and any(type(leaf) is torch.Tensor and leaf.ndim for leaf in operands):
            raise RuntimeError(f"{func} got tensors on two devices")
        to_host |= func is aten.copy_.default and not isinstance(args[0], Remote)
        Remote.reads += to_host or func in WAITING
        host_args, host_kwargs = tree_map_only(Remote, lambda tensor: tensor.host, (args, kwargs))
        if func is aten.histc.default:  # a CPU cannot count integers
            return Remote(func(host_args[0].float(), *host_args[1:], **host_kwargs).to(args[0].dtype))
        result = func(*host_args, **host_kwargs | ({"device": torch.device("cpu")} if target else {}))
        if to_host:
            return result
        result = tree_map_only(torch.Tensor, Remote, result)
        return return_and_correct_aliasing(func, args, kwargs, result) if func._schema.is_mutable else result


class Factories(TorchDispatchMode):
    """Catches the operations that make a remote tensor out of none."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return Remote.__torch_dispatch__(func, types, args, kwargs)


def cases(name):
    yield "default", 2, {}
    yield "static", 2, {"cache_implementation": "static", "disable_compile": True}
    if name == "qwen3":
        yield "int8", 2, {"cache_implementation": "quantized"}
        yield "offloaded", 2, {"cache_implementation": "offloaded"}
        yield "sampled", 2, {"do_sample": True, "top_k": 1, "repetition_penalty": 1.01, "show_draft": "never"}
        yield "stops", 2, {"stop_strings": ["answer"], "stopping_criteria": [hf_copt.GenerationGuard(max_seconds=None)]}
        yield "self-check", 2, {"gate": "mixed", "self_check_text": "sum", "self_check_answers": ("a", "b")}
        yield "windows", 2, {"document": "sum a", "window_size": 1}
        yield "lookup", 1, {"prompt_lookup_num_tokens": 4}


def compare(name):
    tokenizer, report = load(name)[1], {}
    common = {"custom_generate": "copt", "return_dict_in_generate": True, "tokenizer": tokenizer}
    common |= {"tau_a": -1.0, "tau_r": 0.01, "max_new_tokens": 44, "ensure_answer": False}
    model = AutoModelForCausalLM.from_pretrained(MODELS / name).requires_grad_(False)
    with Factories():
        model.to("privateuseone:0")
    for label, rows, options in cases(name):
        inputs = encode(tokenizer, MIXED[:rows])
        expected = [trace.raw_ids for trace in load(name)[0].generate(**inputs, **common, **options).traces]
        with Factories():
            moved, Remote.reads = {key: value.to(model.device) for key, value in inputs.items()}, 0
            found = [trace.raw_ids for trace in model.generate(**moved, **common, **options).traces]
        report[label] = {"same": found == expected, "reads a step": Remote.reads / max(map(len, found))}
    return report


if __name__ == "__main__":
    torch.set_num_threads(1)
    _setup_privateuseone_for_python_backend()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    print(json.dumps({name: compare(name) for name in sys.argv[1:]}))
