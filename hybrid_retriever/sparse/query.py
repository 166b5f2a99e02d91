"""A query as weighted terms. It is text, never syntax."""

import functools
import re
from collections.abc import Mapping
from itertools import chain, compress, starmap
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

    labels: list[str]
    terms: list[int]
    weighted: list[tuple[int, float]]
    positional: list[int]
    required: list[int]
    codes: list[int]
    is_stop_word: bool
    ends_sentence: bool


class KeywordQuery:
    """Its distinct terms are numbered in order of appearance."""

    def __init__(self, chunks: list[_Chunk]) -> None:
        self.has_only_stop_words = all(chunk.is_stop_word or not chunk.terms for chunk in chunks)
        counts: dict[int, float] = {}
        self._codes: list[int] = []
        for chunk in chunks:
            counted = self.has_only_stop_words or not chunk.is_stop_word
            self._codes += chunk.codes
            for term, weight in chunk.weighted:
                counts[term] = counts.get(term, 0.0) + weight * counted
        self.terms = np.fromiter(counts, np.uint64, len(counts))  # their hashes
        self.counts = np.fromiter(counts.values(), np.float64, len(counts))  # 0 for a stop word
        self._chunks = chunks
        self._expands: dict[int, int] = {}  # for an added term, the number of the query's own

    def expanded(self, stem: str, words: "KeywordQuery") -> "KeywordQuery":
        """A query that also matches `words`, in place of its own `stem` and at less weight."""
        if (own := self._numbers.get(term_hash(stem))) is None:
            return self
        new = {c.terms[0]: c.labels[0] for c in words._chunks if c.terms[0] not in self._numbers}
        added = [
            _Chunk([label], [term], [(term, PART_WEIGHT)], [], [], [], False, False)
            for term, label in new.items()
        ]
        wider = KeywordQuery(self._chunks + added)
        wider._expands = self._expands | {wider._numbers[term]: own for term in new}
        return wider

    def with_terms(self, counts: Mapping[str, float], are_codes: bool = False) -> "KeywordQuery":
        """A query that also has these terms. They take no part in its phrases."""
        labels, terms = list(counts), list(map(term_hash, counts))
        weighted = list(zip(terms, counts.values(), strict=True))
        added = _Chunk(labels, terms, weighted, [], [], terms if are_codes else [], False, False)
        wider = KeywordQuery([*self._chunks, added])
        wider._expands, wider.length = self._expands, self.length + sum(counts.values())
        return wider

    @cached_property
    def length(self) -> float:
        """How many terms count. Each from `with_terms` counts for its weight."""
        return int(np.count_nonzero(self.counts))

    def weights(self, formula: Formula, statistics: Statistics) -> Array:
        idf = formula.idf_values(statistics)
        for added, own in self._expands.items():  # a rare compound must not outweigh the word
            idf[added] = min(idf[added], idf[own])
        weights: Array = self.boosted_counts(statistics) * idf
        return weights

    def boosted_counts(self, statistics: Statistics) -> Array:
        """`counts`, with more for rare codes."""
        if not self._codes:
            return self.counts
        codes, counts = self.codes, self.counts.copy()
        counts[codes] += CODE_BONUS / np.maximum(statistics.frequencies[codes], 1)
        return counts

    @property
    def labels(self) -> list[str]:
        named = (zip(chunk.terms, chunk.labels, strict=True) for chunk in self._chunks)
        return list(dict(chain(*named)).values())

    @cached_property
    def sequence(self) -> list[int]:
        """The positional terms, in the query's order."""
        numbers = self._numbers
        return [numbers[term] for chunk in self._chunks for term in chunk.positional]

    @property
    def required(self) -> list[int]:
        """The terms that a passage needs, to hold this as a phrase."""
        return list({self._numbers[term] for chunk in self._chunks for term in chunk.required})

    @property
    def codes(self) -> list[int]:
        return list({self._numbers[term] for term in self._codes})

    @cached_property
    def _numbers(self) -> dict[int, int]:
        return {term: number for number, term in enumerate(self.terms.tolist())}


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
        labels,
        terms,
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
