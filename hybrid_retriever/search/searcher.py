"""The calls that search, shared by one index, a cluster, and their scopes."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

from hybrid_retriever import limits
from hybrid_retriever.dense.vectors import unit_vector
from hybrid_retriever.documents import Array, Hit, Vector
from hybrid_retriever.errors import InputError
from hybrid_retriever.filters.language import Filter, optional_filter
from hybrid_retriever.metadata.copies import unshare_metadata
from hybrid_retriever.models.encoders import Embedder
from hybrid_retriever.parallel import in_thread, map_threads
from hybrid_retriever.search import pending, pipeline
from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.search.explain import Explanation, explain
from hybrid_retriever.search.query_rewriting import Query, rewrite_query
from hybrid_retriever.search.request import Request, SearchOptions
from hybrid_retriever.settings import Ranking, Recipe
from hybrid_retriever.store.records import check_id
from hybrid_retriever.text.analyzers import Analyzer

log = logging.getLogger(__name__)


class Searcher(ABC):
    _overrides: dict[str, Any]  # ranking settings given to this object, above the stored ones
    _last_notice = ""
    _overlaps_legs = True  # whether keywords are searched while a single query is embedded

    @abstractmethod
    def _corpus(self, filter: Filter | None = None, phrases: Sequence[str] = ()) -> Corpus:
        """The latest committed state."""

    @abstractmethod
    def _embedder_for(self, recipe: Recipe) -> Embedder: ...

    @property
    def ranking(self) -> Ranking:
        """The ranking settings in force."""
        return self._corpus().settings.ranking.updated(self._overrides)

    @property
    def analyzer(self) -> Analyzer:
        """What turns the index's texts into terms."""
        return self._corpus().analyzer

    def search(
        self,
        query: str,
        k: int = 10,
        *,
        embedding: Vector | None = None,
        **options: Unpack[SearchOptions],
    ) -> list[Hit]:
        """The best `k` passages, or documents. `embedding` is a ready vector for the query."""
        hits = self._hits(*self._prepare(query, k, embedding, options))
        unshare_metadata(hits)
        return hits

    def search_many(
        self,
        queries: Iterable[str],
        k: int = 10,
        *,
        embeddings: Array | Sequence[Vector] | None = None,
        **options: Unpack[SearchOptions],
    ) -> list[list[Hit]]:
        """`search` for each query, on all cores and on one snapshot."""
        texts = limits.texts("queries", queries)
        corpus, request = self._begin(k, options)
        if request.phrasings:
            raise InputError("phrasings belong to one query; use search")
        if embeddings is not None and len(embeddings) != len(texts):
            raise InputError(f"got {len(embeddings)} embeddings for {len(texts)} queries")
        given = [None] * len(texts) if embeddings is None else list(embeddings)
        # A compiled model gains nothing from a batch. Left to each thread, its work overlaps the
        # others' ranking, which holds the GIL.
        batch: list[Query] = []
        if _needs_model(corpus, request) and embeddings is None:
            encoder = self._embedder_for(corpus.settings.recipe).encoder
            if not getattr(encoder, "is_compiled", False):
                batch = self._queries(corpus, request, texts, given)

        def search(number: int) -> list[Hit]:
            one = slice(number, number + 1)
            query = batch[one] or self._queries(corpus, request, texts[one], given[one])
            hits = self._hits(corpus, query, request)
            unshare_metadata(hits)
            return hits

        if request.rerank:  # which uses all cores by itself
            return list(map(search, range(len(texts))))
        return map_threads(search, range(len(texts)))

    async def asearch(
        self,
        query: str,
        k: int = 10,
        *,
        embedding: Vector | None = None,
        **options: Unpack[SearchOptions],
    ) -> list[Hit]:
        """`search`, in a thread."""
        return await in_thread(self.search, query, k, embedding=embedding, **options)

    def explain(
        self,
        query: str,
        id: str,
        k: int = 10,
        *,
        passage: str | tuple[int, int] | None = None,
        embedding: Vector | None = None,
        **options: Unpack[SearchOptions],
    ) -> Explanation:
        """Why the document ranks where it does in that search, or why it is missing from it.

        With `passage`, some of its text or its offsets, it is about the passage that holds that.
        """
        return explain(*self._prepare(query, k, embedding, options), check_id(id), passage)

    def present(self, ids: Iterable[str]) -> set[str]:
        """Those of `ids` that the index holds."""
        return {each.id.decode() for each in self._corpus().passages_of(list(map(check_id, ids)))}

    def pending(self, filter: Mapping[str, Any] | None = None) -> int:
        """How many passages, inside `filter`, wait for their vectors."""
        return self._begin(0, {"filter": filter, "mode": "sparse"})[0].pending

    def embed(
        self, queries: Iterable[str], *, filter: Mapping[str, Any] | None = None, typos: bool = True
    ) -> Array:
        """The vectors that a search with these options would make, to use in many searches."""
        corpus, _ = self._begin(0, {"filter": filter, "mode": "sparse"})
        texts = [
            rewrite_query(corpus, text, typos).text for text in limits.texts("queries", queries)
        ]
        if not texts:
            raise InputError("there are no queries to embed")
        settings = corpus.settings
        return self._embedder_for(settings.recipe).embed(texts, settings.space, queries=True)

    def _prepare(
        self, query: str, k: int, embedding: Vector | None, options: Mapping[str, Any]
    ) -> tuple[Corpus, list[Query], Request]:
        query = limits.text("the query", query, limits.QUERY_CHARACTERS)
        corpus, request = self._begin(k, options)
        given = [embedding, *(None for _ in request.phrasings)]
        texts = [query, *request.phrasings]
        queries = self._queries(corpus, request, texts, given, self._overlaps_legs)
        return corpus, queries, request

    def _begin(self, k: int, options: Mapping[str, Any]) -> tuple[Corpus, Request]:
        filter = optional_filter(options.get("filter"))
        corpus = self._corpus(filter, limits.texts("phrases", options.get("phrases", ())))
        request = Request.parse(k, corpus.settings.ranking, {**self._overrides, **options})
        if corpus.pending:
            request.embedder = self._embedder_for(corpus.settings.recipe)
            self._tell_of_pending(corpus, request)
            return corpus, request
        self._last_notice = ""
        if request.diversity and corpus.passages and not corpus.settings.space.dimension:
            raise InputError("diversity needs vectors, and this index has none")
        return corpus, request

    def _tell_of_pending(self, corpus: Corpus, request: Request) -> None:
        """A server would repeat it for each query. Only a dense search loses enough for that."""
        notice = pending.notice(corpus, request)
        if notice and (notice != self._last_notice or request.mode == "dense"):
            self._last_notice = notice
            log.warning("%s", notice)

    def _queries(
        self,
        corpus: Corpus,
        request: Request,
        texts: list[str],
        given: Sequence[Vector | None],
        overlaps_legs: bool = False,
    ) -> list[Query]:
        """Read texts, and give them vectors where the search needs them. A blank text has none."""
        recipe, space = corpus.settings.recipe, corpus.settings.space
        queries = [rewrite_query(corpus, text, bool(request.typos)) for text in texts]
        vectors = [
            None if each is None else unit_vector("the query's embedding", each, space.dimension)
            for each in given
        ]
        missing = [i for i, text in enumerate(texts) if vectors[i] is None and text.strip()]
        if missing and _needs_model(corpus, request):
            if overlaps_legs:
                queries = [pipeline.start_sparse_leg(corpus, each, request) for each in queries]
            embedder, wanted = self._embedder_for(recipe), [queries[i].text for i in missing]
            if request.may_fall_back:
                made = embedder.embed_unless_down(wanted, space)
            else:
                made = embedder.embed(wanted, space, queries=True)
            if made is None:
                return [query._replace(fell_back=True) for query in queries]
            for i, vector in zip(missing, made, strict=True):
                vectors[i] = vector
        return [
            query._replace(vector=vector if space.dimension or corpus.pending else None)
            for query, vector in zip(queries, vectors, strict=True)
        ]

    def _hits(self, corpus: Corpus, phrasings: list[Query], request: Request) -> list[Hit]:
        fused = self._rank(corpus, phrasings, request)
        return pipeline.choose(corpus, phrasings[0], request, fused)

    @staticmethod
    def _rank(corpus: Corpus, phrasings: list[Query], request: Request) -> pipeline.Fused:
        return pipeline.rank(corpus, phrasings, request)


def _needs_model(corpus: Corpus, request: Request) -> bool:
    """Without a model, hybrid search makes do with keywords, and dense search gets an error."""
    required = request.mode == "dense" or request.min_similarity is not None
    if not corpus.settings.recipe.model:
        return required
    if not corpus.settings.space.dimension:
        return required and corpus.pending > 0
    return required or request.runs("dense")
