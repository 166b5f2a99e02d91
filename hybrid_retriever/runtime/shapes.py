"""Removes the shape arithmetic that tracing leaves in a graph: over half of its operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from hybrid_retriever.documents import Array
from hybrid_retriever.runtime.session import open_session


def observe(model: Any, tensors: set[str], samples: Sequence[dict[str, Array]]) -> dict[str, Any]:
    """The values that `tensors` take for each sample."""
    names = sorted(tensors)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = open_session(model.SerializeToString())
    del model.graph.output[1:]
    runs = [session.run(names, sample) for sample in samples] if names else []
    return dict(zip(names, zip(*runs, strict=True), strict=True))


def freeze_shapes(model: Any, tokens: Array, window: int) -> None:
    """Make constants of the shapes and bounds that are the same for a short and a full input.

    A shape that differs in one place gets -1 there.
    """
    graph = model.graph
    reshapes = [node for node in graph.node if node.op_type == "Reshape"]
    slices = [node for node in graph.node if node.op_type == "Slice"]
    computed = {name for node in graph.node if node.op_type != "Constant" for name in node.output}
    bounds = computed.intersection(name for node in slices for name in node.input[1:])
    samples = [{"tokens": tokens[:, np.arange(size) % tokens.shape[1]]} for size in (3, window)]
    seen = observe(model, bounds | {node.output[0] for node in reshapes}, samples)

    def freeze(node: Any, position: int, value: Array) -> None:
        node.input[position] = f"{node.output[0]}/frozen{position}"
        graph.initializer.append(numpy_helper.from_array(value, node.input[position]))

    for node in reshapes:
        short, full = (np.array(output.shape, np.int64) for output in seen[node.output[0]])
        if len(short) == len(full) and (short != full).sum() <= 1:
            freeze(node, 1, np.where(short == full, short, -1))
    for node in slices:
        for position, name in enumerate(node.input):
            if name in bounds and np.array_equal(*seen[name]):
                freeze(node, position, seen[name][0])
    _drop_unused(graph)


def _drop_unused(graph: Any) -> None:
    needed, kept = {graph.output[0].name}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(node.input)
            for branch in node.attribute:  # the body of an If reads outer values by name
                needed.update(name for inner in branch.g.node for name in inner.input)
    del graph.node[:]
    graph.node.extend(reversed(kept))
