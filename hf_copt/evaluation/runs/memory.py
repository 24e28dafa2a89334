"""Work in batches that are halved when memory runs out, and name the row at which anything fails."""

import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size


class Placed(Protocol):
    @property
    def place(self) -> str: ...


Item = TypeVar("Item", bound=Placed)
Result = TypeVar("Result")


class Shrinking:
    """A number of `slots` that stays as small as it has had to become. A batch fills them so many `rounds`."""

    def __init__(self, slots: int, say: Callable[[str], None], rounds: int = 1) -> None:
        self.slots, self._say, self._rounds = slots, say, rounds

    def run(self, work: Callable[[Sequence[Item]], Result], items: Sequence[Item]) -> Iterator[Result]:
        """The result of `work` on each batch of `items`."""
        start = 0
        while batch := items[start : start + group_size(self.slots, self._rounds)]:
            if results := _attempt(work, batch):
                start += len(batch)
                yield from results
            else:
                self.slots = min(self.slots, len(batch)) // 2
                self._say(f"Out of memory: going on with {self.slots} at a time.")
                free_memory()


def group_size(slots: int, rounds: int) -> int:
    """One slot is never idle, so it gains nothing from prompts that wait."""
    return slots * rounds if slots > 1 else 1


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(should_reduce_batch_size(error))


def free_memory() -> None:
    """Call it outside the `except` block, whose traceback holds the tensors of the call that failed."""
    gc.collect()
    clear_device_cache()


def _attempt(work: Callable[[Sequence[Item]], Result], batch: Sequence[Item]) -> list[Result]:
    """The batch's result, or none if a smaller one may fit in memory."""
    place = batch[0].place + (f" or one of the {len(batch) - 1} others in its batch" if len(batch) > 1 else "")
    try:
        return [work(batch)]
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        if len(batch) > 1:
            return []
        raise MemoryError(
            f"{place} does not fit in memory even alone. Finished rows are kept: repeat the command on a larger "
            "device, or start a new run with a lower --max-new-tokens."
        ) from error
