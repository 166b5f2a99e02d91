"""Which reader a file gets, what is refused, and the formats that are text."""

import base64
import json
import sys
import textwrap
import zlib

import pytest
from sample_documents import SAMPLES, docx, indexed, lines, pdf, sample, zipped

from hybrid_retriever import limits
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers import read
from hybrid_retriever.text.definitions import CODE_ENDINGS
from hybrid_retriever.text.outline import MARKUPS

PICTURE = base64.b64encode(bytes(range(256)) * 20).decode()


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


@pytest.mark.parametrize("picture", [PICTURE, base64.encodebytes(bytes(999)).decode()], ids="12")
def test_inline_pictures_are_left_out_and_lines_keep_their_numbers(saved, picture):
    text = f"A pond.\n![plan](data:image/png;base64,{picture.strip()})\nA gate.\n"
    [document] = saved("a.md", text)
    assert document.text.replace("\n", "") == "A pond.![plan](data:)A gate."
    assert document.text.count("\n") == text.count("\n")


def test_a_notebook_is_its_text_code_and_printed_output(saved):
    assert sample("notebook.ipynb").text.endswith("by valley.\n\n```\ntotal = sum(range(12))\n```")
    outputs = [
        {"text": ["10%\r", "\x1b[32mdone\x1b[0m\n"]},
        {"data": {"image/png": PICTURE, "text/plain": "<Figure size 640x480>"}},
        {"data": {"text/plain": ["4", "2"]}},
        {"ename": "KeyError", "evalue": "'mm'", "traceback": ["..."]},
    ]
    cells = [{"cell_type": "code", "source": "# plot\nrun()", "outputs": outputs}]
    [document] = saved("a.ipynb", json.dumps({"cells": cells}))
    assert document.text.split("```")[1::2] == [
        "\n# plot\nrun()\n",
        "\ndone\n",
        "\n42\n",
        "\nKeyError: 'mm'\n",
    ]


@pytest.mark.parametrize("wrong_name", ["a", "a.txt", "a.doc", "a.pdf", "a.json"])
@pytest.mark.parametrize(
    "name",
    [
        *("lease.docx", "lease.odt", "lease.rtf", "lease.epub", "deck.pptx", "deck.odp"),
        *("lease.doc", "deck.ppt", "order.msg"),
        *("pdf-form.pdf", "html-header.html", "notebook.ipynb"),
    ],
)
def test_the_content_tells_the_format_whatever_the_name(saved, name, wrong_name):
    [document] = saved(wrong_name, (SAMPLES / name).read_bytes())
    assert document.text == sample(name).text
    assert document.metadata["format"] == name.partition(".")[2]


def test_a_notebooks_output_may_be_only_html(saved):
    cell = {"cell_type": "code", "outputs": [{"data": {"text/html": ["<p>Mean: <b>4</b>"]}}]}
    assert saved("a.ipynb", json.dumps({"cells": [cell]}))[0].text == "Mean: 4"


@pytest.mark.parametrize("data", [PICTURE, "\n\n".join(textwrap.wrap(PICTURE, 256))], ids="12")
def test_a_block_of_base64_is_left_out_and_named(saved, caplog, data):
    text = f"A pond.\n```json\n{data}\n```\nA gate.\n"
    [document] = saved("a.md", text)
    assert document.text.split() == ["A", "pond.", "```json", "```", "A", "gate."]
    assert document.text.count("\n") == text.count("\n") and "base64" in caplog.text


@pytest.mark.parametrize("line", ["0a1B" * 16, "GATTACA" * 10])
def test_checksums_and_sequences_are_no_base64(saved, line):
    assert saved("a.txt", f"{line}\n" * 50)[0].text.count(line) == 50


def test_a_name_with_escaped_underscores_is_found_as_a_whole(saved):
    documents = saved("a.md", r"Set max\_retry\_count to five in the settings of the gateway.")
    documents += saved("b.md", "Set max_retry_delay and retry_count.")
    assert indexed(documents).search("max_retry_count")[0].id == "a.md"


def test_a_walk_reads_each_ending_whose_syntax_is_known(tmp_path):
    for ending in [*CODE_ENDINGS, *MARKUPS]:
        (tmp_path / f"a.{ending}").write_text("x")
    assert len(list(read(tmp_path))) == len(CODE_ENDINGS) + len(MARKUPS)


def test_a_template_stays_code(saved):
    assert saved("a.php", "<html><?= $title ?></html>")[0].text == "<html><?= $title ?></html>"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("scan.pdf", pdf(""), "no text"),
        ("locked.pdf", pdf(lines("x"), trailer="/Encrypt 5 0 R/ID[(a)(a)]"), "encrypted"),
        ("cut.pdf", pdf(lines("x"))[:40], "damaged"),
        ("cut.docx", b"PK\x03\x04", "damaged"),
        ("locked.docx", b"\xd0\xcf\x11\xe0", "encrypted"),
        ("old.xls", b"\xd0\xcf\x11\xe0", "old Office format; save it"),
        ("a.xlsb", zipped({"xl/workbook.bin": ""}), "save it as .xlsx"),
        ("a.fodt", '<?xml version="1.0"?>\n<office:document a="b">', "flat OpenDocument"),
        ("a.xml", '<?mso-application?><w:wordDocument a="b">', "Office's XML"),
        ("a.svg", "<!-- drawn --><svg>", "a picture"),
        ("a.zip", zipped({"a.txt": "text"}), "binary"),
        ("photo.bin", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        ("photo.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_file_and_the_cause(saved, name, content, cause):
    with pytest.raises(InputError, match=f"^{name}: .*{cause}"):
        saved(name, content)


def test_a_file_that_unpacks_to_too_much_is_refused(saved):
    with pytest.raises(InputError, match="unpacks to over 50 MB"):
        saved("a.docx", docx(" " * limits.UNPACKED_BYTES))
    packed = zlib.compress(b" " * (limits.UNPACKED_BYTES + 1), 1)
    with pytest.raises(InputError, match="unpacks to over 50 MB"):
        saved("a.pdf", pdf("?").replace(b">>stream\n?", b"/Filter/FlateDecode>>stream\n" + packed))


def test_a_missing_library_names_the_extra(saved, monkeypatch):
    monkeypatch.delitem(sys.modules, "hybrid_retriever.readers.converters.pdf", raising=False)
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(InputError, match=r"pypdfium2; .* pip install 'hybrid-retriever\[files\]'"):
        saved("a.pdf", pdf(lines("x")))


def test_a_file_is_found_by_its_name_and_path(tmp_path):
    (tmp_path / "d" / "river").mkdir(parents=True)
    (tmp_path / "d/river/heron-lease.md").write_text("# Terms\n\nRent is due monthly.")
    (tmp_path / "d/badger-notes.txt").write_text("Buy more nails.")
    (tmp_path / "d/otter-budget.pdf").write_bytes((SAMPLES / "otter-budget.pdf").read_bytes())
    (tmp_path / "d/heron.csv").write_text("text\nOne.\nTwo.\n")
    own = {"id": "river", "text": "Three.", "metadata": {"source": "river"}}
    retriever = indexed([*read(tmp_path / "d"), own])
    for query, title in [
        ("heron lease", "Terms"),
        ("river", "Terms"),
        ("otter-budget.pdf", "otter-budget.pdf"),
        ("badger notes", "badger-notes.txt"),
    ]:
        assert [hit.title for hit in retriever.search(query)] == [title]


@pytest.mark.parametrize("head", ['+++\ntitle = "Fees"\n+++', "---\ntitle: >-\n  Fees\n---"])
def test_front_matter_gives_the_title_in_toml_or_folded(saved, head):
    assert saved("a.md", f"{head}\n\nTen euros.\n")[0].title == "Fees"


def test_prose_that_opens_with_a_tag_is_no_web_page(saved):
    text = "<html> is the root.\n\n# Tags\n\nUse `<div>` for blocks.\n"
    assert saved("tags.md", text)[0].text == text
