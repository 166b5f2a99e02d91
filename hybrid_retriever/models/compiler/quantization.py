"""Quantises a graph's linear layers to 8-bit integers."""

from collections.abc import Sequence

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.models.compiler.graph import Feed, Graph, Node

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


def smooth(graph: Graph, samples: Sequence[Feed]) -> None:
    """Even out the channels that linear layers read, with the same results (Xiao et al. 2023).

    A few channels of a transformer's activations are far larger than the rest, and would take all
    of 8 bits' range. As in SmoothQuant, half of that spread moves into the weights.
    """
    seen = graph.observe((node.inputs[0] for node in graph.nodes("Linear")), samples)
    readers = graph.readers()
    for source, activations in seen.items():
        layers = [node for node in readers[source] if node.operator == "Linear"]
        factors = _smoothing_factors(activations)
        has_no_other_reader = len(layers) == len(readers[source])
        if not (has_no_other_reader and _fold_into_producer(graph, readers, source, 1 / factors)):
            graph.replace(source, graph.add("Mul", source, 1 / factors), layers)
        for layer in layers:
            _scale_constant(graph, layer, 1, factors[:, None])


def _smoothing_factors(activations: Sequence[Array]) -> Array:
    rows = np.vstack([each.reshape(-1, each.shape[-1]) for each in activations])
    peaks = np.abs(rows).max(axis=0)
    factors: Array = np.sqrt(np.maximum(peaks, np.median(peaks) + 1e-6))
    return factors


def _fold_into_producer(
    graph: Graph, readers: dict[str, list[Node]], tensor: str, factors: Array
) -> bool:
    """Scale the channels of `tensor` through the weights that make it, which costs no time."""
    node = graph.producers[tensor]
    if node.operator in ("Linear", "LayerNormalization"):
        weights = [graph.constants.get(name, np.empty(0)) for name in node.inputs[1:]]
        if any(each.shape[-1:] != factors.shape for each in weights):
            return False
        for position in range(1, len(node.inputs)):
            _scale_constant(graph, node, position, factors)
        return True
    proportional = {"Mul": node.inputs, "Attention": node.inputs[2:]}.get(node.operator, [])
    return any(
        _fold_into_producer(graph, readers, name, factors)
        for name in proportional
        if name in graph.producers and len(readers[name]) == 1
    )


def _scale_constant(graph: Graph, node: Node, position: int, factors: Array) -> None:
    """Of one node: another may share the constant."""
    values = graph.constants[node.inputs[position]]
    node.inputs[position] = graph.constant(np.multiply(values, factors, order="C"))
