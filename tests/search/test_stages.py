import numpy as np
import pytest
from conftest import WordEncoder

from hybrid_retriever import Document, HybridRetriever, reciprocal_rank_fusion
from hybrid_retriever.errors import InputError, ModelError
from hybrid_retriever.models.rerank import DEFAULT_RERANKER, CrossEncoderReranker
from hybrid_retriever.search.pipeline import diversify

NOTES = {
    "population": "Berlin has about 3.7 million inhabitants, more than any other German city.",
    "question": "How many people live in Berlin, tourists often ask, and guides rarely know.",
    "museums": "Berlin is known for its museums, and many people visit them.",
    "bread": "Rye bread needs a sourdough starter and a long, cool rise.",
    "bicycle": "Oil the chain of a bicycle every few hundred kilometres.",
}
QUESTION = "how many people live in Berlin"
NONSENSE = "zxqv blorf in the snarf"


def ids(hits):
    return [hit.id for hit in hits]


@pytest.fixture(scope="module")
def notes(minilm):
    retriever = HybridRetriever(model=minilm)
    retriever.add(Document(text, id=id) for id, text in NOTES.items())
    return retriever


@pytest.fixture(scope="module")
def library():
    """A long document that says "rain" best in every passage, and short ones that say it once."""
    retriever = HybridRetriever(model=WordEncoder(), passage_tokens=8)
    retriever.add(Document("\n\n".join(f"rain rain rain {n}" for n in range(300)), id="long"))
    retriever.add(Document(f"rain a{n} b{n} c{n}", id=f"short{n}") for n in range(5))
    return retriever


def test_the_compiled_reranker_gives_the_models_own_scores():
    from sentence_transformers import CrossEncoder

    texts = [*NOTES.values(), "", "图书馆 🙂", NOTES["museums"] * 60]
    original, compiled = CrossEncoder(DEFAULT_RERANKER), CrossEncoderReranker(DEFAULT_RERANKER)
    assert compiled.runtime.startswith("ONNX Runtime") or original.device.type != "cpu"
    for query in (QUESTION, "what does rye bread need?"):
        expected = original.predict([(query, text) for text in texts], activation_fn=lambda x: x)
        scores = compiled(query, texts)
        assert np.ptp(expected) > 15
        assert scores == pytest.approx(expected, abs=0.5)
        assert scores[0] == pytest.approx(compiled(query, texts[:1])[0], abs=1e-4)


def test_reranking_puts_the_answer_above_an_echo_of_the_question(notes):
    assert notes.search(QUESTION, mode="sparse")[0].id == "question"
    [hit] = notes.search(QUESTION, k=1, mode="sparse", rerank=True)
    assert (hit.id, hit.legs["rerank"].rank) == ("population", 1)
    assert hit.legs["sparse"].rank > 1 and hit.legs["rerank"].score > 1
    why = notes.explain(QUESTION, hit.id, mode="sparse", rerank=True)
    assert [each.name for each in why.lists] == ["sparse", "rerank"]
    assert sum(each.share for each in why.lists) == pytest.approx(hit.score)


@pytest.mark.parametrize(
    "floor", [{"min_similarity": 0.3}, {"rerank": True, "min_rerank_score": 0}]
)
@pytest.mark.parametrize("mode", ["hybrid", "sparse", "dense"])
def test_a_floor_lets_nonsense_return_nothing(notes, floor, mode):
    nonsense = f"{NONSENSE} long"  # one word matches, so each leg has a hit
    assert notes.search(nonsense, mode=mode)
    assert notes.search(nonsense, mode=mode, **floor) == []
    assert notes.context(nonsense, mode=mode, **floor).text == ""
    assert ids(notes.search("oiling a bicycle chain", mode=mode, **floor)) == ["bicycle"]


def test_the_cosine_floor_is_exact_and_does_not_starve():
    angles = np.linspace(0, np.pi / 2, 50)
    retriever = HybridRetriever(model=None)
    retriever.add(  # the better the keyword match, the further the vector
        Document("rain " * (n + 1), id=str(n), embedding=[np.cos(angle), np.sin(angle)])
        for n, angle in enumerate(angles)
    )
    near = [str(n) for n in np.flatnonzero(np.cos(angles) >= 0.9)]
    options = {"embedding": [1, 0], "min_similarity": 0.9}
    assert set(ids(retriever.search("rain", k=50, **options))) == set(near)
    assert ids(retriever.search("rain", k=3, mode="sparse", **options)) == near[:-4:-1]


def test_a_function_reranks_a_shortlist_with_titles():
    retriever = HybridRetriever(model=None)
    retriever.add(Document("rain " * (20 - n), id=str(n), title=f"No. {n}") for n in range(20))

    def by_title(query, texts):
        return (int(text.split()[1]) for text in texts)

    lists = [ids(retriever.search("rain", 20)), [str(n) for n in range(19, -1, -1)]]
    hits = retriever.search("rain", 20, rerank=by_title, weights={"rerank": 1.5})
    assert [(hit.id, hit.score) for hit in hits] == reciprocal_rank_fusion(lists, 7, [1, 1.5])
    assert [hit.legs["rerank"].score for hit in hits] == [int(hit.id) for hit in hits]
    alone = {"rerank": by_title, "weights": {"rerank": 1000}}
    assert ids(retriever.search("rain", 20, min_rerank_score=17, **alone)) == ["19", "18", "17"]
    assert ids(retriever.search_many(["rain"], k=2, **alone)[0]) == ["15", "14"]  # of 16
    floor_only = {"rerank": by_title, "weights": {"rerank": 0}, "min_rerank_score": 17}
    assert ids(retriever.search("rain", 20, **floor_only)) == ["17", "18", "19"]


@pytest.mark.parametrize("scores", [None, 1, [1], [1, np.nan], ["a", "b"], [[1, 2], [3, 4]]])
def test_bad_scores_are_refused(library, scores):
    with pytest.raises(ModelError, match="one finite score"):
        library.search("a0 a1", mode="sparse", rerank=lambda *_: scores)


@pytest.mark.parametrize(
    "options",
    [
        {"rerank": 7},
        {"min_rerank_score": 0},
        {"min_similarity": 2},
        {"diversity": -0.1},
        {"max_per_document": 0},
    ],
)
def test_bad_options_are_named(library, options):
    with pytest.raises(InputError, match=next(iter(options))):
        library.search("rain", **options)


@pytest.mark.parametrize("options", [{"diversity": 0.5}, {"min_similarity": 0.5}])
def test_stages_that_need_vectors_say_so(options):
    retriever = HybridRetriever(model=None)
    retriever.add("rain")
    with pytest.raises(InputError, match=r"vectors|no model"):
        retriever.search("rain", **options)


@pytest.mark.parametrize("mode", ["hybrid", "sparse", "dense"])
def test_a_cap_keeps_one_document_from_crowding_out_the_rest(library, mode):
    assert set(ids(library.search("rain", k=7, mode=mode))) == {"long"}
    capped = ids(library.search("rain", k=7, mode=mode, max_per_document=2))
    assert sorted(capped) == ["long", "long", *(f"short{n}" for n in range(5))]


def test_diversity_passes_over_near_copies(minilm):
    retriever = HybridRetriever(model=minilm)
    copies = [f"The jaguar is a big cat of South America{end}" for end in (".", "!", ", too.")]
    retriever.add(Document(text, id=f"cat{n}") for n, text in enumerate(copies))
    retriever.add(Document("Jaguar makes luxury cars in England.", id="car"))
    retriever.add(Document(text, id=id) for id, text in NOTES.items())
    plain = ids(retriever.search("jaguar animal", k=2))
    assert "car" not in plain
    assert ids(retriever.search("jaguar animal", k=2, diversity=0.5)) == [plain[0], "car"]


def test_diversify_is_mmr():
    vectors = np.random.default_rng(0).standard_normal((30, 8)) + 1
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    halfway = (1 + min(vectors @ vectors[0])) / 2

    def value(row):
        cosine = max(halfway, *(vectors[row] @ vectors[other] for other in picked))
        return 0.6 * (1 - row / 29) - 0.4 * (cosine - halfway) / (1 - halfway)

    picked = [0]
    while len(picked) < 10:
        picked.append(max(set(range(30)) - set(picked), key=value))
    assert diversify(vectors, 0.4, 10) == picked != list(range(10))
    assert diversify(vectors, 0, 99) == list(range(30))
    assert diversify(np.zeros((3, 8)), 1, 3) == diversify(np.ones((3, 1)), 0.5, 3) == [0, 1, 2]


def test_a_reranker_reads_each_part_of_a_table_under_its_header():
    rows = "".join(f"| Depot{n} | {n} |\n" for n in range(60))
    retriever = HybridRetriever(model=None, passage_tokens=40)
    retriever.add([f"| Site | Pallets |\n| --- | --- |\n{rows}"])

    def names_columns(query, texts):
        return [text.count("Pallets") for text in texts]

    [hit] = retriever.search("Depot50", k=1, rerank=names_columns)
    assert "Pallets" not in hit.text and hit.legs["rerank"].score == 1


@pytest.mark.parametrize("mode", ["sparse", "dense"])
@pytest.mark.parametrize("most", [1, 3])
def test_a_cap_equals_thinning_the_whole_ranking(mode, most):
    dice, words = np.random.default_rng(0), [f"w{n}" for n in range(12)]
    retriever = HybridRetriever(model=WordEncoder(), passage_tokens=8)
    for n in range(12):  # the earlier the document, the better all its passages
        lines = (" ".join(dice.choice(words[: n + 2], 3)) for _ in range(70))
        retriever.add(Document("\f".join(lines), f"d{n}"))
    seen, expected = [], []
    for hit in retriever.search("w0 w1", 1000, mode=mode):
        seen.append(hit.id)
        if seen.count(hit.id) <= most:
            expected.append((hit.id, hit.start, hit.score))
    for k in (5, 30):
        hits = retriever.search("w0 w1", k, mode=mode, max_per_document=most)
        assert [(hit.id, hit.start, hit.score) for hit in hits] == expected[:k]
