"""Sections that time each leg alone. With OMP_NUM_THREADS=1, all run on one thread."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import faiss
import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.collection import Collection
from benchmarks.peers import DEPTH, Bm25q, Bm25s, Tantivy, recall_among
from benchmarks.results import OURS, Row
from benchmarks.timing import Systems, in_turns
from hybrid_retriever import BM25Index, DenseIndex

ROUNDS = 3
KEYWORD_PEERS = {"bm25s": Bm25s, "bm25q": Bm25q, "tantivy": Tantivy}


def bm25(data: Collection) -> Iterator[Row]:
    """Build, and the mean query of the best round, with analysis in both."""
    builders: Systems[Sequence[str]] = {OURS: _bm25_index}
    builders |= {name: peer for name, peer in KEYWORD_PEERS.items() if data.has(name)}
    indexes = {}
    for name, built in in_turns(builders, [data.texts], warm_up=[data.texts[:100]]).items():
        indexes[name] = built.results[0]
        yield Row("BM25 build", name, built.seconds[0], "s")
    kinds = {f"{kind} ": found for kind in ("short", "long") if (found := data.queries(f"{kind}-"))}
    for kind, queries in (kinds or {"": data.queries()}).items():
        for k in (10, 100):
            yield from _time_keywords(data, indexes, f"BM25 {kind}query, k={k}", queries, k)


def dense(data: Collection) -> Iterator[Row]:
    """The median search for 100 neighbours, among real vectors only."""
    vectors = data.real_vectors
    queries = list(data.encoder.encode_queries(list(data.queries().values())))
    ours, flat = DenseIndex(vectors.shape[1]), faiss.IndexFlatIP(vectors.shape[1])
    ours.add(vectors)
    flat.add(vectors)
    k, recall = min(DEPTH, len(vectors)), recall_among(vectors, np.array(queries))
    systems: Systems[Any] = {
        OURS: lambda vector: ours.search(vector, k).ids,
        "IndexFlatIP": lambda vector: flat.search(vector[None], k)[1][0],
    }
    with threadpool_limits(1):
        timed = in_turns(systems, queries, warm_up=list(vectors[:5]), turn=25)
    for name, times in timed.items():
        case = f"dense search, {len(vectors):,} real vectors"
        yield Row(case, name, times.median_ms, "ms", f"recall@{k} {recall(times.results):.3f}")


def _bm25_index(texts: Sequence[str]) -> BM25Index:
    index = BM25Index()
    index.add(texts)
    return index


def _time_keywords(
    data: Collection, indexes: dict[str, Any], case: str, queries: dict[str, str], k: int
) -> Iterator[Row]:
    def one_by_one(index: Any, texts: Sequence[str]) -> list[Any]:
        return [index.search(text, k) for text in texts]

    systems = {name: functools.partial(one_by_one, index) for name, index in indexes.items()}
    for name, index in indexes.items():
        if hasattr(index, "search_many"):
            systems[f"{name} batch"] = functools.partial(index.search_many, k=k)
    timed = in_turns(systems, [list(queries.values())] * ROUNDS, warm_up=[data.warm_up])
    for name in indexes:
        best = min([*timed[name].seconds, *timed.get(f"{name} batch", timed[name]).seconds])
        found = [
            [data.documents[row].id for row in (r.ids if name == OURS else r)]
            for r in timed[name].results[0]
        ]
        notes = [
            f"{len(queries) / best:,.0f} queries/s",
            "" if best in timed[name].seconds else "in a batch",
            "approximate" if name == "bm25q" else "",
            data.quality(queries, found),
        ]
        yield Row(case, name, 1000 * best / len(queries), "ms", ", ".join(filter(None, notes)))
