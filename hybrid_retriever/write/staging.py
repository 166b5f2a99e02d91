"""Holds a write until it commits, in bounded memory and in files without names.

Nothing here is visible in the folder, so a writer that dies while staging leaves nothing behind.
"""

import marshal
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from hybrid_retriever.documents import Array
from hybrid_retriever.merge_policy import LARGEST_PART
from hybrid_retriever.store.arrays import SegmentFile, write_arrays
from hybrid_retriever.store.folder import os_errors
from hybrid_retriever.store.records import Record
from hybrid_retriever.store.segment import Entry, build_arrays, stamp
from hybrid_retriever.text.analyzers import Analyzer

SPOOL_BYTES = 4 << 20
SEGMENT_CHARACTERS = 100_000_000


class Staging(ExitStack):
    def __init__(self, folder: Path | None, analyzer: Analyzer) -> None:
        super().__init__()
        self._folder = folder
        self._analyzer = analyzer
        self._segments: list[tuple[SegmentFile, IO[bytes]]] = []
        self._entries: list[Entry] = []
        self.passages = 0  # in all
        self._passages = self._characters = 0  # of the entries that wait
        self._records = self._spool()
        self._batches: list[tuple[int, int, bool]] = []

    def add_entries(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._entries.append(entry)
            self.passages += len(entry.passages)
            self._passages += len(entry.passages)
            self._characters += len(entry.text) + len(entry.metadata)
            if self._passages >= LARGEST_PART or self._characters >= SEGMENT_CHARACTERS:
                self.seal()

    def add_arrays(self, arrays: Mapping[str, Array]) -> None:
        content = self._spool()
        with os_errors(self._folder):
            file = write_arrays(arrays, stamp(self._analyzer), content)
        self._segments.append((file, content))

    def seal(self) -> list[tuple[SegmentFile, IO[bytes]]]:
        """Build a segment of the entries that wait, and return all segments."""
        if self._entries:
            self.add_arrays(build_arrays(self._entries, self._analyzer))
        self._entries, self._passages, self._characters = [], 0, 0
        return self._segments

    def add_records(self, records: Sequence[Record], changed: bool) -> None:
        if records:
            with os_errors(self._folder):
                start = self._records.seek(0, os.SEEK_END)
                size = self._records.write(marshal.dumps(list(map(tuple, records))))
            self._batches.append((start, size, changed))

    def records(self, changed: bool) -> Iterator[list[Record]]:
        for start, size, _ in [batch for batch in self._batches if batch[2] == changed]:
            with os_errors(self._folder):
                self._records.seek(start)
                rows = marshal.loads(self._records.read(size))
            yield list(map(Record._make, rows))

    def _spool(self) -> IO[bytes]:
        limit = SPOOL_BYTES if self._folder else 0  # zero never goes to disk
        spool = tempfile.SpooledTemporaryFile(  # noqa: SIM115
            limit,
            buffering=8192,  # each part stays open, and Python 3.14 would give it 128 KB
            dir=str(self._folder or ""),
        )
        self.callback(_discard, spool)
        return spool


def _discard(spool: IO[bytes]) -> None:
    with suppress(OSError):  # closing flushes, which fails once more on a full disk
        spool.close()
