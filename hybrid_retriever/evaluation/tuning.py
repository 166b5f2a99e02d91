"""Tunes ranking settings to labelled queries by grid search, and cross-validates the gain."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.errors import InputError, needs_extra
from hybrid_retriever.evaluation.labels import Embeddings, LabelledQueries, Qrels, Queries, Rankings
from hybrid_retriever.evaluation.metrics import (
    ROUNDING,
    TITLES,
    Comparison,
    Metric,
    choose_metric,
    compare,
    padded,
)
from hybrid_retriever.evaluation.report import LabelledReport, Table, format_gain
from hybrid_retriever.fusion import ranks_of, share
from hybrid_retriever.reader import Reader
from hybrid_retriever.settings import RankingOptions

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

K1 = (0.4, 0.8, 1.2, 2.0, 4.0)
B = (0.1, 0.3, 0.5, 0.75, 1.0)
# No weight is zero: labels rarely cover every kind of query that a field or a leg is there for.
TITLE_WEIGHTS = (0.25, 1.0, 2.0, 4.0, 8.0)
DENSE_WEIGHTS = (0.02, 0.25, 0.5, 0.7, 1.0, 1.5, 2.0, 4.0, 50.0)  # beside a sparse weight of 1
RRF_KS = (1.0, 4.0, 10.0, 25.0, 60.0)
NARROWEST_SCALE = 0.05  # of the plot's colours; a flat surface must look flat

FOLDS = 5
FEWEST_QUERIES = 30
# Stricter than the usual 0.05. Folds share most of their training queries, so their gains are
# not independent, and on random labels the paired test passes twice as often as it should.
SIGNIFICANT = 0.01


class Parameters(NamedTuple):
    """The part of a `Ranking` that is tuned, in a form that can be a key."""

    k1: float
    b: float
    title_weight: float
    weights: tuple[tuple[str, float], ...]
    rrf_k: float

    def options(self) -> RankingOptions:
        return cast(RankingOptions, {**self._asdict(), "weights": dict(self.weights)})


class LegRankings:
    """The two legs' lists for every query, to be fused in many ways without searching again."""

    def __init__(self, sparse: Rankings, dense: Rankings) -> None:
        self._found, sparse_ranks, dense_ranks = [], [], []
        for by_words, by_meaning in zip(map(ranks_of, sparse), map(ranks_of, dense), strict=True):
            found = sorted(by_words) + sorted(by_meaning.keys() - by_words)  # as search breaks ties
            sparse_ranks.append([by_words.get(each, np.inf) for each in found])
            dense_ranks.append([by_meaning.get(each, np.inf) for each in found])
            self._found.append(found)
        self._ranks = padded(sparse_ranks, np.inf), padded(dense_ranks, np.inf)

    def best(self, k: int, dense_weight: float, rrf_k: float) -> Rankings:
        sparse, dense = self._ranks
        fused = share(sparse, rrf_k, 1) + share(dense, rrf_k, dense_weight)
        orders = (-fused).argsort(axis=1, kind="stable")[:, :k].tolist()
        return [
            [found[at] for at in order[: len(found)]]
            for found, order in zip(self._found, orders, strict=True)
        ]


class GridSearch:
    """Each trial scores every query, and is cached, so that the folds share it."""

    def __init__(self, labelled: LabelledQueries, metric: Metric, filter: Mapping[str, Any] | None):
        ranking = labelled.retriever.ranking
        weights = tuple(ranking.weights.items())
        self.current = Parameters(
            ranking.k1, ranking.b, ranking.title_weight, weights, ranking.rrf_k
        )
        self.k1s, self.bs = sorted({*K1, ranking.k1}), sorted({*B, ranking.b})
        self.mode = "sparse" if labelled.vectors is None else "hybrid"
        self._labelled, self._metric, self._filter = labelled, metric, filter
        self._k = labelled.scorer.k
        self._depth = max(ranking.depth, self._k)
        self.scores, self.fusions = cache(self._search), cache(self._fuse)
        self._dense = cache(lambda: self.run(self.current, "dense", self._depth))

    def grid(self) -> list[Parameters]:
        return [self.current._replace(k1=k1, b=b) for k1, b in product(self.k1s, self.bs)]

    def best(self, training: Array) -> Parameters:
        """For the queries in a mask: the best BM25 by its own leg's score, then the best fusion."""

        def pick(
            settings: Iterable[Parameters], scores: Callable[[Parameters], Array]
        ) -> Parameters:
            totals = {each: np.nansum(scores(each)[training]) for each in settings}
            least = max(totals.values()) - ROUNDING
            return min((each for each in totals if totals[each] >= least), key=self._distance)

        def by_keywords(setting: Parameters) -> Array:
            return self.scores(setting, "sparse")

        k1_and_b = pick(self.grid(), by_keywords)
        titles = (*TITLE_WEIGHTS, k1_and_b.title_weight)
        keywords = pick((k1_and_b._replace(title_weight=weight) for weight in titles), by_keywords)
        if self.mode == "sparse" or self._labelled.is_model_labelled:
            return keywords
        fusions = self.fusions(keywords)
        fixed = pick(fusions, fusions.__getitem__)
        # Only a real search has automatic weights, and the list of documents.
        finalists = (fixed, keywords, keywords._replace(rrf_k=fixed.rrf_k))
        return pick(finalists, lambda setting: self.scores(setting, "hybrid"))

    def run(self, setting: Parameters, mode: str, k: int, rows: Array | None = None) -> Rankings:
        # Sparse mode stands for a hybrid search's keyword leg, which corrects typos.
        options = {"mode": mode, "typos": True, "filter": self._filter, **setting.options()}
        return self._labelled.rankings(self._metric, k, rows, **options)

    def _search(self, setting: Parameters, mode: str) -> Array:
        return self._labelled.score(self._metric, self.run(setting, mode, self._k))

    def _fuse(self, keywords: Parameters) -> dict[Parameters, Array]:
        fusions = LegRankings(self.run(keywords, "sparse", self._depth), self._dense())
        scores = {}
        for weight, rrf_k in product(DENSE_WEIGHTS, sorted({*RRF_KS, keywords.rrf_k})):
            weights = dict(keywords.weights) | {"sparse": 1.0, "dense": weight}
            setting = keywords._replace(weights=tuple(weights.items()), rrf_k=rrf_k)
            rankings = fusions.best(self._k, weight, rrf_k)
            scores[setting] = self._labelled.score(self._metric, rankings)
        return scores

    def _distance(self, setting: Parameters) -> tuple[int, float]:
        """From the current settings. Among settings that score the same, the nearest wins."""
        pairs: Any = zip(setting, self.current, strict=True)
        changes = [(new, old) for new, old in pairs if new != old]
        steps = [(new, old) for new, old in changes if isinstance(new, float)]
        steps += [(weight, 1.0) for _, weight in setting.weights]
        return len(changes), sum(abs(new - old) / (new + old) for new, old in steps)


class Surface(NamedTuple):
    k1: list[float]
    b: list[float]
    scores: Array  # a row for each k1, and a column for each b


def new_figure() -> "Figure":
    with needs_extra("plot"):
        from matplotlib import pyplot
    figure = pyplot.figure(figsize=(6, 4), layout="constrained")
    pyplot.close(figure)  # or a notebook would show it twice: as open, and as the cell's value
    return figure


@dataclass(repr=False)
class Tuning(LabelledReport):
    """What `tune` found. It prints as a table."""

    measure: str  # such as "nDCG@10"
    queries: int  # those with a relevant document in the index
    current: RankingOptions  # the defaults, unless the index has other settings
    best: RankingOptions  # on all the queries, which may be by chance
    before: float  # the mean with the current settings
    held_out: Comparison  # each query, under settings that were chosen without it
    surface: Surface
    _retriever: Any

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
        axes = axes or new_figure().add_subplot()
        k1s, bs, scores = self.surface
        top = scores.max()
        bottom = min(scores.min(), top - NARROWEST_SCALE)
        axes.imshow(scores, "Blues", vmin=bottom, vmax=top, origin="lower", aspect="auto")
        for (row, column), score in np.ndenumerate(scores):
            is_current = (k1s[row], bs[column]) == (self.current["k1"], self.current["b"])
            label = f"{score:.3f}" + ("\ncurrent" if is_current else "")
            colour = "white" if score > 0.6 * top + 0.4 * bottom else "black"
            weight = "bold" if score == top else "normal"
            axes.text(column, row, label, color=colour, weight=weight, ha="center", va="center")
        axes.set_xticks(range(len(bs)), [f"{b:g}" for b in bs])
        axes.set_yticks(range(len(k1s)), [f"{k1:g}" for k1 in k1s])
        axes.set_xlabel("b (length normalisation)")
        axes.set_ylabel("k1 (term saturation)")
        axes.set_title(f"{self.measure} of the keyword leg, on all queries")
        return axes.figure.figure  # the whole figure, even if the axes are in a part of it

    def to_dict(self) -> dict[str, Any]:
        """What the table and the plot show, ready for JSON."""
        fields = self._json("improved", "settings", "verdict")
        fields["surface"]["scores"] = self.surface.scores.tolist()
        return fields

    def _blocks(self) -> list[str | Table]:
        gain, _, *counts = self.held_out
        means = [f"{self.before:.4f}", f"{self.before + gain:.4f}"]
        header = [f"held-out queries: {self.queries:,}", "current", "tuned", "gain", "p"]
        pairs = zip(self.current, self.current.values(), self.best.values(), strict=True)
        settings = [[name, *map(_format_setting, values)] for name, *values in pairs]
        test = [self.measure, *means, *format_gain(self.held_out), *counts]
        return [
            Table(["setting", "current", "best"], settings),
            Table([*header, "wins", "losses", "ties"], [test]),
            *self._caveats(),
            self.verdict,
        ]


def tune(
    retriever: Reader,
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
    labelled = LabelledQueries(retriever, queries, qrels, k)
    metric = choose_metric(metric, labelled.is_answered)
    if metric == "answer_in_context":
        raise InputError(
            "tune cannot use a metric of contexts; use answer_recall, with k set to the number of "
            "passages that your contexts hold"
        )
    labelled.embed(embeddings, filter)
    tuner = GridSearch(labelled, metric, filter)
    advance = progress or (lambda share: None)

    grid, means = tuner.grid(), []
    for setting in grid:
        means.append(np.nanmean(tuner.scores(setting, "sparse")))
        advance(0.5 / len(grid))

    folds = np.random.default_rng(0).permutation(len(labelled.queries)) % FOLDS
    rankings: dict[int, list[Any]] = {}
    for fold in range(FOLDS):
        rows = np.flatnonzero(folds == fold)
        found = tuner.run(tuner.best(folds != fold), tuner.mode, k, rows)
        rankings.update(zip(rows.tolist(), found, strict=True))
        advance(0.5 / FOLDS)
    tuned = labelled.score(metric, [rankings[row] for row in sorted(rankings)])

    before, absent = tuner.scores(tuner.current, tuner.mode), set(labelled.caveats["missing"])
    is_findable = [not absent.issuperset(grades) for grades in labelled.scorer.grades]
    return Tuning(
        measure=TITLES[metric].format(k=k),
        queries=int(np.sum(~np.isnan(before) & is_findable)),
        current=tuner.current.options(),
        best=tuner.best(np.ones(len(folds), bool)).options(),
        before=float(np.nanmean(before)),
        held_out=compare(tuned, before),
        surface=Surface(tuner.k1s, tuner.bs, np.reshape(means, (len(tuner.k1s), -1))),
        _retriever=retriever,
        **labelled.caveats,
    )


def _format_setting(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{leg} {weight:g}" for leg, weight in value.items()) or "automatic"
    return f"{value:g}"
