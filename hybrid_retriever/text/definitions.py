"""Finds the definitions in source code, and the sections that they divide it into."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from tree_sitter import Node, Parser, QueryCursor
from xxhash import xxh3_64_intdigest

from hybrid_retriever.documents import Passage
from hybrid_retriever.text.grammars import grammar

LONGEST_SOURCE = 2_000_000  # characters; a larger file is generated, and is cut as plain text
DEEPEST = 60  # in the syntax tree
WIDEST_ERROR = 20_000  # tokens that fit no rule; a query takes quadratic time over them
LONGEST_NAME = 200
DEFINING = {"function", "type", "value"}
KINDS = {*DEFINING, "declaration", "scope"}
CLOSING = re.compile(r"(?:#\s*(?:if|el|endif).*+|\W)*+")  # only brackets and conditionals


class Definition(NamedTuple):
    """Whole lines, from its comments and decorators on."""

    start: int
    end: int
    name_at: int
    kind: str
    path: tuple[str, ...]  # its owner, if it names one, and its own name


def find_definitions(text: str, language: str) -> list[Definition]:
    """In order, the outer before the inner. What the parser cannot read is left out."""
    if len(text) > LONGEST_SOURCE:
        return []
    parsed, query = grammar(language)
    tree = Parser(parsed).parse(text.encode())
    tops = [tree.root_node, *tree.root_node.children]
    if any(node.is_error and node.child_count > WIDEST_ERROR for node in tops):
        return []
    cursor = QueryCursor(query)
    cursor.set_max_start_depth(DEEPEST)
    matches = [captures for _, captures in cursor.matches(tree.root_node)]
    lines = text.split("\n")
    starts = [0, *accumulate(len(line) + 1 for line in lines)]
    leads = dict(_leads([each["lead"][0] for each in matches if "lead" in each], lines))
    definitions = []
    for captures in matches:
        for kind in KINDS & captures.keys():
            first, last = _rows(captures[kind][0])
            while first in leads:
                first = leads[first]
            named = [*captures.get("owner", ()), *captures["name"]]
            path = tuple((node.text or b"").decode()[:LONGEST_NAME] for node in named)
            end, name_at = min(starts[last + 1], len(text)), starts[_rows(named[-1])[0]]
            definitions.append(Definition(starts[first], end, name_at, kind, path))
    return sorted(definitions, key=lambda each: (each.start, -each.end, each.kind, each.path))


def code_sections(
    text: str, definitions: list[Definition], fits: Callable[[int, int], bool]
) -> list[Passage]:
    """Cover `text`. A function that `fits` in a passage keeps the definitions inside it."""
    found: list[Passage] = []
    around = [Definition(0, len(text), 0, "file", ())]
    at = 0

    def close(end: int) -> None:
        nonlocal at
        if found and CLOSING.fullmatch(text, at, end):
            found[-1] = found[-1]._replace(end=end)
        else:
            found.append(Passage(at, end, tuple(name for each in around for name in each.path)))
        at = end

    for definition in definitions:
        while len(around) > 1 and around[-1].end <= definition.start:
            close(around[-1].end)
            around.pop()
        outer = around[-1]
        is_inside = outer.start < definition.start or outer.kind == "file"
        if definition.kind == "value" or not is_inside or definition.end > outer.end:
            continue
        if outer.kind == "function" and fits(outer.start, outer.end):
            continue
        if outer.kind != "scope" or at > outer.start:  # a scope's opening says nothing by itself
            close(definition.start)
        around.append(definition)
    while around:
        close(around[-1].end)
        around.pop()
    return found


def with_names(passages: list[Passage], definitions: list[Definition]) -> list[Passage]:
    """Tell each passage the names whose defining line starts in it."""
    names: defaultdict[int, dict[str, None]] = defaultdict(dict)
    for each in definitions:
        if each.kind in DEFINING:
            names[bisect_right(passages, each.name_at, key=attrgetter("end"))][each.path[-1]] = None
    return [passage._replace(defines=tuple(names[at])) for at, passage in enumerate(passages)]


def definition_mark(name: str) -> str:
    """The word under which the keyword index lists a name's definitions.

    It is a number, so that no analyzer folds it, stems it or takes it apart.
    """
    return str(xxh3_64_intdigest(name.replace("::", ".").encode()) | 1 << 63)


def definition_marks(passage: Passage) -> list[str]:
    """A method is listed with its class, and without."""
    names = {name.rpartition("::")[2].lstrip("#") for name in passage.defines}
    if passage.headings and passage.headings[-1] in passage.defines:
        names |= {passage.headings[-1], ".".join(passage.headings[-2:])}
    return sorted(set(map(definition_mark, names)))


def _leads(nodes: list[Node], lines: list[str]) -> Iterator[tuple[int, int]]:
    """For each that has its lines to itself: the row that it leads to, and its own first row."""
    for node in nodes:
        first, last = _rows(node)
        before = lines[first][: node.start_point[1]] if node.start_point[1] < 200 else "code"
        if before.strip() in ("", "template"):
            yield last + 1, first
            # A blank line may follow a comment, but what opens a file is about all of it.
            if first and last + 1 < len(lines) and not lines[last + 1].strip():
                yield last + 2, first


def _rows(node: Node) -> tuple[int, int]:
    """A node that takes in its line end does not reach the next row."""
    (first, _), (last, column) = node.start_point, node.end_point
    return first, last if column else max(first, last - 1)
