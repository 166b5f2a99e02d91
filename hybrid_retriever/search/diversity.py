"""Maximal Marginal Relevance (Carbonell and Goldstein, 1998)."""

import numpy as np

from hybrid_retriever.documents import Array


def diversify(vectors: Array, diversity: float, k: int) -> list[int]:
    """Pick `k` of the ranked `vectors`, trading rank against likeness to those already picked.

    Relevance comes from rank, so a keyword match counts as much as it did in fusion. Likeness
    starts halfway between the least alike and a copy: some models put all their cosines above 0.7,
    and a penalty for merely sharing the topic would favour hits that are off it.
    """
    relevance = np.linspace(1, 0, len(vectors))
    halfway = (1 + min(float(np.vecdot(vectors, vectors[0]).min()), 0.9)) / 2
    likeness = np.zeros(len(vectors))
    picked: list[int] = []
    for _ in range(min(k, len(vectors))):
        value = (1 - diversity) * relevance - diversity * likeness
        value[picked] = -np.inf
        picked.append(int(value.argmax()))
        cosines = np.vecdot(vectors, vectors[picked[-1]])  # `@` would wake BLAS's threads
        likeness = np.maximum(likeness, (cosines - halfway) / (1 - halfway))
    return picked
