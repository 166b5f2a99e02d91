import json

import numpy as np
import pytest
from conftest import MINILM, WordEncoder

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.cli import run
from hybrid_retriever.errors import InputError, ModelError
from hybrid_retriever.evaluation import Quote, compare_models, evaluate

QUERIES = [f"ask{n}" for n in range(12)]
QRELS = [f"d{n}" for n in range(12)]


class Knowing(WordEncoder):
    """It knows that ask7 means topic7."""

    def _word(self, word):
        return super()._word(word.replace("ask", "topic"))


def build(path=None, model=None, **options):
    retriever = HybridRetriever(path, model=model or WordEncoder(), **options)
    retriever.add(Document(f"topic{n}", f"d{n}", metadata={"n": n}) for n in range(60))
    return retriever


def test_the_better_model_wins_and_scores_as_it_does_after_the_switch(tmp_path):
    retriever, shares = build(tmp_path, analyzer=str.split, rrf_k=2), []
    info, models = retriever.info(), [WordEncoder("other"), Knowing("knowing"), None]
    result = compare_models(retriever, QUERIES, QRELS, models, progress=shares.append)
    assert retriever.info() == info
    assert sum(shares) == pytest.approx(1)
    assert [each.model for each in result.entrants] == ["words", "other", "knowing", "none"]
    assert json.loads(json.dumps(result.to_dict()))["best"] == "knowing"
    assert "reindex(model='knowing')" in str(result)
    assert "all 60 documents" in str(result)

    before = evaluate(retriever, QUERIES, QRELS)
    retriever.reindex(model=models[1])
    after = evaluate(retriever, QUERIES, QRELS)
    assert result.entrants[0].score == before.means["hybrid"]["ndcg"]
    assert result.entrants[2][1:4] == (1, after.means["dense"]["ndcg"], after.compare(before))


def test_a_gain_that_may_be_chance_keeps_the_model():
    result = compare_models(build(), QUERIES[:4], QRELS[:4], [Knowing("knowing")])
    assert result.entrants[1].against_current.gain > 0
    assert result.verdict.startswith("Keep words")


def test_the_sample_keeps_the_answers_and_stays_inside_the_filter():
    rival, qrels = Knowing("knowing"), [{f"d{n}": Quote(f"topic{n}")} for n in range(12)]
    inside = {"n": {"$lt": 40}}
    result = compare_models(build(), QUERIES, qrels, [rival], filter=inside, sample_characters=35)
    embedded = {int(text[5:]) for text in rival.documents if text.startswith("topic")}
    assert set(range(12)) < embedded < set(range(40))
    assert (len(embedded), result.measure, result.entrants[1].score) == (
        17,
        "answer in 500 tokens",
        1,
    )
    assert "a sample of 17 of the 40 documents" in str(result)


def test_a_model_gains_nothing_by_its_longer_passages():
    narrow, wide = WordEncoder(), WordEncoder("wide")
    narrow.max_tokens = 16
    retriever = HybridRetriever(model=narrow)
    for n, id in enumerate(QRELS):
        retriever.add(Document(" ".join(f"topic{n} has part {n}{part}." for part in range(5)), id))
    labels = [f"topic{n}" for n in range(12)], [{id: Quote(retriever.get(id).text)} for id in QRELS]
    assert compare_models(retriever, *labels, [wide], metric="answer_mrr").best == "wide"
    assert compare_models(retriever, *labels, [wide]).best == "words"
    before = evaluate(retriever, *labels)
    retriever.reindex(model=wide)
    assert evaluate(retriever, *labels).compare(before).gain == 0


def test_ready_vectors_are_not_given_to_another_model():
    retriever = HybridRetriever(model=None, analyzer=str.split)
    retriever.add(Document(f"topic{n}", f"d{n}", embedding=np.ones(3)) for n in range(12))
    assert compare_models(retriever, QUERIES, QRELS, [Knowing("knowing")]).best == "knowing"


def test_bad_models_are_refused_before_any_document_is_embedded():
    rival = WordEncoder("rival")
    with pytest.raises(ModelError):
        compare_models(build(), QUERIES, QRELS, [rival, WordEncoder("flat", dimension=0)])
    assert "topic1" not in rival.documents
    for models, message in [("fast", "must be a list"), ([WordEncoder()], "name another")]:
        with pytest.raises(InputError, match=message):
            compare_models(build(), QUERIES, QRELS, models)
    with pytest.raises(InputError, match="favour keywords"):
        compare_models(build(), ["topic1"], [{"d1": Quote(model_labelled=True)}], [None])


def test_the_command(tmp_path, capsys):
    with HybridRetriever(tmp_path / "kb", model=None) as retriever:
        retriever.add([Document("A refund takes five days.", "pay"), Document("Dogs bark.", "dog")])
    (tmp_path / "q.csv").write_text("question,document_id\nmoney back,pay\n")
    assert run(["compare", str(tmp_path / "q.csv"), MINILM, "-i", str(tmp_path / "kb")]) == 0
    _, current, rival, *_ = map(str.split, capsys.readouterr().out.splitlines())
    assert (current[:3], rival[:3]) == (
        ["none", "(current)", "0.0000"],
        [MINILM, "1.0000", "+1.0000"],
    )
