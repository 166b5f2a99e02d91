"""What a cluster adds to a query, and a shard's unit costs."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.results import figure, hardware, table
from benchmarks.timing import in_turns
from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.documents import Array
from hybrid_retriever.evaluation.label_files import read_beir
from hybrid_retriever.models.transformer import TransformerEncoder
from hybrid_retriever.settings import DEFAULT_MODEL
from hybrid_retriever.store.records import BATCH_DOCUMENTS, checked_records
from tests import local_ray

CHARACTERS = 600  # of a passage, at most


class RandomEncoder:
    """Costs next to nothing, so that all else shows. These are the hardest vectors to scan."""

    name = "random"

    def __init__(self, dimension: int) -> None:
        self._dimension = dimension
        self._rng = np.random.default_rng(0)

    def encode_documents(self, texts: Sequence[str]) -> Array:
        return self._rng.standard_normal((len(texts), self._dimension), np.float32)

    encode_queries = encode_documents


class Costs(NamedTuple):
    """CPU seconds and bytes, for one passage."""

    embed: float
    index: float
    feed: float
    search: float
    memory: float
    disk: float


class Overhead(NamedTuple):
    """Milliseconds, for one query."""

    latency: dict[str, float]
    driver_for_each_shard: float


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def searching(retriever: Any, queries: Sequence[str]) -> float:
    """CPU seconds of this process for a query: the least of three passes."""
    passes = [cpu_seconds(lambda: [*map(retriever.search, queries)]) for _ in range(3)]
    return min(passes) / len(queries)


def unit_costs(documents: list[Document], queries: list[str], model: Any, folder: Path) -> Costs:
    sample = [document.text for document in documents[:100]]
    dimension = model.encode_documents(sample[:2]).shape[1]
    embed = cpu_seconds(lambda: model.encode_documents(sample)) / len(sample)
    count, quarter = len(documents), len(documents) // 4
    feed = cpu_seconds(lambda: sum(1 for _ in checked_records(documents))) / count
    index, times = 0.0, []
    with HybridRetriever(folder, model=RandomEncoder(dimension)) as shard:
        for part in (documents[:quarter], documents[quarter:]):
            for first in range(0, len(part), BATCH_DOCUMENTS):  # as an ingest does, merges and all
                index += cpu_seconds(partial(shard.add, part[first : first + BATCH_DOCUMENTS]))
            shard.compact()
            times.append(searching(shard, queries))
    memory, disk = (sum(f.stat().st_size for f in folder.glob(p)) for p in ("*.segment", "*"))
    search = (times[1] - times[0]) / (count - quarter)  # the part that grows with the shard
    return Costs(embed, index / count, feed, search, memory / count, disk / count)


def overhead(documents: list[Document], queries: list[str], folder: Path) -> Overhead:
    from hybrid_retriever.cluster import ClusterRetriever

    with local_ray.two_nodes():
        systems: dict[str, Any] = {
            "a single index": HybridRetriever(folder / "0", model=RandomEncoder(384)),
            "1 shard": ClusterRetriever(folder / "1", 1, model=RandomEncoder(384)),
            "3 shards": ClusterRetriever(folder / "3", 3, model=RandomEncoder(384)),
        }
        for system in systems.values():
            system.add(documents)
        searches = {name: system.search for name, system in systems.items()}
        timed = in_turns(searches, queries * 3, warm_up=queries[:10], turn=25)
        one, three = (searching(systems[name], queries) for name in ("1 shard", "3 shards"))
    return Overhead({name: each.median_ms for name, each in timed.items()}, 500 * (three - one))


def measured(costs: Costs, extra: Overhead) -> str:
    rows = [
        *((f"hybrid query, median, on {name}", ms, "ms") for name, ms in extra.latency.items()),
        ("query: driver's CPU for each further shard", extra.driver_for_each_shard, "ms"),
        ("query: shard's CPU for each million passages", 1e9 * costs.search, "ms"),
        ("ingest: embedding a passage", 1e3 * costs.embed, "ms of CPU"),
        ("ingest: indexing a passage, with merges", 1e3 * costs.index, "ms of CPU"),
        ("ingest: checking a passage on the driver", 1e3 * costs.feed, "ms of CPU"),
        ("segment files, for a passage", costs.memory, "bytes"),
        ("whole folder, for a passage", costs.disk, "bytes"),
    ]
    return table(["measured", "cost"], ([name, f"{figure(n)} {unit}"] for name, n, unit in rows))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__)
    parser.add_argument("folder", type=Path, help="a BEIR folder, whose texts are used in a cycle")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="(default: %(default)s)")
    parser.add_argument("--passages", type=int, default=100_000, help="(default: %(default)s)")
    given = parser.parse_args()
    model = TransformerEncoder(given.model)  # now, as there is no network where Ray runs
    if not local_ray.is_isolated():
        command = [sys.executable, "-m", "benchmarks.cluster", *sys.argv[1:]]
        return int(local_ray.run_isolated(command).returncode)

    collection = read_beir(given.folder)
    texts = islice(cycle(each.text[:CHARACTERS] for each in collection.documents), given.passages)
    # A number makes each text new, so that no vector is used again.
    documents = [Document(f"{text} {number}", str(number)) for number, text in enumerate(texts)]
    queries = list(collection.queries.values())[:100]
    with tempfile.TemporaryDirectory() as folder:
        costs = unit_costs(documents, queries, model, Path(folder, "shard"))
        extra = overhead(documents[:5000], queries, Path(folder))
    length = sum(len(document.text) for document in documents) / len(documents)
    print(f"{hardware()}\n{given.model}, {len(documents):,} passages of {length:.0f} characters\n")
    print(measured(costs, extra))
    return 0


if __name__ == "__main__":
    sys.exit(main())
