"""What `sync` remembers, in the index's catalogue: sources, their files, and each file's ids."""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hybrid_retriever.store.catalogue import AMONG, Catalogue

SCHEMA = [
    # `home` is where the index was when it last saw the source. Paths are bytes, as on disk.
    """CREATE TABLE IF NOT EXISTS sources (name TEXT PRIMARY KEY, root BLOB NOT NULL,
       home BLOB NOT NULL, options TEXT NOT NULL)""",
    # The path by which the user named it, where `root` is what that led to. Old sources have none.
    "CREATE TABLE IF NOT EXISTS source_paths (name TEXT PRIMARY KEY, path BLOB NOT NULL)",
    # A file has a stamp only while all of its documents are in the index.
    "CREATE TABLE IF NOT EXISTS source_files (name TEXT PRIMARY KEY, stamp TEXT) WITHOUT ROWID",
    # Tables that had a line end after their last row, when their deletions last went through.
    "CREATE TABLE IF NOT EXISTS source_line_ends (name TEXT PRIMARY KEY) WITHOUT ROWID",
    # An id is claimed before its document is added, so no interruption leaves one unowned.
    """CREATE TABLE IF NOT EXISTS source_ids (id TEXT PRIMARY KEY, file TEXT NOT NULL,
       run INTEGER NOT NULL) WITHOUT ROWID""",
    "CREATE INDEX IF NOT EXISTS source_ids_by_file ON source_ids (file)",
    # Whoever deletes or replaces a document, its file is read again: no sync looks for gaps.
    """CREATE TRIGGER IF NOT EXISTS source_document_deleted AFTER DELETE ON documents BEGIN
       UPDATE source_files SET stamp = NULL
           WHERE name = (SELECT file FROM source_ids WHERE id = old.id) AND stamp IS NOT NULL;
       END""",
]


class SyncedSource(NamedTuple):
    name: str  # which begins the names of its files
    root: Path
    options: Any
    path: Path | None = None  # as it was named, perhaps through a link that will move


class Claim(NamedTuple):
    file: str
    run: int  # the last reading of the file that found the id


class Ledger:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._home = catalogue.path.parent.resolve() if catalogue.path else Path()

    def create(self) -> None:
        with self._catalogue.writer.transaction("IMMEDIATE") as connection:
            for statement in SCHEMA:
                connection.execute(statement)

    def sources(self) -> list[SyncedSource]:
        tables = {name for (name,) in self._read("SELECT name FROM sqlite_master")}
        rows = self._read("SELECT * FROM sources ORDER BY name") if "sources" in tables else []
        paths = dict(self._read("SELECT * FROM source_paths") if "source_paths" in tables else [])
        sources = []
        for name, root, home, options in rows:
            path = self._follow(paths[name], home) if name in paths else None
            sources.append(SyncedSource(name, self._follow(root, home), json.loads(options), path))
        return sources

    def remember(self, sources: Sequence[SyncedSource]) -> None:
        rows = [
            (name, os.fsencode(root), os.fsencode(self._home), json.dumps(options))
            for name, root, options, _ in sources
        ]
        paths = [(source.name, os.fsencode(source.path)) for source in sources if source.path]
        # Unlike REPLACE, these leave an unchanged row alone, so nothing waits for the disk.
        upsert_source = """INSERT INTO sources VALUES (?, ?, ?, ?)
            ON CONFLICT (name) DO UPDATE
            SET root = excluded.root, home = excluded.home, options = excluded.options"""
        upsert_path = """INSERT INTO source_paths VALUES (?, ?)
            ON CONFLICT (name) DO UPDATE SET path = excluded.path"""
        self._write((upsert_source, rows), (upsert_path, paths))

    def forget(self, sources: Iterable[SyncedSource]) -> None:
        names = [[source.name] for source in sources]
        self._write(
            ("DELETE FROM sources WHERE name = ?", names),
            ("DELETE FROM source_paths WHERE name = ?", names),
        )

    def stamps(self) -> dict[str, str | None]:
        return dict(self._read("SELECT * FROM source_files"))

    def claims(self, ids: Sequence[str]) -> dict[str, Claim]:
        rows = self._read(f"SELECT * FROM source_ids WHERE id {AMONG}", json.dumps(ids))
        return {id: Claim(file, run) for id, file, run in rows}

    def claim(self, claims: dict[str, Claim]) -> None:
        files = {(claim.file,) for claim in claims.values()}
        self._write(
            ("REPLACE INTO source_files VALUES (?, NULL)", files),
            ("REPLACE INTO source_ids VALUES (?, ?, ?)", [(id, *c) for id, c in claims.items()]),
        )

    def ids(self, files: Sequence[str], except_run: int) -> dict[str, list[str]]:
        query = f"SELECT file, id FROM source_ids WHERE file {AMONG} AND run != ?"
        by_file = defaultdict(list)
        for file, id in self._read(query, json.dumps(files), except_run):
            by_file[file].append(id)
        return by_file

    def had_line_end(self, file: str) -> bool:
        return bool(self._read("SELECT 1 FROM source_line_ends WHERE name = ?", file))

    def settle(
        self,
        ids: Iterable[str],
        stamps: dict[str, str | None],
        gone: Collection[str] = (),
        with_line_end: Iterable[str] = (),
    ) -> None:
        """Release `ids`, whose documents are deleted, and record how the files now stand."""
        self._write(
            ("DELETE FROM source_ids WHERE id = ?", [[id] for id in ids]),
            ("REPLACE INTO source_files VALUES (?, ?)", stamps.items()),
            ("DELETE FROM source_files WHERE name = ?", [[name] for name in gone]),
            ("DELETE FROM source_line_ends WHERE name = ?", [[name] for name in (*gone, *stamps)]),
            ("INSERT INTO source_line_ends VALUES (?)", [[name] for name in with_line_end]),
        )

    def _follow(self, stored_path: bytes, stored_home: bytes) -> Path:
        """A source that moved together with the index is still the same source."""
        path, home = Path(os.fsdecode(stored_path)), Path(os.fsdecode(stored_home))
        if self._home != home and not os.path.exists(path):
            moved = Path(os.path.normpath(self._home / os.path.relpath(path, home)))
            if os.path.exists(moved) and moved.name == path.name:
                return moved
        return path

    def _read(self, query: str, *values: object) -> list[Any]:
        with self._catalogue.reader as connection:
            return connection.execute(query, values).fetchall()

    def _write(self, *statements: tuple[str, Iterable[Sequence[object]]]) -> None:
        with self._catalogue.writer.transaction("IMMEDIATE") as connection:
            for statement, rows in statements:
                connection.executemany(statement, rows)
