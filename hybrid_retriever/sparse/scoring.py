"""BM25 over several sets of postings, some of whose passages are deleted or filtered out."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain
from typing import TypeAlias

import numpy as np

from hybrid_retriever.documents import Array, RankedList
from hybrid_retriever.parallel import cached_property
from hybrid_retriever.sparse import kernels
from hybrid_retriever.sparse.formula import Formula, Statistics, Totals
from hybrid_retriever.sparse.postings import (
    BLOCK_ROWS,
    NO_VALUES,
    Postings,
    unpack_lists,
)
from hybrid_retriever.sparse.query import KeywordQuery
from hybrid_retriever.sparse.vocabulary import Vocabulary, WordPattern

EVERY_ROW = np.empty(0, np.bool_)
READ_IN_PART = ("rows", "codes", "tokens", "word_rows")  # the large arrays
# Checks their checksums, given the array's name, some terms or passages, and their offsets in it.
Verify: TypeAlias = Callable[[str, Array, Array], None]
_thread = threading.local()


class LivePostings:
    """Postings with the statistics of the `allowed` rows alone. None allows all."""

    def __init__(
        self, postings: Postings, verify: Verify = lambda *_: None, allowed: Array | None = None
    ) -> None:
        self.postings = postings
        self.verify = verify
        self.allowed = allowed
        self.size = len(postings.lengths)
        self.blocks = list(zip(range(0, self.size, BLOCK_ROWS), postings.starts, strict=False))
        self._mask = EVERY_ROW if allowed is None else allowed
        self._counts = np.zeros(0 if allowed is None else len(postings.terms), np.uint32)
        self._table: tuple[object, Array] = None, EVERY_ROW

    @cached_property
    def totals(self) -> Totals:
        return Totals(*kernels.totals(self.postings.lengths, self._mask))

    def only(self, allowed: Array) -> "LivePostings":
        return LivePostings(self.postings, self.verify, allowed)

    def look_up(self, terms: Array) -> Array:
        """This set's numbers for `terms`, or -1."""
        return kernels.look_up(self.postings.terms, terms)

    def count(self, numbers: Array, frequencies: Array) -> None:
        """Add to `frequencies` how many allowed rows hold each term."""
        starts, rows = self.postings.starts, self.postings.rows
        for _, block_starts in () if self.allowed is None else self.blocks:
            self.verify("rows", numbers, block_starts)
        kernels.count_rows(starts, rows, self._mask, self._counts, numbers, frequencies)

    def words(self, vocabulary: Vocabulary, pattern: WordPattern) -> Counter[str]:
        """The words that match, and how many allowed rows hold each."""
        words, numbers = vocabulary.matching(pattern)
        counts = vocabulary.word_counts[numbers].astype(float)
        if words and self.allowed is not None:
            self.verify("word_rows", numbers, vocabulary.word_starts)
            rows, starts = unpack_lists(
                vocabulary.word_rows, vocabulary.word_starts, numbers, NO_VALUES
            )
            counts = np.add.reduceat(self.allowed[rows], starts[:-1], dtype=float)
        return Counter(dict(zip(words, counts.tolist(), strict=True)))

    def inverted(self, numbers: Array) -> tuple[Array, Array, Array]:
        """The starts, rows and codes, to be read for these terms."""
        for _, starts in self.blocks:
            self.verify("rows", numbers, starts)
            self.verify("codes", numbers, starts)
        return self.postings.starts, self.postings.rows, self.postings.codes

    def streams(self, rows: Array) -> tuple[Array, Array]:
        """The tokens of these rows, and their offsets. The postings must be `packed`."""
        postings = self.postings
        self.verify("tokens", rows, postings.offsets)
        return unpack_lists(postings.tokens, postings.offsets, rows, postings.token_values)

    def table(self, formula: Formula, totals: Totals) -> Array:
        """The score of each code."""
        key, table = self._table
        if key != (formula, totals):
            table = formula.saturation(self.postings.shapes, totals).astype(np.float32)
            self._table = (formula, totals), table
        return table

    def proximity(self, query: KeywordQuery, weights: Array, rows: Array) -> Array:
        words = self.look_up(query.terms)[query.sequence]
        return kernels.proximity(*self.streams(rows), words, weights[query.sequence])

    def with_phrase(self, phrase: KeywordQuery) -> Array:
        """A mask of the rows that hold the terms that `phrase` requires, its words in order."""
        numbers = self.look_up(phrase.terms)
        required = numbers[phrase.required]
        mask = np.zeros(self.size, np.bool_)
        if required.min() >= 0:
            held = np.zeros(self.size, np.int32)
            _, block_rows, _ = self.inverted(required)
            for first_row, starts in self.blocks:
                for number in required:
                    held[first_row:][block_rows[starts[number] : starts[number + 1]]] += 1
            rows = np.flatnonzero(held == len(required))
            mask[rows] = kernels.has_phrase(*self.streams(rows), numbers[phrase.sequence])
        return mask

    def shapes(self, terms: Array, row: int) -> Array:
        """For each term: its counts in the row's two fields, and their lengths."""
        numbers = self.look_up(terms)
        shapes = np.zeros((len(terms), 4), np.int64)
        _, rows, codes = self.inverted(numbers)
        for first_row, starts in self.blocks:
            for at in np.flatnonzero(numbers >= 0):
                span = slice(starts[numbers[at]], starts[numbers[at] + 1])
                for code in codes[span][rows[span] == row - first_row]:
                    shapes[at] = self.postings.shapes[code]
        shapes[:, 2:] = self.postings.lengths[row]
        return shapes


def best_rows(
    parts: Sequence[LivePostings],
    numbers: Iterable[Array],
    masks: Iterable[Array | None],
    first_ids: Iterable[int],
    weights: Array,
    formula: Formula,
    totals: Totals,
    k: int,
) -> RankedList:
    """The best `k` rows of all parts, and any that tie with the last from another part.

    For each part: its `numbers` for the query's terms, its mask, and the id of its first row.
    """
    # One order of addition everywhere gives equal passages equal scores, in any layout.
    order = (-weights).argsort(kind="stable")
    weights = weights[order].astype(np.float32)
    heap = np.zeros(max(1, min(k, totals.passages)), np.float32)
    scratch, count = _scratch(len(heap) * (len(parts) + 1)), 0
    for part, terms, mask, first_id in zip(parts, numbers, masks, first_ids, strict=False):
        query = part.inverted(terms), part.table(formula, totals), terms[order], weights
        allowed = EVERY_ROW if mask is None else mask
        count = kernels.collect(*query, allowed, first_id, heap, scratch, count)
    _, ids, scores = scratch
    best = (-scores[:count]).argsort(kind="stable")
    found = RankedList(ids[best], scores[best])
    _thread.scratch = scratch
    return found


def best_rows_of_each(
    part: LivePostings, queries: Sequence[KeywordQuery], formula: Formula, k: int
) -> list[RankedList]:
    """`best_rows` for many queries, where one part is the whole collection, in one kernel."""
    counted = [query.counts_by_term for query in queries]
    ends = list(accumulate(map(len, counted), initial=0))
    numbers = part.look_up(np.fromiter(chain(*counted), np.uint64, ends[-1]))
    counts = np.fromiter(chain(*map(dict.values, counted)), np.float64, ends[-1])
    part.count(numbers, frequencies := np.zeros(ends[-1]))
    for query, start, end in zip(queries, ends, ends[1:], strict=False):
        if query.codes:
            counts[start:end] = query.boosted_counts(frequencies[start:end])
    weights = counts * formula.idf_values(Statistics(part.totals, frequencies))
    k = min(k, part.size)
    scratch, table = _scratch(2 * k), part.table(formula, part.totals)
    ids, scores, sizes = kernels.collect_each(
        part.inverted(numbers), table, numbers, weights, np.array(ends), k, scratch
    )
    _thread.scratch = scratch
    return [
        each.head(size)
        for each, size in zip(map(RankedList, ids, scores), sizes.tolist(), strict=True)
    ]


def _scratch(results: int) -> tuple[Array, Array, Array]:
    """This thread's sums, ids and scores. Put it back after use: an error may leave it dirty."""
    room = results + 2 * BLOCK_ROWS
    scratch: tuple[Array, Array, Array] | None = _thread.__dict__.pop("scratch", None)
    if scratch is None or len(scratch[1]) < room:
        sums = np.zeros(BLOCK_ROWS, np.float32)
        return sums, np.empty(room, np.int64), np.empty(room, np.float32)
    return scratch


def sum_totals(totals: Sequence[Totals]) -> Totals:
    return Totals(*map(sum, zip(*totals, strict=True)))
