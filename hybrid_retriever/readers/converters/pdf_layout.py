"""Finds the paragraphs, columns, tables and headings among the lines of a PDF's pages.

The order in which a file draws its text is nearly always the order of reading, so it is kept.
The exceptions are columns of prose that are drawn row by row, and what is drawn out of turn.
"""

import re
from collections import Counter
from collections.abc import Iterator
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

from hybrid_retriever.readers.converters import markdown
from hybrid_retriever.readers.converters.pdf_lines import BREAK, RIGHT_TO_LEFT
from hybrid_retriever.readers.converters.pdf_shapes import NO_STYLE, Box, Line, Style

LARGER = 1.1  # than the body text, for a heading that is not bold
LIST_MARK = re.compile(r"([^\w\s]|\(?\w{1,3}[.)]|\d+(\.\d+)+\.?|\[\w+\])(?= |$)")
SECTION_NUMBER = re.compile(r"(\d+|[A-Z])((?:\.\d+)*)\.? ")
LEADER = re.compile(r" ?(?:\. ?){5,}")  # of a table of contents
CHAPTER_LABEL = re.compile(r"\w+ (\d+|[A-Z]|[IVX]+)")  # on a line above the chapter's title
# Where no space belongs: after a word's hyphen, and in Chinese and Japanese.
UNBROKEN = re.compile(r"\w-\w|.[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]{2}")
NO_HEADING = re.compile(r"^[•−-]|[.,;]$|\. ?\. \w+$")  # an item, a sentence, a line of contents
SENTENCE_ENDS = ".!?:"
COVER_CHARACTERS = 200  # of small print, such as a date or a publisher
UNNUMBERED = 9  # a depth below that of any numbered heading


class Rank(NamedTuple):
    """Of a heading. It heads those of a lower rank."""

    style: Style
    by_number: int  # 2 ranks above 2.1


class Block(NamedTuple):
    text: str
    box: Box = Box(0, 0, 0, 0)
    rank: Rank | None = None


def body_style(pages: list[list[Line]]) -> Style:
    lengths: Counter[Style] = Counter()
    for lines in pages:
        for line in lines:
            lengths[line.style] += len(line.text)
    del lengths[NO_STYLE]
    return max(lengths, key=lengths.__getitem__, default=Style(10))


def blocks(lines: list[Line], body: Style) -> list[Block]:
    found: list[Block] = []
    prose: list[Line] = []
    steps = _usual_steps(lines)
    for band, columns in _bands(lines):
        cells = [_cells(line, columns) for line in band] if columns else []
        if cells and _is_prose(cells):
            for column in columns:
                prose += _within(band, column)
        elif cells and _is_table(cells):
            table = Block(markdown.table(cells), reduce(Box.union, columns))
            found += [*_paragraphs(prose, body, steps), table]
            prose = []
        else:
            prose += band
    return _in_order([*found, *_paragraphs(prose, body, steps)])


def as_cover(page: list[Block]) -> list[Block]:
    """On a title page, the subtitle and the authors are in large type too, but head nothing."""
    ranks = [block.rank for block in page if block.rank]
    rest = " ".join(block.text for block in page if not block.rank)
    if not ranks or len(rest) > COVER_CHARACTERS or rest.endswith("."):
        return page
    return [each if each.rank == max(ranks) else each._replace(rank=None) for each in page]


def _bands(lines: list[Line]) -> Iterator[tuple[list[Line], list[Box]]]:
    """Runs of lines whose wide gaps are under each other, each with its columns."""
    start = 0
    while start < len(lines):
        columns = _columns([piece.box for piece in lines[start].pieces])
        end = start + 1
        while len(columns) > 1 and end < len(lines):
            above, line = lines[end - 1].box, lines[end]
            boxes = [piece.box for piece in line.pieces]
            bridges = any(sum(box.gap_to(each) < 0 for each in columns) > 1 for box in boxes)
            if bridges or not 0 < above.top - line.box.top < 3 * above.height:
                break
            columns = _columns(columns + boxes)
            end += 1
        while end > start + 1 and _starts_afresh(lines[end - 1]):
            end -= 1
        is_backwards = bool(RIGHT_TO_LEFT.search(lines[start].text))
        yield lines[start:end], sorted(columns, reverse=is_backwards) if end > start + 1 else []
        start = end


def _starts_afresh(line: Line) -> bool:
    return len(line.pieces) == 1 and not line.text[0].islower()


def _columns(boxes: list[Box]) -> list[Box]:
    columns: list[Box] = []
    for box in sorted(boxes):
        if columns and box.left < columns[-1].right:
            columns[-1] = columns[-1].union(box)
        else:
            columns.append(box)
    return columns


def _within(lines: list[Line], column: Box) -> Iterator[Line]:
    for line in lines:
        if pieces := [each for each in line.pieces if column.left <= each.box.left <= column.right]:
            box = line.box._replace(left=pieces[0].box.left, right=pieces[-1].box.right)
            yield Line(pieces, box, line.style)


def _cells(line: Line, columns: list[Box]) -> list[str]:
    return [" ".join(part.text for part in _within([line], column)) for column in columns]


def _is_prose(rows: list[list[str]]) -> bool:
    """Whether sentences run on from row to row, in every column."""
    for column in zip(*rows, strict=True):
        lines = [cell for cell in column if cell]
        run_on = sum(_runs_on(above, below) for above, below in pairwise(lines))
        if sum(len(line.split()) for line in lines) < 4 * len(lines) or 2 * run_on < len(lines):
            return False
    return True


def _runs_on(above: str, below: str) -> bool:
    return above[-1] not in SENTENCE_ENDS and below[0].isalpha() and not below[0].isupper()


def _is_table(rows: list[list[str]]) -> bool:
    full = [row for row in rows if sum(map(bool, row)) > 1]
    is_list = len(rows[0]) == 2 and all(LIST_MARK.fullmatch(row[0]) for row in full)
    is_contents = any(LEADER.search(cell) for row in rows for cell in row)
    is_wrapped = any(BREAK in cell for row in rows for cell in row)
    is_grid = len(full) > 1 and len(rows) * len(rows[0]) >= 6
    return is_grid and not (is_list or is_contents or is_wrapped)


def _paragraphs(lines: list[Line], body: Style, steps: dict[float, int]) -> Iterator[Block]:
    groups: list[list[Line]] = []
    for line in lines:
        if groups and _continues(groups[-1][-1], line, steps.get(line.style.size, 0), body):
            groups[-1].append(line)
        else:
            groups.append([line])
    widths: dict[int, float] = {}  # of the widest line that starts at each place
    for box in sorted((line.box for line in lines), key=lambda box: box.right - box.left):
        widths[round(box.left)] = box.right - box.left
    for group in groups:
        text = _joined(group, max(widths[round(line.box.left)] for line in group))
        box = reduce(Box.union, (line.box for line in group))
        if _is_heading(group, text, body):
            number = SECTION_NUMBER.match(text)
            depth = number[2].count(".") if number else UNNUMBERED
            yield Block(text, box, Rank(group[-1].style, -depth))
        else:
            yield Block(markdown.escaped(text), box)


def _usual_steps(lines: list[Line]) -> dict[float, int]:
    """From one line down to the next, for each size of type."""
    steps = Counter(
        (line.style.size, round(above.box.bottom - line.box.bottom))
        for above, line in pairwise(lines)
        if above.style == line.style and above.text[-1] not in SENTENCE_ENDS
    )
    return dict(step for step, _ in reversed(steps.most_common()))


def _stands_out(style: Style, body: Style) -> bool:
    is_bolder = style.bold > body.bold and style.size >= body.size - 0.5
    return is_bolder or style.size >= LARGER * body.size


def _continues(above: Line, line: Line, usual_step: float, body: Style) -> bool:
    step = above.box.bottom - line.box.bottom
    is_prominent = _stands_out(above.style, body) or _stands_out(line.style, body)
    if above.text.endswith(BREAK):
        return True
    if is_prominent and CHAPTER_LABEL.fullmatch(above.text) and line.style >= above.style > body:
        return line.style.size >= LARGER * body.size and not SECTION_NUMBER.match(line.text)
    if abs(above.style.size - line.style.size) > (0 if is_prominent else 1):
        return False
    is_close = 0 < step < max(1.45 * line.style.size, min(1.2 * usual_step, 2.5 * line.style.size))
    if above.text[-1] not in SENTENCE_ENDS and line.text[0].islower():
        return is_close or (step < 0 and above.style == line.style)  # or atop the next column
    is_new_heading = above.style != line.style or SECTION_NUMBER.match(line.text)
    return is_close and not (is_prominent and is_new_heading)


def _joined(lines: list[Line], widest: float) -> str:
    """Takes out the line breaks that only the page's width put in."""
    text = lines[0].text
    for above, line in pairwise(lines):
        width, size = above.box.right - above.box.left, above.style.size
        next_word = (len(line.text.partition(" ")[0]) + 4) * size / 2
        is_full = width + next_word > widest and len(above.text) > 16
        is_ended = (
            text[-1] in SENTENCE_ENDS or LIST_MARK.match(line.text) or LEADER.search(above.text)
        )
        if text[-1] == BREAK or (is_full and UNBROKEN.match(text[-2:] + line.text[0])):
            text += line.text
        else:
            text += (" " if is_full and not is_ended else "\n") + line.text
    return LEADER.sub(" ..... ", text)


def _is_heading(lines: list[Line], text: str, body: Style) -> bool:
    is_short = len(lines) <= 3 and len(text) <= 150
    if not is_short or not all(_stands_out(line.style, body) for line in lines):
        return False
    is_words = sum(map(str.isalpha, text)) > max(1, len(text) // 3)
    first, last = lines[0].pieces, lines[-1].pieces
    is_row = len(first) > 2 or (len(last) > 1 and last[-1].text.isdigit())
    return is_words and not (is_row or NO_HEADING.search(text) or markdown.BOX.fullmatch(text))


def _in_order(blocks: list[Block]) -> list[Block]:
    """Programs that fill in a template may draw headings, or all else, out of turn."""
    downwards = sorted(blocks, key=lambda block: -block.box.top)
    if not any(above.box.is_level_with(below.box) for above, below in pairwise(downwards)):
        return downwards
    for at, heading in reversed(list(enumerate(downwards))):
        below = (each for each in downwards[at + 1 :] if each.box.gap_to(heading.box) < 0)
        if heading.rank and (headed := next(below, None)):
            place = min(blocks.index(heading), blocks.index(headed))
            blocks.insert(place, blocks.pop(blocks.index(heading)))
    return blocks
