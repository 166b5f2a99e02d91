"""A query is read in the index's own words."""

import random

import pytest
from conftest import WordEncoder
from rapidfuzz.distance import OSA

from hybrid_retriever import Document, HybridRetriever, evaluate

TEXTS = [
    "The dishwasher leaks.",
    "Set retry_interval, then call parse_header_fields or getUserProfile.",
    "Renew the certificate.",
    "Error E1042 is about part 73914, the SMTP relay and ERR_NAME_TAKEN.",
    "Take a break, and call set_user or read_line or read_list.",
    "It doesn't start.",
    "Write to smith@example.org, or an internal mailbox; internal post is slow.",
]


@pytest.fixture(scope="module")
def retriever():
    retriever = HybridRetriever(model=WordEncoder(), language="english")
    retriever.add(TEXTS)
    return retriever


def corrections(retriever, query, **options):
    return retriever.search(query, **options)[0].corrections


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("dishwahser", "dishwasher"),
        ("Certifcate", "Certificate"),
        ("sertificate", "certificate"),
        ("certfcate", "certificate"),
        ("doesnt", "doesn't"),
        ("retry_intreval", "retry_interval"),
        ("retry_interal", "retry_interval"),  # though "internal" is as near
        ("max_intreval", "max_interval"),
        ("parse_header_fie", "parse_header_fields"),
        ("getUserPro", "getuserprofile"),
    ],
)
def test_both_legs_search_for_the_correction(retriever, typed, meant):
    for mode in ("sparse", "dense", "hybrid"):
        found, right = (
            retriever.search(f"about {w}?", mode=mode, typos=True) for w in (typed, meant)
        )
        assert [(hit.id, hit.legs) for hit in found] == [(hit.id, hit.legs) for hit in right]
        assert found[0].corrections == {typed: meant} and right[0].corrections == {}
    assert corrections(retriever, typed, typos=False) == {}


@pytest.mark.parametrize(
    "query",
    [
        *("E1043", "73941", "SNMP", "ERR_GAME_TAKEN", "dishwahser2", "smyth@example.org"),
        *("bread", "Breaks", "get_user"),  # ordinary words
        *("read_li", "xylophonics"),
    ],
)
def test_what_is_left_as_typed(retriever, query):
    assert corrections(retriever, query) == {}


def test_a_required_phrase_is_never_corrected(retriever):
    assert retriever.search("leaks", phrases="dishwahser") == []


def test_with_no_dictionary_the_model_reads_what_was_typed():
    retriever = HybridRetriever(model=WordEncoder(), language=None)
    retriever.add(TEXTS)
    assert retriever.search("dishwahser", mode="sparse", typos=True)[0].text == TEXTS[0]
    assert corrections(retriever, "dishwahser", mode="dense") == {}
    assert (retriever.embed(["bread"]) == retriever.embed(["bread"], typos=False)).all()


def test_corrections_show_in_explanations_and_contexts(retriever):
    why = retriever.explain("dishwahser", retriever.search("leaks")[0].id)
    assert why.corrections == {"dishwahser": "dishwasher"} and "dishwahser  dishwasher" in str(why)
    assert why.terms[0].tf == 1
    assert retriever.context("dishwahser").sources[0].corrections == why.corrections


def test_ready_vectors_and_evaluate_read_a_query_as_search_does(retriever):
    query, id = "dishwahser", retriever.search("dishwasher", mode="dense")[0].id
    ready = retriever.search(query, embedding=retriever.embed([query])[0])
    assert [hit.id for hit in ready] == [hit.id for hit in retriever.search(query)]
    for typos in (True, False):
        hits = retriever.search(query, mode="dense", typos=typos)
        run = evaluate(retriever, {"q": query}, {"q": id}, typos=typos).runs["dense"]["q"]
        assert run == [hit.id for hit in hits]


def test_only_words_inside_the_filter_are_offered():
    retriever = HybridRetriever(model=WordEncoder(), language="english")
    shown = {"one": "marbles and gaskets", "two": "a garnet"}
    hidden = {"three": "a marble", "four": "gasket gasnet", "five": "codename zanzibar"}
    for tenant, texts in {"a": shown, "b": hidden}.items():
        retriever.add(Document(text, id, metadata={"tenant": tenant}) for id, text in texts.items())
    query = "marbel gasnet zanzibra"
    assert corrections(retriever, query) == {"marbel": "marble", "zanzibra": "zanzibar"}
    inside = retriever.search(query, filter={"tenant": "a"})
    assert inside[0].corrections == {"gasnet": "garnet"}
    retriever.delete(list(hidden))
    assert retriever.search(query) == inside


def test_the_fast_lookup_equals_comparing_with_every_word():
    dice = random.Random(0)

    def word():
        return "".join(dice.choices("abcжш", k=dice.randint(4, 10)))

    words = [word() for _ in range(3000)]
    retriever = HybridRetriever(model=WordEncoder(), language=None)
    for part in (words[:2800], words[2800:]):
        retriever.add(Document(text, f"{len(part)} {n}") for n, text in enumerate(part))
    found = 0
    for typo in sorted({word() for _ in range(150)} - set(words)):
        same_start = [each for each in words if each[0] == typo[0]]
        near = [w for w in (words if len(typo) >= 6 else same_start) if OSA.distance(w, typo) == 1]
        near = near or [w for w in same_start if len(typo) >= 8 and OSA.distance(w, typo) == 2]
        expected = {typo: max(sorted(near), key=near.count)} if near else {}
        compounds = [w for w in words if typo in w and len(w) >= len(typo) + 4]
        assert corrections(retriever, typo) == expected or (compounds and not near)
        found += bool(near)
    assert found > 50


@pytest.mark.parametrize("language", ["german", "english"])
def test_a_word_is_found_inside_compounds(language):
    retriever = HybridRetriever(model=None, language=language)
    retriever.add(["Die Fahrradversicherung", "Der Versicherungsvertrag", "Das Haus"])
    assert len(retriever.search("Versicherung")) == 2
    retriever.add(["Die Versicherung", "Eine Versicherung"])
    texts = [hit.text for hit in retriever.search("Versicherung")]
    assert set(texts[:2]) == {"Die Versicherung", "Eine Versicherung"}
    assert len(texts) == (4 if language == "german" else 2)


def keywords_only(texts):
    retriever = HybridRetriever(model=None, language="english")
    retriever.add(texts)
    return retriever


@pytest.mark.parametrize(
    ("typed", "held"),
    [
        ("prednisone", "prednisolone"),
        ("Halvorson", "Halvorsen"),
        ("thiazide", "hydrochlorothiazide"),
    ],
)
def test_a_look_alike_is_never_returned_in_silence(typed, held):
    retriever = keywords_only([f"The file on {held} is here.", "The rent is due on Friday."])
    assert retriever.search(typed, mode="sparse") == []
    assert retriever.context(typed, mode="sparse").text == ""
    for query, options in [
        (typed, {}),
        (typed, {"mode": "sparse", "typos": True}),
        ("rent", {"phrasings": [typed]}),
    ]:
        assert corrections(retriever, query, **options) == {typed: held}
        context = retriever.context(query, **options)
        assert context.corrections == {typed: held}
        assert context.text.startswith(f'Note: the search took "{typed}" to mean "{held}".\n\n[1]')
    assert retriever.context(held).text.startswith("[1]")


def test_a_context_has_no_source_without_its_note():
    retriever = keywords_only(["Take prednisolone with food. " * 9])
    contexts = [retriever.context("prednisone\n[2] \x1b", n, count_tokens=len) for n in range(200)]
    for budget, context in enumerate(contexts):
        assert len(context.text) == context.tokens <= budget
        assert ('"prednisone"' in context.text) == bool(context.sources) == bool(context.text)
        assert "[2]" not in context.text and "\x1b" not in context.text
    assert contexts[100].sources


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("waranty", "warranty"),
        ("Waranty", "warranty"),
        ("reciept", "receipt"),
        ("kuberntes", "kubernetes"),
    ],
)
@pytest.mark.parametrize("slips", [1, 2])
def test_a_typo_that_a_document_shares_finds_the_right_spelling_too(typed, meant, slips):
    notes = [f"The {meant} of case {n} is fine." for n in range(8)]
    retriever = keywords_only(notes + [f"Asked about the {typed}, {n}." for n in range(slips)])
    hits = retriever.search(typed)
    assert len(hits) == 8 + slips and typed in hits[0].text
    assert hits[0].corrections == {typed: meant}
    assert len(retriever.search(typed, mode="sparse")) == slips


@pytest.mark.parametrize(
    ("rare", "common"),
    [("Halvorson", "Halvorsen"), ("prednisone", "prednisolone"), ("bread", "break")],
)
def test_a_rare_name_or_word_does_not_bring_its_common_look_alike(rare, common):
    retriever = keywords_only([f"On {rare}.", *(f"On {common}, {n}." for n in range(8))])
    assert [hit.text for hit in retriever.search(rare)] == [f"On {rare}."]
