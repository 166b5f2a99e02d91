"""Whether an index covers a question's subject, from the best hit of each leg."""

import math
from collections.abc import Sequence

import numpy as np

from hybrid_retriever import limits
from hybrid_retriever.errors import InputError
from hybrid_retriever.models.encoders import SHORT_NAMES
from hybrid_retriever.search.candidates import NO_CANDIDATES, Candidates
from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.search.history import MOST_HISTORY_SHARE
from hybrid_retriever.search.legs import dense_leg, sparse_leg
from hybrid_retriever.search.pipeline import Fused
from hybrid_retriever.search.query_rewriting import Query
from hybrid_retriever.search.request import LEGS, Request
from hybrid_retriever.search.weights import readable_share
from hybrid_retriever.settings import Recipe

THRESHOLD = 0.5
# Fitted by `python -m benchmarks.topic`: what each of `features` adds to the log odds.
COEFFICIENTS = {
    SHORT_NAMES["fast"]: (-19.82, 32.59, 5.77, 0.76, -0.85),
    SHORT_NAMES["english"]: (-45.48, 57.84, 7.62, 0.98, -0.98),
    SHORT_NAMES["multilingual"]: (-51.29, 65.92, 6.37, 0.64, -0.99),
}


def on_topic(
    corpus: Corpus, phrasings: Sequence[Query], request: Request, fused: Fused
) -> float | None:
    """From 0 to 1, by the phrasing that fits best. None where the coefficients do not hold."""
    coefficients = _coefficients(corpus.settings.recipe)
    if not (coefficients and all(map(request.runs, LEGS))):
        return None
    if not fused.found:
        return 0.0
    found = {leg.name: leg.found for leg in fused.legs}
    if corpus.pending or not found.get("dense") or readable_share(corpus, found["dense"]) < 0.5:
        return None

    def log_odds(query: Query, lists: Sequence[Candidates]) -> float:
        match, cosine = (each.scores.item(0) if each else 0.0 for each in lists)
        return float(np.dot(coefficients, features(query, request, match, cosine)))

    odds = -math.inf
    for number, query in enumerate(phrasings, 1):
        suffix = f":{number}" if number > 1 else ""
        own = log_odds(query, [found.get(leg + suffix, NO_CANDIDATES) for leg in LEGS])
        if query.history and (alone := query.history.alone).vector is not None:
            lists = (
                sparse_leg(corpus, alone, request, 1),
                dense_leg(corpus, alone.vector, request, 1),
            )
            without = log_odds(alone, lists)
            # Words that no passage holds point to another subject, whatever came before.
            unknown = sum(alone.keywords.counts[alone.statistics.frequencies == 0] > 0)
            unknown = 1 if alone.keywords.has_only_stop_words else max(1, unknown)
            own = without + max(own - without, 0) * MOST_HISTORY_SHARE**unknown
        odds = max(odds, own)
    return (1 + math.tanh(odds / 2)) / 2  # the logistic function, in a form that cannot overflow


def features(query: Query, request: Request, match: float, cosine: float) -> list[float]:
    """`match` is the best BM25 score, and `cosine` that of the nearest passage."""
    keywords = query.keywords
    query_weight = float(keywords.weights(request.ranking, query.statistics).sum())
    # About the share of the query that one passage holds. Stop words say nothing of a subject.
    share = min(match / query_weight, 1) if query_weight and not keywords.has_only_stop_words else 0
    return [
        1,
        cosine,
        share,
        math.log(max(1, keywords.length)),
        math.log(query.statistics.totals.passages),  # a larger index has more chance matches
    ]


def check_floor(floor: float, recipe: Recipe, request: Request) -> None:
    """Refuse `min_on_topic` where there is no `on_topic`, as it would let every question pass."""
    limits.number("min_on_topic", floor, most=1)
    if not _coefficients(recipe):
        raise InputError(
            f"min_on_topic needs one of the models {', '.join(SHORT_NAMES)}, with its default "
            "prompts and dimensions; otherwise use min_similarity or min_rerank_score"
        )
    if not all(map(request.runs, LEGS)):
        raise InputError("min_on_topic needs both legs; search in hybrid mode")


def _coefficients(recipe: Recipe) -> tuple[float, ...] | None:
    is_changed = recipe.query_prompt or recipe.document_prompt or recipe.truncate_dim
    return None if is_changed or recipe.custom_model else COEFFICIENTS.get(recipe.model or "")
