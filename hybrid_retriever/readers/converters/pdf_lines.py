"""A PDF page's lines and their places, in the order in which the file draws them."""

import ctypes
import math
import re
import unicodedata
from bisect import bisect_left
from dataclasses import dataclass
from itertools import groupby, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import pypdfium2.raw as pdfium

from hybrid_retriever.documents import Array
from hybrid_retriever.readers.converters import markdown

UNKNOWN = "\ufffd"  # a glyph for which the font names no character
BREAK = "\ufffe"  # PDFium's mark for a hyphen at the end of a line
DESCENT = 0.2  # the share of the size of type that is below the baseline
SPACES = [ord(space) for space in " \t\r\n\xa0"]
CONTROL = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f]")
BOLD = re.compile(rb"bold|black|heavy|demi|medi|bx|cmb\d", re.IGNORECASE)
# TeX draws an accent and its letter one over the other.
LOOSE_ACCENTS = "¨´`ˆ˜¯˘˙˚˝ˇ¸"
COMBINING = "\u0308\u0301\u0300\u0302\u0303\u0304\u0306\u0307\u030a\u030b\u030c\u0327"
# Its bitmap fonts name no characters, but their codes are ASCII except for these.
TEX_LIGATURES = {"\x1b": "ff", "\x1c": "fi", "\x1d": "fl", "\x1e": "ffi", "\x1f": "ffl"}
TEX_LIGATURE = re.compile("[\x1b-\x1f](?:(?=[a-z])|(?<=[a-z].))")
RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff]")
NEEDS_A_CLOSER_LOOK = re.compile(f"[{LOOSE_ACCENTS}]|{RIGHT_TO_LEFT.pattern}")

# With plain addresses for arguments, PDFium writes each box straight into an array.
_get_box = ctypes.cast(
    pdfium.FPDFText_GetLooseCharBox,
    ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p),
)


class Box(NamedTuple):
    """In points, turned so that the page's text is upright."""

    left: float
    bottom: float
    right: float
    top: float

    @property
    def height(self) -> float:
        return self.top - self.bottom

    @property
    def baseline(self) -> float:
        return self.bottom + DESCENT * self.height

    def gap_to(self, other: "Box") -> float:
        """Sideways. It is negative where one is over the other."""
        return max(other.left - self.right, self.left - other.right)

    def is_level_with(self, other: "Box") -> bool:
        shared = min(self.top, other.top) - max(self.bottom, other.bottom)
        return shared > 0.4 * min(self.height, other.height)

    def union(self, other: "Box") -> "Box":
        left, bottom = min(self.left, other.left), min(self.bottom, other.bottom)
        return Box(left, bottom, max(self.right, other.right), max(self.top, other.top))


class Style(NamedTuple):
    """Styles sort by prominence."""

    size: float
    bold: bool = False


NO_STYLE = Style(0)  # of a value that was filled in


class Piece(NamedTuple):
    """Text with no wide gap in it: a whole line, or a cell."""

    text: str
    box: Box


@dataclass(eq=False)
class Line:
    pieces: list[Piece]
    box: Box
    style: Style

    @property
    def text(self) -> str:
        return " ".join([piece.text for piece in self.pieces])


class PageText:
    """Glyphs are numbered without the spaces between them; `_at` finds each in the text."""

    def __init__(self, text_page: Any) -> None:
        self._page = text_page.raw
        self._text = _text(text_page)
        codes = np.frombuffer(self._text.encode("utf-32-le", "surrogatepass"), np.uint32)
        self._at: list[int] = np.flatnonzero(~np.isin(codes, SPACES)).tolist()
        self._turns = self._quarter_turns()
        corners = np.zeros((len(self._at), 4), np.float32)
        page = ctypes.cast(self._page, ctypes.c_void_p).value
        rows = range(corners.ctypes.data, corners.ctypes.data + corners.nbytes, 16)
        list(map(_get_box, repeat(page), self._at, rows))
        left, top, right, bottom = np.nan_to_num(corners.T)
        self._boxes = np.array(self.upright(left, bottom, right, top))
        self._set_heights()

    def upright(self, left: Any, bottom: Any, right: Any, top: Any) -> Box:
        for _ in range(self._turns):
            left, bottom, right, top = bottom, -right, top, -left
        return Box(left, bottom, right, top)

    def lines(self) -> list[Line]:
        if not self._at:
            return []
        left, bottom, right, top = self._boxes
        # Of each glyph and the next, as the methods of Box have it.
        height = _pairs(np.minimum, top - bottom)
        is_level = _pairs(np.minimum, top) - _pairs(np.maximum, bottom) >= 0.4 * height
        gap = _pairs(np.maximum, left) - _pairs(np.minimum, right)
        is_shifted = (np.abs(np.diff(top - bottom)) > 0.1 * height) & (gap < 0.15 * height)
        is_apart = gap > _pairs(np.maximum, top - bottom)
        ends_line = ~is_level
        # PDFium misses a space that is drawn as the spacing of two letters.
        self._unspaced = np.flatnonzero((gap > 0.18 * height) & (np.diff(self._at) == 1)).tolist()

        starts = np.append(0, np.flatnonzero(ends_line | is_apart) + 1)
        lows = np.minimum.reduceat(self._boxes[:2], starts, axis=1)
        highs = np.maximum.reduceat(self._boxes[2:], starts, axis=1)
        boxes = map(Box._make, np.vstack([lows, highs]).T.tolist())
        shifts = np.logical_or.reduceat(np.append(is_shifted & ~ends_line, False), starts)
        spans = pairwise([*starts.tolist(), len(self._at)])
        lines, pieces, first = [], [], 0
        for (start, end), box, has_shift in zip(spans, boxes, shifts, strict=True):
            pieces.append(Piece(self._spelling(start, end, has_shift), box))
            if end == len(self._at) or ends_line[end - 1]:
                lines.append(self._line(pieces, first, end))
                pieces, first = [], end
        return lines

    def _quarter_turns(self) -> int:
        """By how many most of the text is turned."""
        matrices = map(self._matrix, self._at[:: len(self._at) // 20 + 1])
        return max(range(4), key=list(map(_turns, matrices)).count)

    def _set_heights(self) -> None:
        """By the baseline and the size of type, since fonts differ in the boxes that they give."""
        heights = self._boxes[1::2]
        starts = np.flatnonzero(np.diff(heights, prepend=np.nan).any(axis=0)).tolist()
        x, y = ctypes.c_double(), ctypes.c_double()
        baseline, was_turned = 0.0, False
        for start, end in pairwise([*starts, len(self._at)]):
            at = self._at[start]
            matrix = self._matrix(at)
            is_turned = _turns(matrix) != self._turns
            runs_on = start and "\n" not in self._text[self._at[start - 1] : at]
            if not (is_turned and was_turned and runs_on):  # a label on its side is one line
                pdfium.FPDFText_GetCharOrigin(self._page, at, x, y)
                baseline = self.upright(x.value, y.value, x.value, y.value).bottom
            size = abs(pdfium.FPDFText_GetFontSize(self._page, at)) * math.hypot(matrix.c, matrix.d)
            size = size if size > 1 else 10  # a bitmap font may keep its scale to itself
            heights[0, start:end] = baseline - DESCENT * size
            heights[1, start:end] = baseline + (1 - DESCENT) * size
            was_turned = is_turned

    def _matrix(self, at: int) -> Any:
        matrix = pdfium.FS_MATRIX()
        pdfium.FPDFText_GetMatrix(self._page, at, matrix)
        return matrix

    def _is_bold(self, at: int) -> bool:
        font = ctypes.create_string_buffer(200)
        pdfium.FPDFText_GetFontInfo(self._page, at, font, len(font), None)
        return bool(BOLD.search(font.value.rpartition(b"+")[2]))

    def _typical(self, start: int, end: int) -> int:
        """The glyph of median height."""
        heights = self._boxes[3, start:end] - self._boxes[1, start:end]
        return start + int(heights.argsort()[len(heights) // 2])

    def _line(self, pieces: list[Piece], start: int, end: int) -> Line:
        typical = self._typical(start, end)
        is_bold = all(self._is_bold(self._at[glyph]) for glyph in (typical, start, end - 1))
        _, bottom, _, top = self._boxes[:, typical].tolist()
        left = min(piece.box.left for piece in pieces)
        right = max(piece.box.right for piece in pieces)
        return Line(
            pieces,
            Box(left, bottom, right, top),
            Style(round(2 * (top - bottom) + 0.01) / 2, is_bold),
        )

    def _spelling(self, start: int, end: int, has_shift: bool) -> str:
        gaps = self._unspaced[
            bisect_left(self._unspaced, start) : bisect_left(self._unspaced, end - 1)
        ]
        is_spaced_out = 3 * len(gaps) > end - start
        cuts = [] if is_spaced_out else [self._at[glyph] + 1 for glyph in gaps]
        words = pairwise([self._at[start], *cuts, self._at[end - 1] + 1])
        text = " ".join([self._text[first:last] for first, last in words])
        if has_shift or NEEDS_A_CLOSER_LOOK.search(text):
            text = self._glyph_by_glyph(start, end)
        text = TEX_LIGATURE.sub(lambda code: TEX_LIGATURES[code[0]], text)
        text = markdown.one_line(CONTROL.sub(UNKNOWN, text)) or UNKNOWN
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def _glyph_by_glyph(self, start: int, end: int) -> str:
        boxes = list(map(Box._make, self._boxes[:, start:end].T.tolist()))
        base = boxes[self._typical(start, end) - start]
        glyphs: list[Piece] = []
        previous = self._at[start] - 1
        for box, group in groupby(range(start, end), lambda glyph: boxes[glyph - start]):
            places = [self._at[glyph] for glyph in group]
            text = self._text[places[0] : places[-1] + 1]
            # PDFium turns right-to-left text around, and with it the letters of one ligature.
            glyph = Piece(text[::-1] if RIGHT_TO_LEFT.match(text) else text, box)
            if glyphs and (letter := _accented(glyphs[-1], glyph) or _accented(glyph, glyphs[-1])):
                glyphs[-1] = letter
            elif places[0] == previous + 1 or _is_attached(glyphs[-1].box, box):
                glyphs.append(glyph)
            else:
                glyphs += [Piece(" ", base), glyph]
            previous = places[-1]
        return markdown.with_scripts(_with_marks(glyphs))


def _text(text_page: Any) -> str:
    """With one character for each of PDFium's, so that they share their numbers."""
    text: str = text_page.get_text_range()
    count = text_page.count_chars()
    if len(text) != count:
        codes = map(pdfium.FPDFText_GetUnicode, repeat(text_page.raw), range(count))
        text = "".join([chr(code) if code < 0x110000 else UNKNOWN for code in codes])

    def hyphen_or_unknown(match: re.Match[str]) -> str:
        return BREAK if pdfium.FPDFText_IsHyphen(text_page, match.start()) else UNKNOWN

    return re.sub(f"[\2{BREAK}]", hyphen_or_unknown, text)


def _turns(matrix: Any) -> int:
    return round(math.atan2(matrix.b, matrix.a) / math.tau * 4) % 4


def _pairs(combine: np.ufunc, values: Array) -> Any:
    return combine(values[:-1], values[1:])


def _marks(box: Box, base: Box) -> str:
    """Those for a glyph that is smaller than another, and above or below it."""
    if 0 < box.height < 0.9 * base.height:
        if box.baseline > base.baseline + 0.15 * base.height:
            return markdown.RAISE + markdown.END_RAISE
        if box.baseline < base.baseline - 0.05 * base.height:
            return markdown.LOWER + markdown.END_LOWER
    return ""


def _is_attached(before: Box, after: Box) -> bool:
    """PDFium puts a space or a line break on either side of some superscripts."""
    is_touching = abs(after.left - before.right) < 0.1 * after.height
    return is_touching and bool(_marks(before, after) or _marks(after, before))


def _with_marks(glyphs: list[Piece]) -> str:
    text = ""
    for is_space, group in groupby(glyphs, lambda glyph: glyph.text == " "):
        word = list(group)
        letters = [glyph.box for glyph in word if glyph.text.isalnum()]
        base = max(letters, key=lambda box: box.height, default=word[0].box)
        for glyph in word:
            marks = "" if is_space else _marks(glyph.box, base)
            text += marks[:1] + glyph.text + marks[1:]
    return text


def _accented(accent: Piece, letter: Piece) -> Piece | None:
    if accent.text not in LOOSE_ACCENTS or letter.text in LOOSE_ACCENTS:
        return None
    middle = (accent.box.left + accent.box.right) / 2
    if not (letter.text.isalpha() and letter.box.left < middle < letter.box.right):
        return None
    text = letter.text.replace("ı", "i") + COMBINING[LOOSE_ACCENTS.index(accent.text)]
    return Piece(unicodedata.normalize("NFC", text), letter.box)
