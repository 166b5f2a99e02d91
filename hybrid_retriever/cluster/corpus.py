"""One state of every shard, as a single `Corpus`. It only adds up, merges and routes."""

import copy
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Self, TypeVar, cast

import numpy as np

from hybrid_retriever.cluster.layout import by_shard, shard_of
from hybrid_retriever.cluster.link import Call, Link, results
from hybrid_retriever.cluster.shard import Shard, ViewSummary
from hybrid_retriever.documents import Array, Hit
from hybrid_retriever.filters.key_counts import KeyCounts
from hybrid_retriever.search.candidates import SHARD, Candidates, best_first, join
from hybrid_retriever.search.corpus import Cutoff, View
from hybrid_retriever.search.legs import PROXIMITY_DEPTH
from hybrid_retriever.settings import Recipe, Settings
from hybrid_retriever.sparse.formula import Formula, Statistics
from hybrid_retriever.sparse.query import KeywordQuery
from hybrid_retriever.sparse.scoring import sum_totals
from hybrid_retriever.sparse.vocabulary import WordPattern
from hybrid_retriever.store.segment import Entry
from hybrid_retriever.text.analyzers import Analyzer

R = TypeVar("R")


class ShardedCorpus:
    """The views that the shards have pinned under `token`."""

    def __init__(
        self,
        links: Sequence[Link],
        token: bytes,
        shards: Sequence[ViewSummary],
        analyzer_for: Callable[[Recipe], Analyzer],
    ) -> None:
        self._links, self._token, self.shards = links, token, shards
        self.settings = cast(Settings, shards[0].settings)  # the first shard's hold for all
        self.analyzer = analyzer_for(self.settings.recipe)
        self.documents = sum(shard.documents for shard in shards)
        self.passages = sum(shard.passages for shard in shards)
        self.foreign = sum(shard.foreign for shard in shards)
        self.pending = sum(shard.pending for shard in shards)
        # Answers that came early, with another call's, to save a round trip each.
        self._prefetch: tuple[Array, Cutoff] | None = None
        self._dense: dict[tuple[bytes, Cutoff], Candidates] = {}
        self._proximity: tuple[KeywordQuery | None, dict[int, float]] = None, {}
        self._ids: dict[int, bytes] = {}  # by address

    def prefetching(self, vector: Array, cutoff: Cutoff) -> Self:
        """The same corpus, which fetches this dense list along with the sparse one."""
        other = copy.copy(self)
        other._prefetch = vector, cutoff
        return other

    def map_views(self, function: Callable[..., R], *arguments: Any) -> list[R]:
        # Pickled here, it is done once, and the kernels get writable arrays, unlike Ray's.
        message = pickle.dumps((function, arguments))
        return results([link.read(Shard.read_view, self._token, message) for link in self._links])

    def ids(self) -> list[Array]:
        return list(chain(*self.map_views(View.ids)))

    def key_counts(self) -> KeyCounts:
        return KeyCounts.of_all(self.map_views(View.key_counts))

    def statistics(self, terms: Array) -> Statistics:
        totals, frequencies = zip(*self.map_views(View.statistics, terms), strict=True)
        return Statistics(sum_totals(totals), np.sum(frequencies, axis=0))

    def words(self, patterns: Sequence[WordPattern]) -> list[Counter[str]]:
        answers = self.map_views(View.words, patterns)
        return [sum(counts, Counter()) for counts in zip(*answers, strict=True)]

    def sparse(
        self, query: KeywordQuery, statistics: Statistics, formula: Formula, cutoff: Cutoff
    ) -> Candidates:
        answers = self.map_views(_both_legs, query, statistics, formula, cutoff, self._prefetch)
        sparse, proximity, dense = zip(*answers, strict=True)
        self._proximity = query, dict(chain(*proximity))
        if self._prefetch:
            vector, dense_cutoff = self._prefetch
            self._dense = {(vector.tobytes(), dense_cutoff): self._merge(dense)}
        return self._merge(sparse)

    def proximity(self, query: KeywordQuery, weights: Array, found: Candidates) -> Array:
        asked, known = self._proximity
        return self._values(known if asked is query else {}, View.proximity, found, query, weights)

    def dense(self, vector: Array, cutoff: Cutoff) -> Candidates:
        known = self._dense.get((vector.tobytes(), cutoff))
        return known or self._merge(self.map_views(_with_ids, View.dense, vector, cutoff))

    def passages_of(self, ids: Sequence[str]) -> Candidates:
        groups = by_shard(ids, len(self._links), str).items()
        calls = [self._ask(shard, _with_ids, View.passages_of, group) for shard, group in groups]
        return self._merge(results(calls))

    def ids_of(self, found: Candidates) -> Array:
        return self._values(self._ids, View.ids_of, found)

    def read(self, found: Candidates) -> list[Hit]:
        return self._ask_owners(View.read, found)

    def vectors(self, found: Candidates) -> Array:
        vectors = np.zeros((len(found), self.settings.space.dimension or 0), np.float32)
        for vector, stored in zip(vectors, self._ask_owners(View.vectors, found), strict=True):
            if len(stored) == len(vector):  # a shard without vectors knows no dimension
                vector[:] = stored
        return vectors

    def are_foreign(self, found: Candidates) -> Array:
        return np.array(self._ask_owners(View.are_foreign, found))

    def are_pending(self, found: Candidates) -> Array:
        return np.array(self._ask_owners(View.are_pending, found))

    def shapes(self, terms: Array, address: int) -> Array:
        return self._ask(address // SHARD, View.shapes, terms, address).result()

    def entry(self, id: str) -> Entry | None:
        return self._ask(shard_of(id, len(self._links)), View.entry, id).result()

    def _ask(self, shard: int, method: Callable[..., R], *arguments: Any) -> Call[R]:
        message = pickle.dumps((method, arguments))
        return self._links[shard].read(Shard.read_view, self._token, message)

    def _ask_owners(self, method: Callable[..., Any], found: Candidates, *before: Any) -> list[Any]:
        """One answer for each passage, in their order."""
        shards = found.addresses // SHARD
        groups = {shard: np.flatnonzero(shards == shard) for shard in set(shards.tolist())}
        calls = [self._ask(shard, method, *before, found[at]) for shard, at in groups.items()]
        answers: dict[int, Any] = {}
        for group, values in zip(groups.values(), results(calls), strict=True):
            answers.update(zip(group.tolist(), values, strict=True))
        return [answers[at] for at in range(len(found))]

    def _values(
        self, known: dict[int, Any], method: Callable[..., Array], found: Candidates, *before: Any
    ) -> Array:
        """`_ask_owners`, unless the answers for all these addresses are `known`."""
        values = list(map(known.get, found.addresses.tolist()))
        return np.array(self._ask_owners(method, found, *before) if None in values else values)

    def _merge(self, answers: Sequence[tuple[Candidates, Array]]) -> Candidates:
        for found, ids in answers:
            self._ids.update(zip(found.addresses.tolist(), ids.tolist(), strict=True))
        return best_first(join([found for found, _ in answers]), self.ids_of)


def _with_ids(
    view: View, method: Callable[..., Candidates], *arguments: Any
) -> tuple[Candidates, Array]:
    """The ids break ties between shards."""
    found = method(view, *arguments)
    return found, view.ids_of(found)


def _both_legs(
    view: View,
    query: KeywordQuery,
    statistics: Statistics,
    formula: Formula,
    cutoff: Cutoff,
    prefetch: tuple[Array, Cutoff] | None,
) -> tuple[Any, list[tuple[int, float]], Any]:
    """With the proximity of the best hits, which include the cluster's best from this shard."""
    sparse = _with_ids(view, View.sparse, query, statistics, formula, cutoff)
    top, proximity = sparse[0][:PROXIMITY_DEPTH], []
    if top and formula.proximity and len(query.sequence) > 1:
        values = view.proximity(query, query.weights(formula, statistics), top)
        proximity = list(zip(top.addresses.tolist(), values.tolist(), strict=True))
    return sparse, proximity, prefetch and _with_ids(view, View.dense, *prefetch)
