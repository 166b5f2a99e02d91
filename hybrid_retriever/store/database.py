"""SQLite connections that are safe across threads, forks and read-only folders."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hybrid_retriever.errors import StorageError


class Connection:
    """One connection, opened on demand and lent to one thread at a time."""

    def __init__(self, path: Path | None, timeout: float) -> None:
        self._path = path
        self._timeout = timeout
        self._lock = threading.RLock()
        self._open: sqlite3.Connection | None = None
        self._is_frozen = False
        _connections.add(self)

    def __enter__(self) -> sqlite3.Connection:
        self._lock.acquire()
        try:
            self._open = self._open or self._connect()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self._open

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self._open and self._open.in_transaction:
                self._open.rollback()
            if self._is_frozen:
                self.close()
        finally:
            self._lock.release()
        if isinstance(error, sqlite3.Error):
            raise StorageError(f"cannot use {self._path or 'the index'}: {error}") from error

    @contextmanager
    def transaction(self, mode: str = "") -> Iterator[sqlite3.Connection]:
        with self as connection:
            connection.execute(f"BEGIN {mode}")
            yield connection
            connection.commit()

    def close(self) -> None:
        with self._lock:
            if self._open:
                self._open.close()
            self._open = None

    __del__ = close

    def _connect(self) -> sqlite3.Connection:
        uri = (
            self._path.as_uri() + self._read_only_options(self._path) if self._path else ":memory:"
        )
        connection = sqlite3.connect(
            uri, self._timeout, isolation_level=None, check_same_thread=False, uri=True
        )
        if "unix-none" in uri:  # keeps the log's index in this process
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA journal_size_limit = 16000000")
        return connection

    def _read_only_options(self, path: Path) -> str:
        self._is_frozen = False
        if is_writable(path):
            return ""
        log = path.with_name(path.name + "-wal")
        if log.exists() and path.with_name(path.name + "-shm").exists():
            return "?mode=ro"  # a writer may be at work; its shared memory is there to read
        # SQLite cannot make its shared memory here, so it is told that nothing will change. In
        # case something does, such a connection lasts for one use.
        self._is_frozen = True
        if log.exists():  # "immutable" would miss the commits in the log
            return "?mode=ro&vfs=unix-none"
        return "?immutable=1"


def is_writable(path: Path) -> bool:
    return os.access(path.parent, os.W_OK) and (os.access(path, os.W_OK) or not path.exists())


_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()
_paused: list[Connection] = []
_forking = threading.Lock()


def _pause() -> None:
    """A child must not inherit an open file: SQLite would count on locks it does not hold."""
    _forking.acquire()
    for connection in list(_connections):
        connection._lock.acquire()
        _paused.append(connection)
        if connection._path:
            connection.close()


def _resume() -> None:
    while _paused:
        _paused.pop()._lock.release()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume)
