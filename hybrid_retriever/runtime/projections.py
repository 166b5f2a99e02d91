"""Has each linear layer give its result in the form that is read, with no copy in between."""

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.runtime.graph import Feed, Graph, Node

ROTATION = "com.microsoft:RotaryEmbedding"


def find_linear_layers(graph: Graph) -> None:
    """A product with a weight, and the bias that follows it, become one node."""
    readers = graph.readers()
    for node in graph.nodes("MatMul"):
        weight = graph.constants.get(node.inputs[1])
        if weight is None or weight.ndim != 2 or node.inputs[0] not in graph.producers:
            continue
        result, bias = node.output, np.zeros(weight.shape[1], np.float32)
        match readers[result]:
            case [Node("Add") as add] if names := graph.constants.keys() & add.inputs:
                if (addend := graph.constants[names.pop()]).shape == bias.shape:
                    result, bias = add.output, addend
        graph.replace(result, graph.add("Linear", *node.inputs, bias))


def split_linear_layers(graph: Graph) -> None:
    """A slice of a layer's columns, as in a gated unit, becomes a layer of its own."""
    for node in graph.nodes("Slice"):
        layer = graph.made_by(node.inputs[0], "Linear")
        match [np.ravel(graph.constants.get(name, [])).tolist() for name in node.inputs[1:]]:
            case [[start], [end], [-1]] | [[start], [end], [-1], [1]] if layer:
                graph.replace(node.output, _columns(graph, layer, slice(start, end)))


def connect_attention(graph: Graph, full: Feed) -> None:
    """Feed attention straight from its linear layers, or through one rotation by position.

    Models spell the way there in many ways, so it is recognised by the values that pass through.
    """
    ways = [
        (node, name, layer)
        for node in graph.nodes("Attention")
        for name in node.inputs
        if (layer := _nearest_layer(graph, name)) and layer.output != name
    ]
    seen = graph.observe([n for _, name, layer in ways for n in (name, layer.output)], [full])
    for node, name, layer in ways:
        wanted, made = seen[name][0][0], seen[layer.output][0][0]
        width = wanted.shape[1]
        for start in range(0, made.shape[1] - width + 1, width):
            columns = slice(start, start + width)
            if np.array_equal(made[:, columns], wanted):
                graph.replace(name, _columns(graph, layer, columns))
            elif turns := _rotation(made[:, columns], wanted, node.attributes["q_num_heads"]):
                graph.replace(
                    name, graph.add(ROTATION, _columns(graph, layer, columns), [0], *turns)
                )


def _columns(graph: Graph, layer: Node, columns: slice) -> str:
    source, weight, bias = layer.inputs
    return graph.add(
        "Linear", source, graph.constants[weight][:, columns], graph.constants[bias][columns]
    )


def _nearest_layer(graph: Graph, tensor: str) -> Node | None:
    node = graph.producers.get(tensor)
    while node and node.operator != "Linear":
        node = graph.producers.get(node.inputs[0])
    return node


def _rotation(before: Array, after: Array, heads: int) -> tuple[Array, Array] | None:
    """The cosines and sines, by position, that turn `before` into `after`, if there are any."""
    if before.shape != after.shape or before.shape[1] % (2 * heads):
        return None

    def as_points(rows: Array) -> Array:
        halves = rows.reshape(len(rows), heads, 2, -1).astype(np.float64)
        return halves[:, :, 0] + 1j * halves[:, :, 1]

    start, end = as_points(before), as_points(after)
    turns = (end * start.conj()).sum(axis=1) / (np.abs(start) ** 2).sum(axis=1)
    if not np.allclose(start * turns[:, None], end, atol=1e-4):
        return None
    return turns.real.astype(np.float32), turns.imag.astype(np.float32)
