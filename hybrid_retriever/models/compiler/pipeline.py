"""Compiles a loaded model to the fastest graph that still gives the model's own results."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.models.compiler.export import export
from hybrid_retriever.models.compiler.graph import Feed, Graph
from hybrid_retriever.models.compiler.quantization import quantize, smooth
from hybrid_retriever.models.compiler.rewriting import (
    connect_attention,
    drop_unread_rows,
    find_linear_layers,
    freeze_shapes,
    split_linear_layers,
)
from hybrid_retriever.models.compiler.sliding_window import band, take_reaches
from hybrid_retriever.models.session import Input, Runner, feed, is_out_of_resources, open_session

log = logging.getLogger(__name__)

TOLERANCE = {"float32": 1e-4, "int8": 0.015}


def compile_model(
    model: Any,
    tokenizer: Any,
    file: Path,
    output: str,
    calibration: Sequence[Input],
    checks: Sequence[Input],
    error: Callable[[Array], float],
) -> str | None:
    """Write a graph to `file` and return its precision, or None if no graph is accurate enough."""

    def is_accurate(graph: bytes, precision: str) -> bool:
        open_session(graph, save_to=str(file))
        return error(Runner(str(file), tokenizer)(checks)) <= TOLERANCE[precision]

    samples = [feed(tokenizer, text) for text in calibration]

    def attempt(fuse_attention: bool) -> str | None:
        graph = export(model, output, samples[1]["tokens"], fuse_attention)
        simplify(graph, samples, tokenizer.truncation["max_length"])
        exact = graph.serialise()
        if not is_accurate(exact, "float32"):
            return None
        quantize(graph)
        if is_accurate(graph.serialise(), "int8"):
            return "int8"
        open_session(exact, save_to=str(file))
        return "float32"

    try:
        if precision := attempt(fuse_attention=True):
            return precision
    except Exception as failure:  # many architectures have an attention of their own
        if is_out_of_resources(failure):
            raise
        log.debug("The model's attention could not be fused", exc_info=True)
    return attempt(fuse_attention=False)


def simplify(graph: Graph, samples: Sequence[Feed], most_tokens: int) -> None:
    """Rewrite a traced graph to do less for the same result, and to suit quantising."""
    tokens = samples[1]["tokens"]
    short, full = ({"tokens": tokens[:, np.arange(n) % tokens.shape[1]]} for n in (3, most_tokens))
    reaches = take_reaches(graph)
    freeze_shapes(graph, short, full)
    find_linear_layers(graph)
    split_linear_layers(graph)
    connect_attention(graph, full)
    smooth(graph, samples)
    drop_unread_rows(graph, reaches, samples[1])
    band(graph, reaches, most_tokens)
