"""Every release must open the stored indexes in fixtures/.

`python tests/store/test_format.py` writes the one for the current format. Once a format has been
released, its fixture never changes.
"""

import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from datetime import date, datetime
from pathlib import Path
from unittest.mock import patch
from zoneinfo import ZoneInfo

import pytest

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.errors import InputError
from hybrid_retriever.store import catalogue, files, segment, store
from hybrid_retriever.store.files import Arrays
from hybrid_retriever.sync import sync
from hybrid_retriever.text import analyzers

FIXTURES = Path(__file__).parents[1] / "fixtures"
COLUMNS = ("record_ids", "titles", "metadata", "texts", "embeddings", "places")
DURABLE = {
    *("ids", "first_rows", "owners", "spans", "characters", "markup"),
    *("vectors", "has_vector", "foreign", "fingerprints"),
    *(name + end for name in COLUMNS for end in ("", "_at", "_blocks")),
}
MANUAL = "# Kettle\n\n## Boiling\n\nFill it, then wait.\f## Descaling\n\nUse vinegar — café grade."
DOCUMENTS = [
    Document(MANUAL, "manual", "Handbook", {"due": date(2024, 2, 29), "tags": ["tea", 1, None]}),
    Document(
        "ERR_CONN_RESET",
        "net-7",
        metadata={"at": datetime(2024, 3, 1, 9, tzinfo=ZoneInfo("Asia/Tokyo"))},
    ),
    Document("A vector of its own.", "own 😀", embedding=[0.1, -1.0, 0.0, 0.0, 0.0, 0.0]),
    Document("# not a heading", "code", markup=False, metadata={"repo": {"stars": 2.5}}),
    Document("", "blank"),
    *(Document(f"Plain notes, number {n}.", f"note-{n}") for n in range(9)),
]
REVISED = Document("Revised notes.", "note-0")
# From format 3 on, the index also has a source, in the folder "docs" beside its own.
SOURCE = {"pay.md": "# Pay\n\nSalary bands.\n", "staff.csv": "id,text\ns1,Sunday shift\n"}
SYNCED = ["docs/pay.md", "s1"]


class Vowels:
    """An encoder whose vectors no library version can change."""

    name = "vowels"

    def __init__(self):
        self.embedded = []

    def encode_documents(self, texts):
        self.embedded += texts
        return self.encode_queries(texts)

    def encode_queries(self, texts):
        return [[1, *map(text.lower().count, "aeiou")] for text in texts]


def write_source(folder):
    folder.mkdir()
    for name, text in SOURCE.items():
        (folder / name).write_bytes(text.encode())
        os.utime(folder / name, (1e9, 1e9))


def write_fixture(path):
    shutil.rmtree(path, ignore_errors=True)
    retriever = HybridRetriever(model=Vowels(), k1=0.9, language="english")
    with tempfile.TemporaryDirectory() as scratch:
        write_source(source := Path(scratch, "docs"))
        sync(retriever, source, metadata={"access": "hr"})
    with patch.object(store, "INLINE_BYTES", 0):  # one documents file on disk, and one inline
        retriever.add([*DOCUMENTS, Document("A withdrawn note.", "gone")])
        retriever.compact()
    retriever.delete("gone")
    retriever.add(REVISED)
    assert retriever.info()["segments"] == 2
    retriever.save(path)
    (path / "write.lock").unlink(missing_ok=True)
    with closing(sqlite3.connect(path / catalogue.FILE_NAME, isolation_level=None)) as database:
        places = [b"/project/docs", b"/project/index"]  # a source is followed if both have moved
        database.execute("UPDATE sources SET root = ?1, path = ?1, home = ?2", places)
        database.execute("VACUUM")


def assert_holds_the_documents(retriever):
    def first(query, **options):
        return retriever.search(query, **options)[0]

    assert len(set(retriever.ids()) - set(SYNCED)) == len(DOCUMENTS) and retriever.ranking.k1 == 0.9
    for document in {each.id: each for each in [*DOCUMENTS, REVISED]}.values():
        assert repr(retriever.get(document.id)) == repr(document)
        assert retriever.get(document.id).embedding == document.embedding
    assert retriever.get("gone") is None and retriever.search("withdrawn", mode="sparse") == []
    hit = first("cafe", mode="sparse", filter={"due": {"$lt": date(2024, 3, 1)}, "tags": "tea"})
    assert (hit.id, hit.title, hit.page) == ("manual", "Handbook", 2)
    assert hit.headings == ("Kettle", "Descaling")
    assert hit.text == MANUAL[hit.start : hit.end] == MANUAL.split("\f")[1]
    assert first("reset", filter={"at": "2024-03-01T00:00Z"}).legs.keys() == {"sparse", "dense"}
    assert len(retriever.search("note", 20, mode="sparse")) == 9
    assert first("", embedding=[0, -1, 0, 0, 0, 0], mode="dense").id == "own 😀"
    hit = first("e e e i o", mode="dense")
    assert (hit.text, hit.score) == (REVISED.text, pytest.approx(1))


def keep_durable_arrays_only(monkeypatch):
    """What a release with another layout can rely on."""
    read = files.Folder.arrays

    def arrays(self, files, verify=False):
        stored = read(self, files, verify)
        kept = stored.keys() if files[0].stamp.startswith("next") else stored.keys() & DURABLE
        return Arrays({name: stored[name] for name in kept})

    monkeypatch.setattr(segment, "LAYOUT", "next")
    monkeypatch.setattr(files.Folder, "arrays", arrays)


def change_the_analyzer(monkeypatch):
    """A release that hashes every term differently finds nothing in the stored postings."""

    class Next(analyzers.StandardAnalyzer):
        def terms(self, chunk):
            return [(term + "'", role) for term, role in super().terms(chunk)]

    monkeypatch.setattr(analyzers, "VERSION", "next")
    monkeypatch.setattr(store, "make_analyzer", lambda name, language: Next(language))


@pytest.mark.parametrize("format", range(1, catalogue.FORMAT + 1))
@pytest.mark.parametrize("release", [None, keep_durable_arrays_only, change_the_analyzer])
def test_a_stored_index_opens_and_takes_writes(tmp_path, monkeypatch, format, release):
    path = shutil.copytree(FIXTURES / f"format-{format}", tmp_path / "index")
    if release:
        release(monkeypatch)
    stored = set(path.glob("*.segment"))
    assert HybridRetriever.check(path) == []
    retriever = HybridRetriever(path, model=(encoder := Vowels()))
    assert_holds_the_documents(retriever)
    assert set(path.glob("*.segment")) == stored  # searching writes nothing
    assert retriever.info()["format"] == format

    assert retriever.add([*DOCUMENTS[:5], Document("More tea.", "more")]) == (1, 0, 5)
    assert retriever.add(Document(REVISED.text, "again")).added == 1
    assert retriever.delete(["more", "again"]) == 2
    assert encoder.embedded == ["More tea."]
    assert retriever.info()["format"] == catalogue.FORMAT
    assert not (release and stored & set(path.glob("*.segment")))  # the rebuilt ones are stored
    assert_holds_the_documents(HybridRetriever(path, model=encoder))


@pytest.mark.parametrize("format", range(3, catalogue.FORMAT + 1))
def test_a_stored_index_remembers_its_source(tmp_path, format):
    path = shutil.copytree(FIXTURES / f"format-{format}", tmp_path / "index")
    write_source(tmp_path / "docs")
    retriever = HybridRetriever(path, model=Vowels())
    assert retriever.search("salary", mode="sparse")[0].link == "docs/pay.md#pay"
    with pytest.raises(InputError, match="only a sync"):
        retriever.delete("s1")
    assert sync(retriever).failed == {} and list(retriever.ids({"access": "hr"})) == SYNCED

    (tmp_path / "open").mkdir()
    shutil.move(tmp_path / "docs/pay.md", tmp_path / "open")
    assert "open/pay.md" in sync(retriever, tmp_path / "open").failed  # it would lose its access
    assert "open/pay.md" not in retriever


def test_deletions_of_format_1_outlast_a_migration_that_rewrites_no_segment(tmp_path):
    path = shutil.copytree(FIXTURES / "format-1", tmp_path / "index")
    retriever = HybridRetriever(path, model=Vowels())
    retriever.configure(k1=0.9)
    assert retriever.info()["format"] == catalogue.FORMAT
    assert_holds_the_documents(retriever)
    assert_holds_the_documents(HybridRetriever(path, model=Vowels()))


@pytest.mark.parametrize("format", range(1, catalogue.FORMAT + 1))
def test_a_stored_index_that_has_lost_its_segments_is_repaired(tmp_path, format):
    path = shutil.copytree(FIXTURES / f"format-{format}", tmp_path / "index")
    for file in path.glob("*.segment"):
        file.unlink()
    assert len(HybridRetriever.check(path, repair=True, model=Vowels())) == 2
    assert_holds_the_documents(HybridRetriever(path, model=Vowels()))


@pytest.mark.parametrize("format", [1, 2])
def test_a_migrated_index_keeps_no_second_copy_of_its_documents(tmp_path, format):
    path = shutil.copytree(FIXTURES / f"format-{format}", tmp_path / "index")
    with HybridRetriever(path, model=Vowels()) as retriever:
        retriever.delete("manual")
        retriever.compact()
    assert not any(b"vinegar" in file.read_bytes() for file in path.iterdir())
    assert HybridRetriever.check(path) == []


if __name__ == "__main__":
    write_fixture(FIXTURES / f"format-{catalogue.FORMAT}")
