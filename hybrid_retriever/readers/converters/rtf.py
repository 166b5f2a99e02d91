"""RTF. What anydoc would pass over or misread is first written in as plain text."""

import re
import struct

from hybrid_retriever.readers.converters import markdown, office
from hybrid_retriever.readers.converters.markdown import Converted

TOKEN = re.compile(
    rb"\\[\\{}]|[{}]"
    rb"|\\(?:super|sub|nosupersub|plain|v0?|header[lrf]?|footer[lrf]?|\*\\annotation)\b ?"
)
LABEL = rb"{\listtext"
IN_LIST = re.compile(rb"\\ls\d+ ?")
BULLET = re.compile(r"^• +", re.MULTILINE)
HEADING_STYLE = re.compile(rb"\\s(\d+)([^;{}]*? (?:heading (\d)|title);)", re.IGNORECASE)
MARGIN, END_MARGIN, HIDE, END_HIDE, COMMENT, END_COMMENT = "\ufdd6\ufdd7\ufdd8\ufdd9\ufdda\ufddb"
# How each control word marks the text after it, until its group ends.
MARKS = {b"super": markdown.RAISED, b"sub": markdown.LOWERED, b"v": HIDE + "{}" + END_HIDE}
MARKED = re.compile(f"{MARGIN}(.*?){END_MARGIN}|{HIDE}[^{END_HIDE}]*{END_HIDE}", re.DOTALL)
COMMENTED = re.compile(f"{COMMENT}([^{END_COMMENT}]*){END_COMMENT}([^\\n|{COMMENT}]*)")


def from_rtf(data: bytes) -> Converted:
    data = HEADING_STYLE.sub(_with_level, data)
    if LABEL in data:  # each item's label as the program wrote it, which beats counting again
        data = IN_LIST.sub(b"{}", data.replace(LABEL, b"{"))
    text = BULLET.sub("- ", office.to_markdown(_marked(data), "rtf").replace("\t", " "))
    text = COMMENTED.sub(lambda found: f"{found[2]} {markdown.comment(found[1])}", text)
    margins = [line for margin in MARKED.findall(text) for line in margin.splitlines()]
    body = re.sub(r"\n{3,}", "\n\n", MARKED.sub("", text)).strip()
    return Converted(markdown.paragraphs(body, *office.margin_text(margins)))


def _with_level(style: re.Match[bytes]) -> bytes:
    return rb"\s%s\outlinelevel%d%s" % (style[1], int(style[3] or 1) - 1, style[2])


def _marked(data: bytes) -> bytes:
    groups: list[str] = [""]  # for each open group, the mark that is due at its end

    def mark(token: re.Match[bytes]) -> bytes:
        word = token[0].strip(b"\\ ")
        if token[0] == b"{":
            groups.append("")
        elif token[0] == b"}":
            due = groups.pop() if len(groups) > 1 else ""
            return _character(due) + (rb"\par}" if due == END_MARGIN else b"}")
        elif word.startswith((b"header", b"footer")):
            groups[-1] = END_MARGIN
            return _character(MARGIN)
        elif word.endswith(b"annotation"):
            groups[-1] = END_COMMENT
            return _character(COMMENT)
        elif token[0][1:2].isalpha() and groups[-1] not in (END_MARGIN, END_COMMENT):
            start, _, end = MARKS.get(word, "").partition("{}")
            due, groups[-1] = groups[-1], end
            return token[0] + _character(due) + _character(start)
        return token[0]

    return TOKEN.sub(mark, data)


def _character(mark: str) -> bytes:
    units = [unit for (unit,) in struct.iter_unpack("<h", mark.encode("utf-16-le"))]
    return rb"{\uc0%s}" % b"".join(rb"\u%d " % unit for unit in units) if mark else b""
