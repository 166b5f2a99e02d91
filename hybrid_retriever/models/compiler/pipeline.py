"""Compiles a loaded model to the fastest graph that still gives the model's own results."""

import io
import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from transformers import AttentionInterface

from hybrid_retriever.documents import Array
from hybrid_retriever.models.compiler import quantization, rewriting, sliding_window
from hybrid_retriever.models.compiler.graph import Feed, Graph
from hybrid_retriever.models.loading import float32_copy
from hybrid_retriever.models.session import Input, Runner, feed, is_out_of_resources

log = logging.getLogger(__name__)

TOLERANCE = {"int8": 0.015, "float32": 1e-4}  # the quickest first
OWN_DOMAIN = "hybrid_retriever"  # for ONNX's Attention, which is newer than the tracer
FUSED_ATTENTION = "hybrid_retriever_fused"


class _Inexact(Exception):
    """A graph that differs from its model even before it is quantised."""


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

    samples, feeds = ([feed(tokenizer, text) for text in texts] for texts in (calibration, checks))

    def is_saved_accurately(precision: str, fuse_attention: bool) -> bool:
        graph = export(model, output, samples[1]["tokens"], fuse_attention)
        simplify(graph, samples, tokenizer.truncation["max_length"])
        exact = np.concatenate(graph.observe([graph.output], feeds)[graph.output])
        if not error(exact) <= TOLERANCE["float32"]:
            raise _Inexact
        if precision == "int8":
            quantization.quantize(graph)
        graph.save(file)
        del graph
        return error(Runner(str(file), tokenizer)(checks)) <= TOLERANCE[precision]

    def attempt(fuse_attention: bool) -> str | None:
        """float32 is seldom needed, so it is traced anew, and not kept in memory meanwhile."""
        with suppress(_Inexact):
            return next((p for p in TOLERANCE if is_saved_accurately(p, fuse_attention)), None)
        return None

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
    model = float32_copy(model)
    if fuse_attention:
        AttentionInterface.register(FUSED_ATTENTION, _attention)
        model[0].auto_model.set_attn_implementation(FUSED_ATTENTION)
    traced, file = _OneText(model, output).eval(), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # about tracing; the result is checked instead
        # Tracing takes 3 s where torch.export takes 14.
        torch.onnx.export(
            traced,
            (torch.from_numpy(tokens),),
            file,
            input_names=["tokens"],
            dynamic_axes={"tokens": {1: "length"}},
            opset_version=20,
            dynamo=False,
            # Either would copy the weights. The graph reads them where torch has them.
            export_params=False,
            do_constant_folding=False,
        )
    weights = {name: values.numpy() for name, values in traced.state_dict().items()}
    graph = Graph(onnx.load_from_string(file.getvalue()), weights)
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
