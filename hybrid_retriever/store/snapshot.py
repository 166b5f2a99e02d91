"""One committed state of an index. It never changes, so a search needs no lock."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.filters.columns import ColumnCache
from hybrid_retriever.filters.key_counts import KeyCounts
from hybrid_retriever.filters.language import Filter, Scoped, Test, bytes_of
from hybrid_retriever.parallel import cached_property
from hybrid_retriever.settings import Settings
from hybrid_retriever.sparse.scoring import LivePostings
from hybrid_retriever.sparse.whole_documents import LiveDocuments
from hybrid_retriever.store.files import SegmentFile
from hybrid_retriever.store.segment import Embedded, Segment
from hybrid_retriever.text.analyzers import Analyzer

MOST_FILTERS = 32  # whose masks and statistics a part keeps
MOST_FILTERS_IN_SCOPE = 8  # each scope keeps its own, and so cannot push out another's
FILTER_BYTES = 8_000_000  # of the filters themselves, in a part or a scope
SMALL_SHARE = 1 / 4  # of a segment; a scope with less reads only its own documents' metadata


@dataclass(eq=False)
class Part:
    """Some of a segment's documents, as if it held no others: those not deleted or filtered out."""

    files: Sequence[SegmentFile]  # the segment's own, and then its documents
    segment: Segment
    keywords: LivePostings
    live: Array  # a mask over the segment's documents
    masked: int = 0  # the checksum of its deletions
    filter_bytes: int = 0  # of the filter that chose it, if one did

    def __post_init__(self) -> None:
        self.file = self.files[0]
        self.documents = int(np.count_nonzero(self.live))
        allowed = self.keywords.allowed
        self.passages = self.keywords.size if allowed is None else int(np.count_nonzero(allowed))
        self._filtered: dict[Filter, Part] = {}
        self._last_used = 0.0
        self._columns = ColumnCache()  # over the live documents alone

    @cached_property
    def foreign(self) -> int:
        return int(np.count_nonzero(self.allowed_of(self.segment.foreign)))

    @cached_property
    def pending(self) -> int:
        return int(np.count_nonzero(self.allowed_of(self.segment.is_pending)))

    @cached_property
    def key_counts(self) -> KeyCounts:
        return KeyCounts(map(self.segment.metadata, np.flatnonzero(self.live).tolist()))

    @cached_property
    def whole_documents(self) -> LiveDocuments:
        return LiveDocuments(self.segment.arrays.__getitem__, self.keywords, self.live)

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
        if isinstance(filter, Scoped):
            scope, narrower = filter.members
            return self.within(scope).within(narrower)
        if (part := self._filtered.get(filter)) is None:
            [live] = self._masks([filter])
            part = self._only(live, self.masked, bytes_of(filter))
            self._keep(filter, part)
        part._last_used = time.monotonic()
        return part

    def keys_among(self, keys: Sequence[str]) -> set[str]:
        """Those that some document has."""
        masks = self._masks([Test(key, "$exists", ()) for key in keys])
        return {key for key, mask in zip(keys, masks, strict=True) if mask.any()}

    def find(self, ids: Sequence[str]) -> Array:
        documents = self.segment.find(ids)
        live: Array = documents[self.live[documents]]
        return live

    def ids(self) -> list[str]:
        return list(map(bytes.decode, self.segment.ids[self.live].tolist()))

    def _masks(self, filters: Sequence[Filter]) -> Iterator[Array]:
        """For each filter, the live documents that match it."""
        segment = self.segment
        if self.documents >= SMALL_SHARE * len(self.live) or segment.columns.is_ready(filters):
            for mask in segment.columns.masks(filters, segment.all_metadata):
                yield mask & self.live
            return
        documents, read = np.flatnonzero(self.live), segment.bare_metadata
        for own in self._columns.masks(filters, lambda: map(read, documents.tolist())):
            mask = np.zeros_like(self.live)
            mask[documents] = own
            yield mask

    def _keep(self, filter: Filter, part: "Part") -> None:
        """Beside those that were used last, as far as there is room."""
        others = sorted(self._filtered.items(), key=lambda item: -item[1]._last_used)
        most = MOST_FILTERS_IN_SCOPE if self.filter_bytes else MOST_FILTERS
        kept: dict[Filter, Part] = {}
        room = FILTER_BYTES
        for key, each in [(filter, part), *others]:
            if each.filter_bytes <= room and len(kept) < most:
                kept[key], room = each, room - each.filter_bytes
        self._filtered = kept  # replaced, not changed, as other threads may be reading it

    def _only(self, live: Array, masked: int, filter_bytes: int = 0) -> "Part":
        rows = live if len(live) == self.keywords.size else live.take(self.segment.owners)
        return Part(self.files, self.segment, self.keywords.only(rows), live, masked, filter_bytes)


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
