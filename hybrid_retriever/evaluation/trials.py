"""The search for better settings. Each trial scores every query, so that folds can share it."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from itertools import product
from typing import Any, NamedTuple, Self, cast

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.evaluation.labels import Labelled, Rankings
from hybrid_retriever.evaluation.metrics import Metric, padded
from hybrid_retriever.evaluation.significance import ROUNDING
from hybrid_retriever.fusion import ranks_of, share
from hybrid_retriever.settings import Ranking, RankingOptions

K1 = (0.4, 0.8, 1.2, 2.0, 4.0)
B = (0.1, 0.3, 0.5, 0.75, 1.0)
# No weight is zero: labels rarely cover every kind of query that a field or a leg is there for.
TITLE_WEIGHTS = (0.25, 1.0, 2.0, 4.0, 8.0)
DENSE_WEIGHTS = (0.02, 0.25, 0.5, 0.7, 1.0, 1.5, 2.0, 4.0, 50.0)  # beside a sparse weight of 1
RRF_KS = (1.0, 4.0, 10.0, 25.0, 60.0)


class Setting(NamedTuple):
    """The part of a `Ranking` that is tuned, in a form that can be a key."""

    k1: float
    b: float
    title_weight: float
    weights: tuple[tuple[str, float], ...]
    rrf_k: float

    @classmethod
    def of(cls, ranking: Ranking) -> Self:
        weights = tuple(ranking.weights.items())
        return cls(ranking.k1, ranking.b, ranking.title_weight, weights, ranking.rrf_k)

    def options(self) -> RankingOptions:
        return cast(RankingOptions, {**self._asdict(), "weights": dict(self.weights)})


class Fusions:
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


class Trials:
    def __init__(self, labelled: Labelled, metric: Metric, filter: Mapping[str, Any] | None):
        ranking = labelled.retriever.ranking
        self.current = Setting.of(ranking)
        self.k1s, self.bs = sorted({*K1, ranking.k1}), sorted({*B, ranking.b})
        self.mode = "sparse" if labelled.vectors is None else "hybrid"
        self._labelled, self._metric, self._filter = labelled, metric, filter
        self._k = labelled.judge.k
        self._depth = max(ranking.depth, self._k)
        self.scores, self.fusions = cache(self._search), cache(self._fuse)
        self._dense = cache(lambda: self.run(self.current, "dense", self._depth))

    def grid(self) -> list[Setting]:
        return [self.current._replace(k1=k1, b=b) for k1, b in product(self.k1s, self.bs)]

    def best(self, training: Array) -> Setting:
        """The best setting for the queries in a mask: BM25's by its own leg, then fusion's."""

        def pick(settings: Iterable[Setting], scores: Callable[[Setting], Array]) -> Setting:
            totals = {each: np.nansum(scores(each)[training]) for each in settings}
            least = max(totals.values()) - ROUNDING
            return min((each for each in totals if totals[each] >= least), key=self._distance)

        def by_keywords(setting: Setting) -> Array:
            return self.scores(setting, "sparse")

        curve = pick(self.grid(), by_keywords)
        titles = (*TITLE_WEIGHTS, curve.title_weight)
        keywords = pick((curve._replace(title_weight=weight) for weight in titles), by_keywords)
        if self.mode == "sparse" or self._labelled.favours_keywords:
            return keywords
        fusions = self.fusions(keywords)
        fixed = pick(fusions, fusions.__getitem__)
        # Automatic weights vary with the query, so only a real search can score them.
        kept = (keywords, keywords._replace(rrf_k=fixed.rrf_k))
        finalists = {fixed: fusions[fixed]} | {each: self.scores(each, "hybrid") for each in kept}
        return pick(finalists, finalists.__getitem__)

    def run(self, setting: Setting, mode: str, k: int, rows: Array | None = None) -> Rankings:
        options = {"mode": mode, "filter": self._filter, **setting.options()}
        return self._labelled.rankings(self._metric, k, rows, **options)

    def _search(self, setting: Setting, mode: str) -> Array:
        return self._labelled.score(self._metric, self.run(setting, mode, self._k))

    def _fuse(self, keywords: Setting) -> dict[Setting, Array]:
        fusions = Fusions(self.run(keywords, "sparse", self._depth), self._dense())
        scores = {}
        for weight, rrf_k in product(DENSE_WEIGHTS, sorted({*RRF_KS, keywords.rrf_k})):
            setting = keywords._replace(weights=(("sparse", 1.0), ("dense", weight)), rrf_k=rrf_k)
            scores[setting] = self._labelled.score(
                self._metric, fusions.best(self._k, weight, rrf_k)
            )
        return scores

    def _distance(self, setting: Setting) -> tuple[int, float]:
        """Among equals the smallest change wins, so what makes no difference stays as it is."""
        pairs: Any = zip(setting, self.current, strict=True)
        changes = [(new, old) for new, old in pairs if new != old]
        steps = [(new, old) for new, old in changes if isinstance(new, float)]
        steps += [(weight, 1.0) for _, weight in setting.weights]
        return len(changes), sum(abs(new - old) / (new + old) for new, old in steps)
