"""Takes running headers, footers and page numbers off a PDF's pages."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from hybrid_retriever.readers.converters.markdown import PAGE_NUMBER, escaped, numeral
from hybrid_retriever.readers.converters.pdf_layout import LARGER, Block
from hybrid_retriever.readers.converters.pdf_shapes import Box, Line, Style

MOST_LINES = 3  # of a header or footer
ROMAN = {numeral(number, "i"): number for number in range(1, 50)}
CHAPTER_NUMBER = re.compile(r"^(chapter |appendix )?([\d.]+|[a-z])[.:]? ", re.IGNORECASE)


def take_running_lines(pages: list[list[Line]], sheets: list[Box], body: Style) -> list[list[str]]:
    """Removes them from `pages`. Returns what those of each page say besides its number."""
    outer = [
        (page, line, *_without_number(line))
        for page, lines in enumerate(pages)
        for line in _outer_lines(lines)
        if line.style.size < LARGER * body.size or not any(map(str.isalpha, line.text))
    ]
    texts = Counter((_level(line), text) for _, line, text, _ in outer)
    offsets = Counter((_level(line), number - page) for page, line, _, number in outer if number)
    enough = 2 if len(pages) < 6 else 3
    said: list[list[str]] = [[] for _ in pages]
    for page, line, text, number in outer:
        sheet, repeats = sheets[page], texts[_level(line), text]
        to_edge = min(sheet.top - line.box.top, line.box.bottom - sheet.bottom)
        # Further in, a line that a few pages share is more likely a fact of each.
        is_usual = to_edge < sheet.height / 5 and repeats > 0.4 * len(pages)
        is_repeated = repeats >= enough and (to_edge < sheet.height / 10 or is_usual)
        is_numbered = number and offsets[_level(line), number - page] >= enough
        if is_repeated or is_numbered:
            pages[page].remove(line)
            said[page].append(text)
    return said


def keep_once(running: list[list[str]], pages: list[list[Block]]) -> None:
    """A running line stays where it weighs least: on its fullest page, between two sentences."""
    lengths = [sum(len(block.text) for block in page) for page in pages]
    kept = {"", *(_wording(block.text) for page in pages for block in page if block.rank)}
    for number in sorted(range(len(pages)), key=lambda number: -lengths[number]):
        page = pages[number]
        for text in running[number]:
            if _wording(text) not in kept:
                kept.add(_wording(text))
                ends = (at for at, block in enumerate(page, 1) if block.text.endswith("."))
                page.insert(next(ends, len(page)), Block(escaped(text)))


def _wording(text: str) -> str:
    """What a heading has in common with the header that repeats it."""
    return re.sub(r"\W", "", CHAPTER_NUMBER.sub("", text).lower())


def _level(line: Line) -> int:
    return round(line.box.bottom / 4)


def _outer_lines(lines: list[Line]) -> Iterator[Line]:
    """The first and last few, where a gap sets them apart from the rest."""
    ordered = sorted(lines, key=lambda line: line.box.top)
    gaps = [
        number
        for number, (below, above) in enumerate(pairwise(ordered), 1)
        if above.box.bottom - below.box.top > 0.8 * min(above.box.height, below.box.height)
    ]
    if gaps and gaps[0] <= MOST_LINES:
        yield from ordered[: gaps[0]]
    if gaps and len(ordered) - gaps[-1] <= MOST_LINES:
        yield from ordered[gaps[-1] :]


def _without_number(line: Line) -> tuple[str, int]:
    """Its text without the page number, and that number, or 0."""
    texts = [text for piece in line.pieces for text in piece.text.split(" | ")]
    for at, text in enumerate(texts):
        if found := PAGE_NUMBER.search(text):
            number = int(found[1] or found[2])
            texts[at] = text.replace(found[0], "", 1).strip(" -–·,")
        elif number := ROMAN.get(text, 0):
            texts[at] = ""
        if number:
            break
    return " ".join(filter(None, texts)), number
