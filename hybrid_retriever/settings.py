"""What an index remembers: how it was built, and how it ranks."""

import dataclasses
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypedDict

from hybrid_retriever import limits
from hybrid_retriever.errors import InputError
from hybrid_retriever.sparse.formula import Formula

DEFAULT_MODEL = "ibm-granite/granite-embedding-small-english-r2"
CUSTOM = "custom"  # stands for an analyzer that is a function, and so cannot be stored
PROMPTS = ("query_prompt", "document_prompt")
REQUEST_FIELDS = ("request_fields", "query_fields")
MODEL_OPTIONS = (*PROMPTS, *REQUEST_FIELDS)  # they belong to one model, and change its vectors
MODEL_OVERRIDES = (*MODEL_OPTIONS, "truncate_dim", "window")  # fields of `Recipe`
LONGEST_PROMPT = 2000  # characters


class RankingOptions(TypedDict, total=False):
    """The fields of `Ranking`, as keyword arguments."""

    k1: float
    b: float
    title_weight: float
    title_b: float
    idf: float
    proximity: float
    weights: Mapping[str, float]
    rrf_k: float
    depth: int
    keyword_fallback: bool


@dataclass(frozen=True)
class Ranking(Formula):
    """Settings that change without re-indexing. A leg absent from `weights` gets its own."""

    weights: Mapping[str, float] = field(default_factory=dict)
    rrf_k: float = 7
    depth: int = 100
    keyword_fallback: bool = False  # search by keywords alone while a hosted model is down

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.weights, Mapping):
            raise InputError('weights must map names to numbers, as in {"sparse": 2, "dense": 1}')
        weights = {name: limits.number(f"weight {name!r}", w) for name, w in self.weights.items()}
        object.__setattr__(self, "weights", weights)
        object.__setattr__(self, "rrf_k", limits.number("rrf_k", self.rrf_k))
        object.__setattr__(self, "depth", limits.whole_number("depth", self.depth))
        if not isinstance(self.keyword_fallback, bool):
            raise InputError("keyword_fallback must be True or False")

    def updated(self, changes: Mapping[str, Any]) -> Self:
        if not changes:
            return self
        limits.refuse_unknown(changes, RankingOptions.__annotations__)
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True)
class Recipe:
    """Settings that only a re-index changes."""

    model: str | None = DEFAULT_MODEL
    custom_model: bool = False  # an `Encoder` object: its name cannot load it
    language: str | None = "english"
    analyzer: str = "standard"
    passage_tokens: int | None = None
    overlap: int = 0
    # What replaces a model's own settings. None leaves them.
    query_prompt: str | None = None
    document_prompt: str | None = None
    truncate_dim: int | None = None
    window: int | None = None
    # What a hosted model's requests hold beside the text: all of them, and those for queries.
    request_fields: dict[str, Any] | None = field(default=None, hash=False)
    query_fields: dict[str, Any] | None = field(default=None, hash=False)

    @property
    def overrides(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in MODEL_OVERRIDES}
        return {name: value for name, value in values.items() if value is not None}

    def __post_init__(self) -> None:
        for name in self.overrides.keys() & PROMPTS:
            object.__setattr__(self, name, limits.text(name, getattr(self, name), LONGEST_PROMPT))
            if self.custom_model or not self.model:
                raise InputError(f"{name} needs a sentence-transformers or hosted model")
        for name in self.overrides.keys() & REQUEST_FIELDS:
            object.__setattr__(self, name, _checked_fields(name, getattr(self, name)))
            if getattr(self, name) and (self.custom_model or not self.model):
                raise InputError(f"{name} needs a hosted model")
        if self.passage_tokens is not None:
            size = limits.whole_number("passage_tokens", self.passage_tokens, least=8)
            object.__setattr__(self, "passage_tokens", size)
        object.__setattr__(self, "overlap", limits.whole_number("overlap", self.overlap, least=0))


def _checked_fields(name: str, fields: Any) -> dict[str, Any] | None:
    """A copy, as JSON will give it back."""
    try:
        copy: dict[str, Any] = json.loads(json.dumps({**fields}, allow_nan=False))
    except (TypeError, ValueError):
        raise InputError(f'{name} must map names to JSON, as in {{"dimensions": 256}}') from None
    if taken := copy.keys() & {"model", "input"}:
        raise InputError(
            f"{name} cannot set {min(taken)!r}, which the package sets in each request"
        )
    return copy or None


class Signature(TypedDict):
    """A model's vectors for a fixed text. Taken before quantising, so that a small change shows."""

    vectors: dict[str, list[float]]  # by role
    noise: float
    settings: dict[str, Any]


@dataclass(frozen=True)
class Space:
    """What the first vectors showed of the space that all vectors must share."""

    dimension: int | None = None
    probe: list[float] | None = None  # the model's vector for a fixed text
    languages: list[str] = field(default_factory=list)  # that it reads; empty for any
    signature: Signature | None = None


@dataclass(frozen=True)
class Choice:
    """Which of "model" and "language" the user left to the index."""

    undecided: list[str] = field(default_factory=list)  # the recipe has their defaults meanwhile
    chosen: list[str] = field(default_factory=list)
    is_outgrown: bool = False  # the user was told that the documents no longer fit

    def without(self, given: Collection[str]) -> Self:
        undecided = [name for name in self.undecided if name not in given]
        chosen = [name for name in self.chosen if name not in given]
        return dataclasses.replace(self, undecided=undecided, chosen=chosen)


@dataclass(frozen=True)
class Settings:
    recipe: Recipe = field(default_factory=Recipe)
    ranking: Ranking = field(default_factory=Ranking)
    space: Space = field(default_factory=Space)
    choice: Choice = field(default_factory=Choice)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        recipe, ranking = Recipe(**stored["recipe"]), Ranking(**stored["ranking"])
        return cls(recipe, ranking, Space(**stored["space"]), Choice(**stored["choice"]))
