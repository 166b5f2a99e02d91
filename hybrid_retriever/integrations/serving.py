"""Checks on the filters of an index that is served, by MCP or over HTTP."""

import logging
from collections.abc import Mapping
from typing import Any

from hybrid_retriever.errors import InputError
from hybrid_retriever.filters.language import Filter, Group, negated_keys, parse_filter
from hybrid_retriever.reader import Reader

log = logging.getLogger(__name__)

MOST_TESTS = 100  # in a filter


def checked_scope(retriever: Reader, filter: Mapping[str, Any]) -> Reader:
    """A scope to serve. A key that no document has is refused where a misspelling would leak."""
    scope = retriever.scoped(filter)
    for key in sorted(negated_keys(parse_filter(filter))):
        if not retriever.count({key: {"$exists": True}}):  # in an empty index too, which may fill
            raise InputError(
                f"no document has the key {key!r}, so the filter would hide nothing by it; check "
                "its spelling, or first index a document that has it"
            )
    for key in retriever.unknown_keys(filter):
        log.warning("No document has the key %r yet, so a scope shows none by it", key)
    return scope


def unknown_keys(reader: Reader, filter: Mapping[str, Any] | None) -> list[str]:
    """The keys of a caller's filter that no document has. Too long a filter is refused."""
    if not filter:
        return []
    if _tests_in(parse_filter(filter)) > MOST_TESTS:
        raise InputError(f"a filter may have {MOST_TESTS} tests; put alternatives into one $in")
    return reader.unknown_keys(filter)


def _tests_in(filter: Filter) -> int:
    return sum(map(_tests_in, filter.members)) if isinstance(filter, Group) else 1
