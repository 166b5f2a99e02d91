"""An ONNX graph in a form that is easy to rewrite."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hybrid_retriever.documents import Array
from hybrid_retriever.models.session import open_session

Feed = dict[str, Array]
OPSETS = {"": 23, "com.microsoft": 1}
IR_VERSION = 11  # the one that came with those operators


@dataclass(eq=False)
class Node:
    """`operator` is ONNX's, "domain:Name", or "Linear": input @ weight + bias."""

    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)

    @property
    def output(self) -> str:
        return self.outputs[0]

    def reads(self) -> list[str]:
        """Its inputs, and those of an If's branches, which read outer values by name."""
        branches = [each for each in self.attributes.values() if isinstance(each, onnx.GraphProto)]
        return self.inputs + [name for each in branches for n in each.node for name in n.input]


class Graph:
    """Tensors are known by name. Nodes that the output does not depend on are ignored."""

    def __init__(self, model: Any, weights: dict[str, Array]) -> None:
        self.input = model.graph.input[0]
        self.output: str = model.graph.output[0].name
        self.constants = weights
        self.producers: dict[str, Node] = {}
        self._numbers = itertools.count()
        for each in model.graph.node:
            attributes = {a.name: helper.get_attribute_value(a) for a in each.attribute}
            if each.op_type == "Constant":
                self.constants[each.output[0]] = numpy_helper.to_array(attributes["value"])
            elif each.op_type == "Identity" and each.input[0] in self.constants:
                self.constants[each.output[0]] = self.constants[each.input[0]]
            elif each.op_type == "Transpose" and each.input[0] in self.constants:
                values = self.constants[each.input[0]]
                self.constants[each.output[0]] = values.transpose(attributes.get("perm"))
            else:
                operator = f"{each.domain}:{each.op_type}".lstrip(":")
                node = Node(operator, list(each.input), list(each.output), attributes)
                self.producers.update(dict.fromkeys(node.outputs, node))

    def nodes(self, *operators: str) -> list[Node]:
        """Each after those that it reads; only of `operators`, if any are given."""
        sources: dict[Node, list[Node]] = {}
        waiting = [self.producers[self.output]]
        while waiting:
            if (node := waiting.pop()) not in sources:
                sources[node] = [self.producers[n] for n in node.reads() if n in self.producers]
                waiting += sources[node]
        ordered = TopologicalSorter(sources).static_order()
        return [node for node in ordered if not operators or node.operator in operators]

    def readers(self) -> dict[str, list[Node]]:
        readers = defaultdict(list)
        for node in self.nodes():
            for name in node.reads():
                readers[name].append(node)
        return readers

    def made_by(self, tensor: str, operator: str) -> Node | None:
        node = self.producers.get(tensor)
        return node if node and node.operator == operator else None

    def constant(self, values: Any) -> str:
        name = f"constant{next(self._numbers)}"
        self.constants[name] = np.asarray(values)
        return name

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """A new node's output. An input that is not a name becomes a constant."""
        return self.add_node(operator, inputs, 1, attributes).output

    def add_node(
        self, operator: str, inputs: Sequence[Any], outputs: int, attributes: dict[str, Any]
    ) -> Node:
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        results = [f"tensor{next(self._numbers)}" for _ in range(outputs)]
        node = Node(operator, names, results, attributes)
        self.producers.update(dict.fromkeys(results, node))
        return node

    def replace(self, old: str, new: str, readers: Iterable[Node] | None = None) -> None:
        """Make `readers`, or all nodes, read `new` in place of `old`."""
        if readers is None and old == self.output:
            self.output = new
        for node in self.producers.values() if readers is None else readers:
            if old in node.inputs:
                node.inputs = [new if name == old else name for name in node.inputs]

    def observe(self, tensors: Iterable[str], samples: Sequence[Feed]) -> dict[str, list[Array]]:
        """The values that `tensors` take for each sample."""
        names = sorted(set(tensors))
        if not names:
            return {}
        # Matrices are fed like inputs, which spares copying them into a file and out again.
        matrices = self._matrices()
        session = open_session(self._serialise(names, fed=matrices))
        runs = [session.run(names, sample | matrices) for sample in samples]
        return {name: [run[at] for run in runs] for at, name in enumerate(names)}

    def save(self, file: Path) -> None:
        """Write it as ONNX Runtime optimises it.

        That copies each weight several times. So tables of embeddings, which are most of a model
        and need no optimising, pass through it as inputs, and are then added to the file.
        """
        looked_up = {node.inputs[0] for node in self.nodes("Gather")}
        tables = {name: each for name, each in self._matrices().items() if name in looked_up}
        open_session(self._serialise([self.output], fed=tables), save_to=str(file))
        model = onnx.load(file)
        del model.graph.input[1:]
        with file.open("wb") as stream:
            stream.write(model.SerializeToString())
            for name, values in tables.items():
                stream.writelines(_as_initializer(name, values))

    def _serialise(self, outputs: Sequence[str], fed: Feed) -> bytes:
        opsets = [helper.make_opsetid(*each) for each in OPSETS.items()]
        model = onnx.ModelProto(ir_version=IR_VERSION, opset_import=opsets)
        model.graph.input.append(self.input)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        model.graph.node.extend(each for node in self.nodes() for each in _as_onnx(node))
        for name, values in self.constants.items():
            if name in fed:
                kind = helper.np_dtype_to_tensor_dtype(values.dtype)
                model.graph.input.append(helper.make_tensor_value_info(name, kind, values.shape))
            else:
                model.graph.initializer.append(numpy_helper.from_array(values, name))
        return bytes(model.SerializeToString())

    def _matrices(self) -> dict[str, Array]:
        """It first frees the constants that nothing reads any more."""
        readers = self.readers()
        self.constants = {name: each for name, each in self.constants.items() if name in readers}
        return {name: each for name, each in self.constants.items() if each.ndim == 2}


def _as_initializer(name: str, values: Array) -> list[Any]:
    """A model that holds only this, with no copy made. Protobuf merges messages that are joined."""
    kind = helper.np_dtype_to_tensor_dtype(values.dtype)
    head = onnx.TensorProto(name=name, dims=values.shape, data_type=kind).SerializeToString()
    data = np.ravel(values).view(np.uint8)
    tensor = [head, *_field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [data])]
    graph = _field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, tensor)
    return _field(onnx.ModelProto.GRAPH_FIELD_NUMBER, graph)


def _field(number: int, content: list[Any]) -> list[Any]:
    """In protobuf's encoding: a tag, the length in groups of 7 bits, and the content."""
    size = sum(map(len, content))
    *lower, highest = (size >> shift & 127 for shift in range(0, size.bit_length() or 1, 7))
    return [bytes([number << 3 | 2, *(group | 128 for group in lower), highest]), *content]


def _as_onnx(node: Node) -> list[Any]:
    if node.operator == "Linear":
        source, weight, bias = node.inputs
        product = f"{node.output}/product"
        return [
            helper.make_node("MatMul", [source, weight], [product]),
            helper.make_node("Add", [product, bias], node.outputs),
        ]
    domain, _, name = node.operator.rpartition(":")
    return [helper.make_node(name, node.inputs, node.outputs, domain=domain, **node.attributes)]
