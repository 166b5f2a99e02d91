"""All calls that only read, and the view that confines them to a filter."""

import dataclasses
import heapq
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack

from hybrid_retriever import limits
from hybrid_retriever.context import topic
from hybrid_retriever.context.packing import Packer
from hybrid_retriever.context.sources import Context
from hybrid_retriever.documents import Array, Document, Vector
from hybrid_retriever.errors import InputError
from hybrid_retriever.filters.language import Filter, Group, keys_of, optional_filter, parse_filter
from hybrid_retriever.filters.masks import matches
from hybrid_retriever.filters.survey import MetadataKey
from hybrid_retriever.models.encoders import Embedder
from hybrid_retriever.options import RecipeOptions
from hybrid_retriever.search import pipeline
from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.search.request import Request, SearchOptions
from hybrid_retriever.search.searcher import Searcher
from hybrid_retriever.settings import CUSTOM, Recipe


class Searchable(Searcher):
    """An index, a cluster, or a scope of either."""

    @abstractmethod
    def get(self, id: str) -> Document | None: ...

    @abstractmethod
    def info(self) -> dict[str, Any]: ...

    @property
    def has_model(self) -> bool:
        return self._corpus().settings.recipe.model is not None

    def options(self) -> dict[str, Any]:
        """The arguments with which a new index would be built, and would rank, as this one."""
        corpus = self._corpus()
        recipe = corpus.settings.recipe
        options = {name: getattr(recipe, name) for name in RecipeOptions.__annotations__}
        if (model := self._embedder_for(recipe).source) is not None:
            options["model"] = model
        if recipe.analyzer == CUSTOM:
            options["analyzer"] = corpus.analyzer.chunks
        return options | dataclasses.asdict(self.ranking)

    def scoped(self, filter: Mapping[str, Any]) -> "Scope":
        """A read-only view of the documents that match `filter`, now or later."""
        if filter is None or filter == {}:
            raise InputError(
                'a scope needs a filter, as in {"tenant": "acme"}; an empty one would show '
                "every document"
            )
        return self._scope(parse_filter(filter))

    def ids(self, filter: Mapping[str, Any] | None = None) -> Iterator[str]:
        """The ids inside `filter`, in order. Writes after this call do not change them."""
        runs = self._corpus(optional_filter(filter)).ids()
        return map(bytes.decode, heapq.merge(*runs))

    def count(self, filter: Mapping[str, Any] | None = None) -> int:
        """How many documents are inside `filter`."""
        return self._corpus(optional_filter(filter)).documents

    def metadata_keys(self, filter: Mapping[str, Any] | None = None) -> list[MetadataKey]:
        """The keys that documents inside `filter` have, the commonest first."""
        return self._corpus(optional_filter(filter)).survey().summary()

    def embed(
        self, queries: Iterable[str], *, filter: Mapping[str, Any] | None = None, typos: bool = True
    ) -> Array:
        vectors = super().embed(queries, filter=filter, typos=typos)
        self._note_given_vectors()
        return vectors

    def context(
        self,
        query: str,
        max_tokens: int = 2000,
        *,
        count_tokens: Callable[[str], int] | None = None,
        neighbours: int = 0,
        parent: bool = False,
        k: int | None = None,
        min_on_topic: float | None = None,
        embedding: Vector | None = None,
        **options: Unpack[SearchOptions],
    ) -> Context:
        """The best passages as numbered sources, in at most `max_tokens` by `count_tokens`.

        Each hit brings `neighbours` passages on either side, or with `parent` its whole document,
        where there is room. With no `k`, it takes as many hits as fill the budget. The context is
        empty if its `on_topic` is below `min_on_topic`.
        """
        corpus, phrasings, request = self._prepare(query, 0 if k is None else k, embedding, options)
        if min_on_topic is not None:
            topic.check_floor(min_on_topic, corpus.settings.recipe, request)
        packer = Packer(corpus, phrasings[0].text, max_tokens, count_tokens, neighbours, parent)
        wanted = max(10, max_tokens // 100) if k is None else k
        while True:
            request = dataclasses.replace(request, k=min(wanted, limits.HITS))
            fused = self._rank(corpus, phrasings, request)
            on_topic = topic.on_topic(corpus, phrasings[0], request, fused)
            is_stray = on_topic is not None and on_topic < (min_on_topic or 0)
            hits = [] if is_stray else pipeline.choose(corpus, phrasings[0], request, fused)
            context, is_full = packer.pack(hits)
            if is_full or k is not None or len(hits) < wanted:
                return dataclasses.replace(context, on_topic=on_topic)
            wanted *= 4

    def unknown_keys(self, filter: Mapping[str, Any]) -> list[str]:
        """The filter's keys that no document has. In an empty index, none counts as unknown."""
        keys = sorted(keys_of(parse_filter(filter)))
        return [key for key in keys if not self.count({key: {"$exists": True}}) and self.count()]

    def __len__(self) -> int:
        return self.count()

    def __contains__(self, id: str) -> bool:
        return self.get(id) is not None

    def __bool__(self) -> bool:
        return True  # even when empty: `retriever or default` must not pick the default

    def _scope(self, filter: Filter) -> "Scope":
        return Scope(self, filter)

    @abstractmethod
    def _note_given_vectors(self) -> None: ...


class Scope(Searchable):
    """Answers as an index of only the documents inside its filter would. No call can widen it."""

    def __init__(self, outer: Searchable, filter: Filter) -> None:
        self._outer = outer
        self._filter = filter

    def get(self, id: str) -> Document | None:
        """The document as it was added, if it is inside."""
        document = self._outer.get(id) if self.present([id]) else None
        # A write between those two reads may have moved it outside.
        return document if document and matches(self._filter, document.metadata) else None

    def info(self) -> dict[str, Any]:
        """Counts of what is inside, and the index's model and language."""
        corpus = self._corpus()
        return {
            "documents": corpus.documents,
            "passages": corpus.passages,
            "pending": corpus.pending,
            "model": corpus.settings.recipe.model,
            "language": corpus.settings.recipe.language,
        }

    @property
    def _overrides(self) -> dict[str, Any]:  # type: ignore[override]
        return self._outer._overrides

    def _corpus(self, filter: Filter | None = None, phrases: Sequence[str] = ()) -> Corpus:
        both = Group("$and", (self._filter, filter)) if filter else self._filter
        return self._outer._corpus(both, phrases)

    def _embedder_for(self, recipe: Recipe) -> Embedder:
        return self._outer._embedder_for(recipe)

    def _tell_of_pending(self, corpus: Corpus, request: Request) -> None:
        self._outer._tell_of_pending(corpus, request)  # which outlives a scope made for one call

    def _note_given_vectors(self) -> None:
        self._outer._note_given_vectors()


def checked(retriever: Searchable) -> Searchable:
    if not isinstance(retriever, Searchable):
        raise InputError(f"retriever must be a HybridRetriever, not {type(retriever).__name__}")
    return retriever


def within(retriever: Searchable, *filters: Mapping[str, Any] | None) -> Searchable:
    """Behind each filter that was given, so that a call can only narrow them."""
    retriever = checked(retriever)
    for filter in filters:
        if filter is not None and filter != {}:
            retriever = retriever.scoped(filter)
    return retriever
