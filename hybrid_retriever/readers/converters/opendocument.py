"""ODT and ODP. What anydoc would pass over or misread is first written in as plain text."""

from collections.abc import Iterator
from copy import deepcopy

from lxml import etree

from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.converters import markdown, office
from hybrid_retriever.readers.converters.markdown import Converted
from hybrid_retriever.readers.converters.packages import Element, Package, attribute, beside, like
from hybrid_retriever.readers.converters.slides import by_slide

TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
MARGINS = [
    f"{{*}}{edge}{pages}" for edge in ("header", "footer") for pages in ("", "-left", "-first")
]


def from_odt(data: bytes) -> Converted:
    package = mended(data)
    _spell_out_charts(package)
    content, shared = package.tree("content.xml"), package.tree("styles.xml")
    etree.strip_elements(content, f"{TEXT}table-of-content", f"{TEXT}alphabetical-index")
    _spell_out_numbers(content, shared)
    for number in shared.iter(f"{TEXT}page-number", f"{TEXT}page-count"):
        number.text = "1"  # it may be empty, and `margin_text` knows it by its digits
    styles = _styles(content, shared)
    for paragraph in list(content.iter(f"{TEXT}p")):
        name = attribute(paragraph, "style-name")
        if "Title" in (name, attribute(styles.get(name), "parent-style-name")):
            paragraph.tag = f"{TEXT}h"
            paragraph.set(f"{TEXT}is-list-header", "true")  # it takes no number
    margins = [each for margin in shared.iter(*MARGINS) for each in margin.iter(f"{TEXT}p")]
    text = office.to_markdown(package.packed(), "odt")
    return Converted(markdown.paragraphs(text, *office.margin_text(map(text_of, margins))))


def from_odp(data: bytes) -> Converted:
    package = mended(data)
    _spell_out_charts(package)
    for page in package.tree("content.xml").iterfind(".//{*}presentation/{*}page"):
        start = etree.Element(page.tag)  # a slide of its own, as titles are moved to the front
        box = etree.SubElement(etree.SubElement(start, like(page, "frame")), like(page, "text-box"))
        etree.SubElement(box, f"{TEXT}p").text = office.NEXT_SLIDE
        page.addprevious(start)
    etree.strip_elements(package.tree("content.xml"), f"{TEXT}page-number", with_tail=False)
    return by_slide(office.to_markdown(package.packed(), "odp"))


def mended(data: bytes) -> Package:
    package = Package(data)
    if b"encryption-data" in package.read("META-INF/manifest.xml"):
        raise InputError("it is encrypted; save a copy with no password")
    content = package.tree("content.xml")
    styles = _styles(content, package.tree("styles.xml"))
    for span in list(content.iter(f"{TEXT}span")):
        style = styles.get(attribute(span, "style-name"))
        properties = None if style is None else style.find("{*}text-properties")
        position = attribute(properties, "text-position", "0").split()[0]
        if attribute(properties, "display") == "none":
            span.clear(keep_tail=True)
        elif position not in ("0", "0%"):
            marks = markdown.LOWERED if position.startswith(("sub", "-")) else markdown.RAISED
            _replace(span, marks.format(text_of(span)))
    for comment in list(content.iter("{*}annotation")):
        paragraph = next(comment.iterancestors(f"{TEXT}p", f"{TEXT}h"), None)
        if paragraph is not None:
            text = " ".join(map(text_of, comment.iter(f"{TEXT}p")))
            etree.SubElement(paragraph, f"{TEXT}span").text = " " + markdown.comment(text)
            _replace(comment, "")
    return package


def _spell_out_charts(package: Package) -> None:
    """As their titles and their data."""
    for frame in list(package.tree("content.xml").iter("{*}object")):
        part = package.tree(beside("", attribute(frame, "href") + "/content.xml"))
        if (chart := part.find(".//{*}chart/{*}chart")) is not None:
            frame.tag = like(frame, "text-box")
            frame[:] = map(deepcopy, [*chart.iterfind("{*}title/{*}p"), *chart.iter("{*}table")])


def _styles(*parts: Element) -> dict[str, Element]:
    return {attribute(each, "name"): each for part in parts[::-1] for each in part.iter("{*}style")}


def text_of(element: Element) -> str:
    for space in element.iter(f"{TEXT}s", f"{TEXT}tab", f"{TEXT}line-break"):
        space.text = " "
    return "".join(element.itertext())


def _replace(element: Element, text: str) -> None:
    element.clear(keep_tail=True)
    element.tag, element.text = f"{TEXT}span", text


def _spell_out_numbers(content: Element, shared: Element) -> None:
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
        levels = [] if name not in styles else list(styles[name])
        is_numbered = any(attribute(level, "num-format") for level in levels)
        if is_numbered or top.find(f".//{TEXT}h") is not None:
            for block in _numbered(top, levels, numbers, 0):
                top.addprevious(block)
            top.getparent().remove(top)


def _is_item(element: Element) -> bool:
    return element.tag in (f"{TEXT}list-item", f"{TEXT}list-header")


def _numbered(
    items: Element, levels: list[Element], numbers: list[int], depth: int
) -> Iterator[Element]:
    """The paragraphs of a list, each item's first with its label."""
    start = int(attribute(levels[depth] if depth < len(levels) else None, "start-value", "1"))
    for item in list(filter(_is_item, items)):
        blocks = [each for each in item if each.tag != f"{TEXT}soft-page-break"]
        is_begun = depth < len(numbers)
        if blocks and blocks[0].tag != f"{TEXT}list" and item.tag == f"{TEXT}list-item":
            following = numbers[depth] + 1 if is_begun else start
            numbers[depth:] = [int(attribute(item, "start-value") or following)]
            blocks[0].text = f"{_label(levels, numbers)} {blocks[0].text or ''}"
        elif not is_begun and item.find(f"{TEXT}list") is not None:
            numbers.append(start)  # a level that is skipped is counted too
        for block in blocks:
            is_list = block.tag == f"{TEXT}list"
            yield from _numbered(block, levels, numbers, depth + 1) if is_list else [block]


def _label(levels: list[Element], numbers: list[int]) -> str:
    if len(numbers) > len(levels) or attribute(level := levels[len(numbers) - 1], "bullet-char"):
        return "-"
    formats = [attribute(each, "num-format") for each in levels]
    pairs = zip(numbers, formats, strict=False)
    numerals = [format and markdown.numeral(number, format) for number, format in pairs]
    shown = ".".join(filter(None, numerals[-int(attribute(level, "display-levels", "1")) :]))
    return attribute(level, "num-prefix") + shown + attribute(level, "num-suffix")
