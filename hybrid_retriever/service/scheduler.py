"""Shares the queue and the threads among callers, so that none can hold up the others."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext

from starlette.exceptions import HTTPException

from hybrid_retriever.timing import give_way

MOST_REQUESTS = 256  # running or queued; a large one counts as several
LARGE_BYTES, MOST_UPLOADS = 65_536, 4  # of a body; and of such bodies from one caller at once
COSTLY_SECONDS = 0.05  # of CPU, for one request
STEP_SECONDS = 0.0005  # between a paused request's looks at the others
MEMORY_SECONDS = 10  # for which a costly request, or another caller's, is remembered


class Scheduler:
    """It runs `threads` requests at once, and one more for a caller who has none running."""

    def __init__(self, threads: int) -> None:
        self.open = self._places_taken = 0
        self._threads = threads
        self._places: Counter[str] = Counter()
        self._running: list[str] = []
        self._queues: dict[str, list[asyncio.Event]] = {}  # in the order of their turns
        self._last_start: dict[str, float] = {}
        self._costly_until: dict[str, float] = {}
        self._last_caller: str | None = None
        self._shared_until = 0.0
        self._uploads: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(MOST_UPLOADS)
        )
        self._writing: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    @contextmanager
    def place(self, caller: str, is_only_caller: bool, size: int = 1) -> Iterator[None]:
        """`size` places in the queue. A caller gets none if it holds as many as are still free."""
        if MOST_REQUESTS - self._places_taken <= (0 if is_only_caller else self._places[caller]):
            raise HTTPException(503, "too many requests are waiting", {"Retry-After": "1"})
        if self._last_caller not in (None, caller) or self._places_taken > self._places[caller]:
            self._shared_until = time.monotonic() + MEMORY_SECONDS
        self._last_caller = caller
        self.open += 1
        self._places_taken += size
        self._places[caller] += size
        try:
            yield
        finally:
            self.open -= 1
            self._places_taken -= size
            self._places[caller] -= size

    @asynccontextmanager
    async def turn(self, caller: str, wake: asyncio.Event) -> AsyncIterator[None]:
        """Wait for a thread. If another sets `wake` before then, the request is dropped."""
        (queue := self._queues.setdefault(caller, [])).append(wake)
        self._start_waiting()
        pause = 0.0
        try:
            await wake.wait()
            if wake in queue:
                raise HTTPException(499, "the client has left")
            started = time.process_time()
            give_way.set(self._giving_way(caller))
            yield
            pause = self._charge(caller, (time.process_time() - started) / len(self._running))
        finally:
            if wake in queue:
                queue.remove(wake)
                if not queue:
                    del self._queues[caller]
                self._start_waiting()
            elif pause:
                asyncio.get_running_loop().call_later(pause, self._release, caller)
            else:
                self._release(caller)

    def turn_to_upload(self, caller: str, size: int) -> AbstractAsyncContextManager[None]:
        """The event loop reads from every connection before it answers any."""
        return self._uploads[caller] if size > LARGE_BYTES and self._is_shared() else nullcontext()

    def turn_to_write(self, caller: str) -> AbstractAsyncContextManager[None]:
        """Writes have threads of their own, of which a caller gets one while others are active."""
        return self._writing[caller] if self._is_shared() else nullcontext()

    def _giving_way(self, caller: str) -> Callable[[], None]:
        """For a request's thread, which it stops for up to half of the time."""
        started = due = time.monotonic()

        def pause() -> None:
            nonlocal due
            if (now := time.monotonic()) > due:
                is_long, latest = now > started + COSTLY_SECONDS, now + COSTLY_SECONDS
                while self._must_give_way(caller, is_long) and time.monotonic() < latest:
                    time.sleep(STEP_SECONDS)
                due = 2 * time.monotonic() - now + STEP_SECONDS

        return pause

    def _must_give_way(self, caller: str, is_long: bool = False) -> bool:
        """Whether a lighter caller's request has just begun: one that costs or asks far less."""
        recently, is_costly = time.monotonic() - COSTLY_SECONDS, is_long or self._is_costly(caller)
        return any(
            is_costly or self._places[caller] > 2 * self._places[other]
            for other in set(self._running) - {caller}
            if self._last_start[other] > recently and not self._is_costly(other)
        )

    def _is_shared(self) -> bool:
        return time.monotonic() < self._shared_until

    def _is_costly(self, caller: str) -> bool:
        return time.monotonic() < self._costly_until.get(caller, 0)

    def _charge(self, caller: str, seconds: float) -> float:
        """Returns for how long the request's thread rests, to let a lighter caller finish.

        A call that holds the GIL, such as compiling a pattern, then delays that caller only once.
        """
        # The seconds are a share of the whole process's, so a victim could be taken for the cause.
        oldest = min(self._running, key=self._last_start.__getitem__)
        if seconds > COSTLY_SECONDS and caller == oldest:
            self._costly_until[caller] = time.monotonic() + MEMORY_SECONDS
        return min(seconds, COSTLY_SECONDS) if self._must_give_way(caller) else 0

    def _release(self, caller: str) -> None:
        self._running.remove(caller)
        self._start_waiting()

    def _start_waiting(self) -> None:
        while callers := list(filter(self._may_start, self._queues)):
            # Those with none running take turns. After them comes whoever asks for least.
            caller = min(callers, key=lambda each: each in self._running and self._places[each])
            queue = self._queues.pop(caller)
            queue.pop(0).set()
            self._last_start[caller] = time.monotonic()
            self._running.append(caller)
            if queue:
                self._queues[caller] = queue

    def _may_start(self, caller: str) -> bool:
        queue, own = self._queues[caller], self._running.count(caller)
        if queue[0].is_set():  # one that has left is about to remove itself
            return False
        if not own:
            return len(self._running) <= self._threads
        # Costly requests mostly hold the GIL, so each one more slows everybody.
        # A cost is known only afterwards, so no caller has all threads while others are active.
        shares = 4 if self._is_costly(caller) else 2
        most = self._threads // shares if self._is_shared() else self._threads
        return own < most and len(self._running) < self._threads
