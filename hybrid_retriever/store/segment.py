"""An immutable set of documents, with everything that a search reads of them.

Documents are sorted by id, and a row is a passage. So rows ascend by (id, start), which is the
order that breaks ties.
"""

import copy
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from xxhash import xxh3_64_intdigest

from hybrid_retriever.dense.scan import Scanner, Vectors
from hybrid_retriever.documents import Array, Hit, Passage
from hybrid_retriever.filters.columns import ColumnCache, stored_columns
from hybrid_retriever.metadata.cells import as_written
from hybrid_retriever.metadata.encoding import ORIGIN_IN_JSON, decode_metadata
from hybrid_retriever.origin import Origin
from hybrid_retriever.parallel import cached_property
from hybrid_retriever.sparse.postings import Chunks, Postings
from hybrid_retriever.sparse.scoring import READ_IN_PART, LivePostings
from hybrid_retriever.sparse.vocabulary import Vocabulary
from hybrid_retriever.sparse.whole_documents import document_arrays, name_of
from hybrid_retriever.store.document_store import CompressedColumn, DocumentStore, compress_column
from hybrid_retriever.store.files import Arrays
from hybrid_retriever.text.analyzers import Analyzer
from hybrid_retriever.text.chunking import keyword_fields
from hybrid_retriever.text.dates import with_date_terms
from hybrid_retriever.text.outline import with_locations

R = TypeVar("R")

LAYOUT = 10  # of the derived arrays; raise it when they change, and they are rebuilt
NO_FINGERPRINT = b""
NO_VECTORS = np.empty((0, 0), np.float32)
PARSED_AT_ONCE = 64  # documents' metadata: few enough to be freed before a garbage collection


def stamp(analyzer: Analyzer) -> str:
    return f"{LAYOUT} {analyzer.stamp}"


def fingerprint(encoder_input: str) -> bytes:
    """The key of a text's vector. It ends in a dot, as NumPy would drop a trailing NUL."""
    return hashlib.sha256(encoder_input.encode()).digest()[:15] + b"."


class Embedded(NamedTuple):
    """A passage with a fingerprint and no vector is pending."""

    vector: Array | None = None  # None for a blank passage
    fingerprint: bytes = NO_FINGERPRINT  # empty for a user's own vector
    foreign: bool = False  # in a language that the model does not read


class Entry(NamedTuple):
    """A document, ready to go into a segment."""

    id: str
    title: str
    metadata: str
    text: str
    passages: Sequence[Passage]
    embedded: Sequence[Embedded]
    markup: bool = True
    residual: bytes = b""  # of the user's own embedding; see `embedding_residual`


class Head(NamedTuple):
    """What the hits of one document share."""

    id: str
    title: str
    metadata: dict[str, Any]
    origin: Origin | None
    revision: str


def build_arrays(entries: Iterable[Entry], analyzer: Analyzer) -> dict[str, Array]:
    entries = sorted(entries, key=lambda entry: entry.id)  # code point order is UTF-8's too
    rows = [row for entry in entries for row in _passages_with_fields(entry)]
    embedded = [each for entry in entries for each in entry.embedded]
    dimension = next((len(each.vector) for each in embedded if each.vector is not None), 0)
    vectors = np.zeros((len(rows), dimension), np.float32)
    for row, each in enumerate(embedded if dimension else ()):
        if each.vector is not None:
            vectors[row] = each.vector
    fingerprints = np.array([each.fingerprint for each in embedded], "S")
    has_vector = np.array([each.vector is not None for each in embedded])
    counts = [len(entry.passages) for entry in entries]
    chunks = Chunks.of(analyzer, (fields for _, fields in rows))
    postings = Postings.build(chunks.tokens(analyzer))
    names = (name_of(e.id, e.title, e.text) if e.passages[1:] else e.title for e in entries)
    return {
        "ids": np.array([entry.id.encode() for entry in entries]),
        "first_rows": np.cumsum([0, *counts], dtype=np.int32),
        "owners": np.repeat(np.arange(len(entries), dtype=np.int32), counts),
        "characters": np.array([sum(len(entry.text) + len(entry.metadata) for entry in entries)]),
        "revisions": np.fromiter(map(_revision, entries), np.uint64),
        "markup": np.array([entry.markup for entry in entries]),
        **compress_column("record_ids", (entry.id.encode() for entry in entries)),
        **compress_column("titles", (entry.title.encode() for entry in entries)),
        **compress_column("metadata", (entry.metadata.encode() + b"," for entry in entries)),
        **compress_column("texts", (entry.text.encode() for entry in entries)),
        **compress_column("embeddings", (entry.residual for entry in entries)),
        **compress_column("places", (_encode_place(passage) for passage, _ in rows)),
        "spans": np.array([span for entry in entries for span in _spans(entry)], np.uint32),
        "foreign": np.array([each.foreign for each in embedded]),
        **_dense_arrays(vectors, has_vector, fingerprints),
        **postings.packed()._asdict(),
        **document_arrays(analyzer, names, postings, np.array(counts)),
        **Vocabulary.build(analyzer, chunks)._asdict(),
        **stored_columns([entry.metadata for entry in entries]),
    }


class Segment:
    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.ids, self.owners, self.spans = arrays["ids"], arrays["owners"], arrays["spans"]
        self.has_vector, self.foreign = arrays["has_vector"], arrays["foreign"]
        self.is_pending = ~self.has_vector
        if self.is_pending.any():
            self.is_pending &= arrays["fingerprints"] != NO_FINGERPRINT
        self.file_lacks_vectors = bool(self.is_pending.any())
        self._stored_rows = None if self.has_vector.all() else self.has_vector
        self._cached = NO_VECTORS  # from the embedding cache; row n is in use if `_is_cached[n]`
        self._is_cached = np.zeros_like(self.has_vector)
        self.characters: int = arrays["characters"].item()
        self.documents = DocumentStore(arrays)
        self._places = CompressedColumn(arrays, "places")
        self.columns = ColumnCache(arrays)
        self._derived: dict[object, object] = {}

    def cached(self, derive: Callable[["Segment"], R]) -> R:
        """What `derive` makes of this segment's documents, kept as long as the segment."""
        if derive not in self._derived:
            self._derived[derive] = derive(self)
        return cast(R, self._derived[derive])

    def keywords(self) -> LivePostings:
        postings = Postings._make(map(self._keyword_array, Postings._fields))
        return LivePostings(postings, self.arrays.verify)

    @cached_property
    def first_rows(self) -> Array:
        return self.arrays["first_rows"]

    @cached_property
    def _revisions(self) -> Array:
        return self.arrays["revisions"]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary._make(map(self._keyword_array, Vocabulary._fields))

    @cached_property
    def scanner(self) -> Scanner:
        arrays = self.arrays
        vectors = Vectors(arrays.unverified["vectors"], arrays["centroids"], arrays["packed"])
        return Scanner(vectors, functools.partial(arrays.verify, "vectors"))

    def scanners(self) -> Iterator[tuple[Scanner, Array | None]]:
        """Each with a mask of the rows that it has vectors for, or None if it has all."""
        if self.scanner.dimension:
            yield self.scanner, self._stored_rows
        if len(self._cached):
            yield Scanner(Vectors(self._cached)), self._is_cached

    def with_vectors(self, embedded: Sequence[Embedded]) -> "Segment":
        """A copy in which the pending passages with these fingerprints have their vectors.

        The two share one array of them, so that a commit costs a reader no more than its own size.
        That is safe, as the original never reads a row that it holds to be pending.
        """
        vectors, keys, foreign = map(np.array, zip(*embedded, strict=True))
        positions, rows = self.find_pending(keys)
        later = copy.copy(self)
        if not len(self._cached):
            later._cached = np.zeros((len(self.owners), vectors.shape[1]), np.float32)
        later._is_cached, later.foreign = self._is_cached.copy(), self.foreign.copy()
        later._cached[rows], later.foreign[rows] = vectors[positions], foreign[positions]
        later._is_cached[rows] = True
        later.has_vector = self.has_vector | later._is_cached
        later.is_pending = self.is_pending & ~later._is_cached
        return later

    def completed_arrays(self) -> dict[str, Array]:
        """With the cached vectors in their place, for when only deleted passages are pending."""
        stored, cached = self.arrays["vectors"], self._cached
        vectors = stored if stored.size or not len(cached) else cached
        if stored.size and len(cached):
            vectors = np.where(self._is_cached[:, None], cached, stored)
        fingerprints = np.where(self.is_pending, NO_FINGERPRINT, self.arrays["fingerprints"])
        dense = _dense_arrays(vectors, self.has_vector, fingerprints)
        return {**self.arrays, "foreign": self.foreign, **dense}

    def find_pending(self, keys: Array) -> tuple[Array, Array]:
        """For each pending row with one of these fingerprints: its index in `keys`, and the row."""
        stored, order = self.arrays["fingerprints"], self.arrays["fingerprint_order"]
        firsts = stored.searchsorted(keys, "left", order)
        counts = stored.searchsorted(keys, "right", order) - firsts
        positions = np.repeat(np.arange(len(keys)), counts)
        among_equals = np.arange(len(positions)) - positions.searchsorted(positions)
        rows = order[firsts[positions] + among_equals]
        return positions[self.is_pending[rows]], rows[self.is_pending[rows]]

    def find(self, ids: Sequence[str]) -> Array:
        """The numbers of those documents that are here, live or not."""
        return self.find_encoded([id.encode() for id in ids])

    def find_encoded(self, ids: Sequence[bytes]) -> Array:
        return _find(self.ids, ids)[1]

    def rows(self, documents: Iterable[int]) -> Array:
        return np.array([row for document in documents for row in self._rows(document)], np.int64)

    def rows_around(self, row: int) -> slice:
        """Those of the same document."""
        rows = self._rows(self.owners[row])
        return slice(rows.start, rows.stop)

    def vectors_of(self, fingerprints: Sequence[bytes]) -> dict[bytes, Array]:
        order = self.arrays["fingerprint_order"]
        found, rows = _find(self.arrays["fingerprints"], fingerprints, order)
        pairs = zip(found.tolist(), rows.tolist(), strict=True)
        return {key: self.vector(row) for key, row in pairs if self.has_vector[row]}

    def vector(self, row: int) -> Array:
        if self._is_cached[row]:
            return np.asarray(self._cached[row])
        return np.asarray(self.arrays.between("vectors", row, row + 1)[0])

    def read(self, row: int) -> tuple[Passage, str]:
        """A passage and its text."""
        start, end, first_byte, last_byte = self.spans[row].tolist()
        at = self.documents.texts.offsets[self.owners.item(row)]
        text = self.documents.texts.between(at + first_byte, at + last_byte).decode()
        return self._passage(row, start, end), text

    def title(self, row: int) -> str:
        return self.documents.titles[self.owners.item(row)].decode()

    def head(self, row: int) -> Head:
        documents, number = self.documents, self.owners.item(row)
        return Head(
            self.ids.item(number).decode(),
            documents.titles[number].decode(),
            *decode_metadata(documents.metadata[number][:-1].decode()),
            f"{self._revisions.item(number):016x}",
        )

    def hit(self, row: int, head: Head) -> Hit:
        """Without a score or legs. Lists in its metadata are `head`'s own."""
        id, title, metadata, origin, revision = head
        (start, end, headings, page, lines, anchor, header, _, _), text = self.read(row)
        hit = Hit(id, text, start, end, title, metadata.copy(), headings, page, 0, {})
        hit.lines, hit.anchor, hit.table_header = lines, anchor, header
        hit.origin, hit.revision = origin, revision
        return hit

    @cached_property
    def text_starts(self) -> Array:
        """Of each document in the UTF-8 of all their texts, and then the end."""
        return np.array(self.documents.texts.offsets, np.int64)

    def text_between(self, start: int, end: int) -> Array:
        return self.documents.texts.joined[start:end]

    def metadata(self, document: int) -> Any:
        return decode_metadata(self.documents.metadata[document][:-1].decode())[0]

    def bare_metadata(self, document: int) -> Any:
        """As JSON has it, with the origin."""
        return json.loads(self.documents.metadata[document][:-1].decode())

    def all_metadata(self) -> Iterator[Any]:
        """Each is stored with a comma after it, so that a run of them parses as one list."""
        stored, starts = self.documents.metadata, self.documents.metadata.offsets
        for start, end in pairwise([*starts[:-1:PARSED_AT_ONCE], starts[-1]]):
            yield from json.loads(f"[{stored.between(start, end - 1).decode()}]")

    def entry(self, document: int) -> Entry:
        """A document as it was built in. This reads durable arrays only."""
        arrays = self.arrays
        passages, embedded = [], []
        for row in self._rows(document):
            passages.append(self._passage(row, *self.spans[row, :2].tolist()))
            vector = self.vector(row) if self.has_vector[row] else None
            embedded.append(Embedded(vector, arrays["fingerprints"][row], self.foreign[row]))
        markup, residual = arrays["markup"].item(document), self.documents.embeddings[document]
        return Entry(*self.documents.fields(document), passages, embedded, markup, residual)

    def _keyword_array(self, name: str) -> Array:
        """The keyword leg verifies the large ones itself, where it reads them."""
        return self.arrays.unverified[name] if name in READ_IN_PART else self.arrays[name]

    def _rows(self, document: int) -> range:
        return range(*self.first_rows[document : document + 2].tolist())

    def _passage(self, row: int, start: int, end: int) -> Passage:
        if place := self._places[row]:
            fields: list[Any] = [
                tuple(each) if type(each) is list else each for each in json.loads(place.decode())
            ]
            return Passage(start, end, *fields)
        return Passage(start, end)


def _dense_arrays(vectors: Array, has_vector: Array, fingerprints: Array) -> dict[str, Array]:
    # Compression waits for the last vector, as it is trained on a sample of all.
    has_pending = (fingerprints[~has_vector] != NO_FINGERPRINT).any()
    return {
        "has_vector": has_vector,
        "fingerprints": fingerprints,
        # Among equals, those with a vector come first, where a search for one finds them.
        "fingerprint_order": np.lexsort([~has_vector, fingerprints]),
        **(Vectors(vectors) if has_pending else Vectors.build(vectors))._asdict(),
    }


def _passages_with_fields(entry: Entry) -> Iterator[tuple[Passage, tuple[str, str]]]:
    """Each passage with its place in its file, and with what the keyword leg reads of it.

    Both are derived here, so a segment that is rebuilt gains them too.
    """
    metadata, origin = decode_metadata(entry.metadata if ORIGIN_IN_JSON in entry.metadata else "{}")
    id = origin.own_id(entry.id) if origin else entry.id
    format = origin.format if origin and origin.path == id else ""  # of a whole file
    name = columns = ""
    if format:  # a file goes by its path too, and a record by its id and its other columns
        name = id.removesuffix(entry.title)
    elif origin:
        name = "" if id.isdigit() or id.startswith(origin.path) else id
        columns = "".join(f"\n{as_written(metadata.get(key))}" for key in origin.columns)
    for passage in with_locations(entry.text, entry.passages, format):
        title, body = keyword_fields(entry.title, entry.text, passage)
        yield passage, (with_date_terms(f"{title} {name}"), with_date_terms(body + columns))
        columns = ""  # the first passage stands for the record


def _revision(entry: Entry) -> int:
    return xxh3_64_intdigest(f"{entry.title}\0{entry.metadata}\0{entry.text}".encode())


def _encode_place(passage: Passage) -> bytes:
    return json.dumps(passage[2:]).encode() if any(passage[2:]) else b""


def _spans(entry: Entry) -> list[tuple[int, int, int, int]]:
    """Each passage in characters, then in bytes: it is read without decoding its document."""
    text = entry.text
    if text.isascii():
        return [(p.start, p.end, p.start, p.end) for p in entry.passages]
    byte_at, last = {0: 0}, 0
    for edge in sorted({edge for passage in entry.passages for edge in passage[:2]}):
        byte_at[edge], last = byte_at[last] + len(text[last:edge].encode()), edge
    return [(p.start, p.end, byte_at[p.start], byte_at[p.end]) for p in entry.passages]


def _find(
    stored: Array, wanted: Sequence[bytes], order: Array | None = None
) -> tuple[Array, Array]:
    """Those of `wanted` that are among the sorted `stored`, and where."""
    # With a longer key, NumPy would first widen a copy of the whole stored array.
    keys = np.array([key for key in wanted if len(key) <= stored.itemsize], stored.dtype)
    at = np.minimum(stored.searchsorted(keys, sorter=order), len(stored) - 1)
    at = at if order is None else order[at]
    there = stored[at] == keys
    return keys[there], at[there]
