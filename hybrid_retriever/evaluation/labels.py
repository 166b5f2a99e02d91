"""Labelled queries, checked, and the searches that `evaluate` and `tune` run over them."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Self, TypeAlias

import numpy as np

from hybrid_retriever import limits
from hybrid_retriever.calls import History, Where
from hybrid_retriever.documents import Array, Hit, Vector
from hybrid_retriever.errors import InputError
from hybrid_retriever.evaluation.metrics import (
    AnswerScorer,
    Metric,
    PassageSpan,
    Quote,
    RankingScorer,
    is_answer_metric,
    quotes_of,
)
from hybrid_retriever.reader import Reader, checked
from hybrid_retriever.search.history import Turn, read_history
from hybrid_retriever.search.pending import REMEDIES
from hybrid_retriever.store.records import check_id

Queries: TypeAlias = Mapping[Any, str] | Iterable[str]
Label: TypeAlias = int | Quote | Sequence[Quote]  # of one document
Relevant: TypeAlias = Mapping[Any, Label] | Iterable[str | int] | str | int
Qrels: TypeAlias = Mapping[Any, Relevant] | Sequence[Relevant]
Embeddings: TypeAlias = Array | Sequence[Vector]
Rankings: TypeAlias = list[list[Any]]  # for each query, documents' ids or passages' spans

HITS_AT_ONCE = 50_000  # hits carry their text, and only their places are kept


class FollowUp(str):
    """A query's text, with the `history` that is searched with it."""

    history: Sequence[Turn]

    def __new__(cls, text: str, history: History = ()) -> Self:
        self = super().__new__(cls, limits.text("a query", text, limits.QUERY_CHARACTERS))
        self.history = read_history(history)
        return self


class LabelledQueries:
    """The queries that have labels, in the order given, embedded once."""

    def __init__(self, retriever: Reader, queries: Queries, qrels: Qrels, k: int) -> None:
        texts, labels = _by_id(queries, qrels)
        self.retriever = checked(retriever)
        self._rows = [row for row, id in enumerate(texts) if labels.get(id)]
        self.queries = {id: text for id, text in texts.items() if labels.get(id)}
        self._texts = list(self.queries.values())
        self._histories = [getattr(text, "history", ()) for text in self._texts]
        self.labels = {id: labels[id] for id in self.queries}
        self.qrels = {
            query: {id: _grade_of(label) for id, label in each.items()}
            for query, each in self.labels.items()
        }
        self.unlabelled = len(texts) - len(self.queries)
        if not self.queries:
            raise InputError(
                f"no query has a label: the queries' ids begin {list(texts)[:3]}, "
                f"and those in qrels {list(labels)[:3]}"
            )
        self.scorer = RankingScorer(list(self.qrels.values()), limits.whole_number("k", k))
        self.relevant = list(dict.fromkeys(id for grades in self.scorer.grades for id in grades))
        self.vectors: list[Any] | None = None
        self.answer_scorer = AnswerScorer(self.labels, retriever.get)
        self.is_answered = self.answer_scorer.is_answered
        model_labelled = sum(
            any(quote.model_labelled for label in each.values() for quote in quotes_of(label))
            for each in self.labels.values()
        )
        # Questions by a model favour keywords, so they cannot say how the legs compare.
        self.is_model_labelled = 2 * model_labelled > len(self.queries)
        self.caveats: dict[str, Any] = {  # the fields of a `LabelledReport`
            "missing": self._missing(),
            "misquotes": self.answer_scorer.misquotes,
            "model_labelled": model_labelled,
        }

    def _missing(self) -> list[str]:
        """The relevant documents that the index lacks. If it lacks all, the ids must be wrong."""
        if not (ids := self.relevant):
            raise InputError("no document is labelled relevant; that takes a grade of 1 or more")
        present = self.retriever.present(ids)
        if not present:
            known = [hit.id for hit in self.retriever.search(self._texts[0], 1, mode="sparse")]
            raise InputError(
                f"the index has none of the relevant documents, such as {ids[0]!r}; "
                "labels must use the ids it was built with" + "".join(f", as {x!r}" for x in known)
            )
        return [id for id in ids if id not in present]

    def embed(self, given: Embeddings | None, filter: Where = None, typos: bool = True) -> None:
        """Take the user's vectors, or else make them as a search with these options would."""
        if pending := self.retriever.pending(filter):
            cause = f"{pending:,} passages are not embedded yet, so scores would mislead; "
            raise InputError.with_advice(cause, *REMEDIES)
        if given is not None:
            if len(given) != (count := len(self.queries) + self.unlabelled):
                raise InputError(f"got {len(given)} embeddings for {count} queries")
            self.vectors = [given[row] for row in self._rows]
        elif self.retriever.has_model:
            texts = self._texts
            made = self.retriever.embed(texts, filter=filter, typos=typos)
            # A blank query finds nothing in a search, so it must find nothing here.
            self.vectors = [v if t.strip() else None for t, v in zip(texts, made, strict=True)]

    def rankings(
        self, metric: Metric, k: int, rows: Iterable[int] | None = None, **options: Any
    ) -> Rankings:
        """For each query, or those at `rows`, the best `k` of what `metric` scores."""
        unit: Any = "passage" if is_answer_metric(metric) else "document"
        chosen = list(range(len(self._texts)) if rows is None else rows)
        size, rankings = max(1, HITS_AT_ONCE // k), []
        for first in range(0, len(chosen), size):
            batch = chosen[first : first + size]
            texts = [self._texts[row] for row in batch]
            vectors = self.vectors and [self.vectors[row] for row in batch]
            histories = [self._histories[row] for row in batch]
            found = self.retriever.search_many(
                texts, k, embeddings=vectors, histories=histories, unit=unit, **options
            )
            for hits in found:
                rankings.append(_spans(hits) if unit == "passage" else [hit.id for hit in hits])
        return rankings

    def score(self, metric: Metric, rankings: Rankings) -> Array:
        scorer = self.answer_scorer if is_answer_metric(metric) else self.scorer
        return scorer.score(rankings)[metric]

    def answer_in_context(self, **options: Any) -> Array:
        """The share of each query's answer that its context holds."""
        sources: Rankings = [[] for _ in self._texts]
        for row in np.flatnonzero(self.is_answered):
            vector = self.vectors[row] if self.vectors else None
            text, history = self._texts[row], self._histories[row]
            context = self.retriever.context(text, embedding=vector, history=history, **options)
            sources[row] = _spans(context.sources)
        return self.score("answer_recall", sources)


def _spans(hits: Iterable[Hit]) -> list[Any]:
    return [PassageSpan(hit.id, hit.start, hit.end) for hit in hits]


def _by_id(queries: Any, qrels: Any) -> tuple[dict[str, str], dict[str, dict[str, Any]]]:
    for name, value in (("queries", queries), ("qrels", qrels)):
        if isinstance(value, str | bytes | set) or not isinstance(value, Iterable):
            raise InputError(
                f"{name} must be a mapping or a list, not {type(value).__name__}; for files, "
                "use read_labels, read_beir, read_queries or read_qrels"
            )
    if not isinstance(queries, Mapping):
        texts = [_checked_query("each of queries", text) for text in queries]
        ids = texts if isinstance(qrels, Mapping) else range(1, len(texts) + 1)
        if len(queries := dict(zip(ids, texts, strict=True))) < len(texts):
            raise InputError("a query is listed twice; list it once, with all its labels")
    if not isinstance(qrels, Mapping):
        if len(qrels := list(qrels)) != len(queries):
            raise InputError(f"got labels for {len(qrels)} queries, but {len(queries)} queries")
        qrels = dict(zip(queries, qrels, strict=True))
    return (
        {str(id): _checked_query(f"query {id!r}", text) for id, text in queries.items()},
        {str(id): _checked_labels(id, relevant) for id, relevant in qrels.items()},
    )


def _checked_query(name: str, text: Any) -> str:
    return text if isinstance(text, FollowUp) else limits.text(name, text, limits.QUERY_CHARACTERS)


def _checked_labels(query: Any, relevant: Any) -> dict[str, Any]:
    if isinstance(relevant, str | bytes) or not isinstance(relevant, Iterable):
        relevant = [relevant]
    try:
        if isinstance(relevant, Mapping):
            return {check_id(id): _checked_label(label) for id, label in relevant.items()}
        relevant = list(relevant)
        if any(isinstance(each, Quote) for each in relevant):
            raise InputError('an answer goes under the id of its document: {"id": Quote(...)}')
        return dict.fromkeys(map(check_id, relevant), 1)
    except InputError as error:
        raise InputError(f"in the labels of query {query!r}: {error}") from None


def _checked_label(value: Any) -> int | list[Quote]:
    answers = value if isinstance(value, list | tuple) else [value]
    if answers and all(isinstance(each, Quote) for each in answers):
        return list(dict.fromkeys(answers))
    if not isinstance(value, Real) or not float(value).is_integer():
        raise InputError(
            f"a grade must be a whole number, not {value!r:.60}; for the answering words, "
            "write Quote(text) or Quote(start=..., end=...)"
        )
    return int(float(value))


def _grade_of(label: int | list[Quote]) -> int:
    return label if isinstance(label, int) else max(answer.grade for answer in label)
