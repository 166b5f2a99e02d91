"""From a query to its hits: the legs, fusion, the optional stages, and reading the text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hybrid_retriever.documents import Array, Hit, LegRank
from hybrid_retriever.fusion import fuse
from hybrid_retriever.search import legs, pending
from hybrid_retriever.search.candidates import (
    NO_CANDIDATES,
    Candidates,
    best_first,
    join,
    positions,
)
from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.search.document_list import with_document_list
from hybrid_retriever.search.highlighting import Highlighter
from hybrid_retriever.search.history import vector_for_floor
from hybrid_retriever.search.legs import Leg
from hybrid_retriever.search.query_rewriting import Query
from hybrid_retriever.search.request import DEFINITION, RERANK, Request
from hybrid_retriever.search.weights import leg_weights
from hybrid_retriever.timing import stage

# The fewest hits that a reranker reads, and that diversity chooses from.
RERANKED, DIVERSIFIED = 16, 30
# A reranker ranks better than one leg, and worse than two together.
RERANK_WEIGHT, LONE_LEG_RERANK_WEIGHT = 0.5, 2.0


class Fused(NamedTuple):
    legs: list[Leg]
    found: Candidates  # best first; for a document, the passage from the leg that ranks it best
    is_fused: bool  # a single leg that was asked for by name keeps its own scores

    def ranks(self, wanted: Candidates) -> list[dict[str, LegRank]]:
        """For each passage, where the lists that have it put it."""
        ranks: list[dict[str, LegRank]] = [{} for _ in range(len(wanted))]
        for leg in self.legs:
            for own, at in zip(ranks, leg.positions(wanted).tolist(), strict=True):
                if at >= 0:
                    own[leg.name] = LegRank(leg.ranks.item(at), leg.found.scores.item(at))
        return ranks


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
        return Fused(lists, join([leg.found for leg in lists]), False)

    rerank_weight = RERANK_WEIGHT if len(lists) > 1 else LONE_LEG_RERANK_WEIGHT
    if request.rankings:
        best = _fuse(corpus, lists, request).found
        lists += [legs.custom_leg(corpus, name, request, best) for name in request.rankings]
    if not definitions:
        lists = with_document_list(corpus, phrasings, request, lists)
    fused = _fuse(corpus, lists, request)
    if request.boost:
        boosts = legs.boost_legs(corpus, request, fused.found)
        fused = _fuse(corpus, [*fused.legs, *boosts], request)
    if request.rerank:
        shortlist = _shortlist(corpus, phrasings[0], request, fused.found)
        reranked = legs.rerank_leg(corpus, phrasings, request, shortlist, rerank_weight)
        fused = _fuse(corpus, [*fused.legs, reranked], request)
    return fused


@stage("reading")
def select_hits(
    corpus: Corpus, phrasings: list[Query], request: Request, fused: Fused
) -> list[Hit]:
    """The hits: the head of the fused order, after the optional stages."""
    query, corrections = phrasings[0], corrections_used(phrasings, request)
    if request.rerank:  # its list is the last, and is the shortlist
        reranked, floor = fused.legs[-1], request.min_rerank_score
        if floor is not None:
            reranked = reranked._replace(found=reranked.found[reranked.found.scores >= floor])
        found = fused.found[reranked.positions(fused.found) >= 0]
    else:
        found = _shortlist(corpus, query, request, fused.found)
    if request.diversity and found:
        vectors = pending.vectors_of(corpus, request, found, len(found))
        found = found[diversify(vectors, request.diversity, request.k)]
    found = found[: request.k]
    hits = corpus.read(found)
    highlighter = Highlighter(corpus, phrasings) if request.highlight else None
    for hit, score, ranks in zip(hits, found.scores.tolist(), fused.ranks(found), strict=True):
        hit.score, hit.legs, hit.highlighter = score, ranks, highlighter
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
    found: dict[str, Candidates] = {}
    if request.runs("sparse"):
        found["sparse"] = legs.sparse_leg(corpus, query, request, depth)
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


def _shortlist(corpus: Corpus, query: Query, request: Request, found: Candidates) -> Candidates:
    """The head of the fused order, less what is too unlike the query or repeats a document."""
    size = _shortlist_size(request)
    if request.min_similarity is not None and query.vector is not None and found:
        vectors = pending.vectors_of(corpus, request, found, size)
        found = found[np.vecdot(vectors, vector_for_floor(query)) >= request.min_similarity]
    return found.per_document(request.max_per_document)[:size]


def leg_depth(request: Request, is_fused: bool) -> int:
    is_cut_later = is_fused or request.min_similarity is not None
    return max(_shortlist_size(request), request.ranking.depth if is_cut_later else 1)


def _shortlist_size(request: Request) -> int:
    if request.diversity:
        return max(3 * request.k, DIVERSIFIED)
    return max(request.k, RERANKED) if request.rerank else request.k


@stage("fusion")
def _fuse(corpus: Corpus, lists: list[Leg], request: Request) -> Fused:
    lists = [leg for leg in lists if leg.weight or leg.name == RERANK]
    if not any(leg.found for leg in lists):
        return Fused(lists, NO_CANDIDATES, True)
    by_keywords = [leg for leg in lists if leg.name.partition(":")[0] == "sparse"]
    ordered = by_keywords + [leg for leg in lists if leg.name.partition(":")[0] != "sparse"]
    entries = join([leg.found for leg in ordered])
    keys = entries.documents if request.unit == "document" else entries.addresses
    numbers = positions(keys, keys)  # of a passage or document: where it first stands
    ranks, weights = [leg.ranks for leg in ordered], [leg.weight for leg in ordered]
    scores = fuse(numbers, ranks, request.ranking.rrf_k, weights)
    distinct = chosen = (numbers == np.arange(len(keys))).nonzero()[0]
    if request.unit == "document":
        order = _by_preference(ordered)
        chosen = order[positions(keys[order], keys[distinct])]
    found = Candidates(entries.addresses[chosen], entries.documents[chosen], scores[distinct])
    # On a tie a keyword match wins: it may be the exact code that the model cannot tell apart.
    is_unmatched = distinct >= sum(len(leg.found) for leg in by_keywords)
    return Fused(lists, best_first(found, corpus.ids_of, is_unmatched), True)


def _by_preference(lists: list[Leg]) -> Array:
    """The entries of all lists: the searches' first, and by their weight over their rank."""
    is_other = np.repeat([not leg.is_search for leg in lists], [len(leg.found) for leg in lists])
    return np.lexsort([np.concatenate([-leg.weight / leg.ranks for leg in lists]), is_other])
