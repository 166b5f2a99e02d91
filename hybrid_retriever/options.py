"""Checks the options with which an index is created or opened."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from hybrid_retriever import limits
from hybrid_retriever.errors import InputError, StorageError
from hybrid_retriever.models.encoders import Embedder, ModelLike, model_mismatch, recipe_fields
from hybrid_retriever.search.request import Request
from hybrid_retriever.settings import (
    CUSTOM,
    MODEL_OPTIONS,
    Choice,
    Ranking,
    RankingOptions,
    Recipe,
    Settings,
)
from hybrid_retriever.text.analyzers import AnalyzerLike

TIMEOUT = 60  # seconds


class RecipeOptions(TypedDict, total=False):
    """How an index is built. It remembers these, and only `reindex` changes them."""

    model: ModelLike | None
    query_prompt: str | None
    document_prompt: str | None
    request_fields: Mapping[str, Any] | None
    query_fields: Mapping[str, Any] | None
    language: str | None
    analyzer: AnalyzerLike
    passage_tokens: int | None
    overlap: int


class IndexOptions(RecipeOptions, RankingOptions, total=False):
    pass


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any], Settings]:
    """Those for building, those for ranking, and the settings that a new index would get."""
    limits.refuse_unknown(options, IndexOptions.__annotations__)
    building = {k: v for k, v in options.items() if k in RecipeOptions.__annotations__}
    ranking = {k: v for k, v in options.items() if k not in building}
    recipe = recipe_with(Recipe(), building)
    choosable = ["model", "language"] if recipe.analyzer == "standard" else ["model"]
    choice = Choice(undecided=choosable).without(building)
    return building, ranking, Settings(recipe, storable(Ranking().updated(ranking)), choice=choice)


def with_undecided_given(stored: Settings, options: Mapping[str, Any]) -> Settings:
    """What an index has yet to choose, whoever opens it may still name."""
    given = {name: options[name] for name in stored.choice.undecided if name in options}
    if not given:
        return stored
    recipe = recipe_with(stored.recipe, given)
    return dataclasses.replace(stored, recipe=recipe, choice=stored.choice.without(given))


def index_folder(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"the path of an index must name a folder, not {path!r:.60}")
    folder = Path(path).expanduser().absolute()
    if folder.is_file():
        raise StorageError(f"{folder} is a file; an index is a folder")
    return folder


def recipe_with(base: Recipe, options: Mapping[str, Any]) -> Recipe:
    changes = dict(options)
    limits.refuse_unknown(changes, RecipeOptions.__annotations__)
    if "model" in changes:
        model = recipe_fields(changes.pop("model"))
        if (model["model"], model["custom_model"]) != (base.model, base.custom_model):
            model = dict.fromkeys(base.overrides) | model  # they were meant for the other model
        changes = model | changes
    if callable(changes.get("analyzer")):
        changes["analyzer"] = CUSTOM
    return dataclasses.replace(base, **changes)


def changes_vectors(options: Mapping[str, Any]) -> bool:
    return not options.keys().isdisjoint(("model", *MODEL_OPTIONS))


def storable(ranking: Ranking) -> Ranking:
    return Request(1, ranking).ranking  # stored weights may not name a search's own rankings


def matching_embedder(stored: Settings, options: Mapping[str, Any]) -> Embedder:
    """Refuses options that contradict how the index was built."""
    built, asked = stored.recipe, recipe_with(stored.recipe, options)
    set_by_model = built.overrides.keys() & asked.overrides.keys()
    for name in sorted(options.keys() - {"model"} | set_by_model):
        if (old := getattr(built, name)) != (new := getattr(asked, name)):
            option = name if name in options else "model"
            cause = f"this index was built with {name}={old!r}, not {new!r}; leave {option} out"
            raise InputError.needing_reindex(cause, option)
    embedder = Embedder(built, options.get("model"))
    if (asked.model, asked.custom_model) != (built.model, built.custom_model):
        if asked.model is None:
            raise InputError(
                f"this index has the model {built.model!r}; leave model= out, and search with "
                'mode="sparse", which does not load it'
            )
        if not stored.space.probe:
            raise model_mismatch(built.model, asked.model)
        embedder.check(stored.space)  # it may be the same model under another name
    return embedder
