"""An index's files: opening them, taking snapshots, and committing changes."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO

from hybrid_retriever.documents import Array
from hybrid_retriever.errors import InputError, StorageError
from hybrid_retriever.parallel import ThreadLock
from hybrid_retriever.settings import CUSTOM, Recipe, Settings
from hybrid_retriever.store import migration
from hybrid_retriever.store.arrays import Arrays, SegmentFile, damaged
from hybrid_retriever.store.catalogue import FILE_NAME, Catalogue, Changes, Manifest
from hybrid_retriever.store.folder import Folder, os_errors
from hybrid_retriever.store.locks import LOCK_NAME, WriteLock
from hybrid_retriever.store.paid import PaidVectors
from hybrid_retriever.store.schema import FORMAT, mask_sum
from hybrid_retriever.store.segment import Segment, build_arrays, stamp
from hybrid_retriever.store.snapshot import Part, Snapshot
from hybrid_retriever.text.analyzers import Analyzer, AnalyzerLike, make_analyzer

log = logging.getLogger(__name__)


class Store:
    journal = "WAL"  # so that a writer never blocks a reader

    def __init__(self, path: Path | None, analyzer: AnalyzerLike | None, timeout: float) -> None:
        self.path = path
        self.timeout = timeout
        self.folder = Folder(path)
        self.catalogue = Catalogue(path, timeout)
        self.paid = PaidVectors(path, timeout)
        self.custom_analyzer = analyzer if callable(analyzer) else None
        self.faults: list[str] | None = None  # set to a list, it collects damage instead of raising
        self._seen: tuple[Manifest, Snapshot] | None = None
        self._is_closed = False
        self._write_lock = WriteLock(path, timeout)
        self._embedding_lock = WriteLock(path, timeout, "embedding.lock")
        self._refresh_lock = ThreadLock()

    def create(self, settings: Settings) -> bool:
        """Make an empty index, unless there is one already. Says whether it did."""
        if self.catalogue.exists():
            return False
        try:
            if self.path:
                claim_folder(self.path)
        except StorageError:
            if not self.catalogue.exists():  # or another process has just made and filled it
                raise
            return False
        self.check_writable()
        with self._write_lock.held():
            if self.catalogue.exists():
                return False
            self.catalogue.create(settings, self.journal)
            self.folder.sync()
        return True

    def snapshot(self) -> Snapshot:
        """The latest committed state, whichever process committed it."""
        self.check_open()
        if (seen := self._seen) and self.catalogue.is_at(seen[0]):
            return seen[1]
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
        with self._write_lock.held():
            snapshot = self.snapshot()  # a damaged index is refused before anything is removed
            if snapshot.format < FORMAT:
                with self.catalogue.changes():  # which upgrades it
                    pass
                snapshot = self.snapshot()
            self._remove_orphans()  # they may be what filled the disk
            try:
                yield snapshot
            finally:
                with housekeeping("Unused files were left in place"):
                    self._remove_orphans()
                    self.snapshot()  # so that the writer pays for it, and not the next search

    @contextmanager
    def committing(self, staged: Sequence[tuple[SegmentFile, IO[bytes]]] = ()) -> Iterator[Changes]:
        """One transaction, which also publishes the staged segments. Use it within `writing`."""
        for file, content in staged:
            self.folder.put(file, content)
        with self.catalogue.changes() as changes:
            for file, _ in staged:
                changes.add_segment(file)
            yield changes

    def embedding_turn(self, timeout: float) -> AbstractContextManager[bool]:
        """Whether this thread may embed what is pending. It keeps out no writer."""
        return self._embedding_lock.tried(timeout)

    @contextmanager
    def still(self) -> Iterator[Snapshot]:
        """Keep writers out, if this user is allowed to take their lock."""
        with nullcontext() if self.catalogue.is_read_only else self._write_lock.held():
            yield self.snapshot()

    def analyzer_for(self, recipe: Recipe, custom: AnalyzerLike | None = None) -> Analyzer:
        if recipe.analyzer != CUSTOM:
            return make_analyzer(recipe.analyzer, recipe.language)  # type: ignore[arg-type]
        if (function := custom or self.custom_analyzer) is None:
            raise InputError(f"{self.path} was built with a custom analyzer; pass it as analyzer=")
        return make_analyzer(function, None)

    @contextmanager
    def adopting(self, analyzer: AnalyzerLike | None, old: Snapshot) -> Iterator[None]:
        """Switch to a custom analyzer, which searches need as soon as the commit inside lands."""
        before = self.custom_analyzer
        try:
            self.custom_analyzer = analyzer if callable(analyzer) else before
            yield
        except BaseException:
            if self.snapshot() is old:
                self.custom_analyzer = before
            raise

    def verify(self, part: Part) -> None:
        self.folder.read(part.file, verify=True)

    def check_open(self) -> None:
        if self._is_closed:
            raise StorageError("the retriever is closed")

    def check_writable(self) -> None:
        self.check_open()
        if self.catalogue.is_read_only:
            raise StorageError(f"{self.path} is read-only; it can be searched, but not changed")

    def close(self) -> None:
        self._is_closed, self._seen = True, None
        self.catalogue.close()
        self.paid.close()
        self.folder = Folder(self.path)

    def _remove_orphans(self) -> None:
        self.folder.keep_only(self.catalogue.segment_names())

    def _refresh(self) -> Snapshot:
        while True:
            seen = self._seen
            manifest = self.catalogue.manifest(seen[0] if seen else None)
            if seen and seen[0].version == manifest.version:
                return seen[1]
            try:
                snapshot = self._advance(seen[1] if seen else None, manifest)
            except StorageError:  # perhaps a merge removed a file since the manifest was read
                if self.catalogue.is_at(manifest):
                    raise
            else:
                self._seen = manifest._replace(late_vectors={}), snapshot  # the parts have them
                return snapshot

    def _advance(self, old: Snapshot | None, now: Manifest) -> Snapshot:
        analyzer = self.analyzer_for(now.settings.recipe)
        known = {part.file.name: part for part in old.parts} if old else {}
        parts = []
        for name, masked in now.masked.items():
            try:
                part = (
                    self._open(now.files[name], analyzer) if name in now.files else known.get(name)
                )
                if part:
                    part = part.with_vectors(now.late_vectors.get(name, ()))
                    parts.append(self._without(part, now.deletions.get(name), masked))
            except StorageError as error:
                if self.faults is None or not self.catalogue.is_at(now):
                    raise
                self.faults.append(str(error))
        parts.sort(key=lambda part: -part.passages)
        return Snapshot(now.format, now.generation, now.settings, analyzer, parts)

    def _open(self, file: SegmentFile, analyzer: Analyzer) -> Part:
        is_stale = file.stamp != stamp(analyzer)
        segment = Segment(self.folder.arrays(file, verify=is_stale or self.faults is not None))
        if is_stale:
            log.info("Rebuilding %s in memory; the next write, or compact, stores it", file.name)
            stored = map(segment.entry, range(len(segment.ids)))
            entries = [migration.upgraded_entry(entry, file.stamp) for entry in stored]
            segment = Segment(Arrays(build_arrays(entries, analyzer)))
        return Part.whole(file, segment)

    def _without(self, part: Part, deleted: Array | None, masked: int | None) -> Part:
        """`masked` is the checksum of all the part's deletions, if it was stored."""
        found = part.masked + (0 if deleted is None else mask_sum(deleted))
        is_in_range = deleted is None or deleted.max() < len(part.live)
        if masked not in (None, found) or not is_in_range:
            raise damaged(self.folder.describe(part.file), "its deletions do not fit it")
        return part if deleted is None else part.without(deleted, found)


@contextmanager
def housekeeping(consequence: str) -> Iterator[None]:
    """For work after a commit. That commit stands, so an error must not look like its failure."""
    try:
        yield
    except Exception as error:
        log.warning("%s: %s", consequence, error)


def claim_folder(path: Path) -> None:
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
