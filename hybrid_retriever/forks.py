"""Keeps a forked child from waiting for ever for a thread that only its parent has."""

import _imp
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

# A fork runs the newest hook first. filelock's must be older than ours, or it would block an
# import that ours waits for.
import filelock  # noqa: F401

IMPORT_WAIT_SECONDS = 60  # in case the import is itself waiting for the thread that forks

_inherited_modules: set[str] = set()  # those that were loaded when this process was forked


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there is one. These hooks run before the wait for imports."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def hold_during_forks(lock: Any) -> None:
    """Make a fork wait for `lock`, so that a child inherits neither it nor half-done work."""
    at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def _wait_for_imports() -> None:
    """A child would wait for ever for a module that another thread was importing.

    Returns with the interpreter's import lock, without which no import begins.
    """
    deadline = time.monotonic() + IMPORT_WAIT_SECONDS
    _imp.acquire_lock()
    while _is_importing_elsewhere() and time.monotonic() < deadline:
        _imp.release_lock()
        time.sleep(0.005)
        _imp.acquire_lock()


def _is_importing_elsewhere() -> bool:
    """Whether another thread is in an import that a call of this package has led to."""
    for thread, top in sys._current_frames().items():
        callers = " ".join(str(f.f_globals.get("__name__")) for f, _ in traceback.walk_stack(top))
        if thread != threading.get_ident() and __package__ in callers.partition("importlib.")[2]:
            return True
    return False


def limit_inherited_torch() -> None:
    """In a forked child, torch would wait for ever for the OpenMP threads of its parent."""
    if "torch" in _inherited_modules:
        sys.modules["torch"].set_num_threads(1)


at_fork(
    before=_wait_for_imports, after_in_parent=_imp.release_lock, after_in_child=_imp.release_lock
)
at_fork(after_in_child=lambda: _inherited_modules.update(sys.modules))
