"""Evaluates filters as NumPy masks over one segment's documents."""

import functools
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.filters.language import Filter, Group, Test, keys_of
from hybrid_retriever.filters.values import Kind, readings, values_at
from hybrid_retriever.metadata.encoding import revive
from hybrid_retriever.parallel import ThreadLock

MOST_COLUMNS = 64  # kept for a segment; filters from outside could name any number of keys


class Sorted(NamedTuple):
    """A key's values of one kind. They are numbered in order, so a test is a range of codes."""

    values: list[Any]
    codes: Array
    documents: Array | None  # of each code; None if each document has exactly one

    @classmethod
    def of(cls, documents: list[int], found: list[Any], size: int) -> "Sorted":
        values = sorted(set(found))
        code_of = {value: code for code, value in enumerate(values)}
        codes = np.array([code_of[value] for value in found], np.int32)
        is_simple = len(documents) == size and documents == list(range(size))
        return cls(values, codes, None if is_simple else np.array(documents, np.int32))

    def passes(self, operator: str, operands: list[Any]) -> Array:
        """A mask over the codes."""
        spans = [self._span(operator, operand) for operand in operands]
        if len(spans) == 1:
            inside: Array = (self.codes >= spans[0].start) & (self.codes < spans[0].stop)
            return inside
        wanted = np.zeros(len(self.values), np.bool_)
        for span in spans:
            wanted[span] = True
        return wanted.take(self.codes)

    def _span(self, operator: str, operand: Any) -> slice:
        below, above = bisect_left(self.values, operand), bisect_right(self.values, operand)
        if operator == "$in":
            return slice(below, above)
        if operator in ("$lt", "$lte"):
            return slice(0, below if operator == "$lt" else above)
        return slice(above if operator == "$gt" else below, len(self.values))


class Gathered:
    """One key's readings, as the documents go by."""

    def __init__(self, key: str) -> None:
        self._key = key
        self.having: list[int] = []
        self.documents: dict[Kind, list[int]] = defaultdict(list)
        self.values: dict[Kind, list[Any]] = defaultdict(list)

    def add(self, document: int, metadata: dict[str, Any]) -> None:
        """`metadata` may be bare JSON, so that only this key's dates and cells are built."""
        for stored in values_at(metadata, self._key):
            self.having.append(document)
            for kind, value in readings(revive(stored) if type(stored) is dict else stored):
                self.documents[kind].append(document)
                self.values[kind].append(value)


class Column:
    """One metadata key."""

    def __init__(self, found: Gathered, size: int) -> None:
        self._kinds = {
            kind: Sorted.of(found.documents[kind], values, size)
            for kind, values in found.values.items()
        }
        self._exists = np.zeros(size, np.bool_)
        self._exists[found.having] = True

    def mask(self, test: Test) -> Array:
        if test.operator == "$exists":
            return self._exists.copy()
        mask = np.zeros(len(self._exists), np.bool_)
        for kind, stored in self._kinds.items():
            if operands := [value for its_kind, value in test.values if its_kind == kind]:
                passes = stored.passes(test.operator, operands)
                if stored.documents is None:
                    mask |= passes
                else:
                    mask[stored.documents.compress(passes)] = True
        return mask


class ColumnCache:
    """Columns, each loaded when a filter first names its key."""

    def __init__(self) -> None:
        self._loaded: dict[str, Column] = {}
        self._loading = ThreadLock()

    def mask(self, filter: Filter, read_metadata: Callable[[], Iterable[Any]]) -> Array:
        keys, loaded = keys_of(filter), self._loaded
        if not keys <= loaded.keys():
            with self._loading():
                loaded = self._load(keys, read_metadata)
        return _evaluate(filter, loaded)

    def _load(
        self, keys: set[str], read_metadata: Callable[[], Iterable[Any]]
    ) -> dict[str, Column]:
        """Those that are still missing: another thread may have loaded them meanwhile."""
        if missing := keys - self._loaded.keys():
            recent = [*list(self._loaded)[-MOST_COLUMNS:], *keys - missing]
            kept = {key: self._loaded[key] for key in recent}
            self._loaded = kept | _read_columns(missing, read_metadata())
        return self._loaded


def _read_columns(keys: set[str], metadata: Iterable[Any]) -> dict[str, Column]:
    """In one pass that keeps no document's metadata, which would cost memory and collections."""
    gathered = {key: Gathered(key) for key in keys}
    size = 0
    for fields in metadata:
        for found in gathered.values():
            found.add(size, fields)
        size += 1
    return {key: Column(found, size) for key, found in gathered.items()}


def _evaluate(filter: Filter, columns: dict[str, Column]) -> Array:
    if not isinstance(filter, Group):
        return columns[filter.key].mask(filter)
    masks = (_evaluate(member, columns) for member in filter.members)
    if filter.operator == "$not":
        return ~next(masks)
    return functools.reduce(np.logical_and if filter.operator == "$and" else np.logical_or, masks)
