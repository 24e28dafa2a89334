"""Write a file so that a kill leaves either the old one or the new one, and a failure names the file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with _writing(partial, "wb", path) as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def append(path: Path, text: str) -> None:
    with _writing(path, "ab", path) as file:
        file.write(text.encode())


@contextmanager
def locked(lock_path: Path, guarded: Path) -> Iterator[None]:
    """Keep other commands from `guarded`. The lock ends with the process, however that ends."""
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_path, timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise ValueError(f"Another command is writing to {guarded}. Wait for it, or choose another --out.") from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _writing(path: Path, mode: str, shown: Path) -> Iterator[BinaryIO]:
    try:
        with path.open(mode) as file:
            yield file  # type: ignore[misc]
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        if error.filename is not None or error.errno is None:
            raise
        remedy = "What was written before is kept: make room, and repeat the command"
        raise OSError(error.errno, f"Cannot write {shown}: {error.strerror}. {remedy}.") from error
