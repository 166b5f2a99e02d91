"""Tells where passages lie in their file: on which lines, and under which anchor."""

import html
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence

import regex

from hybrid_retriever.documents import Passage
from hybrid_retriever.text.outline import Heading, find_headings, under_headings

VERBATIM_FORMATS = ("code", "markdown", "rst", "text")  # the others are converted, line ends too
# GitHub makes a heading's anchor from the text that it shows.
UNSHOWN = regex.compile(
    r"`(?P<kept>[^`]*)`|!\[[^\]]*\]\([^)]*\)|(?<=\])(?:\([^)]*\)|\[[^\]]*\])|</?[A-Za-z][^<>]*>"
    r"|\b(?P<mark>__?)(?P<kept>[^_].*?)(?P=mark)\b"
)
NOT_IN_SLUG = regex.compile(r"[^\p{L}\p{M}\p{Nd}\p{Nl}\p{Pc} -]")


def with_locations(text: str, passages: Sequence[Passage], format: str) -> Sequence[Passage]:
    """`passages`, with `lines` and `anchor`. `format` is empty unless `text` is a whole file."""
    if format in VERBATIM_FORMATS:
        passages = list(_with_lines(text, passages))
    if format == "markdown":
        return list(_with_anchors(text, passages, _with_slugs(find_headings(text, "markdown"))))
    if format not in VERBATIM_FORMATS and " {#" in text:
        return list(_with_anchors(text, passages, find_headings(text, "markdown")))
    return passages


def lines_of(text: str, first: int) -> tuple[int, int]:
    """The lines that `text` covers, if it starts on line `first`."""
    return first, first + text.rstrip().count("\n")


def _with_lines(text: str, passages: Iterable[Passage]) -> Iterator[Passage]:
    line, at = 1, 0
    for passage in passages:
        line, at = line + text.count("\n", at, passage.start), passage.start
        yield passage._replace(lines=lines_of(text[at : passage.end], line))


def _with_anchors(
    text: str, passages: Iterable[Passage], headings: Iterable[Heading]
) -> Iterator[Passage]:
    """A passage gets the anchor of the nearest heading that is over all of its text."""
    starts, _, paths = zip(*under_headings(text, headings), strict=True)
    for passage in passages:
        first = paths[bisect_right(starts, passage.start) - 1]
        last = paths[bisect_left(starts, passage.end) - 1]
        anchors = (each.anchor for each in reversed(first) if each.anchor and each in last)
        yield passage._replace(anchor=next(anchors, ""))


def _with_slugs(headings: Iterable[Heading]) -> Iterator[Heading]:
    repeats: dict[str, int] = {}
    for heading in headings:
        shown = html.unescape(UNSHOWN.sub(lambda match: match["kept"] or "", heading.name))
        slug = base = NOT_IN_SLUG.sub("", shown.lower()).replace(" ", "-")
        while slug in repeats:
            repeats[base] += 1
            slug = f"{base}-{repeats[base]}"
        repeats[slug] = 0
        yield heading._replace(anchor=heading.anchor or slug)
