"""Parses Mongo-style filters into a small tree. Nothing in a filter ever becomes SQL."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import date
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hybrid_retriever import limits
from hybrid_retriever.errors import InputError
from hybrid_retriever.filters.values import Kind, Value, bounds, equals
from hybrid_retriever.metadata.keys import ORIGIN_KEYS, OWN, root_key
from hybrid_retriever.timing import giving_way

RANGES = ("$gt", "$gte", "$lt", "$lte")
OPERATORS = "$eq $ne $gt $gte $lt $lte $in $nin $exists $not; between filters, $and $or $not"


class Test(NamedTuple):
    key: str
    operator: str  # $in, $exists, or one of RANGES
    values: tuple[tuple[Kind, tuple[Any, ...]], ...]  # by kind; one of them must be met


class Group(NamedTuple):
    operator: str  # $and, $or or $not
    members: tuple["Filter", ...]


class Scoped(Group):
    """The $and of a scope and a filter. The filter is evaluated, and kept, inside the scope."""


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


def optional_filter(filter: Any) -> Filter | None:
    """For calls that read, to which None and {} mean no filter."""
    return None if filter is None or filter == {} else parse_filter(filter)


def tests_in(filter: Filter) -> list[Test]:
    if isinstance(filter, Test):
        return [filter]
    return [test for member in filter.members for test in tests_in(member)]


def keys_of(filter: Filter) -> set[str]:
    return {test.key for test in tests_in(filter)}


def bytes_of(filter: Filter) -> int:
    """Roughly the memory that it takes."""
    tests = tests_in(filter)
    values = (each for test in tests for _, operands in test.values for each in operands)
    return sum(map(sys.getsizeof, chain(values, *tests)))


def negated_keys(filter: Filter, is_negated: bool = False) -> set[str]:
    """The keys of tests that keep documents out. A document without the key passes those."""
    if isinstance(filter, Test):
        return {filter.key} if is_negated else set()
    is_negated ^= filter.operator == "$not"
    return {key for member in filter.members for key in negated_keys(member, is_negated)}


def denying_own_keys(filter: Filter, is_negated: bool = False) -> Filter:
    """A column such as `folder` can keep its record out of a filter on it, but never let it in."""
    if isinstance(filter, Group):
        is_negated ^= filter.operator == "$not"
        members = (denying_own_keys(member, is_negated) for member in filter.members)
        return Group(filter.operator, tuple(members))
    if is_negated and root_key(filter.key) in (*ORIGIN_KEYS, "sheet"):
        return Group("$or", (filter, filter._replace(key=OWN + filter.key)))
    return filter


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
        test = Test(key, "$in", _by_kind(equals(key, _operand(key, operand))))
    elif operator in ("$in", "$nin"):
        if not isinstance(operand, list | tuple | set | frozenset | np.ndarray):
            raise InputError(f"{operator} on {key!r} needs a list")
        values = (value for each in operand for value in equals(key, _operand(key, each)))
        test = Test(key, "$in", _by_kind(values))
    elif operator in RANGES:
        test = Test(key, operator, _by_kind(bounds(operator, _operand(key, operand))))
        if not test.values:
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
            f"{operator!r} is not an operator; operators begin with $, as in $in, and a nested key "
            f"is written with a dot: '{key}.{operator}'"
        )
    negated = operator in ("$ne", "$nin", "$not") or (operator == "$exists" and not operand)
    return Group("$not", (test,)) if negated else test


def _by_kind(values: Iterable[Value]) -> tuple[tuple[Kind, tuple[Any, ...]], ...]:
    """A pair for each value would make a long $in slow to hash, and to collect as garbage."""
    grouped = defaultdict(list)
    for kind, value in giving_way(values):
        grouped[kind].append(value)
    return tuple((kind, tuple(each)) for kind, each in grouped.items())


def _operand(key: str, operand: Any) -> Any:
    if isinstance(operand, np.datetime64):  # as an item, nanoseconds would be a number
        is_day = operand.dtype == "datetime64[D]"
        operand = (operand if is_day else operand.astype("datetime64[us]")).item() or math.nan
    value = operand.item() if isinstance(operand, np.generic) else operand
    is_scalar = value is None or isinstance(value, str | int | float | date)
    if not is_scalar or (isinstance(value, float) and math.isnan(value)):
        raise InputError(
            f"cannot compare {key!r} with {operand!r:.60}; give a string, number, boolean, date "
            "or None, or $in with a list of them"
        )
    return value


def _check_depth(depth: int) -> None:
    if depth > limits.NESTING:
        raise InputError(f"the filter is nested more than {limits.NESTING} deep")
