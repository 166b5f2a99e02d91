"""Ranking while vectors are pending: python -m benchmarks.pending BEIR_FOLDER...

It prints nDCG@10 of keywords alone, and of hybrid search as more of the index is embedded.
"""

import argparse
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from benchmarks.collection import Collection
from benchmarks.vectors import CachedEncoder
from hybrid_retriever import HybridRetriever
from hybrid_retriever.calls import Mode
from hybrid_retriever.settings import DEFAULT_MODEL
from hybrid_retriever.write import embedding

SHARES = (0.1, 0.5, 0.9, 1)


class Reached(Exception):
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    encoder = CachedEncoder(DEFAULT_MODEL)
    print("| | keywords |", *(f"{share:.0%} |" for share in SHARES))
    for folder in parser.parse_args().folders:
        collection, retriever = Collection(folder), HybridRetriever(model=encoder)
        retriever.add(collection.documents, wait=False)
        total, scores = retriever.pending(), [ndcg(retriever, collection, "sparse")]
        for share in SHARES:
            embed_until(retriever, round(total * (1 - share)))
            scores.append(ndcg(retriever, collection, "hybrid"))
        print(f"| {folder.name} |", *(f"{score:.3f} |" for score in scores), flush=True)


def embed_until(retriever: HybridRetriever, left: int) -> None:
    def stop(count: int) -> None:
        if retriever.pending() <= left:
            raise Reached

    # Cached vectors come so fast that one step would otherwise take them all.
    with patch.object(embedding, "LARGEST_STEP", embedding.FIRST_STEP), suppress(Reached):
        retriever.catch_up(progress=stop)


def ndcg(retriever: HybridRetriever, collection: Collection, mode: Mode) -> float:
    queries = collection.queries()
    found = retriever.search_many(queries.values(), unit="document", mode=mode)
    return collection.ndcg(queries, ([hit.id for hit in hits] for hits in found))


if __name__ == "__main__":
    main()
