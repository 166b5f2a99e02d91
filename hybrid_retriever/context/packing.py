"""Fills a budget of tokens with the best hits.

Each piece is counted once, by itself. A counter need not be additive, so the finished text is
counted again, and packed anew with less room if it is over.
"""

import functools
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from operator import attrgetter
from typing import cast

from hybrid_retriever import limits
from hybrid_retriever.context.deduplication import Repeats
from hybrid_retriever.context.excerpts import Excerpts
from hybrid_retriever.context.sources import SEPARATOR, Context, Source, header, quote, source_of
from hybrid_retriever.documents import Hit, Passage, unshare_metadata
from hybrid_retriever.errors import InputError
from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.store.segment import Entry
from hybrid_retriever.text.boundaries import Span, sentence_over
from hybrid_retriever.text.tokens import cautious_tokens
from hybrid_retriever.timing import stage

MOST_TOKENS = 100_000_000
WIDEST_GAP = 200  # characters of white space between passages that still count as adjacent
LEAST_FRAGMENT = 30  # tokens; with less room, part of a sentence is not worth adding
MOST_MISFITS = 4  # a long sentence or row may leave room that the next hits can use
MOST_REPEATS = 200  # to search past; what ranks behind a flood of copies is not worth its cost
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

    @stage("packing")
    def pack(self, hits: Sequence[Hit]) -> tuple[Context, bool]:
        """The context, and whether more hits would add nothing to it."""
        room = self._budget - self._overhead
        for attempt in count():
            sources, spent, is_full = self._fill(hits, room)
            text = SEPARATOR.join(self._header(each) + quote(each.text) for each in sources)
            if (tokens := self._count(text)) <= self._budget:
                break
            room = min(spent * self._budget // tokens, room - 2**attempt)
        unshare_metadata(sources)
        return Context(text, sources, tokens), is_full

    def _fill(self, hits: Sequence[Hit], room: int) -> tuple[list[Source], int, bool]:
        """Take hits in order. One that does not fit is cut short, and is usually the last."""
        taken: defaultdict[str, list[Source]] = defaultdict(list)  # by document, in text order
        repeats = Repeats(self._excerpts.asked)
        spent = skipped = misfits = 0
        for rank, hit in enumerate(hits, 1):
            others = taken[hit.id]
            news = (0, len(hit.text)) if _covers(others, hit) else repeats.news(hit)
            if news is None:
                skipped += 1
                continue
            if news != (0, len(hit.text)):
                hit = source_of(hit, rank, hit, hit.text, news)
            price = functools.partial(self._price, others)
            choices = self._choices(hit, rank, not others)
            whole = next((each for each in choices if price(each) <= room - spent), None)
            if source := whole or self._excerpt(hit, rank, price, room - spent):
                spent += price(source)
                self._merge(others, source)
                for headings, text in self._passages_in(hit, source):
                    repeats.add(hit, headings, text)
            misfits += not whole
            if misfits and (misfits == MOST_MISFITS or room - spent < LEAST_FRAGMENT):
                break
        sources = sorted((each for others in taken.values() for each in others), key=NUMBER)
        for number, source in enumerate(sources, 1):
            source.number = number
        return sources, spent, misfits > 0 or skipped > MOST_REPEATS

    def _choices(self, hit: Hit, number: int, is_new_document: bool) -> Iterator[Source]:
        """What could stand for `hit`, widest first."""
        if self._parent and is_new_document:
            top = Passage(0, 0, (), hit.page and 1, hit.lines and (1, 1))
            yield source_of(hit, number, top, self._entry(hit.id).text)
        reach = self._neighbours
        while reach:
            text, passages = self._entry(hit.id).text, self._entry(hit.id).passages
            at = bisect_right(passages, hit.start, key=START) - 1
            first, last = passages[max(0, at - reach)], passages[min(at + reach, len(passages) - 1)]
            stretch = text[first.start : max(last.end, hit.end)]
            yield source_of(hit, number, first, stretch)
            reach //= 2
        if hit.page and hit.text[:1].islower():
            yield from self._from_page_before(hit, number)
        yield source_of(hit, number, hit, hit.text)

    def _from_page_before(self, hit: Hit, number: int) -> Iterator[Source]:
        """`hit`, with the start of its first sentence, if that is on the page before."""
        text, passages = self._entry(hit.id).text, self._entry(hit.id).passages
        before = passages[max(0, bisect_left(passages, hit.start, key=START) - 1)]
        page_end = text.find("\f", before.start, min(before.end, hit.start))
        if page_end >= 0 and (sentence := sentence_over(text, page_end)):
            stretch = text[before.start : hit.end]
            span = (max(0, sentence[0] - before.start), len(stretch))
            yield source_of(hit, number, before, stretch, span)

    def _passages_in(self, hit: Hit, source: Source) -> list[tuple[tuple[str, ...], str]]:
        """The headings and text of each."""
        if hit.start <= source.start and source.end <= hit.end:
            return [(hit.headings, source.text)]
        text, passages = self._entry(hit.id).text, self._entry(hit.id).passages
        first, last = (bisect_left(passages, at, key=START) for at in (source.start, source.end))
        return [(each.headings, text[each.start : each.end]) for each in passages[first:last]]

    def _excerpt(
        self, hit: Hit, number: int, price: Callable[[Source], int], room: int
    ) -> Source | None:
        def fits(span: Span) -> bool:
            return price(source_of(hit, number, hit, hit.text, span)) <= room

        in_pieces = number == 1 or room >= LEAST_FRAGMENT
        span = self._excerpts.best(hit.text, fits, in_pieces)
        return source_of(hit, number, hit, hit.text, span) if span else None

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
            best, text = min(*touching, source, key=NUMBER), self._entry(source.id).text
            source = source_of(best, best.number, first, text[first.start : end])
        insort(others, source, key=START)

    def _header(self, source: Source) -> str:
        """Under a tight budget the label gives way to the text, and then a table's header."""
        columns = source.table_header and quote(source.table_header) + "\n"
        for label in (source.label, ""):
            if 2 * self._count(full := header(source.number, label) + columns) <= self._budget:
                return full
        return header(source.number)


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
