"""One state of every shard, as a single `Corpus`. It only adds up, merges and routes."""

import pickle
import secrets
import weakref
from collections import deque
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from hybrid_retriever.cluster.layout import by_shard, shard_of
from hybrid_retriever.cluster.link import Call, Link
from hybrid_retriever.documents import Array, Hit
from hybrid_retriever.settings import Settings
from hybrid_retriever.sparse.formula import Formula, Statistics
from hybrid_retriever.sparse.query import KeywordQuery
from hybrid_retriever.sparse.scoring import sum_totals
from hybrid_retriever.store.filters import Filter
from hybrid_retriever.store.segment import Entry
from hybrid_retriever.store.view import Candidate
from hybrid_retriever.text.analyzers import Analyzer


class ShardedCorpus:
    """Each shard keeps its view until told, with a later search, that this one is `finished`."""

    def __init__(
        self,
        links: Sequence[Link],
        analyzer: Analyzer,
        filter: Filter | None,
        phrases: Sequence[str],
        finished: deque[bytes],
    ) -> None:
        self._links, self._token = links, secrets.token_bytes(12)
        weakref.finalize(self, finished.append, self._token)
        over = _drain(finished)
        calls = [
            link.read("pin", self._token, filter, phrases, over, not link.number) for link in links
        ]
        self.shards = [call.result() for call in calls]
        self.settings: Settings = self.shards[0].settings  # the first shard's hold for all
        self.analyzer = analyzer
        self.passages: int = sum(shard.passages for shard in self.shards)
        self.foreign: int = sum(shard.foreign for shard in self.shards)

    def statistics(self, terms: Array) -> Statistics:
        totals, frequencies = zip(*self._ask_all("statistics", terms), strict=True)
        return Statistics(sum_totals(totals), np.sum(frequencies, axis=0))

    def sparse(
        self, query: KeywordQuery, statistics: Statistics, formula: Formula, depth: int
    ) -> list[Candidate]:
        return sorted(chain(*self._ask_all("sparse", query, statistics, formula, depth)))[:depth]

    def closeness(
        self, query: KeywordQuery, weights: Array, candidates: Sequence[Candidate]
    ) -> list[float]:
        return self._ask_owners("closeness", candidates, query, weights)

    def dense(self, vector: Array, depth: int) -> list[Candidate]:
        return sorted(chain(*self._ask_all("dense", vector, depth)))[:depth]

    def passages_of(self, ids: Sequence[str]) -> list[Candidate]:
        groups = by_shard(ids, len(self._links), str)
        calls = [self._ask(shard, "passages_of", group) for shard, group in groups.items()]
        return sorted(chain(*(call.result() for call in calls)))

    def read(self, candidates: Sequence[Candidate]) -> list[Hit]:
        return self._ask_owners("read", candidates)

    def vectors(self, candidates: Sequence[Candidate]) -> Array:
        vectors = np.zeros((len(candidates), self.settings.space.dimension or 0), np.float32)
        for vector, found in zip(vectors, self._ask_owners("vectors", candidates), strict=True):
            if len(found) == len(vector):  # a shard without vectors knows no dimension
                vector[:] = found
        return vectors

    def shapes(self, terms: Array, candidate: Candidate) -> Array:
        shard = shard_of(candidate.id, len(self._links))
        shapes: Array = self._ask(shard, "shapes", terms, candidate).result()
        return shapes

    def entry(self, id: str) -> Entry | None:
        entry: Entry | None = self._ask(shard_of(id, len(self._links)), "entry", id).result()
        return entry

    def _ask(self, shard: int, method: str, *arguments: Any) -> Call:
        return self._links[shard].read("look", self._token, pickle.dumps((method, arguments)))

    def _ask_all(self, method: str, *arguments: Any) -> list[Any]:
        # Pickled here, it is done once, and the kernels get writable arrays, unlike Ray's.
        message = pickle.dumps((method, arguments))
        calls = [link.read("look", self._token, message) for link in self._links]
        return [call.result() for call in calls]

    def _ask_owners(self, method: str, candidates: Sequence[Candidate], *before: Any) -> list[Any]:
        """One answer for each candidate, in their order."""
        groups = by_shard(range(len(candidates)), len(self._links), lambda i: candidates[i].id)
        calls = [
            self._ask(shard, method, *before, [candidates[i] for i in group])
            for shard, group in groups.items()
        ]
        answers: dict[int, Any] = {}
        for group, call in zip(groups.values(), calls, strict=True):
            answers.update(zip(group, call.result(), strict=True))
        return [answers[i] for i in range(len(candidates))]


def _drain(queue: deque[bytes]) -> list[bytes]:
    items = []
    try:
        while True:
            items.append(queue.popleft())
    except IndexError:
        return items
