"""Each thing is stored once and small, and is read back exactly."""

import random

import numpy as np
import pytest
from conftest import shared

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.readers import read
from hybrid_retriever.sparse.postings import BLOCK_ROWS
from hybrid_retriever.store.document_store import TEXT_BLOCK
from hybrid_retriever.write import segments


def test_the_folder_is_little_more_than_its_text_and_vectors(tmp_path):
    texts = [document.text for document in read(shared("data/squad-dev/corpus.jsonl"))]
    vectors = np.random.default_rng(0).standard_normal((len(texts), 384), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    with HybridRetriever(tmp_path, model=None, language="english") as retriever:
        retriever.add(Document(text, embedding=vectors[n]) for n, text in enumerate(texts))
    size = sum(file.stat().st_size for file in tmp_path.iterdir())
    # Its vocabulary is large for so few texts.
    assert size < 1.5 * (len("".join(texts).encode()) + vectors.nbytes)


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_an_own_embedding_comes_back_bit_for_bit(tmp_path, kind):
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((60, 9)) * 10.0 ** rng.integers(-44, 37, (60, 1))
    vectors[::3] *= 10.0 ** rng.integers(-30, 1, (20, 9))
    vectors[:3, :3] = [[-0.0, 0.0, 1], [3.4e38, -3.4e38, 1e-45], [1, 1, 1]]
    given = {str(n): vector for n, vector in enumerate(vectors.astype(kind)) if vector.any()}
    retriever = HybridRetriever(tmp_path, model=None)
    for id, vector in given.items():  # one by one, so that merges copy them
        retriever.add(Document("", id, embedding=vector))
    retriever.reindex()
    for id, vector in given.items():
        assert np.array(retriever.get(id).embedding, kind).tobytes() == vector.tobytes()


def test_texts_come_back_wherever_the_blocks_cut_them():
    dice, retriever = random.Random(0), HybridRetriever(model=None, language="english")
    sizes = [0, TEXT_BLOCK, 0, 1, TEXT_BLOCK - 1, 0, 3 * TEXT_BLOCK, 0]
    texts = ["a" * size for size in sizes]
    texts += [" ".join(dice.choices(["é😀", "oak", "日本"], k=1500)) for _ in range(5)] + [""]
    documents = [Document(text, f"{n:02}", text[:200]) for n, text in enumerate(texts)]
    retriever.add(documents)
    assert [retriever.get(each.id) for each in documents] == documents
    hits = retriever.search("oak", 1000)
    assert hits and all(hit.text == texts[int(hit.id)][hit.start : hit.end] for hit in hits)


def test_a_segment_whose_rows_and_tokens_exceed_16_bits_equals_smaller_ones(monkeypatch):
    dice, size = random.Random(0), BLOCK_ROWS + 500
    words = ["harbour", "library", "branch", "invoice", "closed"]
    documents = [
        Document(f"{' '.join(dice.choices(words, k=3))} {n}", f"{n:05}", "", {"odd": n % 2}, [1])
        for n in range(size)
    ]
    last = str(size - 1)

    retriever = HybridRetriever(model=None, language="english")

    def results():
        found = [retriever.explain(f"harbour {last}", last, mode="sparse").terms]
        for filter in (None, {"odd": 1}):
            options = {"mode": "sparse", "filter": filter, "typos": True}
            for query in ("harbour library", f"branch 3 {last}", "zepelin", "harbuor"):
                found.append(retriever.search(query, 20, **options))
            phrase = " ".join(documents[-1].text.split()[-2:])
            found.append(retriever.search(last, phrases=phrase, **options))
        return retriever.info()["segments"], found

    with monkeypatch.context() as patch:
        patch.setattr(segments, "LARGEST_PART", 30_000)
        retriever.add([*documents, Document("zeppelin harbour", "z", "", {"odd": 1}, [1])])
    count, expected = results()
    retriever.compact()
    assert (count, results()) == (3, (1, expected)) and all(expected)
