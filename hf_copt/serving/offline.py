"""CopT for a list of chats on a `vllm.LLM`."""

import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import fields
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from hf_copt.common.defaults import DEFAULT_MAX_NEW_TOKENS
from hf_copt.common.prompting import Chat, prompt_ids
from hf_copt.core.config import OPTION_NAMES
from hf_copt.core.events import Event, TraceEvent
from hf_copt.core.rows.setup import warn_of_endings
from hf_copt.core.trace import CoptTrace
from hf_copt.core.validation import as_options
from hf_copt.serving.job import Job
from hf_copt.serving.service import Service
from hf_copt.serving.steps import MARKS, Subrequest, Work
from hf_copt.serving.worker.check import StartupCheck
from hf_copt.serving.worker.support import EXTENSION, check_version, require_vllm

CHEAP_SEQUENCES = 32  # up to so many, a GPU's step is taken to cost what one does, so hedges start. Not measured

AnyWork = TypeVar("AnyWork", bound=Work)

_services: WeakKeyDictionary[Any, Service] = WeakKeyDictionary()


def generate_vllm(
    llm: Any,
    chats: Sequence[Chat],
    sampling_params: Any = None,
    *,
    template_args: Mapping[str, Any] | None = None,
    copt_config: Any = None,
    on_event: Callable[[Event], object] | None = None,
    **options: Any,
) -> list[CoptTrace]:
    """Run CopT on all `chats` at once, and return their traces in order: `sampling_params.n` for each chat.

    Args:
        llm: A `vllm.LLM`. For `gate="kappa"` or `show_draft="adaptive"`, make it with `enable_prompt_embeds=True` and
            `worker_extension_cls="hf_copt.serving.worker.extension.CoptExtension"`.
        sampling_params: One `vllm.SamplingParams`, whose `max_tokens` is the budget. By default the model's own
            sampling, with 2048 tokens.
        template_args: Arguments of the chat template, such as `tools`, beside `enable_thinking=True`.
        copt_config, on_event, options: As for `generate`, but `show_draft` is `"never"` by default.
    """
    if any(isinstance(chat, str | Mapping) for chat in chats):
        raise TypeError("`chats` must be a list of chats, each a list of messages: [[{'role': 'user', ...}], ...].")
    service = service_of(llm)
    config = service.config(copt_config, as_options("generate_vllm", options, OPTION_NAMES))
    if sampling_params is None:
        sampling_params = llm.get_default_sampling_params().clone()
        sampling_params.max_tokens = DEFAULT_MAX_NEW_TOKENS
    if MARKS in (sampling_params.extra_args or {}):
        raise ValueError(f"`extra_args` has {MARKS!r}, which is for hf-copt's own use. Leave it out.")
    jobs: list[Job] = []
    for chat in chats:
        prompt = prompt_ids(service.vocabulary, chat, template_args or {}, positions=service.model.max_model_len)
        jobs += service.jobs(prompt, sampling_params, config, len(jobs), on_event=on_event)
    return run_jobs(llm, jobs)


def load_llm(model: str, extension: bool, dtype: str, trust_remote_code: bool, engine_args: Mapping[str, Any]) -> Any:
    """A `vllm.LLM`, with the worker extension if it is wanted. `engine_args` are more arguments of that class."""
    require_vllm()
    from vllm import LLM, EngineArgs

    as_options("engine_args", engine_args, (field.name for field in fields(EngineArgs)))
    own: dict[str, Any] = {"dtype": dtype, "trust_remote_code": trust_remote_code}
    own["prefix_cache_retention_interval"] = None  # or sliding layers drop what each side pass needs of the thought
    if extension:
        check_version()
        own |= {"worker_extension_cls": EXTENSION, "enable_prompt_embeds": not engine_args.get("enforce_eager")}
    return LLM(**{"model": model, **own, **engine_args})


def service_of(llm: Any) -> Service:
    """The first call for an engine attaches its worker extension, if it has one, and checks it."""
    if llm not in _services:
        service = Service(llm.llm_engine.vllm_config, llm.get_tokenizer())
        if service.extension:
            check = StartupCheck(service, llm.collective_rpc("copt_attach")[0])
            list(_Driver(llm, service, cache_salt=check.name).run([check]))
        _services[llm] = service
    return _services[llm]


def run_jobs(llm: Any, jobs: Sequence[Job]) -> list[CoptTrace]:
    """The jobs' traces, in their order."""
    for job in _Driver(llm, service_of(llm)).run(jobs):
        _report(job)
    warn_of_endings([job.row for job in jobs])
    return [job.row.trace() for job in jobs]


def finished_jobs(llm: Any, jobs: Iterable[Job], slots: int | None = None) -> Iterator[tuple[int, CoptTrace]]:
    """The index and the trace of each job's row as it finishes. A job is read when one of the `slots` is free."""
    with closing(_Driver(llm, service_of(llm), slots=slots).run(jobs)) as finished:
        for job in finished:
            warn_of_endings([job.row])
            yield job.row.index, _report(job)


def _report(job: Job) -> CoptTrace:
    trace = job.row.trace()
    job.row.emit(TraceEvent(job.row.index, trace))
    return trace


class _Driver:
    """Runs work on the engine's own loop, and leaves nothing of it in the engine or its workers."""

    def __init__(self, llm: Any, service: Service, cache_salt: str | None = None, slots: int | None = None) -> None:
        self._llm, self._engine, self._service, self._cache_salt = llm, llm.llm_engine, service, cache_salt
        # With more works than the engine runs at once, a later subrequest would queue and lose its cache.
        self._slots = min(service.max_jobs, slots or service.max_jobs)
        self._running: dict[Work, dict[Subrequest, str]] = {}
        self._sent: dict[str, tuple[Work, Subrequest]] = {}  # by the name that the engine knows
        self._held: dict[Work, int] = {}  # the states that the workers may hold

    def run(self, works: Iterable[AnyWork]) -> Generator[AnyWork, None, None]:
        """Yield each work as it finishes. The next is read only when a slot is free."""
        if self._engine.has_unfinished_requests():
            raise ValueError("This LLM has unfinished requests, whose outputs CopT would take. Wait for them first.")
        unread, waiting = iter(works), None
        try:
            while True:
                started = []
                while len(self._running) < self._slots and (waiting := waiting or next(unread, None)):
                    if not self._admit(waiting):
                        break
                    started.append(waiting)
                    waiting = None
                if not self._running:
                    return
                polled: list[Any] = started or self._step()
                # A slot that frees in this round is for the next work, which has not been read yet.
                is_last = waiting is None and len(self._running) < self._slots
                for work in polled:
                    self._poll(work, spare=is_last and self._has_spare_room())
                yield from (work for work in polled if work not in self._running)
        finally:
            self._engine.abort_request(list(self._sent))
            self._free(list(self._held))

    def _has_spare_room(self) -> bool:
        limit, running = min(self._slots, CHEAP_SEQUENCES), self._running.values()
        return len(running) < limit and sum(len(names) or 1 for names in running) < limit

    def _admit(self, work: Work) -> bool:
        """Start the work, unless the workers have no room for its states."""
        if work.states:
            room = self._service.max_states - work.states
            if sum(self._held.values()) > room:
                self._free([own for own in self._held if not own.states or own not in self._running])
            if sum(self._held.values()) > room:
                return False
            self._held[work] = work.states
        self._running[work] = {}
        return True

    def _step(self) -> list[Work]:
        """Those that got an output. All are given before any is used, which may abort another."""
        outputs = [(*self._sent[output.request_id], output) for output in self._engine.step()]
        for _, request, output in outputs:
            request.take(output)
        return list(dict.fromkeys(work for work, _, _ in outputs))

    def _poll(self, work: Work, spare: bool) -> None:
        wanted, names = work.poll(spare), self._running[work]
        for request in [own for own in names if own not in wanted]:
            name = names.pop(request)
            del self._sent[name]
            if not request.finished:
                self._engine.abort_request([name])
        for request in wanted:
            if request not in names:
                name = names[request] = f"copt-{uuid.uuid4().hex}"
                self._sent[name] = work, request
                self._engine.add_request(name, request.prompt(self._cache_salt), request.sampling_params())
        if not wanted:
            del self._running[work]

    def _free(self, works: list[Work]) -> None:
        if works:
            self._llm.collective_rpc("copt_free", args=([work.name for work in works],))
        for work in works:
            del self._held[work]
