"""PDFs: their text layer, forms and comments. A form feed ends each page."""

import re
import threading
import zlib
from contextlib import closing, suppress
from itertools import compress, count
from string import punctuation
from typing import Any, NamedTuple

import pypdfium2
import pypdfium2.raw as pdfium

from hybrid_retriever import limits
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.converters import markdown
from hybrid_retriever.readers.converters.markdown import Converted
from hybrid_retriever.readers.converters.pdf_forms import filled_in, place
from hybrid_retriever.readers.converters.pdf_layout import Rank, as_cover, blocks, body_style
from hybrid_retriever.readers.converters.pdf_lines import BREAK, UNKNOWN, PageText
from hybrid_retriever.readers.converters.pdf_margins import keep_once, take_running_lines
from hybrid_retriever.readers.converters.pdf_shapes import Box, Line, Piece

NO_TITLE = re.compile(r"untitled$|\(anonymous\)$|microsoft word - ", re.IGNORECASE)
LOST_LIGATURE = re.compile(f"{UNKNOWN}[a-z]{{2}}|[a-z]{{2}}{UNKNOWN}|[a-z]{UNKNOWN}[a-z]")
UNREADABLE = re.compile(f"[{UNKNOWN}\ue000-\uf8ff]")
BROKEN_WORD = re.compile(rf"\b(\w+){BREAK}(\w+)")
BROKEN_BY_PAGE = re.compile(rf"(?<=[a-z])[-{BREAK}]\f([a-z]+\S*) ?")
STREAM = re.compile(rb"stream(?<!endstream)\r?\n")
NOT_DRAWING = re.compile(rb"/Image|/EmbeddedFile|/Params|/3D|/Length1")
BEST_DEFLATION = 1032  # no stream unpacks to more than so many times its size
STAMP_CHARACTERS = 100  # a scanner or an archive may print this much text on a scan

_pdfium = threading.Lock()  # it must never run in two threads


class Page(NamedTuple):
    lines: list[Line]
    box: Box
    text: str
    is_scan: bool


def from_pdf(data: bytes) -> Converted:
    _refuse_huge_streams(data)
    pages, title = _read(data)
    spoilt = [number for number, page in enumerate(pages) if LOST_LIGATURE.search(page.text)]
    if spoilt:
        from hybrid_retriever.readers.converters.pdf_fonts import with_readable_ligatures

        if mended := with_readable_ligatures(data, spoilt):
            pages, _ = _read(mended)
    whole = "".join(page.text for page in pages)
    if not whole:
        raise InputError("it has no text; if it is a scan, run OCR on it first")
    if _is_garbled(whole):
        raise InputError("its fonts do not say what their glyphs mean; run OCR on it first")
    faults = {
        "are pictures": [page.is_scan for page in pages],
        "have a font that does not say what its glyphs mean": [
            _is_garbled(page.text) for page in pages
        ],
    }
    remarks = [
        f"these pages {fault}, and need OCR: {', '.join(map(str, compress(count(1), found)))}"
        for fault, found in faults.items()
        if any(found)
    ]
    return Converted(_markdown(pages), "" if NO_TITLE.match(title) else title, remarks)


def _refuse_huge_streams(data: bytes) -> None:
    """PDFium unpacks a page's drawing whole. It never unpacks pictures or attachments for text."""
    most = limits.UNPACKED_BYTES
    for start in STREAM.finditer(data):
        end = data.find(b"endstream", start.end())
        described = data[max(0, start.start() - 1000) : start.start()].rpartition(b"obj")[2]
        if (end - start.end()) * BEST_DEFLATION > most and not NOT_DRAWING.search(described):
            with suppress(zlib.error):
                if len(zlib.decompressobj().decompress(data[start.end() : end], most + 1)) > most:
                    raise InputError(f"a part of it unpacks to over {most // 10**6} MB")


def _is_garbled(text: str) -> bool:
    """In such a font the spaces, at least, come out as unknown glyphs."""
    return len(UNREADABLE.findall(text)) > max(20, len(text) / 12)


def _read(data: bytes) -> tuple[list[Page], str]:
    try:
        with _pdfium, closing(pypdfium2.PdfDocument(data)) as pdf:
            if pdf.get_formtype() == pdfium.FORMTYPE_XFA_FULL:
                raise InputError("it is an XFA form, which has no pages; print it to a new PDF")
            pdf.init_forms()
            return [_page(page, pdf.formenv) for page in pdf], pdf.get_metadata_value("Title")
    except pypdfium2.PdfiumError as error:
        if error.err_code == pdfium.FPDF_ERR_PASSWORD:
            raise InputError("it is encrypted; save a copy with no password") from None
        raise


def _page(page: Any, form: Any) -> Page:
    with closing(page):
        text_page = page.get_textpage()
        layer = PageText(text_page)
        lines = layer.lines()
        for value, name, corners in filled_in(page, form):
            place(Piece(value, layer.upright(*corners)), name, lines)
        text = "\n".join(line.text for line in lines)
        is_scan = len(text) < STAMP_CHARACTERS and _is_picture(page, is_blank=not text)
        return Page(lines, layer.upright(*page.get_bbox()), text, is_scan)


def _is_picture(page: Any, is_blank: bool) -> bool:
    pictures = (each.get_bounds() for each in page.get_objects([pdfium.FPDF_PAGEOBJ_IMAGE]))
    areas = [(right - left) * (top - bottom) for left, bottom, right, top in pictures]
    return bool(areas) and (is_blank or sum(areas) > 0.7 * page.get_width() * page.get_height())


def _markdown(pages: list[Page]) -> str:
    lines = [page.lines for page in pages]
    body = body_style(lines)
    running = take_running_lines(lines, [page.box for page in pages], body)
    laid_out = [blocks(each, body) for each in lines]
    keep_once(running, laid_out)
    if len(laid_out) > 1:
        laid_out[0] = as_cover(laid_out[0])
    open_headings: list[Rank] = []
    texts = []
    for page in laid_out:
        parts = []
        for text, _, rank in page:
            if rank:
                open_headings = [each for each in open_headings if each > rank] + [rank]
            parts.append(markdown.heading(text, len(open_headings)) if rank else text)
        texts.append(markdown.paragraphs(*parts) + "\f")
    return _mend_broken_words("".join(texts)).translate(markdown.SYMBOLS)


def _mend_broken_words(text: str) -> str:
    """As the document spells them elsewhere. Otherwise the hyphen stays, and is read both ways."""
    text = BROKEN_BY_PAGE.sub(BREAK + "\\1\f", text)
    spellings = {word.strip(punctuation) for word in set(text.lower().split())}

    def mend(match: re.Match[str]) -> str:
        joined = match[1] + match[2]
        return joined if joined.lower() in spellings else match[0]

    return BROKEN_WORD.sub(mend, text).replace(BREAK, "-")
