"""How the kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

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
