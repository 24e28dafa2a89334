"""The file of `--log`: a line of JSON for each typical reply, from which `calibrate --log` works."""

import json
import os
import stat
import time
from pathlib import Path
from typing import Any, BinaryIO

from hf_copt.core.trace import CoptTrace

LOG_VERSION = 4

_START = b'{"format_version"'
_OF_DRAFT = ("verdict", "accepted", "scores", "running_scores", "draft_steps", "draft_tokens", "thinking_end")
_OF_COMPARISON = ("thought_steps", "agrees", "draft", "answer")


def check_log(path: Path) -> None:
    """Make the file, or end an earlier log's last line if a crash has cut it. It is for its owner's eyes only."""
    with open(path, "a+b", opener=_private) as file:
        if size := file.tell():
            file.seek(0)
            if file.read(len(_START)) != _START or b'"sampled"' not in file.readline():
                raise ValueError(f"--log {path} exists, and is not a log of `hf-copt serve`. Choose another name.")
            file.seek(size - 1)
            if file.read() != b"\n":
                file.write(b"\n")
        _make_private(file)


def append_record(path: Path, draft: CoptTrace, fields: dict[str, Any]) -> None:
    """The file is opened for each line, so that it can be rotated, and processes can share it."""
    trace = draft.to_dict()
    record = {"format_version": LOG_VERSION, "time": round(time.time(), 3), **dict.fromkeys(_OF_COMPARISON)}
    with open(path, "ab", buffering=0, opener=_private) as file:
        _make_private(file)
        file.write(json.dumps(record | {name: trace[name] for name in _OF_DRAFT} | fields).encode() + b"\n")


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _make_private(file: BinaryIO) -> None:
    """`touch` and logrotate make files that others can read. A device, such as a terminal, is left as it is."""
    mode = os.fstat(file.fileno()).st_mode
    if stat.S_ISREG(mode) and mode & 0o077:
        try:
            os.fchmod(file.fileno(), mode & 0o700)
        except PermissionError as error:
            raise PermissionError(
                f"--log {file.name} would hold replies, but others can open it and this user cannot change that. Make "
                "this user its owner, or choose another name."
            ) from error
