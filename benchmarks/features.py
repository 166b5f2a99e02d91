"""Time every feature through every interface, on a small and a large input."""

import argparse
import csv
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from benchmarks import interfaces
from benchmarks.interfaces import Workspace
from benchmarks.peers import joined
from benchmarks.results import figure, hardware, table
from benchmarks.timing import in_turns
from benchmarks.vectors import MINILM, CachedEncoder
from hybrid_retriever import HybridRetriever
from hybrid_retriever.evaluation.label_files import CorpusFile
from hybrid_retriever.readers import read
from hybrid_retriever.sync import sync

# The module that each needs, and how many rounds it gets after one to warm up.
INTERFACES = {
    "python": (interfaces.python, "hybrid_retriever", 3),
    "command": (interfaces.command, "hybrid_retriever", 1),
    "langchain": (interfaces.langchain, "langchain_core", 3),
    "llama-index": (interfaces.llama_index, "llama_index", 3),
    "haystack": (interfaces.haystack, "haystack", 3),
    "mcp": (interfaces.mcp, "mcp", 3),
    "service": (interfaces.service, "fastapi", 3),
}
LONG = 3  # seconds; such a job needs no warming up, and is run once
LEAST_DOCUMENTS = 10
MOST_QUESTIONS = 100


@contextmanager
def workspace(texts: Sequence[str], model: str) -> Iterator[Workspace]:
    """The questions are the documents' opening words: fit for timing, not for judging."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        (root / "files").mkdir()
        for number, text in enumerate(texts):
            (root / "files" / f"{number}.txt").write_text(text, "utf-8")
        documents = list(read(root / "files"))
        labels = [(" ".join(d.text.split()[:10]), d.id) for d in documents[:MOST_QUESTIONS]]
        _write_csv(root / "labels.csv", [("question", "id"), *labels])
        _write_csv(root / "table.csv", [("id", "text"), *enumerate(texts)])
        with HybridRetriever(root / "index", model=CachedEncoder(model)) as retriever:
            sync(retriever, [root / "files"])
        with HybridRetriever(root / "index") as retriever:
            yield Workspace(root, model, retriever, documents, [label[0] for label in labels])


def measure(space: Workspace, interface: str, skipped: Sequence[str]) -> dict[str, float]:
    """Median milliseconds for each feature. A job that gives nothing has not done its work."""
    start, _, rounds = INTERFACES[interface]
    costs = {}
    with start(space) as jobs:
        for name, job in jobs.items():
            if name not in skipped:
                timed = in_turns({name: job}, [0])[name]
                if timed.seconds[0] < LONG:
                    timed = in_turns({name: job}, range(1, rounds + 1))[name]
                if not all(timed.results):
                    raise RuntimeError(f"{name} through {interface} gave no result")
                costs[name] = timed.median_ms
    return costs


def main(arguments: Sequence[str] | None = None) -> None:
    installed = [name for name, (_, module, _) in INTERFACES.items() if find_spec(module)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="a BEIR folder, for its documents")
    add("--sizes", nargs="+", type=int, default=[1000], metavar="N", help="default: 1000")
    add("--only", nargs="+", choices=installed, default=installed, help="interfaces to time")
    add("--no-rerank", action="store_true", help="it needs a second model")
    add("--model", default=MINILM, help="default: %(default)s")
    given = parser.parse_args(arguments)
    corpus = islice(CorpusFile(given.folder / "corpus.jsonl"), max(given.sizes))
    texts = [joined(document.title, document.text) for document in corpus]
    sizes = sorted({min(size, len(texts)) for size in given.sizes})
    if sizes[0] < LEAST_DOCUMENTS:
        parser.error(f"each size needs at least {LEAST_DOCUMENTS} documents")

    cells: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for size in sizes:
        with workspace(texts[:size], given.model) as space:
            for interface in given.only:
                for name, cost in measure(space, interface, ["rerank"] * given.no_rerank).items():
                    cells[name][interface].append(figure(cost))
    print(f"{hardware()}\n")
    print(
        f"Milliseconds with {' / '.join(f'{size:,}' for size in sizes)} documents and "
        f"{given.model}; evaluate and tune have a question for each, up to {MOST_QUESTIONS}.\n"
    )
    rows = ([name, *(" / ".join(row[each]) for each in given.only)] for name, row in cells.items())
    print(table(["feature", *given.only], rows))


def _write_csv(file: Path, rows: Iterable[Sequence[object]]) -> None:
    with file.open("w", encoding="utf-8", newline="") as output:
        csv.writer(output).writerows(rows)


if __name__ == "__main__":
    main()
