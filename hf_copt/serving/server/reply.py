"""The reply to one request. To vLLM's handler it is the engine; on the wire it adds CopT's fields."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from copy import copy
from dataclasses import dataclass
from typing import Any

from vllm.outputs import RequestOutput

from hf_copt.core.events import Event, VerdictEvent
from hf_copt.serving.server import metrics
from hf_copt.serving.server.admission import Admission
from hf_copt.serving.server.audit import Auditor
from hf_copt.serving.server.choice import Choice
from hf_copt.serving.server.options import RequestOptions, Steering
from hf_copt.serving.server.parsing import answer_grammar
from hf_copt.serving.server.runner import Origin, Runner
from hf_copt.serving.server.wire import Wire
from hf_copt.serving.service import Service

MAX_CHOICES = 128  # as in OpenAI's API. Each is set up on the event loop

_UNSUPPORTED = ("use_beam_search", "echo", "kv_transfer_params", "ec_transfer_params", "return_weight_versions")


@dataclass(frozen=True)
class Server:
    """What the replies of one API process share. With `strict_tools`, its operator wants a grammar for every call."""

    service: Service
    steering: Steering
    admission: Admission
    runner: Runner
    auditor: Auditor
    strict_tools: bool


class Reply:
    def __init__(self, engine: Any, server: Server, request: Any, asked: RequestOptions, wire: Wire) -> None:
        self._engine, self._server, self._request, self._asked, self._wire = engine, server, request, asked, wire
        for name in _UNSUPPORTED:
            if getattr(request, name, None):
                raise ValueError(f"`{name}` does not work with CopT. Leave it out, or send copt_enabled=false.")
        self._began = time.monotonic()
        self._choices: list[Choice] = []
        self._earlier: list[Choice] = []  # those of earlier turns, where vLLM itself calls a tool and goes on
        self._admitted = self._was_gated = False
        self._tasks: list[asyncio.Task[None]] = []
        self._envelope: dict[str, Any] = {}  # what each chunk of a chat's stream repeats
        wire.amend = self._amend
        if not getattr(request, "background", False):
            wire.on_close = self._close

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def admit(self, prompt: Any, params: Any) -> None:
        """Make the choices, or raise. They then count against the queue's limit, and a shutdown waits for them."""
        server, request, params = self._server, self._request, copy(params)
        if prompt["type"] != "token":
            raise ValueError("Images, audio, video and embeddings do not work with CopT. Send copt_enabled=false.")
        if params.n > MAX_CHOICES:
            raise ValueError(f"`n` is {params.n}, and CopT takes at most {MAX_CHOICES}. Send several requests.")
        if not self._choices:
            server.admission.check(params.n)
        if params.structured_outputs:
            params.structured_outputs = answer_grammar(request, params.structured_outputs, server.strict_tools)
        config, ids = server.steering.config(self._asked), prompt["prompt_token_ids"]
        jobs = server.service.jobs(ids, params, config, on_event=self._on_event, streaming=bool(request.stream))
        if jobs[0].row.draft and getattr(request, "continue_final_message", False):
            raise ValueError("`continue_final_message` does not work with CopT here. Send copt_enabled=false.")
        self._earlier += self._choices
        self._choices, self._admitted = [Choice(job) for job in jobs], True
        server.admission.choices += len(jobs)

    def generate(self, prompt: Any, params: Any, request_id: str, **arguments: Any) -> AsyncIterator[RequestOutput]:
        """Not a coroutine, so that a refusal comes before a stream has begun with status 200."""
        if not self._admitted:
            self.admit(prompt, params)
        return self._outputs(prompt, Origin(request_id, prompt.get("cache_salt"), arguments))

    def _close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._admitted:
            self._admitted = False
            self._server.admission.choices -= len(self._choices)

    def _on_event(self, event: Event) -> None:
        """Only the first choice speaks for a request, and only if its gate was free to reject it."""
        if isinstance(event, VerdictEvent) and event.row == 0 and (draft := self._choices[0].row.draft):
            self._was_gated = event.verdict != "interrupted" and draft.can_think()
            if self._was_gated:
                self._server.steering.count(event, self._asked)

    async def _run(self, choice: Choice, origin: Origin, grown: Callable[[], None]) -> None:
        row, first_token = choice.row, None

        def progress() -> None:
            nonlocal first_token
            if first_token is None and (self._request.stream or row.done) and row.transcript.answer_ids:
                first_token = time.monotonic() - self._began
            grown()

        try:
            await self._server.runner.run(choice.job, origin, progress)
        except asyncio.CancelledError:
            if not row.done:
                row.interrupt("cancelled")
            raise
        finally:
            progress()
            if row.done:
                metrics.record_reply(row.trace(), first_token, time.monotonic() - self._began)
        if row.index == 0 and self._asked.is_typical and self._was_gated:
            self._server.auditor.observe(choice.job, origin)

    async def _outputs(self, prompt: Any, origin: Origin) -> AsyncIterator[RequestOutput]:
        def result(*outputs: Any) -> RequestOutput:
            job, finished = self._choices[0].job, all(output.finished() for output in outputs)
            cache = {"num_cached_tokens": job.cached_tokens, "num_cache_creation_tokens": job.newly_cached_tokens}
            return RequestOutput(origin.name, prompt.get("prompt"), job.prompt, None, list(outputs), finished, **cache)

        grown = asyncio.Event()
        self._tasks = tasks = [asyncio.create_task(self._run(choice, origin, grown.set)) for choice in self._choices]
        try:
            if not self._request.stream:
                await asyncio.gather(*tasks)
                yield result(*(choice.whole() for choice in self._choices))
                return
            finished = announced = False
            while not finished:
                await grown.wait()
                grown.clear()
                finished = all([task.done() and task.result() is None for task in tasks])  # noqa: C419 (any may raise)
                if not announced:
                    if self._choices[0].job.cached_tokens is None and not finished:
                        continue
                    announced = True
                    yield result(self._choices[0].output())  # the handler's first event must precede our own
                for choice in self._choices:
                    # Both are taken at once, since the row grows while they are sent, and the verdict must come first.
                    own = list(choice.draft_deltas()) if self._asked.return_draft else []
                    # Tool parsers are written for the short deltas of an engine.
                    outputs = choice.deltas(by_token=bool(self._request.tools))
                    for delta in own:
                        await self._send_delta(choice.row.index, delta)
                    for output in outputs:
                        yield result(output)
        finally:
            self._close()

    async def _send_delta(self, index: int, delta: dict[str, Any]) -> None:
        chunk = self._envelope | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}
        await self._wire.event(chunk if self._envelope else {"type": "copt.delta", **delta})

    def _amend(self, data: dict[str, Any]) -> None:
        """Add `copt` to a response or an event of any route, and make its usage count what was spent."""
        with_ids = bool(getattr(self._request, "return_token_ids", False))
        if "choices" in data:
            self._envelope = {name: data.get(name) for name in ("id", "object", "created", "model")}
            choices = [self._choices[entry["index"]] for entry in data["choices"]]
            for entry, choice in zip(data["choices"], choices, strict=True):
                if entry.get("finish_reason"):
                    entry["copt"] = choice.summary(with_ids)
                if "message" in entry and self._asked.return_draft:
                    entry["message"]["copt_draft"] = choice.row.trace().draft
            if data.get("usage"):
                _count(data["usage"], "completion_tokens", choices or self._choices)
        elif (body := data.get("response", data)).get("usage"):
            body["copt"] = self._choices[0].summary(with_ids)
            if self._asked.return_draft:
                body["copt_draft"] = self._choices[0].row.trace().draft
            _count(body["usage"], "output_tokens", self._earlier + self._choices)


def _count(usage: dict[str, Any], field: str, choices: list[Choice]) -> None:
    """OpenAI's field for tokens that are billed but not returned has the rejected drafts."""
    rows = [choice.row for choice in choices]
    # A draft that stands is returned after an empty thought, which is longer than the marker that skipped it.
    spent = sum(max(len(row.raw), len(row.transcript.ids)) for row in rows)
    if "total_tokens" in usage:  # Anthropic's has no total and no details
        usage["total_tokens"] += spent - usage[field]
        usage[f"{field}_details"] = (usage.get(f"{field}_details") or {}) | {
            "reasoning_tokens": sum(len(row.thinking.ids) for row in rows if row.thinking),
            "rejected_prediction_tokens": sum(row.draft_steps for row in rows if row.rejected),
        }
    usage[field] = spent
