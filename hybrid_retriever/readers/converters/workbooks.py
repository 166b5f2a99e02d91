"""XLSX and ODS: each sheet's cells, as it shows them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import anydoc

from hybrid_retriever.readers.converters import markdown, office, opendocument
from hybrid_retriever.readers.converters.packages import Element, Package, attribute

HIDDEN = re.compile(rb"""(<(?:\w+:)?(?:row|col)\s[^<>]*?\b)hidden=["'](?:1|true)["']""")
UNCALCULATED = re.compile(rb"</(?:\w+:)?f>(?:<(?:\w+:)?v\s*/>|<v></v>)?</(?:\w+:)?c>")
EMPTY_STRING = re.compile(rb't="str"[^<>]*><f[^<>]*>[^<>]*</f>')


class Workbook(NamedTuple):
    sheets: dict[str, list[list[str]]]
    remarks: list[str]


class Sheet(NamedTuple):
    name: str
    is_shown: bool
    asides: list[str]  # its comments and text boxes, which anydoc passes over


def from_xlsx(data: bytes) -> Workbook:
    """Rows that a filter hides are read, as they are in the sheet's CSV."""
    package = Package(data)
    [main] = package.related("", "officeDocument")
    for part in package.related(main, "sharedStrings"):
        if b"vertAlign" in package.read(part):
            _mark_scripts(package.tree(part))
    parts = package.links(main, "worksheet")
    sheets, remarks = [], []
    for sheet in package.tree(main).iter("{*}sheet"):
        name, part = sheet.get("name"), parts.get(attribute(sheet, "id"), "")
        if not part:  # a chart
            continue
        cells = package.read(part)
        if UNCALCULATED.search(cells) and UNCALCULATED.search(EMPTY_STRING.sub(b"", cells)):
            remarks.append(f"formulas in {name!r} have no values yet; open and save it in Excel")
        package.write(part, HIDDEN.sub(rb"\1", cells))
        is_shown = sheet.get("state", "visible") == "visible"
        sheets.append(Sheet(name, is_shown, list(_asides(package, part))))
    return _workbook(package, "xlsx", sheets, remarks)


def from_ods(data: bytes) -> Workbook:
    package = opendocument.mended(data)
    content = package.tree("content.xml")
    styles = content.iterfind(".//{*}style/{*}table-properties")
    hiding = [each.getparent() for each in styles if attribute(each, "display") == "false"]
    hidden = {attribute(style, "name") for style in hiding}
    sheets = []
    for table in content.iterfind(".//{*}spreadsheet/{*}table"):
        asides = []
        for aside in list(table.iter("{*}annotation", "{*}text-box", "{*}custom-shape")):
            text = " ".join(map(opendocument.text_of, aside.iter("{*}p")))
            asides.append(markdown.comment(text) if aside.tag.endswith("annotation") else text)
            aside.clear()
        is_shown = attribute(table, "style-name") not in hidden
        sheets.append(Sheet(attribute(table, "name"), is_shown, asides))
    return _workbook(package, "ods", sheets, [])


def _mark_scripts(strings: Element) -> None:
    for position in strings.iter("{*}vertAlign"):
        for text in position.getparent().itersiblings("{*}t"):
            text.text = markdown.SCRIPTS.get(position.get("val"), "{}").format(text.text or "")


def _asides(package: Package, sheet: str) -> Iterator[str]:
    for part in package.related(sheet, "drawing"):
        for paragraph in package.tree(part).iter("{*}p"):
            yield "".join(paragraph.itertext("{*}t", with_tail=False))
    for part in package.related(sheet, "comments"):
        for comment in package.tree(part).iter("{*}comment"):
            yield markdown.comment("".join(comment.itertext("{*}t", with_tail=False)))


def _workbook(
    package: Package, format: anydoc.Format, sheets: list[Sheet], remarks: list[str]
) -> Workbook:
    shown = [sheet for sheet in sheets if sheet.is_shown]
    name = None  # an only sheet gets no heading
    grids = {}
    for block in office.parse(package.packed(), format).blocks:
        if block.kind == "heading":
            name = markdown.one_line(office.inlines(block.content))
        elif block.table:
            grids[name or markdown.one_line(shown[0].name)] = office.rows(block.table)
    cells = {}
    for sheet in shown:
        grid = grids.get(markdown.one_line(sheet.name), [])
        rows = [*grid, [], *([aside] for aside in sheet.asides)]
        if any(map(any, rows)):
            cells[sheet.name] = [list(map(markdown.with_scripts, row)) for row in rows]
    if hidden := [sheet.name for sheet in sheets if not sheet.is_shown]:
        remarks.append(f"hidden sheets are left out: {', '.join(map(repr, hidden))}")
    return Workbook(cells, remarks)
