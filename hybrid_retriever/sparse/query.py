"""A query as weighted terms. It is text, never syntax."""

import functools
import re
from typing import NamedTuple

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.sparse.formula import Formula, Statistics
from hybrid_retriever.sparse.tokens import term_hash
from hybrid_retriever.text.analyzers import POSITIONAL, Analyzer, StandardAnalyzer

PART_WEIGHT = 0.5  # of an identifier's part, beside the whole
# A code has a digit, an underscore or an inner capital, like p53 or getUser. A serial is a code
# that is no word or year to anyone, like E1042, 2.1.0 or ERR_RESET.
CODE = re.compile(r"[0-9]|\w_\w|[a-z][A-Z]")
SERIAL = re.compile(r"[^\W\d]-?\d{4}|\d{5}|\d\.\d+\.\d|\w_\w")
SERIAL_WEIGHT = 3.0  # whoever types one means it, however many words stand around it
LONGEST_CACHED_CHUNK = 64


class KeywordQuery(NamedTuple):
    labels: list[str]
    terms: Array  # their hashes
    counts: Array  # how much each term counts; 0 for a stop word
    sequence: list[int]  # the positional terms, in the query's order
    codes: list[list[int]]  # the terms of each code, the whole one first
    serials: list[int]

    def weights(self, formula: Formula, statistics: Statistics) -> Array:
        weights: Array = self.counts * formula.rarity(statistics)
        return weights


class _Chunk(NamedTuple):
    terms: list[tuple[str, int, float, int]]  # label, hash, weight, and whether it is positional
    is_stop_word: bool
    is_code: bool
    is_serial: bool
    ends_sentence: bool


def parse_query(analyzer: Analyzer, text: str) -> KeywordQuery:
    numbers: dict[int, int] = {}
    labels: list[str] = []
    counts: list[float] = []
    stopped: list[float] = []
    sequence, codes, serials = [], [], []
    starts_sentence = True
    for chunk in analyzer.chunks(text):
        read = _read_cached if len(chunk) <= LONGEST_CACHED_CHUNK else _read
        terms, is_stop_word, is_code, is_serial, starts_sentence = read(
            analyzer, chunk, starts_sentence
        )
        for label, term, weight, positional in terms:
            number = numbers.setdefault(term, len(labels))
            if number == len(labels):
                labels.append(label)
                counts.append(0.0)
                stopped.append(0.0)
            (stopped if is_stop_word else counts)[number] += weight
            if positional:
                sequence.append(number)
        if is_code:
            codes.append([numbers[term] for _, term, _, _ in terms])
            if is_serial:
                serials.append(codes[-1][0])
    weights = np.array(counts if any(counts) else stopped)  # "to be or not to be"
    hashes = np.array(list(numbers), np.uint64)
    return KeywordQuery(labels, hashes, weights, sequence, codes, serials)


def _read(analyzer: Analyzer, chunk: str, starts_sentence: bool) -> _Chunk:
    terms = [
        (term, term_hash(term), PART_WEIGHT if role == POSITIONAL else 1.0, role & POSITIONAL)
        for term, role in analyzer.terms(chunk)
    ]
    is_serial = bool(terms and SERIAL.search(terms[0][0]))
    if is_serial and isinstance(analyzer, StandardAnalyzer):
        terms[0] = (*terms[0][:2], SERIAL_WEIGHT, terms[0][3])
    return _Chunk(
        terms,
        analyzer.is_stop_word(chunk, starts_sentence),
        bool(terms and len(terms[0][0]) > 2 and CODE.search(chunk)),
        is_serial,
        chunk.endswith((".", "?", "!")),
    )


_read_cached = functools.lru_cache(maxsize=1 << 15)(_read)
