"""Web pages. Navigation is removed, and what the library would misread is rewritten first."""

import re
from collections.abc import Iterator
from contextlib import suppress
from html import escape
from itertools import takewhile, zip_longest

from html_to_markdown import ConversionOptions, PreprocessingOptions, convert
from lxml import etree
from lxml.html import HtmlElement, HTMLParser, defs, document_fromstring, tostring

from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.converters import grid, markdown
from hybrid_retriever.readers.converters.formatting import FONTS, Formatting, apply_formatting
from hybrid_retriever.readers.converters.grid import Cell
from hybrid_retriever.readers.converters.markdown import Converted
from hybrid_retriever.readers.converters.navigation import (
    HEADINGS,
    class_and_id,
    mark_contents,
    remove_navigation,
)
from hybrid_retriever.readers.files import encoding_of

NOT_TEXT = ["script", "style", "template", "title", "svg", "iframe", "video", "audio", "ix:header"]
RUBY_READING = ["rt", "rp", "rtc"]  # between its characters, it would break a word
# These tags are dropped, since their Markdown would only cost tokens.
INLINE = "a b big cite dfn em font i ins mark rb ruby span strong u var hr"
# Browsers read on after these.
PAGE_END = re.compile(r"</(?:body|html)\s*>", re.IGNORECASE)
CDATA = re.compile(r"<!\[CDATA\[((?:(?!<!\[CDATA).)*?)\]\]>", re.DOTALL)  # text, in XHTML
FONT_TAG = re.compile(r"<(/?)font\b[^<>]*>", re.IGNORECASE)
SYMBOL_FONT = re.compile("|".join(FONTS), re.IGNORECASE)
# The first family in `font-family: Symbol, serif`, or in `font: 7pt "Times New Roman"`.
FONT_FAMILY = re.compile(
    r"""(?<![\w-])font(?:-family\s*:|\s*:[^;"',]*\d[a-z%]*\s)[\s"']*([^;,"'!]+)""", re.IGNORECASE
)
# To a browser, any heading's end tag ends a heading.
HEADING_END = re.compile(r"(<h([1-6])\b(?:[^<]++|<(?!/?h[1-6]\b))*+)</h[1-6]\b", re.IGNORECASE)
NOT_XML = re.compile(
    r"[\0-\x08\x0b-\x1f\ufdd6\ufffe\uffff]|&#0*(?:[1-8]|1[124-9]|2\d|3[01]);|&#x0*(?:[1-8bcef]|1[\da-f]);",
    re.IGNORECASE,
)
AS_BROWSERS_READ = {"iso-8859-1": "cp1252"}  # which has the quotes and the euro sign
BOX_TAGS = ("aside", "blockquote", "figure")
STYLE_RULE = re.compile(r"([^{}]*+)\{([^{}]*+)\}|[^{}]++")
CLASS_SELECTOR = re.compile(r"(?<![^\s,])\w*\.([\w-]+)\s*(?:,|$)")
STYLED_AS = {
    "sup": re.compile(r"vertical-align:\s*super|relative;\s*top:\s*-0?\.[2-9]"),
    "sub": re.compile(r"vertical-align:\s*sub|relative;\s*top:\s*0?\.[2-9]"),
    "s": re.compile(r"line-through"),
}
SECTION = re.compile(r"sect|chapter|entry|head|title")
BODY_TEXT = ("p", "ul", "ol", "dl", "pre", "table")
CELL_MARKS = {"code": "`", "s": "~~", "del": "~~", "strike": "~~"}
CELL_BREAKS = {*defs.block_tags, "br", "details", "figcaption", "section", "summary"} - {"ins"}
ROW_ORDER = {"thead": -1, "tfoot": 1}
TABLE_PLACE = "\ufdd6"  # a noncharacter, which the library sees in the place of each table
MOST_POSITIONS = 2_000_000  # in a table: its rows times its columns
WIDEST_CELL = 1000  # columns, as in HTML's standard
TOO_DEEP = "its tags are nested too deeply to read; close those that are left open"

OPTIONS = ConversionOptions(
    bullets="-",
    compact_tables=True,
    expand_abbreviations=False,
    extract_metadata=False,
    hidden_content="all",  # tabs and answers that a click reveals
    include_blockquote_citations=False,
    preprocessing=PreprocessingOptions(enabled=False),
    skip_images=True,
)


def from_html(html: str, anchors: bool = True, css: str = "") -> Converted:
    page = _parse(html)
    title = markdown.one_line(page.findtext("head/title") or "")
    _apply_styles(page, css + "".join(page.xpath("//style/text()")))
    etree.strip_elements(page, *NOT_TEXT, *RUBY_READING, with_tail=False)
    remove_navigation(page)
    mark_contents(page)
    _write_controls(page)
    _mark_scripts(page)
    for each in page.xpath("//ol[@type != '1' or @reversed or li/@value]"):
        _write_numbers(each)
    for table in list(page.iter("table")):
        if _is_layout(table):
            _unwrap_layout_table(table)
    tables = []
    for table in page.xpath("//table[not(ancestor::table)]"):
        _separate_items(table)
        tables.append(_table_text(table))
        _remove_cells(table)
        etree.SubElement(table, "p").text = TABLE_PLACE
    for heading in list(page.iter(*HEADINGS)):
        if _is_box_heading(heading):
            heading.tag = "p"
        elif anchors and heading.text_content().strip() and (anchor := _anchor(heading)):
            etree.SubElement(heading, "span").text = f" {{#{anchor}}}"
    for question in page.iter("summary"):  # or it would be bold
        question.tag = "div"
    _unwrap_lines(page)
    etree.strip_tags(page, *INLINE.split())
    result = convert(tostring(page, encoding="unicode"), OPTIONS)
    if any("depth" in warning.message for warning in result.warnings):
        raise InputError(TOO_DEEP)
    texts = markdown.with_scripts(result.content or "").split(TABLE_PLACE)
    parts = (part for pair in zip_longest(texts, tables, fillvalue="") for part in pair)
    return Converted(markdown.paragraphs(*map(str.strip, parts)), title)


def decode_text(data: bytes, charset: str | None = None) -> str:
    """The text of a chapter, or of a part of a message. Mail often names a wrong charset."""
    with suppress(LookupError, UnicodeError):
        return data.decode(AS_BROWSERS_READ.get(charset or "", charset) or "utf-8-sig")
    return data.decode(encoding_of(data) or "utf-8", "replace")


def _parse(html: str) -> HtmlElement:
    parser = HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True, remove_pis=True)
    html = NOT_XML.sub(" ", html.replace("\r\n", "\n"))
    html = CDATA.sub(lambda section: escape(section[1], quote=False), html)
    html = HEADING_END.sub(r"\1</h\2", _without_fonts(PAGE_END.sub("", html)))
    html += "<p>"  # lxml refuses a page with no element
    page = document_fromstring(html.encode(errors="replace"), parser)
    if parser.error_log.filter_from_fatals():
        raise InputError(TOO_DEEP)
    return page


def _without_fonts(html: str) -> str:
    """Old pages leave thousands of <font> tags open. Only those of a symbol font matter."""
    depth = 0  # within a symbol font

    def kept(tag: re.Match[str]) -> str:
        nonlocal depth
        if not (depth or SYMBOL_FONT.search(tag[0])):
            return ""
        depth += -1 if tag[1] else 1
        return tag[0]

    return FONT_TAG.sub(kept, html)


def _apply_styles(page: HtmlElement, css: str) -> None:
    """Word processors export superscripts, struck text and symbols as styled spans."""
    rules = {
        name: declarations
        for selectors, declarations in STYLE_RULE.findall(css)
        for name in CLASS_SELECTOR.findall(selectors)
    }

    def style(element: HtmlElement) -> str:
        classes = (rules.get(name, "") for name in element.get("class", "").split())
        return ";".join([*classes, element.get("style", "")])

    def font(element: HtmlElement) -> Formatting:
        families = FONT_FAMILY.findall(f"font-family:{element.get('face', '')};{style(element)}")
        return {"font": families[-1].strip()} if families else {}

    for span in page.xpath("//span[@style or @class]" if rules else "//span[@style]"):
        declarations = style(span)
        span.tag = next((tag for tag in STYLED_AS if STYLED_AS[tag].search(declarations)), "span")
    if SYMBOL_FONT.search(" ".join([*rules.values(), *page.xpath("//@face | //@style")])):
        apply_formatting(page, font)


def _write_controls(page: HtmlElement) -> None:
    for control in list(page.iter("input", "select", "img")):
        kind = control.get("type", "text").lower()
        if control.tag == "select":
            shown = " ".join(control.xpath(".//option[@selected]/text()"))
        elif control.tag == "img":  # alone in a cell, a picture is its value, such as a tick
            cell = control.getparent()
            is_value = cell.tag == "td" and len(cell) == 1 and not cell.text_content().strip()
            shown = control.get("alt", "") if is_value else ""
        elif kind in ("checkbox", "radio") and control.get("role") != "button":
            shown = markdown.UNTICKED if control.get("checked") is None else markdown.TICKED
        else:
            is_shown = kind in ("text", "number", "date", "time", "email", "tel", "url")
            shown = control.get("value", "") if is_shown else ""
        control.clear(keep_tail=True)
        control.tag, control.text = "span", shown and f" {shown} "


def _mark_scripts(page: HtmlElement) -> None:
    for element in list(page.iter("sup", "sub")):
        start, end = (markdown.RAISED if element.tag == "sup" else markdown.LOWERED).split("{}")
        element.tag, element.text = "span", start + (element.text or "")
        etree.SubElement(element, "span").text = end


def _write_numbers(numbered: HtmlElement) -> None:
    """Markdown can only count upwards in digits."""
    items = numbered.findall("li")
    step = 1 if numbered.get("reversed") is None else -1
    number = _number(numbered, "start", 1 if step > 0 else len(items))
    for item in items:
        number = _number(item, "value", number)
        label = markdown.numeral(number, numbered.get("type", "1"))
        first = item[0] if len(item) and item[0].tag == "p" else item
        first.text = f"({label}) {first.text or ''}"
        number += step
    numbered.tag = "ul"


def _number(element: HtmlElement, attribute: str, default: int) -> int:
    digits = re.match(r"\s*\d{1,9}", element.get(attribute, ""))
    return int(digits[0]) if digits else default


def _rows(table: HtmlElement) -> list[HtmlElement]:
    """In the order in which they are shown. HTML 4 puts the footer before the body."""
    return sorted(_parts(table, "tr"), key=lambda row: ROW_ORDER.get(row.getparent().tag, 0))


def _parts(whole: HtmlElement, *tags: str) -> list[HtmlElement]:
    """A table's rows or a row's cells, also where a stray tag such as a form encloses them."""
    return [each for each in whole.iter(*tags) if next(each.iterancestors(whole.tag)) is whole]


def _cells(table: HtmlElement) -> list[HtmlElement]:
    return [cell for row in _rows(table) for cell in _parts(row, "td", "th")]


def _is_layout(table: HtmlElement) -> bool:
    """Whether it only arranges the page. A cell of Markdown is one line."""
    if len(_rows(table)) < 2 or table.get("role") == "presentation":
        return True
    has_header = any(cell.tag == "th" for cell in _cells(table))
    return not has_header and bool(list(table.iterdescendants("table", "pre", *HEADINGS)))


def _unwrap_layout_table(table: HtmlElement) -> None:
    for cell in _cells(table):
        cell.tag, cell.tail = "span", " "  # short cells stay on one line
    for part in [*_rows(table), *table.iterchildren("caption", "thead", "tbody", "tfoot"), table]:
        part.tag = "div"


def _remove_cells(table: HtmlElement) -> None:
    """Its caption stays, and so does any text that strayed between its cells."""
    for cell in _cells(table):
        cell.drop_tree()
    etree.strip_tags(table, "tr")
    _unwrap_layout_table(table)


def _separate_items(table: HtmlElement) -> None:
    """The lists and tables in a cell are written on one line."""
    rows = [row for inner in table.iterdescendants("table") for row in _rows(inner)[:-1]]
    items = [item for item in table.iter("li") if item.getnext() is not None]
    for last in [*items, *(row[-1] for row in rows if len(row))]:
        etree.SubElement(last, "span").text = ";"


def _table_text(table: HtmlElement) -> str:
    rows = _rows(table)
    positions: list[dict[int, Cell]] = [{} for _ in rows]
    room = MOST_POSITIONS  # spans may overlap; past this, they are ignored
    for number, row in enumerate(rows):
        column = 0
        for element in _parts(row, "td", "th"):
            while column in positions[number]:
                column += 1
            width = min(max(_number(element, "colspan", 1), 1), WIDEST_CELL)
            height = min(_number(element, "rowspan", 1) or len(rows), len(rows) - number)
            if (room := room - (width * height - 1)) < 0:
                width = height = 1
            covered = dict.fromkeys(range(column, column + width), Cell(_cell_text(element)))
            for each in positions[number : number + height]:
                each.update(covered)
    if len(rows) * max((max(row, default=0) for row in positions), default=0) > MOST_POSITIONS:
        raise InputError(f"a table in it has over {MOST_POSITIONS:,} cells; save that as CSV")
    cells = [[row.get(at) or Cell() for at in range(max(row, default=-1) + 1)] for row in positions]
    if {tuple(cell.tag for cell in row) for row in rows if len(row) > 1} == {("th", "td")}:
        return grid.flatten(cells, header_rows=0).to_markdown()  # labels and their values
    marked = len(list(takewhile(_is_header_row, rows)))
    return grid.flatten(cells, marked if 0 < marked < len(rows) else None).to_markdown()


def _is_header_row(row: HtmlElement) -> bool:
    """A row with nothing but cells that span rows opens a group of the body."""
    has_data = any(cell.text_content().strip() for cell in row.iterchildren("td"))
    has_names = any(_number(cell, "rowspan", 1) == 1 for cell in row.iterchildren("th"))
    return row.getparent().tag == "thead" or (has_names and not has_data)


def _cell_text(cell: HtmlElement) -> str:
    for formula in list(cell.iter("math")):  # its bare text would make 12 of a half
        text = convert(tostring(formula, encoding="unicode", with_tail=False), OPTIONS).content
        formula[:], formula.text = [], text
    for part in reversed(list(cell.iterdescendants())):
        mark = CELL_MARKS.get(part.tag, " " if part.tag in CELL_BREAKS else "")
        if mark == " " or part.text_content().strip():
            part.text, part.tail = mark + (part.text or ""), mark + (part.tail or "")
    return markdown.one_line(markdown.with_scripts(cell.text_content()))


def _unwrap_lines(page: HtmlElement) -> None:
    """A line break in the source is a space, and no place to end a passage."""
    verbatim = {each for block in page.iter("pre", "textarea") for each in block.iter()}
    for element in page.iter():
        if element.text and element not in verbatim:
            element.text = element.text.replace("\n", " ")
        if element.tail and element.getparent() not in verbatim:
            element.tail = element.tail.replace("\n", " ")


def _ancestors_starting_with(heading: HtmlElement) -> Iterator[HtmlElement]:
    """The elements that begin with this heading, innermost first."""
    inner = heading
    for outer in heading.iterancestors():
        earlier = (
            each.text_content() + (each.tail or "") for each in inner.itersiblings(preceding=True)
        )
        if (outer.text or "").strip() or any(map(str.strip, earlier)):
            return
        yield outer
        inner = outer


def _is_box_heading(heading: HtmlElement) -> bool:
    """In Markdown, the heading of a note or a side box would also head the text after the box."""
    for outer in _ancestors_starting_with(heading) if heading.tag != "h1" else ():
        name = class_and_id(outer)
        if outer.tag in BOX_TAGS or (outer.tag == "div" and markdown.CALLOUT.search(name)):
            return True
        if outer.tag != "div" or SECTION.search(name):
            return False
        if len(outer) > 1 and outer[-1].tag in BODY_TEXT:
            before, after = outer.getprevious(), outer.getnext()
            return before is not None and after is not None and after.tag in BODY_TEXT
    return False


def _anchor(heading: HtmlElement) -> str:
    """Its own, or that of an empty element before it, or that of its section."""
    places = list(heading.iter())
    before = heading.getprevious()
    if before is not None and not (before.text_content() + (before.tail or "")).strip():
        places.append(before)
    for outer in _ancestors_starting_with(heading):
        if outer.tag in ("section", "article") or SECTION.search(outer.get("class", "")):
            places.append(outer)
    anchors = (place.get("id") or place.get("name", "") for place in places)
    return next((anchor for anchor in anchors if re.fullmatch(r"[^\s{}]+", anchor)), "")
