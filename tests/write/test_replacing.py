"""`add(replace=...)`, held to a dictionary."""

import asyncio
import pickle
import random

import pytest
from conftest import WordEncoder
from reading import tree

from hybrid_retriever import HybridRetriever
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers import read


def row(id, table="faq", text=None):
    return {"id": id, "text": text or f"row {id}", "metadata": {"table": table}}


def stored(retriever):
    return {id: retriever.get(id).text for id in retriever.ids()}


def test_mirrors_equal_their_tables_and_embed_only_new_text():
    rng, encoder = random.Random(0), WordEncoder()
    retriever, tables = HybridRetriever(model=encoder), {"a": {}, "b": {}}
    for night in range(24):
        name = rng.choice("ab")
        before, had = tables[name], set(stored(retriever).values())
        ids = [f"{name}{'é' * (n % 3)}{n}" for n in rng.sample(range(400), rng.randint(1, 300))]
        now = tables[name] = {id: f"{id} v{rng.choice([0, 0, night])}" for id in ids}
        rows = (row(id, name, text) for id, text in now.items())
        encoder.documents.clear()
        result = retriever.add(
            rows, replace={"table": name}, allow_deletes=True, wait=night % 3 > 0
        )
        retriever.catch_up()
        same = len(now.items() & before.items())
        assert result == (len(now.keys() - before), len(now.keys() & before) - same, same)
        assert result.removed == len(before.keys() - now)
        assert stored(retriever) == tables["a"] | tables["b"]
        assert had.isdisjoint(encoder.documents)
    assert {hit.id for hit in retriever.search("v0", 999, mode="dense")} == set(retriever.ids())


def failing():
    yield from map(row, range(100, 700))
    raise ConnectionError("the database went away")


@pytest.mark.parametrize(
    ("documents", "replace", "error"),
    [
        (list, {"table": "faq"}, "got no documents"),
        (list, "all", "got no documents"),
        (failing, {"table": "faq"}, "went away"),
        (lambda: [row(9)], {"tabel": "faq"}, "'9' is outside the filter"),
        (lambda: [row(9), row(8, "other")], {"table": "faq"}, "'8' is outside the filter"),
        (lambda: [row(9)], {"tabel": {"$ne": "other"}}, "key 'tabel'"),
        *[(lambda: [row(9)], bad, "must be a filter") for bad in ({}, True, False, "faq", [])],
    ],
)
def test_an_accident_changes_nothing(documents, replace, error):
    retriever = HybridRetriever(model=None)
    retriever.add([row(1), row(2, "other")])
    with pytest.raises((InputError, ConnectionError), match=error):
        retriever.add(documents(), replace=replace)
    assert list(retriever.ids()) == ["1", "2"]


@pytest.mark.parametrize(
    ("had", "given", "waits"), [(30, 14, True), (30, 15, False), (11, 1, False)]
)
def test_a_large_deletion_waits_for_a_yes(had, given, waits):
    retriever = HybridRetriever(model=None)
    retriever.add([*map(row, range(had)), *(row(n, "other") for n in range(100, 200))])
    if waits:
        with pytest.raises(InputError, match=r"remove 16 of 30 documents.*allow_deletes=True"):
            retriever.add(map(row, [*range(given), *range(50, 90)]), replace={"table": "faq"})
        assert len(retriever) == 100 + had
    result = retriever.add(map(row, range(given)), replace={"table": "faq"}, allow_deletes=waits)
    assert result.removed == had - given
    assert retriever.add([], replace={"table": "faq"}, allow_deletes=True).removed == given


@pytest.mark.parametrize(
    ("content", "error"),
    [
        ('id,text,tenant\nc,"Thr', r"c\.csv failed"),
        ("502 Bad gateway", "is empty now"),
        ("id,text,tenant\nc,Three.,t1", "cut off"),
    ],
)
def test_a_mirror_of_a_folder_keeps_the_documents_of_a_broken_file(tmp_path, content, error):
    tree(tmp_path, {"a.md": "One.", "b.md": "", "c.csv": "id,text,tenant\nc,Three.,t12\n"})
    retriever = HybridRetriever(model=None)
    retriever.add(read(tmp_path))
    tree(tmp_path, {"c.csv": content})
    with pytest.raises(InputError, match=error):
        retriever.add(read(tmp_path), replace="all")
    assert retriever.get("c").metadata["tenant"] == "t12"
    (tmp_path / "c.csv").unlink()
    assert retriever.add(read(tmp_path), replace="all").removed == 1


def test_all_is_the_whole_index_and_a_key_may_be_new():
    retriever = HybridRetriever(model=None)
    retriever.add(["loose", "text"])
    assert retriever.add([row(1), row(2)], replace={"table": "faq"}).removed == 0
    result = pickle.loads(pickle.dumps(asyncio.run(retriever.aadd(row(2), replace="all"))))
    assert repr(result) == "AddResult(added=0, updated=0, unchanged=1, removed=3)"
    assert list(retriever.ids()) == ["2"]


def test_the_filter_holds_just_what_was_given_whatever_was_written_meanwhile(tmp_path):
    retriever, other = HybridRetriever(tmp_path, model=None), HybridRetriever(tmp_path)
    retriever.add([row(1), row(2), row(3)])

    def meddle(count):
        other.delete("1")
        other.add([row(3, "moved"), row(4), row(5, "other")])

    result = retriever.add([row(1)], replace={"table": "faq"}, progress=meddle)
    assert (result.added, result.removed, list(other.ids())) == (1, 2, ["1", "3", "5"])


@pytest.mark.parametrize("wrap", [iter, list, lambda documents: (each for each in documents)])
@pytest.mark.parametrize("left", ["id,text\n0,x\n", "502 Bad gateway", '"'])
def test_a_mirror_judges_each_file_of_records(tmp_path, wrap, left):
    def table(ids):
        return "id,text\n" + "".join(f"{id},x\n" for id in ids)

    tree(tmp_path, {"a.csv": table(range(20)), "b.csv": table(range(20, 100))})
    retriever = HybridRetriever(model=None)
    retriever.add(read(tmp_path))
    tree(tmp_path, {"a.csv": left})
    with pytest.raises(InputError, match=r"a\.csv.*allow_deletes"):
        retriever.add(wrap(read(tmp_path)), replace="all")
    (tmp_path / "a.csv").unlink()
    assert retriever.add(read(tmp_path), replace="all").removed == 20
