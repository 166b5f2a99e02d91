"""PPTX. A form feed ends each slide."""

from collections.abc import Mapping
from itertools import accumulate
from operator import itemgetter
from typing import TypeAlias

from lxml import etree

from hybrid_retriever.readers.converters import markdown, office
from hybrid_retriever.readers.converters.formatting import Formatting, apply_formatting
from hybrid_retriever.readers.converters.markdown import Converted
from hybrid_retriever.readers.converters.packages import Element, Package, tag_like

DRAWING = "{http://schemas.openxmlformats.org/drawingml/2006/main}"
FORMATTED = [f"{{*}}{tag}" for tag in ("sp", "grpSp", "graphicFrame", "txBody", "r", "t")]
TRUE, FALSE = ("1", "true"), ("0", "false")
MOST_SHAPES = 200  # more are a drawing, which keeps the order of the file

Box: TypeAlias = list[float]  # left, top, width and height


def from_pptx(data: bytes) -> Converted:
    package = Package(data)
    [main] = package.related("", "officeDocument")
    notes = []
    for name in package.related(main, "slide"):
        slide = package.tree(name)
        for part in [slide, *package.related_trees(name, "notesSlide")]:
            notes += apply_formatting(part, _formatting, FORMATTED)
        shapes = slide.find(".//{*}spTree")
        _sort_shapes(shapes, package.related_tree(name, "slideLayout"))
        start = office.NEXT_SLIDE + office.HIDDEN_SLIDE * (slide.get("show") in FALSE)
        for shape in [*filter(_is_title, shapes.findall("{*}sp")[::-1]), _text_box(shapes, start)]:
            shapes.insert(0, shape)
        for part in package.related_trees(name, "comments"):
            for comment in part.iter("{*}cm"):  # with its replies
                lines = ("".join(each.itertext()) for each in comment.iter("{*}text", "{*}p"))
                shapes.append(_text_box(shapes, markdown.comment(" ".join(lines))))
    office.prepare_charts(package)
    return split_slides(office.convert(package.packed(), "pptx", notes))


def split_slides(deck: Converted) -> Converted:
    """A slide with no title is headed by its number, and not by the title of the one before."""
    slides, hidden = [], []
    for number, slide in enumerate(deck.text.split(office.NEXT_SLIDE)[1:], 1):
        slide = slide.strip().removesuffix("-").strip()  # the next mark's bullet
        if slide.startswith(office.HIDDEN_SLIDE):
            hidden.append(str(number))
            slide = ""
        elif slide and not slide.startswith("#") and number > 1:
            slide = markdown.paragraphs(markdown.heading(f"Slide {number}", 2), slide)
        slides.append(slide + "\f")
    notes = [f"hidden slides are left out: {', '.join(hidden)}"] if hidden else []
    return Converted("".join(slides), "", [*deck.remarks, *notes])


def in_reading_order(boxes: Mapping[Element, Box]) -> list[Element]:
    """XY-cut: splits at the widest gap between rows or columns, and then each side again."""
    if not 1 < len(boxes) <= MOST_SHAPES:
        return list(boxes)
    cuts = []
    for axis in (1, 0):
        shapes = sorted(boxes, key=lambda shape: (boxes[shape][axis], boxes[shape][1 - axis]))
        ends = accumulate((boxes[each][axis] + boxes[each][axis + 2] for each in shapes), max)
        for at, (end, shape) in enumerate(zip(ends, shapes[1:], strict=False), 1):
            cuts.append((boxes[shape][axis] - end, shapes, at))
    _, shapes, at = max(cuts, key=itemgetter(0))
    sides = ({shape: boxes[shape] for shape in side} for side in (shapes[:at], shapes[at:]))
    return [shape for side in sides for shape in in_reading_order(side)]


def _sort_shapes(group: Element, layout: Element) -> None:
    """A placeholder that has no place of its own has the layout's. With neither, it comes first."""
    boxes = {}
    for shape in group.iterchildren("{*}sp", "{*}grpSp", "{*}graphicFrame"):
        if shape.tag.endswith("grpSp"):
            _sort_shapes(shape, layout)
        has_text = shape.tag.endswith("Frame") or any(each.text for each in shape.iter("{*}t"))
        if has_text and (box := _box(shape) or _box_in_layout(shape, layout)):
            boxes[shape] = box
    group.extend(in_reading_order(boxes))


def _box(shape: Element) -> Box:
    if (corner := shape.find(".//{*}xfrm/{*}off")) is None or (size := corner.getnext()) is None:
        return []
    return list(map(float, [corner.get("x"), corner.get("y"), size.get("cx"), size.get("cy")]))


def _box_in_layout(shape: Element, layout: Element) -> Box:
    numbers = [each.get("idx") for each in shape.iterfind("*/*/{*}ph")]
    same = (each for each in layout.iter("{*}ph") if each.get("idx") in numbers)
    return next((_box(next(each.iterancestors("{*}sp"), each)) for each in same), [])


def _text_box(shapes: Element, text: str) -> Element:
    box = etree.Element(tag_like(shapes, "sp"))
    inner = etree.SubElement(box, tag_like(shapes, "txBody"))
    for tag in "prt":
        inner = etree.SubElement(inner, DRAWING + tag)
    inner.text = text
    return box


def _is_title(shape: Element) -> bool:
    return any(each.get("type") in ("title", "ctrTitle") for each in shape.iter("{*}ph"))


def _formatting(element: Element) -> Formatting:
    """Of a shape, the text in it, or a run."""
    formatting: Formatting = {}
    if any(each.get("hidden") in TRUE for each in element.iterfind("*/{*}cNvPr")):
        formatting["hidden"] = True
    defaults = element.findall("{*}lstStyle/{*}lvl1pPr/{*}defRPr")
    for properties in defaults + element.findall("{*}rPr"):
        for font in properties.iterchildren("{*}latin", "{*}sym"):
            key = "font" if font.tag.endswith("latin") else "symbol_font"
            formatting[key] = font.get("typeface", "")
        if shift := float(properties.get("baseline", "0").rstrip("%")):
            formatting["script"] = "superscript" if shift > 0 else "subscript"
    return formatting
