"""The benchmarks run, and what they report is right. No timing is asserted."""

import json
import math
import shutil

import numpy as np
import pytest
from conftest import MINILM

from benchmarks import pdf_tables, size, weights

for library in ("matplotlib", "psutil", "threadpoolctl", "langchain_text_splitters", "PIL"):
    pytest.importorskip(library)

from benchmarks import __main__ as speed  # noqa: E402
from benchmarks import context, conversations, documents, features, grep, peers, quality, report  # noqa: E402
from benchmarks.collection import PEERS, Collection, derive  # noqa: E402
from benchmarks.peers import TunedGlue  # noqa: E402
from benchmarks.results import OURS, Results, Row, comparison  # noqa: E402
from benchmarks.timing import in_turns  # noqa: E402
from benchmarks.vectors import cached  # noqa: E402

DOCUMENTS = {
    "ferry": "The ferry leaves the harbour at noon.",
    "bread": "Knead the dough, then bake the bread for an hour.",
    "tax": "Income tax returns are due in April.",
    "comet": "The comet passes the sun every seventy years.",
}
QUERIES = {"q1": "ferries leaving", "q2": "baking bread", "q3": "comet orbit", "unjudged": "tax"}
# Each query finds its document first. The last has another that no system can find.
QRELS = [("q1", "ferry"), ("q2", "bread"), ("q3", "comet"), ("q3", "absent")]
NDCG = f"{(2 + 1 / (1 + 1 / math.log2(3))) / 3:.3f}"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_RETRIEVER_BENCHMARKS", str(tmp_path / "cache"))


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "tiny"
    (folder / "qrels").mkdir(parents=True)
    for name, texts in {"corpus": DOCUMENTS, "queries": QUERIES}.items():
        lines = [json.dumps({"_id": id, "text": text}) for id, text in texts.items()]
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    (folder / "qrels" / "test.tsv").write_text("".join(f"{q}\t{d}\t1\n" for q, d in QRELS))
    return folder


def test_every_system_finds_the_right_documents(folder, tmp_path):
    file, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    # bm25q shares its code with bm25s, and would compile for as long again.
    common = [str(folder), "--json", str(file), "--queries", "6", "--without", "bm25q", "--only"]
    speed.main([*common, "engine", "query", "bm25"])
    speed.main([*common, "indexing", "filters", "dense"])
    sections = Results.load(file).sections
    assert list(sections) == ["engine", "query", "bm25", "indexing", "filters", "dense"]

    rows = sections["engine"] + sections["query"] + sections["bm25"]
    judged = [row for row in rows if "query" in row.case]
    installed = set(filter(Collection(folder).has, PEERS)) - {"bm25q"}
    assert {row.system.lower().replace(" ", "-") for row in judged} == {OURS, *installed}
    assert all(row.note.endswith(f"nDCG@10 {NDCG}") for row in judged)
    assert all("recall@100 1.000" in row.note for row in sections["engine"])
    assert [row.note for row in sections["dense"]] == ["recall@4 1.000"] * 2
    assert all(row.note.endswith("over 4") for row in sections["indexing"])

    report.main([str(file), "--chart", str(chart)])
    assert "IndexFlatIP" in chart.read_text()
    with pytest.raises(SystemExit):  # results of another sample must not mix with these
        speed.main([*common, "dense", "--sample", "2"])


def test_derived_vectors_are_declared_and_never_judged(folder, capsys):
    speed.main([str(folder), "--sample", "2", "--without", "lancedb", "--only", "query"])
    printed = capsys.readouterr().out
    assert "2 documents were embedded" in printed
    assert "whole query" in printed
    assert "nDCG" not in printed


def test_a_folder_of_files_is_searched_and_indexed(tmp_path, capsys):
    (files := tmp_path / "notes" / "files").mkdir(parents=True)
    for name, text in DOCUMENTS.items():
        (files / f"{name}.md").write_text(f"# One\n\n{text}\f# Two\n\nMore on {name}.")
    (files.parent / "questions.jsonl").write_text(json.dumps({"question": "ferries leaving"}))
    without = ["--without", "lancedb", "glue"]
    speed.main([str(files.parent), "--queries", "2", *without, "--only", "engine", "indexing"])
    printed = capsys.readouterr().out
    assert "8 passages, recall@100 1.000" in printed and "from 4 documents, over 8" in printed


def test_recall_counts_a_tie_as_found(monkeypatch):
    monkeypatch.setattr(peers, "DEPTH", 2)
    vectors = np.array([[1, 0], [0.6, 0.8], [0.6, 0.8], [0, 1]], np.float32)
    recall = peers.recall_among(vectors, vectors[:1])
    assert [recall([rows]) for rows in ([0, 1], [0, 2], [0, 3], [0])] == [1, 1, 0.5, 0.5]


def test_tuned_glue_scans_at_our_recall():
    vectors = np.random.default_rng(0).normal(size=(700, 384)).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    glue = TunedGlue(["ferry"] * 1400, MINILM, np.vstack([vectors, vectors]))
    theirs, ours = glue.use_fast_scan(list(QUERIES.values()))
    assert theirs == ours == 1  # so few are scanned exactly
    assert glue.dense.k_factor > 1


def test_the_weights_are_fitted_and_scored(folder, capsys):
    weights.main([f"{folder}={MINILM}"])
    assert f"| mean | {NDCG} | {NDCG} | {NDCG} | {NDCG} | {NDCG} |" in capsys.readouterr().out


def test_conversations_are_scored_with_and_without_history(folder, capsys):
    openers = [*DOCUMENTS.items()] * 2
    rows = [
        {"_id": f"q{n}", "text": "why?", "metadata": {"history": [{"role": "user", "content": t}]}}
        for n, (_, t) in enumerate(openers)
    ]
    (folder / "queries.jsonl").write_text("\n".join(map(json.dumps, rows)))
    labels = "".join(f"q{n}\t{id}\t1\n" for n, (id, _) in enumerate(openers))
    (folder / "qrels" / "test.tsv").write_text(labels)
    conversations.main([str(folder), "--model", MINILM])
    out = capsys.readouterr().out
    assert "| the last turn alone | 0.6" in out and "| with history | 1.000 | 1.000 |" in out


def test_the_list_of_documents_is_scored(folder, tmp_path, capsys):
    (files := tmp_path / "reports" / "files").mkdir(parents=True)
    for year in (2021, 2022, 2023):
        (files / f"{year}.txt").write_text("\f".join(DOCUMENTS.values()))
    quote = next(iter(DOCUMENTS.values()))
    row = {"question": f"In 2023: {quote}", "file": "2023.txt", "quote": quote}
    (files.parent / "questions.jsonl").write_text(json.dumps(row))
    documents.main([str(files.parent), str(folder), "--model", MINILM])
    assert "| with it | 1.00 / 1.000 | 1.00 /" in capsys.readouterr().out


def test_a_context_that_holds_everything_holds_the_answer(folder, capsys):
    spans = [{"doc": "ferry", "start": 4, "end": 9}]
    query = {"_id": "q1", "text": "ferries", "metadata": {"spans": spans}}
    (folder / "queries.jsonl").write_text(json.dumps(query))
    with np.errstate(invalid="ignore"):  # nothing is missed, so no change in that is defined
        context.main([str(folder), "--tokenizer", MINILM])
    assert capsys.readouterr().out.count("| 100.0% |") == 3


def test_quality_tables(folder, tmp_path, capsys):
    (tmp_path / "typos.tsv").write_text("feries\tferries\n")
    more = ["--typos", str(tmp_path / "typos.tsv"), "--rerank", "1"]
    quality.main([str(folder), "--model", MINILM, "--ablate", "--exact", *more])
    printed = capsys.readouterr().out
    for name in ("sparse", "dense", "hybrid", "hybrid, exact", "rrf_k=60"):
        assert f"| {name} | {NDCG} | {NDCG} |" in printed
    assert (
        "| glue |" in printed and "| typos, corrected |" in printed and "| rerank=True |" in printed
    )


def test_an_ablation_changes_the_search(folder, minilm):
    data, variants = Collection(folder), {"sparse": {"mode": "sparse"}}
    for recipe, found in [({}, ["ferry"]), ({"analyzer": "plain"}, [])]:
        searches = quality.searches(quality.index_of(data, minilm, **recipe), ["ferries"], variants)
        assert searches["sparse"]("ferries") == found


def test_the_cache_embeds_once_for_each_model_path_and_text():
    seen = []

    def encode(texts):
        seen.extend(texts)
        return [[len(text), len(seen)] for text in texts]

    assert cached("m", "p", ["bb", "a", "bb"], encode).tolist() == [[2, 2], [1, 2], [2, 2]]
    assert cached("m", "p", ["ccc", "a"], encode).tolist() == [[3, 3], [1, 2]]
    assert cached("m", "other", ["a"], encode).tolist() == [[1, 4]]
    assert cached("other", "p", ["a"], encode).tolist() == [[1, 5]]


def test_derived_vectors_are_new_and_spread_like_the_real_ones():
    real = np.random.default_rng(0).normal(0.5, 1, (500, 64)).astype(np.float32)
    real /= np.linalg.norm(real, axis=1, keepdims=True)
    vectors = derive(real, 3000)
    assert np.array_equal(vectors[:500], real)
    assert len(np.unique(vectors, axis=0)) == 3000
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert np.allclose(vectors[500:].mean(axis=0), real.mean(axis=0), atol=0.02)


def test_systems_take_turns_after_warming_up():
    calls = []
    systems = {name: lambda n, name=name: calls.append(f"{name}{n}") or n for name in "ab"}
    timed = in_turns(systems, [1, 2, 3], warm_up=[0], turn=2)
    assert " ".join(calls) == "a0 b0 a1 a2 b1 b2 a3 b3"
    assert timed["b"].results == [1, 2, 3]


def test_ratios_are_their_cost_over_ours():
    def run(documents, ours):
        rows = [Row("search", OURS, ours, "ms"), Row("search", "glue", 8, "ms")]
        return Results("c", documents, "m", 10, "", {"query": rows})

    assert "| search | glue | 8 ms | 4.00x |" in comparison(run(100, 2).rows)


def test_the_chart_keeps_each_run_on_one_corpus(tmp_path):
    def run(peer):
        rows = [Row("search", OURS, 2, "ms"), Row("search", peer, 1, "ms")]
        return Results("c", 10, "m", 10, "", {"query": rows})

    report.chart([run("one peer"), run("another peer")], chart := tmp_path / "chart.svg")
    assert "one peer" in chart.read_text() and "another peer" in chart.read_text()


def test_features_do_their_work(folder, capsys):
    lines = [
        json.dumps({"_id": f"{id}-{day}", "text": f"Day {day}. {text}"})
        for id, text in DOCUMENTS.items()
        for day in range(3)
    ]
    (folder / "corpus.jsonl").write_text("\n".join(lines))
    skipped = ["--skip", "rerank", "read a scanned page"]
    features.main(
        [str(folder), "--model", MINILM, "--only", "python", *skipped]
    )  # raises if a job is idle
    printed = capsys.readouterr().out
    assert "with 12 documents" in printed
    assert all(f"| {name} | " in printed for name in ("delete one", "outline", "tune", "compact"))


@pytest.mark.skipif(not shutil.which("rg"), reason="needs ripgrep")
def test_grep_and_ripgrep_count_the_same_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(grep, "ROUNDS", 1)
    rows = list(grep.measure(["Insulin, the hormone.\nNo insulin.", "IL-6 levels"] * 6, tmp_path))
    assert [row[2] for row in rows[1:]] == [0, 6, 12, 6, 6]


def test_a_figure_is_right_only_under_its_own_header():
    cells = list(
        pdf_tables.cells_of("| | 2021 | 2022 |\n| --- | --- | --- |\n| Sales | 7 | 1,200 |")
    )
    years = [pdf_tables.years_over(cells, "Sales", value) for value in ("7", "1,200", "200")]
    assert years == [{"2021"}, {"2022"}, set()]
    truth = [("Sales", ["2021"], "7"), ("Sales", ["2021"], "1,200"), ("Costs", ["2022"], "1,200")]
    assert list(pdf_tables.are_placed(cells, truth)) == [True, False, False]


def test_the_size_benchmark_counts_every_passage(folder, capsys):
    (folder / "queries.jsonl").unlink()
    (folder / "qrels/test.tsv").unlink()
    size.main([str(folder)])
    size.main([str(folder), "--passages", "50"])
    *sizes, first_query = capsys.readouterr().out.splitlines()
    assert len(sizes) == 4 and all(": 4 passages" in line for line in sizes)
    assert first_query.startswith("50 passages")
