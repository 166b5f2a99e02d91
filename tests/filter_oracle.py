"""Random filters and metadata, and what docs/filters.md says of them, one document at a time."""

import operator
from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

from hypothesis import strategies as st

MODES = ["sparse", "dense", "hybrid"]
PARIS = ZoneInfo("Europe/Paris")
COMPARISONS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
MOMENTS = {
    date(2024, 3, 1): 0,
    "2024-03-01": 0,
    datetime(2024, 3, 1): 0,
    datetime(2024, 3, 1, 1, tzinfo=PARIS): 0,
    "2024-03-01T09:00:00+02:00": 7,
    datetime(2024, 3, 1, 7, tzinfo=UTC): 7,
    date(2024, 3, 2): 24,
    datetime(2024, 3, 1, 0, 30, tzinfo=PARIS): -0.5,
    "2024-03-01T23:00:00-08:00": 31,
    "2024-03-02": 24,
}  # in hours
DAYS = [date(2024, 3, 1), date(2024, 3, 2), "2024-03-01", "2024-03-02"]
ORDERED = [0, 1, 1.0, 2.5, -3, 2**53, 2**53 + 1, "", "1", "a", "o'hara", "é", *MOMENTS]

scalars = st.sampled_from([None, True, False, *ORDERED])
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)
metadatas = st.dictionaries(st.sampled_from(["a", "b", "a.b"]), values)
conditions = st.recursive(
    st.dictionaries(st.sampled_from(["$eq", "$ne"]), scalars, min_size=1, max_size=1)
    | st.dictionaries(st.sampled_from([*COMPARISONS]), st.sampled_from(ORDERED), min_size=1)
    | st.dictionaries(st.sampled_from(["$in", "$nin"]), st.lists(scalars), min_size=1, max_size=1)
    | st.fixed_dictionaries({"$exists": st.booleans()}),
    lambda inner: st.fixed_dictionaries({"$not": inner}),
    max_leaves=2,
)
keys = st.sampled_from(["a", "b", "a.b", "b.a", "c"])
filters = st.recursive(
    st.dictionaries(keys, scalars | conditions, min_size=1, max_size=2),
    lambda inner: (
        st.fixed_dictionaries({"$and": st.lists(inner, min_size=1, max_size=2)})
        | st.fixed_dictionaries({"$or": st.lists(inner, min_size=1, max_size=3)})
        | st.fixed_dictionaries({"$not": inner})
    ),
    max_leaves=4,
)


def matches(filter, metadata):
    """The oracle: docs/filters.md, one document at a time."""

    def holds(key, condition):
        if key in ("$and", "$or"):
            return (all if key == "$and" else any)(matches(f, metadata) for f in condition)
        if key == "$not":
            return not matches(condition, metadata)
        found = [value for path, value in flattened(metadata) if ".".join(path) == key]
        return passes(found, condition if isinstance(condition, dict) else {"$eq": condition})

    return all(holds(*item) for item in filter.items())


def flattened(value, path=()):
    yield path, value
    if isinstance(value, list):
        for item in value:
            yield from flattened(item, path)
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flattened(item, (*path, key))


def passes(found, condition):
    def holds(name, operand):
        if name == "$exists":
            return bool(found) == operand
        if name == "$not":
            return not passes(found, operand)
        if name in COMPARISONS:
            return any(compare(COMPARISONS[name], value, operand) for value in found)
        wanted = operand if name in ("$in", "$nin") else [operand]
        equal = any(compare(operator.eq, value, each) for value in found for each in wanted)
        return equal == (name in ("$eq", "$in"))

    return all(holds(*item) for item in condition.items())


def compare(test, value, operand):
    if isinstance(value, list | dict):
        return False
    if operand in DAYS and value in MOMENTS:
        return test(str(value)[:10], str(operand))
    if isinstance(value, date) or isinstance(operand, date):
        return value in MOMENTS and operand in MOMENTS and test(MOMENTS[value], MOMENTS[operand])
    kinds = {type(value), type(operand)}
    return (len(kinds) == 1 or kinds == {int, float}) and test(value, operand)
