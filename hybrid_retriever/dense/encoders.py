"""What an encoder must do, and the guard that keeps one model's vectors in an index."""

import os
import threading
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np

from hybrid_retriever import limits
from hybrid_retriever.dense.vectors import unit_vectors
from hybrid_retriever.documents import Array, Vector
from hybrid_retriever.errors import InputError, ModelError
from hybrid_retriever.settings import Recipe, Space
from hybrid_retriever.text.chunking import Chunker
from hybrid_retriever.text.languages import stop_words
from hybrid_retriever.text.tokens import estimate_tokens

PROBE = "Invoice 4471 was paid late, so the library closed its harbour branch in March."
SAME_MODEL = 0.98  # least cosine between probes; quantised and exact paths agree to about 0.995
DEFAULT_WINDOW = 512


@runtime_checkable
class Encoder(Protocol):
    """Any source of vectors, such as an embeddings API. An index remembers its `name`.

    It may also have `max_tokens` (default 512) and `count_tokens(text)`, which size the passages,
    and `languages`, a list such as ["english"], if it reads only those.
    """

    @property
    def name(self) -> str: ...

    def encode_documents(self, texts: Sequence[str]) -> Array | Sequence[Vector]: ...

    def encode_queries(self, texts: Sequence[str]) -> Array | Sequence[Vector]: ...


ModelLike: TypeAlias = str | os.PathLike[str] | Encoder | Any  # Any: a loaded SentenceTransformer


def describe(model: ModelLike) -> dict[str, Any]:
    """The fields of a `Recipe` that stand for `model`."""
    if isinstance(model, str | os.PathLike):
        name = os.path.abspath(model) if os.path.isdir(model) else os.fspath(model)
        if not name.strip():
            raise InputError("the model's name is empty; use model=None for keywords only")
        return {"model": name, "custom_model": False}
    if model is None:
        return {"model": None, "custom_model": False}
    if isinstance(model, Encoder) and not isinstance(model, type):
        return {"model": str(model.name), "custom_model": not hasattr(model, "library_class")}
    if hasattr(model, "encode_document") and hasattr(model, "model_card_data"):
        from hybrid_retriever.runtime.models import name_of

        return describe(name_of(model))
    raise InputError(
        "model must be a name, a folder, a SentenceTransformer, None, or an Encoder (an object "
        f"with name, encode_documents and encode_queries), not {type(model).__name__}"
    )


class Embedder:
    """An index's model. It loads on first use, and its output is checked."""

    def __init__(self, recipe: Recipe, model: ModelLike = None) -> None:
        self.recipe = recipe
        self.source = model  # as the user gave it; None if it is to be loaded by its stored name
        self._encoder: Any = model if isinstance(model, Encoder) else None
        self._loading = threading.Lock()
        self._probe: Array | None = None
        self._accepted: Space | None = None

    @property
    def encoder(self) -> Any:
        if self._encoder is None and self.recipe.model:
            if self.recipe.custom_model:
                raise ModelError(
                    f"this index was built with the Encoder {self.recipe.model!r}; "
                    'pass it as model=, or search with mode="sparse"'
                )
            from hybrid_retriever.dense.transformer import TransformerEncoder

            with self._loading:
                source = self.recipe.model if self.source is None else self.source
                if isinstance(source, str | os.PathLike):
                    source = describe(source)["model"]
                self._encoder = self._encoder or TransformerEncoder(source)
        return self._encoder

    def chunker(self) -> Chunker:
        size, overlap = self.recipe.passage_tokens, self.recipe.overlap
        window = getattr(self.encoder, "max_tokens", DEFAULT_WINDOW)
        window = limits.whole_number("an encoder's max_tokens", window)
        if self.encoder is None and size:  # with no model, nothing caps the size that was asked for
            window = max(window, 2 * size + 2)
        count_tokens = getattr(self.encoder, "count_tokens", estimate_tokens)
        return Chunker(count_tokens, window, size, overlap)

    def embed(self, texts: Sequence[str], space: Space, *, queries: bool) -> Array:
        """Unit vectors that are sure to lie in `space`."""
        if self.encoder is None:
            raise InputError("this index has no model; pass embedding=, or search by keywords")
        self.check(space)
        return self._encode(texts, space.dimension, queries)

    def space(self, dimension: int) -> Space:
        """The space of this model, to store with its first vectors."""
        probe = None if self.recipe.custom_model else self._probe_vector().round(4).tolist()
        languages = limits.texts("an encoder's languages", getattr(self.encoder, "languages", ()))
        limits.refuse_unknown(languages, stop_words(), "encoder language")
        return Space(dimension, probe, languages)

    def check(self, space: Space) -> None:
        """Names prove nothing: a model has several, and a folder's weights can change."""
        if space.probe and space is not self._accepted:
            probe = self._probe_vector()
            if len(probe) != len(space.probe) or probe @ space.probe < SAME_MODEL:
                raise other_model(self.recipe.model, self.encoder.name)
            self._accepted = space

    def _probe_vector(self) -> Array:
        if self._probe is None:
            self._probe = self._encode([PROBE], None, queries=False)[0].astype(np.float64)
        return self._probe

    def _encode(self, texts: Sequence[str], dimension: int | None, queries: bool) -> Array:
        encoder = self.encoder
        output = (encoder.encode_queries if queries else encoder.encode_documents)(list(texts))
        try:
            vectors = unit_vectors(f"a vector from {encoder.name!r}", output, dimension)
        except InputError as error:
            raise ModelError(str(error)) from None
        if len(vectors) != len(texts):
            raise ModelError(f"{encoder.name!r} gave {len(vectors)} vectors for {len(texts)} texts")
        return vectors


def other_model(stored: str | None, given: str | None) -> ModelError:
    how = "has changed since" if stored == given else f"is not {given!r}"
    return ModelError(
        f"the model of this index, {stored!r}, {how}, and vectors of two models cannot mix; "
        "open it with its own model, or call reindex(model=...)"
    )
