"""What `add(replace=...)` removes, and when it must remove nothing."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from hybrid_retriever.documents import Array, Document
from hybrid_retriever.errors import InputError
from hybrid_retriever.filters.columns import ColumnCache
from hybrid_retriever.filters.language import Filter, Test, parse_filter
from hybrid_retriever.readers.reading import SourceReader
from hybrid_retriever.readers.tables import is_shortened
from hybrid_retriever.store.records import Record
from hybrid_retriever.store.snapshot import Snapshot

Replace: TypeAlias = Mapping[str, Any] | Literal["all"] | None

SMALL_DELETION = 10  # documents; removing so few never needs `allow_deletes`


def is_large_deletion(removed: int, total: int) -> bool:
    """Such a deletion is more often an accident than a wish, so it needs `allow_deletes`."""
    return removed > SMALL_DELETION and 2 * removed > total


class Index(Protocol):
    """What a replacement asks of its retriever."""

    def unknown_keys(self, filter: Mapping[str, Any]) -> list[str]: ...

    def count(self, filter: Mapping[str, Any]) -> int: ...

    def ids(self, filter: Mapping[str, Any] | None) -> Iterator[str]: ...

    def get(self, id: str) -> Document | None: ...


class Replacement:
    """Records the ids of one add. If its `documents` are from `read`, they tell of their files."""

    def __init__(self, index: Index, documents: object, replace: Any, allow_deletes: bool) -> None:
        self._index = index
        self._files = documents if isinstance(documents, SourceReader) else None
        self._allow_deletes = allow_deletes
        self._inside = replace if isinstance(replace, Mapping) else None
        self.filter: Filter | None = None
        self.given: list[Array] = []  # ids as bytes, by the batch
        self._unknown_keys: list[str] = []  # to the index, and to the documents so far
        if isinstance(replace, Mapping) and replace:
            self.filter, self._unknown_keys = parse_filter(replace), index.unknown_keys(replace)
        elif replace != "all":  # True reads as "overwrite", and {} may be a filter gone missing
            raise InputError(
                f'replace must be a filter, as in {{"table": "faq"}}, or "all" to remove every '
                f"document that is not given, not {replace!r:.60}; any add replaces by id"
            )

    def track(self, stream: Iterable[list[Record]]) -> Iterator[list[Record]]:
        for records in stream:
            if self.filter:
                self._check_inside(self.filter, records)
            self.given.append(np.array([record.id.encode() for record in records]))
            yield records
        if not (self.given or self._allow_deletes):
            raise _unconfirmed("replace got no documents, which may mean that their source failed")
        for last in self._files.open_ends if self._files else ():
            if is_shortened(self._index.get(last.id), last):
                raise InputError(
                    f"record {last.id!r:.80} seems to be cut off at the end of its file; if it is "
                    "whole, add a line end after it; nothing was removed"
                )
        if self._unknown_keys:
            raise InputError(
                f"no document has the metadata key {self._unknown_keys[0]!r} of replace; check "
                "its spelling; nothing was removed"
            )

    def to_remove(self, snapshot: Snapshot) -> list[str]:
        ids, total = not_given(snapshot, self.filter, self.given)
        self.check_removal(len(ids), total)
        return ids

    def check_removal(self, removed: int, total: int) -> None:
        """`total` counts the documents inside the filter before this add."""
        if self._allow_deletes or not removed:
            return
        if self._files:
            for file, cause in self._files.failed.items():
                raise _unconfirmed(f"replace would remove documents, but {file} failed ({cause})")
            for name in self._files.empty:
                if self._index.count({"$or": [{"source": name}, {"folder": name}]}):
                    raise _unconfirmed(f"{name} is empty now")
        if is_large_deletion(removed, total):
            raise _unconfirmed(f"replace would remove {removed:,} of {total:,} documents")
        if removed > SMALL_DELETION:
            self._check_each_file()

    def _check_each_file(self) -> None:
        """By the stored origins, so it holds however the documents of `read` were passed on."""
        given = set(np.concatenate(self.given).tolist())
        gone = (
            self._index.get(id) for id in self._index.ids(self._inside) if id.encode() not in given
        )
        for file, lost in Counter(old.origin.path for old in gone if old and old.origin).items():
            had = self._index.count({"source": file}) if lost > SMALL_DELETION else 0
            is_deleted = self._files and lost == had  # as its reader told of no failure
            if is_large_deletion(lost, had) and not is_deleted:
                raise _unconfirmed(
                    f"replace would remove {lost:,} of the {had:,} records of {file}"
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


def not_given(
    snapshot: Snapshot, filter: Filter | None, given: Sequence[Array]
) -> tuple[list[str], int]:
    """The ids inside `filter` that are in no batch of `given`, and how many ids are inside it."""
    ids: list[str] = []
    parts = [part.within(filter) if filter else part for part in snapshot.parts]
    for part in parts:
        left = part.live.copy()
        for batch in given:
            left[part.segment.find_encoded(batch.tolist())] = False
        ids += map(bytes.decode, part.segment.ids[left].tolist())
    return ids, sum(part.documents for part in parts)


def _unconfirmed(cause: str) -> InputError:
    return InputError(f"{cause}, so nothing was removed; if that is meant, pass allow_deletes=True")
