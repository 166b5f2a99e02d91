"""What `sync` remembers, in the index's catalogue: sources, their files, and each file's ids."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hybrid_retriever.store.catalogue import AMONG, Catalogue

SCHEMA = [
    # `home` is where the index was when it last saw the source. Paths are bytes, as on disk.
    """CREATE TABLE IF NOT EXISTS sources (name TEXT PRIMARY KEY, root BLOB NOT NULL,
       home BLOB NOT NULL, options TEXT NOT NULL)""",
    # A file has a stamp only while all of its documents are in the index.
    "CREATE TABLE IF NOT EXISTS source_files (name TEXT PRIMARY KEY, stamp TEXT) WITHOUT ROWID",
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


class Source(NamedTuple):
    name: str  # which begins the names of its files
    root: Path
    options: Any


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

    def sources(self) -> dict[Path, Source]:
        if not self._read("SELECT 1 FROM sqlite_schema WHERE name = 'sources'"):
            return {}
        sources = [
            Source(name, self._follow(os.fsdecode(root), os.fsdecode(home)), json.loads(options))
            for name, root, home, options in self._read("SELECT * FROM sources ORDER BY name")
        ]
        return {source.root: source for source in sources}

    def remember(self, sources: Iterable[Source]) -> None:
        rows = [
            (name, os.fsencode(root), os.fsencode(self._home), json.dumps(options))
            for name, root, options in sources
        ]
        # Unlike REPLACE, it leaves an unchanged row alone, so nothing waits for the disk.
        upsert = """INSERT INTO sources VALUES (?, ?, ?, ?)
            ON CONFLICT (name) DO UPDATE
            SET root = excluded.root, home = excluded.home, options = excluded.options"""
        self._write((upsert, rows))

    def forget(self, sources: Iterable[Source]) -> None:
        self._write(("DELETE FROM sources WHERE name = ?", [[source.name] for source in sources]))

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

    def ids(self, files: Sequence[str], except_run: int) -> list[str]:
        query = f"SELECT id FROM source_ids WHERE file {AMONG} AND run != ?"
        return [id for (id,) in self._read(query, json.dumps(files), except_run)]

    def settle(
        self, ids: Iterable[str], stamps: dict[str, str | None], gone: Iterable[str]
    ) -> None:
        """Release `ids`, whose documents are deleted, and record how the files now stand."""
        self._write(
            ("DELETE FROM source_ids WHERE id = ?", [[id] for id in ids]),
            ("REPLACE INTO source_files VALUES (?, ?)", stamps.items()),
            ("DELETE FROM source_files WHERE name = ?", [[name] for name in gone]),
        )

    def _follow(self, root: str, home: str) -> Path:
        """A source that moved together with the index is still the same source."""
        if self._home != Path(home) and not os.path.exists(root):
            moved = (self._home / os.path.relpath(root, home)).resolve()
            if os.path.exists(moved) and moved.name == Path(root).name:
                return moved
        return Path(root)

    def _read(self, query: str, *values: object) -> list[Any]:
        with self._catalogue.reader as connection:
            return connection.execute(query, values).fetchall()

    def _write(self, *statements: tuple[str, Iterable[Sequence[object]]]) -> None:
        with self._catalogue.writer.transaction("IMMEDIATE") as connection:
            for statement, rows in statements:
                connection.executemany(statement, rows)
