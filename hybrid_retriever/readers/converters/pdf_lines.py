"""A PDF page's lines of text and their boxes, in the order in which the file draws them."""

import ctypes
import math
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from ctypes import c_int, c_void_p
from dataclasses import dataclass
from itertools import groupby, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import pypdfium2.raw as pdfium

from hybrid_retriever.documents import Array
from hybrid_retriever.readers.converters import markdown
from hybrid_retriever.readers.converters.grid import FlatTable

DESCENT = 0.2  # the share of the font size that is below the baseline
UNKNOWN = "\ufffd"  # a glyph for which the font names no character
SOFT_HYPHEN = "\ufffe"  # PDFium's mark for a hyphen at the end of a line
SPACES = " \t\r\n"
CONTROL = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f]")
BOLD = re.compile(rb"bold|black|heavy|demi|medi|bx|cmb\d", re.IGNORECASE)
# TeX draws an accent and its letter one over the other.
LOOSE_ACCENTS = "¨´`ˆ˜¯˘˙˚˝ˇ¸"
COMBINING = "\u0308\u0301\u0300\u0302\u0303\u0304\u0306\u0307\u030a\u030b\u030c\u0327"
# TeX's bitmap fonts name no characters, but their codes are ASCII except for these.
TEX_LIGATURES = {"\x1b": "ff", "\x1c": "fi", "\x1d": "fl", "\x1e": "ffi", "\x1f": "ffl"}
TEX_LIGATURE = re.compile("[\x1b-\x1f](?:(?=[a-z])|(?<=[a-z].))")
RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff]")
LAM_ALEF = re.compile("\u0644[\u0622\u0623\u0625\u0627]")  # a ligature, in its right order


def by_address(function: Any, result: Any, *arguments: Any) -> Any:
    """A short PDFium call, several times quicker: it takes plain addresses, and keeps the GIL."""
    return ctypes.cast(function, ctypes.PYFUNCTYPE(result, c_void_p, *arguments))


_get_object = by_address(pdfium.FPDFText_GetTextObject, c_void_p, c_int)
# This runs for every glyph, and is quicker still with no argument types for ctypes to check.
_get_box: Any = ctypes.cast(pdfium.FPDFText_GetLooseCharBox, ctypes.PYFUNCTYPE(c_int))


class Box(NamedTuple):
    """In points, turned so that the page's text is upright."""

    left: float
    bottom: float
    right: float
    top: float

    @classmethod
    def around(cls, boxes: Iterable[Sequence[float]]) -> "Box":
        left, bottom, right, top = zip(*boxes, strict=True)
        return cls(min(left), min(bottom), max(right), max(top))

    @property
    def height(self) -> float:
        return self.top - self.bottom

    @property
    def baseline(self) -> float:
        return self.bottom + DESCENT * self.height

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def middle(self) -> float:
        return (self.left + self.right) / 2

    def gap_to(self, other: "Box") -> float:
        """The horizontal gap. It is negative where the boxes overlap."""
        return max(other.left - self.right, self.left - other.right)

    def is_level_with(self, other: "Box") -> bool:
        shared = min(self.top, other.top) - max(self.bottom, other.bottom)
        return shared > 0.4 * min(self.height, other.height)


class Style(NamedTuple):
    """Styles sort by prominence."""

    size: float
    bold: bool = False


NO_STYLE = Style(0)  # of a form field or comment


class TextRun(NamedTuple):
    """Text with no wide gap in it: a whole line, or a cell."""

    text: str
    box: Box


@dataclass(eq=False)
class Line:
    runs: list[TextRun]
    box: Box
    style: Style
    table: FlatTable | None = None  # if the line stands for a whole table, in its first row's style

    def __post_init__(self) -> None:
        self.text = " ".join([run.text for run in self.runs])


class PageText:
    """Glyphs are numbered without the spaces between them; `_offsets` locates each in the text."""

    def __init__(self, text_page: Any) -> None:
        self._page = text_page.raw
        self._address = ctypes.cast(self._page, c_void_p).value
        self._text = _text(text_page)
        codes = np.frombuffer(self._text.encode("utf-32-le", "surrogatepass"), np.uint32)
        is_glyph = ~_is_any_of(SPACES, codes)
        self._codes = codes[is_glyph]
        offsets = np.flatnonzero(is_glyph)
        self._offsets: list[int] = offsets.tolist()
        self._turns = self._quarter_turns()
        self._boxes = np.array(self._glyph_boxes())
        self._set_heights()
        self._glyphs: dict[TextRun, tuple[int, int]] = {}  # the start and end of each run
        if self._offsets:
            self._find_breaks(has_space=np.diff(offsets) > 1)

    def upright(self, left: Any, bottom: Any, right: Any, top: Any) -> Box:
        for _ in range(self._turns):
            left, bottom, right, top = bottom, -right, top, -left
        return Box(left, bottom, right, top)

    def lines(self) -> list[Line]:
        if not self._offsets:
            return []
        lines, runs, first = [], [], 0
        spans, boxes = pairwise(self._run_edges), self._boxes_between(self._run_edges)
        for (start, end), box, is_plain in zip(spans, boxes, self._is_plain_run, strict=True):
            parts = [self._slice(start, end)] if is_plain else self._words(start, end)
            runs.append(TextRun(_clean(" ".join(parts)), box))
            self._glyphs[runs[-1]] = start, end
            if self._ends_line[end - 1]:
                lines.append(self._line(runs, first, end))
                runs, first = [], end
        return lines

    def words(self, run: TextRun) -> list[TextRun]:
        """The words of a run that `lines` gave. A form's value counts as one word."""
        if run not in self._glyphs or " " not in run.text:
            return [run]
        span = self._glyphs[run]
        boxes = self._boxes_between(self._word_edges_in(*span))
        return list(map(TextRun, map(_clean, self._words(*span)), boxes))

    def _boxes_between(self, edges: list[int]) -> Iterator[Box]:
        """The box around the glyphs from each edge to the next."""
        lows = np.minimum.reduceat(self._boxes[:2, : edges[-1]], edges[:-1], axis=1)
        highs = np.maximum.reduceat(self._boxes[2:, : edges[-1]], edges[:-1], axis=1)
        return map(Box, *lows.tolist(), *highs.tolist())

    def _glyph_boxes(self) -> Box:
        """With an array for each side."""
        corners = (ctypes.c_float * (4 * len(self._offsets)))()
        targets = map(ctypes.byref, repeat(corners), range(0, ctypes.sizeof(corners), 16))
        list(map(_get_box, repeat(ctypes.byref(self._page.contents)), self._offsets, targets))
        left, top, right, bottom = np.ctypeslib.as_array(corners).reshape(-1, 4).T
        return self.upright(left, bottom, right, top)

    def _find_breaks(self, has_space: Array) -> None:
        """Where lines, runs and words end. Each mask is about a glyph and the one after it."""
        left, bottom, right, top = self._boxes
        size, larger = _adjacent(np.minimum, top - bottom), _adjacent(np.maximum, top - bottom)
        is_level = _adjacent(np.minimum, top) - _adjacent(np.maximum, bottom) >= 0.4 * size
        gap = _adjacent(np.maximum, left) - _adjacent(np.minimum, right)
        ends_run = ~is_level | (gap > larger)
        self._ends_line, self._run_edges = np.append(~is_level, True), _edges(ends_run)

        # PDFium puts spaces around some superscripts and accents, and misses others.
        shift = np.abs(np.diff(bottom + DESCENT * (top - bottom)))
        is_script = (size < 0.9 * larger) & (shift > 0.05 * larger) & (gap < 0.1 * larger)
        is_accent = _is_any_of(LOOSE_ACCENTS, self._codes)
        is_attached = is_level & (is_script | (_adjacent(np.logical_or, is_accent) & (gap < 0)))
        is_right_to_left = (self._codes >= 0x590) & (self._codes < 0x900)
        is_complex = np.append(is_attached, False) | is_right_to_left
        self._complex_glyphs = set(np.flatnonzero(is_complex).tolist())

        lacks_space = np.append(~ends_run & ~has_space & (gap > 0.18 * larger), False)
        starts, lengths = self._run_edges[:-1], np.diff(self._run_edges)
        is_letter_spaced = 3 * np.add.reduceat(lacks_space, starts) > lengths
        lacks_space &= ~is_letter_spaced.repeat(lengths)
        self._word_edges = _edges(ends_run | (has_space & ~is_attached) | lacks_space[:-1])
        self._is_plain_run = ~np.logical_or.reduceat(is_complex | lacks_space, starts)

    def _quarter_turns(self) -> int:
        """The rotation of most of the page's text."""
        matrices = map(self._matrix, self._offsets[:: len(self._offsets) // 20 + 1])
        return max(range(4), key=list(map(_turns, matrices)).count)

    def _set_heights(self) -> None:
        """Sets each glyph's box by baseline and font size, as fonts give inconsistent boxes."""
        heights = self._boxes[1::2]
        changes = np.flatnonzero(np.diff(heights, prepend=np.nan).any(axis=0)).tolist()
        # Both are constant within a text object.
        drawn = groupby(changes, lambda glyph: _get_object(self._address, self._offsets[glyph]))
        starts = [next(glyphs) for _, glyphs in drawn]
        x, y = ctypes.c_double(), ctypes.c_double()
        baseline, was_turned = 0.0, False
        for start, end in pairwise([*starts, len(self._offsets)]):
            at = self._offsets[start]
            matrix = self._matrix(at)
            is_turned = _turns(matrix) != self._turns
            runs_on = start and "\n" not in self._text[self._offsets[start - 1] : at]
            if not (is_turned and was_turned and runs_on):  # a rotated label is one line
                pdfium.FPDFText_GetCharOrigin(self._page, at, x, y)
                baseline = self.upright(x.value, y.value, x.value, y.value).bottom
            size = abs(pdfium.FPDFText_GetFontSize(self._page, at)) * math.hypot(matrix.c, matrix.d)
            size = size if size > 1 else 10  # a bitmap font may not report its size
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

    def _line(self, runs: list[TextRun], start: int, end: int) -> Line:
        heights = self._boxes[3, start:end] - self._boxes[1, start:end]
        median = start + int(heights.argsort()[len(heights) // 2])
        is_bold = all(self._is_bold(self._offsets[glyph]) for glyph in (median, start, end - 1))
        _, bottom, _, top = self._boxes[:, median].tolist()
        left = min(run.box.left for run in runs)
        right = max(run.box.right for run in runs)
        style = Style(round(2 * (top - bottom) + 0.01) / 2, is_bold)
        return Line(runs, Box(left, bottom, right, top), style)

    def _slice(self, start: int, end: int) -> str:
        return self._text[self._offsets[start] : self._offsets[end - 1] + 1]

    def _word_edges_in(self, start: int, end: int) -> list[int]:
        edges = self._word_edges
        return edges[bisect_left(edges, start) : bisect_right(edges, end)]

    def _words(self, start: int, end: int) -> Iterator[str]:
        for first, last in pairwise(self._word_edges_in(start, end)):
            is_plain = self._complex_glyphs.isdisjoint(range(first, last))
            yield self._slice(first, last) if is_plain else self._join_glyphs(first, last)

    def _join_glyphs(self, start: int, end: int) -> str:
        """A word that has a superscript, a subscript, a loose accent or right-to-left text."""
        boxes = self._boxes[:, start:end].T.tolist()
        glyphs: list[TextRun] = []
        for box, group in groupby(range(start, end), lambda glyph: boxes[glyph - start]):
            text = "".join([self._text[self._offsets[glyph]] for glyph in group])
            # PDFium reverses right-to-left text, and with it the letters of one ligature.
            is_reversed = RIGHT_TO_LEFT.match(text) and not LAM_ALEF.fullmatch(text)
            glyph = TextRun(text[::-1] if is_reversed else text, Box(*box))
            if glyphs and (letter := _accented(glyphs[-1], glyph) or _accented(glyph, glyphs[-1])):
                glyphs[-1] = letter
            else:
                glyphs.append(glyph)
        base = max(glyphs, key=lambda glyph: (glyph.text.isalnum(), glyph.box.height)).box
        return markdown.with_scripts("".join([_mark_script(glyph, base) for glyph in glyphs]))


def insert_field(lines: list[Line], name: str, value: str, box: Box) -> None:
    """Puts a field's value beside its label, or else with its own name under the nearest line."""
    if beside := [line for line in lines if line.box.is_level_with(box)]:
        line = min(beside, key=lambda line: (line.box.left > box.right + 20, line.box.gap_to(box)))
        at = sum(run.box.left < box.left for run in line.runs)
        runs = [*line.runs[:at], TextRun(value, box), *line.runs[at:]]
        lines[lines.index(line)] = Line(runs, line.box, line.style)
        return
    above = [at for at, line in enumerate(lines) if line.box.top > box.top]
    nearest = min(
        above, key=lambda at: lines[at].box.top + max(0, lines[at].box.gap_to(box)), default=-1
    )
    named = TextRun(f"{name}: {value}" if name else value, box)
    lines.insert(nearest + 1, Line([named], box, NO_STYLE))


def _clean(text: str) -> str:
    if not text.isprintable():
        text = CONTROL.sub(UNKNOWN, TEX_LIGATURE.sub(lambda code: TEX_LIGATURES[code[0]], text))
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        text = text.translate(markdown.SYMBOLS)
    return markdown.one_line(text) or UNKNOWN


def _text(text_page: Any) -> str:
    """The page's text, with the same character indices as PDFium uses."""
    text: str = text_page.get_text_range()
    count = text_page.count_chars()
    if len(text) != count:
        codes = map(pdfium.FPDFText_GetUnicode, repeat(text_page.raw), range(count))
        text = "".join([chr(code) if code < 0x110000 else UNKNOWN for code in codes])

    def hyphen_or_unknown(match: re.Match[str]) -> str:
        return SOFT_HYPHEN if pdfium.FPDFText_IsHyphen(text_page, match.start()) else UNKNOWN

    return re.sub(f"[\2{SOFT_HYPHEN}]", hyphen_or_unknown, text).replace("\xa0", " ")


def _turns(matrix: Any) -> int:
    return round(math.atan2(matrix.b, matrix.a) / math.tau * 4) % 4


def _is_any_of(characters: str, codes: Array) -> Any:
    return np.equal.outer(list(map(ord, characters)), codes).any(axis=0)


def _edges(ends: Array) -> list[int]:
    """The glyphs that start a part, and then their count, from a mask of those that end one."""
    return [0, *(np.flatnonzero(ends) + 1).tolist(), len(ends) + 1]


def _adjacent(combine: np.ufunc, values: Array) -> Any:
    return combine(values[:-1], values[1:])


def _mark_script(glyph: TextRun, base: Box) -> str:
    """A glyph that is smaller than its word may be a superscript or a subscript."""
    if glyph.box.height < 0.9 * base.height:
        if glyph.box.baseline > base.baseline + 0.15 * base.height:
            return markdown.RAISED.format(glyph.text)
        if glyph.box.baseline < base.baseline - 0.05 * base.height:
            return markdown.LOWERED.format(glyph.text)
    return glyph.text


def _accented(accent: TextRun, letter: TextRun) -> TextRun | None:
    if accent.text not in LOOSE_ACCENTS or letter.text in LOOSE_ACCENTS:
        return None
    if not (letter.text.isalpha() and letter.box.left < accent.box.middle < letter.box.right):
        return None
    text = letter.text.replace("ı", "i") + COMBINING[LOOSE_ACCENTS.index(accent.text)]
    return TextRun(unicodedata.normalize("NFC", text), letter.box)
