"""PPTX. A form feed ends each slide."""

from lxml import etree

from hybrid_retriever.readers.converters import markdown, office
from hybrid_retriever.readers.converters.markdown import Converted
from hybrid_retriever.readers.converters.packages import Element, Package, like

DRAWING = "{http://schemas.openxmlformats.org/drawingml/2006/main}"


def from_pptx(data: bytes) -> Converted:
    package = Package(data)
    [main] = package.related("", "officeDocument")
    for name in package.related(main, "slide"):
        slide = package.tree(name)
        for part in [slide, *map(package.tree, package.related(name, "notesSlide"))]:
            _mark_scripts(part)
        shapes = slide.find(".//{*}spTree")
        start = etree.Element(like(shapes, "sp"))
        inner = etree.SubElement(start, like(shapes, "txBody"))
        for tag in "prt":
            inner = etree.SubElement(inner, DRAWING + tag)
        inner.text = office.NEXT_SLIDE
        titles = (each for each in shapes.iterfind("{*}sp") if _is_title(each))
        shapes[:0] = [start, *titles]
    return by_slide(office.to_markdown(package.packed(), "pptx"))


def by_slide(text: str) -> Converted:
    """A slide with no title is headed by its number, and not by the title of the one before."""
    _, *slides = text.split(office.NEXT_SLIDE)
    slides = [slide.strip().removesuffix("-").strip() for slide in slides]  # the mark's bullet
    for number, slide in enumerate(slides):
        if slide and not slide.startswith("#") and number:
            slides[number] = markdown.paragraphs(markdown.heading(f"Slide {number + 1}", 2), slide)
    return Converted("".join(slide + "\f" for slide in slides))


def _is_title(shape: Element) -> bool:
    return any(each.get("type") in ("title", "ctrTitle") for each in shape.iter("{*}ph"))


def _mark_scripts(part: Element) -> None:
    for properties in part.iterfind(".//{*}r/{*}rPr[@baseline]"):
        shift = float(properties.get("baseline").rstrip("%"))
        for text in properties.itersiblings("{*}t") if shift else ():
            text.text = (markdown.RAISED if shift > 0 else markdown.LOWERED).format(text.text or "")
