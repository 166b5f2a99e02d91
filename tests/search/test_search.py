import subprocess
import sys
from datetime import date

import pytest
from conftest import WordEncoder

from hybrid_retriever import HybridRetriever, HybridRetrieverError, reciprocal_rank_fusion
from hybrid_retriever.text.language_detection import is_foreign

NOTES = {
    "proxy": "The proxy logs ERR_CONN_RESET when a peer hangs up.",
    "refund": "Customers get their money back within thirty days.",
    "disk": "The disk is full, so the proxy cannot write its logs.",
    "jam": "Pear jam needs sugar and lemon juice.",
}


@pytest.fixture(scope="module")
def notes(minilm):
    retriever = HybridRetriever(model=minilm)
    retriever.add(
        {"id": id, "text": text, "metadata": {"day": date(2026, 1, day), "team": id[0]}}
        for day, (id, text) in enumerate(NOTES.items(), 1)
    )
    return retriever


def ids(hits):
    return [hit.id for hit in hits]


def with_vectors(**documents):
    retriever = HybridRetriever(model=None)
    retriever.add({"id": id, "text": t, "embedding": v} for id, (t, v) in documents.items())
    return retriever


def test_each_leg_finds_what_the_other_cannot(notes):
    assert ids(notes.search("ERR_CONN_RESET", 1)) == ["proxy"]
    hit = notes.search("refund policy")[0]
    assert (hit.id, list(hit.legs)) == ("refund", ["dense"])


def test_hybrid_is_the_fusion_of_its_legs(notes):
    legs = [ids(notes.search("proxy logs sugar", mode=mode)) for mode in ("sparse", "dense")]
    hits = notes.search("proxy logs sugar", rrf_k=3, weights={"sparse": 2})
    assert [(hit.id, hit.score) for hit in hits] == reciprocal_rank_fusion(legs, 3, [2, 1])


def test_small_input(notes, minilm):
    assert len(set(ids(notes.search("proxy", 8)))) == 4
    assert notes.search("proxy", 0) == notes.search("") == notes.search(" \n") == []
    retriever = HybridRetriever(model=minilm)
    assert retriever.search("jam") == []
    retriever.add(["", "?!"])
    assert retriever.search("") == retriever.search("?!", mode="sparse") == []
    assert [hit.text for hit in retriever.search("jam")] == ["?!"]


def test_depth_is_never_less_than_k():
    retriever = HybridRetriever(model=WordEncoder(), depth=5)
    retriever.add(f"jam {n}" for n in range(1500))
    for mode in ("hybrid", "sparse", "dense"):
        assert len(set(ids(retriever.search("jam", 1200, mode=mode)))) == 1200


def test_equal_texts_stay_two_hits():
    retriever = HybridRetriever(model=WordEncoder())
    retriever.add({"id": id, "text": "same", "metadata": {"of": id}} for id in "qp")
    assert [hit.metadata for hit in retriever.search("same")] == [{"of": "p"}, {"of": "q"}]


def test_a_keyword_match_wins_a_tie():
    retriever = with_vectors(a=("other", [1, 0]), z=("E1234", [0, 1]))
    first, second = (
        retriever.search("E1234", 1, embedding=[1, 0], depth=1),
        retriever.search("other", 1, embedding=[0, 1], depth=1),
    )
    assert ids(first + second) == ["z", "a"]


def test_ties_break_by_id_across_segments():
    retriever = HybridRetriever(model=WordEncoder())
    retriever.add({"id": f"m{n:03}", "text": "same"} for n in range(400))
    retriever.add([{"id": "z", "text": "same"}, {"id": "a", "text": "same"}])
    assert retriever.info()["segments"] == 2
    for mode in ("hybrid", "sparse", "dense"):
        assert ids(retriever.search("same", 3, mode=mode)) == ["a", "m000", "m001"]


def test_a_long_document_cannot_crowd_out_the_others():
    retriever = HybridRetriever(model=WordEncoder(), passage_tokens=8, depth=3)
    long = "jam jam jam\n\n" * 300
    retriever.add([{"id": "long", "text": long}, {"id": "b", "text": "jam and more toast"}])
    for mode in ("hybrid", "sparse", "dense"):
        hits = retriever.search("jam", 2, unit="document", mode=mode)
        assert ids(hits) == ["long", "b"]
        assert long[hits[0].start : hits[0].end] == hits[0].text


def test_search_many_equals_search(notes):
    queries = ["proxy", "", "money back", "jam"]
    expected = [notes.search(query, 3) for query in queries]
    assert notes.search_many(queries, 3) == expected
    given = notes.search_many(queries[2:], 3, embeddings=notes.embed(queries[2:]))
    assert list(map(ids, given)) == list(map(ids, expected[2:]))


@pytest.mark.parametrize("written", ["sécurité sociale", "securite sociale", "SÉCURITÉS SOCIALES"])
@pytest.mark.parametrize("typed", ["sécurité sociale", "securite sociale"])
def test_a_phrase_may_differ_in_accents_case_and_endings(written, typed):
    retriever = HybridRetriever(model=None, language="french")
    retriever.add([f"la {written} paie", "la sociale sécurité paie"])
    assert [hit.text for hit in retriever.search("paie", phrases=typed)] == [f"la {written} paie"]


def test_a_required_phrase_binds_both_legs(notes):
    assert ids(notes.search("lemon jam", phrases="proxy logs")) == ["proxy"]
    assert ids(notes.search("lemon jam", phrases=["conn reset", "the disk"])) == []


def test_boost_ranks_only_what_a_leg_found(notes):
    assert ids(notes.search("proxy logs", mode="sparse")) == ["proxy", "disk"]
    hits = notes.search("proxy logs", mode="sparse", boost={"day": 2})
    assert [(hit.id, hit.legs["day"].rank) for hit in hits] == [("disk", 1), ("proxy", 2)]


def test_equal_boost_values_share_a_rank():
    retriever = HybridRetriever(model=None)
    stars = {"a": {"stars": 5}, "b": {"stars": 5}, "c": {"stars": 1}, "d": {}}
    retriever.add({"id": id, "text": "jam", "metadata": each} for id, each in stars.items())
    hits = retriever.search("jam", boost={"stars": 1})
    assert [getattr(hit.legs.get("stars"), "rank", None) for hit in hits] == [1, 1, 3, None]


def test_phrasings_add_a_list_for_each_leg(notes):
    hits = notes.search("ERR_CONN_RESET", 2, phrasings=["pear jam"])
    assert set(ids(hits)) == {"proxy", "jam"}
    assert {name for hit in hits for name in hit.legs} == {"sparse", "dense", "sparse:2", "dense:2"}


def test_brought_rankings_obey_the_filter(notes):
    options = {"rankings": {"clicks": ["gone", "refund", "jam"]}, "weights": {"clicks": 3}}
    assert ids(notes.search("disk", mode="sparse", **options)) == ["refund", "jam", "disk"]
    allowed = {"team": {"$ne": "r"}}
    assert ids(notes.search("disk", mode="sparse", filter=allowed, **options)) == ["jam", "disk"]


@pytest.mark.parametrize(
    ("text", "foreign"),
    [
        ("Wie viele Punkte gab die Mannschaft ab?", True),
        ("¿Dónde está la estación de tren?", True),
        ("图书馆周末开放", True),
        ("What is the role of TNF-α in the liver?", False),
        ("die casting", None),
        ("Los Angeles La Brea tar pits", None),
        ("ERR_CONN_RESET", None),
    ],
)
def test_language_evidence(text, foreign):
    assert is_foreign(text, ("english",)) is foreign


@pytest.mark.parametrize("mode", ["hybrid", "sparse", "dense"])
@pytest.mark.parametrize("unit", ["passage", "document"])
def test_an_explanation_adds_up(notes, mode, unit):
    query, options = "the proxy logs proxy", {"mode": mode, "unit": unit}
    for rank, hit in enumerate(notes.search(query, **options), 1):
        why = notes.explain(query, hit.id, **options)
        assert (why.rank, why.score) == (rank, hit.score)
        assert sum(each.share for each in why.lists) == pytest.approx(hit.score)
        if "sparse" in hit.legs:
            total = sum(term.contribution for term in why.terms) + why.proximity
            assert total == pytest.approx(hit.legs["sparse"].score, rel=1e-5)
            assert [(t.weight, t.tf > 0, t.df) for t in why.terms[1:]] == [
                (2, True, 2),
                (1, True, 2),
            ]


def test_an_explanation_says_why_a_document_is_missing(notes):
    def why(id, **options):
        return notes.explain("proxy", id, **options).summary

    assert "not in the index" in why("nothing")
    assert "filtered out" in why("proxy", filter={"team": "j"})
    assert "sparse: no term matched; dense: below the depth of 1" in why("jam", k=1, depth=1)
    assert "sparse: below the depth" in why("disk", k=1, mode="sparse")
    assert "beyond k=1" in why("jam", k=1)
    assert "\x1b" not in str(notes.explain("proxy", "\x1b[2J"))


def test_settings_are_remembered_and_change_without_reindexing(tmp_path):
    encoder = WordEncoder()
    options = {"language": "german", "k1": 2, "weights": {"sparse": 3}}
    with HybridRetriever(tmp_path, model=encoder, **options) as retriever:
        retriever.add(["Haus Haus am See", "Die Häuser", "Ein Baum"])
        before = retriever.search("Häuser")
    retriever = HybridRetriever(tmp_path, model=encoder)
    assert retriever.search("Häuser") == before
    retriever.configure(k1=0)
    first, second = HybridRetriever(tmp_path).search("Häuser", mode="sparse")
    assert first.score == second.score
    assert len(encoder.documents) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": -1}, "k must"),
        ({"mode": "bm25"}, "mode must"),
        ({"unit": "chunk"}, "unit must"),
        ({"filters": {"a": 1}}, "'filters'; did you mean 'filter'"),
        ({"weights": {"bm25": 1}}, "bm25"),
        ({"weights": [1, 1]}, "weights must"),
        ({"weights": {"sparse": 0, "dense": 0}}, "weight"),
        ({"embedding": [1, 0]}, "2 dimensions"),
        ({"boost": {"dense": 1}}, "name of its own"),
        ({"rankings": {"clicks": "jam"}}, "lists of ids"),
        ({"phrases": "?!"}, "at least one word"),
    ],
)
def test_bad_options_are_named(notes, options, message):
    with pytest.raises(HybridRetrieverError, match=message):
        notes.search("jam", **options)


def test_importing_is_light_and_keyword_search_changes_nothing_for_the_host():
    code = """if True:
        import logging, os, sys
        import hybrid_retriever
        assert not {"numpy", "numba", "faiss"} & sys.modules.keys()
        environment = dict(os.environ)
        retriever = hybrid_retriever.HybridRetriever(model=None)
        retriever.add("pear jam")
        assert retriever.search("jam")
        assert not {"torch", "onnxruntime"} & sys.modules.keys()
        assert not logging.getLogger().handlers and os.environ == environment
    """
    subprocess.run([sys.executable, "-c", code], check=True)
