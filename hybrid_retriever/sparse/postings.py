"""The inverted index of a fixed set of passages."""

from typing import NamedTuple

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.jit import kernel
from hybrid_retriever.sparse.streams import IN_TITLE, ROLE_BITS, Tokens
from hybrid_retriever.text.analyzers import COUNTED

BUCKETS = 1 << 16


class Postings(NamedTuple):
    """Term t occurs in rows[starts[t] : starts[t + 1]], ascending.

    Scores depend on the whole collection, so they cannot be stored. Each posting has a code
    instead: a row of `shapes`, which a search turns into a small table of scores.
    """

    terms: Array
    tokens: Array
    offsets: Array
    starts: Array
    rows: Array
    codes: Array
    shapes: Array  # distinct (body tf, title tf, body length, title length)
    lengths: Array  # (body, title) for each passage

    @classmethod
    def build(cls, stream: Tokens) -> "Postings":
        starts, rows, codes, shapes, lengths = _invert(
            stream.tokens, stream.offsets, len(stream.terms)
        )
        if len(shapes) <= 1 << 16:  # nearly always; a search then reads a quarter less
            codes = codes.astype(np.uint16)
        postings = cls(*stream, starts, rows, codes, shapes.copy(), lengths)
        for values in postings:
            values.flags.writeable = False  # like mapped ones, so that kernels compile once
        return postings

    @property
    def stream(self) -> Tokens:
        return Tokens(self.terms, self.tokens, self.offsets)


@kernel
def _invert(tokens: Array, offsets: Array, terms: int) -> tuple[Array, Array, Array, Array, Array]:
    passages = len(offsets) - 1
    lengths = np.zeros((passages, 2), np.uint32)
    state = np.zeros((terms, 4), np.uint32)  # per term, in one cache line:
    body_tf, title_tf, last_row, cursor = 0, 1, 2, 3
    for row in range(passages):
        for token in tokens[offsets[row] : offsets[row + 1]]:
            term = token >> ROLE_BITS
            lengths[row, (token & IN_TITLE) // IN_TITLE] += (token & COUNTED) // COUNTED
            state[term, cursor] += state[term, last_row] != row + 1
            state[term, last_row] = row + 1
    starts = np.zeros(terms + 1, np.int64)
    for term in range(terms):
        starts[term + 1] = starts[term] + state[term, cursor]
        state[term, cursor] = starts[term]

    rows = np.empty(starts[terms], np.uint32)
    codes = np.empty(starts[terms], np.uint32)
    # Shapes are found through a chained hash table. Code 0 ends a chain.
    shapes = np.zeros((starts[terms] + 1, 4), np.uint32)
    chain = np.empty(starts[terms] + 1, np.uint32)
    heads = np.zeros(min(BUCKETS, len(chain)), np.uint32)
    used = 1
    for row in range(passages):
        passage = tokens[offsets[row] : offsets[row + 1]]
        for token in passage:
            state[token >> ROLE_BITS, (token & IN_TITLE) // IN_TITLE] += 1
        for token in passage:
            term = token >> ROLE_BITS
            body, title = state[term, body_tf], state[term, title_tf]
            if body + title == 0:
                continue
            # The length of a field without the term has no effect, and would multiply the shapes.
            shape = (body, title, lengths[row, 0] * (body > 0), lengths[row, 1] * (title > 0))
            bucket = np.uint32(body * 7919 + title * 104729 + shape[2] + shape[3] * 521) % len(
                heads
            )
            code = heads[bucket]
            while code and (
                (shapes[code, 0], shapes[code, 1], shapes[code, 2], shapes[code, 3]) != shape
            ):
                code = chain[code]
            if not code:
                code = np.uint32(used)
                used += 1
                shapes[code, 0], shapes[code, 1], shapes[code, 2], shapes[code, 3] = shape
                chain[code], heads[bucket] = heads[bucket], code
            rows[state[term, cursor]], codes[state[term, cursor]] = row, code
            state[term, body_tf] = state[term, title_tf] = 0
            state[term, cursor] += 1
    return starts, rows, codes, shapes[:used], lengths
