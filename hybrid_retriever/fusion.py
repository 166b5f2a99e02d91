"""Reciprocal Rank Fusion (Cormack, Clarke and Büttcher, 2009). It sees ranks, never scores."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from hybrid_retriever import limits
from hybrid_retriever.documents import Array
from hybrid_retriever.errors import InputError

Id = TypeVar("Id", bound=Hashable)
Rank = TypeVar("Rank", float, Array)


def reciprocal_rank_fusion(
    rankings: Iterable[Iterable[Id]], k: float = 60, weights: Sequence[float] | None = None
) -> list[tuple[Id, float]]:
    """Merge lists of ids into (id, score) pairs, best first.

    A score is the sum over the lists of weight / (k + rank), with ranks from 1. An id that a list
    repeats counts once. Ties keep the order in which the ids first appear.
    """
    lists = list(rankings)
    if any(isinstance(ids, str | bytes) for ids in lists):
        raise InputError("rankings must be lists of ids; put a single ranking in a list")
    weights = [1.0] * len(lists) if weights is None else weights
    if len(weights) != len(lists):
        raise InputError(f"got {len(weights)} weights for {len(lists)} rankings")
    checked = [limits.number("a weight", weight) for weight in weights]
    k, ranked = limits.number("k", k), list(map(ranks_of, lists))
    numbers: dict[Id, int] = {}
    entries = [numbers.setdefault(id, len(numbers)) for ranks in ranked for id in ranks]
    if not entries:
        return []
    scores = fuse(np.array(entries), [np.arange(1, len(each) + 1) for each in ranked], k, checked)
    return sorted(zip(numbers, scores.tolist(), strict=True), key=lambda item: -item[1])


def ranks_of(ids: Iterable[Id]) -> dict[Id, int]:
    try:
        return {id: rank for rank, id in enumerate(dict.fromkeys(ids), 1)}
    except TypeError as error:
        raise InputError(f"a ranking must hold ids, such as each hit.id ({error})") from None


def share(rank: Rank, k: float, weight: float) -> Rank:
    """What one list adds to an id's score."""
    return weight / (k + rank)


def fuse(numbers: Array, ranks: Sequence[Array], k: float, weights: Sequence[float]) -> Array:
    """The fused score of each id, by its number.

    `numbers` has the ids of one list after another. `ranks` has each list's ranks for those, which
    may be shared.
    """
    shares = [share(each, k, weight) for each, weight in zip(ranks, weights, strict=True)]
    scores = np.bincount(numbers, np.concatenate(shares))
    if len(ranks) > 2:  # with three shares, the order of addition would break ties by rounding
        scores = 129 * scores - (129 * scores - scores)  # rounds to 46 bits
    return scores
