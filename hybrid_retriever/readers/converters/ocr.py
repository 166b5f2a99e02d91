"""Reads the picture of a page with RapidOCR, and gives its text to the PDF reader's layout code."""

import functools
import math
import os
import re
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.parallel import cores
from hybrid_retriever.readers.converters.pdf_lines import (
    SOFT_HYPHEN,
    UNKNOWN,
    Box,
    Line,
    Style,
    TextRun,
)
from hybrid_retriever.readers.converters.pdf_phrases import Phrase, rows_of
from hybrid_retriever.readers.converters.pdf_rules import PageRules
from hybrid_retriever.readers.converters.pdf_tables import with_tables
from hybrid_retriever.readers.files import Scan

SIDE_PIXELS = 2000  # a picture is read at this size or less, about 170 dpi for A4
SURE = 0.8  # the mean score of text that is upright, and in a script that the model knows
FONT_SIZE = 10  # the unit of a scan's boxes is a tenth of its usual line's font size
# Without its path, RapidOCR would download a model that is missing from its wheel.
MODELS = {"Det": "PP-OCRv6_det_small.onnx", "Rec": "PP-OCRv6_rec_small.onnx"}
OPTIONS = {
    "Global.use_cls": False,  # it turns short lines over by mistake; whole pages are turned instead
    "Global.text_score": 0,
    "Global.log_level": "critical",
    "Det.limit_type": "max",
    "Det.limit_side_len": 1280,  # finds the same lines as the full size, in half the memory
    "Rec.rec_batch_num": 1,  # no time goes on padding
}
PROSE_CHARACTERS, COLUMN_LINES = 25, 5  # a column of prose has so many lines of that length


def is_installed() -> bool:
    return find_spec("rapidocr") is not None


@functools.cache
def _engine() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, as the runtime loads
    import onnxruntime
    import rapidocr

    onnxruntime.disable_telemetry_events()  # Windows ignores the variable
    folder = Path(rapidocr.__file__).parent / "models"
    paths = {f"{task}.model_path": str(folder / name) for task, name in MODELS.items()}
    threads = {"EngineConfig.onnxruntime.intra_op_num_threads": cores()}
    return rapidocr.RapidOCR(params=paths | threads | OPTIONS)


def recognise(image: Array) -> Scan:
    """The text and the rules of a grey picture, which may be turned or skewed."""
    import cv2

    if not (found := _upright(image)):
        return Scan([], [])
    image, result = found
    corners = result.boxes  # of each line, clockwise from its top left
    dx, dy = (corners[:, 1] - corners[:, 0]).T
    turn = cv2.getRotationMatrix2D((0, 0), math.degrees(math.atan2(dy.sum(), dx.sum())), 1)
    corners = cv2.transform(corners, turn)
    height = float(np.median(corners[:, 3, 1] - corners[:, 0, 1]))
    scale = 1.25 * FONT_SIZE / height  # a line's box has margins

    def box(left: float, top: float, right: float, bottom: float) -> list[float]:
        return [float(each * scale) for each in (left, -bottom, right, -top)]

    lows, highs = corners.min(axis=1), corners.max(axis=1)
    texts = [
        (text if score > 0.5 else UNKNOWN, box(*low, *high))
        for text, score, low, high in zip(result.txts, _scores(result), lows, highs, strict=True)
        if score > 0.5 or high[0] - low[0] > 4 * height  # a short one is a speck
    ]
    ink = cv2.adaptiveThreshold(
        image, 255, cv2.ADAPTIVE_THRESH_MEAN_C, cv2.THRESH_BINARY_INV, 15, 20
    )
    ink = cv2.warpAffine(ink, turn, image.shape[::-1])
    rules = []
    for shape in (1, round(2 * height)), (round(1.2 * height), 1):  # longer than a letter's strokes
        strokes = cv2.morphologyEx(ink, cv2.MORPH_OPEN, np.ones(shape, np.uint8))
        areas = cv2.connectedComponentsWithStats(strokes)[2][1:]
        rules += [box(x, y, x + width, y + tall) for x, y, width, tall, _ in areas]
    return Scan(texts, rules)


def _upright(image: Array) -> tuple[Array, Any] | None:
    """The picture, turned until its text can be read, and that text."""
    turns = [0] if image.min() < image.max() else []
    for turn in turns:
        turned = np.ascontiguousarray(np.rot90(image, turn))
        result = _engine()(turned)
        if not getattr(result, "txts", None):
            break
        widths, heights = np.ptp(result.boxes, axis=1).T
        is_level = widths.sum() > heights.sum()
        if is_level and np.average(_scores(result), weights=widths) > SURE:
            return turned, result
        if turn == 0:
            turns += [2] if is_level else [1, 3]
    return None


def _scores(result: Any) -> Any:
    """The model is sure of a line in a script that it lacks, but gives too few letters for it."""
    widths, heights = np.ptp(result.boxes, axis=1).T
    letters = np.array([len(text.replace(" ", "")) for text in result.txts])
    return result.scores * np.minimum(1, letters * heights / widths)


def lines_of(scan: Scan) -> list[Line]:
    lines = []
    for rows in map(rows_of, _columns(list(_phrases(scan)))):
        for row in rows:
            main = max(row, key=lambda phrase: len(phrase.text))
            box = main.box._replace(left=row[0].left, right=row[-1].right)
            lines.append(Line([phrase.words[0] for phrase in row], box, main.line.style))
    return with_tables(lines, _words, lambda: PageRules.from_shapes(map(Box._make, scan.rules)))


def _phrases(scan: Scan) -> Iterator[Phrase]:
    """A box's height depends on its letters, so only a large difference is another font size."""
    for text, (left, bottom, right, top) in scan.texts:
        size = (top - bottom) / 1.25
        size = round(size) if size > 1.35 * FONT_SIZE else FONT_SIZE
        middle, margin = (bottom + top) / 2, min(size / 8, (right - left) / 4)
        box = Box(left + margin, middle - size / 2, right - margin, middle + size / 2)
        run = TextRun(re.sub(r"(?<=[a-z])-$", SOFT_HYPHEN, " ".join(text.split())), box)
        yield Phrase([run], Line([run], box, Style(size)))


def _columns(phrases: list[Phrase]) -> list[list[Phrase]]:
    """In the order of reading: columns of prose one by one, between the lines that span them."""
    long = [each for each in phrases if len(each.text) > PROSE_CHARACTERS]

    def balance(x: float) -> tuple[int, int]:
        left, right = sum(each.right < x for each in long), sum(each.left > x for each in long)
        return min(left, right), left + right

    gutter = max((each.left - FONT_SIZE / 2 for each in long), key=balance, default=0)
    if balance(gutter)[0] < COLUMN_LINES:
        return [phrases]

    def spans(row: list[Phrase]) -> bool:
        return any(each.left + FONT_SIZE < gutter < each.right - FONT_SIZE for each in row)

    parts: list[list[Phrase]] = []
    for is_spanning, rows in groupby(rows_of(phrases), spans):
        band = list(chain(*rows))
        left = [each for each in band if each.box.middle < gutter]
        right = [each for each in band if each.box.middle >= gutter]
        parts += [band] if is_spanning else _columns(left) + _columns(right)
    return parts


def _words(run: TextRun) -> list[TextRun]:
    """Placed as if all letters had one width."""
    step = run.box.width / len(run.text)
    words = []
    for word in re.finditer(r"\S+", run.text):
        left, right = (run.box.left + step * at for at in word.span())
        words.append(TextRun(word[0], run.box._replace(left=left, right=right)))
    return words
