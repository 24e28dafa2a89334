"""A file of replies that survives a kill at any moment, and the settings beside it.

Each line is one prompt's reply, and counts once its newline is on disk. Every line names the `job` that wrote it. The
job's settings are in a second file, so that the first holds nothing but replies.
"""

import glob
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock

from hf_copt.common.writing import append, locked
from hf_copt.core.trace import CoptTrace
from hf_copt.evaluation.data import Problem, Unreadable
from hf_copt.evaluation.runs.store import write_json

BATCH_VERSION = 1
TRACE_FIELDS = (
    *("answer", "thinking", "accepted", "finish_reason"),
    *("draft_tokens", "thinking_tokens", "answer_tokens", "total_tokens"),
)
_KIND = "hf-copt batch"

Line = dict[str, Any]


def reply_line(problem: Problem, prompt_tokens: int, trace: CoptTrace) -> Line:
    return _naming(problem) | {name: getattr(trace, name) for name in TRACE_FIELDS} | {"prompt_tokens": prompt_tokens}


def error_line(problem: Problem | Unreadable, reason: str) -> Line:
    """It has a reply's fields too, all null, so that a program can read every line alike."""
    return _naming(problem) | dict.fromkeys((*TRACE_FIELDS, "prompt_tokens")) | {"error": f"{problem.place}: {reason}"}


def _naming(problem: Problem | Unreadable) -> Line:
    """Two rows may have one id, so it is the row's number that says what is finished."""
    return {"id": problem.id, "row": problem.index + 1}


class ReplyFile:
    """If it is `shared`, several processes of one command append to it."""

    def __init__(self, path: str | os.PathLike[str], shared: bool) -> None:
        if Path(path).exists() and not Path(path).is_file():
            raise ValueError(f"--out {path} is not an ordinary file. Name one, such as replies.jsonl.")
        self.path = Path(path).resolve() if Path(path).is_symlink() else Path(path)
        self.settings_path = self.path.with_name(f"{self.path.name}.settings")
        self._turn = FileLock(self.path.with_name(f".{self.path.name}.turn")) if shared else None

    def locked(self) -> AbstractContextManager[None]:
        """Keep other commands out of the file."""
        return locked(self.path.with_name(f".{self.path.name}.lock"), self.path)

    def job(self) -> dict[str, Any] | None:
        """What `describe` stored, if anything."""
        if not self.settings_path.exists():
            return None
        try:
            job = json.loads(self.settings_path.read_bytes())
        except ValueError:
            job = None
        if not isinstance(job, dict) or job.get("kind") != _KIND:
            raise ValueError(f"{self.settings_path} is damaged, or is not hf-copt's. Choose another --out.")
        if job["format_version"] != BATCH_VERSION:
            raise ValueError(
                f"{self.path} has format_version {job['format_version']!r}, and this hf-copt reads up to "
                f"{BATCH_VERSION}. Upgrade it."
            )
        return job

    def describe(self, job: Mapping[str, Any]) -> None:
        write_json(self.settings_path, {"kind": _KIND, "format_version": BATCH_VERSION, **job})

    def gate_file(self, part: int) -> Path:
        """Where a process stores the calls of a gate function, by which a change in it is noticed."""
        return self.path.with_name(f".{self.path.name}.gate_calls{part}")

    def gate_files(self) -> list[Path]:
        return sorted(self.path.parent.glob(f".{glob.escape(self.path.name)}.gate_calls[0-9]*"))

    def refuse(self, differences: Sequence[str]) -> None:
        if differences:
            raise ValueError(
                f"{self.path} holds replies that were made with other settings: {'; '.join(differences)}. Choose "
                f"another --out, or use the model, the data and the settings in {self.settings_path}."
            )

    def lines(self) -> Iterator[Line]:
        """The finished lines. Raises if the file holds anything else but the start of one more."""
        return (line for _, line in self._read() if line is not None)

    def mend(self) -> None:
        """Cut off a line that a kill left unfinished, so that the next is not joined to it."""
        whole = sum(size for size, _ in self._read())
        if self.path.exists() and whole < self.path.stat().st_size:
            os.truncate(self.path, whole)

    def append(self, job: str, line: Line) -> None:
        text = json.dumps(_opening(job) | line, allow_nan=False) + "\n"
        with self._turn or nullcontext():
            if self._turn and not self._ends_a_line():
                raise OSError(f"Another process stopped in the middle of a line of {self.path}. Repeat the command.")
            append(self.path, text)

    def _ends_a_line(self) -> bool:
        with self.path.open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            return file.read(1) in (b"", b"\n")

    def _read(self) -> Iterator[tuple[int, Line | None]]:
        """The size of each whole line, and what it holds unless it is blank."""
        job = self.job()
        if not self.path.exists() or not self.path.stat().st_size:
            return
        if job is None:
            raise ValueError(
                f"{self.path} exists, but {self.settings_path.name} does not, so `hf-copt batch` cannot go on with it. "
                "Choose another --out."
            )
        opening = json.dumps(_opening(job["job"])).encode().removesuffix(b"}")
        with self.path.open("rb") as file:
            for number, text in enumerate(file, 1):
                # After a power cut, a file may end in zeros.
                if not text.endswith(b"\n") and opening.startswith(text.rstrip(b"\0")[: len(opening)]):
                    return
                try:
                    yield len(text), _parsed(text, job)
                except (ValueError, KeyError, TypeError, RecursionError) as error:
                    raise ValueError(
                        f"{self.path}, line {number} is not a reply of the job in {self.settings_path.name}. Choose "
                        "another --out or, if that line was damaged, delete it and repeat the command."
                    ) from error


def _opening(job: str) -> Line:
    """The first fields of every line. They tell a line that was cut short from someone else's text."""
    return {"format_version": BATCH_VERSION, "job": job}


def _parsed(text: bytes, job: Mapping[str, Any]) -> Line | None:
    if not text.endswith(b"\n"):
        raise ValueError("it has no end")
    if not text.strip():
        return None
    line: Line = json.loads(text)
    rows = range(1, job["settings"]["prompts"] + 1)
    if line["job"] != job["job"] or line["row"] not in rows or not line.keys() >= {*TRACE_FIELDS, "prompt_tokens"}:
        raise ValueError("it is another job's, or has lost fields")
    return line
