"""Measures at a cut-off, as trec_eval defines them. A grade above zero is relevant."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.errors import InputError

Metric = Literal[
    "ndcg", "mrr", "recall", "precision", "map", "answer_recall", "answer_mrr", "answer_in_context"
]
TITLES: dict[Metric, str] = {
    "ndcg": "nDCG@{k}",
    "mrr": "MRR@{k}",
    "recall": "Recall@{k}",
    "precision": "P@{k}",
    "map": "MAP@{k}",
    "answer_recall": "answer in top {k}",
    "answer_mrr": "answer MRR@{k}",
    "answer_in_context": "answer in {max_tokens:,} tokens",
}

SAMPLES = 16_384  # if there are no more ways to swap than this, each is tried
BLOCK = 256
ROUNDING = 1e-9


def check_metric(name: str) -> Metric:
    for metric in TITLES:
        if metric == name:
            return metric
    raise InputError(f"metric must be one of {', '.join(TITLES)}, not {name!r}")


def is_of_answers(metric: Metric) -> bool:
    return metric.startswith("answer_")


def choose_metric(name: str | None, is_answered: Array, *, same_passages: bool = True) -> Metric:
    """By default, where most labels give the answer, finding its document is not enough.

    Longer passages hold more at each rank, so two indexes must be given the same tokens instead.
    """
    if name is None:
        of_answers: Metric = "answer_mrr" if same_passages else "answer_in_context"
        return of_answers if is_answered.mean() > 0.5 else "ndcg"
    if is_of_answers(metric := check_metric(name)) and not is_answered.any():
        raise InputError(f"{metric} needs labels with an answer that is in its document")
    return metric


class Judge:
    """Scores one ranking for each query, given each query's grades by document id."""

    def __init__(self, grades: Sequence[Mapping[str, int]], k: int) -> None:
        self.k = k
        self.grades = [{id: g for id, g in each.items() if g > 0} for each in grades]
        # A query with nothing relevant scores zero, whatever it is divided by.
        self._relevant = np.array([len(each) or 1 for each in self.grades])
        ideal = padded([sorted(each.values(), reverse=True)[:k] for each in self.grades])
        self._ideal = np.maximum(_dcg(ideal), 1)

    def score(self, rankings: Iterable[Iterable[str]]) -> dict[Metric, Array]:
        found_grades = [
            [grades.get(id, 0) for id in islice(ids, self.k)]
            for grades, ids in zip(self.grades, rankings, strict=True)
        ]
        gains = padded(found_grades)
        ranks, is_relevant = np.arange(1, gains.shape[1] + 1), gains > 0
        found = is_relevant.cumsum(axis=1)
        return {
            "ndcg": _dcg(gains) / self._ideal,
            "mrr": (is_relevant / ranks).max(axis=1),
            "recall": found[:, -1] / self._relevant,
            "precision": found[:, -1] / self.k,
            "map": (is_relevant * found / ranks).sum(axis=1) / self._relevant,
        }


def padded(rows: Sequence[Sequence[float]], fill: float = 0) -> Array:
    """Rows of any lengths as a matrix with at least one column."""
    matrix = np.full((len(rows), max([1, *map(len, rows)])), fill, np.float64)
    for target, row in zip(matrix, rows, strict=True):
        target[: len(row)] = row
    return matrix


def _dcg(gains: Array) -> Array:
    dcg: Array = (gains / np.log2(np.arange(gains.shape[1]) + 2)).sum(axis=1)
    return dcg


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
