"""`HybridRetriever` over a `ShardedBackend`."""

import os
from collections.abc import Mapping
from typing import Any, Unpack

from hybrid_retriever import limits
from hybrid_retriever.cluster.backend import ShardedBackend
from hybrid_retriever.options import TIMEOUT, IndexOptions, index_folder
from hybrid_retriever.reader import Reader
from hybrid_retriever.retriever import HybridRetriever
from hybrid_retriever.write.writing import Progress


class ClusterRetriever(HybridRetriever):
    """An index in `shards` parts, on the Ray cluster that the program is connected to.

    It ranks as a single index does. `path` is a folder that every node sees at that same path.
    `shards` is needed only to create it. A call waits `timeout` seconds for an unreachable shard.
    `actor_options` go to Ray for each shard, as in {"num_gpus": 0.5}. The other options are
    `HybridRetriever`'s.

    A write is all or nothing on each shard, not on all together. After a failure, run the same
    call again: `add` neither repeats nor embeds what is stored.
    """

    _backend: ShardedBackend

    def __init__(
        self,
        path: str | os.PathLike[str],
        shards: int | None = None,
        *,
        timeout: float = TIMEOUT,
        actor_options: Mapping[str, Any] | None = None,
        **options: Unpack[IndexOptions],
    ) -> None:
        folder, timeout = index_folder(path).resolve(), limits.number("timeout", timeout)
        Reader.__init__(self, ShardedBackend(folder, shards, timeout, actor_options or {}, options))

    def reshard(
        self, path: str | os.PathLike[str], shards: int, *, progress: Progress | None = None
    ) -> None:
        """Copy the cluster into a new folder, which opens only once whole. Nothing is embedded.

        Searches go on. A write meanwhile fails the copy, which might lack it.
        """
        self._backend.reshard(index_folder(path).resolve(), shards, progress)
