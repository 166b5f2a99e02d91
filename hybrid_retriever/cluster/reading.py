"""What reading a cluster adds to reading an index, for the whole of it and for its scopes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from hybrid_retriever.cluster.corpus import ShardedCorpus
from hybrid_retriever.cluster.shard import ViewLost
from hybrid_retriever.filters.language import Filter
from hybrid_retriever.scope import Scope, Searchable
from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.search.legs import cutoff_of
from hybrid_retriever.search.pipeline import Fused, leg_depth
from hybrid_retriever.search.query_rewriting import Query
from hybrid_retriever.search.request import Request

F = TypeVar("F", bound=Callable[..., Any])


def _starting_again(search: F) -> F:
    """If a shard restarts under a search, the whole search runs again, on new views."""

    def kept(value: Any) -> Any:
        return list(value) if isinstance(value, Iterator) else value

    @functools.wraps(search)
    def patient(*given: Any, **named: Any) -> Any:
        arguments, options = [*map(kept, given)], {name: kept(v) for name, v in named.items()}
        for _ in range(2):
            try:
                return search(*arguments, **options)
            except ViewLost:
                continue
        return search(*arguments, **options)

    return cast(F, patient)


class ShardedSearchable(Searchable):
    _overlaps_legs = False  # one round trip fetches both

    search = _starting_again(Searchable.search)
    search_many = _starting_again(Searchable.search_many)
    context = _starting_again(Searchable.context)
    embed = _starting_again(Searchable.embed)
    explain = _starting_again(Searchable.explain)
    present = _starting_again(Searchable.present)
    ids = _starting_again(Searchable.ids)
    metadata_keys = _starting_again(Searchable.metadata_keys)

    def _scope(self, filter: Filter) -> Scope:
        return ShardedScope(self, filter)

    @staticmethod
    def _rank(corpus: Corpus, phrasings: list[Query], request: Request) -> Fused:
        """Saves the usual search a round trip. The hits are the same without it."""
        vector = phrasings[0].vector
        if request.mode == "hybrid" and vector is not None:
            cutoff = cutoff_of(request, leg_depth(request, True))
            corpus = cast(ShardedCorpus, corpus).expecting(vector, cutoff)
        return Searchable._rank(corpus, phrasings, request)


class ShardedScope(ShardedSearchable, Scope):
    pass
