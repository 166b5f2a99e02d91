import pytest
from reading import tree

from hybrid_retriever import HybridRetriever
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers import read
from hybrid_retriever.sync import sync

GUIDE = "# Café guide\n\nThe “best” crème brûlée costs €5 – and it’s worth it.\n"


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
        ("plain " * 600_000 + "café au lait, crème brûlée", "cp1252"),
        ("図書館は毎朝九時に開きます。", "euc-jp"),
        ('<meta charset="koi8-r">Привет', "koi8-r"),
        ('<meta charset="iso-8859-1">It’s “here”', "cp1252"),
        ("plain " * 600_000 + "café", "utf-8"),
    ],
    ids=lambda value: ascii(value[-12:]),
)
def test_other_text_keeps_its_characters(saved, text, encoding):
    assert saved("note.txt", text.encode(encoding))[0].text == text


def test_an_encoding_can_be_named(saved):
    assert saved("a.txt", "żółw".encode("iso8859-2"), encoding="latin2")[0].text == "żółw"
    with pytest.raises(InputError, match=r"line 1: the byte 0xe9 .* name the encoding"):
        saved("a.txt", "é".encode("cp1252"), encoding="UTF8")
    with pytest.raises(InputError, match="unknown encoding 'klingon'"):
        saved("a.txt", "x", encoding="klingon")


def test_a_guess_is_named_with_its_cause(tmp_path, caplog):
    stray = "Grüße für Müller.\nZweite Zeile ".encode() + b"\x96 Ende."
    certain = {"plain.md": b"text", "wide.md": GUIDE.encode("utf-16"), "new.md": GUIDE.encode()}
    tree(tmp_path / "d", {"stray.md": stray, "old.md": GUIDE.encode("cp1252"), **certain})
    result = sync(HybridRetriever(model=None), tmp_path / "d")
    assert (result.failed, list(result.notes)) == ({}, ["d/old.md", "d/stray.md"])
    assert "read as cp1252" in result.notes["d/old.md"][0]
    assert "line 2 is not UTF-8, so it was read as" in result.notes["d/stray.md"][0]
    list(read(tmp_path / "d/old.md"))
    assert "old.md: line 1 is not UTF-8, so it was read as cp1252" in caplog.text


def test_a_named_encoding_is_no_guess(saved, caplog):
    assert saved("a.md", GUIDE.encode("cp1252"), encoding="cp1252")[0].text == GUIDE
    assert saved("a.md", GUIDE.encode("utf-8-sig"), encoding="utf8")[0].text == GUIDE
    assert saved("a.txt", "\x1b[31mred\x1b[0m", encoding="utf8")[0].text == "\x1b[31mred\x1b[0m"
    assert not caplog.text
    with pytest.raises(InputError, match="binary"):
        saved("a.md", b"\0" * 100, encoding="utf8")


def test_a_byte_that_does_not_fit_costs_a_table_one_row(tmp_path, caplog):
    tree(tmp_path, {"a.csv": "id,text\n1,für\n".encode() + b"2,caf\xe9\n3,three\n"})
    assert [document.text for document in read(tmp_path, encoding="utf-8")] == ["für", "three"]
    assert "a.csv: line 3: the byte 0xe9" in caplog.text


@pytest.mark.parametrize(
    ("name", "row"), [("a.csv", "text\n{}\n"), ("a.jsonl", '{{"text": "{}"}}\n')]
)
def test_records_may_be_in_a_code_page_or_have_a_stray_byte(tmp_path, saved, caplog, name, row):
    text = "Crème brûlée für 5 € – “très bon”"
    assert saved(name, row.format(text).encode("cp1252"))[0].text == text
    assert "read as cp1252" in caplog.text
    tree(tmp_path, {name: row.format(text).encode() + row.format("café").encode("cp1252")})
    assert [document.text for document in read(tmp_path)] == [text]
    assert "the byte 0xe9 does not fit" in caplog.text


def test_a_coloured_log_is_text(saved):
    log = "\x1b[32mINFO\x1b[0m started\n" * 20
    assert saved("run.txt", log)[0].text == log


def test_a_plus_in_plain_text_starts_no_escape(saved, caplog):
    text = "Pinning pages solves the old gup+DMA problem. Think of the flags as steps."
    assert saved("a.txt", text)[0].text == text
    assert not caplog.text
