"""What a search needs of an index. One snapshot provides it, and so can a set of shards."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from hybrid_retriever.documents import Array, Hit
from hybrid_retriever.filters.key_counts import KeyCounts
from hybrid_retriever.search.view import Candidate, Cutoff
from hybrid_retriever.settings import Settings
from hybrid_retriever.sparse.formula import Formula, Statistics
from hybrid_retriever.sparse.query import KeywordQuery
from hybrid_retriever.sparse.vocabulary import WordPattern
from hybrid_retriever.store.segment import Entry
from hybrid_retriever.text.analyzers import Analyzer

R = TypeVar("R")


class Corpus(Protocol):
    """One committed state, seen through a filter. `View` documents the methods."""

    settings: Settings
    analyzer: Analyzer

    @property
    def documents(self) -> int: ...

    @property
    def passages(self) -> int: ...

    @property
    def foreign(self) -> int: ...

    @property
    def pending(self) -> int: ...

    def map_views(self, function: Callable[..., R], *arguments: Any) -> list[R]: ...

    def ids(self) -> list[Array]: ...

    def key_counts(self) -> KeyCounts: ...

    def statistics(self, terms: Array) -> Statistics: ...

    def words(self, patterns: Sequence[WordPattern]) -> list[Counter[str]]: ...

    def sparse(
        self, query: KeywordQuery, statistics: Statistics, formula: Formula, cutoff: Cutoff
    ) -> list[Candidate]: ...

    def proximity(
        self, query: KeywordQuery, weights: Array, candidates: Sequence[Candidate]
    ) -> list[float]: ...

    def dense(self, vector: Array, cutoff: Cutoff) -> list[Candidate]: ...

    def passages_of(self, ids: Sequence[str]) -> list[Candidate]: ...

    def read(self, candidates: Sequence[Candidate]) -> list[Hit]: ...

    def vectors(self, candidates: Sequence[Candidate]) -> Array: ...

    def are_foreign(self, candidates: Sequence[Candidate]) -> list[bool]: ...

    def are_pending(self, candidates: Sequence[Candidate]) -> list[bool]: ...

    def shapes(self, terms: Array, candidate: Candidate) -> Array: ...

    def entry(self, id: str) -> Entry | None: ...
