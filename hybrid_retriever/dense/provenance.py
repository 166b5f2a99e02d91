"""Tells whether vectors that were made elsewhere are from an index's model."""

from collections.abc import Sequence

from hybrid_retriever.dense.encoders import Embedder
from hybrid_retriever.dense.vectors import unit_vector
from hybrid_retriever.documents import Vector
from hybrid_retriever.settings import Space
from hybrid_retriever.text.census import spread

SAMPLE = 3
LEAST_COSINE = 0.95  # quantising, or another runtime, costs a model far less


def are_by_model(
    embedder: Embedder, space: Space, texts: Sequence[str], vectors: Sequence[Vector]
) -> bool:
    rows = [row for row, text in enumerate(texts) if text.strip()]
    if not rows:
        return True
    # A long text may be past the model's window, and who made its vector may have cut it anywhere.
    shorter = sorted(rows, key=lambda row: len(texts[row]))[: len(rows) // 2 + 1]
    sample = spread(sorted(shorter), SAMPLE)
    made = embedder.embed([texts[row] for row in sample], space, queries=False)
    given = [unit_vector("an embedding", vectors[row], None) for row in sample]
    return all(
        len(ours) == len(theirs) and ours @ theirs >= LEAST_COSINE
        for ours, theirs in zip(made, given, strict=True)
    )
