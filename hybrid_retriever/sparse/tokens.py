"""Passages as streams of term numbers: the input of postings, and the source of positions."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from hybrid_retriever.documents import Array
from hybrid_retriever.sparse.jit import kernel
from hybrid_retriever.text.analyzers import Analyzer

# A token is its term's number, shifted left past the analyzer's two role bits and this one.
IN_TITLE = 4
ROLE_BITS = 3


def term_hash(term: str) -> int:
    """Terms are known by 64 bits: among ten million, any collision has odds of 3 in a million."""
    return xxh3_64_intdigest(term.encode(errors="surrogatepass"))


class Tokens(NamedTuple):
    terms: Array  # sorted hashes
    tokens: Array
    offsets: Array  # passage i is tokens[offsets[i] : offsets[i + 1]]


def tokenize(analyzer: Analyzer, passages: Iterable[tuple[str, str]]) -> Tokens:
    """Analyze pairs of (title, body)."""
    chunks, stream, field_ends = _intern(analyzer, (text for pair in passages for text in pair))
    hashes, roles, chunk_ends = array("Q"), array("B"), array("q", [0])
    for chunk in chunks:
        for term, role in analyzer.terms(chunk):
            hashes.append(term_hash(term))
            roles.append(role)
        chunk_ends.append(len(roles))
    terms, numbers = np.unique(np.asarray(hashes), return_inverse=True)
    chunk_tokens = (numbers << ROLE_BITS | np.asarray(roles)).astype(np.uint32)
    return Tokens(terms, *_expand(stream, field_ends, chunk_tokens, np.asarray(chunk_ends)))


def concatenate(streams: Sequence[Tokens]) -> Tokens:
    terms = np.unique(np.concatenate([stream.terms for stream in streams]))
    tokens = []
    for stream in streams:
        renumbered = terms.searchsorted(stream.terms).astype(np.uint32) << ROLE_BITS
        tokens.append(renumbered[stream.tokens >> ROLE_BITS] | stream.tokens % (1 << ROLE_BITS))
    sizes = np.concatenate([[0], *(np.diff(stream.offsets) for stream in streams)])
    return Tokens(terms, np.concatenate(tokens), sizes.cumsum())


def _intern(analyzer: Analyzer, texts: Iterable[str]) -> tuple[Iterable[str], Array, Array]:
    """The distinct chunks, every text as chunk numbers, and where each text ends."""
    numbers: defaultdict[str | bytes, int] = defaultdict(count().__next__)
    stream, ends = array("I"), array("q")
    blanks = analyzer.separators and bytes.maketrans(
        analyzer.separators, b" " * len(analyzer.separators)
    )
    for text in texts:
        if text:
            chunks = text.encode().translate(blanks).split() if blanks else analyzer.chunks(text)
            stream.extend(map(numbers.__getitem__, chunks))
        ends.append(len(stream))
    distinct = (chunk if isinstance(chunk, str) else chunk.decode() for chunk in numbers)
    return distinct, np.asarray(stream), np.asarray(ends)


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
