"""The lock that admits one writer."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hybrid_retriever.errors import StorageError
from hybrid_retriever.parallel import ThreadLock
from hybrid_retriever.store.folder import os_errors

LOCK_NAME = "write.lock"


class WriteLock:
    """Admits one writer, of any thread or process. The system frees it if the holder dies."""

    def __init__(self, folder: Path | None, timeout: float, name: str = LOCK_NAME) -> None:
        self._name = name
        self._folder = folder
        self._timeout = timeout
        self._in_memory = ThreadLock()

    @contextmanager
    def held(self) -> Iterator[None]:
        with self.tried(self._timeout) as is_held:
            if not is_held:
                raise StorageError(
                    f"another writer has held {self._folder or 'the index'} for "
                    f"{self._timeout:g} s; try again, or raise timeout="
                )
            yield

    @contextmanager
    def tried(self, timeout: float) -> Iterator[bool]:
        with ExitStack() as stack:
            yield self._acquire(stack, timeout)

    def _acquire(self, stack: ExitStack, timeout: float) -> bool:
        if self._folder is None:
            lock = self._in_memory()
            if acquired := lock.acquire(timeout=timeout):
                stack.callback(lock.release)
            return acquired
        from filelock import FileLock, Timeout  # slow to import, and searches do without

        file = FileLock(self._folder / self._name)
        stack.callback(file.release)
        with os_errors(self._folder):
            try:
                file.acquire(timeout, poll_interval=0.005)
            except Timeout:
                return False
        return True
