"""What the keyword leg stores: streams of term numbers, and the postings built from them."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from hybrid_retriever.documents import Array
from hybrid_retriever.jit import kernel, unchecked_kernel
from hybrid_retriever.text.analyzers import COUNTED, JOINER, SEPARATOR, WORD, Analyzer

# A token is its term's number, shifted left past the analyzer's two role bits and this one.
IN_TITLE = 4
ROLE_BITS = 3

BUCKETS = 1 << 16
BLOCK_ROWS = 1 << 16  # so that a row's number within its block has 16 bits
NO_VALUES = np.empty(0, np.uint32)


def term_hash(term: str) -> int:
    """Terms are known by 64 bits: among ten million, any collision has odds of 3 in a million."""
    return xxh3_64_intdigest(term.encode(errors="surrogatepass"))


class Tokens(NamedTuple):
    terms: Array  # sorted hashes
    tokens: Array
    offsets: Array  # passage i is tokens[offsets[i] : offsets[i + 1]]


class Chunks(NamedTuple):
    """Passages cut at separators. Analysis then runs once for each distinct chunk."""

    distinct: list[str]
    stream: Array  # every text as chunk numbers
    field_ends: Array  # where each text ends in it

    @classmethod
    def of(cls, analyzer: Analyzer, passages: Iterable[tuple[str, str]]) -> "Chunks":
        """From pairs of (title, body)."""
        texts = (text for pair in passages for text in pair)
        if analyzer.classes is None:
            numbers: defaultdict[str, int] = defaultdict(count().__next__)
            stream, ends = array("I"), array("q")
            for text in texts:
                stream.extend(map(numbers.__getitem__, analyzer.chunks(text)))
                ends.append(len(stream))
            return cls(list(numbers), np.asarray(stream), np.asarray(ends))
        encoded = list(map(str.encode, texts))
        sizes = np.fromiter(map(len, encoded), np.int64, len(encoded))
        joined = np.frombuffer(b"".join(encoded), np.uint8)
        distinct, cut, field_ends = _cut(joined, sizes, np.frombuffer(analyzer.classes, np.uint8))
        return cls(str(distinct.data, "utf-8").split(" ")[:-1], cut, field_ends)

    def tokens(self, analyzer: Analyzer) -> Tokens:
        hashes, roles, chunk_ends = array("Q"), array("B"), array("q", [0])
        for chunk in self.distinct:
            for term, role in analyzer.terms(chunk):
                hashes.append(term_hash(term))
                roles.append(role & WORD)
            chunk_ends.append(len(roles))
        terms, numbers = np.unique(np.asarray(hashes), return_inverse=True)
        return self.expand(terms, numbers, np.asarray(roles), np.asarray(chunk_ends))

    def expand(self, terms: Array, numbers: Array, roles: Array | int, chunk_ends: Array) -> Tokens:
        """The passages' tokens, given the term numbers and roles of one chunk after another."""
        chunk_tokens = (numbers << ROLE_BITS | roles).astype(np.uint32)
        return Tokens(terms, *_expand(self.stream, self.field_ends, chunk_tokens, chunk_ends))


def concatenate(streams: Sequence[Tokens]) -> Tokens:
    terms = np.unique(np.concatenate([stream.terms for stream in streams]))
    tokens = []
    for stream in streams:
        renumbered = terms.searchsorted(stream.terms).astype(np.uint32) << ROLE_BITS
        tokens.append(renumbered[stream.tokens >> ROLE_BITS] | stream.tokens % (1 << ROLE_BITS))
    sizes = np.concatenate([[0], *(np.diff(stream.offsets) for stream in streams)])
    return Tokens(terms, np.concatenate(tokens), sizes.cumsum())


@unchecked_kernel
def _cut(text: Array, sizes: Array, classes: Array) -> tuple[Array, Array, Array]:
    """The fields of `Chunks`, from UTF-8 and byte classes. The distinct chunks end in spaces.

    A chunk that finds its slot taken replaces the holder, which may then be listed twice. That
    costs a little analysis, where probing could cost quadratic time on unlucky text.
    """
    most = (len(text) + len(sizes)) // 2 + 1
    stream, ends = np.empty(most, np.uint32), np.empty(len(sizes), np.int64)
    distinct = np.empty(len(text) + len(sizes), np.uint8)
    slots = np.zeros((len(text) // 16 + 256, 3), np.uint32)  # start in `distinct`, length, number
    at = limit = chunks = listed = filled = 0
    for field, size in enumerate(sizes):
        limit += size
        while at < limit:
            if classes[text[at]] == SEPARATOR:
                at += 1
                continue
            start = end = at
            code = hashed = np.uint32(0)
            while at < limit and classes[text[np.uint64(at)]] != SEPARATOR:
                code = np.uint32((code + text[np.uint64(at)]) * 2654435761)
                at += 1
                if classes[text[np.uint64(at - 1)]] != JOINER:
                    end, hashed = at, code
            if end == start:
                continue
            slot = (np.int64(hashed) * len(slots)) >> 32
            held, length = np.int64(slots[slot, 0]), end - start
            same = 0
            if slots[slot, 1] == length:
                while same < length and distinct[held + same] == text[start + same]:
                    same += 1
            if same < length:
                slots[slot, 0], slots[slot, 1], slots[slot, 2] = filled, length, listed
                for i in range(length):
                    distinct[filled + i] = text[start + i]
                distinct[filled + length] = 32
                filled += length + 1
                listed += 1
            stream[chunks] = slots[slot, 2]
            chunks += 1
        ends[field] = chunks
    return distinct[:filled], stream[:chunks], ends


@kernel
def _expand(
    stream: Array, field_ends: Array, chunk_tokens: Array, chunk_ends: Array
) -> tuple[Array, Array]:
    size = 0
    for chunk in stream:
        size += chunk_ends[chunk + 1] - chunk_ends[chunk]
    tokens = np.empty(size, np.uint32)
    offsets = np.zeros(len(field_ends) // 2 + 1, np.int64)
    size = start = 0
    for field, end in enumerate(field_ends):
        role = 0 if field % 2 else IN_TITLE
        for chunk in stream[start:end]:
            for i in range(chunk_ends[chunk], chunk_ends[chunk + 1]):
                tokens[size] = chunk_tokens[i] | role
                size += 1
        offsets[field // 2 + 1] = size
        start = end
    return tokens, offsets


class Postings(NamedTuple):
    """In block b, term t occurs in rows[starts[b, t] : starts[b, t + 1]], ascending.

    Scores depend on the whole collection, so they cannot be stored. Each posting has a code
    instead: a row of `shapes`, which a search turns into a small table of scores.
    There is only one block until the postings are put `in_blocks`.
    """

    terms: Array
    tokens: Array
    offsets: Array
    starts: Array
    rows: Array
    codes: Array
    shapes: Array  # distinct (body tf, title tf, body length, title length)
    lengths: Array  # (body, title) for each passage
    token_values: Array = NO_VALUES  # once `packed`: the distinct tokens, commonest first

    @classmethod
    def build(cls, stream: Tokens) -> "Postings":
        terms, tokens, offsets = stream
        starts, rows, codes, shapes, lengths = _invert(tokens, offsets, len(terms))
        if len(shapes) <= 1 << 16:  # nearly always; a search then reads a quarter less
            codes = codes.astype(np.uint16)
        return cls(*map(_read_only, (*stream, starts[None], rows, codes, shapes.copy(), lengths)))

    def in_blocks(self) -> "Postings":
        """As a search reads them."""
        arrays = _in_blocks(self.starts[0], self.rows, self.codes, len(self.lengths))
        starts, rows, codes = map(_read_only, arrays)
        return self._replace(starts=starts, rows=rows, codes=codes)

    def packed(self) -> "Postings":
        """In blocks, and with each token as its rank by frequency, in about 16 bits."""
        counts = np.bincount(self.tokens)
        values = np.flatnonzero(counts).astype(np.uint32)
        values = values[np.argsort(-counts[values], kind="stable")]
        ranks = np.zeros(len(counts), np.uint32)
        ranks[values] = np.arange(len(values))
        tokens, offsets = pack_lists(ranks[self.tokens], self.offsets, np.uint16)
        values = _read_only(values)
        return self.in_blocks()._replace(tokens=tokens, offsets=offsets, token_values=values)

    @property
    def stream(self) -> Tokens:
        return Tokens(self.terms, self.tokens, self.offsets)


def pack_lists(values: Array, offsets: Array, unit: type[np.integer]) -> tuple[Array, Array]:
    """Lists of numbers as varints: each `unit` has a top bit that says whether another follows."""
    packed = np.empty(len(values) * 5 // np.dtype(unit).itemsize + len(values), unit)
    ends = _pack(values, offsets, packed)
    return _read_only(packed[: ends[-1]].copy()), _read_only(ends)


def _read_only(values: Array) -> Array:
    """Like a mapped array, so that kernels compile once."""
    values.flags.writeable = False
    return values


@kernel
def _in_blocks(starts: Array, rows: Array, codes: Array, size: int) -> tuple[Array, Array, Array]:
    block_starts = np.empty((-(-size // BLOCK_ROWS), len(starts)), np.int32)
    block_rows, block_codes = np.empty(len(rows), np.uint16), np.empty_like(codes)
    cursors, filled = starts[:-1].copy(), 0
    for block in range(len(block_starts)):
        for term, at in enumerate(cursors):
            block_starts[block, term] = filled
            while at < starts[term + 1] and rows[at] // BLOCK_ROWS == block:
                block_rows[filled], block_codes[filled] = rows[at] % BLOCK_ROWS, codes[at]
                at, filled = at + 1, filled + 1
            cursors[term] = at
        block_starts[block, -1] = filled
    return block_starts, block_rows, block_codes


@kernel
def _pack(values: Array, offsets: Array, packed: Array) -> Array:
    bits = 8 * packed.itemsize - 1
    ends, size = np.zeros(len(offsets), np.int32), 0
    for number in range(1, len(offsets)):
        for at in range(offsets[number - 1], offsets[number]):
            value = np.int64(values[at])
            while value >> bits:
                packed[size] = value | 1 << bits
                value >>= bits
                size += 1
            packed[size] = value
            size += 1
        ends[number] = size
    return ends


@unchecked_kernel
def unpack_lists(
    packed: Array, offsets: Array, numbers: Array, table: Array
) -> tuple[Array, Array]:
    """The lists with these numbers, and their offsets.

    A value is an index into `table`. If that is empty, it is the gap after the value before it.
    """
    bits, last = 8 * packed.itemsize - 1, len(table) - 1
    lists = [packed[offsets[number] : offsets[number + 1]] for number in numbers]
    values = np.empty(sum([len(units) for units in lists]), np.uint32)
    ends, size = np.zeros(len(numbers) + 1, np.int64), 0
    for at, units in enumerate(lists):
        value = shift = total = 0
        for unit in units:
            if unit >> bits:
                value |= (int(unit) ^ 1 << bits) << shift
                shift += bits
                continue
            value |= int(unit) << shift
            total += value
            values[np.uint64(size)] = table[np.uint64(min(value, last))] if len(table) else total
            value, shift, size = 0, 0, size + 1
        ends[at + 1] = size
    return values[:size], ends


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
            hashed = np.uint32(body * 7919 + title * 104729 + shape[2] + shape[3] * 521)
            bucket = hashed % len(heads)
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
