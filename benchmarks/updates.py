"""What live updates cost: python benchmarks/updates.py BEIR_FOLDER

Indexes are on disk, and every write is durable. In the hybrid case, the bulk of the passages bring
random vectors, which saves hours of embedding; each timed upsert and query runs the real model.
Two indexes that are compared take turns, so that they share the machine's noise.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np

from hybrid_retriever import HybridRetriever

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
Row = tuple[str, float, float]  # a figure, its milliseconds, and its baseline's


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds corpus.jsonl and queries.jsonl")
    parser.add_argument("--passages", type=int, default=230_000, help="the small index has 1%%")
    parser.add_argument("--adds", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--only", choices=["keywords", "hybrid"])
    parser.add_argument("--slowest", action="store_true", help="only time --adds single upserts")
    options = parser.parse_args()
    texts = read_texts(options.folder / "corpus.jsonl", options.passages)
    queries = read_texts(options.folder / "queries.jsonl", options.rounds)
    for name, model in {"keywords": None, "hybrid": MODEL}.items():
        if options.only in (None, name):
            with tempfile.TemporaryDirectory() as scratch:
                bench = Bench(Path(scratch), model, texts, queries)
                print(f"{name}: {bench.slowest_upsert(options.adds)}", flush=True)
                for what, ms, baseline in () if options.slowest else bench.run(options.adds):
                    figures = f"{ms:.3g} ms against {baseline:.3g} ms = {ms / baseline:.2f}x"
                    print(f"{name}: {what}: {figures}", flush=True)


class Bench:
    def __init__(self, scratch: Path, model: str | None, texts: list[str], queries: list[str]):
        self.scratch, self.model, self.texts, self.queries = scratch, model, texts, queries
        self.vectors: Any = [None] * len(texts)
        if model:
            dimension = HybridRetriever(model=model).embed("a query").shape[1]
            self.vectors = np.random.default_rng(0).standard_normal((len(texts), dimension), "f")

    def run(self, adds: int) -> Iterator[Row]:
        size = len(self.texts)
        large = self.build(size)
        large.save(copy := self.scratch / "copy")
        yield from self.upserts(self.build(size // 100), HybridRetriever(copy))
        yield self.after_single_adds(self.build(adds), adds)
        yield self.after_single_adds(large, adds)

    def build(self, size: int) -> HybridRetriever:
        retriever = HybridRetriever(tempfile.mkdtemp(dir=self.scratch), model=self.model)
        retriever.add(map(self.document, range(size)))
        return retriever

    def document(self, number: int) -> dict[str, Any]:
        return {"id": number, "text": self.texts[number], "embedding": self.vectors[number]}

    def slowest_upsert(self, upserts: int) -> str:
        """Each brings its own vector, so that the time is the index's and not the model's."""
        size = len(self.texts)
        retriever = self.build(size)
        times, processor = [], []
        for number in range(upserts):
            document = self.document(number * 7919 % size)
            document["text"] += " Revised."
            started = time.process_time()
            times.append(milliseconds(partial(retriever.add, document)))
            processor.append(1000 * (time.process_time() - started))
        return (
            f"{upserts:,} single upserts into {size:,}: median {median(times):.3g} ms, slowest "
            f"{max(times):.0f} ms ({max(processor):.0f} ms of CPU); "
            f"{retriever.info()['segments']} segments after"
        )

    def after_single_adds(self, fresh: HybridRetriever, adds: int) -> Row:
        size = len(fresh)
        grown = self.build(size - adds)
        for number in range(size - adds, size):
            grown.add(self.document(number))
        self.warm(grown, fresh)
        searches = [
            [milliseconds(partial(each.search, query)) for each in (grown, fresh)]
            for query in self.queries
        ]
        segments = f"{grown.info()['segments']} segments against {fresh.info()['segments']}"
        after, baseline = map(median, zip(*searches, strict=True))
        return f"search in {size:,} after {adds:,} single adds ({segments})", after, baseline

    def upserts(self, small: HybridRetriever, large: HybridRetriever) -> Iterator[Row]:
        self.warm(small, large)
        usual = [milliseconds(partial(large.search, query)) for query in self.queries]
        into_small, into_large, first = [], [], []
        for number, query in enumerate(self.queries):
            text = f"{self.texts[-number]} Revised."
            for retriever, times in ((small, into_small), (large, into_large)):
                id = number * 7919 % len(retriever)  # spread over all segments
                times.append(milliseconds(partial(retriever.add, {"id": id, "text": text})))
            first.append(milliseconds(partial(large.search, query)))
        sizes = f"{len(large):,} against {len(small):,}"
        yield f"upsert into {sizes}, median", median(into_large), median(into_small)
        yield f"upsert into {sizes}, mean with merges", mean(into_large), mean(into_small)
        yield "first search after it against a usual one, median", median(first), median(usual)

    def warm(self, *retrievers: HybridRetriever) -> None:
        for retriever in retrievers:
            for query in self.queries:
                retriever.search(query)


def read_texts(file: Path, most: int) -> list[str]:
    with file.open(encoding="utf-8") as lines:
        return [json.loads(line)["text"] for line in islice(lines, most)]


def milliseconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - start)


if __name__ == "__main__":
    main()
