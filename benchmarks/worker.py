"""A fresh process with an open index. It imports nothing that a user's would not."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil

_retriever: Any = None


@contextmanager
def started(index: Path, cores: int | None = None) -> Iterator[Callable[..., Any]]:
    """Gives a function that runs this module's others there, pinned to that many cores."""
    with ProcessPoolExecutor(1, get_context("spawn"), _open, (index, cores)) as process:
        yield lambda *call: process.submit(*call).result()


def search_many(queries: list[str]) -> None:
    _retriever.search_many(queries)


def threads(queries: list[str]) -> None:
    from hybrid_retriever.parallel import cores

    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(_retriever.search, queries))


def private_bytes(queries: list[str]) -> int:
    """Resident memory that no file backs, after these searches."""
    for query in queries:
        _retriever.search(query)
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)


def _open(index: Path, cores: int | None) -> None:
    global _retriever
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    from hybrid_retriever import HybridRetriever  # after pinning: libraries size their pools once

    _retriever = HybridRetriever(index, create=False)
