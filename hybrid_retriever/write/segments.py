"""Writes segments: those of new documents, and merges of old ones. Nothing is embedded here."""

import secrets
import tempfile
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from itertools import accumulate
from pathlib import Path
from typing import IO

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.merge_policy import LARGEST_PART, parts_to_merge
from hybrid_retriever.store.document_store import document_arrays
from hybrid_retriever.store.files import SUFFIXES, SegmentFile, os_errors, write_arrays
from hybrid_retriever.store.segment import Entry, build_arrays, stamp
from hybrid_retriever.store.snapshot import Part, Snapshot
from hybrid_retriever.store.store import Store, warn_on_error
from hybrid_retriever.text.analyzers import Analyzer

SPOOL_BYTES = 4 << 20
SEGMENT_CHARACTERS = 100_000_000
# A write merges at most so many passages, or so many times its own, and leaves the rest to a
# larger one. Only when too many segments are waiting does a small write merge them all the same.
SMALL_MERGE = 3072
MERGE_PER_WRITE = 16
MOST_WAITING = 16


class SegmentWriter(ExitStack):
    """Holds new segments until they are committed, in bounded memory.

    Its files have no names, so a writer that dies before its commit leaves nothing behind.
    """

    def __init__(self, folder: Path | None, analyzer: Analyzer) -> None:
        super().__init__()
        self._folder = folder
        self._analyzer = analyzer
        self._segments: list[tuple[SegmentFile, IO[bytes]]] = []
        self._entries: list[Entry] = []
        self.passages = 0  # in all
        self._passages = self._characters = 0  # of `_entries`

    def add_entries(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._entries.append(entry)
            self.passages += len(entry.passages)
            self._passages += len(entry.passages)
            self._characters += len(entry.text) + len(entry.metadata)
            if self._passages >= LARGEST_PART or self._characters >= SEGMENT_CHARACTERS:
                self.flush()

    def add_arrays(self, arrays: Mapping[str, Array]) -> None:
        documents = document_arrays(arrays)
        stem = secrets.token_hex(12)  # never used twice, so no reader takes a new file for an old
        for suffix, is_documents in zip(SUFFIXES, (False, True), strict=True):
            chosen = {name: arrays[name] for name in arrays if (name in documents) == is_documents}
            content = self.temporary_file()
            with os_errors(self._folder):
                file = write_arrays(stem + suffix, chosen, stamp(self._analyzer), content)
            self._segments.append((file, content))

    def flush(self) -> list[tuple[SegmentFile, IO[bytes]]]:
        """Build a segment of the entries in memory, and return the files of all segments."""
        if self._entries:
            self.add_arrays(build_arrays(self._entries, self._analyzer))
        self._entries, self._passages, self._characters = [], 0, 0
        return self._segments

    def temporary_file(self) -> IO[bytes]:
        limit = SPOOL_BYTES if self._folder else 0  # zero never goes to disk
        # Each file stays open, and Python 3.14 would give it a buffer of 128 KB.
        file = tempfile.SpooledTemporaryFile(limit, buffering=8192, dir=str(self._folder or ""))  # noqa: SIM115
        self.callback(_discard, file)
        return file


def merge_due(store: Store, written: int = LARGEST_PART) -> None:
    """Merge what is due, after a commit that added so many passages, or removed so many ids."""
    with warn_on_error("Segments were left unmerged"):
        snapshot = store.snapshot()
        due = _parts_due(snapshot, LARGEST_PART)
        if len(due) < MOST_WAITING:
            due = _parts_due(
                snapshot, min(max(SMALL_MERGE, MERGE_PER_WRITE * written), LARGEST_PART)
            )
        _merge(store, snapshot, due)


def store_completed(store: Store) -> None:
    """Rewrite each segment whose missing vectors are all cached now. No text is analysed."""
    with warn_on_error("Vectors were left in the catalogue"):
        snapshot = store.snapshot()
        for part in filter(_is_completed, snapshot.parts):
            with SegmentWriter(store.path, snapshot.analyzer) as writer:
                writer.add_arrays(part.segment.completed_arrays())
                [(file, _), _] = staged = writer.flush()
                with store.committing(staged) as changes:
                    changes.drop_segment(part.file.name)
                    if len(deleted := np.flatnonzero(~part.live)):
                        changes.mask(file.name, deleted)


def finish_deferred(store: Store, embedded: int = 0) -> None:
    """Do the merges and rewrites that small or interrupted writes have left.

    Each segment slows a search, and merging a passage costs far less than embedding it. So after
    `embedded` passages, the smallest segments become one, of up to twice that size.
    """

    def smallest(snapshot: Snapshot) -> set[Part]:
        parts, most = sorted(snapshot.parts, key=_size), min(2 * embedded, LARGEST_PART)
        count = bisect_right([*accumulate(map(_size, parts))], most)
        return set(parts[:count]) if count > 1 else set()

    now = store.snapshot()
    if any(map(_is_completed, now.parts)) or _parts_due(now, LARGEST_PART) or smallest(now):
        with store.writing() as now:
            with warn_on_error("Segments were left unmerged"):
                _merge(store, now, smallest(now))
            merge_due(store)
            store_completed(store)


def compact(store: Store) -> None:
    with store.writing() as snapshot:
        small = [part for part in snapshot.parts if _size(part) < LARGEST_PART]
        due = {
            p for p in snapshot.parts if p.keywords.allowed is not None or _is_stale(p, snapshot)
        }
        _merge(store, snapshot, due.union(small) if len(small) > 1 else due)
        store_completed(store)
        store.catalogue.vacuum()


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing flushes, which fails once more on a full disk
        file.close()


def _parts_due(snapshot: Snapshot, most: int) -> set[Part]:
    """The parts to merge, if no merge is to be larger than `most`."""
    parts = sorted(snapshot.parts, key=_size, reverse=True)
    count = parts_to_merge(list(map(_size, parts)), most)
    due = set(parts[len(parts) - count :])
    room = most - sum(map(_size, due)) if most < LARGEST_PART else np.inf
    for part in reversed(parts[: len(parts) - count]):
        is_mostly_deleted = 2 * part.passages < part.keywords.size and _size(part) <= room
        if _is_stale(part, snapshot) or not part.documents or is_mostly_deleted:
            due.add(part)
            room -= _size(part)
    return due


def _size(part: Part) -> int:
    """In passages, with long ones counting as several: a merge must fit into one segment."""
    characters = part.segment.characters * part.passages // part.keywords.size
    return max(part.passages, characters * LARGEST_PART // SEGMENT_CHARACTERS + 1)


def _is_stale(part: Part, snapshot: Snapshot) -> bool:
    return part.file.stamp != stamp(snapshot.analyzer)


def _is_completed(part: Part) -> bool:
    return part.segment.file_lacks_vectors and not part.pending


def _merge(store: Store, snapshot: Snapshot, parts: set[Part]) -> None:
    if not parts:
        return
    with SegmentWriter(store.path, snapshot.analyzer) as writer:
        for part in filter(parts.__contains__, snapshot.parts):
            writer.add_entries(map(part.segment.entry, np.flatnonzero(part.live).tolist()))
        with store.committing(writer.flush()) as changes:
            for part in parts:
                changes.drop_segment(part.file.name)
