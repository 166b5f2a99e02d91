"""Threads, and what they share, in forms that survive a fork."""

import contextvars
import functools
import math
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")


_last_caller = threading.get_ident()  # the thread that last called `run_in_background`

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Python 3.11's has one lock for all instances, which a fork can leave held for ever."""

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return instance.__dict__.setdefault(self.attrname, self.func(instance))


class ThreadLock:
    """One for each process: a child would inherit a lock, but not the thread that holds it."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}

    def __call__(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())


def cores() -> int:
    """The cores this process may use; OMP_NUM_THREADS lowers it, as it does for torch."""
    usable = min(_visible_cores(), cpu_quota())
    allowed = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(usable, int(allowed)) if allowed.isdigit() else usable)


def limit_libraries() -> None:
    """Hold the thread pools of libraries that are yet to load to the quota, unless they are set."""
    if cpu_quota() < _visible_cores():
        for name in ("OMP_NUM_THREADS", "RAYON_NUM_THREADS"):  # BLAS, FAISS and torch; tokenizers
            os.environ.setdefault(name, str(cores()))


@functools.cache
def cpu_quota(root: str = "/") -> int:
    """The cores' worth of time that this process's control groups allow it, rounded up.

    joblib's `cpu_count` takes 0.1 s to import, and misses the limit of a nested group.
    """
    quota, mount = sys.maxsize, Path(root, "sys/fs/cgroup")
    with suppress(OSError, ValueError):
        for line in Path(root, "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            top = mount / "cpu" if controllers else mount  # version 1, or 2
            group = PurePosixPath(path.lstrip("/"))
            # A container may see its own group at the top, whatever the host calls it.
            quota = min(quota, *(_quota_in(top / each) for each in (group, *group.parents)))
    return quota


def _quota_in(group: Path) -> int:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no such file, or "max"
            allowed, period = map(int, " ".join((group / f).read_text() for f in files).split())
            if allowed > 0:
                return math.ceil(allowed / period)
    return sys.maxsize


def _visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`function` over `items`, in order. Its threads end with the call."""
    workers = min(cores(), len(items)) if len(items) > 1 else 1
    if workers == 1:
        return [function(item) for item in items]
    # Short runs keep the hand-over cheap, and Ctrl-C quick: runs not yet begun are cancelled.
    # They shrink towards the end, so that no thread waits long for another's last.
    edges = [0]
    while left := len(items) - edges[-1]:
        edges.append(edges[-1] + min(16, -(-left // (4 * workers))))
    with ThreadPoolExecutor(workers) as pool:
        runs = pool.map(
            lambda first, end: [function(item) for item in items[first:end]], edges, edges[1:]
        )
        return [result for results in runs for result in results]


def call_with_timeout(task: Callable[[], R], seconds: float) -> R:
    """After `TimeoutError` the task goes on, in a thread that does not delay the program's end."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return future.result(seconds)


def run_in_background(task: Callable[[], R]) -> Callable[[], R]:
    """Offer a short task to a spare thread. The function returned gives its result.

    If no thread has begun it by then, the caller does it, and so never waits for a busy pool.
    """
    global _last_caller
    once = functools.cache(task)
    last, _last_caller = _last_caller, threading.get_ident()
    # Where threads take turns, they keep the cores busy, and a hand-over would only cost time.
    if last != _last_caller or cores() == 1:
        return once
    try:
        offered = _spare_threads(os.getpid()).submit(contextvars.copy_context().run, task)
    except RuntimeError:  # the main thread has ended, and pools take no more work
        return once
    return lambda: once() if offered.cancel() else offered.result()


@functools.cache
def _spare_threads(process: int) -> ThreadPoolExecutor:
    """They stay, as starting one would cost what it saves. A forked child gets its own."""
    return ThreadPoolExecutor(cores() - 1, "hybrid-retriever")


async def in_thread(function: Callable[P, R], *arguments: P.args, **options: P.kwargs) -> R:
    import asyncio  # slow to import, and whoever awaits this has it already

    return await asyncio.to_thread(function, *arguments, **options)
