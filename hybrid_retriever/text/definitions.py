"""Finds the definitions in source code, and the sections that they divide it into."""

import functools
import importlib
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from tree_sitter import Language, Node, Parser, Query, QueryCursor
from xxhash import xxh3_64_intdigest

from hybrid_retriever.documents import Passage

LONGEST_SOURCE = 2_000_000  # characters; a larger file is generated, and is cut as plain text
DEEPEST = 60  # in the syntax tree
WIDEST_ERROR = 20_000  # tokens that fit no rule; a query takes quadratic time over them
LONGEST_NAME = 200
DEFINING = {"function", "type", "value"}
KINDS = {*DEFINING, "declaration", "scope"}
CLOSING = re.compile(r"(?:#\s*(?:if|el|endif).*+|\W|end\b)*+")  # brackets and conditionals

# What counts as a definition in each language, as tree-sitter queries. A @function, a @type and a
# @declaration of a function get passages of their own, and a @scope only groups them. A @value
# stays with the code around it. Each has a @name, and a method may have an @owner. A @lead, such
# as a comment, belongs to the definition under it.
C = """
(function_definition declarator: [
  (function_declarator declarator: (_) @name)
  (_ (function_declarator declarator: (_) @name))
  (_ (_ (function_declarator declarator: (_) @name)))]
  (#not-match? @name "^[(]")) @function
(struct_specifier name: (_) @name body: (_)) @type
(union_specifier name: (_) @name body: (_)) @type
(enum_specifier name: (_) @name body: (_)) @type
(type_definition type: (_ body: (_)) declarator: (type_identifier) @name) @type
(type_definition type: (_ !body) declarator: (type_identifier) @name) @value
(declaration declarator: [
  (function_declarator declarator: (identifier) @name)
  (_ (function_declarator declarator: (identifier) @name))]) @declaration
(preproc_def name: (_) @name) @value
(preproc_function_def name: (_) @name) @value
(comment) @lead
"""
CPP = """
(class_specifier name: (_) @name body: (_)) @type
(template_parameter_list) @lead
"""
C_SHARP = """
[(method_declaration name: (_) @name) (constructor_declaration name: (_) @name)
 (local_function_statement name: (_) @name)] @function
[(class_declaration name: (_) @name) (interface_declaration name: (_) @name)
 (struct_declaration name: (_) @name) (enum_declaration name: (_) @name)
 (record_declaration name: (_) @name)] @type
[(property_declaration name: (_) @name) (delegate_declaration name: (_) @name)] @value
[(comment) (documentation_comment)] @lead
"""
GO = """
(function_declaration name: (_) @name) @function
(method_declaration
  receiver: (_ (_ type: [(type_identifier) @owner (_ . (type_identifier) @owner)
                         (_ (generic_type type: (_) @owner))]))
  name: (_) @name) @function
(type_spec name: (_) @name) @type
(const_spec name: (identifier) @name) @value
(source_file (var_declaration (var_spec name: (identifier) @name) @value))
(comment) @lead
"""
JAVA = """
(method_declaration name: (_) @name) @function
(constructor_declaration name: (_) @name) @function
(class_declaration name: (_) @name) @type
(interface_declaration name: (_) @name) @type
(enum_declaration name: (_) @name) @type
(record_declaration name: (_) @name) @type
(annotation_type_declaration name: (_) @name) @type
[(line_comment) (block_comment)] @lead
"""
JAVASCRIPT = """
(function_declaration name: (_) @name) @function
(generator_function_declaration name: (_) @name) @function
(method_definition name: (_) @name) @function
(variable_declarator name: (identifier) @name
  value: [(arrow_function) (function_expression !name)]) @function
(function_expression name: (_) @name) @function
(pair key: (property_identifier) @name
  value: [(arrow_function body: (statement_block)) (function_expression !name)]) @function
(assignment_expression left: (member_expression property: (_) @name (#not-eq? @name "exports"))
  right: [(arrow_function) (function_expression !name)]) @function
(class_body (_ . (property_identifier) @name value: (arrow_function)) @function)
(class_declaration name: (_) @name) @type
(class name: (_) @name) @type
(export_statement (lexical_declaration (variable_declarator name: (identifier) @name) @value))
[(comment) (decorator)] @lead
"""
TYPESCRIPT = """
(abstract_class_declaration name: (_) @name) @type
(interface_declaration name: (_) @name) @type
(enum_declaration name: (_) @name) @type
(type_alias_declaration name: (_) @name) @type
(function_signature name: (_) @name) @declaration
"""
KOTLIN = """
(function_declaration name: (_) @name) @function
[(class_declaration name: (_) @name) (object_declaration name: (_) @name)] @type
(type_alias type: (_) @name) @value
(source_file (property_declaration (variable_declaration . (identifier) @name)) @value)
[(line_comment) (block_comment)] @lead
"""
PHP = """
[(function_definition name: (_) @name) (method_declaration name: (_) @name)] @function
[(class_declaration name: (_) @name) (interface_declaration name: (_) @name)
 (trait_declaration name: (_) @name) (enum_declaration name: (_) @name)] @type
(const_declaration (const_element . (name) @name)) @value
(comment) @lead
"""
PYTHON = """
(function_definition name: (_) @name) @function
(class_definition name: (_) @name) @type
(module (expression_statement (assignment left: (identifier) @name) @value))
[(comment) (decorator)] @lead
"""
RUBY = """
[(method name: (_) @name) (singleton_method name: (_) @name)] @function
[(class name: (_) @name) (module name: (_) @name)] @type
(assignment left: (constant) @name) @value
(comment) @lead
"""
RUST = """
(function_item name: (_) @name) @function
(function_signature_item name: (_) @name) @function
(macro_definition name: (_) @name) @function
(struct_item name: (_) @name) @type
(enum_item name: (_) @name) @type
(union_item name: (_) @name) @type
(trait_item name: (_) @name) @type
(impl_item type: [(type_identifier) @name (_ type: (_) @name)]) @scope
(const_item name: (_) @name) @value
(static_item name: (_) @name) @value
(source_file (type_item name: (_) @name) @value)
[(line_comment) (block_comment) (attribute_item)] @lead
"""
# By file endings: the grammar's package and function, and the query.
GRAMMARS = {
    "c": ("c", "language", C),
    "cc cpp cu cxx h hh hpp": ("cpp", "language", C + CPP),  # this also reads C's headers
    "cs": ("c_sharp", "language", C_SHARP),
    "go": ("go", "language", GO),
    "java": ("java", "language", JAVA),
    "cjs js jsx mjs": ("javascript", "language", JAVASCRIPT),
    "kt kts": ("kotlin", "language", KOTLIN),
    "php": ("php", "language_php", PHP),
    "py pyi": ("python", "language", PYTHON),
    "rb": ("ruby", "language", RUBY),
    "rs": ("rust", "language", RUST),
    "tsx": ("typescript", "language_tsx", JAVASCRIPT + TYPESCRIPT),
    "cts mts ts": ("typescript", "language_typescript", JAVASCRIPT + TYPESCRIPT),
}
CODE_ENDINGS = {end: grammar for ends, grammar in GRAMMARS.items() for end in ends.split()}


class Definition(NamedTuple):
    """Whole lines, from its comments and decorators on."""

    start: int
    end: int
    name_at: int
    kind: str
    path: tuple[str, ...]  # its owner, if it names one, and its own name


def find_definitions(text: str, ending: str) -> list[Definition]:
    """In order, the outer before the inner. What the parser cannot read is left out."""
    if len(text) > LONGEST_SOURCE:
        return []
    parsed, query = _grammar(*CODE_ENDINGS[ending])
    tree = Parser(parsed).parse(text.encode())
    tops = [tree.root_node, *tree.root_node.children]
    if any(node.is_error and node.child_count > WIDEST_ERROR for node in tops):
        return []
    cursor = QueryCursor(query)
    cursor.set_max_start_depth(DEEPEST)
    matches = [captures for _, captures in cursor.matches(tree.root_node)]
    lines = text.split("\n")
    starts = [0, *accumulate(len(line) + 1 for line in lines)]
    leads = dict(_leading_rows([each["lead"][0] for each in matches if "lead" in each], lines))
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
    return str(xxh3_64_intdigest(name.replace("::", ".").rstrip("?!").encode()) | 1 << 63)


def definition_marks(passage: Passage) -> list[str]:
    """A method is listed with its class, and without."""
    names = {name.rpartition("::")[2].lstrip("#") for name in passage.defines}
    if passage.headings and passage.headings[-1] in passage.defines:
        names |= {passage.headings[-1], ".".join(passage.headings[-2:])}
    return sorted(set(map(definition_mark, names)))


def _leading_rows(nodes: list[Node], lines: list[str]) -> Iterator[tuple[int, int]]:
    """For each comment or decorator on lines of its own: the row after it, and its first row."""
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


@functools.cache
def _grammar(package: str, function: str, query: str) -> tuple[Language, Query]:
    module = importlib.import_module(f"tree_sitter_{package}")
    language = Language(getattr(module, function)())
    return language, Query(language, query)
