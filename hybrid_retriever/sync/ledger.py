"""What `sync` remembers, in the index's catalogue: sources, their files, and each file's ids."""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hybrid_retriever.errors import InputError
from hybrid_retriever.metadata.encoding import decode_metadata
from hybrid_retriever.store.catalogue import AMONG, Catalogue
from hybrid_retriever.sync.labels import SourceLabels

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
    # What a sync is about to add. Any other write to a file's id is an edit.
    "CREATE TABLE IF NOT EXISTS source_writes (id TEXT PRIMARY KEY, digest BLOB) WITHOUT ROWID",
    "CREATE TABLE IF NOT EXISTS source_edits (id TEXT PRIMARY KEY, digest BLOB) WITHOUT ROWID",
    """CREATE TRIGGER IF NOT EXISTS source_document_added AFTER INSERT ON documents BEGIN
       SELECT RAISE(ABORT, 'a document was replaced while its file was being read; sync again')
           FROM source_writes AS planned JOIN source_edits USING (id)
           WHERE id = new.id AND planned.digest = new.digest;
       REPLACE INTO source_edits SELECT id, new.digest FROM source_ids WHERE id = new.id
           AND NOT EXISTS (SELECT * FROM source_writes WHERE id = new.id AND digest = new.digest);
       DELETE FROM source_writes WHERE id = new.id AND digest = new.digest;
       END""",
    "DELETE FROM source_writes WHERE id IS NOT NULL",  # left by a sync that was interrupted
    "DELETE FROM source_edits WHERE id NOT IN (SELECT id FROM documents)",
]
# Before edits were recorded, all that one left behind was a file without a stamp.
POSSIBLE_EDITS = """INSERT INTO source_edits SELECT id, NULL FROM source_files
    JOIN source_ids ON file = name JOIN documents USING (id) WHERE stamp IS NULL"""


class SyncedSource(NamedTuple):
    name: str  # which begins the names of its files
    root: Path
    options: Any
    path: Path | None = None  # as it was named, perhaps through a link that will move
    labels: SourceLabels = SourceLabels()


class Claim(NamedTuple):
    file: str
    run: int  # the last reading of the file that found the id


class Edit(NamedTuple):
    """A file's document, as someone other than a sync has written it."""

    id: str
    digest: bytes | None
    metadata: dict[str, Any]

    @property
    def is_certain(self) -> bool:
        return self.digest is not None


class Ledger:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._home = catalogue.path.parent.resolve() if catalogue.path else Path()

    def create(self) -> None:
        with self._catalogue.writer.transaction("IMMEDIATE") as connection:
            knows_edits = connection.execute("PRAGMA table_info(source_edits)").fetchall()
            for statement in SCHEMA if knows_edits else [*SCHEMA, POSSIBLE_EDITS]:
                connection.execute(statement)

    def sources(self) -> list[SyncedSource]:
        tables = {name for (name,) in self._read("SELECT name FROM sqlite_master")}
        rows = self._read("SELECT * FROM sources ORDER BY name") if "sources" in tables else []
        paths = dict(self._read("SELECT * FROM source_paths") if "source_paths" in tables else [])
        sources = []
        for name, root, home, stored in rows:
            path = self._follow(paths[name], home) if name in paths else None
            options = json.loads(stored)
            labels = SourceLabels(*options.pop("labels", ()))
            sources.append(SyncedSource(name, self._follow(root, home), options, path, labels))
        return sources

    def remember(self, sources: Sequence[SyncedSource]) -> None:
        home = os.fsencode(self._home)
        rows = [
            (name, os.fsencode(root), home, json.dumps(options | {"labels": labels}))
            for name, root, options, _, labels in sources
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

    def refuse_synced(self, ids: Iterable[str]) -> None:
        """For a write that a sync would undo."""
        if self.sources() and (claims := self.claims(list(ids))):
            id = min(claims)
            raise InputError(
                f"{id!r} comes from the file {claims[id].file}, and the next sync would bring it "
                "back as it is there; change, remove or --exclude the file and run `index`, or "
                "`forget` its source; nothing was changed"
            )

    def claim(self, claims: dict[str, Claim]) -> None:
        files = {(claim.file,) for claim in claims.values()}
        self._write(
            ("REPLACE INTO source_files VALUES (?, NULL)", files),
            ("REPLACE INTO source_ids VALUES (?, ?, ?)", [(id, *c) for id, c in claims.items()]),
        )

    def plan(self, digests: dict[str, bytes]) -> None:
        """Announce a sync's own documents. If an edit gets there first, adding them fails."""
        self._write(("REPLACE INTO source_writes VALUES (?, ?)", digests.items()))

    def edits(self) -> dict[str, list[Edit]]:
        """By the name of the file."""
        query = """SELECT file, id, edit.digest, metadata FROM source_edits AS edit
            CROSS JOIN source_ids USING (id) CROSS JOIN documents USING (id)"""
        by_file = defaultdict(list)
        for file, id, digest, metadata in self._read(query):
            by_file[file].append(Edit(id, digest, decode_metadata(metadata)[0]))
        return by_file

    def adopt(self, edits: Iterable[Edit]) -> None:
        """Let the sync replace these, unless they have been edited again."""
        rows = [(edit.id, edit.digest) for edit in edits]
        self._write(("DELETE FROM source_edits WHERE id = ? AND digest IS ?", rows))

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
