"""Spreadsheets. A plain table is read row by row, as CSV is; the rest of a sheet is one text."""

from dataclasses import replace
from itertools import groupby, pairwise

from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers import tables
from hybrid_retriever.readers.cells import read_cell
from hybrid_retriever.readers.columns import Columns
from hybrid_retriever.readers.converters import grid, markdown
from hybrid_retriever.readers.converters.grid import Cell, Grid
from hybrid_retriever.readers.converters.markdown import Converted
from hybrid_retriever.readers.delimited import Row
from hybrid_retriever.readers.files import File, Items, Note, ReadOptions

TABLE_SHARE = 0.7  # a sheet with fewer of its cells in one table is free-form
LONGEST_FORM = 20  # two columns of up to so many rows may be labels and their values


class SheetRow:
    """In `texts`, a cell that spans columns is only in the first, and a long one only once."""

    def __init__(self, line: int, cells: list[Cell], above: list[Cell]) -> None:
        self.line, self.cells = line, cells
        long = {cell for cell in above if len(cell.text) > grid.LONGEST_REPEATED}
        self.texts = ["" if a is b or b in long else b.text for a, b in pairwise([Cell(), *cells])]
        self.filled = [at for at, text in enumerate(self.texts) if text]


def read_workbook(file: File, format: str) -> Items:
    sheets, remarks = _workbook(file.path.read_bytes(), format)
    if len(sheets) > 1:  # ids may repeat from sheet to sheet
        file = replace(file, options={"id_column": None, **file.options})
    for name, cells in sheets.items():
        id, title = f"{file.name}#{name}", f"{file.name.split('/')[-1]}, {name}"
        sheet = replace(file, sheet=name)
        blocks = _blocks(cells)
        records = _extract_records(blocks, file.options)
        for item in tables.read_sheet(sheet, records) if records else ():
            if isinstance(item, Document):
                own_id = item.id.replace(f"{file.name}#", f"{id}#", 1)
                item = replace(item, id=own_id, title=item.title or title)
            yield Note(f"sheet {name!r}: {item.text}") if isinstance(item, Note) else item
        if any(blocks):
            yield sheet.describe(Document(_markdown(name, blocks), id, title), format)
    yield from map(Note, remarks)


def as_markdown(data: bytes, format: str) -> Converted:
    sheets, remarks = _workbook(data, format)
    texts = (_markdown(name, _blocks(cells)) for name, cells in sheets.items())
    return Converted(markdown.paragraphs(*texts), remarks=remarks)


def _workbook(data: bytes, format: str) -> tuple[dict[str, Grid], list[str]]:
    from hybrid_retriever.readers.converters.workbooks import from_ods, from_xls, from_xlsx

    return {"ods": from_ods, "xls": from_xls, "xlsx": from_xlsx}[format](data)


def _blocks(cells: Grid) -> list[list[SheetRow]]:
    """Splits a sheet at empty rows, except within a table. Titles get a block of their own."""
    blocks: list[list[SheetRow]] = []
    width = max(map(len, cells), default=0)
    padded = (row + [Cell()] * (width - len(row)) for row in cells)
    rows = (SheetRow(at, row, above) for at, (above, row) in enumerate(pairwise([[], *padded]), 1))
    for is_filled, group in groupby(rows, lambda row: bool(row.filled)):
        block = list(group) if is_filled else []
        if block and blocks and _continues_table(blocks[-1], block):
            blocks[-1] += block
        elif block:
            top = _count_titles(block)
            blocks += filter(None, [block[:top], block[top:]])
    return blocks


def _count_titles(block: list[SheetRow]) -> int:
    """A title fills few cells. Two names that reach beyond the second column head groups."""
    most = min(2, max(len(row.filled) for row in block) / 2)
    third = sorted({at for row in block for at in row.filled})[:3][-1]
    rows = (row.filled for row in block)
    return [len(at) > most or (len(at) > 1 and at[-1] >= third) for at in rows].index(True)


def _continues_table(table: list[SheetRow], block: list[SheetRow]) -> bool:
    """Whether the block, after any section label, is data that fits under the table's header."""
    named = {at for row in table[: grid.MOST_HEADER_ROWS] for at in row.filled}
    row = next((row for row in block[:2] if len(row.filled) > 1), block[0])
    is_data = grid.are_figures([row.texts[at] for at in row.filled[1:]])
    if not is_data and _is_header(table[0].texts):
        label, *values = row.texts[row.filled[0] :]
        has_names = label == table[0].texts[row.filled[0]] or any(map(grid.YEAR.fullmatch, values))
        is_data = row is block[0] and (
            _is_header(table[-1].texts) if _is_header(row.texts) else not has_names
        )
    return is_data and named >= {*row.filled[1:]} and 2 * len(row.filled) > len(named) > 2


def _is_header(texts: list[str]) -> bool:
    names = list(filter(None, texts))
    is_text = all(read_cell(name).kind == "text" and not name.endswith(":") for name in names)
    return is_text and len(set(names)) == len(names)


def _extract_records(blocks: list[list[SheetRow]], options: ReadOptions) -> list[Row]:
    """Takes a sheet's table out of its blocks, with the header. Rows with no text stay."""
    sizes = [sum(len(row.filled) for row in block) for block in blocks]
    if not blocks or max(sizes) < TABLE_SHARE * sum(sizes):
        return []
    table = blocks[sizes.index(max(sizes))]
    used = sorted({at for row in table for at in row.filled})
    top = [[row.cells[at] for at in used] for row in table[: 2 * grid.MOST_HEADER_ROWS]]
    count = grid.count_header_rows(top) or 1
    names, rows = list(map(markdown.one_line, grid.column_names(top[:count]))), table[count:]
    if not (rows and all(names) and _is_header(names)):
        return []
    try:
        columns = Columns.choose(names, options)
    except InputError:  # the options are for another sheet, or no one column is the text
        return []
    if not columns.prose and len(names) < 3 and len(rows) < LONGEST_FORM:
        return []
    texts = [used[names.index(name)] for name in columns.required]
    header = Row(table[count - 1].line, tuple(names))
    kept = [row for row in rows if not any(row.texts[at] for at in texts)]
    table[:] = table[:count] + kept if kept else []
    return [header, *(Row(row.line, tuple(row.texts[at] for at in used)) for row in rows)]


def _markdown(name: str, blocks: list[list[SheetRow]]) -> str:
    return markdown.paragraphs(markdown.heading(name, 1), *map(_block_text, blocks))


def _block_text(block: list[SheetRow]) -> str:
    if len(block) > 1 and any(len(row.filled) > 1 for row in block):
        return grid.flatten([row.cells for row in block]).to_markdown()
    lines = (" | ".join(filter(None, row.texts)) for row in block)
    return markdown.escaped("\n".join(line for line, _ in groupby(lines)))
