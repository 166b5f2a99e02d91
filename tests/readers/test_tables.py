from datetime import date, datetime

import pytest
from reading import fields, own, tree

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.errors import InputError
from hybrid_retriever.plain import plain
from hybrid_retriever.readers import read
from hybrid_retriever.readers.delimited import Row
from hybrid_retriever.readers.files import File
from hybrid_retriever.readers.tables import read_sheet, read_table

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


def items(folder, content):
    """A table's documents, and its errors."""
    (folder / "a.csv").write_text(content, encoding="utf-8")
    found = list(read_table(File(folder / "a.csv", "a.csv", {}), "csv"))
    return [[each for each in found if isinstance(each, kind)] for kind in (Document, InputError)]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "body,content\nx,y\n", "which of 'body', 'content' is the text"),
        ("a.csv", "text,id,id\nx,y,z\n", "two columns are named 'id'"),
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
        table().replace("2024-03-15", "15/03/2024").replace("2024-11-02", "02.11.2024"),
        table().replace("2024-03-15", "3/15/2024").replace("2024-11-02", "2 Nov 2024"),
        "sep=;\r\n" + table(";").replace("\n", "\r\n"),
        "Shop notes, 2024\n\n" + table().replace("\n", ",,\n,,,\n") + "Total,,,,$\n",
        table().replace("id,title,text", "ID, Title, TEXT") + table(rows=[]),
        table(rows=[*TABLE[:2], TABLE[0], TABLE[2]]),
    ],
    ids=range(10),
)
def test_a_table_reads_the_same_however_it_was_saved(saved, content):
    assert fields(saved("SHOP.CSV", content)) == ROWS


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("question,answer,type\nWhy?,So.,choice\nHow?,Thus.,text\n", "question answer type"),
        ("question,answer,type\n\nWhy,So,text\n", "question answer type"),
        ("Ref.,Happy?,type\nA1,very,text\nA2,not,scale\n", "Ref. Happy? type"),
        ("Item,,Count\npart,bin,stock\ngasket,A4,12\n", "part bin stock"),
        ("Printed by:,Stores\nNo.,text\n1,Open late\n", "No."),
        ("field,type\nid,text\ntitle,text\n", "field type"),
        ("type\nchoice\ntext\n", "type"),
        ("name,tags\nhome,image;text\nshop,text;form\n", "name tags"),
        ("name,type\nhome,page\nshop,text,surplus\nhelp,page\n", "name type"),
        ("country,2020,2021\nChad,1,2\nPeru,3,4\n", "country 2020 2021"),
        ("Stock,,\npart,bin,stock\ngasket,A4,12\n", "part bin stock"),
        ("Printed by,Stores\npart,bin,stock\ngasket,A4,12\n", "part bin stock"),
        ("Stock, May 2024\npart;bin;stock\ngasket;A4;1,5\n", "part bin stock"),
        ("Source,Census\nland,code,2020,2021\nChad,TD,1,2\n", "land code 2020 2021"),
        ("Shop notes, 2024\ntag,text\na,Open late\n", "tag"),
        ("Exported by,John\ntag,text\na,We open late\nb,Closed on Sundays\n", "tag"),
        ("Exported by,John\nid,text\n1,Open\n2,Closed\n", ""),
        ("Content\ntag,body\na,Open late\nb,Closed\n", "tag"),
        ("text\nOpen, late\nClosed, sorry\n", ""),
    ],
)
def test_the_header_is_below_the_titles_and_never_a_row_of_data(tmp_path, content, names):
    documents, _ = items(tmp_path, content)
    assert documents and all(set(own(each.metadata)) == set(names.split()) for each in documents)


def test_a_table_that_begins_with_data_is_reported(saved, caplog):
    saved("a.csv", "1,gasket,12\n2,spring,40\n")
    assert "line 1 was taken for the header" in caplog.text


def test_a_sheet_is_read_as_a_table_is(tmp_path):
    file = File(tmp_path / "a.xlsx", "a.xlsx", {"notation": "eu"})
    rows = [*TABLE, ["c", "", "More.", "", "1.125", "01/02/2025", ""]]
    first, _, last = read_sheet(file, [Row(*each) for each in enumerate(rows, 1)])
    assert own(first.metadata) == ROWS[0][3]
    assert (last.metadata["price"], last.metadata["sold"]) == (1.125, date(2025, 2, 1))


@pytest.mark.parametrize(
    ("rows", "texts"),
    [
        ('1\t"two\nlines"\ta', ["two\nlines"]),
        ('1\t"def f():\n\treturn"\ta', ["def f():\n\treturn"]),
        ('1\t"a\tb"\ta', ["a\tb"]),
        ('1\t"No," he said\ta\n2\t"two\nlines"\tb', ['"No," he said', "two\nlines"]),
        ('1\t"Best pipe\ta\n2\tValve\tb\n3\tHose 5"\tc', ['"Best pipe', "Valve", 'Hose 5"']),
        ('1\t"Best pipe\ta\n2\tValve\n3\tHose\t5"', ['"Best pipe', "Valve", "Hose"]),
        ('1\tPipe\t"a\n2\tHose 5"\tb', ["Pipe", 'Hose 5"']),
        ('1\t"Best pipe\t5"', ['"Best pipe']),
    ],
)
def test_each_row_of_tsv_is_read_with_quotes_or_without(saved, rows, texts):
    assert [each.text for each in saved("a.tsv", f"id\ttext\ttag\n{rows}\n")] == texts


@pytest.mark.parametrize(
    ("bad", "ids"),
    [
        ('2,"open,b', ["2"]),
        ('2,"a "b" c",b', ["2"]),
        ("2,one, two,b", ["2"]),
        ('"2,open,b', [None]),
        ('2,"a "b" c\ngoes on",b', ["2", None]),
    ],
)
def test_a_bad_row_is_reported_and_the_others_are_kept(tmp_path, bad, ids):
    content = f'id,text,tag\n1,one,a\n{bad}\n3,three,c\n4,"four,\nlines",d\n5,hose 5",e\n'
    documents, errors = items(tmp_path, content)
    assert [each.text for each in documents] == ["one", "three", "four,\nlines", 'hose 5"']
    assert [error.id for error in errors] == ids
    assert str(errors[0]).startswith("line 3: ")


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        *[("2024", 2024), ("19.99", 19.99), ("TRUE", True), ("", None), ("0.00", 0.0)],
        *[("1.5e-07", 1.5e-07), ("1 234", 1234), ("-$1,234,000", -1234000), ("$19.90", 19.9)],
        *[("1.234,50 €", 1234.5), ("1,234.50", 1234.5), ("0.125", 0.125), ("1.234.567", 1234567)],
        *[("31.01.2024", date(2024, 1, 31)), ("05/05/2024", date(2024, 5, 5))],
        ("2024-03-15 09:30", datetime(2024, 3, 15, 9, 30)),
        ("3/15/2024 9:30 PM", datetime(2024, 3, 15, 21, 30)),
    ],
)
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_cell_is_what_it_spells(saved, caplog, delimiter, cell, value):
    [document] = saved("a.csv", table(delimiter, [["text", "v"], ["x", cell]]))
    assert document.metadata["v"] == value and isinstance(document.metadata["v"], type(value))
    assert not caplog.text


@pytest.mark.parametrize("delimiter", ",;\t")
def test_what_converting_would_change_stays_text(saved, delimiter):
    cells = [
        *("2.10", "17.4.10", "1.2.10", "17.4.2019", "17.10.4096", "15/03/24", "192.168.100.200"),
        *("612 345 678", "101,102,103", "12E-34", "2024-03-15-01", "0.12345678901234567891"),
        *("2024-03-15T09:30:00.123456789", "15%", "1$2", "NA", "n/a", "-", "01234", "+4420"),
        *("01.02", "€1.500", "01/02/2025", "31/02/2025", "1.234.5", "9" * 5000),
    ]
    documents = saved("a.csv", table(delimiter, [["text", "v"], *(["x", cell] for cell in cells)]))
    assert [document.metadata["v"] for document in documents] == cells


@pytest.mark.parametrize(
    ("cells", "note"),
    [
        (["01/02/2024", "15/02/2024"], "'01/02/2024' on line 2 may be 2024-02-01 or 2024-01-02"),
        (["2,5", "€1.500"], "'€1.500' on line 3 may be 1.5 or 1500"),
        (["1.234"] * 7, "and 2 more. Such a cell stays text, in no range; say which is meant"),
        (["TRUE", "tbd"], "holds true or false, but also text: 'tbd' on line 3"),
        (["$5", "$6", "€7"], "holds amounts in $, but also amounts in €: '€7' on line 4"),
        (["3", "n/a", "", "3.10"], ""),
        (["12", "acme", "zeta"], ""),
    ],
)
def test_a_doubtful_cell_is_reported_by_line(saved, caplog, cells, note):
    saved("a.csv", table(";", [["text", "v"], *(["x", cell] for cell in cells)]))
    assert note in caplog.text if note else not caplog.text


@pytest.mark.parametrize(
    ("notation", "values"),
    [
        ("us", [date(2025, 1, 2), 1.5, 2750, 1.125]),
        ("uk", [date(2025, 2, 1), 1.5, 2750, 1.125]),
        ("eu", [date(2025, 2, 1), 1500, 2.75, 1125]),
    ],
)
@pytest.mark.parametrize("delimiter", ",;")
def test_a_notation_settles_two_readings(saved, caplog, delimiter, notation, values):
    rows = [["text", *"abcd"], ["x", "01/02/2025", "€1.500", "2,750", "1.125"]]
    [document] = saved("a.csv", table(delimiter, rows), notation=notation)
    assert [document.metadata[name] for name in "abcd"] == values and not caplog.text


def test_an_unknown_notation_is_refused(saved):
    with pytest.raises(InputError, match="unknown notation 'german'; use eu, uk, us"):
        saved("a.csv", table(), notation="german")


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


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("Exported by,John\ntag,text\na,Open\n", "line 1 was taken for the header, though line 2"),
        ("name,likes\nBo,a,b,c\nCy,d,e,f\n", "line 2 was taken for the header, though line 1"),
    ],
)
def test_a_doubtful_header_is_reported(saved, caplog, content, note):
    saved("a.csv", content)
    assert note in caplog.text


def test_columns_beside_a_description_are_in_the_text_unless_the_text_is_named(saved):
    content = "id,sku,description,cost\na,GX-200,Seals the pump.,4.5\nb,GX-300,,\n"
    texts = ["Seals the pump.\n\nsku: GX-200\ncost: 4.5", "sku: GX-300"]
    assert [each.text for each in saved("a.csv", content)] == texts
    row = ("a", "", "Seals the pump.", {"sku": "GX-200", "cost": 4.5})
    assert fields(saved("a.csv", content, text_columns="description")) == [row]
    assert saved("a.csv", content, text_columns=["sku", "description"])[0].text.startswith("GX")


@pytest.mark.parametrize("text", ["Description", "Body", "text"])
def test_the_words_of_every_column_find_their_row(saved, text):
    rows = "OPS-41,Badge reader offline,Quill,Since Monday.\nOPS-42,Lift stuck,Okafor,Upstairs.\n"
    retriever = HybridRetriever(model=None)
    retriever.add(saved("a.csv", f"Issue key,Summary,Owner,{text}\n{rows}"))
    retriever.add(saved("b.csv", f"ID,{text}\nBUG-7,Leaks.\n"))
    found = [
        retriever.search(query)[0].id for query in ("badge reader", "OPS-42", "okafor", "BUG-7")
    ]
    assert found == ["a.csv#1", "a.csv#2", "a.csv#2", "BUG-7"]
    assert "Badge reader offline" in retriever.context("OPS-41").text
    assert retriever.count({"Summary": "Lift stuck"}) == 1


def test_an_amount_keeps_its_currency_in_json(saved):
    retriever = HybridRetriever(model=None)
    retriever.add(saved("a.csv", "text,price,count\nTea,¥500,3\n"))
    [hit] = plain(retriever.search("tea", filter={"price": 500}))
    assert (hit["metadata"]["price"], hit["metadata"]["count"]) == ("¥500", 3)
    assert {key.key: key.values for key in retriever.metadata_keys()}["price"] == ["¥500"]


@pytest.mark.parametrize(
    "end", ["2,Salary is", '2,"Salary\nis, high, for\n', '2,"Salary\n', '2,"Salary is']
)
@pytest.mark.parametrize("delimiter", ",\t")
def test_a_row_that_is_cut_off_is_not_read(tmp_path, end, delimiter):
    content = f"id,text,access\n1,Menu,staff\n{end}".replace(",", delimiter)
    tree(tmp_path, {"a.csv": content})
    documents = read(tmp_path)
    assert [each.id for each in documents] == ["1"] and documents.failed


def test_a_lone_column_that_is_cut_off_within_quotes_is_not_read(tmp_path):
    tree(tmp_path, {"a.csv": 'text\n"One,\ntwo"\n"Three,\n'})
    assert [each.text for each in read(tmp_path)] == ["One,\ntwo"]


def test_rows_with_no_text_are_named(saved, caplog):
    assert len(saved("a.csv", "id,text,cost\n1,Tea,4\nTotal,,4\n")) == 1
    assert "left out, on line 3" in caplog.text


@pytest.mark.parametrize("key", ["source", "format", "folder"])
def test_a_column_cannot_pass_for_the_origin(tmp_path, key):
    tree(tmp_path / "s", {"hr.csv": f"text,{key}\nPay,crm\n", "a.md": "Pay"})
    retriever = HybridRetriever(model=None)
    retriever.add(read(tmp_path / "s"))
    assert list(retriever.ids({"source": {"$ne": "s/hr.csv"}})) == ["s/a.md"]
    assert (retriever.count({key: "crm"}), retriever.count({f"own_{key}": "crm"})) == (0, 1)
    assert retriever.search("pay", filter={"format": "csv"})[0].link == "s/hr.csv"
    assert retriever.delete(filter={"source": "s/hr.csv"}) == 1


def test_a_column_that_is_given_twice_is_a_list(saved):
    first, second = saved(
        "a.csv", "text,tag,size,tag,size\nx,doors,1,urgent,20\ny,,,urgent\nz,,,,\n"
    )[:2]
    assert (first.metadata["tag"], first.metadata["size"]) == (["doors", "urgent"], [1, 20])
    retriever = HybridRetriever(model=None)
    retriever.add([first, second])
    assert (retriever.count({"tag": "urgent"}), retriever.count({"size": {"$gt": 10}})) == (2, 1)


def test_a_column_that_gave_way_to_the_origin_still_denies(saved):
    retriever = HybridRetriever(model=None)
    retriever.add(saved("a.jsonl", '{"text": "x", "source": {"name": "wire"}}'))
    assert [retriever.count({"source.name": {"$ne": name}}) for name in ("wire", "web")] == [0, 1]
