"""The dense leg on its own."""

from itertools import accumulate

import numpy as np

from hybrid_retriever import limits
from hybrid_retriever.dense.scan import Scanner, Vectors, nearest
from hybrid_retriever.dense.vectors import unit_vector, unit_vectors
from hybrid_retriever.documents import Array, RankedList, Vector
from hybrid_retriever.merge_policy import parts_to_merge
from hybrid_retriever.parallel import map_threads


class DenseIndex:
    """Cosine search over vectors, in memory. A vector's id is its row number."""

    def __init__(self, dimension: int) -> None:
        self.dimension = limits.whole_number("dimension", dimension)
        self._parts: list[Scanner] = []

    def __len__(self) -> int:
        return sum(part.size for part in self._parts)

    def add(self, vectors: Array | list[Vector]) -> None:
        """Append vectors, all or none. Threads may search meanwhile, but only one may add."""
        if not len(vectors):
            return
        added, parts = unit_vectors("a vector", vectors, self.dimension), self._parts
        if count := parts_to_merge([*(part.size for part in parts), len(added)]):
            added = np.vstack([*(part.vectors for part in parts[1 - count :]), added])
            parts = parts[: 1 - count]
        self._parts = [*parts, Scanner(Vectors.build(added))]

    def search(self, vector: Vector, k: int = 10) -> RankedList:
        k = limits.whole_number("k", k)
        query = unit_vector("the query vector", vector, self.dimension)
        parts = self._parts
        first_ids = accumulate([part.size for part in parts], initial=0)
        return nearest(parts, [None] * len(parts), first_ids, query, k).head(k)

    def search_many(self, vectors: Array | list[Vector], k: int = 10) -> list[RankedList]:
        return map_threads(lambda vector: self.search(vector, k), list(vectors))
