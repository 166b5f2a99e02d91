"""Time every feature through every interface, on a small and a large input."""

import argparse
import csv
import tempfile
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from benchmarks import interfaces
from benchmarks.collection import derive
from benchmarks.interfaces import BOOK, Workspace
from benchmarks.peers import joined
from benchmarks.results import figure, hardware, table
from benchmarks.timing import in_turns
from benchmarks.vectors import CachedEncoder
from hybrid_retriever import HybridRetriever
from hybrid_retriever.documents import Array
from hybrid_retriever.evaluation.label_files import CorpusFile
from hybrid_retriever.models.encoders import SHORT_NAMES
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
SECTIONS = 100  # of the book
REAL_VECTORS = 2_000


class BlendingEncoder(CachedEncoder):
    """Gives each passage a blend of real vectors, so that a large index is made in minutes."""

    def __init__(self, model: str, texts: Sequence[str]) -> None:
        super().__init__(model)
        real = CachedEncoder(model).encode_documents(texts[:REAL_VECTORS])
        real /= np.linalg.norm(real, axis=1, keepdims=True)
        self._vectors = cycle(derive(real, len(texts)))

    def _run(self, texts: Sequence[Any], **options: Any) -> Array:
        return np.stack([next(self._vectors) for _ in texts])


@contextmanager
def workspace(texts: Sequence[str], model: str) -> Iterator[Workspace]:
    """The questions are the documents' opening words: fit for timing, not for judging."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        (root / "files").mkdir()
        for number, text in enumerate(texts):
            (root / "files" / f"{number}.txt").write_text(text, "utf-8")
        sections = (f"# Section {n}\n\n{text}\n\n" for n, text in enumerate(texts[:SECTIONS]))
        (root / BOOK).write_text("".join(sections), "utf-8")
        _write_scan(root / "scan.pdf", " ".join(texts[:SECTIONS]))
        documents = list(read(root / "files"))
        labels = [(" ".join(d.text.split()[:10]), d.id) for d in documents[:MOST_QUESTIONS]]
        _write_csv(root / "labels.csv", [("question", "id"), *labels])
        _write_csv(root / "table.csv", [("id", "text"), *enumerate(texts)])
        with HybridRetriever(root / "index", model=BlendingEncoder(model, texts)) as retriever:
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
    add("--skip", nargs="+", default=[], metavar="FEATURE", help="features to leave out")
    add("--model", default="fast", help="default: %(default)s")
    given = parser.parse_args(arguments)
    corpus = islice(CorpusFile(given.folder / "corpus.jsonl"), max(given.sizes))
    texts = [joined(document.title, document.text) for document in corpus]
    sizes = sorted({min(size, len(texts)) for size in given.sizes})
    if sizes[0] < LEAST_DOCUMENTS:
        parser.error(f"each size needs at least {LEAST_DOCUMENTS} documents")

    cells: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for size in sizes:
        with workspace(texts[:size], SHORT_NAMES.get(given.model, given.model)) as space:
            for interface in given.only:
                for name, cost in measure(space, interface, given.skip).items():
                    cells[name][interface].append(figure(cost))
    print(f"{hardware()}\n")
    print(
        f"Milliseconds with {' / '.join(f'{size:,}' for size in sizes)} documents and "
        f"{given.model}; evaluate and tune have a question for each, up to {MOST_QUESTIONS}.\n"
    )
    rows = ([name, *(" / ".join(row[each]) for each in given.only)] for name, row in cells.items())
    print(table(["feature", *given.only], rows))


def _write_scan(file: Path, text: str) -> None:
    """A PDF whose one page is a picture of 40 lines, at 200 dpi."""
    page = Image.new("L", (1700, 2200), "white")
    lines = "\n".join(textwrap.wrap(text, 80)[:40])
    ImageDraw.Draw(page).multiline_text((150, 150), lines, "black", font_size=32, spacing=14)
    page.save(file, resolution=200)


def _write_csv(file: Path, rows: Iterable[Sequence[object]]) -> None:
    with file.open("w", encoding="utf-8", newline="") as output:
        csv.writer(output).writerows(rows)


if __name__ == "__main__":
    main()
