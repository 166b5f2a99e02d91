"""The options of a search, checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, make_dataclass
from typing import Any, Literal, get_args, get_origin

from hybrid_retriever import limits
from hybrid_retriever.calls import Parameter, QueryOptions, parameters_of
from hybrid_retriever.errors import InputError
from hybrid_retriever.models.encoders import Embedder
from hybrid_retriever.search.history import read_history
from hybrid_retriever.settings import Ranking, RankingOptions
from hybrid_retriever.store.records import check_id

LEGS = ("sparse", "dense")
DEFINITION, DOCUMENT, RERANK = "definition", "document", "rerank"  # the names of further lists
OPTIONS = {each.name: each for each in parameters_of(QueryOptions)}


class SearchOptions(QueryOptions, RankingOptions, total=False):
    """Keyword arguments that `search`, `search_many`, `asearch`, `context` and `explain` share."""


def _field(each: Parameter) -> Any:
    return each.name, each.kind, field(default_factory=lambda: each.default, kw_only=True)


@dataclass
class Request(make_dataclass("Options", map(_field, OPTIONS.values()))):  # type: ignore[misc]
    """It also has an attribute for each field of `QueryOptions`."""

    k: int
    ranking: Ranking
    embedder: Embedder | None = None  # if passages are pending

    @classmethod
    def parse(cls, k: int, ranking: Ranking, options: Mapping[str, Any]) -> "Request":
        limits.refuse_unknown(options, SearchOptions.__annotations__)
        own = {name: _checked(OPTIONS[name], options[name]) for name in options if name in OPTIONS}
        rest = {name: value for name, value in options.items() if name not in own}
        return cls(limits.whole_number("k", k, least=0), ranking.updated(rest), **own)

    def __post_init__(self) -> None:
        if self.typos is None:  # type: ignore[has-type]
            self.typos = self.mode != "sparse"
        self._check_lists()
        if self.min_rerank_score is not None and not self.rerank:
            raise InputError("min_rerank_score needs rerank=True")

    def runs(self, leg: str) -> bool:
        return self.mode == leg or (self.mode == "hybrid" and self.ranking.weights.get(leg) != 0)

    @property
    def may_fall_back(self) -> bool:
        """To keywords alone, which cannot keep to a floor on similarity."""
        can = self.runs("sparse") and self.min_similarity is None
        return can and self.ranking.keyword_fallback

    def _check_lists(self) -> None:
        names = [*LEGS, DEFINITION, DOCUMENT, RERANK, *self.boost, *self.rankings]
        if len(set(names)) < len(names) or not all(isinstance(name, str) for name in names):
            raise InputError(
                "each ranked list needs a name of its own; rename the boost key or ranking that "
                f"is repeated in {names}"
            )
        if self.mode == "hybrid" and not any(self.ranking.weights.get(leg, 1) for leg in LEGS):
            raise InputError("at least one leg needs a weight above zero")
        if unknown := self.ranking.weights.keys() - {*LEGS, DOCUMENT, RERANK, *self.rankings}:
            raise InputError(
                "weights are for sparse, dense, document, rerank and rankings, "
                f"not for {unknown.pop()!r}"
            )


def _checked(parameter: Parameter, value: Any) -> Any:
    """Check a value by the type and the range that its option declares."""
    name, kind, option, default = parameter
    if value is default:
        return value
    if get_origin(kind) is Literal and value not in get_args(kind):
        *others, last = (f'"{choice}"' for choice in get_args(kind))
        raise InputError(f"{name} must be {', '.join(others)} or {last}, not {value!r}")
    if kind is int:
        return limits.whole_number(name, value, int(option.least), int(option.most))
    if kind is float:
        return limits.number(name, value, option.least, option.most)
    if kind == Sequence[str]:
        return limits.texts(name, value)
    if name == "history":
        return read_history(value)
    if name == "boost":
        if not isinstance(value, Mapping):
            raise InputError('boost must map metadata keys to weights, as in {"published": 0.3}')
        return {key: limits.number(f"boost {key!r}", weight) for key, weight in value.items()}
    if name == "rankings":
        lists = value.values() if isinstance(value, Mapping) else [None]
        if not all(isinstance(ids, list | tuple) for ids in lists):
            raise InputError('rankings must map names to lists of ids, as in {"clicks": ["a"]}')
        return {key: list(map(check_id, ids)) for key, ids in value.items()}
    return value
