"""Scores rankings as trec_eval does, scores the answering text, and tests a gain's significance."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np

from hybrid_retriever import limits
from hybrid_retriever.documents import Array, Document
from hybrid_retriever.errors import InputError
from hybrid_retriever.text.boundaries import Span
from hybrid_retriever.text.quotes import QuoteFinder, first_ranks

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

PERMUTATIONS = 16_384  # if there are no more ways to swap than this, each is tried
BLOCK = 256  # permutations at a time
ROUNDING = 1e-9  # scores closer than this are equal


def check_metric(name: str) -> Metric:
    if name not in TITLES:
        raise InputError(f"metric must be one of {', '.join(TITLES)}, not {name!r}")
    return name


def is_answer_metric(metric: Metric) -> bool:
    return metric.startswith("answer_")


def choose_metric(name: str | None, is_answered: Array, *, same_passages: bool = True) -> Metric:
    """The default is nDCG or, if most labels quote the answer, a metric of answers.

    Longer passages hold more at each rank, so two indexes are compared at the same token budget.
    """
    if name is None:
        of_answers: Metric = "answer_mrr" if same_passages else "answer_in_context"
        return of_answers if is_answered.mean() > 0.5 else "ndcg"
    if is_answer_metric(metric := check_metric(name)) and not is_answered.any():
        raise InputError(f"{metric} needs labels with an answer that is in its document")
    return metric


class RankingScorer:
    """Scores one ranking for each query, given grades by document id. Above 0 is relevant."""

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
    """Fisher's paired randomisation test: how often random swaps give as large a gap."""
    count, total = len(differences), differences.sum()

    def as_large(swaps: Array) -> int:
        gaps = total - 2 * (swaps * differences).sum(axis=1)
        return int(np.count_nonzero(np.abs(gaps) >= abs(total) - ROUNDING))

    if (ways := 1 << count) <= PERMUTATIONS:
        return as_large(np.arange(ways)[:, None] >> np.arange(count) & 1) / ways
    random = np.random.default_rng(0)
    shapes = [(BLOCK, count)] * (PERMUTATIONS // BLOCK)
    found = sum(as_large(random.integers(2, size=shape, dtype=bool)) for shape in shapes)
    return (found + 1) / (PERMUTATIONS + 1)  # the observed signs are one permutation


@dataclass(frozen=True)
class Quote:
    """The words of a relevant document that answer a query: their text, their offsets, or both.

    With neither, it labels the document alone.
    """

    text: str = ""
    _: KW_ONLY
    start: int | None = None
    end: int | None = None
    grade: int = 1  # the document's
    model_labelled: bool = False

    def __post_init__(self) -> None:
        most = limits.DOCUMENT_CHARACTERS
        limits.text("an answer's text", self.text, most)
        limits.whole_number("an answer's grade", self.grade, most=most)
        if (self.start is None) != (self.end is None):
            raise InputError("an answer needs both start and end, or neither")
        if self.start is not None:
            start = limits.whole_number("an answer's start", self.start, 0, most)
            limits.whole_number("an answer's end", self.end, start + 1, most)

    @property
    def span(self) -> Span | None:
        return None if self.start is None or self.end is None else (self.start, self.end)


class PassageSpan(NamedTuple):
    """Where a hit or a source lies. They sort as search breaks ties."""

    id: str
    start: int
    end: int


class Misquote(NamedTuple):
    """An answer that is not in its document."""

    query: str  # its id
    document: str
    answer: str  # its text, or its offsets


class AnswerScorer:
    """Scores hits by offsets, so the same words in another document earn nothing.

    A query that has no answer to find scores NaN.
    """

    def __init__(
        self, labels: Mapping[str, Mapping[str, Any]], get: Callable[[str], Document | None]
    ) -> None:
        """`labels` has a list of quotes, or a bare grade, by query id and document id."""
        by_document: dict[str, list[tuple[int, str, Quote]]] = defaultdict(list)
        for row, (query, documents) in enumerate(labels.items()):
            for id, given in documents.items():
                for answer in quotes_of(given):
                    if answer.text.strip() or answer.span:
                        by_document[id].append((row, query, answer))

        self.misquotes: list[Misquote] = []
        self._wanted: list[list[tuple[str, list[Array]]]] = [[] for _ in labels]
        for id, quotes in by_document.items():
            document = get(id)
            finder = QuoteFinder(document.text) if document else None
            for row, query, answer in quotes:
                if finder is None:  # no hit has this id, so it counts as not found
                    self._wanted[row].append((id, [np.arange(_size(answer))]))
                elif places := finder.places(answer.text, answer.span):
                    self._wanted[row].append((id, places))
                else:
                    shown = answer.text or f"{answer.start}:{answer.end}"
                    self.misquotes.append(Misquote(query, id, shown))
        self.is_answered = np.array([bool(wanted) for wanted in self._wanted])

    def score(self, rankings: Iterable[Sequence[PassageSpan]]) -> dict[Metric, Array]:
        """Each character of an answer has the rank of the first hit that holds it."""
        shares, reciprocals = np.full((2, len(self._wanted)), np.nan)
        for row, (wanted, found) in enumerate(zip(self._wanted, rankings, strict=True)):
            if wanted:
                ranks = np.concatenate([_best_ranks(*answer, found) for answer in wanted])
                shares[row], reciprocals[row] = np.isfinite(ranks).mean(), (1 / ranks).mean()
        return {"answer_recall": shares, "answer_mrr": reciprocals}


def quotes_of(label: int | Sequence[Quote]) -> Sequence[Quote]:
    return () if isinstance(label, int) else label


def _best_ranks(id: str, places: list[Array], found: Sequence[PassageSpan]) -> Array:
    """If the document repeats the answer, its best-ranked occurrence counts."""
    ranked = [(rank, (s.start, s.end)) for rank, s in enumerate(found, 1) if s.id == id]
    options = [first_ranks(place, ranked) for place in places]
    return max(options, key=lambda ranks: (np.isfinite(ranks).sum(), (1 / ranks).sum()))


def _size(answer: Quote) -> int:
    start, end = answer.span or (0, 0)
    return len("".join(answer.text.split())) or end - start
