import json

import numpy as np
import pytest
from conftest import WordEncoder, shared
from hypothesis import given
from hypothesis import strategies as st

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.cli import run
from hybrid_retriever.errors import InputError
from hybrid_retriever.evaluation import Quote, evaluate, read_beir, read_labels, tune
from hybrid_retriever.evaluation.labels import LabelledQueries
from hybrid_retriever.evaluation.metrics import AnswerScorer, PassageSpan
from hybrid_retriever.evaluation.tuning import GridSearch

KETTLE = "Descale the kettle with vinegar\nevery month."
FUSE = "A blown fuse is behind the left panel."
MANUAL = f"{KETTLE}\n\n" + "".join(f"Step {n} needs no tools at all.\n\n" for n in range(9)) + FUSE


def manual(path=None, size=16):
    retriever = HybridRetriever(path, model=None, passage_tokens=size)
    retriever.add([Document(MANUAL, "manual"), Document("Vinegar every month.", "other")])
    return retriever


spans = st.tuples(st.integers(0, 20), st.integers(1, 12)).map(lambda s: (s[0], s[0] + s[1]))


@given(
    st.text("ab \n\xa0😀", min_size=32, max_size=32),
    st.lists(spans, min_size=1, max_size=3),
    st.lists(st.tuples(st.sampled_from("xy"), spans), max_size=5),
)
def test_scores_equal_a_count_of_characters(text, answers, hits):
    quotes = [Quote(start=start, end=end) for start, end in answers]
    scorer = AnswerScorer({"q": {"x": quotes}}, lambda id: Document(text))
    scores = scorer.score([[PassageSpan(id, *span) for id, span in hits]])
    reciprocals = [
        max([0, *(1 / n for n, (id, s) in enumerate(hits, 1) if id == "x" and at in range(*s))])
        for span in answers
        for at in range(*span)
        if not text[at].isspace()
    ]
    expected = (
        [np.mean(reciprocals), np.mean(np.sign(reciprocals))] if reciprocals else [np.nan] * 2
    )
    found = [scores["answer_mrr"][0], scores["answer_recall"][0]]
    assert found == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("quote", "recalls"),
    [
        (Quote("art"), [0, 1, 1]),  # not the one in "party"
        (Quote("rty"), [1, 0, 0]),
        (Quote(" of\n art "), [0, 1, 1]),
        (Quote("art", start=22, end=25), [0, 0, 1]),
        (Quote("art", start=0, end=3), [0, 1, 1]),  # the document has moved under its offsets
        (Quote("art", start=90, end=93), [0, 1, 1]),
        (Quote("東京タワー"), [0, 0, 1]),
    ],
)
def test_a_quote_counts_wherever_its_words_are(quote, recalls):
    text = "A party. Of of art.of art 東京\nタワー"
    scorer = AnswerScorer({"q": {"x": [quote]}}, lambda id: Document(text))
    thirds = [PassageSpan("x", *span) for span in [(0, 8), (9, 19), (19, 40)]]
    assert [scorer.score([[each]])["answer_recall"][0] for each in thirds] == recalls


@pytest.mark.parametrize("size", [16, 24])
def test_finding_the_document_is_not_finding_the_answer(size):
    queries = {"found": "descale", "lost": "kettle", "plain": "fuse"}
    qrels = {
        "found": {"manual": Quote(" ".join(KETTLE.split()))},
        "lost": {"manual": Quote(start=MANUAL.index(FUSE), end=len(MANUAL))},
        "plain": ["manual"],
    }
    result = evaluate(manual(size=size), queries, qrels, k=1)
    scores = result.scores["sparse"]
    assert scores["ndcg"].tolist() == [1, 1, 1]
    for metric in ("answer_recall", "answer_mrr", "answer_in_context"):
        assert scores[metric].tolist() == pytest.approx([1, 0, np.nan], nan_ok=True)
        assert result.means["sparse"][metric] == 0.5
    assert [loss.id for loss in result.losses()] == ["lost"]
    assert "with an answer: 2" in str(result)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["answered"] == 2

    whole = evaluate(manual(size=size), queries, qrels, k=1, parent=True)
    assert whole.compare(result, "answer_in_context") == (0.5, 1, 1, 0, 1)
    tight = evaluate(manual(size=size), queries, qrels, max_tokens=5, count_tokens=word_count)
    assert 0 < tight.means["sparse"]["answer_in_context"] < 0.5


def word_count(text):
    return len(text.split())


def test_an_answer_that_is_not_there_is_reported_and_one_without_its_document_is_a_miss():
    qrels = [
        {"manual": Quote(FUSE)},
        {"manual": Quote("Look behind the panel")},
        {"manual": Quote(start=5, end=9000)},
        {"gone": Quote(FUSE)},
    ]
    result = evaluate(manual(), ["fuse"] * 4, qrels)
    recalls = result.scores["sparse"]["answer_recall"].tolist()
    assert recalls == pytest.approx([1, np.nan, np.nan, 0], nan_ok=True)
    assert result.misquotes == [("2", "manual", "Look behind the panel"), ("3", "manual", "5:9000")]
    assert "2, such as 'Look behind the panel' in 'manual'" in str(result)
    with pytest.raises(InputError, match="needs labels with an answer"):
        tune(manual(), ["fuse"], qrels[1:2], metric="answer_mrr")


@pytest.mark.parametrize(
    ("label", "message"),
    [
        (lambda: {"manual": FUSE}, r"write Quote\(text\)"),
        (lambda: {"manual": (3, 9)}, r"write Quote\(text\)"),
        (lambda: Quote(FUSE), "under the id"),
        (lambda: Quote(start=3), "both start and end"),
        (lambda: Quote(start=3, end=3), "end must be"),
        (lambda: Quote(None), "must be a string"),
    ],
)
def test_a_bad_label_is_named(label, message):
    with pytest.raises(InputError, match=message):
        evaluate(manual(), ["fuse"], [label()])


def test_a_file_gives_answers_by_text_or_offsets(tmp_path, capsys):
    path = tmp_path / "labels.csv"
    rows = f'a,manual,2,"{KETTLE}",,\na,manual,2,,3,9.0\na,other,0,Vinegar,,\nfuse,manual,1,,,\n'
    path.write_text("question,document_id,grade,answer,start,end\n" + rows)
    assert read_labels(path).qrels == {
        "a": {"manual": [Quote(KETTLE, grade=2), Quote(start=3, end=9, grade=2)], "other": 0},
        "fuse": {"manual": 1},
    }
    path.write_text(f"question,document_id,answer\nfuse,manual,{FUSE}\n")
    manual(tmp_path / "kb").close()
    assert run(["eval", str(path), "-i", str(tmp_path / "kb"), "--max-tokens", "6", "--json"]) == 0
    means = json.loads(capsys.readouterr().out)["means"]["sparse"]
    assert means["answer_in_context"] < means["answer_recall"] == 1

    path.write_text("question,document_id,start,end\nfuse,manual,9,3\n")
    with pytest.raises(InputError, match=r"line 2: .*end must be"):
        read_labels(path)


def test_tune_finds_a_gain_that_only_passages_show():
    """Each answer is long, and a stub in the same document outranks it unless b is low."""
    answers = [f"{n} x {n} " + "filler " * 40 for n in range(100, 132)]
    retriever = HybridRetriever(model=None, passage_tokens=120)
    retriever.add(Document(f"{a[:3]}\f{a}", a[:3]) for a in answers)
    labels = [a[:3] for a in answers], [{a[:3]: Quote(a)} for a in answers]
    assert not tune(retriever, *labels, metric="ndcg").improved
    result = tune(retriever, [*labels[0], "x"], [*labels[1], "100"])
    assert (result.measure, result.queries, result.improved) == ("answer MRR@10", 32, True)
    assert (result.before, result.held_out.gain) == (0.5, 0.5)


def test_each_fusion_of_passages_scores_as_a_real_search_does():
    random = np.random.default_rng(0)
    texts = [" ".join(f"w{n}" for n in random.integers(30, size=40)) for _ in range(6)]
    retriever = HybridRetriever(model=WordEncoder(), passage_tokens=20, depth=8)
    retriever.add(Document(text, str(n)) for n, text in enumerate(texts))
    qrels = [{n: Quote(text[30:70])} for n, text in enumerate(texts)]
    labelled = LabelledQueries(retriever, [text[40:52] for text in texts], qrels, 6)
    labelled.embed(None)
    trials = GridSearch(labelled, "answer_mrr", None)
    fusions = trials.fusions(trials.current)
    assert len({scores.tobytes() for scores in fusions.values()}) > 5
    for setting, scores in fusions.items():
        assert scores == pytest.approx(trials.scores(setting, "hybrid")), setting


def test_real_answers_are_found_by_their_text_as_by_their_offsets():
    folder = shared("data/chunking-eval")
    documents = {each.id: each for each in read_beir(folder).documents}
    for line in (folder / "queries.jsonl").read_bytes().splitlines()[::12]:
        span = json.loads(line)["metadata"]["spans"][0]
        quote = Quote(span["text"].replace(" ", "\n "))
        scorer = AnswerScorer({"q": {span["doc"]: [quote]}}, documents.get)
        place = PassageSpan(span["doc"], span["start"], span["end"])
        assert scorer.score([[place]])["answer_recall"] == 1
