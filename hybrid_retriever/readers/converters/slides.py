"""PPTX. A form feed ends each slide."""

from lxml import etree

from hybrid_retriever.readers.converters import markdown, office
from hybrid_retriever.readers.converters.formatting import Formatting, apply_formatting
from hybrid_retriever.readers.converters.markdown import Converted
from hybrid_retriever.readers.converters.packages import Element, Package, tag_like

DRAWING = "{http://schemas.openxmlformats.org/drawingml/2006/main}"
FORMATTED = [f"{{*}}{tag}" for tag in ("sp", "grpSp", "graphicFrame", "txBody", "r", "t")]
TRUE, FALSE = ("1", "true"), ("0", "false")


def from_pptx(data: bytes) -> Converted:
    package = Package(data)
    [main] = package.related("", "officeDocument")
    notes = []
    for name in package.related(main, "slide"):
        slide = package.tree(name)
        for part in [slide, *map(package.tree, package.related(name, "notesSlide"))]:
            notes += apply_formatting(part, _formatting, FORMATTED)
        shapes = slide.find(".//{*}spTree")
        start = etree.Element(tag_like(shapes, "sp"))
        inner = etree.SubElement(start, tag_like(shapes, "txBody"))
        for tag in "prt":
            inner = etree.SubElement(inner, DRAWING + tag)
        inner.text = office.NEXT_SLIDE + office.HIDDEN_SLIDE * (slide.get("show") in FALSE)
        titles = (each for each in shapes.iterfind("{*}sp") if _is_title(each))
        shapes[:0] = [start, *titles]
    return split_slides(office.convert(package.packed(), "pptx", notes))


def split_slides(deck: Converted) -> Converted:
    """A slide with no title is headed by its number, and not by the title of the one before."""
    text, _, notes = deck
    slides, hidden = [], []
    for number, slide in enumerate(text.split(office.NEXT_SLIDE)[1:], 1):
        slide = slide.strip().removesuffix("-").strip()  # the next mark's bullet
        if slide.startswith(office.HIDDEN_SLIDE):
            hidden.append(str(number))
            slide = ""
        elif slide and not slide.startswith("#") and number > 1:
            slide = markdown.paragraphs(markdown.heading(f"Slide {number}", 2), slide)
        slides.append(slide + "\f")
    if hidden:
        notes = [*notes, f"hidden slides are left out: {', '.join(hidden)}"]
    return Converted("".join(slides), "", notes)


def _is_title(shape: Element) -> bool:
    return any(each.get("type") in ("title", "ctrTitle") for each in shape.iter("{*}ph"))


def _formatting(element: Element) -> Formatting:
    """Of a shape, the text in it, or a run."""
    formatting: Formatting = {}
    if any(each.get("hidden") in TRUE for each in element.iterfind("*/{*}cNvPr")):
        formatting["hidden"] = True
    for properties in element.findall("{*}lstStyle/{*}lvl1pPr/{*}defRPr") + element.findall(
        "{*}rPr"
    ):
        for font in properties.iterchildren("{*}latin", "{*}sym"):
            formatting["font" if font.tag.endswith("latin") else "symbol_font"] = font.get(
                "typeface", ""
            )
        if shift := float(properties.get("baseline", "0").rstrip("%")):
            formatting["script"] = "superscript" if shift > 0 else "subscript"
    return formatting
