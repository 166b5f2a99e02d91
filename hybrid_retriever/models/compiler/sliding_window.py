"""Attention in a sliding window. A long text computes only a band of its scores, in blocks."""

from typing import Any

import numpy as np
from onnx.parser import parse_graph

from hybrid_retriever.models.compiler.graph import Graph, Node

BLOCKS = 4  # more would waste fewer scores, but copy each key more often
# Added to scores outside the window. It leaves them a share far below float32's rounding, yet does
# not make `exp` underflow, as minus infinity would: on x86 that triples the time of attention.
PENALTY = -50.0

WHOLE = """
    origin = Constant <value_ints = [0, 0]> ()
    mask_end = Concat <axis = 0> ("{query_count}", "{key_count}")
    mask = Slice ("{mask}", origin, mask_end)
    result = Attention <{attributes}> ("{query}", "{key}", "{value}", mask)
"""
SHARED = """
    zero = Constant <value_ints = [0]> ()
    by_row = Constant <value_ints = [1]> ()
    blocks = Constant <value_ints = [{blocks}]> ()
    reach = Constant <value_ints = [{reach}]> ()
    start0 = Constant <value_ints = [0]> ()
"""
# The queries from start{n} to start{next}, with the keys that they reach.
BLOCK = """
    done{n} = Constant <value_ints = [{next}]> ()
    scaled{n} = Mul ("{query_count}", done{n})
    start{next} = Div (scaled{n}, blocks)
    before{n} = Sub (start{n}, reach)
    after{n} = Add (start{next}, reach)
    key_start{n} = Max (before{n}, zero)
    key_end{n} = Min (after{n}, "{key_count}")
    mask_start{n} = Concat <axis = 0> (start{n}, key_start{n})
    mask_end{n} = Concat <axis = 0> (start{next}, key_end{n})
    mask{n} = Slice ("{mask}", mask_start{n}, mask_end{n})
    query{n} = Slice ("{query}", start{n}, start{next}, by_row)
    key{n} = Slice ("{key}", key_start{n}, key_end{n}, by_row)
    value{n} = Slice ("{value}", key_start{n}, key_end{n}, by_row)
    block{n} = Attention <{attributes}> (query{n}, key{n}, value{n}, mask{n})
"""


def pop_window_radii(graph: Graph) -> dict[Node, int]:
    """Remove each attention's window, and return how far to each side it reached."""
    windowed = [node for node in graph.nodes("Attention") if "reach" in node.attributes]
    return {node: node.attributes.pop("reach") for node in windowed}


def apply_windows(graph: Graph, radii: dict[Node, int], most_tokens: int) -> None:
    """Give each attention its window."""
    positions = np.arange(most_tokens)
    distances = np.abs(positions[:, None] - positions)
    masks = {
        reach: graph.constant(np.where(distances <= reach, 0, PENALTY).astype(np.float32))
        for reach in set(radii.values())
    }
    for node, reach in radii.items():
        query, key, value = node.inputs
        names = {
            "query": query,
            "key": key,
            "value": value,
            "query_count": graph.add("Shape", query, start=1, end=2),
            "key_count": graph.add("Shape", key, start=1, end=2),
            "mask": masks[reach],
            "attributes": ", ".join(f"{name} = {each}" for name, each in node.attributes.items()),
        }
        # From this length, blocks save more time on scores than they spend on copies.
        is_long = graph.add("Greater", names["query_count"], [max(3 * reach, BLOCKS)])
        whole = _branch(WHOLE.format(**names))
        banded = _in_blocks(reach, names)
        graph.replace(node.output, graph.add("If", is_long, then_branch=banded, else_branch=whole))


def _in_blocks(reach: int, names: dict[str, str]) -> Any:
    text = SHARED.format(blocks=BLOCKS, reach=reach)
    text += "".join(BLOCK.format(n=n, next=n + 1, **names) for n in range(BLOCKS))
    blocks = ", ".join(f"block{n}" for n in range(BLOCKS))
    return _branch(f"{text} result = Concat <axis = 1> ({blocks})")


def _branch(text: str) -> Any:
    return parse_graph(f"branch () => (result) {{ {text} }}")
