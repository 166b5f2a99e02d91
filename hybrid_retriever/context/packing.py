"""Fills a budget of tokens with the best hits.

Each piece is counted once, by itself. A counter need not be additive, so the finished text is
counted again, and packed anew with less room if it is over.
"""

import dataclasses
import functools
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from operator import attrgetter
from typing import cast

from hybrid_retriever import limits
from hybrid_retriever.context.excerpts import Excerpts
from hybrid_retriever.context.repeats import Repeats
from hybrid_retriever.context.sources import SEPARATOR, Context, Source, header, quote
from hybrid_retriever.documents import Hit, Passage
from hybrid_retriever.errors import InputError
from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.store.segment import Entry
from hybrid_retriever.text.pieces import Span
from hybrid_retriever.text.tokens import cautious_tokens

MOST_TOKENS = 100_000_000
WIDEST_GAP = 200  # characters of white space between passages that still count as adjacent
LEAST_FRAGMENT = 50  # tokens; with less room, part of a sentence is not worth adding
START, END, NUMBER = map(attrgetter, ("start", "end", "number"))


class Packer:
    """The settings of one context, and what it has read and counted so far."""

    def __init__(
        self,
        corpus: Corpus,
        query: str,
        max_tokens: int,
        count_tokens: Callable[[str], int] | None,
        neighbours: int,
        parent: bool,
    ) -> None:
        counter = cautious_tokens if count_tokens is None else count_tokens
        self._count = functools.cache(functools.partial(_checked_count, counter))
        self._overhead = self._count("")  # special tokens, which the whole text pays for once
        self._budget = limits.whole_number("max_tokens", max_tokens, self._overhead, MOST_TOKENS)
        self._neighbours = limits.whole_number("neighbours", neighbours, least=0)
        self._parent = parent
        self._entry = functools.cache(lambda id: cast(Entry, corpus.entry(id)))
        self._excerpts = Excerpts(corpus, query)

    def pack(self, hits: Sequence[Hit]) -> tuple[Context, bool]:
        """The context, and whether the budget ran out before the hits did."""
        room = self._budget - self._overhead
        for attempt in count():
            sources, spent, is_full = self._fill(hits, room)
            text = SEPARATOR.join(self._header(each) + quote(each.text) for each in sources)
            if (tokens := self._count(text)) <= self._budget:
                break
            room = min(spent * self._budget // tokens, room - 2**attempt)
        return Context(text, sources, tokens), is_full

    def _fill(self, hits: Sequence[Hit], room: int) -> tuple[list[Source], int, bool]:
        """Take hits in order. The first that does not fit is cut short, and is the last."""
        taken: defaultdict[str, list[Source]] = defaultdict(list)  # by document, in text order
        repeats = Repeats(self._excerpts.asked)
        spent, is_full = 0, False
        for rank, hit in enumerate(hits, 1):
            others = taken[hit.id]
            news = (0, len(hit.text)) if _covers(others, hit) else repeats.news(hit)
            if news is None:
                continue
            if news != (0, len(hit.text)):
                hit = self._part(hit, news, rank)
            price = functools.partial(self._price, others)
            choices = (self._source(hit, span, rank) for span in self._spans(hit, not others))
            whole = next((each for each in choices if price(each) <= room - spent), None)
            if source := whole or self._excerpt(hit, rank, price, room - spent):
                spent += price(source)
                self._merge(others, source)
            if not whole:
                is_full = True
                break
            for headings, text in self._passages_in(hit, whole):
                repeats.add(hit, headings, text)
        sources = sorted((each for others in taken.values() for each in others), key=NUMBER)
        for number, source in enumerate(sources, 1):
            source.number = number
        return sources, spent, is_full

    def _spans(self, hit: Hit, is_new_document: bool) -> Iterator[Passage]:
        """What could stand for `hit`, widest first."""
        if self._parent and is_new_document:
            yield Passage(0, len(self._entry(hit.id).text), (), hit.page and 1)
        reach = self._neighbours
        while reach:
            passages = self._entry(hit.id).passages
            at = bisect_left(passages, hit.start, key=START)
            last = passages[min(at + reach, len(passages) - 1)]
            yield passages[max(0, at - reach)]._replace(end=max(last.end, hit.end))
            reach //= 2
        yield Passage(hit.start, hit.end, hit.headings, hit.page)

    def _source(self, hit: Hit, span: Passage, number: int) -> Source:
        start, end, headings, page = span
        if hit.start <= start <= end <= hit.end:
            text = hit.text[start - hit.start : end - hit.start]
        else:
            text = self._entry(hit.id).text[start:end]
        place = (text, start, end, hit.title, hit.metadata, headings, page)
        return Source(hit.id, *place, hit.score, hit.legs, number)

    def _part(self, hit: Hit, span: Span, number: int) -> Source:
        start, end = (hit.start + at for at in span)
        return self._source(hit, Passage(start, end, hit.headings, hit.page), number)

    def _passages_in(self, hit: Hit, source: Source) -> list[tuple[tuple[str, ...], str]]:
        """The headings and text of each."""
        if source.text == hit.text:
            return [(hit.headings, hit.text)]
        text, passages = self._entry(hit.id).text, self._entry(hit.id).passages
        first, last = (bisect_left(passages, at, key=START) for at in (source.start, source.end))
        return [(each.headings, text[each.start : each.end]) for each in passages[first:last]]

    def _excerpt(
        self, hit: Hit, number: int, price: Callable[[Source], int], room: int
    ) -> Source | None:
        def fits(span: Span) -> bool:
            return price(self._part(hit, span, number)) <= room

        in_pieces = number == 1 or room >= LEAST_FRAGMENT
        span = self._excerpts.best(hit.text, fits, in_pieces)
        return self._part(hit, span, number) if span else None

    def _price(self, others: list[Source], source: Source) -> int:
        """What `source` adds to those of its document."""
        touching = self._touching(others, source)
        price = 0
        if not touching or source.start < touching[0].start:
            price += self._cost(SEPARATOR + self._header(source))
        at = source.start
        for other in touching:
            if other.start > source.start:  # the two become one, under the first one's header
                price -= self._cost(SEPARATOR + self._header(other))
                price += self._cost(source.text[at - source.start : other.start - source.start])
            at = max(at, other.end)
        return price + self._cost(source.text[at - source.start :])

    def _cost(self, text: str) -> int:
        """A text far beyond the budget is not counted to its end."""
        size = 8 * (self._budget + 1)
        while size < len(text):
            if self._count(text[:size]) > 2 * self._budget:
                return MOST_TOKENS + 1
            size *= 4
        return self._count(quote(text)) - self._overhead

    def _touching(self, others: list[Source], source: Source) -> list[Source]:
        """Those that overlap `source`, or have only white space between it and them."""
        first = bisect_left(others, source.start - WIDEST_GAP, key=END)
        last = bisect_right(others, source.end + WIDEST_GAP, key=START)
        if first == last:
            return []
        text = self._entry(source.id).text
        return [
            other
            for other in others[first:last]
            if not text[min(other.end, source.end) : max(other.start, source.start)].strip()
        ]

    def _merge(self, others: list[Source], source: Source) -> None:
        if touching := self._touching(others, source):
            at = bisect_left(others, touching[0].start, key=START)
            del others[at : at + len(touching)]
            first, end = min(touching[0], source, key=START), max(touching[-1].end, source.end)
            source = dataclasses.replace(
                min(*touching, source, key=NUMBER),
                text=self._entry(source.id).text[first.start : end],
                start=first.start,
                end=end,
                headings=first.headings,
                page=first.page,
            )
        insort(others, source, key=START)

    def _header(self, source: Source) -> str:
        """Under a tight budget the number stands alone, to leave room for the text."""
        full = header(source.number, source.label)
        return full if 2 * self._count(full) <= self._budget else header(source.number)


def _covers(others: list[Source], hit: Hit) -> bool:
    at = bisect_right(others, hit.start, key=START)
    return at > 0 and others[at - 1].end >= hit.end


def _checked_count(count_tokens: Callable[[str], int], text: str) -> int:
    tokens = count_tokens(text) if callable(count_tokens) else None
    if tokens is None or not hasattr(tokens, "__index__") or tokens < 0:
        raise InputError(
            "count_tokens must be a function from a text to a whole number, "
            "such as lambda text: len(tokenizer.encode(text))"
        )
    return int(tokens)
