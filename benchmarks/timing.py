"""Times rivals in turns, so that a noisy moment costs them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")
Systems: TypeAlias = dict[str, Callable[[T], Any]]


class Timed(NamedTuple):
    """One system's seconds and result for each input."""

    seconds: list[float]
    results: list[Any]

    @property
    def median_ms(self) -> float:
        return 1000 * statistics.median(self.seconds)


def in_turns(
    systems: Mapping[str, Callable[[T], Any]],
    inputs: Sequence[T],
    *,
    warm_up: Sequence[T] = (),
    turn: int = 1,
) -> dict[str, Timed]:
    """Each system does `turn` inputs, then the next does the same ones.

    Give short calls long turns: a library's idle threads spin for a while, and would slow whoever
    came next.
    """
    timed = {name: Timed([], []) for name in systems}
    for run in systems.values():
        for each in warm_up:
            run(each)
    for first in range(0, len(inputs), turn):
        for name, run in systems.items():
            for each in inputs[first : first + turn]:
                start = time.perf_counter()
                result = run(each)
                timed[name].seconds.append(time.perf_counter() - start)
                timed[name].results.append(result)
    return timed
