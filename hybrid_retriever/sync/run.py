"""One sync: reads the changed files, adds their text in batches, and removes the rest."""

import json
import logging
import random
import secrets
import time
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import NamedTuple, TypeAlias

from xxhash import xxh3_128_hexdigest

from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError, PassagesRefused
from hybrid_retriever.origin import folders_of
from hybrid_retriever.readers.files import MODIFIED, File
from hybrid_retriever.readers.folders import Listing
from hybrid_retriever.readers.formats import documents_in, has_converter, reader_version
from hybrid_retriever.retriever import HybridRetriever
from hybrid_retriever.store.records import Record
from hybrid_retriever.store.schema import Labels, encode_labels
from hybrid_retriever.sync.access import AccessCheck
from hybrid_retriever.sync.changes import ChangedFile
from hybrid_retriever.sync.scans import ScanReader
from hybrid_retriever.sync.sources import Sources, overlaid
from hybrid_retriever.sync.state import Claim, FileState, SyncState
from hybrid_retriever.write.replacement import is_large_deletion

log = logging.getLogger(__name__)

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
    skipped: list[str] = field(default_factory=list)  # every file or folder that was left out
    failed: dict[str, str] = field(default_factory=dict)  # by file or folder, the cause
    notes: dict[str, list[str]] = field(default_factory=dict)  # by file, what is no failure

    def add_refused(self, retriever: HybridRetriever, refusal: PassagesRefused) -> None:
        """Under its file's name, or under the id of a document that has no file."""
        files: dict[str, dict[str, str]] = {}
        for id, cause in refusal.documents.items():
            origin = getattr(retriever.get(id), "origin", None)
            files.setdefault(origin.path if origin else id, {})[id] = cause
        for name, documents in files.items():
            causes = self.failed.get(name), str(PassagesRefused(documents))
            self.failed[name] = "; ".join(filter(None, causes))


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
        self.gone: set[str] = set()  # files
        self.bytes_in_all = 0
        self._retriever, self._state, self._sources = retriever, state, sources
        self._allow_deletes = allow_deletes
        self._progress = progress
        self._changed: list[ChangedFile] = []
        self._finished: list[ChangedFile] = []
        self._empty: dict[str, str] = {}  # files and folders whose documents wait for a yes; why
        self._counts: dict[str, int] = {}  # of each file's documents, before this sync
        self._arrived = Counter[int]()  # the `_marks` of documents that are new to their file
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
        self._empty |= listing.empty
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
        missing = set(known) - {file.name for file in listing.files}
        self.gone.update(name for name in missing if not _under(name, listing.unreadable))

    def execute(self, access: AccessCheck) -> set[str]:
        """Returns the files that were left alone, as they would lose metadata."""
        if not (self._changed or self.gone):
            return set()
        self._counts, self._number = self._state.counts(), secrets.randbits(47) + 1
        self.bytes_in_all = sum(each.file.size for each in self._changed)
        suspects = access.suspects(self._changed)
        for each in suspects:  # they are judged by all their text
            each.scans.waits = False
        with self._retriever.loading(_sample(self._changed)):
            # The others first, since a suspect may be a copy of one of them.
            self._index(sorted(set(self._changed) - set(suspects), key=lambda each: each.name))
            self._index_scans()
            losses = access.losses(suspects, self.known, self.gone) if suspects else {}
            self.result.failed |= {name: str(loss) for name, loss in losses.items()}
            self.gone -= {loss.former_file for loss in losses.values()}
            self._index([each for each in suspects if each.name not in losses])
        read = [each for each in self._changed if each.name not in losses]
        self.result.files_read = len(read)
        self._state.prune_scans({each.name: each.scans.digests for each in read if each.is_whole})
        self._remove_missing(read)  # only now, so that a renamed file finds its vectors still there
        # A record may have moved here from a file that has just let go of it.
        if blocked := [each.reset() for each in read if each.is_blocked and self.result.removed]:
            self._counts, self._number = self._state.counts(), self._number + 1
            self._index(blocked)
            self._remove_missing(blocked)
        return set(losses)

    def is_in_empty(self, name: str) -> bool:
        return _under(name, self._empty)

    def remove_files(self, files: Collection[str]) -> None:
        """With all their documents, however many."""
        self._delete(list(chain(*self._state.ids(files).values())), files, {})

    def relabel(self, file: File, labels: Labels) -> None:
        """What is kept of a file that failed still gets the metadata of today."""
        kept = filter(None, map(self._retriever.get, self._state.ids([file.name])[file.name]))
        self._add(replace(old, metadata=overlaid(old.metadata, file.labels)) for old in kept)
        self._state.add_labels(file.name, labels)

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
            if each.name not in self._counts:  # it is new, and was only added in part
                self.result.updated = updated

    def _add(self, documents: Iterator[Document | Record]) -> None:
        result = self._retriever.local.add_synced(documents, lambda count: self._report())
        self.result.added += result.added
        self.result.updated += result.updated

    def _steps(self, files: Sequence[ChangedFile]) -> Iterator[Step]:
        stored = self._retriever.local.store
        for each in files:
            had = self._counts.get(each.name, 0)
            for record in each.read(stored, had, self._allow_deletes):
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
        if record.id != file.name or not (old := self._retriever.get(record.id)):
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
            is_free = claim.file in self.gone and not self.is_in_empty(claim.file)
            holder = "" if is_free else claim.file
        is_completed = changed.scans.digests and changed.name not in self._counts  # by OCR
        if self._counts and (is_completed or (not is_own and (holder or not claim))):
            self._arrived.update(_marks(record))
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

    def _remove_missing(self, read: Sequence[ChangedFile]) -> None:
        """Remove what is gone from its file, or with it. A large deletion waits for a yes."""
        yes = self._allow_deletes
        whole = {each.name: each for each in read if each.is_whole or (yes and each.hashes)}
        missing = self._state.ids([*self.gone, *whole], except_run=self._number)
        for each in whole.values():
            if each.bad_ids:
                stored = map(self._retriever.get, missing[each.name])
                kept = {old.id for old in stored if old and old.own_id in each.bad_ids}
                missing[each.name] = [id for id in missing[each.name] if id not in kept]
            if each.doubt or not (each.hashes or each.bad_ids):
                self._empty[each.name] = each.doubt or "it is empty now"
        self._arrived.update(_marks(each)[1] for each in self._namesakes())
        moved = {id for name, ids in missing.items() for id in self._moved(name, ids)}
        lost = {name: len(set(ids) - moved) for name, ids in missing.items()}
        held = set() if yes else self._held(lost)
        deleted = moved.union(*(missing[name] for name in missing.keys() - held))
        done = (each for each in whole.values() if missing[each.name] and each.name not in held)
        stamps = {each.name: each.stamp for each in done if not (each.failure or each.doubt)}
        self._delete([*deleted], self.gone - held, stamps)
        self.gone = set()

    def _namesakes(self) -> Iterator[Document]:
        """Of files that are gone, and that an earlier sync may have read under their new name."""
        names = {name.rpartition("/")[2] for name in self.gone if not self.is_in_empty(name)}
        files = [name for name in self.known.keys() - self.gone if name.rpartition("/")[2] in names]
        return filter(None, map(self._retriever.get, chain(*self._state.ids(files).values())))

    def _moved(self, file: str, ids: list[str]) -> Iterator[str]:
        """Those whose text has just arrived elsewhere; from an empty place, with their own name."""
        for old in filter(None, map(self._retriever.get, ids if self._arrived else ())):
            marks = _marks(old)[self.is_in_empty(file) :]
            if any(map(self._arrived.get, marks)):
                self._arrived.subtract(filter(self._arrived.get, marks))
                yield old.id

    def _held(self, lost: dict[str, int]) -> set[str]:
        """The files that keep their documents. `lost` counts those that each would lose."""
        removed, totals = Counter[str](), Counter[str]()
        for name, count in self._counts.items():
            for place in (*folders_of(name), name):
                removed[place] += lost.get(name, 0)
                totals[place] += count
        held = set()
        for name in filter(lost.get, lost):
            places = [name, *reversed(folders_of(name))]
            empty = [each for each in reversed(places) if each in self._empty]
            is_deleted = name in self.gone and lost[name] == totals[name]  # and not renamed
            judged = [each for each in places if each in self._sources]
            judged = judged if is_deleted else [name, *judged]
            large = [each for each in judged if is_large_deletion(removed[each], totals[each])]
            for place in (empty + large)[:1]:
                held.add(name)
                self.result.failed[place] = self._kept(place, removed[place])
        return held

    def _kept(self, place: str, documents: int) -> str:
        what = "1 document is" if documents == 1 else f"{documents:,} documents are"
        cause = self._empty.get(place, "most of it is missing")
        forget = f"forget {self._sources.path_of(place)}, or " if place in self._empty else ""
        confirm = "sync with allow_deletes=True (--allow-deletes)"
        return f"{cause}, so its {what} kept; if that was meant, {forget}{confirm}"

    def _delete(self, ids: list[str], gone: Iterable[str], stamps: dict[str, str | None]) -> None:
        if ids:
            self.result.removed += self._retriever.local.delete_synced(ids)
        self._state.release(ids, gone, stamps)

    def _report(self) -> None:
        if self._progress and self.bytes_in_all:
            self._progress(self._bytes_unreported, self.bytes_in_all)
        self._bytes_unreported = 0


def _marks(document: Document | Record) -> tuple[int, int]:
    return hash(document.text), hash((document.text, document.id.rpartition("/")[2]))


def _under(name: str, folders: Container[str]) -> bool:
    return any(folder in folders for folder in (name, *folders_of(name)))


def _sample(files: list[ChangedFile]) -> Iterator[Document]:
    """Documents from all over the sources. Of a lone file, the first batch is as good a sample."""
    files = [each for each in files if not has_converter(each.file)]  # it may take minutes
    if len(files) < 2:
        return
    budget = SAMPLE_BYTES  # as these files are read twice
    for each in random.Random(0).sample(files, min(len(files), SAMPLE_FILES)):
        without_ocr = replace(each.file, recognise=lambda draw: None)
        yield from islice(documents_in(without_ocr), SAMPLE_RECORDS)
        budget -= each.file.size
        if budget < 0:
            return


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
