"""CSV and TSV: a document for each row."""

import csv
import logging
from collections import deque
from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import NamedTuple

from hybrid_retriever import limits
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.cells import ColumnType
from hybrid_retriever.readers.columns import Columns, fold, text_names
from hybrid_retriever.readers.files import File, Items

log = logging.getLogger(__name__)

DELIMITERS = "\t,;|"
ROWS_TO_HEADER = 30


class Layout(NamedTuple):
    delimiter: str
    line: int = 0  # where the header ends
    header: tuple[str, ...] = ()


class Row(NamedTuple):
    line: int
    cells: dict[str, str]


def read_table(file: File) -> Items:
    """Reads the file twice, first to learn the type of each column."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.DOCUMENT_CHARACTERS))
    if not (layout := _find_header(file)):
        return
    names = [name or f"column {place}" for place, name in enumerate(layout.header, 1)]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"line {layout.line}: two columns are named {twice!r}; rename one")
    columns = Columns.choose(names, file.options)
    kept = set(map(fold, file.options.get("keep_as_text", ())))
    for name in sorted(kept - set(map(fold, names))):  # other tables of its folder may have it
        log.warning("%s: there is no column %r to keep as text", file.name, name)
    others = [name for name in names if not columns.has(name)]
    types = {name: ColumnType(layout.delimiter) for name in others if fold(name) not in kept}
    for record in _records(file, layout, names, columns):
        if isinstance(record, Row):
            for name, kind in types.items():
                kind.see(record.cells[name], record.line)
    for name, kind in types.items():
        if kind.doubt:
            log.warning("%s: column %r is kept as text, as %s", file.name, name, kind.doubt)

    for number, record in enumerate(_records(file, layout, names, columns), 1):
        if isinstance(record, InputError):
            yield record
        else:
            cells = {name: cell or None for name, cell in record.cells.items()}
            typed = {name: kind.value(record.cells[name]) for name, kind in types.items()}
            yield columns.document(cells, file, number, typed)


def early_rows(file: File, delimiter: str) -> list[tuple[int, tuple[str, ...]]]:
    """Those among which the header must be."""
    return list(islice(rows(file, Layout(delimiter), strict=False), ROWS_TO_HEADER))


def _find_header(file: File) -> Layout | None:
    """The first row that names a text column: this settles the delimiter too."""
    candidates = [
        Layout(delimiter, line, cells)
        for delimiter in DELIMITERS
        for line, cells in early_rows(file, delimiter)
    ]
    wanted = text_names(file.options)

    def likelihood(layout: Layout) -> tuple[bool, bool, int]:
        names = set(map(fold, layout.header))
        return bool(wanted & names), len(names - {""}) > 1, -layout.line

    return max(candidates, key=likelihood, default=None)


def _records(
    file: File, layout: Layout, names: list[str], columns: Columns
) -> Iterator[Row | InputError]:
    for line, cells in rows(file, layout):
        named = dict(zip_longest(names, cells, fillvalue=""))
        if len(cells) > len(names):
            yield InputError(
                f"line {line}: {len(cells)} cells under a header of {len(names)}; "
                f"put quotes around a cell that holds {layout.delimiter!r}"
            )
        elif any(named[name] for name in (*columns.text, columns.title) if name):
            yield Row(line, named)  # one with no text is a total, units, or a note


def rows(file: File, layout: Layout, strict: bool = True) -> Iterator[tuple[int, tuple[str, ...]]]:
    """The rows under the header, with their lines, and without empty cells at their ends."""
    is_bare = strict and layout.delimiter == "\t" and _has_stray_quotes(file)
    with file.open() as stream:
        reader = csv.reader(
            stream,
            delimiter=layout.delimiter,
            quoting=csv.QUOTE_NONE if is_bare else csv.QUOTE_MINIMAL,
            skipinitialspace=True,
            strict=strict,
        )
        line = 0
        try:
            for row in reader:
                line, cells = reader.line_num, [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells and line > layout.line and tuple(cells) != layout.header:
                    yield line, tuple(cells)
        except csv.Error as error:
            raise InputError(
                f"line {line + 1}: its quotes do not pair up ({error}); "
                'inside a quoted cell, write " as ""'
            ) from None


def _has_stray_quotes(file: File) -> bool:
    """Spreadsheets quote the cells of TSV, and scripts do not."""
    with file.open() as stream:
        try:
            deque(csv.reader(stream, delimiter="\t", skipinitialspace=True, strict=True), maxlen=0)
        except csv.Error:
            return True
    return False
