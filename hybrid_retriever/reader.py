"""Every call that only reads. Each works on one index, on a cluster, and in a scope of either."""

import dataclasses
import heapq
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, TypeVar, Unpack

from hybrid_retriever import calls, limits
from hybrid_retriever.backend import Backend
from hybrid_retriever.context import topic
from hybrid_retriever.context.packing import Packer
from hybrid_retriever.context.sources import Context
from hybrid_retriever.documents import Array, Document, Hit, Vector, unshare_metadata
from hybrid_retriever.errors import InputError
from hybrid_retriever.filters.columns import matches
from hybrid_retriever.filters.key_counts import MetadataKey
from hybrid_retriever.filters.language import Filter, Scoped, keys_of, optional_filter, parse_filter
from hybrid_retriever.options import RecipeOptions
from hybrid_retriever.origin import spellings
from hybrid_retriever.parallel import in_thread, map_threads
from hybrid_retriever.search import excerpts, pending, pipeline
from hybrid_retriever.search.corpus import Corpus, View
from hybrid_retriever.search.excerpts import Excerpt, Section
from hybrid_retriever.search.explain import Explanation, explain
from hybrid_retriever.search.grep import GrepResult, grep
from hybrid_retriever.search.history import read_history
from hybrid_retriever.search.queries import build_queries, needs_model
from hybrid_retriever.search.query_rewriting import Query, rewrite_query
from hybrid_retriever.search.request import Request, SearchOptions
from hybrid_retriever.settings import CUSTOM, Ranking, Settings
from hybrid_retriever.store.records import check_id
from hybrid_retriever.text.analyzers import Analyzer
from hybrid_retriever.timing import giving_way

log = logging.getLogger(__name__)

R = TypeVar("R")


class Reader:
    """The documents of `backend` that are inside `filter`."""

    def __init__(self, backend: Backend, filter: Filter | None = None) -> None:
        self._backend = backend
        self._filter = filter

    def search(
        self,
        query: calls.Query,
        k: calls.HitCount = 10,
        *,
        embedding: Vector | None = None,
        **options: Unpack[SearchOptions],
    ) -> list[Hit]:
        """The best `k` passages, or documents. `embedding` is a ready vector for the query."""
        return self._run_query(query, k, embedding, options, self._hits)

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

    def search_many(
        self,
        queries: Iterable[str],
        k: int = 10,
        *,
        embeddings: Array | Sequence[Vector] | None = None,
        histories: Iterable[calls.History] | None = None,
        **options: Unpack[SearchOptions],
    ) -> list[list[Hit]]:
        """`search` for each query, with its own history, on all cores and on one snapshot."""
        texts = limits.texts("queries", queries)
        earlier = list(map(read_history, [()] * len(texts) if histories is None else histories))
        for name, each in (("embeddings", embeddings), ("histories", earlier)):
            if each is not None and len(each) != len(texts):
                raise InputError(f"got {len(each)} {name} for {len(texts)} queries")
        given = [None] * len(texts) if embeddings is None else list(embeddings)

        def search_all(corpus: Corpus, request: Request) -> list[list[Hit]]:
            if request.phrasings:
                raise InputError(
                    "phrasings belong to one query, so search_many takes none; use search"
                )
            if request.history:
                raise InputError(
                    "a history belongs to one query; give histories=, with one for each query"
                )
            embedder = self._backend.embedder_for(corpus.settings.recipe)
            # A compiled model gains nothing from a batch. Left to each thread, its work overlaps
            # the others' ranking, which holds the GIL.
            batch: list[Query] = []
            embeds = embeddings is None and needs_model(corpus, request)
            if embeds and embedder.encoder.kind != "compiled":
                batch = build_queries(corpus, request, embedder, texts, given)

            def search(number: int) -> list[Hit]:
                one = slice(number, number + 1)
                if turns := earlier[number]:
                    chat = dataclasses.replace(request, history=turns)  # type: ignore[call-arg]
                    vector = [each.vector for each in batch[one]] or given[one]
                    own = build_queries(corpus, chat, embedder, texts[one], vector)
                elif not (own := batch[one]):
                    own = build_queries(corpus, request, embedder, texts[one], given[one])
                return self._hits(corpus, own, request)

            if request.rerank:  # which uses all cores by itself
                return list(map(search, range(len(texts))))
            return map_threads(search, range(len(texts)))

        return self._run_request(k, options, search_all)

    def context(
        self,
        query: calls.Query,
        max_tokens: calls.MaxTokens = 2000,
        *,
        count_tokens: Callable[[str], int] | None = None,
        neighbours: calls.Neighbours = 0,
        parent: calls.Parent = False,
        k: calls.HitCount | None = None,
        min_on_topic: calls.MinOnTopic = None,
        embedding: Vector | None = None,
        **options: Unpack[SearchOptions],
    ) -> Context:
        """The best passages as numbered sources, in at most `max_tokens` by `count_tokens`.

        Each hit brings `neighbours` passages on either side, or with `parent` its whole document,
        where there is room. With no `k`, it takes as many hits as fill the budget. The context is
        empty if its `on_topic` is below `min_on_topic`.
        """

        def pack(corpus: Corpus, phrasings: list[Query], request: Request) -> Context:
            if min_on_topic is not None:
                topic.check_floor(min_on_topic, corpus.settings.recipe, request)
            packer = Packer(corpus, phrasings[0], max_tokens, count_tokens, neighbours, parent)
            return self._pack(corpus, phrasings, request, packer, k, min_on_topic)

        return self._run_query(query, 0 if k is None else k, embedding, options, pack)

    def explain(
        self,
        query: calls.Query,
        id: calls.Id,
        k: calls.HitCount | None = None,
        *,
        passage: calls.Quote = None,
        max_tokens: calls.Budget = None,
        count_tokens: Callable[[str], int] | None = None,
        neighbours: calls.Neighbours = 0,
        parent: calls.Parent = False,
        embedding: Vector | None = None,
        **options: Unpack[SearchOptions],
    ) -> Explanation:
        """Why the document ranks where it does in that search, or why it is missing from it.

        With `passage`, some of its text or its offsets, it is about the passage that holds that.
        With `max_tokens`, it also says whether `context` holds it, given the same arguments.
        """
        if max_tokens is None and (count_tokens or neighbours or parent):
            raise InputError("count_tokens, neighbours and parent need max_tokens")

        def describe(corpus: Corpus, phrasings: list[Query], request: Request) -> Explanation:
            if max_tokens is None:
                return explain(corpus, phrasings, request, check_id(id), passage)
            packer = Packer(corpus, phrasings[0], max_tokens, count_tokens, neighbours, parent)
            context = self._pack(corpus, phrasings, request, packer, k)
            request = dataclasses.replace(request, k=len(packer.hits) if k is None else k)
            result = explain(corpus, phrasings, request, check_id(id), passage)
            if result.passage:
                hits = (hit for hit in packer.hits if hit.id == id and passage is None)
                result.source, reason = packer.outcome_of(next(hits, result.passage), context)
                result.summary += f"; {reason}"
            return result

        return self._run_query(query, 10 if k is None else k, embedding, options, describe)

    def embed(
        self, queries: Iterable[str], *, filter: Mapping[str, Any] | None = None, typos: bool = True
    ) -> Array:
        """The vectors that a search with these options would make, to use in many searches."""
        if not (given := limits.texts("queries", queries)):
            raise InputError("there are no queries to embed")

        def embed_all(corpus: Corpus) -> Array:
            texts = [rewrite_query(corpus, text, typos).text for text in given]
            embedder = self._backend.embedder_for(corpus.settings.recipe)
            return embedder.embed(texts, corpus.settings.space, queries=True)

        vectors = self._read(embed_all, filter)
        self._backend.selector.has_given_vectors = True
        return vectors

    def get(self, id: calls.Id) -> Document | None:
        """The document as it was added, or None. A file's id may be in any Unicode form."""
        exact, *others = spellings(check_id(id))
        files = (
            each
            for each in map(self._get, others)
            if each and each.origin and each.origin.path in each.id
        )
        return self._get(exact) or next(files, None)

    def grep(
        self,
        pattern: calls.Pattern,
        filter: calls.Where = None,
        regex: calls.IsRegex = False,
        ignore_case: calls.IgnoreCase = False,
        limit: calls.LineCount = 100,
    ) -> GrepResult:
        """The first `limit` lines that hold `pattern`, in order of id, and the `total` of them."""
        return self._read(lambda corpus: grep(corpus, pattern, regex, ignore_case, limit), filter)

    def outline(self, id: calls.Id) -> list[Section] | None:
        """The document's sections, or its definitions if it is code. None if it is missing."""
        document = self.get(id)
        return list(excerpts.sections_of(document)) if document else None

    def excerpt(self, link: calls.Link) -> Excerpt | None:
        """The text at a link, or at an id with #L10-L20, #page=3 or #anchor. None if missing."""
        link = limits.text("the link", link, limits.QUERY_CHARACTERS)
        for id, fragment in excerpts.readings_of(link):
            if document := self.get(id):
                return excerpts.excerpt_of([document], fragment)
        shards = self._read(lambda corpus: corpus.map_views(excerpts.documents_at, link))
        return excerpts.shared_excerpt(list(chain(*shards)), link)

    def present(self, ids: Iterable[str]) -> set[str]:
        """Those of `ids` that the index holds."""
        wanted = list(map(check_id, ids))
        held = self._read(lambda corpus: corpus.ids_of(corpus.passages_of(wanted)))
        return set(map(bytes.decode, held.tolist()))

    def ids(self, filter: calls.Where = None, prefix: calls.Prefix = "") -> Iterator[str]:
        """The ids inside `filter` and under `prefix`, in order. Later writes do not change them."""
        firsts = map(str.encode, spellings(check_id(prefix)))
        bounds = [[first, first + b"\xff"] for first in firsts]  # a byte that UTF-8 never has
        runs = self._read(lambda corpus: corpus.ids(), filter)
        found = (run[slice(*run.searchsorted(each))] for run in runs for each in bounds)
        return map(bytes.decode, giving_way(heapq.merge(*found)))

    def count(self, filter: calls.Where = None) -> int:
        """How many documents are inside `filter`."""
        return self._read(lambda corpus: corpus.documents, filter)

    def pending(self, filter: calls.Where = None) -> int:
        """How many passages, inside `filter`, wait for their vectors."""
        return self._read(lambda corpus: corpus.pending, filter)

    def metadata_keys(self, filter: calls.Where = None) -> list[MetadataKey]:
        """The keys that documents inside `filter` have, the commonest first."""
        return self._read(lambda corpus: corpus.key_counts().summary(), filter)

    def metadata_strings(self, key: str) -> set[str]:
        """The strings that documents have under `key`, however many."""
        return set().union(*self._read(lambda corpus: corpus.map_views(View.strings_at, key)))

    def unknown_keys(self, filter: Mapping[str, Any]) -> list[str]:
        """The filter's keys that no document has. In an empty index, none counts as unknown."""
        keys = sorted(keys_of(parse_filter(filter)))
        shards = self._read(lambda corpus: corpus.map_views(View.lacking, keys))
        unknown = sorted(set(keys).intersection(*shards))
        return unknown if unknown and self.count() else []

    def info(self) -> dict[str, Any]:
        """Counts of what is inside, and the index's model and language."""
        return self._read(
            lambda corpus: {
                "documents": corpus.documents,
                "passages": corpus.passages,
                "pending": corpus.pending,
                "model": corpus.settings.recipe.model,
                "language": corpus.settings.recipe.language,
            }
        )

    def options(self) -> dict[str, Any]:
        """The arguments with which a new index would be built, and would rank, as this one."""
        recipe = self._settings().recipe
        options = {name: getattr(recipe, name) for name in RecipeOptions.__annotations__}
        if (model := self._backend.embedder_for(recipe).source) is not None:
            options["model"] = model
        if recipe.analyzer == CUSTOM:
            options["analyzer"] = self.analyzer.chunks
        return options | dataclasses.asdict(self.ranking)

    def scoped(self, filter: Mapping[str, Any]) -> "Scope":
        """A read-only view of the documents that match `filter`, now or later."""
        if filter is None or filter == {}:
            raise InputError(
                'a scope needs a filter, as in {"tenant": "acme"}; an empty one would show '
                "every document"
            )
        return Scope(self._backend, self._narrowed(parse_filter(filter)))

    @property
    def has_model(self) -> bool:
        """False for an index that was built with `model=None`."""
        return self._settings().recipe.model is not None

    @property
    def ranking(self) -> Ranking:
        """The ranking settings in force."""
        return self._settings().ranking.updated(self._backend.overrides)

    @property
    def analyzer(self) -> Analyzer:
        """What turns the index's texts into terms."""
        return self._read(lambda corpus: corpus.analyzer)

    def __len__(self) -> int:
        return self.count()

    def __contains__(self, id: str) -> bool:
        return self.get(id) is not None

    def __bool__(self) -> bool:
        return True  # even when empty: `retriever or default` must not pick the default

    def _get(self, id: str) -> Document | None:
        if not self._filter:
            return self._backend.get(id)
        is_inside = self._read(lambda corpus: corpus.passages_of([id]))
        document = self._backend.get(id) if is_inside else None
        # A write between those two reads may have moved it outside the filter.
        return document if document and matches(self._filter, document) else None

    def _read(
        self,
        call: Callable[[Corpus], R],
        filter: Mapping[str, Any] | None = None,
        phrases: str | Sequence[str] = (),
    ) -> R:
        """Run `call` inside this reader's filter and `filter`. A cluster may run it again."""
        both = self._narrowed(optional_filter(filter))
        return self._backend.read(both, limits.texts("phrases", phrases), call)

    def _run_request(
        self, k: int, options: Mapping[str, Any], call: Callable[[Corpus, Request], R]
    ) -> R:
        """`_read`, with the options of a search checked."""
        backend = self._backend
        # A second attempt would find an iterator used up.
        options = {name: [*v] if isinstance(v, Iterator) else v for name, v in options.items()}

        def run(corpus: Corpus) -> R:
            request = Request.parse(k, corpus.settings.ranking, {**backend.overrides, **options})
            if corpus.pending:
                request.embedder = backend.embedder_for(corpus.settings.recipe)
                self._warn_of_pending(corpus, request)
                return call(corpus, request)
            if not self._filter:  # other scopes may still have passages pending
                backend.last_warning = ""
            if request.diversity and corpus.passages and not corpus.settings.space.dimension:
                raise InputError("diversity needs vectors, and this index has none")
            return call(corpus, request)

        return self._read(run, options.get("filter"), options.get("phrases", ()))

    def _run_query(
        self,
        query: str,
        k: int,
        embedding: Vector | None,
        options: Mapping[str, Any],
        call: Callable[[Corpus, list[Query], Request], R],
    ) -> R:
        """`_run_request`, with the query and its other phrasings analysed and embedded."""
        query = limits.text("the query", query, limits.QUERY_CHARACTERS)

        def run(corpus: Corpus, request: Request) -> R:
            texts = [query, *request.phrasings]
            given = [embedding, *(None for _ in request.phrasings)]
            embedder = self._backend.embedder_for(corpus.settings.recipe)
            phrasings = build_queries(corpus, request, embedder, texts, given)
            return call(corpus, phrasings, request)

        return self._run_request(k, options, run)

    def _hits(self, corpus: Corpus, phrasings: list[Query], request: Request) -> list[Hit]:
        fused = self._backend.rank(corpus, phrasings, request)
        hits = pipeline.select_hits(corpus, phrasings, request, fused)
        unshare_metadata(hits)
        return hits

    def _pack(
        self,
        corpus: Corpus,
        phrasings: list[Query],
        request: Request,
        packer: Packer,
        k: int | None,
        min_on_topic: float | None = None,
    ) -> Context:
        """With no `k`, it searches deeper until the budget is full."""
        wanted = packer.likely_hits if k is None else k
        while True:
            request = dataclasses.replace(request, k=min(wanted, limits.HITS))
            fused = self._backend.rank(corpus, phrasings, request)
            on_topic = topic.on_topic(corpus, phrasings, request, fused)
            is_stray = on_topic is not None and on_topic < (min_on_topic or 0)
            hits = [] if is_stray else pipeline.select_hits(corpus, phrasings, request, fused)
            context, is_full = packer.pack(hits)
            if is_full or k is not None or len(hits) < wanted:
                return dataclasses.replace(context, on_topic=on_topic)
            wanted *= 4

    def _settings(self) -> Settings:
        return self._read(lambda corpus: corpus.settings)

    def _narrowed(self, filter: Filter | None) -> Filter | None:
        if self._filter and filter:
            return Scoped("$and", (self._filter, filter))
        return self._filter or filter

    def _warn_of_pending(self, corpus: Corpus, request: Request) -> None:
        """Not twice in a row, unless the search is dense, and so misses those passages."""
        warning = pending.notice(corpus, request)
        if warning and (warning != self._backend.last_warning or request.mode == "dense"):
            self._backend.last_warning = warning
            log.warning("%s", warning)


class Scope(Reader):
    """Answers as an index of only the documents inside its filter would. No call can widen it."""


def checked(retriever: Reader) -> Reader:
    if not isinstance(retriever, Reader):
        raise InputError(f"retriever must be a HybridRetriever, not {type(retriever).__name__}")
    return retriever


def within(retriever: Reader, *filters: Mapping[str, Any] | None) -> Reader:
    """`retriever`, scoped by each filter that was given."""
    retriever = checked(retriever)
    for filter in filters:
        if filter is not None and filter != {}:
            retriever = retriever.scoped(filter)
    return retriever
