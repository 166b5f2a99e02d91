"""Runs labelled queries in each mode of search, and reports their scores."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np

from hybrid_retriever import limits
from hybrid_retriever.documents import Array
from hybrid_retriever.errors import InputError
from hybrid_retriever.evaluation.label_files import PathLike, write_trec
from hybrid_retriever.evaluation.labels import Embeddings, LabelledQueries, Qrels, Queries
from hybrid_retriever.evaluation.metrics import (
    ROUNDING,
    TITLES,
    Comparison,
    Metric,
    RankingScorer,
    choose_metric,
    compare,
    is_answer_metric,
)
from hybrid_retriever.evaluation.report import LabelledReport, Table, format_gain
from hybrid_retriever.plain import plain
from hybrid_retriever.reader import Reader
from hybrid_retriever.search.request import SearchOptions

QUERY_WIDTH = 48


class QueryLoss(NamedTuple):
    """A query that scored below the best mode for it, or else found nothing relevant."""

    id: str
    query: str
    scores: dict[str, float]  # by mode


@dataclass(repr=False)
class Evaluation(LabelledReport):
    """The rankings of each mode, and their scores. It prints as a table."""

    k: int
    queries: dict[str, str]
    qrels: dict[str, dict[str, int]]
    runs: dict[str, dict[str, list[str]]]  # mode, then query id, to document ids, best first
    unlabelled: int  # queries left out
    max_tokens: int = 0  # of the contexts
    answer_scores: dict[str, dict[Metric, Array]] = field(default_factory=dict)  # by mode

    @cached_property
    def scores(self) -> dict[str, dict[Metric, Array]]:
        """By mode and metric, an array in the order of `queries`. With no answer to find: NaN."""
        scorer = RankingScorer(list(self.qrels.values()), self.k)
        return {
            mode: scorer.score(run.values()) | self.answer_scores.get(mode, {})
            for mode, run in self.runs.items()
        }

    @property
    def means(self) -> dict[str, dict[Metric, float]]:
        """By mode and metric, as in `means["hybrid"]["ndcg"]`."""
        return {
            mode: {metric: float(np.nanmean(values)) for metric, values in scores.items()}
            for mode, scores in self.scores.items()
        }

    @property
    def mode(self) -> str:
        """The mode that is compared with others: hybrid, or else the only one."""
        return list(self.runs)[-1]

    def compare(self, baseline: "str | Evaluation", metric: Metric | None = None) -> Comparison:
        """A paired test against one leg, or against another evaluation of the same labels."""
        metric = choose_metric(metric, self._is_answered, same_passages=isinstance(baseline, str))
        scores = self.scores[self.mode][metric]
        if not isinstance(baseline, Evaluation):
            if baseline not in self.runs:
                raise InputError(f"the modes here are {', '.join(self.runs)}, not {baseline!r}")
            return compare(scores, self.scores[baseline][metric])
        is_scored = metric in baseline.scores[baseline.mode]
        if (baseline.k, baseline.qrels) != (self.k, self.qrels) or not is_scored:
            raise InputError("a paired test needs the same queries, labels and k on both sides")
        theirs = dict(zip(baseline.queries, baseline.scores[baseline.mode][metric], strict=True))
        return compare(scores, np.array([theirs[id] for id in self.queries]))

    def losses(self, count: int = 5, metric: Metric | None = None) -> list[QueryLoss]:
        """The queries where hybrid fell furthest below its better leg, then those at zero."""
        metric = choose_metric(metric, self._is_answered)
        scores = {mode: each[metric] for mode, each in self.scores.items()}
        lost = np.max(list(scores.values()), axis=0) - scores[self.mode]
        rows = np.flatnonzero((lost > ROUNDING) | (scores[self.mode] == 0))
        worst = rows[(-lost[rows]).argsort(kind="stable")][: limits.whole_number("count", count)]
        ids = list(self.queries)
        return [
            QueryLoss(ids[row], self.queries[ids[row]], {m: float(scores[m][row]) for m in scores})
            for row in worst
        ]

    def write_runs(self, folder: PathLike) -> list[Path]:
        """Write MODE.run for each mode, and qrels.txt, in the formats that trec_eval reads."""
        return write_trec(folder, self.runs, self.qrels)

    def to_dict(self) -> dict[str, Any]:
        """What the table shows, ready for JSON."""
        names = "k", "unlabelled", "missing", "misquotes", "model_labelled", "max_tokens", "means"
        return {name: plain(getattr(self, name)) for name in names} | {
            "queries": len(self.queries),
            "answered": int(self._is_answered.sum()),
            "metric": choose_metric(None, self._is_answered),
            "hybrid_against": plain(self._against_legs()),
            "losses": plain(self.losses()),
        }

    @property
    def _is_answered(self) -> Array:
        scores = self.scores[self.mode].get("answer_recall")
        return np.zeros(len(self.queries), bool) if scores is None else ~np.isnan(scores)

    def _title(self, metric: Metric) -> str:
        return TITLES[metric].format(k=self.k, max_tokens=self.max_tokens)

    def _table(self, corner: str, of_answers: bool = False) -> Table:
        metrics = [metric for metric in TITLES if is_answer_metric(metric) == of_answers]
        rows = [[mode, *(f"{means[m]:.4f}" for m in metrics)] for mode, means in self.means.items()]
        return Table([corner, *map(self._title, metrics)], rows)

    def _against_legs(self) -> dict[str, Comparison]:
        return {leg: self.compare(leg) for leg in self.runs if leg != self.mode}

    def _blocks(self) -> list[str | Table]:
        measure = self._title(choose_metric(None, self._is_answered))
        blocks: list[str | Table] = [self._table(f"queries: {len(self.queries):,}")]
        if answered := self._is_answered.sum():
            blocks.append(self._table(f"with an answer: {answered:,}", of_answers=True))
        if tests := self._against_legs():
            header = ["hybrid against", measure, "p", "wins", "losses", "ties"]
            rows = [[leg, *format_gain(test), *test[2:]] for leg, test in tests.items()]
            blocks.append(Table(header, rows))
        if losses := self.losses():
            header = [f"queries that lost most {measure}", *self.runs]
            blocks.append(Table(header, list(map(_loss_row, losses))))
        if self.unlabelled:
            blocks.append(f"Queries left out for lack of labels: {self.unlabelled:,}.")
        return [*blocks, *self._caveats()]


def _loss_row(loss: QueryLoss) -> list[str]:
    name = loss.query if loss.id == loss.query else f"{loss.id}: {loss.query}"
    name = name if len(name) <= QUERY_WIDTH else name[: QUERY_WIDTH - 3] + "..."
    return [name, *(f"{score:.4f}" for score in loss.scores.values())]


def evaluate(
    retriever: Reader,
    queries: Queries,
    qrels: Qrels,
    k: int = 10,
    *,
    max_tokens: int = 2000,
    count_tokens: Callable[[str], int] | None = None,
    neighbours: int = 0,
    parent: bool = False,
    embeddings: Embeddings | None = None,
    progress: Callable[[float], object] | None = None,
    **options: Unpack[SearchOptions],
) -> Evaluation:
    """Score the best `k` documents of sparse, dense and hybrid search, as trec_eval would.

    `queries` maps ids to texts, and `qrels` maps those ids to the relevant documents: one id,
    several, or ids with grades. Two lists in the same order work too. Queries without labels are
    left out. `options` go to every search, and `mode` scores that mode alone. `embeddings` are
    ready vectors for the queries. `progress` is called with each share of the work that is done.

    With a `Quote` in place of a grade, it also scores how much of that text is in the best `k`
    passages, and in the `context` that `max_tokens` and the three arguments after it describe.
    """
    if options.pop("unit", "document") != "document":
        raise InputError("labels name documents, so evaluate ranks documents; leave out unit=")
    labelled = LabelledQueries(retriever, queries, qrels, k)
    asked = options.pop("mode", None)
    if asked != "sparse" or embeddings is not None:
        labelled.embed(embeddings, options.get("filter"), options.get("typos") is not False)
    available = ["sparse"] if labelled.vectors is None else ["sparse", "dense", "hybrid"]
    modes = [asked] if asked else available

    given = labelled.scorer.k, labelled.queries, labelled.qrels
    result = Evaluation(*given, {}, labelled.unlabelled, max_tokens, **labelled.caveats)
    budget = {"max_tokens": max_tokens, "count_tokens": count_tokens}
    packing = budget | {"neighbours": neighbours, "parent": parent} | options
    for mode in modes:
        documents = labelled.rankings("ndcg", k, mode=mode, **options)
        result.runs[mode] = dict(zip(labelled.queries, documents, strict=True))
        if labelled.is_answered.any():
            passages = labelled.rankings("answer_recall", k, mode=mode, **options)
            scores = result.answer_scores[mode] = labelled.answer_scorer.score(passages)
            scores["answer_in_context"] = labelled.answer_in_context(mode=mode, **packing)
        if progress:
            progress(1 / len(modes))
    return result
