"""Tell whether a gate function is still the one that scored some stored replies.

A function may depend on anything, so its code cannot show that. Each call is stored, and made again before reuse.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hf_copt.common.writing import append
from hf_copt.core.gates import FUNCTION, Draft, GateFunction

Call = tuple[Draft, float]

TOLERANCE = 1e-4  # A gate that runs a model may round in another way on another device.


def recording(gate: GateFunction, path: Path) -> GateFunction:
    """`gate`, with each draft and its score appended to `path`."""

    def recorded(draft: Draft) -> Any:
        given, score = asdict(draft), gate(draft)
        if hasattr(score, "__float__"):  # Anything else is refused by the caller.
            logprobs = list(map(str, given["logprobs"]))  # Strict JSON has no infinities.
            call = {"draft": given | {"logprobs": logprobs}, "score": str(float(score))}
            append(path, "\n" + json.dumps(call))
        return score

    return recorded


def recorded_calls(paths: Iterable[Path]) -> Iterator[Call]:
    for path in paths:
        with path.open("rb") as file:
            for line in file:
                try:
                    call = json.loads(line)
                except ValueError:  # A kill cut this line short, before its reply could be stored.
                    continue
                logprobs = list(map(float, call["draft"]["logprobs"]))
                yield Draft(**call["draft"] | {"logprobs": logprobs}), float(call["score"])


def implied_calls(rows: Iterable[Mapping[str, Any]]) -> Iterator[Call]:
    """The calls of a run before format 4, as far as its rows tell: with a mean log-probability, and no template."""
    for row in rows:
        if FUNCTION in row["scores"]:
            trace = next(each["trace"] for key, each in row["attempts"].items() if key.startswith("copt"))
            ids = trace["raw_ids"][row.get("skip_tokens", 0) :][: trace["draft_tokens"]]
            prompt = "\n".join(message["content"] for message in row["messages"])
            draft = Draft(trace["draft"], ids, [float(row["draft_logprob"])] * len(ids), 0, prompt)
            yield draft, float(row["scores"][FUNCTION])


def gate_changes(gate: GateFunction, calls: Iterable[Call]) -> list[str]:
    """A phrase for the first call whose score `gate` does not give again, if there is one."""
    for draft, stored in calls:
        score = float(gate(draft))
        if not (math.isclose(score, stored, rel_tol=TOLERANCE) or (math.isnan(score) and math.isnan(stored))):
            return [f"the gate function scored the draft {draft.text[:40]!r} {stored:g}, and now scores it {score:g}"]
    return []
