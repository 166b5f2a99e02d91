"""Finds the paragraphs, columns, tables, headings and running headers among a PDF's lines.

The order in which a file draws its text is nearly always the order of reading, so it is kept.
The exceptions are columns of prose that are drawn row by row, and blocks that are drawn late.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from hybrid_retriever.readers.converters import grid, markdown
from hybrid_retriever.readers.converters.pdf_lines import (
    NO_STYLE,
    RIGHT_TO_LEFT,
    SOFT_HYPHEN,
    Box,
    Line,
    Style,
)

HEADING_SIZE = 1.1  # the least ratio of a heading's size to the body's, unless it is bold
LIST_MARK = re.compile(r"([^\w\s]|\(?\w{1,3}(?:\.?\)|\.)|\d+(\.\d+)+\.?|\[\w+\])(?= |$)")
SECTION_NUMBER = re.compile(r"(\d+|[A-Z])((?:\.\d+)*)\.? ")
LEADER = re.compile(r" ?(?:\. ?){5,}")  # the dots in a table of contents
CHAPTER_LABEL = re.compile(r"\w+ (\d+|[A-Z]|[IVX]+)")  # on a line above the chapter's title
# Where no space belongs: after a word's hyphen, and in Chinese and Japanese.
NO_SPACE = re.compile(r"\w-\w|.[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]{2}")
NO_HEADING = re.compile(r"^[•−-]|[.,;]$|\. ?\. \w+$")  # an item, a sentence, a line of contents
SENTENCE_ENDS = ".!?:"
COVER_CHARACTERS = 200  # the most body text that a title page has
UNNUMBERED = 9  # a depth below that of any numbered heading
LABEL_CHARACTERS = 60  # more text between two tables introduces the second
MARGIN_LINES = 3  # the most that a running header or footer has
ROMAN_PAGES = {markdown.numeral(number, "i"): number for number in range(1, 50)}
CHAPTER_NUMBER = re.compile(r"^(chapter |appendix )?([\d.]+|[a-z])[.:]? ", re.IGNORECASE)


class HeadingRank(NamedTuple):
    """A heading's prominence. Headings of a lower rank nest under it."""

    style: Style
    negated_depth: int  # of its number, so that 2 ranks above 2.1


class Block(NamedTuple):
    text: str
    box: Box = Box(0, 0, 0, 0)
    rank: HeadingRank | None = None


def to_markdown(pages: list[list[Line]], boxes: list[Box]) -> str:
    """A form feed ends each page."""
    body = _body_style(pages)
    running = _remove_running_lines(pages, boxes, body)
    _remove_repeated_headings(pages, body)
    _continue_tables(pages)
    laid_out = [_blocks(lines, body) for lines in pages]
    _restore_running_lines(running, laid_out)
    if len(laid_out) > 1:
        laid_out[0] = _demote_cover_headings(laid_out[0])
    open_headings: list[HeadingRank] = []
    texts = []
    for page in laid_out:
        parts = []
        for text, _, rank in page:
            if rank:
                open_headings = [each for each in open_headings if each > rank] + [rank]
            parts.append(markdown.heading(text, len(open_headings)) if rank else text)
        texts.append(markdown.paragraphs(*parts) + "\f")
    return "".join(texts)


def _body_style(pages: list[list[Line]]) -> Style:
    lengths: Counter[Style] = Counter()
    for lines in pages:
        for line in lines:
            lengths[Style(line.style.size) if line.table else line.style] += len(line.text)
    del lengths[NO_STYLE]
    return max(lengths, key=lengths.__getitem__, default=Style(10))


def _continue_tables(pages: list[list[Line]]) -> None:
    """Gives a table that goes on after a page break or a gap the header of its first part."""
    lines = [(page, line) for page, each in enumerate(pages) for line in each]
    lines.sort(key=lambda each: (each[0], -each[1].box.top))
    tables = [(at, page, line) for at, (page, line) in enumerate(lines) if line.table]
    for (start, page, first), (end, next_page, second) in pairwise(tables):
        assert first.table and second.table
        header, (titles, own, rows) = first.table.header, second.table
        is_aligned = abs(first.box.right - second.box.right) < first.box.width / 5
        between = " ".join(line.text for _, line in lines[start + 1 : end])
        has_same_columns = rows and len(rows[0]) == len(header) and is_aligned
        if not has_same_columns or len(between) > LABEL_CHARACTERS:
            continue
        # In a table of words, only the font tells a header from a row.
        is_row = first.style > second.style and next_page > page and not between
        if not own or (is_row and own != header):
            second.table = grid.FlatTable(titles, header, [own, *rows] if own else rows)
            second.style = first.style


def _blocks(lines: list[Line], body: Style) -> list[Block]:
    found: list[Block] = []
    prose: list[Line] = []
    spacings = _line_spacings(lines)
    for group, columns in _aligned_groups(lines):
        cells = [_cells(line, columns) for line in group] if columns else []
        if cells and _is_prose(cells):
            for column in columns:
                prose += _lines_in_column(group, column)
        elif group[0].table or (cells and _is_table(cells)):
            table = group[0].table or grid.flatten(grid.from_texts(cells))
            box = Box.around(line.box for line in group)
            found += [*_paragraphs(prose, body, spacings), Block(table.to_markdown(), box)]
            prose = []
        else:
            prose += group
    return _in_reading_order([*found, *_paragraphs(prose, body, spacings)])


def _demote_cover_headings(page: list[Block]) -> list[Block]:
    """On a title page, the subtitle and the authors are large too, but are no headings."""
    ranks = [block.rank for block in page if block.rank]
    rest = " ".join(block.text for block in page if not block.rank)
    if not ranks or len(rest) > COVER_CHARACTERS or rest.endswith("."):
        return page
    return [each if each.rank == max(ranks) else each._replace(rank=None) for each in page]


def _aligned_groups(lines: list[Line]) -> Iterator[tuple[list[Line], list[Box]]]:
    """Runs of lines whose wide gaps are under each other, each with its columns."""
    start = 0
    while start < len(lines):
        columns = _columns([run.box for run in lines[start].runs])
        end = start + 1
        while len(columns) > 1 and end < len(lines):
            above, line = lines[end - 1].box, lines[end]
            boxes = [run.box for run in line.runs]
            bridges = any(sum(box.gap_to(each) < 0 for each in columns) > 1 for box in boxes)
            if bridges or line.table or not 0 < above.top - line.box.top < 3 * above.height:
                break
            columns = _columns(columns + boxes)
            end += 1
        while end > start + 1 and _starts_paragraph(lines[end - 1]):
            end -= 1
        is_backwards = bool(RIGHT_TO_LEFT.search(lines[start].text))
        yield lines[start:end], sorted(columns, reverse=is_backwards) if end > start + 1 else []
        start = end


def _starts_paragraph(line: Line) -> bool:
    return len(line.runs) == 1 and not line.text[0].islower()


def _columns(boxes: list[Box]) -> list[Box]:
    columns: list[Box] = []
    for box in sorted(boxes):
        if columns and box.left < columns[-1].right:
            columns[-1] = Box.around([columns[-1], box])
        else:
            columns.append(box)
    return columns


def _lines_in_column(lines: list[Line], column: Box) -> Iterator[Line]:
    for line in lines:
        if runs := [each for each in line.runs if column.left <= each.box.left <= column.right]:
            box = line.box._replace(left=runs[0].box.left, right=runs[-1].box.right)
            yield Line(runs, box, line.style)


def _cells(line: Line, columns: list[Box]) -> list[str]:
    return [" ".join(part.text for part in _lines_in_column([line], column)) for column in columns]


def _is_prose(rows: list[list[str]]) -> bool:
    """Whether sentences run on from row to row, in every column."""
    for column in zip(*rows, strict=True):
        lines = [cell for cell in column if cell]
        run_on = sum(_continues_sentence(above, below) for above, below in pairwise(lines))
        if sum(len(line.split()) for line in lines) < 4 * len(lines) or 2 * run_on < len(lines):
            return False
    return True


def _continues_sentence(above: str, below: str) -> bool:
    return above[-1] not in SENTENCE_ENDS and below[0].isalpha() and not below[0].isupper()


def _is_table(rows: list[list[str]]) -> bool:
    full = [row for row in rows if sum(map(bool, row)) > 1]
    is_list = all(sum(not LIST_MARK.fullmatch(cell) for cell in row if cell) < 2 for row in full)
    is_contents = any(LEADER.search(cell) for row in rows for cell in row)
    is_wrapped = any(SOFT_HYPHEN in cell for row in rows for cell in row)
    is_wrapped = is_wrapped or sum(not row[0] for row in rows[1:]) > len(rows) / 3
    is_grid = len(full) > 1 and len(rows) * len(rows[0]) >= 6 and all(rows[0][1:])
    return is_grid and not (is_list or is_contents or is_wrapped)


def _paragraphs(lines: list[Line], body: Style, spacings: dict[float, int]) -> Iterator[Block]:
    groups: list[list[Line]] = []
    for line in lines:
        if groups and _is_next_line(groups[-1][-1], line, spacings.get(line.style.size, 0), body):
            groups[-1].append(line)
        else:
            groups.append([line])
    widths: dict[int, float] = {}  # of the widest line that starts at each place
    for box in sorted((line.box for line in lines), key=lambda box: box.width):
        widths[round(box.left)] = box.width
    for group in groups:
        text = _unwrap(group, max(widths[round(line.box.left)] for line in group))
        box = Box.around(line.box for line in group)
        if _is_heading(group, text, body):
            number = SECTION_NUMBER.match(text)
            depth = number[2].count(".") if number else UNNUMBERED
            yield Block(text, box, HeadingRank(group[-1].style, -depth))
        else:
            yield Block(markdown.escaped(text), box)


def _line_spacings(lines: list[Line]) -> dict[float, int]:
    """The usual distance between two lines, for each font size."""
    spacings = Counter(
        (line.style.size, round(above.box.bottom - line.box.bottom))
        for above, line in pairwise(lines)
        if above.style == line.style and above.text[-1] not in SENTENCE_ENDS
    )
    return dict(step for step, _ in reversed(spacings.most_common()))


def _is_prominent(style: Style, body: Style) -> bool:
    is_bolder = style.bold > body.bold and style.size >= body.size - 0.5
    return is_bolder or style.size >= HEADING_SIZE * body.size


def _is_next_line(above: Line, line: Line, spacing: float, body: Style) -> bool:
    step = above.box.bottom - line.box.bottom
    is_prominent = _is_prominent(above.style, body) or _is_prominent(line.style, body)
    if above.text.endswith(SOFT_HYPHEN):
        return True
    if is_prominent and CHAPTER_LABEL.fullmatch(above.text) and line.style >= above.style > body:
        return line.style.size >= HEADING_SIZE * body.size and not SECTION_NUMBER.match(line.text)
    if abs(above.style.size - line.style.size) > (0 if is_prominent else 1):
        return False
    is_close = 0 < step < max(1.45 * line.style.size, min(1.2 * spacing, 2.5 * line.style.size))
    if above.text[-1] not in SENTENCE_ENDS and line.text[0].islower():
        return is_close or (step < 0 and above.style == line.style)  # or atop the next column
    is_new_heading = above.style != line.style or SECTION_NUMBER.match(line.text)
    return is_close and not (is_prominent and is_new_heading)


def _unwrap(lines: list[Line], widest: float) -> str:
    """Takes out the line breaks that only the page's width put in."""
    text = lines[0].text
    for above, line in pairwise(lines):
        width, size = above.box.width, above.style.size
        next_word = (len(line.text.partition(" ")[0]) + 4) * size / 2
        is_full = width + next_word > widest and len(above.text) > 16
        is_item = LIST_MARK.match(line.text) or LEADER.search(above.text)
        is_wrapped = is_full and not is_item and text[-1] not in SENTENCE_ENDS
        if text[-1] == SOFT_HYPHEN or (is_full and NO_SPACE.match(text[-2:] + line.text[0])):
            text += line.text
        else:
            text += (" " if is_wrapped else "\n") + line.text
    return LEADER.sub(" ..... ", text)


def _is_heading(lines: list[Line], text: str, body: Style) -> bool:
    is_short = len(lines) <= 3 and len(text) <= 150
    if not is_short or not all(_is_prominent(line.style, body) for line in lines):
        return False
    is_words = sum(map(str.isalpha, text)) > max(1, len(text) // 3)
    first, last = lines[0].runs, lines[-1].runs
    is_row = len(first) > 2 or (len(last) > 1 and last[-1].text.isdigit())
    return is_words and not (is_row or NO_HEADING.search(text) or markdown.CALLOUT.fullmatch(text))


def _in_reading_order(blocks: list[Block]) -> list[Block]:
    """Programs that fill in a template may draw the headings, or all blocks, in any order."""
    downwards = sorted(blocks, key=lambda block: -block.box.top)
    if not any(above.box.is_level_with(below.box) for above, below in pairwise(downwards)):
        return downwards
    for at, heading in reversed(list(enumerate(downwards))):
        below = (each for each in downwards[at + 1 :] if each.box.gap_to(heading.box) < 0)
        if heading.rank and (headed := next(below, None)):
            place = min(blocks.index(heading), blocks.index(headed))
            blocks.insert(place, blocks.pop(blocks.index(heading)))
    return blocks


def _remove_running_lines(
    pages: list[list[Line]], boxes: list[Box], body: Style
) -> list[list[str]]:
    """Removes headers and footers from `pages`, and returns their text without page numbers."""
    outer = [
        (page, line, *_split_page_number(line))
        for page, lines in enumerate(pages)
        for line in _margin_lines(lines)
        if line.style.size < HEADING_SIZE * body.size or not any(map(str.isalpha, line.text))
        if not line.table
    ]
    texts = Counter((_y_bucket(line), text) for _, line, text, _ in outer)
    wholes = Counter(line.text for _, line, _, _ in outer)
    # A page number may stand under the text, wherever that ends.
    offsets = Counter(number - page for page, _, _, number in outer if number)
    enough = 2 if len(pages) < 6 else 3
    removed: list[list[str]] = [[] for _ in pages]
    for page, line, text, number in outer:
        page_box, repeats = boxes[page], texts[_y_bucket(line), text]
        to_edge = min(page_box.top - line.box.top, line.box.bottom - page_box.bottom)
        # Further in, a line that a few pages share is more likely their content.
        is_usual = to_edge < page_box.height / 5 and repeats > 0.4 * len(pages)
        is_repeated = repeats >= enough and (to_edge < page_box.height / 10 or is_usual)
        is_numbered = number and offsets[number - page] >= enough
        if is_repeated or is_numbered:
            pages[page].remove(line)
            removed[page].append(text if is_numbered or wholes[line.text] < enough else line.text)
    return removed


def _remove_repeated_headings(pages: list[list[Line]], body: Style) -> None:
    """A heading that the next page repeats at its top is kept only on the first."""
    tops = [sorted(lines, key=lambda line: -line.box.top)[: MARGIN_LINES + 1] for lines in pages]
    for lines, (before, top) in zip(pages[1:], pairwise(tops), strict=True):
        repeated: list[Line] = []
        for earlier, line in zip(before, top, strict=False):
            if line.text == earlier.text and not line.table and _is_prominent(line.style, body):
                repeated.append(line)
                continue
            if repeated and not _is_next_line(repeated[-1], line, 0, body):  # or it is a new one
                lines[:] = [each for each in lines if each not in repeated]
            break


def _restore_running_lines(running: list[list[str]], pages: list[list[Block]]) -> None:
    """Puts each running line back once: on its fullest page, between two paragraphs."""
    lengths = [sum(len(block.text) for block in page) for page in pages]
    kept = {"", *(_comparison_key(block.text) for page in pages for block in page if block.rank)}
    for number in sorted(range(len(pages)), key=lambda number: -lengths[number]):
        page = pages[number]
        for text in running[number]:
            if _comparison_key(text) not in kept:
                kept.add(_comparison_key(text))
                pairs = enumerate(pairwise(page), 1)
                ends = (at for at, (a, b) in pairs if a.text.endswith(".") and not b.rank)
                page.insert(next(ends, len(page)), Block(markdown.escaped(text)))


def _comparison_key(text: str) -> str:
    """What a heading has in common with the header that repeats it."""
    return re.sub(r"\W", "", CHAPTER_NUMBER.sub("", text).lower())


def _y_bucket(line: Line) -> int:
    return round(line.box.bottom / 4)


def _margin_lines(lines: list[Line]) -> Iterator[Line]:
    """A page's first and last few lines, where a gap sets them apart from the rest."""
    ordered = sorted(lines, key=lambda line: line.box.top)
    gaps = [
        number
        for number, (below, above) in enumerate(pairwise(ordered), 1)
        if above.box.bottom - below.box.top > 0.8 * min(above.box.height, below.box.height)
    ]
    if gaps and gaps[0] <= MARGIN_LINES:
        yield from ordered[: gaps[0]]
    if gaps and len(ordered) - gaps[-1] <= MARGIN_LINES:
        yield from ordered[gaps[-1] :]


def _split_page_number(line: Line) -> tuple[str, int]:
    """Its text without the page number, and that number, or 0."""
    texts = [text for run in line.runs for text in run.text.split(" | ")]
    for at, text in enumerate(texts):
        if found := markdown.PAGE_NUMBER.search(text):
            number = int(found[1] or found[2])
            texts[at] = text.replace(found[0], "", 1).strip(" -–·,")
        elif number := ROMAN_PAGES.get(text, 0):
            texts[at] = ""
        if number:
            break
    return " ".join(filter(None, texts)), number
