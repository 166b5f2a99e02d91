"""The embedded engines, set up for speed. A search takes a query's text and vector, and gives rows.

Each fetches the texts of its hits, as this package does. An index in `folder` is used again.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

from benchmarks.peers import DEPTH, RRF_K, words_only
from hybrid_retriever.documents import Array


class Qdrant:
    """qdrant-edge, with its own BM25 and RRF: one segment, all in memory, and HNSW on int8 vectors.

    At the same recall, float32 vectors and the default graph were slower, and 4 bits no faster.
    Its library has no network code, so there is no telemetry to turn off.
    """

    BATCH = 2_000  # points

    def __init__(self, texts: Sequence[str], vectors: Array, folder: Path) -> None:
        import qdrant_edge as edge

        self._edge = edge
        length = mean(len(text.split()) for text in texts)
        self._bm25 = edge.Bm25(edge.Bm25Config(avg_len=length, language="english"))
        if not (folder / "complete").exists():
            self._build(texts, vectors, folder)
        self._shard = edge.EdgeShard.load(str(folder / "shard"))
        self.ef = DEPTH

    def nearest(self, vector: Array) -> list[int]:
        """The dense leg alone."""
        leg = self._dense_leg(vector)
        request = self._edge.QueryRequest(DEPTH, query=leg.query, params=leg.params)
        return [point.id for point in self._shard.query(request)]

    def search(self, query: str, vector: Array, k: int) -> list[int]:
        edge = self._edge
        keywords = edge.Query.Nearest(self._bm25.embed_query(query), using="sparse")
        legs = [edge.Prefetch(DEPTH, query=keywords), self._dense_leg(vector)]
        request = edge.QueryRequest(
            k, query=edge.Fusion.Rrf(RRF_K), prefetches=legs, with_payload=True
        )
        return [point.id for point in self._shard.query(request) if point.payload]

    def _dense_leg(self, vector: Array) -> Any:
        edge = self._edge
        rescored = edge.QuantizationSearchParams(rescore=True, oversampling=1.5)
        return edge.Prefetch(
            DEPTH,
            query=edge.Query.Nearest(vector.tolist(), using="dense"),
            params=edge.SearchParams(hnsw_ef=self.ef, quantization=rescored),
        )

    def _build(self, texts: Sequence[str], vectors: Array, folder: Path) -> None:
        edge = self._edge
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "shard").mkdir(parents=True)
        config = edge.EdgeConfig(
            vectors={"dense": edge.EdgeVectorParams(vectors.shape[1], edge.Distance.Dot)},
            sparse_vectors={"sparse": edge.EdgeSparseVectorParams(modifier=edge.Modifier.Idf)},
            quantization_config=edge.ScalarQuantizationConfig(
                edge.ScalarType.Int8, memory=edge.Memory.Pinned
            ),
            hnsw_config=edge.HnswIndexConfig(m=32, ef_construct=200, full_scan_threshold=10_000),
            optimizers=edge.EdgeOptimizersConfig(
                default_segment_number=1, max_segment_size=100_000_000
            ),
            payload_memory=edge.Memory.Cached,
            max_search_threads=1,  # a pool costs one query more than it saves
            wal_enabled=False,
        )
        shard = edge.EdgeShard.create(str(folder / "shard"), config)

        def point(row: int) -> Any:
            both = {"dense": vectors[row].tolist(), "sparse": self._bm25.embed_document(texts[row])}
            return edge.Point(row, both, {"text": texts[row]})

        for first in range(0, len(texts), self.BATCH):
            rows = range(len(texts))[first : first + self.BATCH]
            shard.update(edge.UpdateOperation.upsert_points(list(map(point, rows))))
        shard.optimize()
        shard.flush()
        shard.close()
        (folder / "complete").touch()


class Lance:
    """LanceDB's hybrid search with RRF."""

    INDEX_FROM = 20_000  # rows; from here it gets an approximate index, whatever its recall

    def __init__(self, texts: Sequence[str], vectors: Array, folder: Path) -> None:
        import lancedb
        import pyarrow as pa
        from lancedb.index import FTS, IvfSq

        database = lancedb.connect(folder)
        if not (folder / "complete").exists():
            column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
            rows = pa.table({"row": np.arange(len(texts)), "text": texts, "vector": column})
            table = database.create_table("passages", rows, mode="overwrite")
            table.create_index("text", config=FTS())
            if len(texts) >= self.INDEX_FROM:
                table.create_index("vector", config=IvfSq())
            (folder / "complete").touch()
        self._table = database.open_table("passages")

    def nearest(self, vector: Array) -> list[int]:
        """The dense leg alone."""
        return list(self._table.search(vector).limit(DEPTH).to_arrow()["row"].to_pylist())

    def search(self, query: str, vector: Array, k: int) -> list[int]:
        search = self._table.search(query_type="hybrid").vector(vector).text(words_only(query))
        # Its limit is also each leg's depth, which spares it work.
        return list(search.select(["row", "text"]).limit(k).to_arrow()["row"].to_pylist())
