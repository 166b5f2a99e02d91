"""A folder of documents and queries, and what the sections build from it: each once, on demand.

The folder is in BEIR's layout, or has `files/` and `questions.jsonl`, as `documents.py` describes.
"""

import dataclasses
import json
import random
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from benchmarks.peers import joined
from benchmarks.vectors import EDITION, MINILM, CachedEncoder, cache_folder
from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.documents import Array
from hybrid_retriever.evaluation.label_files import CorpusFile, Labels, read_beir, read_queries
from hybrid_retriever.evaluation.metrics import RankingScorer
from hybrid_retriever.models.encoders import Embedder
from hybrid_retriever.readers import read
from hybrid_retriever.settings import Recipe
from hybrid_retriever.store.catalogue import FORMAT

# Each peer, and the module that it needs.
PEERS = {
    "qdrant-edge": "qdrant_edge",
    "lancedb": "lancedb",
    "tuned-glue": "bm25s",
    "glue": "bm25s",
    "bm25s": "bm25s",
    "bm25q": "bm25q",
    "tantivy": "tantivy",
}
BLOCK = 50_000  # vectors derived at a time


class Chunk(NamedTuple):
    """One of our passages, for a peer to index."""

    id: str  # its document's
    start: int
    text: str  # under its title, headings and table header
    encoder_input: str


@dataclass
class Collection:
    folder: Path
    model: str = MINILM
    sample: int = 300_000  # documents to embed; the vectors of any others are derived
    most_queries: int = 300
    most_indexed: int = 500  # passages in the timed indexing job
    without: Sequence[str] = ()

    def has(self, peer: str) -> bool:
        return peer not in self.without and bool(find_spec(PEERS[peer]))

    @cached_property
    def files(self) -> list[Path]:
        """None in a BEIR folder."""
        return sorted(filter(Path.is_file, self.folder.glob("files/**/*")))

    @cached_property
    def size(self) -> int:
        return len(self.files or CorpusFile(self.folder / "corpus.jsonl"))

    @cached_property
    def documents(self) -> list[Document]:
        if self.files:
            return list(read(self.folder / "files"))
        return list(CorpusFile(self.folder / "corpus.jsonl"))

    @cached_property
    def texts(self) -> list[str]:
        return [joined(document.title, document.text) for document in self.documents]

    @cached_property
    def labels(self) -> Labels:
        """The judged queries or, with no judgements, all."""
        if self.files:
            rows = map(json.loads, (self.folder / "questions.jsonl").read_bytes().splitlines())
            return Labels({str(number): row["question"] for number, row in enumerate(rows)}, {})
        if (self.folder / "qrels").exists():
            return Labels(*read_beir(self.folder)[1:])
        return Labels(read_queries(self.folder / "queries.jsonl"), {})

    def queries(self, prefix: str = "") -> dict[str, str]:
        """A seeded sample of the queries whose ids start with `prefix`."""
        items = [item for item in self.labels.queries.items() if item[0].startswith(prefix)]
        return dict(random.Random(0).sample(items, min(len(items), self.most_queries)))

    @cached_property
    def warm_up(self) -> list[str]:
        """Texts to search before the clock starts. None is a query, so no cache can answer one."""
        return [" ".join(query.split()[::-1]) + " a" for query in self.queries().values()][:20]

    def ndcg(self, queries: Iterable[str], rankings: Iterable[Sequence[str]]) -> float:
        """The mean nDCG@10 of a list of document ids for each query id."""
        scorer = RankingScorer([self.labels.qrels[query] for query in queries], 10)
        return float(scorer.score(rankings)["ndcg"].mean())

    def quality(self, queries: Iterable[str], rankings: Iterable[Sequence[str]]) -> str:
        return f"nDCG@10 {self.ndcg(queries, rankings):.3f}" if self.labels.qrels else ""

    @property
    def is_derived(self) -> bool:
        return self.size > self.sample

    @cached_property
    def encoder(self) -> CachedEncoder:
        return CachedEncoder(self.model)

    def split(self, documents: Iterable[Document]) -> Iterator[Chunk]:
        """The passages that get a vector in our index."""
        chunker = Embedder(Recipe(self.model), self.encoder).chunker()
        for document in documents:
            for passage in chunker.split(document):
                if given := chunker.encoder_input(document, passage):
                    above = " > ".join(filter(None, (document.title, *passage.headings)))
                    text = joined(passage.table_header, document.text[passage.start : passage.end])
                    yield Chunk(document.id, passage.start, joined(above, text), given)

    @cached_property
    def chunks(self) -> list[Chunk]:
        """What the peers index. A document with a derived vector is one passage."""
        if self.is_derived:
            pairs = zip(self.documents, self.texts, strict=True)
            return [Chunk(document.id, 0, text, text) for document, text in pairs]
        if not (file := self.cache / "chunks.json").exists():
            file.write_text(json.dumps(list(self.split(self.documents))))
        return [Chunk(*row) for row in json.loads(file.read_bytes())]

    @cached_property
    def real_vectors(self) -> Array:
        chunks = self.chunks[: self.sample] if self.is_derived else self.chunks
        vectors = self.encoder.encode_documents([chunk.encoder_input for chunk in chunks])
        return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))

    @cached_property
    def vectors(self) -> Array:
        """One for each chunk, and the same for every system."""
        return derive(self.real_vectors, len(self.chunks))

    @cached_property
    def cache(self) -> Path:
        folder = self.folder.resolve()
        times = [file.stat().st_mtime_ns for file in self.files or [folder / "corpus.jsonl"]]
        key = folder, times, self.model, min(self.sample, self.size), FORMAT, EDITION
        cache = cache_folder() / f"{folder.name}-{xxh3_64_hexdigest(repr(key).encode())}"
        cache.mkdir(exist_ok=True)
        return cache

    def folder_for(self, peer: str) -> Path:
        """Where a peer keeps its index of these vectors between runs."""
        return self.cache / f"{peer}-{xxh3_64_hexdigest(self.vectors.data)}"

    @property
    def index(self) -> Path:
        """Our index, which stays between runs. Each document has a random `draw` to filter on."""
        if not (self.cache / "index").exists():
            self.build()
        return self.cache / "index"

    def build(self) -> float:
        """Replace the index. Returns the seconds that took, with every vector made beforehand."""
        unfinished = self.cache / "unfinished"
        for folder in (unfinished, self.cache / "index"):
            shutil.rmtree(folder, ignore_errors=True)
        (self.cache / "chunks.json").unlink(missing_ok=True)
        documents = list(self._to_index())
        with HybridRetriever(model=self.encoder) as rehearsal:  # compiles the kernels
            rehearsal.add(documents[:1])
        start = time.perf_counter()
        with HybridRetriever(unfinished, model=self.encoder) as retriever:
            retriever.add(documents)
        seconds = time.perf_counter() - start
        unfinished.rename(self.cache / "index")
        return seconds

    def _to_index(self) -> Iterator[Document]:
        rng, vectors = random.Random(0), self.vectors
        for row, document in enumerate(self.documents):
            metadata = {**document.metadata, "draw": rng.random()}
            embedding = vectors[row] if self.is_derived else None
            yield dataclasses.replace(document, metadata=metadata, embedding=embedding)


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
