"""Runs labelled queries in each mode of search."""

from collections.abc import Callable
from typing import Unpack

from hybrid_retriever.errors import InputError
from hybrid_retriever.evaluation.labels import Embeddings, Labelled, Qrels, Queries
from hybrid_retriever.evaluation.report import Evaluation
from hybrid_retriever.search.request import Mode, SearchOptions
from hybrid_retriever.search.searcher import Searcher


def evaluate(
    retriever: Searcher,
    queries: Queries,
    qrels: Qrels,
    k: int = 10,
    *,
    embeddings: Embeddings | None = None,
    progress: Callable[[float], object] | None = None,
    **options: Unpack[SearchOptions],
) -> Evaluation:
    """Score the best `k` documents of sparse, dense and hybrid search, as trec_eval would.

    `queries` maps ids to texts, and `qrels` maps those ids to the relevant documents: one id,
    several, or ids with grades. Two lists in the same order work too. Queries without labels are
    left out. `options` go to every search, and `mode` scores that mode alone. `embeddings` are
    ready vectors for the queries. `progress` is called with each share of the work that is done.
    """
    if options.pop("unit", "document") != "document":
        raise InputError("labels name documents, so evaluate ranks documents; leave out unit=")
    labelled = Labelled(retriever, queries, qrels, k)
    missing = labelled.missing()
    asked = options.pop("mode", None)
    if asked != "sparse" or embeddings is not None:
        labelled.embed(embeddings, **options)
    available: list[Mode] = ["sparse"]
    if labelled.vectors is not None:
        available += ["dense", "hybrid"]

    runs: dict[str, dict[str, list[str]]] = {}
    modes = [asked] if asked else available
    for mode in modes:
        rankings = labelled.run(k, mode=mode, **options)
        runs[mode] = dict(zip(labelled.queries, rankings, strict=True))
        if progress:
            progress(1 / len(modes))
    return Evaluation(
        labelled.judge.k, labelled.queries, labelled.qrels, runs, missing, labelled.unlabelled
    )
