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

    def with_bias(layer: Any, matrix: Array) -> tuple[str, Array]:
        """Where the layer's result goes once its bias is added, and that bias."""
        match readers[layer.output[0]]:
            case [add] if add.op_type == "Add" and (names := weights.keys() & add.input):
                if (bias := numpy_helper.to_array(weights[names.pop()])).shape == matrix.shape[1:]:
                    return add.output[0], bias
        return layer.output[0], np.zeros(matrix.shape[1], np.float32)

    seen = observe(model, {node.input[0] for node in graph.node if is_linear(node)}, samples)
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    nodes = []
    absorbed = set()
    for node in graph.node:
        if node.output[0] in absorbed:
            continue
        if not is_linear(node):
            nodes.append(node)
            continue
        # Query, key and value share their input, and become one multiplication.
        source = node.input[0]
        layers = list(filter(is_linear, readers[source]))
        matrices = [numpy_helper.to_array(weights[layer.input[1]]) for layer in layers]
        outputs, biases = zip(*map(with_bias, layers, matrices), strict=True)
        absorbed |= {*outputs, *(layer.output[0] for layer in layers)}

        spread = _spread(seen[source])
        weight = np.hstack(matrices) * spread[:, None]
        scale = np.abs(weight).max(axis=0) / LARGEST_WEIGHT + 1e-12
        inputs = [
            f"{source}/smooth",
            constant(f"{source}/weight", np.round(weight / scale).astype(np.int8)),
            constant(f"{source}/scale", scale),
            "",  # no zero point
            constant(f"{source}/bias", np.hstack(biases)),
        ]
        product = f"{source}/product" if len(layers) > 1 else outputs[0]
        factors = constant(f"{source}/factors", 1 / spread)
        nodes += [
            helper.make_node("Mul", [source, factors], inputs[:1]),
            helper.make_node("DynamicQuantizeMatMul", inputs, [product], domain="com.microsoft"),
        ]
        if len(layers) > 1:
            widths = constant(f"{source}/widths", np.array(list(map(len, biases)), np.int64))
            nodes.append(helper.make_node("Split", [product, widths], outputs, axis=-1))
    del graph.node[:]
    graph.node.extend(nodes)  # the runtime drops the float weights, now unused
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def _spread(activations: Sequence[Array]) -> Array:
    rows = np.vstack([each.reshape(-1, each.shape[-1]) for each in activations])
    peaks = np.abs(rows).max(axis=0)
    spread: Array = np.sqrt(np.maximum(peaks, np.median(peaks) + 1e-6))
    return spread
