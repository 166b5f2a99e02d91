"""One sync: reads the changed files, adds their text in batches, and removes the rest."""

import json
import random
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import NamedTuple, TypeAlias

from xxhash import xxh3_128_hexdigest

from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError
from hybrid_retriever.metadata.encoding import encode_metadata
from hybrid_retriever.readers.files import BadRecord, BinaryFile, File, Note
from hybrid_retriever.readers.folders import Listing
from hybrid_retriever.readers.formats import read_file, reader_version
from hybrid_retriever.retriever import HybridRetriever
from hybrid_retriever.store.records import to_record
from hybrid_retriever.sync.evidence import FileReading, kept, missing_files, table_has_line_end
from hybrid_retriever.sync.guard import Guard
from hybrid_retriever.sync.labels import Labeller, overlaid
from hybrid_retriever.sync.ledger import Claim, Ledger, SyncedSource
from hybrid_retriever.sync.roster import Stamps

CLOCK_TICK = 2  # seconds, on the coarsest file system
# An interruption loses one batch of text. Each analyses its words anew, and adds to the merges.
BATCH_SECONDS = 30
PAGE_DOCUMENTS, PAGE_CHARACTERS = 2000, 2_000_000  # claimed in one transaction
SAMPLE_FILES, SAMPLE_RECORDS, SAMPLE_BYTES = 100, 100, 10_000_000

ByteProgress: TypeAlias = Callable[[int, int], object]


@dataclass
class SyncResult:
    """Counts are of documents, but `files` and `files_read` of files."""

    added: int = 0
    updated: int = 0
    removed: int = 0
    files: int = 0
    files_read: int = 0
    skipped: list[str] = field(default_factory=list)  # binaries, secrets, kinds with no reader
    failed: dict[str, str] = field(default_factory=dict)  # by file or folder, the cause
    notes: dict[str, list[str]] = field(default_factory=dict)  # by file, what is no failure


class Step(NamedTuple):
    reading: FileReading
    document: Document | None = None  # None marks the file's end
    digest: bytes = b""
    size: int = 0


class Run:
    def __init__(self, retriever: HybridRetriever, ledger: Ledger, progress: ByteProgress | None):
        self.result = SyncResult()
        self.gone: set[str] = set()
        self._doubtful: set[str] = set()  # missing from a folder that is empty now
        self._retriever = retriever
        self._ledger = ledger
        self._progress = progress
        self._changed: list[FileReading] = []
        self._finished: list[FileReading] = []
        self._began = time.time()
        self._number = 0  # marks the claims of this reading
        self._has_released_ids = False
        self._bytes_unreported = self.bytes_in_all = 0

    def compare(self, listing: Listing, labeller: Labeller, stamps: Stamps) -> None:
        """Note which files of one source have changed, and which are gone."""
        self.result.files += len(listing.files)
        self.result.skipped += listing.skipped
        self.result.failed |= listing.unreadable
        for file in listing.files:
            try:
                labeller.label(file)
            except InputError as error:
                self.result.failed[file.name] = str(error)
                continue
            stamp, size = _stamp(file, self._began)
            if stamp is None or stamp != stamps.get(file.name):
                self._changed.append(FileReading(file, stamp, size))
        gone, doubtful = missing_files(listing, stamps)
        self.gone.update(gone)
        for folder, files in doubtful.items():
            if ids := self._ids_of(files):
                self._doubtful.update(files)
                cause = "it is empty now, as if its disk were not mounted"
                self.result.failed[folder] = kept(cause, len(ids), listing.empty[folder])
            else:
                self.gone.update(files)

    def guard(self, lost_sources: Iterable[SyncedSource], stamps: dict[str, Stamps]) -> None:
        """Leave alone the files whose documents would lose metadata."""
        guard = Guard(self._retriever, self._ledger, [each.file for each in self._changed])
        for source in lost_sources:
            guard.watch(source, [*stamps[source.name]])
        held = guard.held_files(missing=self.gone | self._doubtful)
        self.result.failed |= held
        self._changed = [each for each in self._changed if each.file.name not in held]
        self.gone -= held.keys()

    def relabel(self, files: Iterable[File]) -> None:
        """What is kept of these files, which failed, still gets the metadata of today."""
        labels = {file.name: file.labels for file in files if file.labels}
        edited = {edit.id for edit in chain.from_iterable(self._ledger.edits().values())}
        stale = {}
        for name, ids in self._ledger.ids([*labels], except_run=self._number).items():
            for old in filter(None, map(self._retriever.get, set(ids) - edited)):
                if (metadata := overlaid(old.metadata, labels[name])) != old.metadata:
                    stale[old.id] = replace(old, metadata=metadata)
        if stale:
            self._ledger.plan({id: to_record(each)[0].digest for id, each in stale.items()})
            self.result.updated += self._retriever.add(stale.values(), wait=False).updated

    def execute(self) -> None:
        self.result.files_read = len(self._changed)
        self.bytes_in_all = sum(reading.bytes_left for reading in self._changed)
        with self._retriever.loading(_sample(self._changed)):
            self._index(self._changed)
        # Only now, so that a renamed file finds its vectors still there.
        if self.gone:
            deleted = self._ids_of(self.gone)
            self._delete(deleted)
            self._ledger.settle(deleted, {}, self.gone)
        if self._has_released_ids:  # a record may have moved to a file that was read earlier
            blocked = [reading for reading in self._changed if reading.is_blocked]
            self._index([FileReading(reading.file, reading.stamp, 0) for reading in blocked])

    def _index(self, readings: list[FileReading]) -> None:
        self._number = secrets.randbits(47) + 1
        documents = chain.from_iterable(map(self._claim, _pages(self._steps(readings))))
        for first in documents:
            batch = _until(time.monotonic() + BATCH_SECONDS, chain([first], documents))
            result = self._retriever.add(batch, wait=False, progress=lambda count: self._report())
            self.result.added += result.added
            self.result.updated += result.updated
            self._finish()
        self._finish()

    def _steps(self, readings: list[FileReading]) -> Iterator[Step]:
        for reading in readings:
            self.result.notes.pop(reading.file.name, None)  # a blocked file is read twice
            reading.has_line_end = table_has_line_end(reading.file)
            if reading.has_line_end is False:
                reading.had_line_end = self._ledger.had_line_end(reading.file.name)
            for item in read_file(reading.file):
                if isinstance(item, Note):
                    self.result.notes.setdefault(reading.file.name, []).append(item.text)
                elif isinstance(item, BinaryFile) and not self._should_be_text(reading.file):
                    reading.is_whole = False
                    self.result.skipped.append(reading.file.name)
                elif isinstance(item, InputError):
                    reading.fail(str(item), item.id if isinstance(item, BadRecord) else None)
                else:
                    try:
                        record, _ = to_record(item)  # here, or one bad document refuses a batch
                    except InputError as error:
                        reading.fail(f"id {item.id!r:.80}: {error}", item.id)
                        continue
                    reading.saw(item.id)
                    size = len(record.text) + len(record.title) + len(record.metadata)
                    yield Step(reading, item, record.digest, size)
            yield Step(reading)

    def _should_be_text(self, file: File) -> bool:
        """The user named it, or it was text once."""
        return file.is_source or bool(self._ids_of([file.name]))

    def _claim(self, page: list[Step]) -> Iterator[Document]:
        """Record who owns the ids of `page`, then yield those documents that the index lacks."""
        ids = [step.document.id for step in page if step.document]
        claims, digests = self._ledger.claims(ids), self._retriever.catalogue().digests(ids)
        won: dict[str, Claim] = {}
        planned: dict[str, bytes] = {}
        is_new = []
        for reading, document, digest, _ in page:
            is_new.append(False)
            if document:
                id, mine = document.id, Claim(reading.file.name, self._number)
                differs = digests.get(id) != digest
                if holder := self._holder(claims.get(id), mine, id in digests and differs):
                    reading.is_blocked |= claims.get(id) != mine
                    reading.complain(
                        f"the id {id!r:.80} is taken by {holder}, which was kept; make the ids "
                        "unique, or number the records with --id-column none"
                    )
                else:
                    claims[id] = won[id] = mine
                    is_new[-1] = differs
                    if differs:
                        planned[id] = digest
        if won:
            self._ledger.claim(won)
        if planned:
            self._ledger.plan(planned)
        for (reading, document, _, size), new in zip(page, is_new, strict=True):
            share = min(size, reading.bytes_left) if document else reading.bytes_left
            reading.bytes_left -= share
            self._bytes_unreported += share
            if document is None:
                self._finished.append(reading)
            elif new:
                yield document
        if not any(is_new):
            self._report()

    def _holder(self, claim: Claim | None, mine: Claim, is_stored: bool) -> str | None:
        if claim is None:
            return "a document that no file brought" if is_stored else None
        if claim == mine:
            return "an earlier record"
        return None if claim.file == mine.file or claim.file in self.gone else claim.file

    def _finish(self) -> None:
        """Close the files whose last document is now committed."""
        finished, self._finished = self._finished, []
        deleted: list[str] = []
        stamps: Stamps = {}
        unseen = self._ledger.ids([each.file.name for each in finished], except_run=self._number)
        for reading in finished:
            name = reading.file.name
            ids, failure = reading.judge(unseen[name])
            self.result.failed.pop(name, None)
            if failure:
                self.result.failed[name] = failure
            if ids is not None:
                deleted += ids
                stamps[name] = None if failure else reading.stamp
        if stamps:
            self._delete(deleted)
            ended = [each.file.name for each in finished if each.has_line_end]
            self._ledger.settle(deleted, stamps, with_line_end=stamps.keys() & ended)
        self._report()

    def _ids_of(self, files: Iterable[str]) -> list[str]:
        by_file = self._ledger.ids([*files], except_run=self._number)
        return list(chain.from_iterable(by_file.values()))

    def _delete(self, ids: list[str]) -> None:
        if ids:
            self._has_released_ids = True
            self.result.removed += self._retriever.delete(ids)

    def _report(self) -> None:
        if self._progress and self.bytes_in_all:
            self._progress(self._bytes_unreported, self.bytes_in_all)
        self._bytes_unreported = 0


def _sample(readings: list[FileReading]) -> Iterator[Document]:
    """Documents from all over the sources. Of a lone file, the first batch is as good a sample."""
    if len(readings) < 2:
        return
    budget = SAMPLE_BYTES  # as these files are read twice
    for reading in random.Random(0).sample(readings, min(len(readings), SAMPLE_FILES)):
        items = islice(read_file(reading.file), SAMPLE_RECORDS)
        yield from (item for item in items if isinstance(item, Document))
        budget -= reading.file.status.st_size if reading.file.status else 0
        if budget < 0:
            return


def _stamp(file: File, began: float) -> tuple[str | None, int]:
    """What changes when the file does, and its size. One this fresh may change unnoticed."""
    if (status := file.status) is None:
        return None, 0
    if abs(began - status.st_mtime) < CLOCK_TICK:
        return None, status.st_size
    settings = f"{reader_version(file.path)} {json.dumps(file.options, sort_keys=True)}"
    if file.labels or file.url:
        settings += " " + xxh3_128_hexdigest(f"{encode_metadata(file.labels)} {file.url}".encode())
    # The inode tells apart the copies that a link may lead to in turn.
    marks = status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, settings
    return " ".join(map(str, marks)), status.st_size


def _until(deadline: float, documents: Iterator[Document]) -> Iterator[Document]:
    for document in documents:
        yield document
        if time.monotonic() >= deadline:
            return


def _pages(steps: Iterator[Step]) -> Iterator[list[Step]]:
    page: list[Step] = []
    characters = 0
    for step in steps:
        page.append(step)
        characters += step.size
        if len(page) == PAGE_DOCUMENTS or characters >= PAGE_CHARACTERS:
            yield page
            page, characters = [], 0
    yield page
