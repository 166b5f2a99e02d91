"""The SQLite file of an index. Its transaction is the one commit point."""

import dataclasses
import json
import secrets
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from hybrid_retriever.documents import Array
from hybrid_retriever.errors import InputError, StorageError
from hybrid_retriever.settings import Settings
from hybrid_retriever.store import late, migration
from hybrid_retriever.store.arrays import SegmentFile
from hybrid_retriever.store.database import Connection, is_writable
from hybrid_retriever.store.folder import os_errors
from hybrid_retriever.store.records import Record, batches
from hybrid_retriever.store.schema import APPLICATION, COUNT_MASKED, FORMAT, STATEMENTS, mask_sum

FILE_NAME = "catalogue.sqlite"
LEAST_TIMEOUT = 10  # seconds; even a reader waits while SQLite recovers or removes its log
AMONG = "IN (SELECT value FROM json_each(?))"


class Manifest(NamedTuple):
    """A committed state, as far as it is news to a reader that has an earlier one."""

    format: int
    inode: int
    generation: int
    stored_settings: str
    settings: Settings
    masked: dict[str, int | None]  # for each segment, the `mask_sum` of its deleted documents
    files: dict[str, SegmentFile]  # of the segments that are new
    deletions: dict[str, Array]  # document numbers that are new
    late_vectors: dict[str, list[Array]]  # likewise, one array for each commit

    @property
    def version(self) -> tuple[int, int]:
        return self.inode, self.generation


class Catalogue:
    def __init__(self, folder: Path | None, timeout: float) -> None:
        self.path = folder and folder / FILE_NAME
        timeout = max(timeout, LEAST_TIMEOUT)
        self.writer = Connection(self.path, timeout)
        self.reader = Connection(self.path, timeout) if folder else self.writer
        self._seen_format = FORMAT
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
            connection.execute("PRAGMA auto_vacuum = FULL")  # late vectors give their room back
            connection.execute(f"PRAGMA journal_mode = {journal}")
        with self.writer.transaction("IMMEDIATE") as connection:
            for statement in STATEMENTS:
                connection.execute(statement)
            # Counting starts at random, so a reader cannot take a new index for the one before it.
            self._attempted = secrets.randbits(48)
            row = [self._attempted, _with_checksum(dataclasses.asdict(settings))]
            connection.execute("INSERT INTO state VALUES (?, ?)", row)

    def is_at(self, manifest: Manifest) -> bool:
        """Whether nothing was committed since."""
        if self.path is None and manifest.generation == self._attempted:
            return True  # without waiting for the one connection, which a writer may hold
        with self.reader as connection:
            rows = connection.execute("SELECT generation FROM state").fetchall()
            return rows == [(manifest.generation,)] and self.reader.inode == manifest.inode

    def segment_names(self) -> set[str]:
        with self.reader as connection:
            return {name for (name,) in connection.execute("SELECT name FROM segments")}

    def manifest(self, seen: Manifest | None) -> Manifest:
        with self.reader.transaction() as connection:
            try:
                return self._read_manifest(connection, seen)
            except (AttributeError, TypeError, ValueError) as error:
                raise StorageError(f"{self.path} is damaged ({error}); restore a backup") from error

    def get(self, id: str) -> Record | None:
        with self.reader as connection:
            rows = connection.execute("SELECT * FROM documents WHERE id = ?", [id]).fetchall()
        return self._record(rows[0]) if rows else None

    def digests(self, ids: Sequence[str]) -> dict[str, bytes]:
        with self.reader as connection:
            query = f"SELECT id, digest FROM documents WHERE id {AMONG}"
            return dict(connection.execute(query, [json.dumps(ids)]))

    def refuse_synced(self, ids: Sequence[str]) -> None:
        with self.reader as connection:
            refuse_synced(connection, ids)

    def records(self) -> Iterator[Record]:
        """Every document, in order of id, a batch at a time. The caller holds the write lock."""
        last, query = "", "SELECT * FROM documents WHERE id > ? ORDER BY id"
        while True:
            with self.reader as connection, closing(connection.execute(query, [last])) as rows:
                batch = next(batches(map(self._record, rows)), None)
            if not batch:
                return
            yield from batch
            last = batch[-1].id

    @contextmanager
    def changes(self) -> Iterator["Changes"]:
        with self.writer.transaction("IMMEDIATE") as connection:
            if (format := self._format(connection)) < FORMAT:
                migration.upgrade(connection, format)
            connection.execute("UPDATE state SET generation = generation + 1")
            [(generation,)] = connection.execute("SELECT generation FROM state")
            yield Changes(connection, generation)
            self._attempted = generation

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

    def copy_to(self, path: Path, journal: str) -> None:
        with self.writer as connection:
            try:
                connection.execute("VACUUM INTO ?", [str(path)])
                with closing(sqlite3.connect(path)) as copy:
                    copy.execute(f"PRAGMA journal_mode = {journal}").fetchall()
            except sqlite3.Error as error:
                raise StorageError(f"cannot copy the index to {path.parent}: {error}") from error

    def close(self) -> None:
        self.reader.close()
        self.writer.close()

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

    def _read_manifest(self, connection: sqlite3.Connection, seen: Manifest | None) -> Manifest:
        format = self._seen_format = self._format(connection)
        [(generation, stored)] = connection.execute("SELECT * FROM state")
        if seen and (seen.inode != self.reader.inode or seen.generation > generation):
            seen = None  # the folder was replaced, perhaps by a backup
        is_same = seen and seen.stored_settings == stored
        settings = seen.settings if seen and is_same else Settings.from_dict(_verified_json(stored))
        column = migration.masked_column(format)
        masked = dict(connection.execute(f"SELECT name, {column} FROM segments"))
        has_late = connection.execute("PRAGMA table_info(late_vectors)").fetchall()
        files, deletions, vectors = {}, {}, {}
        for name in masked:
            since = seen.generation if seen and name in seen.masked else -1
            if since < 0:
                [row] = connection.execute("SELECT * FROM segments WHERE name = ?", [name])
                files[name] = SegmentFile._make([*row[:4], _verified_json(row[4])])
            query = "SELECT documents FROM deletions WHERE segment = ? AND generation > ?"
            if deleted := b"".join(part for (part,) in connection.execute(query, [name, since])):
                deletions[name] = np.frombuffer(deleted, "<u4")
            if has_late:
                vectors[name] = list(late.unpack(connection.execute(late.SINCE, [name, since])))
        state = format, self.reader.inode, generation, stored, settings
        return Manifest(*state, masked, files, deletions, vectors)

    def _record(self, row: Sequence[object]) -> Record:
        if not (record := Record._make(row)).is_intact():
            raise StorageError(
                f"document {record.id!r} is damaged in {self.path}; delete it and add it again, "
                "or restore a backup"
            )
        return migration.upgraded_record(record, self._seen_format)


class Changes(NamedTuple):
    """The statements of one commit."""

    connection: sqlite3.Connection
    generation: int

    def put_documents(self, records: Iterable[Sequence[object]]) -> None:
        self.connection.executemany("INSERT INTO documents VALUES (?, ?, ?, ?, ?, ?, ?)", records)

    def delete_documents(self, ids: Sequence[str]) -> int:
        query = f"DELETE FROM documents WHERE id {AMONG}"
        return self.connection.execute(query, [json.dumps(ids)]).rowcount

    def mask(self, segment: str, documents: Array) -> None:
        row = [segment, self.generation, documents.astype("<u4").tobytes()]
        self.connection.execute("INSERT INTO deletions VALUES (?, ?, ?)", row)
        self.connection.execute(COUNT_MASKED, [mask_sum(documents), segment])

    def put_late_vectors(self, segment: str, vectors: Array) -> None:
        row = [segment, self.generation, *late.pack(vectors)]
        self.connection.execute("INSERT INTO late_vectors VALUES (?, ?, ?, ?, ?)", row)

    def add_segment(self, file: SegmentFile) -> None:
        row = [*file[:-1], _with_checksum(file.layout)]
        self.connection.execute("INSERT INTO segments VALUES (?, ?, ?, ?, ?, 0)", row)

    def drop_segment(self, name: str) -> None:
        self.connection.execute("DELETE FROM segments WHERE name = ?", [name])
        self.connection.execute("DELETE FROM deletions WHERE segment = ?", [name])
        self.connection.execute("DELETE FROM late_vectors WHERE segment = ?", [name])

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


def _with_checksum(value: Any) -> str:
    """JSON after its checksum. SQLite keeps none, and array sizes go unchecked into FAISS."""
    text = json.dumps(value)
    return f"{xxh3_64_hexdigest(text.encode())} {text}"


def _verified_json(stored: str) -> Any:
    checksum, _, text = stored.partition(" ")
    if checksum != xxh3_64_hexdigest(text.encode()):
        raise ValueError("a checksum is wrong")
    return json.loads(text)
