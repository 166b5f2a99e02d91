"""Splits CSV and TSV into rows, so that one row's quotes do not take the next rows with them."""

import csv
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from hybrid_retriever import limits
from hybrid_retriever.readers.files import BAD_BYTE, File, undecodable

DELIMITERS = "\t,;|"
BAD_QUOTES = 'its quotes do not pair up; inside a quoted cell, write " as ""'
CUT_OFF = "it seems to be cut off"


class Row(NamedTuple):
    line: int  # on which it begins
    cells: tuple[str, ...]
    fault: str = ""  # why its cells cannot be trusted
    has_line_end: bool = True

    @property
    def used(self) -> tuple[str, ...]:
        """Without the empty cells at its end."""
        end = len(self.cells)
        while end and not self.cells[end - 1]:
            end -= 1
        return self.cells[:end]


def split_rows(file: File, delimiter: str, width: int = 0) -> Iterator[Row]:
    """The rows that are not empty. `width` is the number of columns, once that is known."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.DOCUMENT_CHARACTERS))
    broken = 0  # the line of a bad row whose quoted cell may go on
    with file.open_records() as stream:
        for raw in _records(stream, delimiter, width):
            line, cells = raw[:2]
            row = raw._replace(cells=tuple(cell.lstrip("\ufeff").strip() for cell in cells))
            if not any(row.cells):
                continue
            if row.fault:
                broken = line
                yield row
            elif bad := BAD_BYTE.search("".join(cells)):
                yield row._replace(fault=undecodable(bad[0]))
            elif broken and len(cells) < width:
                yield Row(line, ("",), f"it seems to be a part of line {broken}")
            else:
                broken = 0
                yield row


def _records(stream: Iterator[str], delimiter: str, width: int) -> Iterator[Row]:
    again: deque[str] = deque()  # lines that a stray quote had swallowed
    taken: list[str] = []

    def lines() -> Iterator[str]:
        # Only the last line that was swallowed can open a cell: so no line is read many times.
        while line := again.popleft() if again else next(stream, ""):
            taken.append(line)
            yield line
            if again:
                return

    number = 1
    while True:
        taken.clear()
        try:
            reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
            cells = next(reader, None)
        except csv.Error as error:
            cells = None
            # A quote that is never closed is a stray one only if whole rows follow it.
            is_short = (line.strip() and line.count(delimiter) + 1 < width for line in taken)
            if "end of data" in str(error) and not again and (width == 1 or any(is_short)):
                yield Row(number, ('"',), f"{CUT_OFF} within quotes, or {BAD_QUOTES}")
                return
        if not taken:
            return
        if cells is not None and not _swallows_cells(cells, taken, delimiter, width):
            yield Row(number, tuple(cells), "", taken[-1].endswith("\n"))
            number += len(taken)
        else:  # spreadsheets quote the cells of TSV, and scripts do not
            fault = "" if delimiter == "\t" else BAD_QUOTES
            yield Row(number, tuple(taken[0].split(delimiter)), fault, taken[0].endswith("\n"))
            again.extend(taken[1:])
            number += 1


def _swallows_cells(cells: list[str], lines: list[str], delimiter: str, width: int) -> bool:
    """Whether two quotes that pair up are more likely to be text, as in `"Best` and `5"`."""
    first, last = (line.split(delimiter) for line in (lines[0], lines[-1].strip()))
    if len(lines) == 1:
        return delimiter == "\t" and len(cells) < len(first) == width
    if not any(delimiter in cell for cell in cells if "\n" in cell):
        return False
    if delimiter == "\t":
        return len(first) >= min(len(cells), width or len(cells)) and len(last) > 1
    # Prose has commas. But it would not make each line a whole row, and the record none.
    return len(first) == len(last) == width != len(cells)
