"""The Ray actor that owns a shard's folder, and where Ray is asked to place it."""

import math
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
from filelock import FileLock, Timeout

from hybrid_retriever.cluster.layout import Layout
from hybrid_retriever.cluster.shard import Shard, reserved
from hybrid_retriever.errors import HybridRetrieverError, StorageError
from hybrid_retriever.text.analyzers import AnalyzerLike

READERS = 8  # threads of a shard; its one writer is beside them, so it holds up no search


class OwnedElsewhere(StorageError):
    """Worth waiting out: the last owner may be just about to exit."""


class Owner:
    def __init__(self, folder: Path, analyzer: AnalyzerLike | None, cores: int) -> None:
        if not reserved("CPU"):
            os.environ["OMP_NUM_THREADS"] = str(cores)  # Ray has set it to 1
        if not reserved("GPU"):
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the node's GPUs are not this shard's
        self._folder, self._analyzer = folder, analyzer
        self._shard: Shard | None = None
        self._opening = threading.Lock()
        # Ray's names give one owner within a Ray cluster; the lock keeps out a second cluster.
        self._ownership = FileLock(folder.with_suffix(".lock"), timeout=0, thread_local=False)

    def read(self, method: str, *arguments: Any, **options: Any) -> Any:
        """The package's errors are returned, so that they reach the user as they were raised."""
        try:
            return getattr(self._shard or self._open(), method)(*arguments, **options)
        except HybridRetrieverError as error:
            return error

    @ray.method(concurrency_group="writer")  # type: ignore[untyped-decorator]
    def write(self, method: str, *arguments: Any, **options: Any) -> Any:
        try:
            answer = self.read(method, *arguments, **options)
        finally:
            failure = self.read("publish")
        return failure or answer  # a write that searches cannot see is not acknowledged

    def _open(self) -> Shard:
        with self._opening:
            if not self._folder.is_dir():
                raise StorageError(
                    f"{self._folder} is missing on the node that runs its shard; "
                    "mount the cluster's folder at the same path on every node, or restore it"
                )
            try:
                self._ownership.acquire()
            except Timeout:
                raise OwnedElsewhere(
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
OwnerActor: Any = ray.remote(**_OPTIONS)(Owner)


def placement(layout: Layout, chosen: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    """Ray's options for each actor, and how many cores it uses if it reserves none.

    Reserved CPUs would starve the Ray Dataset that feeds an ingest. Memory is reserved, as Ray
    spreads only actors that ask for something.
    """
    options: dict[str, Any] = {"num_cpus": 0, "memory": 256 << 20, "scheduling_strategy": "SPREAD"}
    gpus = int(ray.available_resources().get("GPU", 0))
    if gpus and layout.recipe.model and not layout.recipe.custom_model:
        # An actor cannot straddle two GPUs, and Ray counts in ten-thousandths.
        options["num_gpus"] = 10_000 // math.ceil(layout.shards / gpus) / 10_000
    cores = math.ceil(ray.cluster_resources().get("CPU", 1) / layout.shards)
    return {**options, **chosen}, cores
