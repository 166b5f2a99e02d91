"""All that knows an older format. An old index is read as it is, and its first write upgrades it.

Format 1 has no checksum of its deletions, and no signature of its model. Formats 1 and 2 keep a
document's origin only as keys of its metadata, and let `add` replace a synced document. In place of
the embedding cache they have the table `late_vectors`, by row, and the file paid.sqlite.
Their documents are in the catalogue, and uncompressed in each segment. The upgrade keeps that
table, as `former_documents`, until the last old segment has been written again.
"""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from hybrid_retriever.documents import Array, Document
from hybrid_retriever.metadata.encoding import ORIGIN_IN_JSON, decode_metadata, encode_metadata
from hybrid_retriever.metadata.keys import ORIGIN_KEYS, folded, root_key
from hybrid_retriever.models.base import signature_of
from hybrid_retriever.origin import Origin, folders_of, web_address
from hybrid_retriever.store import embedding_cache, schema
from hybrid_retriever.store.database import Connection
from hybrid_retriever.store.document_store import compress_column, embedding_residual
from hybrid_retriever.store.files import Arrays, SegmentFile
from hybrid_retriever.store.records import Record, batches
from hybrid_retriever.store.segment import Embedded, Entry, Segment
from hybrid_retriever.store.snapshot import Snapshot

# A record's metadata does not show which columns were its id, title and text.
ROLE_COLUMNS = (
    "_id id doc_id docid title text body content contents page_content abstract description"
)
FORMER_TABLES = "source_paths source_line_ends source_writes source_edits late_vectors"
FORMER_CACHE = "paid.sqlite"


def upgraded_settings(stored: dict[str, Any]) -> dict[str, Any]:
    space = stored["space"]
    if space.get("probe") and not space.get("signature"):
        space["signature"] = signature_of({"document": space["probe"]})
    return {"choice": {}, **stored}


def segment_rows(connection: sqlite3.Connection, format: int) -> list[Any]:
    """The table `segments`, as the current format has it."""
    stored = connection.execute("SELECT * FROM segments").fetchall()
    return stored if format > 1 else [(*row, _masked(connection, row[0])) for row in stored]


def source_rows(connection: sqlite3.Connection, format: int) -> list[Any]:
    """The table `sources`, as the current format has it."""
    stored = rows(connection, "sources")
    if format > 2:
        return stored
    paths = dict(rows(connection, "source_paths"))
    return [(*row, _upgraded_options(options), paths.get(row[0])) for *row, options in stored]


def is_former(file: SegmentFile) -> bool:
    """Whether a segment is from before documents had a file of their own."""
    return "texts" in file.layout


def entries(database: Connection, file: SegmentFile, arrays: Arrays) -> list[Entry]:
    """All that a segment holds. Of any release's, this reads the durable arrays only."""
    if not is_former(file):
        return list(map(Segment(arrays).entry, range(len(arrays["ids"]))))
    size = len(arrays["ids"])
    columns = {"record_ids": arrays["ids"].tolist(), "embeddings": [b""] * size}
    for name in ("titles", "metadata", "texts", "places"):
        columns[name] = list(map(bytes, np.split(arrays[name], arrays[f"{name}_at"][1:-1])))
    for name, values in columns.items():
        arrays.update(compress_column(name, values))
    arrays.update(characters=np.zeros(1), markup=np.ones(size, np.bool_))
    segment = Segment(arrays)
    with database as connection:
        if vectors := list(_late_vectors(connection, file.name, segment)):
            segment = segment.with_vectors(vectors)
        query = f"SELECT * FROM {_former_table(connection)} WHERE id = ?"
        return [
            _upgraded_entry(entry, connection.execute(query, [entry.id]).fetchall())
            for entry in map(segment.entry, range(size))
        ]


def former_records(database: Connection) -> Iterator[Record]:
    """Those that no documents file holds yet, if they are intact."""
    last = ""
    while True:
        with database as connection:
            if not (table := _former_table(connection)):
                return
            query = f"SELECT * FROM {table} WHERE id > ? ORDER BY id"
            with closing(connection.execute(query, [last])) as found:
                if not (batch := next(batches(_intact(found)), None)):
                    return
        yield from batch
        last = batch[-1].id


def drop_former_documents(connection: sqlite3.Connection) -> None:
    """After a segment was dropped. Each but an old one has a documents file."""
    query = "SELECT (SELECT count(*) FROM segments) = (SELECT count(*) FROM document_files)"
    if _has_table(connection, "former_documents") and connection.execute(query).fetchall()[0][0]:
        connection.execute("DROP TABLE former_documents")


def upgrade(connection: sqlite3.Connection, old: Snapshot, folder: Path) -> None:
    """Within a transaction. Segments need nothing here: their stamp is old, so they are rebuilt."""
    segments, sources = segment_rows(connection, old.format), source_rows(connection, old.format)
    for trigger in ("source_document_deleted", "source_document_added"):
        connection.execute(f"DROP TRIGGER IF EXISTS {trigger}")
    for table in ("segments", "sources"):
        connection.execute(f"DROP TABLE IF EXISTS {table}")
    connection.execute("ALTER TABLE documents RENAME TO former_documents")
    has_files = _has_table(connection, "source_files")
    for statement in schema.STATEMENTS:
        connection.execute(statement)
    connection.executemany("INSERT INTO segments VALUES (?, ?, ?, ?, ?, ?)", segments)
    connection.executemany("INSERT INTO sources VALUES (?, ?, ?, ?, ?)", sources)
    _add_origins(connection)
    connection.execute("INSERT INTO documents SELECT id, digest FROM former_documents")
    if has_files:
        _upgrade_files(connection)
    for part in old.parts:
        vectors = list(_late_vectors(connection, part.file.name, part.segment))
        embedding_cache.put(connection, part.file.name, vectors, old.generation + 1)
    for name, probe, vectors in _former_cache(folder / FORMER_CACHE):
        owner = embedding_cache.register_model(connection, name, probe)
        embedding_cache.put(connection, owner, vectors)
    for table in FORMER_TABLES.split():
        connection.execute(f"DROP TABLE IF EXISTS {table}")


def _has_table(connection: sqlite3.Connection, table: str) -> bool:
    return bool(connection.execute(f"PRAGMA table_info({table})").fetchall())


def rows(connection: sqlite3.Connection, table: str) -> list[Any]:
    """Older releases made some tables only when they first needed them."""
    query = f"SELECT * FROM {table}"
    return connection.execute(query).fetchall() if _has_table(connection, table) else []


def _former_table(connection: sqlite3.Connection) -> str:
    if not _has_table(connection, "document_files"):
        return "documents"
    return "former_documents" if _has_table(connection, "former_documents") else ""


def _intact(stored: Iterable[Any]) -> Iterator[Record]:
    for id, digest, markup, *fields in stored:
        with suppress(TypeError):
            if (record := Record.of(id, bool(markup), *fields)).digest == digest:
                yield record


def _upgraded_entry(entry: Entry, stored: list[Any]) -> Entry:
    """Only the catalogue had `markup` and the embedding as given. It lacks a deleted document."""
    entry, unit = entry._replace(metadata=_with_origin(entry.metadata)), entry.embedded[0].vector
    for record in _intact(stored):
        entry = entry._replace(markup=record.markup)
        if record.embedding and unit is not None:
            entry = entry._replace(residual=embedding_residual(record, unit))
    return entry


def _with_origin(stored: str) -> str:
    """A reader wrote these three keys together, and `folder` from `source`."""
    if '"folder"' not in stored or ORIGIN_IN_JSON in stored:
        return stored
    metadata, _ = decode_metadata(stored)
    path, format = metadata.get("source"), metadata.get("format")
    if type(path) is not str or type(format) is not str:
        return stored
    if metadata.get("folder") != folders_of(path):
        return stored
    sheet = str(metadata.get("sheet", "")) if format in ("xlsx", "ods") else ""
    return encode_metadata(metadata, Origin(path, format, web_address(path), sheet))


def _masked(connection: sqlite3.Connection, segment: str) -> int:
    found = connection.execute("SELECT documents FROM deletions WHERE segment = ?", [segment])
    return sum(schema.deletions_checksum(np.frombuffer(blob, "<u4")) for (blob,) in found)


def _late_vectors(
    connection: sqlite3.Connection, name: str, segment: Segment
) -> Iterator[Embedded]:
    """Those that an unfinished `catch_up` has committed. Damaged ones are pending again."""
    for owner, _, size, checksum, content in rows(connection, "late_vectors"):
        if owner == name and checksum == xxh3_64_hexdigest(content, seed=size):
            columns = [("row", "<u4"), ("foreign", "?"), ("vector", "<f4", (size,))]
            for row, is_foreign, vector in np.frombuffer(content, columns).tolist():
                yield Embedded(vector, segment.arrays["fingerprints"][row], is_foreign)


def _former_cache(path: Path) -> Iterator[tuple[str, Array, list[Embedded]]]:
    """Each model's name, probe and vectors. What cannot be read is dropped: it is only a cache."""
    query = "SELECT fingerprint, checksum, vector FROM vectors WHERE model = ?"
    with suppress(sqlite3.Error, TypeError, ValueError), closing(sqlite3.connect(path)) as old:
        for model, name, probe in rows(old, "models"):
            vectors = [
                Embedded(np.frombuffer(vector, np.float32), key)
                for key, checksum, vector in old.execute(query, [model])
                if checksum == xxh3_64_digest(key + vector)
            ]
            yield name, np.frombuffer(probe), vectors
    with suppress(OSError):
        path.unlink()


def _add_origins(connection: sqlite3.Connection) -> None:
    query = """SELECT * FROM former_documents WHERE instr(metadata, '"folder"') ORDER BY rowid"""
    for id, _, *fields, metadata, text in _intact(connection.execute(query)):
        new = Record.of(id, *fields, _with_origin(metadata), text)
        update = "UPDATE former_documents SET digest = ?, metadata = ? WHERE id = ?"
        connection.execute(update, [new.digest, new.metadata, id])


def _upgraded_options(stored: str) -> str:
    options = json.loads(stored)
    mapping, base_url = options.get("labels", ("{}", ""))
    has_function = mapping == "function"
    labels = ["{}" if has_function else mapping, base_url, has_function]
    return json.dumps(options | {"labels": labels})


def _upgrade_files(connection: sqlite3.Connection) -> None:
    """Work out from the stored documents what a sync now remembers of each file."""
    for column in ("columns", "open_end"):
        connection.execute(f"ALTER TABLE source_files ADD COLUMN {column} TEXT")
    connection.execute("UPDATE source_files SET open_end = ''")
    ended = [row[:1] for row in rows(connection, "source_line_ends")]
    connection.executemany("UPDATE source_files SET open_end = NULL WHERE name = ?", ended)
    stored_options = connection.execute("SELECT name, options FROM sources ORDER BY name")
    sources = {name: json.loads(options) for name, options in stored_options}
    edited = _edited_ids(connection)
    query = """SELECT file, stored.* FROM source_ids
        CROSS JOIN former_documents AS stored USING (id) ORDER BY file"""
    for file, found in groupby(connection.execute(query), itemgetter(0)):
        around = {name: sources[name] for name in (*folders_of(file), file) if name in sources}
        records = _intact(row[1:] for row in found)
        columns: set[str] = set()
        by_labels: dict[tuple[str, bool], list[int]] = defaultdict(list)
        for document in map(Record.document, records):
            columns |= _columns(document, file, around)
            labels = _labels_of_sources(document, around)
            if document.id in edited:
                giver = f"{file}/" if file in sources else file  # which every source encloses
                labels = _labels_of_keys(document, giver, with_values=edited[document.id])
            hashes = by_labels[schema.encode_labels(labels), document.id not in edited]
            hashes += schema.fingerprints(document, file)
        update = "UPDATE source_files SET columns = ? WHERE name = ?"
        connection.execute(update, [json.dumps(sorted(columns)), file])
        for (stored, is_current), hashes in by_labels.items():
            row = [file, stored, is_current, np.array(hashes, "<u8").tobytes()]
            connection.execute("INSERT INTO source_fingerprints VALUES (?, ?, ?, ?)", row)


def _edited_ids(connection: sqlite3.Connection) -> dict[str, bool]:
    """Synced documents that `add` may have replaced, and whether it is known to have."""
    query = "SELECT id, digest IS NOT NULL FROM source_edits"
    if not _has_table(connection, "source_edits"):  # then an edit only removed its file's stamp
        query = "SELECT id, 0 FROM source_files JOIN source_ids ON file = name WHERE stamp IS NULL"
    return dict(connection.execute(query))


def _labels_of_sources(document: Document, sources: dict[str, Any]) -> schema.Labels:
    labels: schema.Labels = {}
    for name, options in sources.items():
        mapping, _, has_function = options["labels"]
        if has_function:  # which of the keys it gave is not known
            labels = _labels_of_keys(document, name, with_values=False) | labels
        for key, value in decode_metadata(mapping)[0].items():
            labels[key] = schema.Label(name, schema.value_hash(value))
    return labels


def _labels_of_keys(document: Document, giver: str, with_values: bool) -> schema.Labels:
    """Any of them may restrict the document, so a sync must not drop it."""
    return {
        key: schema.Label(giver, schema.value_hash(value) if with_values else None)
        for key, value in document.metadata.items()
        if root_key(key) not in (*ORIGIN_KEYS, "url", "sheet")
    }


def _columns(document: Document, file: str, sources: dict[str, Any]) -> set[str]:
    """Those that the file may have had. Too many do no harm."""
    format = document.origin.format if document.origin else ""
    if document.id == file or format == "mbox":
        return {schema.whole_file_column(format)} if format else set()
    names = [*document.metadata, *ROLE_COLUMNS.split(), schema.whole_file_column(format)]
    for options in sources.values():
        names += options.get("text_columns", ())
    return set(map(folded, names)) - {schema.whole_file_column("json")}
