"""A list of passages as arrays. Objects are made only for the few that become hits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.jit import kernel

# A passage's address is its shard's number times SHARD, plus its part's times PART, plus its row.
# It holds for one snapshot. Within a part, addresses ascend by (id, start).
PART, SHARD = 1 << 32, 1 << 48


@dataclass(slots=True, eq=False)
class Candidates:
    addresses: Array
    documents: Array  # for each passage, the address of its document's first one
    scores: Array

    def __len__(self) -> int:
        return len(self.addresses)

    def __getitem__(self, at: slice | Array | list[int]) -> "Candidates":
        return Candidates(self.addresses[at], self.documents[at], self.scores[at])

    def with_scores(self, scores: Array) -> "Candidates":
        return Candidates(self.addresses, self.documents, scores)

    def per_document(self, most: int | None) -> "Candidates":
        """Only the first `most` of each document."""
        return self if most is None else self[_times_before(self.documents) < most]


def join(lists: Sequence[Candidates]) -> Candidates:
    lists = lists or [NO_CANDIDATES]
    return Candidates(
        np.concatenate([each.addresses for each in lists]),
        np.concatenate([each.documents for each in lists]),
        np.concatenate([each.scores for each in lists]),
    )


def best_first(
    found: Candidates, ids_of: Callable[[Candidates], Array], *tie_breakers: Array
) -> Candidates:
    """By score, then by the least of `tie_breakers`, and then by (id, start)."""
    keys = *tie_breakers, -found.scores
    ordered = found[np.lexsort((found.addresses, *keys))]
    if _has_tie_across_parts(ordered.addresses, ordered.scores):  # only then are ids needed
        return found[np.lexsort((found.addresses, ids_of(found), *keys))]
    return ordered


@kernel
def positions(keys: Array, wanted: Array) -> Array:
    """Where each of `wanted` first stands among `keys`, or -1."""
    table = np.full(4 * len(keys) + 1, -1, np.int32)  # a hash table, with linear probing
    for at in range(len(keys)):
        slot = _slot(table, keys, keys[at])
        if table[slot] < 0:
            table[slot] = at
    found = np.empty(len(wanted), np.int64)
    for at in range(len(wanted)):
        found[at] = table[_slot(table, keys, wanted[at])]
    return found


@kernel
def _slot(table: Array, keys: Array, key: int) -> int:
    slot = (((key * 0x2545F4914F6CDD1D) >> 32 & 0xFFFFFFFF) * len(table)) >> 32
    while table[slot] >= 0 and keys[table[slot]] != key:
        slot = slot + 1 if slot + 1 < len(table) else 0
    return slot


@kernel
def _times_before(keys: Array) -> Array:
    times, seen = positions(keys, keys), np.zeros(len(keys), np.int64)
    for at, first in enumerate(times):
        times[at] = seen[first]
        seen[first] += 1
    return times


@kernel
def _has_tie_across_parts(addresses: Array, scores: Array) -> bool:
    for at in range(1, len(scores)):
        if scores[at] == scores[at - 1] and addresses[at] // PART != addresses[at - 1] // PART:
            return True
    return False


NO_CANDIDATES = Candidates(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))
