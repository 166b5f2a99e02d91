"""One committed state of an index. It never changes, so a search needs no lock."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hybrid_retriever.caching import cached_property
from hybrid_retriever.documents import Array
from hybrid_retriever.settings import Settings
from hybrid_retriever.sparse.formula import Totals
from hybrid_retriever.sparse.scoring import LivePostings, sum_totals
from hybrid_retriever.store.files import SegmentFile
from hybrid_retriever.store.filters import Filter
from hybrid_retriever.store.segment import Entry, Segment
from hybrid_retriever.text.analyzers import Analyzer


class Part:
    """A segment, less its deleted documents."""

    def __init__(self, file: SegmentFile, segment: Segment) -> None:
        self.file = file
        self.segment = segment
        self.keywords = LivePostings(segment.postings)
        self.live = np.ones(len(segment.ids), np.bool_)
        self.live_rows: Array | None = None  # None while nothing is deleted
        self.documents = len(segment.ids)
        self.foreign = int(np.count_nonzero(segment.foreign))
        self.lacks_vectors = not segment.has_vector.all()

    @property
    def passages(self) -> int:
        return self.keywords.totals.passages

    def without(self, documents: Array) -> "Part":
        rows = self.segment.rows(documents.tolist())
        rest = copy.copy(self)
        rest.keywords = self.keywords.without(rows)
        rest.live = self.live.copy()
        rest.live[documents] = False
        rest.live_rows = (
            np.ones(self.keywords.size, np.bool_)
            if self.live_rows is None
            else self.live_rows.copy()
        )
        rest.live_rows[rows] = False
        rest.documents -= len(documents)
        rest.foreign -= int(np.count_nonzero(self.segment.foreign[rows]))
        return rest

    def find(self, ids: Sequence[str]) -> Array:
        documents = self.segment.find(ids)
        live: Array = documents[self.live[documents]]
        return live

    def matching(self, filter: Filter) -> Array:
        """A mask over the documents."""
        mask = self.segment.matching(filter)
        return mask if self.live_rows is None else mask & self.live

    def entries(self) -> Iterator[Entry]:
        return map(self.segment.entry, np.flatnonzero(self.live).tolist())


@dataclass(frozen=True)
class Snapshot:
    generation: int
    settings: Settings
    analyzer: Analyzer
    parts: list[Part]  # largest first

    @cached_property
    def totals(self) -> Totals:
        return sum_totals([part.keywords.totals for part in self.parts])

    @property
    def documents(self) -> int:
        return sum(part.documents for part in self.parts)
