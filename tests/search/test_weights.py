"""Each leg counts for as much as its own list shows that it is sure."""

import numpy as np
import pytest

from hybrid_retriever import HybridRetriever

NOTES = {
    "proxy": "The proxy logs ERR_CONN_RESET when a peer hangs up.",
    "refund": "Customers get their money back within thirty days.",
    "disk": "The disk is full, so the proxy cannot write its logs.",
    "jam": "Pear jam needs sugar and lemon juice.",
}
RUSSIAN = [
    "Библиотека открыта по субботам до шести часов вечера.",
    "Поезд в Казань отправляется с третьего пути.",
    "Для варенья нужны груши, сахар и лимонный сок.",
]


def weights(retriever, query, **options):
    why = retriever.explain(query, retriever.search(query, **options)[0].id, **options)
    return {each.name: each.weight for each in why.lists}


def with_lists(repeats, cosines):
    """The nth document has the word `repeats[n]` times, and the nth from the end `cosines[n]`."""
    retriever = HybridRetriever(model=None)
    retriever.add(
        {"text": "rain " * times + f"day{n} " * 30, "embedding": [cosine, np.sqrt(1 - cosine**2)]}
        for n, (times, cosine) in enumerate(zip(repeats, reversed(cosines), strict=True))
    )
    return retriever


def test_the_list_that_falls_steeply_leads():
    flat, steep = np.linspace(0.8, 0.79, 12), [0.9, *np.linspace(0.7, 0.69, 11)]
    sure_of_words = with_lists([1] + [0] * 11, flat)
    assert weights(sure_of_words, "rain", embedding=[1, 0])["dense"] < 0.1
    sure_of_meaning = with_lists([1] * 12, steep)
    found = weights(sure_of_meaning, "rain", embedding=[1, 0])
    assert found["sparse"] < 0.1 and sum(found.values()) == pytest.approx(2)
    assert weights(sure_of_meaning, "rain", embedding=[1, 0], k=500) == found
    chosen = weights(sure_of_meaning, "rain", embedding=[1, 0], weights={"sparse": 3})
    assert chosen == {"sparse": 3, "dense": 1}


def test_in_a_small_index_the_best_hit_is_compared_with_its_nearest_rival():
    alike = with_lists([1, 1] + [0] * 18, np.linspace(0.8, 0.7, 20))
    assert weights(alike, "rain", embedding=[1, 0])["dense"] > 1


def test_a_model_that_cannot_read_the_text_does_not_outvote_keywords(minilm):
    retriever = HybridRetriever(model=minilm, language="english")
    retriever.add(RUSSIAN)
    assert retriever.info()["weights"]["dense"] < 0.05
    assert retriever.search("груши")[0].text == RUSSIAN[2]
    assert weights(retriever, "груши")["dense"] < 0.05
    assert weights(retriever, "груши", weights={"dense": 2})["dense"] == 2
    retriever.add(NOTES.values())  # in a mixed index, each query's own hits tell
    assert weights(retriever, "груши")["dense"] < 0.1
    assert weights(retriever, "how is the jam made?")["dense"] > 0.1
    assert retriever.search("refund policy")[0].text == NOTES["refund"]


@pytest.mark.parametrize("query", ["part 73914", "73914", "which part is 73914?"])
def test_a_near_miss_code_does_not_outrank_the_exact_one(minilm, query):
    exact = "Outdoor use needs the weatherproof antenna, sold as part 73914 in garden centres."
    retriever = HybridRetriever(model=minilm)
    retriever.add([exact, "Part 73941 is a spare cable.", "Part 79314 is a spare plug."])
    assert retriever.search(query, mode="dense")[0].text != exact
    assert retriever.search(query)[0].text == exact
    assert weights(retriever, "part 55555")["dense"] >= 1


@pytest.mark.parametrize("code", ["E1042", "status=E1042", "(e1042)"])
def test_a_code_wins_among_many_other_words(minilm, code):
    retriever = HybridRetriever(model=minilm)
    retriever.add([*NOTES.values(), "E1042: The printer tray is empty. Load paper."])
    retriever.add("E1402: The app could not log in, as the session expired.")
    hit = retriever.search(f"I get error {code} when I log in to the app, what should I do?")[0]
    assert hit.text.startswith("E1042")


@pytest.mark.parametrize(
    ("query", "meant", "echo"),
    [
        ("salary increase 2nd year", "Pay rises by 4% annually.", "The picnic is on 2nd June."),
        ("upgrading to 3.x", "How to move to the new release.", "The 3.x logo is blue."),
        ("salary increase 2024", "Pay rises by 4% this year.", "The 2024 picnic is in June."),
        ("iPhone is dead", "If your phone will not turn on, charge it.", "iPhone cases are blue."),
        ("loans above 50000 dollars", "Large credit needs approval.", "We had 50000 visitors."),
        ("los angeles las vegas flights", "Planes from LAX to Nevada.", "Los Angeles has tar."),
        ("α β γ decay", "Alpha, beta and gamma radiation.", "Sugar causes tooth decay."),
    ],
)
def test_an_everyday_query_is_taken_for_no_code_or_foreign_language(minilm, query, meant, echo):
    retriever = HybridRetriever(model=minilm)
    retriever.add([*NOTES.values(), meant, echo, f"{echo} It is known.", f"See: {echo}"])
    assert weights(retriever, query)["dense"] > 0.2


def test_a_multilingual_model_keeps_its_weight_and_leads_across_languages():
    model = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    retriever = HybridRetriever(model=model, language="english")
    retriever.add([*RUSSIAN, {"id": "hat", "text": "Die Werkstatt baut eine Bank."}])
    assert retriever.info()["weights"] == {"sparse": 1, "dense": 1}
    assert weights(retriever, "груши и сахар для варенья")["dense"] > 0.2
    across = "is the library near the bank open on Saturday evenings?"
    assert [hit.id for hit in retriever.search(across, mode="sparse")] == ["hat"]
    assert retriever.search(across)[0].text == RUSSIAN[0]


def test_any_model_has_the_documented_coefficients():
    retriever = HybridRetriever(model=None)
    texts = {"rain rain E42": [1, 0.5], "rain sun E42": [1, 0.6], "snow sun E42": [0, 1]}
    retriever.add({"id": text, "text": text, "embedding": v} for text, v in texts.items())
    first, second = retriever.search("rain E42", 2, embedding=[1, 0])
    sparse_fall = 1 - second.legs["sparse"].score / first.legs["sparse"].score
    dense_fall = 1 - (1 - first.legs["dense"].score) / (1 - second.legs["dense"].score)
    why = retriever.explain("rain E42", first.id, embedding=[1, 0])
    terms = {term.term: term.weight * term.idf for term in why.terms}
    codes = terms["e42"] / sum(terms.values())
    expected = (2.5 - 10.5 * sparse_fall + 9.7 * dense_fall) / len(terms) ** 0.5 - 11.1 * codes**2
    assert np.log(why.lists[1].weight / why.lists[0].weight) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("aside", ["who is 70", "who owns it", "a beekeeper"])
def test_one_rare_word_does_not_silence_the_dense_leg(aside):
    retriever = HybridRetriever(model=None)
    angles = np.linspace(0.6, 0.7, 150)
    retriever.add(
        {"id": f"{n:03}", "text": "account " * (n > 60) + "terms", "embedding": [1, angle]}
        for n, angle in enumerate(angles)
    )
    retriever.add({"id": "echo", "text": f"Room {aside}, 7042.", "embedding": [0, 1]})
    query = f"an account for my mom, {aside}"
    assert weights(retriever, query, embedding=[1, 0]) == {"sparse": 1, "dense": 1}
    found = [hit.id for hit in retriever.search(query, 25, embedding=[1, 0])]
    assert "echo" in found[:10] and "009" in found
    assert weights(retriever, "account 7042", embedding=[1, 0])["sparse"] > 1.7
