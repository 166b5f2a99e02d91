"""Haystack components: a retriever, and a writer for indexing pipelines."""

import os
import warnings
from typing import Any

from hybrid_retriever.backend import LocalBackend
from hybrid_retriever.documents import Document as Stored
from hybrid_retriever.documents import Hit
from hybrid_retriever.errors import InputError, needs_extra
from hybrid_retriever.filters.language import parse_filter
from hybrid_retriever.integrations import chunks
from hybrid_retriever.integrations.filter_translation import as_datetime, combined, from_haystack
from hybrid_retriever.parallel import ThreadLock, in_thread
from hybrid_retriever.reader import Reader, checked
from hybrid_retriever.retriever import HybridRetriever
from hybrid_retriever.settings import RankingOptions

# Haystack reads this once, as it is first imported. If that happens here, it must not report.
os.environ.setdefault("HAYSTACK_TELEMETRY_ENABLED", "False")

with needs_extra("haystack"):
    from haystack import Document, component, default_to_dict
    from haystack.core.errors import SerializationError
    from haystack.dataclasses import ChatMessage
    from haystack.document_stores.errors import DuplicateDocumentError
    from haystack.document_stores.types import DuplicatePolicy, FilterPolicy, apply_filter_policy
    from haystack.errors import FilterError

_checking_ids = ThreadLock()  # keeps a check for duplicates and its write together


class UntranslatableFilter(InputError, FilterError):
    """Either library's handlers catch it."""


@component
class HaystackRetriever:
    """`retriever` may be the path of an index. `search_kwargs` go to its `search`.

    The `filters` given here and those given to `run` both hold, unless a `filter_policy` says
    otherwise.
    """

    def __init__(
        self,
        retriever: Reader | str | os.PathLike[str],
        filters: dict[str, Any] | None = None,
        top_k: int = 10,
        filter_policy: FilterPolicy | str | None = None,
        search_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.retriever = _open(retriever)
        self.filters = filters
        self.top_k = top_k
        self.filter_policy = filter_policy and FilterPolicy.from_str(str(filter_policy))
        self.search_kwargs = dict(search_kwargs or {})
        _translated(filters)  # refuses a bad one now, and not at the first query

    @component.output_types(documents=list[Document])
    def run(
        self,
        query: str,
        filters: dict[str, Any] | None = None,
        top_k: int | None = None,
        history: list[ChatMessage] | None = None,
    ) -> dict[str, list[Document]]:
        given = [self.filters, filters]
        if isinstance(self.filter_policy, FilterPolicy):
            _translated(filters)  # the policy takes a malformed filter for none
            given = [apply_filter_policy(self.filter_policy, self.filters, filters)]
        filter = combined(self.search_kwargs.get("filter"), *map(_translated, given))
        options = self.search_kwargs | {"filter": filter}
        if history:
            options["history"] = history
        hits = chunks.find(self.retriever, query, self.top_k if top_k is None else top_k, **options)
        return {"documents": list(map(_document, hits))}

    @component.output_types(documents=list[Document])
    async def run_async(
        self,
        query: str,
        filters: dict[str, Any] | None = None,
        top_k: int | None = None,
        history: list[ChatMessage] | None = None,
    ) -> dict[str, list[Document]]:
        return await in_thread(self.run, query, filters, top_k, history)

    def to_dict(self) -> dict[str, Any]:
        path, ranking = _path_and_ranking(self.retriever)
        return default_to_dict(
            self,
            retriever=path,
            filters=self.filters,
            top_k=self.top_k,
            filter_policy=self.filter_policy and str(self.filter_policy),
            search_kwargs={**ranking, **self.search_kwargs},
        )


@component
class HaystackWriter:
    """Adds documents, all or nothing. `DuplicatePolicy.NONE` overwrites, as the retriever does."""

    def __init__(
        self,
        retriever: Reader | str | os.PathLike[str],
        policy: DuplicatePolicy | str = DuplicatePolicy.NONE,
    ) -> None:
        self.retriever = chunks.writable(_open(retriever))
        self.policy = DuplicatePolicy(policy)

    @component.output_types(documents_written=int)
    def run(
        self, documents: list[Document], policy: DuplicatePolicy | None = None
    ) -> dict[str, int]:
        policy = DuplicatePolicy(policy or self.policy)
        bare = list(map(_to_chunk, documents))
        vectors, texts = [each.embedding for each in documents], [chunk.text for chunk in bare]
        stored = chunks.with_vectors(self.retriever, bare, vectors, texts)
        if any(each.sparse_embedding is not None for each in documents):
            warnings.warn("sparse embeddings are left out: the index has BM25", stacklevel=2)
        if policy in (DuplicatePolicy.NONE, DuplicatePolicy.OVERWRITE):
            self.retriever.add({chunk.id: chunk for chunk in stored}.values())
            return {"documents_written": len(stored)}
        with _checking_ids():
            new: dict[str, Stored] = {}
            for chunk in stored:
                if chunk.id not in new and self.retriever.get(chunk.id) is None:
                    new[chunk.id] = chunk
                elif policy is DuplicatePolicy.FAIL:
                    raise DuplicateDocumentError(f"id {chunk.id!r} exists; nothing was written")
            self.retriever.add(new.values())
        return {"documents_written": len(new)}

    @component.output_types(documents_written=int)
    async def run_async(
        self, documents: list[Document], policy: DuplicatePolicy | None = None
    ) -> dict[str, int]:
        return await in_thread(self.run, documents, policy)

    def to_dict(self) -> dict[str, Any]:
        path, _ = _path_and_ranking(self.retriever)
        return default_to_dict(self, retriever=path, policy=self.policy.value)


def _open(retriever: Reader | str | os.PathLike[str]) -> Reader:
    if isinstance(retriever, str | os.PathLike):
        return HybridRetriever(retriever, create=False)
    return checked(retriever)


def _path_and_ranking(retriever: Reader) -> tuple[str, dict[str, Any]]:
    """The index's path, and the ranking options that this object was opened with."""
    advice = "a pipeline can be saved only with a HybridRetriever that opens by its path alone"
    if not (isinstance(retriever, HybridRetriever) and isinstance(retriever.backend, LocalBackend)):
        raise SerializationError(f"{advice}, not with a {type(retriever).__name__}")
    path, options = retriever.local.reopening()
    if path is None:
        raise SerializationError(f"{advice}, and this one lives in memory")
    if objects := options.keys() & {"model", "analyzer"}:
        raise SerializationError(f"{advice}, and this one needs its own {min(objects)} object")
    return str(path), {k: v for k, v in options.items() if k in RankingOptions.__annotations__}


def _to_chunk(document: Document) -> Stored:
    if not isinstance(document, Document):
        raise InputError(f"expected Haystack Documents, not {type(document).__name__}")
    if document.content is None or document.blob is not None:
        raise InputError(
            f"document {document.id!r} must have content and no blob; convert it first"
        )
    fields = chunks.dotted_fields(document.meta)
    moments = {key: moment for key, value in fields if (moment := as_datetime(value))}
    notes: dict[str, Any] = {}
    if moments:  # for filters on dates
        notes["clock"] = {key: moment.replace(tzinfo=None) for key, moment in moments.items()}
        notes["naive"] = [key for key, moment in moments.items() if not moment.tzinfo]
    return chunks.to_chunk(document.id, document.content, document.meta, **notes)


def _document(hit: Hit) -> Document:
    # These have the names that Haystack's splitter gives them.
    meta = chunks.metadata_of(hit, "page_number", source_id=hit.id, split_idx_start=hit.start)
    return Document(id=chunks.passage_id(hit), content=hit.text, meta=meta, score=hit.score)


def _translated(filters: Any) -> Any:
    if filters is None or filters == {}:
        return None
    try:
        parse_filter(translated := from_haystack(filters))
    except InputError as error:
        raise UntranslatableFilter(str(error)) from None
    return translated
