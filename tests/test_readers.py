import json
import logging
import os
import sys
import zipfile
from contextlib import suppress
from datetime import date, datetime

import pytest

from hybrid_retriever import HybridRetriever
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers import read

GUIDE = "# Café guide\n\nThe “best” crème brûlée costs €5 – and it’s worth it.\n"
TABLE = [
    ["id", "title", "text", "year", "price", "sold", "new"],
    ["a", "Café", "Opens at nine, closes at five.", "2021", "1234.5", "2024-03-15", "true"],
    ["b", "Returns", "Within 30 days.", "2022", "19.99", "2024-11-02", "false"],
]
ROWS = [
    (
        "a",
        "Café",
        "Opens at nine, closes at five.",
        {"year": 2021, "price": 1234.5, "sold": date(2024, 3, 15), "new": True},
    ),
    (
        "b",
        "Returns",
        "Within 30 days.",
        {"year": 2022, "price": 19.99, "sold": date(2024, 11, 2), "new": False},
    ),
]


@pytest.fixture
def saved(tmp_path):
    """Saves a file, and reads it."""

    def save(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read(tmp_path / name, **options))

    return save


def fields(documents):
    return [(each.id, each.title, each.text, own(each.metadata)) for each in documents]


def own(metadata):
    return {key: metadata[key] for key in metadata.keys() - {"source", "format", "folder"}}


def table(delimiter=",", rows=TABLE):
    lines = ([f'"{cell}"' if delimiter in cell else cell for cell in row] for row in rows)
    return "".join(delimiter.join(line) + "\n" for line in lines)


def tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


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


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_text_reads_the_same_however_it_was_saved(saved, encoding, line_end):
    [document] = saved("GUIDE.MD", GUIDE.replace("\n", line_end).encode(encoding))
    assert (document.id, document.title, document.text) == ("GUIDE.MD", "Café guide", GUIDE)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Библиотека открыта с девяти утра до пяти вечера.", "cp1251"),
        ("图书馆每天早上九点开门，下午五点关门，周末休息。", "gbk"),
        ("\x1b]0;title\x07 a log with \x1b[31mcolour\x1b(B, é", "utf-8"),
        ("a stray \0 in a café", "utf-8"),
        ("plain " * 200_000 + "café", "utf-8"),
    ],
    ids=["russian", "chinese", "escapes", "nul", "late accent"],
)
def test_other_text_keeps_its_characters(saved, text, encoding):
    assert saved("note.txt", text.encode(encoding))[0].text == text


def test_an_encoding_can_be_named(saved):
    assert saved("a.txt", "żółw".encode("iso8859-2"), encoding="latin2")[0].text == "żółw"
    with pytest.raises(InputError, match="not all utf-8; name its encoding"):
        saved("a.txt", "é".encode("cp1252"), encoding="UTF8")
    with pytest.raises(InputError, match="unknown encoding 'klingon'"):
        saved("a.txt", "x", encoding="klingon")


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


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("scan.pdf", pdf([]), "no text; if it is a scan"),
        ("locked.pdf", pdf(["x"], trailer="/Encrypt 5 0 R/ID[(a)(a)]"), "encrypted"),
        ("cut.pdf", pdf(["x"])[:40], "damaged"),
        ("cut.docx", b"PK\x03\x04", "damaged"),
        ("locked.docx", b"\xd0\xcf\x11\xe0", "encrypted"),
        ("photo.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        ("a.csv", "question,answer\nWhy?,So.\n", "which of 'question', 'answer' is the text"),
        ("a.csv", "body,content\nx,y\n", "which of 'body', 'content' is the text"),
        ("a.csv", "text,tag,tag\nx,y,z\n", "two columns are named 'tag'"),
        ("a.csv", "id,text\n1,one, two\n", "line 2: 3 cells under a header of 2"),
        ("a.csv", 'id,text\n1,ok\n2,"open\n3,lost\n', "line 3: its quotes do not pair up"),
        ("a.jsonl", '{"text": "ok"}\n\n{"text": \n', "line 3: not one whole JSON value"),
        ("a.jsonl", '{"text": {"a": 1}}\n', "line 1: 'text' holds a nested dict"),
        ("a.json", '[\n{"text": "x"},\n]', "line [23]: not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_file_and_the_cause(saved, name, content, cause):
    with pytest.raises(InputError, match=f"^{name}: .*{cause}"):
        saved(name, content)


def test_a_missing_library_names_the_extra(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(InputError, match=r"pypdfium2; .* pip install 'hybrid-retriever\[files\]'"):
        saved("a.pdf", pdf(["x"]))


@pytest.mark.parametrize(
    "content",
    [
        table(),
        table("\t").encode("utf-16"),
        table(";").replace("1234.5", "1.234,50 €").replace("19.99", "19,99 €"),
        table().replace("1234.5", '"1,234.50"').replace("true", "TRUE"),
        table().replace("2024-03-15", "15/03/2024").replace("2024-11-02", "02/11/2024"),
        table().replace("2024-03-15", "3/15/2024").replace("2024-11-02", "11/2/2024"),
        "sep=;\r\n" + table(";").replace("\n", "\r\n"),
        "Shop notes, 2024\n\n" + table().replace("\n", ",,\n,,,\n") + "Total,,,,$\n",
        table().replace("id,title,text", "ID, Title, TEXT") + table(rows=[]),
        table(rows=[*TABLE[:2], TABLE[0], TABLE[2]]),
    ],
    ids=range(10),
)
def test_a_table_reads_the_same_however_it_was_saved(saved, content):
    assert fields(saved("SHOP.CSV", content)) == ROWS


def test_tsv_is_read_with_quotes_or_without(saved):
    assert saved("a.tsv", 'id\ttext\n1\t"two\nlines"\n')[0].text == "two\nlines"
    assert saved("a.tsv", 'id\ttext\n1\t"No," he said\n')[0].text == '"No," he said'


@pytest.mark.parametrize(
    ("cells", "values", "warning"),
    [
        (["3", "n/a", ""], [3, None, None], ""),
        (["01234", "+4420"], ["01234", "+4420"], ""),
        (["NA", "EU"], ["NA", "EU"], ""),
        (["2024-03-15 09:30"], [datetime(2024, 3, 15, 9, 30)], ""),
        (["01/02/2024"], ["01/02/2024"], "'01/02/2024' on line 2 may be 2024-02-01 or 2024-01-02"),
        (["1.234"], ["1.234"], "may be 1.234 or 1234"),
        (["soon", "1", "2"], ["soon", "1", "2"], "'soon' on line 2 is unlike the rest"),
        (["2.10", "19.99", "5"], [2.1, 19.99, 5], ""),
        (["1.0", "0.25", "1.5e-07"], [1.0, 0.25, 1.5e-07], ""),
        (["1 234", "2,5"], [1234, 2.5], ""),
        (["-$1,234,000", "$5"], [-1234000, 5], ""),
        (["31.01.2024"], [date(2024, 1, 31)], ""),
        (["2.9", "2.10"], ["2.9", "2.10"], "'2.10' on line 3 may be a version"),
        (["192.168.100.200"], ["192.168.100.200"], "on line 2 may be a code"),
    ],
)
def test_a_column_is_typed_only_where_that_is_certain(saved, caplog, cells, values, warning):
    documents = saved("a.csv", "text;value\n" + "".join(f"x;{cell}\n" for cell in cells))
    assert [document.metadata["value"] for document in documents] == values
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "column",
    [
        *("2.10|2.1", "17.4.10|1.2.10", "17.4.2019", "17.10.4096", "15/03/24", "192.168.100.200"),
        *("612 345 678", "101,102,103", "12E-34", "2024-03-15-01", "0.12345678901234567891"),
        *("2024-03-15T09:30:00.123456789", "15%", "1$2", "NA|NA", "none|-"),
    ],
)
def test_what_converting_would_change_stays_text(saved, delimiter, column):
    cells = column.split("|")
    documents = saved("a.csv", table(delimiter, [["text", "v"], *(["x", cell] for cell in cells)]))
    assert [document.metadata["v"] for document in documents] == cells


def test_columns_can_be_kept_as_text(saved, caplog):
    content = "text,Tenant,version,year\nx,12,2.10,2020\ny,,2.11,2021\n"
    documents = saved("a.csv", content, keep_as_text=["tenant", "version", "yaer"])
    assert [own(document.metadata) for document in documents] == [
        {"Tenant": "12", "version": "2.10", "year": 2020},
        {"Tenant": None, "version": "2.11", "year": 2021},
    ]
    assert "no column 'yaer'" in caplog.text


def test_a_record_knows_its_file_unless_it_has_those_keys_itself(tmp_path):
    tree(tmp_path / "d", {"e/a.CSV": "text\nx\n", "b.jsonl": '{"text": "x", "source": "web"}'})
    assert [document.metadata for document in read(tmp_path / "d")] == [
        {"source": "web", "format": "jsonl", "folder": ["d"]},
        {"source": "d/e/a.CSV", "format": "csv", "folder": ["d", "d/e"]},
    ]


def test_a_mistyped_option_gets_a_suggestion(saved):
    with pytest.raises(InputError, match="'text_column'; did you mean 'text_columns'"):
        saved("a.csv", table(), text_column="text")


def test_a_file_named_as_a_secret_is_read_only_by_name(tmp_path, caplog):
    secrets = ["credentials.json", "Secrets.prod.YAML", "client_secret_1.json", "passwords.txt"]
    others = ["secretary.yaml", "secrets.md", "secrets.py", "secrets.rst.txt"]
    tree(tmp_path, dict.fromkeys(secrets + others, '{"key": "hunter2"}'))
    assert [document.id.split("/")[1] for document in read(tmp_path)] == others
    assert all(name in caplog.text for name in secrets)
    assert len(list(read(tmp_path / secrets[0]))) == 1


def test_options_name_the_columns(saved):
    content = "Export\nKey,Question,Answer,Id\n007,Why?,Because.,3\n"
    options = {"id_column": "key", "title_column": "question", "text_columns": "answer"}
    assert fields(saved("a.csv", content, **options)) == [("007", "Why?", "Because.", {"Id": 3})]
    joined = saved("a.csv", content, id_column=None, text_columns=["Question", "Answer"])
    assert fields(joined) == [("a.csv#1", "", "Why?\n\nBecause.", {"Key": "007", "Id": 3})]
    with pytest.raises(InputError, match="no column 'reply', only 'Key', 'Question'"):
        saved("a.csv", content, text_columns="reply")


RECORDS = [
    {"_id": 7, "title": "T", "text": "One", "metadata": {"year": 2020}, "tags": ["x"]},
    {"_id": "b", "title": None, "text": "Two\u2028lines", "score": float("nan")},
]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS, indent=2),
        "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
    ],
    ids=["list", "lines"],
)
def test_json_records(saved, name, content):
    assert fields(saved(name, content)) == [
        ("7", "T", "One", {"year": 2020, "tags": ["x"]}),
        ("b", "", "Two\u2028lines", {"score": None}),
    ]


def test_other_shapes_of_json(saved):
    assert len(saved("a.json", json.dumps({"total": 2, "data": RECORDS}))) == 2
    assert [each.id for each in saved("a.json", '["x", "y"]')] == ["a.json#1", "a.json#2"]
    [settings] = saved("package.json", json.dumps({"name": "café", "description": "d"}))
    assert (settings.id, '"name": "café"' in settings.text) == ("package.json", True)


def test_a_walk_takes_only_what_belongs_in_a_prompt(tmp_path):
    left_out = [".env", ".git/a.md", "key.pem", "out/a.md", "sub/draft.md", "a.tmp.md", "old/a.md"]
    left_out += ["node_modules/a.js", "kb/catalogue.sqlite", "kb/a.txt", "sub/old/a.md"]
    root = tmp_path / "project"
    tree(root, dict.fromkeys([*left_out, "README", "sub/A.MD", "keep.tmp.md"], "text"))
    tree(
        root, {".gitignore": "out/\n*.tmp.md\n!keep.*\n!.env\n[z-a\n", "sub/.gitignore": "draft.md"}
    )
    tree(tmp_path, {"outside/secret.md": "secret", ".gitignore": "README\n"})
    (root / "folder").symlink_to(tmp_path / "outside")
    (root / "file.md").symlink_to(tmp_path / "outside/secret.md")
    (root / "env.txt").symlink_to(".env")
    os.mkfifo(root / "pipe.txt")

    documents = list(read(root, exclude=["", "[z-a]", "old/"]))
    assert [d.id for d in documents] == [
        "project/README",
        "project/keep.tmp.md",
        "project/sub/A.MD",
    ]
    assert documents[2].metadata == {
        "source": "project/sub/A.MD",
        "format": "markdown",
        "folder": ["project", "project/sub"],
    }
    assert "project/out/a.md" in [d.id for d in read(root, gitignore=False)]
    assert [d.id for d in read(root / "sub", exclude="/old")] == ["sub/A.MD"]


def test_a_folder_goes_on_after_a_bad_file(tmp_path, caplog):
    tree(tmp_path / "docs", {"a.pdf": "not a PDF", "b.md": "Fine.", "empty.md": " \n"})
    with suppress(OSError):  # some file systems refuse such a name
        (tmp_path / "docs" / os.fsdecode(b"caf\xe9.md")).write_text("")
    with caplog.at_level(logging.WARNING):
        assert [document.id for document in read(tmp_path / "docs")] == ["docs/b.md"]
    assert "docs/a.pdf: it is damaged" in caplog.text
