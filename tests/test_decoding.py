import pytest

from hybrid_retriever.errors import InputError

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
