"""A LlamaIndex retriever."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from hybrid_retriever import limits
from hybrid_retriever.documents import Document, Hit
from hybrid_retriever.errors import InputError, needs_extra
from hybrid_retriever.integrations import chunks
from hybrid_retriever.integrations import filter_translation as translation
from hybrid_retriever.metadata.keys import notes_of
from hybrid_retriever.parallel import in_thread
from hybrid_retriever.reader import Reader, checked
from hybrid_retriever.store.records import check_id

with needs_extra("llama-index"):
    from llama_index.core.base.base_retriever import BaseRetriever
    from llama_index.core.constants import DATA_KEY, DEFAULT_SIMILARITY_TOP_K, TYPE_KEY
    from llama_index.core.memory import BaseMemory
    from llama_index.core.schema import (
        BaseNode,
        MetadataMode,
        NodeRelationship,
        NodeWithScore,
        QueryBundle,
        RelatedNodeInfo,
        TextNode,
    )
    from llama_index.core.storage.docstore.utils import json_to_doc
    from llama_index.core.vector_stores import MetadataFilter, MetadataFilters

LIST_OPERATORS = ("contains", "any", "all")


class LlamaIndexRetriever(BaseRetriever):
    """`search_kwargs` go to `search`, and other options to LlamaIndex's `BaseRetriever`.

    With a chat engine's `memory`, each search has that chat's history.
    """

    def __init__(
        self,
        retriever: Reader,
        similarity_top_k: int = DEFAULT_SIMILARITY_TOP_K,
        filters: MetadataFilters | None = None,
        search_kwargs: Mapping[str, Any] | None = None,
        *,
        memory: BaseMemory | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.retriever = checked(retriever)
        self.similarity_top_k = similarity_top_k
        self.filters = filters
        self.search_kwargs = dict(search_kwargs or {})
        self.memory = memory
        _translated(filters)  # refuses a bad one now, and not at the first query

    @classmethod
    def from_nodes(cls, nodes: Iterable[BaseNode], **options: Any) -> Self:
        """`options` are this class's, and `path` and the options of a `HybridRetriever`."""
        self = cls(**chunks.with_retriever(options))
        self.insert_nodes(nodes)
        return self

    def insert_nodes(self, nodes: Iterable[BaseNode]) -> None:
        """Upsert by node id. Nodes keep their embeddings, if the index has the same model."""
        listed = [nodes] if isinstance(nodes, BaseNode) else list(nodes)
        if not all(isinstance(node, BaseNode) for node in listed):
            raise InputError("expected a list of LlamaIndex nodes; nothing was added")
        index, stored = chunks.writable(self.retriever), list(map(_to_chunk, listed))
        texts = [node.get_content(MetadataMode.EMBED) for node in listed]
        index.add(chunks.with_vectors(index, stored, [node.embedding for node in listed], texts))

    async def ainsert_nodes(self, nodes: Iterable[BaseNode]) -> None:
        await in_thread(self.insert_nodes, nodes)

    def delete_ref_doc(self, ref_doc_id: str) -> int:
        """Remove the nodes that were cut from one document. Returns how many there were."""
        index = chunks.writable(self.retriever)
        filter = {translation.SOURCE: translation.as_text(check_id(ref_doc_id))}
        has_no_nodes = index.unknown_keys(filter)
        return 0 if has_no_nodes else index.delete(filter=filter)

    async def adelete_ref_doc(self, ref_doc_id: str) -> int:
        return await in_thread(self.delete_ref_doc, ref_doc_id)

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        # The bundle's own embedding may be another retriever's, and so another model's.
        query, options = query_bundle.query_str, dict(self.search_kwargs)
        if rewrites := [text for text in query_bundle.custom_embedding_strs or () if text != query]:
            given = limits.texts("phrasings", options.get("phrasings", ()))
            options["phrasings"] = given + rewrites
        if self.memory is not None:
            options["history"] = self.memory.get_all()
        self._refuse_substrings(query, options)
        options["filter"] = translation.combined(options.get("filter"), _translated(self.filters))
        hits = chunks.find(self.retriever, query, self.similarity_top_k, **options)
        return [NodeWithScore(node=_node(hit), score=hit.score) for hit in hits]

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return await in_thread(self._retrieve, query_bundle)

    def _refuse_substrings(self, query: str, options: Mapping[str, Any]) -> None:
        """On a string, LlamaIndex's list operators look for a substring. Only the data tells."""
        for key in set(_list_keys(self.filters)):
            probe = {name: options[name] for name in options.keys() & {"mode", "phrasings"}}
            if self.retriever.search(query, 1, filter=translation.holds_string(key), **probe):
                raise InputError(
                    f"some nodes hold a string in {key!r}, and a substring test cannot be "
                    "translated; store lists there, or filter with == or in"
                )


def _to_chunk(node: BaseNode) -> Document:
    """Metadata that LlamaIndex would embed becomes the title, which both legs read."""
    data = node.model_dump(exclude={"id_", "metadata", "embedding"}, exclude_defaults=True)
    data.pop("text", None)
    for resource in ("text_resource", "image_resource", "audio_resource", "video_resource"):
        if (media := getattr(node, resource, None)) is not None:
            if media.data is not None:
                raise InputError(f"node {node.node_id!r} holds binary data; only text is stored")
            data[resource] = media.model_dump(mode="json", exclude={"text", "embeddings"})
    return chunks.to_chunk(
        node.node_id,
        node.get_content(MetadataMode.NONE),
        node.metadata,
        node.get_metadata_str(MetadataMode.EMBED)[: limits.TITLE_CHARACTERS],
        source=node.ref_doc_id,
        type=str(getattr(node.get_type(), "value", node.get_type())),
        node=data,
    )


def _node(hit: Hit) -> BaseNode:
    notes, metadata = notes_of(hit.metadata), chunks.metadata_of(hit, "page_label")
    if notes is None:
        return TextNode(
            id_=chunks.passage_id(hit),
            text=hit.text,
            metadata=metadata,
            relationships={NodeRelationship.SOURCE: RelatedNodeInfo(node_id=hit.id)},
            start_char_idx=hit.start,
            end_char_idx=hit.end,
        )
    if "node" not in notes:  # another framework's chunk
        return TextNode(id_=hit.id, text=hit.text, metadata=metadata)
    data = {**notes["node"], "id_": hit.id, "metadata": metadata}
    data.get("text_resource", data)["text"] = hit.text
    return json_to_doc({TYPE_KEY: notes["type"], DATA_KEY: data})


def _translated(filters: MetadataFilters | None) -> Any:
    if filters is not None and not isinstance(filters, MetadataFilters | MetadataFilter):
        raise InputError(f"filters must be MetadataFilters, not {type(filters).__name__}")
    return filters and translation.from_llama_index(filters)


def _list_keys(filters: MetadataFilters | MetadataFilter | None) -> Iterator[str]:
    if isinstance(filters, MetadataFilters):
        for each in filters.filters:
            yield from _list_keys(each)
    elif filters is not None and filters.operator.value in LIST_OPERATORS:
        yield filters.key
        if filters.key in translation.SOURCE_KEYS:
            yield translation.SOURCE
