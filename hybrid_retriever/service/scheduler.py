"""Shares the queue and the threads among callers, so that none can hold up the others."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from starlette.exceptions import HTTPException
from starlette.types import Receive

MOST_REQUESTS = 256  # running or queued
COSTLY_SECONDS = 0.05  # of CPU, for one request
MEMORY_SECONDS = 10  # for which a costly request, or another caller's, is remembered


class Scheduler:
    """It runs `threads` requests at once, and one more for a caller who has none running."""

    def __init__(self, threads: int) -> None:
        self.open: Counter[str] = Counter()
        self._threads = threads
        self._running: Counter[str] = Counter()
        self._queues: dict[str, deque[asyncio.Future[None]]] = {}  # in the order of their turns
        self._costly_until: dict[str, float] = {}
        self._last_caller: str | None = None
        self._shared_until = 0.0

    @contextmanager
    def place(self, caller: str, is_only_caller: bool) -> Iterator[None]:
        """A place in the queue. A caller gets none if it holds as many as are still free."""
        if MOST_REQUESTS - self.open.total() <= (0 if is_only_caller else self.open[caller]):
            raise HTTPException(503, "too many requests are waiting", {"Retry-After": "1"})
        if self._last_caller not in (None, caller):
            self._shared_until = time.monotonic() + MEMORY_SECONDS
        self._last_caller = caller
        self.open[caller] += 1
        try:
            yield
        finally:
            self.open -= Counter([caller])

    @asynccontextmanager
    async def turn(self, caller: str, disconnect: Receive) -> AsyncIterator[None]:
        """Wait for a thread, unless the client leaves first."""
        ready: asyncio.Future[None] = asyncio.Future()
        self._queues.setdefault(caller, deque()).append(ready)
        self._start_waiting()
        try:
            if not ready.done():
                left: asyncio.Future[Any] = asyncio.ensure_future(disconnect())
                await asyncio.wait([ready, left], return_when=asyncio.FIRST_COMPLETED)
                if not left.cancel():
                    raise HTTPException(499, "the client has left")
            started = time.process_time()
            yield
            if (time.process_time() - started) / self._running.total() > COSTLY_SECONDS:
                self._costly_until[caller] = time.monotonic() + MEMORY_SECONDS
        finally:
            if ready.done():
                self._running -= Counter([caller])
            else:
                self._queues[caller].remove(ready)
            self._start_waiting()

    def _start_waiting(self) -> None:
        while callers := list(filter(self._may_start, self._queues)):
            # Those with none running take turns. After them comes whoever asks for least.
            caller = min(callers, key=lambda each: self._running[each] and self.open[each])
            queue = self._queues.pop(caller)
            queue.popleft().set_result(None)
            self._running[caller] += 1
            if queue:
                self._queues[caller] = queue

    def _may_start(self, caller: str) -> bool:
        if not self._queues[caller]:
            return False
        if not (own := self._running[caller]):
            return self._running.total() <= self._threads
        # Costly requests mostly hold the GIL, so each one more slows everybody.
        is_limited = time.monotonic() < min(self._shared_until, self._costly_until.get(caller, 0))
        most = self._threads // 4 if is_limited else self._threads
        return own < most and self._running.total() < self._threads
