"""Compiles a loaded model to the fastest graph that still gives the model's own results."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hybrid_retriever.documents import Array
from hybrid_retriever.runtime.export import export
from hybrid_retriever.runtime.quantize import quantize
from hybrid_retriever.runtime.session import Input, Runner, feed, open_session
from hybrid_retriever.runtime.shapes import freeze_shapes

log = logging.getLogger(__name__)

MOST_PARAMETERS = 380_000_000  # float and integer weights together must fit ONNX's 2 GB
TOLERANCE = {"float32": 1e-4, "int8": 0.015}


def compile_model(
    model: Any,
    output: str,
    tokenizer: Any,
    calibration: Sequence[Input],
    checks: Sequence[Input],
    error: Callable[[Array], float],
    file: Path,
) -> str | None:
    """Write a graph to `file` and return its precision, or None if no graph is faithful.

    `error` measures outputs for `checks` against the original's, on the scale of 1 - cosine.
    """

    def is_faithful(graph: Any, precision: str) -> bool:
        open_session(graph.SerializeToString(), save_to=str(file))
        return error(Runner(str(file), tokenizer)(checks)) <= TOLERANCE[precision]

    if sum(weights.numel() for weights in model.parameters()) > MOST_PARAMETERS:
        return None
    samples = [feed(tokenizer, text) for text in calibration]
    tokens = samples[1]["tokens"]
    for graph in _exports(model, output, tokens):
        try:
            freeze_shapes(graph, tokens, tokenizer.truncation["max_length"])
            if not is_faithful(graph, "float32"):
                continue
            if is_faithful(quantize(graph, samples), "int8"):
                return "int8"
            open_session(graph.SerializeToString(), save_to=str(file))
            return "float32"
        except Exception:  # the runtime's errors share no base
            log.debug("The runtime refused a graph", exc_info=True)
    return None


def _exports(model: Any, output: str, tokens: Array) -> Iterator[Any]:
    for fuse_attention in (True, False):
        try:
            yield export(model, output, tokens, fuse_attention)
        except Exception:  # a model's own code may raise anything while it is traced
            log.debug("The model could not be traced", exc_info=True)
