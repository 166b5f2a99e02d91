"""Haystack components: a retriever, and a writer for indexing pipelines."""

import dataclasses
import os
import threading
import warnings
from datetime import datetime
from typing import Any

from hybrid_retriever.backend import LocalBackend
from hybrid_retriever.documents import Document as Stored
from hybrid_retriever.documents import Hit
from hybrid_retriever.errors import InputError, needs_extra
from hybrid_retriever.filters.language import parse_filter
from hybrid_retriever.filters.values import as_date
from hybrid_retriever.integrations import chunks
from hybrid_retriever.integrations.conditions import (
    NOTHING,
    ORDERS,
    Condition,
    all_of,
    any_of,
    either,
    exists,
    is_none,
    negated,
    single,
    truths,
)
from hybrid_retriever.metadata.keys import CHUNK, unpack
from hybrid_retriever.parallel import in_thread
from hybrid_retriever.reader import Reader, checked, within
from hybrid_retriever.retriever import HybridRetriever
from hybrid_retriever.settings import RankingOptions

# Haystack reads this once, as it is first imported. If that happens here, it must not report.
os.environ.setdefault("HAYSTACK_TELEMETRY_ENABLED", "False")

with needs_extra("haystack"):
    from haystack import Document, component, default_to_dict
    from haystack.core.errors import SerializationError
    from haystack.document_stores.errors import DuplicateDocumentError
    from haystack.document_stores.types import DuplicatePolicy, FilterPolicy, apply_filter_policy
    from haystack.errors import FilterError

DOCUMENT_FIELDS = {field.name for field in dataclasses.fields(Document)}
_checking_ids = threading.Lock()  # keeps a check for duplicates and its write together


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
        self.retriever = _opened(retriever)
        self.filters = filters
        self.top_k = top_k
        self.filter_policy = filter_policy and FilterPolicy.from_str(str(filter_policy))
        self.search_kwargs = dict(search_kwargs or {})
        _parsed(filters)  # refuses a bad one now, and not at the first query

    @component.output_types(documents=list[Document])
    def run(
        self, query: str, filters: dict[str, Any] | None = None, top_k: int | None = None
    ) -> dict[str, list[Document]]:
        given = [self.filters, filters]
        if isinstance(self.filter_policy, FilterPolicy):
            _parsed(filters)  # the policy takes a malformed filter for none
            given = [apply_filter_policy(self.filter_policy, self.filters, filters)]
        options = dict(self.search_kwargs)
        scope = within(self.retriever, options.pop("filter", None), *map(_parsed, given))
        hits = chunks.find(scope, query, self.top_k if top_k is None else top_k, **options)
        return {"documents": list(map(_document, hits))}

    @component.output_types(documents=list[Document])
    async def run_async(
        self, query: str, filters: dict[str, Any] | None = None, top_k: int | None = None
    ) -> dict[str, list[Document]]:
        return await in_thread(self.run, query, filters, top_k)

    def to_dict(self) -> dict[str, Any]:
        path, ranking = _location(self.retriever)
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
        self.retriever = chunks.writable(_opened(retriever))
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
        with _checking_ids:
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
        path, _ = _location(self.retriever)
        return default_to_dict(self, retriever=path, policy=self.policy.value)


def _opened(retriever: Reader | str | os.PathLike[str]) -> Reader:
    if isinstance(retriever, str | os.PathLike):
        return HybridRetriever(retriever, create=False)
    return checked(retriever)


def _location(retriever: Reader) -> tuple[str, dict[str, Any]]:
    """The index's path, and the ranking options that this object was opened with."""
    cure = "a pipeline can be saved only with a HybridRetriever that opens by its path alone"
    if not (isinstance(retriever, HybridRetriever) and isinstance(retriever.backend, LocalBackend)):
        raise SerializationError(f"{cure}, not with a {type(retriever).__name__}")
    path, options = retriever.local.reopening()
    if path is None:
        raise SerializationError(f"{cure}, and this one lives in memory")
    if objects := options.keys() & {"model", "analyzer"}:
        raise SerializationError(f"{cure}, and this one needs its own {min(objects)} object")
    return str(path), {k: v for k, v in options.items() if k in RankingOptions.__annotations__}


def _to_chunk(document: Document) -> Stored:
    if not isinstance(document, Document):
        raise InputError(f"expected Haystack Documents, not {type(document).__name__}")
    if document.content is None or document.blob is not None:
        raise InputError(
            f"document {document.id!r} must have content and no blob; convert it first"
        )
    moments = {key: m for key, value in chunks.fields(document.meta) if (m := _moment(value))}
    notes: dict[str, Any] = {}
    if moments:  # for `_dated`
        notes["clock"] = {key: moment.replace(tzinfo=None) for key, moment in moments.items()}
        notes["naive"] = [key for key, moment in moments.items() if not moment.tzinfo]
    return chunks.to_chunk(document.id, document.content, document.meta, **notes)


def _document(hit: Hit) -> Document:
    meta, notes = unpack(hit.metadata)
    if notes is None:  # under the names that Haystack's splitter gives them
        place = {"source_id": hit.id, "split_idx_start": hit.start}
        meta = {**chunks.origin(hit, "page_number"), **place, **meta}
    return Document(id=chunks.passage_id(hit), content=hit.text, meta=meta, score=hit.score)


def _parsed(filters: Any) -> Condition | None:
    if filters is None or filters == {}:
        return None
    translated = _translate(filters)
    try:
        parse_filter(translated)
    except InputError as error:
        raise UntranslatableFilter(str(error)) from None
    return translated


def _translate(filter: Any) -> Condition:
    match filter:
        case {"field": str(field), "operator": str(operator), "value": value}:
            return _comparison(_key(field), operator, value)
        case {"operator": "AND" | "OR" | "NOT" as operator, "conditions": [*conditions]}:
            if "field" not in filter:
                group = (any_of if operator == "OR" else all_of)(map(_translate, conditions))
                return negated(group) if operator == "NOT" else group
    raise UntranslatableFilter(
        f"{filter!r:.100} is no Haystack filter; it needs field, operator and value, or else "
        "an operator (AND, OR, NOT) and conditions"
    )


def _key(field: str) -> str:
    if field.startswith("meta."):
        return field.removeprefix("meta.")
    if "." in field or field in DOCUMENT_FIELDS:
        raise UntranslatableFilter(f"only fields of meta can be filtered on, and not {field!r}")
    return field


def _comparison(key: str, operator: str, value: Any) -> Condition:
    """As Haystack does: a missing key is None, True is not 1, and only dates' strings order."""
    if operator in ("==", "!="):
        return _among(key, [value]) if operator == "==" else negated(_among(key, [value]))
    if operator in ("in", "not in") and isinstance(value, list):
        return _among(key, value) if operator == "in" else negated(_among(key, value))
    if operator in ORDERS:
        if moment := _moment(value):
            return _dated(key, ORDERS[operator], moment)
        if isinstance(value, bool):
            return single(key, {key: {"$in": truths(operator, value)}})
        if not isinstance(value, str):
            return NOTHING if value is None else single(key, {key: {ORDERS[operator]: value}})
    raise UntranslatableFilter(
        f"the filter `{key} {operator} {value!r:.60}` cannot be translated; use == or !=, in or "
        "not in with a list, or <, <=, >, >= with a number or an ISO 8601 date"
    )


def _among(key: str, values: list[Any]) -> Condition:
    tests = [single(key, {key: {"$in": [value for value in values if not _moment(value)]}})]
    tests += [_dated(key, "$eq", moment) for value in values if (moment := _moment(value))]
    return any_of([*tests, is_none(key)] if any(value is None for value in values) else tests)


def _dated(key: str, operator: str, moment: datetime) -> Condition:
    """If either side has no time zone, Haystack compares what the two clocks read."""
    clock = f"{CHUNK}.clock.{key}"
    by_clock = {f"{CHUNK}.naive": key} if moment.tzinfo else exists(clock)
    by_instant = single(key, {key: {operator: moment}})
    return either(by_clock, {clock: {operator: moment.replace(tzinfo=None)}}, by_instant)


def _moment(value: Any) -> datetime | None:
    if isinstance(value, str) and as_date(value):
        return datetime.fromisoformat(value)
    return value if isinstance(value, datetime) else None
