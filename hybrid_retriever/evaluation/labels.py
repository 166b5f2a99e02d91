"""Labelled queries, checked, and the searches that `evaluate` and `tune` run over them."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias

from hybrid_retriever import limits
from hybrid_retriever.documents import Array, Vector
from hybrid_retriever.errors import InputError
from hybrid_retriever.evaluation.metrics import Judge
from hybrid_retriever.search.pending import CURES
from hybrid_retriever.search.searcher import Searcher
from hybrid_retriever.store.records import check_id

Queries: TypeAlias = Mapping[Any, str] | Iterable[str]
Relevant: TypeAlias = Mapping[Any, int] | Iterable[str | int] | str | int
Qrels: TypeAlias = Mapping[Any, Relevant] | Sequence[Relevant]
Embeddings: TypeAlias = Array | Sequence[Vector]

HITS_AT_ONCE = 50_000  # hits carry their text, and only their ids are kept
READING = {"filter", "typos"}  # the options that decide which words are embedded


class Labelled:
    """The queries that have labels, in the order given, embedded once."""

    def __init__(self, retriever: Searcher, queries: Queries, qrels: Qrels, k: int) -> None:
        if not isinstance(retriever, Searcher):
            raise InputError(f"retriever must be a HybridRetriever, not {type(retriever).__name__}")
        texts, grades = _by_id(queries, qrels)
        self.retriever = retriever
        self._rows = [row for row, id in enumerate(texts) if grades.get(id)]
        self.queries = {id: text for id, text in texts.items() if grades.get(id)}
        self.qrels = {id: grades[id] for id in self.queries}
        self.unlabelled = len(texts) - len(self.queries)
        if not self.queries:
            raise InputError(
                f"no query has a label: the queries' ids begin {list(texts)[:3]}, "
                f"and those in qrels {list(grades)[:3]}"
            )
        self.judge = Judge(list(self.qrels.values()), limits.whole_number("k", k))
        self.vectors: list[Any] | None = None

    def missing(self) -> list[str]:
        """The relevant documents that the index lacks. If it lacks all, the ids must be wrong."""
        ids = list(dict.fromkeys(id for grades in self.judge.grades for id in grades))
        if not ids:
            raise InputError("no document is labelled relevant; that takes a grade of 1 or more")
        present = self.retriever.present(ids)
        if not present:
            first_query = next(iter(self.queries.values()))
            known = [hit.id for hit in self.retriever.search(first_query, 1, mode="sparse")]
            raise InputError(
                f"the index has none of the relevant documents, such as {ids[0]!r}; "
                "labels must use the ids it was built with" + "".join(f", as {x!r}" for x in known)
            )
        return [id for id in ids if id not in present]

    def embed(self, given: Embeddings | None, **options: Any) -> None:
        """Take the user's vectors, or else make them, if the index has a model."""
        if pending := self.retriever.pending(options.get("filter")):
            cause = f"{pending:,} passages are not embedded yet, so scores would mislead; "
            raise InputError.with_cure(cause, *CURES)
        if given is not None:
            if len(given) != (count := len(self.queries) + self.unlabelled):
                raise InputError(f"got {len(given)} embeddings for {count} queries")
            self.vectors = [given[row] for row in self._rows]
            return
        texts = self.queries.values()
        try:
            made = self.retriever.embed(texts, **{k: options[k] for k in options.keys() & READING})
        except InputError:  # the texts are checked already, so the index is for keywords only
            return
        # A blank query finds nothing in a search, so it must find nothing here.
        self.vectors = [v if text.strip() else None for text, v in zip(texts, made, strict=True)]

    def run(self, k: int, rows: Iterable[int] | None = None, **options: Any) -> list[list[str]]:
        """The ids of the best `k` documents for each query, or for those at `rows`."""
        texts = list(self.queries.values())
        chosen = list(range(len(texts)) if rows is None else rows)
        size = max(1, HITS_AT_ONCE // k)
        rankings = []
        for first in range(0, len(chosen), size):
            batch = chosen[first : first + size]
            vectors = None if self.vectors is None else [self.vectors[row] for row in batch]
            found = self.retriever.search_many(
                [texts[row] for row in batch], k, embeddings=vectors, unit="document", **options
            )
            rankings += [[hit.id for hit in hits] for hits in found]
        return rankings


def _by_id(queries: Any, qrels: Any) -> tuple[dict[str, str], dict[str, dict[str, int]]]:
    for name, value in (("queries", queries), ("qrels", qrels)):
        if isinstance(value, str | bytes | set) or not isinstance(value, Iterable):
            raise InputError(
                f"{name} must be a mapping or a list, not {type(value).__name__}; for files, "
                "use read_labels, read_beir, read_queries or read_qrels"
            )
    if not isinstance(queries, Mapping):
        texts = limits.texts("queries", queries)
        ids = texts if isinstance(qrels, Mapping) else range(1, len(texts) + 1)
        if len(queries := dict(zip(ids, texts, strict=True))) < len(texts):
            raise InputError("a query is listed twice; list it once, with all its labels")
    if not isinstance(qrels, Mapping):
        if len(qrels := list(qrels)) != len(queries):
            raise InputError(f"got labels for {len(qrels)} queries, but {len(queries)} queries")
        qrels = dict(zip(queries, qrels, strict=True))
    return (
        {
            str(id): limits.text(f"query {id!r}", text, limits.QUERY_CHARACTERS)
            for id, text in queries.items()
        },
        {str(id): _grades(id, relevant) for id, relevant in qrels.items()},
    )


def _grades(query: Any, relevant: Any) -> dict[str, int]:
    if isinstance(relevant, str | bytes) or not isinstance(relevant, Iterable):
        relevant = [relevant]
    try:
        if not isinstance(relevant, Mapping):
            return dict.fromkeys(map(check_id, relevant), 1)
        return {check_id(id): _grade(grade) for id, grade in relevant.items()}
    except InputError as error:
        raise InputError(f"in the labels of query {query!r}: {error}") from None


def _grade(value: Any) -> int:
    if not isinstance(value, Real) or not float(value).is_integer():
        raise InputError(f"a grade must be a whole number, not {value!r}")
    return int(float(value))
