import sys
import zipfile

import pytest

from hybrid_retriever import HybridRetriever
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers import read


def pdf(*pages, trailer=""):
    """The smallest PDF with these lines on its pages. Readers rebuild the missing offsets."""
    kids = " ".join(f"{10 + 2 * number} 0 R" for number in range(len(pages)))
    objects = {
        1: "<</Type/Catalog/Pages 2 0 R>>",
        2: f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>",
        3: "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
        4: "<</Title(Field manual)>>",
        5: f"<</Filter/Standard/V 1/R 2/P -4/O({'o' * 32})/U({'u' * 32})>>",
    }
    for number, lines in enumerate(pages):
        content = (
            "BT/F 12 Tf 14 TL 50 700 Td " + "".join(f"({line})Tj T* " for line in lines) + "ET"
        )
        objects[10 + 2 * number] = (
            "<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Resources<</Font<</F 3 0 R>>>>"
            f"/Contents {11 + 2 * number} 0 R>>"
        )
        objects[11 + 2 * number] = f"<</Length {len(content)}>>stream\n{content}\nendstream"
    body = "".join(f"{number} 0 obj\n{content}\nendobj\n" for number, content in objects.items())
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R/Info 4 0 R{trailer}>>\n%%EOF".encode()


@pytest.mark.parametrize(
    ("name", "text", "title"),
    [
        ("a.md", "---\ntitle: 'Front'\n---\n# Other\n", "Front"),
        ("a.rst", ".. _label:\n\n*****\nIntro\n*****\n\nText.\n", "Intro"),
        ("a.md", "[![badge](b.svg)](b)\n# First #\n\n# Second\n", "First"),
        ("a.md", "An opening.\n\n## Install\n", "a.md"),
        ("a.py", "# Not a heading\nx = 1\n", "a.py"),
    ],
)
def test_titles(saved, name, text, title):
    [document] = saved(name, text)
    assert (document.title, document.markup) == (title, name != "a.py")


def test_html_keeps_headings_and_code_and_drops_the_furniture(saved):
    [document] = saved(
        "page.html",
        "<html><head><title>Site</title><style>p {}</style></head><body><nav>Home</nav><form>"
        "<h1>Set-up</h1><p>Call <a href='x.html'><b>max_retry</b></a> &amp; wait.</p>"
        "<script>track()</script><h2>Shell</h2><pre># run\nmake</pre></form></body></html>",
    )
    assert document.title == "Set-up"
    assert (
        document.text == "# Set-up\n\nCall max_retry & wait.\n\n## Shell\n\n```\n# run\nmake\n```"
    )
    assert saved("bare.htm", "<title>Site</title><p>Text</p>")[0].title == "Site"


def test_docx_keeps_headings_and_tables(tmp_path):
    def paragraph(text, style="Normal"):
        return f'<w:p><w:pPr><w:pStyle w:val="{style}"/></w:pPr><w:r><w:t>{text}</w:t></w:r></w:p>'

    cells = "".join(f"<w:tc>{paragraph(text)}</w:tc>" for text in ("Days", "25"))
    with zipfile.ZipFile(tmp_path / "leave.docx", "w") as archive:
        archive.writestr(
            "word/document.xml",
            '<w:document xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main">'
            f"<w:body>{paragraph('Leave', 'Heading1')}{paragraph('Ask first.')}"
            f"<w:tbl><w:tr>{cells}</w:tr></w:tbl></w:body></w:document>",
        )
    [document] = read(tmp_path / "leave.docx")
    assert document.title == "Leave"
    assert document.text.startswith("# Leave\n\nAsk first.\n\n| Days | 25 |")


def test_a_hit_in_a_pdf_knows_its_page(saved):
    [document] = saved("m.pdf", pdf(["Pumps"], [], ["Check the ther-", "mostat", "daily"]))
    retriever = HybridRetriever(model=None)
    retriever.add(document)
    [hit] = retriever.search("thermostat")
    assert (hit.title, hit.page, hit.text.split()[-1]) == ("Field manual", 3, "daily")


def test_a_missing_library_names_the_extra(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(InputError, match=r"pypdfium2; .* pip install 'hybrid-retriever\[files\]'"):
        saved("a.pdf", pdf(["x"]))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("scan.pdf", pdf([]), "no text; if it is a scan"),
        ("locked.pdf", pdf(["x"], trailer="/Encrypt 5 0 R/ID[(a)(a)]"), "encrypted"),
        ("cut.pdf", pdf(["x"])[:40], "damaged"),
        ("cut.docx", b"PK\x03\x04", "damaged"),
        ("locked.docx", b"\xd0\xcf\x11\xe0", "encrypted"),
        ("photo.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_file_and_the_cause(saved, name, content, cause):
    with pytest.raises(InputError, match=f"^{name}: .*{cause}"):
        saved(name, content)
