"""The lines that a PDF's page draws between cells, and the grids that they form."""

import ctypes
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from ctypes import c_int, c_void_p
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import pypdfium2
import pypdfium2.raw as pdfium

from hybrid_retriever.readers.converters.grid import Cell, Grid
from hybrid_retriever.readers.converters.pdf_lines import Box, by_address

THICKNESS = 4  # points: a thinner shape is a rule, and rules that are closer are one
MOST_RULES = 500  # in one direction; a page with more is a drawing

_get_object = by_address(pdfium.FPDFPage_GetObject, c_void_p, c_int)
_get_form_object = by_address(pdfium.FPDFFormObj_GetObject, c_void_p, ctypes.c_ulong)
_get_type = by_address(pdfium.FPDFPageObj_GetType, c_int)
_get_bounds = by_address(pdfium.FPDFPageObj_GetBounds, c_int, *[c_void_p] * 4)
_get_draw_mode = by_address(pdfium.FPDFPath_GetDrawMode, c_int, c_void_p, c_void_p)
_count_segments = by_address(pdfium.FPDFPath_CountSegments, c_int)


class Rule(NamedTuple):
    """A horizontal rule is at a y, and runs from one x to another. A vertical one is at an x."""

    at: float
    start: float
    end: float


class PageRules(NamedTuple):
    horizontal: list[Rule]
    vertical: list[Rule]

    @classmethod
    def from_shapes(cls, shapes: Iterable[Box]) -> "PageRules":
        horizontal, vertical = [], []
        for left, bottom, right, top in shapes:
            if top - bottom < min(THICKNESS, right - left):
                horizontal.append(Rule((bottom + top) / 2, left, right))
            elif right - left < THICKNESS:
                vertical.append(Rule((left + right) / 2, bottom, top))
        return cls(_join(horizontal), _join(vertical))

    def crossing(self, box: Box) -> list[float]:
        """Where there are vertical rules at the height of a box, from left to right."""
        y = (box.bottom + box.top) / 2
        return [x for x, start, end in self.vertical if start < y < end]

    def under(self, x: float, top: float, bottom: float) -> list[Rule]:
        """The horizontal rules that cross a vertical stretch, from the top down."""
        found = (each for each in self.horizontal if bottom < each.at < top)
        return sorted((each for each in found if each.start < x < each.end), reverse=True)


class RuledGrid:
    """The cells that a set of connected rules encloses. The outer border may be missing."""

    def __init__(self, rules: PageRules) -> None:
        xs, ys = _edges(rules.vertical, rules.horizontal), _edges(rules.horizontal, rules.vertical)
        self._xs, self._ys = xs, ys
        self.cells: Grid = []
        above: list[Cell] = []
        for top, bottom in pairwise(reversed(ys)):
            borders = {xs[bisect(xs, x) - 1] for x in rules.crossing(Box(0, bottom, 0, top))}
            ceilings = [each for each in rules.horizontal if abs(each.at - top) <= THICKNESS]
            row: list[Cell] = []
            for left, right in pairwise(xs):
                is_covered = any(each.start < (left + right) / 2 < each.end for each in ceilings)
                if row and left not in borders:
                    row.append(row[-1])
                else:
                    row.append(above[len(row)] if above and not is_covered else Cell())
            self.cells.append(above := row)

    def cell_at(self, box: Box) -> Cell | None:
        column, row = bisect(self._xs, box.middle), bisect(self._ys, box.bottom + box.height / 2)
        is_inside = 0 < column < len(self._xs) and 0 < row < len(self._ys)
        return self.cells[-row][column - 1] if is_inside else None


def ruled_grids(rules: PageRules) -> Iterator[RuledGrid]:
    if not all(rules):
        return
    y, left, right = np.array(rules.horizontal).T[:, :, None]
    x, bottom, top = np.array(rules.vertical).T[:, None, :]
    touches = (
        np.maximum(np.maximum(left - x, x - right), np.maximum(bottom - y, y - top)) < THICKNESS
    )
    while touches.any():
        rows = np.arange(len(touches)) == touches.any(axis=1).argmax()
        while (grown := touches[:, touches[rows].any(axis=0)].any(axis=1)).sum() > rows.sum():
            rows = grown
        horizontal = [rules.horizontal[at] for at in np.flatnonzero(rows)]
        vertical = [rules.vertical[at] for at in np.flatnonzero(touches[rows].any(axis=0))]
        touches[rows] = False
        if len(horizontal) > 1:
            yield RuledGrid(PageRules(horizontal, vertical))


def page_rules(page: Any, upright: Callable[..., Box]) -> PageRules:
    count, address = pdfium.FPDFPage_CountObjects(page), ctypes.cast(page.raw, c_void_p).value
    shapes = _shapes(map(_get_object, repeat(address), range(count)))
    return PageRules.from_shapes(upright(*shape) for shape in shapes)


def _shapes(objects: Iterable[int]) -> Iterator[Sequence[float]]:
    """The corners of each stroke and each filled shape."""
    corners, mode = (ctypes.c_float * 4)(), (c_int * 2)()
    to_corners = range(ctypes.addressof(corners), ctypes.addressof(corners) + 16, 4)
    for address in objects:
        kind = _get_type(address)
        if kind == pdfium.FPDF_PAGEOBJ_FORM:
            form = ctypes.cast(address, pdfium.FPDF_PAGEOBJECT)
            inner = range(pdfium.FPDFFormObj_CountObjects(form))
            matrix = _matrix(form)
            shapes = _shapes(map(_get_form_object, repeat(address), inner))
            yield from (matrix.on_rect(*shape) for shape in shapes)
        elif kind == pdfium.FPDF_PAGEOBJ_PATH:
            _get_draw_mode(address, mode, ctypes.addressof(mode) + 4)  # its fill, and its stroke
            if mode[1] or _count_segments(address) > 5:
                yield from _parts(ctypes.cast(address, pdfium.FPDF_PAGEOBJECT), bool(mode[1]))
            else:  # one rectangle
                _get_bounds(address, *to_corners)
                yield corners[:]


def _parts(path: Any, is_stroked: bool) -> Iterator[Box]:
    matrix, x, y = _matrix(path), ctypes.c_float(), ctypes.c_float()
    outlines: list[list[tuple[float, float]]] = []
    for at in range(pdfium.FPDFPath_CountSegments(path)):
        segment = pdfium.FPDFPath_GetPathSegment(path, at)
        kind = pdfium.FPDFPathSegment_GetType(segment)
        if kind == pdfium.FPDF_SEGMENT_BEZIERTO:
            return
        if kind == pdfium.FPDF_SEGMENT_MOVETO or not outlines:
            outlines.append([])
        pdfium.FPDFPathSegment_GetPoint(segment, x, y)
        outlines[-1].append(matrix.on_point(x.value, y.value))
    for outline in outlines:
        for points in pairwise(outline) if is_stroked else [outline]:
            yield Box.around((x, y, x, y) for x, y in points)


def _matrix(page_object: Any) -> Any:
    matrix = pdfium.FS_MATRIX()
    pdfium.FPDFPageObj_GetMatrix(page_object, matrix)
    return pypdfium2.PdfMatrix.from_raw(matrix)


def _join(pieces: list[Rule]) -> list[Rule]:
    """Programs draw a rule cell by cell, and a double rule as two."""
    levels = _distinct(each.at for each in pieces)
    rules: list[Rule] = []
    for at, start, end in sorted((levels[bisect(levels, at) - 1], *ends) for at, *ends in pieces):
        if rules and at == rules[-1].at and start < rules[-1].end + THICKNESS / 3:
            rules[-1] = Rule(at, rules[-1].start, max(end, rules[-1].end))
        else:
            rules.append(Rule(at, start, end))
    rules = [each for each in rules if each.end - each.start > 1.5 * THICKNESS]
    return rules if len(rules) < MOST_RULES else []


def _edges(rules: list[Rule], across: list[Rule]) -> list[float]:
    ends = min(each.start for each in across), max(each.end for each in across)
    return _distinct([*ends, *(each.at for each in rules)])


def _distinct(positions: Iterable[float]) -> list[float]:
    kept: list[float] = []
    for position in sorted(positions):
        if not kept or position - kept[-1] > THICKNESS:
            kept.append(position)
    return kept
