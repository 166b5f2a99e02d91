"""The `Encoder` protocol, and the `Embedder`, which keeps one model's vectors in an index."""

import logging
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeAlias, runtime_checkable

from xxhash import xxh3_128_digest

from hybrid_retriever import limits
from hybrid_retriever.dense.vectors import unit_vector
from hybrid_retriever.documents import Array, Vector
from hybrid_retriever.errors import EndpointDown, InputError, ModelError
from hybrid_retriever.models.base import (
    PROBE,
    ROLES,
    WINDOW,
    BaseEncoder,
    Keep,
    TextRefused,
    Verify,
    difference,
    signature_of,
)
from hybrid_retriever.models.endpoint import PREFIX
from hybrid_retriever.models.hosted import HostedEncoder
from hybrid_retriever.parallel import ThreadLock, call_with_timeout
from hybrid_retriever.settings import DEFAULT_MODEL, REQUEST_FIELDS, Recipe, Signature, Space
from hybrid_retriever.text.chunking import Chunker
from hybrid_retriever.text.language_detection import sample_evenly, stop_words
from hybrid_retriever.text.tokens import cautious_tokens, estimate_tokens
from hybrid_retriever.timing import stage

log = logging.getLogger(__name__)

SHORT_NAMES = {
    "fast": "ibm-granite/granite-embedding-30m-english",
    "english": DEFAULT_MODEL,
    "multilingual": "ibm-granite/granite-embedding-97m-multilingual-r2",
}
FALLBACK_SECONDS = 10.0  # a search that may fall back waits so long for a hosted model
BACKOFF_SECONDS = 10.0  # after a server fails, searches that may fall back skip it for so long
RECENT_BYTES = 16 << 20  # of queries' vectors that are kept
COMPARED_VECTORS = 3  # of those that were made elsewhere
LEAST_COSINE = 0.95  # to ours; quantising, or another runtime, changes a vector far less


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


class CustomEncoder(BaseEncoder):
    """The user's own `Encoder`, with its output and optional attributes checked."""

    kind, runtime = "custom", "the user's Encoder"

    def __init__(self, encoder: Encoder) -> None:
        self.name, self.source, self.overrides = str(encoder.name), encoder, {}
        self.languages = limits.texts("an encoder's languages", getattr(encoder, "languages", ()))
        limits.refuse_unknown(self.languages, stop_words(), "encoder language")

    @property
    def max_tokens(self) -> int:
        window = getattr(self.source, "max_tokens", WINDOW)
        return limits.whole_number("an encoder's max_tokens", window)

    @property
    def signature(self) -> Signature:
        return signature_of({role: self.embed([PROBE], role, lambda: None)[0] for role in ROLES})

    def count_tokens(self, text: str) -> int:
        return getattr(self.source, "count_tokens", cautious_tokens)(text)

    def embed(self, texts: Sequence[str], role: str, verify: Verify, keep: Any = None) -> Array:
        verify()
        encode = self.source.encode_queries if role == "query" else self.source.encode_documents
        return self._normalised(encode(list(texts)), len(texts))


def recipe_fields(model: ModelLike) -> dict[str, Any]:
    """The fields of a `Recipe` that stand for `model`."""
    if isinstance(model, str | os.PathLike):
        return {"model": _full_name(model), "custom_model": False}
    if model is None:
        return {"model": None, "custom_model": False}
    if isinstance(model, BaseEncoder):
        return recipe_fields(model.source) | model.overrides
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


def load_encoder(source: ModelLike, **overrides: Any) -> BaseEncoder:
    """The one place that chooses between the kinds of encoder."""
    if isinstance(source, BaseEncoder):
        is_ready = overrides.items() <= source.overrides.items()
        return source if is_ready else load_encoder(source.source, **source.overrides | overrides)
    if isinstance(source, Encoder):
        return CustomEncoder(source)
    if isinstance(source, str) and source.startswith(PREFIX):
        return HostedEncoder(source, **overrides)
    if fields := overrides.keys() & REQUEST_FIELDS:
        raise InputError(f"{min(fields)} needs a hosted model")
    from hybrid_retriever.models.transformer import TransformerEncoder  # imports ONNX Runtime

    return TransformerEncoder(source, **overrides)


class RecentVectors:
    """The vectors of the latest queries, which come back as the history of a chat's next ones."""

    def __init__(self) -> None:
        self._vectors: OrderedDict[bytes, Array] = OrderedDict()  # by digest: a text may be long
        self._lock = ThreadLock()

    def get(self, text: str) -> Array | None:
        return self._vectors.get(xxh3_128_digest(text.encode()))

    def put(self, text: str, vector: Array) -> None:
        with self._lock():
            self._vectors[key := xxh3_128_digest(text.encode())] = vector.copy()
            self._vectors.move_to_end(key)
            while len(self._vectors) > RECENT_BYTES // max(vector.nbytes, 1024):
                self._vectors.popitem(last=False)


class Embedder:
    """An index's model. It loads on first use, and is checked against the stored `Space`."""

    def __init__(self, recipe: Recipe, model: ModelLike = None) -> None:
        self.recipe = recipe
        # As the user gave it; None if it is to be loaded by its stored name.
        self.source = _full_name(model) if isinstance(model, str | os.PathLike) else model
        self._encoder: BaseEncoder | None = None
        self._loading = ThreadLock()
        self._accepted: Space | None = None
        self._is_down_until = 0.0
        self.recent = RecentVectors()

    @property
    def encoder(self) -> BaseEncoder:
        if self._encoder is None:
            with self._loading():
                self._encoder = self._encoder or self._load()
        return self._encoder

    @property
    def is_hosted(self) -> bool:
        return self.encoder.kind == "hosted"

    def _load(self) -> BaseEncoder:
        if not self.recipe.model:
            raise InputError.with_advice(
                "this index has no model; ",
                "pass embedding=, or search by keywords",
                "use --mode sparse, or reindex --model",
            )
        source = self.recipe.model if self.source is None else self.source
        if self.recipe.custom_model and isinstance(source, str):
            raise ModelError.with_advice(
                f"this index was built with the Encoder {self.recipe.model!r}; ",
                'pass it as model=, or search with mode="sparse"',
                "only a Python program can supply that; the command can search with --mode sparse",
            )
        return load_encoder(source, **self.recipe.overrides)

    def info(self) -> dict[str, Any]:
        """What runs the model. A custom encoder need not have been passed in."""
        if not self.recipe.model:
            return {"runtime": None, "model_kind": None}
        encoder = CustomEncoder if self.recipe.custom_model else self.encoder
        return {"runtime": encoder.runtime, "model_kind": encoder.kind}

    def chunker(self) -> Chunker:
        size, overlap = self.recipe.passage_tokens, self.recipe.overlap
        if not self.recipe.model:  # no window caps the size that was asked for
            return Chunker(estimate_tokens, max(WINDOW, 2 * (size or 0) + 2), size, overlap)
        return Chunker(self.encoder.count_tokens, self.encoder.max_tokens, size, overlap)

    def portable(self, chunker: Chunker) -> Callable[[], Chunker] | None:
        """A function that makes an equal of this index's `chunker` in another process."""
        count = self.encoder.portable_count if self.recipe.model else estimate_tokens
        return count and partial(Chunker, count, chunker.window, chunker.size, chunker.overlap)

    @stage("embedding")
    def embed(
        self, texts: Sequence[str], space: Space, *, queries: bool, keep: Keep | None = None
    ) -> Array:
        """Unit vectors that are sure to lie in `space`. `keep` gets a hosted model's on arrival."""
        role = "query" if queries else "document"
        texts = self.encoder.without_layout(texts, role)
        vectors = self.encoder.embed(texts, role, partial(self.check, space), keep)
        self._check_dimension(vectors.shape[1], space.dimension)
        return vectors

    def embed_unless_down(
        self, texts: Sequence[str], space: Space, *, queries: bool = True
    ) -> Array | None:
        """None while a hosted model is down. After a failure it is not asked again for a while."""
        if time.monotonic() < self._is_down_until:
            return None
        embed = partial(self.embed, texts, space, queries=queries)
        try:
            # A slow request goes on, as a server may give up loading its model if we hang up.
            return call_with_timeout(embed, FALLBACK_SECONDS) if self.is_hosted else embed()
        except (EndpointDown, TimeoutError, TextRefused) as error:
            if not isinstance(error, TextRefused):
                self._is_down_until = time.monotonic() + BACKOFF_SECONDS
            log.warning("Searching by keywords alone: %s", str(error) or "the model is slow")
            return None

    def space(self, dimension: int | None) -> Space:
        """The space of this model, to store with its first vectors."""
        languages = list(self.encoder.languages)
        if self.recipe.custom_model:  # known by its name, so it is never sent the probe
            return Space(dimension, None, languages)
        signature = self.encoder.signature
        probe = signature["vectors"]["document"]
        self._check_dimension(len(probe), dimension)
        return Space(len(probe), probe, languages, signature)

    def check(self, space: Space, found: Signature | None = None) -> None:
        """Refuse a model other than that of `space`. `found` is a signature that was just taken.

        Names prove nothing: a model has several, and a folder's weights can change.
        """
        if space is self._accepted and not found:
            return
        if space.signature:
            if reason := difference(space.signature, found or self.encoder.signature):
                raise model_mismatch(self.recipe.model, self.encoder.name, reason)
        elif self.encoder.unsuitable:
            raise ModelError(f"the model {self.encoder.name!r} {self.encoder.unsuitable}")
        self._accepted = space

    def _check_dimension(self, found: int, stored: int | None) -> None:
        if stored not in (None, found):
            name = self.encoder.name
            raise ModelError(f"{name!r} gives {found} dimensions; the index has {stored}")


def preloaded_model(name: str, **overrides: Any) -> ModelLike:
    """What to pass as `model`, once it has loaded or its server has answered."""
    embedder = Embedder(Recipe(**recipe_fields(name), **overrides))
    embedder.space(None)
    return embedder.encoder


def model_mismatch(stored: str | None, given: str | None, reason: str = "") -> ModelError:
    how = "has changed since" if stored == given else f"is not {given!r}"
    if reason:
        how += f" ({reason})"
    cause = f"the model of this index, {stored!r}, {how}, and vectors of two models cannot mix"
    return ModelError.needing_reindex(f"{cause}; open it with its own model", "model")


def are_from_model(
    embedder: Embedder, space: Space, texts: Sequence[str], vectors: Sequence[Vector]
) -> bool:
    """Whether vectors that were made elsewhere are from an index's model, judged by a sample."""
    rows = [row for row, text in enumerate(texts) if text.strip()]
    if not rows:
        return True
    # A long text may exceed the model's window, and other code may have cut it elsewhere.
    shorter = sorted(rows, key=lambda row: len(texts[row]))[: len(rows) // 2 + 1]
    sample = sample_evenly(sorted(shorter), COMPARED_VECTORS)
    whole = [texts[row] for row in sample]  # with their layout, as other code embeds them
    made = embedder.encoder.embed(whole, "document", partial(embedder.check, space), None)
    given = [unit_vector("an embedding", vectors[row], None) for row in sample]
    return all(
        len(ours) == len(theirs) and ours @ theirs >= LEAST_COSINE
        for ours, theirs in zip(made, given, strict=True)
    )
