"""Proximity and phrases, read from the passages' token streams."""

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.jit import kernel
from hybrid_retriever.sparse.streams import IN_TITLE, ROLE_BITS
from hybrid_retriever.text.analyzers import POSITIONAL

SPAN = 3  # query words up to this far apart make a pair
REACH = 5  # and count in a passage up to this far apart
MOST_WORDS = 64  # of a query; a longer one is a document, whose word order says little
STOP_WORD_WEIGHT = 0.1  # enough to put "vitamin a" above "vitamin d"


@kernel
def proximity(tokens: Array, offsets: Array, rows: Array, words: Array, weights: Array) -> Array:
    """For each row, how well it keeps the query's `words` (term numbers, in order) together.

    Each meeting of a pair counts 1 / (1 + d)^2, where d is how far the second word is from where
    the query puts it. A pair's count c adds c / (c + 1) of its lighter word's weight.
    """
    size = min(len(words), MOST_WORDS)
    last_word = np.zeros(1024, np.int8)  # by hash: one look-up rules out most tokens
    earlier_word = np.zeros(size, np.int8)
    for i in range(size):
        earlier_word[i], last_word[words[i] % 1024] = last_word[words[i] % 1024], i + 1
    seen_at = np.empty(size, np.int64)
    counts = np.zeros((size, SPAN + 1), np.float64)
    result = np.zeros(len(rows), np.float64)
    for n, row in enumerate(rows):
        for i in range(size):
            seen_at[i] = -REACH - 1
        position = field = 0
        for token in tokens[offsets[row] : offsets[row + 1]]:
            position += token & POSITIONAL
            i = last_word[(token >> ROLE_BITS) % 1024] - 1
            if i < 0 or not token & POSITIONAL:
                continue
            position += REACH * (token & IN_TITLE != field)  # no pair spans title and body
            field = token & IN_TITLE
            while i >= 0:
                if words[i] == token >> ROLE_BITS:
                    for j in range(max(0, i - SPAN), min(size, i + SPAN + 1)):
                        if position - seen_at[j] <= REACH and words[j] != words[i]:
                            off = abs(position - seen_at[j] - (i - j))
                            counts[max(i, j), abs(i - j)] += 1 / (1 + off) ** 2
                    seen_at[i] = position
                i = earlier_word[i] - 1
        for i in range(size):
            for gap in range(1, min(i, SPAN) + 1):
                weight = max(min(weights[i], weights[i - gap]), STOP_WORD_WEIGHT)
                result[n] += weight * counts[i, gap] / (counts[i, gap] + 1)
                counts[i, gap] = 0
    return result


@kernel
def has_phrase(tokens: Array, offsets: Array, rows: Array, words: Array) -> Array:
    """Whether each row holds `words` in a run, within one field."""
    result = np.zeros(len(rows), np.bool_)
    for n, row in enumerate(rows):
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
                result[n] = True
                break
    return result
