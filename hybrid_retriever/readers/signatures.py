"""Tells a file's format by its content, since its name may be wrong."""

import os
import re
import zipfile
from contextlib import suppress
from typing import BinaryIO

from hybrid_retriever import limits
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.files import BinaryFile

HEAD_BYTES = 16_000
OLD_OFFICE = b"\xd0\xcf\x11\xe0"  # also the wrapper of an encrypted new file
# A zipped format is told by a folder in it, or by a word in its part `mimetype`.
PACKAGES = {"word": "docx", "ppt": "pptx", "xl": "xlsx"}
MIME_TYPES = {b"text": "odt", b"spreadsheet": "ods", b"presentation": "odp", b"epub": "epub"}
# A stream of each format in that container.
STREAMS = {"WordDocument": "doc", "PowerPoint Document": "ppt", "Workbook": "xls", "Book": "xls"}
STREAMS |= {"__properties_version1.0": "msg"}
PROLOG = rb"(?:\s|<\?[^<>]*>|<!--(?s:.*?)-->|<!DOCTYPE (?!html)[^<>]*>)*+"
HEADERS = rb"(?:[\w-]+:.*\n(?:[ \t].*\n)*+)*?(?:MIME-Version|Content-Transfer-Encoding):"
HTML_OPENING = rb"<(?:!doctype html|(?:html|head|body)(?:\s[^<>]*)?>\s*<)"
# A template or a script may open like these too, so they do not overrule the name of code.
TEXT_SIGNATURES = {
    "html": re.compile(PROLOG + HTML_OPENING, re.IGNORECASE),
    "eml": re.compile(HEADERS, re.IGNORECASE),
    "mbox": re.compile(rb"From .*\n" + HEADERS, re.IGNORECASE),
    "vtt": re.compile(rb"WEBVTT\b(?s:.*?)\d --> \d"),
    "srt": re.compile(rb"\d+\s+\d\d:\d\d:\d\d,\d+ --> "),
}
NOTEBOOK = re.compile(
    rb'\s*\{\s*"(?:cells|metadata|nbformat)"(?s:.*)"cell_type": ?"(code|markdown)"'
)
UNSUPPORTED = {
    "a flat OpenDocument file; save it as .odt, .ods or .odp": rb"<office:document\s",
    "Office's XML; save it as .docx or .xlsx": rb"<(?:w:wordDocument|pkg:package|Workbook)\s",
    "a picture": rb"<svg[\s>]",
    "a FictionBook; save it as EPUB": rb"<FictionBook\s",
    "PostScript; save it as PDF": rb"%!PS",
}


def format_by_content(stream: BinaryIO, is_code: bool = False) -> str | None:
    """Raises for a format that is known, but not read."""
    head = stream.read(HEAD_BYTES)
    if head.startswith(b"PK\x03\x04"):
        return _zipped_format(stream)
    if head.startswith(OLD_OFFICE):
        return _compound_format(stream)
    head = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")  # NULs are UTF-16's
    if re.match(rb"%PDF-\d", head):
        return "pdf"
    if head.startswith(rb"{\rtf"):
        return "rtf"
    for what, opening in UNSUPPORTED.items():
        if re.match(PROLOG + opening, head) and not (is_code and b"svg" in opening):
            raise BinaryFile(f"it is {what}")
    if NOTEBOOK.match(head):
        return "ipynb"
    return (
        None
        if is_code
        else next((name for name in TEXT_SIGNATURES if TEXT_SIGNATURES[name].match(head)), None)
    )


def _compound_format(stream: BinaryIO) -> str:
    import olefile

    if stream.seek(0, os.SEEK_END) > limits.LEGACY_OFFICE_BYTES:
        most = limits.LEGACY_OFFICE_BYTES // 10**6
        raise InputError(f"it has over {most} MB; save it as .docx, .xlsx, .pptx or .eml")
    with suppress(OSError, ValueError), olefile.OleFileIO(stream) as container:
        if found := [format for name, format in STREAMS.items() if container.exists(name)]:
            return found[0]
    raise InputError(
        "it is encrypted or damaged, or in another old Office format; "
        "save it with no password as .docx, .xlsx, .pptx or .eml"
    )


def _zipped_format(stream: BinaryIO) -> str | None:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(stream) as archive:
        names = archive.namelist()
        if "xl/workbook.bin" in names:
            raise InputError("it is a binary workbook; save it as .xlsx")
        if "mimetype" in names:
            with archive.open("mimetype") as part:
                words = re.split(rb"\W", part.read(100))
            return next((MIME_TYPES[word] for word in words if word in MIME_TYPES), None)
        folders = (name.partition("/")[0] for name in names if "[Content_Types].xml" in names)
        return next((PACKAGES[folder] for folder in folders if folder in PACKAGES), None)
    return None
