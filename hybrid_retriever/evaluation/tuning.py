"""Tunes ranking settings to labelled queries, and says whether the gain is real."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid_retriever.errors import InputError
from hybrid_retriever.evaluation.labels import Caveats, Embeddings, Labelled, Qrels, Queries
from hybrid_retriever.evaluation.metrics import TITLES, Metric, choose_metric
from hybrid_retriever.evaluation.printing import Report, Table, p_text
from hybrid_retriever.evaluation.significance import Comparison, compare
from hybrid_retriever.evaluation.surface import Surface
from hybrid_retriever.evaluation.trials import Trials
from hybrid_retriever.scope import Searchable
from hybrid_retriever.settings import RankingOptions

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FOLDS = 5
FEWEST_QUERIES = 30
# Stricter than the usual 0.05. Folds share most of their training queries, so their gains are
# not independent, and on random labels the paired test passes twice as often as it should.
SIGNIFICANT = 0.01


@dataclass(repr=False)
class Tuning(Report):
    """What `tune` found. It prints as a table."""

    measure: str  # such as "nDCG@10"
    queries: int  # those with a relevant document in the index
    current: RankingOptions  # the defaults, unless the index has other settings
    best: RankingOptions  # on all the queries, which may be by chance
    before: float  # the mean with the current settings
    held_out: Comparison  # each query, under settings that were chosen without it
    surface: Surface
    _caveats: Caveats
    _retriever: Any

    @property
    def missing(self) -> Sequence[str]:
        """Relevant documents that the index lacks."""
        return self._caveats.missing

    @property
    def improved(self) -> bool:
        """Whether there are enough labels, and a significant gain on held-out queries."""
        is_real = self.held_out.gain > 0 and self.held_out.p_value < SIGNIFICANT
        return self.queries >= FEWEST_QUERIES and is_real and self.best != self.current

    @property
    def settings(self) -> RankingOptions:
        """The recommendation, as keyword arguments for `search` or `configure`."""
        return self.best if self.improved else self.current

    @property
    def verdict(self) -> str:
        if self.improved:
            return "Use the best settings: they gain significantly on held-out queries."
        reason = f"no gain on held-out queries is significant (p < {SIGNIFICANT})"
        if self.queries < FEWEST_QUERIES:
            reason = f"tuning needs {FEWEST_QUERIES} labelled queries, and has {self.queries}"
        return f"Keep the current settings: {reason}."

    def save(self) -> bool:
        """Store the best settings in the index if they are recommended. Returns whether it did."""
        if not hasattr(self._retriever, "configure"):
            raise InputError("a scope is read-only; pass these settings to its index's configure")
        if self.improved:
            self._retriever.configure(**self.best)
        return self.improved

    def plot(self, axes: "Axes | None" = None) -> "Figure":
        """The keyword leg's score over k1 and b, as a heat map."""
        return self.surface.plot(self.measure, (self.current["k1"], self.current["b"]), axes)

    def to_dict(self) -> dict[str, Any]:
        """What the table and the plot show, ready for JSON."""
        fields = {name: value for name, value in vars(self).items() if name[0] != "_"}
        return fields | {
            **self._caveats.to_dict(),
            "held_out": self.held_out._asdict(),
            "surface": {**self.surface._asdict(), "scores": self.surface.scores.tolist()},
            "improved": self.improved,
            "settings": self.settings,
            "verdict": self.verdict,
        }

    def _blocks(self) -> list[str | Table]:
        gain, p_value, *counts = self.held_out
        means = [f"{self.before:.4f}", f"{self.before + gain:.4f}", f"{gain:+.4f}"]
        header = [f"held-out queries: {self.queries:,}", "current", "tuned", "gain", "p"]
        rows = zip(self.current, self.current.values(), self.best.values(), strict=True)
        return [
            Table(
                ["setting", "current", "best"],
                [[name, _shown(current), _shown(best)] for name, current, best in rows],
            ),
            Table(
                [*header, "wins", "losses", "ties"],
                [[self.measure, *means, p_text(p_value), *counts]],
            ),
            *self._caveats.notes(),
            self.verdict,
        ]


def tune(
    retriever: Searchable,
    queries: Queries,
    qrels: Qrels,
    k: int = 10,
    *,
    metric: Metric | None = None,
    filter: Mapping[str, Any] | None = None,
    embeddings: Embeddings | None = None,
    progress: Callable[[float], object] | None = None,
) -> Tuning:
    """Search k1, b, the title's weight, the legs' weights and RRF's k. Nothing is changed.

    The arguments are those of `evaluate`. The gain is cross-validated: each fifth of the queries
    is searched with the settings that were best on the rest. `metric` is "answer_mrr" if most
    queries have a `Quote`, and else "ndcg". If most are model-labelled, fusion is left as it is.
    """
    labelled = Labelled(retriever, queries, qrels, k)
    metric = choose_metric(metric, labelled.answer_judge.is_answered)
    if metric == "answer_in_context":
        raise InputError("tune packs no contexts; use answer_recall, with a k that fills yours")
    labelled.embed(embeddings, filter=filter)
    trials = Trials(labelled, metric, filter)
    advance = progress or (lambda share: None)

    grid, means = trials.grid(), []
    for setting in grid:
        means.append(np.nanmean(trials.scores(setting, "sparse")))
        advance(0.5 / len(grid))

    folds = np.random.default_rng(0).permutation(len(labelled.queries)) % FOLDS
    rankings: dict[int, list[Any]] = {}
    for fold in range(FOLDS):
        rows = np.flatnonzero(folds == fold)
        found = trials.run(trials.best(folds != fold), trials.mode, k, rows)
        rankings.update(zip(rows.tolist(), found, strict=True))
        advance(0.5 / FOLDS)
    tuned = labelled.score(metric, [rankings[row] for row in sorted(rankings)])

    before, absent = trials.scores(trials.current, trials.mode), set(labelled.caveats.missing)
    is_findable = [not absent.issuperset(grades) for grades in labelled.judge.grades]
    return Tuning(
        measure=TITLES[metric].format(k=k),
        queries=int(np.sum(~np.isnan(before) & is_findable)),
        current=trials.current.options(),
        best=trials.best(np.ones(len(folds), bool)).options(),
        before=float(np.nanmean(before)),
        held_out=compare(tuned, before),
        surface=Surface(trials.k1s, trials.bs, np.reshape(means, (len(trials.k1s), -1))),
        _caveats=labelled.caveats,
        _retriever=retriever,
    )


def _shown(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{leg} {weight:g}" for leg, weight in value.items()) or "automatic"
    return f"{value:g}"
