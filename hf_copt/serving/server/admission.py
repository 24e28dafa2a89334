"""Make vLLM's queue limits and its graceful shutdown see replies, not the requests that they are made of."""

import asyncio
import math
import threading
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from hf_copt.serving.server.processes import hold_engine

POLL_SECONDS = 0.05
AUDIT_SECONDS = 20  # how long a shutdown waits for audits, after the last reply

Closer = Callable[[float], Awaitable[None]]  # it takes the seconds that it may spend


class Admission:
    """Takes over the `engine`'s `check_admission` and `shutdown`.

    Attributes:
        mark: A request with this in its id is part of a reply that was admitted, and is never refused.
        responses: How many HTTP responses are under way.
        choices: How many choices were admitted and have not ended.
        subrequests: How many marked requests are open.
        waiting_tokens: The prompt tokens of the choices that have sent no request yet.
        closing: Whether new requests are refused.
        gone: Done once the engine has died, or is about to be stopped. vLLM would leave its requests waiting.
    """

    def __init__(self, engine: Any) -> None:
        self.mark = uuid.uuid4().hex[:12]
        self.responses = self.choices = self.subrequests = self.waiting_tokens = 0
        self.closing = False
        self._engine, self._deadline, self._hold = engine, math.inf, hold_engine()
        self._loop, self._thread = asyncio.get_running_loop(), threading.current_thread()
        self.gone: asyncio.Future[None] = self._loop.create_future()
        self._watching: asyncio.Task[None] | None = None
        self._stock_check, self._stock_shutdown = engine.check_admission, engine.shutdown
        queued_tokens = engine.get_num_queued_tokens
        engine.get_num_queued_tokens = lambda: queued_tokens() + self.waiting_tokens
        engine.check_admission, engine.shutdown = self.check, self._shutdown

    def check(self, n: int = 1, request_id: str | None = None) -> None:
        """Raise vLLM's error for status 503 if `n` more choices would pass a limit."""
        if self.mark not in (request_id or ""):
            self._stock_check(n + self.choices - self.subrequests, request_id)

    def watch(self, close_audits: Closer) -> None:
        """From now on a signal lets replies and then audits finish, before the engine stops."""
        self._watching = asyncio.create_task(self._watch(close_audits))

    async def _watch(self, close_audits: Closer) -> None:
        try:
            while self._seconds_left() and (not self.closing or self.responses or self.choices):
                await asyncio.sleep(POLL_SECONDS)
            self.closing = True
            await close_audits(min(AUDIT_SECONDS, self._seconds_left()))
        finally:
            self.gone.set_result(None)

    def _seconds_left(self) -> float:
        return 0.0 if self._engine.errored else max(0.0, self._deadline - time.monotonic())

    def _shutdown(self, timeout: float | None = None) -> None:
        """On a signal vLLM calls this in another thread. From then on its engine would refuse a reply's next step."""
        if timeout is not None and self._watching and threading.current_thread() is not self._thread:
            self._deadline, self.closing = time.monotonic() + timeout, True
            asyncio.run_coroutine_threadsafe(asyncio.wait([self._watching]), self._loop).result()
            timeout = self._seconds_left()
        self._hold.close()
        self._stock_shutdown(timeout)
