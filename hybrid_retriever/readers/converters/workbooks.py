"""XLSX, XLS and ODS: each sheet's cells, as it shows them."""

import html
import re
import string
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise, product, tee
from typing import NamedTuple, TypeAlias

import anydoc
from lxml import etree

from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.converters import markdown, office, opendocument
from hybrid_retriever.readers.converters.formatting import Formatting, apply_formatting
from hybrid_retriever.readers.converters.grid import Cell, Grid
from hybrid_retriever.readers.converters.packages import Element, Package, attribute

HIDDEN = re.compile(rb"""(<(?:\w+:)?(?:row|col)\s[^<>]*?\b)hidden=["'](?:1|true)["']""")
HIDDEN_CELLS = "its hidden rows and columns are read too, so a search can show them"
RUN_FORMATS = re.compile(rb"vertAlign|strike|Symbol|Wingdings")
CONTROL_CODE = re.compile(r"_x00[01][\dA-F]_(\s?)")
UNCALCULATED = re.compile(rb"</(?:\w+:)?f>(?:<(?:\w+:)?v\s*/>|<v></v>)?</(?:\w+:)?c>")
EMPTY_STRING = re.compile(rb't="str"[^<>]*><f[^<>]*>[^<>]*</f>')
MARGIN = re.compile(rb"<(?:\w+:)?(?:odd|even|first)(?:Header|Footer)\b[^<>]*>([^<]+)")
MARGIN_CODE = re.compile(r'&("[^"]*"|K[\w+-]{6}|\d+|\[\w+\]|.)')  # a font, colour, size or field
MARGIN_TEXTS = {"&": "&"} | dict.fromkeys("LCR", "\n")
MARGIN_TEXTS |= dict.fromkeys(["P", "N", "[PAGE]", "[PAGES]"], office.PAGE_FIELD)
# In the page header of an ODS, these hold only placeholders.
FIELDS = ["{*}sheet-name", "{*}title", "{*}file-name", "{*}date", "{*}time"]
# Excel's built-in formats for Chinese, Japanese, Korean and Thai dates, which anydoc lacks.
ASIAN_DATES = dict.fromkeys(map(str, [*range(27, 37), *range(50, 59), *range(71, 75), 81]), "14")
ASIAN_DATES |= {"32": "20", "33": "21", "75": "20", "76": "21", "77": "22"}  # these have times
EMPTY_CELLS = re.compile(rb"<(?:\w+:)?(?:c|row)\b[^<>]*/>|<row\b[^<>]*>(?:<c\b[^<>]*/>)*+</row>")
REFERENCE = re.compile(rb'(?:(?<= r=")|(?<= ref=")|(?<=\d:)(?=[A-Z]))([A-Z]{0,3})(\d{1,7})(?=[":])')
LETTERS = string.ascii_uppercase.encode()

Workbook: TypeAlias = tuple[dict[str, Grid], list[str]]  # cells by sheet, and remarks


class Sheet(NamedTuple):
    name: str
    is_visible: bool
    other_texts: list[str]  # comments, text boxes, page headers and footers, which anydoc skips


def from_xlsx(data: bytes) -> Workbook:
    """Rows that a filter hides are read, as they are in the sheet's CSV."""
    package = Package(data)
    [main] = package.related("", "officeDocument")
    parts = package.links(main, "worksheet")
    for part in [*package.related(main, "sharedStrings"), *parts.values()]:
        if b"rPr>" in package.read(part) and RUN_FORMATS.search(package.read(part)):
            apply_formatting(package.tree(part), _run_formatting, ("{*}r", "{*}t"))
            package.write(part, etree.tostring(package.tree(part), encoding="utf-8"))
    _use_known_date_formats(package.related_tree(main, "styles"))
    sheets, remarks = [], []
    for sheet in package.tree(main).iter("{*}sheet"):
        name, part = sheet.get("name"), parts.get(attribute(sheet, "id"), "")
        if not part:
            remarks.append(f"{name!r} is left out: it is a chart or a macro, and has no cells")
            continue
        cells = package.read(part)
        if UNCALCULATED.search(cells) and UNCALCULATED.search(EMPTY_STRING.sub(b"", cells)):
            remarks.append(f"formulas in {name!r} have no values yet; open and save it in Excel")
        shown, hidden = HIDDEN.subn(rb"\1", cells)
        package.write(part, shown)
        is_visible = sheet.get("state", "visible") == "visible"
        remarks += [HIDDEN_CELLS] if hidden and is_visible else []
        codes = MARGIN.findall(cells, cells.rfind(b"sheetData>"))
        margins = margin_lines(html.unescape(each.decode()) for each in codes)
        sheets.append(Sheet(name, is_visible, [*_drawings_and_comments(package, part), *margins]))
    try:
        return _read_cells(package.packed(), "xlsx", sheets, remarks)
    except InputError:  # it may be large only because of a stray cell
        for part in parts.values():
            package.write(part, _without_gaps(package.read(part)))
        return _read_cells(package.packed(), "xlsx", sheets, remarks)


def from_xls(data: bytes) -> Workbook:
    from hybrid_retriever.readers.converters.legacy_office import unhide_xls

    data, sheets, remarks = unhide_xls(data)
    return _read_cells(data, "xlsx", sheets, remarks)  # anydoc's name for both of Excel's formats


def from_ods(data: bytes) -> Workbook:
    package, remarks = opendocument.open_package(data)
    content, shared = package.tree("content.xml"), package.tree("styles.xml")
    etree.strip_elements(shared, *FIELDS, with_tail=False)
    styles = {attribute(each, "name"): each for each in content.iter("{*}style")}
    pages = {
        attribute(each, "name"): office.headers_and_footers(opendocument.margin_lines(each))
        for each in shared.iter("{*}master-page")
    }
    sheets = []
    for table in content.iterfind(".//{*}spreadsheet/{*}table"):
        comments = []
        for node in list(table.iter("{*}annotation", "{*}text-box", "{*}custom-shape")):
            text = opendocument.joined_paragraphs(node)
            comments.append(markdown.comment(text) if node.tag.endswith("annotation") else text)
            node.clear()
        style = styles.get(attribute(table, "style-name"), table)
        is_visible = attribute(style.find("{*}table-properties"), "display") != "false"
        is_hidden = is_visible and table.xpath(".//@*[local-name() = 'visibility'][. != 'visible']")
        remarks += [HIDDEN_CELLS] if is_hidden else []
        margins = pages.get(attribute(style, "master-page-name"), [])
        sheets.append(Sheet(attribute(table, "name"), is_visible, comments + margins))
    return _read_cells(package.packed(), "ods", sheets, remarks)


def _use_known_date_formats(styles: Element) -> None:
    defined = {each.get("numFmtId") for each in styles.iter("{*}numFmt")}
    for style in styles.iter("{*}xf"):
        if (format := style.get("numFmtId")) in ASIAN_DATES and format not in defined:
            style.set("numFmtId", ASIAN_DATES[format])


def _without_gaps(sheet: bytes) -> bytes:
    """Leaves one empty row or column of each gap, as anydoc fills a grid up to the last cell."""
    sheet = EMPTY_CELLS.sub(b"", sheet)
    columns, rows = zip(*REFERENCE.findall(sheet), (b"A", b"1"), strict=True)
    letters = (bytes(each) for size in (1, 2, 3) for each in product(LETTERS, repeat=size))
    numbers = (b"%d" % number for number in range(1, max(map(int, rows)) + 1))
    new = _renumbered(letters, set(columns)) | _renumbered(numbers, set(rows))
    return REFERENCE.sub(lambda at: b"".join(new.get(each, each) for each in at.groups()), sheet)


def _renumbered(names: Iterable[bytes], used: set[bytes]) -> dict[bytes, bytes]:
    """The new name of each row or column that is used, or that follows one."""
    old, new = tee(names)
    kept = (name for before, name in pairwise(chain([b""], old)) if used & {before, name})
    return dict(zip(kept, new, strict=False))


def margin_lines(codes: Iterable[str]) -> list[str]:
    """The text of page headers and footers that are written in Excel's codes."""
    lines = MARGIN_CODE.sub(lambda code: MARGIN_TEXTS.get(code[1], ""), "\n".join(codes))
    return office.headers_and_footers(lines.splitlines())


def _run_formatting(run: Element) -> Formatting:
    values = {etree.QName(each).localname: each.get("val") for each in run.iterfind("{*}rPr/*")}
    formatting = {"script": values.get("vertAlign"), "font": values.get("rFont")}
    formatting["struck"] = values.get("strike", "0") not in ("0", "false")
    return {name: value for name, value in formatting.items() if value}


def _drawings_and_comments(package: Package, sheet: str) -> Iterator[str]:
    for drawing in package.related(sheet, "drawing"):
        for part in (drawing, *package.related(drawing, "diagramData")):
            for paragraph in package.tree(part).iter("{*}p"):
                yield "".join(paragraph.itertext("{*}t", with_tail=False))
    for comment in package.related_tree(sheet, "comments").iter("{*}comment"):
        yield markdown.comment("".join(comment.itertext("{*}t", with_tail=False)))


def _cell_text(cell: str) -> str:
    """XML cannot hold control characters, so Excel writes a carriage return as _x000D_."""
    return markdown.with_scripts(CONTROL_CODE.sub(lambda code: code[1] or " ", cell))


def _read_cells(
    data: bytes, format: anydoc.Format, sheets: list[Sheet], remarks: list[str]
) -> Workbook:
    visible = [sheet for sheet in sheets if sheet.is_visible]
    name = None  # an only sheet gets no heading
    grids = {}
    for block in office.parse(data, format).blocks:
        if block.kind == "heading":
            name = markdown.one_line(office.inlines(block.content))
        elif block.table:
            grids[name or markdown.one_line(visible[0].name)] = office.cells(block.table)
    cells = {}
    for sheet in visible:
        rows = grids.get(markdown.one_line(sheet.name), [])
        rows += [[], *([Cell(text)] for text in sheet.other_texts)]
        for cell in filter(lambda cell: cell.text, chain(*rows)):
            cell.text = _cell_text(cell.text)
            cells[sheet.name] = rows
    if hidden := [sheet.name for sheet in sheets if not sheet.is_visible]:
        remarks.append(f"hidden sheets are left out: {', '.join(map(repr, hidden))}")
    return cells, list(dict.fromkeys(remarks))
