"""Rewrites a graph's weight multiplications to 8-bit integers."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hybrid_retriever.documents import Array
from hybrid_retriever.runtime.session import open_session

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

    peaks = _channel_peaks(model, {n.input[0] for n in graph.node if is_linear(n)}, samples)
    nodes = []
    smoothed = set()
    for node in graph.node:
        if not is_linear(node):
            nodes.append(node)
            continue
        source, name = node.input[0], node.output[0]
        spread = np.sqrt(np.maximum(peaks[source], np.median(peaks[source]) + 1e-6))
        if source not in smoothed:  # query, key and value share their input
            smoothed.add(source)
            factors = constant(f"{source}/factors", 1 / spread)
            nodes.append(helper.make_node("Mul", [source, factors], [f"{source}/smooth"]))
        weight = numpy_helper.to_array(weights[node.input[1]]) * spread[:, None]
        scale = np.abs(weight).max(axis=0) / LARGEST_WEIGHT + 1e-12
        inputs = [
            f"{source}/smooth",
            constant(f"{name}/weight", np.round(weight / scale).astype(np.int8)),
            constant(f"{name}/scale", scale),
        ]
        nodes.append(
            helper.make_node("DynamicQuantizeMatMul", inputs, [name], domain="com.microsoft")
        )
    del graph.node[:]
    graph.node.extend(nodes)  # the runtime drops the float weights, now unused
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def _channel_peaks(
    model: Any, tensors: set[str], samples: Sequence[dict[str, Array]]
) -> dict[str, Array]:
    names = sorted(tensors)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = open_session(model.SerializeToString())
    del model.graph.output[1:]
    runs = [session.run(names, sample) for sample in samples]
    return {
        name: np.abs(np.vstack([seen.reshape(-1, seen.shape[-1]) for seen in values])).max(axis=0)
        for name, values in zip(names, zip(*runs, strict=True), strict=True)
    }
