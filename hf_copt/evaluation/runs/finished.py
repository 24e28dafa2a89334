"""Read a finished run, with no model and no data."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hf_copt.evaluation.graders.grader import GRADING_REVISION
from hf_copt.evaluation.runs.store import RunFolder


@contextmanager
def finished(folder: RunFolder) -> Iterator[None]:
    """Hold the lock of a run whose rows are all there, merged and graded."""
    if folder.description().get("graded_by", True) is None:
        raise ValueError(f"The replies in {folder.path} are not graded yet. Repeat its command to finish it.")
    with folder.locked():
        folder.merge()
        yield


def has_old_grades(run: Mapping[str, Any]) -> bool:
    """Whether graders that have been corrected since graded the replies of this run.json."""
    return bool((run.get("graded_by") or {"revision": 0}).get("revision", GRADING_REVISION) < GRADING_REVISION)


def refuse_old_grades(folder: RunFolder) -> None:
    if has_old_grades(folder.description()):
        raise ValueError(
            f"An earlier release graded the replies in {folder.path}, and its graders have been corrected since, so "
            "these grades cannot bound a risk. Repeat the command that made the run, with its --model and --data. That "
            "grades the stored replies again, and generates none. Then calibrate."
        )


def refuse_changes(options: Iterable[str], stored: str) -> None:
    if flags := ", ".join(f"--{name.replace('_', '-')}" for name in options):
        raise ValueError(f"{flags} cannot change {stored}. Leave that out, or give --model and --data.")
