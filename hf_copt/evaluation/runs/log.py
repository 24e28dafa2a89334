"""Read the log of `hf-copt serve --log` as a run whose replies are graded already.

The server tosses a coin for every request, whatever its verdict, and by that coin compares the draft with whole
thinking. Those lines are a plain random sample of the traffic, so the risk bound holds on them for any threshold. The
other lines have thinking only after a rejection, and would bias it.
"""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from hf_copt.core.config import is_on
from hf_copt.core.rows.questions import confirm_threshold, exit_threshold
from hf_copt.evaluation.runs.store import RUN_VERSION

MAX_LINE_BYTES = 16 << 20
_FIELDS: dict[str, Any] = {
    "model": str,
    "sampling": dict,
    "options": dict,
    "sampled": bool,
    "verdict": str,
    "scores": dict,
    "draft_steps": int,
    "thought_steps": int | None,
    "agrees": bool | None,
}
# The log shows these only where a draft was rejected, so it cannot bound their risk at another threshold.
_IN_THOUGHTS = {"confirm": confirm_threshold, "early_exit": exit_threshold}
# These change no draft.
_FREE_OPTIONS = ("tau_a", "calibrated_for", *_IN_THOUGHTS)

Record = dict[str, Any]


def read_log(path: Path, for_risk: bool) -> tuple[Iterator[Record], Record]:
    """The rows of results.jsonl and the contents of run.json, for the requests that were served as the last one was."""
    lines = list(_lines(path))
    if not lines:
        raise ValueError(f"{path} has no requests yet. Let `hf-copt serve --log` answer some.")
    last, served, cautions = lines[-1], _served(lines[-1]), []
    alike = [line for line in lines if _served(line) == served]
    if others := len(lines) - len(alike):
        cautions.append(f"{others} requests were left out, as their model or options differ from the last one's.")
    lines = [line for line in alike if line["sampled"] or not for_risk]
    if not lines:
        raise ValueError(f"{path} has no audits to show a risk. Serve with --audit or --shadow, or use --think-share.")
    if for_risk and (unfinished := sum(line["agrees"] is None for line in lines)):
        cautions.append(f"{unfinished} audits did not finish. Their drafts count as overturned.")
    shortening = [name for name in _IN_THOUGHTS if is_on(last["options"].get(name))]
    for name in shortening if for_risk else ():
        cautions.append(f"A log cannot bound the risk of {name}, so it is off. Calibrate with --data to choose it.")
    options = served[1] if for_risk else last["options"]
    sampling = Counter(json.dumps(line["sampling"]) for line in lines).most_common(1)[0][0]
    settings = {"model": last["model"], "prompts": len(lines), "copt": options, "generation": {}, "grader": "server's"}
    run: Record = {
        "source": str(path),
        "settings": settings | {"standard": "thinking" if for_risk else "none", "tau_r": [None]},
        "in_force": {"options": options, "show_draft": "never", "sampling": json.loads(sampling)},
        "graded_by": {"judge": None},
        "cautions": cautions,
    }
    if not for_risk:
        run["in_force"] |= {name: _IN_THOUGHTS[name](options[name]) for name in shortening}
    usual = fmean([line["thought_steps"] for line in lines if line["thought_steps"]] or [1])
    return (_row(line, options.get("gate", "kappa"), usual) for line in lines), run


def _served(line: Record) -> tuple[str, Record]:
    return line["model"], {name: value for name, value in line["options"].items() if name not in _FREE_OPTIONS}


def _row(line: Record, gate: str, usual_thought: float) -> Record:
    finished = bool(line["scores"]) or line["verdict"] == "too_short"
    draft = {"correct": line["agrees"], "completed": finished, "tokens": line["draft_steps"]}
    always = {"correct": True, "completed": True, "tokens": line["thought_steps"] or usual_thought}
    attempts = {"draft": draft, "copt": draft, "always": always}
    return {**line, "gate": gate, "always_accepted": False, "drafts_agree": None, "attempts": attempts}


def _lines(path: Path) -> Iterator[Record]:
    with path.open("rb") as file:
        for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
            if not text.strip():
                continue
            try:
                line = json.loads(text)
                if line["format_version"] not in range(3, RUN_VERSION + 1):
                    raise ValueError(f"format_version is {line['format_version']!r}")
                if odd := [name for name, kind in _FIELDS.items() if not isinstance(line[name], kind)]:
                    raise ValueError(f"{odd[0]} is {line[odd[0]]!r:.50}")
                yield {name: line[name] for name in _FIELDS}
            except (ValueError, KeyError, TypeError, RecursionError) as error:
                if number > 1 and not text.endswith(b"\n") and len(text) < MAX_LINE_BYTES:
                    return  # The server is still writing this line.
                raise ValueError(
                    f"{path}, line {number} is not a record that this hf-copt reads ({error!r}). Give the file of "
                    "`hf-copt serve --log`, or delete that line if a crash cut it."
                ) from error
