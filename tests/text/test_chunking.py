import random
from itertools import pairwise

import pytest
from conftest import WordEncoder
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.origin import Origin
from hybrid_retriever.text.chunking import SMALL_PASSAGE_TOKENS, Chunker
from hybrid_retriever.text.outline import find_headings, sections, syntax_of
from hybrid_retriever.text.tokens import estimate_tokens

FRAGMENTS = [
    *("word ", "Antidisestablishmentarianism, ", "It ends here. ", "3.14 ", "x" * 150, " " * 40),
    *("图书馆的书。", "ไม่มีช่องว่าง", "é", "e\u0301", "👩‍👩‍👧", "ﷺ", "\u200b", "\x00", "\x1c", "\xa0"),
    *("\n", "\n\n", "\r\n", "\r\n\r\n", "\r", "\t", "\f", "\u2028", "    indented\n"),
    *("# Top\n", "\n## Below\n", "\n\nTitle\n=====\n", "\n```python\n", "\n```\n", "\n~~~\n"),
    *("---\ntitle: x\n---\n", "> ", "- ", "| a | b |\n", "<b>", "[link](x)", "*", "`", "\\"),
]
texts = st.lists(st.tuples(st.sampled_from(FRAGMENTS), st.sampled_from([1, 1, 1, 2, 9, 60])))
documents = st.builds(
    Document,
    texts.map(lambda runs: "".join(fragment * times for fragment, times in runs)),
    title=st.sampled_from(["", "Title", "A long title. " * 700, "图" * 10_000]),
    markup=st.booleans(),
)


def check(chunker, document):
    """The properties that hold for every document. Returns its passages."""
    passages, text = chunker.split(document), document.text
    assert passages and passages[0].start >= 0 and passages[-1].end <= len(text)
    bounds = [0, *(at for passage in passages for at in passage[:2]), len(text)]
    assert not any(text[a:b].strip() for a, b in zip(bounds[::2], bounds[1::2], strict=True))
    for a, b in pairwise(passages):
        assert a.start < b.start
        if "\f" not in text[a.start : a.end]:  # else it finishes a sentence on the next page
            assert a.end < b.end and (chunker.overlap or a.end <= b.start)
    for passage in passages:
        assert chunker.count_tokens(chunker.encoder_input(document, passage)) <= chunker.window
        own = text[passage.start : passage.end]
        if chunker.size and len(own.strip()) > 1:
            assert chunker.count_tokens(own.strip()) <= chunker.size
        if "\f" in text and text.strip():
            assert passage.page == 1 + text.count("\f", 0, passage.start)
    return passages


def pieces(text, size, overlap=0, **fields):
    passages = check(Chunker(estimate_tokens, 512, size, overlap), Document(text, **fields))
    return [text[each.start : each.end] for each in passages]


def as_file(name, text, format, markup=True):
    return Document(text, name, markup=markup, origin=Origin(name, format))


def outline(document):
    headings = find_headings(document.text, syntax_of(document))
    return [" ".join(section.headings) for section in sections(document.text, headings)]


@settings(max_examples=300)
@given(documents, st.sampled_from([None, 8, 30, 5000]), st.sampled_from([0, 3, 20, 1000]))
def test_passages_cover_the_text_in_order_and_fit(document, size, overlap):
    check(Chunker(estimate_tokens, 128, size, overlap), document)


@settings(max_examples=50)
@given(document=documents, size=st.sampled_from([None, 40]), overlap=st.sampled_from([0, 15]))
def test_passages_fit_a_real_model(minilm, document, size, overlap):
    assert minilm.max_tokens == 256 - 2  # its window, less [CLS] and [SEP]
    check(Chunker(minilm.count_tokens, minilm.max_tokens, size, overlap), document)


@settings(max_examples=30)
@given(documents, st.sampled_from([0, 10]))
def test_hits_match_their_offsets(document, overlap):
    retriever = HybridRetriever(model=WordEncoder(), passage_tokens=40, overlap=overlap)
    retriever.add(document)
    hits = retriever.search("word", k=10_000)
    assert hits or not document.text.strip()
    assert all(document.text[hit.start : hit.end] == hit.text for hit in hits)


@pytest.mark.parametrize("text", ["", " \r\n\t", "\f\f", "\n" * 20_000])
def test_blank_text_is_one_passage(text):
    assert [piece.strip() for piece in pieces(text, 20, title="Only a title")] == [""]


def test_short_documents_stay_whole_and_long_ones_get_small_passages():
    sentence = "This sentence has thirty chars. "
    assert len(pieces(sentence * 40, None)) == 1
    assert max(map(estimate_tokens, pieces(sentence * 400, None))) <= SMALL_PASSAGE_TOKENS


@pytest.mark.parametrize("unit", ["This sentence has thirty chars. ", "Some words. " * 25 + "\n\n"])
def test_the_number_of_passages_grows_in_small_steps(unit):
    counts = [len(pieces((unit * 300)[:length], None)) for length in range(1500, 7500, 46)]
    assert counts[0] == 1 and counts[-1] > 12
    assert all(after - before <= 2 for before, after in pairwise(counts))


def test_a_heading_stays_with_the_long_paragraph_under_it():
    found = pieces(("# Heading\n\n" + "A sentence of some words. " * 40 + "\n\n") * 9, None)
    assert sum(piece.startswith("# Heading\n\nA sentence") for piece in found) == 9


@pytest.mark.parametrize("lead", ["open(path, mode)", "For example:", ".. function:: f(a,\n   b)"])
def test_a_line_that_leads_in_stays_with_what_follows(lead):
    found = pieces(f"{lead}\n\n{'A sentence of some words. ' * 19}\n\n" * 30, None)
    assert len(found) == 30 and all(piece.startswith(lead) for piece in found)


@pytest.mark.parametrize("joint", ["\f", "\n\n12\n\f\n"])
@pytest.mark.parametrize("size", [None, 22])
def test_a_sentence_over_two_pages_stays_whole(joint, size):
    sentence = f"The key deposit is{joint}forty euros."
    first, *_, last = found = pieces(f"Guests may park behind the mill. {sentence} Bye.", size)
    assert any(piece.endswith(sentence) for piece in found)
    assert first.startswith("Guests") and last == "forty euros. Bye."


@pytest.mark.parametrize("page", ["It ends.", "It ends.\n\n12", "x\n\n# Heading", "| a | b |"])
def test_other_passages_end_with_their_page(page):
    assert not any("\f" in piece for piece in pieces(f"{page}\fAnother begins.", None))


def test_a_text_just_over_the_limit_leaves_no_stub():
    first, second = pieces("One short sentence. " * 16, 100)
    assert len(first) < 2 * len(second)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_cuts_fall_between_paragraphs(newline):
    paragraphs = [f"Paragraph {n} has{newline}two lines. And two sentences." for n in range(900)]
    assert pieces((newline * 2).join(paragraphs), 30) == paragraphs


@pytest.mark.parametrize(
    "sentence", ["The `inline` code and <b>tags</b> of *this* one. ", "图书馆里有很多很多的书。"]
)
def test_cuts_fall_between_sentences_also_at_the_edges_of_blocks(sentence):
    assert all(piece.endswith(sentence.strip()) for piece in pieces(sentence * 3000, 70))


def test_indented_paragraphs_are_not_taken_for_code():
    paragraph = "      Return the thing that\n      was asked for, if there\n      is one."
    text = ".. method:: get()\n\n" + "\n\n".join([paragraph] * 200)
    assert all(piece.endswith("is one.") for piece in pieces(text, 70))


def test_fenced_code_stays_whole():
    code = "```python\ndef f():\n    # not a heading\n\n    return 1\n\n\nf()\n```"
    found = pieces(f"Some words stand before the code.\n\n{code}\n\n" * 200, 28)
    assert found.count(code) == 200


def test_overlap_repeats_the_end_of_a_passage():
    found = pieces("".join(f"Sentence {n:04}. " for n in range(2000)), 30, overlap=6)
    assert all(after.startswith(before[-14:]) for before, after in pairwise(found))


@pytest.mark.parametrize("overlap", [0, 3, 20])
def test_long_jumbles(overlap):
    rng = random.Random(overlap)
    for size in (8, 30, None) * 2:
        fragments = rng.choices(rng.sample(FRAGMENTS, 10), k=150)
        text = "".join(fragment * rng.choice([1, 2, 9, 60]) for fragment in fragments)
        check(Chunker(estimate_tokens, 128, size, overlap), Document(text))


def test_a_passage_is_embedded_with_its_title_and_headings():
    encoder = WordEncoder()
    text = "# Setup\n\nIntro words.\n\n## Linux\n\nUse the package.\fIt is signed."
    retriever = HybridRetriever(model=encoder)
    retriever.add(Document(text, title="Guide"))
    assert "Guide > Setup > Linux\nIt is signed." in encoder.documents
    [hit] = retriever.search("signed", mode="sparse")
    assert (hit.headings, hit.page) == (("Setup", "Linux"), 2)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x\n# A\nx\n## B ##\nx\n## C#\nx\n# D\nx", ["", "A", "A B", "A C#", "D"]),
        ("# A\n## B\nx", ["A B"]),
        ("# A\n## B\n## C\nx\n## D\n# E\nx", ["A B", "A C", "A D", "E"]),
        ("#hashtag\nx\n####### seven\nx", [""]),
        ("# A\nx\n\nB\n---\nx\n\nC\n===\nx", ["A", "A B", "C"]),
        ("# A\nx\f# B\fx", ["A", "A", "B", "B"]),
        ("---\ntitle: x\n# comment\n\nkey: y\n---\n# A\nx", ["A"]),
        ("# A\n```sh\n# comment\n```\n# B\nx", ["A", "B"]),
        ("# A\n\nRun this:\n```\n# comment\n```\n# B\nx", ["A", "B"]),
        ("# A\n\nRun this:\n~~~\n# comment\n~~~\n# B\nx", ["A", "B"]),
        ("# A\n\n~~~\ncode\n~~~\n# B\nx", ["A", "B"]),
        ("# A\n````md\n```\n# quoted\n```\n````\n# B\nx", ["A", "B"]),
        ("# A\n```\n# never closed\nx", ["A"]),
        ("# A\n```inline``` code\n# B\nx", ["A", "B"]),
        ("\nA\n***\nx\n\nB\n===\nx\n\nssl\n~~~\nx\n\nC\n===\nx", ["A", "A B", "A B ssl", "A C"]),
        (".. _a:\n\n=====\n  A\n=====\n\nx\n\nB\n=====\nx", ["", "A", "A B"]),
        ("x\n\n===  ===\na    b\n===  ===\n\n| a |\n---\n\nx\n\n-----\n\nx", [""]),
    ],
)
def test_headings(text, expected, newline):
    assert outline(Document(text.replace("\n", newline))) == expected


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "Restore\n=======\n\n# stop the database\n\npg_ctl stop", ["Restore"]),
        ("a.txt", "# stop the database\npg_ctl stop\n\n# Copy it\n\ncp a b", [""]),
        ("a.txt", "x\n\nThen run this\n----\nmake\n----\n", [""]),
        ("a.txt", "# A\n\nx\n\n# stop the database\n\npg_ctl stop", ["A"]),
        ("README", "# A\n\nx\n\n# comment\nmake\n\n## B\n\nx", ["A", "A B"]),
        ("a.adoc", "= A\n\nRun:\n----\n# c\n== c\nmake\n----\n\n== B ==\nx", ["A", "A B"]),
        ("a.adoc", "= A\n\n----\nls\n----\n\n....\n----\n....\n== B\nx", ["A", "A B"]),
        (
            "a.adoc",
            "Tool\n====\nx\n\nUsage\n-----\n[source]\n----\nx\n----",
            ["Tool", "Tool Usage"],
        ),
        ("a.org", "#+TITLE: T\nx\n* A :tag:\n# c\n*bold* x\n** B\nx", ["T", "T A", "T A B"]),
        ("a.org", "* A\n#+begin_src c\n* c\n#+end_src\n* B\nx", ["A", "B"]),
    ],
)
def test_each_syntax_has_its_own_headings(name, text, expected):
    assert outline(as_file(name, text, "text")) == expected


def test_an_anchor_is_neither_part_of_a_heading_nor_embedded():
    encoder = WordEncoder()
    retriever = HybridRetriever(model=encoder, passage_tokens=32)
    retriever.add("# Terms {#top}\n\nRead these first.\n\n## Fees {#s-2.1}\n\nTen euros a month.")
    assert retriever.search("euros", mode="sparse")[0].headings == ("Terms", "Fees")
    assert "Terms > Fees\n## Fees\n\nTen euros a month." in encoder.documents


def test_source_code_has_no_headings():
    assert outline(Document("# comment\nx = 1", markup=False)) == [""]


@pytest.mark.parametrize("unit", ["x", "图", "#", "=", ">", "```a\n", "# a\n", "a" + " " * 999])
def test_monotonous_text_over_many_blocks(unit):
    text = (unit * 30_000)[:30_000]
    assert "".join("".join(pieces(text, 50)).split()) == "".join(text.split())


def test_a_long_anchor_does_not_part_a_heading_from_its_text():
    heading = "## Heading {#" + "an-anchor-" * 9 + "}\n\n"
    found = pieces((heading + "A sentence of some words. " * 40 + "\n\n") * 9, None)
    assert sum(piece.startswith(heading + "A sentence") for piece in found) == 9
