"""The legs' weights in fusion, from evidence that needs no labels.

The legs count the same, unless the model cannot read what the query is about.
"""

from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.settings import Ranking
from hybrid_retriever.sparse.formula import Statistics
from hybrid_retriever.sparse.query import KeywordQuery
from hybrid_retriever.text.languages import is_foreign

# So light that the list cannot displace BM25's best hit, but still fills in behind its matches.
UNREADABLE_WEIGHT = 0.05
CODE_SHARE = 0.5  # of a query's IDF; below it, the other words give the model enough to go on


def leg_weights(
    corpus: Corpus, query: str, ranking: Ranking, is_lookup: bool = False
) -> dict[str, float]:
    """The user's weights win.

    A query shows its language if it has function words or another script. If it does not, it is
    taken to be in the language of most passages.
    """
    unreadable = is_lookup or is_foreign(query, tuple(corpus.settings.space.languages))
    if unreadable is None:
        unreadable = 2 * corpus.foreign > corpus.passages
    return {"sparse": 1.0, "dense": UNREADABLE_WEIGHT if unreadable else 1.0, **ranking.weights}


def is_code_lookup(query: KeywordQuery, statistics: Statistics, ranking: Ranking) -> bool:
    """Whether the query is mostly codes that the index holds. To a model, 73914 is like 73941."""
    held = {term for code in query.codes if statistics.frequencies[code[0]] for term in code}
    if not held:
        return False
    weights = query.weights(ranking, statistics) * (statistics.frequencies > 0)
    return bool(weights[list(held)].sum() >= CODE_SHARE * weights.sum())
