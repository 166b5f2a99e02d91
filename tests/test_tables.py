from datetime import date, datetime

import pytest
from reading import fields, own

from hybrid_retriever.errors import InputError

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


def table(delimiter=",", rows=TABLE):
    lines = ([f'"{cell}"' if delimiter in cell else cell for cell in row] for row in rows)
    return "".join(delimiter.join(line) + "\n" for line in lines)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "body,content\nx,y\n", "which of 'body', 'content' is the text"),
        ("a.csv", "text,tag,tag\nx,y,z\n", "two columns are named 'tag'"),
        ("a.csv", "id,text\n1,one, two\n", "line 2: 3 cells under a header of 2"),
        ("a.csv", 'id,text\n1,ok\n2,"open\n3,lost\n', "line 3: its quotes do not pair up"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_file_and_the_cause(saved, name, content, cause):
    with pytest.raises(InputError, match=f"^{name}: .*{cause}"):
        saved(name, content)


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


def test_a_mistyped_option_gets_a_suggestion(saved):
    with pytest.raises(InputError, match="'text_column'; did you mean 'text_columns'"):
        saved("a.csv", table(), text_column="text")


def test_options_name_the_columns(saved):
    content = "Export\nKey,Question,Answer,Id\n007,Why?,Because.,3\n"
    options = {"id_column": "key", "title_column": "question", "text_columns": "answer"}
    assert fields(saved("a.csv", content, **options)) == [("007", "Why?", "Because.", {"Id": 3})]
    joined = saved("a.csv", content, id_column=None, text_columns=["Question", "Answer"])
    assert fields(joined) == [("a.csv#1", "", "Why?\n\nBecause.", {"Key": "007", "Id": 3})]
    with pytest.raises(InputError, match="no column 'reply', only 'Key', 'Question'"):
        saved("a.csv", content, text_columns="reply")
