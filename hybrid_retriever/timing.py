"""Times the stages of a search, for a caller that asks. Others pay one look-up a stage."""

import functools
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

# Set it to a dict, and the calls in that context add their seconds to it, by stage.
stage_seconds: ContextVar[dict[str, float] | None] = ContextVar("stage_seconds", default=None)


def stage(name: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def timed(*arguments: P.args, **options: P.kwargs) -> R:
            if (seconds := stage_seconds.get()) is None:
                return function(*arguments, **options)
            started = time.perf_counter()
            try:
                return function(*arguments, **options)
            finally:
                seconds[name] = seconds.get(name, 0) + time.perf_counter() - started

        return timed

    return decorate
