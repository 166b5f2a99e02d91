"""The table model that all converters share: rows of cells, which may span rows and columns.

Markdown has one header row and no spans. So each column's header joins all the names above it,
and a cell that spans rows is repeated in each. A passage from any part of a table is then whole.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, takewhile, zip_longest
from typing import NamedTuple, TypeAlias

from hybrid_retriever.readers.converters import markdown

LONGEST_REPEATED = 200  # a cell that spans rows is repeated in each, up to this many characters
LONGEST_FIGURE = 60
MOST_HEADER_ROWS = 6
CURRENCY = re.compile(r"\(?[A-Z]{0,2}[$€£¥₹₩]\(?")  # accountants set it apart from its figure
SUFFIX = re.compile(r"[%)]+")
FOOTNOTE_MARK = r"(?: ?\(\w\)| ?\^\S+|[*†‡⁰-⁹¹²³⁽⁾]+)"
FIGURE = re.compile(rf"(?:[A-Z]{{1,2}}\$)?[\W_]*\d[\d\W]*(?:[a-zKMB]|bn|{FOOTNOTE_MARK})?[ %)]*")
NO_FIGURE = re.compile(r"\W? ?(?:[-–—−‡†#*:…]+|\.\.+|n[./]?[am]\.?|\((?:na|x|z)\))[ %]*", re.I)
YEAR = re.compile(rf"(?:19|20)\d\d(?: ?[-–/] ?\d\d(?:\d\d)?)?{FOOTNOTE_MARK}?")
# Dates, ranges and units such as $000 look like figures, but often name a column.
PERIOD = re.compile(
    r"\d+([/.-])\d+\1\d+|\d\d/\d\d|\W?[\d,]+ ?[-–] ?[\d,]*|[<>≤≥] ?\d+|\d+\+|\W*000\W*s?"
)


@dataclass(eq=False)
class Cell:
    """A cell that spans is one object, at each position that it covers."""

    text: str = ""


Grid: TypeAlias = list[list[Cell]]


class FlatTable(NamedTuple):
    titles: list[str]  # cells above the header that span all columns
    header: list[str]  # empty if the table has none
    rows: list[list[str]]

    def to_markdown(self) -> str:
        """Markdown needs a header row, so a table that has none gets an empty one."""
        if not (self.header or self.rows):
            return ""
        header = self.header or [""] * len(self.rows[0])
        rows = [header, ["---"] * len(header), *self.rows]
        cells = ([markdown.one_line(cell).replace("|", r"\|") for cell in row] for row in rows)
        text = "\n".join("| " + " | ".join(row) + " |" for row in cells)
        return markdown.paragraphs(*map(markdown.escaped, self.titles), text)


def from_texts(rows: Sequence[Sequence[str]]) -> Grid:
    return [[Cell(text) for text in row] for row in rows]


def is_figure(text: str) -> bool:
    """Whether the text is a number, or a mark such as a dash that stands for none."""
    return len(text) < LONGEST_FIGURE and bool(FIGURE.fullmatch(text) or NO_FIGURE.fullmatch(text))


def is_one_figure(left: str, right: str) -> bool:
    """Whether one is a figure, and the other its currency sign, percent sign or bracket."""
    if SUFFIX.fullmatch(right):
        return is_figure(left) and not YEAR.fullmatch(left)
    return bool(CURRENCY.fullmatch(left)) and is_figure(right) and not CURRENCY.match(right)


def are_figures(texts: Sequence[str]) -> bool:
    """Whether a row's cells, without its label, hold data and not the names of columns."""
    figures = [text for text in texts if is_figure(text)]
    numbers = [int(text) for text in figures if text.isdecimal() and len(text) < 3]
    is_count = 3 < len(numbers) == len(figures) and all(b == a + 1 for a, b in pairwise(numbers))
    return not (is_count or all(YEAR.fullmatch(text) or PERIOD.fullmatch(text) for text in figures))


def flatten(grid: Grid, header_rows: int | None = None) -> FlatTable:
    """`header_rows` is how many rows the file marks as its header. Otherwise the cells decide."""
    if header_rows:
        header_rows = sum(any(cell.text for cell in row) for row in grid[:header_rows])
    grid = [row for row in grid if any(cell.text for cell in row)]
    borders = _named_borders(grid)
    grid = _merge_columns([_attach_signs(row, borders) for row in grid])
    titles = []
    while len(grid) > 2 and len(grid[0]) > 1 and grid[0][0] is grid[0][-1]:
        titles.append(grid.pop(0)[0].text)
        header_rows = header_rows and (header_rows - 1 or None)
    if header_rows is None:
        header_rows = count_header_rows(grid)
    return FlatTable(titles, column_names(grid[:header_rows]), _body(grid[header_rows:]))


def count_header_rows(grid: Grid) -> int:
    """The first row is the header unless it holds figures. More rows of names may follow."""
    if all(map(is_data, grid[:2])):
        return 0
    count, most = 1, min(MOST_HEADER_ROWS, len(grid) - 1)
    while count < most and _continues_header(grid[:count], grid[count:]):
        count += 1
    return count


def is_data(row: list[Cell]) -> bool:
    return bool(row[0].text) and are_figures([cell.text for cell in row[1:]])


def _continues_header(header: Grid, below: Grid) -> bool:
    """Whether the first row `below` names the columns of a group, or says what they count."""
    above, row = header[-1], below[0]
    named = [at for at, cell in enumerate(row) if cell.text and cell not in (row[0], above[at])]
    unnamed = {at for at in range(len(row)) if not any(each[at].text for each in header)}
    has_label = bool(row[0].text) and row[0] is not above[0]
    has_figures = are_figures([row[at].text for at in named])
    upper, lower = Counter(above), Counter(row)  # how many columns each cell spans
    is_in_group = [upper[above[at]] > lower[row[at]] or at in unnamed for at in named]
    data = next(filter(is_data, below[1:MOST_HEADER_ROWS]), None)
    if named and all(is_in_group) and not unnamed.issuperset(named):
        is_like_body = has_figures or (above[0].text and not data)
        return not (has_label and is_like_body)
    if has_figures or not (named and data and all(is_figure(data[at].text) for at in named)):
        return False
    return not has_label or any(is_in_group)


def column_names(header: Grid) -> list[str]:
    """Joins each column's names. One that stands over a part of a group names the whole group."""
    rows = [[cell.text for cell in row] for row in header]
    groups = repeated_groups(rows[-1]) if rows else []
    for row in rows[:-1]:
        is_one_each = all(sum(bool(row[at]) for at in group) == 1 for group in groups)
        if is_one_each and len({row[at] for at in chain(*groups)} - {""}) > 1:
            for group in groups:
                row[group.start : group.stop] = [max(row[at] for at in group)] * len(group)
    return [" ".join(dict.fromkeys(filter(None, names))) for names in zip(*rows, strict=True)]


def repeated_groups(names: list[str]) -> list[range]:
    """The runs of columns that have the same names, as in "Sales, Costs, Sales, Costs"."""
    counts = Counter(names)
    first = next((name for name in names[1:] if name and counts[name] > 1), None)
    starts = [at for at, name in enumerate(names) if name == first]
    groups = [range(start, start + starts[1] - starts[0]) for start in starts]
    return groups if len({tuple(names[each.start : each.stop]) for each in groups}) == 1 else []


def _named_borders(grid: Grid) -> set[int]:
    """The columns whose name differs from the next one's, as in "Currency, Price"."""
    top = takewhile(lambda row: not are_figures([cell.text for cell in row]), grid)
    pairs = ((at, a, b) for row in top for at, (a, b) in enumerate(pairwise(row)))
    return {at for at, a, b in pairs if a is not b and a.text and b.text}


def _attach_signs(row: list[Cell], borders: set[int]) -> list[Cell]:
    """Makes one cell of a figure and the signs that have their own cells beside it."""
    joined: dict[Cell, Cell] = {}
    for at, (left, right) in enumerate(pairwise(row)):
        if left is not right and at not in borders and is_one_figure(left.text, right.text):
            cell = joined.setdefault(left, Cell(left.text))
            cell.text += right.text
            joined[right] = cell
    return [joined.get(cell, cell) for cell in row]


def _merge_columns(grid: Grid) -> Grid:
    """Drops empty columns, and merges those that a cell spans and no row tells apart."""
    columns: Grid = []
    for column in zip_longest(*grid, fillvalue=Cell()):
        pairs = list(zip(columns[-1], column, strict=True)) if columns else []
        if {a is b for a, b in pairs if a.text and b.text} == {True}:
            columns[-1] = [a if a.text else b for a, b in pairs]
        elif any(cell.text for cell in column):
            columns.append(list(column))
    return [list(row) for row in zip(*columns, strict=True)]


def _body(grid: Grid) -> list[list[str]]:
    rows: list[list[str]] = []
    seen: set[Cell] = set()
    for row, below in pairwise([*grid, []]):
        filled = {cell for cell in row if cell.text}
        if filled <= seen or filled.issubset(below):  # it has nothing of its own
            continue
        rows.append([])
        for left, cell in pairwise([Cell(), *row]):
            is_once = cell is left and (cell is row[0] or is_figure(cell.text))
            is_long = cell in seen and len(cell.text) > LONGEST_REPEATED
            rows[-1].append("" if is_once or is_long else cell.text)
            seen.add(cell)
    return rows
