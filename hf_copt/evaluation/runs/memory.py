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
    """A batch size that stays as small as it has had to become."""

    def __init__(self, size: int, say: Callable[[str], None]) -> None:
        self._size, self._say = size, say

    def run(self, work: Callable[[Sequence[Item]], Result], items: Sequence[Item]) -> Iterator[Result]:
        """The result of `work` on each batch of `items`."""
        start = 0
        while batch := items[start : start + self._size]:
            if results := _attempt(work, batch):
                start += len(batch)
                yield from results
            else:
                self._size = len(batch) // 2
                self._say(f"Out of memory: going on with batches of {self._size}.")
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
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or should_reduce_batch_size(error)):
            raise
        if len(batch) > 1:
            return []
        raise MemoryError(
            f"{place} does not fit in memory even alone. Finished rows are kept: repeat the command on a larger "
            "device, or start a new run with a lower --max-new-tokens."
        ) from error
