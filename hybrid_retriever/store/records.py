"""A document as it is stored, and the checks on the documents that a user adds."""

import dataclasses
import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

import numpy as np

from hybrid_retriever import limits
from hybrid_retriever.dense.vectors import unit_vector
from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError, StorageError
from hybrid_retriever.metadata.encoding import decode_metadata, encode_metadata
from hybrid_retriever.origin import Origin
from hybrid_retriever.parallel import cached_property

FIELDS = {field.name for field in dataclasses.fields(Document)}
BATCH_DOCUMENTS = 256
BATCH_CHARACTERS = 1_000_000
IDS_IN_MEMORY = 200_000


class Record(NamedTuple):
    id: str
    digest: bytes  # of the fields that follow
    markup: bool
    embedding: bytes | None  # the user's own, as given: a NumPy type code, then the numbers
    title: str
    metadata: str
    text: str

    @classmethod
    def of(cls, id: str, *fields: Any) -> "Record":
        """From the fields that follow the digest."""
        return cls(id, _digest(*fields), *fields)

    def document(self) -> Document:
        (metadata, origin), vector = decode_metadata(self.metadata), self.vector()
        embedding = None if vector is None else vector.tolist()
        markup = bool(self.markup)
        return Document(self.text, self.id, self.title, metadata, embedding, markup, origin)

    def vector(self) -> Any:
        if self.embedding is None:
            return None
        return np.frombuffer(self.embedding, "<" + chr(self.embedding[0]), offset=1)


def checked_records(items: Any, consequence: str = "") -> Iterator[Record]:
    """Refuses a bad item, or a repeated id, by its position. Equal items without ids collapse."""
    if hasattr(items, "columns"):  # iterating over it would give the columns
        raise InputError(
            'pass a table as its rows, as in ({"id": row.id, "text": row.text, "metadata": '
            '{"year": int(row.year)}} for row in frame.itertuples())'
        )
    if isinstance(items, str | bytes | Mapping | Document) or not isinstance(items, Iterable):
        items = [items]
    with SeenIds() as seen:
        for position, item in enumerate(items):
            try:
                record, has_id = to_record(item)
                if seen.is_new(record.id):
                    yield record
                elif has_id:
                    raise InputError("its id came earlier in the same call")
            except InputError as error:
                id = item.get("id") if isinstance(item, Mapping) else getattr(item, "id", None)
                name = f"item {position} (id {id!r:.80})" if id else f"item {position}"
                raise InputError(f"{name}: {error}{consequence}") from None


class SeenIds(ExitStack):
    """A set that spills to a temporary database, so that a stream's memory stays bounded."""

    def __init__(self) -> None:
        super().__init__()
        self._in_memory: set[str] = set()

    def is_new(self, id: str) -> bool:
        if id in self._in_memory:
            return False
        if len(self._in_memory) < IDS_IN_MEMORY:
            self._in_memory.add(id)
            return True
        try:
            return self._spilled.execute("INSERT OR IGNORE INTO seen VALUES (?)", [id]).rowcount > 0
        except sqlite3.Error as error:
            raise StorageError(f"cannot use the system's temporary folder: {error}") from error

    @cached_property
    def _spilled(self) -> sqlite3.Connection:
        connection = self.enter_context(closing(sqlite3.connect("", check_same_thread=False)))
        connection.execute("CREATE TABLE seen (id TEXT PRIMARY KEY) WITHOUT ROWID")
        return connection


def to_record(item: Any) -> tuple[Record, bool]:
    """Check what a user passed to `add`. Also says whether it came with an id."""
    if isinstance(item, Record):  # which a sync has checked already
        return item, True
    if isinstance(item, str):
        item = {"text": item}
    elif isinstance(item, Document):
        item = {name: getattr(item, name) for name in FIELDS}
    elif not isinstance(item, Mapping):
        raise InputError(f"expected a Document, a mapping or a string, not {type(item).__name__}")
    elif unknown := item.keys() - FIELDS:
        raise InputError(
            f"unknown key {min(map(str, unknown))!r}; the keys are id, title, text, metadata, "
            "embedding and markup (put other values in metadata)"
        )
    if "text" not in item:
        raise InputError('"text" is missing')
    given = {key: value for key, value in item.items() if value is not None}
    text = limits.text("the text", item["text"], limits.DOCUMENT_CHARACTERS)
    title = limits.text("the title", given.get("title", ""), limits.TITLE_CHARACTERS)
    metadata = encode_metadata(given.get("metadata", {}), _checked_origin(item.get("origin")))
    markup, embedding = bool(item.get("markup", True)), _encode_embedding(item.get("embedding"))

    id = given_id = check_id(given.get("id", ""))
    if not given_id:  # the order of metadata keys must not make a second document
        ordered = metadata if metadata == "{}" else json.dumps(json.loads(metadata), sort_keys=True)
        id = _digest(True, None, title, ordered, text).hex()
    return Record.of(id, markup, embedding, title, metadata, text), bool(given_id)


def check_id(id: Any) -> str:
    """Whole numbers stand for their decimal strings."""
    if isinstance(id, int | np.integer) and not isinstance(id, bool):
        id = str(id)
    checked = limits.text("an id", id, limits.ID_BYTES)
    if "\0" in checked or len(checked.encode()) > limits.ID_BYTES:
        raise InputError(f"an id must have at most {limits.ID_BYTES:,} bytes, and no NUL")
    return checked


def batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    characters = 0
    for record in records:
        batch.append(record)
        characters += len(record.text) + len(record.metadata)
        if len(batch) == BATCH_DOCUMENTS or characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _checked_origin(origin: Any) -> Origin | None:
    """An origin that has been through JSON is a mapping or a list."""
    if origin is None:
        return None
    with suppress(TypeError):
        checked = Origin.from_json(origin)
        if all(type(each) is str for each in (*checked[:4], *checked.columns, checked.id_prefix)):
            return checked
    raise InputError(
        "origin must be an Origin that `read` or `get` gave; put other values in metadata"
    )


def _encode_embedding(embedding: Any) -> bytes | None:
    if embedding is None:
        return None
    unit_vector("the embedding", embedding, None)
    exact = np.asarray(embedding, "<d")
    with np.errstate(over="ignore"):
        short = exact.astype("<f")
    return b"f" + short.tobytes() if (short == exact).all() else b"d" + exact.tobytes()


def _digest(markup: bool, embedding: bytes | None, title: str, metadata: str, text: str) -> bytes:
    vector = embedding or b""
    content = f"{markup} {len(vector)} {len(title)} {len(metadata)} {title}{metadata}{text}"
    return hashlib.sha256(content.encode() + vector).digest()[:16]
