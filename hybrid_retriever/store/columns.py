"""Evaluates filters as NumPy masks over one segment's documents."""

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hybrid_retriever.caching import cached_property
from hybrid_retriever.documents import Array
from hybrid_retriever.store.filters import (
    Filter,
    Group,
    Kind,
    Test,
    Value,
    as_date,
    keys_of,
    typed,
    values_at,
)

MOST_COLUMNS = 64  # kept for a segment; filters from outside could name any number of keys


class Column:
    """One metadata key. Values are numbered in sorted order, so a test is a range of codes."""

    def __init__(self, metadata: Sequence[Any], key: str) -> None:
        documents, values = [], []
        for document, fields in enumerate(metadata):
            for value in values_at(fields, key):
                documents.append(document)
                values.append(typed(value))
        self._values = sorted(set(values))
        code_of = {value: code for code, value in enumerate(self._values)}
        self._codes = np.array([code_of[value] for value in values], np.int32)
        # With exactly one value for each document, a mask over values is one over documents.
        is_simple = documents == list(range(len(metadata)))
        self._documents = None if is_simple else np.array(documents, np.int64)
        self._size = len(metadata)

    def mask(self, test: Test) -> Array:
        spans = [span for value in test.values for span in self._spans(test.operator, value)]
        if test.operator == "$exists":
            passes = np.ones(len(self._codes), np.bool_)
        elif len(spans) == 1 and isinstance(spans[0], slice):
            passes = (self._codes >= spans[0].start) & (self._codes < spans[0].stop)
        else:
            wanted = np.zeros(len(self._values), np.bool_)
            for span in spans:
                wanted[span] = True
            passes = wanted.take(self._codes)
        if self._documents is None:
            return passes
        mask = np.zeros(self._size, np.bool_)
        mask[self._documents[np.flatnonzero(passes)]] = True
        return mask

    def _spans(self, operator: str, value: Value) -> list[slice | Array]:
        """The codes that pass. An ISO string counts as a date where the other side is one."""
        kind, operand = value
        spans: list[slice | Array] = [_span(self._values, operator, value)]
        if kind == Kind.DATE and self._written_dates[0]:
            dates, codes = self._written_dates
            spans.append(codes[_span(dates, operator, value)])
        elif kind == Kind.STRING and (moment := as_date(operand)):
            spans.append(_span(self._values, operator, (Kind.DATE, moment)))
        return spans

    @cached_property
    def _written_dates(self) -> tuple[list[Value], Array]:
        dated = sorted(
            ((Kind.DATE, moment), code)
            for code, (kind, text) in enumerate(self._values)
            if kind == Kind.STRING and (moment := as_date(text))
        )
        return [value for value, _ in dated], np.array([code for _, code in dated], np.int64)


class Columns:
    """Columns, each loaded when a filter first names its key."""

    def __init__(self) -> None:
        self._loaded: dict[str, Column] = {}

    def mask(self, filter: Filter, read_metadata: Callable[[], Sequence[Any]]) -> Array:
        keys, loaded = keys_of(filter), self._loaded
        if missing := keys - loaded.keys():
            metadata = read_metadata()
            kept = [*list(loaded)[-MOST_COLUMNS:], *keys & loaded.keys()]
            loaded = {key: loaded[key] for key in kept}
            self._loaded = loaded = loaded | {key: Column(metadata, key) for key in missing}
        return _evaluate(filter, loaded)


def _evaluate(filter: Filter, columns: dict[str, Column]) -> Array:
    if not isinstance(filter, Group):
        return columns[filter.key].mask(filter)
    masks = (_evaluate(member, columns) for member in filter.members)
    if filter.operator == "$not":
        return ~next(masks)
    return functools.reduce(np.logical_and if filter.operator == "$and" else np.logical_or, masks)


def _span(values: list[Value], operator: str, value: Value) -> slice:
    below, above = bisect_left(values, value), bisect_right(values, value)
    if operator == "$in":
        return slice(below, above)
    if operator in ("$lt", "$lte"):
        return slice(bisect_left(values, (value[0],)), below if operator == "$lt" else above)
    return slice(above if operator == "$gt" else below, bisect_left(values, (value[0] + 1,)))
