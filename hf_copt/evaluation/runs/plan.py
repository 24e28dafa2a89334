"""Check the arguments of `evaluate` or `calibrate`, and read the data, before any model is loaded."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any

from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from hf_copt.backends.on_transformers import TransformersBackend
from hf_copt.backends.on_vllm import vllm_loader
from hf_copt.backends.protocol import Backend
from hf_copt.common.defaults import DEFAULT_BATCH_SIZES, DEFAULT_MAX_NEW_TOKENS
from hf_copt.common.functions import function_name
from hf_copt.common.loading import load_tokenizer
from hf_copt.common.prompting import ModelSource, split_options
from hf_copt.common.terminal import printable
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.gates import FUNCTION, GATES
from hf_copt.core.share import is_share
from hf_copt.core.validation import one_of, stored_threshold, whole_number
from hf_copt.evaluation.data import DataOptions, Problems
from hf_copt.evaluation.data.records import Data
from hf_copt.evaluation.graders.grader import Grader, GradingFunction
from hf_copt.evaluation.runs.fingerprint import files_stamp, hashed, identify_model
from hf_copt.evaluation.runs.settings import METHODS, Settings, as_list, chosen_methods, deciding_arguments, thresholds
from hf_copt.evaluation.runs.workers import Workers


@dataclass(frozen=True)
class Source:
    """A model that is loaded when it is first needed. `name` is its Hub name or folder, unless it came loaded."""

    name: str | None
    tokenizer: PreTrainedTokenizerBase | None
    load: Callable[[], Backend]
    trust_remote_code: bool
    engine_args: Mapping[str, Any] | None = None

    @cached_property
    def backend(self) -> Backend:
        return self.load()

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        if self.tokenizer is None and self.name is not None and "backend" not in vars(self):
            return Vocabulary(load_tokenizer(self.name, self.trust_remote_code))
        return self.backend.vocabulary if self.tokenizer is None else Vocabulary(self.tokenizer)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without loading any weights."""
        return self._vocabulary.decode(ids)

    def stamp(self) -> str | None:
        """A hash that stays the same while the model's files and the way it is loaded do. `None` without files."""
        files = self.name and files_stamp(self.name)
        given = self.tokenizer and [getattr(self.tokenizer, "chat_template", None), self.tokenizer.get_vocab()]
        return files and hashed([files, given, *([self.engine_args] if self.engine_args else [])])

    def release(self) -> None:
        vars(self).pop("backend", None)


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


def prepare(
    model: ModelSource,
    data: Data,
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
    """Check the arguments of `evaluate` or `calibrate`. `options` are the fields of `DataOptions`, and `generate`'s."""
    reading = DataOptions(
        **{field.name: options.pop(field.name) for field in fields(DataOptions) if field.name in options}
    )
    one_of("backend", backend, DEFAULT_BATCH_SIZES)
    if engine_args is not None and backend != "vllm":
        raise ValueError("--engine-args has no effect without --backend vllm. Add that.")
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
    chosen = [] if drafts_only else chosen_methods(METHODS if methods is None else methods)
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
        gates=None if gates is None else [gate for gate in GATES if gate in as_list(gates)],
        gate_function=function_name(function) if callable(function) else None,
        drafts_only=drafts_only,
        backend=backend,
        engine_args=deciding_arguments(engine_args or {}) if backend == "vllm" else None,
    )
    workers = Workers.join(device)

    def source(model: ModelSource, tokenizer: Any, template_args: Any, device: str, dtype: str) -> Source:
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        how = (device if name is None else workers.device, dtype, trust_remote_code)
        load = partial(TransformersBackend.open, model, tokenizer, template_args, *how)
        return Source(name, tokenizer, load, trust_remote_code)

    evaluated = source(model, tokenizer, template_args, device, dtype)
    if backend == "vllm":
        if evaluated.name is None or tokenizer is not None or device != "auto" or workers.count > 1:
            raise ValueError(
                "With --backend vllm, give the model by name, and leave out `tokenizer`, --device and accelerate. For "
                """several GPUs, pass --engine-args '{"tensor_parallel_size": 2}'."""
            )
        loading = {"dtype": dtype, "trust_remote_code": trust_remote_code, "engine_args": engine_args or {}}
        load = vllm_loader(evaluated.name, template_args or {}, given, settings.gates, generation, **loading)
        evaluated = replace(evaluated, load=load, engine_args=settings.engine_args)
    return RunPlan(
        problems=problems,
        grader=grading,
        settings=settings,
        model=evaluated,
        judge=None if judge_model is None else source(judge_model, None, None, "auto", "auto"),
        copt=given,
        tau_a=None if tau_a is None else float(tau_a),
        calibrated_for=calibrated_for,
        cautions=problems.reading_cautions,
        batch_size=whole_number("batch_size", DEFAULT_BATCH_SIZES[backend] if batch_size is None else batch_size, 1),
        progress=progress,
        trust_remote_code=trust_remote_code,
        workers=workers,
    )
