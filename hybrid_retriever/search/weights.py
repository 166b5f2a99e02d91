"""The legs' weights in fusion, from evidence that needs no labels.

The legs count the same, unless one of them cannot read what the query is about.
"""

import numpy as np

from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.settings import Ranking
from hybrid_retriever.sparse.formula import Statistics
from hybrid_retriever.sparse.query import KeywordQuery
from hybrid_retriever.text.languages import is_foreign

# So light that a list cannot displace the other's best hit, but still fills in behind it.
UNREADABLE_WEIGHT = 0.05
CODE_SHARE = 0.5  # of a query's IDF; below it, the other words give the model enough to go on
FEW_PASSAGES = 10  # that hold a serial; among more, the model helps to choose
UNKNOWN_SHARE = 0.4  # of a query's words, stop words included


def leg_weights(
    corpus: Corpus, text: str, query: KeywordQuery, statistics: Statistics, ranking: Ranking
) -> dict[str, float]:
    """The user's weights win."""
    weights = {"sparse": 1.0, "dense": 1.0}
    if _is_code_lookup(query, statistics, ranking) or _is_foreign_to_model(corpus, text):
        weights["dense"] = UNREADABLE_WEIGHT
    elif _is_foreign_to_index(corpus, query, statistics):
        weights["sparse"] = UNREADABLE_WEIGHT
    return {**weights, **ranking.weights}


def _is_code_lookup(query: KeywordQuery, statistics: Statistics, ranking: Ranking) -> bool:
    """Whether the query is about codes that the index holds. To a model, 73914 is like 73941."""
    frequencies = statistics.frequencies
    held = {term for code in query.codes if frequencies[code[0]] for term in code}
    if not held:
        return False
    if any(0 < frequencies[serial] <= FEW_PASSAGES for serial in query.serials):
        return True
    weights = query.weights(ranking, statistics) * (frequencies > 0)
    return bool(weights[list(held)].sum() >= CODE_SHARE * weights.sum())


def _is_foreign_to_model(corpus: Corpus, text: str) -> bool:
    """A query that does not show its language is taken to be in that of most passages."""
    foreign = is_foreign(text, tuple(corpus.settings.space.languages))
    return 2 * corpus.foreign > corpus.passages if foreign is None else foreign


def _is_foreign_to_index(corpus: Corpus, query: KeywordQuery, statistics: Statistics) -> bool:
    """Whether a multilingual model is asked in words that no passage uses.

    Across languages, the few words that do match are mostly names and accidents.
    """
    space = corpus.settings.space
    if space.languages or not space.probe or len(query.sequence) < 3:
        return False
    return bool(np.mean(statistics.frequencies[query.sequence] == 0) >= UNKNOWN_SHARE)
