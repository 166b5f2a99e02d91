"""An index's files as one whole: snapshots, commits, checks and backups."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np

from hybrid_retriever.errors import InputError, StorageError
from hybrid_retriever.parallel import ThreadLock
from hybrid_retriever.settings import CUSTOM, Recipe, Settings
from hybrid_retriever.store import migration
from hybrid_retriever.store.catalogue import FILE_NAME, Catalogue, Changes, Manifest, SegmentUpdate
from hybrid_retriever.store.document_store import DocumentStore
from hybrid_retriever.store.files import (
    DOCUMENTS,
    Arrays,
    Folder,
    SegmentFile,
    damaged,
    flush_to_disk,
    os_errors,
)
from hybrid_retriever.store.records import Record, SeenIds, batches
from hybrid_retriever.store.schema import FORMAT, deletions_checksum
from hybrid_retriever.store.segment import Segment, build_arrays, stamp
from hybrid_retriever.store.snapshot import Part, Snapshot
from hybrid_retriever.text.analyzers import Analyzer, AnalyzerLike, make_analyzer

log = logging.getLogger(__name__)

LOCK_NAME = "write.lock"
DRAFT = "unfinished-save"  # the name of a backup's catalogue, until the backup is whole
INLINE_BYTES = 1 << 18  # a smaller documents file goes into the catalogue, which saves an fsync
MOST_NAMED = 20  # damaged documents, in an error


class Store:
    journal = "WAL"  # so that a writer never blocks a reader

    def __init__(self, path: Path | None, analyzer: AnalyzerLike | None, timeout: float) -> None:
        self.path = path
        self.timeout = timeout
        self.folder = Folder(path)
        self.catalogue = Catalogue(path, timeout)
        self.custom_analyzer = analyzer if callable(analyzer) else None
        self.faults: list[str] | None = None  # set to a list, it collects damage instead of raising
        self._snapshot: Snapshot | None = None
        self._is_closed = False
        self._refresh_lock = ThreadLock()

    def create(self, settings: Settings) -> bool:
        """Make an empty index, unless there is one already. Says whether it did."""
        if self.catalogue.exists():
            return False
        try:
            if self.path:
                _claim_folder(self.path)
        except StorageError:
            if not self.catalogue.exists():  # or another process has just made and filled it
                raise
            return False
        self.check_writable()
        with self._write_lock(self.folder):
            if self.catalogue.exists():
                return False
            self.catalogue.create(settings, self.journal)
            self.folder.sync()
        return True

    def snapshot(self) -> Snapshot:
        """The latest committed state, whichever process committed it."""
        self.check_open()
        if (snapshot := self._snapshot) and self.catalogue.is_current(snapshot):
            return snapshot
        with self._refresh_lock():
            return self._refresh()

    def snapshot_for_write(self) -> Snapshot:
        """For a write that reads the catalogue before it takes the lock. It upgrades an old one."""
        self.check_writable()
        if (snapshot := self.snapshot()).format == FORMAT:
            return snapshot
        with self.writing() as upgraded:
            return upgraded

    @contextmanager
    def writing(self) -> Iterator[Snapshot]:
        """Hold the write lock. The snapshot stays current until this thread commits."""
        self.check_writable()
        with self._write_lock(self.folder):
            snapshot = self.snapshot()  # a damaged index is refused before anything is removed
            if self.path and snapshot.format < FORMAT:
                with self.catalogue.changes() as changes:
                    migration.upgrade(changes.connection, snapshot, self.path)
                snapshot = self.snapshot()
            self._remove_orphans()  # they may be what filled the disk
            try:
                yield snapshot
            finally:
                with warn_on_error("Unused files were left in place"):
                    self._remove_orphans()
                    self.snapshot()  # so that the writer pays for it, and not the next search

    @contextmanager
    def committing(self, staged: Sequence[tuple[SegmentFile, IO[bytes]]] = ()) -> Iterator[Changes]:
        """One transaction, which also publishes the staged segments. Use it within `writing`."""
        files = [self._put(file, content) for file, content in staged]
        with self.catalogue.changes() as changes:
            for file in files:
                changes.add_file(file)
            yield changes

    def get(self, id: str) -> Record | None:
        for part in self.snapshot().parts:
            for document in part.find([id]).tolist():
                return part.segment.documents.record(document)
        return None

    def records(self) -> Iterator[list[Record]]:
        """Every document, in batches, without reading a segment file. Keep writers out meanwhile.

        The catalogue's digests tell which of the stored documents are live and intact.
        """
        files = self.catalogue.document_files()
        stores = (DocumentStore(Arrays(self.folder.arrays([file]).unverified)) for file in files)
        stored = chain.from_iterable(map(DocumentStore.readable_records, stores))
        with SeenIds() as seen:
            for batch in batches(chain(stored, migration.former_records(self.catalogue.reader))):
                digests = self.catalogue.digests([record.id for record in batch])
                yield [r for r in batch if r.digest == digests.get(r.id) and seen.is_new(r.id)]
            lost = self.catalogue.ids_among(seen.is_new)
        if lost:
            raise StorageError(
                f"{len(lost):,} of the documents in {self.path} are damaged, among them "
                f"{', '.join(map(repr, lost[:MOST_NAMED]))}; restore a backup, or else delete "
                "them (forget a synced file), run check --repair, and add them again"
            )

    def find_faults(self) -> list[str]:
        """What a re-index would repair. Damage to the documents themselves is an error."""
        with self._unchanged("checked") as snapshot:
            self.catalogue.check_integrity()
            stored = indexed = 0
            for records in self.records():
                ids = [record.id for record in records]
                stored += len(ids)
                indexed += sum(len(part.find(ids)) for part in snapshot.parts)
        if self.faults or stored == indexed == snapshot.documents:
            return list(dict.fromkeys(self.faults or ()))
        return [f"the segments of {self.path} do not hold the same documents as its catalogue"]

    def save(self, path: Path) -> None:
        """Copy one committed state into a new folder."""
        self.check_open()
        copy, draft = Folder(path), path / DRAFT
        if not os.path.exists(draft):  # else these are the remains of a save that was killed
            _refuse_index(path)
            _claim_folder(path)
        with os_errors(path), self._write_lock(copy):
            _refuse_index(path)
            try:
                _remove_draft(path)
                with self._unchanged("saved") as snapshot:  # files that are open outlast a merge
                    named = (file for part in snapshot.parts for file in part.files)
                    files = [(file, self.folder.read(file)) for file in named]
                    self.catalogue.copy_to(draft, self.journal)
                for file, content in files:
                    if not file.content:
                        copy.put(file, BytesIO(content) if isinstance(content, bytes) else content)
                with draft.open("r+b") as written:
                    flush_to_disk(written.fileno())
                draft.rename(path / FILE_NAME)  # only now is it an index
            except BaseException:
                if draft.exists():
                    with suppress(OSError):
                        _remove_draft(path)
                raise
        copy.sync()

    def analyzer_for(self, recipe: Recipe, custom: AnalyzerLike | None = None) -> Analyzer:
        if recipe.analyzer != CUSTOM:
            return make_analyzer(recipe.analyzer, recipe.language)  # type: ignore[arg-type]
        if (function := custom or self.custom_analyzer) is None:
            raise InputError(f"{self.path} was built with a custom analyzer; pass it as analyzer=")
        return make_analyzer(function, None)

    @contextmanager
    def switching_analyzer(self, analyzer: AnalyzerLike | None, old: Snapshot) -> Iterator[None]:
        """Switch to a custom analyzer, which searches need as soon as the commit inside lands."""
        before = self.custom_analyzer
        try:
            self.custom_analyzer = analyzer if callable(analyzer) else before
            yield
        except BaseException:
            if self.snapshot() is old:
                self.custom_analyzer = before
            raise

    def check_open(self) -> None:
        if self._is_closed:
            raise StorageError("the retriever is closed")

    def check_writable(self) -> None:
        self.check_open()
        if self.catalogue.is_read_only:
            raise StorageError(f"{self.path} is read-only; it can be searched, but not changed")

    def close(self) -> None:
        self._is_closed, self._snapshot = True, None
        self.catalogue.close()
        self.folder = Folder(self.path)

    def _put(self, file: SegmentFile, content: IO[bytes]) -> SegmentFile:
        if file.name.endswith(DOCUMENTS) and file.size <= INLINE_BYTES:
            with os_errors(self.path):
                content.seek(0)
                return file._replace(content=content.read())
        self.folder.put(file, content)
        return file

    def _remove_orphans(self) -> None:
        self.folder.keep_only(self.catalogue.segment_names())

    @contextmanager
    def _write_lock(self, folder: Folder) -> Iterator[None]:
        with folder.try_lock(LOCK_NAME, self.timeout) as is_held:
            if not is_held:
                raise StorageError(
                    f"another writer has held {folder.path or 'the index'} for "
                    f"{self.timeout:g} s; try again, or raise timeout="
                )
            yield

    @contextmanager
    def _unchanged(self, action: str) -> Iterator[Snapshot]:
        """Keep writers out. A user who may not take their lock gets an error if one commits."""
        with nullcontext() if self.catalogue.is_read_only else self._write_lock(self.folder):
            snapshot = self.snapshot()
            try:
                yield snapshot
            finally:  # a file that a merge has removed is no damage
                if self.snapshot() is not snapshot:
                    raise StorageError(f"{self.path} changed while being {action}; try again")

    def _refresh(self) -> Snapshot:
        while True:
            manifest = self.catalogue.manifest(old := self._snapshot)
            if old and (old.inode, old.generation) == (manifest.inode, manifest.generation):
                return old
            try:
                snapshot = self._snapshot = self._snapshot_of(manifest)
                return snapshot
            except StorageError:  # perhaps a merge removed a file since the manifest was read
                if self.catalogue.is_current(manifest):
                    raise

    def _snapshot_of(self, manifest: Manifest) -> Snapshot:
        format, inode, generation, settings, updates = manifest
        analyzer, parts = self.analyzer_for(settings.recipe), []
        for update in updates:
            try:
                parts.append(self._updated_part(update, analyzer))
            except StorageError as error:
                if self.faults is None or not self.catalogue.is_current(manifest):
                    raise
                self.faults.append(str(error))
        parts.sort(key=lambda part: -part.passages)
        return Snapshot(format, inode, generation, settings, analyzer, parts)

    def _updated_part(self, update: SegmentUpdate, analyzer: Analyzer) -> Part:
        base, masked, deleted, vectors = update
        part = base if isinstance(base, Part) else self._open(base, analyzer)
        is_in_range = deleted.max(initial=0) < len(part.live)
        if masked != part.masked + deletions_checksum(deleted) or not is_in_range:
            raise damaged(self.folder.describe(part.file), "its deletions do not fit it")
        return (part.without(deleted, masked) if len(deleted) else part).with_vectors(vectors)

    def _open(self, files: list[SegmentFile], analyzer: Analyzer) -> Part:
        file = files[0]
        is_stale = file.stamp != stamp(analyzer)
        arrays = self.folder.arrays(files, verify=is_stale or self.faults is not None)
        if is_stale:
            log.info("Rebuilding %s in memory; the next write, or compact, stores it", file.name)
            entries = migration.entries(self.catalogue.reader, file, arrays)
            arrays = Arrays(build_arrays(entries, analyzer))
        segment = Segment(arrays)
        return Part(files, segment, segment.keywords(), np.ones(len(segment.ids), np.bool_))


@contextmanager
def warn_on_error(consequence: str) -> Iterator[None]:
    """For work after a commit. That commit stands, so an error must not look like its failure."""
    try:
        yield
    except Exception as error:
        log.warning("%s: %s", consequence, error)


def _claim_folder(path: Path) -> None:
    """Make a folder for a new index, or see that nothing in it could be overwritten."""
    with os_errors(path):
        path.mkdir(parents=True, exist_ok=True)
        names = set(os.listdir(path))
    ours = [FILE_NAME + suffix for suffix in ("", "-journal", "-wal", "-shm")]
    if others := names - {*ours, LOCK_NAME, ".DS_Store", ".gitkeep", ".gitignore", "lost+found"}:
        raise StorageError(
            f"{path} holds {min(others)!r} but no usable {FILE_NAME}, so it is not an index; "
            "for a new one, choose an empty folder"
        )


def _refuse_index(path: Path) -> None:
    if os.path.exists(path / FILE_NAME):
        raise StorageError(f"{path} already holds an index; save to a new folder")


def _remove_draft(path: Path) -> None:
    Folder(path).keep_only(set())
    for file in path.glob(f"{DRAFT}*"):
        file.unlink()
