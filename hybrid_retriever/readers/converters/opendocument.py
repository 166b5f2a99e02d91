"""ODT and ODP. What anydoc would skip or misread is first written into the XML as plain text."""

import re
from collections.abc import Iterator
from copy import deepcopy

from lxml import etree

from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.converters import markdown, office
from hybrid_retriever.readers.converters.formatting import (
    HIDDEN_NOTE,
    Formatting,
    apply_formatting,
    with_inheritance,
)
from hybrid_retriever.readers.converters.markdown import Converted
from hybrid_retriever.readers.converters.packages import (
    Element,
    Package,
    attribute,
    resolve_link,
    tag_like,
)
from hybrid_retriever.readers.converters.slides import in_reading_order, split_slides

DRAWING = "urn:oasis:names:tc:opendocument:xmlns:drawing:1.0"
TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
PARAGRAPHS = (f"{TEXT}p", f"{TEXT}h")
# Sections and shapes that are not displayed, and the fields that hide text.
HIDDEN = etree.XPath(
    "(.//text:section | .//draw:*)[@text:display = 'none' or @draw:display = 'none']"
    " | .//text:*[@text:is-hidden = 'true']"
    " | (.//text:p | .//text:h)[(. | text:span)/text:hidden-paragraph/@text:is-hidden = 'true']",
    namespaces={"text": TEXT.strip("{}"), "draw": DRAWING},
)
POINTS = {"cm": 28.35, "mm": 2.835, "in": 72, "pt": 1}
LENGTH = re.compile(r"(-?[\d.]+)(cm|mm|in|pt)")
MARGINS = [
    f"{{*}}{edge}{pages}" for edge in ("header", "footer") for pages in ("", "-left", "-first")
]


class OpenDocumentStyles:
    """Those of one part of the file, and the shared ones."""

    def __init__(self, part: Element, shared: Element) -> None:
        faces = (face for each in (shared, part) for face in each.iterfind("*/{*}font-face"))
        self._fonts = {attribute(face, "name"): attribute(face, "font-family") for face in faces}
        styles = [*shared.iter("{*}style"), *part.iter("{*}style")]
        self._styles = {self._key(each, "name"): each for each in styles}
        self._inherited = with_inheritance(self._own)

    def of(self, element: Element) -> Formatting:
        formatting = self._inherited(self._key(element, "style-name"))
        if element.tag in PARAGRAPHS:  # a footnote inherits neither from the span around it
            return {"font": "", "script": ""} | formatting
        return formatting if element.tag.endswith(("}span", "}page")) else {}

    def _key(self, element: Element, name: str) -> str:
        """A span's style and a paragraph's can have the same name."""
        is_span = element.tag == f"{TEXT}span" or attribute(element, "family") == "text"
        return "span " * is_span + attribute(element, name)

    def _own(self, key: str) -> Formatting:
        properties: Formatting = {"is_title": True} if key == "Title" else {}
        if (style := self._styles.get(key)) is None:
            return properties
        properties["parent"] = self._key(style, "parent-style-name")
        text = style.find("{*}text-properties")
        if display := attribute(text, "display"):
            properties["hidden"] = display == "none"
        if font := attribute(text, "font-name") or attribute(text, "font-family"):
            properties["font"] = (self._fonts.get(font) or font).strip("'")
        if position := attribute(text, "text-position").partition(" ")[0]:
            script = "subscript" if position.startswith(("sub", "-")) else "superscript"
            properties["script"] = "" if position in ("0", "0%") else script
        if visibility := attribute(style.find("{*}drawing-page-properties"), "visibility"):
            properties["is_hidden_slide"] = visibility == "hidden"
        return properties


def from_odt(data: bytes) -> Converted:
    package, notes = open_package(data)
    _write_charts(package)
    content, shared = package.tree("content.xml"), package.tree("styles.xml")
    etree.strip_elements(content, f"{TEXT}table-of-content", f"{TEXT}alphabetical-index")
    _write_numbers(content, shared)
    styles = OpenDocumentStyles(content, shared)
    for paragraph in list(content.iter(f"{TEXT}p")):
        if styles.of(paragraph).get("is_title"):
            paragraph.tag = f"{TEXT}h"
            paragraph.set(f"{TEXT}is-list-header", "true")  # it takes no number
    return office.convert(package.packed(), "odt", notes, margin_lines(shared))


def margin_lines(styles: Element) -> list[str]:
    """The lines of the page headers and footers that are shown."""
    for number in styles.iter(f"{TEXT}page-number", f"{TEXT}page-count"):
        number.text = office.PAGE_FIELD
    shown = (each for each in styles.iter(*MARGINS) if attribute(each, "display") != "false")
    return [_text_of(line) for margin in shown for line in margin.iter(*PARAGRAPHS)]


def from_odp(data: bytes) -> Converted:
    package, notes = open_package(data)
    _write_charts(package)
    content = package.tree("content.xml")
    styles = OpenDocumentStyles(content, package.tree("styles.xml"))
    for page in content.iterfind(".//{*}presentation/{*}page"):
        _sort_shapes(page)
        for comment in page.findall("{*}annotation"):
            _add_text_box(page, markdown.comment(joined_paragraphs(comment)))
        start = etree.Element(page.tag)  # a slide of its own, as titles are moved to the front
        hidden = office.HIDDEN_SLIDE if styles.of(page).get("is_hidden_slide") else ""
        _add_text_box(start, office.NEXT_SLIDE + hidden)
        page.addprevious(start)
    etree.strip_elements(content, f"{TEXT}page-number", with_tail=False)
    return split_slides(office.convert(package.packed(), "odp", notes))


def _sort_shapes(page: Element) -> None:
    boxes = {}
    for shape in page.iterchildren("{*}frame", "{*}custom-shape", "{*}rect"):
        sizes = [LENGTH.fullmatch(attribute(shape, each)) for each in ("x", "y", "width", "height")]
        if all(sizes) and _text_of(shape).strip():
            boxes[shape] = [float(size[1]) * POINTS[size[2]] for size in sizes if size]
    for shape in reversed(in_reading_order(boxes)):
        page.insert(0, shape)


def _add_text_box(page: Element, text: str) -> None:
    frame = etree.SubElement(page, tag_like(page, "frame"))
    etree.SubElement(etree.SubElement(frame, tag_like(page, "text-box")), f"{TEXT}p").text = text


def open_package(data: bytes) -> tuple[Package, list[str]]:
    """With its text as it is shown and its comments written in, and notes on what is left out."""
    package = Package(data)
    if b"encryption-data" in package.read("META-INF/manifest.xml"):
        raise InputError(office.ENCRYPTED)
    content, shared = package.tree("content.xml"), package.tree("styles.xml")
    etree.strip_elements(content, f"{TEXT}ruby-text", with_tail=False)
    notes = []
    for part in content, shared:
        for element in HIDDEN(part):
            notes += [HIDDEN_NOTE] if _text_of(element).strip() else []
            _clear(element)
        styles = OpenDocumentStyles(part, shared)
        notes += apply_formatting(part, styles.of, [f"{TEXT}*", "{*}annotation", "{*}frame"])
    for comment in list(content.iter("{*}annotation")):
        paragraph = next(comment.iterancestors(*PARAGRAPHS), None)
        if paragraph is not None:
            text = markdown.comment(joined_paragraphs(comment))
            etree.SubElement(paragraph, f"{TEXT}span").text = f" {text}"
            _clear(comment)
    return package, notes


def _write_charts(package: Package) -> None:
    """Replaces each chart with its title and the table of its data."""
    for frame in list(package.tree("content.xml").iter("{*}object")):
        part = package.tree(resolve_link("", attribute(frame, "href") + "/content.xml"))
        if (chart := part.find(".//{*}chart/{*}chart")) is not None:
            frame.tag = tag_like(frame, "text-box")
            frame[:] = map(deepcopy, [*chart.iterfind("{*}title/{*}p"), *chart.iter("{*}table")])


def joined_paragraphs(element: Element) -> str:
    return " ".join(map(_text_of, element.iter(f"{TEXT}p")))


def _text_of(element: Element) -> str:
    for space in element.iter(f"{TEXT}s", f"{TEXT}tab", f"{TEXT}line-break"):
        space.text = " "
    return "".join(element.itertext())


def _clear(element: Element) -> None:
    element.clear(keep_tail=True)
    element.tag = f"{TEXT}span"


def _write_numbers(content: Element, shared: Element) -> None:
    """anydoc loses count where a nested list goes on after a paragraph."""
    styles = {
        attribute(each, "name"): each
        for part in (shared, content)
        for each in part.iter(f"{TEXT}list-style")
    }
    counts: dict[str, list[int]] = {}  # the last number at each level, by a list's id and style
    tops = [each for each in content.iter(f"{TEXT}list") if not _is_item(each.getparent())]
    for top in tops:
        name = attribute(top, "style-name")
        continued = attribute(top, "continue-list")
        if not continued and attribute(top, "continue-numbering") == "true":
            continued = name
        numbers = counts[name] = counts[attribute(top, "id", name)] = counts.get(continued, [])
        levels = list(styles.get(name, ()))
        is_numbered = any(attribute(level, "num-format") for level in levels)
        if is_numbered or top.find(f".//{TEXT}h") is not None:
            for block in _numbered_paragraphs(top, levels, numbers, 0):
                top.addprevious(block)
            top.getparent().remove(top)


def _is_item(element: Element) -> bool:
    return element.tag in (f"{TEXT}list-item", f"{TEXT}list-header")


def _numbered_paragraphs(
    items: Element, levels: list[Element], numbers: list[int], depth: int
) -> Iterator[Element]:
    """The paragraphs of a list, each item's first with its label."""
    start = int(attribute(levels[depth] if depth < len(levels) else None, "start-value", "1"))
    for item in list(filter(_is_item, items)):
        blocks = [each for each in item if each.tag != f"{TEXT}soft-page-break"]
        is_started = depth < len(numbers)
        if blocks and blocks[0].tag != f"{TEXT}list" and item.tag == f"{TEXT}list-item":
            following = numbers[depth] + 1 if is_started else start
            numbers[depth:] = [int(attribute(item, "start-value") or following)]
            if _text_of(blocks[0]):
                blocks[0].text = f"{_label(levels, numbers)} {blocks[0].text or ''}"
        elif not is_started and item.find(f"{TEXT}list") is not None:
            numbers.append(start)  # a level that is skipped is counted too
        for block in blocks:
            if block.tag == f"{TEXT}list":
                yield from _numbered_paragraphs(block, levels, numbers, depth + 1)
            else:
                yield block


def _label(levels: list[Element], numbers: list[int]) -> str:
    if len(numbers) > len(levels) or attribute(level := levels[len(numbers) - 1], "bullet-char"):
        return "-"
    formats = [attribute(each, "num-format") for each in levels]
    pairs = zip(numbers, formats, strict=False)
    numerals = [format and markdown.numeral(number, format) for number, format in pairs]
    shown = ".".join(filter(None, numerals[-int(attribute(level, "display-levels", "1")) :]))
    return attribute(level, "num-prefix") + shown + attribute(level, "num-suffix")
