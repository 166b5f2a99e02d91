"""Turns checked documents into passages with vectors. No text is embedded twice."""

import dataclasses
from collections.abc import Callable, Sequence

from hybrid_retriever.dense.encoders import Embedder
from hybrid_retriever.dense.vectors import unit_vector
from hybrid_retriever.documents import Array, Passage
from hybrid_retriever.errors import InputError
from hybrid_retriever.settings import Settings, Space
from hybrid_retriever.store.records import Record
from hybrid_retriever.store.segment import Embedded, Entry, fingerprint
from hybrid_retriever.text.languages import is_foreign

BATCH_PASSAGES = 256  # for one call of the encoder
WITHOUT_VECTOR = Embedded()

KnownVectors = Callable[[Sequence[bytes]], dict[bytes, Array]]  # by fingerprint


class Preparer:
    """Splits and embeds the documents of one write. Vectors that `known` finds are used again."""

    def __init__(self, embedder: Embedder, space: Space, known: KnownVectors | None) -> None:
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
                document = record.document()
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
        vectors = self._known([*fingerprints.values()]) if self._known else {}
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
