"""Fills a budget of tokens with the best hits.

Each source is counted once, by itself. A counter need not be additive, so the finished text is
counted again, and packed anew with less room if it is over.
"""

import copy
import functools
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, count
from operator import attrgetter
from typing import cast

import regex

from hybrid_retriever import limits
from hybrid_retriever.context.deduplication import Deduplicator
from hybrid_retriever.context.sources import Context, Source, corrections_note, source_of
from hybrid_retriever.documents import Hit, Passage, unshare_metadata
from hybrid_retriever.errors import InputError
from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.search.highlighting import Highlighter
from hybrid_retriever.search.query_rewriting import Query
from hybrid_retriever.store.segment import Entry
from hybrid_retriever.text.boundaries import Span, sentence_over
from hybrid_retriever.text.outline import without_anchors
from hybrid_retriever.text.tokens import cautious_tokens
from hybrid_retriever.timing import stage

SEPARATOR = "\n\n"
MOST_TOKENS = 100_000_000
WIDEST_GAP = 200  # characters of white space between passages that still count as adjacent
LEAST_FRAGMENT = 30  # tokens; with less room, part of a sentence is not worth adding
MOST_TOO_LONG = 4  # hits that do not fit; a long sentence or row may leave room for the next
MOST_DUPLICATES = 200  # to skip; searching past more copies than this costs too much
START, END, NUMBER = map(attrgetter, ("start", "end", "number"))
PLACE = attrgetter("id", "start")

# A source begins with "[n]" at the start of a line. These match whatever could pass for that.
BLANK = r"[[\s\p{C}\p{M}\p{Default_Ignorable_Code_Point}\u2800]--[\n-\r\x1c-\x1e\x85\u2028\u2029]]"
BRACKETED = rf"(?P<number>[\[［【](?:{BLANK}*+\p{{N}})++{BLANK}*+)(?=[\]］】])"
NUMBER_ANYWHERE = regex.compile(BRACKETED, regex.VERSION1)
NUMBER_OPENING_LINE = regex.compile(
    rf"(?<![^\n-\r\x1c-\x1e\x85\u2028\u2029]){BLANK}*+\K{BRACKETED}", regex.VERSION1
)
ESCAPED = r"\\\g<number>\\"  # as in Markdown: \[2\]


class Packer:
    """The settings of one context, and what it has read and counted so far."""

    def __init__(
        self,
        corpus: Corpus,
        query: Query,
        max_tokens: int,
        count_tokens: Callable[[str], int] | None,
        neighbours: int,
        parent: bool,
    ) -> None:
        counter = cautious_tokens if count_tokens is None else count_tokens
        self._count = functools.cache(functools.partial(_checked_count, counter))
        self._escape = functools.cache(_escaped)
        self._overhead = self._count("")  # special tokens, which the whole text pays for once
        self._budget = limits.whole_number("max_tokens", max_tokens, self._overhead, MOST_TOKENS)
        self._neighbours = limits.whole_number("neighbours", neighbours, least=0)
        self._parent = parent
        self.likely_hits = max(10, self._budget // 100)  # enough to fill most budgets
        self._entry = functools.cache(lambda id: cast(Entry, corpus.entry(id)))
        self._highlighter = Highlighter(corpus, [query])

    @stage("packing")
    def pack(self, hits: Sequence[Hit]) -> tuple[Context, bool]:
        """The context, and whether more hits would add nothing to it."""
        self.hits = hits
        corrections = dict(hits[0].corrections) if hits else {}
        notes = [corrections_note(corrections)] if corrections else []
        self._room = self._budget - self._overhead - sum(map(self._tokens, notes))
        for attempt in count():
            sources, spent, is_full = self._fill(hits, self._room)
            blocks = [self._header(each) + self._escape(each.text) for each in sources]
            text = SEPARATOR.join([*notes, *blocks]) if blocks else ""
            if (tokens := self._count(text)) <= self._budget:
                break
            self._room = min(spent * self._budget // tokens, self._room - 2**attempt)
        unshare_metadata(sources)
        return Context(text, sources, tokens, corrections=corrections), is_full

    def outcome_of(self, passage: Hit, context: Context) -> tuple[int | None, str]:
        """The number of `passage` in the `context` that was packed last, if any, and the reason."""
        name, place = f"a context of {self._budget:,} tokens", PLACE(passage)
        for source in context.sources:
            overlaps = source.start < passage.end and passage.start < source.end
            if source.id == passage.id and overlaps:
                is_whole = passage.text.strip() in source.text
                cut = "" if is_whole else f", cut to {source.start}-{source.end}"
                return source.number, f"source {source.number} of {name}{cut}"
        if place in map(PLACE, self._duplicates):
            return None, f"left out of {name}, as it repeats a better hit"
        if place not in (places := list(map(PLACE, self.hits))):
            return None, f"not in {name}, which was packed from the first {len(places)} hits"
        unlimited = copy.copy(self)
        unlimited._budget = MOST_TOKENS
        needed = unlimited._fill(self.hits[: places.index(place) + 1], MOST_TOKENS)[1]
        needed += self._budget - self._room  # what is spent on other things than sources
        return None, f"left out of {name}, for lack of room; it needs about {needed:,}"

    def _fill(self, hits: Sequence[Hit], room: int) -> tuple[list[Source], int, bool]:
        """Take hits in order. One that does not fit is cut short, and is usually the last."""
        taken: defaultdict[str, list[Source]] = defaultdict(list)  # by document, in text order
        seen, numbers = Deduplicator(self._highlighter.query_terms_in), count(1)
        spent = too_long = 0
        self._duplicates: list[Hit] = []
        for rank, hit in enumerate(hits, 1):
            others = taken[hit.id]
            unseen = (0, len(hit.text)) if _covers(others, hit) else seen.unseen_span(hit)
            if unseen is None:
                self._duplicates.append(hit)
                continue
            hit = source_of(hit, hit, hit.text, unseen)
            hit.number = rank
            fits = functools.partial(self._fits, others, room - spent)
            whole = next(filter(fits, self._expansions(hit, not others)), None)
            for source in whole or self._excerpt(hit, others, room - spent):
                spent += self._added_tokens(others, source)
                source.number = next(numbers)
                self._merge(others, source)
                for headings, text in self._passages_in(hit, source):
                    seen.add(hit, headings, text)
            too_long += not whole
            if too_long and (too_long == MOST_TOO_LONG or room - spent < LEAST_FRAGMENT):
                break
        sources = sorted((each for others in taken.values() for each in others), key=NUMBER)
        for number, source in enumerate(sources, 1):
            source.number = number
        return sources, spent, too_long > 0 or len(self._duplicates) > MOST_DUPLICATES

    def _expansions(self, hit: Source, is_new_document: bool) -> Iterator[list[Source]]:
        """The sources that could be shown for `hit`, widest first."""
        if self._parent and is_new_document:  # cited as a whole, and not by its first section
            top = Passage(0, 0, (), hit.page and 1, hit.lines and (1, 1))
            yield [source_of(hit, top, self._entry(hit.id).text)]
        reach = self._neighbours
        while reach:
            passages = self._entry(hit.id).passages
            at = bisect_right(passages, hit.start, key=START) - 1
            sections = self._by_section(hit, passages[max(0, at - reach) : at + reach + 1])
            yield sorted(sections, key=lambda each: not _covers([each], hit))  # its own first
            reach //= 2
        if hit.page and hit.text[:1].islower():
            yield from self._from_page_before(hit)
        yield [hit]

    def _by_section(self, hit: Source, passages: Sequence[Passage]) -> list[Source]:
        """Consecutive passages of `hit`'s document, as one source for each section and page."""
        text, runs = self._entry(hit.id).text, [passages[0]]
        for passage in passages[1:]:
            if _can_merge(text, runs[-1], passage):
                runs[-1] = runs[-1]._replace(end=max(runs[-1].end, passage.end))
            else:
                runs.append(passage)
        return [source_of(hit, run, text[run.start : run.end]) for run in runs]

    def _from_page_before(self, hit: Source) -> Iterator[list[Source]]:
        """`hit`, with the start of its first sentence, if that is on the page before."""
        text, passages = self._entry(hit.id).text, self._entry(hit.id).passages
        before = passages[max(0, bisect_left(passages, hit.start, key=START) - 1)]
        page_end = text.find("\f", before.start, min(before.end, hit.start))
        if page_end >= 0 and (sentence := sentence_over(text, page_end)):
            stretch = text[before.start : hit.end]
            span = (max(0, sentence[0] - before.start), len(stretch))
            yield [source_of(hit, before, stretch, span)]

    def _passages_in(self, hit: Hit, source: Source) -> list[tuple[tuple[str, ...], str]]:
        """The headings and text of each."""
        if hit.start <= source.start and source.end <= hit.end:
            return [(hit.headings, source.text)]
        text, passages = self._entry(hit.id).text, self._entry(hit.id).passages
        first, last = (bisect_left(passages, at, key=START) for at in (source.start, source.end))
        return [(each.headings, text[each.start : each.end]) for each in passages[first:last]]

    def _excerpt(self, hit: Source, others: list[Source], room: int) -> list[Source]:
        def fits(span: Span) -> bool:
            return self._added_tokens(others, source_of(hit, hit, hit.text, span)) <= room

        may_cut_sentence = hit.number == 1 or room >= LEAST_FRAGMENT
        span = self._highlighter.best_span(hit.text, fits, may_cut_sentence)
        return [source_of(hit, hit, hit.text, span)] if span else []

    def _fits(self, others: list[Source], room: int, sources: list[Source]) -> bool:
        totals = accumulate(self._added_tokens(others, each) for each in sources)
        return all(total <= room for total in totals)

    def _added_tokens(self, others: list[Source], source: Source) -> int:
        """What `source` adds to `others`, which are the sources of its document."""
        mergeable = self._mergeable(others, source)
        added = 0
        if not mergeable or source.start < mergeable[0].start:
            added += max(1, self._tokens(SEPARATOR + self._header(source)))  # 0 would never fill
        at = source.start
        for other in mergeable:
            if other.start > source.start:  # the two become one, under the first one's header
                added -= self._tokens(SEPARATOR + self._header(other))
                added += self._tokens(source.text[at - source.start : other.start - source.start])
            at = max(at, other.end)
        return added + self._tokens(source.text[at - source.start :])

    def _tokens(self, text: str) -> int:
        """A text far beyond the budget is not counted to its end."""
        size = 8 * (self._budget + 1)
        while size < len(text):
            if self._count(text[:size]) > 2 * self._budget:
                return MOST_TOKENS + 1
            size *= 4
        return self._count(self._escape(text)) - self._overhead

    def _mergeable(self, others: list[Source], source: Source) -> list[Source]:
        first = bisect_left(others, source.start - WIDEST_GAP, key=END)
        last = bisect_right(others, source.end + WIDEST_GAP, key=START)
        if first == last:
            return []
        text = self._entry(source.id).text
        return [other for other in others[first:last] if _can_merge(text, other, source)]

    def _merge(self, others: list[Source], source: Source) -> None:
        if mergeable := self._mergeable(others, source):
            at = bisect_left(others, mergeable[0].start, key=START)
            del others[at : at + len(mergeable)]
            first, end = min(mergeable[0], source, key=START), max(mergeable[-1].end, source.end)
            best, text = min(*mergeable, source, key=NUMBER), self._entry(source.id).text
            source = source_of(best, first, text[first.start : end])
        insort(others, source, key=START)

    def _header(self, source: Source) -> str:
        """Under a tight budget the label gives way to the text, and then a table's header."""
        columns = source.table_header and _escaped(source.table_header) + "\n"
        for label in (source.label, ""):
            full = _numbered(source.number, label) + columns
            if 2 * self._count(full) <= self._room + self._overhead:
                return full
        return _numbered(source.number)


def _can_merge(text: str, one: Passage | Source, other: Passage | Source) -> bool:
    """Whether they overlap, or adjoin within one section and page, so that one label cites both."""
    start, end = min(one.end, other.end), max(one.start, other.start)
    is_same_section = (one.headings, one.anchor) == (other.headings, other.anchor)
    gap = text[start:end]
    return start > end or (is_same_section and not gap.strip() and "\f" not in gap)


def _covers(others: list[Source], hit: Hit) -> bool:
    at = bisect_right(others, hit.start, key=START)
    return at > 0 and others[at - 1].end >= hit.end


def _numbered(number: int, label: str = "") -> str:
    return f"[{number}] {NUMBER_ANYWHERE.sub(ESCAPED, label)}".rstrip() + "\n"


def _escaped(text: str) -> str:
    """`text`, with no anchors, and no line that reads as the start of a source."""
    return str(NUMBER_OPENING_LINE.sub(ESCAPED, without_anchors(text)))


def _checked_count(count_tokens: Callable[[str], int], text: str) -> int:
    tokens = count_tokens(text) if callable(count_tokens) else None
    if tokens is None or not hasattr(tokens, "__index__") or tokens < 0:
        raise InputError(
            "count_tokens must be a function from a text to a whole number, "
            "such as lambda text: len(tokenizer.encode(text))"
        )
    return int(tokens)
