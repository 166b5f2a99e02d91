"""The search for better settings. Each trial scores every query, so that folds can share it."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from itertools import product
from typing import Any, NamedTuple, Self, cast

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.evaluation.labels import Labelled
from hybrid_retriever.evaluation.metrics import Judge, Metric, padded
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

    def __init__(self, sparse: list[list[str]], dense: list[list[str]], judge: Judge) -> None:
        sparse_ranks, dense_ranks, gains = [], [], []
        for by_words, by_meaning, grades in zip(
            map(ranks_of, sparse), map(ranks_of, dense), judge.grades, strict=True
        ):
            ids = sorted(by_words) + sorted(by_meaning.keys() - by_words)  # as search breaks ties
            sparse_ranks.append([by_words.get(id, np.inf) for id in ids])
            dense_ranks.append([by_meaning.get(id, np.inf) for id in ids])
            gains.append([grades.get(id, 0) for id in ids])
        self._ranks = padded(sparse_ranks, np.inf), padded(dense_ranks, np.inf)
        self._gains, self._judge = padded(gains), judge

    def score(self, dense_weight: float, rrf_k: float) -> dict[Metric, Array]:
        sparse, dense = self._ranks
        fused = share(sparse, rrf_k, 1) + share(dense, rrf_k, dense_weight)
        best = (-fused).argsort(axis=1, kind="stable")[:, : self._judge.k]
        return self._judge.score_gains(np.take_along_axis(self._gains, best, axis=1))


class Trials:
    def __init__(self, labelled: Labelled, metric: Metric, filter: Mapping[str, Any] | None):
        ranking = labelled.retriever.ranking
        self.current = Setting.of(ranking)
        self.k1s, self.bs = sorted({*K1, ranking.k1}), sorted({*B, ranking.b})
        self.mode = "sparse" if labelled.vectors is None else "hybrid"
        self._labelled, self._metric, self._filter = labelled, metric, filter
        self._depth = max(ranking.depth, labelled.judge.k)
        self.scores, self.fusions = cache(self._search), cache(self._fuse)
        self._dense = cache(lambda: labelled.run(self._depth, mode="dense", filter=filter))

    def grid(self) -> list[Setting]:
        return [self.current._replace(k1=k1, b=b) for k1, b in product(self.k1s, self.bs)]

    def best(self, training: Array) -> Setting:
        """The best setting for the queries in a mask: BM25's by its own leg, then fusion's."""

        def pick(settings: Iterable[Setting], scores: Callable[[Setting], Array]) -> Setting:
            totals = {each: scores(each)[training].sum() for each in settings}
            least = max(totals.values()) - ROUNDING
            return min((each for each in totals if totals[each] >= least), key=self._distance)

        def by_keywords(setting: Setting) -> Array:
            return self.scores(setting, "sparse")

        curve = pick(self.grid(), by_keywords)
        titles = (*TITLE_WEIGHTS, curve.title_weight)
        keywords = pick((curve._replace(title_weight=weight) for weight in titles), by_keywords)
        if self.mode == "sparse":
            return keywords
        fusions = self.fusions(keywords)
        fixed = pick(fusions, fusions.__getitem__)
        # Automatic weights vary with the query, so only a real search can score them.
        kept = (keywords, keywords._replace(rrf_k=fixed.rrf_k))
        finalists = {fixed: fusions[fixed]} | {each: self.scores(each, "hybrid") for each in kept}
        return pick(finalists, finalists.__getitem__)

    def run(
        self, setting: Setting, mode: str, k: int, rows: Array | None = None
    ) -> list[list[str]]:
        return self._labelled.run(k, rows, mode=mode, filter=self._filter, **setting.options())

    def _search(self, setting: Setting, mode: str) -> Array:
        judge = self._labelled.judge
        return judge.score(self.run(setting, mode, judge.k))[self._metric]

    def _fuse(self, keywords: Setting) -> dict[Setting, Array]:
        sparse = self.run(keywords, "sparse", self._depth)
        fusions = Fusions(sparse, self._dense(), self._labelled.judge)
        scores = {}
        for weight, rrf_k in product(DENSE_WEIGHTS, sorted({*RRF_KS, keywords.rrf_k})):
            setting = keywords._replace(weights=(("sparse", 1.0), ("dense", weight)), rrf_k=rrf_k)
            scores[setting] = fusions.score(weight, rrf_k)[self._metric]
        return scores

    def _distance(self, setting: Setting) -> tuple[int, float]:
        """Among equals the smallest change wins, so what makes no difference stays as it is."""
        pairs: Any = zip(setting, self.current, strict=True)
        changes = [(new, old) for new, old in pairs if new != old]
        steps = [(new, old) for new, old in changes if isinstance(new, float)]
        steps += [(weight, 1.0) for _, weight in setting.weights]
        return len(changes), sum(abs(new - old) / (new + old) for new, old in steps)
