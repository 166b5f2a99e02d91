"""The options of a search, checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from hybrid_retriever import limits
from hybrid_retriever.errors import InputError
from hybrid_retriever.models.encoders import Embedder
from hybrid_retriever.settings import Ranking, RankingOptions
from hybrid_retriever.store.records import check_id

Mode = Literal["hybrid", "sparse", "dense"]
Unit = Literal["passage", "document"]
LEGS = ("sparse", "dense")
DEFINITION, RERANK = "definition", "rerank"  # the names of further lists


class SearchOptions(RankingOptions, total=False):
    """Keyword arguments that `search`, `search_many`, `asearch`, `context` and `explain` share."""

    filter: Mapping[str, Any] | None
    phrases: str | Sequence[str]
    mode: Mode
    unit: Unit
    typos: bool | None
    phrasings: str | Sequence[str]
    boost: Mapping[str, float]
    rankings: Mapping[str, Sequence[str]]
    rerank: Any
    diversity: float
    max_per_document: int | None
    min_similarity: float | None
    min_rerank_score: float | None


@dataclass
class Request:
    k: int
    ranking: Ranking
    mode: Mode = "hybrid"
    unit: Unit = "passage"
    typos: bool | None = None  # unset: typos are corrected, except in sparse mode
    phrasings: Sequence[str] = ()
    boost: Mapping[str, float] = field(default_factory=dict)
    rankings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    rerank: Any = None
    diversity: float = 0
    max_per_document: int | None = None
    min_similarity: float | None = None
    min_rerank_score: float | None = None
    embedder: Embedder | None = None  # if passages are pending

    @classmethod
    def parse(cls, k: int, ranking: Ranking, options: Mapping[str, Any]) -> "Request":
        limits.refuse_unknown(options, SearchOptions.__annotations__)
        own = {name: value for name, value in options.items() if name in OWN_OPTIONS}
        rest = {name: options[name] for name in options.keys() - own.keys() - {"filter", "phrases"}}
        return cls(limits.whole_number("k", k, least=0), ranking.updated(rest), **own)

    def __post_init__(self) -> None:
        if self.mode not in ("hybrid", *LEGS):
            raise InputError(f'mode must be "hybrid", "sparse" or "dense", not {self.mode!r}')
        if self.unit not in ("passage", "document"):
            raise InputError(f'unit must be "passage" or "document", not {self.unit!r}')
        if self.typos is None:
            self.typos = self.mode != "sparse"
        self.phrasings = limits.texts("phrasings", self.phrasings)
        self._check_lists()
        limits.number("diversity", self.diversity, most=1)
        if self.max_per_document is not None:
            limits.whole_number("max_per_document", self.max_per_document)
        if self.min_similarity is not None:
            limits.number("min_similarity", self.min_similarity, least=-1, most=1)
        if self.min_rerank_score is not None:
            limits.number("min_rerank_score", self.min_rerank_score, least=-1e6)
            if not self.rerank:
                raise InputError("min_rerank_score needs rerank=True")

    def runs(self, leg: str) -> bool:
        return self.mode == leg or (self.mode == "hybrid" and self.ranking.weights.get(leg) != 0)

    @property
    def may_fall_back(self) -> bool:
        """To keywords alone, which cannot keep to a floor on similarity."""
        can = self.runs("sparse") and self.min_similarity is None
        return can and self.ranking.keyword_fallback

    def _check_lists(self) -> None:
        if not isinstance(self.boost, Mapping):
            raise InputError('boost must map metadata keys to weights, as in {"published": 0.3}')
        if not isinstance(self.rankings, Mapping) or any(
            not isinstance(ids, list | tuple) for ids in self.rankings.values()
        ):
            raise InputError('rankings must map names to lists of ids, as in {"clicks": ["a"]}')
        self.boost = {key: limits.number(f"boost {key!r}", w) for key, w in self.boost.items()}
        self.rankings = {name: list(map(check_id, ids)) for name, ids in self.rankings.items()}
        names = [*LEGS, DEFINITION, RERANK, *self.boost, *self.rankings]
        if len(set(names)) < len(names) or not all(isinstance(name, str) for name in names):
            raise InputError(f"each ranked list needs a name of its own, but they are {names}")
        if self.mode == "hybrid" and not any(self.ranking.weights.get(leg, 1) for leg in LEGS):
            raise InputError("at least one leg needs a weight above zero")
        if unknown := self.ranking.weights.keys() - {*LEGS, RERANK, *self.rankings}:
            raise InputError(
                f"weights are for sparse, dense, rerank and rankings, not for {unknown.pop()!r}"
            )


OWN_OPTIONS = Request.__annotations__.keys() - {"k", "ranking", "embedder"}
