"""One committed state of an index. It never changes, so a search needs no lock."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.filters.key_counts import KeyCounts
from hybrid_retriever.filters.language import Filter
from hybrid_retriever.parallel import cached_property
from hybrid_retriever.settings import Settings
from hybrid_retriever.sparse.scoring import LivePostings
from hybrid_retriever.store.files import SegmentFile
from hybrid_retriever.store.segment import Embedded, Segment
from hybrid_retriever.text.analyzers import Analyzer

MOST_FILTERS = 32  # whose masks and statistics a part keeps


@dataclass(eq=False)
class Part:
    """Some of a segment's documents, as if it held no others: those not deleted or filtered out."""

    file: SegmentFile
    segment: Segment
    keywords: LivePostings
    live: Array  # a mask over the segment's documents
    masked: int = 0  # the checksum of its deletions

    def __post_init__(self) -> None:
        self.documents = int(np.count_nonzero(self.live))
        allowed = self.keywords.allowed
        self.passages = self.keywords.size if allowed is None else int(np.count_nonzero(allowed))
        self._filtered: dict[Filter, Part] = {}

    @cached_property
    def foreign(self) -> int:
        return int(np.count_nonzero(self.allowed_of(self.segment.foreign)))

    @cached_property
    def pending(self) -> int:
        return int(np.count_nonzero(self.allowed_of(self.segment.is_pending)))

    @cached_property
    def key_counts(self) -> KeyCounts:
        return KeyCounts(map(self.segment.metadata, np.flatnonzero(self.live).tolist()))

    def allowed_of(self, rows: Array) -> Array:
        """A mask over the segment's rows, less those that are not in this part."""
        return rows if self.keywords.allowed is None else rows & self.keywords.allowed

    def with_vectors(self, embedded: Sequence[Embedded]) -> "Part":
        return replace(self, segment=self.segment.with_vectors(embedded)) if embedded else self

    def without(self, documents: Array, masked: int) -> "Part":
        live = self.live.copy()
        live[documents] = False
        return self._only(live, masked)

    def within(self, filter: Filter) -> "Part":
        if (part := self._filtered.get(filter)) is None:
            part = self._only(self.segment.matching(filter) & self.live, self.masked)
            # Replaced, not changed, as other threads may be reading it.
            self._filtered = dict([*self._filtered.items(), (filter, part)][-MOST_FILTERS:])
        return part

    def find(self, ids: Sequence[str]) -> Array:
        documents = self.segment.find(ids)
        live: Array = documents[self.live[documents]]
        return live

    def ids(self) -> list[str]:
        return list(map(bytes.decode, self.segment.ids[self.live].tolist()))

    def _only(self, live: Array, masked: int) -> "Part":
        rows = live if len(live) == self.keywords.size else live.take(self.segment.owners)
        return Part(self.file, self.segment, self.keywords.only(rows), live, masked)


@dataclass(frozen=True)
class Snapshot:
    format: int
    inode: int  # of the catalogue's file
    generation: int
    settings: Settings
    analyzer: Analyzer
    parts: list[Part]  # largest first

    @property
    def documents(self) -> int:
        return sum(part.documents for part in self.parts)

    @property
    def pending(self) -> int:
        return sum(part.pending for part in self.parts)
