"""Lays out documents' metadata by key, as arrays that a segment can store."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.filters.values import Kind, readings, values_at
from hybrid_retriever.metadata.encoding import MARK, ORIGIN, revive

STORED_FROM = 4096  # documents; a key of fewer is read from their metadata in milliseconds
SAMPLE = 256  # documents that show which keys there are
MOST_STORED = 32
LONGEST_VALUE = 500  # characters; more is prose, on which nobody filters
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def array_name(key: str, part: str, kind: Kind | None = None) -> str:
    return f"column {part} {kind.name if kind else ''} {key}"


def comparable(value: Any) -> Any:
    """A value in a form that JSON keeps, and that sorts as it does."""
    return (value - EPOCH) // timedelta.resolution if isinstance(value, datetime) else value


def stored_columns(metadata: Sequence[str]) -> dict[str, Array]:
    """For the commonest keys of a large segment, so that no search has to read all its metadata."""
    if len(metadata) < STORED_FROM:
        return {}
    sample = map(json.loads, metadata[:: len(metadata) // SAMPLE + 1])
    counts = Counter(key for fields in sample for key in dict.fromkeys(_keys(fields, "")))
    keys = [key for key, _ in counts.most_common(MOST_STORED)]
    return column_arrays(keys, map(json.loads, metadata)) if keys else {}


def column_arrays(keys: Iterable[str], metadata: Iterable[Any]) -> dict[str, Array]:
    """In one pass that keeps no document's metadata, which would cost memory and collections."""
    columns, size = list(map(_ColumnBuilder, keys)), 0
    for fields in metadata:
        for column in columns:
            column.add(size, fields)
        size += 1
    return {name: values for column in columns for name, values in column.arrays(size)}


class _ColumnBuilder:
    """One key's readings, as the documents go by."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._having: list[int] = []
        self._documents: dict[Kind, list[int]] = defaultdict(list)
        self._values: dict[Kind, list[Any]] = defaultdict(list)

    def add(self, document: int, metadata: dict[str, Any]) -> None:
        """`metadata` may be bare JSON, so that only this key's dates and cells are built."""
        for stored in values_at(metadata, self._key):
            self._having.append(document)
            for kind, value in readings(revive(stored) if type(stored) is dict else stored):
                self._documents[kind].append(document)
                self._values[kind].append(value)

    def arrays(self, size: int) -> Iterator[tuple[str, Array]]:
        exists = np.zeros(size, np.bool_)
        exists[self._having] = True
        yield array_name(self._key, "exists"), exists
        for kind, found in self._values.items():
            values, documents = sorted(set(found)), self._documents[kind]
            code_of = {value: code for code, value in enumerate(values)}
            is_one_each = len(documents) == size and documents == list(range(size))
            parts: dict[str, Array] = {
                "values": np.frombuffer(json.dumps(values, default=comparable).encode(), np.uint8),
                "codes": np.array([code_of[value] for value in found], np.int32),
                "documents": np.array([] if is_one_each else documents, np.int32),
            }
            yield from ((array_name(self._key, name, kind), part) for name, part in parts.items())


def _keys(fields: dict[str, Any], prefix: str) -> Iterator[str]:
    for name, value in fields.items():
        if isinstance(value, dict) and not any(each.startswith(MARK) for each in value):
            yield from _keys(value, f"{prefix}{name}.")
        elif name != ORIGIN and (isinstance(value, list) or len(str(value)) <= LONGEST_VALUE):
            yield prefix + name
