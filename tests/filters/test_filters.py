import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, timedelta, timezone
from enum import StrEnum
from threading import Barrier
from unittest import mock
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from conftest import WordEncoder
from filter_oracle import COMPARISONS, MODES, ORDERED, PARIS, filters, matches, metadatas
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid_retriever import HybridRetriever
from hybrid_retriever.errors import InputError
from hybrid_retriever.filters import columns
from hybrid_retriever.filters.columns import ColumnCache
from hybrid_retriever.filters.language import parse_filter
from hybrid_retriever.store.segment import Segment


def index_of(*metadata):
    retriever = HybridRetriever(model=WordEncoder())
    retriever.add({"id": n, "text": "note", "metadata": each} for n, each in enumerate(metadata))
    return retriever


def found(retriever, filter, mode="hybrid"):
    return sorted(int(hit.id) for hit in retriever.search("note", 100, filter=filter, mode=mode))


@settings(max_examples=150)
@given(st.lists(metadatas, min_size=4, max_size=12), st.lists(filters, min_size=3, max_size=3))
def test_filters_equal_the_naive_evaluator(metadata, some_filters):
    retriever = index_of(*metadata)
    for filter, mode in zip(some_filters, MODES, strict=True):
        expected = [n for n, each in enumerate(metadata) if matches(filter, each)]
        assert found(retriever, filter, mode) == expected


@settings(max_examples=40)
@given(st.lists(metadatas, min_size=2, max_size=8), st.lists(filters, min_size=1, max_size=5))
def test_stored_columns_equal_the_naive_evaluator(metadata, some_filters):
    with mock.patch.object(columns, "STORED_FROM", 2):
        retriever = index_of(*metadata)
    for filter in some_filters:
        assert found(retriever, filter) == [n for n, m in enumerate(metadata) if matches(filter, m)]


def test_a_large_segment_is_filtered_without_reading_its_metadata(monkeypatch):
    monkeypatch.setattr(columns, "STORED_FROM", 2)
    retriever = index_of({"a": {"day": date(2024, 3, 1)}, "tags": ["x"]}, {"tags": ["x", "y"]})
    monkeypatch.setattr(Segment, "all_metadata", None)
    assert found(retriever, {"a.day": {"$gte": "2024-01-01"}}) == [0]
    assert found(retriever, {"tags": "y"}) == [1]


def test_every_comparison_of_every_pair_of_values():
    stored = [{"a": value} for value in [None, True, False, [], {}, *ORDERED]] + [{}]
    retriever = index_of(*stored)
    for name in ["$eq", "$ne", *COMPARISONS]:
        for operand in ORDERED:
            filter = {"a": {name: operand}}
            expected = [n for n, each in enumerate(stored) if matches(filter, each)]
            assert found(retriever, filter, "sparse") == expected, filter


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (1, [0, 3, 6]),
        ("1", [1]),
        (True, [2]),
        (None, [4]),
        (np.int64(1), [0, 3, 6]),
        ({"$ne": 1}, [1, 2, 4, 5]),
        ({"$gt": 1}, [6]),
        ({"$in": []}, []),
        ({"$in": np.array([7, 8])}, [6]),
        ({"$exists": False}, [5]),
        ("nothing has this", []),
    ],
)
def test_types_differ_and_a_missing_key_is_not_null(condition, expected):
    stored = [{"a": 1}, {"a": "1"}, {"a": True}, {"a": 1.0}, {"a": None}, {}, {"a": [1, 7]}]
    assert found(index_of(*stored), {"a": condition}) == expected


def test_parsed_filters_are_equal_only_if_they_choose_alike():
    operands = [1, True, "1", 0, False, None, "", date(2024, 3, 1), "2024-03-01"]
    forms = [{"a": {name: each}} for name in ("$eq", "$ne") for each in operands]
    forms += [{"$or": [form]} for form in forms]
    assert len({parse_filter(form) for form in forms * 2}) == len(forms)


def test_keys_and_values_stay_data():
    odd = ["o'hara", "x' OR '1'='1", '"; DROP TABLE documents; --', "%", "a\0b", "a[0]", "*"]
    retriever = index_of(*({text: text, "tenant": text} for text in odd))
    for number, text in enumerate(odd):
        assert found(retriever, {"tenant": text}) == found(retriever, {text: text}) == [number]


def test_a_key_is_found_in_any_case_where_a_document_lacks_it_as_written():
    stored = [{"Tenant": 1}, {" TENANT ": 1}, {"tenant": 2, "Tenant": 1}, {"Owner": {"Floor": 1}}]
    retriever = index_of(*stored)
    assert found(retriever, {"tenant": {"$ne": 1}}) == [2, 3]
    assert found(retriever, {"Tenant": 1}) == [0, 1, 2]
    assert found(retriever, {"owner.floor": 1}) == [3]
    assert found(index_of({"a ": {"b": 1}}, {"A_": {"b": 1}}), {"a .b": 1}) == [0, 1]


def test_a_key_costs_nothing_in_documents_that_lack_it(monkeypatch):
    retriever = index_of({"tags": ["x"], "a": [{"b": 1}]}, {"A.c": 1})
    looked_up, find = [], columns.values_at
    monkeypatch.setattr(columns, "values_at", lambda m, key: looked_up.append(key) or find(m, key))
    keys = dict.fromkeys(["a.b", "a.c", "a.d", "colour", "tags.x"], 1)
    assert retriever.unknown_keys(keys) == ["a.d", "colour", "tags.x"]
    assert looked_up == ["a.b", "a.c"]


def test_searches_at_once_load_a_key_once():
    columns, reads, start = ColumnCache(), [], Barrier(20)

    def read_metadata():
        reads.append(1)
        time.sleep(0.05)  # lets the other threads arrive
        return [{"a": 1}, {"a": 2}]

    def search(_):
        start.wait()
        return columns.mask(parse_filter({"a": 2}), read_metadata).tolist()

    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(search, range(20))) == [[False, True]] * 20
    assert len(reads) == 1


def test_times_compare_as_moments():
    first = datetime(2024, 10, 27, 2, 30, tzinfo=PARIS)  # the clocks go back, and show it twice
    retriever = index_of({"at": first}, {"at": first.replace(fold=1)}, {"at": 1729992600 * 10**9})
    assert found(retriever, {"at": first}) == [0]
    assert found(retriever, {"at": {"$gt": first}}) == [1]
    assert found(retriever, {"at": "2024-10-27T01:30:00Z"}) == [1]
    assert found(retriever, {"at": np.datetime64("2024-10-27T01:30", "ns")}) == [1]


@pytest.mark.parametrize("day", ["2025-04-01", date(2025, 4, 1), np.datetime64("2025-04-01")])
@pytest.mark.parametrize("stored_as", [str, datetime.fromisoformat])
def test_a_day_stands_for_all_its_times_each_in_its_own_zone(day, stored_as):
    times = ["03-31T23:59-08:00", "04-01T00:00+09:00", "04-01 23:59-08:00", "04-02T00:00+09:00"]
    retriever = index_of(*({"at": stored_as(f"2025-{each}")} for each in times))
    expected = {"$eq": [1, 2], "$ne": [0, 3], "$lt": [0], "$lte": [0, 1, 2], "$gt": [3]}
    for name, numbers in (expected | {"$gte": [1, 2, 3]}).items():
        assert found(retriever, {"at": {name: day}}) == numbers, name
    assert found(retriever, {"at": {"$in": [day, "2025-04-02"]}}) == [1, 2, 3]


def test_a_time_is_only_its_moment_and_a_code_is_no_time():
    retriever = index_of({"at": date(2025, 4, 1)}, {"at": "2025-04-01-12"}, {"at": "2025-04-01_09"})
    assert found(retriever, {"at": "2025-04-01"}) == [0]
    assert found(retriever, {"at": {"$gte": datetime(2025, 4, 1, 9)}}) == []


def test_many_keys_in_turn():
    retriever = index_of(*({f"key{n}": True} for n in range(80)))
    for n in [*range(80), 0]:
        assert found(retriever, {f"key{n}": True, "key1": {"$exists": n == 1}}, "sparse") == [n]


@pytest.mark.parametrize(
    ("filter", "named"),
    [
        ({"a": {"$regex": "x"}}, r"\$regex"),
        ({"$nor": [{"a": 1}]}, r"\$nor"),
        ({"$and": []}, r"\$and"),
        ({"$or": [{}]}, "non-empty"),
        ({"$not": {}}, "non-empty"),
        ({"a": {}}, "'a' is empty"),
        ({"a": {"b": 1}}, "'a.b'"),
        ({"a": [1, 2]}, r"\$in"),
        ({"a": {"$in": "abc"}}, "needs a list"),
        ({"a": {"$gt": None}}, r"\$gt"),
        ({"a": {"$exists": "false"}}, r"\$exists"),
        ({"a": float("nan")}, "nan"),
        ({"a": {"$ne": np.datetime64("NaT")}}, "cannot compare"),
        ({1: 1}, "operator 1"),
        ("a = 1", "mapping"),
        ("", "mapping"),
        ([], "mapping"),
    ],
)
def test_a_bad_filter_is_named_and_never_means_everything(filter, named):
    retriever = index_of({"a": 1})
    with pytest.raises(InputError, match=named):
        retriever.search("note", filter=filter)
    with pytest.raises(InputError, match=named):
        retriever.delete(filter=filter)
    assert len(retriever) == 1


@pytest.mark.parametrize("mode", MODES)
def test_distant_notes_inside_the_filter_do_not_starve(mode):
    retriever = HybridRetriever(model=WordEncoder())
    retriever.add({"id": n, "text": "oak desk", "metadata": {"tag": "old"}} for n in range(500))
    far = "desk lamp with a long brass arm and a green shade"
    retriever.add({"id": id, "text": far, "metadata": {"tag": "new"}} for id in "xyz")
    hits = retriever.search("oak desk", k=3, filter={"tag": "new"}, mode=mode)
    assert [hit.id for hit in hits] == ["x", "y", "z"]


@pytest.fixture(scope="module")
def compressed():
    vectors = np.random.default_rng(0).standard_normal((20_500, 128), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    retriever = HybridRetriever(model=None)
    retriever.add(
        {"id": n, "text": "note", "metadata": {"n": n, "tenth": n % 10}, "embedding": vector}
        for n, vector in enumerate(vectors)
    )
    retriever.delete(range(0, len(vectors), 7))
    assert retriever.info()["compressed_segments"] == 1
    return retriever, vectors


@pytest.mark.parametrize(
    ("filter", "least_recall"),
    [
        ({"tenth": 3}, 1),  # few enough to search exactly
        ({"n": {"$gte": 20_490}}, 1),
        ({"n": -1}, 1),
        ({"tenth": {"$in": [1, 2]}}, 0.95),
        ({"n": {"$gt": 17_000}}, 0.95),
        ({"tenth": {"$ne": 4}}, 0.95),
        ({"n": {"$exists": True}}, 0.95),
    ],
)
def test_the_compressed_scan_neither_leaks_nor_starves(compressed, filter, least_recall):
    retriever, vectors = compressed
    live = [n for n in range(len(vectors)) if n % 7]
    allowed = np.array([n for n in live if matches(filter, {"n": n, "tenth": n % 10})], int)
    missed = 0
    for query in vectors[:20]:  # each is nearest to itself, whether allowed, excluded or deleted
        best = allowed[np.argsort(-vectors[allowed] @ query)[:10]].tolist()
        hits = retriever.search("", embedding=query, filter=filter, mode="dense")
        ids = [int(hit.id) for hit in hits]
        assert len(ids) == len(best) and np.isin(ids, allowed).all()
        assert ids == best or least_recall < 1
        missed += len(set(best) - set(ids))
        deep = retriever.search("note", 300, embedding=query, filter=filter)
        assert np.isin([int(hit.id) for hit in deep], allowed).all()
    assert missed <= (1 - least_recall) * 200


def test_six_distant_vectors_come_in_exact_order(compressed):
    retriever, vectors = compressed
    six = [int(n) for n in np.argsort(-vectors @ vectors[1]) if n % 7][-6:]
    hits = retriever.search("", embedding=vectors[1], filter={"n": {"$in": six}}, mode="dense")
    assert [int(hit.id) for hit in hits] == six


def test_metadata_comes_back_exactly():
    metadata = {
        "z": [1, 1.0, True, None, "1", -0.0, 1e308, 0.1 + 0.2, 2**200, [], {}, "\0date", "😀\0"],
        "a": {"day": date(2024, 2, 29), "written": "2024-02-29", "": ""},
        "times": [
            datetime(2024, 1, 1, 0, 0, 0, 1),
            datetime(2024, 1, 1, tzinfo=timezone(timedelta(hours=5, minutes=45))),
            datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=PARIS),
            datetime(2024, 3, 31, 2, 30, tzinfo=PARIS),  # which the clocks skip
            datetime.max.replace(tzinfo=ZoneInfo("America/Lima")),
        ],
    }
    retriever = index_of(metadata)
    [hit] = retriever.search("note", filter={"times": {"$gt": date(9999, 1, 1)}})
    assert repr(hit.metadata) == repr(retriever.get("0").metadata) == repr(metadata)
    hit.metadata["z"].clear()
    assert retriever.search("note")[0].metadata == metadata


@pytest.mark.parametrize(
    "value",
    [
        (1, 2),
        {1},
        b"x",
        float("nan"),
        float("inf"),
        np.float32(1),
        StrEnum("Colour", "red").red,
        {1: "a"},
        {"\0date": ["2024-01-01", None, 0]},
        "\ud800",
        [object()],
    ],
    ids=lambda value: type(value).__name__,
)
def test_metadata_that_would_change_is_refused_by_name(value):
    with pytest.raises(InputError, match=r"item 1 .*metadata\.outer\.inner"):
        index_of({}, {"outer": {"inner": value}})
