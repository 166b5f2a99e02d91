"""A PDF page's lines and their places, in the order in which the file draws them."""

import ctypes
import math
import re
import unicodedata
from itertools import groupby, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import pypdfium2.raw as pdfium

from hybrid_retriever.documents import Array
from hybrid_retriever.readers.converters import markdown
from hybrid_retriever.readers.converters.pdf_shapes import DESCENT, Box, Line, Piece, Style

UNKNOWN = "\ufffd"  # a glyph for which the font names no character
BREAK = "\ufffe"  # PDFium's mark for a hyphen at the end of a line
SPACES = " \t\r\n\xa0"
CONTROL = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f]")
BOLD = re.compile(rb"bold|black|heavy|demi|medi|bx|cmb\d", re.IGNORECASE)
# TeX draws an accent and its letter one over the other.
LOOSE_ACCENTS = "¨´`ˆ˜¯˘˙˚˝ˇ¸"
COMBINING = "\u0308\u0301\u0300\u0302\u0303\u0304\u0306\u0307\u030a\u030b\u030c\u0327"
# Its bitmap fonts name no characters, but their codes are ASCII except for these.
TEX_LIGATURES = {"\x1b": "ff", "\x1c": "fi", "\x1d": "fl", "\x1e": "ffi", "\x1f": "ffl"}
TEX_LIGATURE = re.compile("[\x1b-\x1f](?:(?=[a-z])|(?<=[a-z].))")
RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff]")

# These take and give plain addresses, which is several times quicker.
_get_object = ctypes.cast(
    pdfium.FPDFText_GetTextObject, ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
)
_get_box = ctypes.cast(
    pdfium.FPDFText_GetLooseCharBox,
    ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p),
)


class Joints(NamedTuple):
    """Masks over a page's glyphs, which tell what follows each."""

    ends_line: Array
    ends_piece: Array
    ends_word: Array
    lacks_space: Array
    is_odd: Array  # its word must be put together glyph by glyph


class PageText:
    """Glyphs are numbered without the spaces between them; `_at` finds each in the text."""

    def __init__(self, text_page: Any) -> None:
        self._page = text_page.raw
        self._address = ctypes.cast(self._page, ctypes.c_void_p).value
        self._text = _text(text_page)
        codes = np.frombuffer(self._text.encode("utf-32-le", "surrogatepass"), np.uint32)
        is_glyph = ~_among(SPACES, codes)
        self._codes = codes[is_glyph]
        self._at: list[int] = np.flatnonzero(is_glyph).tolist()
        self._turns = self._quarter_turns()
        corners = np.zeros((len(self._at), 4), np.float32)
        rows = range(corners.ctypes.data, corners.ctypes.data + corners.nbytes, 16)
        list(map(_get_box, repeat(self._address), self._at, rows))
        left, top, right, bottom = corners.T
        self._boxes = np.array(self.upright(left, bottom, right, top))
        self._set_heights()

    def upright(self, left: Any, bottom: Any, right: Any, top: Any) -> Box:
        for _ in range(self._turns):
            left, bottom, right, top = bottom, -right, top, -left
        return Box(left, bottom, right, top)

    def lines(self) -> list[Line]:
        if not self._at:
            return []
        joints = self._joints()
        starts = np.append(0, np.flatnonzero(joints.ends_line | joints.ends_piece) + 1)
        lows = np.minimum.reduceat(self._boxes[:2], starts, axis=1)
        highs = np.maximum.reduceat(self._boxes[2:], starts, axis=1)
        boxes = map(Box._make, np.vstack([lows, highs]).T.tolist())
        are_odd = np.logical_or.reduceat(joints.is_odd | joints.lacks_space, starts)
        spans = pairwise([*starts.tolist(), len(self._at)])
        lines, pieces, first = [], [], 0
        for (start, end), box, is_odd in zip(spans, boxes, are_odd, strict=True):
            text = self._word_by_word(start, end, joints) if is_odd else self._written(start, end)
            pieces.append(Piece(_clean(text), box))
            if end == len(self._at) or joints.ends_line[end - 1]:
                lines.append(self._line(pieces, first, end))
                pieces, first = [], end
        return lines

    def _joints(self) -> Joints:
        left, bottom, right, top = self._boxes
        size, larger = _pairs(np.minimum, top - bottom), _pairs(np.maximum, top - bottom)
        is_level = _pairs(np.minimum, top) - _pairs(np.maximum, bottom) >= 0.4 * size
        gap = _pairs(np.maximum, left) - _pairs(np.minimum, right)
        has_space = np.diff(self._at) > 1
        # PDFium puts spaces around some superscripts and accents, and misses others.
        shift = np.abs(np.diff(bottom + DESCENT * (top - bottom)))
        is_script = (size < 0.9 * larger) & (shift > 0.05 * larger) & (gap < 0.1 * larger)
        is_accent = _among(LOOSE_ACCENTS, self._codes)
        is_attached = is_level & (is_script | (_pairs(np.logical_or, is_accent) & (gap < 0)))
        is_right_to_left = (self._codes >= 0x590) & (self._codes < 0x900)
        lacks_space = is_level & ~has_space & (gap > 0.18 * larger)
        return Joints(
            ends_line=~is_level,
            ends_piece=gap > larger,
            ends_word=has_space & ~is_attached,
            lacks_space=np.append(lacks_space, False),
            is_odd=np.append(is_attached, False) | is_right_to_left,
        )

    def _quarter_turns(self) -> int:
        """By how many most of the text is turned."""
        matrices = map(self._matrix, self._at[:: len(self._at) // 20 + 1])
        return max(range(4), key=list(map(_turns, matrices)).count)

    def _set_heights(self) -> None:
        """By the baseline and the size of type, since fonts differ in the boxes that they give."""
        heights = self._boxes[1::2]
        changes = np.flatnonzero(np.diff(heights, prepend=np.nan).any(axis=0)).tolist()
        # Both are the same for all that one operator draws.
        drawn = groupby(changes, lambda glyph: _get_object(self._address, self._at[glyph]))
        starts = [next(glyphs) for _, glyphs in drawn]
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

    def _written(self, start: int, end: int) -> str:
        return self._text[self._at[start] : self._at[end - 1] + 1]

    def _word_by_word(self, start: int, end: int, joints: Joints) -> str:
        ends, lacking = joints.ends_word[start : end - 1], joints.lacks_space[start : end - 1]
        is_spaced_out = 3 * lacking.sum() > end - start
        cuts = start + 1 + np.flatnonzero(ends if is_spaced_out else ends | lacking)
        odd = joints.is_odd[start:end].tolist()
        words = []
        for first, last in pairwise([start, *cuts.tolist(), end]):
            is_odd = any(odd[first - start : last - start])
            words.append(
                self._glyph_by_glyph(first, last) if is_odd else self._written(first, last)
            )
        return " ".join(words)

    def _glyph_by_glyph(self, start: int, end: int) -> str:
        boxes = self._boxes[:, start:end].T.tolist()
        glyphs: list[Piece] = []
        for box, group in groupby(range(start, end), lambda glyph: boxes[glyph - start]):
            text = "".join([self._text[self._at[glyph]] for glyph in group])
            # PDFium turns right-to-left text around, and with it the letters of one ligature.
            glyph = Piece(text[::-1] if RIGHT_TO_LEFT.match(text) else text, Box(*box))
            if glyphs and (letter := _accented(glyphs[-1], glyph) or _accented(glyph, glyphs[-1])):
                glyphs[-1] = letter
            else:
                glyphs.append(glyph)
        base = max(glyphs, key=lambda glyph: (glyph.text.isalnum(), glyph.box.height)).box
        return markdown.with_scripts("".join([_marked(glyph, base) for glyph in glyphs]))


def _clean(text: str) -> str:
    if not text.isprintable():
        text = CONTROL.sub(UNKNOWN, TEX_LIGATURE.sub(lambda code: TEX_LIGATURES[code[0]], text))
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return markdown.one_line(text) or UNKNOWN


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


def _among(characters: str, codes: Array) -> Any:
    return np.equal.outer(list(map(ord, characters)), codes).any(axis=0)


def _pairs(combine: np.ufunc, values: Array) -> Any:
    return combine(values[:-1], values[1:])


def _marked(glyph: Piece, base: Box) -> str:
    """A glyph that is smaller than its word may be a superscript or a subscript."""
    if glyph.box.height < 0.9 * base.height:
        if glyph.box.baseline > base.baseline + 0.15 * base.height:
            return markdown.RAISED.format(glyph.text)
        if glyph.box.baseline < base.baseline - 0.05 * base.height:
            return markdown.LOWERED.format(glyph.text)
    return glyph.text


def _accented(accent: Piece, letter: Piece) -> Piece | None:
    if accent.text not in LOOSE_ACCENTS or letter.text in LOOSE_ACCENTS:
        return None
    middle = (accent.box.left + accent.box.right) / 2
    if not (letter.text.isalpha() and letter.box.left < middle < letter.box.right):
        return None
    text = letter.text.replace("ı", "i") + COMBINING[LOOSE_ACCENTS.index(accent.text)]
    return Piece(unicodedata.normalize("NFC", text), letter.box)
