import json
import sys

import numpy as np
import pytest
from conftest import WordEncoder

from hybrid_retriever import HybridRetriever, HybridRetrieverError
from hybrid_retriever.cli import run
from hybrid_retriever.evaluation import Quote, evaluate, tune
from hybrid_retriever.evaluation.labels import LabelledQueries
from hybrid_retriever.evaluation.tuning import GridSearch


class CountingEncoder(WordEncoder):
    def __init__(self):
        super().__init__()
        self.texts = []

    def encode_queries(self, texts):
        self.texts += texts
        return super().encode_queries(texts)


def noise(seed, model=None, count=40):
    """Random texts and random labels: any gain is chance."""
    random = np.random.default_rng(seed)

    def text(most):
        return " ".join(f"w{n}" for n in random.integers(30, size=random.integers(1, most)))

    retriever = HybridRetriever(model=model)
    retriever.add({"id": n, "title": text(4), "text": text(40)} for n in range(30))
    queries = {n: f"{text(4)} q{n}" for n in range(count)}
    return retriever, queries, {n: random.choice(30, 4) for n in queries}


def long_answers(path=None, count=32):
    """Each answer is long, and a short stub outranks it unless b is low."""
    retriever = HybridRetriever(path, model=None)
    for_each = range(count)
    retriever.add(
        {"id": f"a{n}", "text": f"{100 + n} x {100 + n} " + "filler " * 40} for n in for_each
    )
    retriever.add({"id": f"stub{n}", "text": f"{100 + n}"} for n in for_each)
    return retriever, [f"{100 + n}" for n in for_each], [f"a{n}" for n in for_each]


def test_a_planted_gain_in_b_is_found_and_saved(tmp_path):
    retriever, queries, qrels = long_answers(tmp_path)
    ranking, shares = retriever.ranking, []
    result = tune(retriever, queries, qrels, metric="mrr", progress=shares.append)
    assert (result.before, result.held_out.gain, result.improved) == (0.5, 0.5, True)
    assert result.settings == result.current | {"b": 0.3}  # the smallest change that does it
    assert retriever.ranking == ranking
    assert sum(shares) == pytest.approx(1)

    assert result.save()
    assert evaluate(HybridRetriever(tmp_path), queries, qrels).means["sparse"]["mrr"] == 1
    assert not tune(retriever, queries, qrels).improved


def test_a_planted_gain_in_the_titles_weight_is_found():
    retriever = HybridRetriever(model=None)
    retriever.add({"id": f"a{n}", "title": f"{100 + n}", "text": "x x x"} for n in range(30))
    retriever.add({"id": f"b{n}", "title": "x", "text": f"{100 + n} " * 3} for n in range(30))
    result = tune(retriever, [f"{100 + n}" for n in range(30)], [f"a{n}" for n in range(30)])
    assert result.settings == result.current | {"title_weight": 4}


def test_a_planted_gain_over_the_automatic_weights_is_found():
    """Keywords find only a decoy, which is also the second nearest vector."""
    axes, retriever = np.eye(31), HybridRetriever(model=None)
    for n in range(30):
        answer = {"id": f"a{n}", "text": "x", "embedding": axes[n]}
        retriever.add(
            [answer, {"id": f"b{n}", "text": f"{100 + n}", "embedding": axes[n] + axes[30]}]
        )
    labels = [f"{100 + n}" for n in range(30)], [f"a{n}" for n in range(30)]
    result = tune(retriever, *labels, metric="mrr", embeddings=axes[:30])
    assert (result.before, result.held_out.gain) == (0.5, 0.5)
    assert result.settings["weights"]["dense"] > result.settings["weights"]["sparse"]
    tuned = evaluate(retriever, *labels, embeddings=axes[:30], **result.settings)
    assert tuned.means["hybrid"]["mrr"] == 1

    by_model = [{id: Quote(model_labelled=True)} for id in labels[1]]
    result = tune(retriever, labels[0], by_model, metric="mrr", embeddings=axes[:30])
    assert result.best == result.current  # a model's questions cannot weigh the legs


@pytest.mark.parametrize("seed", range(2))
def test_noise_keeps_the_defaults_and_nothing_is_embedded_twice(seed):
    model = CountingEncoder()
    retriever, queries, qrels = noise(seed, model)
    ranking, model.texts = retriever.ranking, []
    result = tune(retriever, queries, qrels)
    assert model.texts == list(queries.values())

    # The best settings look better on the queries that chose them, and that fools nobody.
    fitted = evaluate(retriever, queries, qrels, **result.best).means["hybrid"]["ndcg"]
    assert fitted - result.before > max(0, result.held_out.gain) + 1e-6
    assert result.settings == result.current != result.best
    assert result.settings["weights"] == {}
    assert not result.save()
    assert retriever.ranking == ranking
    assert "Keep the current settings" in str(result)


@pytest.mark.parametrize("count", [1, 29])
def test_few_labels_keep_the_defaults_however_large_the_gain(count):
    retriever, queries, qrels = long_answers(count=count)
    result = tune(retriever, [*queries, "x"], [*qrels, "not in the index"])
    assert result.settings == result.current != result.best
    assert result.verdict.endswith(f"and has {count}.")


def test_each_fusion_scores_as_a_real_search_does():
    retriever, queries, qrels = noise(5, WordEncoder(), count=12)
    retriever.configure(depth=8)  # so that many hits are in one list only, and tie
    labelled = LabelledQueries(retriever, queries, qrels, 6)
    labelled.embed(None)
    trials = GridSearch(labelled, "ndcg", None)
    fusions = trials.fusions(trials.current._replace(b=0.3))
    assert len({scores.tobytes() for scores in fusions.values()}) > 10
    for setting, scores in fusions.items():
        assert scores == pytest.approx(trials.scores(setting, "hybrid")), setting


def test_the_plot_shows_the_keyword_legs_score_at_each_k1_and_b(monkeypatch):
    retriever, queries, qrels = noise(1, count=10)
    retriever.configure(k1=1.5)
    result = tune(retriever, queries, qrels)
    k1s, bs, scores = result.surface
    corner = evaluate(retriever, queries, qrels, k1=k1s[-1], b=bs[1]).means["sparse"]["ndcg"]
    assert scores[-1, 1] == corner
    cells = {text.get_position(): text.get_text() for text in result.plot().axes[0].texts}
    assert cells[1, len(k1s) - 1] == f"{corner:.3f}"
    assert cells[bs.index(retriever.ranking.b), k1s.index(1.5)] == f"{result.before:.3f}\ncurrent"

    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(HybridRetrieverError, match=r"hybrid-retriever\[plot\]"):
        result.plot()


def test_the_command_saves_only_when_asked(tmp_path, capsys):
    retriever, queries, qrels = long_answers(tmp_path / "kb")
    table, b = tmp_path / "labels.csv", retriever.ranking.b
    table.write_text("question,id\n" + "\n".join(map("{},{}".format, queries, qrels)))
    command = ["tune", str(table), "--index", str(tmp_path / "kb")]

    assert run([*command, "--json", "--plot", str(tmp_path / "plots/surface.svg")]) == 0
    assert json.loads(capsys.readouterr().out)["settings"]["b"] == 0.3
    assert "<svg" in (tmp_path / "plots/surface.svg").read_text()
    assert retriever.ranking.b == b
    assert run([*command, "--save"]) == 0
    assert "Use the best settings" in capsys.readouterr().out
    assert retriever.ranking.b == 0.3


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--save"], "needs --index"), (["--plot", "x.txt"], ".png"), (["--metric", "f1"], "ndcg")],
)
def test_the_command_refuses_bad_options_before_any_work(options, message, capsys):
    assert run(["tune", "never-read", *options]) == 1
    assert message in capsys.readouterr().err
