"""A hit says where it is, in a way that opens."""

import json
import pickle

import pytest

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.integrations.chunks import metadata_of
from hybrid_retriever.origin import Origin
from hybrid_retriever.plain import plain
from hybrid_retriever.sync import sync

FILLER = "Nothing of note is said here.\n" * 30


def index(name, text, format, **metadata):
    retriever = HybridRetriever(model=None)
    retriever.add(Document(text, name, "", metadata, None, format != "code", Origin(name, format)))
    return retriever


def lines(text, hit):
    first, last = hit.lines
    return "\n".join(text.split("\n")[first - 1 : last])


def test_code_opens_at_its_lines(tmp_path):
    (tmp_path / "my src").mkdir()
    code = "import os\r\n\r\n\r\ndef löwe():\r\n    return 1\r\n\r\n\r\nLIMIT = 2\r\n"
    (tmp_path / "my src" / "a#1.py").write_bytes(code.encode())
    retriever = HybridRetriever(model=None)
    sync(retriever, tmp_path / "my src")
    hit = retriever.search("löwe")[0]
    assert (hit.lines, hit.link) == ((4, 5), "my%20src/a%231.py#L4-L5")
    assert retriever.search("LIMIT")[0].link == "my%20src/a%231.py#L8"
    assert pickle.loads(pickle.dumps(hit)) == hit
    place = {"lines": {"first": 4, "last": 5}, "link": hit.link}
    assert json.loads(json.dumps(plain(hit))).items() >= place.items()
    assert metadata_of(hit, "page").items() >= {"lines": [4, 5], "link": hit.link}.items()


@pytest.mark.parametrize("options", [{}, {"neighbours": 1}, {"parent": True}, {"max_tokens": 40}])
def test_sources_know_their_own_lines(options):
    text = "\n" + "\n".join(
        f"Line {n} is about topic{n}." + "\n" * (n % 7 == 0) for n in range(400)
    )
    retriever = index("a.txt", text, "text")
    for query in ("topic0", "topic150 topic175 topic390"):
        context = retriever.context(query, **{"max_tokens": 9000, **options})
        assert context.sources
        for source in context.sources:
            assert lines(text, source) == source.text.rstrip()
            assert source.link.startswith(f"a.txt#L{source.lines[0]}")


@pytest.mark.parametrize(
    ("headings", "anchor"),
    [
        (["Fees & charges (2024)"], "fees--charges-2024"),
        (["Setup", "Setup", "Setup 1", "Setup"], "setup-2"),
        (["Setup", "Setup", "Setup 1"], "setup-1-1"),
        (
            ["The `__init__` of [a link](x.md), _now_ &amp; <b>then</b>"],
            "the-__init__-of-a-link-now--then",
        ),
        (["Größe"], "gr%C3%B6%C3%9Fe"),
        (["Fees {#own}"], "own"),
    ],
)
def test_markdown_opens_at_the_anchor_that_github_makes(headings, anchor):
    text = f"# Top\n\n{FILLER}" + "".join(f"\n## {each}\n\n{FILLER}" for each in headings) + "otter"
    [hit] = index("a.md", text, "markdown").search("otter")
    assert hit.link == f"a.md#{anchor}" and lines(text, hit) == hit.text


def test_html_opens_at_its_last_anchor_and_has_no_lines():
    text = f"# Top\n\nheron {FILLER}\n## Fees {{#s2}}\n\notter {FILLER}\n### More\n\nbadger"
    retriever = index("a.html", text, "html")
    hits = [retriever.search(word)[0] for word in ("heron", "otter", "badger")]
    assert [hit.link for hit in hits] == ["a.html", "a.html#s2", "a.html#s2"]
    assert not any(hit.lines for hit in hits) and not retriever.search("s2")
    assert "## Fees\n\notter" in retriever.context("otter").text


@pytest.mark.parametrize(
    ("name", "metadata", "link", "label"),
    [
        ("a.pdf", {}, "a.pdf#page=2", "a.pdf, page 2"),
        ("a.pptx", {}, "a.pptx#2", "a.pptx, slide 2"),
        ("a.odp", {}, "a.odp#page=2", "a.odp, slide 2"),
        (
            "a.pdf",
            {"url": "https://x.test/a b%20c?d=1#e"},
            "https://x.test/a%20b%20c?d=1#page=2",
            "",
        ),
        ("a.pdf", {"url": " JavaScript:alert(1)"}, "a.pdf#page=2", ""),
    ],
)
def test_pages_and_slides(name, metadata, link, label):
    [source] = index(name, "One.\fTwo.", name.split(".")[1], **metadata).context("two").sources
    assert source.link == link and label in source.label


@pytest.mark.parametrize(
    ("metadata", "link"),
    [
        ({}, None),
        ({"source": "wiki"}, None),
        ({"source": "https://x.test/a"}, "https://x.test/a"),
        ({"url": "https://x.test/a#b"}, "https://x.test/a#b"),
        ({"source": "crm", "format": "hardback"}, None),
        ({"source": "7", "format": "text", "folder": []}, None),
        (Origin("a.xlsx", "xlsx", sheet="Q 1"), "a.xlsx#'Q%201'!A1"),
        (Origin("rows.txt", "text"), "rows.txt"),
    ],
)
def test_a_text_that_is_no_whole_file_has_no_lines(metadata, link):
    retriever = HybridRetriever(model=None)
    field = "origin" if isinstance(metadata, Origin) else "metadata"
    retriever.add(Document("One.\nTwo.", "7", **{field: metadata}))
    [hit] = retriever.search("two")
    assert (hit.lines, hit.link) == (None, link)


RELEASES = {"1.0.2": "otter", "1.0.1": "otter otter badger", "1.0.0": "heron"}
CHANGELOG = "# Changelog\n\n## [Unreleased]\n\n" + "".join(
    f"## [{version}]\n\nFixed the {words}. {'More is said here. ' * 30}\n\n"
    for version, words in RELEASES.items()
)


@pytest.mark.parametrize("options", [{}, {"neighbours": 1}, {"neighbours": 9}])
def test_each_text_is_cited_by_its_own_section(options):
    context = index("a.md", CHANGELOG, "markdown").context("otter badger", **options)
    cited = {source.headings[-1].strip("[]"): source for source in context.sources}
    assert {"1.0.1", "1.0.2"} <= cited.keys()
    assert "badger" in context.sources[0].text
    for version, source in cited.items():
        assert source.text.count("## ") == 1 and f"## [{version}]" in source.text
        assert source.link == f"a.md#{version.replace('.', '').lower()}"
        assert lines(CHANGELOG, source).rstrip() == source.text
        assert f"[{source.number}] a.md > Changelog > [{version}]\n{source.text}" in context.text


def test_a_whole_document_is_cited_by_none_of_its_sections():
    [source] = index("a.md", CHANGELOG, "markdown").context("otter badger", parent=True).sources
    assert (source.text, source.label, source.anchor) == (CHANGELOG, "a.md", "")


@pytest.mark.parametrize("options", [{}, {"neighbours": 1}])
def test_each_text_is_cited_by_its_own_page(options):
    retriever = index("a.pdf", "An otter.\fAn otter and a badger.\fA heron.", "pdf")
    links = {s.text: s.link for s in retriever.context("otter badger", **options).sources}
    assert (
        links["An otter."] == "a.pdf#page=1" and links["An otter and a badger."] == "a.pdf#page=2"
    )


def test_an_empty_section_keeps_its_own_heading_and_link():
    retriever = index("a.md", CHANGELOG, "markdown")
    [hit] = retriever.search("unreleased")
    assert (hit.headings, hit.link) == (("Changelog", "[Unreleased]"), "a.md#unreleased")
    assert "1.0.2" not in hit.text


@pytest.mark.parametrize(("top", "link"), [("# Log\n\n", "a.md#log"), ("", "a.md#L1-L7")])
def test_a_short_file_of_several_sections_is_not_linked_to_one(top, link):
    text = f"{top}## 2.0\n\nAn otter.\n\n## 1.0\n\nA badger."
    assert [hit.link for hit in index("a.md", text, "markdown").search("badger")] == [link]


def test_a_section_without_an_anchor_does_not_take_that_of_the_one_before():
    text = f"# Top {{#top}}\n\n## Fees {{#fees}}\n\n{FILLER * 2}\n## Refunds\n\nbadger"
    assert index("a.html", text, "html").search("badger")[0].link == "a.html#top"
