"""What `add(replace=...)` removes, and the accidents in which it must remove nothing."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.errors import InputError
from hybrid_retriever.filters.language import Filter, Test, parse_filter
from hybrid_retriever.filters.masks import ColumnCache
from hybrid_retriever.store.records import Record
from hybrid_retriever.store.snapshot import Snapshot

Replace: TypeAlias = Mapping[str, Any] | Literal["all"] | None


class Replacement:
    """Sees the documents of one add go by, and keeps their ids."""

    def __init__(self, replace: Any, unknown_keys: Callable[[Any], list[str]]) -> None:
        self.filter: Filter | None = None
        self.given: list[Array] = []  # ids as bytes, by the batch
        self._unknown_keys: list[str] = []  # to the index, and to the documents so far
        if isinstance(replace, Mapping) and replace:
            self.filter, self._unknown_keys = parse_filter(replace), unknown_keys(replace)
        elif replace != "all":  # True reads as "overwrite", and {} may be a filter gone missing
            raise InputError(
                f'replace must be a filter, as in {{"table": "faq"}}, or "all" to remove every '
                f"document that is not given, not {replace!r:.60}; any add replaces by id"
            )

    def watching(self, stream: Iterable[list[Record]]) -> Iterator[list[Record]]:
        for records in stream:
            if self.filter:
                self._check_inside(self.filter, records)
            self.given.append(np.array([record.id.encode() for record in records]))
            yield records
        if not self.given:
            raise InputError(
                "replace got no documents, as if their source had failed, so nothing was removed; "
                "to remove them all, call delete"
            )
        if self._unknown_keys:
            raise InputError(
                f"no document has the metadata key {self._unknown_keys[0]!r} of replace; check "
                "its spelling; nothing was removed"
            )

    def _check_inside(self, filter: Filter, records: Sequence[Record]) -> None:
        """A document outside the filter would stay for ever, after its source has dropped it."""
        records = list({record.metadata: record for record in records}.values())  # often few
        metadata = json.loads(f"[{','.join(record.metadata for record in records)}]")
        columns = ColumnCache()
        inside = columns.mask(filter, lambda: metadata)
        if not inside.all():
            outside = records[int(inside.argmin())]
            raise InputError(
                f"document {outside.id!r:.80} is outside the filter of replace; "
                "give it that metadata, or check the filter's spelling; nothing was removed"
            )
        self._unknown_keys = [
            key
            for key in self._unknown_keys
            if not columns.mask(Test(key, "$exists", ()), lambda: metadata).any()
        ]


def not_given(snapshot: Snapshot, filter: Filter | None, given: Sequence[Array]) -> list[str]:
    """The ids inside `filter` that are in no batch of `given`."""
    ids: list[str] = []
    for part in snapshot.parts:
        left = (part.within(filter) if filter else part).live.copy()
        for batch in given:
            left[part.segment.find_encoded(batch.tolist())] = False
        ids += map(bytes.decode, part.segment.ids[left].tolist())
    return ids
