"""A query as weighted terms. It is text, never syntax."""

import functools
import re
from itertools import chain, compress
from typing import NamedTuple

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.parallel import cached_property
from hybrid_retriever.sparse.formula import Formula, Statistics
from hybrid_retriever.sparse.streams import term_hash
from hybrid_retriever.text.analyzers import POSITIONAL, VARIANT, Analyzer, StandardAnalyzer

PART_WEIGHT = 0.5  # of an identifier's part, beside the whole
# A code has a digit, an underscore or an inner capital, like p53 or getUser. A serial is a code
# that is no word or year to anyone, like E1042, 2.1.0 or ERR_RESET.
CODE = re.compile(r"[0-9]|\w_\w|[a-z][A-Z]")
SERIAL = re.compile(r"[^\W\d]-?\d{4}|\d{5}|\d\.\d+\.\d|\w_\w")
SERIAL_WEIGHT = 3.0  # whoever types one means it, however many words stand around it
LONGEST_CACHED_CHUNK = 64


class _Chunk(NamedTuple):
    """What lies between two spaces."""

    labels: list[str]
    terms: list[int]
    weighted: list[tuple[int, float]]
    positional: list[int]
    required: list[int]
    is_stop_word: bool
    is_code: bool
    is_serial: bool
    ends_sentence: bool


class KeywordQuery:
    """Its distinct terms are numbered in order of appearance."""

    def __init__(self, chunks: list[_Chunk]) -> None:
        only_stop_words = all(chunk.is_stop_word or not chunk.terms for chunk in chunks)
        counts: dict[int, float] = {}
        for chunk in chunks:
            counted = only_stop_words or not chunk.is_stop_word
            for term, weight in chunk.weighted:
                counts[term] = counts.get(term, 0.0) + weight * counted
        self.terms = np.fromiter(counts, np.uint64, len(counts))  # their hashes
        self.counts = np.fromiter(counts.values(), np.float64, len(counts))  # 0 for a stop word
        self._chunks = chunks

    def weights(self, formula: Formula, statistics: Statistics) -> Array:
        weights: Array = self.counts * formula.rarity(statistics)
        return weights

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
    def codes(self) -> list[list[int]]:
        """The terms of each code, the whole one first."""
        return [[self._numbers[t] for t in each.terms] for each in self._chunks if each.is_code]

    @property
    def serials(self) -> list[int]:
        return [self._numbers[chunk.terms[0]] for chunk in self._chunks if chunk.is_serial]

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
    weights = [PART_WEIGHT if role == POSITIONAL else 1.0 for _, role in analyzed]
    is_serial = bool(labels and SERIAL.search(labels[0]))
    if is_serial and isinstance(analyzer, StandardAnalyzer):  # the others give textbook BM25
        weights[0] = SERIAL_WEIGHT
    return _Chunk(
        labels,
        terms,
        list(zip(terms, weights, strict=True)),
        list(compress(terms, (role & POSITIONAL for _, role in analyzed))),
        list(compress(terms, (role != VARIANT for _, role in analyzed))),
        analyzer.is_stop_word(chunk, starts_sentence),
        bool(labels and len(labels[0]) > 2 and CODE.search(chunk)),
        is_serial,
        chunk.endswith((".", "?", "!")),
    )


_read_cached = functools.lru_cache(maxsize=1 << 15)(_read)
