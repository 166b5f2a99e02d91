"""Translates the frameworks' filters, so that they match as in each framework's own evaluator.

Those compare as Python does. The retriever lets a list stand for each of its items, and tells True
from 1. A chunk's notes say which of its keys hold lists, so that the difference can be undone.
"""

import math
import operator
from collections.abc import Iterable, Mapping
from datetime import date, datetime
from itertools import accumulate
from pathlib import PurePath
from typing import Any

from hybrid_retriever.errors import InputError
from hybrid_retriever.filters.values import as_date
from hybrid_retriever.metadata.cells import TextCell
from hybrid_retriever.metadata.keys import CHUNK

Condition = Mapping[str, Any]

NOTHING: Condition = {CHUNK: {"$in": []}}
ORDERS = {">": "$gt", ">=": "$gte", "<": "$lt", "<=": "$lte"}
_PYTHON_ORDERS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
HAYSTACK_FIELDS = ("id", "content", "blob", "meta", "score", "embedding", "sparse_embedding")
SOURCE = f"{CHUNK}.source"  # the id of the document that a LlamaIndex node was cut from
SOURCE_KEYS = ("ref_doc_id", "doc_id", "document_id")  # LlamaIndex's stores add these to a node


def combined(*filters: Any) -> Condition | None:
    """All the filters that were given, so that a call's can only narrow the fixed one."""
    given = [each for each in filters if each is not None and each != {}]
    return _all_of(given) if given else None


def holds_string(key: str) -> Condition:
    return _all_of([_exists(CHUNK), _scalar(key, {key: {"$gte": ""}})])


def as_text(value: Any) -> Any:
    """So that the id or label "2025-04-01" does not match "2025-04-01T09:00", as a day would."""
    return TextCell(value) if isinstance(value, str) else value


def from_langchain(filter: Any) -> Any:
    """LangChain's FAISS store writes `$neq` for `$ne`, and a bare list for `$in`."""
    if callable(filter):
        raise InputError(
            'a function cannot filter before ranking; write a mapping, as in {"tenant": "acme"}'
        )
    if isinstance(filter, PurePath):  # a value, which was stored as text
        return str(filter)
    if not isinstance(filter, Mapping):
        return filter  # None, or something for the retriever to refuse
    translated = {}
    for key, value in filter.items():
        if key in ("$and", "$or") and isinstance(value, list | tuple):
            value = [from_langchain(each) for each in value]
        elif isinstance(value, list) and not str(key).startswith("$"):
            value = {"$in": [from_langchain(each) for each in value]}
        else:
            value = from_langchain(value)
        translated["$ne" if key == "$neq" and "$ne" not in filter else key] = value
    return translated


def from_haystack(filter: Any) -> Condition:
    match filter:
        case {"field": str(field), "operator": str(operator), "value": value}:
            return _haystack_test(_haystack_key(field), operator, value)
        case {"operator": "AND" | "OR" | "NOT" as operator, "conditions": [*conditions]}:
            if "field" not in filter:
                group = (_any_of if operator == "OR" else _all_of)(map(from_haystack, conditions))
                return _negated(group) if operator == "NOT" else group
    raise InputError(
        f"{filter!r:.100} is no Haystack filter; it needs field, operator and value, or else "
        "an operator (AND, OR, NOT) and conditions"
    )


def _haystack_key(field: str) -> str:
    if field.startswith("meta."):
        return field.removeprefix("meta.")
    if "." in field or field in HAYSTACK_FIELDS:
        raise InputError(f"only fields of meta can be filtered on, and not {field!r}")
    return field


def _haystack_test(key: str, operator: str, value: Any) -> Condition:
    """As Haystack does: a missing key is None, True is not 1, and only dates' strings order."""
    if operator in ("==", "!="):
        return _is_in(key, [value]) if operator == "==" else _negated(_is_in(key, [value]))
    if operator in ("in", "not in") and isinstance(value, list):
        return _is_in(key, value) if operator == "in" else _negated(_is_in(key, value))
    if operator in ORDERS:
        if moment := as_datetime(value):
            return _date_test(key, ORDERS[operator], moment)
        if isinstance(value, bool):
            return _scalar(key, {key: {"$in": _matching_booleans(operator, value)}})
        if not isinstance(value, str):
            return NOTHING if value is None else _scalar(key, {key: {ORDERS[operator]: value}})
    raise InputError(
        f"the filter `{key} {operator} {value!r:.60}` cannot be translated; use == or !=, in or "
        "not in with a list, or <, <=, >, >= with a number or an ISO 8601 date"
    )


def _is_in(key: str, values: list[Any]) -> Condition:
    tests = [_scalar(key, {key: {"$in": [value for value in values if not as_datetime(value)]}})]
    tests += [_date_test(key, "$eq", moment) for value in values if (moment := as_datetime(value))]
    if any(value is None for value in values):
        tests += [_negated(_exists(key)), _equals(key, [None])]
    return _any_of(tests)


def _date_test(key: str, operator: str, moment: datetime) -> Condition:
    """If either side has no time zone, Haystack compares what the two clocks read."""
    clock = f"{CHUNK}.clock.{key}"
    by_clock = {f"{CHUNK}.naive": key} if moment.tzinfo else _exists(clock)
    by_instant = _scalar(key, {key: {operator: moment}})
    return _if_else(by_clock, {clock: {operator: moment.replace(tzinfo=None)}}, by_instant)


def as_datetime(value: Any) -> datetime | None:
    if isinstance(value, str) and as_date(value):
        return datetime.fromisoformat(value)
    return value if isinstance(value, datetime) else None


def from_llama_index(filter: Any) -> Condition:
    """`filter` is a `MetadataFilters` or a `MetadataFilter`."""
    if hasattr(filter, "filters"):
        members = list(map(from_llama_index, filter.filters))
        if filter.condition == "not":
            return _negated(_any_of(members))
        return _any_of(members) if filter.condition == "or" and members else _all_of(members)
    test = _llama_index_test(filter.key, filter)
    if filter.key in SOURCE_KEYS:
        return _if_else(_exists(filter.key), test, _llama_index_test(SOURCE, filter))
    return test


def _llama_index_test(key: str, filter: Any) -> Condition:
    """As LlamaIndex's own evaluator: a missing or None value passes only !=, nin and is_empty."""
    operator, value = filter.operator.value, filter.value
    is_list = isinstance(value, list)
    if operator == "is_empty":
        return _negated(_not_empty(key))
    if operator in ("==", "!=") and not is_list:
        equal = NOTHING if value is None else _equals(key, [value])
        return equal if operator == "==" else _negated(equal)
    if operator in ORDERS and not is_list and value is not None:
        return _inequality(key, operator, value)
    if operator == "contains" and not is_list and value is not None:
        return _contains(key, [value])
    if isinstance(value, list):
        if operator in ("in", "nin"):
            return _equals(key, value) if operator == "in" else _negated(_equals(key, value))
        if operator == "any":
            return _contains(key, value)
        if operator == "all":
            there = _all_of([_exists(key), _negated(_equals(key, [None]))])
            return _all_of([there, *(_contains(key, [each]) for each in value)])
    raise InputError(
        f"the filter `{filter.key} {operator} {value!r:.60}` cannot be translated; use ==, !=, <, "
        "<=, >, >= or contains with one value, in, nin, any or all with a list, or is_empty"
    )


def _not_empty(key: str) -> Condition:
    tests = [{"$gt": ""}, {"$gte": -math.inf}, {"$gte": date.min}, {"$in": [False, True]}]
    return _any_of([{f"{CHUNK}.filled": key}, *({key: test} for test in tests)])


def _all_of(filters: Iterable[Condition]) -> Condition:
    members = list(filters) or [_negated(NOTHING)]
    return members[0] if len(members) == 1 else {"$and": members}


def _any_of(filters: Iterable[Condition]) -> Condition:
    members = list(filters) or [NOTHING]
    return members[0] if len(members) == 1 else {"$or": members}


def _negated(filter: Condition) -> Condition:
    return {"$not": filter}


def _if_else(condition: Condition, then: Condition, otherwise: Condition) -> Condition:
    return _any_of([_all_of([condition, then]), _all_of([_negated(condition), otherwise])])


def _exists(key: str) -> Condition:
    return {key: {"$exists": True}}


def _contains(key: str, values: list[Any]) -> Condition:
    """The value, or an item of the list, equals one of `values`."""
    equal_in_python = [each for each in (False, True, 0, 1) if each in values]
    return {key: {"$in": [*map(as_text, values), *equal_in_python]}}


def _equals(key: str, values: list[Any]) -> Condition:
    return _scalar(key, _contains(key, values))


def _inequality(key: str, sign: str, value: Any) -> Condition:
    """`sign` is one of `ORDERS`."""
    if not isinstance(value, int | float):
        return _scalar(key, {key: {ORDERS[sign]: as_text(value)}})
    tests = [{ORDERS[sign]: value + 0}, {"$in": _matching_booleans(sign, value)}]
    return _scalar(key, _any_of({key: test} for test in tests))


def _matching_booleans(sign: str, value: float) -> list[bool]:
    return [truth for truth in (False, True) if _PYTHON_ORDERS[sign](truth, value)]


def _scalar(key: str, filter: Condition) -> Condition:
    """`filter`, where `key` is neither a list nor inside one."""
    keys = list(accumulate(key.split("."), "{}.{}".format))
    return _all_of([filter, {f"{CHUNK}.lists": {"$nin": keys}}])
