"""DOCX. What anydoc would pass over or misread is first written into the file as plain text."""

import re
from collections.abc import Iterator
from string import ascii_letters

from lxml import etree

from hybrid_retriever.readers.converters import markdown, office
from hybrid_retriever.readers.converters.markdown import Converted
from hybrid_retriever.readers.converters.packages import Element, Package, attribute, like
from hybrid_retriever.readers.converters.word_numbering import Numbering

CONTENTS_STYLE = re.compile(r"(toc|contents) (\d|heading)", re.IGNORECASE)
SYMBOL_FONT = str.maketrans(
    f"{ascii_letters}\xa3\xa5\xac\xae\xb3\xb4\xb7\xb8\xb9\xbb\xd2\xd3\xd4\xd6",
    "αβχδεφγηιϕκλμνοπθρστυϖωξψζΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ≤∞←→≥×•÷≠≈®©™√",
)
OFF = ("0", "false", "off")


class Styles:
    def __init__(self, tree: Element) -> None:
        self._styles = {attribute(style, "styleId"): style for style in tree.iter("{*}style")}

    def name(self, id: str) -> str:
        """It is in English, whatever the language of the id."""
        return attribute(self._styles[id].find("{*}name"), "val") if id in self._styles else ""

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
        package.write(name, _without_table_styles(package.read(name)))
    body, styles = package.tree(main), Styles(tree("styles"))
    for part in [body, *trees("footnotes", "endnotes", "header", "footer")]:
        _mend_runs(part, styles)
        _spell_out_check_boxes(part)
    _remove_contents(body, styles)
    for numbering in trees("numbering"):
        _spell_out_numbers(body, styles, Numbering(numbering))
    _add_comments(body, tree("comments"))
    margins = (text for part in trees("header", "footer") for text in _paragraphs(part))
    text = office.to_markdown(package.packed(), "docx")
    remarks = []
    if body.find(".//{*}altChunk") is not None:
        remarks.append("a part of it is an embedded file, and left out; open and save it in Word")
    return Converted(markdown.paragraphs(text, *office.margin_text(margins)), remarks=remarks)


def _without_table_styles(styles: bytes) -> bytes:
    """Most of a small file can be these, and they say nothing about its text."""
    *closed, rest = styles.split(b"</w:style>")
    kept = [each for each in closed if not each.lstrip().startswith(b'<w:style w:type="table"')]
    return b"</w:style>".join([*kept, rest])


def _mend_runs(part: Element, styles: Styles) -> None:
    for symbol in list(part.iter("{*}sym", "{*}noBreakHyphen")):
        code = int(attribute(symbol, "char", "2D"), 16)
        is_greek = attribute(symbol, "font") == "Symbol"
        symbol.tag = like(symbol, "t")
        symbol.text = chr(code & 0xFF).translate(SYMBOL_FONT) if is_greek else chr(code)
    properties = part.iter("{*}vertAlign", "{*}vanish", "{*}rStyle")
    for run in {each.getparent().getparent() for each in properties}:
        hidden = styles.find(run, "r", "{*}vanish")
        position = attribute(styles.find(run, "r", "{*}vertAlign"), "val")
        for text in run.iterfind("{*}t"):
            if hidden is not None and attribute(hidden, "val") not in OFF:
                text.text = ""
            elif position in markdown.SCRIPTS:
                text.text = markdown.SCRIPTS[position].format(text.text or "")


def _spell_out_check_boxes(part: Element) -> None:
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


def _spell_out_numbers(body: Element, styles: Styles, numbering: Numbering) -> None:
    """anydoc counts lists apart that Word counts as one, and misses a style's level."""
    copies = {each for fallback in body.iter("{*}Fallback") for each in fallback.iter("{*}p")}
    for paragraph in [each for each in body.iter("{*}p") if each not in copies]:
        list_id = attribute(styles.find(paragraph, "p", "{*}numPr/{*}numId"), "val")
        if not list_id or paragraph.find("{*}pPr/{*}rPr/{*}del") is not None:
            continue
        level = attribute(styles.find(paragraph, "p", "{*}numPr/{*}ilvl"), "val", "0")
        if (label := numbering.next_label(list_id, int(level))) is None:
            continue
        properties = paragraph.find("{*}pPr")
        etree.strip_elements(properties, "{*}numPr")
        unnumbered = etree.SubElement(properties, like(paragraph, "numPr"))
        etree.SubElement(unnumbered, like(paragraph, "numId"), {like(paragraph, "val"): "0"})
        if label and any(text.text for text in paragraph.iter("{*}t")):
            properties.addnext(_run(paragraph, f"{label} "))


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
