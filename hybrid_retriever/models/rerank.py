"""Orders hits again by a cross-encoder, which reads the query and a passage together."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hybrid_retriever.documents import Array, Hit
from hybrid_retriever.errors import InputError, ModelError
from hybrid_retriever.models.loading import is_saved_classifier, untrained_weights
from hybrid_retriever.models.local import CALIBRATION_TEXTS, CHECK_TEXTS, LocalModel, Samples
from hybrid_retriever.text.chunking import caption

DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def rerank(reranker: Any, query: str, hits: list[Hit]) -> list[float]:
    """The reranker's score for each hit."""
    if reranker is True or isinstance(reranker, str | Path) or hasattr(reranker, "model_card_data"):
        reranker = _load(DEFAULT_RERANKER if reranker is True else reranker)
    if not callable(reranker):
        raise InputError("rerank must be True, a cross-encoder, or a function of (query, texts)")
    parts = ((caption(hit.title, hit.headings), hit.table_header, hit.text) for hit in hits)
    texts = ["\n".join(filter(None, each)).strip() for each in parts]
    output = reranker(query, texts)
    scores = list(output) if np.iterable(output) else []
    if len(scores) != len(hits) or not all(map(_is_score, scores)):
        raise ModelError("a reranker must give one finite score for each text")
    return list(map(float, scores))


def _is_score(value: Any) -> bool:
    return hasattr(value, "__float__") and np.ndim(value) == 0 and math.isfinite(value)


class CrossEncoderReranker(LocalModel):
    """Scores are the model's logits, whichever path runs it."""

    library_class = "CrossEncoder"

    def __call__(self, query: str, texts: Sequence[str]) -> Array:
        return self._run([(query, text) for text in texts]).reshape(-1)

    def _add_facts(self, model: Any) -> None:
        # The library puts a random head on a model that was saved without one.
        has_random_head = not is_saved_classifier(model) and untrained_weights(model)
        if not hasattr(model, "predict") or has_random_head:
            raise ModelError(
                f"{self.name!r} is no reranker: it has no trained layer that scores a query with "
                f"a text; give a cross-encoder, such as {DEFAULT_RERANKER!r}"
            )
        if model.num_labels != 1:
            raise ModelError(
                f"{self.name!r} is no reranker: it gives a text {model.num_labels} scores, not one"
            )

    def _run_original(self, model: Any, texts: Sequence[Any], **options: Any) -> Array:
        logits = model.predict(
            list(texts),
            activation_fn=lambda x: x,
            show_progress_bar=False,
            **self._truncation(model),
        )
        return np.asarray(logits, np.float32)

    def _samples(self, model: Any) -> Samples:
        checks = [(query, text) for query in CHECK_TEXTS[:2] for text in CHECK_TEXTS]
        expected = self._run_original(model, checks)

        def relative_error(found: Array) -> float:
            return float(np.abs(found.reshape(-1) - expected).mean() / (np.ptp(expected) + 1))

        calibration = [(CALIBRATION_TEXTS[0], text) for text in CALIBRATION_TEXTS]
        return Samples("scores", calibration, checks, relative_error)


@functools.lru_cache(maxsize=4)
def _load(source: Any) -> CrossEncoderReranker:
    return CrossEncoderReranker(str(source) if isinstance(source, Path) else source)
