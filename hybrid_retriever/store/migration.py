"""All that knows an older format. An old index is read as it is, and its first write upgrades it.

Format 1 has no checksum of its deletions. Formats 1 and 2 keep a document's origin only as keys of
its metadata, and let `add` replace a synced document.
"""

import json
import sqlite3
from collections import defaultdict
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from hybrid_retriever.documents import Document
from hybrid_retriever.metadata.encoding import ORIGIN_IN_JSON, decode_metadata, encode_metadata
from hybrid_retriever.metadata.keys import ORIGIN_KEYS, folded
from hybrid_retriever.origin import Origin, folders_of, web_address
from hybrid_retriever.store import schema
from hybrid_retriever.store.records import Record
from hybrid_retriever.store.segment import Entry

LAST_LAYOUT_WITHOUT_ORIGINS = 5
# A record's metadata does not show which columns were its id, title and text.
ROLE_COLUMNS = (
    "_id id doc_id docid title text body content contents page_content abstract description"
)
FORMER_TABLES = ("source_paths", "source_line_ends", "source_writes", "source_edits")


def masked_column(format: int) -> str:
    return "masked" if format > 1 else "NULL"


def upgraded_record(record: Record, format: int) -> Record:
    return record if format > 2 else record.with_metadata(_with_origin(record.metadata))


def upgraded_entry(entry: Entry, stamp: str) -> Entry:
    """`stamp` is that of the segment that holds it."""
    layout = stamp.partition(" ")[0]
    is_old = layout.isdigit() and int(layout) <= LAST_LAYOUT_WITHOUT_ORIGINS
    return entry._replace(metadata=_with_origin(entry.metadata)) if is_old else entry


def upgrade(connection: sqlite3.Connection, format: int) -> None:
    """Within a transaction. Segments need nothing here: their stamp is old, so they are rebuilt."""
    tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
    if format == 1:
        _add_mask_checksums(connection)
    for trigger in ("source_document_deleted", "source_document_added"):
        connection.execute(f"DROP TRIGGER IF EXISTS {trigger}")
    for statement in schema.STATEMENTS:
        connection.execute(statement)
    _add_origins(connection)
    if "sources" in tables:
        _upgrade_sources(connection, tables)
        _upgrade_files(connection, tables)
    for table in FORMER_TABLES:
        connection.execute(f"DROP TABLE IF EXISTS {table}")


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


def _add_mask_checksums(connection: sqlite3.Connection) -> None:
    connection.execute("ALTER TABLE segments ADD COLUMN masked INTEGER NOT NULL DEFAULT 0")
    for segment, documents in connection.execute("SELECT segment, documents FROM deletions"):
        checksum = schema.mask_sum(np.frombuffer(documents, "<u4"))
        connection.execute(schema.COUNT_MASKED, [checksum, segment])


def _add_origins(connection: sqlite3.Connection) -> None:
    query = "SELECT * FROM documents WHERE instr(metadata, '\"folder\"') ORDER BY rowid"
    for record in map(Record._make, connection.execute(query)):
        if record.is_intact():  # damage must not get a fresh checksum
            new = upgraded_record(record, 2)
            update = "UPDATE documents SET digest = ?, metadata = ? WHERE id = ?"
            connection.execute(update, [new.digest, new.metadata, new.id])


def _upgrade_sources(connection: sqlite3.Connection, tables: set[str]) -> None:
    connection.execute("ALTER TABLE sources ADD COLUMN path BLOB")
    if "source_paths" in tables:
        path = "SELECT path FROM source_paths WHERE source_paths.name = sources.name"
        connection.execute(f"UPDATE sources SET path = ({path})")
    for name, stored in connection.execute("SELECT name, options FROM sources").fetchall():
        options = json.loads(stored)
        mapping, base_url = options.get("labels", ("{}", ""))
        has_function = mapping == "function"
        options["labels"] = ["{}" if has_function else mapping, base_url, has_function]
        update = "UPDATE sources SET options = ? WHERE name = ?"
        connection.execute(update, [json.dumps(options), name])


def _upgrade_files(connection: sqlite3.Connection, tables: set[str]) -> None:
    """Work out from the stored documents what a sync now remembers of each file."""
    for column in ("columns", "open_end"):
        connection.execute(f"ALTER TABLE source_files ADD COLUMN {column} TEXT")
    if "source_line_ends" in tables:
        connection.execute("""UPDATE source_files SET open_end = ''
            WHERE name NOT IN (SELECT name FROM source_line_ends)""")
    else:
        connection.execute("UPDATE source_files SET open_end = ''")
    rows = connection.execute("SELECT name, options FROM sources ORDER BY name")
    sources = {name: json.loads(options) for name, options in rows}
    edited = _edited_ids(connection, tables)
    query = """SELECT file, documents.* FROM source_ids CROSS JOIN documents USING (id)
        ORDER BY file"""
    for file, found in groupby(connection.execute(query), itemgetter(0)):
        around = {name: sources[name] for name in (*folders_of(file), file) if name in sources}
        records = filter(Record.is_intact, (Record._make(row[1:]) for row in found))
        columns: set[str] = set()
        by_labels: dict[str, list[int]] = defaultdict(list)
        unedited = schema.encode_labels(_labels_of_sources(around))
        for document in map(Record.document, records):
            columns |= _columns(document, file, around)
            labels = unedited
            if document.id in edited:
                giver = f"{file}/" if file in sources else file  # which every source encloses
                labels = _labels_of_edit(document, giver, edited[document.id])
            by_labels[labels] += schema.fingerprints(document, file)
        update = "UPDATE source_files SET columns = ? WHERE name = ?"
        connection.execute(update, [json.dumps(sorted(columns)), file])
        for labels, hashes in by_labels.items():
            row = [file, labels, labels == unedited, np.array(hashes, "<u8").tobytes()]
            connection.execute("INSERT INTO source_fingerprints VALUES (?, ?, ?, ?)", row)


def _edited_ids(connection: sqlite3.Connection, tables: set[str]) -> dict[str, bool]:
    """Synced documents that `add` may have replaced, and whether it is known to have."""
    query = "SELECT id, digest IS NOT NULL FROM source_edits"
    if "source_edits" not in tables:  # all that an edit left behind was a file without a stamp
        query = "SELECT id, 0 FROM source_files JOIN source_ids ON file = name WHERE stamp IS NULL"
    return dict(connection.execute(query))


def _labels_of_sources(sources: dict[str, Any]) -> schema.Labels:
    return {
        key: schema.Label(name, schema.value_hash(value))
        for name, options in sources.items()
        for key, value in decode_metadata(options["labels"][0])[0].items()
    }


def _labels_of_edit(document: Document, giver: str, is_known: bool) -> str:
    """The metadata that `add` gave may restrict the document, so a sync must not drop it."""
    keys = document.metadata.keys() - ORIGIN_KEYS - {"url"}
    values = {key: schema.value_hash(document.metadata[key]) if is_known else None for key in keys}
    return schema.encode_labels({key: schema.Label(giver, values[key]) for key in keys})


def _columns(document: Document, file: str, sources: dict[str, Any]) -> set[str]:
    """Those that the file may have had. Too many do no harm."""
    format = document.origin.format if document.origin else ""
    if document.id == file or format == "mbox":
        return {schema.whole_file_column(format)} if format else set()
    names = [*document.metadata, *ROLE_COLUMNS.split(), schema.whole_file_column(format)]
    for options in sources.values():
        names += options.get("text_columns", ())
    return set(map(folded, names)) - {schema.whole_file_column("json")}
