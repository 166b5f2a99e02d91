import faiss
import numpy as np
import pytest

from hybrid_retriever import DenseIndex, HybridRetrieverError
from hybrid_retriever.dense.scan import COMPRESS_FROM
from hybrid_retriever.dense.vectors import unit_vector


def cosines(vectors, query):
    return vectors @ query / np.linalg.norm(vectors, axis=1) / np.linalg.norm(query)


def test_a_small_index_is_exact():
    rng = np.random.default_rng(0)
    vectors, queries = rng.normal(size=(3000, 7)), rng.normal(size=(5, 7))
    index = DenseIndex(7)
    for part in np.split(vectors, [2500, 2990]):
        index.add(part)
    for query, found in zip(queries, index.search_many(queries, 20), strict=True):
        expected = cosines(vectors, query)
        assert list(found.ids) == list(np.argsort(-expected)[:20])
        assert found.scores == pytest.approx(expected[found.ids], abs=1e-6)


@pytest.mark.parametrize("dimension", [128, 131])
def test_a_large_index_is_compressed_and_rescored_exactly(dimension):
    rng = np.random.default_rng(0)
    # Like embeddings: a common offset, and most variance in a few directions.
    vectors = rng.normal(size=(COMPRESS_FROM + 30, 40)) @ rng.normal(size=(40, dimension)) + 5
    queries, vectors = vectors[:20], vectors[20:]
    threads = faiss.omp_get_max_threads()
    index = DenseIndex(dimension)
    index.add(vectors)
    assert index._parts[0].is_compressed
    recall = []
    for query in queries:
        found, expected = index.search(query, 100), cosines(vectors, query)
        assert found.scores == pytest.approx(expected[found.ids], abs=1e-5)
        recall.append(np.isin(found.ids, np.argsort(-expected)[:100]).mean())
    assert np.mean(recall) >= 0.98
    assert faiss.omp_get_max_threads() == threads
    assert len(set(index.search(queries[0], 50_000).ids)) == len(vectors)


def test_padding_is_never_a_hit_and_ties_go_to_the_lower_row():
    index = DenseIndex(2)
    assert len(index.search([1, 0])) == 0
    index.add([[0, 1], [2, 0], [1, 0]])
    assert list(index.search([1, 0], 8).ids) == [1, 2, 0]


@pytest.mark.parametrize(
    ("vector", "message"),
    [([1, 2, 3], "3 dimensions"), ([0, 0], "zeros"), ([1, np.nan], "NaN"), (["1", "2"], "numbers")],
)
def test_bad_vectors_are_refused(vector, message):
    index = DenseIndex(2)
    for call in (index.search, lambda vector: index.add([vector])):
        with pytest.raises(HybridRetrieverError, match=message):
            call(vector)
    assert len(index) == 0


def test_near_copies_are_told_apart():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(COMPRESS_FROM + 1000, 128))
    vectors[:3000] = vectors[0] + 0.05 * rng.normal(size=(3000, 128))  # as templated texts give
    index = DenseIndex(128)
    index.add(vectors)
    for row in range(0, 3000, 150):
        expected = np.argsort(-cosines(vectors, vectors[row]))[:10]
        found = index.search(vectors[row]).ids
        assert found[0] == row and np.isin(found, expected).mean() >= 0.9


@pytest.mark.parametrize("spread", [1, 0.05, 0])
def test_a_sketch_changes_no_result(spread):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(2500, 48)) * rng.pareto(2, 48) * spread + rng.normal(size=48)
    vectors[::7] = vectors[0]  # ties
    queries, index = [*vectors[:15], *rng.normal(size=(15, 48))], DenseIndex(48)
    index.add(vectors)
    [scanner] = index._parts
    for query in queries:
        found = index.search(query, 20)
        scores = scanner.scores(unit_vector("", query, 48), np.arange(len(vectors)))
        assert list(found.ids) == list(np.argsort(-scores, kind="stable")[:20])
    assert "_sketch" in vars(scanner)
