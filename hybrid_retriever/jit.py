"""How the kernels are compiled."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.core.caching import FunctionCache

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compile without the GIL, and with bounds checks."""
    return unchecked_kernel(function, boundscheck=True)


def unchecked_kernel(function: F, **options: Any) -> F:
    """For a hot loop that keeps its own indexes in range, whatever the data."""
    options |= {"nogil": True, "error_model": "numpy"}
    compiled = numba.njit(**options)(function)
    with suppress(RuntimeError):  # neither the package's folder nor the home is writable
        compiled._cache = _Cache(function)  # as `cache=True` does, with numba's own class
    return cast(F, compiled)


class _Cache(FunctionCache):  # type: ignore[misc]
    def save_overload(self, *compiled: Any) -> None:
        with suppress(OSError):  # a full disk must not fail a search
            super().save_overload(*compiled)


class _Notice(event.Listener):  # type: ignore[misc]
    """Says why the first run is slow. A kernel that loads from the cache raises no event."""

    is_given = False

    def on_start(self, compiling: Any) -> None:
        if not self.is_given and compiling.data["dispatcher"].__module__.startswith(__package__):
            self.is_given = True
            log.info("Compiling the search for this processor (once)")

    def on_end(self, compiling: Any) -> None:
        pass


event.register("numba:compile", _Notice())
