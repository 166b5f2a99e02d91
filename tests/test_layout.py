"""The layout that docs/architecture.md describes."""

import ast
from collections import Counter
from pathlib import Path

import hybrid_retriever

PACKAGE = Path(hybrid_retriever.__file__).parent
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}
# Each imports only from the lines above its own.
LAYERS = """
    origin cache parallel
    errors documents merge_policy jit timing
    limits calls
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


def imported(tree):
    """The parts of the package that a module imports, at its top or later."""
    for node in ast.walk(tree):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        yield from (name.split(".")[1] for name in names if name.startswith("hybrid_retriever."))


def test_imports_run_one_way():
    for path, tree in TREES.items():
        own = Path(path.parts[0]).stem
        for other in set(imported(tree)) - {own}:
            assert LEVELS[other] < LEVELS[own], f"{path} imports {other}"
            assert (own, other) != ("dense", "sparse"), "the legs know nothing of each other"


def test_no_two_classes_share_a_name():
    classes = (node for tree in TREES.values() for node in tree.body)
    names = Counter(node.name for node in classes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []


def test_the_outer_layers_use_no_private_attributes():
    for path, tree in TREES.items():
        if path.parts[0] in ("cli", "service", "sync", "integrations", "evaluation"):
            for node in ast.walk(tree):
                if isinstance(node, ast.Attribute) and "retriever" in ast.unparse(node.value):
                    assert node.attr[0] != "_" or node.attr == "__name__", (
                        f"{path}: {ast.unparse(node)}"
                    )
