"""The options that `search`, `context` and `explain` share, declared once."""

import functools
import inspect
import json
from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Any

import typer

from hybrid_retriever.cli.options import FilterOption, parse_filters
from hybrid_retriever.errors import InputError

Mode = StrEnum("Mode", "hybrid sparse dense")
Unit = StrEnum("Unit", "passage document")
Repeated = list[str] | None


def _option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help)


def search_options(
    filter: FilterOption = None,
    phrase: Annotated[Repeated, _option("WORDS", "Words that a hit must have, in order.")] = None,
    mode: Annotated[
        Mode, typer.Option(help="Both legs, keywords alone, or vectors alone.")
    ] = Mode.hybrid,
    unit: Annotated[Unit, typer.Option(help="With 'document', each appears once.")] = Unit.passage,
    typos: Annotated[
        bool | None,
        typer.Option("--typos/--no-typos", help="Correct misspelled words. Off in sparse mode."),
    ] = None,
    phrasing: Annotated[Repeated, _option("TEXT", "Also search for this other wording.")] = None,
    boost: Annotated[
        Repeated, _option("KEY=WEIGHT", "Favour the largest or latest, as in published=0.3.")
    ] = None,
    ranking: Annotated[
        Repeated, _option("NAME=ID,ID...", "Fuse your own list of documents, best first.")
    ] = None,
    weight: Annotated[
        Repeated, _option("LIST=WEIGHT", "Of sparse, dense, rerank, or a --ranking.")
    ] = None,
    setting: Annotated[
        Repeated, _option("NAME=VALUE", "A ranking setting, such as k1, b or depth.", "--set")
    ] = None,
    rerank: Annotated[bool, typer.Option("--rerank", help="Reorder with a cross-encoder.")] = False,
    reranker: Annotated[str | None, _option("NAME", "Rerank with this cross-encoder.")] = None,
    diversity: Annotated[float, _option("0..1", "Prefer passages unlike those above them.")] = 0,
    max_per_document: Annotated[
        int | None, _option("N", "The most passages of one document.")
    ] = None,
    min_similarity: Annotated[
        float | None, _option("COSINE", "Drop passages less like the query.")
    ] = None,
    min_rerank_score: Annotated[
        float | None, _option("SCORE", "Rerank, and drop passages that score less.")
    ] = None,
) -> dict[str, Any]:
    """As keyword arguments for the retriever."""
    rankings = _pairs("--ranking", ranking, lambda ids: ids.split(","), "clicks=a,b")
    weights = _pairs("--weight", weight, float, "sparse=2")
    return {
        **_settings(setting),
        **({"weights": weights} if weights else {}),  # or else the index's own
        "filter": parse_filters(filter),
        "phrases": phrase or (),
        "mode": mode.value,
        "unit": unit.value,
        "typos": typos,
        "phrasings": phrasing or (),
        "boost": _pairs("--boost", boost, float, "published=0.3"),
        "rankings": rankings,
        "rerank": reranker or rerank or min_rerank_score is not None,
        "diversity": diversity,
        "max_per_document": max_per_document,
        "min_similarity": min_similarity,
        "min_rerank_score": min_rerank_score,
    }


def with_search_options(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees the parameters of `search_options` in place of the command's `options`."""
    shared = inspect.signature(search_options).parameters

    @functools.wraps(command)
    def run(**given: Any) -> None:
        options = search_options(**{name: given.pop(name) for name in shared})
        command(options=options, **given)

    parameters = [
        each.replace(kind=each.KEYWORD_ONLY)
        for own in inspect.signature(command).parameters.values()
        for each in (shared.values() if own.name == "options" else [own])
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run


def _settings(given: Repeated) -> dict[str, Any]:
    from hybrid_retriever.limits import refuse_unknown
    from hybrid_retriever.settings import RankingOptions

    settings = _pairs("--set", given, json.loads, "k1=1.5")
    refuse_unknown(settings, RankingOptions.__annotations__.keys() - {"weights"}, "setting")
    return settings


def _pairs(option: str, given: Repeated, read: Callable[[str], Any], like: str) -> dict[str, Any]:
    pairs = {}
    for each in given or ():
        try:
            name, value = each.split("=", 1)
            pairs[name.strip()] = read(value)
        except ValueError:
            raise InputError(f"cannot read {option} {each}; write it like {like}") from None
    return pairs
