"""Ranks whole documents: of those that look alike, the ones that the question names come first.

The legs tell subjects apart, but hardly two reports or two versions of a manual. So a document
loses one rank to each look-alike that the question names in its place. The others share rank 1.
"""

import re
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.search.candidates import positions
from hybrid_retriever.search.corpus import Corpus, View
from hybrid_retriever.search.legs import Leg
from hybrid_retriever.search.query_rewriting import Query
from hybrid_retriever.search.weights import HEAD
from hybrid_retriever.sparse.formula import Formula
from hybrid_retriever.sparse.query import PART_WEIGHT
from hybrid_retriever.sparse.whole_documents import Profiles, similarities

MOST_COMPARED, MOST_NAMED = 200, 16  # documents that the legs found, and others by their names
TEXT_SHARE, TEXT_K1, TEXT_B = 1 / 3, 8, 0.75  # BM25 of the opening and text, beside the name's
ALIKE_FROM, ALIKE_AT = 0.5, 0.7  # the share of terms in common; unrelated documents have about 0.2
LONG = 300  # passages; a document of this size has something on every question in its field
FLAT = 0.8  # the tenth keyword score over the first, in a list that is guessing
FEWEST_WITH_OPENING = 10  # passages; the start of a shorter document is no title page
LEAST_IDF = 0.3  # a word that three documents in four have names nothing
LEAST_EVIDENCE = 0.1
COMPARING = re.compile(r"^compar|\b(?:vs|versus)\b")  # in the question's terms
MOST_SIDES = 4  # of a comparison

# For each document, by its address, the share of its passages that hold each term.
Named: TypeAlias = dict[int, dict[int, float]]


class DocumentRanking(NamedTuple):
    evidence: float  # from 0 to 1, that the question names a document
    ranks: dict[int, int]
    scores: dict[int, float]
    named: Named  # one, or each side of a comparison; none for a group, such as a version's folder


def rank_documents(
    corpus: Corpus, phrasings: Sequence[Query], formula: Formula, lists: Sequence[Leg]
) -> DocumentRanking | None:
    """Of the documents that the `lists` hold, and of others by name. None without evidence."""
    asked = [(query.history.alone if query.history else query).keywords for query in phrasings]
    compares = any(COMPARING.search(" ".join(keywords.labels)) for keywords in asked)
    if corpus.documents < 2 or (corpus.passages == corpus.documents and not compares):
        return None
    found, beyond = _documents_in(lists)
    terms, counts, weights = _terms_of(phrasings, formula)
    latest = {term for keywords in asked for term in keywords.terms.tolist()}
    is_latest = np.array([term in latest for term in terms.tolist()], np.bool_)
    counts = np.where(is_latest, counts, counts.clip(max=PART_WEIGHT))
    if not (documents := _profiles(corpus, terms, weights, found, any_size=compares)):
        return None
    addresses, ids, sizes, words, sketches, held = documents
    held[:, 2] = np.where(held[:, 0], sizes[:, None], held[:, 2])  # a name is about all passages
    matched = np.bitwise_or.reduce((held[:, 0] > 0) << terms % 64, axis=1)  # of each name's words
    coverage = _share(matched, words)
    similarity = similarities(sketches)
    length = np.minimum(sizes / LONG, 1) ** 2 * _flatness(lists[0])
    # Keywords may pass over a document that is asked for by name, for others that cite it.
    is_missed = (coverage > 0.5) & (positions(lists[0].found.documents, addresses) < 0)
    may_matter = (similarity.max(axis=1) > ALIKE_FROM) | (length > LEAST_EVIDENCE) | is_missed
    if not (compares or may_matter.any()):
        return None

    name, opening, text, idf = _term_scores(corpus, documents, terms, counts)
    scores = name.sum(axis=1) * (1 + coverage / 2) + (opening + text).sum(axis=1)
    order = np.lexsort([ids, -scores])
    at = order[may_matter[order] | compares]  # only these are compared, best first
    alike = (similarity[at][:, at] - ALIKE_FROM).clip(0, ALIKE_AT - ALIKE_FROM)
    alike /= ALIKE_AT - ALIKE_FROM
    if name.max() > LEAST_IDF:
        # Where two names differ in many words, one of those in the question is no sign.
        alike *= np.minimum(2 * _share(matched[at, None], words[at, None] & ~words[at]), 1) ** 2
    else:  # the files may go by numbers, and say on their first page what they are
        name = opening * (sizes >= FEWEST_WITH_OPENING)[:, None]
    name, text, length = name[at], text[at], length[at]
    alike = np.maximum(alike, np.minimum.outer(length, length))

    displaces, both_named = _naming(name, idf, is_latest)
    answers = _answers_as_well(text, name == 0)
    wins = _or_zero(displaces * alike * answers)
    ranks = 1 + np.rint(wins.sum(axis=0) / (wins.max() or 1)).astype(int)
    sides, sureness = [0], 0.0
    if at[0] == order[0] and name[0].max() > LEAST_IDF:
        rivals = _or_zero(both_named * np.maximum(np.minimum(alike, alike.T), compares))
        sides = _sides(rivals * (ranks == 1))
        is_only_winner = np.count_nonzero(wins[ranks == 1].any(axis=1)) == 1
        by_length = length[0] * answers[0, length > LEAST_EVIDENCE].min(initial=1)
        signs = by_length, is_missed[at[0]], is_only_winner * wins[0].max(), *rivals[0, sides]
        sureness = float(max(signs))
    if (evidence := max(float(wins.max()), sureness)) < LEAST_EVIDENCE:
        return None
    named = at[sides if sureness > evidence / 2 else []]
    shares = (held[named, 2] + 0.5) / (sizes[named, None] + 1)
    return DocumentRanking(
        evidence,
        dict.fromkeys(beyond.tolist(), int(ranks.max())) | _mapping(addresses[at], ranks),
        _mapping(addresses, scores),
        {addresses.item(at): _mapping(terms, each) for at, each in zip(named, shares, strict=True)},
    )


def _documents_in(lists: Sequence[Leg]) -> tuple[Array, Array]:
    """Those that are compared, and those too far down a deep list to be worth it."""
    every = np.concatenate([leg.found.documents for leg in lists])
    if len(every) > MOST_COMPARED:
        every = every[np.concatenate([leg.ranks for leg in lists]).argsort(kind="stable")]
        every = every[positions(every, every) == np.arange(len(every))]
    return every[:MOST_COMPARED], every[MOST_COMPARED:]


def _flatness(leg: Leg) -> float:
    """Up to 1: how alike the keyword leg's first hits score. One that stands out needs no help."""
    scores = leg.found.scores[:HEAD].tolist()
    return min(scores[-1] / scores[0] / FLAT, 1) ** 4 if scores and leg.name == "sparse" else 1


def _term_scores(
    corpus: Corpus, documents: Profiles, terms: Array, counts: Array
) -> tuple[Array, Array, Array, Array]:
    """What each term scores in each document's name, opening and text; and its IDF in texts."""
    frequencies = np.sum(corpus.map_views(View.document_frequencies, terms), axis=0)
    name_idf, idf = counts * np.log((corpus.documents + 1) / (frequencies + 0.5))
    in_name, in_opening, passages = documents.counts.transpose(1, 0, 2)
    length = 1 - TEXT_B + TEXT_B * documents.sizes[:, None] * corpus.documents / corpus.passages
    saturation = passages * (TEXT_K1 + 1) / (passages + TEXT_K1 * length)
    weights = TEXT_SHARE * idf
    return (in_name > 0) * name_idf, (in_opening > 0) * weights, saturation * weights, idf


def _naming(name: Array, idf: Array, is_latest: Array) -> tuple[Array, Array]:
    """For each two documents, best first: is one named in the other's place? Are both named?"""
    is_naming = name.max(axis=0) > LEAST_IDF
    has = name[:, is_naming] > 0
    own = has[:, None] > has  # the words of one name that are not in the other
    rarest = (own * (idf[is_naming] + LEAST_IDF)).max(axis=2, initial=0)
    # One word that most texts hold, such as a year, may be in the question for another reason.
    is_stray = (own.sum(axis=2) == 1) & (2 * rarest < rarest.T) & ~(has[:, None] & has).any(axis=2)
    is_asked = (own & is_latest[is_naming]).any(axis=2)  # the last turn outranks the history
    is_named = (rarest > 0) & np.where(is_asked == is_asked.T, ~is_stray, is_asked)
    return np.triu(is_named & ~is_named.T), is_named & is_named.T


def _answers_as_well(text: Array, is_unnamed: Array) -> Array:
    """For each two documents, up to 1: how well the first has the words that neither name has.

    A word of a name may just be a subject. The other document then has more of the question.
    """
    rest = np.einsum("it,jt->ij", text * is_unnamed, is_unnamed * 1.0) + 1e-9
    share: Array = np.minimum(rest / rest.T, 1) ** 2
    return share


def _sides(rivals: Array) -> list[int]:
    """The best document, and each next one that is named beside all those before it."""
    sides = [0]
    for other in rivals[0].nonzero()[0].tolist():
        if len(sides) < MOST_SIDES and rivals[sides, other].all():
            sides.append(other)
    return sides


def _terms_of(phrasings: Sequence[Query], formula: Formula) -> tuple[Array, Array, Array]:
    """The terms of all phrasings, but for stop words; their counts, up to 1; and their weights."""
    terms = np.concatenate([query.keywords.terms for query in phrasings])
    counts = np.concatenate([query.keywords.counts for query in phrasings]).clip(max=1)
    idf = np.concatenate([formula.idf_values(query.statistics) for query in phrasings])
    at = np.fromiter({terms[at]: at for at in counts.nonzero()[0].tolist()}.values(), np.int64)
    return terms[at], counts[at], counts[at] * idf[at]


def _profiles(
    corpus: Corpus, terms: Array, weights: Array, found: Array, any_size: bool
) -> Profiles | None:
    parts = corpus.map_views(View.profiles, terms, weights, found, MOST_NAMED, any_size)
    if not (len(terms) and any(parts)):
        return None
    profiles = Profiles._make(map(np.concatenate, zip(*chain(*parts), strict=True)))
    # Each shard gave its own best names, so they are cut again.
    by_name = np.lexsort([profiles.ids, -(profiles.counts[:, 0].clip(max=1) * weights).sum(axis=1)])
    is_kept = positions(found, profiles.addresses[by_name]) >= 0
    is_kept[:MOST_NAMED] = True
    kept = by_name[is_kept]
    return Profiles._make(field[kept] for field in profiles)


def _share(some: Array, words: Array) -> Array:
    """Of the `words`, which are bits, the share that is in `some`."""
    share: Array = np.bitwise_count(some & words) / np.maximum(np.bitwise_count(words), 1)
    return share


def _or_zero(evidence: Array) -> Array:
    return np.where(evidence >= LEAST_EVIDENCE, evidence, 0)


def _mapping(keys: Array, values: Array) -> dict[Any, Any]:
    return dict(zip(keys.tolist(), values.tolist(), strict=True))
