"""What every kind of encoder provides, and the signature by which an index recognises its model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from hybrid_retriever.dense.vectors import unit_vectors
from hybrid_retriever.documents import Array, Vector
from hybrid_retriever.errors import InputError, ModelError
from hybrid_retriever.settings import Signature
from hybrid_retriever.text.tokens import cautious_tokens

PROBE = "Invoice 4471 was paid late, so the library closed its harbour branch in March."
ROLES = ("query", "document")
WINDOW = 512  # tokens; attention is quadratic, and long passages dilute a vector

# How far, as 1 - cosine, two runs of one model may lie apart.
FLOAT32_NOISE = 1e-4
FLOAT16_NOISE = 2e-3
INT8_NOISE = 0.02


class TextRefused(ModelError):
    """A text that a hosted model's server does not take, though it takes others."""


Outcome = Array | TextRefused
ModelKind = Literal["compiled", "torch", "hosted", "custom"]
Verify = Callable[..., object]  # raises unless the model, or a given signature, is the index's
Keep = Callable[[int, list[Outcome]], object]  # given a finished group of texts, and its first row


class BaseEncoder(ABC):
    """A local transformer, a hosted model or the user's own `Encoder`."""

    name: str
    kind: ModelKind
    runtime: str  # the kind in detail, for people to read
    source: Any  # a name or an object, from which it can be loaded again
    overrides: dict[str, Any]  # the fields of a `Recipe` that replace the model's own settings
    languages: Sequence[str] = ()  # that it reads; empty for any
    unsuitable: str | None = None  # why a new index must not use it
    portable_count: Callable[[str], int] | None = None  # `count_tokens`, for another process

    @property
    @abstractmethod
    def max_tokens(self) -> int:
        """What the window leaves for a passage, beside the prompt and the special tokens."""

    @property
    @abstractmethod
    def signature(self) -> Signature: ...

    @abstractmethod
    def embed(self, texts: Sequence[str], role: str, verify: Verify, keep: Keep | None) -> Array:
        """Unit vectors, of a model that `verify` has accepted."""

    def without_layout(self, texts: Sequence[str], role: str) -> Sequence[str]:
        """What `embed` is given. A model that is not run here may read layout, so it gets all."""
        return texts

    def count_tokens(self, text: str) -> int:
        """An encoder cuts or refuses what is too long, so an estimate errs on the high side."""
        return cautious_tokens(text)

    def _normalised(self, output: Any, count: int) -> Array:
        try:
            vectors = unit_vectors(f"a vector from {self.name!r}", output, None)
        except InputError as error:
            raise ModelError(str(error)) from None
        if len(vectors) != count:
            raise ModelError(f"{self.name!r} gave {len(vectors)} vectors for {count} texts")
        return vectors


def signature_of(vectors: Mapping[str, Vector], **settings: Any) -> Signature:
    """From the vectors for `PROBE`, by role, of a model that may have been quantised."""
    rounded = {role: np.asarray(each, float).round(5).tolist() for role, each in vectors.items()}
    return Signature(vectors=rounded, noise=INT8_NOISE, settings=settings)


def difference(stored: Signature, found: Signature) -> str | None:
    """Why two signatures are of different models, if they are. Only what both have is compared."""
    for name, value in found["settings"].items():
        if value != stored["settings"].get(name, value):
            return f"its {name.replace('_', ' ')} is {value!r}, not {stored['settings'][name]!r}"
    noise = max(stored["noise"], found["noise"])
    for role in sorted(stored["vectors"].keys() & found["vectors"]):
        if distance(stored["vectors"][role], found["vectors"][role]) > noise:
            return f"it gives a {role} another vector"
    return None


def distance(one: Any, other: Any) -> float:
    """1 - cosine. Vectors of two sizes are as far apart as can be."""
    if len(one) != len(other):
        return 2.0
    return float(1 - np.dot(one, other) / (np.linalg.norm(one) * np.linalg.norm(other)))
