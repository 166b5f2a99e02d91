"""Builds the retriever's filters so that they compare as Python does, as the frameworks' do.

The retriever lets a list stand for each of its items, and tells True from 1. A chunk's notes say
which of its keys hold lists, so that the difference can be undone.
"""

import operator
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

from hybrid_retriever.metadata.keys import CHUNK

Condition = Mapping[str, Any]

NOTHING: Condition = {CHUNK: {"$in": []}}
ORDERS = {">": "$gt", ">=": "$gte", "<": "$lt", "<=": "$lte"}
_PYTHON_ORDERS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}


def all_of(filters: Iterable[Condition]) -> Condition:
    members = list(filters)
    return _group("$and", members) if members else negated(NOTHING)


def any_of(filters: Iterable[Condition]) -> Condition:
    members = list(filters)
    return _group("$or", members) if members else NOTHING


def negated(filter: Condition) -> Condition:
    return {"$not": filter}


def either(condition: Condition, then: Condition, otherwise: Condition) -> Condition:
    return any_of([all_of([condition, then]), all_of([negated(condition), otherwise])])


def exists(key: str) -> Condition:
    return {key: {"$exists": True}}


def holds(key: str, values: Iterable[Any]) -> Condition:
    """The value, or an item of the list, equals one of `values`."""
    listed = list(values)
    twins = [
        twin for twin in (False, True, 0, 1) if any(_is_number(v) and v == twin for v in listed)
    ]
    return {key: {"$in": listed + twins}}


def equals(key: str, values: Iterable[Any]) -> Condition:
    return single(key, holds(key, values))


def is_none(key: str) -> Condition:
    """Missing, or None."""
    return any_of([negated(exists(key)), equals(key, [None])])


def ordered(key: str, sign: str, value: Any) -> Condition:
    """`sign` is one of `ORDERS`."""
    if not _is_number(value):
        return single(key, {key: {ORDERS[sign]: value}})
    tests = [{ORDERS[sign]: value + 0}, {"$in": truths(sign, value)}]
    return single(key, any_of({key: test} for test in tests))


def truths(sign: str, value: float) -> list[bool]:
    return [truth for truth in (False, True) if _PYTHON_ORDERS[sign](truth, value)]


def single(key: str, filter: Condition) -> Condition:
    """`filter`, where `key` is neither a list nor inside one."""
    way = list(accumulate(key.split("."), "{}.{}".format))
    return all_of([filter, {f"{CHUNK}.lists": {"$nin": way}}])


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _group(name: str, members: list[Condition]) -> Condition:
    return members[0] if len(members) == 1 else {name: members}
