"""Parses Mongo-style filters into a small tree. Nothing in a filter ever becomes SQL."""

import math
from collections.abc import Iterator, Mapping
from datetime import date, datetime, time, timedelta, timezone
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hybrid_retriever import limits
from hybrid_retriever.errors import InputError

RANGES = ("$gt", "$gte", "$lt", "$lte")
OPERATORS = "$eq $ne $gt $gte $lt $lte $in $nin $exists $not; between filters, $and $or $not"


class Kind(IntEnum):
    """Values compare only within a kind, so 1, "1" and True differ."""

    NULL = 0
    BOOLEAN = 1
    NUMBER = 2
    STRING = 3
    DATE = 4
    CONTAINER = 5  # only exists


Value: TypeAlias = tuple[Kind, Any]


class Test(NamedTuple):
    key: str
    operator: str  # $in, $exists, or one of RANGES
    values: tuple[Value, ...]


class Group(NamedTuple):
    operator: str  # $and, $or or $not
    members: tuple["Filter", ...]


Filter: TypeAlias = Test | Group  # hashable, and equal filters choose the same documents


def parse_filter(filter: Any, depth: int = 0) -> Filter:
    if not isinstance(filter, Mapping) or not filter:
        raise InputError('a filter must be a non-empty mapping, as in {"tenant": "acme"}')
    _check_depth(depth)
    members: list[Filter] = []
    for key, condition in filter.items():
        if key in ("$and", "$or"):
            if not isinstance(condition, list | tuple) or not condition:
                raise InputError(f"{key} needs a non-empty list of filters")
            members.append(Group(key, tuple(parse_filter(each, depth + 1) for each in condition)))
        elif key == "$not":
            members.append(Group(key, (parse_filter(condition, depth + 1),)))
        elif not isinstance(key, str) or key.startswith("$"):
            raise InputError(
                f"unknown filter operator {key!r}; use a metadata key, $and, $or or $not"
            )
        else:
            key = limits.text("a filter's key", key, limits.KEY_CHARACTERS)
            members.append(_parse_condition(key, condition, depth))
    return Group("$and", tuple(members))


def keys_of(filter: Filter) -> set[str]:
    if isinstance(filter, Test):
        return {filter.key}
    return {key for member in filter.members for key in keys_of(member)}


def typed(value: Any) -> Value:
    """A stored value in comparable form. A date is its midnight, and a naive time is UTC."""
    if isinstance(value, str):
        return Kind.STRING, value
    if isinstance(value, bool):
        return Kind.BOOLEAN, value
    if isinstance(value, int | float):
        return Kind.NUMBER, value
    if isinstance(value, date):
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
        # A fixed offset: two times in one named zone would compare by their clocks alone.
        return Kind.DATE, moment.replace(tzinfo=timezone(moment.utcoffset() or timedelta()))
    return (Kind.NULL if value is None else Kind.CONTAINER), 0


def as_date(text: str) -> datetime | None:
    """The moment that an ISO 8601 string names. JSON has no other way to write one."""
    try:
        return typed(datetime.fromisoformat(text))[1] if text[4:5] == text[7:8] == "-" else None
    except ValueError:
        return None


def values_at(value: Any, key: str | None) -> Iterator[Any]:
    """What a dotted `key` names in metadata. A list stands for each of its items, too."""
    if key is None:
        yield value
    if isinstance(value, list):
        for item in value:
            yield from values_at(item, key)
    elif isinstance(value, dict) and key is not None:
        if key in value:
            yield from values_at(value[key], None)
        dot = key.find(".")
        while dot >= 0:
            if key[:dot] in value:
                yield from values_at(value[key[:dot]], key[dot + 1 :])
            dot = key.find(".", dot + 1)


def _parse_condition(key: str, condition: Any, depth: int) -> Filter:
    if not isinstance(condition, Mapping):
        condition = {"$eq": condition}
    if not condition:
        raise InputError(f"the filter on {key!r} is empty")
    _check_depth(depth)
    tests = (_parse_test(key, name, operand, depth) for name, operand in condition.items())
    return Group("$and", tuple(tests))


def _parse_test(key: str, operator: Any, operand: Any, depth: int) -> Filter:
    test: Filter
    if operator in ("$eq", "$ne"):
        test = Test(key, "$in", (_operand(key, operand),))
    elif operator in ("$in", "$nin"):
        if not isinstance(operand, list | tuple | set | frozenset | np.ndarray):
            raise InputError(f"{operator} on {key!r} needs a list")
        test = Test(key, "$in", tuple(_operand(key, each) for each in operand))
    elif operator in RANGES:
        test = Test(key, operator, (_operand(key, operand),))
        if test.values[0][0] < Kind.NUMBER:
            raise InputError(f"{operator} on {key!r} needs a number, a string or a date")
    elif operator == "$exists":
        if not isinstance(operand, bool):
            raise InputError(f"$exists on {key!r} needs true or false")
        test = Test(key, operator, ())
    elif operator == "$not":
        test = _parse_condition(key, operand, depth + 1)
    elif str(operator).startswith("$"):
        raise InputError(f"unknown filter operator {operator!r}; the operators are {OPERATORS}")
    else:
        raise InputError(
            f"{operator!r} is no operator; those begin with $, as in $in, and a nested key is "
            f"written with a dot: '{key}.{operator}'"
        )
    negated = operator in ("$ne", "$nin", "$not") or (operator == "$exists" and not operand)
    return Group("$not", (test,)) if negated else test


def _operand(key: str, operand: Any) -> Value:
    if isinstance(operand, np.datetime64):  # as an item, nanoseconds would be a number
        operand = operand.astype("datetime64[us]").item() or math.nan
    value = typed(operand.item() if isinstance(operand, np.generic) else operand)
    if value[0] == Kind.CONTAINER or (isinstance(value[1], float) and math.isnan(value[1])):
        raise InputError(
            f"cannot compare {key!r} with {operand!r:.60}; give a string, number, boolean, date "
            "or None, or $in with a list of them"
        )
    return value


def _check_depth(depth: int) -> None:
    if depth > limits.NESTING:
        raise InputError(f"the filter is nested more than {limits.NESTING} deep")
