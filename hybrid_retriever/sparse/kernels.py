"""The inner loops of a keyword search: scoring, proximity and phrases."""

from typing import Any, TypeAlias

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from hybrid_retriever.documents import Array
from hybrid_retriever.jit import kernel, unchecked_kernel
from hybrid_retriever.sparse.postings import BLOCK_ROWS, IN_TITLE, ROLE_BITS
from hybrid_retriever.text.analyzers import POSITIONAL

Integer: TypeAlias = Any  # a machine integer; numba compiles once for each width

WINDOW = 1 << 15  # rows that are scored together; their sums stay in the processor's cache
WORDS = WINDOW // 64  # in a bitmap of a window
SLACK = 1.001  # on upper bounds: more than float32 rounding can add over a query's terms
PROBED_SHARE = 0.15  # of the k-th score; beyond it, probing so many rows costs more than a scan

QUERY_SPAN = 3  # query words up to this far apart make a pair
PASSAGE_SPAN = 5  # and count in a passage up to this far apart
MOST_WORDS = 64  # of a query; a longer one is a document, whose word order says little
NO_WORD = -2  # unlike any term's number, and the -1 of a term that no passage has
STOP_WORD_WEIGHT = 0.1  # enough to put "vitamin a" above "vitamin d"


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
def look_up(terms: Array, wanted: Array) -> Array:
    """The numbers of the `wanted` terms, or -1."""
    numbers = np.empty(len(wanted), np.int64)
    for i, term in enumerate(wanted):
        at = seek(terms, np.int64(0), len(terms), term)
        numbers[i] = at if at < len(terms) and terms[at] == term else -1
    return numbers


@unchecked_kernel
def count_rows(
    starts: Array, rows: Array, allowed: Array, known: Array, numbers: Array, frequencies: Array
) -> None:
    """Add each term's allowed rows to `frequencies`. `known` keeps their counts, plus one."""
    for i, number in enumerate(numbers):
        if number < 0:
            continue
        if not len(allowed):
            frequencies[i] += (starts[:, number + 1] - starts[:, number]).sum()
            continue
        if not known[number]:
            held = 0
            for block in range(len(starts)):
                mask = allowed[block * BLOCK_ROWS :]
                for row in rows[starts[block, number] : starts[block, number + 1]]:
                    held += mask[min(np.uint32(row), np.uint32(len(mask) - 1))]
            known[number] = held + 1
        frequencies[i] += known[number] - 1


@unchecked_kernel
def totals(lengths: Array, allowed: Array) -> tuple[int, int, int, int]:
    """The fields of `Totals`, over the allowed rows."""
    passages = body = title = titled = 0
    for row in range(len(lengths)):
        counts = 1 if not len(allowed) or allowed[row] else 0
        passages += counts
        body += counts * lengths[row, 0]
        title += counts * lengths[row, 1]
        titled += counts * (lengths[row, 1] > 0)
    return passages, body, title, titled


@kernel
def collect(
    postings: tuple[Array, Array, Array],
    table: Array,
    maximum: float,
    numbers: Array,
    weights: Array,
    allowed: Array,
    first_id: Integer,
    heap: Array,
    scratch: tuple[Array, Array, Array, Array],
    count: Integer,
) -> Integer:
    """Add to the `count` results so far the rows that may be among the best k. Return the count.

    `heap` is a min-heap of the k best scores. `numbers` and `weights` give the terms, heaviest
    first. `maximum` is the table's maximum. An empty `allowed` allows every row.

    Each window is summed term by term. The lightest terms, which together cannot lift a row far,
    are only probed for rows that come close without them (MaxScore; Turtle and Flood, 1995).
    """
    starts, rows, codes = postings
    sums, marks, ids, scores = scratch
    size = len(numbers)
    cursors, ends, bounds = np.zeros(size, np.int64), np.zeros(size, np.int64), np.zeros(size + 1)
    last_row = -1
    for term in range(size - 1, -1, -1):
        bounds[term] = bounds[term + 1]  # the most that this term and the later ones can add
        if numbers[term] >= 0 and weights[term] > 0:
            cursors[term], ends[term] = starts[numbers[term]], starts[numbers[term] + 1]
        if cursors[term] < ends[term]:
            bounds[term] += weights[term] * maximum
            last_row = max(last_row, rows[ends[term] - 1])

    if heap[0] == 0 and not len(allowed):  # one term alone may assure k scores: start there
        floor = np.float32(0)
        for term in range(min(size, 4)):
            bound = _lower_bound(codes[cursors[term] : ends[term]], table, len(heap))
            floor = max(floor, weights[term] * bound)
        for i in range(len(heap) if floor else 0):
            heap[i] = floor

    base: Integer = np.int64(0)
    width: Integer = WINDOW if count else WINDOW // 8  # a small start raises the threshold early
    while base <= last_row:
        scanned = size
        while scanned and bounds[scanned - 1] < PROBED_SHARE * heap[0]:
            scanned -= 1
        least = np.float32(max(heap[0] / SLACK - bounds[scanned], 1e-30))
        for term in range(scanned):
            low = cursors[term]
            high = cursors[term] = seek(rows, low, min(ends[term], low + width), base + width)
            _add_term(rows[low:high], codes[low:high], table, weights[term], sums, least, marks)

        for word in range(base // 64, (base + width) // 64):
            bits, marks[word % WORDS] = marks[word % WORDS], 0
            while bits:
                row = 64 * word + np.int64(trailing_zeros(bits))
                bits &= bits - 1
                if len(allowed) and not allowed[row]:
                    continue
                score = sums[row % WINDOW]
                for term in range(scanned, size):
                    if (score + bounds[term]) * SLACK < heap[0]:
                        break
                    at = cursors[term] = seek(rows, cursors[term], ends[term], row)
                    if at < ends[term] and rows[at] == row:
                        score += weights[term] * table[codes[at]]
                if score >= heap[0]:
                    ids[count], scores[count] = first_id + row, score
                    count += 1
                    _replace_least(heap, score)
        if count + WINDOW > len(ids):
            count = _keep_best(ids, scores, count, heap, first_id)
        used = sums[base % WINDOW :][: min(width, last_row + 1 - base)]
        for i in range(len(used)):  # becomes a memset; slice assignment does not
            used[i] = 0
        base += width
        width = min(base, WINDOW)
    return _keep_best(ids, scores, count, heap, first_id)


@kernel
def collect_each(
    postings: tuple[Array, Array, Array],
    table: Array,
    maximum: float,
    numbers: Array,
    weights: Array,
    ends: Array,
    k: int,
    scratch: tuple[Array, Array, Array, Array],
) -> tuple[Array, Array, Array]:
    """`collect` for the queries whose terms lie between `ends`: ids, scores, and how many."""
    size, every_row = len(ends) - 1, np.empty(0, np.bool_)
    ids, scores = np.empty((size, k), np.int64), np.empty((size, k), np.float32)
    counts = np.empty(size, np.int64)
    for query in range(size):
        order = ends[query] + np.argsort(-weights[ends[query] : ends[query + 1]], kind="mergesort")
        terms, heaviest = numbers[order], weights[order].astype(np.float32)
        heap, zero = np.zeros(k, np.float32), np.int64(0)
        count = collect(
            postings, table, maximum, terms, heaviest, every_row, zero, heap, scratch, zero
        )
        counts[query] = min(count, k)
        for rank, at in enumerate(np.argsort(-scratch[3][:count], kind="mergesort")[:k]):
            ids[query, rank], scores[query, rank] = scratch[2][at], scratch[3][at]
    return ids, scores, counts


@unchecked_kernel
def _lower_bound(codes: Array, table: Array, k: int) -> Any:
    """A table value that `k` of these postings reach: the least of the best of k runs."""
    run, last_code = min(len(codes) // k, 16), np.uint32(len(table) - 1)
    least = np.float32(np.inf)
    for first in range(k):
        best = np.float32(0)
        for i in range(first * run, first * run + run):
            best = max(best, table[min(codes[np.uint64(i)], last_code)])
        least = min(least, best)
    return least


@unchecked_kernel
def _add_term(
    rows: Array, codes: Array, table: Array, weight: float, sums: Array, least: Any, marks: Array
) -> None:
    """Add a term's scores to `sums`, and set the bits in `marks` of those that reach `least`."""
    last_code = np.uint32(len(table) - 1)
    for i in range(min(len(rows), len(codes))):
        place = np.uint32(rows[i] & (WINDOW - 1))
        sums[place] = total = sums[place] + weight * table[min(codes[i], last_code)]
        if total >= least:
            marks[place >> 6] |= 1 << np.int64(place & 63)


@kernel
def _keep_best(ids: Array, scores: Array, count: int, heap: Array, first_id: int) -> int:
    """Ties go to the lower row, so k of them are enough. Across parts, the caller decides."""
    kept = ties = 0
    for i in range(count):
        is_tie = scores[i] == heap[0]
        ties += is_tie & (ids[i] >= first_id)
        ids[kept], scores[kept] = ids[i], scores[i]
        kept += (scores[i] > heap[0]) | (is_tie & (ties <= len(heap)))
    return kept


@unchecked_kernel
def _replace_least(heap: Array, score: float) -> None:
    at, last = np.uint32(0), np.uint32(len(heap) - 1)
    while 2 * at < last:
        left, right = np.uint32(2 * at + 1), min(np.uint32(2 * at + 2), last)
        child = right if heap[right] < heap[left] else left
        if heap[child] >= score:
            break
        heap[at] = heap[child]
        at = child
    heap[at] = score


@unchecked_kernel
def proximity(tokens: Array, offsets: Array, words: Array, weights: Array) -> Array:
    """For each row, how well it keeps the query's `words` (term numbers, in order) together.

    Each meeting of a pair counts 1 / (1 + d)^2, where d is how far the second word is from where
    the query puts it. A pair's count c adds c / (c + 1) of its lighter word's weight.
    """
    size = min(len(words), MOST_WORDS)
    # A set of the query's words is a bit for each. These tables go by a word's hash.
    same, near = np.zeros(1024, np.int64), np.zeros(1024, np.int64)
    for i in range(size):
        same[words[i] % 1024] |= 1 << i
        for j in range(max(0, i - QUERY_SPAN), min(size, i + QUERY_SPAN + 1)):
            near[words[i] % 1024] |= (words[j] != words[i]) << j
    passage = np.full(len(tokens) + 2 * PASSAGE_SPAN, NO_WORD)
    held = np.zeros(len(passage), np.int64)
    counts = np.zeros((size, QUERY_SPAN + 1), np.float64)
    result = np.zeros(len(offsets) - 1, np.float64)
    for row in range(len(result)):
        at, field = PASSAGE_SPAN, IN_TITLE
        for token in tokens[offsets[row] : offsets[row + 1]]:
            if not token & POSITIONAL:
                continue
            if token & IN_TITLE != field:  # no pair spans title and body
                passage[at : at + PASSAGE_SPAN] = NO_WORD
                at, field = at + PASSAGE_SPAN, token & IN_TITLE
            slot, before = np.uint64((token >> ROLE_BITS) % 1024), 0
            passage[np.uint64(at)], held[np.uint64(at)] = token >> ROLE_BITS, same[slot]
            for back in range(1, PASSAGE_SPAN + 1):
                before |= held[np.uint64(at - back)]
            paired = before & near[slot]  # seldom any, so most tokens take no branch
            while paired:
                j, distance = np.int64(trailing_zeros(paired)), 0
                paired &= paired - 1
                for back in range(PASSAGE_SPAN, 0, -1):  # the nearest counts
                    distance = back if passage[np.uint64(at - back)] == words[j] else distance
                for i in range(max(0, j - QUERY_SPAN), min(size, j + QUERY_SPAN + 1)):
                    if distance and words[i] == passage[at] != words[j]:
                        counts[max(i, j), abs(i - j)] += 1 / (1 + abs(distance - (i - j))) ** 2
            at += 1
        for i in range(size):
            for gap in range(1, min(i, QUERY_SPAN) + 1):
                weight = max(min(weights[i], weights[i - gap]), STOP_WORD_WEIGHT)
                result[row] += weight * counts[i, gap] / (counts[i, gap] + 1)
                counts[i, gap] = 0
    return result


@unchecked_kernel
def has_phrase(tokens: Array, offsets: Array, words: Array) -> Array:
    """Whether each row holds `words` in a run, within one field."""
    result = np.zeros(len(offsets) - 1, np.bool_)
    for row in range(len(result)):
        passage = tokens[offsets[row] : offsets[row + 1]]
        for start, first in enumerate(passage):
            if first >> ROLE_BITS != words[0]:
                continue
            matched = 0
            for token in passage[start:]:
                if token & POSITIONAL:
                    if token >> ROLE_BITS != words[matched] or (token ^ first) & IN_TITLE:
                        break
                    matched += 1
                    if matched == len(words):
                        break
            if matched == len(words):
                result[row] = True
                break
    return result
