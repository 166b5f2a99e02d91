"""Vectors kept on disk between runs, so that only the timed work embeds anything twice."""

import functools
import os
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from xxhash import xxh3_128_digest

from hybrid_retriever.documents import Array
from hybrid_retriever.models.base import WINDOW
from hybrid_retriever.models.transformer import TransformerEncoder

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
EDITION = 3  # of our cached vectors; raise it when they move by more than the noise of int8
BATCH = 512  # texts embedded between commits; an interrupted run loses no more


def cache_folder() -> Path:
    chosen = os.environ.get("HYBRID_RETRIEVER_BENCHMARKS")
    folder = Path(chosen or platformdirs.user_cache_dir("hybrid-retriever-benchmarks"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cached(
    model: str, path: str, texts: Sequence[str], encode: Callable[[list[str]], Array]
) -> Array:
    """`encode(texts)`, computed once for each model, path that runs it, and text."""
    keys = {text: xxh3_128_digest(repr((model, path, text)).encode()) for text in texts}
    with closing(sqlite3.connect(cache_folder() / "vectors.db", timeout=60)) as database:
        database.execute("CREATE TABLE IF NOT EXISTS vectors (key PRIMARY KEY, vector)")

        def stored(text: str) -> Any:
            query = "SELECT vector FROM vectors WHERE key = ?"
            return database.execute(query, (keys[text],)).fetchone()

        missing = sorted((text for text in keys if not stored(text)), key=len)  # little padding
        for first in range(0, len(missing), BATCH):
            batch = missing[first : first + BATCH]
            vectors = np.asarray(encode(batch), np.float32)
            rows = [(keys[t], vector.tobytes()) for t, vector in zip(batch, vectors, strict=True)]
            with database:
                database.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows)
        return np.stack([np.frombuffer(stored(text)[0], np.float32) for text in texts])


@functools.cache
def transformer(model: str) -> Any:
    """The plain `SentenceTransformer`, with our window, in the precision that is fastest here."""
    import torch
    from sentence_transformers import SentenceTransformer

    loaded = SentenceTransformer(model, device="cpu")
    loaded.max_seq_length = min(loaded.max_seq_length, WINDOW)
    has_bf16 = torch.cpu._is_avx512_bf16_supported()
    return loaded if has_bf16 else loaded.float()


def encode(model: str, texts: Sequence[str], prompt: str = "") -> Array:
    """Unit vectors from sentence-transformers, never from the cache."""
    vectors = transformer(model).encode(
        list(texts), prompt=prompt, normalize_embeddings=True, show_progress_bar=False
    )
    return np.asarray(vectors, np.float32)


def plain_vectors(model: str, texts: Sequence[str]) -> Array:
    """`encode`, through the cache."""
    return cached(model, "sentence-transformers", texts, functools.partial(encode, model))


class CachedEncoder(TransformerEncoder):
    """This package's encoder, through the cache. Pass it as `model=`."""

    def _run(self, texts: Sequence[Any], **options: Any) -> Array:
        path = f"{self.runtime}, recipe {EDITION}, {options['role']}"
        return cached(self.name, path, texts, functools.partial(super()._run, **options))


class ExactEncoder(TransformerEncoder):
    """The same passages and prompts, but unquantised vectors from sentence-transformers."""

    def _run(self, texts: Sequence[Any], **options: Any) -> Array:
        return plain_vectors(self.name, list(map(str, self._inputs(texts, **options))))
