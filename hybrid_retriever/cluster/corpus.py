"""One state of every shard, as a single `Corpus`. It only adds up, merges and routes."""

import copy
import pickle
import secrets
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, Self, TypeAlias

import numpy as np

from hybrid_retriever.cluster.layout import by_shard, shard_of
from hybrid_retriever.cluster.link import Call, Link, results
from hybrid_retriever.documents import Array, Hit
from hybrid_retriever.filters.language import Filter
from hybrid_retriever.filters.survey import Survey
from hybrid_retriever.search.legs import PROXIMITY_DEPTH
from hybrid_retriever.search.view import Candidate, Cutoff, View
from hybrid_retriever.settings import Recipe, Settings
from hybrid_retriever.sparse.formula import Formula, Statistics
from hybrid_retriever.sparse.query import KeywordQuery
from hybrid_retriever.sparse.scoring import sum_totals
from hybrid_retriever.sparse.vocabulary import WordPattern
from hybrid_retriever.store.segment import Entry
from hybrid_retriever.text.analyzers import Analyzer

Method: TypeAlias = Callable[..., Any]  # of a `View`, to run on a shard


class _Lease:
    """While it lives, the shards keep their views."""


class ShardedCorpus:
    """Each shard keeps its view until told, with a later search, that this one is `finished`."""

    def __init__(
        self,
        links: Sequence[Link],
        analyzer_for: Callable[[Recipe], Analyzer],
        filter: Filter | None,
        phrases: Sequence[str],
        finished: deque[bytes],
    ) -> None:
        self._links, self._token = links, secrets.token_bytes(12)
        self._lease = _Lease()  # which copies share
        weakref.finalize(self._lease, finished.append, self._token)
        over = _drain(finished)
        calls = [
            link.read("pin", self._token, filter, phrases, over, not link.number) for link in links
        ]
        self.shards = results(calls)
        self.settings: Settings = self.shards[0].settings  # the first shard's hold for all
        self.analyzer = analyzer_for(self.settings.recipe)
        self.documents: int = sum(shard.documents for shard in self.shards)
        self.passages: int = sum(shard.passages for shard in self.shards)
        self.foreign: int = sum(shard.foreign for shard in self.shards)
        self.pending: int = sum(shard.pending for shard in self.shards)
        # Answers that came early, with another call's, to save a round trip each.
        self._expected: tuple[Array, Cutoff] | None = None
        self._dense: dict[tuple[bytes, Cutoff], list[Candidate]] = {}
        self._proximity: tuple[KeywordQuery | None, dict[Candidate, float]] = None, {}

    def expecting(self, vector: Array, cutoff: Cutoff) -> Self:
        """The same corpus, which fetches this dense list along with the sparse one."""
        informed = copy.copy(self)
        informed._expected = vector, cutoff
        return informed

    def ids(self) -> list[Array]:
        return list(chain(*self._ask_all(View.ids)))

    def survey(self) -> Survey:
        return Survey.of_all(self._ask_all(View.survey))

    def statistics(self, terms: Array) -> Statistics:
        totals, frequencies = zip(*self._ask_all(View.statistics, terms), strict=True)
        return Statistics(sum_totals(totals), np.sum(frequencies, axis=0))

    def words(self, patterns: Sequence[WordPattern]) -> list[Counter[str]]:
        answers = self._ask_all(View.words, patterns)
        return [sum(counts, Counter()) for counts in zip(*answers, strict=True)]

    def sparse(
        self, query: KeywordQuery, statistics: Statistics, formula: Formula, cutoff: Cutoff
    ) -> list[Candidate]:
        answers = self._ask_all(_both_legs, query, statistics, formula, cutoff, self._expected)
        sparse, proximity, dense = zip(*answers, strict=True)
        self._proximity = query, {each: value for known in proximity for each, value in known}
        if self._expected:
            vector, dense_reach = self._expected
            self._dense = {(vector.tobytes(), dense_reach): _merge(dense)}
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
        return known or _merge(self._ask_all(View.dense, vector, cutoff))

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
        shapes: Array = self._ask(shard, View.shapes, terms, candidate).result()
        return shapes

    def entry(self, id: str) -> Entry | None:
        entry: Entry | None = self._ask(shard_of(id, len(self._links)), View.entry, id).result()
        return entry

    def _ask(self, shard: int, method: Method, *arguments: Any) -> Call:
        return self._links[shard].read("look", self._token, pickle.dumps((method, arguments)))

    def _ask_all(self, method: Method, *arguments: Any) -> list[Any]:
        # Pickled here, it is done once, and the kernels get writable arrays, unlike Ray's.
        message = pickle.dumps((method, arguments))
        calls = [link.read("look", self._token, message) for link in self._links]
        return results(calls)

    def _ask_owners(
        self, method: Method, candidates: Sequence[Candidate], *before: Any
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
    expected: tuple[Array, Cutoff] | None,
) -> tuple[list[Candidate], list[tuple[Candidate, float]], list[Candidate]]:
    """The cluster's leaders, whose proximity is asked for next, are among the shards' own."""
    found, proximity = view.sparse(query, statistics, formula, cutoff), []
    if found and formula.proximity and len(query.sequence) > 1:
        proximity = view.proximity(
            query, query.weights(formula, statistics), found[:PROXIMITY_DEPTH]
        )
    return (
        found,
        list(zip(found, proximity, strict=False)),
        view.dense(*expected) if expected else [],
    )


def _merge(lists: Iterable[list[Candidate]]) -> list[Candidate]:
    return sorted(chain(*lists))


def _drain(queue: deque[bytes]) -> list[bytes]:
    items = []
    try:
        while True:
            items.append(queue.popleft())
    except IndexError:
        return items
