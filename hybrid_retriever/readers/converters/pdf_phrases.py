"""Groups a page's words into phrases, which may be cells, and the phrases into rows."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TypeAlias

from hybrid_retriever.readers.converters import grid
from hybrid_retriever.readers.converters.pdf_lines import Box, Line, TextRun

FIGURE_GAP = 0.4  # in ems: two figures that are further apart are two cells; other words need 1
DECIMAL = re.compile(r"-?\d+[,.]\d")
DOTS = re.compile(r"\. ?\. ?\.|……")
LEADER = re.compile(r"(?:[._…] ?){3,}$|…$")
FOOTNOTE_MARK = re.compile(r"\w{1,2}(, ?\w)*|(\(\w{1,2}\),? ?)+")


class Phrase:
    """Words that stand close together on one line: a cell, or one line of a cell."""

    def __init__(self, words: list[TextRun], line: Line) -> None:
        self.words, self.line = words, line
        self.text = " ".join([word.text for word in words])
        self.left, self.right = min(w.box.left for w in words), max(w.box.right for w in words)
        self.box = Box(self.left, line.box.bottom, self.right, line.box.top)
        self.word_count = self.text.count(" ") + 1
        self.is_figure = grid.is_figure(self.text)


Row: TypeAlias = list[Phrase]


def phrases_of(line: Line, words: list[TextRun], borders: list[float]) -> Row:
    """`borders` are where vertical rules cross the line."""
    groups: list[list[TextRun]] = []
    em = line.box.height
    for word in _without_leaders(words):
        last = groups[-1][-1] if groups else word
        gap = last.box.gap_to(word.box)
        # Excel draws a currency sign after its figure.
        left, right = (word, last) if word.box.left < last.box.left else (last, word)
        if not groups or any((last.box.middle < x) != (word.box.middle < x) for x in borders):
            groups.append([word])
        elif grid.is_one_figure(left.text, right.text) and (
            gap < 2 * em or right.text[0] not in "%)"
        ):
            # Columns line up by the digits, so the sign adds nothing to the box.
            box = left.box if grid.is_figure(left.text) else right.box
            groups[-1][-1] = TextRun(left.text + right.text, box)
        elif -em < gap < _widest_space(last.text, word.text) * em:
            groups[-1].append(word)
        else:
            groups.append([word])
    return [Phrase(each, line) for each in groups or [line.runs]]


def _widest_space(left: str, right: str) -> float:
    """In ems, between two words of one phrase."""
    if not grid.FIGURE.fullmatch(left) or left[-1] == ",":
        return FIGURE_GAP if grid.CURRENCY.fullmatch(right) else 1
    if grid.CURRENCY.match(right) or (DECIMAL.match(left) and DECIMAL.match(right)):
        return 0
    return FIGURE_GAP if grid.FIGURE.fullmatch(right) else 1


def _without_leaders(words: list[TextRun]) -> Iterator[TextRun]:
    for is_dot, group in groupby(words, lambda word: word.text == "."):
        run = list(group)
        for word in [] if is_dot and len(run) > 2 else run:
            text = LEADER.sub("", word.text)
            if text == word.text or (len(word.text) < 4 and not text):
                yield word
            elif text:  # a dot is about half as wide as a letter
                width = word.box.width * 2 * len(text) / len(text + word.text)
                yield TextRun(text, word.box._replace(right=word.box.left + width))


def attach_marks(phrases: list[Phrase]) -> dict[Phrase, Phrase]:
    """Adds each footnote mark that stands apart to the phrase before it. Returns the pairs."""
    marks = {}
    size = sorted(each.box.height for each in phrases)[len(phrases) // 2] if phrases else 0
    for mark in phrases:
        box = mark.words[0].box
        if box.height < 0.85 * size and FOOTNOTE_MARK.fullmatch(mark.text):
            level = [p for p in phrases if p.right < box.middle and p.box.is_level_with(box)]
            before = max(level, key=lambda each: each.right, default=mark)
            if box.height < 0.85 * before.words[-1].box.height and box.bottom > before.box.bottom:
                before.text += f"^{mark.text}"
                marks[mark] = before
    return marks


def rows_of(phrases: Iterable[Phrase]) -> list[Row]:
    rows: list[Row] = []
    for phrase in sorted(phrases, key=lambda phrase: -phrase.box.baseline):
        if rows and step(rows[-1], [phrase]) < 0.4:
            rows[-1].append(phrase)
        else:
            rows.append([phrase])
    return [sorted(row, key=lambda phrase: phrase.left) for row in rows]


def step(above: Row, below: Row) -> float:
    """The distance between two rows' baselines, in ems."""
    a, b = above[0].box, below[0].box
    return (a.baseline - b.baseline) / max(a.height, b.height)
