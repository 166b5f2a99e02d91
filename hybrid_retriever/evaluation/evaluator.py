"""Runs labelled queries in each mode of search."""

from collections.abc import Callable
from typing import Any, Unpack

from hybrid_retriever.documents import Array
from hybrid_retriever.errors import InputError
from hybrid_retriever.evaluation.labels import Embeddings, Labelled, Qrels, Queries
from hybrid_retriever.evaluation.metrics import Metric
from hybrid_retriever.evaluation.report import Evaluation
from hybrid_retriever.scope import Searchable
from hybrid_retriever.search.request import Mode, SearchOptions


def evaluate(
    retriever: Searchable,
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
    labelled = Labelled(retriever, queries, qrels, k)
    asked = options.pop("mode", None)
    if asked != "sparse" or embeddings is not None:
        labelled.embed(embeddings, **options)
    available: list[Mode] = ["sparse"]
    if labelled.vectors is not None:
        available += ["dense", "hybrid"]

    packing = {
        "max_tokens": max_tokens,
        "count_tokens": count_tokens,
        "neighbours": neighbours,
        "parent": parent,
    }
    runs, answer_scores = {}, {}
    modes = [asked] if asked else available
    for mode in modes:
        rankings = labelled.run(k, mode=mode, **options)
        runs[str(mode)] = dict(zip(labelled.queries, rankings, strict=True))
        if labelled.answer_judge.is_answered.any():
            answer_scores[str(mode)] = _answer_scores(labelled, packing, mode=mode, **options)
        if progress:
            progress(1 / len(modes))
    return Evaluation(
        labelled.judge.k,
        labelled.queries,
        labelled.qrels,
        runs,
        **labelled.caveats._asdict(),
        unlabelled=labelled.unlabelled,
        answer_scores=answer_scores,
        max_tokens=max_tokens,
    )


def _answer_scores(
    labelled: Labelled, packing: dict[str, Any], **options: Any
) -> dict[Metric, Array]:
    judge = labelled.answer_judge
    scores = judge.score(labelled.passages(labelled.judge.k, **options))
    in_context = judge.score(labelled.contexts(**packing, **options))
    return scores | {"answer_in_context": in_context["answer_recall"]}
