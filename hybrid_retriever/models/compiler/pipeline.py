"""Compiles a loaded model to the fastest graph that still gives the model's own results."""

import copy
import io
import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from transformers import AttentionInterface

from hybrid_retriever.documents import Array
from hybrid_retriever.models.compiler import quantization, rewriting, sliding_window
from hybrid_retriever.models.compiler.graph import Feed, Graph
from hybrid_retriever.models.session import Input, Runner, feed, is_out_of_resources, open_session

log = logging.getLogger(__name__)

TOLERANCE = {"float32": 1e-4, "int8": 0.015}
OWN_DOMAIN = "hybrid_retriever"  # for ONNX's Attention, which is newer than the tracer
FUSED_ATTENTION = "hybrid_retriever_fused"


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
        quantization.quantize(graph)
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
    radii = sliding_window.pop_window_radii(graph)
    rewriting.freeze_shapes(graph, short, full)
    rewriting.find_linear_layers(graph)
    rewriting.split_linear_layers(graph)
    rewriting.connect_attention(graph, full)
    quantization.smooth(graph, samples)
    rewriting.drop_unread_rows(graph, radii, samples[1])
    sliding_window.apply_windows(graph, radii, most_tokens)


def export(model: Any, output: str, tokens: Any, fuse_attention: bool) -> Graph:
    """Trace from one unpadded text to the model's `output` feature, with its pooling and heads."""
    model = copy.deepcopy(model).float()
    if fuse_attention:
        AttentionInterface.register(FUSED_ATTENTION, _attention)
        model[0].auto_model.set_attn_implementation(FUSED_ATTENTION)
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # about tracing; the result is checked instead
        # Tracing takes 3 s where torch.export takes 14.
        torch.onnx.export(
            _OneText(model, output).eval(),
            (torch.from_numpy(tokens),),
            file,
            input_names=["tokens"],
            dynamic_axes={"tokens": {1: "length"}},
            opset_version=20,
            dynamo=False,
        )
    graph = Graph(onnx.load_from_string(file.getvalue()))
    for node in graph.nodes(f"{OWN_DOMAIN}:Attention"):
        node.operator = "Attention"
    return graph


class _OneText(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, output: str) -> None:
        super().__init__()
        self.model = model
        self.output = output

    def forward(self, tokens: Any) -> Any:
        ids = tokens[:1]
        features = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if "token_type_ids" in self.model.tokenizer.model_input_names:
            features["token_type_ids"] = tokens[1:]
        return self.model(features)[self.output].reshape(1, -1)


def _attention(
    module: Any, query: Any, key: Any, value: Any, mask: Any, scaling: float, **options: Any
) -> tuple[Any, None]:
    """Bidirectional attention as one operator. A sliding window is noted as its `reach`."""
    heads, width = int(query.shape[1]), int(query.shape[3])
    inputs = [part.transpose(1, 2).reshape(1, -1, heads * width) for part in (query, key, value)]
    attributes = {"q_num_heads_i": heads, "kv_num_heads_i": heads, "scale_f": float(scaling)}
    if window := options.get("sliding_window"):
        attributes["reach_i"] = window - 1
    return _FusedAttention.apply(attributes, *inputs).reshape(1, -1, heads, width), None


class _FusedAttention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, attributes: dict[str, Any], query: Any, *others: Any) -> Any:
        return query.clone()  # tracing needs only the shape

    @staticmethod
    def symbolic(graph: Any, attributes: dict[str, Any], *inputs: Any) -> Any:
        return graph.op(f"{OWN_DOMAIN}::Attention", *inputs, **attributes).setType(inputs[0].type())
