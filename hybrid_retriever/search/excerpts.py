"""A document's sections, the links to places in it, and the text that a link leads to."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, starmap
from urllib.parse import unquote

from hybrid_retriever import limits
from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError
from hybrid_retriever.metadata.encoding import decode_metadata
from hybrid_retriever.origin import Origin, link_to
from hybrid_retriever.search.corpus import View
from hybrid_retriever.store.segment import Segment
from hybrid_retriever.text import definitions, outline
from hybrid_retriever.text.boundaries import Span
from hybrid_retriever.timing import giving_way

MOST_SHARING = 10_000  # documents with one link, as the rows of a table have
LINES = re.compile(r"L(\d{1,9})(?:-L?(\d{1,9}))?")
DIGITS = re.compile(r"[0-9]+")  # so that row 9 comes before row 10
PAGE = re.compile(r"(?:page=)?(\d{1,9})")  # a slide's link has only its number


@dataclass(frozen=True, slots=True)
class Section:
    """The text under a heading, subsections included, or a definition in source code."""

    headings: tuple[str, ...]
    start: int
    end: int
    anchor: str
    link: str

    def __str__(self) -> str:
        return f"{self.link}  {' > '.join(self.headings)}"


@dataclass(frozen=True, slots=True)
class Excerpt:
    """`document.text[start:end] == text`. Records that share a link are joined, and have no id."""

    id: str | None
    start: int
    end: int
    text: str

    def __str__(self) -> str:
        return self.text.removesuffix("\n")


def link_in(document: Document, lines: Span, page: int | None, anchor: str = "") -> str:
    """As a hit's link. Where that would not lead to just this place, it has the id and lines."""
    is_verbatim = _format_of(document) in outline.VERBATIM_FORMATS
    if document.origin and document.is_whole_file and (is_verbatim or page or anchor):
        origin = document.origin._replace(path=document.id)  # with its prefix
        return (
            link_to(origin, document.metadata, lines if is_verbatim else None, page, anchor) or ""
        )
    return link_to(Origin(document.id, ""), {}, lines, None, "") or ""


def sections_of(document: Document) -> Iterator[Section]:
    text, ending = document.text, outline.ending_of(document)
    if not document.markup and ending in definitions.CODE_ENDINGS:
        found = [(d.start, d.end, d.path, "") for d in definitions.find_definitions(text, ending)]
    else:
        headings = list(outline.find_headings(text, outline.syntax_of(document)))
        has_slugs = _format_of(document) == "markdown"
        found = list(
            _extents(list(outline.with_slugs(headings)) if has_slugs else headings, len(text))
        )
    around: list[Section] = []
    line, page, at = 1, 1, 0
    is_paged = "\f" in text
    for start, end, names, anchor in found:
        line, page, at = (
            line + text.count("\n", at, start),
            page + text.count("\f", at, start),
            start,
        )
        around = [each for each in around if each.end >= end and each.start < start]
        path = (*(around[-1].headings if around else ()), *names)
        link = link_in(
            document, outline.lines_of(text[start:end], line), page if is_paged else None, anchor
        )
        around.append(Section(path, start, end, anchor, link))
        yield around[-1]


def readings_of(link: str) -> list[tuple[str, str]]:
    """The ids that a link may name, each with its fragment. An id can hold # and % too."""
    readings = [(link, ""), link.rpartition("#")[::2]]
    readings = [*readings, *((unquote(id), fragment) for id, fragment in readings)]
    usable = (each for each in readings if 0 < len(each[0].encode()) <= limits.ID_BYTES)
    return [each for each in dict.fromkeys(usable) if "\0" not in each[0]]


def excerpt_of(documents: Sequence[Document], fragment: str) -> Excerpt:
    """The text at that place, in each of the documents that has it."""
    spans = [(each, span) for each in documents if (span := _span_at(each, unquote(fragment)))]
    if not spans:
        _, lines = outline.lines_of(documents[0].text, 1)
        raise InputError(
            f"the document has no place #{fragment:.100}; it has {lines:,} lines, and `outline` "
            "gives the links of its sections"
        )
    text = "\n\n".join(each.text[start:end] for each, (start, end) in spans)
    (first, (start, end)), *others = spans
    return Excerpt(None, 0, len(text), text) if others else Excerpt(first.id, start, end, text)


def shared_excerpt(documents: list[Document], link: str) -> Excerpt | None:
    """For what `documents_at` found. A fragment can be part of their address, as a sheet's is."""
    documents.sort(key=lambda each: (DIGITS.sub(lambda n: n[0].zfill(20), each.id), each.id))
    if whole := [each for each in documents if _whole_link(each) == link]:
        return excerpt_of(whole, "")
    return excerpt_of(documents, link.partition("#")[2]) if documents else None


def documents_at(view: View, link: str) -> list[Document]:
    """For a link that names no id: an address on the web, or a file of records."""
    found = [
        (part.segment, number)
        for part in view.parts
        for number in part.segment.cached(_by_address).get(link.partition("#")[0], ())
        if part.live[number]
    ]
    if len(found) > MOST_SHARING:
        raise InputError(f"over {MOST_SHARING:,} documents have that link; open one by its id")
    return list(starmap(document_at, found))


def document_at(segment: Segment, number: int) -> Document:
    id, title, stored, text = segment.documents.fields(number)
    metadata, origin = decode_metadata(stored)
    return Document(text, id, title, metadata, None, not origin or origin.format != "code", origin)


def _by_address(segment: Segment) -> dict[str, list[int]]:
    numbers = defaultdict(list)
    for number in giving_way(range(len(segment.ids))):
        if address := _whole_link(document_at(segment, number)).partition("#")[0]:
            numbers[address].append(number)
    return numbers


def _span_at(document: Document, fragment: str) -> Span | None:
    text = document.text
    if not fragment:
        return 0, len(text)
    is_anchor = f"{{#{fragment}}}" in text
    if (lines := LINES.fullmatch(fragment)) and not is_anchor:
        return _between(text.removesuffix("\n"), "\n", int(lines[1]), int(lines[2] or lines[1]))
    if (page := PAGE.fullmatch(fragment)) and "\f" in text and not is_anchor:
        return _between(text.removesuffix("\f"), "\f", int(page[1]), int(page[1]))
    sections = list(sections_of(document))
    named = [each for each in sections if each.anchor == fragment] or [
        each for each in sections if ".".join(["", *each.headings]).endswith("." + fragment)
    ]
    return (named[0].start, named[0].end) if named else None


def _between(text: str, separator: str, first: int, last: int) -> Span | None:
    """From the `first` piece to the `last`, or to the end. They count from 1."""
    starts = [0, *accumulate(len(piece) + 1 for piece in text.split(separator, last))]
    last = min(last, len(starts) - 1)
    return (starts[first - 1], starts[last] - 1) if 1 <= first <= last else None


def _extents(
    headings: list[outline.Heading], size: int
) -> Iterator[tuple[int, int, tuple[str, ...], str]]:
    for at, heading in enumerate(headings):
        later = (headings[n] for n in range(at + 1, len(headings)))
        end = next((each.start for each in later if each.level <= heading.level), size)
        yield heading.start, end, (heading.name,), heading.anchor


def _format_of(document: Document) -> str:
    return document.origin.format if document.origin and document.is_whole_file else ""


def _whole_link(document: Document) -> str:
    """The link of its hits, less their own place."""
    lines = (1, 1) if _format_of(document) in outline.VERBATIM_FORMATS else None
    link = link_to(document.origin, document.metadata, lines, None, "") or ""
    return link.removesuffix("#L1") if lines else link
