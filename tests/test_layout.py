"""The layout that docs/architecture.md describes."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import hybrid_retriever

PACKAGE = Path(hybrid_retriever.__file__).parent
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}
# Each imports only from the lines above its own.
LAYERS = """
    origin cache parallel forks
    errors documents merge_policy jit timing
    limits calls processes
    fusion metadata text
    filters sparse readers
    settings
    dense
    models
    store
    write search
    context options
    backend plain
    reader
    retriever
    evaluation
    sync integrations cluster
    service
    cli
    __init__ __main__
"""
LEVELS = {name: level for level, line in enumerate(LAYERS.splitlines()) for name in line.split()}


NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}  # public, despite the underscore
MODULES = {
    ".".join([PACKAGE.name, *path.with_suffix("").parts]).removesuffix(".__init__"): tree
    for path, tree in TREES.items()
}


def imported_modules(node, in_functions=True):
    """The package's modules that are imported under `node`, if only for type checking."""
    names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
    if isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        whole = (f"{node.module}.{alias.name}" for alias in node.names)
        names = [name if name in MODULES else node.module for name in whole]
    yield from filter(MODULES.__contains__, names)
    if in_functions or not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        for child in ast.iter_child_nodes(node):
            yield from imported_modules(child, in_functions)


def part_of(path):
    return Path(path.parts[0]).stem


def private_names(tree):
    """(those that a module defines, those that it reaches in other objects and modules)"""
    defined, used = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            used.update(alias.name for alias in node.names)
    return [{n for n in names if n[0] == "_" and n[-1] != "_"} for names in (defined, used)]


def test_imports_run_one_way():
    for path, tree in TREES.items():
        own = part_of(path)
        for other in {f"{name}.__init__".split(".")[1] for name in imported_modules(tree)} - {own}:
            assert LEVELS[other] < LEVELS[own], f"{path} imports {other}"
            assert (own, other) != ("dense", "sparse"), "the legs know nothing of each other"


def test_no_modules_import_each_other_in_a_cycle():
    graph = {name: {*imported_modules(tree, in_functions=False)} for name, tree in MODULES.items()}
    assert len([*TopologicalSorter(graph).static_order()]) == len(MODULES)  # or it names the cycle


def test_no_two_classes_share_a_name():
    classes = (node for tree in TREES.values() for node in tree.body)
    names = Counter(node.name for node in classes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []


def test_no_part_uses_a_private_name_of_another():
    owners = {}
    for path, tree in TREES.items():
        for name in private_names(tree)[0]:
            owners.setdefault(name, set()).add(part_of(path))
    for path, tree in TREES.items():
        defined, used = private_names(tree)
        # Both retrievers derive from `Reader`.
        allowed = {part_of(path), "reader"} if path.name == "retriever.py" else {part_of(path)}
        for name in used - defined - NAMED_TUPLE:
            assert owners.get(name, allowed) & allowed, f"{path} uses {name} of {owners[name]}"


def test_no_private_name_is_reached_through_a_string():
    private = set().union(*(private_names(tree)[0] for tree in TREES.values()))
    for path, tree in TREES.items():
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            strings = {each.value for each in call.args if isinstance(each, ast.Constant)}
            assert not strings & private - NAMED_TUPLE, f"{path}: {ast.unparse(call)}"
