"""Compiles a loaded model to the fastest graph that still gives the model's own results."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hybrid_retriever.documents import Array
from hybrid_retriever.runtime.export import export
from hybrid_retriever.runtime.failures import is_shortage
from hybrid_retriever.runtime.quantize import quantize
from hybrid_retriever.runtime.session import Input, Runner, feed, open_session
from hybrid_retriever.runtime.shapes import freeze_shapes

log = logging.getLogger(__name__)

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

    samples = [feed(tokenizer, text) for text in calibration]
    tokens = samples[1]["tokens"]

    def attempt(fuse_attention: bool) -> str | None:
        graph = export(model, output, tokens, fuse_attention)
        freeze_shapes(graph, tokens, tokenizer.truncation["max_length"])
        if not is_faithful(graph, "float32"):
            return None
        if is_faithful(quantize(graph, samples), "int8"):
            return "int8"
        open_session(graph.SerializeToString(), save_to=str(file))
        return "float32"

    try:
        if precision := attempt(fuse_attention=True):
            return precision
    except Exception as failure:  # many architectures have an attention of their own
        if is_shortage(failure):
            raise
        log.debug("The model's attention could not be fused", exc_info=True)
    return attempt(fuse_attention=False)
