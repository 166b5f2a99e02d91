"""A user's own readers, and each file's time of change."""

import os
from datetime import UTC, date, datetime

import pytest

from hybrid_retriever import HybridRetriever
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers import read
from hybrid_retriever.sync import sync

YEAR_2020, YEAR_2024 = (datetime(year, 6, 1, tzinfo=UTC) for year in (2020, 2024))


def write(path, text, time=YEAR_2020):
    path.write_text(text)
    os.utime(path, (time.timestamp(), time.timestamp()))


def shout(path):
    return f"# Plan\n\nCover\f{path.read_text().upper()}"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "d").mkdir()
    write(tmp_path / "d/a.PLAN", "pond")
    write(tmp_path / "d/b.html", "<p>gate</p>")
    return tmp_path / "d"


def test_a_converter_adds_an_ending_or_replaces_a_reader(folder):
    plan, page = read(folder, converters={".plan": shout, "HTML": shout})
    assert (plan.title, plan.metadata["format"]) == ("Plan", "plan")
    assert page.text.endswith("<P>GATE</P>")


def test_a_sync_without_the_converter_keeps_its_documents(folder, tmp_path):
    converters = {".plan": shout, ".html": shout}
    sync(HybridRetriever(tmp_path / "kb", model=None), folder, converters=converters)
    retriever = HybridRetriever(tmp_path / "kb")
    assert retriever.search("pond")[0].link == "d/a.PLAN#page=2"
    result = sync(retriever)
    assert (result.files_read, result.removed, result.failed) == (0, 0, {})

    write(folder / "b.html", "<p>fence</p>", YEAR_2024)
    result = sync(retriever, folder, converters={".other": shout})
    assert "pass that again" in result.failed["d/b.html"]
    assert retriever.get("d/b.html").text.endswith("GATE</P>") and len(retriever) == 2

    assert not sync(retriever, converters={".plan": shout, ".html": None}).failed
    assert retriever.get("d/b.html").text == "fence"


def test_each_file_is_converted_once(folder, encoder):
    seen = []
    converters = dict.fromkeys([".plan", ".html"], lambda path: seen.append(path.name) or "Text.")
    retriever = HybridRetriever(model=encoder)
    for _ in range(2):
        sync(retriever, folder, converters=converters)
    assert seen == ["a.PLAN", "b.html"]


@pytest.mark.parametrize(
    ("converter", "cause"),
    [(lambda path: 1 / 0, "ZeroDivisionError"), (len, "TypeError"), (id, "not int")],
)
def test_a_converter_that_fails_loses_only_its_file(folder, converter, cause):
    result = sync(HybridRetriever(model=None), folder, converters={".plan": converter})
    assert result.added == 1 and cause in result.failed["d/a.PLAN"]


@pytest.mark.parametrize("converters", [shout, {".pdf": "docling"}, {".tar.gz": shout}])
def test_bad_converters_are_refused(folder, converters):
    with pytest.raises(InputError, match="converters must map"):
        sync(HybridRetriever(model=None), folder, converters=converters)


def test_a_touched_file_gets_its_new_time_and_embeds_nothing(folder, encoder):
    write(folder / "c.md", "A gate, and a pond beside it.")
    retriever = HybridRetriever(model=encoder)
    sync(retriever, folder)
    encoder.documents.clear()
    write(folder / "c.md", "A gate, and a pond beside it.", YEAR_2024)
    assert sync(retriever).updated == 0
    assert not [text for text in encoder.documents if "gate" in text]
    assert list(retriever.ids({"modified": {"$gte": date(2024, 1, 1)}})) == ["d/c.md"]
    assert retriever.search("gate", boost={"modified": 100})[0].id == "d/c.md"


def test_front_matter_knows_the_time_better(folder):
    write(folder / "c.md", "---\nmodified: 1999-01-02\n---\nText.")
    assert next(read(folder / "c.md")).metadata["modified"] == date(1999, 1, 2)


@pytest.mark.parametrize(
    ("name", "head", "record"),
    [("a.csv", "id,text\n", "{0},Row {0}\n"), ("a.mbox", "", "From a@b.org\nTo: c\n\nMail {}\n")],
)
def test_one_more_record_changes_no_other(folder, name, head, record):
    retriever = HybridRetriever(model=None)
    write(folder / name, head + record.format(1))
    sync(retriever, folder / name)
    before = list(map(retriever.get, retriever.ids()))
    write(folder / name, head + record.format(1) + record.format(2), YEAR_2024)
    assert sync(retriever).added == 1
    assert [retriever.get(each.id) for each in before] == before


def test_an_edited_converter_reads_its_files_again(folder):
    def convert(path):
        return "First."

    retriever = HybridRetriever(model=None)
    sync(retriever, folder, converters={".plan": convert})

    def convert(path):
        return "Second."

    sync(retriever, converters={".plan": convert})
    assert retriever.get("d/a.PLAN").text == "Second."
