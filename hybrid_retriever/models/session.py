"""Runs a compiled graph on ONNX Runtime, one text a call.

Quantised activations are scaled per call. With one text in it, a result depends on that text
alone, and no time goes on padding. Many texts use the cores through threads instead.
"""

import ctypes
import os
import re
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.forks import at_fork
from hybrid_retriever.parallel import cores, map_threads

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, as the runtime loads

import onnxruntime

onnxruntime.disable_telemetry_events()  # Windows ignores the variable

Input = str | tuple[str, str]
MOST_THREADS_PER_TEXT = 4  # a query's matrices are too small to keep more busy
CALLS_AFTER_OVERLAP = (
    32  # on one thread each; a busy server's calls often miss each other by chance
)
SLOWER_FUSIONS = ["SkipLayerNormFusion"]  # several times the cost of its two parts
# torch and ONNX Runtime have no error class for these.
NO_RESOURCES = re.compile(
    r"allocat|bad_alloc|out of memory|not enough memory|no space", re.IGNORECASE
)


def is_out_of_resources(error: BaseException) -> bool:
    """Whether memory, disk or the like ran out, which says nothing about the model."""
    if isinstance(error, MemoryError | OSError) or NO_RESOURCES.search(str(error)):
        return True
    cause = error.__cause__ or error.__context__
    return cause is not None and is_out_of_resources(cause)


def open_session(graph: bytes | str, threads: int = 1, save_to: str = "") -> Any:
    """A session on a serialised graph or its file. `save_to` keeps the optimised graph."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures arrive as exceptions
    options.enable_mem_pattern = False  # plans are per input length, and lengths rarely repeat
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = save_to
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(
        graph, options, providers=["CPUExecutionProvider"], disabled_optimizers=SLOWER_FUSIONS
    )


def feed(tokenizer: Any, text: Input) -> dict[str, Array]:
    """The graph's input: token ids in the first row, token types in the second."""
    encoding = tokenizer.encode(text) if isinstance(text, str) else tokenizer.encode(*text)
    return {"tokens": np.array([encoding.ids, encoding.type_ids], np.int64)}


class Runner:
    """A graph and its tokenizer: texts in, one row of outputs for each."""

    def __init__(self, graph: bytes | str, tokenizer: Any) -> None:
        self._graph = graph
        self._tokenizer = tokenizer
        self._single_threaded = open_session(graph)
        self._threaded: Any = None
        self._threaded_lock = threading.Lock()
        self._callers: list[None] = []
        self._lone_calls = 0
        self._is_forked = False
        _runners.add(self)

    def __call__(self, texts: Sequence[Input]) -> Array:
        self._callers.append(None)
        try:
            session = self._single_threaded = self._single_threaded or open_session(self._graph)
            if len(texts) == 1 and self._is_alone():
                with self._threaded_lock:
                    self._threaded = self._threaded or self._open_threaded()
                    return self._run(self._threaded, texts[0])
            return np.concatenate(map_threads(lambda text: self._run(session, text), texts))
        finally:
            self._callers.pop()

    def after_fork(self) -> None:
        """A child has lost the sessions' threads, and any that held a session's locks."""
        self._is_forked = True
        for session in (self._single_threaded, self._threaded):  # freeing one waits for them
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
        if self._callers:
            self._single_threaded, self._callers = None, []

    def _is_alone(self) -> bool:
        """Whether to spread one text over the cores: only after a few calls with no other caller.

        A one-off search then never pays for a second session, nor does a forked worker.
        """
        self._lone_calls = self._lone_calls + 1 if len(self._callers) == 1 else -CALLS_AFTER_OVERLAP
        return self._lone_calls > 3 and not self._is_forked and cores() > 1

    def _open_threaded(self) -> Any:
        with suppress(Exception):  # the cache may have been deleted
            return open_session(self._graph, min(cores(), MOST_THREADS_PER_TEXT))
        return self._single_threaded

    def _run(self, session: Any, text: Input) -> Array:
        output: Array = session.run(None, feed(self._tokenizer, text))[0]
        return output


_runners: weakref.WeakSet[Runner] = weakref.WeakSet()
at_fork(after_in_child=lambda: list(map(Runner.after_fork, _runners)))
