"""A segment's metadata as a column of arrays for each key, and filters as masks over those."""

import functools
import json
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hybrid_retriever.documents import Array, Document
from hybrid_retriever.filters.language import Filter, Group, Test, denying_own_keys, keys_of
from hybrid_retriever.filters.values import Kind, readings, values_at
from hybrid_retriever.metadata.encoding import MARK, ORIGIN, revive
from hybrid_retriever.metadata.keys import folded
from hybrid_retriever.parallel import ThreadLock
from hybrid_retriever.timing import giving_way

STORED_FROM = 4096  # documents; a key of fewer is read from their metadata in milliseconds
SAMPLE = 256  # documents that show which keys there are
MOST_STORED = 32
LONGEST_VALUE = 500  # characters; more is prose, on which nobody filters
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MOST_COLUMNS = 64  # kept for a segment; filters from outside could name any number of keys

ReadMetadata: TypeAlias = Callable[[], Iterable[Any]]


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
    columns = column_arrays(keys, map(json.loads, metadata)) if keys else {}
    return {name: values for arrays in columns.values() for name, values in arrays.items()}


def column_arrays(keys: Iterable[str], metadata: Iterable[Any]) -> dict[str, dict[str, Array]]:
    """In one pass that keeps no document's metadata, which would cost memory and collections."""
    columns, size = list(map(_ColumnBuilder, keys)), 0
    by_path = defaultdict(list)
    for column in columns:
        by_path[loosely(column.key)].append(column)
    parents = {path[:at] for path in by_path for at, letter in enumerate(path) if letter == "."}
    for fields in giving_way(metadata):  # a key costs nothing in the documents that cannot have it
        for path in set(_paths(fields, "", parents)):
            for column in by_path.get(path, ()):
                column.add(size, fields)
        size += 1
    return {column.key: dict(column.arrays(size)) for column in columns}


class _ColumnBuilder:
    """One key's readings, as the documents go by."""

    def __init__(self, key: str) -> None:
        self.key = key
        self._having: list[int] = []
        self._documents: dict[Kind, list[int]] = defaultdict(list)
        self._values: dict[Kind, list[Any]] = defaultdict(list)

    def add(self, document: int, metadata: dict[str, Any]) -> None:
        """`metadata` may be bare JSON, so that only this key's dates and cells are built."""
        for stored in values_at(metadata, self.key):
            self._having.append(document)
            for kind, value in readings(revive(stored) if type(stored) is dict else stored):
                self._documents[kind].append(document)
                self._values[kind].append(value)

    def arrays(self, size: int) -> Iterator[tuple[str, Array]]:
        exists = np.zeros(size, np.bool_)
        exists[self._having] = True
        yield array_name(self.key, "exists"), exists
        for kind, found in self._values.items():
            values, documents = sorted(set(found)), self._documents[kind]
            code_of = {value: code for code, value in enumerate(values)}
            is_one_each = len(documents) == size and documents == list(range(size))
            parts: dict[str, Array] = {
                "values": np.frombuffer(json.dumps(values, default=comparable).encode(), np.uint8),
                "codes": np.array([code_of[value] for value in found], np.int32),
                "documents": np.array([] if is_one_each else documents, np.int32),
            }
            yield from ((array_name(self.key, name, kind), part) for name, part in parts.items())


@functools.lru_cache(1024)
def loosely(key: str) -> str:
    """The same for all spellings of a key. Unlike `folded`, it can be taken a part at a time."""
    return folded(key).replace("_", "")


def _paths(value: Any, prefix: str, parents: set[str]) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, prefix, parents)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield (path := prefix + loosely(name))
            if path in parents:
                yield from _paths(item, f"{path}.", parents)


def _keys(fields: dict[str, Any], prefix: str) -> Iterator[str]:
    for name, value in fields.items():
        if isinstance(value, dict) and not any(each.startswith(MARK) for each in value):
            yield from _keys(value, f"{prefix}{name}.")
        elif name != ORIGIN and (isinstance(value, list) or len(str(value)) <= LONGEST_VALUE):
            yield prefix + name


class SortedValues(NamedTuple):
    """A key's values of one kind. They are numbered in order, so a test is a range of codes."""

    values: tuple[Any, ...]  # the garbage collector would walk a list each time
    codes: Array
    documents: Array  # of each code; empty if each document has exactly one

    def passes(self, operator: str, operands: Sequence[Any]) -> Array:
        """A mask over the codes."""
        spans = (self._span(operator, comparable(operand)) for operand in operands)
        if len(operands) == 1:
            [span] = spans
            inside: Array = (self.codes >= span.start) & (self.codes < span.stop)
            return inside
        wanted = np.zeros(len(self.values), np.bool_)
        for span in giving_way(spans):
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
        for kind, operands in test.values:
            if array_name(self._key, "codes", kind) in self._arrays:
                stored = self._sorted(kind)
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
                parsed = tuple(json.loads(values.tobytes()))
                self._kinds[kind] = SortedValues(parsed, codes, documents)
            return self._kinds[kind]


class ColumnCache:
    """Columns, each taken from `stored` or else built when a filter first names its key."""

    def __init__(self, stored: Mapping[str, Array] | None = None) -> None:
        self._arrays = stored or {}
        self._stored: dict[str, Column] = {}
        self._built: dict[str, Column] = {}
        self._building = ThreadLock()

    def is_ready(self, filters: Iterable[Filter]) -> bool:
        """Whether their masks need no reading of the metadata."""
        return all(self._find(key) for each in filters for key in keys_of(denying_own_keys(each)))

    def mask(self, filter: Filter, read_metadata: ReadMetadata) -> Array:
        return next(self.masks([filter], read_metadata))

    def masks(self, filters: Iterable[Filter], read_metadata: ReadMetadata) -> Iterator[Array]:
        """The metadata is read at most once."""
        filters = list(map(denying_own_keys, filters))
        keys = set().union(*map(keys_of, filters))
        columns = {key: column for key in keys if (column := self._find(key))}
        if missing := keys - columns.keys():
            with self._building():
                columns |= self._build(missing, read_metadata)
        return (_evaluate(filter, columns) for filter in filters)

    def _find(self, key: str) -> Column | None:
        if key not in self._stored and array_name(key, "exists") in self._arrays:
            self._stored[key] = Column(key, self._arrays)
        return self._stored.get(key) or self._built.get(key)

    def _build(self, keys: set[str], read_metadata: ReadMetadata) -> dict[str, Column]:
        """Those that are still missing: another thread may have built them meanwhile."""
        if missing := keys - self._built.keys():
            arrays = column_arrays(missing, read_metadata())
            recent = [*list(self._built)[-MOST_COLUMNS:], *keys - missing]
            built = {key: Column(key, arrays[key]) for key in missing}
            self._built = {key: self._built[key] for key in recent} | built
        return {key: self._built[key] for key in keys}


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
