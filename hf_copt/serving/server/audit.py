"""Compare a random sample of drafts with whole thinking, in the background."""

import asyncio
import logging
import multiprocessing
import random
import re
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import aclosing, suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vllm import SamplingParams
from vllm.entrypoints.generate.base.protocol import PRIORITY_MAX

from hf_copt.common.functions import load_function
from hf_copt.common.prompting import prompt_ids
from hf_copt.core.calibrated import sampling_of
from hf_copt.core.formats.turns import SELF_CHECK_ANSWERS
from hf_copt.core.rows.rules import Role
from hf_copt.core.trace import CoptTrace
from hf_copt.serving.job import Job
from hf_copt.serving.sampling import sampling_settings
from hf_copt.serving.server import metrics
from hf_copt.serving.server.log import append_record
from hf_copt.serving.server.options import ALWAYS_THINK, NEVER_THINK, RequestOptions, Steering
from hf_copt.serving.server.runner import Origin, Runner
from hf_copt.serving.service import Service

MAX_QUEUED = 256
SEQUENCES_PER_AUDIT = 8  # so many of a replica's `max_num_seqs` allow one audit at a time
POLL_SECONDS = 0.1

_ONE_TOKEN = NEVER_THINK | {"draft_max_new_tokens": 1, "ensure_answer": False}
_OUTCOMES = {True: "agrees", False: "disagrees", None: "unreadable"}

logger = logging.getLogger("vllm.hf_copt")


@dataclass
class Case:
    """A job with a draft, which has still to run under `--shadow`, and the fields of its record in the log."""

    job: Job
    origin: Origin
    fields: dict[str, Any] = field(default_factory=dict)


class Auditor:
    """Samples typical replies whatever their verdict, so that the sample can stand for the traffic at any threshold.

    `settings` are those of `hf-copt serve`. Their `compare` names a function of the grader's name, the answer's regular
    expression, a question and two answers. It gives `True`, `False`, `None` if it cannot tell, or a judge's prompt.
    """

    def __init__(self, service: Service, steering: Steering, runner: Runner, settings: Mapping[str, Any]) -> None:
        self._service, self._steering, self._runner, self._settings = service, steering, runner, settings
        self.shadow = bool(settings.get("shadow"))
        self._share = settings.get("audit") or float(self.shadow)
        self._queue: asyncio.Queue[Case] = asyncio.Queue()
        self._random = random.Random()  # vLLM seeds the global one alike in every process
        self._compared = self._overturned = 0
        self._workers: list[asyncio.Task[None]] = []
        if self._share:
            self._compare = load_function(settings["compare"], "compare", "...")
            # A grader may take seconds, and math-verify can set its deadline only in a main thread.
            self._grading = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            workers = max(1, service.max_jobs // SEQUENCES_PER_AUDIT)
            self._workers = [asyncio.create_task(self._work()) for _ in range(workers)]

    def observe(self, job: Job, origin: Origin) -> None:
        """Take a typical reply that has ended."""
        trace, case = job.row.trace(), Case(job, origin)
        if trace.thinking_end not in (None, "confident", "confirmed"):
            case.fields["thought_steps"] = trace.total_tokens - trace.draft_steps
        if not self._toss():
            self._write(case, trace, sampled=False)
            return
        if "thought_steps" in case.fields:
            case.fields["answer"] = trace.answer
        self._queue.put_nowait(case)

    def draft_beside(self, prompt: Any, params: Any) -> Job | None:
        """A job for the draft that CopT would have made, if this request is sampled and CopT could run it."""
        if prompt["type"] != "token" or not self._toss():
            return None
        params = deepcopy(params)  # the engine changes them
        params.n = 1
        config = self._steering.config(RequestOptions())
        try:
            (job,) = self._service.jobs(prompt["prompt_token_ids"], params, config, role="draft")
        except ValueError as error:
            logger.info("A request has no shadow draft: %s", error)
            return None
        return job if job.row.draft else None

    def observe_thought(self, job: Job, origin: Origin, tokens: list[int], cut_off: bool) -> None:
        """Take the `tokens` of the ordinary reply to the request that `job` is to draft."""
        row, answer = job.row, ""
        if row.markers:
            fmt, text = row.markers.format, row.rules.vocabulary.decode(tokens[: -1 if not cut_off else None])
            *thought, rest = re.split("|".join(map(re.escape, (fmt.close_marker, *fmt.tool_call_closers))), text)
            answer = rest.strip() if thought or not cut_off else ""
        self._queue.put_nowait(Case(job, origin, {"thought_steps": len(tokens), "answer": answer}))

    async def close(self, seconds: float) -> None:
        """Give up the audits that are left after so many `seconds`. Their records say so."""
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._queue.join(), seconds)
        for worker in self._workers:
            worker.cancel()
        await asyncio.gather(*self._workers, return_exceptions=True)
        while not self._queue.empty():
            self._record(self._queue.get_nowait(), "dropped")
        if self._share:
            self._grading.shutdown(wait=False, cancel_futures=True)

    def _toss(self) -> bool:
        if self._random.random() >= self._share:
            return False
        if full := self._queue.qsize() >= MAX_QUEUED:
            metrics.AUDITS.labels("", "", "queue_full").inc()
        return not full

    async def _work(self) -> None:
        while True:
            case = await self._queue.get()
            outcome: str | None = "dropped"
            try:
                outcome = await self._audit(case)
            except Exception:  # The grader may be any function, and the next audit must still run.
                logger.exception("The audit of %s failed.", case.origin.name)
                outcome = "failed"
            finally:
                if outcome:
                    self._record(case, outcome)
                self._queue.task_done()

    async def _audit(self, case: Case) -> str | None:
        """Its outcome, or `None` for a shadow's draft that no threshold could have rejected."""
        job, fields = case.job, case.fields
        if job.row.draft and not job.row.done:
            metrics.record_draft(trace := await self._run(job, case.origin))
            if not job.row.draft.can_think():
                return None
            self._steering.count(trace, RequestOptions())
        trace = job.row.trace()
        if "answer" not in fields:
            thought = await self._run(self._job(job.prompt, job.params, ALWAYS_THINK), case.origin)
            fields |= {"thought_steps": thought.total_tokens, "answer": thought.answer}
        agrees = await self._agrees(case, trace.draft)
        fields |= {"draft": trace.draft, "agrees": agrees is True}
        if trace.accepted or trace.confirmed:
            self._compared += 1
            self._overturned += agrees is not True
            metrics.record_overturned(self._overturned, self._compared)
        return _OUTCOMES[agrees]

    async def _agrees(self, case: Case, text: str) -> bool | None:
        vocabulary = self._service.vocabulary
        question = vocabulary.tokenizer.decode(case.job.prompt, skip_special_tokens=True)
        grader = self._settings["grader"], self._settings["answer_regex"]
        asked = self._grading.submit(self._compare, *grader, question, text, case.fields["answer"])
        verdict: bool | str | None = await asyncio.wrap_future(asked)
        if not isinstance(verdict, str):
            return verdict
        # The served model is the judge: it picks Yes or No as the first token of a draft.
        yes, no = (token for word in SELF_CHECK_ANSWERS for token in (vocabulary.encode(word) or [])[:1])
        params = SamplingParams(temperature=0, max_tokens=None, allowed_token_ids=[yes, no])
        prompt = prompt_ids(vocabulary, [{"role": "user", "content": verdict}], {})
        judged = await self._run(self._job(prompt, params, _ONE_TOKEN, role="draft"), case.origin)
        return judged.raw_ids[-1] == yes

    def _job(self, prompt: list[int], params: Any, options: dict[str, Any], role: Role = "reply") -> Job:
        params = deepcopy(params)
        params.n = 1
        return self._service.jobs(prompt, params, self._steering.fixed(options), role=role)[0]

    async def _run(self, job: Job, origin: Origin) -> CoptTrace:
        while not self._runner.spare:
            await asyncio.sleep(POLL_SECONDS)
        await self._runner.run(job, replace(origin, arguments=origin.arguments | {"priority": PRIORITY_MAX}))
        return job.row.trace()

    def _record(self, case: Case, outcome: str) -> None:
        if case.job.row.done:  # or else it is a shadow's draft that has not run
            trace = case.job.row.trace()
            metrics.record_audit(trace, outcome)
            self._write(case, trace, sampled=True)

    def _write(self, case: Case, draft: CoptTrace, sampled: bool) -> None:
        if not (path := self._settings.get("log")):
            return
        server = {"model": self._service.model.model, "options": self._steering.stored, "shadow": self.shadow}
        sample = {"audit": self._share, "sampled": sampled, "grader": self._settings["grader"]}
        sampling = sampling_of(sampling_settings(case.job.params))
        try:
            append_record(Path(path), draft, server | {"sampling": sampling} | sample | case.fields)
        except OSError as error:  # A full disk must not cost a client its reply.
            logger.error("A record was not written to --log %s: %s", path, error)


class Shadow:
    """Stands in for the `engine` under `--shadow`: a reply is vLLM's own, and is shown to the auditor when it ends."""

    def __init__(self, engine: Any, auditor: Auditor, is_typical: bool) -> None:
        self._engine, self._auditor, self._is_typical = engine, auditor, is_typical

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    async def generate(self, prompt: Any, params: Any, request_id: str, **arguments: Any) -> AsyncIterator[Any]:
        job = self._auditor.draft_beside(prompt, params) if self._is_typical else None
        tokens: list[int] = []
        async with aclosing(self._engine.generate(prompt, params, request_id, **arguments)) as outputs:
            async for output in outputs:
                first = next((choice for choice in output.outputs if choice.index == 0), None)
                if job and first:
                    tokens += first.token_ids
                    if first.finish_reason in ("stop", "length"):
                        origin = Origin(request_id, prompt.get("cache_salt"), arguments)
                        self._auditor.observe_thought(job, origin, tokens, first.finish_reason == "length")
                yield output
