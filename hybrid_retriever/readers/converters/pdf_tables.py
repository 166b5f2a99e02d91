"""Finds the tables on a page: those with a rule around each cell first, then tables of figures."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain, groupby, pairwise

from hybrid_retriever.readers.converters import grid, markdown
from hybrid_retriever.readers.converters.grid import Cell, FlatTable
from hybrid_retriever.readers.converters.pdf_figure_tables import figure_tables
from hybrid_retriever.readers.converters.pdf_lines import RIGHT_TO_LEFT, Box, Line, TextRun
from hybrid_retriever.readers.converters.pdf_phrases import (
    DOTS,
    Phrase,
    Row,
    attach_marks,
    phrases_of,
    rows_of,
    step,
)
from hybrid_retriever.readers.converters.pdf_rules import PageRules, RuledGrid, ruled_grids

LONGEST_CELL = 1500  # characters; rules around more text frame a page's columns
LONG_LINE = 10  # words; so many, with no figure at their end, are text


def with_tables(
    lines: list[Line],
    words_of: Callable[[TextRun], list[TextRun]],
    get_rules: Callable[[], PageRules],
) -> list[Line]:
    """The page's lines, with one line in the place of all the lines of each table."""
    baselines = sorted(line.box.baseline for line in lines)
    side_by_side = sum(b - a < 1 for a, b in pairwise(baselines))
    if side_by_side + sum(not _is_unbroken(line) for line in lines) < 2:
        return lines
    rules, prose = get_rules(), _prose(lines)
    phrases = []
    for line in lines:
        borders = [x for x in rules.crossing(line.box) if line.box.left < x < line.box.right]
        if not borders and (line in prose or _is_text(line, LONG_LINE)):
            phrases.append(Phrase(line.runs, line))  # placing its words would only take time
        else:
            phrases += phrases_of(line, list(chain(*map(words_of, line.runs))), borders)
    tables = list(filter(None, (_ruled_table(each, phrases) for each in ruled_grids(rules))))
    taken = {phrase for _, own in tables for phrase in own}
    free = [each for each in phrases if each not in taken and each.line not in prose]
    marks = attach_marks(free)
    rows = rows_of(each for each in free if each not in marks)
    for edge, inner in ((0, 1), (-1, -2)):
        if len(rows) > 2 and _is_margin(rows[edge], rows[inner]):
            del rows[edge]
    tables += figure_tables(rows, rules, [line.box for line in prose])
    replacements: dict[Phrase, Line] = {}
    for table, own in tables:
        run = TextRun(table.to_markdown(), Box.around(phrase.box for phrase in own))
        replacements |= dict.fromkeys(own, Line([run], run.box, own[0].line.style, table))
    replacements |= {mark: replacements[to] for mark, to in marks.items() if to in replacements}
    return _replace(phrases, replacements)


def _replace(phrases: list[Phrase], replacements: dict[Phrase, Line]) -> list[Line]:
    lines = []
    for line, group in groupby(phrases, lambda phrase: phrase.line):
        own = list(group)
        lines += [replacements[each] for each in own if each in replacements]
        rest = [TextRun(each.text, each.box) for each in own if each not in replacements]
        if len(rest) == len(own):
            lines.append(line)
        elif rest:
            lines.append(Line(rest, Box.around(run.box for run in rest), line.style))
    return list(dict.fromkeys(lines))


def _is_unbroken(line: Line) -> bool:
    return len(line.runs) == 1 and not DOTS.search(line.text)


def _is_text(line: Line, words: int) -> bool:
    is_long = line.text.count(" ") + 1 >= words
    return is_long and _is_unbroken(line) and not grid.FIGURE.fullmatch(line.text[-15:])


def _is_margin(row: Row, inner: Row) -> bool:
    """Whether a page's first or last row stands apart, and has a page number."""
    numbers = (each.text for each in (row[0], row[-1]) if not grid.YEAR.fullmatch(each.text))
    is_apart = abs(step(row, inner)) > 2 and sum(each.is_figure for each in row) < 2
    return is_apart and any(map(markdown.PAGE_NUMBER.search, numbers))


def _prose(lines: list[Line]) -> set[Line]:
    """The lines of paragraphs: four or more long lines that are drawn one under the other."""
    paragraphs: list[list[Line]] = []
    for above, line in pairwise([lines[0], *lines]):
        is_long = _is_text(line, 5)
        if not (_is_unbroken(line) and 0 < above.box.top - line.box.top < 2 * line.box.height):
            paragraphs.append([])
        if _is_unbroken(line) and (is_long or line.text[-1] in ".:"):
            paragraphs[-1].append(line)
        if not is_long:
            paragraphs.append([])
    return {line for each in paragraphs if len(each) > 3 for line in each}


def _ruled_table(ruled: RuledGrid, phrases: list[Phrase]) -> tuple[FlatTable, Row] | None:
    """None for a chart or a frame, and where rules separate only some of the rows or columns."""
    contents: dict[Cell, Row] = defaultdict(list)
    for phrase in phrases:
        if cell := ruled.cell_at(phrase.box):
            contents[cell].append(phrase)
    lines = {cell: rows_of(own) for cell, own in contents.items()}
    crowded: list[bool] = []  # for each figure, whether it shares its cell
    for cell, rows in lines.items():
        cell.text = " ".join(phrase.text for phrase in chain(*rows))
        widths = [len(row) for row in rows for each in row if grid.FIGURE.fullmatch(each.text)]
        crowded += (len(widths) > 1 or width > 1 for width in widths)
    full = [row for row in ruled.cells if len(lines.keys() & row) > 1]
    if len(full) < 2 or sum(crowded) > max(1, len(crowded) / 4):
        return None
    is_chart = len(lines) < len({*chain(*full)}) / 4
    is_one_row = len(full) == 2 and all(len(lines[cell]) > 4 for cell in lines.keys() & full[1])
    if is_chart or is_one_row or max(len(cell.text) for cell in lines) > LONGEST_CELL:
        return None
    is_backwards = 2 * sum(bool(RIGHT_TO_LEFT.match(cell.text)) for cell in lines) > len(lines)
    table = grid.flatten([row[::-1] for row in ruled.cells] if is_backwards else ruled.cells)
    return table, sorted(chain(*contents.values()), key=lambda phrase: -phrase.box.top)
