"""Splits documents into passages that fit the model's window, with their title and headings."""

import functools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import pairwise

from semantic_text_splitter import MarkdownSplitter, TextSplitter

from hybrid_retriever.documents import Document, Passage
from hybrid_retriever.text import definitions, outline
from hybrid_retriever.text.boundaries import SENTENCE, WORD, Span, lead_in, sentence_over
from hybrid_retriever.text.tables_of_contents import with_contents

# A text of a page or two is about one thing, and ranks best in as few pieces as possible. A long
# one is about many, and small passages let a context hold more of the right ones. In between, the
# part that has large passages shrinks as the text grows.
SHORT_DOCUMENT_TOKENS = 1024
LONG_DOCUMENT_TOKENS = 2048
SMALL_PASSAGE_TOKENS = 200
STUB_TOKENS = 20  # so little, like a heading or "For example:", only leads in to what follows
MOST_CHARACTERS_PER_TOKEN = 12  # a tokenizer may read a megabyte without spaces as one unknown
# The splitter may scan all its input for each piece it cuts. Fed in blocks, it stays linear.
BLOCK_PASSAGES = 16
FIRST_BLOCK = (SHORT_DOCUMENT_TOKENS + 1) * MOST_CHARACTERS_PER_TOKEN  # holds any short document


def caption(title: str, headings: tuple[str, ...]) -> str:
    """What a passage is indexed with, beside its own text."""
    return " > ".join(dict.fromkeys(filter(None, (title, *headings)))) if headings else title


def keyword_fields(title: str, text: str, passage: Passage) -> tuple[str, str]:
    """What the keyword leg reads as a passage's title, and as its body."""
    prefix, body = caption(title, passage.headings), text[passage.start : passage.end]
    if passage == Passage(passage.start, passage.end):  # no structure, as most records have
        return prefix, outline.without_anchors(body)
    if passage.page:  # what runs over the page's end is found on its own page
        body = body.partition("\f")[0]
    if passage.is_contents:  # in a title so long, a word counts for little
        return f"{prefix}\n{body}", ""
    prefix = " ".join([prefix, *definitions.definition_marks(passage)])
    return prefix, f"{passage.table_header}\n{outline.without_anchors(body)}"


class Chunker:
    """`window` is what the model reads of a passage. With no `size`, the text's length decides."""

    def __init__(
        self,
        count_tokens: Callable[[str], int],
        window: int,
        size: int | None = None,
        overlap: int = 0,
    ) -> None:
        self.count_tokens = functools.lru_cache(64)(count_tokens)  # the splitter repeats itself
        self.window = window
        self.size = size
        self.overlap = overlap

    def split(self, document: Document) -> list[Passage]:
        """At least one passage; together they cover all but white space."""
        text = document.text
        if document.embedding is not None:
            return [Passage(0, len(text))]
        is_code = not document.markup and outline.ending_of(document) in definitions.CODE_ENDINGS
        if is_code and "\f" not in text:
            return self._split_code(document) or [Passage(0, 0)]
        tokens = self._measure(text, max(self.window, LONG_DOCUMENT_TOKENS))
        if tokens > self._capacity(document.title) or "\f" in text:
            passages = list(self._split_prose(document, tokens)) or [Passage(0, 0)]
        elif document.is_whole_file:  # a small file may be all contents
            passages = [Passage(0, len(text))]
        else:
            return [Passage(0, len(text))]
        return with_contents(document.title, text, passages) if document.markup else passages

    def encoder_input(self, document: Document, passage: Passage) -> str:
        """Empty for a passage that gets no vector."""
        text = document.text[passage.start : passage.end]
        return "" if passage.is_contents else self.encoder_input_of(document.title, passage, text)

    def encoder_input_of(self, title: str, passage: Passage, text: str) -> str:
        """`text` is the passage's own."""
        prefix = self._shorten(_prefix(title, passage))
        return f"{prefix}\n{outline.without_anchors(text.strip())}".strip()

    def _split_prose(self, document: Document, tokens: int) -> Iterator[Passage]:
        text = document.text
        tables = outline.find_tables(text) if document.markup else []
        headings = outline.find_headings(text, outline.syntax_of(document))
        for section in outline.sections(text, headings):
            room = self._section_capacity(document, section, tables)
            spans = self._spans if section.start else self._opening_spans
            for start, end in spans(document, section, room, tokens):
                header = outline.header_at(tables, start)
                yield section._replace(start=start, end=end, table_header=header)

    def _split_code(self, document: Document) -> list[Passage]:
        text = document.text
        found = definitions.find_definitions(text, outline.ending_of(document))
        fits = functools.partial(self._fits, text, room=self._capacity(document.title))
        passages: list[Passage] = []
        for section in definitions.code_sections(text, found, fits):
            room = self._capacity(_prefix(document.title, section))
            # A definition is about one thing, so it is cut like a short document.
            spans = self._spans(document, section, room, tokens=0)
            passages += (section._replace(start=start, end=end) for start, end in spans)
        return definitions.with_names(passages, found)

    def _section_capacity(
        self, document: Document, section: Passage, tables: list[outline.TableRows]
    ) -> int:
        first, last = (bisect_left(tables, (at,)) for at in (section.start, section.end))
        inside = [each for each in tables[max(0, first - 1) : last] if each.end > section.start]
        headers = {"", *(table.header for table in inside)}
        prefixes = (_prefix(document.title, section._replace(table_header=h)) for h in headers)
        return min(map(self._capacity, prefixes))

    def _shorten(self, prefix: str) -> str:
        """A caption gets at most half of the window. The keyword leg still reads all of it."""
        while len(prefix) > self.window // 8 and self.count_tokens(prefix) > self.window // 2:
            prefix = prefix[: len(prefix) * 3 // 4]
        return prefix

    def _capacity(self, prefix: str) -> int:
        """The most tokens that a passage may have beside `prefix`."""
        taken = self.count_tokens(self._shorten(prefix) + "\n") + 1 if prefix else 0
        return max(1, min(self.size or self.window, self.window - taken))

    def _measure(self, text: str, limit: int) -> int:
        """The size in tokens, exact up to `limit`."""
        at_least = len(text) // MOST_CHARACTERS_PER_TOKEN
        return at_least if at_least > limit else max(at_least, self.count_tokens(text.strip()))

    def _fits(self, text: str, start: int, end: int, room: int) -> bool:
        return self._measure(text[start:end], room) <= room

    def _spans(self, document: Document, section: Passage, room: int, tokens: int) -> list[Span]:
        """Cut one section of a document that has so many `tokens`."""
        text, is_short = document.text, tokens <= SHORT_DOCUMENT_TOKENS
        size = room if is_short or self.size else min(room, SMALL_PASSAGE_TOKENS)
        overlap = min(self.overlap, size // 2)
        spans = list(self._cut(document, section, size - overlap, is_short))
        if size < room:
            large = (LONG_DOCUMENT_TOKENS - tokens) / (LONG_DOCUMENT_TOKENS - SHORT_DOCUMENT_TOKENS)
            spans = self._join_small(text, spans, room - overlap, until=int(large * len(text)))
        if spans and (sentence := sentence_over(text, section.end)):
            spans[-1:] = self._extend_past_page_end(text, spans[-1], sentence, room)
        if overlap:  # not the splitter's own, which repeats starts and can crash
            spans[1:] = [
                (self._overlap_start(text, before, span, overlap, room), span[1])
                for before, span in pairwise(spans)
            ]
        return spans

    def _opening_spans(
        self, document: Document, section: Passage, room: int, tokens: int
    ) -> list[Span]:
        """Front matter says what a page is about. Alone, it would outrank the text that answers."""
        text = document.text
        body = min(outline.body_start(text), section.end) if document.markup else 0
        left = room - self._measure(text[:body], room) - 1 if body else 0
        if 4 * left < room or not text[body : section.end].strip():
            return self._spans(document, section, room, tokens)
        (_, end), *others = self._spans(document, section._replace(start=body), left, tokens)
        return [(0, end), *others]

    def _join_small(self, text: str, spans: list[Span], room: int, until: int) -> list[Span]:
        """Where there is room, join stubs, the halves of a row, and all that is before `until`."""
        joined = spans[:1]
        for start, end in spans[1:]:
            before = outline.without_anchors(text[slice(*joined[-1])])
            is_stub = self._measure(before, STUB_TOKENS) <= STUB_TOKENS
            is_wanted = start < until or is_stub or _cuts_a_row(text, joined[-1], start)
            if is_wanted and self._fits(text, joined[-1][0], end, room):
                start, _ = joined.pop()
            elif (lead := lead_in(text, *joined[-1])) and self._fits(
                text, lead.start("lead"), end, room
            ):
                joined[-1], start = (joined[-1][0], lead.start()), lead.start("lead")
            joined.append((start, end))
        return joined

    def _extend_past_page_end(self, text: str, last: Span, sentence: Span, room: int) -> list[Span]:
        """Extend a page's last passage to its sentence's end, or make the sentence a passage."""
        if self._fits(text, last[0], sentence[1], room):
            return [(last[0], sentence[1])]
        if sentence[0] > last[0] and self._fits(text, *sentence, room):
            return [(last[0], last[0] + len(text[last[0] : sentence[0]].rstrip())), sentence]
        return [last]

    def _overlap_start(self, text: str, before: Span, span: Span, overlap: int, room: int) -> int:
        """Reach back over the last sentences of `before` or, if none fits, its last words."""

        def fits(start: int) -> bool:
            limits = ((before[1], overlap), (span[1], room))
            return all(self._fits(text, start, end, most) for end, most in limits)

        for pattern in (SENTENCE, WORD):
            starts: list[int] = [match.start() for match in pattern.finditer(text, *before)][1:]
            if (at := bisect_left(starts, True, key=fits)) < len(starts):
                return starts[at]
        return span[0]

    def _cut(
        self, document: Document, section: Passage, room: int, is_short: bool
    ) -> Iterator[Span]:
        start, reach = section.start, max(FIRST_BLOCK, BLOCK_PASSAGES * room)
        while start < section.end:
            end = min(start + reach, section.end)
            block = document.text[start:end]
            # Markdown's rules keep fenced code whole, but they cut long prose in mid-sentence, at
            # inline markup and in indented paragraphs.
            is_markdown = document.markup and (is_short or bool(outline.FENCE.search(block)))
            target = self._target_size(block, room) if end == section.end else room
            splitter = (MarkdownSplitter if is_markdown else TextSplitter).from_callback(
                lambda piece: self._measure(piece, room),
                capacity=(target, room),
            )
            pieces = splitter.chunk_indices(block)
            if end < section.end and pieces and pieces[-1][0] > 0:
                end = start + pieces.pop()[0]  # the block's edge cut it: it opens the next block
            yield from ((start + at, start + at + len(piece)) for at, piece in pieces)
            start, reach = end, BLOCK_PASSAGES * max([room, *(len(piece) for _, piece in pieces)])

    def _target_size(self, text: str, room: int) -> int:
        """Aim at equal pieces, so that a text just over the limit leaves no stub."""
        tokens = self._measure(text, 4 * room)
        pieces = math.ceil(tokens / room)
        return tokens // pieces if 0 < pieces <= 4 else room


def split_each(
    new_chunker: Callable[[], Chunker], documents: list[Document]
) -> list[list[Passage]]:
    """In a form that a worker process can be sent."""
    return list(map(new_chunker().split, documents))


def _prefix(title: str, passage: Passage) -> str:
    """What the model reads before a passage: its caption, and the names of its table's columns."""
    columns = outline.column_names(passage.table_header)
    return f"{caption(title, passage.headings)}\n{columns}".strip("\n")


def _cuts_a_row(text: str, before: Span, start: int) -> bool:
    line = text[before[0] : start].rpartition("\n")[2]
    return line.startswith("|")
