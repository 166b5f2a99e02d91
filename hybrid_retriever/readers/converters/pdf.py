"""PDFs, with their forms, comments and scanned pages, and pictures. A form feed ends each page."""

import ctypes
import io
import re
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import groupby
from string import punctuation
from typing import Any, NamedTuple

import numpy as np
import pypdfium2
import pypdfium2.raw as pdfium

from hybrid_retriever import limits
from hybrid_retriever.documents import Array
from hybrid_retriever.errors import InputError, needs_extra
from hybrid_retriever.forks import hold_during_forks
from hybrid_retriever.readers.converters import markdown, ocr, pdf_layout, pdf_lines
from hybrid_retriever.readers.converters.markdown import Converted
from hybrid_retriever.readers.converters.pdf_lines import SOFT_HYPHEN, UNKNOWN, Box, Line, PageText
from hybrid_retriever.readers.converters.pdf_rules import page_rules
from hybrid_retriever.readers.converters.pdf_tables import with_tables
from hybrid_retriever.readers.files import Recogniser

# These two begin with their rare character, which makes a search several times quicker.
LOST_LIGATURE = re.compile(UNKNOWN + "(?:[a-z]{2}|(?<=[a-z]{2}.)|(?<=[a-z].)[a-z])")
BROKEN_BY_PAGE = re.compile(rf"[-{SOFT_HYPHEN}](?<=[a-z].)\f([a-z]+\S*) ?")
BROKEN_WORD = re.compile(rf"\b(\w++){SOFT_HYPHEN} ?(\w+)")
UNREADABLE = re.compile(f"[{UNKNOWN}\ue000-\uf8ff]")
STREAM = re.compile(rb"stream(?<!endstream)\r?\n")
NOT_DRAWING = re.compile(rb"/Image|/EmbeddedFile|/Params|/3D|/Length1")
MAX_DEFLATE_RATIO = 1032  # no stream unpacks to more than so many times its size
STAMP_CHARACTERS = 100  # a scanner or an archive may print this much text on a scan
TOO_MANY_PIXELS = "a picture has over {:,} pixels"
INSTALL_OCR = "pip install 'hybrid-retriever[ocr]'"
CHECK_BOXES = pdfium.FPDF_FORMFIELD_CHECKBOX, pdfium.FPDF_FORMFIELD_RADIOBUTTON

_pdfium_lock = threading.Lock()  # PDFium is not thread-safe
hold_during_forks(_pdfium_lock)


class Page(NamedTuple):
    lines: list[Line]
    box: Box
    text: str
    is_scan: bool


def from_pdf(data: bytes, recognise: Recogniser | None = None) -> Converted:
    _refuse_huge_streams(data)
    pages, title = _read_pages(data)
    damaged = [number for number, page in enumerate(pages) if LOST_LIGATURE.search(page.text)]
    if damaged:
        from hybrid_retriever.readers.converters.pdf_ligatures import repair_ligatures

        if repaired := repair_ligatures(data, damaged):
            pages, _ = _read_pages(repaired)
    return _convert(pages, partial(_draw_page, data), recognise)._replace(title=title)


def from_picture(data: bytes, recognise: Recogniser | None = None) -> Converted:
    """A TIFF file may have many pages."""
    with needs_extra("ocr"):
        from PIL import Image, ImageOps

    try:
        picture = Image.open(io.BytesIO(data), formats=["BMP", "JPEG", "PNG", "TIFF", "WEBP"])
    except Image.DecompressionBombError:
        raise InputError(TOO_MANY_PIXELS.format(limits.PICTURE_PIXELS)) from None
    except OSError:
        raise InputError("it is damaged, or is not a picture") from None

    def draw(number: int) -> Array:
        picture.seek(number)
        _check_pixels(*picture.size)
        page = ImageOps.exif_transpose(picture)
        if page.mode.startswith("I;16"):  # Pillow would clip its 16 bits to white
            page = Image.fromarray((np.array(page) >> 8).astype(np.uint8))
        page = page.convert("RGBA")
        page.thumbnail((ocr.SIDE_PIXELS, ocr.SIDE_PIXELS))
        return np.array(
            Image.alpha_composite(Image.new("RGBA", page.size, "white"), page).convert("L")
        )

    count = getattr(picture, "n_frames", 1) if picture.format == "TIFF" else 1
    return _convert([Page([], Box(0, 0, 0, 0), "", is_scan=True)] * count, draw, recognise)


def _convert(
    pages: list[Page], draw: Callable[[int], Array], recognise: Recogniser | None
) -> Converted:
    """Pages that are pictures, or whose fonts do not map glyphs to characters, go through OCR."""
    read, unread = [], defaultdict(list)
    for at, page in enumerate(pages):
        if not (page.is_scan or _is_garbled(page.text)):
            continue
        if not ocr.is_installed():
            kind = "are pictures" if page.is_scan else "have fonts with no Unicode map"
            unread[f"these pages {kind}, and need OCR: {{}}; {INSTALL_OCR}"].append(at + 1)
            continue
        try:
            scan = recognise(partial(draw, at)) if recognise else ocr.recognise(draw(at))
        except InputError as error:
            unread[f"these pages are left out, as {error}: {{}}"].append(at + 1)
            continue
        if scan and scan.texts:
            lines = ocr.lines_of(scan)
            box = Box.around(line.box for line in lines)
            pages[at] = Page(lines, box, "\n".join(line.text for line in lines), is_scan=False)
            read.append(at + 1)
        if not (scan and scan.texts) or any(text == UNKNOWN for text, _ in scan.texts):
            unread["OCR could not read some or all of these pages: {}"].append(at + 1)
    remarks = [remark.format(_listed(numbers)) for remark, numbers in unread.items()]
    whole = "".join(page.text for page in pages)
    if not whole or _is_garbled(whole):
        raise InputError("; ".join(["it has no text", *remarks]))
    if read:
        remarks.append(f"these pages were read by OCR: {_listed(read)}")
    text = pdf_layout.to_markdown([page.lines for page in pages], [page.box for page in pages])
    return Converted(_dehyphenate(text), "", remarks, {"ocr_pages": read} if read else {})


def _listed(numbers: list[int]) -> str:
    """As in "2, 4-9"."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda x: x[1] - x[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _draw_page(data: bytes, number: int) -> Array:
    with _pdfium_lock, closing(pypdfium2.PdfDocument(data)) as pdf:
        pdf.init_forms()
        page = pdf[number]
        for picture in page.get_objects([pdfium.FPDF_PAGEOBJ_IMAGE]):
            _check_pixels(*picture.get_px_size())
        drawn = page.render(ocr.SIDE_PIXELS / max(page.get_size()), grayscale=True)
        return np.array(drawn.to_numpy())


def _check_pixels(width: int, height: int) -> None:
    if width * height > limits.PICTURE_PIXELS:
        raise InputError(TOO_MANY_PIXELS.format(limits.PICTURE_PIXELS))


def _refuse_huge_streams(data: bytes) -> None:
    """PDFium unpacks a page's drawing whole. It never unpacks pictures or attachments for text."""
    most = limits.UNPACKED_BYTES
    for start in STREAM.finditer(data):
        end = data.find(b"endstream", start.end())
        described = data[max(0, start.start() - 1000) : start.start()].rpartition(b"obj")[2]
        if (end - start.end()) * MAX_DEFLATE_RATIO > most and not NOT_DRAWING.search(described):
            with suppress(zlib.error):
                if len(zlib.decompressobj().decompress(data[start.end() : end], most + 1)) > most:
                    raise InputError(f"a part of it unpacks to over {most // 10**6} MB")


def _is_garbled(text: str) -> bool:
    """In a font with no Unicode map, at least the spaces come out as unknown glyphs."""
    return len(UNREADABLE.findall(text)) > max(20, len(text) / 12)


def _read_pages(data: bytes) -> tuple[list[Page], str]:
    try:
        with _pdfium_lock, closing(pypdfium2.PdfDocument(data)) as pdf:
            if pdf.get_formtype() == pdfium.FORMTYPE_XFA_FULL:
                raise InputError("it is an XFA form, which has no pages; print it to a new PDF")
            pdf.init_forms()
            return [_read_page(page, pdf.formenv) for page in pdf], pdf.get_metadata_value("Title")
    except pypdfium2.PdfiumError as error:
        if error.err_code == pdfium.FPDF_ERR_PASSWORD:
            raise InputError("it is encrypted; save a copy with no password") from None
        raise


def _read_page(page: Any, form: Any) -> Page:
    with closing(page):
        text_page = page.get_textpage()
        layer = PageText(text_page)
        lines = layer.lines()
        for value, name, corners in _annotations(page, form):
            pdf_lines.insert_field(lines, name, value, layer.upright(*corners))
        text = "\n".join(line.text for line in lines)
        is_scan = len(text) < STAMP_CHARACTERS and _is_picture(page, is_blank=not text)
        lines = with_tables(lines, layer.words, lambda: page_rules(page, layer.upright))
        return Page(lines, layer.upright(*page.get_bbox()), text, is_scan)


def _is_picture(page: Any, is_blank: bool) -> bool:
    if is_blank:  # letters may be drawn as shapes, too
        return any(page.get_objects([pdfium.FPDF_PAGEOBJ_IMAGE, pdfium.FPDF_PAGEOBJ_PATH]))
    pictures = (each.get_bounds() for each in page.get_objects([pdfium.FPDF_PAGEOBJ_IMAGE]))
    areas = [(right - left) * (top - bottom) for left, bottom, right, top in pictures]
    return bool(sum(areas) > 0.7 * page.get_width() * page.get_height())


def _annotations(page: Any, form: Any) -> Iterator[tuple[str, str, list[float]]]:
    """The value, name and corners of each form field and comment. The text layer lacks them."""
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
    if pdfium.FPDFAnnot_GetFormFieldType(form, field) in CHECK_BOXES:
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
    text = buffer.raw[:-2].decode("utf-16-le", "replace")
    return markdown.one_line(text).translate(markdown.SYMBOLS)


def _dehyphenate(text: str) -> str:
    """Joins a hyphenated word if the document spells it whole elsewhere."""
    text = BROKEN_BY_PAGE.sub(SOFT_HYPHEN + "\\1\f", text)
    spellings = {word.strip(punctuation) for word in set(text.lower().split())}

    def join(match: re.Match[str]) -> str:
        joined = match[1] + match[2]
        return joined if joined.lower() in spellings else f"{match[1]}-{match[2]}"

    return BROKEN_WORD.sub(join, text).replace(SOFT_HYPHEN, "-")
