"""The SQLite file of an index. Its transaction is the one commit point."""

import dataclasses
import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.errors import StorageError
from hybrid_retriever.settings import Settings
from hybrid_retriever.store.database import Connection
from hybrid_retriever.store.files import SegmentFile
from hybrid_retriever.store.records import Record

FILE_NAME = "catalogue.sqlite"
FORMAT = 1
APPLICATION = 0x48795265  # "HyRe"
SCHEMA = [
    "CREATE TABLE state (generation INTEGER NOT NULL, settings TEXT NOT NULL)",
    # The text is last, so that the other columns are read without walking through it.
    """CREATE TABLE documents (id TEXT PRIMARY KEY, digest BLOB NOT NULL, markup INTEGER NOT NULL,
       embedding BLOB, title TEXT NOT NULL, metadata TEXT NOT NULL, text TEXT NOT NULL)""",
    """CREATE TABLE segments (name TEXT PRIMARY KEY, size INTEGER NOT NULL, checksum TEXT NOT NULL,
       stamp TEXT NOT NULL, layout TEXT NOT NULL)""",
    """CREATE TABLE deletions (segment TEXT NOT NULL, generation INTEGER NOT NULL,
       documents BLOB NOT NULL)""",
    "CREATE INDEX deletions_by_segment ON deletions (segment, generation)",
    f"PRAGMA application_id = {APPLICATION}",
    f"PRAGMA user_version = {FORMAT}",
]
AMONG = "IN (SELECT value FROM json_each(?))"


class Manifest(NamedTuple):
    generation: int
    settings: str
    names: list[str]
    files: dict[str, SegmentFile]  # of those that the reader did not know
    deletions: dict[str, Array]  # document numbers, that the reader did not know


class Catalogue:
    def __init__(self, folder: Path | None, timeout: float) -> None:
        self.path = folder and folder / FILE_NAME
        self.writer = Connection(self.path, timeout)
        self.reader = Connection(self.path, timeout) if folder else self.writer

    def exists(self) -> bool:
        """Whether an index was created here. Refuses a file that this release cannot read."""
        if self.path and not self.path.exists():
            return False
        with self.reader as connection:
            application, version, tables = connection.execute(
                "SELECT *, (SELECT count(*) FROM sqlite_schema)"
                " FROM pragma_application_id, pragma_user_version"
            ).fetchone()
        if tables and application != APPLICATION:
            raise StorageError(f"{self.path} is not the catalogue of an index")
        if version > FORMAT:
            raise StorageError(
                f"{self.path} has format {version}, and this release reads up to {FORMAT}; "
                "upgrade hybrid-retriever"
            )
        return bool(tables)

    def create(self, settings: Settings, journal: str) -> None:
        with self.writer as connection:
            connection.execute(f"PRAGMA journal_mode = {journal}")
        with self.writer.transaction("IMMEDIATE") as connection:
            for statement in SCHEMA:
                connection.execute(statement)
            connection.execute("INSERT INTO state VALUES (0, ?)", [_to_json(settings)])

    def generation(self) -> int:
        with self.reader as connection:
            return int(connection.execute("SELECT generation FROM state").fetchall()[0][0])

    def segment_names(self) -> list[str]:
        with self.reader as connection:
            return [name for (name,) in connection.execute("SELECT name FROM segments")]

    def manifest(self, known: Iterable[str], since: int) -> Manifest:
        """The state now, for a reader that has the `known` segments as of generation `since`."""
        known = set(known)
        files, deletions = {}, {}
        with self.reader.transaction() as connection:
            [(generation, settings)] = connection.execute("SELECT * FROM state")
            names = [name for (name,) in connection.execute("SELECT name FROM segments")]
            for name in names:
                if name not in known:
                    [row] = connection.execute("SELECT * FROM segments WHERE name = ?", [name])
                    files[name] = SegmentFile._make([*row[:-1], json.loads(row[-1])])
                rows = connection.execute(
                    "SELECT documents FROM deletions WHERE segment = ? AND generation > ?",
                    [name, since if name in known else -1],
                )
                if deleted := b"".join(documents for (documents,) in rows):
                    deletions[name] = np.frombuffer(deleted, "<u4")
        return Manifest(generation, settings, names, files, deletions)

    def get(self, id: str) -> Record | None:
        with self.reader as connection:
            rows = connection.execute("SELECT * FROM documents WHERE id = ?", [id]).fetchall()
        return Record._make(rows[0]) if rows else None

    def digests(self, ids: Sequence[str]) -> dict[str, bytes]:
        with self.reader as connection:
            query = f"SELECT id, digest FROM documents WHERE id {AMONG}"
            return dict(connection.execute(query, [json.dumps(ids)]))

    def records(self) -> Iterator[Record]:
        """Every document, a page at a time. The caller holds the write lock."""
        last = ""
        while True:
            with self.reader as connection:
                query = "SELECT * FROM documents WHERE id > ? ORDER BY id LIMIT 256"
                page = list(map(Record._make, connection.execute(query, [last])))
            if not page:
                return
            yield from page
            last = page[-1].id

    @contextmanager
    def changes(self) -> Iterator["Changes"]:
        with self.writer.transaction("IMMEDIATE") as connection:
            query = "UPDATE state SET generation = generation + 1 RETURNING generation"
            yield Changes(connection, connection.execute(query).fetchall()[0][0])

    def faults(self) -> list[str]:
        with self.writer as connection:
            return [row for (row,) in connection.execute("PRAGMA integrity_check") if row != "ok"]

    def scrub(self) -> None:
        """Leave no deleted text in free pages or in the log."""
        with self.writer as connection:
            connection.execute("VACUUM")
            [(blocked, *_)] = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        if blocked:
            raise StorageError(f"another program is holding {self.path}; compact again later")

    def copy_to(self, path: Path) -> None:
        with self.writer as connection:
            connection.execute("VACUUM INTO ?", [str(path)])
            with closing(sqlite3.connect(path)) as copy:
                copy.execute("PRAGMA journal_mode = WAL")

    def close(self) -> None:
        self.reader.close()
        self.writer.close()


class Changes(NamedTuple):
    """The statements of one commit."""

    connection: sqlite3.Connection
    generation: int

    def put_documents(self, records: Iterable[Sequence[object]]) -> None:
        self.connection.executemany("REPLACE INTO documents VALUES (?, ?, ?, ?, ?, ?, ?)", records)

    def delete_documents(self, ids: Sequence[str]) -> None:
        self.connection.execute(f"DELETE FROM documents WHERE id {AMONG}", [json.dumps(ids)])

    def mask(self, segment: str, documents: Array) -> None:
        row = [segment, self.generation, documents.astype("<u4").tobytes()]
        self.connection.execute("INSERT INTO deletions VALUES (?, ?, ?)", row)

    def add_segment(self, file: SegmentFile) -> None:
        row = [*file[:-1], json.dumps(file.layout)]
        self.connection.execute("INSERT INTO segments VALUES (?, ?, ?, ?, ?)", row)

    def drop_segment(self, name: str) -> None:
        self.connection.execute("DELETE FROM segments WHERE name = ?", [name])
        self.connection.execute("DELETE FROM deletions WHERE segment = ?", [name])

    def put_settings(self, settings: Settings) -> None:
        self.connection.execute("UPDATE state SET settings = ?", [_to_json(settings)])


def _to_json(settings: Settings) -> str:
    return json.dumps(dataclasses.asdict(settings))
