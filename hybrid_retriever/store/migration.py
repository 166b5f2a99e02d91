"""All that knows an older format. An old index is read as it is, and its first write upgrades it.

Format 1 has no checksum of its deletions, and no signature of its model. Formats 1 and 2 keep a
document's origin only as keys of its metadata, and let `add` replace a synced document. In place of
the embedding cache they have the table `late_vectors`, by row, and the file paid.sqlite.
"""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from hybrid_retriever.documents import Document
from hybrid_retriever.metadata.encoding import ORIGIN_IN_JSON, decode_metadata, encode_metadata
from hybrid_retriever.metadata.keys import ORIGIN_KEYS, folded, root_key
from hybrid_retriever.models.base import signature_of
from hybrid_retriever.origin import Origin, folders_of, web_address
from hybrid_retriever.store import embedding_cache, schema
from hybrid_retriever.store.records import Record
from hybrid_retriever.store.segment import Embedded, Entry, Segment
from hybrid_retriever.store.snapshot import Snapshot

LAST_LAYOUT_WITHOUT_ORIGINS = 5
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
    rows = connection.execute("SELECT * FROM segments").fetchall()
    return rows if format > 1 else [(*row, _masked(connection, row[0])) for row in rows]


def source_rows(connection: sqlite3.Connection, format: int) -> list[Any]:
    """The table `sources`, as the current format has it."""
    rows = _rows(connection, "sources")
    if format > 2:
        return rows
    paths = dict(_rows(connection, "source_paths"))
    return [(*row, _upgraded_options(options), paths.get(row[0])) for *row, options in rows]


def with_late_vectors(connection: sqlite3.Connection, name: str, segment: Segment) -> Segment:
    vectors = list(_late_vectors(connection, name, segment))
    return segment.with_vectors(vectors) if vectors else segment


def upgraded_record(record: Record, format: int) -> Record:
    return record if format > 2 else record.with_metadata(_with_origin(record.metadata))


def upgraded_entry(entry: Entry, stamp: str) -> Entry:
    """`stamp` is that of the segment that holds it."""
    layout = stamp.partition(" ")[0]
    is_old = layout.isdigit() and int(layout) <= LAST_LAYOUT_WITHOUT_ORIGINS
    return entry._replace(metadata=_with_origin(entry.metadata)) if is_old else entry


def upgrade(connection: sqlite3.Connection, old: Snapshot, folder: Path) -> None:
    """Within a transaction. Segments need nothing here: their stamp is old, so they are rebuilt."""
    segments, sources = segment_rows(connection, old.format), source_rows(connection, old.format)
    for trigger in ("source_document_deleted", "source_document_added"):
        connection.execute(f"DROP TRIGGER IF EXISTS {trigger}")
    for table in ("segments", "sources"):
        connection.execute(f"DROP TABLE IF EXISTS {table}")
    has_files = _has_table(connection, "source_files")
    for statement in schema.STATEMENTS:
        connection.execute(statement)
    connection.executemany("INSERT INTO segments VALUES (?, ?, ?, ?, ?, ?)", segments)
    connection.executemany("INSERT INTO sources VALUES (?, ?, ?, ?, ?)", sources)
    _add_origins(connection)
    if has_files:
        _upgrade_files(
            connection, {name: json.loads(each) for name, *_, each, _ in sorted(sources)}
        )
    for part in old.parts:
        vectors = list(_late_vectors(connection, part.file.name, part.segment))
        embedding_cache.put(connection, part.file.name, vectors, old.generation + 1)
    _import_former_cache(connection, folder / FORMER_CACHE)
    for table in FORMER_TABLES.split():
        connection.execute(f"DROP TABLE IF EXISTS {table}")


def _has_table(connection: sqlite3.Connection, table: str) -> bool:
    return bool(connection.execute(f"PRAGMA table_info({table})").fetchall())


def _rows(connection: sqlite3.Connection, table: str) -> list[Any]:
    """Older releases made some tables only when they first needed them."""
    query = f"SELECT * FROM {table}"
    return connection.execute(query).fetchall() if _has_table(connection, table) else []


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
    rows = connection.execute("SELECT documents FROM deletions WHERE segment = ?", [segment])
    return sum(schema.deletions_checksum(np.frombuffer(blob, "<u4")) for (blob,) in rows)


def _late_vectors(
    connection: sqlite3.Connection, name: str, segment: Segment
) -> Iterator[Embedded]:
    """Those that an unfinished `catch_up` has committed. Damaged ones are pending again."""
    for owner, _, size, checksum, content in _rows(connection, "late_vectors"):
        if owner == name and checksum == xxh3_64_hexdigest(content, seed=size):
            columns = [("row", "<u4"), ("foreign", "?"), ("vector", "<f4", (size,))]
            for row, is_foreign, vector in np.frombuffer(content, columns).tolist():
                yield Embedded(vector, segment.arrays["fingerprints"][row], is_foreign)


def _import_former_cache(connection: sqlite3.Connection, path: Path) -> None:
    """It is only a cache, so whatever cannot be read of it is dropped."""
    query = "SELECT fingerprint, checksum, vector FROM vectors WHERE model = ?"
    with suppress(sqlite3.Error, TypeError, ValueError), closing(sqlite3.connect(path)) as old:
        for model, name, probe in _rows(old, "models"):
            owner = embedding_cache.register_model(connection, name, np.frombuffer(probe))
            vectors = (
                Embedded(np.frombuffer(vector, np.float32), key)
                for key, checksum, vector in old.execute(query, [model])
                if checksum == xxh3_64_digest(key + vector)
            )
            embedding_cache.put(connection, owner, vectors)
    with suppress(OSError):
        path.unlink()


def _add_origins(connection: sqlite3.Connection) -> None:
    query = "SELECT * FROM documents WHERE instr(metadata, '\"folder\"') ORDER BY rowid"
    for record in map(Record._make, connection.execute(query)):
        if record.is_intact():  # damage must not get a fresh checksum
            new = upgraded_record(record, 2)
            update = "UPDATE documents SET digest = ?, metadata = ? WHERE id = ?"
            connection.execute(update, [new.digest, new.metadata, new.id])


def _upgraded_options(stored: str) -> str:
    options = json.loads(stored)
    mapping, base_url = options.get("labels", ("{}", ""))
    has_function = mapping == "function"
    labels = ["{}" if has_function else mapping, base_url, has_function]
    return json.dumps(options | {"labels": labels})


def _upgrade_files(connection: sqlite3.Connection, sources: dict[str, Any]) -> None:
    """Work out from the stored documents what a sync now remembers of each file."""
    for column in ("columns", "open_end"):
        connection.execute(f"ALTER TABLE source_files ADD COLUMN {column} TEXT")
    connection.execute("UPDATE source_files SET open_end = ''")
    ended = [row[:1] for row in _rows(connection, "source_line_ends")]
    connection.executemany("UPDATE source_files SET open_end = NULL WHERE name = ?", ended)
    edited = _edited_ids(connection)
    query = """SELECT file, documents.* FROM source_ids CROSS JOIN documents USING (id)
        ORDER BY file"""
    for file, found in groupby(connection.execute(query), itemgetter(0)):
        around = {name: sources[name] for name in (*folders_of(file), file) if name in sources}
        records = filter(Record.is_intact, (Record._make(row[1:]) for row in found))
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
