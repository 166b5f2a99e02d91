"""One sync: reads the changed files, and adds their text in batches."""

import json
import logging
import random
import secrets
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, islice
from typing import NamedTuple, TypeAlias

from xxhash import xxh3_128_hexdigest

from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError
from hybrid_retriever.processes import WorkerPool
from hybrid_retriever.readers.files import MODIFIED, File
from hybrid_retriever.readers.folders import Listing
from hybrid_retriever.readers.formats import documents_in, has_converter, reader_version
from hybrid_retriever.readers.read_ahead import read_ahead
from hybrid_retriever.retriever import HybridRetriever
from hybrid_retriever.store.records import Record
from hybrid_retriever.store.schema import Labels, encode_labels
from hybrid_retriever.store.sync_state import Claim, FileState, SyncState
from hybrid_retriever.sync.access import AccessCheck
from hybrid_retriever.sync.changes import ChangedFile, SyncResult
from hybrid_retriever.sync.deletions import Deletions
from hybrid_retriever.sync.lost_keys import KeyCheck
from hybrid_retriever.sync.scans import ScanReader
from hybrid_retriever.sync.sources import Sources, overlaid

log = logging.getLogger(__name__)

CLOCK_TICK = 2  # seconds, on the coarsest file system
# An interruption loses one batch of text. Each analyses its words anew, and adds to the merges.
BATCH_SECONDS = 30
PAGE_DOCUMENTS, PAGE_CHARACTERS = 2000, 2_000_000  # claimed in one transaction
SAMPLE_FILES, SAMPLE_RECORDS, SAMPLE_BYTES = 100, 100, 10_000_000

ByteProgress: TypeAlias = Callable[[int, int], object]


class Step(NamedTuple):
    changed: ChangedFile
    record: Record | None  # None marks the file's end
    size: int = 0


class Run:
    def __init__(
        self,
        retriever: HybridRetriever,
        state: SyncState,
        sources: Sources,
        allow_deletes: bool,
        progress: ByteProgress | None = None,
    ) -> None:
        self.result = SyncResult()
        self.known = state.files()
        self.deletions = Deletions(retriever, state, sources, self.result, self.known)
        self.bytes_in_all = 0
        self._retriever, self._state = retriever, state
        self._allow_deletes = allow_deletes
        store, gone = retriever.local.store, self.deletions.gone
        self._keys = KeyCheck(store, state, self.known, gone, allow_deletes)
        self._progress = progress
        self._changed: list[ChangedFile] = []
        self._finished: list[ChangedFile] = []
        self._pool = WorkerPool()  # once it is closed, this process does all the work
        self._began = time.time()
        self._number = 0  # marks the claims of this reading
        self._bytes_unreported = 0

    def compare(
        self, source: str, listing: Listing, label: Callable[[File], Labels], known: list[str]
    ) -> None:
        """Note which files of one source have changed, and which of the `known` ones are gone."""
        self.result.files += len(listing.files)
        self.result.skipped += listing.skipped
        self.result.notes |= {name: [note] for name, note in listing.notes.items()}
        self.result.failed |= listing.unreadable
        for file in listing.files:
            try:
                labels = label(file)
            except InputError as error:
                self.result.failed[file.name] = str(error)
                continue
            before = self.known.get(file.name, FileState())
            stamp = _stamp(file, labels, self._began)
            if stamp is None or stamp != before.stamp:
                file.recognise = scans = ScanReader(self._state, file.name)
                self._changed.append(ChangedFile(file, source, labels, before, stamp, scans))
        self.deletions.compare(listing, known)

    def execute(self, access: AccessCheck) -> set[str]:
        """Returns the files that were left alone, as they would lose metadata."""
        if not (self._changed or self.deletions.gone):
            return set()
        self._begin_reading()
        self.bytes_in_all = sum(each.file.size for each in self._changed)
        suspects = access.suspects(self._changed)
        for each in suspects:  # they are judged by all their text
            each.scans.waits = False
        # The others first, since a suspect may be a copy of one of them.
        others = sorted(set(self._changed) - set(suspects), key=lambda each: each.name)
        sampled = _sampled(self._changed)
        ahead = sorted(others, key=lambda each: each not in sampled)
        read_ahead((each.file for each in ahead), self._pool)
        with closing(self._pool), self._retriever.loading(_documents_of(sampled)):
            self._index(others)
            self._index_scans()
            losses = access.losses(suspects, self.known, self.deletions.gone) if suspects else {}
            self.result.failed |= {name: str(loss) for name, loss in losses.items()}
            self.deletions.gone -= {loss.former_file for loss in losses.values()}
            self._index([each for each in suspects if each.name not in losses])
        read = [each for each in self._changed if each.name not in losses]
        self.result.files_read = len(read)
        self._state.prune_scans({each.name: each.scans.digests for each in read if each.is_whole})
        self.deletions.gone -= self._keys.kept
        # Only now, so that a renamed file finds its vectors still there.
        self.deletions.remove_missing(read, self._number, self._allow_deletes)
        # A record may have moved here from a file that has just let go of it.
        if blocked := [each.reset() for each in read if each.is_blocked and self.result.removed]:
            self._begin_reading()
            self._index(blocked)
            self.deletions.remove_missing(blocked, self._number, self._allow_deletes)
        return set(losses)

    def relabel(self, file: File, labels: Labels) -> None:
        """What is kept of a file that failed still gets the metadata of today."""
        kept = filter(None, map(self._retriever.get, self._state.ids([file.name])[file.name]))
        self._add(replace(old, metadata=overlaid(old.metadata, file.labels)) for old in kept)
        self._state.add_labels(file.name, labels)

    def _begin_reading(self) -> None:
        self.deletions.counts, self._number = self._state.counts(), secrets.randbits(47) + 1

    def _index(self, files: Sequence[ChangedFile]) -> None:
        documents = chain.from_iterable(map(self._claim, _pages(self._steps(files))))
        for first in documents:
            self._add(_until(time.monotonic() + BATCH_SECONDS, chain([first], documents)))
            self._finish()
        self._finish()

    def _index_scans(self) -> None:
        """Read once more the files with pages for OCR, the quickest first."""
        waiting = [each for each in self._changed if each.scans.waiting]
        total, done = sum(each.scans.waiting for each in waiting), 0

        def report(each: ChangedFile, pages: int) -> None:
            nonlocal done
            share = min(each.file.size // pages, each.file.size - each.bytes_reported)
            each.bytes_reported += share
            self._bytes_unreported += share
            self._report()
            if (done := done + 1) % 10 == 0:
                log.info("OCR has read %d of %d pages", done, total)

        if waiting:
            log.info("All other text can be searched, while OCR reads %d pages", total)
        for first in sorted(waiting, key=lambda each: each.scans.waiting):
            same = first.file, first.source, first.labels, first.before, first.stamp, first.scans
            each = ChangedFile(*same, bytes_reported=first.bytes_reported)
            self._changed[self._changed.index(first)] = each
            each.scans.on_page = partial(report, each, each.scans.waiting)
            each.scans.waits, each.scans.waiting = False, 0
            self._state.unmark(each.name)
            self.result.notes.pop(each.name, None)
            updated = self.result.updated
            self._index([each])
            if each.name not in self.deletions.counts:  # it is new, and was only added in part
                self.result.updated = updated

    def _add(self, documents: Iterator[Document | Record]) -> None:
        result = self._retriever.local.add_synced(documents, lambda _: self._report(), self._pool)
        self.result.added += result.added
        self.result.updated += result.updated

    def _steps(self, files: Sequence[ChangedFile]) -> Iterator[Step]:
        for each in files:
            for record in self._keys.records(each, self.deletions.counts.get(each.name, 0)):
                yield Step(each, record, len(record.text) + len(record.metadata))
            yield Step(each, None)

    def _claim(self, page: list[Step]) -> Iterator[Record]:
        """Record who owns the ids of `page`, then yield those documents that the index lacks."""
        to_add: set[int] = set()  # places in the page

        def decide(claims: dict[str, Claim], digests: dict[str, bytes]) -> dict[str, Claim]:
            won = {}
            for place, (changed, record, _) in enumerate(page):
                if record and self._wins(changed, record, claims.get(record.id), digests):
                    claims[record.id] = won[record.id] = Claim(changed.name, self._number)
                    if digests.get(record.id) != record.digest:
                        to_add.add(place)
            return won

        if ids := [step.record.id for step in page if step.record]:
            self._state.claim(ids, decide)
        for place, (changed, record, size) in enumerate(page):
            left = changed.file.size - changed.bytes_reported
            share = 0 if changed.scans.waiting else min(size, left) if record else left
            changed.bytes_reported += share
            self._bytes_unreported += share
            if record is None:
                self._finished.append(changed)
            elif place in to_add:
                if changed.before.columns and self._is_only_touched(changed.file, record):
                    self.result.updated -= 1  # its new time is stored, but that is no edit
                yield record
        if not to_add:
            self._report()

    def _is_only_touched(self, file: File, record: Record) -> bool:
        if not record.id.endswith(file.name) or not (old := self._retriever.get(record.id)):
            return False
        new = record.document()
        old.metadata[MODIFIED] = new.metadata.get(MODIFIED)
        return old == new

    def _wins(
        self, changed: ChangedFile, record: Record, claim: Claim | None, digests: dict[str, bytes]
    ) -> bool:
        """Whether the record's id is free for it."""
        is_own = claim and claim.file == changed.name
        if claim is None:
            is_free = digests.get(record.id) in (None, record.digest)
            holder = "" if is_free else "a document that no file brought"
        elif is_own:
            holder = "an earlier record" if claim.run == self._number else ""
        else:
            is_free = self.deletions.is_deleted(claim.file)
            holder = "" if is_free else claim.file
        is_completed = changed.scans.digests and changed.name not in self.deletions.counts  # by OCR
        if self.deletions.counts and (is_completed or (not is_own and (holder or not claim))):
            self.deletions.note_arrival(record)
        if holder:
            changed.is_blocked |= not is_own
            changed.bad_ids.add(record.document().own_id)  # it may be there under a former prefix
            changed.add_problem(
                f"the id {record.id!r:.80} is taken by {holder}, which was kept; make the ids "
                "unique, use an --id-prefix, or number the records with --id-column none"
            )
        return not holder

    def _finish(self) -> None:
        """Close the files whose last document is now committed."""
        finished, self._finished = self._finished, []
        unseen = self._state.ids((each.name for each in finished), except_run=self._number)
        states = []
        for each in finished:
            self.result.failed.pop(each.name, None)  # a blocked file is read twice
            if each.failure:
                self.result.failed[each.name] = each.failure
            if each.notes:
                self.result.notes[each.name] = each.notes
            if each.is_skipped:
                self.result.skipped.append(each.name)
            states.append(
                (each.name, each.after(bool(unseen[each.name])), each.labels, each.hashes)
            )
        if states:
            self._state.save_files(states)
        self._report()

    def _report(self) -> None:
        if self._progress and self.bytes_in_all:
            self._progress(self._bytes_unreported, self.bytes_in_all)
        self._bytes_unreported = 0


def _sampled(files: list[ChangedFile]) -> list[ChangedFile]:
    """Files from all over the sources. Of a lone file, the first batch is as good a sample."""
    files = [each for each in files if not has_converter(each.file)]  # it may take minutes
    if len(files) < 2:
        return []
    some = random.Random(0).sample(files, min(len(files), SAMPLE_FILES))
    sizes = list(accumulate(each.file.size for each in some))
    return some[: bisect_right(sizes, SAMPLE_BYTES) + 1]


def _documents_of(sampled: list[ChangedFile]) -> Iterator[Document]:
    """The copies are made at once, so that a file that is read ahead is not read twice."""
    copies = [replace(each.file, recognise=lambda draw: None) for each in sampled]
    return chain.from_iterable(islice(documents_in(file), SAMPLE_RECORDS) for file in copies)


def _stamp(file: File, labels: Labels, began: float) -> str | None:
    """What changes when the file does. One this fresh may change unnoticed, and so has none."""
    if (status := file.status) is None or abs(began - status.st_mtime) < CLOCK_TICK:
        return None
    settings = f"{reader_version(file.path)} {json.dumps(file.options, sort_keys=True)}"
    if labels or file.url:
        settings += " " + xxh3_128_hexdigest(f"{encode_labels(labels)} {file.url}".encode())
    # The inode tells apart the copies that a link may lead to in turn.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino} {settings}"


def _until(deadline: float, documents: Iterator[Record]) -> Iterator[Record]:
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
