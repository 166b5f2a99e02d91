"""Among documents that look alike, the one that the question names comes first."""

import random

import numpy as np
import pytest
from conftest import WordEncoder

from hybrid_retriever import HybridRetriever
from hybrid_retriever.errors import InputError
from hybrid_retriever.sparse.postings import BLOCK_ROWS, Chunks, Postings
from hybrid_retriever.sparse.query import parse_query
from hybrid_retriever.sparse.scoring import LivePostings
from hybrid_retriever.sparse.whole_documents import (
    LiveDocuments,
    document_arrays,
    name_of,
    similarities,
)
from hybrid_retriever.sync import sync
from hybrid_retriever.text.analyzers import make_analyzer

WITHOUT = {"weights": {"document": 0}}
TOPICS = ["revenue", "staff", "debt", "leases", "taxes", "pensions", "lawsuits", "inventory"]
FIRMS = ["Acme", "Borealis", "Cobalt", "Dunmore", "Everly", "Fjord"]


def filler(dice, words=12, prefix="w", vocabulary=40):
    return " ".join(
        f"{prefix}{'abcdefghij'[n % 10]}{'klmnopqrst'[n // 10]}"
        for n in dice.choices(range(vocabulary), k=words)
    )


def report(firm, year, sections=16, **fields):
    """All reports have the same sections, and each cites another firm in one of them."""
    dice = random.Random(f"{firm} {year}")
    other = dice.choice(FIRMS)
    parts = [
        f"## Part\n\nOur {TOPICS[n % 8]} changed{f' like {other}' * (n < 8)}. {filler(dice)}"
        for n in range(sections)
    ]
    return {"id": f"{firm}-{year}.txt", "text": "\n\n".join(parts), **fields}


def reports():
    return [report(f, year, metadata={"year": year}) for f in FIRMS for year in (2021, 2022, 2023)]


def indexed(documents, **options):
    retriever = HybridRetriever(model=WordEncoder(), passage_tokens=48, **options)
    retriever.add(documents)
    return retriever


def summary(hits):
    return [
        (hit.id, hit.start, round(hit.score, 6), {n: leg.rank for n, leg in hit.legs.items()})
        for hit in hits
    ]


@pytest.fixture(scope="module")
def filings():
    return indexed(reports())


@pytest.mark.parametrize("options", [{}, {"depth": 3}, {"unit": "document"}, {"k": 1}])
def test_the_named_report_has_the_first_hit(filings, options):
    question = "what was the debt of Cobalt in 2022?"
    assert filings.search(question, **options, **WITHOUT)[0].id != "Cobalt-2022.txt"
    hit = filings.search(question, **options)[0]
    assert hit.id == "Cobalt-2022.txt" and "debt" in hit.text
    assert hit.legs["document"].rank == 1


def test_a_passage_enters_that_no_leg_had(filings):
    question, options = "Cobalt 2022 debt", {"depth": 5, "k": 5}
    found = [filings.search(question, mode=mode, **options) for mode in ("sparse", "dense")]
    assert "Cobalt-2022.txt" not in {hit.id for hits in found for hit in hits}
    hit = filings.search(question, **options)[0]
    assert hit.id == "Cobalt-2022.txt" and "debt" in hit.text and hit.legs["sparse"].rank > 5


def test_a_document_that_others_cite_enters_though_it_is_like_none():
    dice = random.Random(0)
    text = "\n\n".join(f"{filler(dice, 20)} {'warranty' * (n == 5)}" for n in range(8))
    notes = [f"The zephyr handbook has the warranty, says note {n}." for n in range(150)]
    retriever = indexed([*notes, {"id": "zephyr handbook", "text": text}])
    question = "warranty in the zephyr handbook"
    assert "zephyr handbook" not in {
        hit.id for hit in retriever.search(question, 100, mode="sparse")
    }
    assert any(
        h.id == "zephyr handbook" and "warranty" in h.text for h in retriever.search(question)
    )


@pytest.mark.parametrize(
    ("question", "sides"),
    [
        ("Acme vs Fjord in 2021: who has more debt?", ["Acme-2021", "Fjord-2021"]),
        ("the debt of Everly in 2021 and 2023", ["Everly-2021", "Everly-2023"]),
        ("2022 debt at Acme, Cobalt or Everly", ["Acme-2022", "Cobalt-2022", "Everly-2022"]),
    ],
)
def test_each_side_of_a_comparison_gets_its_passage(filings, question, sides):
    hits = filings.search(question, 4 * len(sides))
    assert {f"{side}.txt" for side in sides} <= {hit.id for hit in hits if "debt" in hit.text}


def test_short_pages_are_compared_by_their_titles(minilm):
    pages = {
        "Gold Card: annual fee": "The fee is $95 a year.",
        "Gold Card: fee waiver": "The higher your balance, the lower the fee of the gold card.",
        "Gold Card: late fee": "A late fee on the gold card is higher the second time.",
        "Business Gold Card": "This gold card has a higher fee than other gold cards.",
        "Platinum Card: annual fee": "Members pay $450 every twelve months.",
        "Platinum Savings": "Earns 4% interest.",
        "Silver Card: annual fee": "There is no fee.",
    }
    retriever = HybridRetriever(model=minilm)
    retriever.add({"id": title, "title": title, "text": text} for title, text in pages.items())
    question = "gold vs platinum card: which has the higher fee?"
    before, after = ([h.id for h in retriever.search(question, 2, **o)] for o in (WITHOUT, {}))
    assert "Platinum Card: annual fee" not in before
    assert "Platinum Card: annual fee" in after and any("Gold" in id for id in after)


def test_a_version_names_its_whole_folder(tmp_path):
    for version in ("1.1", "2.0", "2.2"):
        (folder := tmp_path / f"tool-{version}").mkdir()
        for page in ("setup", "usage"):
            dice = random.Random(page)
            parts = [f"{filler(dice, 20, page[0])} {'proxy' * (n == 2)}" for n in range(6)]
            (folder / f"{page}.txt").write_text("\n\n".join(parts))
    retriever = indexed([])
    sync(retriever, tmp_path)
    hits = retriever.search("proxy in 2.0", 60)
    assert {(h.id.split("/")[-2], h.legs["document"].rank) for h in hits} == {
        ("tool-2.0", 1),
        ("tool-1.1", 2),
        ("tool-2.2", 2),
    }
    assert all("tool-2.0" in hit.id for hit in [hit for hit in hits if "proxy" in hit.text][:2])


def test_files_that_go_by_numbers_are_named_by_their_opening():
    contracts = [report("x", n, id=str(n)) for n in range(6)]
    for contract, party in zip(
        contracts, ["Quill", "Rowan", "Sable", "Tarn", "Umber", "Vale"], strict=True
    ):
        contract["text"] = f"An agreement with {party}.\n\n{contract['text']}"
    hits = indexed(contracts).search("the pensions of Tarn", 3)
    assert {hit.id for hit in hits} == {"3"} and any("pensions" in hit.text for hit in hits)


def test_a_name_is_spelled_out_from_the_opening():
    assert name_of("COCACOLA_17.pdf", "", "The Coca-Cola Company").split()[1:] == ["coca", "cola"]
    assert name_of("COCACOLA_17.pdf", "", "Decoca colada").split() == ["COCACOLA_17.pdf"]
    assert name_of("a/b.csv#12", "T", "").split() == ["T", "a/b.csv"]
    assert name_of("3f2a9c1e" * 4, "T", "").split() == name_of("12", "T", "").split() == ["T"]


def test_the_last_turn_names_the_document_or_else_the_history(filings):
    history = ["what was the debt of Cobalt in 2022?"]
    assert filings.search("and the taxes?", history=history)[0].id == "Cobalt-2022.txt"
    assert {hit.id[:5] for hit in filings.search("and of Fjord?", 4, history=history)} == {"Fjord"}
    assert filings.search("their taxes", phrasings="Acme 2023 taxes")[0].id == "Acme-2023.txt"


@pytest.mark.parametrize("question", ["what was the debt?", "", "the of", "txt debt", "a vs b"])
def test_a_question_that_names_nothing_gets_no_list(filings, question):
    assert summary(filings.search(question)) == summary(filings.search(question, **WITHOUT))


def test_a_subject_in_a_title_names_nothing_among_unlike_documents():
    dice = random.Random(0)
    pages = [
        {
            "title": title,
            "text": "\n\n".join(f"{filler(dice, 20, title[0])} debt" for _ in range(6)),
        }
        for title in ("debt", "staff", "taxes")
    ]
    assert all("document" not in hit.legs for hit in indexed(pages).search("debt"))


def test_its_weight_is_shown_and_can_be_set(filings):
    question, id = "the debt of Cobalt in 2022", "Cobalt-2022.txt"
    why = filings.explain(question, id)
    assert (why.lists[-1].name, why.lists[-1].rank) == ("document", 1)
    assert sum(each.share for each in why.lists) == pytest.approx(why.score)
    assert filings.explain(question, "Cobalt-2021.txt").lists[-1].rank > 1
    chosen = filings.explain(question, id, weights={"document": 0.5}).lists
    assert [each.weight for each in chosen] == [why.lists[0].weight, why.lists[1].weight, 0.5]
    assert "document" not in filings.search(question, mode="sparse")[0].legs
    assert "document" not in indexed(reports(), **WITHOUT).search(question)[0].legs
    with pytest.raises(InputError, match="a name of its own"):
        filings.search(question, rankings={"document": []})


def test_deep_lists_compare_their_first_documents_alone():
    retriever = indexed(report("Acme", year, 4) for year in range(1700, 2000))
    hits = retriever.search("debt in 1850", 2000)
    assert len({hit.id for hit in hits}) == 300
    assert {hit.id for hit in hits if hit.legs["document"].rank == 1} == {"Acme-1850.txt"}


def test_other_options_still_hold(filings):
    question = "the debt of Cobalt in 2022"
    assert all("taxes" in hit.text for hit in filings.search(question, phrases="taxes"))
    capped = [hit.id for hit in filings.search(question, max_per_document=2)]
    assert capped[0] == "Cobalt-2022.txt" and capped.count(capped[0]) == 2
    assert "dense" not in filings.search(question, weights={"dense": 0})[0].legs
    assert filings.search(question, weights={"sparse": 0})[0].id == "Cobalt-2022.txt"
    pinned = {"rankings": {"pins": ["Acme-2021.txt"]}, "weights": {"pins": 20}}
    assert filings.search(question, **pinned)[0].id == "Acme-2021.txt"
    waiting = indexed([])
    waiting.add(reports(), wait=False)
    assert waiting.search(question)[0].id == "Cobalt-2022.txt"


QUESTIONS = ["debt of Cobalt in 2022", "Acme vs Fjord taxes 2023", "staff in 2023", "Everly leases"]


@pytest.mark.parametrize("seed", range(3))
def test_any_history_and_any_filter_equal_a_fresh_build(seed):
    dice, live = random.Random(seed), {}
    retriever = indexed([])
    for _ in range(40):
        year = dice.choice([2021, 2022, 2023])
        metadata = {"tenant": dice.choice("aab")}
        document = report(dice.choice(FIRMS), year, dice.choice([1, 9, 16, 16]), metadata=metadata)
        retriever.add(document)
        live[document["id"]] = document
        if dice.random() < 0.2:
            retriever.delete(live.pop(dice.choice(sorted(live)))["id"])
    own = indexed(each for each in live.values() if each["metadata"]["tenant"] == "a")
    fresh = indexed(live.values())
    assert any("document" in own.search(question)[0].legs for question in QUESTIONS)
    for question in QUESTIONS:
        assert summary(retriever.search(question, 40)) == summary(fresh.search(question, 40))
        scoped, alone = (
            retriever.scoped({"tenant": "a"}).search(question, 40),
            own.search(question, 40),
        )
        assert summary(scoped) == summary(alone)
        assert [hit.legs.get("document") for hit in scoped] == [
            h.legs.get("document") for h in alone
        ]


def test_the_counts_equal_those_of_the_texts():
    documents = [report(firm, 2020 + n % 2, 3 + 4 * n) for n, firm in enumerate(FIRMS)]
    retriever = indexed(documents[:4])
    retriever.add(documents[4:])
    retriever.delete(documents.pop(1)["id"])
    view = retriever.local.read(None, (), lambda view: view)
    query = parse_query(view.analyzer, "acme cobalt 2020 debt inventory wak absent")

    def terms(text):
        return set(parse_query(view.analyzer, text).labels)

    passages = {
        each["id"]: [
            terms(" ".join(hit.headings) + " " + hit.text)
            for hit in view.read(view.passages_of([each["id"]]))
        ]
        for each in documents
    }
    expected = {
        id: [
            [sum(label in each for each in part) for label in query.labels]
            for part in ([terms(id)], own[:2], own)
        ]
        for id, own in passages.items()
    }
    documents = view.passages_of(list(passages)).documents
    parts = view.profiles(query.terms, query.counts, documents, 2, True)
    addresses, ids, *_, in_name = map(np.concatenate, zip(*parts, strict=True))
    counts, counted = view.document_counts(query.terms, addresses)
    rows = zip(ids, in_name.tolist(), counts.tolist(), strict=True)
    found = {id.decode(): [name, *text] for id, name, text in rows}
    assert found == expected
    frequencies = (np.array(list(expected.values())) > 0).sum(axis=0)[[0, 2]]
    assert counted.tolist() == frequencies.tolist()


@pytest.mark.parametrize("shared", [0, 100, 250, 400])
def test_the_sketches_estimate_the_share_of_common_terms(shared):
    texts = {
        id: " ".join(str(first + n) for n in range(400))
        for id, first in (("a", 1000), ("b", 1400 - shared))
    }
    view = indexed({"id": id, "text": text} for id, text in texts.items()).local.read(
        None, (), lambda v: v
    )
    documents = view.passages_of(["a", "b"]).documents
    [profiles] = view.profiles(np.zeros(1, np.uint64), np.ones(1), documents, 1, False)
    assert similarities(profiles.sketches, 0)[0, 1] == pytest.approx(
        shared / (800 - shared), abs=0.1
    )


def test_a_document_may_span_two_blocks_of_postings():
    analyzer, sizes = make_analyzer("plain", None), np.array([BLOCK_ROWS - 3, 7, 2])
    texts = ["a"] * (BLOCK_ROWS - 3) + ["a b"] * 7 + ["c", "b"]
    postings = Postings.build(Chunks.of(analyzer, (("", text) for text in texts)).tokens(analyzer))
    arrays = document_arrays(analyzer, ["", "c", ""], postings, sizes)
    arrays |= {"first_rows": np.cumsum([0, *sizes]), "owners": np.arange(3).repeat(sizes)}
    arrays["ids"] = np.array([b"x", b"y", b"z"])
    documents = LiveDocuments(arrays.get, LivePostings(postings.packed()), np.ones(3, np.bool_))
    terms, frequencies = parse_query(analyzer, "a b c").terms, np.zeros((2, 3))
    counts = documents.counts(terms, np.array([1, 2]), frequencies)
    assert frequencies.tolist() == [[0, 0, 1], [2, 2, 1]]
    assert documents.profiles(terms, np.array([1, 2]), 0).in_name.tolist() == [[0, 0, 1], [0, 0, 0]]
    assert counts.tolist() == [
        [[2, 2, 0], [7, 7, 0]],
        [[0, 1, 1], [0, 1, 1]],
    ]
