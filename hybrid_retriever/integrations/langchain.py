"""A LangChain retriever and vector store."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, TypeAlias

from hybrid_retriever import limits
from hybrid_retriever.documents import Hit, Vector
from hybrid_retriever.errors import InputError, needs_extra
from hybrid_retriever.integrations import chunks
from hybrid_retriever.integrations.filter_translation import combined, from_langchain
from hybrid_retriever.metadata.keys import unpack
from hybrid_retriever.parallel import in_thread
from hybrid_retriever.reader import Reader, checked
from hybrid_retriever.store.records import to_record

with needs_extra("langchain"):
    from langchain_core.documents import Document
    from langchain_core.embeddings import Embeddings
    from langchain_core.retrievers import BaseRetriever
    from langchain_core.vectorstores import VectorStore, VectorStoreRetriever
    from pydantic import ConfigDict, Field

# Where LangChain's `Embeddings` classes keep what chooses their model, and the vectors' size.
MODEL_FIELDS = (
    *("model", "model_name", "model_id", "model_path", "repo_id", "deployment", "endpoint_name"),
    *("size", "dimensions", "output_dimensionality"),
)
# Values of the FAISS store's `DistanceStrategy`. All but the inner product are squared distances.
DISTANCE, INNER_PRODUCT = "EUCLIDEAN_DISTANCE", "MAX_INNER_PRODUCT"
STRATEGIES = (DISTANCE, INNER_PRODUCT, "COSINE", "DOT_PRODUCT")


class LangChainEncoder:
    """LangChain `Embeddings` as a retriever's `model`. The index remembers `name`."""

    def __init__(self, embeddings: Embeddings, name: str | None = None) -> None:
        self.embeddings = embeddings
        self.name = name or _name_of(embeddings)
        if not self.name:
            raise InputError(
                f"{type(embeddings).__name__} does not say which model it runs, and an index must "
                'remember that; pass LangChainEncoder(embeddings, name="...") in its place'
            )

    def encode_documents(self, texts: Sequence[str]) -> list[list[float]]:
        return self.embeddings.embed_documents(list(texts))

    def encode_queries(self, texts: Sequence[str]) -> list[list[float]]:
        return [self.embeddings.embed_query(text) for text in texts]


EmbeddingsLike: TypeAlias = Embeddings | LangChainEncoder | None
Ids: TypeAlias = Sequence[str | None] | None
Metadatas: TypeAlias = Iterable[dict[str, Any]] | None
TextsWithVectors: TypeAlias = Iterable[tuple[str, Vector]]


class _Writable:
    """The writing methods that the retriever and the vector store share."""

    retriever: Reader

    @classmethod
    def _create(cls, embedding: EmbeddingsLike, options: dict[str, Any]) -> Self:
        return cls(**_with_retriever(embedding, options))

    @classmethod
    def from_documents(
        cls,
        documents: Iterable[Document],
        embedding: EmbeddingsLike = None,
        *,
        ids: Ids = None,
        **options: Any,
    ) -> Self:
        """`options` are this class's, and `path` and the options of a `HybridRetriever`."""
        self = cls._create(embedding, options)
        self.add_documents(documents, ids=ids)
        return self

    @classmethod
    def from_texts(
        cls,
        texts: Iterable[str],
        embedding: EmbeddingsLike = None,
        metadatas: Metadatas = None,
        **options: Any,
    ) -> Self:
        return cls.from_documents(_documents(texts, metadatas), embedding, **options)

    @classmethod
    def from_embeddings(
        cls,
        text_embeddings: TextsWithVectors,
        embedding: EmbeddingsLike = None,
        metadatas: Metadatas = None,
        ids: Ids = None,
        **options: Any,
    ) -> Self:
        """From texts with ready vectors. `embedding`, or `model=`, is the model that made them."""
        self = cls._create(embedding, options)
        self.add_embeddings(text_embeddings, metadatas, ids)
        return self

    def add_embeddings(
        self, text_embeddings: TextsWithVectors, metadatas: Metadatas = None, ids: Ids = None
    ) -> list[str]:
        """Upsert texts with their vectors, which must be from the index's model."""
        pairs = list(text_embeddings)
        texts, vectors = [text for text, _ in pairs], [vector for _, vector in pairs]
        documents = _documents(texts, metadatas)
        if pairs and not chunks.writable(self.retriever).would_embed_as(texts, vectors):
            raise InputError(
                "these vectors are not from this index's model; give the Embeddings that made "
                "them, or add the texts alone; nothing was added"
            )
        return self._add(documents, ids, vectors)

    def add_documents(
        self, documents: Iterable[Document], *, ids: Ids = None, **options: Any
    ) -> list[str]:
        """Upsert, all or nothing. A document without an id gets one from its content."""
        if unknown := options.keys() - {"batch_size"}:  # which LangChain's indexing API passes
            raise InputError(f"unknown option {min(unknown)!r}; nothing was added")
        listed = list(documents)
        if not all(isinstance(each, Document) for each in listed):
            raise InputError("expected a list of LangChain Documents; nothing was added")
        return self._add(listed, ids, [None] * len(listed))

    async def aadd_documents(self, documents: Iterable[Document], **options: Any) -> list[str]:
        return await in_thread(self.add_documents, documents, **options)

    def add_texts(
        self, texts: Iterable[str], metadatas: Metadatas = None, **options: Any
    ) -> list[str]:
        return self.add_documents(_documents(texts, metadatas), **options)

    async def aadd_texts(
        self, texts: Iterable[str], metadatas: Metadatas = None, **options: Any
    ) -> list[str]:
        return await in_thread(self.add_texts, texts, metadatas, **options)

    def _add(self, documents: list[Document], ids: Ids, vectors: Sequence[Any]) -> list[str]:
        bare = [
            chunks.to_chunk((each.id or "") if id is None else id, each.page_content, each.metadata)
            for each, id in zip(documents, _one_each("ids", ids, len(documents)), strict=True)
        ]
        stored = [replace(chunk, embedding=v) for chunk, v in zip(bare, vectors, strict=True)]
        chunks.writable(self.retriever).add(stored)
        return [to_record(chunk)[0].id if chunk.id == "" else str(chunk.id) for chunk in stored]


class _StrictRetriever(BaseRetriever):
    model_config = ConfigDict(extra="forbid")  # a misspelt filter must not go unnoticed

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: Any, **options: Any
    ) -> list[Document]:
        options["run_manager"] = None
        return await in_thread(self._get_relevant_documents, query, **options)


class LangChainRetriever(_Writable, _StrictRetriever):
    """`invoke` also takes `k`, `filter` and any option of `search`. Filters add up."""

    retriever: Reader
    k: int = 4
    filter: Any = None
    search_kwargs: dict[str, Any] = Field(default_factory=dict)

    def model_post_init(self, context: Any, /) -> None:
        super().model_post_init(context)
        from_langchain(self.filter)

    def _get_relevant_documents(
        self, query: str, *, run_manager: Any, verbose: bool = False, **options: Any
    ) -> list[Document]:
        filter = combined(self.filter, self.search_kwargs.get("filter"), options.get("filter"))
        options = _search_options({"k": self.k, **self.search_kwargs, **options, "filter": filter})
        hits = chunks.find(self.retriever, query, **options)
        return list(map(_document, hits))


class LangChainVectorStore(_Writable, VectorStore):
    """A vector store whose searches are hybrid.

    `options` are those of a `HybridRetriever`, or else `retriever=`, a ready one or its scope.
    `distance_strategy` is as for the FAISS store, and only says what `score_threshold` means.
    """

    def __init__(
        self,
        embedding: EmbeddingsLike = None,
        path: str | os.PathLike[str] | None = None,
        *,
        distance_strategy: str = DISTANCE,
        normalize_L2: bool = True,  # vectors always are
        **options: Any,
    ) -> None:
        limits.refuse_unknown([distance_strategy], STRATEGIES, "distance_strategy")
        self._strategy = distance_strategy
        options = _with_retriever(embedding, options if path is None else {"path": path, **options})
        self.retriever = checked(options.pop("retriever"))
        if options:
            raise InputError(f"unknown option {min(options)!r}")
        self._embeddings = (
            embedding.embeddings if isinstance(embedding, LangChainEncoder) else embedding
        )

    @classmethod
    def _create(cls, embedding: EmbeddingsLike, options: dict[str, Any]) -> Self:
        return cls(embedding, **options)

    @property
    def embeddings(self) -> Embeddings | None:
        return self._embeddings

    def delete(self, ids: list[str] | None = None, **options: Any) -> bool:
        """By `ids`, or by `filter=`. With neither, nothing is deleted: it is an error."""
        if "filter" in options:
            options["filter"] = from_langchain(options["filter"])
        chunks.writable(self.retriever).delete(ids, **options)
        return True

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        found = map(self.retriever.get, [ids] if isinstance(ids, str) else ids)
        return [
            Document(stored.text, id=stored.id, metadata=unpack(stored.metadata)[0])
            for stored in found
            if stored
        ]

    def similarity_search(self, query: str, k: int = 4, **options: Any) -> list[Document]:
        return [document for document, _ in self.similarity_search_with_score(query, k, **options)]

    def similarity_search_with_score(
        self, query: str, k: int = 4, **options: Any
    ) -> list[tuple[Document, float]]:
        """With fused scores: higher is better, and they order the results but measure nothing."""
        hits = chunks.find(self.retriever, query, k, **_search_options(options, self._strategy))
        return [(_document(hit), hit.score) for hit in hits]

    def similarity_search_by_vector(
        self, embedding: list[float], k: int = 4, **options: Any
    ) -> list[Document]:
        if self._embeddings is None:
            raise InputError(
                "this store embeds by itself, and cannot tell which model made the vector; "
                "search by text, or build the store with your Embeddings"
            )
        return self.similarity_search("", k, embedding=embedding, mode="dense", **options)

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **options: Any
    ) -> list[Document]:
        """The retriever's `diversity`, which sizes its own shortlist in place of `fetch_k`."""
        diversity = 1 - limits.number("lambda_mult", lambda_mult, most=1)
        return self.similarity_search(query, k, diversity=diversity, **options)

    def as_retriever(self, **options: Any) -> VectorStoreRetriever:
        tags = options.pop("tags", None) or self._get_retriever_tags()
        return _StoreRetriever(vectorstore=self, tags=tags, **options)

    def _similarity_search_with_relevance_scores(
        self, query: str, k: int = 4, **options: Any
    ) -> list[tuple[Document, float]]:
        """Cosines from the dense leg alone: a threshold on fused ranks would mean nothing."""
        if options.setdefault("mode", "dense") != "dense":
            raise InputError("relevance scores are cosines; for a hybrid search use min_similarity")
        found = self.similarity_search_with_score(query, k, **options)
        return [(document, min(max(score, 0), 1)) for document, score in found]

    async def _asimilarity_search_with_relevance_scores(
        self, query: str, k: int = 4, **options: Any
    ) -> list[tuple[Document, float]]:
        return await in_thread(self._similarity_search_with_relevance_scores, query, k, **options)


class _StoreRetriever(_StrictRetriever, VectorStoreRetriever):
    """LangChain's own lets the filter of a call replace the one in `search_kwargs`."""

    model_config = _StrictRetriever.model_config

    def _get_relevant_documents(
        self, query: str, *, run_manager: Any, **options: Any
    ) -> list[Document]:
        options["filter"] = combined(self.search_kwargs.get("filter"), options.get("filter"))
        return super()._get_relevant_documents(query, run_manager=run_manager, **options)


def _search_options(options: Mapping[str, Any], strategy: str = DISTANCE) -> dict[str, Any]:
    """From the FAISS store's keywords. Its `fetch_k` is for filtering after the search."""
    rest = {name: value for name, value in options.items() if name != "fetch_k"}
    rest["filter"] = from_langchain(rest.get("filter"))
    if (threshold := rest.pop("score_threshold", None)) is None:
        return rest
    if "min_similarity" in rest:
        raise InputError("give score_threshold or min_similarity, not both")
    if strategy == INNER_PRODUCT:
        return rest | {"min_similarity": limits.number("score_threshold", threshold, -1, 1)}
    name = "score_threshold, a squared distance of unit vectors,"
    return rest | {"min_similarity": 1 - limits.number(name, threshold, 0, 4) / 2}


def _name_of(embeddings: Any) -> str:
    """The class and its model's fields; empty if it has none."""
    if inner := getattr(embeddings, "underlying_embeddings", None):  # a cache
        return _name_of(inner)
    values = {name: getattr(embeddings, name, None) for name in MODEL_FIELDS}
    known = [f"{name}={value}" for name, value in values.items() if isinstance(value, str | int)]
    return f"{type(embeddings).__name__}({', '.join(known)})" if known else ""


def _with_retriever(embedding: Any, options: dict[str, Any]) -> dict[str, Any]:
    if embedding is not None:
        if options.keys() & {"model", "retriever"}:
            raise InputError(
                "give one of embedding, model and retriever, because each of them sets the model"
            )
        options = {**options, "model": embedding}
    if isinstance(model := options.get("model"), Embeddings):
        is_stored = options.get("path") is not None  # an index in memory never meets another model
        name = _name_of(model) or (None if is_stored else type(model).__name__)
        options = {**options, "model": LangChainEncoder(model, name)}
    return chunks.with_retriever(options)


def _documents(texts: Iterable[str], metadatas: Metadatas) -> list[Document]:
    listed = [texts] if isinstance(texts, str) else list(texts)
    given = _one_each("metadatas", metadatas, len(listed))
    return [Document(text, metadata=each or {}) for text, each in zip(listed, given, strict=True)]


def _one_each(name: str, values: Iterable[Any] | None, count: int) -> list[Any]:
    if values is None:
        return [None] * count
    listed = [values] if isinstance(values, str | Mapping) else list(values)
    if len(listed) != count:
        raise InputError(f"got {len(listed)} {name} for {count} documents; nothing was added")
    return listed


def _document(hit: Hit) -> Document:
    metadata = chunks.metadata_of(hit, "page", start_index=hit.start)
    return Document(hit.text, id=hit.id, metadata=metadata)
