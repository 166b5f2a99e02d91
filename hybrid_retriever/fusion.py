"""Reciprocal Rank Fusion (Cormack, Clarke and Büttcher, 2009). It sees ranks, never scores."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from hybrid_retriever import limits
from hybrid_retriever.errors import InputError

if TYPE_CHECKING:
    from hybrid_retriever.documents import Array

Id = TypeVar("Id", bound=Hashable)
Rank = TypeVar("Rank", float, "Array")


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
    scores = fuse([ranks_of(ids) for ids in lists], limits.number("k", k), checked)
    return sorted(scores.items(), key=lambda item: -item[1])


def ranks_of(ids: Iterable[Id]) -> dict[Id, int]:
    try:
        return {id: rank for rank, id in enumerate(dict.fromkeys(ids), 1)}
    except TypeError as error:
        raise InputError(f"a ranking must hold ids, such as each hit.id ({error})") from None


def share(rank: Rank, k: float, weight: float) -> Rank:
    """What one list adds to an id's score."""
    return weight / (k + rank)


def fuse(lists: Sequence[Mapping[Id, int]], k: float, weights: Sequence[float]) -> dict[Id, float]:
    """The fused score of each id, from lists given as ranks, which may be shared."""
    scores: dict[Id, float] = {}
    for ranks, weight in zip(lists, weights, strict=True):
        for id, rank in ranks.items():
            scores[id] = scores.get(id, 0.0) + weight / (k + rank)  # `share`, without a call
    if len(lists) > 2:  # with three shares, the order of addition would break ties by rounding
        return {id: (up := 129 * s) - (up - s) for id, s in scores.items()}  # rounds to 46 bits
    return scores
