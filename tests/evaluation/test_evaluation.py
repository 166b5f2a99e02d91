import json
from itertools import product

import numpy as np
import pytest
import pytrec_eval
from conftest import WordEncoder
from hypothesis import given
from hypothesis import strategies as st

from hybrid_retriever import HybridRetriever
from hybrid_retriever.cli import run
from hybrid_retriever.errors import InputError, ModelError
from hybrid_retriever.evaluation import (
    Evaluation,
    evaluate,
    labels,
    read_beir,
    read_labels,
    read_qrels,
    read_queries,
    tune,
)
from hybrid_retriever.evaluation.metrics import RankingScorer, compare

NOTES = {
    "net-7": "ERR_CONN_RESET means that the server dropped the connection",
    "pay-1": "refunds reach your card within five days",
    "pay-2": "invoices are sent by email each month",
    "my notes.md": "the dog sleeps on the wool rug",
}
QUERIES = {"1": "ERR_CONN_RESET", "2": "money back", "3": "wool rug"}
QRELS = {"1": {"net-7": 2}, "2": {"pay-1": 1, "pay-2": 0}, "3": {"my notes.md": 1}}


def build(path=None, model=None):
    retriever = HybridRetriever(path, model=model)
    retriever.add({"id": id, "text": t, "metadata": {"kind": id[:3]}} for id, t in NOTES.items())
    return retriever


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def json_lines(texts):
    return "".join(json.dumps({"_id": id, "text": text}) + "\n" for id, text in texts.items())


@pytest.fixture
def beir(tmp_path):
    folder = tmp_path / "beir"
    write(folder / "corpus.jsonl", json_lines(NOTES))
    write(folder / "queries.jsonl", json_lines(QUERIES | {"9": "of another split"}))
    rows = "".join(f"{q}\t{id}\t{grade}\n" for q in QRELS for id, grade in QRELS[q].items())
    write(folder / "qrels/test.tsv", "query-id\tcorpus-id\tscore\n" + rows)
    return folder


def trec_eval(qrels, scored, k):
    names = {
        "ndcg": f"ndcg_cut_{k}",
        "mrr": "recip_rank",
        "recall": f"recall_{k}",
        "precision": f"P_{k}",
        "map": f"map_cut_{k}",
    }
    found = pytrec_eval.RelevanceEvaluator(qrels, set(names.values())).evaluate(scored)
    return {
        metric: [found[query][name] if query in found else 0 for query in qrels]
        for metric, name in names.items()
    }


ids = st.sampled_from("abcdefghijkl")
cases = st.tuples(st.dictionaries(ids, st.integers(-1, 4), min_size=1), st.lists(ids, unique=True))


@given(st.lists(cases, min_size=1, max_size=5), st.integers(1, 15))
def test_metrics_equal_trec_evals(cases, k):
    grades, rankings = zip(*cases, strict=True)
    # A document that is judged and never found: trec_eval cannot take only negative grades.
    qrels = {str(n): each | {"z": 0} for n, each in enumerate(grades)}
    scored = {
        str(n): {id: -float(rank) for rank, id in enumerate(ranking[:k])}
        for n, ranking in enumerate(rankings)
        if ranking
    }
    ours = RankingScorer(grades, k).score(rankings)
    for metric, theirs in trec_eval(qrels, scored, k).items():
        assert ours[metric].tolist() == pytest.approx(theirs, abs=1e-12), metric


def test_written_runs_score_the_same_in_trec_eval(tmp_path):
    random = np.random.default_rng(0)
    words = [f"w{n}" for n in range(12)]  # so few that many scores tie
    retriever = HybridRetriever(model=WordEncoder())
    retriever.add({"id": f"d {n}", "text": " ".join(random.choice(words, 2))} for n in range(40))
    queries = {f"q {n}": word for n, word in enumerate([*words, "absent", ""])}
    qrels = {q: {f"d {n}": n % 3 for n in random.choice(45, 15)} for q in queries}

    result = evaluate(retriever, queries, qrels, k=5)
    *runs, judgements = result.write_runs(tmp_path / "runs")
    assert [path.name for path in runs] == ["sparse.run", "dense.run", "hybrid.run"]
    parsed = pytrec_eval.parse_qrel(judgements.read_text().splitlines())
    for path in runs:
        theirs = trec_eval(parsed, pytrec_eval.parse_run(path.read_text().splitlines()), 5)
        assert result.means[path.stem] == pytest.approx({m: np.mean(v) for m, v in theirs.items()})
        for id, text in queries.items():
            hits = retriever.search(text, 5, mode=path.stem, unit="document")
            assert result.runs[path.stem][id] == [hit.id for hit in hits]


@pytest.mark.parametrize(("count", "tolerance"), [(1, 0), (9, 0), (16, 0.015)])
def test_p_value_equals_trying_every_swap(count, tolerance):
    gaps = np.random.default_rng(count).integers(1, 9, count) * np.resize([1, 1, -1], count)
    totals = np.array(list(product((1, -1), repeat=count))) @ gaps
    found = compare(np.append(gaps / 10, [0, 0]), np.zeros(count + 2))
    assert found.p_value == pytest.approx(np.mean(abs(totals) >= abs(gaps.sum())), abs=tolerance)
    assert found.gain == pytest.approx(gaps.sum() / 10 / (count + 2))
    assert found[2:] == (sum(gaps > 0), sum(gaps < 0), 2)


def test_equal_systems_do_not_differ_and_a_steady_gain_does():
    scores = np.linspace(0, 0.9, 40)
    assert compare(scores, scores) == (0, 1, 0, 0, 40)
    assert 0 < compare(scores + 0.01, scores).p_value < 0.001


def test_a_real_model_answers_what_keywords_cannot(minilm):
    result = evaluate(build(model=minilm), QUERIES, QRELS)
    assert {mode: means["mrr"] for mode, means in result.means.items()} == pytest.approx(
        {"sparse": 2 / 3, "dense": 1, "hybrid": 1}  # a query with no hits counts as zero
    )
    assert result.compare("sparse")[2:] == (1, 0, 2)


def test_a_keyword_index_has_one_mode():
    result = evaluate(build(), QUERIES, QRELS)
    assert list(result.means) == ["sparse"]
    assert [loss.id for loss in result.losses()] == ["2"]
    with pytest.raises(InputError, match="modes here are sparse"):
        result.compare("dense")


def test_a_model_that_cannot_load_is_an_error_and_not_a_keyword_index(tmp_path):
    build(tmp_path, WordEncoder()).close()
    with pytest.raises(ModelError):
        evaluate(HybridRetriever(tmp_path), QUERIES, QRELS)
    assert list(evaluate(HybridRetriever(tmp_path), QUERIES, QRELS, mode="sparse").runs) == [
        "sparse"
    ]


def test_ready_embeddings_stay_with_their_queries(monkeypatch):
    monkeypatch.setattr(labels, "HITS_AT_ONCE", 1)
    retriever = HybridRetriever(model=None)
    retriever.add(
        {"id": id, "text": id, "embedding": v} for id, v in zip("ab", np.eye(2), strict=True)
    )
    vectors = [[1, 0], [0, 1], [1, 0]]
    result = evaluate(retriever, ["x", "y", "z"], [[], "b", "a"], k=1, embeddings=vectors)
    assert result.runs["dense"] == {"2": ["b"], "3": ["a"]}
    assert (result.unlabelled, result.missing) == (1, [])


@pytest.mark.parametrize(
    ("queries", "qrels"),
    [
        ({1: "refunds"}, {"1": {"pay-1": 1.0}}),
        ({"q": "refunds", "unlabelled": "rug"}, {"q": {"pay-1"}, "unasked": ["net-7"]}),
        (["refunds"], {"refunds": "pay-1"}),
        (iter(["refunds"]), [["pay-1"]]),
        (np.array(["refunds"]), [{"pay-1": np.int64(3)}]),
    ],
)
def test_labels_come_in_several_shapes(queries, qrels):
    assert evaluate(build(), queries, qrels).scores["sparse"]["ndcg"].tolist() == [1]


@pytest.mark.parametrize(
    ("queries", "qrels", "options", "message"),
    [
        ({}, {}, {}, "no query has a label"),
        ({"q1": "rug"}, QRELS, {}, r"begin \['q1'\].*\['1', '2', '3'\]"),
        ("queries.jsonl", QRELS, {}, "read_labels"),
        ({"rug", "card"}, ["a", "b"], {}, "not set"),  # which has no order to pair by
        (["rug"], ["a", "b"], {}, "labels for 2 queries"),
        (["rug", "rug"], {"rug": "net-7"}, {}, "twice"),
        ({"1": None}, QRELS, {}, "query '1' must be a string"),
        (QUERIES, {"1": {"net-7": 0.5}}, {}, "query '1'.*whole number"),
        (QUERIES, {"1": {"net-7": 0}}, {}, "no document is labelled relevant"),
        (QUERIES, {"1": "docs/net-7"}, {}, "none of the relevant.*'docs/net-7'.*'net-7'"),
        (QUERIES, QRELS, {"k": 0}, "k must be"),
        (QUERIES, QRELS, {"unit": "passage"}, "ranks documents"),
        (QUERIES, QRELS, {"mode": "both"}, "mode must be"),
        (QUERIES, QRELS, {"mode": "dense"}, "no model"),
        (QUERIES, QRELS, {"embeddings": [[1]]}, "1 embeddings for 3"),
    ],
)
def test_bad_input_is_named(queries, qrels, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(build(), queries, qrels, **options)


def test_documents_the_index_lacks_count_and_are_reported():
    result = evaluate(build(), ["refunds"], [["pay-1", "gone"]])
    assert (result.means["sparse"]["recall"], result.missing) == (0.5, ["gone"])
    assert "'gone'" in str(result)


def test_options_reach_the_search_and_evaluations_pair_by_id():
    everything = evaluate(build(), QUERIES, QRELS)
    backwards = dict(reversed(QUERIES.items()))
    filtered = evaluate(build(), backwards, QRELS, filter={"kind": "net"})
    assert filtered.compare(everything)[2:] == (0, 1, 2)
    with pytest.raises(InputError, match="same queries"):
        filtered.compare(evaluate(build(), QUERIES, QRELS, k=3))


def test_the_report_lists_the_largest_losses_first_and_keeps_text_as_text():
    queries = {"fine": "x", "zero": "x", "some": "x", "most": "<b>$x$</b>\x1b[2J"}
    rankings = {
        "sparse": (["a"], [], ["a"], []),
        "dense": ([], [], [], ["a"]),
        "hybrid": (["a"], [], ["b", "a"], ["b"]),
    }
    runs = {mode: dict(zip(queries, each, strict=True)) for mode, each in rankings.items()}
    result = Evaluation(10, queries, {id: {"a": 1} for id in queries}, runs, 0)
    assert [loss.id for loss in result.losses()] == ["most", "some", "zero"]
    assert result.losses(1, "mrr")[0].scores == {"sparse": 0, "dense": 1, "hybrid": 0}
    text, html = str(result), result._repr_html_()
    assert text.splitlines()[1].split() == ["sparse", *["0.5000"] * 3, "0.0500", "0.5000"]
    assert "<td>sparse</td><td>0.5000</td>" in html
    assert "&lt;b&gt;" in html
    assert "\x1b" not in text + html


def test_a_beir_folder_reads_whole_and_again(beir):
    documents, queries, qrels = read_beir(beir)
    assert (queries, qrels, len(documents)) == (QUERIES, QRELS, 4)
    assert {each.id: each.text for each in documents} == NOTES
    assert [each.id for each in documents] == list(NOTES)


def test_faults_of_a_beir_folder_are_named(beir):
    with pytest.raises(InputError, match="no split 'dev', only test"):
        read_beir(beir, "dev")
    with pytest.raises(InputError, match="not a BEIR folder"):
        read_beir(beir.parent)
    write(beir / "corpus.jsonl", json_lines(NOTES) * 2)
    with pytest.raises(InputError, match=r"corpus\.jsonl: line 5.*'net-7'"):
        list(read_beir(beir).documents)
    write(beir / "queries.jsonl", json_lines({"1": "only one"}))
    with pytest.raises(InputError, match="labels query '2'"):
        read_beir(beir)


QUESTION = "Où est le café, déjà fermé?"
EXPECTED = {
    read_labels: ({QUESTION: QUESTION}, {QUESTION: {"007": 1, "a b": 1}}),
    read_qrels: {"1": {"007": 2, "b": -1}},
    read_queries: {"1": QUESTION, "2": '"safe mode'},
}


@pytest.mark.parametrize(
    ("reader", "text"),
    [
        (read_labels, 'question,document_id\n"{q}",007\n"{q}",a b\n'),
        (read_labels, "Labels\r\n\r\nDoc ID;Query;;\r\n007;{q};;\r\n;;;\r\na b; {q} \r\n"),
        (read_labels, "id\tquestion\tdocument\trelevant\n1\t{q}\t007\tYes\n2\t{q}\ta b\t1,0"),
        (read_labels, '"{q}",007\n"{q}",a b\n"{q}",007\n'),
        (read_labels, 'query,id\n"{q}",007\n"Où  est le café, déjà\xa0fermé?",a b\n'),
        (read_qrels, "# round 1\n1 0 007 2\n\n1  Q0 b -1\n"),
        (read_qrels, "1\t007\t2\r\n1\tb\t-1"),
        (read_qrels, "score,corpus-id,query-id\n2.0,007,1\n-1,b,1\n"),
        (read_queries, '{"_id": 1, "text": "{q}"}\n\n{"qid": "2", "query": "\\"safe mode"}\n'),
        (read_queries, '1\t{q}\n2\t"safe mode\n'),
        (read_queries, '"1"\t"{q}"\n"2"\t"""safe mode"\n'),
        (read_queries, 'qid\tquery\n1\t{q}\n2\t"safe mode\n'),
    ],
)
def test_files_read_as_people_save_them(tmp_path, reader, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        path = write(tmp_path / "file", text.replace("{q}", QUESTION), encoding)
        assert reader(path) == EXPECTED[reader], encoding


@pytest.mark.parametrize(
    ("reader", "text", "message"),
    [
        (read_labels, "Frage,Dokument\nWo?,a\n", "needs a header"),
        (read_labels, "id,question,answer\n1,Why?,Because\n", "needs a header"),
        (read_labels, "question,id\nWhy, though?,a\n", "line 2: 3 cells"),
        (read_labels, "question,id\nWhy?,a\n,b\n", "line 3: the query is blank"),
        (read_labels, "question,id,grade\nWhy?,a,0.5\n", "line 2: a grade.*'0.5'"),
        (read_labels, 'question,id\n"Why?,a\nHow?,b\n', "line 2: its quotes"),
        (read_labels, "question,id\n", "no labels"),
        (read_qrels, "1 Q0 a 1 9.5 run\n", "line 1: 6 fields"),
        (read_qrels, "1 0 5 1\n1 0 7\n", "line 2: 3 fields"),
        (read_qrels, "1 0 a 1\n1 0 a 2\n", "line 2.*keep one"),
        (read_qrels, "query-id\tcorpus-id\tpoints\n1\ta\t0\n", "'points'"),
        (read_queries, "why is it so\n", "line 1: expected an id"),
        (read_queries, '{"_id": "1", "text": "a"}\n{"_id": "2", "te', "line 2"),
        (read_queries, '{"_id": "1"}', 'line 1: it needs a "text"'),
        (read_queries, "", "no queries"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused_by_line(tmp_path, reader, text, message):
    with pytest.raises(InputError, match=f"file: .*{message}"):
        reader(write(tmp_path / "file", text))


def command(capsys, *arguments):
    status = run(["eval", *map(str, arguments)])
    return status, *capsys.readouterr()


def test_the_command_scores_a_beir_folder_and_reuses_its_index(beir, tmp_path, capsys, monkeypatch):
    status, table, _ = command(capsys, beir, "--model", "none")
    assert (status, table) == (0, f"{evaluate(build(), QUERIES, QRELS)}\n")

    with HybridRetriever(tmp_path / "kb", model=None) as interrupted:
        interrupted.add({"id": "pay-1", "text": NOTES["pay-1"]})
    assert command(capsys, beir, "--index", tmp_path / "kb")[1] == table
    monkeypatch.delattr(HybridRetriever, "add")
    assert command(capsys, beir, "--index", tmp_path / "kb")[1] == table


def test_the_command_never_writes_a_corpus_into_another_index(beir, tmp_path, capsys):
    with HybridRetriever(tmp_path / "kb", model=None) as own:
        own.add({"id": "pay-1", "text": "my own note"})
        status, _, error = command(capsys, beir, "--index", tmp_path / "kb")
        assert (status, len(own), own.get("pay-1").text) == (1, 1, "my own note")
    assert "a folder of its own" in error


def test_the_command_takes_other_labels_for_an_index(beir, tmp_path, capsys):
    build(tmp_path / "kb").close()
    index = ("--index", tmp_path / "kb", "--json")
    table = write(tmp_path / "labels.csv", "question,id\nrefunds,pay-1\nwool,net-7\n")
    _, output, _ = command(capsys, table, *index, "-k", 2, "--runs", tmp_path / "runs")
    assert json.loads(output)["means"]["sparse"]["precision"] == 0.25
    assert (tmp_path / "runs/sparse.run").read_text().startswith("refunds Q0 pay-1 1 ")

    trec = (beir / "queries.jsonl", "--qrels", beir / "qrels/test.tsv")
    report = json.loads(command(capsys, *trec, *index, "--filter", "kind=net")[1])
    assert (report["means"]["sparse"]["mrr"], report["unlabelled"]) == (1 / 3, 1)

    assert "--index" in command(capsys, table)[2]
    assert "no index" in command(capsys, table, "--index", tmp_path / "typo")[2]
    assert not (tmp_path / "typo").exists()


@pytest.mark.parametrize("call", [evaluate, tune])
def test_what_is_no_retriever_is_refused(call):
    with pytest.raises(InputError, match="must be a HybridRetriever, not NoneType"):
        call(None, ["refund"], ["a"])
