"""DOCX. What anydoc would skip or misread is first written into the XML as plain text."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from lxml import etree

from hybrid_retriever.readers.converters import markdown, office
from hybrid_retriever.readers.converters.formatting import (
    Formatting,
    apply_formatting,
    symbols,
    with_inheritance,
)
from hybrid_retriever.readers.converters.markdown import Converted
from hybrid_retriever.readers.converters.packages import Element, Package, attribute, tag_like

CONTENTS_STYLE = re.compile(r"(toc|contents) (\d|heading)", re.IGNORECASE)
NUMERALS = {"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I"}
RAISED = re.compile(r"[4-9]|[1-9]\d")  # in half points; less only corrects a line's look
SYMBOL_FIELD = re.compile(r'\bSYMBOL (\d{2,4}) \\f "?([^"\\]+)')
OFF = ("0", "false", "off")


class Styles:
    def __init__(self, tree: Element) -> None:
        self._styles = {attribute(style, "styleId"): style for style in tree.iter("{*}style")}
        self._inherited = with_inheritance(self._own)
        normal = "*[@*[local-name() = 'type'] = 'paragraph'][@*[local-name() = 'default'] = '1']"
        self._normal = attribute(next(iter(tree.xpath(normal)), None), "styleId")

    def name(self, id: str) -> str:
        """It is in English, whatever the language of the id."""
        return _value(self._styles.get(id), "name")

    def _own(self, id: str) -> Formatting:
        style = self._styles.get(id)
        return {} if style is None else {"parent": _value(style, "basedOn"), **_properties(style)}

    def _of_style(self, paragraph: Element | None) -> Formatting:
        return self._inherited(_value(paragraph, "pPr/{*}pStyle", self._normal))

    def of_paragraph(self, paragraph: Element) -> Formatting:
        return self._of_style(paragraph) | _properties(paragraph)

    def of_run(self, run: Element) -> Formatting:
        if not run.tag.endswith("}r"):
            return {}
        outer = self._of_style(next(run.iterancestors("{*}p"), None))
        formatting = outer | self._inherited(_value(run, "rPr/{*}rStyle")) | _properties(run)
        if list(run.iterchildren("{*}fldChar", "{*}commentReference")):
            formatting.pop("hidden", None)  # a field needs its end, and a comment is shown anyway
        return {"font": "", "script": ""} | formatting  # a text box inherits neither from its run


class Numbering:
    """Counts numbered paragraphs as Word does, since the file holds only the rules.

    Lists that share a definition share its count. Each list may restart a level once.
    """

    def __init__(self, tree: Element) -> None:
        self._lists = {attribute(each, "numId"): each for each in tree.iterfind("{*}num")}
        definitions = tree.findall("{*}abstractNum")
        by_style = {_value(each, "styleLink"): each for each in definitions}
        self._definitions = {
            attribute(each, "abstractNumId"): by_style.get(_value(each, "numStyleLink", "?"), each)
            for each in definitions
        }
        self._rules: dict[str, dict[int, Element]] = {}
        self._counts: dict[Element, dict[int, int]] = defaultdict(dict)
        self._restarted: set[tuple[str, int]] = set()

    def next_label(self, list_id: str, level: int) -> str | None:
        """None for a bullet, or a list that is not defined."""
        own = self._lists.get(list_id)
        definition = self._definitions.get(_value(own, "abstractNumId"))
        if own is None or definition is None:
            return None
        if list_id not in self._rules:
            levels = [*definition.iter("{*}lvl"), *own.iter("{*}lvl")]
            self._rules[list_id] = {int(attribute(rule, "ilvl")): rule for rule in levels}
        rules, counts = self._rules[list_id], self._counts[definition]
        if level not in rules:
            return None
        self._count(list_id, level, counts)
        if _value(rules[level], "numFmt") == "bullet":
            return None
        is_legal = rules[level].find("{*}isLgl") is not None

        def number(placeholder: re.Match[str]) -> str:
            shown = int(placeholder[1]) - 1
            format = "decimal" if is_legal else _value(rules.get(shown), "numFmt")
            return _formatted_number(counts.get(shown, 1), format)

        return re.sub(r"%(\d)", number, _value(rules[level], "lvlText"))

    def _count(self, list_id: str, level: int, counts: dict[int, int]) -> None:
        rules = self._rules[list_id]
        if level in counts:
            counts[level] += 1
        for each in rules:
            if each <= level:  # a level that is skipped is counted too
                counts.setdefault(each, int(_value(rules[each], "start", "0")))
            elif level < int(_value(rules[each], "lvlRestart", "9")):
                counts.pop(each, None)
        for override in self._lists[list_id].iterfind("{*}lvlOverride"):
            start, at = _value(override, "startOverride"), int(attribute(override, "ilvl"))
            if start and at <= level and (list_id, at) not in self._restarted:
                self._restarted.add((list_id, at))
                counts[at] = int(start)


def from_docx(data: bytes) -> Converted:
    package = Package(data)
    [main] = package.related("", "officeDocument") or ["word/document.xml"]
    for name in package.related(main, "styles"):
        package.write(name, _without_table_styles(package.read(name)))
    body, styles = package.tree(main), Styles(package.related_tree(main, "styles"))
    margins, notes = package.related_trees(main, "header", "footer"), []
    for part in [body, *margins, *package.related_trees(main, "footnotes", "endnotes", "comments")]:
        for moved in part.findall(".//{*}moveFrom/{*}r"):  # from its old place
            moved.clear()
        _write_ruby_and_symbols(part)
        notes += apply_formatting(part, styles.of_run, ("{*}r", "{*}t"))
        _write_check_boxes(part)
        _write_symbol_fields(part)
    office.prepare_charts(package)
    _remove_contents(body, styles)
    for numbering in package.related_trees(main, "numbering"):
        _write_numbers(body, styles, Numbering(numbering))
    _add_comments(body, package.related_tree(main, "comments"))
    return office.convert(package.packed(), "docx", notes, chain(*map(_paragraphs, margins)))


def _properties(element: Element) -> Formatting:
    """What a style, a paragraph or a run sets itself."""
    properties: Formatting = {}
    for each in element.iterfind("{*}rPr/*"):
        match each.tag.rpartition("}")[2]:
            case "vanish":
                properties["hidden"] = attribute(each, "val") not in OFF
            case "vertAlign":
                properties["script"] = attribute(each, "val")
            case "position" if element.tag.endswith("}r") and RAISED.match(attribute(each, "val")):
                properties["script"] = "superscript"
            case "rFonts" if font := attribute(each, "asciiTheme") or attribute(each, "ascii"):
                properties["font"] = font
            case "rFonts":
                properties["symbol_font"] = attribute(each, "hAnsi")
    for each in element.iterfind("{*}pPr/{*}numPr/*"):  # numId and ilvl
        properties[each.tag.rpartition("}")[2]] = attribute(each, "val")
    return properties


def _without_table_styles(styles: bytes) -> bytes:
    """They can be most of a small file, and take time to parse."""
    *closed, rest = styles.split(b"</w:style>")
    kept = [each for each in closed if not each.lstrip().startswith(b'<w:style w:type="table"')]
    return b"</w:style>".join([*kept, rest])


def _write_ruby_and_symbols(part: Element) -> None:
    for ruby in list(part.iter("{*}ruby")):  # the word, without the reading above it
        word = "".join(text.text or "" for text in ruby.iterfind("{*}rubyBase//{*}t"))
        ruby.clear()
        ruby.tag, ruby.text = tag_like(ruby, "t"), word
    for symbol in list(part.iter("{*}sym", "{*}noBreakHyphen")):
        code = int(attribute(symbol, "char", "2D"), 16)
        symbol.tag = tag_like(symbol, "t")
        symbol.text = chr(code).translate(symbols(attribute(symbol, "font")))


def _write_symbol_fields(part: Element) -> None:
    """Old versions of Word insert a symbol as a field, and may store no result for it."""
    for code in list(part.iter("{*}instrText", "{*}fldSimple")):
        if field := SYMBOL_FIELD.search(_field_code(code)):
            runs = [code] if code.tag.endswith("Simple") else code.getparent().itersiblings()
            for run in runs:
                if run.find(".//{*}t") is not None:
                    break
                if run is code or attribute(run.find("{*}fldChar"), "fldCharType") == "end":
                    run.addnext(_run(run, chr(int(field[1])).translate(symbols(field[2].strip()))))
                    break


def _write_check_boxes(part: Element) -> None:
    for box in part.iterfind(".//{*}ffData/{*}checkBox"):  # of forms before Word 2010
        state = next(box.iter("{*}checked"), box.find("{*}default"))
        is_ticked = state is not None and attribute(state, "val") not in OFF
        run = next(box.iterancestors("{*}r"))
        mark = markdown.TICKED if is_ticked else markdown.UNTICKED
        run.addprevious(_run(run, f"{mark} "))


def _remove_contents(body: Element, styles: Styles) -> None:
    """A table of contents keeps its fields, which may end in another paragraph, but no text."""
    for style in body.iter("{*}pStyle"):
        if CONTENTS_STYLE.fullmatch(styles.name(attribute(style, "val"))):
            for text in style.getparent().getparent().iter("{*}t"):
                text.text = ""


def _write_numbers(body: Element, styles: Styles, numbering: Numbering) -> None:
    """anydoc counts lists apart that Word counts as one, and misses a style's level."""
    copies = {each for fallback in body.iter("{*}Fallback") for each in fallback.iter("{*}p")}
    for paragraph in [each for each in body.iter("{*}p") if each not in copies]:
        formatting = styles.of_paragraph(paragraph)
        list_id, level = formatting.get("numId"), formatting.get("ilvl", "0")
        if not list_id or paragraph.find("{*}pPr/{*}rPr/{*}del") is not None:
            continue
        label, properties = numbering.next_label(list_id, int(level)), paragraph.find("{*}pPr")
        if label is None or properties is None:
            continue
        etree.strip_elements(properties, "{*}numPr")
        unnumbered = etree.SubElement(properties, tag_like(paragraph, "numPr"))
        no_list = etree.SubElement(unnumbered, tag_like(paragraph, "numId"))
        no_list.set(tag_like(paragraph, "val"), "0")
        if label and any(text.text for text in paragraph.iter("{*}t")):
            properties.addnext(_run(paragraph, f"{label} "))


def _add_comments(body: Element, comments: Element) -> None:
    texts = {attribute(each, "id"): " ".join(_paragraphs(each)) for each in comments}
    for reference in list(body.iter("{*}commentReference")):
        paragraph = next(reference.iterancestors("{*}p"), None)
        if paragraph is not None and (text := texts.get(attribute(reference, "id"))):
            paragraph.append(_run(paragraph, " " + markdown.comment(text)))


def _run(neighbour: Element, text: str) -> Element:
    run = etree.Element(tag_like(neighbour, "r"))
    preserved = {"{http://www.w3.org/XML/1998/namespace}space": "preserve"}
    etree.SubElement(run, tag_like(neighbour, "t"), preserved).text = text
    return run


def _paragraphs(part: Element) -> Iterator[str]:
    for paragraph in part.iter("{*}p"):
        inner = paragraph.iter("{*}t", "{*}tab", "{*}ptab", "{*}br", "{*}instrText", "{*}fldSimple")
        own = (each for each in inner if next(each.iterancestors("{*}p")) is paragraph)
        yield "".join(map(_text, own))


def _text(element: Element) -> str:
    if element.tag.endswith(("instrText", "fldSimple")):
        return office.PAGE_FIELD if re.search(office.PAGE_FIELD_CODE, _field_code(element)) else ""
    return element.text or " "


def _field_code(element: Element) -> str:
    return attribute(element, "instr", element.text or "")


def _value(element: Element | None, name: str, default: str = "") -> str:
    return attribute(None if element is None else element.find(f"{{*}}{name}"), "val", default)


def _formatted_number(number: int, format: str) -> str:
    if format in ("none", "bullet"):
        return ""
    if format == "decimalZero":
        return f"{number:02}"
    if format.endswith("Letter") and 26 < number < 800:  # z, aa, bb
        return markdown.numeral((number - 1) % 26 + 1, NUMERALS[format]) * ((number - 1) // 26 + 1)
    return markdown.numeral(number, NUMERALS.get(format, "1"))
