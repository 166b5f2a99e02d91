"""XLSX and ODS: each sheet's cells, as it shows them."""

import re
from typing import NamedTuple

import anydoc

from hybrid_retriever.readers.converters import markdown, office, opendocument
from hybrid_retriever.readers.converters.packages import Package, attribute

HIDDEN = re.compile(rb"""(<(?:\w+:)?(?:row|col)\s[^<>]*?\b)hidden=["'](?:1|true)["']""")
UNCALCULATED = re.compile(rb"</(?:\w+:)?f>(?:<(?:\w+:)?v\s*/>|<v></v>)?</(?:\w+:)?c>")
EMPTY_STRING = re.compile(rb't="str"[^<>]*><f[^<>]*>[^<>]*</f>')


class Workbook(NamedTuple):
    sheets: dict[str, list[list[str]]]
    remarks: list[str]


def from_xlsx(data: bytes) -> Workbook:
    """Rows that a filter hides are read, as they are in the sheet's CSV."""
    package = Package(data)
    [main] = package.related("", "officeDocument")
    remarks = set()
    for name in package.related(main, "worksheet"):
        sheet = package.read(name)
        if UNCALCULATED.search(sheet) and UNCALCULATED.search(EMPTY_STRING.sub(b"", sheet)):
            remarks.add(
                "some formulas have no value yet; open and save it in a spreadsheet program"
            )
        package.write(name, HIDDEN.sub(rb"\1", sheet))
    for name in package.related(main, "sharedStrings"):
        if b"vertAlign" in package.read(name):
            for position in package.tree(name).iter("{*}vertAlign"):
                for text in position.getparent().itersiblings("{*}t"):
                    text.text = markdown.SCRIPTS.get(position.get("val"), "{}").format(
                        text.text or ""
                    )
    sheets = package.tree(main).iter("{*}sheet")
    shown = {each.get("name"): each.get("state", "visible") == "visible" for each in sheets}
    return _workbook(package, "xlsx", shown, list(remarks))


def from_ods(data: bytes) -> Workbook:
    package = opendocument.mended(data)
    content = package.tree("content.xml")
    hiding = content.iterfind(".//{*}style/{*}table-properties")
    hidden = {
        attribute(each.getparent(), "name")
        for each in hiding
        if attribute(each, "display") == "false"
    }
    sheets = content.iterfind(".//{*}spreadsheet/{*}table")
    shown = {
        attribute(each, "name"): attribute(each, "style-name") not in hidden for each in sheets
    }
    return _workbook(package, "ods", shown, [])


def _workbook(
    package: Package, format: anydoc.Format, shown: dict[str, bool], remarks: list[str]
) -> Workbook:
    names = {name.strip(): name for name in shown}
    name = next((name for name in shown if shown[name]), "")  # an only sheet gets no heading
    sheets = {}
    for block in office.parse(package.packed(), format).blocks:
        if block.kind == "heading":
            name = names.get(heading := office.inlines(block.content), heading)
        elif block.table and shown.get(name, True):
            sheets[name] = [
                list(map(markdown.with_scripts, row)) for row in office.rows(block.table)
            ]
    if hidden := [name for name in shown if not shown[name]]:
        remarks.append(f"hidden sheets are left out: {', '.join(map(repr, hidden))}")
    return Workbook(sheets, remarks)
