"""What CopT adds to HTTP: its fields in vLLM's JSON, events of its own, keep-alives, and errors as the server ends."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.responses import JSONResponse

WIRE = "hf_copt.wire"  # the key of a request's `Wire` in its ASGI scope

_DATA = b"data: "
_CLOSING = {"message": "The server is shutting down. Try another.", "type": "Service Unavailable", "code": 503}
_GONE = _CLOSING | {"message": "The server's engine stopped before this reply had ended. Send the request again."}

Send = Callable[[Any], Awaitable[None]]


class Middleware:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Send) -> None:
        if scope["type"] != "http" or not (scope["method"] == "POST" or scope["path"].endswith("/health")):
            await self._app(scope, receive, send)
            return
        state = scope["app"].state
        admission, wire = state.copt_admission, Wire(send, state.args.sse_keep_alive_interval)
        if admission.closing:
            await wire.fail(_CLOSING)
            return
        scope[WIRE] = wire
        admission.responses += 1
        answering = asyncio.create_task(self._app(scope, receive, wire.send))
        try:
            await asyncio.wait([answering, admission.gone], return_when=asyncio.FIRST_COMPLETED)
            if answering.cancel():
                await asyncio.wait([answering])
                await wire.fail(_GONE)
            else:
                answering.result()
        finally:
            answering.cancel()
            admission.responses -= 1
            wire.close()


class Wire:
    """One HTTP response.

    Attributes:
        amend: If set, it changes the response's JSON in place, or that of each of its server-sent events.
        on_close: Called when the response has ended, or the client has left.
    """

    def __init__(self, send: Send, keep_alive_seconds: float) -> None:
        self.amend: Callable[[dict[str, Any]], None] | None = None
        self.on_close: Callable[[], None] = lambda: None
        self._send, self._keep_alive_seconds = send, keep_alive_seconds
        self._start: Any = None  # held back until the length of the amended body is known
        self._begun = self._streaming = False
        self._last_sent = time.monotonic()
        self._keeping_alive: asyncio.Task[None] | None = None

    async def send(self, message: Any) -> None:
        if message["type"] == "http.response.start":
            kind = MutableHeaders(scope=message).get("content-type", "")
            self._streaming = kind.startswith("text/event-stream")
            if self._streaming and self._keep_alive_seconds:
                self._keeping_alive = asyncio.create_task(self._keep_alive())
            # A client that has left gets status 200 too, with no content.
            if self.amend and kind.startswith("application/json") and message["status"] == 200:
                self._start = message
                return
        elif self._start:
            message["body"] = self._amended(message["body"])
            MutableHeaders(scope=self._start)["content-length"] = str(len(message["body"]))
            self._begun = True
            await self._send(self._start)
        elif self._streaming:
            self._streaming, self._last_sent = message["more_body"], time.monotonic()
            name, _, data = message["body"].partition(_DATA)  # vLLM sends one event at a time
            if self.amend and data.startswith(b"{"):
                message["body"] = name + _DATA + self._amended(data) + b"\n\n"
        self._begun = True
        await self._send(message)

    async def fail(self, error: dict[str, Any]) -> None:
        """End the response, unless it has ended, with an error that OpenAI's and Anthropic's clients raise."""
        data = {"type": "error", "error": error}
        if self._streaming:
            await self.event(data)
            self._streaming = False
            await self._send({"type": "http.response.body"})
        elif not self._begun:
            response = JSONResponse(data, error["code"])
            await self._send({"type": "http.response.start", "status": error["code"], "headers": response.raw_headers})
            await self._send({"type": "http.response.body", "body": response.body})

    async def event(self, data: dict[str, Any]) -> None:
        """Put an event into the stream. As in vLLM's, one with a `type` is named after it."""
        name = f"event: {data['type']}\n".encode() if "type" in data else b""
        await self._insert(name + _DATA + _as_json(data) + b"\n\n")

    def close(self) -> None:
        self._streaming = False
        if self._keeping_alive:
            self._keeping_alive.cancel()
        self.on_close()

    def _amended(self, text: bytes) -> bytes:
        data = json.loads(text)
        if self.amend:
            self.amend(data)
        return _as_json(data)

    async def _insert(self, body: bytes) -> None:
        self._last_sent = time.monotonic()
        if self._streaming:
            await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def _keep_alive(self) -> None:
        """vLLM has keep-alives too, but not on /v1/responses and /v1/messages."""
        while True:
            await asyncio.sleep(self._last_sent + self._keep_alive_seconds - time.monotonic())
            if time.monotonic() - self._last_sent >= self._keep_alive_seconds:
                await self._insert(b": keep-alive\n\n")


def _as_json(data: dict[str, Any]) -> bytes:
    return json.dumps(data, ensure_ascii=False, separators=(",", ":")).encode()
