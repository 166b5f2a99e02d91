"""Spreadsheets. A plain table is read row by row, as CSV is; the rest of a sheet is one text."""

from dataclasses import replace
from itertools import groupby

from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers import tables
from hybrid_retriever.readers.cells import read_cell
from hybrid_retriever.readers.columns import Columns
from hybrid_retriever.readers.converters import markdown
from hybrid_retriever.readers.converters.markdown import Converted
from hybrid_retriever.readers.delimited import Row
from hybrid_retriever.readers.files import File, Items, Note, ReadOptions

TABLE_SHARE = 0.7  # a sheet with fewer of its cells in one table is free-form
LONGEST_FORM = 20  # two columns of up to so many rows may be labels and their values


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


def _workbook(data: bytes, format: str) -> tuple[dict[str, list[list[str]]], list[str]]:
    from hybrid_retriever.readers.converters.workbooks import from_ods, from_xls, from_xlsx

    return {"ods": from_ods, "xls": from_xls, "xlsx": from_xlsx}[format](data)


def _blocks(cells: list[list[str]]) -> list[list[Row]]:
    """Splits a sheet at empty rows, except within a table. Titles get a block of their own."""
    blocks: list[list[Row]] = []
    width = max(map(len, cells), default=0)
    rows = (Row(line, (*each, *[""] * (width - len(each)))) for line, each in enumerate(cells, 1))
    for is_filled, group in groupby(rows, lambda row: any(row.cells)):
        block = list(group) if is_filled else []
        if block and blocks and _continues_table(blocks[-1], block[0]):
            blocks[-1] += block
        elif block:
            widest = max(map(_filled, block))
            top = next(at for at, row in enumerate(block) if _filled(row) > min(2, widest / 2))
            blocks += filter(None, [block[:top], block[top:]])
    return blocks


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _continues_table(block: list[Row], row: Row) -> bool:
    """Whether the row is data that fits under the block's header."""
    header = block[0]
    fits = all(name or not cell for name, cell in zip(header.cells, row.cells, strict=True))
    is_data = not _is_header(row) or _is_header(block[-1])
    return fits and is_data and _is_header(header) and 2 * _filled(row) > _filled(header) > 2


def _is_header(row: Row) -> bool:
    names = list(filter(None, row.cells))
    is_text = all(read_cell(name).kind == "text" and not name.endswith(":") for name in names)
    return is_text and len(set(names)) == len(names)


def _extract_records(blocks: list[list[Row]], options: ReadOptions) -> list[Row]:
    """Takes a sheet's table out of its blocks, with the header. Rows with no text stay."""
    sizes = [sum(map(_filled, block)) for block in blocks]
    if not blocks or max(sizes) < TABLE_SHARE * sum(sizes):
        return []
    table = blocks[sizes.index(max(sizes))]
    header, *rows = table
    used = [at for at in range(len(header.cells)) if any(row.cells[at] for row in table)]
    names = [header.cells[at] for at in used]
    if not (rows and all(names) and _is_header(header)):
        return []
    try:
        columns = Columns.choose(names, options)
    except InputError:  # the options are for another sheet, or no one column is the text
        return []
    if not columns.prose and len(names) < 3 and len(rows) < LONGEST_FORM:
        return []
    texts = [header.cells.index(name) for name in columns.required]
    kept = [row for row in rows if not any(row.cells[at] for at in texts)]
    table[:] = [header, *kept] if kept else []
    header = header._replace(cells=tuple(map(markdown.one_line, header.cells)))
    return [Row(row.line, tuple(row.cells[at] for at in used)) for row in (header, *rows)]


def _markdown(name: str, blocks: list[list[Row]]) -> str:
    return markdown.paragraphs(markdown.heading(name, 1), *map(_block_text, blocks))


def _block_text(block: list[Row]) -> str:
    if len(block) > 1 and max(map(_filled, block)) > 1:
        return markdown.table([row.cells for row in block])
    return markdown.escaped("\n".join(" | ".join(filter(None, row.cells)) for row in block))
