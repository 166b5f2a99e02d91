"""Runs a compiled graph on ONNX Runtime, one text a call.

Quantised activations are scaled per call. With one text in it, a result depends on that text
alone, and no time goes on padding. Many texts use the cores through threads instead.
"""

import ctypes
import os
import re
import time
import weakref
from collections import deque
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
CALLS_AFTER_OVERLAP = 32  # on one thread each; a busy server's calls often miss each other
TRIAL_CALLS, CALLS_BETWEEN_TRIALS = 8, 256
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


class ThreadChoice:
    """Whether one text has lately been quicker on one thread or on several.

    Several are quicker with a large model and idle cores, but far slower on a busy machine.
    """

    def __init__(self) -> None:
        self._recent = [deque[tuple[float, int]](maxlen=TRIAL_CALLS) for _ in range(2)]
        self._calls = 0
        self.is_threaded = False  # so a one-off search never pays for a second session

    def record(self, seconds: float, tokens: int) -> None:
        own, other = self._recent[self.is_threaded], self._recent[not self.is_threaded]
        own.append((seconds, tokens))
        self._calls += 1
        if len(own) < TRIAL_CALLS:
            return
        if self._calls >= CALLS_BETWEEN_TRIALS:
            other.clear()
        if not other or _seconds_per_token(other) < _seconds_per_token(own):
            self.is_threaded, self._calls = not self.is_threaded, 0


def _seconds_per_token(calls: deque[tuple[float, int]]) -> float:
    seconds, tokens = map(sum, zip(*calls, strict=True))
    return float(seconds / max(tokens, 1))


class Runner:
    """A graph and its tokenizer: texts in, one row of outputs for each."""

    def __init__(self, graph: bytes | str, tokenizer: Any) -> None:
        self._graph = graph
        self._tokenizer = tokenizer
        self._single_threaded = open_session(graph)
        self._threaded: Any = None
        self._callers: list[None] = []
        self._lone_calls = CALLS_AFTER_OVERLAP
        self._choice = ThreadChoice() if cores() > 1 else None
        _runners.add(self)

    def __call__(self, texts: Sequence[Input]) -> Array:
        self._callers.append(None)
        try:
            session = self._single_threaded = self._single_threaded or open_session(self._graph)
            self._lone_calls = lone_calls = self._lone_calls + 1 if len(self._callers) == 1 else 0
            if len(texts) == 1 and lone_calls > CALLS_AFTER_OVERLAP and self._choice:
                return self._run_alone(feed(self._tokenizer, texts[0]), self._choice)
            return np.concatenate(map_threads(lambda text: self._run(session, text), texts))
        finally:
            self._callers.pop()

    def after_fork(self) -> None:
        """A child has lost the sessions' threads, and any that held a session's locks."""
        self._choice = None
        for session in (self._single_threaded, self._threaded):  # freeing one waits for them
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
        if self._callers:
            self._single_threaded, self._callers = None, []

    def _run_alone(self, inputs: dict[str, Array], choice: ThreadChoice) -> Array:
        """While no other thread is calling."""
        if choice.is_threaded:
            self._threaded = self._threaded or self._open_threaded()
        session = self._threaded if choice.is_threaded else self._single_threaded
        started = time.perf_counter()
        output: Array = session.run(None, inputs)[0]
        choice.record(time.perf_counter() - started, inputs["tokens"].shape[1])
        return output

    def _open_threaded(self) -> Any:
        with suppress(Exception):  # the cache may have been deleted
            return open_session(self._graph, min(cores(), MOST_THREADS_PER_TEXT))
        return self._single_threaded

    def _run(self, session: Any, text: Input) -> Array:
        output: Array = session.run(None, feed(self._tokenizer, text))[0]
        return output


_runners: weakref.WeakSet[Runner] = weakref.WeakSet()
at_fork(after_in_child=lambda: list(map(Runner.after_fork, _runners)))
