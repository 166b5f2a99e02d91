"""Keyword libraries and glue, as a careful user sets them up. Results are rows, best first."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from typing import Any

import faiss
import numpy as np
import Stemmer

from benchmarks.quantised import quantised
from benchmarks.vectors import encode
from hybrid_retriever import DenseIndex
from hybrid_retriever.documents import Array
from hybrid_retriever.parallel import cores

DEPTH = 100  # hits a leg, as in this package
RRF_K = 60
TRAINING_VECTORS = 4_096
RECALL_SLACK = 0.001  # so near counts as equal


def joined(title: str, text: str) -> str:
    """A document as the peers index it."""
    return f"{title}\n{text}".strip()


def recall_among(vectors: Array, queries: Array) -> Callable[[Iterable[Any]], float]:
    """Scores the rows found for each query, as a share of its `DEPTH` exact neighbours."""
    depth = min(DEPTH, len(vectors))
    queries = queries / np.linalg.norm(queries, axis=1, keepdims=True)
    # By score, since texts that are the same tie.
    least = faiss.knn(queries, vectors, depth, faiss.METRIC_INNER_PRODUCT)[0][:, -1] - 1e-6

    def recall(found: Iterable[Any]) -> float:
        cases = zip(found, queries, least, strict=True)
        return float(np.mean([(vectors[rows] @ q >= low).sum() for rows, q, low in cases]) / depth)

    return recall


class Bm25s:
    """bm25s on numba, with stemming and stop words, on one thread."""

    library = "bm25s"

    def __init__(self, texts: Sequence[str], **options: Any) -> None:
        self._library = import_module(self.library)
        self._stemmer = Stemmer.Stemmer("english")
        self._size = len(texts)
        self._index = self._library.BM25(backend="numba", **options)
        self._index.index(self._tokenize(texts, return_ids=True), show_progress=False)

    def search_many(self, queries: Sequence[str], k: int) -> Any:
        """The library's own result: rows and scores. It pads with rows that score zero."""
        # It refuses a query with no tokens, but ignores a token that it does not know.
        tokens = [each or ["?"] for each in self._tokenize(queries, return_ids=False)]
        return self._index.retrieve(tokens, k=min(k, self._size), show_progress=False, n_threads=0)

    def search(self, query: str, k: int) -> Array:
        rows, scores = self.search_many([query], k)
        matches: Array = rows[scores > 0]
        return matches

    def _tokenize(self, texts: Sequence[str], return_ids: bool) -> Any:
        return self._library.tokenize(
            list(texts), stemmer=self._stemmer, return_ids=return_ids, show_progress=False
        )


class Bm25q(Bm25s):
    """Its fastest mode, whose scores are approximate."""

    library = "bm25q"

    def __init__(self, texts: Sequence[str]) -> None:
        super().__init__(texts, quantize="adaptive")


class Tantivy:
    """In memory, with stemming and stop words, without positions or counting of matches."""

    def __init__(self, texts: Sequence[str]) -> None:
        import tantivy
        from tantivy import Filter

        analyzer = tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.simple())
        for step in (Filter.lowercase(), Filter.stopword("english"), Filter.stemmer("english")):
            analyzer = analyzer.filter(step)
        schema = tantivy.SchemaBuilder()
        schema.add_text_field("text", tokenizer_name="english", index_option="freq")
        schema.add_integer_field("row", fast=True)
        self._index = tantivy.Index(schema.build())
        self._index.register_tokenizer("english", analyzer.build())
        writer = self._index.writer(heap_size=2_000_000_000, num_threads=cores())
        for row, text in enumerate(texts):
            writer.add_document(tantivy.Document(text=text, row=row))
        writer.commit()
        writer.wait_merging_threads()
        self._index.reload()
        self._searcher = self._index.searcher()

    def search(self, query: str, k: int) -> list[Any]:
        parsed = self._index.parse_query(words_only(query), ["text"])
        hits = self._searcher.search(parsed, k, count=False).hits
        return self._searcher.fast_field_values("row", [address for _, address in hits])


def words_only(query: str) -> str:
    """For peers that would read punctuation and capitals as query syntax."""
    return re.sub(r"[\W_]+", " ", query.lower())


class Glue:
    """What a careful user writes: bm25s, `SentenceTransformer.encode`, `IndexFlatIP` and RRF.

    `sparse` is the keyword index of `texts`, if there is one already.
    """

    def __init__(
        self, texts: Sequence[str], model: str, vectors: Array, sparse: Bm25s | None = None
    ) -> None:
        self.texts = texts
        self.model = model
        self.sparse = sparse or Bm25s(texts)
        self.dense = faiss.IndexFlatIP(vectors.shape[1])
        self.dense.add(vectors)

    def search(self, query: str, k: int = 10, vector: Array | None = None) -> list[int]:
        """`vector` stands in for the query's, where time is not measured."""
        vector = self._embed_query(query) if vector is None else vector
        nearest = self.dense.search(vector[None], min(DEPTH, len(self.texts)))[1][0]
        scores: defaultdict[int, float] = defaultdict(float)
        for leg in (self.sparse.search(query, DEPTH), nearest):
            for rank, row in enumerate(leg.tolist(), 1):
                scores[row] += 1 / (RRF_K + rank)
        return sorted(scores, key=scores.__getitem__, reverse=True)[:k]

    def _embed_query(self, query: str) -> Array:
        vector: Array = encode(self.model, [query])[0]
        return vector


class TunedGlue(Glue):
    """What an expert writes: the same, on an int8 graph, and with a fast scan of many vectors."""

    def use_fast_scan(self, queries: Sequence[str]) -> tuple[float, float]:
        """Refine the shortest list that finds as many neighbours as this package's search does.

        Returns its recall and ours, of the exact neighbours of `queries`.
        """
        vectors = self.dense.reconstruct_n()
        asked = np.stack([self._embed_query(query) for query in queries])
        recall = recall_among(vectors, asked)
        ours = DenseIndex(self.dense.d)
        ours.add(vectors)
        wanted = recall([ours.search(vector, DEPTH).ids for vector in asked])
        # For unit vectors, distance ranks as cosine does, and needs shorter lists.
        self.dense = faiss.index_factory(self.dense.d, f"PQ{self.dense.d // 2}x4fs,RFlat")
        self.dense.train(vectors[:: -(-len(vectors) // TRAINING_VECTORS)])
        self.dense.add(vectors)
        while (reached := recall(self.dense.search(asked, DEPTH)[1])) < wanted - RECALL_SLACK:
            self.dense.k_factor *= 1.25
        return reached, wanted

    def _embed_query(self, query: str) -> Array:
        return quantised(self.model).query(query)
