"""What is filled in on a PDF's page: fields and comments. They are not in its text layer."""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import pypdfium2.raw as pdfium

from hybrid_retriever.readers.converters import markdown
from hybrid_retriever.readers.converters.pdf_shapes import NO_STYLE, Line, Piece

BOXES = pdfium.FPDF_FORMFIELD_CHECKBOX, pdfium.FPDF_FORMFIELD_RADIOBUTTON


def filled_in(page: Any, form: Any) -> Iterator[tuple[str, str, list[float]]]:
    """The value, name and corners of each."""
    for number in range(pdfium.FPDFPage_GetAnnotCount(page)):
        annotation = pdfium.FPDFPage_GetAnnot(page, number)
        kind = pdfium.FPDFAnnot_GetSubtype(annotation)
        value = name = ""
        if kind == pdfium.FPDF_ANNOT_WIDGET and form:
            value = _field_value(form, annotation)
            name = _string(pdfium.FPDFAnnot_GetFormFieldAlternateName, form, annotation)
            name = name or _string(pdfium.FPDFAnnot_GetFormFieldName, form, annotation)
        elif kind not in (pdfium.FPDF_ANNOT_LINK, pdfium.FPDF_ANNOT_POPUP):
            value = _string(pdfium.FPDFAnnot_GetStringValue, annotation, b"Contents")
            if value and kind != pdfium.FPDF_ANNOT_FREETEXT:
                value = markdown.comment(value)
        if value and not pdfium.FPDFAnnot_GetFlags(annotation) & pdfium.FPDF_ANNOT_FLAG_HIDDEN:
            box = pdfium.FS_RECTF()
            pdfium.FPDFAnnot_GetRect(annotation, box)
            left, right = sorted([box.left, box.right])
            bottom, top = sorted([box.bottom, box.top])
            yield value, name, [left, bottom, right, top]
        pdfium.FPDFPage_CloseAnnot(annotation)


def _field_value(form: Any, field: Any) -> str:
    if pdfium.FPDFAnnot_GetFormFieldType(form, field) in BOXES:
        return markdown.TICKED if pdfium.FPDFAnnot_IsChecked(form, field) else markdown.UNTICKED
    if pdfium.FPDFAnnot_GetFormFieldFlags(form, field) & pdfium.FPDF_FORMFLAG_TEXT_PASSWORD:
        return ""
    options = range(pdfium.FPDFAnnot_GetOptionCount(form, field))
    chosen = [each for each in options if pdfium.FPDFAnnot_IsOptionSelected(form, field, each)]
    labels = [_string(pdfium.FPDFAnnot_GetOptionLabel, form, field, each) for each in chosen]
    return ", ".join(labels) or _string(pdfium.FPDFAnnot_GetFormFieldValue, form, field)


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    buffer = ctypes.create_string_buffer(getter(*arguments, None, 0))
    getter(*arguments, ctypes.cast(buffer, pdfium.FPDF_WIDESTRING), len(buffer))
    return markdown.one_line(buffer.raw[:-2].decode("utf-16-le", "replace"))


def place(value: Piece, name: str, lines: list[Line]) -> None:
    """Puts a value beside its label, or else with its own name under the nearest line."""
    box = value.box
    if beside := [line for line in lines if line.box.is_level_with(box)]:
        line = min(beside, key=lambda line: (line.box.left > box.right + 20, line.box.gap_to(box)))
        at = sum(piece.box.left < box.left for piece in line.pieces)
        pieces = [*line.pieces[:at], value, *line.pieces[at:]]
        lines[lines.index(line)] = Line(pieces, line.box, line.style)
        return
    above = [at for at, line in enumerate(lines) if line.box.top > box.top]
    nearest = min(
        above, key=lambda at: lines[at].box.top + max(0, lines[at].box.gap_to(box)), default=-1
    )
    named = Piece(f"{name}: {value.text}" if name else value.text, box)
    lines.insert(nearest + 1, Line([named], box, NO_STYLE))
