"""RTF. What anydoc would skip or misread is first written into the file as plain text."""

import re
import struct

from hybrid_retriever.readers.converters import markdown, office
from hybrid_retriever.readers.converters.formatting import HIDDEN_NOTE, Formatting, symbols
from hybrid_retriever.readers.converters.markdown import Converted

CHARACTER = (
    rb"\\'[\da-fA-F]{2}|\\u-?\d+ ?|\\[\\{}~_-]|\\(?:tab|bullet|e[mn]dash|[lr](?:dbl)?quote)\b ?"
)
TOKEN = re.compile(
    rb"(?P<text>(?:[^\\{}]++|%s)++)|(?:\\\*)?\\(?P<word>[a-zA-Z]+)(?P<number>-?\d+)? ?|[{}]"
    % CHARACTER
)
BINARY = re.compile(rb"\\bin(\d+) ?")
FONT = re.compile(rb"\\f(\d+)(?:\\[a-z]+-?\d* ?|\s|\{[^{}]*\})*+([^\\{};]+)(?:\{[^{}]*\})?;")
# Word's Insert Symbol, whose result is empty.
SYMBOL_FIELD = re.compile(
    rb'\\fldinst\b[^}]{0,500}?SYMBOL (\d+) \\\\f "?([^"\\{}]+)[^{}]*\}+\s*\{\\fldrslt[^{}]*\}'
)
PAGE_FIELD = re.compile(
    rb"\\chpgn\b ?|\\fldinst\b[^}]{0,500}?%s(?s:.){0,500}?\\fldrslt\b ?"
    % office.PAGE_FIELD_CODE.encode()
)
LIST_LABEL = rb"{\listtext"
IN_LIST = re.compile(rb"\\ls\d+ ?")
BULLET = re.compile(r"^• +", re.MULTILINE)
HEADING_STYLE = re.compile(rb"\\s(\d+)([^;{}]*? (?:heading (\d)|title);)", re.IGNORECASE)
NOT_TEXT = (b"fonttbl", b"stylesheet", b"listtable", b"fldinst", b"pict", b"objdata")
SCRIPTS = {b"super": "superscript", b"up": "superscript", b"sub": "subscript", b"dn": "subscript"}
# Noncharacters, which come through anydoc as text.
MARGIN, END_MARGIN, FONT_MARK, COMMENT, END_COMMENT = "\ufdd6\ufdd7\ufdd8\ufdda\ufddb"
MARGIN_TEXT = re.compile(f"{MARGIN}(.*?){END_MARGIN}", re.DOTALL)
SYMBOL_TEXT = re.compile(FONT_MARK.join(["", "(.*?)", "(.*?)", ""]), re.DOTALL)
COMMENT_TEXT = re.compile(f"{COMMENT}([^{END_COMMENT}]*){END_COMMENT}([^\\n|{COMMENT}]*)")


def from_rtf(data: bytes) -> Converted:
    data = HEADING_STYLE.sub(_with_outline_level, _without_binary_data(data))
    data = SYMBOL_FIELD.sub(_with_symbol, data)
    data = PAGE_FIELD.sub(lambda field: field[0] + _encoded(office.PAGE_FIELD), data)
    if LIST_LABEL in data:  # each item's label as the program wrote it, which beats counting again
        data = IN_LIST.sub(b"{}", data.replace(LIST_LABEL, b"{"))
    rewriter = Rewriter(data)
    text, _, notes, _ = office.convert(TOKEN.sub(rewriter.rewrite, data), "rtf", rewriter.notes)
    text = SYMBOL_TEXT.sub(lambda found: found[2].translate(symbols(found[1])), text)
    text = COMMENT_TEXT.sub(lambda found: f"{found[2]} {markdown.comment(found[1])}", text)
    margins = [line for margin in MARGIN_TEXT.findall(text) for line in margin.splitlines()]
    body = MARGIN_TEXT.sub("", text).replace(office.PAGE_FIELD, "").replace("\t", " ")
    body = re.sub(r"\n{3,}", "\n\n", BULLET.sub("- ", body)).strip()
    return Converted(markdown.paragraphs(body, *office.headers_and_footers(margins)), "", notes)


class Rewriter:
    """Follows the formatting from token to token, and drops or marks the text accordingly."""

    def __init__(self, data: bytes) -> None:
        self.notes: list[str] = []
        names = {int(id): name.decode("latin-1").strip() for id, name in FONT.findall(data)[::-1]}
        self._symbol_fonts = {id: name for id, name in names.items() if symbols(name)}
        self._groups: list[Formatting] = [{}]  # each one that is open

    def rewrite(self, token: re.Match[bytes]) -> bytes:
        group = self._groups[-1]
        if token["word"]:
            return self._control_word(token["word"], int(token["number"] or 1), group) or token[0]
        if token[0] == b"{":
            self._groups.append(group | {"end": b""})
        elif token[0] == b"}":
            return bytes(self._groups.pop()["end"]) + b"}" if len(self._groups) > 1 else b"}"
        elif not group.get("is_data") and token[0].strip(b"\r\n"):
            return self._text(token[0], group)
        return token[0]

    def _control_word(self, word: bytes, number: int, group: Formatting) -> bytes:
        """What replaces the word, if anything does."""
        match word:
            case b"plain":
                group.update(hidden=False, deleted=False, script="", font="")
            case b"v":
                group["hidden"] = bool(number)
            case b"deleted" | b"mvf":  # a tracked deletion, or the old place of moved text
                group["deleted"] = bool(number)
            case b"f":
                group["font"] = self._symbol_fonts.get(number, "")
            case b"super" | b"sub" | b"up" | b"dn" | b"nosupersub":
                group["script"] = SCRIPTS.get(word, "") if number else ""
            case b"footnote" | b"shptxt" if group.get("hidden") or group.get("deleted"):
                return rb"\*\skipped "  # or its own \plain would show it again
            case b"annotation":
                group.update(hidden=False, end=_encoded(END_COMMENT))  # only its anchor is hidden
                return _encoded(COMMENT)
            case _ if word[:6] in (b"header", b"footer") and word[6:] in b"lrf":
                group["end"] = _encoded(END_MARGIN) + rb"\par"
                return _encoded(MARGIN)
            case _ if word in NOT_TEXT:
                group["is_data"] = True
        return b""

    def _text(self, text: bytes, group: Formatting) -> bytes:
        if group.get("hidden") or group.get("deleted"):
            if group.get("hidden") and text.strip():
                self.notes.append(HIDDEN_NOTE)
            return b"{}"
        start, end = markdown.SCRIPTS.get(group.get("script", ""), "{}").split("{}")
        if font := group.get("font"):
            start, end = start + FONT_MARK + font + FONT_MARK, FONT_MARK + end
        return _encoded(start) + text + _encoded(end)


def _without_binary_data(data: bytes) -> bytes:
    """Its bytes would be taken for braces and control words."""
    kept, start = [], 0
    while found := BINARY.search(data, start):
        kept.append(data[start : found.start()])
        start = found.end() + int(found[1])
    return b"".join([*kept, data[start:]])


def _with_outline_level(style: re.Match[bytes]) -> bytes:
    return rb"\s%s\outlinelevel%d%s" % (style[1], int(style[3] or 1) - 1, style[2])


def _with_symbol(field: re.Match[bytes]) -> bytes:
    symbol = chr(int(field[1])).translate(symbols(field[2].decode("latin-1")))
    return rb"\fldinst}{\fldrslt\f-1 %s}" % _encoded(symbol)


def _encoded(text: str) -> bytes:
    units = [unit for (unit,) in struct.iter_unpack("<h", text.encode("utf-16-le"))]
    return rb"{\uc0%s}" % b"".join(rb"\u%d " % unit for unit in units) if text else b""
