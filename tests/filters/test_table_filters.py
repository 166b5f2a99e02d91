"""How a row filters depends on nothing but that row."""

import copy
import json
import pickle
import random
from datetime import date, datetime, timedelta

import pytest

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.cli.options import parse_filters
from hybrid_retriever.cli.output import print_json
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers import read
from hybrid_retriever.sync import sync

CELLS = [
    *("12", "13", "9", "acme", "TRUE", "false", "tbd", "3.1", "3.10", "19.90", "$19.90", "0.00"),
    *("€1.500", "01/02/2025", "15/03/2023", "2024-06-01", "01234"),
]
NUMBERS = {"12", "13", "9", "3.1", "3.10", "19.90", "$19.90", "0.00", "01234"}


def index_of(path, rows, header="id;text;Value"):
    path.write_text("\n".join([header, *rows, ""]), encoding="utf-8")
    retriever = HybridRetriever(model=None)
    retriever.add(read(path))
    return retriever


def found(retriever, filter):
    return {hit.id for hit in retriever.search("note", 100, filter=filter)}


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    """Each row's id is its cell."""
    path = tmp_path_factory.mktemp("cells") / "a.csv"
    return index_of(path, [f"{cell};note;{cell}" for cell in CELLS])


@pytest.mark.parametrize(
    ("operand", "equal"),
    [
        *[(12, "12"), ("12", "12"), ("acme", "acme"), (0, "0.00"), (19.9, "$19.90")],
        *[(True, "TRUE"), ("TRUE", "TRUE"), ("true", "TRUE"), ("FALSE", "false")],
        *[(3.1, "3.1"), ("3.1", "3.1"), ("3.10", "3.10"), ("01234", "01234")],
        *[(date(2023, 3, 15), "15/03/2023"), ("2023-03-15", "15/03/2023")],
        *[(cell, cell) for cell in ("15/03/2023", "01/02/2025", "$19.90", "€1.500")],
        *[(1234, None), (1.5, None), (1500, None), (1, None), (date(2025, 2, 1), None)],
    ],
)
def test_a_cell_equals_its_value_and_its_text(cells, operand, equal):
    assert found(cells, {"value": operand}) == {equal} - {None}
    for negation in ({"$ne": operand}, {"$nin": [operand]}, {"$not": {"$eq": operand}}):
        assert found(cells, {"value": negation}) == set(CELLS) - {equal}


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ({"$lt": 20}, NUMBERS - {"01234"}),
        ({"$gte": "10"}, {"12", "13", "19.90", "$19.90", "01234"}),
        ({"$gte": "01000", "$lte": "19999"}, {"01234"}),
        ({"$lt": "2024-01-01"}, {"15/03/2023"}),
        ({"$gte": "2024-01-01"}, {"2024-06-01"}),
        ({"$gte": date(2020, 1, 1)}, {"15/03/2023", "2024-06-01"}),
        ({"$lt": "m"}, {"acme"}),
    ],
)
def test_a_range_holds_only_cells_of_its_kind(cells, condition, expected):
    assert found(cells, {"value": condition}) == expected


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("value=3.10", {"3.10"}),
        ("value=3.1", {"3.1"}),
        ("value=19.90", {"19.90", "$19.90"}),
        ("value!=true", set(CELLS) - {"TRUE"}),
        ("value!=TRUE", set(CELLS) - {"TRUE"}),
        ("value!=0", set(CELLS) - {"0.00"}),
        ("value>=19.90", {"19.90", "$19.90", "01234"}),
        ("value<31/12/2023", {"15/03/2023"}),
    ],
)
def test_the_commands_filters(cells, test, expected):
    assert found(cells, parse_filters([test])) == expected


def test_the_commands_filters_on_other_metadata():
    retriever = HybridRetriever(model=None)
    values = {"price": 19.9, "soon": "tbd", "day": "2024-06-01", "unclear": "01/02/2025"}
    retriever.add(Document("note", id, metadata={"v": value}) for id, value in values.items())
    assert found(retriever, parse_filters(["v=19.90"])) == {"price"}
    assert found(retriever, parse_filters(["v>=2024-01-01"])) == {"day"}
    assert found(retriever, {"v": {"$lt": "2024-01-01"}}) == set()
    with pytest.raises(InputError, match="may be 2025-02-01 or 2025-01-02"):
        parse_filters(["v<01/02/2025"])


@pytest.mark.parametrize("seed", range(4))
def test_a_row_filters_alone_as_it_does_among_others(tmp_path, seed):
    chance = random.Random(seed)
    pool = [*CELLS, "", "n/a", "1,5", "1.234,50", "2,750", "€5", "3/15/2023", 'pipe 5"']
    operands = [*pool, 0, 12, 3.1, 1.5, 1500, date(2025, 1, 2), "2024-01-01"]
    names = ["$eq", "$ne", "$lt", "$gte"]
    filters = [{"Value": {chance.choice(names): chance.choice(operands)}} for _ in range(60)]
    filters += [{"Value": {"$ne": operand}} for operand in (True, False, None)]
    rows = [f"{id};note;{chance.choice(pool)}" for id in range(12)]
    alone = [index_of(tmp_path / "a.csv", [row]) for row in rows]
    together = index_of(tmp_path / "a.csv", chance.sample(rows, len(rows)))
    for filter in filters:
        assert found(together, filter) == set().union(*(found(each, filter) for each in alone))


@pytest.mark.parametrize("tenant", [12, "12"])
def test_new_rows_open_no_filter_and_stop_no_delete(tmp_path, tenant):
    path, retriever = tmp_path / "a.csv", HybridRetriever(model=None)
    content = "id,text, Tenant ,confidential\na,note,12,TRUE\nb,note,13,FALSE\n"
    for rows in (content, content + "c,note,acme,tbd\n"):
        path.write_text(rows)
        sync(retriever, path)
    assert found(retriever, {"confidential": {"$ne": True}}) == {"b", "c"}
    assert found(retriever, {"tenant": {"$ne": tenant}}) == {"b", "c"}
    copy = HybridRetriever(model=None)
    copy.add(map(retriever.get, retriever.ids()))
    copy.delete(filter={"tenant": tenant})
    assert found(copy, None) == {"b", "c"}


def test_a_column_is_not_hidden_by_the_files_own_key(tmp_path):
    retriever = index_of(tmp_path / "a.csv", ["a;note;internal", "b;note;web"], "id;text;Source")
    assert found(retriever, {"source": {"$ne": "internal"}}) == {"b"}


@pytest.mark.parametrize("carry", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_cells_survive_copying_and_adding_again(cells, carry):
    other = HybridRetriever(model=None)
    other.add(carry(cells.get(cell)) for cell in CELLS)
    assert all(cell in found(other, {"value": cell}) for cell in CELLS)
    assert found(other, {"value": {"$gte": 0}}) == NUMBERS
    assert cells.add(other.get(cell) for cell in CELLS).unchanged == len(CELLS)


def test_cells_act_as_plain_values(tmp_path, capsys):
    row = "a;note;12;$1.5;3.10;15/03/2023;15/03/2023 09:30"
    retriever = index_of(tmp_path / "a.csv", [row], "id;text;a;b;c;d;e")
    values = [retriever.get("a").metadata[key] for key in "abcde"]
    print_json(values)
    shown = [12, "$1.5", "3.10", "2023-03-15", "2023-03-15T09:30:00"]
    assert json.loads(capsys.readouterr().out) == shown
    retriever.add(Document("note", "b", metadata={"e": values[-1] + timedelta(1)}))
    assert found(retriever, {"e": datetime(2023, 3, 16, 9, 30)}) == {"b"}


def test_a_boost_ranks_cells_by_their_numbers(tmp_path):
    retriever = index_of(tmp_path / "a.csv", ["a;note;5", "b;note;19.90", "c;note;$7", "d;note;x"])
    hits = retriever.search("note", boost={"value": 1})
    ranks = {hit.id: hit.legs["value"].rank for hit in hits if "value" in hit.legs}
    assert ranks == {"b": 1, "c": 2, "a": 3}


@pytest.mark.parametrize("day", ["1/2/25", "02.01.25", "15 Mar 25", "15-Mar-25", "Mar 15, 25"])
def test_a_date_that_ends_in_its_year_is_never_ordered_as_text(saved, day):
    retriever = HybridRetriever(model=None)
    retriever.add(saved("a.csv", f'text,due\nx,"{day}"\n'))
    retriever.add([{"text": "x", "metadata": {"due": day}}])
    assert len(retriever.search("x", filter={"due": day})) == 2
    for operator in ("$lt", "$gt"):
        assert not retriever.search("x", filter={"due": {operator: "2024-01"}})


@pytest.mark.parametrize("header", ["Tenant ID", "tenant-id", "TENANT_ID"])
def test_a_key_is_spelled_as_freely_as_a_column_option(saved, header):
    retriever = HybridRetriever(model=None)
    retriever.add(saved("a.csv", f"id,text,{header}\na,x,acme\nb,x,zeta\n"))
    assert [hit.id for hit in retriever.search("x", filter={"tenant_id": {"$ne": "zeta"}})] == ["a"]
