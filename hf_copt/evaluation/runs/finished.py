"""Read a finished run, with no model and no data."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from hf_copt.evaluation.runs.store import RunFolder


@contextmanager
def finished(folder: RunFolder) -> Iterator[None]:
    """Hold the lock of a run whose rows are all there, merged and graded."""
    if folder.description().get("graded_by", True) is None:
        raise ValueError(f"The replies in {folder.path} are not graded yet. Repeat its command to finish it.")
    with folder.locked():
        folder.merge()
        yield


def refuse_changes(options: Iterable[str], stored: str) -> None:
    if flags := ", ".join(f"--{name.replace('_', '-')}" for name in options):
        raise ValueError(f"{flags} cannot change {stored}. Leave that out, or give --model and --data.")
