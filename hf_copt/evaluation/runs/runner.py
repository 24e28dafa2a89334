"""Fill a run's folder with results: resume, share out groups of problems, and run fewer when memory runs out."""

import math
import platform
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch

from hf_copt.backends.protocol import Backend, budget_of, fitting_prompt
from hf_copt.core.calibrated import warn_of_other_use
from hf_copt.core.config import CoptConfig, gate_name, is_on
from hf_copt.core.formats.detection import only_thinks
from hf_copt.core.presets import BY_MODEL
from hf_copt.core.validation import stored_threshold
from hf_copt.evaluation.data import Problem
from hf_copt.evaluation.runs.attempts import generate_rows
from hf_copt.evaluation.runs.fingerprint import changed_parts, fingerprint
from hf_copt.evaluation.runs.generating import Caller, confirm_in_force, exit_in_force, hides_draft
from hf_copt.evaluation.runs.grading import grade
from hf_copt.evaluation.runs.judging import check_judge
from hf_copt.evaluation.runs.memory import Shrinking, group_size
from hf_copt.evaluation.runs.plan import RunPlan
from hf_copt.evaluation.runs.progress import Progress
from hf_copt.evaluation.runs.store import RUN_VERSION, RunFolder, versions

EXIT_THRESHOLDS = (0.2, 0.5, 0.8)  # beside the default one
# How many times a group of problems fills the slots. Slots stand idle only at a group's end, but a kill loses the
# group, and on a CPU one round can take many minutes. vLLM's default batch is far larger than what it runs at once.
ROUNDS = {"cpu": 2, "accelerator": 8, "vllm": 1}
STANDARDS = {
    "answers": "the data's answers",
    "thinking": "the model's own thinking, as there are no answers (--answer-column names a column of them)",
    "none": "none, as nothing is graded",
}


def complete(plan: RunPlan, folder: RunFolder, finish: Callable[[], None]) -> None:
    """Generate the rows that `folder` lacks. Then the leading process grades them and calls `finish`."""
    workers = plan.workers
    if not workers.leads:
        workers.wait()
        if not folder.exists():
            raise ValueError(f"Process {workers.rank} cannot see {folder.path}. Use a folder that all machines share.")
        _generate(plan, folder)
        workers.wait()
        return
    with folder.locked():
        folder.claim(plan.settings, plan.problems.source)
        folder.mend()
        if folder.has_results():
            _check_model(plan, folder)
        if len(folder.finished()) < plan.settings.prompts:
            folder.note(graded_by=None)
        for caution in plan.cautions:
            plan.warn(caution)
        workers.wait()
        _generate(plan, folder)
        folder.merge()
        grade(plan, folder)
        finish()
    workers.wait()


def _check_model(plan: RunPlan, folder: RunFolder) -> None:
    """Refuse a model that has changed. One that is given by name is loaded only if its files have been touched."""
    run, name = folder.description(), plan.model.name
    if "fingerprint" not in run:
        plan.say(f"{folder.path} has no fingerprint of its model, so a change to the weights may go unnoticed.")
    if name is not None and ("fingerprint" not in run or plan.model.stamp() in (None, run["model_files"])):
        return
    folder.refuse([f"the model's {part} changed" for part in changed_parts(run, plan.model.backend)])
    if name is not None:
        folder.note(model_files=plan.model.stamp())


def _start(plan: RunPlan, folder: RunFolder, config: CoptConfig, longest_prompt: int) -> None:
    """The leading process checks and records what is known once the model is loaded."""
    backend = plan.model.backend
    if plan.grader is not None and plan.grader.name == "judge":
        check_judge(plan)
    sampling = backend.sampling(plan.settings.generation)
    budget = {"max_new_tokens": budget_of(plan.settings.generation, backend.positions, longest_prompt)}
    warn_of_other_use(plan.calibrated_for, backend.name, sampling | budget)
    folder.note(
        format_version=RUN_VERSION,
        hardware=_hardware(backend, plan),
        model_defaults=backend.defaults,
        in_force=_in_force(config) | {"sampling": sampling} | budget,
        fingerprint=fingerprint(backend),
        model_files=plan.model.stamp(),
    )


def _check_prompts(plan: RunPlan) -> int:
    """Find a prompt that the model cannot take now, and not after hours. Returns the length of the longest."""
    longest = 0
    for problem in plan.problems:
        try:
            longest = max(longest, len(fitting_prompt(plan.model.backend, problem.messages, problem.tools)))
        except ValueError as error:
            raise ValueError(f"{problem.place}: {error}") from error
    return longest


def _generate(plan: RunPlan, folder: RunFolder) -> None:
    """Do this process's share, and wait for the others."""
    settings, workers, done = plan.settings, plan.workers, set(folder.finished())
    plan.say(f"{settings.prompts} prompts. Grader: {settings.grader}. Standard: {STANDARDS[settings.standard]}.")
    if done:
        plan.say(f"{folder.path} has {len(done)} of them already.")
        if len(done) < settings.prompts and folder.description()["versions"] != versions():
            plan.say(f"Those were made with other versions: {folder.description()['versions']}.")
    if len(done) < settings.prompts:
        config = _config(plan, folder.description().get("in_force", {}).get("options") if done else None)
        _check_options(plan, config)
        longest_prompt = _check_prompts(plan)
        if workers.leads:
            if done and "fingerprint" in folder.description() and plan.model.name is not None:
                _check_model(plan, folder)  # Loading may have fetched a newer revision.
            _start(plan, folder, config, longest_prompt)
        size = _group_size(plan)
        share = [index for index in range(settings.prompts) if index // size % workers.count == workers.rank]
        progress = Progress(plan, len(share), sum(index in done for index in share))
        with progress.bar:
            for rows in _results(plan, config, done, progress, "thinking_off" in folder.description()):
                folder.append(workers.rank, rows)
                progress.end_batch()
    workers.wait()


def _config(plan: RunPlan, begun_with: Mapping[str, Any] | None) -> CoptConfig:
    """The options in force. A model that can only think makes no draft, unless it is told to.

    A run that was `begun_with` other options keeps them, since another release may mean others by the same preset.
    """
    backend, options = plan.model.backend, dict(plan.copt)
    if begun_with and options.get("preset") in BY_MODEL:
        options = {**begun_with, **options, "preset": None}
    config = backend.config(options, advise=False)
    if config.draft is None and config.ensure_answer and only_thinks(backend.vocabulary):
        return backend.config(options | {"draft": False}, advise=False)
    return config


def _rounds(plan: RunPlan) -> int:
    if plan.settings.backend == "vllm":
        return ROUNDS["vllm"]
    return ROUNDS["cpu" if plan.model.backend.device.type == "cpu" else "accelerator"]


def _group_size(plan: RunPlan) -> int:
    """The groups are as even as they can be, and every process gets as many."""
    prompts, processes = plan.settings.prompts, plan.workers.count
    each = math.ceil(prompts / (processes * group_size(plan.batch_size, _rounds(plan))))
    return math.ceil(prompts / (processes * each))


def _results(
    plan: RunPlan, config: CoptConfig, done: Container[int], progress: Progress, thinking_off: bool
) -> Iterator[list[dict[str, Any]]]:
    """Groups are cut and seeded by the rows' indices, so a sampled row is the same after a resume."""
    size, shrinking = _group_size(plan), Shrinking(plan.batch_size, plan.say, _rounds(plan))

    def generate(group: Sequence[Problem]) -> list[dict[str, Any]]:
        if not (missing := sum(problem.index not in done for problem in group)):
            return []
        progress.start_batch(missing)
        caller = Caller(group, plan.model.backend, plan.settings, config, shrinking.slots, progress.count_token)
        return [row for row in generate_rows(caller, _exits(config), thinking_off) if row["index"] not in done]

    for number, group in groupby(plan.problems, lambda problem: problem.index // size):
        if number % plan.workers.count == plan.workers.rank:
            yield from filter(None, shrinking.run(generate, list(group)))


def _hardware(backend: Backend, plan: RunPlan) -> dict[str, Any]:
    device = backend.device
    return {
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{device.type} ({platform.machine()})",
        "dtype": str(backend.dtype).removeprefix("torch."),
        "threads": torch.get_num_threads(),
        "processes": plan.workers.count,
        "batch_size": plan.batch_size,
    }


def _exits(config: CoptConfig) -> list[float]:
    """The thresholds to sweep: several if `early_exit` is true, and else only the one that it names."""
    threshold = exit_in_force(config)
    return [] if threshold is None else sorted({threshold, *(EXIT_THRESHOLDS if config.early_exit is True else ())})


def _check_options(plan: RunPlan, config: CoptConfig) -> None:
    swept = [name for name in ("confirm", "early_exit", "give_up", "judge_after") if is_on(getattr(config, name))]
    if swept and not hides_draft(config):
        raise ValueError(
            f"Measuring --{swept[0].replace('_', '-')} takes thinking that starts afresh after a draft. Add "
            "--show-draft never or --preset fast, and leave out --no-ensure-answer."
        )
    if plan.settings.drafts_only and config.draft is False:
        raise ValueError(
            "With draft=False, or a model that can only think, there are no drafts to score. Pass --draft, or leave "
            "out --drafts-only or --think-share."
        )


def _in_force(config: CoptConfig) -> dict[str, Any]:
    """What the model's own config and a preset have had their say in."""
    options = config.to_dict() | {"gate": gate_name(config.gate)}
    if not isinstance(config.tau_a, float):
        options.pop("tau_a", None)
    exits, threshold = _exits(config), exit_in_force(config)
    return {
        "gate": options["gate"],
        "tau_a": stored_threshold(config.tau_a) if isinstance(config.tau_a, float) else None,
        "show_draft": config.show_draft,
        "hides_draft": hides_draft(config),
        "early_exit": None if threshold is None else stored_threshold(threshold),
        "confirm": confirm_in_force(config),
        "exits": list(map(stored_threshold, exits)),
        "options": options,
    }
