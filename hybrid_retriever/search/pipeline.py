"""From a query to its hits: the legs, fusion, the optional stages, and reading the text."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from hybrid_retriever.documents import Array, Hit, LegRank
from hybrid_retriever.fusion import fuse
from hybrid_retriever.parallel import run_in_background
from hybrid_retriever.search import legs, pending
from hybrid_retriever.search.corpus import Candidate, Corpus, per_document
from hybrid_retriever.search.document_list import with_document_list
from hybrid_retriever.search.highlighting import Highlighter
from hybrid_retriever.search.history import vector_for_floor
from hybrid_retriever.search.legs import WHOLE, Key, Leg
from hybrid_retriever.search.query_rewriting import Query
from hybrid_retriever.search.request import DEFINITION, LEGS, RERANK, Request
from hybrid_retriever.search.weights import leg_weights
from hybrid_retriever.timing import stage

# The fewest hits that a reranker reads, and that diversity chooses from.
RERANKED, DIVERSIFIED = 16, 30
# A reranker ranks better than one leg, and worse than two together.
RERANK_WEIGHT, LONE_LEG_RERANK_WEIGHT = 0.5, 2.0


class Fused(NamedTuple):
    legs: list[Leg]
    scores: dict[Key, float]
    order: list[Key]
    is_fused: bool  # a single leg that was asked for by name keeps its own scores

    def passage(self, key: Key) -> Candidate:
        """For a document: the passage from the leg that added most to its score."""
        holders = [leg for leg in self.legs if key in leg.ranks]
        _, start = key
        if start == WHOLE:
            holders.sort(key=lambda leg: (not leg.is_search, leg.ranks[key] / leg.weight))
        return holders[0].candidates[key]

    def ranks(self, key: Key) -> dict[str, LegRank]:
        return {
            leg.name: LegRank(leg.ranks[key], leg.score(key))
            for leg in self.legs
            if key in leg.ranks
        }


def start_sparse_leg(corpus: Corpus, query: Query, request: Request) -> Query:
    """Begin the keyword leg of a hybrid search, so that it runs while the query is embedded."""
    if not all(map(request.runs, LEGS)):
        return query
    depth = leg_depth(request, is_fused=True)
    matches = run_in_background(lambda: _sparse_results(corpus, query, request, depth))
    return query._replace(running_sparse=(depth, matches))


def rank(corpus: Corpus, phrasings: Sequence[Query], request: Request) -> Fused:
    """Run the legs for each phrasing of one query, and fuse all lists."""
    definitions = legs.definition_leg(corpus, phrasings[0].text, request)
    more_lists = phrasings[1:] or definitions or request.boost or request.rankings or request.rerank
    is_fused = request.mode == "hybrid" or bool(more_lists)
    depth = leg_depth(request, is_fused)
    lists = [
        leg
        for number, query in enumerate(phrasings, 1)
        for leg in _legs(corpus, query, request, depth, f":{number}" if number > 1 else "")
    ]
    if definitions:
        weight = legs.DEFINITION_WEIGHT * sum(leg.weight for leg in lists)
        lists.append(Leg.of(DEFINITION, weight, definitions, request))
    if not is_fused:
        scores = {key: found.score for leg in lists for key, found in leg.candidates.items()}
        return Fused(lists, scores, list(scores), False)

    rerank_weight = RERANK_WEIGHT if len(lists) > 1 else LONE_LEG_RERANK_WEIGHT
    if request.rankings:
        fused = _fuse(lists, request)
        best = {key[0]: fused.passage(key) for key in reversed(fused.order)}
        lists += [legs.custom_leg(corpus, name, request, best) for name in request.rankings]
    if not definitions:
        lists = with_document_list(corpus, phrasings, request, lists)
    fused = _fuse(lists, request)
    if request.boost:
        passages = {key: fused.passage(key) for key in fused.order}
        fused = _fuse([*fused.legs, *legs.boost_legs(corpus, request, passages)], request)
    if request.rerank:
        shortlist = _shortlist(corpus, phrasings[0], request, fused)
        reranked = legs.rerank_leg(corpus, phrasings, request, shortlist, rerank_weight)
        fused = _fuse([*fused.legs, reranked], request)
    return fused


@stage("reading")
def select_hits(
    corpus: Corpus, phrasings: list[Query], request: Request, fused: Fused
) -> list[Hit]:
    """The hits: the head of the fused order, after the optional stages."""
    query, corrections = phrasings[0], corrections_used(phrasings, request)
    if request.rerank:  # its list is the last, and is the shortlist
        reranked, floor = fused.legs[-1].candidates, request.min_rerank_score
        keys = [key for key in fused.order if key in reranked]
        passages = {k: reranked[k] for k in keys if floor is None or reranked[k].score >= floor}
    else:
        passages = _shortlist(corpus, query, request, fused)
    keys = list(passages)
    if request.diversity and keys:
        vectors = pending.vectors_of(corpus, request, list(passages.values()), len(keys))
        keys = [keys[at] for at in diversify(vectors, request.diversity, request.k)]
    keys = keys[: request.k]
    hits = corpus.read([passages[key] for key in keys])
    highlighter = Highlighter(corpus, phrasings) if request.highlight else None
    for hit, key in zip(hits, keys, strict=True):
        hit.score, hit.legs, hit.highlighter = fused.scores[key], fused.ranks(key), highlighter
        hit.corrections, hit.fell_back = dict(corrections), query.fell_back
    return hits


def corrections_used(phrasings: Sequence[Query], request: Request) -> dict[str, str]:
    """Some reach only the keyword leg, which may not have run."""
    return {
        typed: used
        for query in phrasings
        for typed, used in query.corrections.items()
        if request.runs("sparse") or used in query.text
    }


def diversify(vectors: Array, diversity: float, k: int) -> list[int]:
    """Pick `k` of the ranked `vectors`, trading rank against similarity to those already picked.

    Relevance comes from rank, so a keyword match counts as much as it did in fusion. Similarity
    starts halfway between the least alike and a copy: some models put all their cosines above 0.7,
    and a penalty for merely sharing the topic would favour hits that are off it.
    """
    relevance = np.linspace(1, 0, len(vectors))
    halfway = (1 + min(float(np.vecdot(vectors, vectors[0]).min()), 0.9)) / 2
    similarity = np.zeros(len(vectors))
    picked: list[int] = []
    for _ in range(min(k, len(vectors))):
        value = (1 - diversity) * relevance - diversity * similarity
        value[picked] = -np.inf
        picked.append(int(value.argmax()))
        cosines = np.vecdot(vectors, vectors[picked[-1]])  # `@` would wake BLAS's threads
        similarity = np.maximum(similarity, (cosines - halfway) / (1 - halfway))
    return picked


def _legs(corpus: Corpus, query: Query, request: Request, depth: int, suffix: str) -> list[Leg]:
    found: dict[str, list[Candidate]] = {}
    if request.runs("sparse"):
        found["sparse"] = _sparse_results(corpus, query, request, depth)
    if request.runs("dense") and query.vector is not None:
        found["dense"] = legs.dense_leg(corpus, query.vector, request, depth)
    weights = dict.fromkeys(found, 1.0)
    if len(found) == 2 and request.ranking.weights.keys().isdisjoint(found):
        weights = leg_weights(corpus, query, request.ranking, **found)
    if request.mode == "hybrid":
        weights |= request.ranking.weights
    lists = [Leg.of(name + suffix, weights[name], found[name], request) for name in found]
    if corpus.pending and len(lists) == 2:
        return pending.adjust_for_pending(corpus, *lists)
    return lists


def _sparse_results(corpus: Corpus, query: Query, request: Request, depth: int) -> list[Candidate]:
    if query.running_sparse and query.running_sparse[0] == depth:
        return query.running_sparse[1]()
    return legs.sparse_leg(corpus, query, request, depth)


def _shortlist(
    corpus: Corpus, query: Query, request: Request, fused: Fused
) -> dict[Key, Candidate]:
    """The head of the fused order, less what is too unlike the query or repeats a document."""
    is_narrowed = request.min_similarity is not None or request.max_per_document
    head = fused.order if is_narrowed else fused.order[: _shortlist_size(request)]
    keys = {fused.passage(key): key for key in head}
    passages: Sequence[Candidate] = list(keys)
    if request.min_similarity is not None and query.vector is not None and passages:
        vectors = pending.vectors_of(corpus, request, passages, _shortlist_size(request))
        near = np.vecdot(vectors, vector_for_floor(query)) >= request.min_similarity
        passages = list(compress(passages, near))
    passages = per_document(passages, request.max_per_document)[: _shortlist_size(request)]
    return {keys[passage]: passage for passage in passages}


def leg_depth(request: Request, is_fused: bool) -> int:
    is_cut_later = is_fused or request.min_similarity is not None
    return max(_shortlist_size(request), request.ranking.depth if is_cut_later else 1)


def _shortlist_size(request: Request) -> int:
    if request.diversity:
        return max(3 * request.k, DIVERSIFIED)
    return max(request.k, RERANKED) if request.rerank else request.k


@stage("fusion")
def _fuse(lists: list[Leg], request: Request) -> Fused:
    lists = [leg for leg in lists if leg.weight or leg.name == RERANK]
    ranks, weights = [leg.ranks for leg in lists], [leg.weight for leg in lists]
    scores = fuse(ranks, request.ranking.rrf_k, weights)
    matched = set().union(*(leg.ranks for leg in lists if leg.name.partition(":")[0] == "sparse"))
    # On a tie a keyword match wins: it may be the exact code that the model cannot tell apart.
    order = sorted([(-score, key not in matched, key) for key, score in scores.items()])
    return Fused(lists, scores, [key for _, _, key in order], True)
