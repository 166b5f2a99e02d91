"""Gives passages their vectors, during a write or in `catch_up`. No text is embedded twice."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import accumulate, chain, groupby
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from hybrid_retriever.dense.vectors import unit_vector
from hybrid_retriever.documents import Array, Document, Passage
from hybrid_retriever.errors import InputError, PassagesRefused, StorageError
from hybrid_retriever.models.base import PROBE, Outcome, TextRefused
from hybrid_retriever.models.encoders import Embedder
from hybrid_retriever.parallel import cached_property
from hybrid_retriever.processes import WorkerPool
from hybrid_retriever.settings import Recipe, Settings, Space
from hybrid_retriever.store import embedding_cache
from hybrid_retriever.store.catalogue import Changes
from hybrid_retriever.store.document_store import embedding_residual
from hybrid_retriever.store.records import Record
from hybrid_retriever.store.segment import NO_FINGERPRINT, Embedded, Entry, fingerprint
from hybrid_retriever.store.snapshot import Part, Snapshot
from hybrid_retriever.store.store import Store
from hybrid_retriever.text.chunking import Chunker, split_each
from hybrid_retriever.text.language_detection import is_foreign
from hybrid_retriever.write.segments import SegmentWriter, store_completed

log = logging.getLogger(__name__)

EmbedderFor: TypeAlias = Callable[[Recipe], Embedder]

BATCH_PASSAGES = 256  # for one call of the encoder
STEP_SECONDS = 2.0  # what an interruption may lose; a commit takes a hundredth of that
FIRST_STEP, LARGEST_STEP = 8_000, 8_000_000  # characters
HOSTED_STEP = 1_000_000  # enough for all parallel requests; the cache outlasts an interruption
PASSAGE_OVERHEAD = 100  # characters: its title, and what an encoder spends on any text
FASTEST_GROWTH = 4
SPLIT_CHARACTERS = 50_000  # in one task of a worker: enough to outweigh handing it over


class EntryBuilder:
    """Splits and embeds the documents of one write.

    It reuses the vectors that `parts` have. Unless it is to `wait`, it leaves the others pending.
    A hosted model's vectors are cached as they arrive, for the next try if this write fails.
    """

    def __init__(
        self,
        store: Store,
        embedder: Embedder,
        space: Space,
        parts: list[Part],
        wait: bool = True,
        pool: WorkerPool | None = None,
    ) -> None:
        self._database = store.catalogue.writer
        self._embedder = embedder
        self._space = space
        self._parts = parts
        self._wait = wait
        self._pool = pool
        self._cache_owner = ""
        self._cached_keys: list[bytes] = []
        self._has_left_pending = False
        self.has_run_model = False
        self.refusals: dict[bytes, str] = {}  # by fingerprint, the cause
        self.refused: dict[str, str] = {}  # likewise, by the id of a document

    def entries(self, records: Sequence[Record]) -> list[Entry]:
        texts: dict[bytes, str] = {}
        documents = [record.document() for record in records if not record.embedding]
        split = zip(documents, self._split(documents), strict=True)
        entries = [
            self._own_entry(record)
            if record.embedding
            else self._entry(record, *next(split), texts)
            for record in records
        ]
        made = self.embed(texts)
        return [self.completed(entry, made) for entry in entries]

    def completed(self, entry: Entry, made: Mapping[bytes, Embedded]) -> Entry:
        """A refused passage loses its fingerprint, so that it is not pending for ever."""
        embedded = [made.get(each.fingerprint, each) for each in entry.embedded]
        for row, each in enumerate(embedded if self.refusals else ()):
            if each.vector is None and each.fingerprint in self.refusals:
                self.refused[entry.id], embedded[row] = self.refusals[each.fingerprint], Embedded()
        return entry._replace(embedded=embedded)

    def embed(self, texts: Mapping[bytes, str]) -> dict[bytes, Embedded]:
        """By fingerprint. Those that are left pending, or are refused, are missing."""
        vectors: dict[bytes, Array] = {}
        for part in self._parts if texts else ():
            with suppress(StorageError):  # the model can make damaged vectors again
                vectors |= part.segment.vectors_of([*texts])
        new = {key: text for key, text in texts.items() if key not in vectors}
        if not self._wait:
            self._has_left_pending |= bool(new)
        elif new:
            vectors |= (
                self._embed_hosted(new) if self._embedder.is_hosted else self._embed_local(new)
            )
        languages = tuple(self._space.languages)
        return {
            key: Embedded(vector, key, bool(is_foreign(texts[key], languages)))
            for key, vector in vectors.items()
        }

    def with_space(self, settings: Settings, has_pending: bool = False) -> Settings:
        """`settings`, with the vector space that this write found, if they do not have it yet."""
        if (has_pending or self._has_left_pending) and not self.has_run_model:
            self._check_model_dimension(settings.space)
        stored, found = settings.space, self._space
        if stored.dimension and found.dimension not in (None, stored.dimension):
            raise InputError(
                f"these vectors have {found.dimension} dimensions; the index has {stored.dimension}"
            )
        if stored.probe and self.has_run_model:
            self._embedder.check(stored, found.signature)  # no request while writers are kept out
        if stored.probe or found == stored or not found.dimension:
            return settings
        return dataclasses.replace(settings, space=found)

    def warn_of_refused(self) -> None:
        """After the commit that stores them."""
        if self.refused:
            log.warning("%s", PassagesRefused(self.refused))

    def clear_cache(self, changes: Changes) -> None:
        """In the commit that stores this write's vectors."""
        embedding_cache.remove(changes.connection, self._cache_owner, self._cached_keys)

    @cached_property
    def _chunker(self) -> Chunker:
        """It needs the model, which documents with their own vectors do not."""
        return self._embedder.chunker()

    def _split(self, documents: list[Document]) -> list[list[Passage]]:
        if not documents:
            return []
        here = partial(split_each, lambda: self._chunker)
        if not self._pool or not (new_chunker := self._embedder.portable(self._chunker)):
            return here(documents)
        starts = accumulate((len(each.text) for each in documents), initial=0)
        by_start = groupby(documents, lambda _: next(starts) // SPLIT_CHARACTERS)
        groups = [list(group) for _, group in by_start]
        return list(chain(*self._pool.map(partial(split_each, new_chunker), here, groups)))

    def _own_entry(self, record: Record) -> Entry:
        id, _, markup, _, title, metadata, text = record
        unit = self._own_vector(record)
        passages, residual = [Passage(0, len(text))], embedding_residual(record, unit)
        return Entry(id, title, metadata, text, passages, [Embedded(unit)], markup, residual)

    def _entry(
        self, record: Record, document: Document, passages: list[Passage], texts: dict[bytes, str]
    ) -> Entry:
        """An entry whose passages are pending. Their encoder inputs are added to `texts`."""
        id, _, markup, _, title, metadata, text = record
        chunker, embedded = self._chunker, []
        for passage in passages:
            key = NO_FINGERPRINT
            if self._embedder.recipe.model and (given := chunker.encoder_input(document, passage)):
                texts[key := fingerprint(given)] = given
            embedded.append(Embedded(None, key))
        return Entry(id, title, metadata, text, passages, embedded, markup)

    def _embed_local(self, texts: Mapping[bytes, str]) -> dict[bytes, Array]:
        inputs, vectors = list(texts.values()), list[Array]()
        for first in range(0, len(inputs), BATCH_PASSAGES):
            vectors.extend(self._run_model(inputs[first : first + BATCH_PASSAGES]))
        return dict(zip(texts, vectors, strict=True))

    def _embed_hosted(self, texts: Mapping[bytes, str]) -> dict[bytes, Array]:
        embedder = self._embedder
        if not self._space.probe:
            self._space = embedder.space(self._space.dimension)
        self.has_run_model = True
        self._cached_keys += texts
        recipe, probe = embedder.recipe, self._space.probe
        name = f"{(recipe.model, recipe.document_prompt or '')}{recipe.request_fields or ''}"
        with self._database.transaction("IMMEDIATE") as connection:
            owner = self._cache_owner or embedding_cache.register_model(
                connection, name, probe or ()
            )
            self._cache_owner, cached = owner, embedding_cache.find(connection, owner, texts)
        vectors: dict[bytes, Any] = {each.fingerprint: each.vector for each in cached}
        keys = [key for key in texts if key not in vectors and key not in self.refusals]

        def keep(first: int, outcomes: list[Outcome]) -> None:
            with self._database.transaction("IMMEDIATE") as connection:
                for key, outcome in zip(keys[first:], outcomes, strict=False):
                    if isinstance(outcome, TextRefused):
                        self.refusals[key] = str(outcome)
                    else:
                        vectors[key] = outcome
                        embedding_cache.put(connection, owner, [Embedded(outcome, key)])

        if keys:
            with suppress(TextRefused):
                embedder.embed([texts[key] for key in keys], self._space, queries=False, keep=keep)
        return vectors

    def _own_vector(self, record: Record) -> Array:
        name = f"the embedding of {record.id!r}"
        vector = unit_vector(name, record.vector(), self._space.dimension)
        if not self._space.dimension:
            self._space = Space(len(vector))
        return vector

    def _run_model(self, texts: Sequence[str]) -> Array:
        vectors = self._embedder.embed(texts, self._space, queries=False)
        if not self.has_run_model and not self._space.probe:
            self._space = self._embedder.space(vectors.shape[1])
        self.has_run_model = True
        return vectors

    def _check_model_dimension(self, stored: Space) -> None:
        """The user's own vectors must not fix a dimension that the pending ones will lack."""
        is_from_model = stored.probe or (stored.dimension and self._embedder.recipe.custom_model)
        if self._space.dimension and not is_from_model:
            self._run_model([PROBE])


def is_same_model(before: Settings, now: Settings) -> bool:
    """Whether vectors that were made `before` may be committed `now`."""
    return now.recipe == before.recipe and before.space.probe in (None, now.space.probe)


def catch_up(
    store: Store, embedder_for: EmbedderFor, ids: Sequence[str] | None, refused: dict[str, str]
) -> Iterator[int]:
    """Embed all that is pending, or that of `ids`. Yields how many passages each step finished.

    Documents with a passage that a hosted model refuses are added to `refused`.

    Processes take turns, so that nothing is embedded twice, and they count each other's work. With
    `ids`, an add is waiting, which must not queue behind the whole index.
    """

    def pending() -> int:
        return sum(len(_pending_rows(part, ids)) for part in store.snapshot().parts)

    store.check_writable()
    size = FIRST_STEP
    while left := pending():
        turn = nullcontext(True) if ids else store.folder.try_lock("embedding.lock", STEP_SECONDS)
        with turn as is_mine:
            if is_mine:
                size = catch_up_step(store, embedder_for, ids, refused, size)
        yield max(0, left - pending())


def catch_up_step(
    store: Store,
    embedder_for: EmbedderFor,
    ids: Sequence[str] | None,
    refused: dict[str, str],
    size: int,
) -> int:
    """Embed about `size` characters, outside the write lock. Returns the size of the next step."""
    before = store.snapshot_for_write()
    # One segment after another, so that few vectors wait in the catalogue; the newest text first.
    part = next((part for part in reversed(before.parts) if len(_pending_rows(part, ids))), None)
    if part is None:
        return size
    embedder = embedder_for(before.settings.recipe)
    size = HOSTED_STEP if embedder.is_hosted else size
    segment, rows = part.segment, _pending_rows(part, ids)
    starts, ends = segment.spans[rows, :2].T
    characters = np.cumsum(ends - starts + PASSAGE_OVERHEAD)
    rows = rows[: characters.searchsorted(size) + 1]
    chunker, keys = embedder.chunker(), segment.arrays["fingerprints"]
    texts = {
        bytes(keys[row]): chunker.encoder_input_of(segment.title(row), *segment.read(row))
        for row in rows.tolist()
    }

    builder = EntryBuilder(store, embedder, before.settings.space, before.parts)
    started = time.monotonic()
    made = builder.embed(texts)
    speed = characters[len(rows) - 1] / max(time.monotonic() - started, 1e-6)
    with store.writing() as now:
        if is_same_model(before.settings, now.settings):
            _commit_vectors(store, now, builder, list(made.values()))
            if builder.refusals:
                _commit_refusals(store, builder)
                refused |= builder.refused
            store_completed(store)
    # Vectors that were reused took no time, and tell nothing of the encoder's speed.
    growth = FASTEST_GROWTH if builder.has_run_model else 1
    return int(min(speed * STEP_SECONDS, growth * size, LARGEST_STEP))


def _commit_vectors(
    store: Store, now: Snapshot, builder: EntryBuilder, made: list[Embedded]
) -> None:
    """Passages are found again by their fingerprints, as other writers may have moved them."""
    settings = builder.with_space(now.settings)
    keys = np.array([each.fingerprint for each in made], "S")
    with store.committing() as changes:
        builder.clear_cache(changes)
        for part in filter(attrgetter("pending"), now.parts):
            needed = (made[at] for at in np.unique(part.segment.find_pending(keys)[0]))
            embedding_cache.put(changes.connection, part.file.name, needed, changes.generation)
        if settings is not now.settings:
            changes.put_settings(settings)


def _commit_refusals(store: Store, builder: EntryBuilder) -> None:
    """Move documents with a refused passage to a new segment, in which that is not pending."""
    now, keys, moved = store.snapshot(), np.array([*builder.refusals]), {}
    with SegmentWriter(store.path, now.analyzer) as writer:
        for part in now.parts:
            owners = np.unique(part.segment.owners[part.segment.find_pending(keys)[1]])
            if len(documents := owners[part.live[owners]]):
                moved[part.file.name] = documents
                entries = map(part.segment.entry, documents.tolist())
                writer.add_entries(builder.completed(entry, {}) for entry in entries)
        with store.committing(writer.flush()) as changes:
            for name, documents in moved.items():
                changes.mask(name, documents)
    builder.warn_of_refused()


def _pending_rows(part: Part, ids: Sequence[str] | None) -> Array:
    if not part.pending:
        return np.empty(0, np.int64)
    if ids is None:
        return np.flatnonzero(part.allowed_of(part.segment.is_pending))
    rows = part.segment.rows(part.find(ids).tolist())
    pending: Array = rows[part.segment.is_pending[rows]]
    return pending
