"""A query flows straight through: two legs, fusion, the winners' text, the optional stages."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from hybrid_retriever.documents import Array, Hit, LegRank
from hybrid_retriever.fusion import fuse
from hybrid_retriever.search import legs
from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.search.diversity import diversify
from hybrid_retriever.search.legs import WHOLE, Key, Leg
from hybrid_retriever.search.names import DEFINITION_WEIGHT, definitions_of
from hybrid_retriever.search.request import Request
from hybrid_retriever.search.view import Candidate
from hybrid_retriever.search.weights import leg_weights
from hybrid_retriever.sparse.query import parse_query

SHORTLIST = 30  # the fewest hits that a reranker, or diversity, chooses from


class Query(NamedTuple):
    text: str
    vector: Array | None


class Fused(NamedTuple):
    legs: list[Leg]
    scores: dict[Key, float]
    order: list[Key]
    is_fused: bool  # a single leg that was asked for by name keeps its own scores

    def passage(self, key: Key) -> Candidate:
        """For a document: the passage of the leg that gave it most."""
        holders = [leg for leg in self.legs if key in leg.ranks]
        _, start = key
        if start == WHOLE:
            holders.sort(key=lambda leg: (not leg.is_search, leg.ranks[key] / leg.weight))
        return holders[0].candidates[key]

    def ranks(self, key: Key) -> dict[str, LegRank]:
        return {
            leg.name: LegRank(leg.ranks[key], -leg.candidates[key].loss)
            for leg in self.legs
            if key in leg.ranks
        }


def rank(corpus: Corpus, phrasings: Sequence[Query], request: Request) -> Fused:
    """Run the legs for each phrasing of one query, and fuse all lists."""
    definitions = definitions_of(corpus, phrasings[0].text, request)
    extras = phrasings[1:] or definitions or request.boost or request.rankings
    is_fused = request.mode == "hybrid" or bool(extras)
    depth = leg_depth(request, is_fused)
    lists: list[Leg] = []
    for number, (text, vector) in enumerate(phrasings, 1):
        suffix = f":{number}" if number > 1 else ""
        weights: dict[str, float] = {request.mode: 1.0}
        if request.mode != "dense":
            keywords = parse_query(corpus.analyzer, text)
            statistics = corpus.statistics(keywords.terms)
            if request.mode == "hybrid":
                weights = leg_weights(corpus, text, keywords, statistics, request.ranking)
            if weight := weights["sparse"]:
                found = legs.sparse_leg(corpus, keywords, statistics, request, depth)
                lists.append(Leg.of("sparse" + suffix, weight, found, request))
        if (weight := weights.get("dense", 0)) and vector is not None:
            found = legs.dense_leg(corpus, vector, request, depth)
            lists.append(Leg.of("dense" + suffix, weight, found, request))
    if definitions:
        weight = DEFINITION_WEIGHT * sum(leg.weight for leg in lists)
        lists.append(Leg.of("definition", weight, definitions, request))
    if not is_fused:
        scores = {key: -found.loss for leg in lists for key, found in leg.candidates.items()}
        return Fused(lists, scores, list(scores), False)

    fused = _fuse(lists, request)
    if request.rankings:
        best = {key[0]: fused.passage(key) for key in reversed(fused.order)}
        brought = [legs.brought_leg(corpus, name, request, best) for name in request.rankings]
        fused = _fuse([*fused.legs, *brought], request)
    if request.boost:
        passages = {key: fused.passage(key) for key in fused.order}
        fused = _fuse([*fused.legs, *legs.boost_legs(corpus, request, passages)], request)
    return fused


def choose(corpus: Corpus, query: Query, request: Request, fused: Fused) -> list[Hit]:
    """The hits: the head of the fused order, after the optional stages."""
    narrowed = request.min_similarity is not None or request.max_per_document
    keys = {
        fused.passage(key): key for key in fused.order[: None if narrowed else _wanted(request)]
    }
    passages: Sequence[Candidate] = list(keys)
    if request.min_similarity is not None and query.vector is not None:
        near = corpus.vectors(passages) @ query.vector >= request.min_similarity
        passages = list(compress(passages, near))
    passages = legs.per_document(passages, request.max_per_document)[: _wanted(request)]

    hits = corpus.read(passages)
    for hit, passage in zip(hits, passages, strict=True):
        hit.score, hit.legs = fused.scores[keys[passage]], fused.ranks(keys[passage])
    order = list(range(len(hits)))
    if request.rerank and hits:
        from hybrid_retriever.search.rerank import rerank

        order = rerank(request.rerank, query.text, hits, request.min_rerank_score)
    if request.diversity and order:
        vectors = corpus.vectors([passages[i] for i in order])
        order = [order[i] for i in diversify(vectors, request.diversity, request.k)]
    return [hits[i] for i in order[: request.k]]


def leg_depth(request: Request, is_fused: bool) -> int:
    is_cut_later = is_fused or request.min_similarity is not None
    return max(_wanted(request), request.ranking.depth if is_cut_later else 1)


def _wanted(request: Request) -> int:
    if request.diversity:
        return max(3 * request.k, SHORTLIST)
    return max(request.k, SHORTLIST) if request.rerank else request.k


def _fuse(lists: list[Leg], request: Request) -> Fused:
    lists = [leg for leg in lists if leg.weight]
    scores = fuse(
        [leg.ranks for leg in lists], request.ranking.rrf_k, [leg.weight for leg in lists]
    )
    matched = set().union(*(leg.ranks for leg in lists if leg.name.partition(":")[0] == "sparse"))
    # On a tie a keyword match wins: it may be the exact code that the model cannot tell apart.
    order = sorted([(-score, key not in matched, key) for key, score in scores.items()])
    return Fused(lists, scores, [key for _, _, key in order], True)
