"""What `sync` remembers, in the index's catalogue: sources, their files, and each file's ids."""

import functools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from sqlite3 import Connection
from typing import Any, NamedTuple

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.readers.files import Scan
from hybrid_retriever.store.catalogue import AMONG, Catalogue
from hybrid_retriever.store.schema import Labels, decode_labels, encode_labels

NO_LABELS = encode_labels({})


class SourceMetadata(NamedTuple):
    mapping: str = "{}"  # encoded
    base_url: str = ""
    has_function: bool = False  # all that an index can remember of one

    @property
    def gives_keys(self) -> bool:
        return self.has_function or self.mapping != "{}"


class SyncedSource(NamedTuple):
    name: str  # which begins the names of its files
    root: Path
    options: Any
    path: Path | None = None  # as it was named, perhaps through a link that will move
    metadata: SourceMetadata = SourceMetadata()


class FileState(NamedTuple):
    stamp: str | None = None  # it has one only while all its documents are in the index
    columns: frozenset[str] = frozenset()
    open_end: str | None = None  # the id of its last row, if it did not end as a whole table does


class Claim(NamedTuple):
    file: str
    run: int  # the last reading of the file that found the id


class Fingerprints(NamedTuple):
    """Those of a file's documents; or of documents that had labels, and have left the file."""

    file: str
    labels: Labels
    is_current: bool
    hashes: Array


class SyncState:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._home = catalogue.path.parent.resolve() if catalogue.path else Path()

    def sources(self) -> list[SyncedSource]:
        sources = []
        for name, root, home, stored, path in self._catalogue.sources():
            options = json.loads(stored)
            metadata = SourceMetadata(*options.pop("labels"))
            named = self._follow(path, home) if path else None
            sources.append(SyncedSource(name, self._follow(root, home), options, named, metadata))
        return sorted(sources)

    def save_sources(self, sources: Iterable[SyncedSource]) -> None:
        # Unlike REPLACE, this leaves an unchanged row alone, so nothing waits for the disk.
        upsert = """INSERT INTO sources VALUES (?, ?, ?, ?, ?) ON CONFLICT (name) DO UPDATE
            SET root = ?2, home = ?3, options = ?4, path = ?5"""
        with self._transaction() as connection:
            for name, root, options, path, metadata in sources:
                stored = json.dumps(options | {"labels": metadata})
                places = os.fsencode(root), os.fsencode(self._home)
                connection.execute(upsert, [name, *places, stored, path and os.fsencode(path)])

    def remove_sources(self, names: Collection[str]) -> None:
        with self._transaction() as connection:
            connection.execute(f"DELETE FROM sources WHERE name {AMONG}", [json.dumps([*names])])

    def files(self) -> dict[str, FileState]:
        columns_in = functools.cache(lambda stored: frozenset(json.loads(stored or "[]")))
        return {
            name: FileState(stamp, columns_in(columns), open_end)
            for name, stamp, columns, open_end in self._read("SELECT * FROM source_files")
        }

    def save_files(self, files: Iterable[tuple[str, FileState, Labels, Sequence[int]]]) -> None:
        """Each with the labels and the fingerprints of the documents that were read from it."""
        with self._transaction() as connection:
            for name, (stamp, columns, open_end), labels, hashes in files:
                row = [name, stamp, json.dumps(sorted(columns)), open_end]
                connection.execute("REPLACE INTO source_files VALUES (?, ?, ?, ?)", row)
                if hashes:
                    _replace_fingerprints(connection, name, encode_labels(labels), hashes)

    def claim(self, ids: Sequence[str], decide: Callable[..., dict[str, Claim]]) -> None:
        """Store the claims that `decide` makes of the present ones and the stored digests.

        An id is claimed before its document is added, so no interruption leaves one unowned. It
        is one transaction, so that no `add` takes the id in between.
        """
        with self._transaction() as connection:
            among = [json.dumps(ids)]
            rows = connection.execute(f"SELECT * FROM source_ids WHERE id {AMONG}", among)
            claims = {id: Claim(file, run) for id, file, run in rows}
            rows = connection.execute(f"SELECT id, digest FROM documents WHERE id {AMONG}", among)
            won = decide(claims, dict(rows))
            unstamp = """INSERT INTO source_files (name) VALUES (?)
                ON CONFLICT (name) DO UPDATE SET stamp = NULL"""
            connection.executemany(unstamp, {(claim.file,) for claim in won.values()})
            claimed = ((id, *claim) for id, claim in won.items())
            connection.executemany("REPLACE INTO source_ids VALUES (?, ?, ?)", claimed)

    def ids(self, files: Iterable[str], except_run: int = 0) -> dict[str, list[str]]:
        query = f"SELECT file, id FROM source_ids WHERE file {AMONG} AND run != ?"
        by_file = defaultdict(list)
        for file, id in self._read(query, json.dumps([*files]), except_run):
            by_file[file].append(id)
        return by_file

    def counts(self) -> dict[str, int]:
        """How many documents each file has."""
        return dict(self._read("SELECT file, count(*) FROM source_ids GROUP BY file"))

    def release(self, ids: Sequence[str], gone: Iterable[str], stamps: dict[str, Any]) -> None:
        """After the documents of `ids` are deleted. Files that are `gone` have no others."""
        files = [json.dumps([*gone])]
        with self._transaction() as connection:
            connection.execute(f"DELETE FROM source_ids WHERE id {AMONG}", [json.dumps(ids)])
            connection.execute(f"DELETE FROM source_files WHERE name {AMONG}", files)
            connection.execute(f"DELETE FROM source_scans WHERE file {AMONG}", files)
            retire = f"UPDATE source_fingerprints SET is_current = 0 WHERE file {AMONG}"
            connection.execute(retire, files)
            _drop_unlabelled_history(connection)
            stamp = "UPDATE source_files SET stamp = ?2 WHERE name = ?1"
            connection.executemany(stamp, stamps.items())

    def unmark(self, file: str) -> None:
        """Let this sync claim the file's ids once more."""
        with self._transaction() as connection:
            connection.execute("UPDATE source_ids SET run = 0 WHERE file = ?", [file])

    def scan(self, digest: str) -> Scan | None:
        rows = self._read("SELECT scan FROM source_scans WHERE digest = ? LIMIT 1", digest)
        return Scan(*json.loads(rows[0][0])) if rows else None

    def save_scan(self, digest: str, file: str, scan: Scan) -> None:
        with self._transaction() as connection:
            row = [digest, file, json.dumps(scan)]
            connection.execute("INSERT OR IGNORE INTO source_scans VALUES (?, ?, ?)", row)

    def prune_scans(self, in_use: dict[str, set[str]]) -> None:
        """Remove the pages that these files no longer have."""
        rows = self._read("SELECT digest, file FROM source_scans")
        if stale := [(page, file) for page, file in rows if page not in in_use.get(file, {page})]:
            with self._transaction() as connection:
                connection.executemany(
                    "DELETE FROM source_scans WHERE (digest, file) = (?, ?)", stale
                )

    def givers(self) -> set[tuple[str, str]]:
        """Each key that a sync has given to a document, with the source that gave it."""
        query = """SELECT DISTINCT key, json_extract(value, '$[0]')
            FROM source_fingerprints, json_each(labels)"""
        return set(self._read(query))

    def fingerprints(self) -> Iterator[Fingerprints]:
        for file, labels, is_current, hashes in self._read("SELECT * FROM source_fingerprints"):
            yield Fingerprints(
                file, decode_labels(labels), is_current, np.frombuffer(hashes, "<u8")
            )

    def add_labels(self, file: str, labels: Labels) -> None:
        """To the documents that a file has now."""
        update = """UPDATE source_fingerprints SET labels = json_patch(labels, ?)
            WHERE file = ? AND is_current"""
        with self._transaction() as connection:
            connection.execute(update, [encode_labels(labels), file])

    def drop_labels(self, is_dropped: Callable[[str], bool]) -> None:
        """Let go of the metadata that some sources gave."""
        query = "SELECT rowid, labels FROM source_fingerprints WHERE labels != ?"
        with self._transaction() as connection:
            for row, stored in connection.execute(query, [NO_LABELS]).fetchall():
                had = decode_labels(stored)
                kept = {key: had[key] for key in had if not is_dropped(had[key].source)}
                update = "UPDATE source_fingerprints SET labels = ? WHERE rowid = ?"
                connection.execute(update, [encode_labels(kept), row])
            _drop_unlabelled_history(connection)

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

    def _transaction(self) -> AbstractContextManager[Connection]:
        return self._catalogue.writer.transaction("IMMEDIATE")


def _replace_fingerprints(
    connection: Connection, file: str, labels: str, hashes: Sequence[int]
) -> None:
    """What has left a file with labels is remembered, as it may turn up in another."""
    current, now = "FROM source_fingerprints WHERE file = ? AND is_current", np.array(hashes, "<u8")
    before = b"".join(blob for (blob,) in connection.execute(f"SELECT hashes {current}", [file]))
    connection.execute(f"DELETE {current}", [file])
    insert = "INSERT INTO source_fingerprints VALUES (?, ?, ?, ?)"
    connection.execute(insert, [file, labels, True, now.tobytes()])
    if labels != NO_LABELS and len(left := np.setdiff1d(np.frombuffer(before, "<u8"), now)):
        connection.execute(insert, [file, labels, False, left.tobytes()])


def _drop_unlabelled_history(connection: Connection) -> None:
    delete = "DELETE FROM source_fingerprints WHERE labels = ? AND NOT is_current"
    connection.execute(delete, [NO_LABELS])
