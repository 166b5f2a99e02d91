"""Traces a sentence-transformers model into an ONNX graph for one unpadded text."""

import copy
import io
import warnings
from typing import Any

import onnx
import torch
from transformers import AttentionInterface

from hybrid_retriever.models.compiler.graph import Graph

OWN_DOMAIN = "hybrid_retriever"  # for ONNX's Attention, which is newer than the tracer
FUSED_ATTENTION = "hybrid_retriever_fused"


def export(model: Any, output: str, tokens: Any, fuse_attention: bool) -> Graph:
    """The graph from `tokens` to the model's `output` feature, with its own pooling and heads."""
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
