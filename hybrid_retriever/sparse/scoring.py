"""BM25 over several sets of postings, some of whose passages are deleted."""

import copy
import threading
from collections.abc import Iterable, Sequence

import numpy as np

from hybrid_retriever.documents import Array, RankedList
from hybrid_retriever.sparse import kernels, positions
from hybrid_retriever.sparse.formula import Formula, Totals
from hybrid_retriever.sparse.postings import Postings
from hybrid_retriever.sparse.query import KeywordQuery
from hybrid_retriever.sparse.tokens import ROLE_BITS

EVERY_ROW = np.empty(0, np.bool_)
_thread = threading.local()


class LivePostings:
    """Postings with what their deleted rows took from the collection's statistics."""

    def __init__(self, postings: Postings) -> None:
        self.postings = postings
        self.inverted = postings.starts, postings.rows, postings.codes
        self.size = len(postings.lengths)
        self.totals = _totals(postings.lengths)
        self._deleted = np.frombuffer(b"", np.uint32)  # sorted; a term once for each deleted row
        self._table: tuple[object, Array, float] = (None, EVERY_ROW, 0.0)

    def without(self, rows: Array) -> "LivePostings":
        tokens, offsets = self.postings.tokens, self.postings.offsets
        terms = [np.unique(tokens[offsets[row] : offsets[row + 1]] >> ROLE_BITS) for row in rows]
        rest = copy.copy(self)
        rest.totals = self.totals.minus(_totals(self.postings.lengths[rows]))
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
            held = np.zeros(self.size, np.int32)
            for number in numbers:
                held[postings.rows[self._range(number)]] += 1
            rows = np.flatnonzero(held == len(numbers))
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
    leaders = np.zeros(max(1, min(k, totals.passages)), np.float32)
    room = len(leaders) * (len(parts) + 1) + 2 * kernels.WINDOW
    scratch = _thread.__dict__.pop("scratch", None)  # an error must not leave a dirty one
    if scratch is None or len(scratch[2]) < room:
        window = np.zeros(kernels.WINDOW, np.float32), np.zeros(kernels.WORDS, np.int64)
        scratch = (*window, np.empty(room, np.int64), np.empty(room, np.float32))
    count = 0
    for part, terms, mask, first_id in zip(parts, numbers, masks, first_ids, strict=False):
        allowed = EVERY_ROW if mask is None else mask
        table = part.table(formula, totals)
        count = kernels.collect(
            part.inverted, *table, terms[order], weights, allowed, first_id, leaders, scratch, count
        )
    best = (-scratch[3][:count]).argsort(kind="stable")
    found = RankedList(scratch[2][best], scratch[3][best])
    _thread.scratch = scratch
    return found


def sum_totals(totals: Sequence[Totals]) -> Totals:
    return Totals(*map(sum, zip(*totals, strict=True)))


def _totals(lengths: Array) -> Totals:
    body, title = lengths.T
    return Totals(len(lengths), int(body.sum()), int(title.sum()), int(np.count_nonzero(title)))
