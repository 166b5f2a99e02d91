"""A query as weighted terms. It is text, never syntax."""

import functools
import re
from typing import NamedTuple

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.sparse.formula import Formula, Statistics
from hybrid_retriever.sparse.tokens import term_hash
from hybrid_retriever.text.analyzers import POSITIONAL, Analyzer

PART_WEIGHT = 0.5  # of an identifier's part, beside the whole
CODE = re.compile(r"[0-9]|\w_\w|[a-z][A-Z]")
LONGEST_CACHED_CHUNK = 64


class KeywordQuery(NamedTuple):
    labels: list[str]
    terms: Array  # their hashes
    counts: Array  # how much each term counts; 0 for a stop word
    sequence: list[int]  # the positional terms, in the query's order
    codes: list[list[int]]  # the terms of each code or identifier, the whole one first

    def weights(self, formula: Formula, statistics: Statistics) -> Array:
        weights: Array = self.counts * formula.rarity(statistics)
        return weights


def parse_query(analyzer: Analyzer, text: str) -> KeywordQuery:
    numbers: dict[int, int] = {}
    labels: list[str] = []
    counts: list[float] = []
    stopped: list[float] = []
    sequence, codes = [], []
    starts_sentence = True
    for chunk in analyzer.chunks(text):
        read = _read_cached if len(chunk) <= LONGEST_CACHED_CHUNK else _read
        terms, is_stop_word, is_code, starts_sentence = read(analyzer, chunk, starts_sentence)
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
    weights = np.array(counts if any(counts) else stopped)  # "to be or not to be"
    return KeywordQuery(labels, np.array(list(numbers), np.uint64), weights, sequence, codes)


def _read(
    analyzer: Analyzer, chunk: str, starts_sentence: bool
) -> tuple[list[tuple[str, int, float, int]], bool, bool, bool]:
    terms = [
        (term, term_hash(term), PART_WEIGHT if role == POSITIONAL else 1.0, role & POSITIONAL)
        for term, role in analyzer.terms(chunk)
    ]
    is_stop_word = analyzer.is_stop_word(chunk, starts_sentence)
    is_code = bool(terms and len(terms[0][0]) > 2 and CODE.search(chunk))
    return terms, is_stop_word, is_code, chunk.endswith((".", "?", "!"))


_read_cached = functools.lru_cache(maxsize=1 << 15)(_read)
