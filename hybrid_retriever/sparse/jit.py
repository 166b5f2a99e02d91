"""How the kernels are compiled."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import event

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compile without the GIL, and with bounds checks: a damaged file must raise, not crash."""
    return unchecked_kernel(function, boundscheck=True)


def unchecked_kernel(function: F, **options: Any) -> F:
    """For a hot loop that keeps its own indexes in range, whatever the data."""
    options |= {"nogil": True, "error_model": "numpy"}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # neither the package's folder nor the home is writable
        return cast(F, numba.njit(**options)(function))


class _Notice(event.Listener):  # type: ignore[misc]
    """Says why the first run is slow. A kernel that loads from the cache raises no event."""

    is_given = False

    def on_start(self, compiling: Any) -> None:
        if not self.is_given and compiling.data["dispatcher"].__module__.startswith(__package__):
            self.is_given = True
            log.info("Compiling the keyword search for this processor (once)")

    def on_end(self, compiling: Any) -> None:
        pass


event.register("numba:compile", _Notice())
