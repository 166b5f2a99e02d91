"""Finds a table's header, below any titles, and with it the delimiter."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from statistics import median_low
from typing import NamedTuple, TypeAlias

from hybrid_retriever.readers.cells import read_cell
from hybrid_retriever.readers.delimited import DELIMITERS, Row, split_rows
from hybrid_retriever.readers.files import File

ROWS_SEARCHED = 30
SENTENCE = re.compile(r"([?!]|\s\w+\.)$")

NameCounter: TypeAlias = Callable[[Sequence[str]], int]  # counts the wanted column names in a row


class Header(NamedTuple):
    delimiter: str
    line: int = 0
    names: tuple[str, ...] = ()
    alternative: int = 0  # the line of a row that may be the header instead

    def rows(self, file: File) -> Iterator[Row]:
        return self.below(split_rows(file, self.delimiter, len(self.names)))

    def below(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Printed reports and joined files repeat their header."""
        return (row for row in rows if row.line > self.line and row.used != self.names)


def find_header(file: File, wanted: NameCounter) -> Header | None:
    """Chooses the delimiter under which the most rows have as many cells as their header."""
    likelihoods = {}
    for delimiter in DELIMITERS:
        if rows := list(islice(split_rows(file, delimiter), ROWS_SEARCHED)):
            top = _header_row(rows, wanted)
            header = Header(delimiter, top.line, top.used, _alternative(rows, top, wanted))
            likelihoods[header] = _likelihood(rows, top, wanted(top.used))
    return max(likelihoods, key=likelihoods.__getitem__, default=None)


def _header_row(rows: Sequence[Row], wanted: NameCounter) -> Row:
    """The first row that is not a title. A column name in a data row does not count."""
    for place, row in enumerate(rows[:-1]):
        if not _is_title(row, rows[place + 1 :], wanted):
            return row
    return rows[-1]


def _alternative(rows: Sequence[Row], header: Row, wanted: NameCounter) -> int:
    if wanted(header.used):
        return 0
    place = rows.index(header)
    above = [row for row in rows[:place] if len(row.used) > 1 and not _is_preamble(row.used)]
    below = [row for row in rows[place + 1 : place + 2] if wanted(row.used)]
    return next((row.line for row in above + below), 0)


def _likelihood(rows: list[Row], header: Row, named: int) -> tuple[bool, int, int, int]:
    width, place = len(header.used), rows.index(header)
    is_certain = named > 1 or (named == 1 and width > 1 and place == 0)
    fitting = sum(len(row.used) <= width <= len(row.cells) for row in rows[place:])
    if width == 1:  # any file has one column under a delimiter that it lacks
        fitting = fitting - 1 if named else 0
    return is_certain, fitting, named, width


def _is_title(row: Row, below: Sequence[Row], wanted: NameCounter) -> bool:
    width, usual = len(row.used), median_low(len(each.used) for each in below)
    if wanted(row.used) and width > 1:
        return False
    if 2 * width <= usual or _is_group_header(row, below):
        return True
    headers = [each.used for each in below if len(each.used) > 1 and _are_names(each.used)]
    # One known name, such as `text`, may be a value. It needs a second sign.
    enough = 1 if width == 1 or _is_preamble(row.used) or _has_text_column(below, wanted) else 2
    if any(wanted(names) >= enough for names in headers):
        return True
    next_wider = next((each.used for each in below if len(each.used) > width), ())
    return width < usual and next_wider in headers


def _is_group_header(row: Row, below: Sequence[Row]) -> bool:
    """Whether the row has gaps, as merged cells leave, and is followed by names and then values."""
    if len(below) < 2 or "" not in row.used[1:]:
        return False
    return all(below[0].used) and _are_names(below[0].used) and _has_values(below[1].used)


def _has_text_column(rows: Sequence[Row], wanted: NameCounter) -> bool:
    """Whether the first row names a text column, and has prose or values under its names."""
    header, *body = (row.used for row in rows)
    if not (wanted(header) and body):
        return False
    for name, *cells in zip_longest(header, *body, fillvalue=""):
        is_prose = wanted([name]) and median_low(len(cell.split()) for cell in cells) > 2
        if is_prose or all(_has_values([cell]) for cell in cells):
            return True
    return False


def _is_preamble(cells: Sequence[str]) -> bool:
    """Whether the row is like `Shop notes, 2024` or `Printed by:,Stores`."""
    return _has_values(cells) or (cells[0].endswith(":") and not cells[-1].endswith(":"))


def _are_names(cells: Sequence[str]) -> bool:
    return not _has_values(cells) and not any(map(SENTENCE.search, cells))


def _has_values(cells: Sequence[str]) -> bool:
    return any(read_cell(cell).kind != "text" for cell in cells)
