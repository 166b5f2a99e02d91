import json

import pytest
from reading import fields, tree

from hybrid_retriever.errors import InputError
from hybrid_retriever.readers import read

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


def test_a_record_knows_its_file_unless_it_has_those_keys_itself(tmp_path):
    tree(tmp_path / "d", {"e/a.CSV": "text\nx\n", "b.jsonl": '{"text": "x", "source": "web"}'})
    assert [document.metadata for document in read(tmp_path / "d")] == [
        {"source": "web", "format": "jsonl", "folder": ["d"]},
        {"source": "d/e/a.CSV", "format": "csv", "folder": ["d", "d/e"]},
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"text": "ok"}\n\n{"text": \n', "line 3: not one whole JSON value"),
        ("a.jsonl", '{"text": {"a": 1}}\n', "line 1: 'text' holds a nested dict"),
        ("a.json", '[\n{"text": "x"},\n]', "line [23]: not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_file_and_the_cause(saved, name, content, cause):
    with pytest.raises(InputError, match=f"^{name}: .*{cause}"):
        saved(name, content)
