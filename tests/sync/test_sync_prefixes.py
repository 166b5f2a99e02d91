"""`id_prefix` keeps the ids of two sources apart, and changes nothing else."""

from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

import pytest

from hybrid_retriever import HybridRetriever
from hybrid_retriever.cli.app import run
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers import read
from hybrid_retriever.sync import sync

GUIDE = "# Guide\n\nOak desks.\n\n## Care\n\n" + "Oil the oak in spring. " * 200


@pytest.fixture
def retriever(tmp_path, encoder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with HybridRetriever("kb", model=encoder) as retriever:
        yield retriever


def write(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)


def rows(word, count=30):
    return "id,text\n" + "\n".join(f"{n},{word} item {n}" for n in range(count))  # no last line end


def test_two_tenants_both_have_a_record_1(retriever):
    write("acme/rows.csv", rows("oak"))
    write("beta/rows.csv", rows("elm"))
    sync(retriever, "acme", id_prefix="acme/", metadata={"tenant": "acme"})
    assert not sync(retriever, "beta", id_prefix="beta/").failed
    write("beta/rows.csv", rows("ash", 31))
    result = sync(retriever)
    assert (result.added, result.updated, result.removed, result.failed) == (1, 30, 0, {})
    assert [retriever.get(id).text for id in ("acme/1", "beta/1")] == ["oak item 1", "ash item 1"]
    assert not retriever.search("beta", mode="sparse")
    with pytest.raises(InputError, match="differ in their id_prefix"):
        sync(retriever, id_prefix="all/")


def test_a_new_prefix_is_a_move_and_changes_nothing_but_ids(retriever, encoder, monkeypatch):
    write("in/rows.csv", rows("oak"))
    write("in/plain.csv", "text\n" + "".join(f"oak plank {n}\n" for n in range(30)))
    write("in/guide.md", GUIDE)
    sync(retriever, "in")
    ids, hits = list(retriever.ids()), retriever.search("oak guide", 100)
    monkeypatch.setattr(encoder, "encode_documents", None)
    for prefix in ("acme/", "in/", None):
        result = sync(retriever, id_prefix=prefix)
        assert (result.added, result.removed, result.failed) == (61, 61, {})
        assert list(retriever.ids()) == [(prefix or "") + id for id in ids]
        retriever.compact()
        found = retriever.search("oak guide", 100)
        assert [each.link for each in found] == [each.link for each in hits]
        assert [each.score for each in found] == pytest.approx([each.score for each in hits])


def test_a_record_that_cannot_take_its_new_id_keeps_the_old_one(retriever):
    write("acme/rows.csv", rows("oak", 20))
    write("beta/rows.jsonl", "".join(f'{{"id": {n}, "text": "elm {n}"}}\n' for n in range(22)))
    sync(retriever, "acme")
    sync(retriever, "beta", id_prefix="beta/")
    write("beta/rows.jsonl", Path("beta/rows.jsonl").read_text().replace('"elm 21"', "broken"))
    assert list(sync(retriever, "beta", id_prefix=None).failed) == ["beta/rows.jsonl"]
    assert [retriever.get(id).text for id in ("1", "beta/1", "20", "beta/21")] == [
        "oak item 1",
        "elm 1",
        "elm 20",
        "elm 21",
    ]
    assert len(retriever) == 42


@pytest.mark.parametrize(("name", "text"), [("rows.csv", rows("oak")), ("guide.md", GUIDE)])
@pytest.mark.parametrize("prefixes", [("hr/", None), (None, "all/"), ("hr/", "all/")])
def test_a_copy_under_another_prefix_does_not_shed_its_metadata(retriever, name, text, prefixes):
    write(f"hr/{name}", text)
    write(f"all/copy-{name}", text)
    sync(retriever, "hr", id_prefix=prefixes[0], metadata={"access": "hr"})
    assert "would drop its 'access'" in str(sync(retriever, "all", id_prefix=prefixes[1]).failed)


def test_read_and_the_command_take_a_prefix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("in/guide.md", GUIDE)
    [plain], [prefixed] = read("in"), read("in", id_prefix="a:")
    assert prefixed.is_whole_file
    assert replace(prefixed, id=prefixed.own_id, origin=plain.origin) == plain
    assert run(["index", "in", "--index", "kb", "--model", "none", "--id-prefix", "a:"]) == 0
    write("in/more.md", "Elm chairs.")
    assert run(["index", "--index", "kb"]) == 0
    assert list(HybridRetriever("kb").ids()) == ["a:in/guide.md", "a:in/more.md"]


def test_a_bad_line_leaves_no_record_under_both_prefixes(retriever):
    write("a.jsonl", '{"id": 1, "text": "oak"}\n{"id": 2, "text": "elm"}\n')
    sync(retriever, "a.jsonl")
    write("a.jsonl", '{"id": 1, "text": "oak"}\ntimed out\n')
    assert sync(retriever, "a.jsonl", id_prefix="p/").failed
    assert list(retriever.ids()) == ["2", "p/1"]


@pytest.mark.parametrize("forms", [("NFC", "NFC"), ("NFD", "NFD"), ("NFC", "NFD")])
@pytest.mark.parametrize("typed", ["NFC", "NFD"])
def test_a_file_is_found_in_any_unicode_form(retriever, forms, typed):
    stored = "/".join(map(normalize, forms, ("été", "café.md")))
    write(stored, GUIDE)
    sync(retriever, Path(stored).parent, id_prefix="p/")
    retriever.add({"id": "é", "text": "An id that is no path."})
    id = normalize(typed, "p/été/café.md")
    for reader in (retriever, retriever.scoped({"format": "markdown"})):
        assert [reader.get(id).id] == list(reader.ids(prefix=id[:-2])) == [f"p/{stored}"]
        assert reader.outline(id) and reader.excerpt(f"{id}#care").text.startswith("## Care")
    assert retriever.scoped({"format": "pdf"}).get(id) is None
    assert retriever.get(normalize("NFD", "é")) is None
