"""What an encoder must do, and the guard that keeps one model's vectors in an index."""

import logging
import os
import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeGuard, runtime_checkable

import numpy as np

from hybrid_retriever import limits
from hybrid_retriever.dense.vectors import unit_vector, unit_vectors
from hybrid_retriever.documents import Array, Vector
from hybrid_retriever.errors import EndpointDown, InputError, ModelError
from hybrid_retriever.models.endpoint import PREFIX
from hybrid_retriever.models.hosted import HostedEncoder, Keep
from hybrid_retriever.models.signature import (
    FLOAT16_NOISE,
    INT8_NOISE,
    PROBE,
    difference,
    distance,
)
from hybrid_retriever.parallel import ThreadLock
from hybrid_retriever.settings import DEFAULT_MODEL, PROMPTS, Recipe, Signature, Space
from hybrid_retriever.text.chunking import Chunker
from hybrid_retriever.text.language_detection import spread
from hybrid_retriever.text.languages import stop_words
from hybrid_retriever.text.tokens import cautious_tokens, estimate_tokens
from hybrid_retriever.timing import stage

if TYPE_CHECKING:
    from hybrid_retriever.models.transformer import TransformerEncoder

log = logging.getLogger(__name__)

SHORT_NAMES = {
    "fast": "ibm-granite/granite-embedding-30m-english",
    "english": DEFAULT_MODEL,
    "multilingual": "ibm-granite/granite-embedding-97m-multilingual-r2",
}
DEFAULT_WINDOW = 512
REST_SECONDS = 10.0  # for which searches that may fall back leave a failed server alone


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
        return {"model": _full_name(model), "custom_model": False}
    if model is None:
        return {"model": None, "custom_model": False}
    if _is_transformer_encoder(model):
        return {"model": _full_name(model.name), "custom_model": False, **model.overrides}
    if isinstance(model, Encoder) and not isinstance(model, type):
        return {"model": str(model.name), "custom_model": True}
    if hasattr(model, "encode_document") and hasattr(model, "truncate_dim"):
        from hybrid_retriever.models.loading import name_of
        from hybrid_retriever.models.transformer import settings_of

        name = name_of(model)
        name = os.path.abspath(name) if os.path.isdir(name) else name
        return {"model": name, "custom_model": False, **settings_of(model)}
    raise InputError(
        "model must be a name, a folder, a SentenceTransformer, None, or an Encoder (an object "
        f"with name, encode_documents and encode_queries), not {type(model).__name__}"
    )


def _full_name(model: str | os.PathLike[str]) -> str:
    """A name on the hub, or a folder's absolute path."""
    name = os.fspath(model)
    if not name.strip():
        raise InputError("the model's name is empty; use model=None for keywords only")
    if isinstance(model, str) and name.startswith(PREFIX):
        if not name.removeprefix(PREFIX).strip():
            raise InputError(f"name the hosted model, as in '{PREFIX}text-embedding-3-small'")
        return name
    if isinstance(model, str) and name in SHORT_NAMES:
        if any(os.path.exists(f"{name}/{file}") for file in ("modules.json", "config.json")):
            raise InputError(
                f"{name!r} is both a short name and a model's folder here; "
                f"write {SHORT_NAMES[name]!r} or './{name}'"
            )
        return SHORT_NAMES[name]
    return os.path.abspath(name) if os.path.isdir(name) or name in SHORT_NAMES else name


def _is_transformer_encoder(model: Any) -> TypeGuard["TransformerEncoder"]:
    """Asking by type would import the runtime, which keyword search does without."""
    return isinstance(model, Encoder) and hasattr(model, "library_class")


class Embedder:
    """An index's model. It loads on first use, and its output is checked."""

    def __init__(self, recipe: Recipe, model: ModelLike = None) -> None:
        self.recipe = recipe
        # As the user gave it; None if it is to be loaded by its stored name.
        self.source = _full_name(model) if isinstance(model, str | os.PathLike) else model
        self._encoder: Any = None
        self._loading = ThreadLock()
        self._probe: Array | None = None
        self._accepted: Space | None = None
        self._is_down_until = 0.0

    @property
    def encoder(self) -> Any:
        if self._encoder is None and self.recipe.model:
            with self._loading():
                if self._encoder is None:
                    self._encoder = self._load()
        return self._encoder

    @property
    def is_hosted(self) -> bool:
        source = self.recipe.model if self.source is None else self.source
        is_prefixed = isinstance(source, str) and source.startswith(PREFIX)
        return is_prefixed and not self.recipe.custom_model

    def _load(self) -> Any:
        source = self.recipe.model if self.source is None else self.source
        overrides = self.recipe.overrides
        if _is_transformer_encoder(source) and not overrides.items() <= source.overrides.items():
            source, overrides = source.source, source.overrides | overrides
        if isinstance(source, Encoder):
            return source
        if self.recipe.custom_model:
            raise ModelError.with_cure(
                f"this index was built with the Encoder {self.recipe.model!r}; ",
                'pass it as model=, or search with mode="sparse"',
                "only a Python program can supply that; the command can search with --mode sparse",
            )
        if self.is_hosted:
            return HostedEncoder(str(source), *(overrides.get(name, "") for name in PROMPTS))
        from hybrid_retriever.models.transformer import TransformerEncoder

        return TransformerEncoder(source, **overrides)

    def chunker(self) -> Chunker:
        size, overlap = self.recipe.passage_tokens, self.recipe.overlap
        window = getattr(self.encoder, "max_tokens", DEFAULT_WINDOW)
        window = limits.whole_number("an encoder's max_tokens", window)
        if self.encoder is None and size:  # with no model, nothing caps the size that was asked for
            window = max(window, 2 * size + 2)
        # An encoder cuts or refuses what is too long, so a guess for it must err on the high side.
        guess = estimate_tokens if self.encoder is None else cautious_tokens
        count_tokens = getattr(self.encoder, "count_tokens", guess)
        return Chunker(count_tokens, window, size, overlap)

    @stage("embedding")
    def embed(
        self, texts: Sequence[str], space: Space, *, queries: bool, keep: Keep | None = None
    ) -> Array:
        """Unit vectors that are sure to lie in `space`. `keep` gets a hosted model's on arrival."""
        if self.encoder is None:
            cures = (
                "pass embedding=, or search by keywords",
                "use --mode sparse, or reindex --model",
            )
            raise InputError.with_cure("this index has no model; ", *cures)
        if self.is_hosted:
            role, check = "query" if queries else "document", partial(self.check_probe, space)
            vectors: Array = self.encoder.encode(texts, role, check, keep)
            return vectors
        self.check(space)
        return self._encode(texts, space.dimension, queries)

    def embed_unless_down(
        self, texts: Sequence[str], space: Space, *, queries: bool = True
    ) -> Array | None:
        """None while a hosted model is down. Not every search waits to find that out."""
        if time.monotonic() < self._is_down_until:
            return None
        try:
            return self.embed(texts, space, queries=queries)
        except EndpointDown as error:
            self._is_down_until = time.monotonic() + REST_SECONDS
            log.warning("Searching by keywords alone: %s", error)
            return None

    def space(self, dimension: int | None) -> Space:
        """The space of this model, to store with its first vectors."""
        languages = limits.texts("an encoder's languages", getattr(self.encoder, "languages", ()))
        limits.refuse_unknown(languages, stop_words(), "encoder language")
        if self.recipe.custom_model:
            return Space(dimension, None, languages)
        if self.is_hosted:
            signature = self._signature()
            probe = signature["vectors"]["document"]
            self.check_probe(Space(dimension), probe)
            return Space(len(probe), probe, languages, signature)
        probe = self._probe_vector().round(4).tolist()
        return Space(dimension, probe, languages, self._signature())

    def check(self, space: Space) -> None:
        """Names prove nothing: a model has several, and a folder's weights can change."""
        if space is self._accepted:
            return
        if space.probe:
            if reason := self._difference(space.probe, space.signature):
                raise other_model(self.recipe.model, self.encoder.name, reason)
        elif _is_transformer_encoder(self.encoder) and self.encoder.flaw:
            raise ModelError(f"the model {self.encoder.name!r} {self.encoder.flaw}")
        self._accepted = space

    def check_probe(self, space: Space, probe: Vector) -> None:
        """`probe` is what a hosted model has just made of the fixed text."""
        name = self.encoder.name
        if space.probe and distance(space.probe, probe) > INT8_NOISE:
            raise other_model(self.recipe.model, name, "it gives a document another vector")
        if space.dimension not in (None, len(probe)):
            raise ModelError(
                f"{name!r} gives {len(probe)} dimensions; the index has {space.dimension}"
            )

    def _difference(self, probe: list[float], signature: Signature | None) -> str | None:
        if signature:
            return difference(signature, self._signature())
        # The probe may have been quantised: allow it a few times what that costs this model.
        exact = self._signature()["vectors"]["document"]
        noise = INT8_NOISE
        if getattr(self.encoder, "runtime", "").endswith("int8"):
            noise = min(noise, 3 * distance(exact, self._probe_vector()) + FLOAT16_NOISE)
        return "it gives a document another vector" if distance(probe, exact) > noise else None

    def _signature(self) -> Signature:
        if _is_transformer_encoder(self.encoder) or isinstance(self.encoder, HostedEncoder):
            return self.encoder.signature
        query = self._encode([PROBE], None, queries=True)[0]
        vectors = {"query": query.tolist(), "document": self._probe_vector().tolist()}
        return Signature(vectors=vectors, noise=INT8_NOISE, settings={})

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


def tried_model(name: str, **prompts: Any) -> ModelLike:
    """What to pass as `model`, once it has loaded or its server has answered."""
    embedder = Embedder(Recipe(**describe(name), **prompts))
    if not embedder.is_hosted:
        return embedder.encoder
    embedder.space(None)
    return name


def other_model(stored: str | None, given: str | None, reason: str = "") -> ModelError:
    how = "has changed since" if stored == given else f"is not {given!r}"
    if reason:
        how += f" ({reason})"
    cause = f"the model of this index, {stored!r}, {how}, and vectors of two models cannot mix"
    return ModelError.needing_reindex(f"{cause}; open it with its own model", "model")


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
