"""Why a document, or a passage of it, ranks where it does."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hybrid_retriever import limits
from hybrid_retriever.documents import Array, Hit, LegRank
from hybrid_retriever.errors import InputError
from hybrid_retriever.fusion import share
from hybrid_retriever.search import legs, pipeline
from hybrid_retriever.search.candidates import NO_CANDIDATES, Candidates, positions
from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.search.pipeline import Fused
from hybrid_retriever.search.query_rewriting import Query
from hybrid_retriever.search.request import Request
from hybrid_retriever.text.boundaries import Span
from hybrid_retriever.text.display import printable, text_table
from hybrid_retriever.text.quotes import QuoteFinder

PREVIEW = 70  # characters that show which passage is meant


class TermScore(NamedTuple):
    term: str
    weight: float  # in the query: 2 if it is there twice, 0 for a stop word
    tf: int
    title_tf: int
    df: int
    idf: float
    length_factor: float  # of the body; its tf is divided by this
    contribution: float


class ListShare(NamedTuple):
    name: str
    weight: float
    rank: int | None
    score: float | None
    share: float  # of the fused score
    why_absent: str = ""


@dataclass
class Explanation:
    """`terms` and `proximity` sum to the sparse score, and the shares of `lists` to `score`."""

    id: str
    summary: str
    rank: int | None = None  # after fusion, even beyond k
    score: float = 0.0
    passage: Hit | None = None  # the one that `terms` describe
    terms: list[TermScore] = field(default_factory=list)
    proximity: float = 0.0
    lists: list[ListShare] = field(default_factory=list)
    corrections: dict[str, str] = field(default_factory=dict)  # of the query's typos
    history_weight: float = 0.0  # 0 for a new subject, and up to 2 for a vague follow-up
    pending: int = 0  # passages inside the filter that are not embedded yet
    is_pending: bool = False  # some of this document's are
    fell_back: bool = False  # to keywords alone, as the hosted model was down
    source: int | None = None  # with a budget: its number in that context, if it is there

    def __str__(self) -> str:
        blocks = [printable(f"{self.id}: {self.summary}")]
        if self.passage:
            preview = " ".join(self.passage.text[:PREVIEW].split())
            blocks.append(printable(f"passage {self.passage.start}-{self.passage.end}: {preview}"))
        if self.pending:
            among = ", some of this document's among them" if self.is_pending else ""
            blocks.append(f"{self.pending:,} passages are not embedded yet{among}.")
        if self.fell_back:
            blocks.append("The hosted model is down, so the search was by keywords alone.")
        if self.history_weight:
            blocks.append(f"The chat's history has a weight of {self.history_weight:.2f}.")
        if self.corrections:
            blocks.append(text_table(["typed", "searched_for"], self.corrections.items()))
        if self.lists:
            blocks.append(text_table(ListShare._fields, self.lists))
        if self.terms:
            bonus = ("(proximity)", *[None] * 6, self.proximity)
            blocks.append(text_table(TermScore._fields, [*self.terms, bonus]))
        return "\n\n".join(blocks)


def explain(
    corpus: Corpus,
    phrasings: list[Query],
    request: Request,
    id: str,
    quote: str | Span | None = None,
) -> Explanation:
    """With a `quote`, its text or offsets, about the best passage that holds it."""
    passages = corpus.passages_of([id])
    if not passages:
        if corpus.entry(id):
            return Explanation(id, "filtered out, by a required phrase")
        return Explanation(id, "not in the index, or filtered out")  # saying which would leak

    if quote is not None:
        if request.unit == "document":
            raise InputError(
                "a passage has no rank among documents; to explain one, use the unit 'passage'"
            )
        if not (passages := _with_quote(corpus, id, quote, passages)):
            return Explanation(id, "that passage is filtered out, by a required phrase")

    is_pending = corpus.pending > 0 and bool(corpus.are_pending(passages).any())
    fused = pipeline.rank(corpus, phrasings, request)
    places = np.flatnonzero(positions(passages.addresses, fused.found.addresses) >= 0)[:1]
    best = fused.found[places]
    ranks = fused.ranks(best)[0] if best else {}
    starts = {hit.start for hit in corpus.read(passages)} if quote is not None else None
    if "sparse" in ranks:
        [sparse] = (leg for leg in fused.legs if leg.name == "sparse")
        passages = sparse.found[sparse.positions(best)]
    elif best and request.unit == "passage":
        passages = best
    passage, terms = _best_match(corpus, phrasings[0], request, passages)

    result = Explanation(id, "", passage=corpus.read(passage)[0], terms=terms)
    result.corrections = pipeline.corrections_used(phrasings, request)
    result.fell_back = phrasings[0].fell_back
    result.history_weight = phrasings[0].history.weight if phrasings[0].history else 0.0
    result.pending, result.is_pending = corpus.pending, is_pending
    bm25 = sum(term.contribution for term in terms)
    if "sparse" in ranks and ranks["sparse"].score > bm25 * (1 + 1e-5):  # beyond float32 rounding
        result.proximity = ranks["sparse"].score - bm25
    result.lists = [
        _list_share(fused, leg, ranks.get(leg.name), request, matches=bm25 > 0)
        for leg in fused.legs
    ]
    if not best:
        reasons = "; ".join(f"{each.name}: {each.why_absent}" for each in result.lists)
        result.summary = f"not found ({reasons or 'no leg ran'})"
        return result
    result.rank, result.score = places.item() + 1, best.scores.item()
    hits = pipeline.select_hits(corpus, phrasings, request, fused)
    returned = [
        n for n, hit in enumerate(hits, 1) if hit.id == id and (not starts or hit.start in starts)
    ]
    result.summary = f"rank {result.rank} with score {result.score:.4g}, "
    if returned:
        result.summary += f"returned as hit {returned[0]}"
    elif result.rank > request.k:
        result.summary += f"beyond k={request.k}"
    else:
        result.summary += "dropped after fusion, by a floor, a cap or diversity"
    return result


def _with_quote(corpus: Corpus, id: str, quote: Any, passages: Candidates) -> Candidates:
    """For each place that has the quote, the passages that hold the most of it."""
    if not (entry := corpus.entry(id)):
        return NO_CANDIDATES
    holds = np.zeros(len(entry.passages), np.bool_)
    spans = [(passage.start, passage.end) for passage in entry.passages]
    for place in _find_quote(id, entry.text, quote):
        firsts, lasts = place.searchsorted(spans).T
        held = lasts - firsts
        holds |= held == held.max()
    return passages[holds[passages.addresses - passages.documents]]


def _find_quote(id: str, text: str, quote: Any) -> list[Array]:
    most = limits.DOCUMENT_CHARACTERS
    if isinstance(quote, tuple | list) and len(quote) == 2:
        start, end = (limits.whole_number("a passage's offset", at, 0, most) for at in quote)
        places = QuoteFinder(text).places(span=(start, end))
    elif isinstance(quote, str):
        places = QuoteFinder(text).places(quote)
    else:
        raise InputError(f"passage must be its text, or (start, end), not {quote!r:.60}")
    if not places:
        raise InputError(f"the passage {quote!r:.60} is not in {id!r}; quote its words exactly")
    return places


def _best_match(
    corpus: Corpus, phrasing: Query, request: Request, passages: Candidates
) -> tuple[Candidates, list[TermScore]]:
    query, statistics, formula = phrasing.keywords, phrasing.statistics, request.ranking
    weights, totals = query.weights(formula, statistics), statistics.totals
    best, shapes = max(
        enumerate(corpus.shapes(query.terms, each) for each in passages.addresses.tolist()),
        key=lambda pair: weights @ formula.saturation(pair[1], totals),
    )
    columns = (
        query.boosted_counts(statistics.frequencies),
        shapes[:, 0],
        shapes[:, 1],
        statistics.frequencies.astype(int),
        formula.idf_values(statistics),
        formula.length_factors(shapes[:, 2:], totals)[:, 0],
        weights * formula.saturation(shapes, totals),
    )
    rows = zip(query.labels, *(column.tolist() for column in columns), strict=True)
    # Of a history's many terms, only those that match are listed.
    own = len((phrasing.history.alone.keywords if phrasing.history else query).terms)
    return passages[[best]], [TermScore(*row) for at, row in enumerate(rows) if at < own or row[-1]]


def _list_share(
    fused: Fused, leg: legs.Leg, place: LegRank | None, request: Request, matches: bool
) -> ListShare:
    if place:
        rank, score = place
        part = share(rank, request.ranking.rrf_k, leg.weight) if fused.is_fused else score
        return ListShare(leg.name, leg.weight, rank, score, part)
    depth = pipeline.leg_depth(request, fused.is_fused)
    if leg.name == "sparse" and not matches:
        why = "no term matched"
    elif leg.is_search and len(leg.ranks) >= depth:
        why = f"below the depth of {depth}"
    else:
        why = "not in this list"
    return ListShare(leg.name, leg.weight, None, None, 0.0, why)
