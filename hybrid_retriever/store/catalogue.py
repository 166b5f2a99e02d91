"""The SQLite file of an index. Its transaction is the one commit point."""

import dataclasses
import functools
import json
import math
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from hybrid_retriever.documents import Array
from hybrid_retriever.errors import InputError, StorageError
from hybrid_retriever.settings import Settings
from hybrid_retriever.store import embedding_cache, migration
from hybrid_retriever.store.database import Connection, is_writable
from hybrid_retriever.store.files import DOCUMENTS, SEGMENT, SegmentFile, documents_name, os_errors
from hybrid_retriever.store.records import Record
from hybrid_retriever.store.schema import APPLICATION, FORMAT, STATEMENTS, deletions_checksum
from hybrid_retriever.store.segment import Embedded
from hybrid_retriever.store.snapshot import Part, Snapshot

FILE_NAME = "catalogue.sqlite"
LEAST_TIMEOUT = 10  # seconds; even a reader waits while SQLite recovers or removes its log
AMONG = "IN (SELECT value FROM json_each(?))"


class SegmentUpdate(NamedTuple):
    """What a reader's earlier snapshot lacks of a live segment."""

    base: Part | list[SegmentFile]  # that snapshot's part, or else the files to open
    masked: int  # the checksum of all its deletions
    deleted: Array  # document numbers
    vectors: list[Embedded]


class Manifest(NamedTuple):
    format: int
    inode: int
    generation: int
    settings: Settings
    segments: list[SegmentUpdate]


class Catalogue:
    def __init__(self, folder: Path | None, timeout: float) -> None:
        self.path = folder and folder / FILE_NAME
        timeout = max(timeout, LEAST_TIMEOUT)
        self.writer = Connection(self.path, timeout)
        self.reader = Connection(self.path, timeout) if folder else self.writer
        self._attempted = 0  # the last generation that this object went to commit

    @property
    def is_read_only(self) -> bool:
        return bool(self.path and self.path.parent.exists() and not is_writable(self.path))

    def exists(self) -> bool:
        """Whether an index was created here. Refuses a file that this release cannot read."""
        with os_errors(self.path):
            if self.path and not self.path.exists():
                return False
        with self.reader as connection:
            return bool(self._format(connection))

    def create(self, settings: Settings, journal: str) -> None:
        if self.path:
            with os_errors(self.path):
                self.path.touch()
        with self.writer as connection:
            connection.execute("PRAGMA auto_vacuum = FULL")  # cached vectors give their room back
            connection.execute(f"PRAGMA journal_mode = {journal}")
        with self.writer.transaction("IMMEDIATE") as connection:
            for statement in STATEMENTS:
                connection.execute(statement)
            # Counting starts at random, so a reader cannot take a new index for the one before it.
            self._attempted = secrets.randbits(48)
            row = [self._attempted, _with_checksum(dataclasses.asdict(settings))]
            connection.execute("INSERT INTO state VALUES (?, ?)", row)

    def is_current(self, manifest: Manifest | Snapshot) -> bool:
        """Whether nothing was committed since."""
        if self.path is None and manifest.generation == self._attempted:
            return True  # without waiting for the one connection, which a writer may hold
        with self.reader as connection:
            rows = connection.execute("SELECT generation FROM state").fetchall()
            return rows == [(manifest.generation,)] and self.reader.inode == manifest.inode

    def segment_names(self) -> set[str]:
        with self.reader as connection:
            query = "SELECT name FROM segments UNION SELECT name FROM document_files"
            return {name.replace(DOCUMENTS, SEGMENT) for (name,) in connection.execute(query)}

    def manifest(self, seen: Snapshot | None) -> Manifest:
        with self._reading() as connection:
            return self._read_manifest(connection, seen)

    def document_files(self) -> list[SegmentFile]:
        with self._reading() as connection:
            return [_file(row) for row in migration.rows(connection, "document_files")]

    def digests(self, ids: Sequence[str]) -> dict[str, bytes]:
        with self.reader as connection:
            query = f"SELECT id, digest FROM documents WHERE id {AMONG}"
            return dict(connection.execute(query, [json.dumps(ids)]))

    def refuse_synced(self, ids: Sequence[str]) -> None:
        with self.reader as connection:
            refuse_synced(connection, ids)

    def sources(self) -> list[Any]:
        with self.reader.transaction() as connection:
            return migration.source_rows(connection, self._format(connection))

    def ids_among(self, is_wanted: Callable[[str], bool]) -> list[str]:
        with self.reader as connection:
            return [id for (id,) in connection.execute("SELECT id FROM documents") if is_wanted(id)]

    @contextmanager
    def changes(self) -> Iterator["Changes"]:
        with self.writer.transaction("IMMEDIATE") as connection:
            connection.execute("UPDATE state SET generation = generation + 1")
            [(generation,)] = connection.execute("SELECT generation FROM state")
            yield Changes(connection, generation)
            embedding_cache.expire(connection, time.time())
            self._attempted = generation

    def check_integrity(self) -> None:
        with self.writer as connection:
            [(found,)] = connection.execute("PRAGMA integrity_check(1)")
        if found != "ok":
            raise StorageError(f"{self.path} is damaged ({found}); restore a backup")

    def vacuum(self) -> None:
        """Leave no deleted text in free pages or in the log."""
        with self.writer as connection:
            embedding_cache.expire(connection, math.inf)
            connection.execute("VACUUM")
            [(blocked, *_)] = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        if blocked:
            raise StorageError(f"another program is holding {self.path}; compact again later")

    def copy_to(self, path: Path, journal: str) -> None:
        with self.writer as connection:
            try:
                connection.execute("VACUUM INTO ?", [str(path)])
                with closing(sqlite3.connect(path, isolation_level=None)) as copy:
                    if self._format(copy) == FORMAT:
                        copy.execute("PRAGMA secure_delete = ON")
                        embedding_cache.expire(copy, math.inf)
                    copy.execute(f"PRAGMA journal_mode = {journal}").fetchall()
            except sqlite3.Error as error:
                raise StorageError(f"cannot copy the index to {path.parent}: {error}") from error

    def close(self) -> None:
        self.reader.close()
        self.writer.close()

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        with self.reader.transaction() as connection:
            try:
                yield connection
            except (AttributeError, TypeError, ValueError) as error:
                raise StorageError(f"{self.path} is damaged ({error}); restore a backup") from error

    def _format(self, connection: sqlite3.Connection) -> int:
        """0 if the file has no tables yet. Refuses one that this release cannot read."""
        query = "SELECT *, EXISTS (SELECT * FROM sqlite_master)"
        [(application, version, has_tables)] = connection.execute(
            f"{query} FROM pragma_application_id, pragma_user_version"
        )
        if has_tables and application != APPLICATION:
            raise StorageError(f"{self.path} is not the catalogue of an index")
        if version > FORMAT:
            raise StorageError(
                f"{self.path} has format {version}, and this release reads up to {FORMAT}; "
                "upgrade hybrid-retriever"
            )
        return int(version) if has_tables else 0

    def _read_manifest(self, connection: sqlite3.Connection, seen: Snapshot | None) -> Manifest:
        format = self._format(connection)
        [(generation, settings)] = connection.execute("SELECT * FROM state")
        if seen and (seen.inode != self.reader.inode or seen.generation > generation):
            seen = None  # the folder was replaced, perhaps by a backup
        known = {part.file.name: part for part in seen.parts} if seen else {}
        segments = []
        for name, *row, masked in migration.segment_rows(connection, format):
            since = seen.generation if seen and name in known else -1
            base = known.get(name) or _with_documents(connection, _file([name, *row, None]))
            query = "SELECT documents FROM deletions WHERE segment = ? AND generation > ?"
            deleted = b"".join(blob for (blob,) in connection.execute(query, [name, since]))
            has_cache = format == FORMAT
            vectors = embedding_cache.committed_since(connection, name, since) if has_cache else []
            segments.append(SegmentUpdate(base, masked, np.frombuffer(deleted, "<u4"), vectors))
        return Manifest(format, self.reader.inode, generation, _parse_settings(settings), segments)


class Changes(NamedTuple):
    """The statements of one commit."""

    connection: sqlite3.Connection
    generation: int

    def put_documents(self, records: Iterable[Record]) -> None:
        rows = ((record.id, record.digest) for record in records)
        self.connection.executemany("INSERT INTO documents VALUES (?, ?)", rows)

    def delete_documents(self, ids: Sequence[str]) -> int:
        query = f"DELETE FROM documents WHERE id {AMONG}"
        return self.connection.execute(query, [json.dumps(ids)]).rowcount

    def mask(self, segment: str, documents: Array) -> None:
        row = [segment, self.generation, documents.astype("<u4").tobytes()]
        self.connection.execute("INSERT INTO deletions VALUES (?, ?, ?)", row)
        update = "UPDATE segments SET masked = masked + ? WHERE name = ?"
        self.connection.execute(update, [deletions_checksum(documents), segment])

    def add_file(self, file: SegmentFile) -> None:
        row = [*file[:4], _with_checksum(file.layout)]
        if file.name.endswith(SEGMENT):
            self.connection.execute("INSERT INTO segments VALUES (?, ?, ?, ?, ?, 0)", row)
        else:
            insert = "INSERT INTO document_files VALUES (?, ?, ?, ?, ?, ?)"
            self.connection.execute(insert, [*row, file.content])

    def drop_segment(self, name: str) -> None:
        self.connection.execute("DELETE FROM segments WHERE name = ?", [name])
        self.connection.execute("DELETE FROM deletions WHERE segment = ?", [name])
        self.connection.execute("DELETE FROM vectors WHERE owner = ?", [name])
        self.connection.execute("DELETE FROM document_files WHERE name = ?", [documents_name(name)])
        migration.drop_former_documents(self.connection)

    def put_settings(self, settings: Settings) -> None:
        stored = _with_checksum(dataclasses.asdict(settings))
        self.connection.execute("UPDATE state SET settings = ?", [stored])


def refuse_synced(connection: sqlite3.Connection, ids: Sequence[str]) -> None:
    """A synced document belongs to its file: only a sync or `forget` may change it."""
    query = f"SELECT id, file FROM source_ids WHERE id {AMONG} ORDER BY id LIMIT 1"
    for id, file in connection.execute(query, [json.dumps(ids)]).fetchall():
        raise InputError(
            f"{id!r} comes from the file {file}, so only a sync can change it; change, remove or "
            "exclude the file and sync again, or forget it; nothing was changed"
        )


def _file(row: Sequence[Any]) -> SegmentFile:
    """From a row of `document_files`, or the same columns of `segments`."""
    return SegmentFile._make([*row[:4], _verified_json(row[4]), row[5] and bytes(row[5])])


def _with_documents(connection: sqlite3.Connection, file: SegmentFile) -> list[SegmentFile]:
    if migration.is_former(file):
        return [file]
    query = "SELECT * FROM document_files WHERE name = ?"
    [row] = connection.execute(query, [documents_name(file.name)])
    return [file, _file(row)]


@functools.lru_cache(16)  # a model is checked again whenever its `Space` is a new object
def _parse_settings(stored: str) -> Settings:
    return Settings.from_dict(migration.upgraded_settings(_verified_json(stored)))


def _with_checksum(value: Any) -> str:
    """JSON after its checksum. SQLite keeps none, and array sizes go unchecked into FAISS."""
    text = json.dumps(value)
    return f"{xxh3_64_hexdigest(text.encode())} {text}"


def _verified_json(stored: str) -> Any:
    checksum, _, text = stored.partition(" ")
    if checksum != xxh3_64_hexdigest(text.encode()):
        raise ValueError("a checksum is wrong")
    return json.loads(text)
