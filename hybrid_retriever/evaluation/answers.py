"""Labels that give the answering text, and how much of it a search or a context holds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from hybrid_retriever import limits
from hybrid_retriever.documents import Array, Document, Hit
from hybrid_retriever.errors import InputError
from hybrid_retriever.evaluation.metrics import Metric
from hybrid_retriever.text.boundaries import Span
from hybrid_retriever.text.quotes import QuoteFinder, first_ranks


@dataclass(frozen=True)
class Quote:
    """The words of a relevant document that answer a query: their text, their offsets, or both.

    With neither, it labels the document alone.
    """

    text: str = ""
    _: KW_ONLY
    start: int | None = None
    end: int | None = None
    grade: int = 1  # the document's
    model_labelled: bool = False

    def __post_init__(self) -> None:
        most = limits.DOCUMENT_CHARACTERS
        limits.text("an answer's text", self.text, most)
        limits.whole_number("an answer's grade", self.grade, most=most)
        if (self.start is None) != (self.end is None):
            raise InputError("an answer needs both start and end, or neither")
        if self.start is not None:
            start = limits.whole_number("an answer's start", self.start, 0, most)
            limits.whole_number("an answer's end", self.end, start + 1, most)

    @property
    def span(self) -> Span | None:
        return None if self.start is None or self.end is None else (self.start, self.end)


Answers: TypeAlias = Mapping[str, Sequence[Quote]]  # one query's, by document id


class Extent(NamedTuple):
    """Where a hit or a source lies. They sort as search breaks ties."""

    id: str
    start: int
    end: int

    @classmethod
    def of(cls, hit: Hit) -> "Extent":
        return cls(hit.id, hit.start, hit.end)


class Misquote(NamedTuple):
    """An answer that is not in its document."""

    query: str  # its id
    document: str
    answer: str  # its text, or its offsets


class AnswerJudge:
    """Scores hits by offsets, so the same words in another document earn nothing.

    A query that has no answer to find scores NaN.
    """

    def __init__(
        self, answers: Mapping[str, Answers], get: Callable[[str], Document | None]
    ) -> None:
        by_document: dict[str, list[tuple[int, str, Quote]]] = defaultdict(list)
        for row, (query, documents) in enumerate(answers.items()):
            for id, given in documents.items():
                by_document[id] += [(row, query, a) for a in given if a.text.strip() or a.span]

        self.misquotes: list[Misquote] = []
        self._wanted: list[list[tuple[str, list[Array]]]] = [[] for _ in answers]
        for id, labels in by_document.items():
            document = get(id) if labels else None
            finder = QuoteFinder(document.text) if document else None
            for row, query, answer in labels:
                if finder is None:  # no hit has this id, so it counts as not found
                    self._wanted[row].append((id, [np.arange(_size(answer))]))
                elif places := finder.places(answer.text, answer.span):
                    self._wanted[row].append((id, places))
                else:
                    shown = answer.text or f"{answer.start}:{answer.end}"
                    self.misquotes.append(Misquote(query, id, shown))
        self.is_answered = np.array([bool(wanted) for wanted in self._wanted])

    def score(self, rankings: Iterable[Sequence[Extent]]) -> dict[Metric, Array]:
        """Each character of an answer has the rank of the first hit that holds it."""
        shares, reciprocals = np.full((2, len(self._wanted)), np.nan)
        for row, (wanted, found) in enumerate(zip(self._wanted, rankings, strict=True)):
            if wanted:
                ranks = np.concatenate([_best_ranks(*answer, found) for answer in wanted])
                shares[row], reciprocals[row] = np.isfinite(ranks).mean(), (1 / ranks).mean()
        return {"answer_recall": shares, "answer_mrr": reciprocals}


def _best_ranks(id: str, places: list[Array], found: Sequence[Extent]) -> Array:
    """A text that its document repeats answers in any of its places."""
    ranked = [(rank, (s.start, s.end)) for rank, s in enumerate(found, 1) if s.id == id]
    options = [first_ranks(place, ranked) for place in places]
    return max(options, key=lambda ranks: (np.isfinite(ranks).sum(), (1 / ranks).sum()))


def _size(answer: Quote) -> int:
    start, end = answer.span or (0, 0)
    return len("".join(answer.text.split())) or end - start
