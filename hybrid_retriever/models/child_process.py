"""Runs a call in a new Python process, whose imports and memory go when it ends.

`multiprocessing` would import the program's main module again, and is refused to daemons.
"""

import json
import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from hybrid_retriever.errors import ModelError
from hybrid_retriever.forks import hold_during_forks
from hybrid_retriever.parallel import limit_libraries

log = logging.getLogger(__name__)

LOG_PREFIX = "hybrid-retriever says "  # tells the package's messages from whatever else is printed
PROGRAM = f"""\
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from {__name__} import child_main
child_main()
"""

_starting = threading.Lock()
hold_during_forks(_starting)  # a fork that inherited the child's pipes would keep them open


def can_start_child() -> bool:
    """Not in a frozen program, or one that embeds Python: its executable is not Python."""
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    return is_python and not getattr(sys, "frozen", False)


def call_in_child(function: Callable[[], object], **environment: str) -> None:
    """Its messages are logged here, and its `ModelError` is raised here."""
    with _starting:
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | environment,
        )
    assert child.stdin and child.stdout
    last_line = ""
    with child:
        try:
            child.stdin.write(pickle.dumps(sys.path) + pickle.dumps(function))
            child.stdin.close()
            for line in child.stdout:
                last_line = line.decode(errors="replace").strip()
                _relay(last_line)
        except BaseException:
            child.kill()
            raise
    if child.returncode < 0:
        raise ChildProcessError(f"its process was ended by signal {-child.returncode}")
    if child.returncode:
        raise ChildProcessError(last_line)


def child_main() -> None:
    limit_libraries()
    package = logging.getLogger("hybrid_retriever")
    package.addHandler(_LogToParent())
    package.setLevel(logging.DEBUG)
    try:
        pickle.load(sys.stdin.buffer)()
    except ModelError as error:
        log.error("%s", error)


def _relay(line: str) -> None:
    """Log a line of the child's output. An error is raised instead."""
    _, prefix, record = line.partition(LOG_PREFIX)
    level, message = json.loads(record) if prefix else (logging.DEBUG, line)
    if level == logging.ERROR:
        raise ModelError(message)
    log.log(level, "%s", message)


class _LogToParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(LOG_PREFIX + json.dumps([record.levelno, self.format(record)]), flush=True)
