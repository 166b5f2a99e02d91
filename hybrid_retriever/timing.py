"""Lets a server time the stages of a search, and pause a long one. Others pay a look-up a stage."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

# Set it to a dict, and the calls in that context add their seconds to it, by stage.
stage_seconds: ContextVar[dict[str, float] | None] = ContextVar("stage_seconds", default=None)
# Set it to a function, and it is called before each stage and in long loops. It may block.
give_way: ContextVar[Callable[[], None] | None] = ContextVar("give_way", default=None)


def stage(name: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def timed(*arguments: P.args, **options: P.kwargs) -> R:
            if (seconds := stage_seconds.get()) is None:
                return function(*arguments, **options)
            if pause := give_way.get():
                pause()
            started = time.perf_counter()
            try:
                return function(*arguments, **options)
            finally:
                seconds[name] = seconds.get(name, 0) + time.perf_counter() - started

        return timed

    return decorate


def giving_way(items: Iterable[R]) -> Iterable[R]:
    """For a loop that may be long. Beside it, another thread waits each time it needs the GIL."""

    def pausing(pause: Callable[[], None]) -> Iterator[R]:
        for item in items:
            pause()
            yield item

    return pausing(pause) if (pause := give_way.get()) else items
