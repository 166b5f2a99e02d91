"""Which keys and values documents have, for whoever is to write a filter."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import date
from typing import Any, NamedTuple, TypeAlias

from hybrid_retriever.metadata.cells import TypedCell, json_value
from hybrid_retriever.metadata.keys import CHUNK, notes_of
from hybrid_retriever.timing import giving_way

MOST_VALUES = 50  # a key with more different ones lists none
LONGEST_VALUE = 200  # characters; likewise
KINDS = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    date: "date",
    list: "list",
    type(None): "null",
}

KindAndValue: TypeAlias = tuple[str, Any]  # so that 1 and True are counted apart


class MetadataKey(NamedTuple):
    key: str  # dotted, if it is nested
    documents: int  # that have it
    kinds: list[str]  # of KINDS; a list's items count too
    values: list[Any]  # all of them, the commonest first; or none, if they are many or long


class KeyCounts:
    """Counts that add up over segments and shards."""

    def __init__(self, metadata: Iterable[dict[str, Any]] = ()) -> None:
        self._documents: Counter[str] = Counter()
        self._kinds: dict[str, set[str]] = defaultdict(set)
        self._values: dict[str, Counter[KindAndValue]] = defaultdict(Counter)
        self._unlisted: set[str] = set()
        for fields in giving_way(metadata):
            self._count(fields)

    @classmethod
    def of_all(cls, parts: Iterable["KeyCounts"]) -> "KeyCounts":
        total = cls()
        for key_counts in parts:
            total._documents.update(key_counts._documents)
            total._unlisted |= key_counts._unlisted
            for key, kinds in key_counts._kinds.items():
                total._kinds[key] |= kinds
            for key, values in key_counts._values.items():
                total._values[key].update(values)
        return total

    def summary(self) -> list[MetadataKey]:
        keys = sorted(self._documents, key=lambda key: (-self._documents[key], key))
        return [
            MetadataKey(key, self._documents[key], sorted(self._kinds[key]), self._listed(key))
            for key in keys
        ]

    def _count(self, fields: dict[str, Any]) -> None:
        if notes_of(fields):
            del fields[CHUNK]
        found = {leaf for key, value in fields.items() for leaf in _leaves(key, value)}
        self._documents.update({key for key, _, _ in found})
        for key, kind, value in found:
            self._kinds[key].add(kind)
            if kind != "list" and key not in self._unlisted:
                values = self._values[key]
                values[kind, value] += 1
                if len(values) > MOST_VALUES or (kind == "string" and len(value) > LONGEST_VALUE):
                    self._unlisted.add(key)

    def _listed(self, key: str) -> list[Any]:
        counts = self._values[key]
        if key in self._unlisted or len(counts) > MOST_VALUES:
            return []
        return [value for _, value in sorted(counts, key=lambda each: (-counts[each], str(each)))]


def _leaves(key: str, value: Any) -> Iterator[tuple[str, str, Any]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(f"{key}.{name}", item)
    elif isinstance(value, list):
        yield key, "list", None
        for item in value:
            yield from _leaves(key, item)
    else:
        kind = next(name for type_, name in KINDS.items() if isinstance(value, type_))
        yield key, kind, json_value(value) if isinstance(value, TypedCell) else value
