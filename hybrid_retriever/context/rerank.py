"""Orders hits again by a cross-encoder, which reads the query and a passage together."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hybrid_retriever.documents import Array, Hit, LegRank
from hybrid_retriever.errors import InputError, ModelError
from hybrid_retriever.runtime import samples
from hybrid_retriever.runtime.models import Model
from hybrid_retriever.text.chunking import caption

DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def rerank(reranker: Any, query: str, hits: list[Hit], least: float | None) -> list[int]:
    """Give `hits` the reranker's scores. Return the positions of those that stay, best first."""
    if reranker is True or isinstance(reranker, str | Path) or hasattr(reranker, "model_card_data"):
        reranker = _load(DEFAULT_RERANKER if reranker is True else reranker)
    if not callable(reranker):
        raise InputError("rerank must be True, a cross-encoder, or a function of (query, texts)")
    texts = [f"{caption(hit.title, hit.headings)}\n{hit.text}".strip() for hit in hits]
    output = reranker(query, texts)
    scores = list(output) if np.iterable(output) else []
    if len(scores) != len(hits) or not all(map(_is_score, scores)):
        raise ModelError("a reranker must give one finite score for each text")
    order = sorted(range(len(hits)), key=lambda position: -float(scores[position]))
    for rank, position in enumerate(order, 1):
        hit = hits[position]
        hit.score = float(scores[position])
        hit.legs["rerank"] = LegRank(rank, hit.score)
    return [position for position in order if least is None or scores[position] >= least]


def _is_score(value: Any) -> bool:
    return hasattr(value, "__float__") and np.ndim(value) == 0 and math.isfinite(value)


class CrossEncoderReranker(Model):
    """Scores are the model's logits, whichever path runs it."""

    library_class = "CrossEncoder"

    def __call__(self, query: str, texts: Sequence[str]) -> Array:
        return self._run([(query, text) for text in texts]).reshape(-1)

    def _run_original(self, model: Any, texts: Sequence[Any], **options: Any) -> Array:
        logits = model.predict(list(texts), activation_fn=lambda x: x, show_progress_bar=False)
        return np.asarray(logits, np.float32)

    def _write_graph(self, model: Any, file: Path) -> str | None:
        from hybrid_retriever.runtime.compiler import compile_model

        checks = [(query, text) for query in samples.CHECKS[:2] for text in samples.CHECKS]
        expected = self._run_original(model, checks)

        def relative_error(found: Array) -> float:
            return float(np.abs(found.reshape(-1) - expected).mean() / (np.ptp(expected) + 1))

        calibration = [(samples.CALIBRATION[0], text) for text in samples.CALIBRATION]
        tokenizer = self._truncating_tokenizer()
        return compile_model(model, "scores", tokenizer, calibration, checks, relative_error, file)


@functools.lru_cache(maxsize=4)
def _load(source: Any) -> CrossEncoderReranker:
    return CrossEncoderReranker(str(source) if isinstance(source, Path) else source)
