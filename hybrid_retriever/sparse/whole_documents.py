"""Keyword statistics of whole documents: their names, their openings and how alike they are."""

import re
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.jit import kernel, unchecked_kernel
from hybrid_retriever.sparse.kernels import seek
from hybrid_retriever.sparse.postings import BLOCK_ROWS, ROLE_BITS, Chunks, Postings
from hybrid_retriever.sparse.scoring import LivePostings
from hybrid_retriever.text.analyzers import POSITIONAL, Analyzer
from hybrid_retriever.text.dates import with_date_terms

OPENING_PASSAGES, OPENING_CHARACTERS = 2, 1500
SKETCH_BYTES = 128  # a similarity is then estimated to within about 0.04
NAME_ARRAYS = [f"name_{field}" for field in Postings._fields]
LETTERS = re.compile(r"[^\W\d_]+")
SERIAL = re.compile(r"(?:^|#)\d+$|[0-9a-f-]{16,}")  # a row's number or a digest names nothing


class Profiles(NamedTuple):
    """What some documents are, and are named. Each field has a row for each document."""

    addresses: Array
    ids: Array
    sizes: Array  # in passages
    name_words: Array  # 64 bits, of which each word of the name sets one
    sketches: Array
    in_name: Array  # whether the name has each of a query's terms


def document_arrays(
    analyzer: Analyzer, names: Iterable[str], postings: Postings, sizes: Array
) -> dict[str, Array]:
    """Postings of the names, and a sketch of each document that has several passages."""
    by_name = Postings.build(
        Chunks.of(analyzer, (("", with_date_terms(name)) for name in names)).tokens(analyzer)
    )
    slots = (np.cumsum(sizes > 1) * (sizes > 1)).astype(np.uint32)  # the others share an empty one
    sketches = np.zeros((slots.max() + 1, SKETCH_BYTES), np.uint8)
    if slots.any():
        _fill_sketches(
            postings.terms, postings.starts[0], postings.rows, slots.repeat(sizes), sketches
        )
    bits = (by_name.tokens & POSITIONAL > 0) << by_name.terms[by_name.tokens >> ROLE_BITS] % 64
    words = np.zeros(len(sizes), np.uint64)
    np.bitwise_or.at(words, np.arange(len(sizes)).repeat(np.diff(by_name.offsets)), bits)
    names_by_field = dict(zip(NAME_ARRAYS, by_name.packed(), strict=True))
    return {**names_by_field, "name_words": words, "sketches": sketches, "sketch_slots": slots}


def name_of(id: str, title: str, text: str) -> str:
    """The title and id, and the words of the opening that they run together, as in COCACOLA.pdf."""
    name = f"{title} {SERIAL.sub('', id.removesuffix(title))}"
    words = LETTERS.findall(text[:OPENING_CHARACTERS].casefold())
    joined, edges = "".join(words), [0, *accumulate(map(len, words))]
    for run in LETTERS.findall(name.casefold()):
        at = joined.find(run)
        if at in edges and at + len(run) in edges and run not in words:
            name += " " + " ".join(words[edges.index(at) : edges.index(at + len(run))])
    return name


class LiveDocuments:
    """The `live` documents of a segment, whose arrays `stored` gives by name."""

    def __init__(self, stored: Callable[[str], Array], text: LivePostings, live: Array) -> None:
        self._stored, self._text, self.live = stored, text, live
        self.names = LivePostings(Postings._make(map(stored, NAME_ARRAYS)), allowed=live)
        self.has_several_passages = live & (stored("sketch_slots") > 0)
        self._first_rows = stored("first_rows").astype(np.int64)
        self._known = np.zeros(len(text.postings.terms), np.uint32)

    def profiles(self, terms: Array, documents: Array, first_address: int) -> Profiles:
        stored = self._stored
        firsts, ends = self._first_rows[documents], self._first_rows[documents + 1]
        return Profiles(
            first_address + firsts,
            stored("ids")[documents],
            ends - firsts,
            stored("name_words")[documents],
            stored("sketches")[stored("sketch_slots")[documents]],
            _count_in_ranges(*_postings_of(self.names, terms), documents, documents + 1) > 0,
        )

    def counts(self, terms: Array, documents: Array, frequencies: Array) -> Array:
        """For each document, how many passages hold each term: of its opening, then of all.

        It also adds to `frequencies` how many live documents do: in their name, then anywhere.
        """
        by_text, owners = _postings_of(self._text, terms), self._stored("owners")
        self.names.count(self.names.look_up(terms), frequencies[0])
        _count_documents(*by_text, owners, self.live, self._known, frequencies[1])
        firsts, ends = self._first_rows[documents], self._first_rows[documents + 1]
        counts = np.empty((len(documents), 2, len(terms)), np.int32)
        counts[:, 0] = _count_in_ranges(
            *by_text, firsts, np.minimum(ends, firsts + OPENING_PASSAGES)
        )
        counts[:, 1] = _count_in_ranges(*by_text, firsts, ends)
        return counts


def _postings_of(live: LivePostings, terms: Array) -> tuple[Array, Array, Array]:
    """Every block's starts, the rows, and the numbers of the terms, whose rows are verified."""
    numbers = live.look_up(terms)
    for _, starts in live.blocks:
        live.verify("rows", numbers, starts)
    return live.postings.starts, live.postings.rows, numbers


@kernel
def _count_in_ranges(
    starts: Array, rows: Array, numbers: Array, firsts: Array, ends: Array
) -> Array:
    """For each range of rows, how many hold each term."""
    counts = np.zeros((len(firsts), len(numbers)), np.int32)
    for at in range(len(firsts)):
        for block in range(firsts[at] // BLOCK_ROWS, (ends[at] - 1) // BLOCK_ROWS + 1):
            first, end = firsts[at] - block * BLOCK_ROWS, ends[at] - block * BLOCK_ROWS
            for column, number in enumerate(numbers):
                if number >= 0:
                    high = np.int64(starts[block, number + 1])
                    low = seek(rows, np.int64(starts[block, number]), high, first)
                    counts[at, column] += seek(rows, low, min(high, low + end - first), end) - low
    return counts


@kernel
def _count_documents(
    starts: Array, rows: Array, numbers: Array, owners: Array, live: Array, known: Array, out: Array
) -> None:
    """`known` keeps each term's count, plus one."""
    for column, number in enumerate(numbers):
        if number < 0:
            continue
        if not known[number]:
            held, previous = 0, -1
            for block in range(len(starts)):
                for row in rows[starts[block, number] : starts[block, number + 1]]:
                    owner = owners[block * BLOCK_ROWS + row]
                    held += live[owner] and owner != previous
                    previous = owner
            known[number] = held + 1
        out[column] += known[number] - 1


@kernel
def _fill_sketches(terms: Array, starts: Array, rows: Array, slots: Array, sketches: Array) -> None:
    """One-permutation MinHash: a byte of the least term hash in each bucket, or else 0."""
    for number in range(len(terms)):  # their hashes ascend
        hashed = np.int64(terms[number] & np.uint64(0xFFFFFFFF))
        bucket, byte = hashed % SKETCH_BYTES, 1 + hashed // SKETCH_BYTES % 255
        for row in rows[starts[number] : starts[number + 1]]:
            if slots[row] and not sketches[slots[row], bucket]:
                sketches[slots[row], bucket] = byte


@unchecked_kernel
def similarities(sketches: Array, least: float) -> Array:
    """For each two documents, the share of their distinct terms that both hold (Jaccard).

    A share below `least` may be given as 0.
    """
    shares = np.zeros((len(sketches), len(sketches)), np.float32)
    for i in range(len(sketches)):
        for j in range(i):
            equal = empty = np.uint8(0)  # sums as narrow as this are the quickest
            for at in range(SKETCH_BYTES):
                equal = np.uint8(equal + (sketches[i, at] == sketches[j, at]))
            if equal < least * SKETCH_BYTES:
                continue
            for at in range(SKETCH_BYTES):
                empty = np.uint8(empty + (sketches[i, at] | sketches[j, at] == 0))
            shares[i, j] = shares[j, i] = (equal - empty) / max(SKETCH_BYTES - int(empty), 1)
    return shares
