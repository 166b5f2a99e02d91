"""Threads for work that releases the GIL."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")


def cores() -> int:
    """The cores this process may use; OMP_NUM_THREADS lowers it, as it does for torch."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    allowed = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(usable or 1, int(allowed)) if allowed.isdigit() else usable or 1)


def map_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`function` over `items`, in order. No thread outlives the call, so forking stays safe."""
    workers = min(cores(), len(items)) if len(items) > 1 else 1
    if workers == 1:
        return [function(item) for item in items]
    # Short runs keep the hand-over cheap, and Ctrl-C quick: runs not yet begun are cancelled.
    run = min(16, -(-len(items) // (8 * workers)))
    with ThreadPoolExecutor(workers) as pool:
        runs = pool.map(
            lambda first: [function(item) for item in items[first : first + run]],
            range(0, len(items), run),
        )
        return [result for results in runs for result in results]


async def in_thread(function: Callable[P, R], *arguments: P.args, **options: P.kwargs) -> R:
    import asyncio  # slow to import, and whoever awaits this has it already

    return await asyncio.to_thread(function, *arguments, **options)
