"""The list of the best documents, in which each passage has its document's rank."""

from collections.abc import Sequence

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.search.candidates import Candidates, best_first, join
from hybrid_retriever.search.corpus import Corpus, Cutoff, View
from hybrid_retriever.search.document_ranking import LEAST_IDF, Named, rank_documents
from hybrid_retriever.search.legs import Leg, cutoff_of
from hybrid_retriever.search.query_rewriting import Query
from hybrid_retriever.search.request import DOCUMENT, LEGS, Request
from hybrid_retriever.sparse.formula import Formula, Statistics
from hybrid_retriever.sparse.query import KeywordQuery
from hybrid_retriever.timing import stage

WEIGHT = 4  # times the legs' sum, at full evidence: the second rank then costs half a best hit
# A named document's best passages open the list. Those of a comparison's sides are fewer, and lead
# by two ranks, so that the side which the legs favour cannot crowd out the other.
OPENING, OPENING_EACH_SIDE = 10, 2


@stage("documents")
def with_document_list(
    corpus: Corpus, phrasings: Sequence[Query], request: Request, lists: list[Leg]
) -> list[Leg]:
    """`lists`, with that of the documents if the question names any."""
    weight = request.ranking.weights.get(DOCUMENT)
    if weight == 0 or request.mode != "hybrid":
        return lists
    if not (ranking := rank_documents(corpus, phrasings, request.ranking, lists)):
        return lists
    if weight is None:
        weight = WEIGHT * ranking.evidence * sum(leg.weight for leg in lists if leg.is_search)

    lead = min(len(ranking.named), 2)
    opening = _legs_inside(corpus, phrasings[0], request, ranking.named) if lead else []
    for inside in opening:
        lists = [_extended(leg, inside) if leg.name == inside.name else leg for leg in lists]
    every = Leg.of(DOCUMENT, weight, join([leg.found for leg in lists]), request)
    found = every.found[every.positions(every.found) == every.ranks - 1]  # each once
    documents = found.documents.tolist()
    ranks = lead + np.array([ranking.ranks.get(each, 1) for each in documents], int)
    for inside in opening:
        ranks[inside.positions(found) >= 0] = 1
    scores = np.array([ranking.scores.get(each, 0.0) for each in documents])
    return [*lists, every._replace(found=found.with_scores(scores), ranks=ranks)]


def _legs_inside(corpus: Corpus, query: Query, request: Request, named: Named) -> list[Leg]:
    """Each leg's best passages in each of the `named` documents."""
    size = OPENING if len(named) == 1 else OPENING_EACH_SIDE
    size = min(size, cutoff_of(request, size).most or size)
    keywords = (
        (query.keywords, query.statistics, request.ranking) if request.runs("sparse") else None
    )
    vector = query.vector if request.runs("dense") else None
    answers = corpus.map_views(_search_inside, named, keywords, vector, Cutoff(size))
    found = (best_first(join(each), corpus.ids_of) for each in zip(*answers, strict=True))
    return [Leg.of(name, 0, each, request) for name, each in zip(LEGS, found, strict=True)]


def _search_inside(
    view: View,
    named: Named,
    keywords: tuple[KeywordQuery, Statistics, Formula] | None,
    vector: Array | None,
    cutoff: Cutoff,
) -> tuple[Candidates, Candidates]:
    """A word counts by how rare it is inside the document, so the name no longer counts."""
    sparse: list[Candidates] = []
    dense: list[Candidates] = []
    for document, shares in named.items():
        inside = view.only(document)
        if keywords:
            query, (totals, _), formula = keywords
            held = [shares.get(term, 1) * totals.passages for term in query.terms.tolist()]
            found = inside.sparse(query, Statistics(totals, np.array(held)), formula, cutoff)
            sparse.append(found[found.scores > LEAST_IDF])
        # The dense leg's best often just repeat the name, so in one document it only fills in.
        if vector is not None and (len(named) > 1 or sum(map(len, sparse)) < cutoff.depth):
            dense.append(inside.dense(vector, cutoff))
    return join(sparse), join(dense)


def _extended(leg: Leg, more: Leg) -> Leg:
    """`leg`, which goes on past its end with the passages of `more` that it lacks."""
    tail = more.found[leg.positions(more.found) < 0]
    ranks = np.concatenate([leg.ranks, leg.ranks.max(initial=0) + 1 + np.arange(len(tail))])
    return leg._replace(found=join([leg.found, tail]), ranks=ranks)
