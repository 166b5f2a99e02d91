"""Evaluates filters as NumPy masks over one segment's documents."""

import functools
import json
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from hybrid_retriever.documents import Array, Document
from hybrid_retriever.filters.columns import array_name, column_arrays, comparable
from hybrid_retriever.filters.language import Filter, Group, Test, denying_own_keys, keys_of
from hybrid_retriever.filters.values import Kind
from hybrid_retriever.metadata.encoding import ORIGIN
from hybrid_retriever.parallel import ThreadLock

MOST_COLUMNS = 64  # kept for a segment; filters from outside could name any number of keys


class SortedValues(NamedTuple):
    """A key's values of one kind. They are numbered in order, so a test is a range of codes."""

    values: list[Any]
    codes: Array
    documents: Array  # of each code; empty if each document has exactly one

    def passes(self, operator: str, operands: list[Any]) -> Array:
        """A mask over the codes."""
        spans = [self._span(operator, comparable(operand)) for operand in operands]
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


class Column:
    """One metadata key, over the arrays that `column_arrays` made for it."""

    def __init__(self, key: str, arrays: Mapping[str, Array]) -> None:
        self._key = key
        self._arrays = arrays
        self._kinds: dict[Kind, SortedValues] = {}
        self._loading = ThreadLock()

    def mask(self, test: Test) -> Array:
        exists = self._arrays[array_name(self._key, "exists")]
        if test.operator == "$exists":
            return exists.copy()
        mask = np.zeros(len(exists), np.bool_)
        for kind in {kind for kind, _ in test.values}:
            if array_name(self._key, "codes", kind) in self._arrays:
                stored = self._sorted(kind)
                operands = [value for its_kind, value in test.values if its_kind == kind]
                passes = stored.passes(test.operator, operands)
                if len(stored.documents):
                    mask[stored.documents.compress(passes)] = True
                else:
                    mask |= passes
        return mask

    def _sorted(self, kind: Kind) -> SortedValues:
        with self._loading():
            if kind not in self._kinds:
                names = (array_name(self._key, part, kind) for part in SortedValues._fields)
                values, codes, documents = map(self._arrays.__getitem__, names)
                self._kinds[kind] = SortedValues(json.loads(values.tobytes()), codes, documents)
            return self._kinds[kind]


class ColumnCache:
    """Columns, each taken from `stored` or else built when a filter first names its key."""

    def __init__(self, stored: Mapping[str, Array] | None = None) -> None:
        self._stored = stored or {}
        self._loaded: dict[str, Column] = {}
        self._loading = ThreadLock()

    def mask(self, filter: Filter, read_metadata: Callable[[], Iterable[Any]]) -> Array:
        filter = denying_own_keys(filter)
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
            unstored = {key for key in missing if array_name(key, "exists") not in self._stored}
            built = column_arrays(unstored, read_metadata()) if unstored else {}
            recent = [*list(self._loaded)[-MOST_COLUMNS:], *keys - missing]
            self._loaded = {key: self._loaded[key] for key in recent} | {
                key: Column(key, built if key in unstored else self._stored) for key in missing
            }
        return self._loaded


def matches(filter: Filter, document: Document) -> bool:
    stored = document.metadata | ({ORIGIN: document.origin} if document.origin else {})
    return bool(ColumnCache().mask(filter, lambda: [stored])[0])


def _evaluate(filter: Filter, columns: dict[str, Column]) -> Array:
    if not isinstance(filter, Group):
        return columns[filter.key].mask(filter)
    masks = (_evaluate(member, columns) for member in filter.members)
    if filter.operator == "$not":
        return ~next(masks)
    return functools.reduce(np.logical_and if filter.operator == "$and" else np.logical_or, masks)
