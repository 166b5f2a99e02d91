"""An index's files: opening them, taking snapshots, and committing changes."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from io import BytesIO
from pathlib import Path

from hybrid_retriever.errors import InputError, StorageError
from hybrid_retriever.settings import CUSTOM, Recipe, Settings
from hybrid_retriever.store.catalogue import FILE_NAME, Catalogue, Changes, Manifest
from hybrid_retriever.store.database import is_writable
from hybrid_retriever.store.files import Folder, SegmentFile
from hybrid_retriever.store.segment import Segment, build_arrays, stamp
from hybrid_retriever.store.snapshot import Part, Snapshot
from hybrid_retriever.store.staging import Staging
from hybrid_retriever.text.analyzers import Analyzer, AnalyzerLike, make_analyzer

LOCK_NAME = "write.lock"


class Store:
    journal = "WAL"  # so that a writer never blocks a reader

    def __init__(self, path: Path | None, analyzer: AnalyzerLike | None, timeout: float) -> None:
        self.path = path
        self.folder = Folder(path)
        self.catalogue = Catalogue(path, timeout)
        self.custom_analyzer = analyzer if callable(analyzer) else None
        self.faults: list[str] | None = None  # set to a list, it collects damage instead of raising
        self._timeout = timeout
        self._snapshot: Snapshot | None = None
        self._settings_json = ""
        self._is_closed = False
        self._locks: dict[tuple[int, str], threading.Lock] = {}

    def create(self, settings: Settings) -> bool:
        """Make an empty index, unless there is one already. Says whether it did."""
        if self.catalogue.exists():
            return False
        if self.path:
            with self.os_errors():
                claim_folder(self.path)
        with self._write_lock():
            if self.catalogue.exists():
                return False
            self.catalogue.create(settings, self.journal)
            self.folder.sync()
        return True

    def snapshot(self) -> Snapshot:
        """The latest committed state, whichever process committed it."""
        self.check_open()
        seen = self._snapshot
        # In memory only this object commits, and it has refreshed by the time a write returns.
        if seen and (self.path is None or seen.generation == self.catalogue.generation()):
            return seen
        return self._refresh()

    @contextmanager
    def writing(self) -> Iterator[Snapshot]:
        """Hold the write lock. The snapshot stays current until this thread commits."""
        with self._write_lock():
            try:
                yield self._refresh()
            finally:
                self.folder.keep_only({*self.catalogue.segment_names()})
                self._refresh()

    @contextmanager
    def committing(self, staging: Staging | None = None) -> Iterator[Changes]:
        """One transaction, which also publishes the staged segments. Use it within `writing`."""
        staged = staging.seal() if staging else []
        for file, content in staged:
            self.folder.put(file, content)
        with self.catalogue.changes() as changes:
            for file, _ in staged:
                changes.add_segment(file)
            yield changes
        self._refresh()

    def save(self, path: Path) -> None:
        with self.os_errors(), nullcontext() if self.is_read_only else self._write_lock():
            if (path / FILE_NAME).exists():
                raise StorageError(f"{path} already holds an index; save to a new folder")
            claim_folder(path)
            copy, draft = Folder(path), path / (FILE_NAME + ".draft")
            try:
                self.catalogue.copy_to(draft)
                for part in self._refresh().parts:
                    copy.put(part.file, BytesIO(self.folder.read(part.file, verify=True)))
                with draft.open("r+b") as written:
                    os.fsync(written.fileno())
            except BaseException:
                copy.keep_only(set())
                draft.unlink(missing_ok=True)
                raise
            draft.rename(path / FILE_NAME)  # only now is it an index
            copy.sync()

    def analyzer_for(self, recipe: Recipe) -> Analyzer:
        if recipe.analyzer != CUSTOM:
            return make_analyzer(recipe.analyzer, recipe.language)  # type: ignore[arg-type]
        if self.custom_analyzer is None:
            raise InputError(f"{self.path} was built with a custom analyzer; pass it as analyzer=")
        return make_analyzer(self.custom_analyzer, None)

    @contextmanager
    def analyzing_with(self, analyzer: AnalyzerLike | None) -> Iterator[None]:
        """Adopt a new custom analyzer, unless the work inside fails."""
        before = self.custom_analyzer
        self.custom_analyzer = analyzer if callable(analyzer) else before
        try:
            yield
        except BaseException:
            self.custom_analyzer = before
            raise

    def verify(self, part: Part) -> None:
        self.folder.read(part.file, verify=True)

    @property
    def is_read_only(self) -> bool:
        return bool(self.catalogue.path and not is_writable(self.catalogue.path))

    def check_open(self) -> None:
        if self._is_closed:
            raise StorageError("the retriever is closed")

    def check_writable(self) -> None:
        self.check_open()
        if self.is_read_only:
            raise StorageError(f"{self.path} is read-only; it can be searched, but not changed")

    @contextmanager
    def os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = error.filename or self.path
            raise StorageError(f"cannot use {where}: {error.strerror or error}") from error

    def close(self) -> None:
        self._is_closed, self._snapshot = True, None
        self.catalogue.close()
        self.folder = Folder(self.path)

    def _refresh(self) -> Snapshot:
        with self._thread_lock("refresh"), self.os_errors():
            while True:
                old = self._snapshot
                known = {part.file.name: part for part in old.parts} if old else {}
                manifest = self.catalogue.manifest(known, old.generation if old else -1)
                if old and old.generation == manifest.generation:
                    return old
                try:
                    self._snapshot = self._advance(old, known, manifest)
                except StorageError:  # perhaps a merge removed a file since the manifest was read
                    if self.catalogue.generation() == manifest.generation:
                        raise
                else:
                    self._settings_json = manifest.settings
                    return self._snapshot

    def _advance(self, old: Snapshot | None, known: dict[str, Part], now: Manifest) -> Snapshot:
        unchanged = old and now.settings == self._settings_json
        settings = (
            old.settings if old and unchanged else Settings.from_dict(json.loads(now.settings))
        )
        analyzer = self.analyzer_for(settings.recipe)
        parts = []
        for name in now.names:
            try:
                part = known.get(name) or self._open_part(now.files[name], analyzer)
            except StorageError as error:
                if self.faults is None:
                    raise
                self.faults.append(str(error))
                continue
            parts.append(part.without(now.deletions[name]) if name in now.deletions else part)
        parts.sort(key=lambda part: -part.passages)
        return Snapshot(now.generation, settings, analyzer, parts)

    def _open_part(self, file: SegmentFile, analyzer: Analyzer) -> Part:
        name = str(self.path / file.name) if self.path else file.name
        segment = Segment(name, self.folder.arrays(file, verify=self.faults is not None))
        if file.stamp != stamp(analyzer):  # rebuilt in memory; the next write stores the result
            arrays = build_arrays(map(segment.entry, range(len(segment.ids))), analyzer)
            segment = Segment(name, arrays)
        return Part(file, segment)

    @contextmanager
    def _write_lock(self) -> Iterator[None]:
        self.check_writable()
        busy = StorageError(
            f"another writer has held {self.path or 'the index'} for {self._timeout:g} s; "
            "try again, or raise timeout="
        )
        if self.path is None:
            if not (lock := self._thread_lock("write")).acquire(timeout=self._timeout):
                raise busy
            try:
                yield
            finally:
                lock.release()
            return
        from filelock import FileLock, Timeout

        with self.os_errors():
            try:
                held = FileLock(self.path / LOCK_NAME).acquire(self._timeout, poll_interval=0.005)
            except Timeout:
                raise busy from None
            with held:
                yield

    def _thread_lock(self, purpose: str) -> threading.Lock:
        """By process: a forked child would inherit a lock, but not the thread that holds it."""
        return self._locks.setdefault((os.getpid(), purpose), threading.Lock())


def claim_folder(path: Path) -> None:
    path.mkdir(parents=True, exist_ok=True)
    ours = (FILE_NAME, LOCK_NAME, ".DS_Store", ".gitkeep", "lost+found")
    if others := sorted(name for name in os.listdir(path) if not name.startswith(ours)):
        raise StorageError(
            f"{path} holds {others[0]!r} but no usable {FILE_NAME}, so it is not an index; "
            "for a new one, choose an empty folder"
        )
