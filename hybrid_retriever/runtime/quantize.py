"""Rewrites a graph's weight multiplications to 8-bit integers."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from hybrid_retriever.documents import Array
from hybrid_retriever.runtime.shapes import observe

# Seven bits: without VNNI, x86 adds pairs of products in 16 bits, which eight would overflow.
LARGEST_WEIGHT = 63


def quantize(model: Any, samples: Sequence[dict[str, Array]]) -> Any:
    """A copy of `model` with integer weights. `samples` show which channels carry outliers.

    A few channels of a transformer's activations are far larger than the rest, and would take all
    the 8-bit range. Half of that spread moves into the weights (SmoothQuant, Xiao et al. 2023).
    """
    model = copy.deepcopy(model)
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}

    def is_linear(node: Any) -> bool:
        return node.op_type == "MatMul" and node.input[1] in weights

    def constant(name: str, values: Array) -> str:
        graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    seen = observe(model, {node.input[0] for node in graph.node if is_linear(node)}, samples)
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    nodes = []
    spreads: dict[str, Array] = {}
    absorbed = set()
    for node in graph.node:
        if not is_linear(node):
            nodes += [] if node.output[0] in absorbed else [node]
            continue
        source, name = node.input[0], node.output[0]
        if source not in spreads:  # query, key and value share their input
            spreads[source] = _spread(seen[source])
            factors = constant(f"{source}/factors", 1 / spreads[source])
            nodes.append(helper.make_node("Mul", [source, factors], [f"{source}/smooth"]))
        weight = numpy_helper.to_array(weights[node.input[1]]) * spreads[source][:, None]
        scale = np.abs(weight).max(axis=0) / LARGEST_WEIGHT + 1e-12
        inputs = [
            f"{source}/smooth",
            constant(f"{name}/weight", np.round(weight / scale).astype(np.int8)),
            constant(f"{name}/scale", scale),
        ]
        match readers[name]:
            case [add] if add.op_type == "Add" and (bias := weights.keys() & add.input):
                inputs += ["", bias.pop()]  # the operator adds it on the way out
                name = add.output[0]
                absorbed.add(name)
        nodes.append(
            helper.make_node("DynamicQuantizeMatMul", inputs, [name], domain="com.microsoft")
        )
    del graph.node[:]
    graph.node.extend(nodes)  # the runtime drops the float weights, now unused
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def _spread(activations: Sequence[Array]) -> Array:
    rows = np.vstack([each.reshape(-1, each.shape[-1]) for each in activations])
    peaks = np.abs(rows).max(axis=0)
    spread: Array = np.sqrt(np.maximum(peaks, np.median(peaks) + 1e-6))
    return spread
