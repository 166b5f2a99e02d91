"""One state of every shard, as a single `Corpus`. It only adds up, merges and routes."""

import copy
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, Self, TypeVar, cast

import numpy as np

from hybrid_retriever.cluster.layout import by_shard, shard_of
from hybrid_retriever.cluster.link import Call, Link, results
from hybrid_retriever.cluster.shard import Shard, ViewSummary
from hybrid_retriever.documents import Array, Hit
from hybrid_retriever.filters.key_counts import KeyCounts
from hybrid_retriever.search.corpus import Candidate, Cutoff, View
from hybrid_retriever.search.legs import PROXIMITY_DEPTH
from hybrid_retriever.settings import Recipe, Settings
from hybrid_retriever.sparse.formula import Formula, Statistics
from hybrid_retriever.sparse.postings import WordPattern
from hybrid_retriever.sparse.query import KeywordQuery
from hybrid_retriever.sparse.scoring import sum_totals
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
        self._dense: dict[tuple[bytes, Cutoff], list[Candidate]] = {}
        self._proximity: tuple[KeywordQuery | None, dict[Candidate, float]] = None, {}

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
    ) -> list[Candidate]:
        answers = self.map_views(_both_legs, query, statistics, formula, cutoff, self._prefetch)
        sparse, proximity, dense = zip(*answers, strict=True)
        self._proximity = query, {each: value for known in proximity for each, value in known}
        if self._prefetch:
            vector, dense_cutoff = self._prefetch
            self._dense = {(vector.tobytes(), dense_cutoff): _merge(dense)}
        return _merge(sparse)

    def proximity(
        self, query: KeywordQuery, weights: Array, candidates: Sequence[Candidate]
    ) -> list[float]:
        asked, known = self._proximity
        if asked is query and all(map(known.__contains__, candidates)):
            return [known[candidate] for candidate in candidates]
        return self._ask_owners(View.proximity, candidates, query, weights)

    def dense(self, vector: Array, cutoff: Cutoff) -> list[Candidate]:
        known = self._dense.get((vector.tobytes(), cutoff))
        return known or _merge(self.map_views(View.dense, vector, cutoff))

    def passages_of(self, ids: Sequence[str]) -> list[Candidate]:
        groups = by_shard(ids, len(self._links), str)
        calls = [self._ask(shard, View.passages_of, group) for shard, group in groups.items()]
        return _merge(results(calls))

    def read(self, candidates: Sequence[Candidate]) -> list[Hit]:
        return self._ask_owners(View.read, candidates)

    def vectors(self, candidates: Sequence[Candidate]) -> Array:
        vectors = np.zeros((len(candidates), self.settings.space.dimension or 0), np.float32)
        for vector, found in zip(vectors, self._ask_owners(View.vectors, candidates), strict=True):
            if len(found) == len(vector):  # a shard without vectors knows no dimension
                vector[:] = found
        return vectors

    def are_foreign(self, candidates: Sequence[Candidate]) -> list[bool]:
        return self._ask_owners(View.are_foreign, candidates)

    def are_pending(self, candidates: Sequence[Candidate]) -> list[bool]:
        return self._ask_owners(View.are_pending, candidates)

    def shapes(self, terms: Array, candidate: Candidate) -> Array:
        shard = shard_of(candidate.id, len(self._links))
        return self._ask(shard, View.shapes, terms, candidate).result()

    def entry(self, id: str) -> Entry | None:
        return self._ask(shard_of(id, len(self._links)), View.entry, id).result()

    def _ask(self, shard: int, method: Callable[..., R], *arguments: Any) -> Call[R]:
        message = pickle.dumps((method, arguments))
        return self._links[shard].read(Shard.read_view, self._token, message)

    def _ask_owners(
        self, method: Callable[..., Any], candidates: Sequence[Candidate], *before: Any
    ) -> list[Any]:
        """One answer for each candidate, in their order."""
        groups = by_shard(range(len(candidates)), len(self._links), lambda i: candidates[i].id)
        calls = [
            self._ask(shard, method, *before, [candidates[i] for i in group])
            for shard, group in groups.items()
        ]
        answers: dict[int, Any] = {}
        for group, found in zip(groups.values(), results(calls), strict=True):
            answers.update(zip(group, found, strict=True))
        return [answers[i] for i in range(len(candidates))]


def _both_legs(
    view: View,
    query: KeywordQuery,
    statistics: Statistics,
    formula: Formula,
    cutoff: Cutoff,
    prefetch: tuple[Array, Cutoff] | None,
) -> tuple[list[Candidate], list[tuple[Candidate, float]], list[Candidate]]:
    """With the proximity of the best hits, which include the cluster's best from this shard."""
    found, proximity = view.sparse(query, statistics, formula, cutoff), []
    if found and formula.proximity and len(query.sequence) > 1:
        weights = query.weights(formula, statistics)
        proximity = view.proximity(query, weights, found[:PROXIMITY_DEPTH])
    dense = view.dense(*prefetch) if prefetch else []
    return found, list(zip(found, proximity, strict=False)), dense


def _merge(lists: Iterable[list[Candidate]]) -> list[Candidate]:
    return sorted(chain(*lists))
