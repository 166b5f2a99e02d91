"""Rewrites a query in the index's words: corrects typos, completes names, and adds compounds."""

import functools
from collections.abc import Container
from itertools import compress, islice
from typing import NamedTuple

import numpy as np
import regex

from hybrid_retriever.documents import Array
from hybrid_retriever.parallel import ThreadLock
from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.sparse.formula import Statistics
from hybrid_retriever.sparse.postings import term_hash
from hybrid_retriever.sparse.query import PART_WEIGHT, KeywordQuery, parse_query
from hybrid_retriever.sparse.vocabulary import WordPattern
from hybrid_retriever.text.analyzers import DIGIT, LONGEST_WORD, NAME, NAME_SEPARATORS, fold
from hybrid_retriever.text.dates import date_terms, terms_without_day, terms_without_year
from hybrid_retriever.text.language_detection import NAMES
from hybrid_retriever.timing import stage

MOST_WORDS, MOST_DAYS = 32, 200  # of a query that are looked up
SHORTEST_TYPO = 4  # letters; in a shorter word, one edit leaves too little
SHORTEST_WITH_WRONG_START = 6
SHORTEST_WITH_TWO_EDITS = 8
# Documents have typos too. A word in so few passages may be one, if a near word is far commoner.
RARE_PASSAGES, COMMONER_BY = 3, 4
SHORTEST_PART = 5  # of a compound; shorter stems turn up inside words by chance
MOST_COMPOUNDS = 16  # for one word
# Skips codes and addresses, in which a near miss is another thing.
CORRECTABLE = regex.compile(
    rf"(?<!\S)\S*?(?:\p{{N}}|@|://)\S*+(*SKIP)(*FAIL)|{NAME.pattern}", regex.VERSION1
)
COMPOUNDING = {NAMES[code] for code in ("da", "de", "et", "fi", "hu", "nl", "no", "sv")}
DICTIONARIES = {
    NAMES[code]: code for code in ("ar", "de", "en", "es", "eu", "fa", "fr", "it", "nl", "pt", "ru")
}
_loading = ThreadLock()


class Query(NamedTuple):
    """One phrasing of a query, as the legs read it."""

    text: str  # for models
    keywords: KeywordQuery
    statistics: Statistics
    corrections: dict[str, str]
    vector: Array | None = None
    history: "AddedHistory | None" = None  # if `keywords` and `vector` hold a chat's earlier turns
    fell_back: bool = False  # it has no vector, as the hosted model is down


class AddedHistory(NamedTuple):
    continuity: float  # from 0, for a new subject, to 1
    weight: float  # that, times how vague the question is
    alone: Query  # as it was without the history
    transcript: str  # for a reranker: the question, then the start of each turn, latest first


@stage("wording")
def rewrite_query(corpus: Corpus, text: str, typos: bool) -> Query:
    """A word that no passage holds is replaced. Other spellings and compounds are only added."""
    language = corpus.settings.recipe.language
    typed = parse_query(corpus.analyzer, text)
    statistics = corpus.statistics(typed.terms)
    rare = _rare_words(corpus, typed, statistics.frequencies) if typos else {}
    unknown = [word for word, passages in rare.items() if not passages]
    corrected, corrections = _apply_corrections(text, _corrections(corpus, unknown))
    keywords = parse_query(corpus.analyzer, corrected) if corrections else typed
    if language in COMPOUNDING:
        added = _compounds(corpus, NAME.findall(corrected), keywords)
    else:  # only an unknown word is looked for inside others, and that is a correction
        added = _compounds(corpus, unknown, keywords)
        corrections |= {word: ", ".join(others) for word, others in added.items()}
    for word, better in _commoner_spellings(corpus, rare).items():
        added[word], corrections[word] = [better, *added.get(word, ())], better
    for word, others in added.items():
        expansion = parse_query(corpus.analyzer, " ".join(others))
        keywords = keywords.expanded(_stem(corpus, word), expansion)
    keywords = _with_dates(corpus, text, keywords)
    if keywords is not typed:
        statistics = corpus.statistics(keywords.terms)
    # With no dictionary, "bread" may have become "break". That costs the keyword leg nothing, as
    # it had no match, but the model would have understood the word as typed.
    return Query(corrected if language in DICTIONARIES else text, keywords, statistics, corrections)


def _with_dates(corpus: Corpus, text: str, keywords: KeywordQuery) -> KeywordQuery:
    """Adds the dates' terms that the index has. A day is a code: to a model, all are alike."""
    if not DIGIT.search(text):
        return keywords
    days = [*islice(date_terms(text), MOST_DAYS)] or [*islice(terms_without_year(text), MOST_DAYS)]
    if not (terms := days or [*islice(terms_without_day(text), MOST_DAYS)]):
        return keywords
    is_held = corpus.statistics(np.fromiter(map(term_hash, terms), np.uint64)).frequencies
    held = dict.fromkeys(compress(terms, is_held), 1.0 if days else PART_WEIGHT)
    return keywords.with_terms(held, are_codes=bool(days)) if held else keywords


def _rare_words(corpus: Corpus, query: KeywordQuery, passages: Array) -> dict[str, float]:
    """Words, identifiers and their parts that few passages hold, and how many. No codes."""
    terms = zip(query.counts_by_term.items(), passages.tolist(), strict=True)
    by_term = {term: held for (term, count), held in terms if held <= RARE_PASSAGES and count}
    if not by_term:
        return {}
    names = CORRECTABLE.findall(" ".join(query.texts_with(by_term.keys())))
    words = (word for name in names for word in (name, *NAME_SEPARATORS.split(name)))
    rare = {
        word: by_term[term]
        for word in dict.fromkeys(words)
        if SHORTEST_TYPO <= len(word) <= LONGEST_WORD
        and not word.removesuffix("s").isupper()
        and (term := term_hash(_stem(corpus, word))) in by_term
    }
    return {word: rare[word] for word in sorted(rare, key=rare.__getitem__)[:MOST_WORDS]}


def _corrections(corpus: Corpus, unknown: list[str]) -> dict[str, str]:
    corrections = {}
    for word in unknown:
        parts = NAME_SEPARATORS.split(word)
        better = _completion(corpus, fold(word)) if len(parts) > 1 else None
        # If each part is a word, it is no typo: get_user is not set_user.
        if not better and (suspects := [part for part in parts if part in unknown]):
            better = _nearest(corpus, fold(word))
            if better and all(_in_dictionary(corpus, part) for part in suspects):
                continue
        if better:
            corrections[word] = better.capitalize() if word.istitle() else better
    return corrections


def _completion(corpus: Corpus, start: str) -> str | None:
    """The identifier that begins with `start`, unless several different ones do."""
    [found] = corpus.words([_containing(start, longer_by=0)])
    words = [word for word in found if word.startswith(start)]
    shortest = min(words, key=len, default=None)
    return shortest if shortest and all(word.startswith(shortest) for word in words) else None


def _nearest(corpus: Corpus, typo: str) -> str | None:
    """The commonest of the words that are fewest edits away."""
    for edits in (1, 2) if len(typo) >= SHORTEST_WITH_TWO_EDITS else (1,):
        [counts] = corpus.words([_near(typo, edits)])
        if counts:
            return max(sorted(counts), key=counts.__getitem__)
    return None


def _commoner_spellings(corpus: Corpus, rare: dict[str, float]) -> dict[str, str]:
    """For a typo that a few passages share with the query, the word that the others have."""
    words = [word for word in rare if rare[word] and len(word) > SHORTEST_TYPO]
    if not words or corpus.settings.recipe.language not in DICTIONARIES:
        return {}
    spellings = {}
    for word, counts in zip(words, corpus.words([_near(fold(w), 1) for w in words]), strict=True):
        better = max(sorted(counts), key=counts.__getitem__, default="")
        if counts[better] < COMMONER_BY * rare[word] or _in_dictionary(corpus, word):
            continue
        # A capital may mark a name, and Halvorson is not Halvorsen.
        if word.islower() or (word.istitle() and _in_dictionary(corpus, better)):
            spellings[word] = better
    return spellings


def _compounds(corpus: Corpus, words: list[str], keywords: KeywordQuery) -> dict[str, list[str]]:
    """For each word, the commonest longer words that its stem is a part of."""
    if not words:
        return {}
    counted = set(compress(keywords.labels, keywords.counts))  # no stop word or corrected typo
    stems = {_stem(corpus, word): word for word in words[:MOST_WORDS]}
    stems = {s: word for s, word in stems.items() if len(s) >= SHORTEST_PART and s in counted}
    found = corpus.words([_containing(stem, longer_by=4) for stem in stems]) if stems else []
    is_usual = corpus.settings.recipe.language in COMPOUNDING
    return {
        word: sorted(counts, key=lambda each: (-counts[each], each))[:MOST_COMPOUNDS]
        for word, counts in zip(stems.values(), found, strict=True)
        if counts and (is_usual or not _in_dictionary(corpus, word))
    }


def _stem(corpus: Corpus, word: str) -> str:
    return next((term for term, _ in corpus.analyzer.terms(word)), "")


def _apply_corrections(text: str, corrections: dict[str, str]) -> tuple[str, dict[str, str]]:
    """The text with its typos replaced, and those that were."""
    made = {}

    def correct(match: regex.Match) -> str:
        name: str = match[0]
        pieces = regex.split(f"({NAME_SEPARATORS.pattern})", name)
        better = corrections.get(name) or "".join(corrections.get(each, each) for each in pieces)
        if better != name:
            made[name] = better
        return better

    return CORRECTABLE.sub(correct, text) if corrections else text, made


def _near(typo: str, edits: int) -> WordPattern:
    lengths = range(len(typo) - edits, len(typo) + edits + 1)
    return WordPattern(typo, functools.partial(_within, edits), lengths, edits, edits)


def _within(edits: int, typo: str, words: list[str]) -> list[int]:
    from rapidfuzz import process
    from rapidfuzz.distance import OSA  # a swap of neighbours is one edit

    found = process.extract(typo, words, scorer=OSA.distance, score_cutoff=edits, limit=None)
    # People seldom get the first letter wrong, so that must be the one slip in a longer word.
    may_start_wrong = edits == 1 and len(typo) >= SHORTEST_WITH_WRONG_START
    return [at for word, _, at in found if word[0] == typo[0] or may_start_wrong]


def _containing(part: str, longer_by: int) -> WordPattern:
    return WordPattern(part, _with_substring, range(len(part) + longer_by, LONGEST_WORD + 1))


def _with_substring(part: str, words: list[str]) -> list[int]:
    return [at for at, word in enumerate(words) if part in word]


def _in_dictionary(corpus: Corpus, word: str) -> bool:
    """Check this last, as the first call loads a dictionary."""
    language = DICTIONARIES.get(corpus.settings.recipe.language or "")
    with _loading():  # or each of a server's threads would load its own
        return bool(language) and word.lower() in _dictionary(language)


@functools.cache
def _dictionary(language: str) -> Container[str]:
    from spellchecker import SpellChecker

    words: Container[str] = SpellChecker(language).word_frequency.dictionary
    return words
