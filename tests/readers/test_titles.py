"""A title that says nothing gives way to a better one."""

import pytest
from sample_documents import line, lines, pdf

PAGE = line("Lease of the harbour", y=740, size=24) + lines(
    "The rent is due monthly.", "It is fixed."
)


def titled(title, page=PAGE):
    return pdf(page).replace(b"(Field manual)", f"<FEFF{title.encode('utf-16-be').hex()}>".encode())


@pytest.mark.parametrize(
    "title",
    [
        *("0001018724-18-000005", "Document", "Document1", "untitled", "Untitled-2", "(anonymous)"),
        *("Microsoft Word - x", "Microsoft Word - draft v3.docx", r"C:\Users\kim\final.doc", " - "),
        *("PowerPoint Presentation", "Slide 1", "scan0001", "paper.dvi", "Dokument 3", "无标题"),
        "3f2a9c1e-77b0-4c1d-9e55-0a1b2c3d4e5f",
    ],
)
def test_the_name_replaces_a_title_that_says_nothing(saved, title):
    assert saved("acme lease.pdf", titled(title))[0].title == "acme lease.pdf"


@pytest.mark.parametrize(
    "title",
    ["1984", "XR-200", "Node.js", "Document retention", "Form 10-K", "决定", "Defaced facade"],
)
def test_a_title_that_says_something_stays(saved, title):
    assert saved("acme lease.pdf", titled(title))[0].title == title


def test_a_name_that_says_nothing_gives_way_too(saved):
    assert saved("scan0001.pdf", titled("Microsoft Word - Rent.docx"))[0].title == "Rent"
    assert saved("0001018724-18-000005.pdf", titled("Document"))[0].title == "Lease of the harbour"
    assert saved("doc1.pdf", titled("", lines("It is due.")))[0].title == "doc1.pdf"


def test_the_rule_holds_for_other_formats_but_not_for_a_subject(saved):
    page = "<html><head><title>{}</title></head><body>{}<p>The rent is due.</p></body></html>"
    assert saved("rent.html", page.format("Document", ""))[0].title == "rent.html"
    assert saved("rent.html", page.format("Lease", "<h1>Untitled</h1>"))[0].title == "Lease"
    assert saved("rent.eml", "From: a@b.c\nSubject: Document\n\nSee it.")[0].title == "Document"


@pytest.mark.parametrize(
    ("text", "title"),
    [
        ("1.0.2 / 2015-10-07\n=====\n\nA fix.\n\n1.0.1 / 2014-11-25\n=====\n\nOne.", "a.md"),
        ("# Release 5.34\n\n## Fixes\n\n" + "A fix. " * 500 + "\n\n# Release 5.33", "a.md"),
        ("## [Unreleased]\n\n## [1.0.1]\n\nA fix.", "a.md"),
        ("# 1. Scope\n\nAll.\n\n# 2. Terms\n\nNone.", "a.md"),
        ("# Release 5.34\n\n## Fixes\n\nA fix.", "Release 5.34"),
        ("# Policy 2024\n\n# 1. Scope\n\nAll.\n\n# 2. Terms\n\nNone.", "Policy 2024"),
        ("## Refunds\n\n## Cards\n\nFive days.", "Refunds"),
    ],
    ids=range(7),
)
def test_the_first_of_a_series_of_sections_is_no_title(saved, text, title):
    assert saved("a.md", text)[0].title == title


def test_a_title_has_no_badge_and_is_not_the_name_of_its_site(saved):
    badges = "# [semver](https://a.io) [![Build](https://a.io/b.svg)](https://a.io/b)\n\nIt parses."
    assert saved("a.md", badges)[0].title == "semver"
    page = "<html><head><title>Path | Node docs</title></head><body><h1>{}</h1><p>It joins.</p>"
    assert saved("a.html", page.format("Node docs"))[0].title == "Path | Node docs"
    assert saved("a.html", page.format("Path"))[0].title == "Path"
