"""How the kernels are compiled, and where their machine code is kept."""

import functools
import hashlib
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock

from hybrid_retriever.cache import cache_folder
from hybrid_retriever.forks import hold_during_forks

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])
ANY_PROCESSOR = "generic"  # as a value of NUMBA_CPU_NAME


def kernel(function: F) -> F:
    """Compile without the GIL, and with bounds checks."""
    return unchecked_kernel(function, boundscheck=True)


def unchecked_kernel(function: F, **options: Any) -> F:
    """For a hot loop that keeps its own indexes in range, whatever the data."""
    options |= {"nogil": True, "error_model": "numpy"}
    compiled = numba.njit(**options)(function)
    compiled._cache = KernelCache(function)  # as `cache=True` does, with numba's own class
    return cast(F, compiled)


class KernelCache(NullCache):  # type: ignore[misc]
    """numba's own cache, and behind it what the command `prepare` has compiled.

    numba passes over a folder that it cannot write to, and over code for another kind of
    processor. A container has the one, and its image was often built on the other.
    """

    is_preparing = False  # in `prepare`: load and save only prepared code, for this target

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._own = NullCache()
        with suppress(RuntimeError):  # neither the package's folder nor the home is writable
            self._own = FunctionCache(function)

    def load_overload(self, signature: Any, context: Any) -> Any:
        if not self.is_preparing and (found := self._own.load_overload(signature, context)):
            return found
        context.refresh()
        own = context.codegen().magic_tuple()  # the system, the processor and its features
        for target in [own] if self.is_preparing else [own, (own[0], ANY_PROCESSOR, "")]:
            with suppress(Exception):  # unreadable or damaged: either way it is compiled again
                if stored := self._prepared(target).load((signature, target)):
                    return CompileResult._rebuild(context, *stored)
        _log_compiling_once()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if self.is_preparing:
            target = compiled.codegen.magic_tuple()
            _folder_for(target).mkdir(parents=True, exist_ok=True)
            self._prepared(target).save((signature, target), compiled._reduce())
        else:
            with suppress(OSError):  # a full disk must not fail a search
                self._own.save_overload(signature, compiled)

    def _prepared(self, target: tuple[str, ...]) -> Any:
        """Known by its source's content, as an image's layers change paths and times."""
        function = self._function
        name = f"{function.__module__}.{function.__name__}.{sys.implementation.cache_tag}"
        source = hashlib.sha256(Path(function.__code__.co_filename).read_bytes())
        return IndexDataCacheFile(str(_folder_for(target)), name, source.digest())


def _folder_for(target: tuple[str, ...]) -> Path:
    return cache_folder() / "kernels" / target[1]


@functools.cache
def _log_compiling_once() -> None:
    """Says why the first run is slow."""
    log.info("Compiling the search for this processor (once)")


hold_during_forks(global_compiler_lock)
