"""A run's folder: its settings, and results that survive a kill at any moment.

Each process appends whole lines to a part file of its own. A row counts once its newline is on disk. When all rows
are there, the parts are merged into results.jsonl in the data's order.
"""

import json
import os
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from hf_copt import __version__
from hf_copt.common.writing import append, locked, replacing
from hf_copt.evaluation.runs.settings import Settings

RUN_VERSION = 4
RUN_FILE, RESULTS_FILE, SUMMARY_FILE = "run.json", "results.jsonl", "summary.json"
REPORT_FILE, PLOT_FILE, VERDICTS_FILE = "report.html", "plot.svg", "verdicts.jsonl"
PACKAGES = ("transformers", "torch", "accelerate", "math-verify")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"hf-copt": __version__, "python": platform.python_version()}
    for package in PACKAGES:
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            found[package] = None
    return found


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def locked(self) -> AbstractContextManager[None]:
        """Create the folder, and keep other commands out of it."""
        return locked(self.path / ".lock", self.path)

    def exists(self) -> bool:
        return (self.path / RUN_FILE).is_file()

    def description(self) -> dict[str, Any]:
        """The contents of run.json."""
        path = self.path / RUN_FILE
        if not self.exists():
            raise ValueError(f"{self.path} is not a run's folder: it has no {RUN_FILE}. Make one with `hf-copt eval`.")
        try:
            run: dict[str, Any] = json.loads(path.read_bytes())
            if run["format_version"] in range(1, RUN_VERSION + 1):
                Settings(**run["settings"])
                return run
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged, or is not hf-copt's ({error!r}). Use another folder.") from error
        raise ValueError(
            f"{path} has format_version {run['format_version']!r}, and this hf-copt reads up to {RUN_VERSION}. "
            "Upgrade it."
        )

    def settings(self) -> Settings:
        return Settings(**self.description()["settings"])

    def has_results(self) -> bool:
        return any(path.stat().st_size for path in self._result_files())

    def claim(self, settings: Settings, source: str) -> None:
        """Store `settings`, or check that the results already here were made with them."""
        if not self.exists():
            outputs = (self.path / name for name in (SUMMARY_FILE, REPORT_FILE, PLOT_FILE))
            if taken := next((path for path in (*self._result_files(), *outputs) if path.exists()), None):
                raise ValueError(f"{self.path} holds a {taken.name} but no {RUN_FILE}. Use another folder.")
        elif self.has_results():
            self.refuse(settings.differences(self.settings()))
        if not self.has_results():
            for path in self.gate_files():
                path.unlink()
            run = {"source": source, "settings": asdict(settings), "versions": versions(), "thinking_off": True}
            write_json(self.path / RUN_FILE, {"format_version": RUN_VERSION, **run})

    def refuse(self, differences: Sequence[str]) -> None:
        if differences:
            raise ValueError(
                f"{self.path} holds a run with other settings: {'; '.join(differences)}. Use another folder, or the "
                f"model and the settings in its {RUN_FILE}."
            )

    def note(self, **facts: Any) -> None:
        """Add to run.json what is known only once the model is loaded, or the replies are graded."""
        write_json(self.path / RUN_FILE, self.description() | facts)

    def finished(self) -> dict[int, tuple[Path, int]]:
        """The file and offset of each stored row, by its index."""
        places: dict[int, tuple[Path, int]] = {}
        for path in self._result_files():
            for offset, row in _whole_lines(path):
                places.setdefault(row["index"], (path, offset))
        return places

    def rows(self) -> Iterator[dict[str, Any]]:
        """The rows of a merged run, in the data's order."""
        return (_upgraded(row) for _, row in _whole_lines(self.path / RESULTS_FILE))

    def stored_rows(self) -> Iterator[dict[str, Any]]:
        """The rows so far, merged or not, in any order."""
        return (_upgraded(row) for path in self._result_files() for _, row in _whole_lines(path))

    def gate_file(self, part: int) -> Path:
        """Where a process stores the calls of a gate function."""
        return self.path / f"gate_calls.part{part}.jsonl"

    def gate_files(self) -> list[Path]:
        return sorted(self.path.glob("gate_calls.part*.jsonl"))

    def append(self, part: int, rows: Iterable[Mapping[str, Any]]) -> None:
        text = "".join(json.dumps({"format_version": RUN_VERSION, **row}, allow_nan=False) + "\n" for row in rows)
        append(self.path / f"results.part{part}.jsonl", text)

    def rewrite(self, change: Callable[[Iterator[dict[str, Any]]], Iterable[Mapping[str, Any]]]) -> None:
        """Replace the rows of a merged run with what `change` makes of them. Each keeps its format."""
        with replacing(self.path / RESULTS_FILE) as file:
            for row in change(row for _, row in _whole_lines(self.path / RESULTS_FILE)):
                file.write(json.dumps(row, allow_nan=False).encode() + b"\n")

    def verdicts(self) -> dict[str, bool]:
        """What a judge has said so far, by the hash of the judge and its prompt."""
        paths = self.path.glob(VERDICTS_FILE)
        return {row["key"]: row["same"] for path in paths for _, row in _whole_lines(path)}

    def add_verdicts(self, verdicts: Mapping[str, bool]) -> None:
        rows = ({"format_version": RUN_VERSION, "key": key, "same": same} for key, same in verdicts.items())
        append(self.path / VERDICTS_FILE, "".join(json.dumps(row) + "\n" for row in rows))

    def mend(self) -> None:
        """Cut off any line that a kill left unfinished, so that the next is not joined to it."""
        for path in (*self._parts(), *self.path.glob(VERDICTS_FILE)):
            with path.open("r+b") as file:
                file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))

    def merge(self) -> None:
        """Gather the parts into results.jsonl. The run must be complete."""
        places, expected = self.finished(), self.settings().prompts
        if missing := sum(index not in places for index in range(expected)):
            raise ValueError(f"{self.path} lacks {missing} of its {expected} rows. Repeat its command to finish it.")
        if not (parts := self._parts()):
            return
        with replacing(self.path / RESULTS_FILE) as merged, ExitStack() as stack:
            files = {path: stack.enter_context(path.open("rb")) for path in self._result_files()}
            for index in range(expected):
                path, offset = places[index]
                files[path].seek(offset)
                merged.write(files[path].readline())
        for path in parts:
            path.unlink()

    def _parts(self) -> list[Path]:
        return sorted(self.path.glob("results.part*.jsonl"))

    def _result_files(self) -> list[Path]:
        return [*self.path.glob(RESULTS_FILE), *self._parts()]


def _upgraded(row: dict[str, Any]) -> dict[str, Any]:
    """A stored row as the current format has it. Format 1 had two scores, and kappa_a always decided."""
    if row["format_version"] > 1:
        return row
    scores = {"kappa": row["kappa_a"], "logprob": None if row["draft_logprob"] is None else -row["draft_logprob"]}
    return row | {"gate": "kappa", "scores": {gate: score for gate, score in scores.items() if score is not None}}


def _whole_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    offset = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                return
            try:
                row = json.loads(line)
                if row["format_version"] not in range(1, RUN_VERSION + 1):
                    raise ValueError(f"format_version is {row['format_version']!r}")
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(
                    f"{path}, line {number} is damaged ({error!r}). Delete that line, and repeat the run's command."
                ) from error
            yield offset, row
            offset += len(line)
