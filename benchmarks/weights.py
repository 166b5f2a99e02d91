"""Fits the coefficients of the legs' weights, and scores them with each collection left out."""

import argparse
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from benchmarks.collection import Collection
from benchmarks.results import table
from benchmarks.vectors import CachedEncoder
from hybrid_retriever import HybridRetriever
from hybrid_retriever.documents import Array
from hybrid_retriever.evaluation.label_files import Labels
from hybrid_retriever.evaluation.metrics import RankingScorer
from hybrid_retriever.evaluation.tuning import LegRankings
from hybrid_retriever.models.encoders import SHORT_NAMES
from hybrid_retriever.search import legs, weights
from hybrid_retriever.search.query_rewriting import rewrite_query
from hybrid_retriever.search.request import Request

MOST_QUERIES, FEWEST_QUERIES = 600, 75  # a set with fewer counts for less
TILTS = np.linspace(1, -1, 33) * np.log(weights.LEAST_RATIO)  # ln(dense / sparse); 0 is among them
BLUR = 0.4  # over the tilts, which gives nDCG a gradient
PENALTY = 5e-6  # on the coefficients' squares
CODE = re.compile(r"(?<![\w./-])(?:[A-Za-z]+-?\d{3,}|\d{5,}|[A-Za-z]+_[A-Za-z_]+)(?![\w/-]|\.\w)")
LOOK_UPS = ["{}", "error {}", "what does {} mean?", "I get {} when I try {}, what should I do?"]


class Trial(NamedTuple):
    """One set of queries on one model."""

    collection: str  # which is left out as a whole
    name: str
    evidence: Array  # a row for each query
    offsets: Array  # of the tilt, for unreadable passages
    curves: Array  # each query's nDCG@10 at each tilt
    legs: list[float]

    def score(self, coefficients: Array) -> float:
        nearest = np.abs(TILTS - self.tilts(coefficients)).argmin(axis=1)
        return float(self.curves[np.arange(len(nearest)), nearest].mean())

    def tilts(self, coefficients: Array) -> Array:
        return (self.evidence @ coefficients + self.offsets)[:, None]


def look_ups(data: Collection) -> Labels:
    """Queries for codes that one document holds. Some add words from another document."""
    holders = defaultdict(set)
    for document, text in zip(data.documents, data.texts, strict=True):
        for code in CODE.findall(text):
            holders[code.upper()].add((code, document.id))
    rare, dice = sorted(min(each) for each in holders.values() if len(each) == 1), random.Random(0)
    queries, qrels = {}, {}
    for code, id in dice.sample(rare, min(len(rare), 120)):
        aside = " ".join(re.findall(r"\b[a-z]{4,}\b", dice.choice(data.texts))[:3])
        queries[code], qrels[code] = dice.choice(LOOK_UPS).format(code, aside), {id: 1}
    return Labels(queries, qrels)


def trials(folder: Path, model: str) -> Iterator[Trial]:
    data, collection = Collection(folder), folder.name.partition("-")[0]
    retriever = HybridRetriever(model=CachedEncoder(SHORT_NAMES.get(model, model)))
    retriever.add(data.documents)
    corpus = retriever.local.read(None, (), lambda view: view)
    request = Request(10, retriever.ranking, unit="document")
    for kind, labels in {"": data.labels, ", codes": look_ups(data)}.items():
        queries = dict(islice(labels.queries.items(), MOST_QUERIES))
        if kind and len(queries) < FEWEST_QUERIES:
            continue
        evidence, readable, lists = [], [], ([], [])
        for text, vector in zip(queries.values(), retriever.embed(queries.values()), strict=True):
            query = rewrite_query(corpus, text, typos=True)
            sparse = legs.sparse_leg(corpus, query, request, 100)
            dense = legs.dense_leg(corpus, vector, request, 100)
            evidence.append(weights.features(query, request.ranking, sparse, dense))
            readable.append(max(weights.readable_share(corpus, dense), 1e-3))
            for ids, found in zip(lists, (sparse, dense), strict=True):
                ids.append([id.decode() for id in corpus.ids_of(found).tolist()])
        judge = RankingScorer([labels.qrels[id] for id in queries], 10)
        fusions = LegRankings(*lists)
        fused = (fusions.best(judge.k, np.exp(tilt), request.ranking.rrf_k) for tilt in TILTS)
        curves = [judge.score(rankings)["ndcg"] for rankings in fused]
        alone = [float(judge.score(ids)["ndcg"].mean()) for ids in lists]
        name = f"{folder.name}{kind}, {model.rpartition('/')[2]}"
        yield Trial(
            collection, name, np.array(evidence), np.log(readable), np.array(curves).T, alone
        )


def fit(training: Sequence[Trial]) -> Array:
    """The coefficients with the best mean nDCG@10, blurred."""

    def loss(coefficients: Array) -> tuple[float, Array]:
        gain, slope = 0.0, np.zeros(len(coefficients))
        for trial in training:
            gaps = (TILTS - trial.tilts(coefficients)) / BLUR
            shares = softmax(-(gaps**2) / 2, axis=1)
            blurred = (shares * trial.curves).sum(axis=1, keepdims=True)
            weight = 1 / max(len(blurred), FEWEST_QUERIES) / len(training)
            gain += weight * blurred.sum()
            slopes = (shares * (trial.curves - blurred) * gaps / BLUR).sum(axis=1)
            slope += weight * slopes @ trial.evidence
        cost = PENALTY * coefficients @ coefficients
        return 100 * (cost - gain), 100 * (2 * PENALTY * coefficients - slope)

    return minimize(loss, np.zeros(training[0].evidence.shape[1]), jac=True, method="L-BFGS-B").x


def report(found: Sequence[Trial]) -> None:
    others = {
        name: fit([each for each in found if each.collection != name] or found)
        for name in {trial.collection for trial in found}
    }
    rows = [
        [
            *trial.legs,
            trial.curves[:, len(TILTS) // 2].mean(),
            trial.score(others[trial.collection]),
            trial.score(np.array(weights.COEFFICIENTS)),
        ]
        for trial in found
    ]
    names = [*(trial.name for trial in found), "mean"]
    rows.append(np.mean(rows, axis=0))
    header = ["nDCG@10", "sparse", "dense", "equal weights", "left out", "as shipped"]
    print(table(header, ([n, *(f"{x:.3f}" for x in r)] for n, r in zip(names, rows, strict=True))))
    print("Fitted on all:", fit(found).round(1).tolist())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.weights", description=__doc__)
    parser.add_argument("sets", nargs="+", metavar="FOLDER[=MODEL]")
    sets = (each.partition("=") for each in parser.parse_args(arguments).sets)
    report([trial for path, _, model in sets for trial in trials(Path(path), model or "english")])


if __name__ == "__main__":
    main()
