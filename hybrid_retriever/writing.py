"""The way in: check, split, embed and stage outside the write lock, then commit briefly."""

import dataclasses
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from hybrid_retriever.dense.encoders import Embedder
from hybrid_retriever.dense.vectors import unit_vector
from hybrid_retriever.documents import AddResult, Array, Document, Passage
from hybrid_retriever.errors import InputError, StorageError
from hybrid_retriever.settings import Settings, Space
from hybrid_retriever.store import merging
from hybrid_retriever.store.catalogue import Changes
from hybrid_retriever.store.filters import Filter
from hybrid_retriever.store.records import Record, to_record
from hybrid_retriever.store.segment import Embedded, Entry, fingerprint
from hybrid_retriever.store.snapshot import Part, Snapshot
from hybrid_retriever.store.staging import Staging
from hybrid_retriever.store.store import Store
from hybrid_retriever.text.languages import is_foreign

BATCH_DOCUMENTS = 256
BATCH_CHARACTERS = 1_000_000
BATCH_PASSAGES = 256  # for one call of the encoder
WITHOUT_VECTOR = Embedded()

Progress = Callable[[int], object]


def add(store: Store, embedder: Embedder, items: Any, progress: Progress | None) -> AddResult:
    store.check_writable()
    before = store.snapshot()
    preparer = Preparer(embedder, before.settings.space, before)
    total = 0
    with Staging(store.path, before.analyzer) as staging:

        def stage(records: list[Record], again: bool = False) -> None:
            stored = store.catalogue.digests([record.id for record in records])
            changed = [record for record in records if stored.get(record.id) != record.digest]
            entries = preparer.entries(changed)
            with store.os_errors():
                staging.add_entries(entries)
                staging.add_records(changed, changed=True)
                if not again:
                    same = [record for record in records if stored.get(record.id) == record.digest]
                    staging.add_records(same, changed=False)

        for records in batches(checked_records(items)):
            stage(records)
            total += len(records)
            if progress:
                progress(len(records))
        with store.os_errors():
            staging.seal()
        with store.writing() as now:
            if now.settings.recipe != embedder.recipe:
                raise StorageError("the index was re-indexed during this add; add again")
            if now.generation != before.generation:  # what was unchanged may not be any more
                for records in staging.records(changed=False):
                    stage(records, again=True)
            if not staging.seal():
                return AddResult(unchanged=total)
            settings = preparer.settle(now.settings)
            written = updated = 0
            with store.committing(staging) as changes:
                for records in staging.records(changed=True):
                    written += len(records)
                    updated += _mask(changes, now, [record.id for record in records])
                    changes.put_documents(records)
                if settings is not now.settings:
                    changes.put_settings(settings)
            merging.tidy(store)
    return AddResult(written - updated, updated, total - written)


def delete(store: Store, ids: Sequence[str], filter: Filter | None) -> int:
    with store.writing() as snapshot:
        if filter:
            ids = [id for part in snapshot.parts for id in _matching_ids(part, filter)]
        with store.committing() as changes:
            deleted = _mask(changes, snapshot, ids)
            changes.delete_documents(ids)
        merging.tidy(store)
    return deleted


def rebuild(store: Store, embedder: Embedder, same_model: bool, progress: Progress | None) -> None:
    """Replace all segments with ones made from the stored documents, by the embedder's recipe."""
    with store.writing() as old:
        space = old.settings.space if same_model else Space()
        preparer = Preparer(embedder, space, old if same_model else None)
        with Staging(store.path, store.analyzer_for(embedder.recipe)) as staging:
            for records in batches(store.catalogue.records()):
                if not same_model and (own := next((r for r in records if r.embedding), None)):
                    raise InputError(
                        f"document {own.id!r} brought its own embedding, which another model "
                        "cannot match; add such documents again without one first"
                    )
                staging.add_entries(preparer.entries(records))
                if progress:
                    progress(len(records))
            replaced = store.catalogue.segment_names()
            with store.committing(staging) as changes:
                for name in replaced:
                    changes.drop_segment(name)
                settings = Settings(embedder.recipe, old.settings.ranking, space)
                changes.put_settings(preparer.settle(settings))


class Preparer:
    """Splits and embeds the documents of one write. Vectors that `known` holds are used again."""

    def __init__(self, embedder: Embedder, space: Space, known: Snapshot | None) -> None:
        self._embedder = embedder
        self._space = space
        self._known = known
        self._has_seen_model = False

    def entries(self, records: Sequence[Record]) -> list[Entry]:
        entries: list[Entry] = []
        inputs: list[tuple[list[Embedded], str]] = []
        chunker = None  # needs the model, which documents with their own vectors do not
        for record in records:
            embedded: list[Embedded] = []
            if record.embedding:
                passages = [Passage(0, len(record.text))]
                embedded.append(Embedded(self._own_vector(record)))
            else:
                chunker = chunker or self._embedder.chunker()
                document = Document(record.text, title=record.title, markup=record.markup)
                passages = chunker.split(document)
                if self._embedder.recipe.model:
                    inputs += [(embedded, chunker.encoder_input(document, p)) for p in passages]
                else:
                    embedded += [WITHOUT_VECTOR] * len(passages)
            id, _, _, _, title, metadata, text = record
            entries.append(Entry(id, title, metadata, text, passages, embedded))
        for first in range(0, len(inputs), BATCH_PASSAGES):
            batch = inputs[first : first + BATCH_PASSAGES]
            made = self._embed({text: fingerprint(text) for _, text in batch if text})
            for embedded, text in batch:
                embedded.append(made.get(text, WITHOUT_VECTOR))
        return entries

    def settle(self, settings: Settings) -> Settings:
        """`settings`, with the vector space that this write found, if they do not have it yet."""
        stored, found = settings.space, self._space
        if stored.dimension and found.dimension not in (None, stored.dimension):
            raise InputError(
                f"these vectors have {found.dimension} dimensions; the index has {stored.dimension}"
            )
        if stored.probe and self._has_seen_model:
            self._embedder.check(stored)
        if stored.probe or found == stored or not found.dimension:
            return settings
        return dataclasses.replace(settings, space=found)

    def _own_vector(self, record: Record) -> Array:
        name = f"the embedding of {record.id!r}"
        vector = unit_vector(name, record.vector(), self._space.dimension)
        if not self._space.dimension:
            self._space = Space(len(vector))
        return vector

    def _embed(self, fingerprints: dict[str, bytes]) -> dict[str, Embedded]:
        vectors = self._known.vectors_of([*fingerprints.values()]) if self._known else {}
        if new := [text for text, key in fingerprints.items() if key not in vectors]:
            made = self._embedder.embed(new, self._space, queries=False)
            vectors.update(zip(map(fingerprints.__getitem__, new), made, strict=True))
            if not self._has_seen_model and not self._space.probe:
                self._space = self._embedder.space(made.shape[1])
            self._has_seen_model = True
        languages = tuple(self._space.languages)
        return {
            text: Embedded(vectors[key], key, bool(is_foreign(text, languages)))
            for text, key in fingerprints.items()
        }


def checked_records(items: Any) -> Iterator[Record]:
    """Refuses a bad item, or a repeated id, by its position. Equal items without ids collapse."""
    if isinstance(items, str | bytes | Mapping | Document) or not isinstance(items, Iterable):
        items = [items]
    with closing(SeenIds()) as seen:
        for position, item in enumerate(items):
            try:
                record, has_id = to_record(item)
                if seen.is_new(record.id):
                    yield record
                elif has_id:
                    raise InputError("its id came earlier in the same call")
            except InputError as error:
                id = item.get("id") if isinstance(item, Mapping) else getattr(item, "id", None)
                name = f"item {position} (id {id!r:.80})" if id else f"item {position}"
                raise InputError(f"{name}: {error}; nothing was added") from None


class SeenIds:
    """A set that spills to a temporary database, so that a stream's memory stays bounded."""

    def __init__(self) -> None:
        self._recent: set[str] = set()
        self._spilled: sqlite3.Connection | None = None

    def is_new(self, id: str) -> bool:
        if id in self._recent:
            return False
        if len(self._recent) < 500_000:
            self._recent.add(id)
            return True
        if self._spilled is None:
            self._spilled = sqlite3.connect("")
            self._spilled.execute("CREATE TABLE seen (id TEXT PRIMARY KEY) WITHOUT ROWID")
        return bool(self._spilled.execute("INSERT OR IGNORE INTO seen VALUES (?)", [id]).rowcount)

    def close(self) -> None:
        if self._spilled:
            self._spilled.close()


def batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    characters = 0
    for record in records:
        batch.append(record)
        characters += len(record.text)
        if len(batch) == BATCH_DOCUMENTS or characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _mask(changes: Changes, snapshot: Snapshot, ids: Sequence[str]) -> int:
    count = 0
    for part in snapshot.parts:
        if len(documents := part.find(ids)):
            changes.mask(part.file.name, documents)
            count += len(documents)
    return count


def _matching_ids(part: Part, filter: Filter) -> list[str]:
    return [id.decode() for id in part.segment.ids[np.flatnonzero(part.matching(filter))].tolist()]
