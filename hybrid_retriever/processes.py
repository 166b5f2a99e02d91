"""Runs calls in new Python processes, whose imports and memory go when they end.

`multiprocessing` would import the program's main module again. Its pools, and loky's, are refused
to daemons, and lose all their tasks when one worker crashes.
"""

import gc
import logging
import os
import pickle
import queue
import subprocess
import sys
import threading
from base64 import b64decode, b64encode
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from hybrid_retriever.errors import HybridRetrieverError
from hybrid_retriever.forks import hold_during_forks
from hybrid_retriever.parallel import cores, limit_libraries

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")
Task = Callable[[], Any]

REPLY_PREFIX = b"hybrid-retriever says "  # tells the child's replies from whatever else it prints
# Ctrl-C goes to a terminal's children too, but it is the parent that decides whether to stop.
PROGRAM = f"""\
import os, pickle, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
pipe = open(os.dup(0), "rb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a library that asks for input gets none
sys.path[:] = pickle.load(pipe)
from {__name__} import child_main
child_main(pipe)
"""
START_SECONDS = 0.25  # about what a worker costs to start
MOST_WORKERS = 8  # more would only wait for the one thread that takes their results
MOST_WAITING_BYTES = 32 << 20  # of results that have not been taken

_starting = threading.Lock()
hold_during_forks(_starting)  # a fork that inherited the child's pipes would keep them open


class ChildCrashed(ChildProcessError):
    """The child ended in the middle of a call."""


def can_start_child() -> bool:
    """Not in a frozen program, or one that embeds Python: its executable is not Python."""
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    return is_python and not getattr(sys, "frozen", False)


class ChildProcess:
    """It takes one call at a time, and ends with its parent, even if that is killed."""

    def __init__(self, **environment: str) -> None:
        with _starting:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", PROGRAM],
                bufsize=1 << 16,  # each read waits for the GIL, so they had better be few
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | environment,
            )
        self._input, self._output = cast(Any, (self._process.stdin, self._process.stdout))
        pickle.dump(sys.path, self._input)
        self.reply_bytes = 0  # of the last call

    def call(self, function: Callable[[], R]) -> R:
        """Its messages are logged here, and the package's own errors are raised here."""
        request, last_line = pickle.dumps(function), ""
        with suppress(OSError):  # it has ended, and its output says why
            pickle.dump(request, self._input)
            self._input.flush()
        for line in self._output:
            if REPLY_PREFIX not in line or not line.endswith(b"\n"):
                log.debug("%s", last_line := line.decode(errors="replace").strip())
                continue
            kind, content = pickle.loads(b64decode(line.partition(REPLY_PREFIX)[2]))
            if kind == "result":
                self.reply_bytes = len(line)
                return cast(R, content)
            if kind == "error":
                raise content
            log.log(kind, "%s", content)
        if (status := self._process.wait()) < 0:
            raise ChildCrashed(f"its process was ended by signal {-status}")
        raise ChildCrashed(f"its process ended with status {status} {last_line:.200}".strip())

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def kill(self) -> None:
        """From any thread."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        with suppress(OSError), self._process:  # which closes its pipes
            self.kill()


def call_in_child(function: Callable[[], R], **environment: str) -> R:
    with closing(ChildProcess(**environment)) as child:
        return child.call(function)


def child_main(pipe: IO[bytes]) -> None:
    limit_libraries()
    package = logging.getLogger("hybrid_retriever")
    package.addHandler(_LogToParent())
    package.setLevel(logging.DEBUG)
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=[pipe, requests], daemon=True).start()
    while True:
        try:
            _reply("result", pickle.loads(requests.get())())
        except HybridRetrieverError as error:
            _reply("error", error)
        except Exception as error:  # the parent need not import its class
            _reply("error", ChildProcessError(f"{type(error).__name__}: {error}"))


def _receive(pipe: IO[bytes], requests: queue.SimpleQueue[bytes]) -> None:
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:  # the parent has gone
        os._exit(0)


def _reply(kind: str | int, content: object) -> None:
    with open(sys.stdout.fileno(), "wb", closefd=False) as pipe:  # a raw write may stop halfway
        pipe.write(REPLY_PREFIX + b64encode(pickle.dumps((kind, content))) + b"\n")


class _LogToParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _reply(record.levelno, self.format(record))


class WorkerPool:
    """Does tasks in child processes, ahead of the one thread that needs their results.

    That thread itself does any task that no worker has begun, or could do. So it never waits for a
    worker to start, and a short job starts none: one more comes for each `START_SECONDS` in which
    tasks have waited.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._ahead: dict[Task, None] = {}  # queues, with the next task last
        self._due: dict[Task, None] = {}
        self._running: set[Task] = set()
        self._done: dict[Task, tuple[Any, int]] = {}  # a result, and its size in bytes
        self._waiting_bytes = 0
        self._threads: list[threading.Thread] = []
        self._children: list[ChildProcess] = []
        self._closed = threading.Event()
        self._size = min(cores(), MOST_WORKERS) if cores() > 1 and can_start_child() else 0

    def add(self, tasks: Sequence[Task], are_due: bool = False) -> None:
        """Workers take them in order. Those that are due come last, as the caller does them too."""
        with self._changed:
            (self._due if are_due else self._ahead).update(dict.fromkeys(reversed(tasks)))
            self._changed.notify_all()
        for number in range(len(self._threads), min(self._size, len(tasks) - 1)):
            self._threads.append(threading.Thread(target=self._work, args=[number], daemon=True))
            self._threads[-1].start()

    def result(self, task: Callable[[], R], here: Callable[[], R] | None = None) -> R:
        """`here` stands for `task` in this process. Raises `ChildCrashed` if its worker did."""
        with self._changed:
            self._ahead.pop(task, None)
            self._due.pop(task, None)
            self._changed.wait_for(lambda: task not in self._running)
            result, size = self._done.pop(task, (task, 0))
            self._waiting_bytes -= size
            self._changed.notify_all()
        if isinstance(result, ChildCrashed):
            raise result
        return (here or task)() if result is task else cast(R, result)

    def map(
        self, function: Callable[[T], R], here: Callable[[T], R], items: Sequence[T]
    ) -> list[R]:
        """`function` in the workers from the first item on, and `here` from the last one back."""
        self.add(tasks := [partial(function, item) for item in items], are_due=True)
        results = []
        for task, item in zip(reversed(tasks), reversed(items), strict=True):
            try:
                results.append(self.result(task, partial(here, item)))
            except ChildCrashed:
                results.append(here(item))
        return results[::-1]

    def close(self) -> None:
        """Its threads are not waited for: the garbage collector may call this, in any thread."""
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
            for child in self._children:
                child.kill()

    def _work(self, number: int) -> None:
        for _ in range(number + 1):
            self._wait_for_task()
            self._closed.wait(START_SECONDS)
        with suppress(OSError):  # no child can start
            while child := self._start_child():
                with closing(child):
                    # Readers make many objects, and little garbage. A first call also keeps a
                    # failure to start from being blamed on a task.
                    child.call(partial(gc.set_threshold, 50_000))
                    while task := self._next_task(child):
                        self._do(task, child)

    def _wait_for_task(self) -> dict[Task, None]:
        """The queue that has the next task, or an empty one once the pool is closed."""
        with self._changed:
            while not self._closed.is_set():
                has_room = self._waiting_bytes < MOST_WAITING_BYTES
                if tasks := (self._ahead if has_room and self._ahead else self._due):
                    return tasks
                self._changed.wait()
        return {}

    def _start_child(self) -> ChildProcess | None:
        with self._changed:
            if not self._wait_for_task():
                return None
            self._children.append(ChildProcess())
            return self._children[-1]

    def _next_task(self, child: ChildProcess) -> Task | None:
        with self._changed:
            if not (tasks := self._wait_for_task()) or child.has_ended():
                return None
            self._running.add(task := tasks.popitem()[0])
            return task

    def _do(self, task: Task, child: ChildProcess) -> None:
        result: Any = task  # which leaves it to the thread that needs it
        size = 0
        try:
            result, size = child.call(task), child.reply_bytes
        except ChildCrashed as crash:
            result = crash
        except Exception:  # such as an object that cannot be pickled
            log.debug("A worker could not do its task", exc_info=True)
        with self._changed:
            self._running.remove(task)
            self._done[task] = result, size
            self._waiting_bytes += size
            self._changed.notify_all()
