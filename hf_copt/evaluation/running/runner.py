"""Fill a run's folder with results: resume, share out the batches, and shrink them when memory runs out."""

import gc
import json
import platform
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import groupby
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from hf_copt.common.functions import function_name
from hf_copt.common.terminal import printable
from hf_copt.core.config import CoptConfig, gate_name
from hf_copt.core.gates import FUNCTION, GATES
from hf_copt.core.share import is_share
from hf_copt.core.validation import one_of, stored_threshold, whole_number
from hf_copt.evaluation.graders.grader import Grader, GradingFunction
from hf_copt.evaluation.problems.records import Data
from hf_copt.evaluation.problems.table import DataOptions, Problem, Problems
from hf_copt.evaluation.running.attempts import Batch
from hf_copt.evaluation.running.settings import METHODS, Settings, as_list, chosen_methods, identify_model, thresholds
from hf_copt.evaluation.running.store import RunFolder, versions
from hf_copt.evaluation.running.workers import Workers
from hf_copt.prompting import DEFAULT_MAX_NEW_TOKENS, ModelSource, Speaker, split_options

DEFAULT_BATCH_SIZE = 8
STANDARDS = {
    "answers": "the data's answers",
    "thinking": "the model's own thinking, as there are no answers (--answer-column names a column of them)",
    "none": "none, as nothing is graded",
}


@dataclass(frozen=True)
class Job:
    """A checked request for a run. Making one reads all the data, and loads no model.

    Attributes:
        copt: CopT's options as they were given, with any function that `settings` can only name.
    """

    problems: Problems
    grader: Grader | None
    settings: Settings
    copt: Mapping[str, Any]
    tau_a: float | None
    batch_size: int
    progress: bool
    workers: Workers
    open_model: Callable[[], Speaker]

    def say(self, message: str) -> None:
        if self.progress and self.workers.leads:
            tqdm.write(printable(message), file=sys.stderr)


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
    answer_regex: str | None = None,
    seed: int = 0,
    batch_size: int = DEFAULT_BATCH_SIZE,
    progress: bool = True,
    tokenizer: PreTrainedTokenizerBase | None = None,
    template_args: Mapping[str, Any] | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    **options: Any,
) -> Job:
    """Check the arguments of `evaluate` or `calibrate`. `options` are the fields of `DataOptions`, and `generate`'s."""
    reading = DataOptions(
        **{field.name: options.pop(field.name) for field in fields(DataOptions) if field.name in options}
    )
    config, generation = split_options(options)
    copt = config.to_dict()
    tau_a, preset_tau_r = copt.pop("tau_a", None), copt.pop("tau_r", None)
    if is_share(tau_a):
        raise ValueError("`tau_a` must be a number here. For a share, use calibrate(think_share=...).")
    copt.pop("calibrated_for", None)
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
    if drafts_only and graded and not problems.has_answers:
        raise ValueError("--drafts-only needs answers to tell wrong drafts by. Name their column with --answer-column.")
    if not graded and (grader != "auto" or answer_regex is not None):
        raise ValueError("--think-share grades nothing. Leave out --grader and --answer-regex.")
    judge = Grader(problems.kind if grader == "auto" else grader, answer_regex) if graded else None
    settings = Settings(
        **identify_model(model, dtype),
        template_args=dict(template_args or {}),
        data=problems.digest,
        prompts=problems.count,
        standard="none" if judge is None else "answers" if problems.has_answers else "thinking",
        grader="none" if judge is None else judge.name,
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
    )
    workers = Workers.join(device)
    placement = workers.device if not isinstance(model, torch.nn.Module) else device
    return Job(
        problems,
        judge,
        settings,
        given,
        tau_a=None if tau_a is None else float(tau_a),
        batch_size=whole_number("batch_size", batch_size, 1),
        progress=progress,
        workers=workers,
        open_model=lambda: Speaker.open(model, tokenizer, template_args, placement, dtype, trust_remote_code),
    )


def complete(job: Job, folder: RunFolder, finish: Callable[[], None]) -> None:
    """Generate the rows that `folder` lacks. Then the leading process merges them and calls `finish`."""
    workers = job.workers
    if not workers.leads:
        workers.wait()
        if not folder.exists():
            raise ValueError(f"Process {workers.rank} cannot see {folder.path}. Use a folder that all machines share.")
        _generate(job, folder)
        workers.wait()
        return
    with folder.locked():
        folder.claim(job.settings, job.problems.source)
        folder.mend()
        workers.wait()
        _generate(job, folder)
        folder.merge()
        finish()
    workers.wait()


def _generate(job: Job, folder: RunFolder) -> None:
    """Do this process's share, and wait for the others."""
    settings, workers, done = job.settings, job.workers, set(folder.finished())
    job.say(f"{settings.prompts} prompts. Grader: {settings.grader}. Standard: {STANDARDS[settings.standard]}.")
    if done:
        job.say(f"{folder.path} has {len(done)} of them already.")
        if len(done) < settings.prompts and folder.description()["versions"] != versions():
            job.say(f"Those were made with other versions: {folder.description()['versions']}.")
    share = [index for index in range(settings.prompts) if index // job.batch_size % workers.count == workers.rank]
    if remaining := sum(index not in done for index in share):
        speaker = job.open_model()
        config = speaker.config(job.copt, advise=False)
        if workers.leads:
            folder.note(
                hardware=_hardware(speaker, job),
                model_defaults=_model_defaults(speaker),
                in_force=_in_force(config),
            )
        label = "Prompts" if workers.count == 1 else f"Prompts of process {workers.rank}"
        with tqdm(
            desc=label,
            total=len(share),
            initial=len(share) - remaining,
            position=workers.rank,
            unit="prompt",
            disable=not job.progress,
        ) as bar:
            for rows in _results(job, speaker, config, done):
                folder.append(workers.rank, rows)
                bar.update(len(rows))
    workers.wait()


def _results(job: Job, speaker: Speaker, config: CoptConfig, done: Container[int]) -> Iterator[list[dict[str, Any]]]:
    """Batches are cut by the rows' indices, so a sampled row is the same after a resume and in any process."""
    size = job.batch_size
    for number, group in groupby(job.problems, lambda problem: problem.index // job.batch_size):
        pending = list(group) if number % job.workers.count == job.workers.rank else []
        while any(problem.index not in done for problem in pending):
            batch = pending[:size]
            if (rows := _attempt(job, speaker, config, batch)) is not None:
                yield [row for row in rows if row["index"] not in done]
                pending = pending[size:]
            else:
                size = len(batch) // 2
                job.say(f"Out of memory: going on with batches of {size}.")
                gc.collect()
                clear_device_cache()


def _attempt(job: Job, speaker: Speaker, config: CoptConfig, batch: Sequence[Problem]) -> list[dict[str, Any]] | None:
    """The batch's results, or `None` if a smaller one may fit in memory."""
    place = batch[0].place + (f" or one of the next {len(batch) - 1}" if len(batch) > 1 else "")
    try:
        return Batch(batch, speaker, job.grader, job.settings, config).results()
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or should_reduce_batch_size(error)):
            raise
        if len(batch) > 1:
            return None
        raise MemoryError(
            f"{place} does not fit in memory even alone. Finished rows are kept: repeat the command on a larger "
            "device, or start a new run with a lower --max-new-tokens."
        ) from error


def _hardware(speaker: Speaker, job: Job) -> dict[str, Any]:
    device = speaker.model.device
    return {
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{device.type} ({platform.machine()})",
        "dtype": str(speaker.model.dtype).removeprefix("torch."),
        "threads": torch.get_num_threads(),
        "processes": job.workers.count,
        "batch_size": job.batch_size,
    }


def _in_force(config: CoptConfig) -> dict[str, Any]:
    """What the model's own config and `preset="auto"` have had their say in."""
    tau_a = stored_threshold(config.tau_a) if isinstance(config.tau_a, float) else None
    return {"gate": gate_name(config.gate), "tau_a": tau_a, "show_draft": config.show_draft}


def _model_defaults(speaker: Speaker) -> dict[str, Any]:
    """The model's own generation config, which applies wherever the settings are silent."""
    return dict(json.loads(speaker.model.generation_config.to_json_string(), parse_constant=str))
