"""Ranks whole documents: of those that look alike, the ones that the question names come first.

The legs tell subjects apart, but hardly two reports or two versions of a manual. So a document
loses one rank to each look-alike that the question names in its place. The others share rank 1.
"""

import re
from collections.abc import Sequence
from functools import reduce
from itertools import chain
from operator import add
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.jit import kernel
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
    if not (documents := _profiles(corpus, terms, weights, found, any_size=compares)):
        return None
    addresses, ids, sizes, words, sketches, in_name = documents
    matched = np.bitwise_or.reduce(in_name << terms % 64, axis=1)  # of each name's words
    coverage = _share(matched, words)
    similarity = similarities(sketches, ALIKE_FROM)
    length = np.minimum(sizes / LONG, 1) ** 2 * _flatness(lists[0])
    # Keywords may pass over a document that is asked for by name, for others that cite it.
    is_missed = (coverage > 0.5) & (positions(lists[0].found.documents, addresses) < 0)
    may_matter = (similarity.max(axis=1) > ALIKE_FROM) | (length > LEAST_EVIDENCE) | is_missed
    if not (compares or may_matter.any()):
        return None

    latest = {term for keywords in asked for term in keywords.counts_by_term}
    is_latest = np.array([term in latest for term in terms.tolist()], np.bool_)
    counts = np.minimum(counts, np.where(is_latest, 1, PART_WEIGHT))
    name, opening, text, idf, passages = _term_scores(corpus, documents, terms, counts)
    scores = name.sum(axis=1) * (1 + coverage / 2) + (opening + text).sum(axis=1)
    order = np.lexsort([ids, -scores])
    at = order[may_matter[order] | compares]  # only these are compared, best first
    alike = np.interp(similarity[at][:, at], (ALIKE_FROM, ALIKE_AT), (0, 1))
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
    shares = (passages[named] + 0.5) / (sizes[named, None] + 1)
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
) -> tuple[Array, Array, Array, Array, Array]:
    """What each term scores in each document's name, opening and text.

    Then its IDF in texts, and how many of each document's passages are about it.
    """
    shards = corpus.map_views(View.document_counts, terms, documents.addresses)
    held, frequencies = (reduce(add, each) for each in zip(*shards, strict=True))
    name_idf, idf = counts * np.log((corpus.documents + 1) / (frequencies + 0.5))
    sizes, weights = documents.sizes[:, None], TEXT_SHARE * idf
    passages = np.where(documents.in_name, sizes, held[:, 1])  # a name is about all of them
    length = 1 - TEXT_B + sizes * (TEXT_B * corpus.documents / corpus.passages)
    text = weights * (TEXT_K1 + 1) * passages / (passages + TEXT_K1 * length)
    return documents.in_name * name_idf, (held[:, 0] > 0) * weights, text, idf, passages


@kernel
def _naming(name: Array, idf: Array, is_latest: Array) -> tuple[Array, Array]:
    """For each two documents, best first: is one named in the other's place? Are both named?"""
    size = len(name)
    # Of the words in one name that are not in the other: how many, the rarest's IDF, and whether
    # the last turn has any.
    own, rarest = np.zeros((size, size), np.int64), np.zeros((size, size))
    is_asked, have_common = np.zeros((size, size), np.bool_), np.zeros((size, size), np.bool_)
    for term in range(len(idf)):
        for i in range(size if name[:, term].max() > LEAST_IDF else 0):
            for j in range(size if name[i, term] > 0 else 0):
                if name[j, term] > 0:
                    have_common[i, j] = True
                else:
                    own[i, j] += 1
                    rarest[i, j] = max(rarest[i, j], idf[term] + LEAST_IDF)
                    is_asked[i, j] |= is_latest[term]

    def is_named(i: int, j: int) -> Any:
        if is_asked[i, j] != is_asked[j, i]:  # the last turn outranks the history
            return is_asked[i, j]
        # One word that most texts hold, such as a year, may be in the question for another reason.
        is_stray = own[i, j] == 1 and 2 * rarest[i, j] < rarest[j, i] and not have_common[i, j]
        return own[i, j] > 0 and not is_stray

    displaces, both = np.zeros((size, size), np.bool_), np.zeros((size, size), np.bool_)
    for i in range(size):
        for j in range(i + 1, size):
            first, second = is_named(i, j), is_named(j, i)
            displaces[i, j] = first and not second
            both[i, j] = both[j, i] = first and second
    return displaces, both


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
    counted = {
        term: (min(count, 1), idf)
        for query in phrasings
        for (term, count), idf in zip(
            query.keywords.counts_by_term.items(),
            formula.idf_values(query.statistics).tolist(),
            strict=True,
        )
        if count
    }
    counts, idf = np.array([*counted.values()]).reshape(-1, 2).T
    return np.fromiter(counted, np.uint64), counts, counts * idf


def _profiles(
    corpus: Corpus, terms: Array, weights: Array, found: Array, any_size: bool
) -> Profiles | None:
    parts = [*chain(*corpus.map_views(View.profiles, terms, weights, found, MOST_NAMED, any_size))]
    if not (len(terms) and parts):
        return None
    if len(parts) == 1:
        return parts[0]
    profiles = Profiles._make(map(np.concatenate, zip(*parts, strict=True)))
    # Each shard gave its own best names, so they are cut again.
    by_name = np.lexsort([profiles.ids, -(profiles.in_name * weights).sum(axis=1)])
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
