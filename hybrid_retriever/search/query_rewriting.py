"""Reads a query in the index's own words: typos mended, identifiers completed, compounds found."""

import functools
from collections.abc import Callable, Container
from itertools import compress, islice
from typing import NamedTuple

import regex

from hybrid_retriever.documents import Array
from hybrid_retriever.parallel import ThreadLock
from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.search.view import Candidate
from hybrid_retriever.sparse.formula import Statistics
from hybrid_retriever.sparse.query import KeywordQuery, parse_query
from hybrid_retriever.sparse.vocabulary import WordPattern
from hybrid_retriever.text.analyzers import LONGEST_WORD, NAME, NAME_JOINTS, fold
from hybrid_retriever.timing import stage

MOST_WORDS = 32  # of a query that are looked up
SHORTEST = 4  # letters; in a shorter word, one edit leaves too little
WRONG_START_FROM = 6
TWO_EDITS_FROM = 8
SHORTEST_PART = 5  # of a compound; shorter stems turn up inside words by chance
MOST_COMPOUNDS = 16  # for one word
CHUNK = regex.compile(r"\S+")
CODE = regex.compile(r"\p{N}|@|://")  # or an address: a near miss is another thing
COMPOUNDING = {
    "danish",
    "dutch",
    "estonian",
    "finnish",
    "german",
    "hungarian",
    "norwegian",
    "swedish",
}
DICTIONARIES = {
    "arabic": "ar",
    "basque": "eu",
    "dutch": "nl",
    "english": "en",
    "french": "fr",
    "german": "de",
    "italian": "it",
    "persian": "fa",
    "portuguese": "pt",
    "russian": "ru",
    "spanish": "es",
}
_loading = ThreadLock()


class Query(NamedTuple):
    """One phrasing of a query, as the legs read it."""

    text: str  # for models
    keywords: KeywordQuery
    statistics: Statistics
    corrections: dict[str, str]
    vector: Array | None = None
    fell_back: bool = False  # it has no vector, as the hosted model is down
    running_sparse: tuple[int, Callable[[], list[Candidate]]] | None = (
        None  # a depth, and its matches
    )


@stage("wording")
def rewrite_query(corpus: Corpus, text: str, typos: bool) -> Query:
    language = corpus.settings.recipe.language
    typed = parse_query(corpus.analyzer, text)
    statistics = corpus.statistics(typed.terms)
    unknown = _unknown_words(corpus, text, typed, statistics) if typos else []
    corrected, corrections = _corrected(text, _corrections(corpus, unknown))
    keywords = parse_query(corpus.analyzer, corrected) if corrections else typed
    # In other languages, only a word that is found nowhere else is looked for inside others.
    parts = NAME.findall(corrected) if language in COMPOUNDING else unknown
    if compounds := _compounds(corpus, parts, keywords):
        keywords = keywords.with_compounds(compounds)
    if keywords is not typed:
        statistics = corpus.statistics(keywords.terms)
    # With no dictionary, "bread" may have become "break". To keywords that is no worse than no
    # match, but a model knew what it meant.
    return Query(corrected if language in DICTIONARIES else text, keywords, statistics, corrections)


def _unknown_words(
    corpus: Corpus, text: str, keywords: KeywordQuery, statistics: Statistics
) -> list[str]:
    """Words, identifiers and their parts that no passage holds in any form. Codes are not words."""
    absent = set(keywords.terms[(statistics.frequencies == 0) & (keywords.counts > 0)].tolist())
    if not absent:
        return []
    chunks = (chunk for chunk in dict.fromkeys(text.split()) if not CODE.search(chunk))
    names = (name for chunk in chunks for name in NAME.findall(chunk))
    words = (word for name in names for word in (name, *NAME_JOINTS.split(name)))
    unknown = (
        word
        for word in dict.fromkeys(words)
        if SHORTEST <= len(word) <= LONGEST_WORD
        and not word.removesuffix("s").isupper()
        and absent.intersection(parse_query(corpus.analyzer, word).terms[:1].tolist())
    )
    return list(islice(unknown, MOST_WORDS))


def _corrections(corpus: Corpus, unknown: list[str]) -> dict[str, str]:
    corrections = {}
    for word in unknown:
        parts = NAME_JOINTS.split(word)
        better = _completion(corpus, fold(word)) if len(parts) > 1 else None
        # If each part is a word, it is no typo: get_user is not set_user.
        if not better and (suspects := [part for part in parts if part in unknown]):
            better = _nearest(corpus, fold(word))
            if better and all(_is_ordinary(corpus, part) for part in suspects):
                continue
        if better:
            corrections[word] = better.capitalize() if word.istitle() else better
    return corrections


def _completion(corpus: Corpus, start: str) -> str | None:
    """The identifier that begins so, unless several different ones do."""
    [words] = corpus.words(
        [WordPattern(start, _beginning_with, range(len(start), LONGEST_WORD + 1))]
    )
    shortest = min(words, key=len, default=None)
    return shortest if shortest and all(word.startswith(shortest) for word in words) else None


def _nearest(corpus: Corpus, typo: str) -> str | None:
    """The commonest of the words that are fewest edits away."""
    for edits in (1, 2) if len(typo) >= TWO_EDITS_FROM else (1,):
        lengths = range(len(typo) - edits, len(typo) + edits + 1)
        pattern = WordPattern(typo, functools.partial(_within, edits), lengths, edits, edits)
        [counts] = corpus.words([pattern])
        if counts:
            return max(sorted(counts), key=counts.__getitem__)
    return None


def _compounds(corpus: Corpus, words: list[str], keywords: KeywordQuery) -> dict[str, KeywordQuery]:
    """For each word's stem, the commonest longer words that it is a part of."""
    if not words:
        return {}
    counted = set(compress(keywords.labels, keywords.counts))  # no stop word or mended typo
    stems = {
        stem: word
        for word in words[:MOST_WORDS]
        for stem in parse_query(corpus.analyzer, word).labels[:1]
        if len(stem) >= SHORTEST_PART and stem in counted
    }
    patterns = [WordPattern(s, _containing, range(len(s) + 4, LONGEST_WORD + 1)) for s in stems]
    is_usual = corpus.settings.recipe.language in COMPOUNDING
    compounds = {}
    for stem, counts in zip(stems, corpus.words(patterns) if stems else (), strict=True):
        if counts and (is_usual or not _is_ordinary(corpus, stems[stem])):
            commonest = sorted(counts, key=lambda word: (-counts[word], word))[:MOST_COMPOUNDS]
            compounds[stem] = parse_query(corpus.analyzer, " ".join(commonest))
    return compounds


def _corrected(text: str, corrections: dict[str, str]) -> tuple[str, dict[str, str]]:
    """The text with its typos replaced, and those that were."""
    made = {}

    def in_name(match: regex.Match) -> str:
        name: str = match[0]
        pieces = regex.split(f"({NAME_JOINTS.pattern})", name)
        better = corrections.get(name) or "".join(corrections.get(each, each) for each in pieces)
        if better != name:
            made[name] = better
        return better

    def in_chunk(match: regex.Match) -> str:
        return str(match[0] if CODE.search(match[0]) else NAME.sub(in_name, match[0]))

    return CHUNK.sub(in_chunk, text) if corrections else text, made


def _within(edits: int, typo: str, words: list[str]) -> list[int]:
    from rapidfuzz import process
    from rapidfuzz.distance import OSA  # a swap of neighbours is one edit

    found = process.extract(typo, words, scorer=OSA.distance, score_cutoff=edits, limit=None)
    # People seldom get the first letter wrong, so that must be the one slip in a longer word.
    may_start_wrong = edits == 1 and len(typo) >= WRONG_START_FROM
    return [at for word, _, at in found if word[0] == typo[0] or may_start_wrong]


def _beginning_with(start: str, words: list[str]) -> list[int]:
    return [at for at, word in enumerate(words) if word.startswith(start)]


def _containing(stem: str, words: list[str]) -> list[int]:
    return [at for at, word in enumerate(words) if stem in word]


def _is_ordinary(corpus: Corpus, word: str) -> bool:
    """Ask it last: the first call loads a dictionary."""
    language = DICTIONARIES.get(corpus.settings.recipe.language or "")
    with _loading():  # or each of a server's threads would load its own
        return bool(language) and word.lower() in _dictionary(language)


@functools.cache
def _dictionary(language: str) -> Container[str]:
    from spellchecker import SpellChecker

    words: Container[str] = SpellChecker(language).word_frequency.dictionary
    return words
