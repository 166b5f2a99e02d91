"""What the adapters share: a framework's chunks go in, and come back whole."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np

from hybrid_retriever import limits
from hybrid_retriever.context.sources import corrections_note
from hybrid_retriever.documents import Document, Hit, Vector
from hybrid_retriever.errors import InputError
from hybrid_retriever.filters.language import keys_of, negated_keys, optional_filter
from hybrid_retriever.integrations.filter_translation import SOURCE
from hybrid_retriever.metadata.keys import CHUNK, notes_of, unpack
from hybrid_retriever.options import IndexOptions
from hybrid_retriever.reader import Reader
from hybrid_retriever.retriever import HybridRetriever

ATTEMPTS = 3  # at a search whose hits change before they can be read whole
ABSENT = {"$exists": False}
ADDED_KEYS = {  # what `metadata_of` and the adapters add to a passage
    *("title", "headings", "lines", "link", "table_header", "page", "page_label", "page_number"),
    *("start_index", "source_id", "split_idx_start", SOURCE),
}

KeyPath = list[str | int]  # the keys and positions that lead to a value in metadata


def writable(retriever: Reader) -> HybridRetriever:
    if not isinstance(retriever, HybridRetriever):
        raise InputError("a scope is read-only; write through an adapter of the whole index")
    return retriever


def with_retriever(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options`, with `path` and the options of an index turned into a `retriever`."""
    rest = dict(options)
    index = {name: rest.pop(name) for name in rest.keys() & {"path", *IndexOptions.__annotations__}}
    if "retriever" not in rest:
        return {"retriever": HybridRetriever(**index), **rest}
    if index:
        raise InputError(f"a given retriever has its own settings; leave out {min(index)}")
    return rest


def to_chunk(
    id: str, text: str, metadata: Mapping[str, Any], title: str = "", **notes: Any
) -> Document:
    """The document that stores a chunk. `notes` are whatever else its framework needs back."""
    if CHUNK in metadata:
        raise InputError(
            f"the metadata key {CHUNK!r} is reserved; rename it in {id or 'the chunk'}"
        )
    tuples: list[KeyPath] = []
    stored = _storable({**metadata, CHUNK: notes}, [], tuples)
    notes = stored.pop(CHUNK)
    values = dict(dotted_fields(stored))
    shape = {
        "tuples": tuples,
        "lists": [key for key, value in values.items() if isinstance(value, list)],
        # To LlamaIndex, the only empty container is [].
        "filled": [key for key, v in values.items() if isinstance(v, dict | list) and v != []],
    }
    stored[CHUNK] = {"length": len(text), **{k: v for k, v in shape.items() if v}, **notes}
    return Document(text, id, title, stored)


def dotted_fields(metadata: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that a filter can name, with its dotted key."""
    for key, value in metadata.items():
        yield f"{prefix}{key}", value
        if isinstance(value, dict):
            yield from dotted_fields(value, f"{prefix}{key}.")


def with_vectors(
    index: HybridRetriever,
    stored: Sequence[Document],
    vectors: Sequence[Vector | None],
    texts: Sequence[str],
) -> Sequence[Document]:
    """The chunks with the `vectors` that were made of `texts`, if by the index's own model."""
    pairs = [pair for pair in zip(texts, vectors, strict=True) if pair[1] is not None]
    if pairs and not index.would_embed_as(*zip(*pairs, strict=True)):
        warnings.warn(
            "these chunks' embeddings are not from this index's model, and are left out: name "
            "their model as the index's model=, or drop the embedding step before it",
            stacklevel=3,
        )
        return stored
    return [replace(chunk, embedding=vector) for chunk, vector in zip(stored, vectors, strict=True)]


def find(retriever: Reader, query: str, k: int, **options: Any) -> list[Hit]:
    """`search`, but a chunk comes once and whole. Other documents come as passages."""
    k = limits.whole_number("k", k, least=0)
    _refuse_added_keys(retriever, options.get("filter"))
    for _ in range(ATTEMPTS):
        best = _distinct_hits(retriever, query, k, options)
        found = [hit for hit in best if _expand_to_chunk(retriever, hit)]
        if len(found) == len(best):
            break
    if found and found[0].corrections:  # a prompt is usually made of the texts alone
        found[0].text += f"\n\n{corrections_note(found[0].corrections)}"
    return found


def passage_id(hit: Hit) -> str:
    """An id for frameworks that merge results with equal ids."""
    return f"{hit.id}#{hit.start}" if hit.start else hit.id


def metadata_of(hit: Hit, page_key: str, **more: Any) -> dict[str, Any]:
    """The user's metadata and any corrections. A passage also gets its location, and `more`."""
    metadata, notes = unpack(hit.metadata)
    added: dict[str, Any] = {"corrections": hit.corrections}
    if notes is None:
        added |= {
            "title": hit.title,
            "headings": " > ".join(hit.headings),
            page_key: hit.page,
            "lines": hit.lines and list(hit.lines),
            "link": hit.link,
            "table_header": hit.table_header,
        }
        metadata = more | metadata
    return {key: value for key, value in added.items() if value} | metadata


def _refuse_added_keys(retriever: Reader, filter: Mapping[str, Any] | None) -> None:
    """A filter cannot see these keys on a passage, so one that denies by them would let it pass."""
    if parsed := optional_filter(filter):
        for key in keys_of(parsed) & ADDED_KEYS:
            is_wrong = key in negated_keys(parsed) or retriever.unknown_keys({key: ABSENT})
            if is_wrong and retriever.count({CHUNK: ABSENT, key: ABSENT}):
                name = "ref_doc_id" if key == SOURCE else key
                raise InputError(
                    f"the adapter adds the key {name!r} after the search, so a filter cannot test "
                    "it; use a key of the documents' own metadata, or `source` for files"
                )


def _distinct_hits(retriever: Reader, query: str, k: int, options: Mapping[str, Any]) -> list[Hit]:
    """Chunks rank best as documents, but a long file must be free to give several passages."""
    search = retriever.search
    # A keyword hit shows what the index is likely to hold, without embedding the query twice.
    if "unit" not in options and _are_chunks(
        search(query, 1, mode="sparse", proximity=0, typos=False, filter=options.get("filter"))
    ):
        hits = search(query, k, unit="document", **options)
        if _are_chunks(hits):
            return hits
    depth = k
    while True:
        hits = search(query, min(depth, limits.HITS), **options)
        best: dict[tuple[str, int], Hit] = {}
        for hit in hits:
            best.setdefault((hit.id, 0 if notes_of(hit.metadata) else hit.start), hit)
        if len(best) >= k or len(hits) < depth:
            return list(best.values())[:k]
        depth *= 4


def _are_chunks(hits: Sequence[Hit]) -> bool:
    return all(notes_of(hit.metadata) for hit in hits)


def _expand_to_chunk(retriever: Reader, hit: Hit) -> bool:
    """False if the chunk changed since the search, so that it may now be outside the filter."""
    notes = notes_of(hit.metadata)
    if notes is None or (hit.start, hit.end) == (0, notes["length"]):
        return True
    now = retriever.get(hit.id)
    if now is None or now.metadata != hit.metadata or now.text[hit.start : hit.end] != hit.text:
        return False
    hit.text, hit.start, hit.end = now.text, 0, len(now.text)
    return True


def _storable(value: Any, path: KeyPath, tuples: list[KeyPath]) -> Any:
    """A copy with text for loaders' paths, and lists for splitters' tuples, noted inner first."""
    if len(path) > limits.NESTING:
        raise InputError(f"metadata is nested more than {limits.NESTING} deep")
    if isinstance(value, dict):
        return {key: _storable(item, [*path, key], tuples) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_storable(item, [*path, at], tuples) for at, item in enumerate(value)]
        if isinstance(value, tuple):
            tuples.append(path)
        return items
    if isinstance(value, PurePath):
        return str(value)
    return value.item() if isinstance(value, np.generic) else value
