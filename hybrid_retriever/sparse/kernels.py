"""The inner loops of a keyword search."""

from typing import Any, TypeAlias

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.sparse.jit import kernel

Integer: TypeAlias = Any  # a machine integer; numba compiles once for each width

SLACK = 1.001  # on upper bounds: more than float32 rounding can add over a query's terms
SEEK_COST = 24  # a binary search costs about as much as scanning this many postings


@kernel
def seek(values: Array, low: Integer, high: Integer, wanted: Integer) -> Integer:
    """The first position in values[low:high], which are sorted, that is not below `wanted`."""
    size = high - low
    while size > 1:  # in this form it compiles without a branch to mispredict
        half = size >> 1
        low += half * (values[np.uint64(low + half - 1)] < wanted)
        size -= half
    return low + (size == 1 and values[low] < wanted)


@kernel
def look_up(
    terms: Array, starts: Array, deleted: Array, wanted: Array, frequencies: Array
) -> Array:
    """The numbers of the `wanted` terms, or -1. Adds their live passages to `frequencies`."""
    numbers = np.empty(len(wanted), np.int64)
    zero = np.int64(0)
    for i, term in enumerate(wanted):
        at = seek(terms, zero, len(terms), term)
        numbers[i] = -1
        if at < len(terms) and terms[at] == term:
            numbers[i] = at
            first = seek(deleted, zero, len(deleted), np.uint32(at))
            gone = seek(deleted, first, len(deleted), np.uint32(at + 1)) - first
            frequencies[i] += starts[at + 1] - starts[at] - gone
    return numbers


@kernel
def top_rows(
    starts: Array,
    rows: Array,
    codes: Array,
    table: Array,
    ceiling: float,
    numbers: Array,
    weights: Array,
    order: Array,
    allowed: Array,
    k: int,
    floor: float,
    scores: Array,
    found: Array,
) -> tuple[Array, Array]:
    """The exact best `k` rows that score at least `floor`, by term-at-a-time MaxScore.

    Terms come heaviest first, in `order`. Once the rest could not lift an unseen row to the k-th
    best score, they only update rows that are still in the race. `ceiling` is the table's maximum.
    An empty `allowed` allows all. `scores` and `found` are scratch; `scores` stays all zero.
    """
    reach = 0.0  # the most that the remaining terms can add
    for i in order:
        reach += weights[i] * ceiling * (numbers[i] >= 0)
    heap = np.empty(k, np.uint64)
    count: Integer = np.int64(0)
    gained = 0.0  # the most that any row can have so far
    for i in order:
        weight = np.float32(weights[i])
        if numbers[i] < 0 or weight == 0:
            continue
        low, high = starts[numbers[i]], starts[numbers[i] + 1]
        may_pay = count >= k and gained > reach and 2 * (high - low) > count
        if may_pay and _select(scores, found[:count], floor, heap) == k:
            floor = scores[np.uint32(~heap[0])]
        term_rows, term_codes = rows[low:high], codes[low:high]
        if reach * SLACK >= floor:
            for j, row in enumerate(term_rows):
                gain = weight * table[term_codes[j]]
                if len(allowed):
                    gain *= np.float32(allowed[row])
                found[np.uint64(count)] = row
                count += (scores[row] == 0) & (gain > 0)
                scores[row] += gain
        else:
            count = _drop_below(scores, found[:count], floor / SLACK - reach)
            if count * SEEK_COST < high - low:
                for row in found[:count]:
                    at = seek(rows, low, high, row)
                    if at < high and rows[at] == row:
                        scores[row] += weight * table[codes[at]]
            else:
                for j, row in enumerate(term_rows):
                    if scores[row] > 0:
                        scores[row] += weight * table[term_codes[j]]
        reach -= weights[i] * ceiling
        gained += weights[i] * ceiling

    size = _select(scores, found[:count], floor, heap)
    best_rows, best_scores = np.empty(size, np.int64), np.empty(size, np.float32)
    for last in range(size - 1, -1, -1):
        best_rows[last] = np.uint32(~heap[0])
        best_scores[last] = scores[best_rows[last]]
        _replace_least(heap, last, heap[last])
    for row in found[:count]:
        scores[row] = 0
    return best_rows, best_scores


@kernel
def _drop_below(scores: Array, found: Array, least: float) -> int:
    kept = 0
    for row in found:
        stays = scores[row] >= least
        scores[row] *= np.float32(stays)
        found[np.uint64(kept)] = row
        kept += stays
    return kept


@kernel
def _select(scores: Array, found: Array, floor: float, heap: Array) -> int:
    """Fill a min-heap with the best rows, and return its size.

    A key is the score's bits above the inverted row: positive floats order as their bits do, and
    ties go to the lower row.
    """
    bits = scores.view(np.uint32)
    size = 0
    for row in found:
        if scores[row] < floor:
            continue
        key = np.uint64(bits[row]) << np.uint64(32) | np.uint64(np.uint32(~row))
        if size < len(heap):
            at = size
            size += 1
            while at and heap[(at - 1) >> 1] > key:
                heap[at] = heap[(at - 1) >> 1]
                at = (at - 1) >> 1
            heap[at] = key
        elif key > heap[0]:
            _replace_least(heap, size, key)
            floor = scores[np.uint32(~heap[0])]
    return size


@kernel
def _replace_least(heap: Array, size: int, key: Integer) -> None:
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        child += heap[np.uint64(min(child + 1, size - 1))] < heap[np.uint64(child)]
        if heap[np.uint64(child)] >= key:
            break
        heap[np.uint64(at)] = heap[np.uint64(child)]
        at = child
    heap[at] = key
