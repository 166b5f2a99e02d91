"""BM25 over several sets of postings, some of whose passages are deleted."""

import copy
import threading
from collections.abc import Sequence

import numpy as np

from hybrid_retriever.documents import Array, RankedList
from hybrid_retriever.sparse import kernels, positions
from hybrid_retriever.sparse.formula import Formula, Statistics, Totals
from hybrid_retriever.sparse.postings import Postings
from hybrid_retriever.sparse.query import KeywordQuery
from hybrid_retriever.sparse.tokens import ROLE_BITS

EVERY_ROW = np.empty(0, np.bool_)
_thread = threading.local()


class LivePostings:
    """Postings with what their deleted rows took from the collection's statistics."""

    def __init__(self, postings: Postings) -> None:
        self.postings = postings
        self.size = len(postings.lengths)
        self.totals = _totals(postings.lengths)
        self._deleted = np.frombuffer(b"", np.uint32)  # sorted; a term once for each deleted row
        self._table: tuple[object, Array, float] = (None, EVERY_ROW, 0.0)

    def without(self, rows: Array) -> "LivePostings":
        tokens, offsets = self.postings.tokens, self.postings.offsets
        terms = [np.unique(tokens[offsets[row] : offsets[row + 1]] >> ROLE_BITS) for row in rows]
        rest = copy.copy(self)
        rest.totals = self.totals.plus(_totals(self.postings.lengths[rows]), sign=-1)
        added = np.sort(np.concatenate(terms))
        rest._deleted = np.insert(self._deleted, self._deleted.searchsorted(added), added)
        rest._deleted.flags.writeable = False
        return rest

    def look_up(self, terms: Array, frequencies: Array | None = None) -> Array:
        """This set's numbers for `terms`, or -1. Adds its live counts to `frequencies`."""
        if frequencies is None:
            frequencies = np.zeros(len(terms))
        postings = self.postings
        return kernels.look_up(postings.terms, postings.starts, self._deleted, terms, frequencies)

    def table(self, formula: Formula, totals: Totals) -> tuple[Array, float]:
        """The score of each code, and the largest."""
        key, table, ceiling = self._table
        if key != (formula, totals):
            table = formula.saturation(self.postings.shapes, totals).astype(np.float32)
            ceiling = float(table.max())
            self._table = ((formula, totals), table, ceiling)
        return table, ceiling

    def closeness(self, query: KeywordQuery, weights: Array, rows: Array) -> Array:
        words = self.look_up(query.terms)[query.sequence]
        tokens, offsets = self.postings.tokens, self.postings.offsets
        return positions.closeness(tokens, offsets, rows, words, weights[query.sequence])

    def with_phrase(self, phrase: KeywordQuery) -> Array:
        """A mask of the rows that hold every term of `phrase`, and its words in order."""
        postings, numbers = self.postings, self.look_up(phrase.terms)
        mask = np.zeros(self.size, np.bool_)
        if numbers.min() >= 0:
            holders = np.concatenate([postings.rows[self._range(number)] for number in numbers])
            rows = np.flatnonzero(np.bincount(holders) == len(numbers))
            words = numbers[phrase.sequence]
            mask[rows] = positions.has_phrase(postings.tokens, postings.offsets, rows, words)
        return mask

    def shapes(self, terms: Array, row: int) -> Array:
        """For each term: its counts in the row's two fields, and their lengths."""
        postings = self.postings
        shapes = np.zeros((len(terms), 4), np.int64)
        for shape, number in zip(shapes, self.look_up(terms), strict=True):
            if number >= 0:
                span = self._range(number)
                for code in postings.codes[span][postings.rows[span] == row]:
                    shape[:] = postings.shapes[code]
        shapes[:, 2:] = postings.lengths[row]
        return shapes

    def _range(self, number: int) -> slice:
        return slice(self.postings.starts[number], self.postings.starts[number + 1])


class Scorer:
    """One query's pass over several sets of postings. Each raises the bar for the next."""

    def __init__(self, query: KeywordQuery, statistics: Statistics, formula: Formula, k: int):
        self.weights = query.weights(formula, statistics)
        # One order of addition everywhere gives equal passages equal scores, in any layout.
        self._order = (-self.weights).argsort(kind="stable")
        self._formula, self._totals, self._k = formula, statistics.totals, k
        self._leaders: list[Array] = []

    def best(self, part: LivePostings, numbers: Array, allowed: Array | None = None) -> RankedList:
        """The rows of `part` that may be among the best k of all."""
        scratch = _thread.__dict__.pop("scratch", None)  # an error must not leave a dirty one
        if scratch is None or len(scratch[0]) < part.size:
            scratch = np.zeros(part.size, np.float32), np.empty(part.size + 1, np.uint32)
        postings = part.postings
        rows, scores = kernels.top_rows(
            postings.starts,
            postings.rows,
            postings.codes,
            *part.table(self._formula, self._totals),
            numbers,
            self.weights,
            self._order,
            EVERY_ROW if allowed is None else allowed,
            max(1, min(self._k, part.size)),
            self._floor(),
            *scratch,
        )
        _thread.scratch = scratch
        if len(scores):
            self._leaders.append(scores)
        return RankedList(rows, scores)

    def _floor(self) -> float:
        if len(self._leaders) > 1:
            self._leaders = [np.sort(np.concatenate(self._leaders))[: -self._k - 1 : -1]]
        if self._leaders and len(self._leaders[0]) == self._k:
            return float(self._leaders[0][-1])
        return 0.0


def sum_totals(totals: Sequence[Totals]) -> Totals:
    return Totals(*map(sum, zip(*totals, strict=True)))


def _totals(lengths: Array) -> Totals:
    body, title = lengths.T
    return Totals(len(lengths), int(body.sum()), int(title.sum()), int(np.count_nonzero(title)))
