"""Traces a sentence-transformers model into an ONNX graph for one unpadded text."""

import copy
import functools
import io
import warnings
from typing import Any

import onnx
import torch
from transformers import AttentionInterface

FUSED_ATTENTION = "hybrid_retriever_fused"


def export(model: Any, output: str, tokens: Any, fuse_attention: bool) -> Any:
    """The graph from `tokens` to the model's `output` feature, with its own pooling and heads."""
    model = copy.deepcopy(model).float()
    if fuse_attention:
        AttentionInterface.register(FUSED_ATTENTION, functools.partial(_attention, {}))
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
    graph = onnx.load_from_string(file.getvalue())
    for node in graph.graph.node:
        if node.op_type == "MultiHeadAttention" and len(node.input) == 4:
            node.input[3:] = ["", "", node.input[3]]  # the attention bias is the sixth input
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
    masks: dict[int, Any],
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    scaling: float,
    **options: Any,
) -> tuple[Any, None]:
    """Bidirectional attention, optionally in a sliding window, as one operator of the runtime."""
    heads, width = int(query.shape[1]), int(query.shape[3])
    inputs = [part.transpose(1, 2).reshape(1, -1, heads * width) for part in (query, key, value)]
    if window := options.get("sliding_window"):
        if window not in masks:  # the layers share one
            position = torch.arange(query.shape[2])
            near = (position[:, None] - position[None]).abs() < window
            masks[window] = torch.where(near, 0.0, -1e4)[None, None]
        inputs.append(masks[window])
    return _FusedAttention.apply(heads, float(scaling), *inputs).reshape(1, -1, heads, width), None


class _FusedAttention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, heads: int, scale: float, query: Any, *others: Any) -> Any:
        return query.clone()  # tracing needs only the shape

    @staticmethod
    def symbolic(graph: Any, heads: int, scale: float, *inputs: Any) -> Any:
        name = "com.microsoft::MultiHeadAttention"
        return graph.op(name, *inputs, num_heads_i=heads, scale_f=scale).setType(inputs[0].type())
