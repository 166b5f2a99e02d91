"""The ranked lists that go into fusion. No leg sees another's results."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple, TypeAlias

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.filters.values import magnitudes, values_at
from hybrid_retriever.search.corpus import Candidate, Corpus, Cutoff, per_document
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

# What a list ranks: a document's id, and where the passage starts or, for all of them, WHOLE.
Key: TypeAlias = tuple[bytes, int]
WHOLE = -1


class Leg(NamedTuple):
    name: str
    weight: float
    candidates: dict[Key, Candidate]
    ranks: dict[Key, int]
    document_scores: dict[bytes, float] | None = None  # in place of the candidates' own

    def score(self, key: Key) -> float:
        scores = self.document_scores
        return self.candidates[key].score if scores is None else scores.get(key[0], 0.0)

    @property
    def is_search(self) -> bool:
        return self.name.partition(":")[0] in (*LEGS, DEFINITION)

    @classmethod
    def of(cls, name: str, weight: float, found: Iterable[Candidate], request: Request) -> "Leg":
        by_document = request.unit == "document"
        candidates = {(each.id, WHOLE if by_document else each.start): each for each in found}
        return cls(name, weight, candidates, dict(zip(candidates, count(1))))


@stage("sparse")
def sparse_leg(corpus: Corpus, phrasing: Query, request: Request, depth: int) -> list[Candidate]:
    query, statistics, ranking = phrasing.keywords, phrasing.statistics, request.ranking
    rescored = PROXIMITY_DEPTH if ranking.proximity and len(query.sequence) > 1 else 0

    cutoff = cutoff_of(request, depth, rescored)
    found = corpus.sparse(query, statistics, ranking, cutoff)
    if top := found[:rescored]:
        # A bonus is never negative, so these stay ahead of the rest.
        bonuses = corpus.proximity(query, query.weights(ranking, statistics), top)
        found[:rescored] = sorted(
            Candidate(negated_score - ranking.proximity * bonus, id, start, part, row)
            for (negated_score, id, start, part, row), bonus in zip(top, bonuses, strict=True)
        )
    return list(per_document(found, cutoff.most)[:depth])


@stage("dense")
def dense_leg(corpus: Corpus, vector: Array, request: Request, depth: int) -> list[Candidate]:
    return corpus.dense(vector, cutoff_of(request, depth))[:depth]


def definition_leg(corpus: Corpus, query: str, request: Request) -> list[Candidate]:
    """A query that is only a name in source code asks for that name's definition."""
    if not (request.runs("sparse") and (match := NAME.fullmatch(query))):
        return []
    mark = parse_query(corpus.analyzer, definition_mark(match["name"]))
    statistics = corpus.statistics(mark.terms)
    # A custom analyzer may cut the mark into pieces, which any number could match.
    if len(mark.terms) != 1 or not statistics.frequencies[0]:
        return []
    found = corpus.sparse(mark, statistics, request.ranking, Cutoff(MOST_DEFINITIONS))
    return list(per_document(found[:MOST_DEFINITIONS], 1 if request.unit == "document" else None))


def cutoff_of(request: Request, depth: int, head: int = 0) -> Cutoff:
    """One long document must not crowd out the rest."""
    return Cutoff(depth, 1 if request.unit == "document" else request.max_per_document, head)


def custom_leg(corpus: Corpus, name: str, request: Request, best: dict[bytes, Candidate]) -> Leg:
    """The user's list of documents, each as its `best` passage so far, or else its first."""
    ids = [*dict.fromkeys(request.rankings[name])]
    passages = {each.id: each for each in reversed(corpus.passages_of(ids))} | best
    found = [passages[id].with_score(0.0) for id in map(str.encode, ids) if id in passages]
    return Leg.of(name, request.ranking.weights.get(name, 1.0), found, request)


def boost_legs(corpus: Corpus, request: Request, found: dict[Key, Candidate]) -> list[Leg]:
    """What the legs found, by metadata: largest or latest first. Equal values share a rank."""
    hits = corpus.read(list(found.values()))
    legs = []
    for field, weight in request.boost.items():
        values = {
            key: max(numbers)
            for key, hit in zip(found, hits, strict=True)
            if (numbers := magnitudes(values_at(hit.metadata, field)))
        }
        by_document = sorted({key[0]: value for key, value in values.items()}.values())
        ranks = {
            key: len(by_document) - bisect_right(by_document, value) + 1
            for key, value in values.items()
        }
        candidates = {key: found[key].with_score(value) for key, value in values.items()}
        legs.append(Leg(field, weight, candidates, ranks))
    return legs


@stage("rerank")
def rerank_leg(
    corpus: Corpus,
    phrasings: Sequence[Query],
    request: Request,
    found: dict[Key, Candidate],
    weight: float,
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

    hits = corpus.read(list(found.values()))
    scores = np.max(list(map(scores_for, phrasings)), axis=0).tolist() if found else []
    scored = [each.with_score(score) for each, score in zip(found.values(), scores, strict=True)]
    scored.sort(key=lambda each: each.negated_score)  # ties keep the fused order
    return Leg.of(RERANK, request.ranking.weights.get(RERANK, weight), scored, request)
