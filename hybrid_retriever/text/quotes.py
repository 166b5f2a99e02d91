"""Finds a quoted passage in its document, and measures how much of it other stretches hold.

White space is ignored: it changes when a text is copied, and lies between passages.
"""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.text.boundaries import Span

MOST_PLACES = 1000  # of one quote; so common a text marks no passage


class QuoteFinder:
    """A document's text. A place in it is the offsets of its characters, without white space."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._without_spaces = _without_spaces(text)
        characters = np.frombuffer(text.encode("utf-32-le"), "<u4")
        spaces = [ord(character) for character in set(text) if character.isspace()]
        self._offsets = np.flatnonzero(~np.isin(characters, spaces))

    def places(self, quote: str = "", span: Span | None = None) -> list[Array]:
        """Where `quote` is, or `span`. With both, `span` counts only while it holds the quote."""
        quote = _without_spaces(quote)
        if span and span[1] <= len(self._text):
            first, last = self._offsets.searchsorted(span)
            if first < last and quote in ("", self._without_spaces[first:last]):
                return [self._offsets[first:last].copy()]
        if not quote:
            return []
        whole_words = list(islice(filter(self._is_whole, self._matches(quote)), MOST_PLACES))
        found = whole_words or islice(self._matches(quote), MOST_PLACES)
        return [place.copy() for place in found]  # a view would keep all the offsets alive

    def _matches(self, quote: str) -> Iterator[Array]:
        at = self._without_spaces.find(quote)
        while at >= 0:
            yield self._offsets[at : at + len(quote)]
            at = self._without_spaces.find(quote, at + 1)

    def _is_whole(self, place: Array) -> bool:
        """The answer "art" is not in "party", if the word itself is there too."""
        edges = (place[0], place[-1] + 1)
        return not any(
            0 < at < len(self._text) and self._text[at - 1 : at + 1].isalnum() for at in edges
        )


def first_ranks(place: Array, ranked: Iterable[tuple[int, Span]]) -> Array:
    """For each character of `place`, the best rank of a span that holds it, or else infinity."""
    ranks = np.full(len(place), np.inf)
    for rank, span in ranked:
        first, last = place.searchsorted(span)
        ranks[first:last] = np.minimum(ranks[first:last], rank)
    return ranks


def _without_spaces(text: str) -> str:
    return "".join(text.split())
