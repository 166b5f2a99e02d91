"""Computes only the rows, one for each token, that a graph's output depends on."""

import math
from collections import defaultdict

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.runtime.failures import is_shortage
from hybrid_retriever.runtime.graph import Feed, Graph, Node
from hybrid_retriever.runtime.projections import ROTATION

# A row of their result depends only on the same row of their inputs.
ROW_WISE = {"Linear", "LayerNormalization", ROTATION, "Cast"}
ROW_WISE |= {"Add", "Sub", "Mul", "Div", "Pow", "Gelu", "Relu", "Sigmoid", "Tanh", "Erf"}


def drop_unread_rows(graph: Graph, reaches: dict[Node, int], sample: Feed) -> None:
    """If only the first token is read, the last layer needs one row, and others may need few.

    `reaches` says how far to each side an attention with a window looks.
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
            around = rows + reaches.get(node, math.inf)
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
    """Poolings are many, so this is found by trying."""
    first_row = _first_rows(graph, tensor, 1)
    readers = graph.readers()[tensor]
    graph.replace(tensor, first_row, readers)
    try:
        [found] = graph.observe([graph.output], [sample])[graph.output]
    except Exception as error:  # it looked for another row
        if is_shortage(error):
            raise
        return False
    finally:
        graph.replace(first_row, tensor, readers)
    return found.shape == expected.shape and np.allclose(found, expected, atol=1e-4)
