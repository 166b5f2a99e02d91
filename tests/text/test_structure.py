"""Passages follow a document's structure: its definitions, tables, pages and contents."""

import pytest
from conftest import WordEncoder
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.origin import Origin
from hybrid_retriever.text.chunking import Chunker
from hybrid_retriever.text.outline import find_headings, with_slugs
from hybrid_retriever.text.tokens import estimate_tokens

# In each, `area` is a method of `Shape` under a comment, and `draw` calls it.
CODE = {
    "a.py": "import x\n\nclass Shape:\n    # Größe\n    @cached\n    def area(self):\n"
    "        return 1\n\ndef draw(s):\n    def inner(): pass\n    s.area()\n",
    "a.js": "class Shape {\n  // Größe\n  area() {\n    return 1\n  }\n}\n"
    "export const draw = (s) => {\n  s.area()\n}\n",
    "a.ts": "export class Shape {\n  /** Größe */\n  area(): number {\n    return 1\n  }\n}\n"
    "function draw(s: Shape) {\n  s.area()\n}\n",
    "a.tsx": "class Shape {\n  // Größe\n  area = () => {\n    return 1\n  }\n}\n"
    "const draw = (s: Shape) => <b>{s.area()}</b>\n",
    "a.go": "package a\n\ntype Shape struct{}\n\n// Größe\nfunc (s *Shape) area() int {\n"
    "\treturn 1\n}\n\nfunc draw(s Shape) {\n\ts.area()\n}\n",
    "a.rs": "struct Shape;\n\nimpl Shape {\n    /// Größe\n    #[inline]\n"
    "    fn area(&self) -> u8 {\n        return 1\n    }\n}\n\n"
    "fn draw(s: Shape) {\n    s.area();\n}\n",
    "a.java": "class Shape {\n  /** Größe */\n  @Override\n  int area() {\n    return 1;\n  }\n\n"
    "  void draw() {\n    area();\n  }\n}\n",
    "a.cs": "class Shape {\n  /// Größe\n  [Pure]\n  int area() {\n    return 1;\n  }\n\n"
    "  void draw() => area();\n}\n",
    "a.kt": "class Shape {\n  /** Größe */\n  @Pure\n  fun area(): Int {\n    return 1\n  }\n}\n\n"
    "fun draw(s: Shape) = s.area()\n",
    "a.rb": "class Shape\n  # Größe\n  def area\n    return 1\n  end\nend\n\n"
    "def self.draw(s)\n  s.area\nend\n",
    "a.php": "<?php\nclass Shape {\n  /** Größe */\n  #[Pure]\n  function area() {\n    return 1;\n"
    "  }\n}\nfunction draw($s) {\n  $s->area();\n}\n",
    "a.cpp": "class Shape {\n  // Größe\n  int area() {\n    return 1;\n  }\n};\n"
    "void draw(Shape s) {\n  s.area();\n}\n",
    "a.c": "int area(void);\n\n/* Größe */\nstatic int *\narea(void)\n{\n  return 1;\n}\n\n"
    "void draw(void) {\n  area();\n}\n",
}


def split(document, window=512):
    passages = Chunker(estimate_tokens, window).split(document)
    return [(each, document.text[each.start : each.end]) for each in passages]


def index(*documents, model=None):
    retriever = HybridRetriever(model=model)
    retriever.add(documents)
    return retriever


@pytest.mark.parametrize("name", CODE)
def test_code_is_cut_at_definitions(name):
    found = split(Document(CODE[name], name, markup=False))
    [(area, text)] = [each for each in found if "Größe" in each[1]]
    assert area.headings == (("area",) if name == "a.c" else ("Shape", "area"))
    assert "return 1" in text and "draw" not in text
    assert found[-1][0].headings[-1] == "draw"


@pytest.mark.parametrize("name", CODE)
def test_a_method_is_found_before_its_callers_in_each_language(name):
    retriever = index(Document(CODE[name], name, markup=False), "area area area")
    assert "return 1" in retriever.search("area")[0].text


@pytest.mark.parametrize("query", ["flush!", "flush", "Queue.flush!"])
def test_a_ruby_name_may_end_in_a_sign(query):
    code = "class Queue\n  def flush!\n    items.clear\n  end\nend\n"
    retriever = index(Document(code, "a.rb", markup=False), "Queue.flush! flush! flush!")
    assert "items.clear" in retriever.search(query)[0].text


@settings(max_examples=150)
@given(st.sampled_from(list(CODE)), st.data())
def test_broken_code_is_still_covered(name, data):
    parts = [*CODE[name].splitlines(keepends=True), "{", "}", "'", "/*", "é" * 200, "\r", "\0", " "]
    text = "".join(data.draw(st.lists(st.sampled_from(parts), max_size=40)))
    found = split(Document(text, name, markup=False), window=64)
    assert "".join("".join(piece for _, piece in found).split()) == "".join(text.split())


@pytest.mark.parametrize("mode", ["sparse", "hybrid"])
@pytest.mark.parametrize("name", ["parse_header", "parseHeader", "Session", "retry", "LIMIT"])
def test_a_name_finds_its_definition_first(name, mode):
    body = "".join(f"    step{n} = {n}\n" for n in range(40))
    definition = f"{name} = 3\n" if name.isupper() else f"def {name}(x):\n{body}"
    retriever = index(
        Document(definition, "here.py", markup=False),
        Document(f"def use():\n    {name}({name}({name}))\n", "call.py", markup=False),
        Document(f"def test_{name}():\n    {name}()\n", "test.py", markup=False),
        Document(f"def {name.swapcase()}():\n    pass\n", "other.py", markup=False),
        Document(f"# {name}\n\nFixed {name}.", "CHANGELOG.md", title=name),
        model=WordEncoder(),
    )
    for query in (name, f"{name}()"):
        assert retriever.search(query, mode=mode)[0].id == "here.py"


ROWS = [(f"Depot{n:03}", n) for n in range(300)]
TABLES = {
    "a.md": "| Site    | Vans |\n|---------|-----:|\n"
    + "".join(f"| {a} | {b} |\n" for a, b in ROWS),
    "b.md": "Site | Vans\r\n--- | ---\r\n" + "".join(f"{a} | {b}\r\n" for a, b in ROWS),
    "a.org": "| Site | Vans |\n|---+---|\n" + "".join(f"| {a} | {b} |\n" for a, b in ROWS),
    "a.adoc": "|===\n| Site | Vans\n\n" + "".join(f"| {a} | {b}\n" for a, b in ROWS) + "|===\n",
    "a.rst": "+--+--+\n| Site | Vans |\n+==+==+\n"
    + "".join(f"| {a} | {b} |\n+--+--+\n" for a, b in ROWS),
    "b.rst": "==== ====\nSite Vans\n==== ====\n"
    + "".join(f"{a} {b}\n" for a, b in ROWS)
    + "==== ====\n",
}


@pytest.mark.parametrize("name", TABLES)
def test_every_part_of_a_table_has_its_header(name):
    encoder = WordEncoder()
    text = f"The fleet.\n\n{TABLES[name]}\n" + "An otter is no van. " * 90
    retriever = index(Document(text, name), model=encoder)
    assert all("Vans" in each for each in encoder.documents if "Depot" in each)
    found = retriever.search("site", k=99, mode="sparse")
    assert sum(hit.text.count("Depot") for hit in found) == len(ROWS)
    for query in ("Depot009", "Depot090"):
        for budget in (60, 2000):
            context = retriever.context(query, budget, mode="sparse", k=1).text
            assert context.count("Vans") == 1 and query in context
    assert not retriever.search("otter", mode="sparse")[0].table_header


def test_a_wide_row_stays_whole():
    rows = [f"| Row{n} | {'A sentence in a cell. ' * 40}|" for n in range(20)]
    found = split(Document("| Name | Text |\n| --- | --- |\n" + "\n".join(rows)))
    assert all(any(row in piece for _, piece in found) for row in rows)


def test_a_sentence_over_two_pages_is_found_on_each_and_shown_whole():
    sentence = "The key deposit is\fforty euros."
    retriever = index(f"Park here. {sentence} " + "Other words follow it. " * 20)
    assert [hit.page for hit in retriever.search("forty")] == [2]
    assert [hit.page for hit in retriever.search("deposit")] == [1]
    for query in ("key deposit", "forty"):
        [source] = retriever.context(query).sources
        assert sentence in source.text and source.label == "pages 1-2"


TOPICS = ["Boiler warranty", "Boiler room", "Bolts", "Bonds", "Books", "Boots"]
CHAPTERS = "".join(f"\f# {each}\n\n" + "Some words on the matter. " * 20 for each in TOPICS)


@pytest.mark.parametrize("mode", ["sparse", "dense", "hybrid"])
@pytest.mark.parametrize(
    "listing",
    [
        "\n".join(f"{n}.1 {each} ..... {n + 2}" for n, each in enumerate(TOPICS)),
        "\n".join(f"- [{each}](#x)" for each in TOPICS),
        "\n".join(f"{each} {n + 2}" for n, each in enumerate(TOPICS)),
        "# Index\n\n" + "\n".join(f"{each}, boiler, {n + 2}, 9" for n, each in enumerate(TOPICS)),
    ],
)
def test_contents_and_indexes_rank_below_their_pages(listing, mode):
    retriever = index(Document(listing + CHAPTERS, title="Manual"), model=WordEncoder())
    pages = [hit.page for hit in retriever.search("boiler warranty", mode=mode)]
    assert (1 not in pages) if mode == "dense" else pages.index(2) < pages.index(1)


@pytest.mark.parametrize("heading", ["Prices", "Contents", "Price index"])
@pytest.mark.parametrize("line", ["| {} | {} |", "- {} x {}"])
def test_other_lists_are_not_taken_for_contents(heading, line):
    goods = ["Tea", "Coffee", "Milk", "Juice", "Cake"]
    listing = "\n".join(line.format(each, n) for n, each in enumerate(goods))
    prices = "\n".join(f"{each} ..... {n}" for n, each in enumerate(goods))
    found = split(Document(f"# {heading}\n\n{listing}\f# Menu\n\n{prices}{CHAPTERS}"))
    assert not any(passage.is_contents for passage, _ in found)


PARTS = {"Anchors": 12, "Angle brackets": 4, "Arms": 2, "Axles": 8, "Bars": 1, "Bolts": 6}


@pytest.mark.parametrize(
    "heading", ["Package contents", "Contents", "List of parts", "Inhalt", "Price index"]
)
@pytest.mark.parametrize("line", ["{}, {}", "- {} ..... {}", "{}\t{}", "{} {}"])
@pytest.mark.parametrize(
    "rest", ["", CHAPTERS, "".join(f"\n\n# {name}\n\nFit them. " + "So. " * 90 for name in PARTS)]
)
def test_a_packing_list_is_found_by_both_legs(heading, line, rest):
    listing = "\n".join(line.format(*each) for each in PARTS.items())
    text = f"# {heading}\n\n{listing}{rest}"
    document = Document(text, "kit.md", origin=Origin("kit.md", "markdown"))
    hits = index(document, model=WordEncoder()).search("axles bolts", k=99)
    assert next(hit for hit in hits if listing in hit.text).legs.keys() == {"sparse", "dense"}


@pytest.mark.parametrize(
    ("written", "name", "anchor"),
    [
        ("[2.1](https://a.io/v2.0...v2.1) (May)", "2.1 (May)", "21-may"),
        ("Semver ![Build](b.svg)", "Semver", "semver-"),
        ("`emitter[name](error)`", "`emitter[name](error)`", "emitternameerror"),
        ("handlers[0](event)", "handlers[0](event)", "handlers0"),
    ],
)
def test_a_heading_is_named_without_its_addresses(written, name, anchor):
    [heading] = with_slugs(find_headings(f"## {written}\n", "markdown"))
    assert (heading.name, heading.anchor) == (name, anchor)
