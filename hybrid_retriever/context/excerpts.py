"""Cuts a text that is too long down to the part that answers a query best."""

from bisect import bisect_left
from collections.abc import Callable

from hybrid_retriever.parallel import cached_property
from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.sparse.query import parse_query
from hybrid_retriever.text.boundaries import LINE, SENTENCE, WORD, Span


class Excerpts:
    def __init__(self, corpus: Corpus, query: str) -> None:
        self._corpus = corpus
        self._query = query

    def best(self, text: str, fits: Callable[[Span], bool], in_pieces: bool) -> Span | None:
        """The best sentence and as many around it as fit. With `in_pieces`, even part of it."""
        within = (0, len(text))
        for pattern in (SENTENCE, LINE, WORD) if in_pieces else (SENTENCE,):
            pieces = [match.span() for match in pattern.finditer(text, *within)]
            if not pieces:
                break
            spans = self._growing(text, pieces)
            if fitting := bisect_left(spans, True, key=lambda span: not fits(span)):
                return spans[fitting - 1]
            within = spans[0]
        return None

    def _growing(self, text: str, pieces: list[Span]) -> list[Span]:
        """The best piece, then ever wider spans: two pieces onwards for each one backwards."""
        scores = [self._score(text[start:end]) for start, end in pieces]
        first = last = scores.index(max(scores))
        spans = [pieces[first]]
        while len(spans) < len(pieces):
            if first and (last + 1 == len(pieces) or len(spans) % 3 == 2):
                first -= 1
            else:
                last += 1
            spans.append((pieces[first][0], pieces[last][1]))
        return spans

    def asked(self, text: str) -> frozenset[str]:
        """The terms of the query that `text` has, but for stop words."""
        analyzer = self._corpus.analyzer
        terms = {term for chunk in analyzer.chunks(text) for term, _ in analyzer.terms(chunk)}
        return frozenset(term for term in terms if self._weights.get(term))

    def _score(self, text: str) -> float:
        return sum(self._weights[term] for term in sorted(self.asked(text)))

    @cached_property
    def _weights(self) -> dict[str, float]:
        query = parse_query(self._corpus.analyzer, self._query)
        weights = query.weights(self._corpus.settings.ranking, self._corpus.statistics(query.terms))
        return dict(zip(query.labels, weights.tolist(), strict=True))
