"""Turns checked documents into passages with vectors. No text is embedded twice."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from hybrid_retriever.dense.vectors import unit_vector
from hybrid_retriever.documents import Array, Passage
from hybrid_retriever.errors import InputError, StorageError
from hybrid_retriever.models.base import PROBE
from hybrid_retriever.models.encoders import Embedder
from hybrid_retriever.settings import Settings, Space
from hybrid_retriever.store.paid import PaidVectors
from hybrid_retriever.store.records import Record
from hybrid_retriever.store.segment import NO_FINGERPRINT, Embedded, Entry, fingerprint
from hybrid_retriever.store.snapshot import Snapshot
from hybrid_retriever.store.store import housekeeping
from hybrid_retriever.text.language_detection import is_foreign

BATCH_PASSAGES = 256  # for one call of the encoder
WITHOUT_VECTOR = Embedded()

KnownVectors = Callable[[Sequence[bytes]], dict[bytes, Array]]  # by fingerprint


class Preparer:
    """Splits and embeds the documents of one write. Vectors that `known` finds are used again.

    Unless it is to `wait`, it leaves the others pending. What a hosted model makes is kept in
    `paid` until `release`, for the next try if this write fails.
    """

    def __init__(
        self,
        embedder: Embedder,
        space: Space,
        known: KnownVectors | None,
        wait: bool = True,
        paid: PaidVectors | None = None,
    ) -> None:
        self._wait = wait
        self._embedder = embedder
        self._space = space
        self._known = known
        self._paid = paid
        self._paid_model = 0
        self._paid_keys: list[bytes] = []
        self._has_left_pending = False
        self.has_seen_model = False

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
                document = record.document()
                passages = chunker.split(document)
                if self._embedder.recipe.model:
                    inputs += [(embedded, chunker.encoder_input(document, p)) for p in passages]
                else:
                    embedded += [WITHOUT_VECTOR] * len(passages)
            id, _, _, _, title, metadata, text = record
            entries.append(Entry(id, title, metadata, text, passages, embedded))
        keys = [fingerprint(text) if text else NO_FINGERPRINT for _, text in inputs]
        made = self.embed({key: text for key, (_, text) in zip(keys, inputs, strict=True) if text})
        for key, (embedded, _) in zip(keys, inputs, strict=True):
            embedded.append(made.get(key) or Embedded(None, key))
        return entries

    def embed(self, texts: Mapping[bytes, str]) -> dict[bytes, Embedded]:
        """By fingerprint. Those that are left pending are missing."""
        vectors = self._known([*texts]) if self._known and texts else {}
        new = {key: text for key, text in texts.items() if key not in vectors}
        if not self._wait:
            self._has_left_pending |= bool(new)
        elif new and self._paid and self._embedder.is_hosted:
            vectors |= self._buy(new, self._paid)
        else:
            vectors |= self._make(new)
        languages = tuple(self._space.languages)
        return {
            key: Embedded(vector, key, bool(is_foreign(texts[key], languages)))
            for key, vector in vectors.items()
        }

    def settle(self, settings: Settings, has_pending: bool = False) -> Settings:
        """`settings`, with the vector space that this write found, if they do not have it yet."""
        if (has_pending or self._has_left_pending) and not self.has_seen_model:
            self._check_room_for_model(settings.space)
        stored, found = settings.space, self._space
        if stored.dimension and found.dimension not in (None, stored.dimension):
            raise InputError(
                f"these vectors have {found.dimension} dimensions; the index has {stored.dimension}"
            )
        if stored.probe and self.has_seen_model:
            self._embedder.check(stored, found.signature)  # no request while writers are kept out
        if stored.probe or found == stored or not found.dimension:
            return settings
        return dataclasses.replace(settings, space=found)

    def release(self) -> None:
        """After the commit, which has stored all that was paid for."""
        with housekeeping("Spare copies of vectors were left in place"):
            if self._paid and self._paid_keys:
                self._paid.remove(self._paid_model, self._paid_keys)
            if self._paid:
                self._paid.expire()

    def _make(self, texts: Mapping[bytes, str]) -> dict[bytes, Array]:
        keys = list(texts)
        vectors: dict[bytes, Array] = {}
        for first in range(0, len(keys), BATCH_PASSAGES):
            batch = keys[first : first + BATCH_PASSAGES]
            vectors.update(zip(batch, self._run([texts[key] for key in batch]), strict=True))
        return vectors

    def _buy(self, texts: Mapping[bytes, str], paid: PaidVectors) -> dict[bytes, Array]:
        embedder = self._embedder
        if not self._space.probe:
            self._space = embedder.space(self._space.dimension)
        name = repr((embedder.recipe.model, embedder.recipe.document_prompt or ""))
        model = self._paid_model = self._paid_model or paid.model(name, self._space.probe or ())
        self.has_seen_model = True
        self._paid_keys += texts
        vectors = paid.get(model, list(texts))
        keys = [key for key in texts if key not in vectors]

        def keep(first: int, made: Array) -> None:
            paid.put(model, keys[first : first + len(made)], made)

        if keys:
            made = embedder.embed([texts[k] for k in keys], self._space, queries=False, keep=keep)
            vectors.update(zip(keys, made, strict=True))
        return vectors

    def _own_vector(self, record: Record) -> Array:
        name = f"the embedding of {record.id!r}"
        vector = unit_vector(name, record.vector(), self._space.dimension)
        if not self._space.dimension:
            self._space = Space(len(vector))
        return vector

    def _run(self, texts: Sequence[str]) -> Array:
        vectors = self._embedder.embed(texts, self._space, queries=False)
        if not self.has_seen_model and not self._space.probe:
            self._space = self._embedder.space(vectors.shape[1])
        self.has_seen_model = True
        return vectors

    def _check_room_for_model(self, stored: Space) -> None:
        """The user's own vectors must not fix a dimension that the pending ones will lack."""
        is_by_model = stored.probe or (stored.dimension and self._embedder.recipe.custom_model)
        if self._space.dimension and not is_by_model:
            self._run([PROBE])


def known_vectors(snapshot: Snapshot, keys: Sequence[bytes]) -> dict[bytes, Array]:
    vectors: dict[bytes, Array] = {}
    for part in snapshot.parts:
        with suppress(StorageError):  # what is damaged, the model can make again
            vectors |= part.segment.vectors_of(keys)
    return vectors
