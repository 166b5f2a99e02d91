"""Rewrites a traced graph to give the same result with fewer operators, copies and rows."""

import math
from collections import defaultdict

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.models.compiler.graph import Feed, Graph, Node
from hybrid_retriever.models.session import is_out_of_resources

ROTATION = "com.microsoft:RotaryEmbedding"

ELEMENT_WISE = {"Cast", "Add", "Sub", "Mul", "Div", "Pow", "Gelu", "Relu", "Sigmoid", "Tanh", "Erf"}
# A row of their result depends only on the same row of their inputs.
ROW_WISE = {"Linear", "LayerNormalization", ROTATION, *ELEMENT_WISE}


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

    Models write this path differently, so it is recognised by the values that pass through it.
    """
    paths = [
        (node, name, layer)
        for node in graph.nodes("Attention")
        for name in node.inputs
        if (layer := _nearest_layer(graph, name)) and layer.output != name
    ]
    seen = graph.observe([n for _, name, layer in paths for n in (name, layer.output)], [full])
    for node, name, layer in paths:
        wanted, made = seen[name][0][0], seen[layer.output][0][0]
        width = wanted.shape[1]
        for start in range(0, made.shape[1] - width + 1, width):
            columns = slice(start, start + width)
            if np.array_equal(made[:, columns], wanted):
                graph.replace(name, _columns(graph, layer, columns))
            elif rotations := _rotation(made[:, columns], wanted, node.attributes["q_num_heads"]):
                graph.replace(
                    name, graph.add(ROTATION, _columns(graph, layer, columns), [0], *rotations)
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
    rotations = (end * start.conj()).sum(axis=1) / (np.abs(start) ** 2).sum(axis=1)
    if not np.allclose(start * rotations[:, None], end, atol=1e-4):
        return None
    return rotations.real.astype(np.float32), rotations.imag.astype(np.float32)


def freeze_shapes(graph: Graph, short: Feed, full: Feed) -> None:
    """Make constants of the shapes and bounds that are the same for a short and a full input.

    Shape arithmetic is over half of a traced graph. A shape that differs in one place gets -1
    there. Reshapes that undo each other are dropped.
    """
    reshapes, slices = graph.nodes("Reshape"), graph.nodes("Slice")
    bounds = graph.producers.keys() & {name for node in slices for name in node.inputs[1:]}
    reshaped = graph.producers.keys() & {n for r in reshapes for n in (r.inputs[0], r.output)}
    seen = graph.observe(bounds | reshaped, [short, full])
    shapes = {name: [each.shape for each in seen[name]] for name in reshaped}

    for node in reshapes:
        one, other = (np.array(shape, np.int64) for shape in shapes[node.output])
        if len(one) != len(other) or (one != other).sum() > 1:
            continue
        node.inputs[1] = graph.constant(np.where(one == other, one, -1))
        if before := graph.made_by(node.inputs[0], "Reshape"):
            node.inputs[0] = before.inputs[0]
        if shapes.get(node.inputs[0]) == shapes[node.output]:
            graph.replace(node.output, node.inputs[0])
    for name in bounds:
        one, other = seen[name]
        if np.array_equal(one, other):
            graph.replace(name, graph.constant(one), slices)


def drop_unread_rows(graph: Graph, radii: dict[Node, int], sample: Feed) -> None:
    """If only the first token is read, the last layer needs one row, and others may need few.

    `radii` says how far to each side an attention with a window looks.
    """
    tensors = {name for node in graph.nodes(*ROW_WISE) for name in (*node.inputs, node.output)}
    seen = graph.observe(graph.producers.keys() & {*tensors, graph.output}, [sample])
    length = sample["tokens"].shape[1]
    by_token = {name for name, [value] in seen.items() if value.shape[:-1] == (1, length)}
    norms = [node for node in graph.nodes("LayerNormalization") if node.output in by_token]
    if not norms or not _first_row_suffices(graph, norms[-1].output, sample, seen[graph.output][0]):
        return

    needed: dict[str, float] = defaultdict(int)  # how many leading rows of each tensor
    reads = []
    for node in reversed(graph.nodes()):
        rows = 1 if node is norms[-1] else needed[node.output]
        if node.operator == "Attention":
            around = rows + radii.get(node, math.inf)
            counts = [rows, around, around]
        elif node.operator in ROW_WISE and graph.producers.keys() & node.inputs <= by_token:
            counts = [rows if name in by_token else math.inf for name in node.inputs]
        else:
            counts = [math.inf] * len(node.reads())
            needed.update(dict.fromkeys(node.outputs, math.inf))
        for name, count in zip(node.reads(), counts, strict=True):
            needed[name] = max(needed[name], count)
            reads.append((node, name, count))
    for node, name, count in reads:
        if count < needed[name]:
            graph.replace(name, _first_rows(graph, name, int(count)), [node])


def _first_rows(graph: Graph, tensor: str, count: int) -> str:
    return graph.add("Slice", tensor, [0], [count], [1])


def _first_row_suffices(graph: Graph, tensor: str, sample: Feed, expected: Array) -> bool:
    """There are many kinds of pooling, so this is found by running the graph."""
    first_row = _first_rows(graph, tensor, 1)
    readers = graph.readers()[tensor]
    graph.replace(tensor, first_row, readers)
    try:
        [found] = graph.observe([graph.output], [sample])[graph.output]
    except Exception as error:  # it looked for another row
        if is_out_of_resources(error):
            raise
        return False
    finally:
        graph.replace(first_row, tensor, readers)
    return found.shape == expected.shape and np.allclose(found, expected, atol=1e-4)
