"""Run jobs on the server's engine client."""

import asyncio
import heapq
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

from hf_copt.serving.job import Job
from hf_copt.serving.server import metrics
from hf_copt.serving.server.admission import Admission
from hf_copt.serving.service import Service
from hf_copt.serving.steps import Subrequest
from hf_copt.serving.worker.check import StartupCheck

FREE_AFTER_SECONDS = 0.05  # so that one call to the workers frees many jobs
# With more sequences than this on a replica, its weights no longer bound a step, and a hedge slows the others.
MAX_SEQUENCES_TO_HEDGE = 64


@dataclass(frozen=True)
class Origin:
    """What a job's requests inherit from the client's. `arguments` are those of the engine's `generate`."""

    name: str
    cache_salt: str | None
    arguments: dict[str, Any]


class Room:
    """A replica's room for the worker extension's states. It goes to the lowest priority number, then in turn."""

    def __init__(self, size: int) -> None:
        self._size, self._taken, self._turns = size, 0, count()
        self._queue: list[tuple[int, int, int, asyncio.Future[None]]] = []

    async def take(self, states: int, priority: int) -> None:
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._queue, (priority, next(self._turns), states, granted))
        self.give_back(0)
        try:
            await granted
        except asyncio.CancelledError:
            self.give_back(0 if granted.cancelled() else states)
            raise

    def give_back(self, states: int) -> None:
        self._taken -= states
        while self._queue:
            *_, wanted, granted = self._queue[0]
            if not granted.cancelled():
                if self._taken and self._taken + wanted > self._size:
                    return
                self._taken += wanted
                granted.set_result(None)
            heapq.heappop(self._queue)


class Runner:
    """Keeps each job on one replica, which has its cache and its states, and frees those once they are not needed."""

    def __init__(self, engine: Any, service: Service, admission: Admission) -> None:
        self._engine, self._generate, self._service, self._admission = engine, engine.generate, service, admission
        parallel = engine.vllm_config.parallel_config
        replicas = parallel.data_parallel_size_local if parallel.local_engines_only else parallel.data_parallel_size
        self._processes = parallel._api_process_count  # they share the replicas, and each counts only its own jobs
        self._by_priority = engine.vllm_config.scheduler_config.policy == "priority"
        self._rooms = [Room(service.max_states // self._processes) for _ in range(replicas)]
        self._jobs = [0] * replicas
        self._turns, self._numbers = count(), count()
        self._ended: list[tuple[str, Room, int]] = []
        self._freeing: asyncio.Task[None] | None = None

    @property
    def spare(self) -> bool:
        """Whether the replicas are at most half full."""
        return self._load <= self._service.max_jobs / 2

    @property
    def _load(self) -> float:
        """About how many sequences each replica has to run."""
        sequences: int = max(sum(self._jobs), self._engine.get_num_unfinished_requests())
        return float(sequences * self._processes / len(self._jobs))

    async def attach(self) -> None:
        """Attach the worker extension, and check it on every replica."""
        block_size = (await self._engine.collective_rpc("copt_attach"))[0]
        for rank in range(len(self._jobs)):
            check = StartupCheck(self._service, block_size)
            await self._drive(check.poll, Origin(check.name, check.name, {}), rank, lambda: None)
            await self._engine.collective_rpc("copt_free", args=([check.name],))

    async def run(self, job: Job, origin: Origin, progress: Callable[[], object] = lambda: None) -> None:
        """Finish the job's row, and call `progress` whenever it may have grown."""
        with self._replica(origin.arguments.get("data_parallel_rank")) as rank:
            room, held = self._rooms[(rank or 0) % len(self._rooms)], job.states
            if held:
                with self._waiting(job):
                    await room.take(held, origin.arguments.get("priority", 0) if self._by_priority else 0)

            def after_poll() -> None:
                nonlocal held
                if held and not job.states:
                    self._free(job, room, held)
                    held = 0
                progress()

            try:
                await self._drive(
                    lambda: job.poll(self.spare and self._load <= MAX_SEQUENCES_TO_HEDGE), origin, rank, after_poll
                )
            finally:
                if held:
                    self._free(job, room, held)

    async def _drive(
        self, poll: Callable[[], list[Subrequest]], origin: Origin, rank: int | None, after_poll: Callable[[], None]
    ) -> None:
        """Keep those requests open that `poll` lists, until it lists none."""
        running: dict[Subrequest, asyncio.Task[None]] = {}
        woken = asyncio.Event()
        try:
            while wanted := poll():
                for subrequest in running.keys() - wanted:
                    running.pop(subrequest).cancel()  # which aborts it
                for subrequest in wanted:
                    if subrequest not in running:
                        running[subrequest] = asyncio.create_task(self._send(subrequest, origin, rank, woken))
                after_poll()
                await woken.wait()
                woken.clear()
                for task in running.values():
                    if task.done():
                        task.result()  # it may have failed
        finally:
            for task in running.values():
                task.cancel()

    async def _send(self, subrequest: Subrequest, origin: Origin, rank: int | None, woken: asyncio.Event) -> None:
        name = f"{origin.name}-{self._admission.mark}-{next(self._numbers)}"
        # A request that has a grammar starts after thinking.
        arguments = origin.arguments | {"data_parallel_rank": rank, "reasoning_ended": True}
        self._admission.subrequests += 1
        try:
            prompt, params = subrequest.prompt(origin.cache_salt), subrequest.sampling_params()
            async with aclosing(self._generate(prompt, params, name, **arguments)) as outputs:
                async for output in outputs:
                    subrequest.take(output)
                    woken.set()
        finally:
            self._admission.subrequests -= 1
            woken.set()

    @contextmanager
    def _replica(self, chosen: int | None) -> Iterator[int | None]:
        replicas, turn = len(self._jobs), next(self._turns)
        # Among equally busy replicas, take each in turn.
        least_busy = min(((turn + step) % replicas for step in range(replicas)), key=self._jobs.__getitem__)
        rank = least_busy if chosen is None else chosen % replicas
        self._jobs[rank] += 1
        try:
            yield rank if chosen is None and replicas > 1 else chosen
        finally:
            self._jobs[rank] -= 1

    @contextmanager
    def _waiting(self, job: Job) -> Iterator[None]:
        self._admission.waiting_tokens += len(job.prompt)
        try:
            with metrics.WAITING.track_inprogress():
                yield
        finally:
            self._admission.waiting_tokens -= len(job.prompt)

    def _free(self, job: Job, room: Room, states: int) -> None:
        self._ended.append((job.name, room, states))
        if self._freeing is None or self._freeing.done():
            self._freeing = asyncio.create_task(self._free_ended())

    async def _free_ended(self) -> None:
        while self._ended:
            await asyncio.sleep(FREE_AFTER_SECONDS)
            ended, self._ended = self._ended, []
            try:
                if not self._admission.gone.done():
                    await self._engine.collective_rpc("copt_free", args=([name for name, _, _ in ended],))
            finally:
                for _, room, states in ended:
                    room.give_back(states)
