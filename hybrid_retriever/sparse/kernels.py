"""The inner loops of a keyword search: scoring, proximity and phrases."""

from typing import Any, TypeAlias

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.jit import kernel, unchecked_kernel
from hybrid_retriever.sparse.postings import BLOCK_ROWS, IN_TITLE, ROLE_BITS
from hybrid_retriever.text.analyzers import POSITIONAL

Integer: TypeAlias = Any  # a machine integer; numba compiles once for each width

RUN = 64  # rows whose sums are compared and cleared in a few vector instructions
LEAST_SCORE = np.float32(1e-30)  # of a row that matches

QUERY_SPAN = 3  # query words up to this far apart make a pair
PASSAGE_SPAN = 5  # and count in a passage up to this far apart
MOST_WORDS = 64  # of a query; a longer one is a document, whose word order says little
STOP_WORD_WEIGHT = 0.1  # enough to put "vitamin a" above "vitamin d"
# What it counts to meet a word this many places on in the query, that far back in a passage.
MEETING = np.array(
    [
        [(0 < back <= PASSAGE_SPAN) / (1 + abs(back + on)) ** 2 for back in range(PASSAGE_SPAN + 2)]
        for on in range(-QUERY_SPAN, QUERY_SPAN + 1)
    ]
)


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
    numbers: Array,
    weights: Array,
    allowed: Array,
    first_id: Integer,
    heap: Array,
    scratch: tuple[Array, Array, Array],
    count: Integer,
) -> Integer:
    """Add to the `count` results so far the rows that may be among the best k. Return the count.

    `heap` is a min-heap of the k best scores. `numbers` and `weights` give the terms, heaviest
    first. An empty `allowed` allows every row.

    Each block is summed term by term, in an array that stays in the processor's cache. Skipping
    light terms (MaxScore) costs more in branches than it saves, once stop words are left out.
    """
    starts, rows, codes = postings
    sums, ids, scores = scratch
    for block in range(len(starts)):
        mask = allowed[block * BLOCK_ROWS :][:BLOCK_ROWS]
        first, end = _span(mask)
        is_narrow = end - first < len(mask) // 2  # such as one document, or one folder
        needs_floor, floor, last = heap[0] == 0 and not len(mask), np.float32(0), -1
        for term, number in enumerate(numbers):
            if number < 0 or weights[term] <= 0:
                continue
            low, high = np.int64(starts[block, number]), np.int64(starts[block, number + 1])
            if is_narrow:
                low, high = seek(rows, low, high, first), seek(rows, low, high, end)
            if low < high:
                _add_term(rows[low:high], codes[low:high], table, weights[term], sums)
                first, last = min(first, rows[low]), max(last, rows[high - 1])
            if needs_floor and term < 4:  # one term alone may assure k scores: start there
                floor = max(floor, weights[term] * _lower_bound(codes[low:high], table, len(heap)))
        for i in range(len(heap) if floor else 0):
            heap[i] = floor
        block_id = first_id + block * BLOCK_ROWS
        count = _take_sums(first, last, mask, block_id, heap, scratch, count)
        if count + BLOCK_ROWS > len(ids):
            count = _keep_best(ids, scores, count, heap, first_id)
    return _keep_best(ids, scores, count, heap, first_id)


@kernel
def collect_each(
    postings: tuple[Array, Array, Array],
    table: Array,
    numbers: Array,
    weights: Array,
    ends: Array,
    k: int,
    scratch: tuple[Array, Array, Array],
) -> tuple[Array, Array, Array]:
    """`collect` for the queries whose terms lie between `ends`: ids, scores, and how many."""
    size, every_row = len(ends) - 1, np.empty(0, np.bool_)
    ids, scores = np.empty((size, k), np.int64), np.empty((size, k), np.float32)
    counts = np.empty(size, np.int64)
    for query in range(size):
        order = ends[query] + np.argsort(-weights[ends[query] : ends[query + 1]], kind="mergesort")
        terms, heaviest = numbers[order], weights[order].astype(np.float32)
        heap, zero = np.zeros(k, np.float32), np.int64(0)
        count = collect(postings, table, terms, heaviest, every_row, zero, heap, scratch, zero)
        counts[query] = min(count, k)
        for rank, at in enumerate(np.argsort(-scratch[2][:count], kind="mergesort")[:k]):
            ids[query, rank], scores[query, rank] = scratch[1][at], scratch[2][at]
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
def _span(mask: Array) -> tuple[int, int]:
    """From the first row that is set to the end of the last."""
    first, end = 0, len(mask)
    while first < end and not mask[np.uint64(first)]:
        first += 1
    while first < end and not mask[np.uint64(end - 1)]:
        end -= 1
    return first, end


@unchecked_kernel
def _add_term(rows: Array, codes: Array, table: Array, weight: float, sums: Array) -> None:
    last_code = np.uint32(len(table) - 1)
    for i in range(min(len(rows), len(codes))):
        sums[np.uint16(rows[i])] += weight * table[min(codes[i], last_code)]


@unchecked_kernel
def _take_sums(
    first: Integer,
    last: Integer,
    allowed: Array,
    first_id: Integer,
    heap: Array,
    scratch: tuple[Array, Array, Array],
    count: Integer,
) -> Integer:
    """Move the sums that reach the k-th best to the results, and clear all from first to last."""
    sums, ids, scores = scratch
    for run in range(first - first % RUN, last + 1, RUN):
        least, reached = max(heap[0], LEAST_SCORE), np.int32(0)
        for i in range(RUN):
            reached = np.int32(reached + (sums[np.uint64(run + i)] >= least))
        for row in range(run, run + RUN if reached else run):
            score = sums[np.uint64(row)]
            if score >= least and (not len(allowed) or allowed[min(row, len(allowed) - 1)]):
                ids[count], scores[count] = first_id + row, score
                count += 1
                _replace_least(heap, score)
                least = max(heap[0], LEAST_SCORE)
        for i in range(RUN):
            sums[np.uint64(run + i)] = 0
    return count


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
    last_word = np.zeros(1024, np.int8)  # by hash: one look-up rules out most tokens
    earlier_word = np.zeros(size, np.int8)
    for i in range(size):
        earlier_word[i], last_word[words[i] % 1024] = last_word[words[i] % 1024], i + 1
    # Both have a column for each query word around one, so that the inner loop has no branch.
    seen_at, counts = np.empty(size + 2 * QUERY_SPAN, np.int64), np.empty((size, len(MEETING)))
    matches, result = np.empty((len(tokens) + 1, 2), np.int64), np.zeros(len(offsets) - 1)
    for row in range(len(result)):
        seen_at.fill(-PASSAGE_SPAN - 1)
        counts.fill(0)
        for at in range(_find_words(tokens[offsets[row] : offsets[row + 1]], last_word, matches)):
            word, position = matches[at, 0], matches[at, 1]
            i = last_word[np.uint64(word % 1024)] - 1
            while i >= 0:
                if words[np.uint64(i)] == word:
                    for j in range(len(MEETING)):
                        distance = min(position - seen_at[np.uint64(i + j)], PASSAGE_SPAN + 1)
                        counts[np.uint64(i), j] += MEETING[j, np.uint64(distance)]
                    seen_at[np.uint64(i + QUERY_SPAN)] = position
                i = earlier_word[np.uint64(i)] - 1
        for i in range(size):
            for gap in range(1, min(i, QUERY_SPAN) + 1):
                count = counts[i, QUERY_SPAN - gap] + counts[i - gap, QUERY_SPAN + gap]
                weight = max(min(weights[i], weights[i - gap]), STOP_WORD_WEIGHT)
                result[row] += (words[i] != words[i - gap]) * weight * count / (count + 1)
    return result


@unchecked_kernel
def _find_words(passage: Array, is_wanted: Array, matches: Array) -> int:
    """Write the term and position of each token whose hash is wanted. Return how many."""
    position = field = found = 0
    for token in passage:
        # No pair spans title and body.
        position += (token & POSITIONAL) + PASSAGE_SPAN * (token & IN_TITLE != field)
        field, term = token & IN_TITLE, token >> ROLE_BITS
        matches[np.uint64(found), 0], matches[np.uint64(found), 1] = term, position
        found += (is_wanted[np.uint64(term % 1024)] > 0) & (token & POSITIONAL)
    return found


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
