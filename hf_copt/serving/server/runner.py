"""Run jobs on the server's engine client."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

from hf_copt.serving.job import Job
from hf_copt.serving.server import metrics
from hf_copt.serving.service import Service
from hf_copt.serving.steps import Step
from hf_copt.serving.worker.probe import probe

FREE_AFTER_SECONDS = 0.2  # so that one call to the workers frees many jobs


class Runner:
    """Keeps each job on one replica, which has its cache and its states, and frees those when it ends."""

    def __init__(self, engine: Any, service: Service) -> None:
        self._engine, self._generate, self._service = engine, engine.generate, service
        parallel = engine.vllm_config.parallel_config
        replicas = parallel.data_parallel_size_local if parallel.local_engines_only else parallel.data_parallel_size
        self._loads = [0] * replicas
        self._turn = 0
        # Without a bound, drafts that wait for their replay behind a long queue would fill the workers' memory.
        self._room = asyncio.Semaphore(service.max_jobs * replicas)
        self._ended: list[str] = []
        self._freeing: asyncio.Task[None] | None = None

    async def attach(self) -> None:
        """Attach the worker extension, and check it on every replica."""
        block_size = (await self._engine.collective_rpc("copt_attach"))[0]
        for rank in range(len(self._loads)):
            name = uuid.uuid4().hex
            await self._run(probe(name, self._service, block_size), name, name, {"data_parallel_rank": rank})
            await self._engine.collective_rpc("copt_free", args=([name],))

    async def run(
        self, job: Job, name: str, cache_salt: str | None, arguments: dict[str, Any], progress: Callable[[], object]
    ) -> None:
        """Finish the job's row, and call `progress` whenever it may have grown. `arguments` are for `generate`."""
        try:
            async with self._states(job), self._replica(arguments.get("data_parallel_rank")) as rank:
                await self._run(job.steps(), name, cache_salt, arguments | {"data_parallel_rank": rank}, progress)
        except asyncio.CancelledError:
            if not job.row.done:
                job.row.interrupt("cancelled")
            raise
        finally:
            if job.row.done:
                metrics.record(job.row.trace())
            progress()

    async def _run(
        self,
        steps: Iterator[Step],
        name: str,
        cache_salt: str | None,
        arguments: dict[str, Any],
        progress: Callable[[], object] = lambda: None,
    ) -> None:
        for number, step in enumerate(steps):
            progress()
            outputs = self._generate(step.prompt(cache_salt), step.sampling_params(), f"{name}-{number}", **arguments)
            async with aclosing(outputs):  # closing it early aborts the request
                async for output in outputs:
                    if not step.take(output) and not output.finished:
                        break
                    progress()

    @asynccontextmanager
    async def _replica(self, chosen: int | None) -> AsyncIterator[int | None]:
        if chosen is not None or len(self._loads) == 1:
            yield chosen
            return
        self._turn += 1  # among equally busy replicas, take each in turn
        count = len(self._loads)
        rank = min(((self._turn + step) % count for step in range(count)), key=self._loads.__getitem__)
        self._loads[rank] += 1
        try:
            yield rank
        finally:
            self._loads[rank] -= 1

    @asynccontextmanager
    async def _states(self, job: Job) -> AsyncIterator[None]:
        if not job.scorer.uses_worker:
            yield
            return
        with metrics.WAITING.track_inprogress():
            await self._room.acquire()
        try:
            yield
        finally:
            self._room.release()
            self._ended.append(job.context.job)
            if self._freeing is None or self._freeing.done():
                self._freeing = asyncio.create_task(self._free())

    async def _free(self) -> None:
        while self._ended:
            await asyncio.sleep(FREE_AFTER_SECONDS)
            ended, self._ended = self._ended, []
            await self._engine.collective_rpc("copt_free", args=(ended,))
