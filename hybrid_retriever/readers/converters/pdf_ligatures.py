"""Repairs fonts whose ligatures PDFium cannot read, as in "o?ce"."""

import io
import re
from collections.abc import Iterable
from typing import Any

import pypdf
from pypdf.generic import NameObject, StreamObject

SECTION = re.compile(rb"\d+\s+beginbf(char|range)(.*?)endbf", re.DOTALL)
ENTRY = {
    b"char": re.compile(rb"<\w+>\s*<[\w\s]*>"),
    b"range": re.compile(rb"<\w+>\s*<\w+>\s*(?:<[\w\s]*>|\[[^]]*\])"),
}
NO_TEXT = b"<0000>"
SPELLED_LIGATURE = re.compile(r"/f(_[fil])+")


def repair_ligatures(data: bytes, pages: Iterable[int]) -> bytes | None:
    """The same PDF with the fonts of these pages repaired, if any can be."""
    try:
        pdf = pypdf.PdfReader(io.BytesIO(data))
        resources: list[Any] = [pdf.pages[page]["/Resources"] for page in pages]
        if not sum(_repair(each["/Font"][name]) for each in resources for name in each["/Font"]):
            return None
        repaired = io.BytesIO()
        pypdf.PdfWriter(clone_from=pdf).write(repaired)
    except Exception:  # pypdf is stricter than PDFium; keep the text that PDFium read
        return None
    return repaired.getvalue()


def _repair(font: Any) -> bool:
    """PDFium reads a glyph by its name if nothing maps it, and knows `ffi` but not `f_f_i`."""
    is_repaired = False
    if "/Encoding" in font and "/Differences" in font["/Encoding"]:
        names = font["/Encoding"]["/Differences"]
        for at, name in enumerate(names):
            if SPELLED_LIGATURE.fullmatch(str(name)):
                names[at], is_repaired = NameObject(name.replace("_", "")), True
    if "/ToUnicode" in font and isinstance(mapping := font["/ToUnicode"], StreamObject):
        written = mapping.get_data()
        if (repaired := SECTION.sub(_without_empty_entries, written)) != written:
            mapping.set_data(repaired)
            is_repaired = True
    return is_repaired


def _without_empty_entries(section: re.Match[bytes]) -> bytes:
    entries = ENTRY[section[1]].findall(section[2])
    kept = [entry for entry in entries if not entry.endswith(NO_TEXT)]
    if kept == entries:
        return section[0]
    return b"%d beginbf%s\n%s\nendbf" % (len(kept), section[1], b"\n".join(kept))
