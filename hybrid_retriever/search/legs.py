"""The ranked lists that go into fusion. No leg sees another's results."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.filters.values import magnitudes, values_at
from hybrid_retriever.search.candidates import (
    NO_CANDIDATES,
    Candidates,
    best_first,
    join,
    positions,
)
from hybrid_retriever.search.corpus import Corpus, Cutoff
from hybrid_retriever.search.history import MOST_HISTORY_SHARE
from hybrid_retriever.search.query_rewriting import Query
from hybrid_retriever.search.request import DEFINITION, LEGS, RERANK, Request
from hybrid_retriever.sparse.query import parse_query
from hybrid_retriever.text.definitions import definition_mark
from hybrid_retriever.timing import stage

PROXIMITY_DEPTH = 50  # fixed, so that k changes no score
NAME = re.compile(
    r"[\s`]*(?:(?:def|class|fn|fun|func|function|struct|interface|enum|trait|type) +)?"
    r"(?P<name>[\w$]+(?:(?:\.|::)[\w$]+)?)[?!]?(?:\(\))?[\s`]*"
)
MOST_DEFINITIONS = 5  # a name that many classes have leaves room for other hits
DEFINITION_WEIGHT = 2  # times the legs' sum, so that every definition ranks above their hits


class Leg(NamedTuple):
    name: str
    weight: float
    found: Candidates
    ranks: Array
    by_document: bool  # it ranks documents, each of which has one passage to stand for it

    @classmethod
    def of(cls, name: str, weight: float, found: Candidates, request: Request) -> "Leg":
        return cls(name, weight, found, np.arange(1, len(found) + 1), request.unit == "document")

    @property
    def is_search(self) -> bool:
        return self.name.partition(":")[0] in (*LEGS, DEFINITION)

    def positions(self, wanted: Candidates) -> Array:
        """Where this list has each passage, or its document if it ranks those; or else -1."""
        if self.by_document:
            return positions(self.found.documents, wanted.documents)
        return positions(self.found.addresses, wanted.addresses)


@stage("sparse")
def sparse_leg(corpus: Corpus, phrasing: Query, request: Request, depth: int) -> Candidates:
    query, statistics, ranking = phrasing.keywords, phrasing.statistics, request.ranking
    rescored = PROXIMITY_DEPTH if ranking.proximity and len(query.sequence) > 1 else 0

    cutoff = cutoff_of(request, depth, rescored)
    found = corpus.sparse(query, statistics, ranking, cutoff)
    if top := found[:rescored]:
        # A bonus is never negative, so these stay ahead of the rest.
        bonuses = corpus.proximity(query, query.weights(ranking, statistics), top)
        found.scores[:rescored] += ranking.proximity * bonuses
        found = best_first(found, corpus.ids_of)
    return found.per_document(cutoff.most)[:depth]


@stage("dense")
def dense_leg(corpus: Corpus, vector: Array, request: Request, depth: int) -> Candidates:
    return corpus.dense(vector, cutoff_of(request, depth))[:depth]


def definition_leg(corpus: Corpus, query: str, request: Request) -> Candidates:
    """A query that is only a name in source code asks for that name's definition."""
    if not (request.runs("sparse") and (match := NAME.fullmatch(query))):
        return NO_CANDIDATES
    mark = parse_query(corpus.analyzer, definition_mark(match["name"]))
    statistics = corpus.statistics(mark.terms)
    # A custom analyzer may cut the mark into pieces, which any number could match.
    if len(mark.terms) != 1 or not statistics.frequencies[0]:
        return NO_CANDIDATES
    found = corpus.sparse(mark, statistics, request.ranking, Cutoff(MOST_DEFINITIONS))
    return found[:MOST_DEFINITIONS].per_document(1 if request.unit == "document" else None)


def cutoff_of(request: Request, depth: int, head: int = 0) -> Cutoff:
    """One long document must not crowd out the rest."""
    return Cutoff(depth, 1 if request.unit == "document" else request.max_per_document, head)


def custom_leg(corpus: Corpus, name: str, request: Request, best: Candidates) -> Leg:
    """The user's list of documents, each as its `best` passage so far, or else its first."""
    ids = [*dict.fromkeys(request.rankings[name])]
    firsts = corpus.passages_of(ids).per_document(1)
    held = dict(zip(corpus.ids_of(firsts).tolist(), firsts.documents.tolist(), strict=True))
    documents = np.array([held[id] for id in map(str.encode, ids) if id in held], np.int64)
    passages = join([best, firsts])
    found = passages[positions(passages.documents, documents)].with_scores(np.zeros(len(documents)))
    return Leg.of(name, request.ranking.weights.get(name, 1.0), found, request)


def boost_legs(corpus: Corpus, request: Request, found: Candidates) -> list[Leg]:
    """What the legs found, by metadata: largest or latest first. Equal values share a rank."""
    hits = corpus.read(found)
    legs = []
    for field, weight in request.boost.items():
        values = {
            at: max(numbers)
            for at, hit in enumerate(hits)
            if (numbers := magnitudes(values_at(hit.metadata, field)))
        }
        by_document = sorted({hits[at].id: value for at, value in values.items()}.values())
        ranks = [len(by_document) - bisect_right(by_document, each) + 1 for each in values.values()]
        listed = found[list(values)].with_scores(np.array([*values.values()]))
        legs.append(Leg.of(field, weight, listed, request)._replace(ranks=np.array(ranks, int)))
    return legs


@stage("rerank")
def rerank_leg(
    corpus: Corpus, phrasings: Sequence[Query], request: Request, found: Candidates, weight: float
) -> Leg:
    """The best of what the legs found, in the order of a model that reads each beside the query.

    A passage gets the score of the phrasing that it fits best.
    """
    from hybrid_retriever.models.rerank import rerank

    def scores_for(query: Query) -> Array:
        scores = np.array(rerank(request.rerank, query.text, hits))
        if query.history:
            together = rerank(request.rerank, query.history.transcript, hits)
            scores += min(query.history.continuity, MOST_HISTORY_SHARE) * (together - scores)
        return scores

    if hits := corpus.read(found):
        scores = np.max(list(map(scores_for, phrasings)), axis=0)
        found = found.with_scores(scores)[(-scores).argsort(kind="stable")]  # ties keep their order
    return Leg.of(RERANK, request.ranking.weights.get(RERANK, weight), found, request)
