"""Runs a compiled graph on ONNX Runtime, one text a call.

Quantised activations are scaled per call. With one text in it, a result depends on that text
alone, and no time goes on padding. Many texts use the cores through threads instead.
"""

import ctypes
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.parallel import cores, map_threads

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, as the runtime loads

import onnxruntime

onnxruntime.disable_telemetry_events()  # Windows ignores the variable

Input = str | tuple[str, str]
MOST_THREADS_PER_TEXT = 4  # a query's matrices are too small to keep more busy
SLOWER_FUSIONS = ["SkipLayerNormFusion"]  # several times the cost of its two parts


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
        self._narrow = open_session(graph)
        self._wide: Any = None
        self._wide_is_free = threading.Lock()
        self._callers: list[None] = []
        self._lone_calls = 0
        self._process = os.getpid()

    def __call__(self, texts: Sequence[Input]) -> Array:
        self._callers.append(None)
        try:
            if len(texts) == 1 and self._is_alone():
                with self._wide_is_free:
                    self._wide = self._wide or self._open_wide()
                    return self._run(self._wide, texts[0])
            return np.concatenate(map_threads(lambda text: self._run(self._narrow, text), texts))
        finally:
            self._callers.pop()

    def _is_alone(self) -> bool:
        """Whether to spread one text over the cores: only after a few calls that had no company.

        A one-off search then never pays for a second session. A forked child has lost that
        session's threads, and stays on the first.
        """
        self._lone_calls = self._lone_calls + 1 if len(self._callers) == 1 else 0
        return self._lone_calls > 3 and os.getpid() == self._process and cores() > 1

    def _open_wide(self) -> Any:
        session = open_session(self._graph, min(cores(), MOST_THREADS_PER_TEXT))
        _keep_in_forked_children(session)
        return session

    def _run(self, session: Any, text: Input) -> Array:
        output: Array = session.run(None, feed(self._tokenizer, text))[0]
        return output


def _keep_in_forked_children(session: Any) -> None:
    """Freeing a session joins its threads, which in a forked child would wait for ever."""
    reference = weakref.ref(session)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            after_in_child=lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(reference()))
        )
