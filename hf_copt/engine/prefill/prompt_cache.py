"""`PromptCache`, which keeps prompts' keys and values from one call to the next."""

import threading
import warnings
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from hf_copt.core.validation import whole_number
from hf_copt.engine.call.request import PROMPT_CACHE_PROTOCOL
from hf_copt.engine.model.hooks import has_caller_hooks, has_global_hooks
from hf_copt.engine.prefill.model_state import behaviour_mark, weights_mark
from hf_copt.engine.prefill.pieces import Past, State
from hf_copt.engine.prefill.prefix_tree import Found, PrefixTree, Tokens

DEFAULT_MAX_BYTES = 2 << 30


class CacheHandle:
    """One call's use of a `PromptCache`. `variant` is whatever else a row's keys and values depend on."""

    def __init__(self, tree: PrefixTree, behaviour: Hashable) -> None:
        self._tree, self._behaviour = tree, behaviour
        self._used: set[object] = set()

    def find(self, variant: Hashable, tokens: Tokens) -> Found:
        return self._tree.find((self._behaviour, variant), tokens, self._used)

    def store(self, variant: Hashable, tokens: Tokens, pieces: Sequence[Past], states: Mapping[int, State]) -> None:
        self._tree.store((self._behaviour, variant), tokens, pieces, states, self._used)


class PromptCache:
    """Pass one object as `prompt_cache=` to every call, from any thread, to prefill only what is new in each prompt.

    It serves the model that first uses it, and checks at each call that the model still computes the same. That costs
    a few steps of decoding. It is not used while the model has forward hooks of yours.

    Args:
        max_bytes: The most that it holds, on the model's devices. What was used least recently goes first.
    """

    _protocol = PROMPT_CACHE_PROTOCOL

    def __init__(self, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self._max_bytes, self._lock = whole_number("max_bytes", max_bytes, 1), threading.Lock()
        self._weights = b""
        self.clear()

    @property
    def max_bytes(self) -> int:
        return self._max_bytes

    @property
    def used_bytes(self) -> int:
        return self._tree.nbytes

    def clear(self) -> None:
        """Drop all that it holds. It can then serve any model."""
        with self._lock:
            # Calls that are running keep the old tree, so nothing of theirs gets into the new one.
            self._tree = PrefixTree(self._max_bytes)
            self._model: weakref.ref[Any] | None = None

    def _visit(self, model: Any) -> CacheHandle | None:
        """A handle for one call, or `None` if it must do without. Published recipes use this and the handle too."""
        # A hook may act on one token, or on a state of its own, and no check can show that it would not. One that only
        # counts or records must see the passes that it would see without a cache, and no others.
        if has_global_hooks() or any(map(has_caller_hooks, model.modules())):
            warnings.warn(
                "The model has forward hooks, which must see each prompt whole, so this call does not use "
                "`prompt_cache`. Remove them to use it.",
                stacklevel=2,
            )
            return None
        # The pass comes first, because it puts back the buffers that rotary scaling changes during a long prompt.
        behaviour, weights = behaviour_mark(model), weights_mark(model)
        with self._lock:
            if self._model is not None and self._model() is not model:
                raise ValueError(
                    "This `prompt_cache` holds the prompts of another model, or of another copy of this one. Give "
                    "each model its own `PromptCache`, or call its `clear()` first."
                )
            if weights != self._weights:
                self._tree = PrefixTree(self._max_bytes)
            self._model, self._weights, tree = weakref.ref(model), weights, self._tree
        return CacheHandle(tree, behaviour)

    def __repr__(self) -> str:
        return f"PromptCache(max_bytes={self._max_bytes})"

    def __deepcopy__(self, memo: Any) -> "PromptCache":
        """Whatever copies a call's arguments must go on sharing it."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has another model, so it gets an empty one."""
        return type(self), (self._max_bytes,)
