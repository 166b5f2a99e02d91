from datetime import date

import pytest

from hybrid_retriever import HybridRetriever
from hybrid_retriever.errors import InputError

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
LONG_BOMB = f"a: &a {'x' * 40_000}\nb: &b [{'*a, ' * 200}]\nc: [{'*b, ' * 200}]"


def fields(document):
    return {key: document.metadata[key] for key in list(document.metadata)[3:] if key != "modified"}


@pytest.mark.parametrize(
    "head",
    [
        "---\ntitle: 1984\naccess: [hr, legal]\nsince: 2024-03-01\n---",
        "\ufeff\n--- \r\n# Who\r\ntitle: '1984'\r\naccess:\r\n- hr\r\n- legal\r\n"
        "since: 2024-03-01\r\n...",
        '+++\ntitle = "1984"\naccess = ["hr", "legal"]\nsince = 2024-03-01\n+++',
    ],
)
def test_front_matter_is_metadata_and_lines_stay_right(saved, head):
    [document] = saved("a.md", f"{head}\n\n# Fees\n\nTen euros.\n")
    assert fields(document) == {"access": ["hr", "legal"], "since": date(2024, 3, 1)}
    assert document.title == "1984"
    retriever = HybridRetriever(model=None)
    retriever.add(document)
    assert retriever.search("euros")[0].lines[1] == head.count("\n") + 5


@pytest.mark.parametrize(
    ("written", "value"),
    [
        *((same, same) for same in ["no", "on", "010", "1.10", "12:30", "0x1F", "1e3", ".nan"]),
        *((same, same) for same in ["2024-13-01", "100,200", "$45", "2.00"]),
        ("'12'", "12"),
        ("12", 12),
        ("true", True),
        ("", None),
        ("{title: 3, ids: [&a 7, *a]}", {"title": 3, "ids": [7, 7]}),
        ("!!python/name:os.getcwd x", "x"),
    ],
)
def test_a_value_is_what_was_written(saved, written, value):
    assert fields(saved("a.md", f"---\nkey: {written}\n---\nText.")[0]) == {"key": value}


@pytest.mark.parametrize(
    "text",
    [
        "---\n\nNote: this is prose: all of it.\n\nMore.\n",
        "---\nA line between rules.\n---\n",
        "---\n\n# Title\n\n- a\n- b\n\n---\n",
        "---\n# Title\n\nText.\n",
        "---\n---\nText.",
        "----\nkey: value\n----\n",
    ],
)
def test_a_file_that_opens_with_a_rule_is_text(saved, text):
    [document] = saved("a.md", text)
    assert (document.text, fields(document)) == (text, {})


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        ("a: 1\ntitle: Fees: all of them", "line 3: mapping values"),
        ("title Fees\naccess: hr", "line 3"),
        ("\naccess: [hr", "line 4"),
        ("# Who may read\n\naccess: [hr", "line 5"),
        ("access: hr\naccess: all", "line 3: 'access' is given twice"),
        ("a: {{ template }}", "line 2: a key must be a name"),
        ("access:hr", "not made of keys and values"),
        ("- access: hr", "not made of keys and values"),
        ("a: &a [*a]", "too deep"),
        pytest.param("a: " + "[" * 50_000, "too deep", id="deep"),
        pytest.param(BOMB, "aliases", id="bomb"),
        pytest.param(LONG_BOMB, "aliases", id="long bomb"),
        pytest.param("a: " + "x" * 200_000, "within 100,000 characters", id="huge"),
    ],
)
def test_bad_front_matter_is_reported(saved, block, cause):
    with pytest.raises(InputError, match=f"a.md: its front matter cannot be read: .*{cause}"):
        saved("a.md", f"---\n{block}\n---\nText.")


@pytest.mark.parametrize("heading", ["", "## Steps\n\n"])
@pytest.mark.parametrize("paragraphs", [3, 12, 60])
@pytest.mark.parametrize(
    "head", ["---\n# a comment\nauthor: Quill\n---\n\n", "+++\nauthor = 'Quill'\n+++\n\n"]
)
def test_front_matter_is_no_passage_of_its_own(saved, head, heading, paragraphs):
    body = ("Hold the button down. " * 12 + "\n\n") * paragraphs
    [document] = saved("a.md", f"{head}{heading}{body}## More\n\n{body}{body}")
    retriever = HybridRetriever(model=None)
    retriever.add(document)
    [hit] = retriever.search("quill")
    assert hit.text.startswith(f"{head}{heading}Hold the button")
    assert (hit.snippet, hit.lines[0]) == ("Hold the button down.", 1)
    assert hit.headings == ("Steps",) * bool(heading)
