"""The tokenizer of a call that was given none."""

import threading
import warnings
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from huggingface_hub import constants
from transformers import AutoTokenizer

from hf_copt.engine.compat import loaded_revision

REMEDY = "Pass it to the call: generate(..., tokenizer=tokenizer)."

_loaded: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_loading = threading.Lock()


def tokenizer_of(model: Any) -> Any:
    """The tokenizer saved with `model`, loaded once. It never uses the network."""
    name = model.name_or_path
    if not name:
        raise ValueError(f"The tokenizer is needed, and this model has no path to load one from. {REMEDY}")
    with _loading:
        if model not in _loaded:
            revision = loaded_revision(model) or _cached_revision(name)
            try:
                tokenizer = AutoTokenizer.from_pretrained(
                    name, revision=revision, local_files_only=True, trust_remote_code=False
                )
            except (OSError, ValueError) as error:
                raise ValueError(f"No tokenizer could be loaded from {name!r}. {REMEDY}") from error
            # Without its files a tokenizer still loads, and knows only its special tokens.
            if len(tokenizer) <= len(tokenizer.all_special_tokens):
                raise ValueError(f"There is no tokenizer in {name!r}. {REMEDY}")
            _loaded[model] = tokenizer
        return _loaded[model]


def _cached_revision(name: str) -> str | None:
    """The revision of a Hub model whose tokenizer to use, from among those whose weights were downloaded."""
    if Path(name).is_dir():
        return None
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots").glob("*")
    found = [
        (folder, tuple(path.read_bytes() for path in sorted(files)))
        for folder in snapshots
        if any(folder.glob("*.safetensors")) or any(folder.glob("*.bin"))
        if (files := [*folder.glob("tokenizer*"), *folder.glob("tekken.json"), *folder.glob("chat_template.*")])
    ]
    if not found:
        return None
    newest = max((folder for folder, _ in found), key=lambda folder: folder.stat().st_mtime).name
    if len({contents for _, contents in found}) > 1:
        warnings.warn(
            f"Several revisions of {name} are cached, with different tokenizers, and the model does not say which it "
            f"is. That of {newest} is used. {REMEDY}",
            stacklevel=2,
        )
    return newest
