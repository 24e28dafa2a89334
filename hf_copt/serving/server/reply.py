"""One chat completion. To vLLM's handler it is the engine; afterwards it adds CopT's fields to the response."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from vllm.outputs import RequestOutput

from hf_copt.core.config import CoptConfig
from hf_copt.core.events import Event, TokenEvent
from hf_copt.serving.server.choice import Choice
from hf_copt.serving.server.runner import Runner
from hf_copt.serving.service import Service

_DATA = "data: "
_TEXT_FIELDS = ("content", "reasoning", "copt_draft")


class Reply:
    def __init__(
        self, engine: Any, service: Service, runner: Runner, request: Any, config: CoptConfig, return_draft: bool
    ) -> None:
        self._engine, self._service, self._runner, self._request = engine, service, runner, request
        self._config, self._return_draft = config, return_draft
        self._choices: list[Choice] = []
        # A stream's events from vLLM's handler and our own deltas, in order. `None` ends it.
        self._events: asyncio.Queue[str | tuple[int, dict[str, str]] | None] = asyncio.Queue()
        self._begun: set[tuple[int, str]] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate(self, prompt: Any, params: Any, request_id: str, **arguments: Any) -> AsyncIterator[RequestOutput]:
        """Not a coroutine, so that a refusal comes before a stream has begun with status 200."""
        request, ids = self._request, prompt.get("prompt_token_ids")
        if prompt["type"] != "token":
            raise ValueError("Images, audio, video and embeddings do not work with CopT. Send copt_enabled=false.")
        jobs = self._service.jobs(ids, params, self._config, on_event=self._on_event, streaming=bool(request.stream))
        if jobs[0].row.draft and request.continue_final_message:
            raise ValueError("`continue_final_message` does not work with CopT here. Send copt_enabled=false.")
        if jobs[0].row.draft and jobs[0].row.rules.constrained and getattr(request, "_grammar_from_parser", False):
            raise ValueError(
                "This model's parser makes one grammar for thinking and answer, so `tools` and `response_format` do "
                "not work with CopT. Send copt_enabled=false."
            )
        has_parser = self._service.has_parser
        self._choices = [Choice(job, has_parser, self._return_draft, request.include_reasoning) for job in jobs]
        # A request that has a constraint starts after thinking.
        return self._outputs(prompt, request_id, arguments | {"reasoning_ended": True})

    def _on_event(self, event: Event) -> None:
        if isinstance(event, TokenEvent) and self._request.stream:
            self._choices[event.row].on_token(event)

    async def _outputs(self, prompt: Any, name: str, arguments: dict[str, Any]) -> AsyncIterator[RequestOutput]:
        def result(outputs: list[Any], finished: bool) -> RequestOutput:
            cached = self._choices[0].job.cached_tokens
            ids = prompt["prompt_token_ids"]
            return RequestOutput(name, prompt.get("prompt"), ids, None, outputs, finished, num_cached_tokens=cached)

        grown, salt, streaming = asyncio.Event(), prompt.get("cache_salt"), self._request.stream
        tasks = [
            asyncio.create_task(self._runner.run(choice.job, f"{name}-{index}", salt, arguments, grown.set))
            for index, choice in enumerate(self._choices)
        ]
        try:
            if not streaming:
                await asyncio.gather(*tasks)
                yield result([choice.output() for choice in self._choices], True)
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
                    yield result([], False)  # the handler sends the role, which must precede our own deltas
                for index, choice in enumerate(self._choices):
                    if delta := choice.own_delta():
                        self._events.put_nowait((index, delta))
                    if output := choice.output():
                        yield result([output], False)
        finally:
            for task in tasks:
                task.cancel()

    def complete(self, response: Any) -> None:
        """Add CopT's fields to a whole `ChatCompletionResponse`."""
        for entry in response.choices:
            choice, message = self._choices[entry.index], entry.message
            trace = choice.row.trace()
            entry.copt = choice.summary(bool(self._request.return_token_ids))
            if message.content and choice.row.draft:
                message.content = message.content.lstrip()
            reasoning = trace.thinking if choice.writes_reasoning else message.reasoning
            message.reasoning = (reasoning or "").lstrip() or None
            if self._return_draft:
                message.copt_draft = trace.draft
        usage = response.usage.model_dump()
        self._count(usage, self._choices)
        response.usage = type(response.usage)(**usage)

    async def stream(self, events: AsyncGenerator[str, None]) -> AsyncIterator[str]:
        """The handler's server-sent `events`, with CopT's fields in them and between them."""

        async def forward() -> None:
            try:
                async with aclosing(events):
                    async for event in events:
                        self._events.put_nowait(event)
            finally:
                self._events.put_nowait(None)

        forwarding = asyncio.create_task(forward())
        envelope: dict[str, Any] = {}
        try:
            while (event := await self._events.get()) is not None:
                if isinstance(event, tuple):
                    index, delta = event
                    chunk = envelope | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}
                elif event.startswith(_DATA + "{"):
                    chunk = json.loads(event.removeprefix(_DATA))
                    envelope = {name: chunk.get(name) for name in ("id", "object", "created", "model")}
                else:
                    yield event
                    continue
                self._amend(chunk)
                yield f"{_DATA}{json.dumps(chunk, ensure_ascii=False, separators=(',', ':'))}\n\n"
            await forwarding
        finally:
            forwarding.cancel()  # the client has left, unless all is over

    def _amend(self, chunk: dict[str, Any]) -> None:
        entries = chunk.get("choices", ())
        for entry in entries:
            choice, delta = self._choices[entry["index"]], entry["delta"]
            for field in _TEXT_FIELDS if choice.row.draft else ():
                if delta.get(field) and (key := (entry["index"], field)) not in self._begun:
                    delta[field] = delta[field].lstrip()
                    self._begun.update([key] if delta[field] else ())
            if entry.get("finish_reason"):
                entry["copt"] = choice.summary(bool(self._request.return_token_ids))
        if chunk.get("usage"):
            self._count(chunk["usage"], [self._choices[entry["index"]] for entry in entries] or self._choices)

    @staticmethod
    def _count(usage: dict[str, Any], choices: list[Choice]) -> None:
        """Count what was spent. OpenAI's field for tokens that are billed but not returned has the rejected drafts."""
        rows = [choice.row for choice in choices]
        usage["completion_tokens"] = sum(len(row.raw) for row in rows)
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
        usage["completion_tokens_details"] = (usage.get("completion_tokens_details") or {}) | {
            "reasoning_tokens": sum(len(row.thinking.ids) for row in rows if row.thinking),
            "rejected_prediction_tokens": sum(row.draft_steps for row in rows if row.rejected),
        }
