"""Tries several embedding models on the same documents and questions."""

import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hybrid_retriever import limits
from hybrid_retriever.documents import Array, Document
from hybrid_retriever.errors import InputError
from hybrid_retriever.evaluation.labels import LabelledQueries, Qrels, Queries
from hybrid_retriever.evaluation.metrics import TITLES, Comparison, Metric, choose_metric, compare
from hybrid_retriever.evaluation.report import LabelledReport, Table, format_gain
from hybrid_retriever.evaluation.sampling import sample_documents
from hybrid_retriever.models.encoders import SHORT_NAMES, ModelLike, recipe_fields
from hybrid_retriever.reader import Reader, within
from hybrid_retriever.retriever import HybridRetriever
from hybrid_retriever.settings import MODEL_OPTIONS

SAMPLE_CHARACTERS = 3_000_000  # a few minutes for a small model on two cores
CONTEXT_TOKENS = 500  # small, as in a large context every model finds nearly all
SIGNIFICANT = 0.05  # divided among the other models (Bonferroni's correction)
TIMED_QUERIES = 50
WARM_UP = "A first text loads the model and the kernels."
SHORT_NAME_OF = {full: short for short, full in SHORT_NAMES.items()}


class ModelResult(NamedTuple):
    """One model's results. With no model, there is no dense score."""

    model: str
    score: float  # of the default search, which is hybrid
    dense: float | None
    against_current: Comparison
    index_seconds: float  # for the sample, without loading the model
    query_ms: float  # the median of single searches, with the query's embedding


@dataclass(repr=False)
class ModelComparison(LabelledReport):
    """What `compare_models` found. It prints as a table."""

    measure: str  # such as "nDCG@10"
    queries: int
    sampled: int  # documents
    documents: int  # in the index, or inside the filter
    entrants: list[ModelResult]  # the index's own model first

    @property
    def best(self) -> str:
        """The best model that is significantly better than the index's own, or else that one."""
        tests = ((each, each.against_current) for each in self.entrants)
        better = [each for each, test in tests if test.gain > 0 and test.p_value < self._threshold]
        return max(better or self.entrants[:1], key=lambda each: each.score).model

    @property
    def verdict(self) -> str:
        if (best := self.best) != self.entrants[0].model:
            return f"Switch to {best}: it is significantly better (p < {self._threshold:.2g})."
        return f"Keep {best}: no other model is significantly better (p < {self._threshold:.2g})."

    def to_dict(self) -> dict[str, Any]:
        """What the table shows, ready for JSON."""
        return self._json("best", "verdict")

    @property
    def _threshold(self) -> float:
        return SIGNIFICANT / (len(self.entrants) - 1)

    def _blocks(self) -> list[str | Table]:
        current, *others = self.entrants
        header = [self.measure, "hybrid", "gain", "p", "dense alone", "indexing", "a query"]
        rows = [_row(current, f"{current.model} (current)", "", "")]
        rows += [_row(each, each.model, *format_gain(each.against_current)) for each in others]
        basis = f"On {self.queries:,} queries and all {self.documents:,} documents."
        if self.sampled < self.documents:
            basis = (
                f"On {self.queries:,} queries and a sample of {self.sampled:,} of the "
                f"{self.documents:,} documents, with every relevant one. The whole index would "
                "score lower, and take longer."
            )
        model = "NAME" if self.best == current.model else self.best
        in_python = None if model == "none" else model
        switch = (
            f"To switch, call reindex(model={in_python!r}), or run: "
            f"hybrid-retriever reindex --index DIR --model {shlex.quote(model)}"
        )
        return [Table(header, rows), basis, *self._caveats(), f"{self.verdict}\n{switch}"]


def compare_models(
    retriever: Reader,
    queries: Queries,
    qrels: Qrels,
    models: Sequence[ModelLike],
    k: int = 10,
    *,
    metric: Metric | None = None,
    max_tokens: int = CONTEXT_TOKENS,
    filter: Mapping[str, Any] | None = None,
    sample_characters: int = SAMPLE_CHARACTERS,
    progress: Callable[[float], object] | None = None,
) -> ModelComparison:
    """Score the index's own model and each of `models`, and time them. The index is not changed.

    Each gets an index in memory, with this one's settings. It holds the relevant documents, and a
    seeded sample of the others that has about `sample_characters`. If most queries have a `Quote`,
    `metric` is the share of it in a context of `max_tokens`, and else nDCG.
    """
    retriever = within(retriever, filter)
    labelled = LabelledQueries(retriever, queries, qrels, k)
    metric = choose_metric(metric, labelled.is_answered, same_passages=False)
    limits.whole_number("max_tokens", max_tokens)
    size = limits.whole_number("sample_characters", sample_characters, 0, 10**15)
    options = _options_by_name(retriever, models)
    if labelled.is_model_labelled and "none" in list(options)[1:]:
        raise InputError(
            "model-labelled questions favour keywords, so they cannot show that an index needs "
            "no model; compare models, or use real questions"
        )
    sample = sample_documents(retriever, labelled.relevant, size)
    documents = [replace(each, embedding=None) for each in sample]

    def advance(count: int) -> None:
        if progress:
            progress(count / len(documents) / len(options))

    def scores(tried: LabelledQueries, mode: str) -> Array:
        if metric == "answer_in_context":
            return tried.answer_in_context(max_tokens=max_tokens, mode=mode)
        return tried.score(metric, tried.rankings(metric, k, mode=mode))

    results: list[ModelResult] = []
    hybrid: list[Array] = []
    with ExitStack() as stack:
        # Every model loads first, so that a mistyped name fails before the long work.
        trials = [stack.enter_context(_warmed_up_index(each)) for each in options.values()]
        for name, trial in zip(options, trials, strict=True):
            seconds = _seconds(trial.add, documents, progress=advance)
            tried = LabelledQueries(trial, labelled.queries, labelled.labels, k)
            tried.embed(None)
            hybrid.append(scores(tried, "hybrid"))
            dense = _mean(scores(tried, "dense")) if trial.has_model else None
            texts = list(labelled.queries.values())[:TIMED_QUERIES]
            query_ms = 1000 * float(np.median([_seconds(trial.search, text, k) for text in texts]))
            test = compare(hybrid[-1], hybrid[0])
            results.append(ModelResult(name, _mean(hybrid[-1]), dense, test, seconds, query_ms))
            trial.close()
    measure = TITLES[metric].format(k=k, max_tokens=max_tokens)
    scored = int(np.sum(~np.isnan(hybrid[0])))
    return ModelComparison(
        measure, scored, len(documents), len(retriever), results, **labelled.caveats
    )


def _options_by_name(retriever: Reader, models: Any) -> dict[str, dict[str, Any]]:
    """The options of each model's index. Only the index's own model keeps its prompts."""
    if not isinstance(models, list | tuple):
        raise InputError('models must be a list, such as ["fast", "english"]')
    own = retriever.options()
    shared = {name: value for name, value in own.items() if name not in MODEL_OPTIONS}
    by_name = {_name(own["model"]): own}
    for model in models:
        by_name.setdefault(_name(model), shared | {"model": model})
    if len(by_name) < 2:
        raise InputError(f"the index has the model {_name(own['model'])}; name another to try")
    return by_name


def _name(model: ModelLike) -> str:
    name = recipe_fields(model)["model"] or "none"
    return SHORT_NAME_OF.get(name, name)


def _warmed_up_index(options: dict[str, Any]) -> HybridRetriever:
    trial = HybridRetriever(**options)
    trial.add(Document(WARM_UP, WARM_UP))
    trial.search(WARM_UP)
    trial.delete(WARM_UP)
    return trial


def _seconds(call: Callable[..., object], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - start


def _mean(scores: Array) -> float:
    return float(np.nanmean(scores))


def _row(result: ModelResult, name: str, *test: str) -> list[str]:
    dense = "" if result.dense is None else f"{result.dense:.4f}"
    times = f"{result.index_seconds:.1f} s", f"{result.query_ms:.1f} ms"
    return [name, f"{result.score:.4f}", *test, dense, *times]
