"""What `evaluate` returns."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hybrid_retriever import limits
from hybrid_retriever.documents import Array
from hybrid_retriever.errors import InputError
from hybrid_retriever.evaluation.label_files import write_trec
from hybrid_retriever.evaluation.metrics import TITLES, Judge, Metric, check_metric
from hybrid_retriever.evaluation.printing import Report, Table, p_text
from hybrid_retriever.evaluation.rows import PathLike
from hybrid_retriever.evaluation.significance import ROUNDING, Comparison, compare

QUERY_WIDTH = 48


class Loss(NamedTuple):
    """A query that scored below the best mode for it, or else found nothing relevant."""

    id: str
    query: str
    scores: dict[str, float]  # by mode


@dataclass(repr=False)
class Evaluation(Report):
    """The rankings of each mode, and their scores. It prints as a table."""

    k: int
    queries: dict[str, str]
    qrels: dict[str, dict[str, int]]
    runs: dict[str, dict[str, list[str]]]  # mode, then query id, to document ids, best first
    missing: list[str]  # relevant documents that the index lacks
    unlabelled: int  # queries left out

    @cached_property
    def scores(self) -> dict[str, dict[Metric, Array]]:
        """By mode and metric, an array in the order of `queries`."""
        judge = Judge(list(self.qrels.values()), self.k)
        return {mode: judge.score(run.values()) for mode, run in self.runs.items()}

    @property
    def means(self) -> dict[str, dict[Metric, float]]:
        """By mode and metric, as in `means["hybrid"]["ndcg"]`."""
        return {
            mode: {metric: float(values.mean()) for metric, values in scores.items()}
            for mode, scores in self.scores.items()
        }

    @property
    def mode(self) -> str:
        """The mode that is compared with others: hybrid, or else the only one."""
        return list(self.runs)[-1]

    def compare(self, baseline: "str | Evaluation", metric: Metric = "ndcg") -> Comparison:
        """A paired test against one leg, or against another evaluation of the same labels."""
        scores = self.scores[self.mode][check_metric(metric)]
        if not isinstance(baseline, Evaluation):
            if baseline not in self.runs:
                raise InputError(f"the modes here are {', '.join(self.runs)}, not {baseline!r}")
            return compare(scores, self.scores[baseline][metric])
        if (baseline.k, baseline.qrels) != (self.k, self.qrels):
            raise InputError("a paired test needs the same queries, labels and k on both sides")
        theirs = dict(zip(baseline.queries, baseline.scores[baseline.mode][metric], strict=True))
        return compare(scores, np.array([theirs[id] for id in self.queries]))

    def losses(self, count: int = 5, metric: Metric = "ndcg") -> list[Loss]:
        """The queries where hybrid fell furthest below its better leg, then those at zero."""
        scores = {mode: each[check_metric(metric)] for mode, each in self.scores.items()}
        lost = np.max(list(scores.values()), axis=0) - scores[self.mode]
        rows = np.flatnonzero((lost > ROUNDING) | (scores[self.mode] == 0))
        worst = rows[(-lost[rows]).argsort(kind="stable")][: limits.whole_number("count", count)]
        ids = list(self.queries)
        return [
            Loss(
                ids[row],
                self.queries[ids[row]],
                {mode: float(each[row]) for mode, each in scores.items()},
            )
            for row in worst
        ]

    def write_runs(self, folder: PathLike) -> list[Path]:
        """Write MODE.run for each mode, and qrels.txt, in the formats that trec_eval reads."""
        return write_trec(folder, self.runs, self.qrels)

    def to_dict(self) -> dict[str, Any]:
        """What the table shows, ready for JSON."""
        return {
            "k": self.k,
            "queries": len(self.queries),
            "unlabelled": self.unlabelled,
            "missing": self.missing,
            "means": self.means,
            "hybrid_against": {leg: each._asdict() for leg, each in self._against_legs().items()},
            "losses": [loss._asdict() for loss in self.losses()],
        }

    def _against_legs(self) -> dict[str, Comparison]:
        return {leg: self.compare(leg) for leg in self.runs if leg != self.mode}

    def _blocks(self) -> list[str | Table]:
        ndcg = f"nDCG@{self.k}"
        blocks: list[str | Table] = [
            Table(
                [f"queries: {len(self.queries):,}", *(f"{t}@{self.k}" for t in TITLES.values())],
                [[mode, *_fixed(means)] for mode, means in self.means.items()],
            )
        ]
        if tests := self._against_legs():
            header = ["hybrid against", ndcg, "p", "wins", "losses", "ties"]
            rows = [[leg, f"{t.gain:+.4f}", p_text(t.p_value), *t[2:]] for leg, t in tests.items()]
            blocks.append(Table(header, rows))
        if losses := self.losses():
            rows = [[_named(loss), *_fixed(loss.scores)] for loss in losses]
            blocks.append(Table([f"queries that lost most {ndcg}", *self.runs], rows))
        if self.unlabelled:
            blocks.append(f"Queries left out for lack of labels: {self.unlabelled:,}.")
        return [*blocks, *missing_note(self.missing)]


def missing_note(missing: list[str]) -> list[str]:
    note = "Relevant documents that the index lacks, counted as not found: {:,}, such as {!r}."
    return [note.format(len(missing), missing[0])] if missing else []


def _fixed(scores: dict[Any, float]) -> list[str]:
    return [f"{score:.4f}" for score in scores.values()]


def _named(loss: Loss) -> str:
    name = loss.query if loss.id == loss.query else f"{loss.id}: {loss.query}"
    return name if len(name) <= QUERY_WIDTH else name[: QUERY_WIDTH - 3] + "..."
