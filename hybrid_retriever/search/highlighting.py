"""Finds a query's words in a text, and the part of the text that answers it best."""

import functools
import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, compress
from operator import not_
from typing import Generic, TypeVar

import regex

from hybrid_retriever.parallel import cached_property
from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.search.query_rewriting import Query
from hybrid_retriever.text.analyzers import TOKEN, UNSPACED, Analyzer
from hybrid_retriever.text.boundaries import LINE, SENTENCE, STOP, WORD, Span
from hybrid_retriever.text.outline import body_start

T = TypeVar("T")

SNIPPET_CHARACTERS = 240  # a whole sentence may have twice as many
MOST_CACHED, LONGEST_CACHED = 1 << 16, 200  # words, and the characters of one
PART = regex.compile(  # of an identifier, or of text without spaces
    rf"{UNSPACED}\p{{M}}*|\d+|\p{{Lu}}+(?!\p{{Ll}})|\p{{Lu}}?[[\p{{L}}\p{{M}}]--\p{{Lu}}--{UNSPACED}]+",
    regex.VERSION1,
)
HEADINGS = re.compile(r"(?:\s*+(?:#{1,6} .*+|.++\n([=\-~^*])\1{2,}\r?)\n)*")
ENDS_SENTENCE = regex.compile(rf"{STOP}\Z")


class Highlighter:
    """Hits keep theirs, so it holds no index, and does nothing until it is asked."""

    def __init__(self, corpus: Corpus, phrasings: Sequence[Query]) -> None:
        self._analyzer, self._ranking = corpus.analyzer, corpus.settings.ranking
        self._queries = [(query.keywords, query.statistics) for query in phrasings]

    def matches(self, text: str) -> list[Span]:
        spans: list[Span] = []
        words, at = text.split(), 0
        has_no_term = map(self._terms.isdisjoint, self._terms_of(words))
        for word in compress(words, map(not_, has_no_term)):
            at = text.index(word, at)
            while text[at - 1 : at].strip() or text[at + len(word) : at + len(word) + 1].strip():
                at = text.index(word, at + 1)  # that was inside another word
            for start, end in self._spans_in(word):
                is_joined = spans and text[spans[-1][1] : at + start] in ("", "_", "-")
                spans.append((spans.pop()[0] if is_joined else at + start, at + end))
            at += len(word)
        return spans

    def snippet(self, text: str, is_code: bool) -> str:
        """The best sentence; or the best row or line, with as many around it as fit."""
        body = 0 if is_code else HEADINGS.match(text, body_start(text)).end()  # type: ignore[union-attr]
        within = (body if text[body:].strip() else 0, len(text))
        for pattern in (LINE, WORD) if is_code else (SENTENCE, LINE, WORD):
            spans = self._widening_spans(text, pattern, within)
            start, end = within = spans[0] if spans else (0, 0)
            is_sentence = pattern is SENTENCE and ENDS_SENTENCE.search(text, start, end)
            if not spans or (is_sentence and end - start <= 2 * SNIPPET_CHARACTERS):
                break
            if fitting := [each for each in spans if each[1] - each[0] <= SNIPPET_CHARACTERS]:
                return text[slice(*fitting[-1])]
        return text[slice(*within)]

    def best_span(
        self, text: str, fits: Callable[[Span], bool], may_cut_sentence: bool
    ) -> Span | None:
        """The best sentence and as many around it as fit. Or else, if allowed, a part of it."""
        within = (0, len(text))
        for pattern in (SENTENCE, LINE, WORD) if may_cut_sentence else (SENTENCE,):
            if not (spans := self._widening_spans(text, pattern, within)):
                break
            if fitting := bisect_left(spans, True, key=lambda span: not fits(span)):
                return spans[fitting - 1]
            within = spans[0]
        return None

    def query_terms_in(self, text: str) -> frozenset[str]:
        """Stop words are left out."""
        return self._terms.intersection(chain.from_iterable(self._terms_of(text.split())))

    @cached_property
    def _terms(self) -> frozenset[str]:
        return frozenset(self._weights)

    @cached_property
    def _weights(self) -> dict[str, float]:
        return {
            term: weight
            for keywords, statistics in reversed(self._queries)
            for term, weight in zip(
                keywords.labels, keywords.weights(self._ranking, statistics).tolist(), strict=True
            )
            if weight
        }

    def _terms_of(self, words: list[str]) -> Iterator[tuple[str, ...]]:
        return map(_by_word(_terms, self._analyzer).__getitem__, words)

    def _spans_in(self, word: str) -> list[Span]:
        """What matches in a word, without punctuation. Of an identifier, the parts that do."""
        spans: list[Span] = []
        lacks = self._terms.isdisjoint
        for (token, terms), *parts in _by_word(_tokens_with_parts, self._analyzer)[word]:
            if not lacks(terms):
                spans += [part for part, terms in parts if not lacks(terms)] or [token]
        return spans or [(0, len(word))]

    def _widening_spans(self, text: str, pattern: regex.Pattern, within: Span) -> list[Span]:
        """The best piece, then ever wider spans: two pieces onwards for each one backwards."""
        # Else `regex` gives up the GIL for each piece, and waits for it behind other threads.
        if not (pieces := [m.span() for m in pattern.finditer(text, *within, concurrent=False)]):
            return []
        terms = (self.query_terms_in(text[start:end]) for start, end in pieces)
        scores = [math.fsum(map(self._weights.__getitem__, each)) for each in terms]
        first = last = scores.index(max(scores))
        spans = [pieces[first]]
        while len(spans) < len(pieces):
            if first and (last + 1 == len(pieces) or len(spans) % 3 == 2):
                first -= 1
            else:
                last += 1
            spans.append((pieces[first][0], pieces[last][1]))
        return spans


def _terms(analyzer: Analyzer, word: str) -> tuple[str, ...]:
    return tuple(term for chunk in analyzer.chunks(word) for term, _ in analyzer.terms(chunk))


def _tokens_with_parts(analyzer: Analyzer, word: str) -> list[list[tuple[Span, tuple[str, ...]]]]:
    """Each token and then its parts, with their terms."""
    terms_of = _by_word(_terms, analyzer)
    return [
        [(each.span(), terms_of[each[0]]) for each in (token, *PART.finditer(word, *token.span()))]
        for token in TOKEN.finditer(word)
    ]


class _WordCache(dict[str, T], Generic[T]):
    """It is asked for every word of every hit, and is twice as fast as `lru_cache`."""

    def __init__(self, analyse: Callable[[Analyzer, str], T], analyzer: Analyzer) -> None:
        self._analyse = functools.partial(analyse, analyzer)

    def __missing__(self, word: str) -> T:
        if len(self) >= MOST_CACHED:
            self.clear()
        result = self._analyse(word)
        return self.setdefault(word, result) if len(word) <= LONGEST_CACHED else result


_by_word = functools.lru_cache(8)(_WordCache)
