"""The Ray actor that owns a shard's folder, and runs the functions that drivers send."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from filelock import FileLock, Timeout

from hybrid_retriever.cluster.shard import Shard, reserved
from hybrid_retriever.errors import HybridRetrieverError, StorageError
from hybrid_retriever.text.analyzers import AnalyzerLike

READERS = 8  # threads of a shard; its one writer is beside them, so it holds up no search


class ShardLocked(StorageError):
    """Another process holds the folder. Callers retry, as it may be about to exit."""


class ShardActor:
    def __init__(self, folder: Path, analyzer: AnalyzerLike | None, cores: int) -> None:
        if not reserved("CPU"):
            os.environ["OMP_NUM_THREADS"] = str(cores)  # Ray has set it to 1
        if not reserved("GPU"):
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the node's GPUs are not this shard's
        self._folder, self._analyzer = folder, analyzer
        self._shard: Shard | None = None
        self._opening = threading.Lock()
        # Ray's names give one owner within a Ray cluster; the lock keeps out a second cluster.
        self._folder_lock = FileLock(folder.with_suffix(".lock"), timeout=0, thread_local=False)

    def read(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """The package's errors are returned, so that they reach the user as they were raised."""
        try:
            return function(self._shard or self._open(), *arguments)
        except HybridRetrieverError as error:
            return error

    @ray.method(concurrency_group="writer")  # type: ignore[untyped-decorator]
    def write(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        try:
            answer = self.read(function, arguments)
        finally:
            failure = self.read(Shard.publish, ())
        return failure or answer  # a write that searches cannot see is not acknowledged

    def _open(self) -> Shard:
        with self._opening:
            if not self._folder.is_dir():
                raise StorageError(
                    f"{self._folder} is missing on the node that runs its shard; "
                    "mount the cluster's folder at the same path on every node, or restore it"
                )
            try:
                self._folder_lock.acquire()
            except Timeout:
                raise ShardLocked(
                    "its folder is in use by another Ray cluster or a lost node"
                ) from None
            except OSError as error:
                raise StorageError(f"cannot use {self._folder}: {error}") from error
            self._shard = self._shard or Shard(self._folder, self._analyzer)
            return self._shard


# Typed loosely, as Ray's annotations lack concurrency groups.
_OPTIONS: Any = {
    "max_restarts": -1,
    "max_concurrency": READERS,
    "concurrency_groups": {"writer": 1},
}
RemoteShard: Any = ray.remote(**_OPTIONS)(ShardActor)
