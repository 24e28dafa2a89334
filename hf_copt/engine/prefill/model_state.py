"""What a prompt's keys and values depend on, beside its tokens.

Two checks cover each other. A pass over a few fixed tokens shows a change of any kind that bears on most prompts.
Checksums and settings show those that bear on only some, such as a change to one token's embedding or to one expert.
"""

import hashlib
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from hf_copt.engine.model.hooks import AdapterRows

PROBE_TOKENS = (11, 12)  # the second attends to the first, so positions and attention count
CHECKSUM_WORDS = 509  # a prime, so that rows of a weight which change places also change sums
_ADAPTER_SETTINGS = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")


def weights_mark(model: nn.Module) -> bytes:
    """A value that changes with any value, shape, dtype or device of a weight or buffer. It reads each one once."""
    return _digest(chain(model.parameters(), model.buffers(), _offloaded(model)))


def behaviour_mark(model: Any) -> Hashable:
    """A value that changes with how the model uses its weights. It takes one pass, which the model's hooks see."""
    modules, config = list(model.modules()), model.config.get_text_config(decoder=True)
    code = [(id(type(module).forward), id(vars(module).get("forward"))) for module in modules]
    adapted = (vars(module) for module in modules if _ADAPTER_SETTINGS[0] in vars(module))
    adapters = [[state.get(name) for name in _ADAPTER_SETTINGS] for state in adapted]
    settings = hashlib.sha256(repr([code, vars(config), adapters]).encode()).digest()
    return settings, _digest([_probe(model)])


def _probe(model: Any) -> Tensor:
    # Where the weights are offloaded, accelerate moves the inputs.
    ids = torch.tensor([PROBE_TOKENS], device="cpu" if model.device.type == "meta" else model.device)
    adapters = AdapterRows(model)
    # Where each row of a call names its adapter, the mark must not depend on which are named.
    adapters.names = adapters.names and ["__base__"]
    adapters.select([0])
    with adapters.following():
        logits: Tensor = model(input_ids=ids, position_ids=ids - ids.min(), use_cache=False, return_dict=True).logits
    return logits


def _offloaded(model: nn.Module) -> Iterator[Tensor]:
    """The weights that accelerate keeps on the host or on disk."""
    for module in model.modules():
        hook: Any = getattr(module, "_hf_hook", None)
        if getattr(hook, "offload", False):
            yield from (hook.weights_map[name] for name, _ in module.named_parameters(recurse=hook.place_submodules))


def _digest(tensors: Iterable[Tensor]) -> bytes:
    digest = hashlib.sha256()
    for tensor in chain.from_iterable(map(_plain, tensors)):
        digest.update(repr((tensor.dtype, tensor.shape, tensor.device)).encode())
        for part in () if tensor.is_meta else _checksum(tensor):
            digest.update(part.cpu().numpy().tobytes())
    return digest.digest()


def _plain(tensor: Any) -> Iterator[Tensor]:
    """The ordinary tensors that hold the values of a quantised, distributed or sparse one."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from _plain(inner)
    elif tensor.layout != torch.strided:
        yield tensor.detach().to_dense()
    else:
        yield tensor.detach().as_subclass(Tensor)


def _checksum(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Sums of the tensor's bits, exact on any device and as quick as its memory, and the bytes that are left over."""
    data = tensor.contiguous().view(-1).view(torch.uint8)
    if data.storage_offset() % torch.int64.itemsize:
        data = data.clone()
    whole = len(data) - len(data) % (CHECKSUM_WORDS * torch.int64.itemsize)
    return data[:whole].view(torch.int64).view(-1, CHECKSUM_WORDS).sum(0), data[whole:]
