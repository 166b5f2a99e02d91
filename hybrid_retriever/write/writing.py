"""The way in: check, split, embed and stage outside the write lock, then commit briefly."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

from hybrid_retriever.documents import AddResult
from hybrid_retriever.errors import InputError, StorageError
from hybrid_retriever.filters.language import Filter
from hybrid_retriever.models.encoders import Embedder
from hybrid_retriever.settings import Choice, Recipe, Settings, Space
from hybrid_retriever.store.arrays import damaged
from hybrid_retriever.store.catalogue import Changes, refuse_synced
from hybrid_retriever.store.records import Record, batches
from hybrid_retriever.store.snapshot import Snapshot
from hybrid_retriever.store.store import Store
from hybrid_retriever.text.analyzers import AnalyzerLike
from hybrid_retriever.write import merging
from hybrid_retriever.write.catching_up import catch_up
from hybrid_retriever.write.choosing import Chooser, check_own_vectors, report_overruled
from hybrid_retriever.write.intake import checked_records
from hybrid_retriever.write.preparing import Preparer, known_vectors
from hybrid_retriever.write.replacing import Replacement
from hybrid_retriever.write.staging import Staging

Progress = Callable[[int], object]
EmbedderFor = Callable[[Recipe], Embedder]


def add(
    store: Store,
    embedder_for: EmbedderFor,
    chooser: Chooser,
    items: Any,
    progress: Progress | None,
    wait: bool = True,
    replacement: Replacement | None = None,
    by_sync: bool = False,
) -> AddResult:
    before = store.snapshot_for_write()
    stream = batches(checked_records(items, "; nothing was added"))
    stream = replacement.watching(stream) if replacement else stream
    planned, stream = chooser.decide(before.settings, items, stream)
    embedder = embedder_for(planned.recipe)
    preparer = Preparer(embedder, planned.space, partial(known_vectors, before), wait, store.paid)
    total = 0
    with Staging(store.path, store.analyzer_for(planned.recipe)) as staging:

        def stage(records: list[Record]) -> list[Record]:
            """Stage those that differ from what is stored, and return the others."""
            stored = store.catalogue.digests([record.id for record in records])
            changed = [record for record in records if stored.get(record.id) != record.digest]
            if not by_sync:  # before anything is embedded; the commit checks again
                store.catalogue.refuse_synced([record.id for record in changed])
            check_own_vectors(planned, embedder, changed)
            staging.add_entries(preparer.entries(changed))
            staging.add_records(changed, changed=True)
            return [record for record in records if stored.get(record.id) == record.digest]

        for records in stream:
            unchanged = stage(records)
            staging.add_records(unchanged, changed=False)
            if wait and unchanged:  # they may be stored, and yet be pending
                sum(catch_up(store, embedder_for, [record.id for record in unchanged]))
            total += len(records)
            if progress:
                progress(len(records))
        if not (total or replacement):
            return AddResult()
        staging.seal()
        with store.writing() as now:
            if settings := _to_commit(before.settings, planned, now.settings):
                if now is not before:  # what was unchanged may not be any more
                    for records in staging.records(changed=False):
                        stage(records)
                gone = replacement.to_remove(now) if replacement else []
                if not (staging.seal() or gone):
                    return AddResult(unchanged=total)
                settings = preparer.settle(settings, has_pending=now.pending > 0)
                written, updated = _commit(store, now, staging, settings, gone, by_sync)
                preparer.release()
                merging.tidy(store, staging.passages + len(gone))
                result = AddResult(written - updated, updated, total - written)
                return result.with_removed(len(gone))
        report_overruled()
        staged = chain(*(staging.records(changed) for changed in (True, False)))
        documents = map(Record.document, chain.from_iterable(staged))
        return add(store, embedder_for, chooser, documents, None, wait, replacement, by_sync)


def delete(store: Store, ids: Sequence[str], filter: Filter | None, by_sync: bool = False) -> int:
    with store.writing() as snapshot:
        if filter:
            ids = [id for part in snapshot.parts for id in part.within(filter).ids()]
        if not ids:
            return 0
        with store.committing() as changes:
            deleted = _remove(store, snapshot, changes, ids, by_sync)
        merging.tidy(store, deleted)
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
    known = partial(known_vectors, old) if same_model else None
    preparer = Preparer(embedder, space, known, paid=store.paid)
    with Staging(store.path, store.analyzer_for(embedder.recipe, analyzer)) as staging:
        for records in batches(store.catalogue.records()):
            own = next((record for record in records if record.embedding), None)
            if own and embedder.recipe.model and not same_model:
                raise InputError(
                    f"document {own.id!r} brought its own embedding, which another model "
                    "cannot match; add such documents again without one first"
                )
            staging.add_entries(preparer.entries(records))
            if progress:
                progress(len(records))
        settings = preparer.settle(Settings(embedder.recipe, old.settings.ranking, space, choice))
        replaced = store.catalogue.segment_names()
        with store.adopting(analyzer, old), store.committing(staging.seal()) as changes:
            for name in replaced:
                changes.drop_segment(name)
            changes.put_settings(settings)
    preparer.release()


def _commit(
    store: Store,
    now: Snapshot,
    staging: Staging,
    settings: Settings,
    gone: Sequence[str],
    by_sync: bool,
) -> tuple[int, int]:
    """How many documents were written, and how many of them replaced one."""
    written = updated = 0
    with store.committing(staging.seal()) as changes:
        _remove(store, now, changes, gone, by_sync)
        for records in staging.records(changed=True):
            written += len(records)
            updated += _remove(store, now, changes, [record.id for record in records], by_sync)
            changes.put_documents(records)
        if settings is not now.settings:
            changes.put_settings(settings)
    return written, updated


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


def _to_commit(before: Settings, planned: Settings, now: Settings) -> Settings | None:
    """The settings for an add that was `planned`. None if another writer has chosen otherwise."""
    if not before.choice.undecided:
        if now.recipe != before.recipe or before.space.probe not in (None, now.space.probe):
            raise StorageError("the index was re-indexed during this add; add again")
        return now
    if (now.recipe, now.choice) == (before.recipe, before.choice):
        return dataclasses.replace(now, recipe=planned.recipe, choice=planned.choice)
    return now if now.recipe == planned.recipe and not now.choice.undecided else None
