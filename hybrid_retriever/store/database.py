"""SQLite connections that are safe across threads, forks and read-only folders."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from urllib.parse import quote

from hybrid_retriever.errors import StorageError
from hybrid_retriever.forks import at_fork

CLOCK_TICK = 2  # seconds; on some file systems, changes this close together get the same time
NO_ROOM = ("SQLITE_IOERR_SHM", "SQLITE_CANTOPEN", "SQLITE_FULL")


class Connection:
    """One connection, opened on demand and lent to one thread at a time. Uses do not nest.

    It follows its path: if the file is replaced, the next use opens the new one.
    """

    def __init__(self, path: Path | None, timeout: float) -> None:
        self.inode = 0  # of the file at the last use
        self._path = path
        self._timeout = timeout
        self._lock = threading.RLock()
        self._open: sqlite3.Connection | None = None
        self._frozen_at: object = None
        self._is_for_one_use = False
        with _forking:
            _connections[self] = None

    def __enter__(self) -> sqlite3.Connection:
        self._lock.acquire()
        try:
            if self._path:
                self._follow(self._path)
            self._open = self._open or self._connect()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self._open

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self._open and self._open.in_transaction:
                self._open.rollback()
            if self._is_for_one_use:
                self._is_for_one_use = False
                self.close()
        finally:
            self._lock.release()
        # SQLite's message about a damaged schema quotes it, and then may not decode.
        if isinstance(error, sqlite3.Error | OSError | UnicodeDecodeError):
            cause = getattr(error, "strerror", None) or error
            raise StorageError(f"cannot use {self._path or 'the index'}: {cause}") from error

    @contextmanager
    def transaction(self, mode: str = "") -> Iterator[sqlite3.Connection]:
        with self as connection:
            connection.execute(f"BEGIN {mode}")
            yield connection
            connection.commit()

    def close(self) -> None:
        with self._lock:
            opened, self._open, self._frozen_at = self._open, None, None
            if opened:
                opened.close()

    __del__ = close

    def _follow(self, path: Path) -> None:
        inode = os.stat(path).st_ino
        if inode != self.inode or (self._frozen_at and self._frozen_at != _last_change(path)):
            self.close()
        self.inode = inode

    def _connect(self) -> sqlite3.Connection:
        if (path := self._path) is None:
            return self._connect_to(":memory:")
        if is_writable(path):
            return self._connect_writable(path)
        while _beside(path, "-journal").exists() or _is_shared(path):
            try:
                return self._connect_to(file_uri(path, "mode=ro"))
            except sqlite3.OperationalError:
                if _beside(path, "-journal").exists() or _is_shared(path):
                    raise  # otherwise a writer has just left, and took its files along
        # SQLite cannot make its shared memory here, so it is told that nothing will change, and
        # `_follow` sees to the rest. "immutable" would miss the commits that are still in a log.
        self._frozen_at = _last_change(path)
        if _beside(path, "-wal").exists():
            return self._connect_to(file_uri(path, "mode=ro&vfs=unix-none"), alone=True)
        return self._connect_to(file_uri(path, "immutable=1"))

    def _connect_writable(self, path: Path) -> sqlite3.Connection:
        """A full disk has no room for shared memory, or even for the log. Reading needs neither."""
        try:
            return self._connect_to(file_uri(path, "mode=rw"))
        except sqlite3.OperationalError as error:
            if not getattr(error, "sqlite_errorname", "").startswith(NO_ROOM):
                raise
        self._is_for_one_use = True
        if _beside(path, "-wal").exists() or _beside(path, "-journal").exists():
            return self._connect_to(file_uri(path, "mode=rw"), alone=True)
        return self._connect_to(file_uri(path, "immutable=1"))

    def _connect_to(self, uri: str, alone: bool = False) -> sqlite3.Connection:
        connection = sqlite3.connect(
            uri, timeout=self._timeout, isolation_level=None, check_same_thread=False, uri=True
        )
        try:
            if alone:  # keeps the log's index in this process
                connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA fullfsync = ON")  # on macOS, past the drive's cache
            connection.execute("PRAGMA journal_size_limit = 16000000")
        except BaseException:
            connection.close()
            raise
        return connection


def file_uri(path: PurePath, options: str) -> str:
    """SQLite takes no host in a URI, so the server of a Windows share is part of the path."""
    return f"file:///{quote(os.fsencode(path.as_posix().removeprefix('/')), '/:')}?{options}"


def is_writable(path: Path) -> bool:
    return os.access(path.parent, os.W_OK) and (os.access(path, os.W_OK) or not path.exists())


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def _is_shared(path: Path) -> bool:
    """Whether a writer may be at work. Its shared memory is then there to read."""
    return _beside(path, "-wal").exists() and _beside(path, "-shm").exists()


def _last_change(path: Path) -> object:
    """Compares equal only if nobody wrote in between. A writer first makes a file in the folder."""
    latest = max(os.stat(path).st_mtime, os.stat(os.path.dirname(path)).st_mtime)
    return [latest] if abs(time.time() - latest) > CLOCK_TICK else object()


_connections: "weakref.WeakKeyDictionary[Connection, None]" = weakref.WeakKeyDictionary()
_paused: list[Connection] = []
_forking = threading.Lock()


def _pause() -> None:
    """A child must not inherit an open file: SQLite would count on locks it does not hold."""
    _forking.acquire()
    for connection in list(_connections):  # oldest first, the order in which a thread may hold two
        connection._lock.acquire()
        _paused.append(connection)
        if connection._path:
            connection.close()


def _resume() -> None:
    while _paused:
        _paused.pop()._lock.release()
    _forking.release()


at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume)
