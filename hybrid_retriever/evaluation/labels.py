"""Labelled queries, checked, and the searches that `evaluate` and `tune` run over them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

from hybrid_retriever import limits
from hybrid_retriever.documents import Array, Hit, Vector
from hybrid_retriever.errors import InputError
from hybrid_retriever.evaluation.answers import AnswerJudge, Extent, Misquote, Quote
from hybrid_retriever.evaluation.metrics import Judge, Metric, is_of_answers
from hybrid_retriever.reader import Reader, checked
from hybrid_retriever.search.pending import REMEDIES
from hybrid_retriever.store.records import check_id

Queries: TypeAlias = Mapping[Any, str] | Iterable[str]
Label: TypeAlias = int | Quote | Sequence[Quote]  # of one document
Relevant: TypeAlias = Mapping[Any, Label] | Iterable[str | int] | str | int
Qrels: TypeAlias = Mapping[Any, Relevant] | Sequence[Relevant]
Checked: TypeAlias = int | list[Quote]
Embeddings: TypeAlias = Array | Sequence[Vector]
Rankings: TypeAlias = list[list[Any]]  # for each query, documents' ids or passages' extents

HITS_AT_ONCE = 50_000  # hits carry their text, and only their places are kept
READING = {"filter", "typos"}  # the options that decide which words are embedded


class Caveats(NamedTuple):
    """What a report must say about its labels."""

    missing: Sequence[str] = ()  # relevant documents that the index lacks
    misquotes: Sequence[Misquote] = ()
    model_labelled: int = 0  # queries

    def notes(self) -> list[str]:
        notes = []
        if self.missing:
            notes.append(
                "Relevant documents that the index lacks, counted as not found: "
                f"{len(self.missing):,}, such as {self.missing[0]!r}."
            )
        if self.misquotes:
            _, document, answer = self.misquotes[0]
            notes.append(
                "Answers that are not in their document, and are left out of the answers' scores: "
                f"{len(self.misquotes):,}, such as {answer[:60]!r} in {document!r}."
            )
        if self.model_labelled:
            notes.append(
                f"Model-labelled queries: {self.model_labelled:,}. They share more words with "
                "their answers than people's do, which raises scores and favours keywords."
            )
        return notes

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"misquotes": [each._asdict() for each in self.misquotes]}


class Labelled:
    """The queries that have labels, in the order given, embedded once."""

    def __init__(self, retriever: Reader, queries: Queries, qrels: Qrels, k: int) -> None:
        texts, labels = _by_id(queries, qrels)
        self.retriever = checked(retriever)
        self._rows = [row for row, id in enumerate(texts) if labels.get(id)]
        self.queries = {id: text for id, text in texts.items() if labels.get(id)}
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
        self.judge = Judge(list(self.qrels.values()), limits.whole_number("k", k))
        self.vectors: list[Any] | None = None
        answers = {
            query: {id: label for id, label in each.items() if not isinstance(label, int)}
            for query, each in self.labels.items()
        }
        self.answer_judge = AnswerJudge(answers, retriever.get)
        model_labelled = sum(
            any(answer.model_labelled for given in each.values() for answer in given)
            for each in answers.values()
        )
        self.caveats = Caveats(self._missing(), self.answer_judge.misquotes, model_labelled)

    @property
    def favours_keywords(self) -> bool:
        """Whether most queries are a model's, and so cannot say how the legs compare."""
        return 2 * self.caveats.model_labelled > len(self.queries)

    def _missing(self) -> list[str]:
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
            raise InputError.with_cure(cause, *REMEDIES)
        if given is not None:
            if len(given) != (count := len(self.queries) + self.unlabelled):
                raise InputError(f"got {len(given)} embeddings for {count} queries")
            self.vectors = [given[row] for row in self._rows]
            return
        if not self.retriever.has_model:
            return
        texts = self.queries.values()
        made = self.retriever.embed(texts, **{k: options[k] for k in options.keys() & READING})
        # A blank query finds nothing in a search, so it must find nothing here.
        self.vectors = [v if text.strip() else None for text, v in zip(texts, made, strict=True)]

    def run(self, k: int, rows: Iterable[int] | None = None, **options: Any) -> list[list[str]]:
        """The ids of the best `k` documents for each query, or for those at `rows`."""
        found = self._search(k, rows, unit="document", **options)
        return [[hit.id for hit in hits] for hits in found]

    def passages(
        self, k: int, rows: Iterable[int] | None = None, **options: Any
    ) -> list[list[Extent]]:
        """As `run`, for passages."""
        return [list(map(Extent.of, hits)) for hits in self._search(k, rows, **options)]

    def rankings(self, metric: Metric, k: int, rows: Array | None, **options: Any) -> Rankings:
        """Of what `metric` scores: documents or passages."""
        return (self.passages if is_of_answers(metric) else self.run)(k, rows, **options)

    def score(self, metric: Metric, rankings: Rankings) -> Array:
        judge = self.answer_judge if is_of_answers(metric) else self.judge
        return judge.score(rankings)[metric]

    def contexts(self, **options: Any) -> list[list[Extent]]:
        """The sources of each query's context. A query with no answer to find needs none."""
        texts = list(self.queries.values())

        def sources(row: int) -> list[Extent]:
            if not self.answer_judge.is_answered[row]:
                return []
            vector = None if self.vectors is None else self.vectors[row]
            context = self.retriever.context(texts[row], embedding=vector, **options)
            return list(map(Extent.of, context.sources))

        return list(map(sources, range(len(texts))))

    def _search(self, k: int, rows: Iterable[int] | None, **options: Any) -> Iterator[list[Hit]]:
        texts = list(self.queries.values())
        chosen = list(range(len(texts)) if rows is None else rows)
        size = max(1, HITS_AT_ONCE // k)
        for first in range(0, len(chosen), size):
            batch = chosen[first : first + size]
            vectors = None if self.vectors is None else [self.vectors[row] for row in batch]
            yield from self.retriever.search_many(
                [texts[row] for row in batch], k, embeddings=vectors, **options
            )


def _by_id(queries: Any, qrels: Any) -> tuple[dict[str, str], dict[str, dict[str, Checked]]]:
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
        {str(id): _labels(id, relevant) for id, relevant in qrels.items()},
    )


def _labels(query: Any, relevant: Any) -> dict[str, Checked]:
    if isinstance(relevant, str | bytes) or not isinstance(relevant, Iterable):
        relevant = [relevant]
    try:
        if isinstance(relevant, Mapping):
            return {check_id(id): _label(label) for id, label in relevant.items()}
        relevant = list(relevant)
        if any(isinstance(each, Quote) for each in relevant):
            raise InputError('an answer goes under the id of its document: {"id": Quote(...)}')
        return dict.fromkeys(map(check_id, relevant), 1)
    except InputError as error:
        raise InputError(f"in the labels of query {query!r}: {error}") from None


def _label(value: Any) -> Checked:
    answers = value if isinstance(value, list | tuple) else [value]
    if answers and all(isinstance(each, Quote) for each in answers):
        return list(dict.fromkeys(answers))
    if not isinstance(value, Real) or not float(value).is_integer():
        raise InputError(
            f"a grade must be a whole number, not {value!r:.60}; for the answering words, "
            "write Quote(text) or Quote(start=..., end=...)"
        )
    return int(float(value))


def _grade_of(label: Checked) -> int:
    return label if isinstance(label, int) else max(answer.grade for answer in label)
