import dataclasses
import pickle

import pytest

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.search.highlighting import Highlighter

FILLER = "Nothing of note happened on that day. " * 5


def first_hit(text, query, options=None, **search):
    retriever = HybridRetriever(model=None, **{"language": "english", **(options or {})})
    retriever.add(Document(text, "d"))
    return retriever.search(query, **search)[0]


@pytest.mark.parametrize(
    ("text", "query", "words"),
    [
        ("😀 The (Connections) were reset.", "the connection resets", ["Connections", "reset"]),
        ("preset resets reset", "reset", ["resets", "reset"]),
        ("A Café's menu.", "cafe", ["Café"]),
        ("x=self.max_retry_count(n)", "max_retry_count", ["max_retry_count"]),
        ("call getUserName(now)", "user", ["User"]),
        ("call getUser(now)", "getuser", ["getUser"]),
        ("Use Wi-Fi, version 3.14.", "wifi 3.14", ["Wi-Fi", "3.14"]),
        ("我在图书馆看报", "图书馆", ["图书馆"]),
        ("Change the password.", "pasword", ["password"]),
    ],
)
def test_matches_are_the_words_that_matched(text, query, words):
    assert [text[start:end] for start, end in first_hit(text, query).matches] == words


def test_matches_count_from_the_documents_start_in_hits_and_sources():
    text = "# Über\n\n" + f"{FILLER}\n\n" * 60 + "## Valves\n\nThe valve leaks. " + FILLER
    retriever = HybridRetriever(model=None)
    retriever.add(Document(text, "d"))
    [hit], [source] = retriever.search("leak"), retriever.context("leak", 20).sources
    [whole] = retriever.context("leak", 9000, parent=True).sources
    assert whole.start == 0 < hit.start and len(source.text) < len(hit.text)
    for each in (hit, source, whole):
        assert [text[start:end] for start, end in each.matches] == ["leaks"]
        assert (each.snippet, each.revision) == ("The valve leaks.", hit.revision)


def test_it_can_be_turned_off():
    hit = first_hit("A valve.", "valve", highlight=False)
    assert (hit.matches, hit.snippet) == ([], "")


def test_other_phrasings_match_too():
    assert first_hit("A tap and a valve.", "tap", phrasings=["valve"]).matches == [(2, 5), (12, 17)]


def test_the_snippet_is_the_best_sentence_and_never_the_heading():
    text = f"# Valve leaks\n\nA valve is a part. {FILLER}If the valve leaks, close it. {FILLER}"
    assert first_hit(text, "valve leaks").snippet == "If the valve leaks, close it."


def test_the_snippet_of_a_table_is_whole_rows_and_any_is_short():
    rows = [f"| part{chr(97 + n)} | {n} euros a piece |" for n in range(26)]
    shown = first_hit("\n".join(["| Name | Price |", "|---|---|", *rows]), "partm").snippet
    assert rows[12] in shown and set(shown.split("\n")) < set(rows) and len(shown) <= 240
    shown = first_hit("word " * 150 + "needle " + "word " * 150, "needle").snippet
    assert "needle" in shown and len(shown) <= 240


def test_the_revision_changes_with_the_document_and_with_nothing_else(tmp_path):
    retriever = HybridRetriever(tmp_path, model=None)
    first = Document(f"A valve.\f{FILLER}", "d")
    edits = [{}, {"text": first.text + "!"}, {"title": "T"}, {"metadata": {"a": 1}}, {}]
    revisions = []
    for edit in edits:
        retriever.add([dataclasses.replace(first, **edit), f"Another, number {len(revisions)}."])
        revisions.append(retriever.search("valve")[0].revision)
    retriever.compact()
    assert len(set(revisions)) == 4
    assert revisions[0] == revisions[-1] == retriever.search("valve")[0].revision


def test_a_hit_can_be_pickled_whatever_its_analyzer():
    hit = first_hit("One. The Valve.", "valve.", {"analyzer": lambda text: text.lower().split()})
    copy = pickle.loads(pickle.dumps(hit))
    assert (copy, copy.matches, copy.snippet) == (hit, [(9, 15)], "The Valve.")
    assert "highlighter" not in dataclasses.asdict(hit)


def test_a_search_analyses_no_hit_until_it_is_asked(monkeypatch):
    monkeypatch.setattr(Highlighter, "_terms_of", None)
    hit = first_hit("A valve.", "valve")
    monkeypatch.undo()
    assert hit.matches == [(2, 7)]
