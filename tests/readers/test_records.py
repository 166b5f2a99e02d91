import json

import pytest
from reading import fields, own, tree

from hybrid_retriever import HybridRetriever
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers import read
from hybrid_retriever.sync import sync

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


def test_a_record_cannot_name_its_source_or_its_folder(tmp_path):
    record = '{"text": "x", "source": "web", "folder": "d/e"}'
    tree(tmp_path / "d", {"e/a.CSV": "text\nx\n", "b.jsonl": record})
    assert [document.metadata for document in read(tmp_path / "d")] == [
        {"source": "d/b.jsonl", "format": "jsonl", "folder": ["d"]}
        | {"own_source": "web", "own_folder": "d/e"},
        {"source": "d/e/a.CSV", "format": "csv", "folder": ["d", "d/e"]},
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"text": "ok"}\n\n{"text": \n', "line 3: not one whole JSON value"),
        ("a.jsonl", '{"text": "x"}\n{"text": {"a": 1}}\n', "line 2: 'text' holds a nested dict"),
        ("a.json", '[\n{"text": "x"},\n]', "line [23]: not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_file_and_the_cause(saved, name, content, cause):
    with pytest.raises(InputError, match=f"^{name}: .*{cause}"):
        saved(name, content)


@pytest.mark.parametrize("place", [0, 2, 5000])
@pytest.mark.parametrize(
    "line",
    [
        b'{"text": "caf\xe9"}',
        b'{"text": "x", "n": ' + b"9" * 5000 + b"}",
        b'{"text": "x", "n": ' + b"[" * 100_000 + b"}",
        b"[ERROR] timed out",
        b'{"error": "timed out"}',
    ],
    ids=["cp1252", "digits", "depth", "log", "no text"],
)
def test_a_bad_line_costs_no_other_its_text_or_its_number(tmp_path, caplog, line, place):
    text = "Grüße " * 40
    lines = [json.dumps({"text": text}, ensure_ascii=False).encode()] * 5002
    lines[place] = line
    tree(tmp_path / "d", {"a.jsonl": b"\n".join(lines)})
    expected = {f"d/a.jsonl#{number + 1}": text for number in range(5002) if number != place}
    assert {document.id: document.text for document in read(tmp_path / "d")} == expected
    assert f"a.jsonl: line {place + 1}: " in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_lines_may_be_any_unicode(saved, encoding):
    assert saved("a.jsonl", '{"text": "Grüße"}\r\n'.encode(encoding))[0].text == "Grüße"


@pytest.mark.parametrize(
    "value",
    [
        {"id": "T1", "text": "first", "comments": [{"text": "second"}, {"text": "third"}]},
        {"text": "first", "comments": [{"text": "second"}], "replies": [{"body": "third"}]},
        {"info": {"title": "first"}, "tags": [{"description": "second"}], "paths": {"/": "third"}},
        {"one": [{"text": "first"}], "two": [{"text": "second"}], "note": "third"},
        [{"description": "first"}, {"name": "second"}, {"description": {"en": "third"}}],
        [["first", 1], ["second", "third"]],
    ],
)
def test_no_text_of_a_json_file_is_dropped(saved, value):
    text = " ".join(document.text for document in saved("a.json", json.dumps(value)))
    assert [text.count(word) for word in ("first", "second", "third")] == [1, 1, 1]


def test_records_with_no_prose_are_indexed_with_their_keys(saved):
    cases = [{"id": 1, "input": "a\nb", "expected": {"ok": True}, "gap": None}]
    [document] = saved("a.json", json.dumps(cases))
    assert (document.id, document.text) == ("a.json#1", "id: 1\ninput: a\nb\nexpected: {ok: true}")
    assert own(document.metadata) == cases[0]
    assert saved("a.json", json.dumps(cases), id_column="id")[0].id == "1"


def test_a_stock_repository_has_no_failures(tmp_path):
    files = {
        "cases.json": '[{"id": 1, "input": "a", "expected": "b"}]',
        "more.jsonl": '{"id": 1, "input": "c"}\n{"id": 2, "input": "d"}\n',
        "users.csv": "id,name\n1,Ada\n",
        "primes.json": "[2, 3, 5]",
        "none.json": "[]",
        "tsconfig.json": '{\n  // checks\n  "strict": true, /* all */\n  "url": "a//b",\n}',
        "__init__.py": "",
    }
    tree(tmp_path, files)
    result = sync(HybridRetriever(model=None), tmp_path)
    assert (result.failed, result.added) == ({}, 6)


def test_read_yields_the_good_records_of_a_file_before_it_raises(tmp_path):
    tree(tmp_path, {"a.jsonl": '"one"\n{\n"three"\n'})
    documents = read(tmp_path / "a.jsonl")
    assert [next(documents).text, next(documents).text] == ["one", "three"]
    with pytest.raises(InputError, match="line 2"):
        next(documents)


def test_plain_records_in_a_wrapper_are_read_one_by_one(saved):
    wrapped = {"count": 2, "results": [{"code": "CHF"}, {"code": "EUR"}]}
    assert [each.text for each in saved("a.json", json.dumps(wrapped))] == [
        "code: CHF",
        "code: EUR",
    ]
    assert len(saved("a.json", json.dumps(wrapped | {"options": {"strict": True}}))) == 1


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"text": '<p class="a"><b>Caf&eacute;</b> at 8.</p><p>Two</p>\n'}, "Café at 8.\n\nTwo"),
        ({"text": "Why is <div>x</div> red?"}, "Why is <div>x</div> red?"),
        ({"text": "<b> makes text bold"}, "<b> makes text bold"),
        ({"text": ["The ", {"type": "bold", "text": "tap"}, " is off"]}, "The tap is off"),
        ({"text": [{"text": "One"}, {"text": "Two"}]}, "One\nTwo"),
        ({"text": "", "n": 1, "parts": [{"body": "<p>Thawing</p>"}]}, "parts: {body: Thawing}"),
        ({"text": "Cut \ud83d, whole 😀, \\ud83d"}, "Cut \ufffd, whole 😀, \\ud83d"),
    ],
    ids=range(7),
)
def test_an_exported_text_is_read_as_it_shows(saved, record, text):
    assert saved("a.json", json.dumps([{"text": "x"}, record]))[1].text == text


def test_no_escape_runs_into_a_word_of_whole_json(saved):
    [document] = saved("a.json", r'{"help": "Stops.\r\nalways\tquiet", "path": "C:\\new"}')
    assert document.text.split()[2:-1] == ['"Stops.', "always", 'quiet",', '"path":', r'"C:\\new"']
