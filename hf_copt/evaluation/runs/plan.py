"""Check the arguments of `evaluate` or `calibrate`, and read the data, before any model is loaded."""

import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from hf_copt.common.defaults import DEFAULT_MAX_NEW_TOKENS
from hf_copt.common.functions import plain_name
from hf_copt.common.prompting import ModelSource, split_options
from hf_copt.common.terminal import printable
from hf_copt.core.gates import FUNCTION, GATES
from hf_copt.core.share import is_share
from hf_copt.core.validation import one_of, stored_threshold, whole_number
from hf_copt.evaluation.data import DataOptions, Problems
from hf_copt.evaluation.data.records import Data
from hf_copt.evaluation.graders.grader import Grader, GradingFunction
from hf_copt.evaluation.runs.fingerprint import identify_model
from hf_copt.evaluation.runs.gate_calls import gate_changes, implied_calls, recorded_calls, recording
from hf_copt.evaluation.runs.settings import (
    DEFAULT_GATES,
    DEFAULT_METHODS,
    Settings,
    as_list,
    chosen_methods,
    thresholds,
)
from hf_copt.evaluation.runs.source import Loading, Source
from hf_copt.evaluation.runs.store import RunFolder
from hf_copt.evaluation.runs.workers import Workers


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """A checked request for a run.

    Attributes:
        judge: The model of the grader `judge`, if that is not the one that is evaluated.
        copt: CopT's options as they were given, with any function that `settings` can only name.
        cautions: What may be amiss with how the data is read or graded.
    """

    problems: Problems
    grader: Grader | None
    settings: Settings
    model: Source
    judge: Source | None
    copt: Mapping[str, Any]
    tau_a: float | None
    calibrated_for: Mapping[str, Any] | None
    cautions: list[str]
    batch_size: int
    progress: bool
    trust_remote_code: bool
    workers: Workers

    def say(self, message: str) -> None:
        if self.progress and self.workers.leads:
            tqdm.write(printable(message), file=sys.stderr)

    def warn(self, message: str) -> None:
        if self.workers.leads:
            warnings.warn(printable(message), stacklevel=2)


def take_data_options(options: dict[str, Any]) -> DataOptions:
    """Remove from `options` those that say how the data is read."""
    return DataOptions(**{each.name: options.pop(each.name) for each in fields(DataOptions) if each.name in options})


def prepare(
    model: ModelSource,
    data: Data,
    folder: RunFolder,
    *,
    methods: Iterable[str] | None = None,
    gates: Iterable[str] | None = None,
    drafts_only: bool = False,
    graded: bool = True,
    tau_r: float | Sequence[float] | None = None,
    thinking_budgets: int | Sequence[int] | None = None,
    grader: str | GradingFunction = "auto",
    judge_model: ModelSource | None = None,
    answer_regex: str | None = None,
    seed: int = 0,
    backend: str = "transformers",
    engine_args: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    progress: bool = True,
    tokenizer: PreTrainedTokenizerBase | None = None,
    template_args: Mapping[str, Any] | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    **options: Any,
) -> RunPlan:
    """Check the arguments of `evaluate` or `calibrate`. `options` are the fields of `DataOptions`, and `generate`'s.

    Where `methods` or `gates` are not given, those of a used `folder` hold.
    """
    reading = take_data_options(options)
    loading = Loading(backend, engine_args, device, dtype, trust_remote_code)
    config, generation = split_options(options)
    copt = config.to_dict()
    tau_a, preset_tau_r = copt.pop("tau_a", None), copt.pop("tau_r", None)
    if is_share(tau_a):
        raise ValueError("`tau_a` must be a number here. For a share, use calibrate(think_share=...).")
    calibrated_for = copt.pop("calibrated_for", None)
    given = dict(copt)
    if callable(function := copt.get("gate")):
        copt["gate"] = FUNCTION
    for gate in as_list(gates):
        one_of("gates", gate, GATES)
    if drafts_only and (methods is not None or tau_r is not None):
        raise ValueError("--methods and --tau-r need thinking. Leave them out, or leave out --drafts-only.")
    used = folder.settings() if folder.exists() and folder.has_results() else None
    if methods is None:
        methods = used.methods if used else DEFAULT_METHODS
    chosen = [] if drafts_only else chosen_methods(methods)
    default_gates = used.gates if used else DEFAULT_GATES
    budgets = [whole_number("thinking_budgets", budget, 0) for budget in as_list(thinking_budgets)]
    if budgets and "budget" not in chosen:
        raise ValueError("--thinking-budgets has no effect without the method `budget`. Add that to --methods.")
    if "budget" in chosen and not budgets:
        budgets = [generation.get("max_new_tokens", DEFAULT_MAX_NEW_TOKENS) // 4]
    problems = Problems(data, reading)
    if not graded and (grader != "auto" or answer_regex is not None):
        raise ValueError("--think-share grades nothing. Leave out --grader and --answer-regex.")
    if judge_model is not None and not (graded and grader in ("judge", "auto")):
        raise ValueError("--judge-model has no effect without --grader judge. Add that.")
    guessed = grader == "auto" and answer_regex is None
    grading = Grader(problems.kind if grader == "auto" else grader, answer_regex, guessed) if graded else None
    # A function that reads the row can tell a right reply with no answer to compare it with.
    has_answers = problems.has_answers or (grading is not None and grading.reads_row)
    if drafts_only and graded and not has_answers:
        raise ValueError("--drafts-only needs answers to tell wrong drafts by. Name their column with --answer-column.")
    settings = Settings(
        **identify_model(model, dtype),
        template_args=dict(template_args or {}),
        data=problems.digest,
        prompts=problems.count,
        standard="none" if grading is None else "answers" if has_answers else "thinking",
        grader="none" if grading is None else grading.name,
        answer_regex=answer_regex,
        methods=chosen,
        tau_r=[stored_threshold(value) for value in thresholds("tau_r", tau_r)] or [preset_tau_r],
        thinking_budgets=budgets,
        copt=copt,
        generation=generation,
        seed=seed,
        gates=default_gates if gates is None else [gate for gate in GATES if gate in as_list(gates)],
        gate_function=plain_name(function) if callable(function) else None,
        drafts_only=drafts_only,
        backend=backend,
        engine_args=loading.deciding_args,
    )
    workers = Workers.join(device)
    if callable(function):
        if used and not settings.differences(used):  # Any other difference is refused in its own words.
            recorded = "@" not in str(used.gate_function)
            calls = recorded_calls(folder.gate_files()) if recorded else implied_calls(folder.stored_rows())
            folder.refuse(gate_changes(function, calls))
        given["gate"] = recording(function, folder.gate_file(workers.rank))
    scored = None if settings.gates == DEFAULT_GATES else settings.gates  # Gates are compared by their exact scores.
    judge = Loading(trust_remote_code=trust_remote_code)
    return RunPlan(
        problems=problems,
        grader=grading,
        settings=settings,
        model=loading.source(model, tokenizer, settings.template_args, workers, given, generation, scored),
        judge=None if judge_model is None else judge.source(judge_model, None, {}, workers, {}, {}),
        copt=given,
        tau_a=None if tau_a is None else float(tau_a),
        calibrated_for=calibrated_for,
        cautions=problems.reading_cautions,
        batch_size=loading.slots(batch_size),
        progress=progress,
        trust_remote_code=trust_remote_code,
        workers=workers,
    )
