"""Threads, and what they share, in forms that survive a fork."""

import _imp
import contextvars
import functools
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import filelock  # noqa: F401  A fork runs the newest hook first, and its hook would block an import.

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

IMPORT_WAIT_SECONDS = 60  # in case the import is itself waiting for the thread that forks

_last_caller = threading.get_ident()  # the thread that last called `run_in_background`
_inherited_modules: set[str] = set()  # those that were loaded when this process was forked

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


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there is one. These hooks run before the wait for imports."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def hold_during_forks(lock: Any) -> None:
    """Make a fork wait for `lock`, so that a child inherits neither it nor half-done work."""
    at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def _wait_for_imports() -> None:
    """A child would wait for ever for a module that another thread was importing.

    Returns with the interpreter's import lock, without which no import begins.
    """
    deadline = time.monotonic() + IMPORT_WAIT_SECONDS
    _imp.acquire_lock()
    while _is_importing_elsewhere() and time.monotonic() < deadline:
        _imp.release_lock()
        time.sleep(0.005)
        _imp.acquire_lock()


def _is_importing_elsewhere() -> bool:
    """Whether another thread is in an import that a call of this package has led to."""
    for thread, top in sys._current_frames().items():
        callers = " ".join(str(f.f_globals.get("__name__")) for f, _ in traceback.walk_stack(top))
        if thread != threading.get_ident() and __package__ in callers.partition("importlib.")[2]:
            return True
    return False


def limit_inherited_torch() -> None:
    """In a forked child, torch would wait for ever for the OpenMP threads of its parent."""
    if "torch" in _inherited_modules:
        sys.modules["torch"].set_num_threads(1)


at_fork(
    before=_wait_for_imports, after_in_parent=_imp.release_lock, after_in_child=_imp.release_lock
)
at_fork(after_in_child=lambda: _inherited_modules.update(sys.modules))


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
