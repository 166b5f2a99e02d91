"""The legs' weights for one query, from how sure each list is of its own best hit.

A list that falls steeply has found something that stands out; a flat one is guessing. Only the
weights come from scores: fusion still sees nothing but ranks.
"""

import math
import re
from operator import mul

from hybrid_retriever.search.candidates import Candidates
from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.search.query_rewriting import Query
from hybrid_retriever.sparse.formula import Formula

HEAD = 10  # a list's fall is from its first hit to this one
# Fitted by `python -m benchmarks.weights`: what each of `features` adds to ln(dense / sparse).
COEFFICIENTS = (2.5, -10.5, 9.7, -11.1)
LONG_NUMBER = re.compile(r"\d{3}|\d\.\d")  # like a code, it says which thing is meant
ROUNDING = 1 + 1e-5  # of scores in float32
LEAST_RATIO = 0.02  # so light that a list cannot displace the other's best hit, but still fills in


def leg_weights(
    corpus: Corpus, query: Query, formula: Formula, sparse: Candidates, dense: Candidates
) -> dict[str, float]:
    if not sparse or len(dense) < 2:  # nothing to compare, or no fall to see
        return weights_with_ratio(1)
    log_ratio = sum(map(mul, COEFFICIENTS, features(query, formula, sparse, dense)))
    if log_ratio < 0 and stands_on_one_word(corpus, query, formula, sparse):
        log_ratio = 0
    return weights_with_ratio(math.exp(log_ratio) * readable_share(corpus, dense))


def weights_with_ratio(ratio: float) -> dict[str, float]:
    """Weights with this ratio of dense to sparse. They sum to 2, beside 1 for any other list."""
    ratio = min(max(ratio, LEAST_RATIO), 1 / LEAST_RATIO)
    return {"sparse": 2 / (1 + ratio), "dense": 2 * ratio / (1 + ratio)}


def features(query: Query, formula: Formula, sparse: Candidates, dense: Candidates) -> list[float]:
    """A constant, how far each list falls, and the share of codes."""
    # In a small index, the tenth hit would be unrelated to the query, so an earlier one is used.
    last = min(HEAD, len(dense), max(2, query.statistics.totals.passages // HEAD)) - 1
    best_match, last_match = _score_at(sparse, 0), _score_at(sparse, last)
    best_distance, last_distance = 1 - _score_at(dense, 0), 1 - _score_at(dense, last)
    keywords, statistics = query.keywords, query.statistics
    term_weights = keywords.weights(formula, statistics)
    held = (term_weights * (statistics.frequencies > 0)).tolist()
    # Where most of the query is in no passage, as across languages, a match is an accident.
    known = 1 - (1 - _ratio(sum(held), sum(term_weights.tolist()))) ** 2
    # A long query asks for several things and needs both legs, so its weights stay nearer 1.
    scale = 1 / math.sqrt(max(1, keywords.length))
    codes = sum(held[at] for at in keywords.codes)  # to a model, E1042 is like E1402
    return [
        scale,
        scale * known * (1 - _ratio(last_match, best_match)),
        scale * (1 - _ratio(best_distance, last_distance)),
        _ratio(codes, sum(held)) ** 2,
    ]


def stands_on_one_word(corpus: Corpus, query: Query, formula: Formula, sparse: Candidates) -> bool:
    """Whether the best keyword hit owes its whole lead to one word of several, and to no code.

    That word may be the point of the question, or an aside, as in "for my mom, who is 70".
    """
    keywords, statistics = query.keywords, query.statistics
    held = keywords.weights(formula, statistics) * (statistics.frequencies > 0)
    lead = _score_at(sparse, 0) - _score_at(sparse, HEAD - 1)
    if keywords.length < 2 or held.max() * (formula.k1 + 1) < lead:
        return False
    numbers = [at for at, label in enumerate(keywords.labels) if LONG_NUMBER.search(label)]
    if held[keywords.codes + numbers].any():
        return False
    shapes = corpus.shapes(keywords.terms, sparse.addresses.item(0))
    scores = held * formula.saturation(shapes, statistics.totals)
    return bool(scores.max() * ROUNDING >= lead)


def readable_share(corpus: Corpus, dense: Candidates) -> float:
    """The share of the best hits in a language that the model reads. It scores others as high."""
    if not corpus.foreign:
        return 1.0
    are_foreign: list[bool] = corpus.are_foreign(dense[:3]).tolist()
    return 1 - sum(are_foreign) / len(are_foreign)


def _score_at(found: Candidates, at: int) -> float:
    return found.scores.item(at) if at < len(found) else 0.0


def _ratio(smaller: float, larger: float) -> float:
    return max(smaller, 0) / larger if larger > 0 else 1.0
