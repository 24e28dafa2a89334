"""Cache layers. Each kind says how it is replayed, restored and pruned, so that one loop serves them all.

A *slot* is a row's batch index, which changes as others finish. A *column* is a cache position, shared by all slots.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from hf_copt.engine.cache.store import BatchIndex, Columns, Store, join_rows


class Layer(Protocol):
    """What the decode loop needs of a cache layer."""

    def mark_prompt(self, erasable: bool) -> None:
        """The prompt ends here. Keep what `hide`, and `erase` if `erasable`, will need."""

    def release_prompt(self) -> None:
        """No draft will be hidden or erased any more."""

    def checkpoint(self, slots: Tensor) -> None:
        """A replay of these slots will start at the next column."""

    def replay_view(self, rows: BatchIndex, num_tokens: int, active_mask: Tensor | None) -> "ReplayView":
        """A view of `rows` as they were `num_tokens` columns ago.

        Where `active_mask`, `(rows, num_tokens)`, is false, the cached keys and values are kept.
        """

    def lookahead_view(self, rows: BatchIndex) -> Any:
        """A view of `rows` as they are, which takes more tokens and leaves the layer as it is."""

    def hide(self, slot: int) -> None:
        """Take the draft out of whatever state the attention mask does not cover."""

    def erase(self, slot: int, count: int) -> None:
        """Make the slot's prompt end at the last column, as if the `count` columns since had never been fed."""

    def select(self, slots: Sequence[int]) -> None:
        """Keep these slots, in this order."""

    def join(self, other: Any, slots: Sequence[int]) -> None:
        """Put the rows of `other`, the same layer of another cache, in place of `slots`.

        Both have marked their prompts. The rows end at the last column, and if `other` has more columns, this layer
        gains as many in front.
        """

    def trim(self, count: int) -> None:
        """Free the first `count` columns, which no slot can see."""


class ReplayView(Protocol):
    def restore(self) -> None:
        """Undo whatever the last forward pass wrote into the layer that is viewed."""


@dataclass
class Lookback:
    """How many columns a replay may go back. Sliding layers share it, and keep that many beyond their window."""

    columns: int = 0


class WindowedLayer(DynamicLayer):
    """The mask arithmetic of an attention layer that sees `window` columns, or all of them."""

    window: int | None = None
    # Added to the attention scores of the last `update`'s keys: `(rows, query heads, 1, keys)`.
    bias: Tensor | None = None

    def __init__(self, window: int | None) -> None:
        self.window, self.is_sliding = window, window is not None

    @property
    def is_initialized(self) -> bool:  # type: ignore[override]
        return self.get_seq_length() > 0

    def first_seen(self, column: int) -> int:
        """The first column that a query at `column` can see."""
        return 0 if self.window is None else max(0, column - self.window + 1)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length = self.get_seq_length()
        return length + query_length - self.first_seen(length), self.first_seen(length)

    def get_max_length(self) -> int:
        return self.window or -1


class AttentionLayer(WindowedLayer):
    """A full or a sliding layer. `stores` holds its keys and its values, and `key_bias` any bias on their scores."""

    def __init__(self, window: int | None, make_store: Callable[[], Store] = Columns) -> None:
        super().__init__(window)
        self.stores = [make_store(), make_store()]
        self.key_bias: Columns | None = None
        self.lookback = Lookback()
        self._prompt: list[Columns] = []

    @property
    def all_stores(self) -> list[Store]:
        return self.stores if self.key_bias is None else [*self.stores, self.key_bias]

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return self._window_of(self.stores[0])

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return self._window_of(self.stores[1])

    def _window_of(self, store: Store) -> Tensor | None:
        return store.read(self.first_seen(store.end)) if store.end else None

    def get_seq_length(self) -> int:
        return self.stores[0].end

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        first = self.first_seen(self.get_seq_length())
        self.append(key_states, value_states)
        if self.key_bias is not None:
            self.bias = self.key_bias.read(first).mT
        seen = self._seen(first, key_states, value_states)
        self.slide()
        return seen

    def append(self, key_states: Tensor, value_states: Tensor) -> None:
        keys, values = self.stores
        keys.append(key_states)
        values.append(value_states)
        if (bias := self.key_bias) is not None:
            last = bias.read(bias.end - 1)
            bias.append(last.new_zeros(*last.shape[:2], key_states.shape[2], 1))

    def _seen(self, first: int, key_states: Tensor, value_states: Tensor) -> tuple[Tensor, Tensor]:
        return self.stores[0].read(first), self.stores[1].read(first)

    def slide(self) -> None:
        if self.window is not None:
            for store in self.all_stores:
                store.forget(self.first_seen(store.end - self.lookback.columns))

    def load(self, tensors: Sequence[Tensor], length: int) -> None:
        """Start from keys and values that are the last of `length` columns."""
        for store, tensor in zip(self.stores, tensors, strict=True):
            store.renumber(tensor.shape[2] - length)
            store.append(tensor)
        self.slide()

    def add_bias(self, bias: Tensor) -> None:
        """Add `bias`, `(rows, query heads, columns)`, to the scores of the present keys in all later passes."""
        self.key_bias = Columns()
        self.key_bias.append(bias[..., None])

    def mark_prompt(self, erasable: bool) -> None:
        if erasable and self.window is not None and self.get_seq_length():
            self._prompt = [Columns(spare=0) for _ in self.all_stores]
            for kept, store in zip(self._prompt, self.all_stores, strict=True):
                kept.append(store.read(self.first_seen(store.end)))

    def release_prompt(self) -> None:
        self._prompt = []

    def checkpoint(self, slots: Tensor) -> None:
        """Columns stay where they are, so there is nothing to save."""

    def replay_view(self, rows: BatchIndex, num_tokens: int, active_mask: Tensor | None) -> "AttentionReplay":
        return AttentionReplay(self, rows, num_tokens, active_mask)

    def lookahead_view(self, rows: BatchIndex) -> "AttentionLookahead":
        return AttentionLookahead(self, rows)

    def hide(self, slot: int) -> None:
        """The mask hides keys and values."""

    def erase(self, slot: int, count: int) -> None:
        if not self.get_seq_length():
            return
        row = slice(slot, slot + 1)
        for index, store in enumerate(self.all_stores):
            if self._prompt:
                prompt = self._prompt[index].read(0, rows=row)
                prompt = prompt[:, :, max(0, prompt.shape[2] - store.end + store.start) :]
            else:
                prompt = store.read(store.start, store.end - count, row).clone()
            store.write(slot, store.end - prompt.shape[2], prompt)

    def select(self, slots: Sequence[int]) -> None:
        for store in (*self.all_stores, *self._prompt):
            store.select(slots)

    def join(self, other: "AttentionLayer", slots: Sequence[int]) -> None:
        if not self.get_seq_length():
            return
        for store, source in zip([*self.stores, *self._prompt], [*other.stores, *other._prompt], strict=True):
            store.renumber(min(0, store.end - source.end))
        for store, source in zip(self.stores, other.stores, strict=True):
            join_rows(store, source, slots, self.first_seen(store.end - self.lookback.columns))
        for kept, source in zip(self._prompt, other._prompt, strict=True):
            join_rows(kept, source, slots, 0)

    def trim(self, count: int) -> None:
        if self.get_seq_length():
            for store in self.all_stores:
                store.forget(count)
                store.renumber(count)


class AttentionView(WindowedLayer):
    """Some rows of an `AttentionLayer`, whose first `length` columns are followed by those fed to the view."""

    def __init__(self, layer: AttentionLayer, rows: BatchIndex, length: int) -> None:
        super().__init__(layer.window)
        self._layer, self._rows, self._length = layer, rows, length
        self._new: list[Tensor] = []

    def get_seq_length(self) -> int:
        return self._length

    def _take(self, *fresh: Tensor) -> int:
        """Add a pass's keys and values, and return the first column that it sees."""
        first = self.first_seen(self._length)
        self._length += fresh[0].shape[2]
        self._new = [torch.cat(pair, 2) for pair in zip(self._new, fresh, strict=True)] if self._new else list(fresh)
        return first


class AttentionReplay(AttentionView):
    """A replay's view. Adjacent rows are not copied: their new columns overwrite the cached ones until `restore`."""

    def __init__(self, layer: AttentionLayer, rows: BatchIndex, num_tokens: int, active_mask: Tensor | None) -> None:
        super().__init__(layer, rows, layer.get_seq_length() - num_tokens)
        self._active = active_mask
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        first = self._take(key_states, value_states)
        seen = [store.read(first, self._length, self._rows) for store in self._layer.stores]
        fed = self._new[0].shape[2]
        count = min(fed, self._length - first)
        for store, columns, new in zip(self._layer.stores, seen, self._new, strict=True):
            target, new = columns[:, :, -count:], new[:, :, -count:]
            if self._active is not None:
                new = torch.where(self._active[:, None, fed - count : fed, None].to(new.device), new, target)
            if store.shares(self._rows):
                self._overwritten.append((target, target.clone()))
            target.copy_(new)
        if (bias := self._layer.key_bias) is not None:
            self.bias = bias.read(first, self._length, self._rows).mT
        return seen[0], seen[1]

    def restore(self) -> None:
        for target, original in self._overwritten:
            target.copy_(original)
        self._overwritten = []


class AttentionLookahead(AttentionView):
    """A view that goes on from the last column. Rows that are not adjacent are copied, one layer at a time."""

    def __init__(self, layer: AttentionLayer, rows: BatchIndex) -> None:
        super().__init__(layer, rows, layer.get_seq_length())

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        first = self._take(key_states, value_states)
        cached = min(first, self._layer.get_seq_length())
        keys, values = (
            store.followed_by(cached, new, self._rows)[:, :, first - cached :]
            for store, new in zip(self._layer.stores, self._new, strict=True)
        )
        if (bias := self._layer.key_bias) is not None:
            self.bias = pad(bias.read(cached, rows=self._rows).mT, (0, self._new[0].shape[2]))[..., first - cached :]
        return keys, values

    def keep(self, index: int) -> None:
        """Append to the layer the column that was fed to this view, of all rows, at `index`."""
        if self._new:
            self._layer.append(*(new.narrow(2, index, 1) for new in self._new))
            self._layer.slide()


class RecurrentLayer(LinearAttentionLayer):
    """The running state of a linear-attention, Mamba or convolution layer. It cannot be cropped, so it is copied."""

    def __init__(self, source: LinearAttentionLayer) -> None:
        vars(self).update(copy.deepcopy(vars(source)))
        self._prompt: list[Tensor] = []
        self._checkpoint: list[Tensor] = []

    def _places(self) -> list[tuple[Any, int]]:
        tables = (self.conv_states, self.recurrent_states)
        return [(table, key) for table in tables for key, state in table.items() if state is not None]

    def states(self) -> list[Tensor]:
        return [table[key] for table, key in self._places()]

    def pin(self, home: "RecurrentLayer") -> None:
        """Move the states into those of `home`, which a captured step updates in place."""
        for (table, key), state in zip(self._places(), home.states(), strict=True):
            table[key] = state.copy_(table[key])

    def forget_saved(self) -> None:
        self._prompt, self._checkpoint = [], []

    def mark_prompt(self, erasable: bool) -> None:
        self._prompt = [state.clone() for state in self.states()]
        self._checkpoint = [state.clone() for state in self.states()]

    def release_prompt(self) -> None:
        self._prompt = []

    def checkpoint(self, slots: Tensor) -> None:
        for saved, state in zip(self._checkpoint, self.states(), strict=True):
            index = slots.to(state.device)
            saved.index_copy_(0, index, state.index_select(0, index))

    def replay_view(self, rows: BatchIndex, num_tokens: int, active_mask: Tensor | None) -> "RecurrentLayer":
        return self._view(self._checkpoint, rows)

    def lookahead_view(self, rows: BatchIndex) -> "RecurrentLayer":
        return self._view(self.states(), rows)

    def _view(self, states: list[Tensor], rows: BatchIndex) -> "RecurrentLayer":
        view = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, dict | Tensor):
                setattr(view, name, value.clone() if isinstance(value, Tensor) else dict(value))
        for (table, key), saved in zip(view._places(), states, strict=True):
            table[key] = saved[rows].clone() if isinstance(rows, slice) else saved[rows.to(saved.device)]
        return view

    def restore(self) -> None:
        """A replay runs on copies."""

    def hide(self, slot: int) -> None:
        for state, saved in zip(self.states(), self._prompt, strict=True):
            state[slot] = saved[slot]

    def erase(self, slot: int, count: int) -> None:
        self.hide(slot)

    def select(self, slots: Sequence[int]) -> None:
        index = list(slots)
        for table, key in self._places():
            table[key] = table[key][index]
        self._prompt = [state[index] for state in self._prompt]
        self._checkpoint = [state[index] for state in self._checkpoint]

    def join(self, other: "RecurrentLayer", slots: Sequence[int]) -> None:
        for state, source in zip([*self.states(), *self._prompt], [*other.states(), *other._prompt], strict=True):
            state[list(slots)] = source.to(state.dtype)

    def trim(self, count: int) -> None:
        """A running state has no columns."""
