"""Removes the shape arithmetic that tracing leaves in a graph: over half of its operators."""

import numpy as np

from hybrid_retriever.runtime.graph import Feed, Graph


def freeze_shapes(graph: Graph, short: Feed, full: Feed) -> None:
    """Make constants of the shapes and bounds that are the same for a short and a full input.

    A shape that differs in one place gets -1 there. Reshapes that undo each other are dropped.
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
