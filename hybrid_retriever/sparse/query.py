"""A query as weighted terms. It is text, never syntax."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import compress, count, starmap
from typing import NamedTuple

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.parallel import cached_property
from hybrid_retriever.sparse.formula import Formula, Statistics
from hybrid_retriever.sparse.postings import term_hash
from hybrid_retriever.text.analyzers import COUNTED, POSITIONAL, VARIANT, Analyzer

PART_WEIGHT = 0.5  # of an identifier's part, a variant or an added word, beside the word itself
CODE_BONUS = 2.0  # shared by the passages that hold a code: a rare one says which is meant
QUANTITY = re.compile(r"\d+\.?\d*[^\W\d_]{0,3}")  # perhaps with a unit: 2.5, 16gb, 2nd, 3.x
LONGEST_CACHED_CHUNK = 64


class _Chunk(NamedTuple):
    """What lies between two spaces."""

    text: str
    labels: dict[int, str]  # by term
    weighted: Sequence[tuple[int, float]]
    positional: Sequence[int] = ()
    required: Sequence[int] = ()
    codes: Sequence[int] = ()
    is_stop_word: bool = False
    ends_sentence: bool = False


class KeywordQuery:
    """Its distinct terms are numbered in order of appearance."""

    def __init__(self, chunks: list[_Chunk]) -> None:
        self.has_only_stop_words = all(chunk.is_stop_word or not chunk.labels for chunk in chunks)
        counts: dict[int, float] = {}
        self._codes: list[int] = []
        for chunk in chunks:
            counted = self.has_only_stop_words or not chunk.is_stop_word
            self._codes += chunk.codes
            for term, weight in chunk.weighted:
                counts[term] = counts.get(term, 0.0) + weight * counted
        self.counts_by_term = counts  # by their hashes; 0 for a stop word
        self._chunks = chunks
        self._expands: dict[int, int] = {}  # for an added term, the number of the query's own
        self._weights: tuple[Formula, Statistics, Array] | None = None

    @cached_property
    def terms(self) -> Array:
        return np.fromiter(self.counts_by_term, np.uint64, len(self.counts_by_term))

    @cached_property
    def counts(self) -> Array:
        return np.fromiter(self.counts_by_term.values(), np.float64, len(self.counts_by_term))

    def expanded(self, stem: str, words: "KeywordQuery") -> "KeywordQuery":
        """A query that also matches `words`, in place of its own `stem` and at less weight."""
        if (own := self._numbers.get(term_hash(stem))) is None:
            return self
        firsts = (next(iter(chunk.labels.items())) for chunk in words._chunks)
        new = {term: label for term, label in firsts if term not in self._numbers}
        wider = KeywordQuery([*self._chunks, _Chunk("", new, [(t, PART_WEIGHT) for t in new])])
        wider._expands = self._expands | {wider._numbers[term]: own for term in new}
        return wider

    def with_terms(self, counts: Mapping[str, float], are_codes: bool = False) -> "KeywordQuery":
        """A query that also has these terms. They take no part in its phrases."""
        labels = {term_hash(label): label for label in counts}
        weighted = list(zip(labels, counts.values(), strict=True))
        added = _Chunk("", labels, weighted, codes=[*labels] if are_codes else ())
        wider = KeywordQuery([*self._chunks, added])
        wider._expands, wider.length = self._expands, self.length + sum(counts.values())
        return wider

    @cached_property
    def length(self) -> float:
        """How many terms count. Each from `with_terms` counts for its weight."""
        return sum(map(bool, self.counts_by_term.values()))

    def weights(self, formula: Formula, statistics: Statistics) -> Array:
        """Several stages of a search ask for the same ones, so do not change them."""
        if (last := self._weights) and last[0] is formula and last[1] is statistics:
            return last[2]
        idf = formula.idf_values(statistics)
        for added, own in self._expands.items():  # a rare compound must not outweigh the word
            idf[added] = min(idf[added], idf[own])
        weights: Array = self.boosted_counts(statistics.frequencies) * idf
        self._weights = formula, statistics, weights
        return weights

    def boosted_counts(self, frequencies: Array) -> Array:
        """`counts`, with more for rare codes."""
        counts = self.counts.copy()
        for code in self.codes:
            counts[code] += CODE_BONUS / max(frequencies[code], 1)
        return counts

    def texts_with(self, terms: Collection[int]) -> list[str]:
        """The pieces of the text that gave any of these terms."""
        return [chunk.text for chunk in self._chunks if not chunk.labels.keys().isdisjoint(terms)]

    @cached_property
    def labels(self) -> list[str]:
        labels: dict[int, str] = {}
        for chunk in self._chunks:
            labels |= chunk.labels
        return list(labels.values())

    @cached_property
    def sequence(self) -> Array:
        """The positional terms, in the query's order."""
        numbers = self._numbers
        return np.array([numbers[term] for chunk in self._chunks for term in chunk.positional], int)

    @property
    def required(self) -> list[int]:
        """The terms that a passage needs, to hold this as a phrase."""
        return list({self._numbers[term] for chunk in self._chunks for term in chunk.required})

    @property
    def codes(self) -> list[int]:
        return list({self._numbers[term] for term in self._codes}) if self._codes else []

    @cached_property
    def _numbers(self) -> dict[int, int]:
        return dict(zip(self.counts_by_term, count()))


def parse_query(analyzer: Analyzer, text: str) -> KeywordQuery:
    chunks, starts_sentence = [], True
    for chunk in analyzer.chunks(text):
        read = _read_cached if len(chunk) <= LONGEST_CACHED_CHUNK else _read
        chunks.append(known := read(analyzer, chunk, starts_sentence))
        starts_sentence = known.ends_sentence
    return KeywordQuery(chunks)


def _read(analyzer: Analyzer, chunk: str, starts_sentence: bool) -> _Chunk:
    analyzed = analyzer.terms(chunk)
    labels = [label for label, _ in analyzed]
    terms = list(map(term_hash, labels))
    weights = [PART_WEIGHT if role in (POSITIONAL, VARIANT) else 1.0 for _, role in analyzed]
    return _Chunk(
        chunk,
        dict(zip(terms, labels, strict=True)),
        list(zip(terms, weights, strict=True)),
        list(compress(terms, (role & POSITIONAL for _, role in analyzed))),
        list(compress(terms, (role != VARIANT for _, role in analyzed))),
        list(compress(terms, starmap(_is_code, analyzed))),
        analyzer.is_stop_word(chunk, starts_sentence),
        chunk.endswith((".", "?", "!")),
    )


def _is_code(label: str, role: int) -> bool:
    """An identifier that is neither a word nor a quantity: E1042, ERR_RESET, or version 1.0.1."""
    is_identifier = role == COUNTED or (role & POSITIONAL and label.count(".") > 1)
    if not is_identifier or QUANTITY.fullmatch(label):
        return False
    return "_" in label or any(map(str.isdigit, label))


_read_cached = functools.lru_cache(maxsize=1 << 15)(_read)
