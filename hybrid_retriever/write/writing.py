"""`add`, `delete` and `reindex`. An add splits and embeds first, and locks only to commit."""

import dataclasses
import marshal
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Any

from hybrid_retriever.documents import AddResult
from hybrid_retriever.errors import InputError, StorageError
from hybrid_retriever.filters.language import Filter
from hybrid_retriever.models.encoders import Embedder
from hybrid_retriever.processes import WorkerPool
from hybrid_retriever.settings import Choice, Settings, Space
from hybrid_retriever.store.catalogue import Changes, refuse_synced
from hybrid_retriever.store.files import damaged, os_errors
from hybrid_retriever.store.records import Record, batches, checked_records
from hybrid_retriever.store.snapshot import Snapshot
from hybrid_retriever.store.store import Store
from hybrid_retriever.text.analyzers import AnalyzerLike
from hybrid_retriever.write.embedding import EmbedderFor, EntryBuilder, catch_up, is_same_model
from hybrid_retriever.write.model_selection import ModelSelector, check_own_vectors, warn_overruled
from hybrid_retriever.write.replacement import Replacement
from hybrid_retriever.write.segments import SegmentWriter, merge_due

Progress = Callable[[int], object]


class RecordSpool:
    """Batches of records in a temporary file. They are read after the last has been appended."""

    def __init__(self, file: IO[bytes], folder: Path | None) -> None:
        self._file = file
        self._folder = folder
        self._sizes: list[int] = []
        self.count = 0

    def append(self, records: Sequence[Record]) -> None:
        if records:
            with os_errors(self._folder):
                self._sizes.append(self._file.write(marshal.dumps(list(map(tuple, records)))))
            self.count += len(records)

    def __iter__(self) -> Iterator[list[Record]]:
        with os_errors(self._folder):
            self._file.seek(0)
            for size in self._sizes:
                yield list(map(Record._make, marshal.loads(self._file.read(size))))


def add(
    store: Store,
    embedder_for: EmbedderFor,
    selector: ModelSelector,
    items: Any,
    progress: Progress | None,
    wait: bool = True,
    replacement: Replacement | None = None,
    by_sync: bool = False,
    pool: WorkerPool | None = None,
) -> AddResult:
    before = store.snapshot_for_write()
    stream = batches(checked_records(items, "; nothing was added"))
    stream = replacement.track(stream) if replacement else stream
    planned, stream = selector.select(before.settings, items, stream)
    embedder = embedder_for(planned.recipe)
    builder = EntryBuilder(store, embedder, planned.space, before.parts, wait, pool)
    total, refused = 0, dict[str, str]()
    with SegmentWriter(store.path, store.analyzer_for(planned.recipe)) as writer:
        written, skipped = (RecordSpool(writer.temporary_file(), store.path) for _ in range(2))

        def write_changed(records: list[Record]) -> list[Record]:
            """Write those that differ from what is stored, and return the others."""
            stored = store.catalogue.digests([record.id for record in records])
            changed = [record for record in records if stored.get(record.id) != record.digest]
            if not by_sync:  # before anything is embedded; the commit checks again
                store.catalogue.refuse_synced([record.id for record in changed])
            check_own_vectors(planned, embedder, changed)
            writer.add_entries(builder.entries(changed))
            written.append(changed)
            return [record for record in records if stored.get(record.id) == record.digest]

        for records in stream:
            skipped.append(unchanged := write_changed(records))
            if wait and unchanged:  # they may be stored, and yet be pending
                sum(catch_up(store, embedder_for, [record.id for record in unchanged], refused))
            total += len(records)
            if progress:
                progress(len(records))
        if not (total or replacement):
            return AddResult()
        writer.flush()
        with store.writing() as now:
            if settings := _settings_to_commit(before.settings, planned, now.settings):
                for records in skipped if now is not before else ():
                    write_changed(records)  # another writer may have changed them since
                gone = replacement.to_remove(now) if replacement else []
                if not (written.count or gone):
                    return AddResult(unchanged=total).with_details(refused=refused)
                settings, updated = builder.with_space(settings, has_pending=now.pending > 0), 0
                with store.committing(writer.flush()) as changes:
                    _remove(store, now, changes, gone, by_sync)
                    for records in written:
                        updated += _remove(store, now, changes, [r.id for r in records], by_sync)
                        changes.put_documents(records)
                    if settings is not now.settings:
                        changes.put_settings(settings)
                    builder.clear_cache(changes)
                merge_due(store, writer.passages + len(gone))
                result = AddResult(written.count - updated, updated, total - written.count)
                builder.warn_of_refused()
                return result.with_details(len(gone), refused | builder.refused)
        warn_overruled()
        documents = map(Record.document, chain.from_iterable(chain(written, skipped)))
        return add(store, embedder_for, selector, documents, None, wait, replacement, by_sync)


def delete(store: Store, ids: Sequence[str], filter: Filter | None, by_sync: bool = False) -> int:
    with store.writing() as snapshot:
        if filter:
            ids = [id for part in snapshot.parts for id in part.within(filter).ids()]
        if not ids:
            return 0
        with store.committing() as changes:
            deleted = _remove(store, snapshot, changes, ids, by_sync)
        merge_due(store, deleted)
    return deleted


def rebuild(
    store: Store,
    old: Snapshot,
    embedder: Embedder,
    analyzer: AnalyzerLike | None,
    choice: Choice,
    same_model: bool,
    progress: Progress | None,
) -> None:
    """Replace all segments with ones made from the stored documents. Use it within `writing`."""
    space = old.settings.space if same_model else Space()
    builder = EntryBuilder(store, embedder, space, old.parts if same_model else [])
    with SegmentWriter(store.path, store.analyzer_for(embedder.recipe, analyzer)) as writer:
        for records in store.records():
            own = next((record for record in records if record.embedding), None)
            if own and embedder.recipe.model and not same_model:
                raise InputError(
                    f"document {own.id!r} was added with its own embedding, which does not fit "
                    "another model; first add such documents again without embeddings"
                )
            writer.add_entries(builder.entries(records))
            if progress:
                progress(len(records))
        settings = builder.with_space(
            Settings(embedder.recipe, old.settings.ranking, space, choice)
        )
        replaced = store.catalogue.segment_names()
        with store.switching_analyzer(analyzer, old), store.committing(writer.flush()) as changes:
            for name in replaced:
                changes.drop_segment(name)
            changes.put_settings(settings)
            builder.clear_cache(changes)
    builder.warn_of_refused()


def _remove(
    store: Store, snapshot: Snapshot, changes: Changes, ids: Sequence[str], by_sync: bool
) -> int:
    if not by_sync:
        refuse_synced(changes.connection, ids)
    deleted, masked = changes.delete_documents(ids), 0
    for part in snapshot.parts if deleted else ():
        if len(documents := part.find(ids)):
            changes.mask(part.file.name, documents)
            masked += len(documents)
    if masked != deleted:  # searches would go on finding a deleted document
        raise damaged(store.path or "the index", "its segments do not match its documents")
    return deleted


def _settings_to_commit(before: Settings, planned: Settings, now: Settings) -> Settings | None:
    """The settings for an add that was `planned`. None if another writer has chosen otherwise."""
    if not before.choice.undecided:
        if not is_same_model(before, now):
            raise StorageError("the index was re-indexed during this add; add again")
        return now
    if (now.recipe, now.choice) == (before.recipe, before.choice):
        return dataclasses.replace(now, recipe=planned.recipe, choice=planned.choice)
    return now if now.recipe == planned.recipe and not now.choice.undecided else None
