"""Files that are one document each. Headings come out as Markdown, and pages end in form feeds."""

import logging
import re
import threading
from contextlib import closing

from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.files import File, Items
from hybrid_retriever.text.outline import find_headings
from hybrid_retriever.text.syntax import syntax_of

log = logging.getLogger(__name__)

FRONT_MATTER = re.compile(r"---\n(.*?\n)---\n", re.DOTALL)
TITLE_FIELD = re.compile(r"""^title:[ \t]*["']?(.*?)["']?[ \t]*$""", re.MULTILINE)
PROSE = re.compile(r"^\w", re.MULTILINE)  # unlike a badge, a comment or a directive
PAGE_FURNITURE = ["nav", "[role=navigation]", "[role=search]", "body > footer", "a.headerlink"]
INLINE_TAGS = ["a", "b", "em", "i", "mark", "strong"]  # their Markdown would only cost tokens
OFFICE_CONTAINER = b"\xd0\xcf\x11\xe0"  # of old .doc files, and of encrypted new ones
NO_TITLE = re.compile(r"untitled$|\(anonymous\)$|microsoft word - ", re.IGNORECASE)

_pdfium = threading.Lock()  # it must never run in two threads


def read_text(file: File, format: str = "text") -> Items:
    text = file.text()
    syntax = syntax_of(Document(text, metadata=file.metadata(format)))
    return file.document(text, format, _title(text, syntax))


def read_markdown(file: File) -> Items:
    return read_text(file, "markdown")


def read_rst(file: File) -> Items:
    return read_text(file, "rst")


def read_code(file: File) -> Items:
    return file.document(file.text().replace("\f", " "), "code", file.name, markup=False)


def read_html(file: File) -> Items:
    text, title = _to_markdown(file.text())
    return file.document(text, "html", _title(text) or title)


def read_docx(file: File) -> Items:
    import mammoth

    with file.path.open("rb") as stream:
        if stream.read(len(OFFICE_CONTAINER)) == OFFICE_CONTAINER:
            raise InputError("it is encrypted, or an old .doc; save it as .docx with no password")
        html = mammoth.convert_to_html(
            stream, style_map="p[style-name='Title'] => h1:fresh", convert_image=lambda image: []
        )
    text, _ = _to_markdown(html.value)
    return file.document(text, "docx", _title(text))


def read_pdf(file: File) -> Items:
    import pypdfium2

    with _pdfium, file.path.open("rb") as stream:
        try:
            with closing(pypdfium2.PdfDocument(stream)) as pdf:
                pages = [page.get_textpage().get_text_range() for page in pdf]
                pictures = [pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]
                scans = [
                    number + 1
                    for number, text in enumerate(pages)
                    if not text.strip() and any(pdf[number].get_objects(pictures))
                ]
                title = pdf.get_metadata_value("Title")
        except pypdfium2.PdfiumError as error:
            if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
                raise InputError("it is encrypted; save a copy with no password") from None
            raise
    text = "".join(page.replace("\f", "\n") + "\f" for page in pages)
    if not text.strip():
        raise InputError("it has no text; if it is a scan, run OCR on it first")
    if scans:
        log.warning("%s: these pages are pictures, and are left out: %s", file.name, scans)
    # PDFium marks the hyphen of a word broken over two lines with U+FFFE.
    text = text.replace("\r\n", "\n").replace("\ufffe", "")
    return file.document(text, "pdf", "" if NO_TITLE.match(title) else title, markup=False)


def _to_markdown(html: str) -> tuple[str, str]:
    """The page's content, and its <title>."""
    from html_to_markdown import ConversionOptions, PreprocessingOptions, convert

    options = ConversionOptions(
        compact_tables=True,
        exclude_selectors=PAGE_FURNITURE,
        preprocessing=PreprocessingOptions(remove_forms=False),  # some sites are one big form
        skip_images=True,
        strip_tags=INLINE_TAGS,
    )
    result = convert(html, options)
    text = result.content or ""
    head = FRONT_MATTER.match(text)  # the converter's summary of <head>
    return text[head.end() if head else 0 :].strip(), result.metadata.document.title or ""


def _title(text: str, syntax: str = "markdown") -> str:
    """That of the front matter, or else a heading that no prose comes before."""
    if head := FRONT_MATTER.match(text):
        if field := TITLE_FIELD.search(head[1]):
            return field[1]
        text = text[head.end() :]
    heading = next(find_headings(text[:2000], syntax), None)
    if not heading or PROSE.search(text, 0, heading.start):
        return ""
    return heading.name
