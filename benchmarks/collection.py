"""A BEIR folder, and what the sections build from it: each once, and only on demand."""

import dataclasses
import random
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

from benchmarks.peers import joined
from benchmarks.vectors import EDITION, MINILM, CachedEncoder, cache_folder, plain_vectors
from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.documents import Array
from hybrid_retriever.evaluation.label_files import CorpusFile, Labels, read_beir, read_queries
from hybrid_retriever.evaluation.metrics import RankingScorer
from hybrid_retriever.store.catalogue import FORMAT

PEERS = ("tuned-glue", "glue", "bm25s", "bm25q", "tantivy", "lancedb")
BLOCK = 50_000  # vectors derived at a time


@dataclass
class Collection:
    folder: Path
    model: str = MINILM
    sample: int = 100_000  # documents to embed; the vectors of any others are derived
    most_queries: int = 300
    most_indexed: int = 400  # documents in the timed indexing job
    without: Sequence[str] = ()

    def has(self, peer: str) -> bool:
        return peer not in self.without and bool(find_spec("bm25s" if "glue" in peer else peer))

    @cached_property
    def size(self) -> int:
        return len(CorpusFile(self.folder / "corpus.jsonl"))

    @cached_property
    def documents(self) -> list[Document]:
        return list(CorpusFile(self.folder / "corpus.jsonl"))

    @cached_property
    def texts(self) -> list[str]:
        return [joined(document.title, document.text) for document in self.documents]

    @cached_property
    def labels(self) -> Labels:
        """The judged queries or, with no judgements, all."""
        if (self.folder / "qrels").exists():
            return Labels(*read_beir(self.folder)[1:])
        return Labels(read_queries(self.folder / "queries.jsonl"), {})

    def queries(self, prefix: str = "") -> dict[str, str]:
        """A seeded sample of the queries whose ids start with `prefix`."""
        items = [item for item in self.labels.queries.items() if item[0].startswith(prefix)]
        return dict(random.Random(0).sample(items, min(len(items), self.most_queries)))

    @cached_property
    def warm_up(self) -> list[str]:
        """Texts to search before the clock starts. None is a query, so no cache can help."""
        return [" ".join(query.split()[::-1]) + " a" for query in self.queries().values()][:20]

    def ndcg(self, queries: Iterable[str], rankings: Iterable[Sequence[str]]) -> float:
        """The mean nDCG@10 of a list of document ids for each query id."""
        scorer = RankingScorer([self.labels.qrels[query] for query in queries], 10)
        return float(scorer.score(rankings)["ndcg"].mean())

    def quality(self, queries: Iterable[str], rankings: Iterable[Sequence[str]]) -> str:
        return f"nDCG@10 {self.ndcg(queries, rankings):.3f}" if self.labels.qrels else ""

    def ids(self, rows: Iterable[int]) -> list[str]:
        return [self.documents[row].id for row in rows]

    @property
    def is_derived(self) -> bool:
        return self.size > self.sample

    @cached_property
    def real_vectors(self) -> Array:
        """Ours, for the sample."""
        vectors = CachedEncoder(self.model).encode_documents(self.texts[: self.sample])
        return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))

    @cached_property
    def vectors(self) -> Array:
        """One a document: from sentence-transformers or, for all systems alike, derived."""
        if not self.is_derived:
            return plain_vectors(self.model, self.texts)
        return derive(self.real_vectors, self.size)

    @cached_property
    def cache(self) -> Path:
        corpus = (self.folder / "corpus.jsonl").resolve()
        key = corpus, corpus.stat().st_mtime_ns, self.model, min(self.sample, self.size)
        digest = xxh3_64_hexdigest(repr((key, FORMAT, EDITION)).encode())
        return cache_folder() / f"{corpus.parent.name}-{digest}"

    @property
    def index(self) -> Path:
        """Our index, which stays between runs. Each document has a random `draw` to filter on."""
        if not (self.cache / "index").exists():
            self.build()
        return self.cache / "index"

    def build(self) -> float:
        """Replace the index. Returns the seconds that took, with every vector made beforehand."""
        encoder, unfinished = CachedEncoder(self.model), self.cache / "unfinished"
        for folder in (unfinished, self.cache / "index"):
            shutil.rmtree(folder, ignore_errors=True)
        documents = list(self._to_index())
        with HybridRetriever(model=encoder) as rehearsal:  # fills the cache, and compiles kernels
            rehearsal.add(documents[:100] if self.is_derived else documents)
        start = time.perf_counter()
        with HybridRetriever(unfinished, model=encoder) as retriever:
            retriever.add(documents)
        seconds = time.perf_counter() - start
        unfinished.rename(self.cache / "index")
        return seconds

    def _to_index(self) -> Iterator[Document]:
        rng = random.Random(0)
        for row, document in enumerate(self.documents):
            embedding = self.vectors[row] if self.is_derived else None
            yield dataclasses.replace(
                document, metadata={"draw": rng.random()}, embedding=embedding
            )


def derive(real: Array, size: int) -> Array:
    """`real`, then blends of two of them each, with the same mean and covariance."""
    rng, mean = np.random.default_rng(0), real.mean(axis=0)
    vectors = np.empty((size, real.shape[1]), np.float32)
    vectors[: len(real)] = real
    for first in range(len(real), size, BLOCK):
        block = vectors[first : first + BLOCK]
        one, other = real[rng.integers(len(real), size=(2, len(block)))] - mean
        angle = rng.uniform(0, np.pi / 2, (len(block), 1)).astype(np.float32)
        block[:] = mean + np.cos(angle) * one + np.sin(angle) * other
        block /= np.linalg.norm(block, axis=1, keepdims=True)
    return vectors
