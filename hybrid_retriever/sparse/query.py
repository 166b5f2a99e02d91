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
from hybrid_retriever.sparse.streams import term_hash
from hybrid_retriever.text.analyzers import COUNTED, POSITIONAL, VARIANT, Analyzer

PART_WEIGHT = 0.5  # of an identifier's part, a variant or a compound, beside the word itself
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
        self._stand_ins: dict[int, int] = {}  # for a compound's term, that of the query's word

    def with_compounds(self, compounds: Mapping[str, "KeywordQuery"]) -> "KeywordQuery":
        """Also matches, for some of its stems, longer words that hold it."""
        parts: dict[int, tuple[str, int]] = {}
        for stem, words in compounds.items():
            for chunk in words._chunks:
                if chunk.terms[0] not in self._numbers:
                    parts.setdefault(
                        chunk.terms[0], (chunk.labels[0], self._numbers[term_hash(stem)])
                    )
        added = [
            _Chunk([label], [term], [(term, PART_WEIGHT)], [], [], [], False, False)
            for term, (label, _) in parts.items()
        ]
        wider = KeywordQuery(self._chunks + added)
        wider._stand_ins = {wider._numbers[term]: word for term, (_, word) in parts.items()}
        return wider

    def weights(self, formula: Formula, statistics: Statistics) -> Array:
        rarity = formula.rarity(statistics)
        for compound, word in self._stand_ins.items():  # its own rarity says nothing of the query
            rarity[compound] = min(rarity[compound], rarity[word])
        weights: Array = self.emphasis(statistics) * rarity
        return weights

    def emphasis(self, statistics: Statistics) -> Array:
        """`counts`, with more for rare codes."""
        if not self._codes:
            return self.counts
        codes, emphasis = self.codes, self.counts.copy()
        emphasis[codes] += CODE_BONUS / np.maximum(statistics.frequencies[codes], 1)
        return emphasis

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
    """What the analyzer took apart, and is neither a word nor a quantity: E1042, or ERR_RESET."""
    if role != COUNTED or QUANTITY.fullmatch(label):
        return False
    return "_" in label or any(map(str.isdigit, label))


_read_cached = functools.lru_cache(maxsize=1 << 15)(_read)
