"""`calibrate`: choose CopT's gate and thresholds for a model and its prompts, and save them as a preset."""

import json
import os
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from hf_copt.common.defaults import COSTS, DEFAULT_CONFIDENCE, DEFAULT_MAX_RISK
from hf_copt.common.prompting import ModelSource
from hf_copt.core import share
from hf_copt.core.config import gate_name
from hf_copt.core.gates import GATES
from hf_copt.core.presets import AUTO, MAX_CALIBRATION_BYTES
from hf_copt.core.validation import one_of
from hf_copt.evaluation.calibration.choosing import MOST_RISK, choose_by_risk, choose_by_share
from hf_copt.evaluation.data.records import Data
from hf_copt.evaluation.measures.outcomes import Drafts, Table
from hf_copt.evaluation.measures.statistics import allowed_events, fewest_trials, upper_bound
from hf_copt.evaluation.reports.conclusion import concluded
from hf_copt.evaluation.reports.report import write_results
from hf_copt.evaluation.runs.finished import finished, refuse_changes, refuse_old_grades
from hf_copt.evaluation.runs.log import read_log
from hf_copt.evaluation.runs.plan import RunPlan, prepare
from hf_copt.evaluation.runs.runner import complete
from hf_copt.evaluation.runs.store import RunFolder, write_json


def calibrate(
    model: ModelSource | None = None,
    data: Data | None = None,
    out: str | os.PathLike[str] = "calibration.json",
    *,
    run: str | os.PathLike[str] | None = None,
    log: str | os.PathLike[str] | None = None,
    max_risk: float = DEFAULT_MAX_RISK,
    confidence: float = DEFAULT_CONFIDENCE,
    think_share: float | None = None,
    minimise: str = "tokens",
    **options: Any,
) -> dict[str, Any]:
    """Find the cheapest options within `max_risk`, write them to `out`, and return that file's contents.

    The risk is the share of prompts on which a draft, accepted or confirmed, or an early exit loses the answer of
    always thinking. The result's `pays` says whether CopT then costs less than always thinking, and `faster` whether it
    takes less time. Its `recommended` names the cheapest method that is as good, which may be thinking off.

    Args:
        model, data, options: As for `evaluate`. The data needs no answers. With answers, `tau_r` may list values.
            `gate` fixes the gate.
        out: The file to write, for `preset=`.
        run: The folder for the replies; by default it is named after `out`. Without `model` and `data`, the folder of
            a finished `evaluate`, and nothing is generated.
        log: In place of all three, the file of `hf-copt serve --log`. Nothing is generated.
        think_share: Instead of bounding a risk, think on this share of the prompts. That takes only drafts. The gate
            is then by default that of `preset="auto"`.
        minimise: The cost that counts: `"tokens"` or `"seconds"`.

    Raises:
        ValueError: If there are too few prompts for `max_risk`, the grading failed, or no threshold keeps within it.
    """
    for name, value in (("max_risk", max_risk), ("confidence", confidence)):
        if not isinstance(value, Real) or not 1e-9 <= value <= 1 - 1e-9:
            raise ValueError(f"`{name}` is {value!r}. Give a share between 0 and 1: 0.02 is 2%.")
    one_of("minimise", minimise, COSTS)
    if think_share is not None:
        share.think_share(think_share)
        if (max_risk, confidence, minimise) != (DEFAULT_MAX_RISK, DEFAULT_CONFIDENCE, "tokens"):
            raise ValueError("--think-share bounds no risk. Leave it out, or --max-risk, --confidence and --minimise.")
    path = Path(out)
    _check_target(path)
    folder = RunFolder(path.with_name(f"{path.stem}-run") if run is None else run)

    def choose(rows: Iterable[Mapping[str, Any]], described: Mapping[str, Any], gate: str | None) -> None:
        if think_share is not None:
            calibration = choose_by_share(Drafts(rows, described), described, gate, think_share)
        else:
            _check_enough(described["settings"], max_risk, confidence)
            _, calibration = choose_by_risk(Table(rows, described), described, gate, max_risk, confidence, minimise)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, concluded(calibration))

    if log is not None:
        if not (model is data is run is None) or minimise != "tokens":
            raise ValueError("--log takes the place of --model, --data and --run, and has no times for --minimise.")
        gate = _only_gate(options, "a log")
        choose(*read_log(Path(log), for_risk=think_share is None), gate)
    elif model is None and data is None and run is not None:
        gate = _only_gate(options, "a finished run")
        with finished(folder):
            if think_share is None:
                refuse_old_grades(folder)
            choose(folder.rows(), folder.description(), gate)
    elif model is None or data is None:
        raise ValueError("Give both --model and --data, or only --run with the folder of `hf-copt eval`, or --log.")
    else:
        if "tau_a" in options:
            raise ValueError("`tau_a` is what calibration chooses. Leave it out.")
        plan = _plan(model, data, folder, options, by_share=think_share is not None)
        if think_share is None:
            _check_enough(vars(plan.settings), max_risk, confidence)

        def finish() -> None:
            if think_share is None:
                # The replies are worth reading most when no threshold is found, so the report comes first.
                write_results(folder, [], None, [])
            choose(folder.rows(), folder.description(), plan.settings.copt.get("gate"))

        complete(plan, folder, finish)
    return dict(json.loads(path.read_bytes()))


def _only_gate(options: Mapping[str, Any], stored: str) -> str | None:
    refuse_changes((name for name in options if name != "gate"), stored)
    return gate_name(options["gate"]) if options.get("gate") else None


def _plan(model: ModelSource, data: Data, folder: RunFolder, options: dict[str, Any], by_share: bool) -> RunPlan:
    if by_share:
        if "gates" in options:
            raise ValueError("--think-share grades nothing, so it cannot compare --gates. Choose one with --gate.")
        chosen: dict[str, Any] = {"ignore_answers": True}
        if not {"gate", "preset", "copt_config"} & options.keys():
            chosen["preset"] = AUTO
        return prepare(model, data, folder, drafts_only=True, graded=False, gates=[], **chosen | options)
    kept: dict[str, Any] = {"methods": ["never"]}  # CopT does not pay where thinking off is as good.
    if folder.exists() and folder.has_results():  # An evaluation's folder has more methods.
        kept = {"thinking_budgets": folder.settings().thinking_budgets}
    elif isinstance(gate := options.get("gate"), str) and gate in GATES:
        kept["gates"] = []
    plan = prepare(model, data, folder, graded=True, drafts_only=False, **kept | options)
    if len(plan.settings.tau_r) > 1 and plan.settings.standard != "answers":
        raise ValueError("Comparing values of --tau-r takes answers. Add a column of them, or give one value.")
    return plan


def _check_enough(settings: Mapping[str, Any], max_risk: float, confidence: float) -> None:
    if settings.get("drafts_only"):
        raise ValueError("Nothing thought in this run, so it shows no risk. Use --think-share, or run without it.")
    if allowed_events(count := settings["prompts"], max_risk, confidence) < 0:
        raise ValueError(
            f"Too few prompts: {count} cannot show a risk of at most {max_risk:g} with {100 * confidence:g}% "
            f"confidence, even if every draft is right. Give at least {fewest_trials(max_risk, confidence)}, or raise "
            f"--max-risk to {min(upper_bound(0, count, confidence) + 5e-4, MOST_RISK):.3f}."
        )


def _check_target(path: Path) -> None:
    """Only an earlier calibration may be replaced: a slip in `--out` must not cost the data or a model's config."""
    if path.is_dir():
        raise ValueError(f"--out {path} is a folder. Give a file, such as {path / 'calibration.json'}.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if b'"tau_r_compared"' not in file.read(MAX_CALIBRATION_BYTES):
                raise ValueError(f"--out {path} exists, and is not a calibration. Choose another name.")
