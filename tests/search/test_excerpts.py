"""Listing, outlines and links, and what a scope hides from them."""

import json
from pathlib import Path

import pytest

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.errors import InputError
from hybrid_retriever.plain import plain
from hybrid_retriever.readers import read
from hybrid_retriever.sync import sync

REAL_FILES = Path(__file__).parents[3] / "shared" / "data" / "real-files"
GUIDE = "# Guide\n\nIntro.\n\n## Set up\n\nPlug in.\n\n### Café\n\nBrew.\n\n## Set up\n\nAgain.\n"
CODE = "LIMIT = 3\n\n\nclass Pump:\n    # Starts it.\n    def run(self):\n        return 1\n"
FILES = {
    "guide.md": GUIDE,
    "c#/100%.md": "# Odd\n\nA name with signs.\n",
    "pump.py": CODE,
    "old.rst": "Title\n=====\n\nText.\n\nPart\n----\n\nMore.\n",
    "page.html": '<h1>Page</h1><p>Top.</p><h2 id="L1">Fees</h2><p>Ten euros.</p>',
    "rows.csv": "text\n" + "".join(f"Row {n} of the table.\n" for n in range(1, 12)),
}


@pytest.fixture
def retriever(tmp_path):
    for name, text in FILES.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text(text, "utf-8")
    with HybridRetriever(model=None) as retriever:
        sync(retriever, [tmp_path / "in"])
        retriever.add(Document("One.\fTwo.\fThree.", "paged", "", {"url": "https://x.org/a b.pdf"}))
        yield retriever


def test_ids_under_a_prefix():
    retriever = HybridRetriever(model=None)
    ids = ["a", "a/", "a/b", "a/é", "a/😀", "a0", "b/a"]
    for id in ids:
        retriever.add(Document("text", id, "", {"length": len(id)}))
    for prefix in ["", "a", "a/", "a/é", "a/😀", "b/a/longer than any id", "c"]:
        assert list(retriever.ids(prefix=prefix)) == [id for id in ids if id.startswith(prefix)]
    assert list(retriever.ids({"length": 2}, "a/")) == ["a/"]


@pytest.mark.parametrize(
    ("id", "expected"),
    [
        (
            "in/guide.md",
            {
                "guide": ("Guide",),
                "set-up": ("Guide", "Set up"),
                "caf%C3%A9": ("Guide", "Set up", "Café"),
                "set-up-1": ("Guide", "Set up"),
            },
        ),
        ("in/pump.py", {"L1": ("LIMIT",), "L4-L7": ("Pump",), "L5-L7": ("Pump", "run")}),
        ("in/old.rst", {"L1-L9": ("Title",), "L6-L9": ("Title", "Part")}),
        ("in/rows.csv#1", {}),
    ],
)
def test_an_outline_has_links_that_open_its_sections(retriever, id, expected):
    sections, text = retriever.outline(id), retriever.get(id).text
    assert {each.link.removeprefix(f"{id}#"): each.headings for each in sections} == expected
    for each in sections:
        assert retriever.excerpt(each.link).text.strip() == text[each.start : each.end].strip()


@pytest.mark.parametrize(
    ("link", "text"),
    [
        ("in/guide.md", GUIDE),
        ("in/guide.md#L3", "Intro."),
        ("in/guide.md#L5-L7", "## Set up\n\nPlug in."),
        ("in/guide.md#L15-L99", "Again."),
        ("in/guide.md#set-up", "## Set up\n\nPlug in.\n\n### Café\n\nBrew.\n\n"),
        ("in/guide.md#café", "### Café\n\nBrew.\n\n"),
        ("in/pump.py#Pump.run", CODE[CODE.index("    #") :]),
        ("in/old.rst#Part", "Part\n----\n\nMore.\n"),
        ("in/c#/100%.md#L1", "# Odd"),
        ("in/c%23/100%25.md#L1", "# Odd"),
        ("in/rows.csv#2", "Row 2 of the table."),
        ("paged#page=2", "Two."),
        ("https://x.org/a%20b.pdf#page=3", "Three."),
    ],
)
def test_an_excerpt_is_the_text_at_its_place(retriever, link, text):
    found = retriever.excerpt(link)
    assert found.text == text == retriever.get(found.id).text[found.start : found.end]


def test_a_pages_own_anchor_is_not_taken_for_a_line(retriever):
    [hit] = retriever.search("euros")
    assert retriever.outline("in/page.html")[-1].link == "in/page.html#L1"
    assert "Ten euros." in retriever.excerpt("in/page.html#L1").text
    assert hit.text.strip() in retriever.excerpt(hit.link).text


def test_records_that_share_a_link_are_joined_in_order(retriever):
    found = retriever.excerpt(retriever.search("table")[0].link)
    assert (found.id, found.text.split("\n\n")) == (None, FILES["rows.csv"].splitlines()[1:])


@pytest.mark.parametrize("place", ["L0", "L16", "L7-L5", "page=2", "nowhere", "L" + "9" * 5000])
def test_a_place_that_is_not_there_is_explained(retriever, place):
    with pytest.raises(InputError, match="it has 15 lines"):
        retriever.excerpt(f"in/guide.md#{place}")


@pytest.mark.parametrize("link", ["", "#L1", "nothing#L1", "%00", "%ff", "x" * 5000])
def test_a_missing_document_is_none(retriever, link):
    assert retriever.excerpt(link) is None


def test_files_of_one_path_are_told_apart_by_their_id_prefix(tmp_path):
    retriever = HybridRetriever(model=None)
    for tenant in "ab":
        (tmp_path / tenant).mkdir()
        (tmp_path / tenant / "n.txt").write_text(f"Top.\nThe valve of {tenant}.")
        sync(retriever, [tmp_path / tenant], id_prefix=f"t{tenant}/", metadata={"t": tenant})
    lines, hits = retriever.grep("valve").matches, retriever.search("valve")
    assert [retriever.excerpt(each.link).text for each in lines] == [each.text for each in lines]
    assert [retriever.excerpt(hit.link).id for hit in hits] == [each.id for each in lines]
    assert retriever.scoped({"t": "a"}).excerpt(lines[1].link) is None


def test_a_scope_answers_as_if_nothing_else_were_there():
    def answers():
        links = [
            "b",
            "b#L1",
            "b#none",
            "https://x.org/b",
            "https://x.org/b#none",
            "https://x.org/s",
        ]
        greps = [scope.grep("secret"), scope.grep("s.c", regex=True), scope.grep("e", {"t": "b"})]
        return json.dumps(
            plain([greps, scope.ids(prefix="b"), scope.outline("b"), [*map(scope.excerpt, links)]])
        )

    retriever = HybridRetriever(model=None)
    scope = retriever.scoped({"t": "a"})
    own = Document("Our secret.", "a", "", {"t": "a", "url": "https://x.org/s"})
    retriever.add(own)
    before = answers()
    retriever.add(Document("# Their secret", "b", "", {"t": "b", "url": "https://x.org/b"}))
    retriever.add(Document("Also secret.", "c", "", {"t": "b", "url": "https://x.org/s"}))
    retriever.compact()
    assert answers() == before and before.count("Our secret.") == 3
    assert scope.metadata_strings("t") == {"a"}


@pytest.mark.skipif(not REAL_FILES.exists(), reason="needs ../shared/data")
@pytest.mark.parametrize("ending", ["pdf", "docx", "pptx", "xlsx", "epub", "json"])
def test_every_link_into_a_real_file_opens(ending):
    retriever = HybridRetriever(model=None)
    retriever.add(read(REAL_FILES / f"test.{ending}"))
    lines = retriever.grep(r"\w", regex=True).matches
    assert lines and all(each.text in retriever.excerpt(each.link).text for each in lines)
    for hit in retriever.search(" ".join(each.text for each in lines[:9]), 20):
        assert hit.snippet in retriever.excerpt(hit.link).text
        for section in retriever.outline(hit.id):
            assert section.headings[-1] in retriever.excerpt(section.link).text
