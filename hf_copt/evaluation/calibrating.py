"""`calibrate`: choose CopT's thresholds for a model and its prompts, and save them as a preset."""

import json
import os
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from hf_copt.core.config import CALIBRATION_VERSION, MAX_CALIBRATION_BYTES
from hf_copt.core.validation import stored_threshold
from hf_copt.evaluation.problems.records import Data
from hf_copt.evaluation.reporting.outcomes import Table
from hf_copt.evaluation.reporting.report import write_results
from hf_copt.evaluation.reporting.statistics import allowed_events, fewest_trials, upper_bound
from hf_copt.evaluation.reporting.summary import measure, notes
from hf_copt.evaluation.risk import cheapest_threshold
from hf_copt.evaluation.running.attempts import copt_key
from hf_copt.evaluation.running.runner import complete, prepare
from hf_copt.evaluation.running.settings import Settings, Threshold
from hf_copt.evaluation.running.store import RunFolder, write_json
from hf_copt.prompting import ModelSource

DEFAULT_MAX_RISK = 0.02
DEFAULT_CONFIDENCE = 0.95


def calibrate(
    model: ModelSource | None = None,
    data: Data | None = None,
    out: str | os.PathLike[str] = "calibration.json",
    *,
    run: str | os.PathLike[str] | None = None,
    max_risk: float = DEFAULT_MAX_RISK,
    confidence: float = DEFAULT_CONFIDENCE,
    **options: Any,
) -> dict[str, Any]:
    """Find the cheapest `tau_a` whose risk is within `max_risk`, write it to `out`, and return that file's contents.

    The risk is the share of prompts that get an accepted draft which always thinking would have overturned. The
    result's `pays` says whether CopT then uses fewer tokens than always thinking.

    Args:
        model, data, options: As for `evaluate`. The data needs no answers. With answers, `tau_r` may list values.
        out: The file to write, for `preset=`.
        run: The folder for the replies; by default it is named after `out`. Without `model` and `data`, the folder of
            a finished `evaluate`, and nothing is generated.

    Raises:
        ValueError: If there are too few prompts for `max_risk`, or no threshold keeps within it.
    """
    for name, value in (("max_risk", max_risk), ("confidence", confidence)):
        if not isinstance(value, Real) or not 1e-9 <= value <= 1 - 1e-9:
            raise ValueError(f"`{name}` is {value!r}. Give a share between 0 and 1: 0.02 is 2%.")
    path = Path(out)
    _check_target(path)
    folder = RunFolder(default_run(path) if run is None else run)

    def finish(with_report: bool) -> None:
        table = Table(folder.rows(), folder.settings())
        if with_report:
            # The replies are worth reading most when no threshold is found, so the report comes first.
            write_results(folder, table, [], None)
        calibration = choose(table, folder.description(), max_risk, confidence)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, calibration)

    if model is None and data is None and run is not None:
        if options:
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in options)
            raise ValueError(f"{flags} cannot change a finished run. Leave that out, or give --model and --data too.")
        _check_enough(folder.settings(), max_risk, confidence)
        with folder.locked():
            folder.merge()
            finish(with_report=False)
    elif model is None or data is None:
        raise ValueError("Give both --model and --data, or only --run with the folder of a finished `hf-copt eval`.")
    else:
        if "tau_a" in options:
            raise ValueError("`tau_a` is what calibration chooses. Leave it out.")
        kept: dict[str, Any] = {"methods": []}
        if folder.exists() and folder.has_results():  # An evaluation's folder has more methods.
            stored = folder.settings()
            kept = {"methods": stored.methods, "thinking_budgets": stored.thinking_budgets}
        job = prepare(model, data, **kept | options)
        _check_enough(job.settings, max_risk, confidence)
        if len(job.settings.tau_r) > 1 and job.settings.standard != "answers":
            raise ValueError("Comparing values of --tau-r takes answers. Add a column of them, or give one value.")
        complete(job, folder, lambda: finish(with_report=True))
    return dict(json.loads(path.read_bytes()))


def default_run(out: Path) -> Path:
    return out.with_name(f"{out.stem}-run")


def choose(table: Table, run: Mapping[str, Any], max_risk: float, confidence: float) -> dict[str, Any]:
    """The contents of a calibration file for `run`, which is the contents of run.json."""
    settings = Settings(**run["settings"])
    overturned, gated, count = table.overturned(), table.gated, settings.prompts
    allowed, certain = allowed_events(count, max_risk, confidence), int((overturned & table.always_accepted).sum())
    if certain > allowed:
        raise ValueError(
            f"No tau_a keeps the risk within {max_risk:g}, so no calibration was written. Thinking overturns {certain} "
            f"drafts that CopT accepts at any threshold, and {count} prompts allow {allowed}. Such a draft has one "
            "token (ask for a sentence, with --instruction) or no room to think (raise --max-new-tokens). Or raise "
            f"--max-risk to {upper_bound(certain, count, confidence) + 5e-4:.3f}."
        )

    def best_at(tau_r: Threshold | None) -> dict[str, Any]:
        savings = table.attempts[copt_key(tau_r)].tokens - table.draft.tokens
        tau_a = cheapest_threshold(table.kappa_a[gated], overturned[gated], savings[gated], allowed - certain)
        outcomes = table.copt(tau_a, tau_r)
        lost = int(overturned[outcomes.accepted].sum())
        return {"tau_a": stored_threshold(tau_a), "tau_r": tau_r, "overturned": lost, **measure(outcomes, table.always)}

    # tau_r acts only after a rejection, so choosing it on the same prompts leaves the bound as it is.
    compared = [best_at(tau_r) for tau_r in settings.tau_r[: None if settings.standard == "answers" else 1]]
    expected = dict(max(compared, key=lambda entry: (entry["accuracy"]["value"], -entry["tokens"])))
    chosen = {name: value for name in ("tau_a", "tau_r") if (value := expected.pop(name)) is not None}
    lost = expected.pop("overturned")
    remarks, baseline = notes(table, settings), measure(table.always, table.always)
    if expected["token_saving"]["value"] > 0 and expected["seconds"] > baseline["seconds"]:
        remarks.append("The saving is in tokens only: scoring takes time too, and here CopT was the slower.")
    if expected["accuracy_difference"]["value"] < -max_risk:
        remarks.append(
            "CopT loses more than --max-risk against always thinking. The bound covers accepted drafts only, and "
            "thinking after a rejected draft did worse here than plain thinking. Try --show-draft never."
        )
    if allowed < max_risk * count / 2:
        remarks.append(
            f"With {count} prompts the bound lets thinking overturn only {allowed}, under half of --max-risk. "
            "More prompts may allow a higher tau_a."
        )
    return {
        "format_version": CALIBRATION_VERSION,
        **chosen,
        **settings.copt,
        "pays": expected["token_saving"]["value"] > 0,
        "conclusion": _conclusion(expected["token_saving"]),
        "risk": {
            "max_risk": max_risk,
            "confidence": confidence,
            "prompts": count,
            "overturned": lost,
            "allowed": allowed,
            "upper_bound": min(max_risk, upper_bound(lost, count, confidence)),
        },
        "expected": expected | {f"always_{cost}": baseline[cost] for cost in ("tokens", "seconds")},
        "tau_r_compared": compared,
        "notes": remarks,
        **{key: run[key] for key in ("source", "settings", "versions")},
    }


def _conclusion(saving: Mapping[str, float]) -> str:
    if saving["value"] <= 0:
        return (
            f"CopT does not pay here: at this risk it uses {abs(saving['value']):.0%} more tokens than always "
            "thinking. Think always, or accept a higher --max-risk."
        )
    if saving["low"] <= 0:
        return f"CopT may not pay here: its saving of {saving['value']:.0%} is within sampling error. Add prompts."
    return f"CopT pays here: it uses {saving['value']:.0%} fewer tokens than always thinking."


def _check_enough(settings: Settings, max_risk: float, confidence: float) -> None:
    if allowed_events(settings.prompts, max_risk, confidence) < 0:
        raise ValueError(
            f"Too few prompts: {settings.prompts} cannot show a risk of at most {max_risk:g} with "
            f"{100 * confidence:g}% confidence, even if every draft is right. Give at least "
            f"{fewest_trials(max_risk, confidence)}, or raise "
            f"--max-risk to {min(upper_bound(0, settings.prompts, confidence) + 5e-4, 0.999):.3f}."
        )


def _check_target(path: Path) -> None:
    """Only an earlier calibration may be replaced: a slip in `--out` must not cost the data or a model's config."""
    if path.is_dir():
        raise ValueError(f"--out {path} is a folder. Give a file, such as {path / 'calibration.json'}.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if b'"tau_r_compared"' not in file.read(MAX_CALIBRATION_BYTES):
                raise ValueError(f"--out {path} exists, and is not a calibration. Choose another name.")
