"""Tell whether a model is the one that wrote a run's replies."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from torch import Tensor

from hf_copt.backends.on_transformers import TransformersBackend
from hf_copt.backends.on_vllm import VllmBackend
from hf_copt.backends.protocol import Backend
from hf_copt.common.prompting import ModelSource

WEIGHT_SAMPLE_BYTES = 1 << 20
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
CHECKSUM_BLOCK = 4096
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Entries of a config that say where it came from, or that another setting covers.
_INCIDENTAL = ("_name_or_path", "transformers_version", "_from_model_config", "dtype")


def identify_model(model: ModelSource, dtype: str) -> Mapping[str, Any]:
    """The settings `model`, `weights` and `dtype`, found without loading anything."""
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
    else:
        name, dtype = model.name_or_path or type(model).__name__, str(model.dtype).removeprefix("torch.")
    if not (folder := Path(name)).is_dir():
        return {"model": name, "weights": None, "dtype": dtype}
    digest = hashlib.sha256()
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("*.bin")]):
        with path.open("rb") as file:
            file.seek(max(0, (path.stat().st_size - WEIGHT_SAMPLE_BYTES) // 2))
            digest.update(file.read(WEIGHT_SAMPLE_BYTES))
    return {"model": folder.resolve().name, "weights": digest.hexdigest()[:16], "dtype": dtype}


def files_stamp(name: str) -> str | None:
    """A hash of the sizes and times of a model's files, or `None` if they are not on this machine.

    While it stays the same the model does, and need not be loaded to check that.
    """
    if not (files := _files(name)):
        return None
    return hashed([[path.name, path.stat().st_size, path.stat().st_mtime_ns] for path in files])


def _files(name: str) -> list[Path]:
    """The files of a model, and those of its base model if it is an adapter."""
    if (folder := _folder(name)) is None:
        return []
    folders = [folder]
    if (adapter := folder / "adapter_config.json").is_file():
        base = json.loads(adapter.read_bytes()).get("base_model_name_or_path")
        folders += filter(None, [base and _folder(base)])
    return [path for folder in folders for path in sorted(folder.iterdir()) if path.is_file()]


def _folder(name: str) -> Path | None:
    if Path(name).is_dir():
        return Path(name)
    try:
        cached = [try_to_load_from_cache(name, file) for file in ("config.json", "adapter_config.json")]
    except HFValidationError:  # It is a folder that has gone.
        return None
    return next((Path(path).parent for path in cached if isinstance(path, str)), None)


def fingerprint(backend: Backend) -> dict[str, str]:
    """A hash of each part of a loaded model that decides its replies, by the part's name."""
    shared = {
        "generation config": hashed(_essential(backend.defaults)),
        "tokenizer": hashed([backend.vocabulary.template, backend.vocabulary.tokenizer.get_vocab()]),
    }
    # Weights that are offloaded, or in vLLM's processes, can be read only from their files.
    if not isinstance(backend, TransformersBackend) or any(each.is_meta for each in backend.model.parameters()):
        shared["weight files"] = _weight_files(backend.name)
    if isinstance(backend, TransformersBackend):
        return _model_parts(backend.model) | shared
    return {part: hashed(value) for part, value in cast(VllmBackend, backend).identity().items()} | shared


def _weight_files(name: str) -> str:
    digest = hashlib.sha256()
    for path in _files(name) if name else ():
        if path.suffix in WEIGHT_SUFFIXES and re.fullmatch("[0-9a-f]{64}", blob := path.resolve().name):
            digest.update(blob.encode())  # The Hub's cache names a file by its hash.
        elif path.suffix in WEIGHT_SUFFIXES:
            with path.open("rb") as file:
                while block := file.read(WEIGHT_SAMPLE_BYTES):
                    digest.update(block)
    return digest.hexdigest()[:16]


def _model_parts(model: Any) -> dict[str, str]:
    weights = hashlib.sha256()
    for name, value in model.state_dict().items():
        weights.update(name.encode())
        for checksums in _checksums(value):
            weights.update(checksums)
    adapters = [
        [module.active_adapters, module.disable_adapters, getattr(module, "scaling", None)]
        for module in model.modules()
        if hasattr(module, "adapter_layer_names")
    ]
    return {
        "weights": weights.hexdigest()[:16],
        "adapters": hashed(adapters),
        "config": hashed(_essential(json.loads(model.config.to_json_string()))),
    }


def changed_parts(run: Mapping[str, Any], backend: Backend) -> list[str]:
    """The parts in which a model differs from that of `run`. Without a fingerprint, a run knows only one part."""
    if stored := run.get("fingerprint"):
        return [part for part, value in fingerprint(backend).items() if stored.get(part, value) != value]
    defaults = backend.defaults
    return ["generation config"] * (_essential(run.get("model_defaults", defaults)) != _essential(defaults))


def hashed(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _essential(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in _INCIDENTAL}


def _checksums(value: Any) -> Iterator[bytes]:
    """Sums of blocks of a tensor's bits. They read every weight where it lies, and are the same on any device."""
    if hasattr(value, "__tensor_flatten__"):  # a quantised or sharded tensor
        for name in value.__tensor_flatten__()[0]:
            yield from _checksums(getattr(value, name))
    elif isinstance(value, Tensor) and not value.is_meta and not value.is_quantized:
        bits = value.reshape(-1).contiguous().view(kind := _INTEGERS[value.element_size()])
        whole = len(bits) - len(bits) % CHECKSUM_BLOCK
        sums = bits[:whole].view(-1, CHECKSUM_BLOCK).sum(1, dtype=kind)
        yield torch.cat([sums, bits[whole:]]).cpu().numpy().tobytes()
