"""`batch`: answer every prompt of a data file, and go on after an interruption."""

import hashlib
import json
import os
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from hf_copt.batching.answering import Answerer
from hf_copt.batching.output import Line, ReplyFile, error_line, reply_line
from hf_copt.batching.summary import summarise
from hf_copt.common.functions import plain_name
from hf_copt.common.prompting import ModelSource, split_options
from hf_copt.common.terminal import printable
from hf_copt.core.events import Event, TokenEvent
from hf_copt.core.share import is_share
from hf_copt.core.validation import whole_number
from hf_copt.evaluation.data import Problem, Problems
from hf_copt.evaluation.data.records import Data
from hf_copt.evaluation.runs.fingerprint import changed_parts, fingerprint, hashed, identify_model
from hf_copt.evaluation.runs.gate_calls import gate_changes, recorded_calls, recording
from hf_copt.evaluation.runs.plan import take_data_options
from hf_copt.evaluation.runs.settings import check_storable, differences
from hf_copt.evaluation.runs.source import Loading, Source
from hf_copt.evaluation.runs.workers import Workers

LOG_INTERVAL = 60  # the seconds between two states of the bar, where they pile up in a file


def batch(
    model: ModelSource,
    data: Data,
    out: str | os.PathLike[str],
    *,
    batch_size: int | None = None,
    seed: int | None = None,
    progress: bool = True,
    backend: str = "transformers",
    engine_args: Mapping[str, Any] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    template_args: Mapping[str, Any] | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Answer each prompt of `data` with CopT, and append a line of JSON to `out` as it finishes.

    The same call goes on after an interruption. A prompt that cannot run gets a line with `error`, and raises nothing.

    Args:
        model: A Hub name, a folder or a loaded model.
        data: What `evaluate` takes. It needs no answers.
        batch_size: How many prompts run at a time. It halves when memory runs out.
        options: The other flags of `hf-copt batch` by their Python names, and any argument of `generate` that JSON
            can hold.

    Returns:
        Counts over the whole file: `prompts`, `errors`, the replies that `thought`, those that are `incomplete`,
        `prompt_tokens`, `thinking_tokens` and `total_tokens`. `first_error` is a message, or `None`.
    """
    options.setdefault("ignore_answers", options.get("answer_column") is None)
    reading = take_data_options(options)
    config, generation = split_options(options)
    copt, template_args = config.to_dict(), dict(template_args or {})
    check_storable(generation, template_args)
    loading = Loading(backend, engine_args, device, dtype, trust_remote_code)
    slots = loading.slots(batch_size)
    problems, workers = Problems(data, reading, lenient=True), Workers.join(device)
    digest, count, cautions = _survey(problems)
    settings = {
        **identify_model(model, dtype),
        "backend": backend,
        "engine_args": loading.deciding_args,
        "data": digest,
        "prompts": count,
        "template_args": template_args,
        "copt": {name: _stored(value) for name, value in copt.items()},
        "generation": generation,
        "seed": None if seed is None else whole_number("seed", seed, 0),
    }
    file = ReplyFile(out, shared=workers.count > 1)
    if settings["dtype"] == "auto" and next(file.lines(), None):
        # On a CPU the choice depends on the free memory, and a job must go on with the weights that it began with.
        loading = replace(loading, dtype=(file.job() or {}).get("cpu_dtype") or dtype)
    job = _Job(
        problems=problems,
        file=file,
        model=loading.source(model, tokenizer, template_args, workers, copt, generation),
        settings=settings,
        options=copt | generation,
        slots=slots,
        progress=progress,
        workers=workers,
    )
    return job.complete([*problems.reading_cautions, *cautions])


def _survey(problems: Problems) -> tuple[str, int, list[str]]:
    """A hash of what decides the lines, which leaves out any answers; their number; and a caution if ids repeat."""
    digest, ids, count, cautions = hashlib.sha256(), set(), 0, list[str]()
    for problem in problems.rows():
        count += 1
        prompt = [problem.messages, problem.tools] if isinstance(problem, Problem) else None
        digest.update(json.dumps([problem.id, prompt]).encode())
        if problem.id in ids and not cautions:
            cautions.append(
                f"{problem.place}: the id {problem.id!r} is an earlier row's too. Every row is answered: tell their "
                "replies apart by `row`, the row's number."
            )
        ids.add(problem.id)
    return digest.hexdigest(), count, cautions


def _stored(option: Any) -> Any:
    return repr(option) if is_share(option) else f"{plain_name(option)}()" if callable(option) else option


@dataclass(frozen=True, kw_only=True)
class _Job:
    """A checked request. `settings` has what decides the replies, as JSON types, and `options` is for the back end."""

    problems: Problems
    file: ReplyFile
    model: Source
    settings: dict[str, Any]
    options: dict[str, Any]
    slots: int
    progress: bool
    workers: Workers

    def complete(self, cautions: list[str]) -> dict[str, Any]:
        """Answer the prompts that the file lacks. Every process returns the summary of the whole file."""
        if not self.workers.leads:
            return self._fill()
        with self.file.locked():
            self._check_settings()
            self.file.mend()
            for caution in cautions:
                warnings.warn(printable(caution), stacklevel=3)
            return self._fill()

    def _check_settings(self) -> None:
        if used := next(self.file.lines(), None) and self.file.job():
            self.file.refuse(differences(used["settings"], self.settings))
            if callable(gate := self.options.get("gate")):
                self.file.refuse(gate_changes(gate, recorded_calls(self.file.gate_files())))
        else:
            for path in self.file.gate_files():
                path.unlink()

    def _fill(self) -> dict[str, Any]:
        self.workers.wait()
        done, count = {line["row"] - 1 for line in self.file.lines()}, self.settings["prompts"]
        if done:
            self._say(f"{self.file.path} has {len(done):,} of the {count:,} prompts already.")
        if len(done) < count:
            _ = self.model.backend  # All processes load it at once.
        if self.workers.leads:
            self._claim(used=bool(done), loaded=len(done) < count)
        self.workers.wait()
        if (job := self.file.job()) is None:
            raise ValueError(f"Process {self.workers.rank} cannot see {self.file.path}. Use a folder that all share.")
        if len(done) < count:
            self._answer(job["job"], done)
        self.workers.wait()
        summary = summarise(self.file.lines())
        if summary["prompts"] != count:
            raise ValueError(
                f"{self.file.path} has {summary['prompts']:,} lines for {count:,} prompts, so it or the data was "
                "changed. Delete any line that is there twice, and repeat the command."
            )
        return summary

    def _claim(self, used: bool, loaded: bool) -> None:
        """Store the settings, or refuse a model that has changed. A finished job loads it only if it may have."""
        job = self.file.job() if used else None
        if job is None:
            backend = self.model.backend
            job = {"source": self.problems.source, "settings": self.settings, "fingerprint": fingerprint(backend)}
            job["cpu_dtype"] = str(backend.dtype).removeprefix("torch.") if backend.device.type == "cpu" else None
            job["job"] = hashed([self.settings, job["fingerprint"]])
        elif loaded or self.model.stamp() is None or self.model.stamp() != job["model_files"]:
            self.file.refuse([f"the model's {part} changed" for part in changed_parts(job, self.model.backend)])
        self.file.describe(job | {"model_files": self.model.stamp()})

    def _answer(self, job: str, done: set[int]) -> None:
        """The processes take the missing prompts in turn."""
        rank, processes = self.workers.rank, self.workers.count
        missing = (problem for problem in self.problems.rows() if problem.index not in done)
        share = (problem for turn, problem in enumerate(missing) if turn % processes == rank)
        earlier = len(range(rank, len(done), processes))
        bar = tqdm(
            desc="Prompts" if processes == 1 else f"Prompts of process {rank}",
            total=earlier + len(range(rank, self.settings["prompts"] - len(done), processes)),
            initial=earlier,
            position=rank,
            unit="prompt",
            mininterval=1 if sys.stderr.isatty() else LOG_INTERVAL,
            maxinterval=LOG_INTERVAL,
            miniters=0,
            smoothing=0,
            disable=not self.progress,
        )
        tokens = 0

        def count_token(event: Event) -> None:
            nonlocal tokens
            if isinstance(event, TokenEvent):
                tokens += 1
                bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
                bar.update(0)

        def write(line: Line) -> None:
            self.file.append(job, line)
            bar.update()

        options = self.options | {"on_event": count_token}
        if callable(gate := self.options.get("gate")):
            options["gate"] = recording(gate, self.file.gate_file(rank))
        if (seed := self.settings["seed"]) is not None:
            # Neither another process nor a later run of the job may draw the same numbers again.
            torch.manual_seed(hash((seed, rank, len(done))) % 2**32)
        with bar:
            Answerer(
                backend=self.model.backend,
                options=options,
                on_reply=lambda prompt, trace: write(reply_line(prompt.problem, len(prompt.ids), trace)),
                on_error=lambda problem, reason: write(error_line(problem, reason)),
                say=self._say,
            ).answer(share, self.slots)

    def _say(self, message: str) -> None:
        if self.progress and self.workers.leads:
            tqdm.write(printable(message), file=sys.stderr)
