"""Rewrites a graph's linear layers to 8-bit integers."""

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.runtime.graph import Graph

LARGEST_WEIGHT = 127
# Without VNNI, x86 adds the products of two neighbours in 16 bits, which hold 255 * 128.
LARGEST_PAIR = 127  # before rounding, which may add 1


def quantize(graph: Graph) -> None:
    """Weights are scaled by column, and activations on each call."""
    quantized: dict[str, list[str]] = {}  # query, key and value share theirs
    for layer in graph.nodes("Linear"):
        source, weight, bias = layer.inputs
        if source not in quantized:
            quantized[source] = graph.add_node("DynamicQuantizeLinear", [source], 3, {}).outputs
        activations, scale, zero_point = quantized[source]
        integers, scales = integer_weights(graph.constants[weight])
        layer.operator = "com.microsoft:MatMulIntegerToFloat"
        layer.inputs = [activations, graph.constant(integers), scale, graph.constant(scales)]
        layer.inputs += [zero_point, "", bias] if graph.constants[bias].any() else [zero_point]


def integer_weights(weight: Array) -> tuple[Array, Array]:
    """The integers, and the scale of each column."""
    largest = np.abs(weight).max(axis=0)
    largest_pair = np.abs(weight[1:] + weight[:-1]).max(axis=0, initial=0)
    scales = np.maximum(largest / LARGEST_WEIGHT, largest_pair / LARGEST_PAIR) + 1e-12
    return np.round(weight / scales).astype(np.int8), scales
