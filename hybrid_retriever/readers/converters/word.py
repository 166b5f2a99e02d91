"""DOCX. What anydoc would pass over or misread is first written into the file as plain text."""

import re
from collections.abc import Iterator

from lxml import etree

from hybrid_retriever.readers.converters import markdown, office
from hybrid_retriever.readers.converters.markdown import Converted
from hybrid_retriever.readers.converters.packages import Element, Package, attribute, like

# Most of a small file can be these, and they say nothing about its text.
IDLE_STYLES = re.compile(
    rb"<w:latentStyles [^<>]*(?<!/)>.*?</w:latentStyles>"
    rb'|<w:style w:type="table"[^<>]*(?<!/)>.*?</w:style>',
    re.DOTALL,
)
OFF = ("0", "false", "off")


class Styles:
    def __init__(self, tree: Element) -> None:
        self._styles = {attribute(style, "styleId"): style for style in tree.iter("{*}style")}

    def find(self, element: Element, kind: str, path: str) -> Element | None:
        """A property of a paragraph (`p`) or run (`r`): its own, or else its style's."""
        name = attribute(element.find(f"{{*}}{kind}Pr/{{*}}{kind}Style"), "val")
        for _ in range(20):  # styles can be based on each other in a circle
            found = element.find(f"{{*}}{kind}Pr/{path}")
            if found is not None or name not in self._styles:
                return found
            element = self._styles[name]
            name = attribute(element.find("{*}basedOn"), "val")
        return None


def from_docx(data: bytes) -> Converted:
    package = Package(data)
    [main] = package.related("", "officeDocument") or ["word/document.xml"]

    def trees(*kinds: str) -> list[Element]:
        return [package.tree(name) for kind in kinds for name in package.related(main, kind)]

    def tree(kind: str) -> Element:
        return package.tree(next(iter(package.related(main, kind)), ""))

    for name in package.related(main, "styles"):
        package.write(name, IDLE_STYLES.sub(b"", package.read(name)))
    body, styles = package.tree(main), Styles(tree("styles"))
    for part in [body, *trees("footnotes", "endnotes", "header", "footer")]:
        _mend_runs(part, styles)
    _mend_levels(body, styles, tree("numbering"))
    _add_comments(body, tree("comments"))
    margins = (text for part in trees("header", "footer") for text in _paragraphs(part))
    text = office.to_markdown(package.packed(), "docx")
    return Converted(markdown.paragraphs(text, *office.margin_text(margins)))


def _mend_runs(part: Element, styles: Styles) -> None:
    for run in {
        each.getparent().getparent() for each in part.iter("{*}vertAlign", "{*}vanish", "{*}rStyle")
    }:
        if etree.QName(run).localname != "r":
            continue
        hidden = styles.find(run, "r", "{*}vanish")
        position = attribute(styles.find(run, "r", "{*}vertAlign"), "val")
        for text in run.iterfind("{*}t"):
            if hidden is not None and attribute(hidden, "val") not in OFF:
                text.text = ""
            elif position in markdown.SCRIPTS:
                text.text = markdown.SCRIPTS[position].format(text.text or "")
    for box in part.iterfind(".//{*}ffData/{*}checkBox"):  # of forms before Word 2010
        state = next(box.iter("{*}checked"), box.find("{*}default"))
        is_ticked = state is not None and attribute(state, "val") not in OFF
        run = next(box.iterancestors("{*}r"))
        mark = markdown.TICKED if is_ticked else markdown.UNTICKED
        run.addprevious(_run(run, f"{mark} "))


def _mend_levels(body: Element, styles: Styles, numbering: Element) -> None:
    """Word takes a paragraph's level from its style too, and counts a level that is skipped."""
    lists = {
        attribute(each, "numId"): attribute(each[0], "val") for each in numbering.iterfind("{*}num")
    }
    depths: dict[str, int] = {}
    for paragraph in list(body.iter("{*}p")) if lists else ():
        number = attribute(styles.find(paragraph, "p", "{*}numPr/{*}numId"), "val")
        if number not in lists:
            continue
        level = int(attribute(styles.find(paragraph, "p", "{*}numPr/{*}ilvl"), "val", "0"))
        for skipped in range(depths.get(lists[number], level) + 1, min(level, 9)):
            paragraph.addprevious(etree.Element(paragraph.tag))
            _set_level(paragraph.getprevious(), number, skipped)
        depths[lists[number]] = level
        _set_level(paragraph, number, level)


def _set_level(paragraph: Element, number: str, level: int) -> None:
    if paragraph.find("{*}pPr") is None:
        paragraph.insert(0, etree.Element(like(paragraph, "pPr")))
    properties = paragraph.find("{*}pPr")
    etree.strip_elements(properties, "{*}numPr")
    place = etree.SubElement(properties, like(paragraph, "numPr"))
    for name, value in (("ilvl", str(level)), ("numId", number)):
        etree.SubElement(place, like(paragraph, name), {like(paragraph, "val"): value})


def _add_comments(body: Element, comments: Element) -> None:
    texts = {attribute(each, "id"): " ".join(_paragraphs(each)) for each in comments}
    for reference in list(body.iter("{*}commentReference")):
        paragraph = next(reference.iterancestors("{*}p"), None)
        if paragraph is not None and (text := texts.get(attribute(reference, "id"))):
            paragraph.append(_run(paragraph, " " + markdown.comment(text)))


def _run(neighbour: Element, text: str) -> Element:
    run = etree.Element(like(neighbour, "r"))
    preserved = {"{http://www.w3.org/XML/1998/namespace}space": "preserve"}
    etree.SubElement(run, like(neighbour, "t"), preserved).text = text
    return run


def _paragraphs(part: Element) -> Iterator[str]:
    for paragraph in part.iter("{*}p"):
        own = paragraph.iter("{*}t", "{*}tab", "{*}ptab", "{*}br")
        texts = (each.text or " " for each in own if next(each.iterancestors("{*}p")) is paragraph)
        yield markdown.with_scripts("".join(texts))
