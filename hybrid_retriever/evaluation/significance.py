"""Fisher's paired randomisation test, which assumes nothing of how scores are distributed."""

from typing import NamedTuple

import numpy as np

from hybrid_retriever.documents import Array

SAMPLES = 16_384  # if there are no more ways to swap than this, each is tried
BLOCK = 256
ROUNDING = 1e-9


class Comparison(NamedTuple):
    """One system against a baseline, over the same queries."""

    gain: float  # in the mean
    p_value: float  # two-sided
    wins: int
    losses: int
    ties: int


def compare(scores: Array, baseline: Array) -> Comparison:
    """Over the queries that both sides scored: NaN stands for none."""
    differences = scores - baseline
    differences = differences[~np.isnan(differences)]
    changed = differences[np.abs(differences) > ROUNDING]
    wins = int(np.count_nonzero(changed > 0))
    gain, ties = float(changed.sum() / len(differences)), len(differences) - len(changed)
    return Comparison(gain, _p_value(changed), wins, len(changed) - wins, ties)


def _p_value(differences: Array) -> float:
    """How often swapping the two systems, query by query at random, gives as large a gap."""
    count, total = len(differences), differences.sum()

    def as_large(swaps: Array) -> int:
        gaps = total - 2 * (swaps * differences).sum(axis=1)
        return int(np.count_nonzero(np.abs(gaps) >= abs(total) - ROUNDING))

    if (ways := 1 << count) <= SAMPLES:
        return as_large(np.arange(ways)[:, None] >> np.arange(count) & 1) / ways
    random = np.random.default_rng(0)
    blocks = (random.integers(2, size=(BLOCK, count), dtype=bool) for _ in range(SAMPLES // BLOCK))
    return (sum(map(as_large, blocks)) + 1) / (SAMPLES + 1)  # the observed signs are one sample
