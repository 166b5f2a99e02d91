"""Tables of figures with few rules or none.

The rows of figures give the columns, and the lines above them are the header.
"""

import math
import re
from collections.abc import Iterator
from itertools import chain, combinations, pairwise

from hybrid_retriever.readers.converters import grid
from hybrid_retriever.readers.converters.grid import Cell, FlatTable, Grid
from hybrid_retriever.readers.converters.pdf_lines import RIGHT_TO_LEFT, Box
from hybrid_retriever.readers.converters.pdf_phrases import DOTS, Phrase, Row, step
from hybrid_retriever.readers.converters.pdf_rules import PageRules

# From one baseline to the next, in ems: within a cell, and within a table.
LINE_STEP, ROW_STEP = 1.6, 3.2
SENTENCE_WORDS = 8  # a line with so many that crosses columns is text, not a cell
LABEL_LINES = 6  # the most lines without figures between two rows
HEADER_LINES = 10
MOST_COLUMNS = 100  # more are a drawing or a damaged page, and would take minutes to name
CAPTION = re.compile(r"(table|tab\.|exhibit|figure|tabelle|tableau|tabla) \w*[\d.]", re.IGNORECASE)
UNIT = re.compile(r"[(\[][^()]{8,}[)\]]")  # as in "(in millions)"
PAGES = re.compile(r"\d{1,4}(, \d+)*,?")
UNFINISHED = re.compile(r"[,&-]$| [a-z]{2,3}$")  # as after "of" or "and"


class ColumnExtents:
    """The horizontal extents of a table's columns. The first holds the rows' labels."""

    def __init__(self, rows: list[Row]) -> None:
        self.extents: list[tuple[float, float]] = []
        for row in sorted(filter(_is_data, rows), key=len, reverse=True):
            self.add(row)

    def __len__(self) -> int:
        return len(self.extents)

    def add(self, row: Row) -> None:
        """A phrase widens the column that it overlaps, unless it overlaps several."""
        for phrase in row:
            overlapped = self.under(phrase)
            if not overlapped:
                self.extents = sorted([*self.extents, (phrase.left, phrase.right)])
            elif len(overlapped) == 1:
                left, right = self.extents[overlapped[0]]
                self.extents[overlapped[0]] = min(left, phrase.left), max(right, phrase.right)

    def under(self, phrase: Phrase) -> list[int]:
        left, right = phrase.left, phrase.right
        return [at for at, (start, end) in enumerate(self.extents) if left < end and start < right]

    def nearest(self, phrase: Phrase) -> int:
        overlaps = [min(phrase.right, b) - max(phrase.left, a) for a, b in self.extents]
        return overlaps.index(max(overlaps))

    def between(self, left: float, right: float) -> list[int]:
        return [at for at in range(len(self)) if left < self.middle(at, at) < right]

    def middle(self, first: int, last: int) -> float:
        return (self.extents[first][0] + self.extents[last][1]) / 2

    def is_label(self, phrase: Phrase) -> bool:
        return phrase.left < self.extents[0][1]

    def is_sentence(self, phrase: Phrase) -> bool:
        is_long = phrase.word_count >= SENTENCE_WORDS and not UNIT.fullmatch(phrase.text)
        return is_long and self.is_label(phrase) and len(self.under(phrase)) > 1

    def is_subheading(self, row: Row) -> bool:
        """Whether a row is one phrase that stands over several columns of figures."""
        if len(row) > 1 or len(self) < 3 or row[0].is_figure or self.is_label(row[0]):
            return False
        offset = abs(row[0].box.middle - self.middle(1, -1))
        return offset < 2 * row[0].box.height or len(self.under(row[0])) > 1


def figure_tables(
    rows: list[Row], rules: PageRules, prose: list[Box]
) -> Iterator[tuple[FlatTable, Row]]:
    """Each table with its phrases. `prose` has the boxes of the lines of paragraphs."""
    taken = end = 0  # the rows before `taken` belong to an earlier table
    for at, row in enumerate(rows):
        if at >= end and _is_data(row):
            own = _beside_prose(rows, at, prose)
            body = _body(own[at:])
            end = at + len(body)
            table = FigureTable(list(filter(None, own[taken:at])), list(filter(None, body)), rules)
            if table.is_table():
                found = grid.flatten(table.header_cells() + table.body_cells(), len(table.header))
                if _is_long_or_headed(found):
                    taken = end
                    yield found, list(chain(*table.header, *table.body))


def _is_long_or_headed(table: FlatTable) -> bool:
    """One or two rows of figures may be a formula or a chart's axis, unless they have a header."""
    names = table.header[1:]
    labels = [row[0] for row in table.rows if any(map(grid.is_figure, row[1:]))]
    has_words = all(label[:1].isalpha() for label in labels)
    return len(labels) > 2 or (all(names) and (has_words or len(set(names)) == len(names)))


def _is_data(row: Row) -> bool:
    figures = [phrase.text for phrase in row[1:] if phrase.is_figure]
    return bool(figures) and 3 * len(figures) >= len(row) - 1 and grid.are_figures(figures)


def _is_continuation(row: Row) -> bool:
    return row[0].text[0].islower() or bool(re.match(r"\([^\W\d]{2}", row[0].text))


def _beside_prose(rows: list[Row], at: int, prose: list[Box]) -> list[Row]:
    """The rows without the headings and short lines of a column of prose beside the table."""
    first = rows[at][0].box
    near = (box for box in prose if abs(box.top - first.top) < LINE_STEP * first.height)
    beside = [box for box in near if all(box.gap_to(each.box) > 0 for each in rows[at])]
    left = max((box.right for box in beside if box.left < first.left), default=-math.inf)
    right = min((box.left for box in beside if box.left > rows[at][-1].left), default=math.inf)
    return [[each for each in row if left < each.box.middle < right] for row in rows]


def _body(rows: list[Row]) -> list[Row]:
    """From a row of figures to the table's last line, with section labels and wrapped cells."""
    columns, above, last, widest_step = ColumnExtents(rows[:1]), rows[0], 0, 0.0
    for at, row in enumerate(rows):
        if not (at and row):
            continue
        widest_step = max(widest_step, step(above, row))
        is_text = CAPTION.match(row[0].text) or columns.is_sentence(row[0])
        if is_text or widest_step > 2 * ROW_STEP or at - last > LABEL_LINES + 1:
            break
        overlaps = [columns.under(each) for each in row]
        values = [each for each in row if not columns.is_label(each)]
        has_year = any(grid.YEAR.search(each.text) for each in values)
        is_amount = len(values) == 1 and widest_step < LINE_STEP  # which only looks like a year
        follows_row = above is rows[last] and (is_amount or not has_year)
        is_full = overlaps == [[column] for column in range(len(columns))]
        if _is_data(row) or (follows_row and is_full and widest_step < ROW_STEP - 1):
            strays = overlaps[1:].count([])
            bridges = sum(len(each) > 1 for each in overlaps)
            if bridges > 1 or (last and strays > max(2, len(row) / 2)):  # it has other columns
                break
            if widest_step > ROW_STEP and (strays or not all(each.is_figure for each in row[1:])):
                break
            columns.add(row)
            last, widest_step = at, 0
        elif follows_row and widest_step < LINE_STEP and _wraps(above, row, columns):
            last, widest_step = at, 0
        elif len(values) > 1 or has_year:  # the header of another table
            break
        above = row
    return rows[: last + 1]


def _wraps(above: Row, row: Row, columns: ColumnExtents) -> bool:
    """Whether a line only carries on the words of cells in the line above it."""
    words = {columns.nearest(each) for each in above if not each.is_figure}
    is_under_words = all(columns.nearest(each) in words for each in row)
    return is_under_words and (_is_continuation(row) or not columns.is_label(row[-1]))


def _is_stacked(phrase: Phrase, row: Row) -> bool:
    """Whether the row has a phrase with the same centre."""
    return any(abs(each.box.middle - phrase.box.middle) < phrase.box.height / 2 for each in row)


class FigureTable:
    """Takes the header, and any labels that open the body, from the lines `above` the body."""

    def __init__(self, above: list[Row], body: list[Row], rules: PageRules) -> None:
        self.header: list[Row] = []
        self.body, self._rules, self._columns = body, rules, ColumnExtents(body)
        if len(self._columns) < 2:
            return
        while self._body_starts_with_header(above):
            above, self.body = [*above, self.body[0]], self.body[1:]
            self._columns = ColumnExtents(self.body)
        labels: list[Row] = []
        for row, higher in pairwise([*above[::-1][:HEADER_LINES], []]):
            if not self._belongs_to_table(row, (self.header or labels or self.body)[0]):
                break
            is_label = not self.header and self._belongs_to_body(row, higher)
            (labels if is_label else self.header).insert(0, row)
        if not self.header:
            labels = labels[-1:] if _is_continuation(self.body[0]) else []
        self.body = labels + self.body

    def is_table(self) -> bool:
        """Forms, charts, tables of contents and prose have figures in columns too."""
        data, columns = list(filter(_is_data, self.body)), self._columns
        if not 2 <= len(columns) <= MOST_COLUMNS:
            return False
        if len(data) + bool(self.header) < 2 or len(data) * len(columns) < 3:
            return False
        if self._is_contents(data) or any(RIGHT_TO_LEFT.search(p.text) for p in chain(*self.body)):
            return False
        if not self.header and len(data) < 3 and any(row[0].is_figure for row in data):
            return False  # such as the axes of a chart
        is_bold = bool(self.header) and self.header[-1][-1].line.style.bold
        labelled = sum(len(row) > 1 and columns.is_label(row[0]) for row in self.header)
        if labelled > 2 and not (is_bold or self._is_ruled_off(self.header[-1], self.body[0])):
            return False  # the labels and values of a form
        figures = sum(each.is_figure for row in data for each in row[1:])
        words = sum(p.word_count for p in chain(*data) if not (p.is_figure or columns.is_label(p)))
        return 3 * figures > words or (is_bold and len(self.header[-1]) == len(columns) > 2)

    def _is_contents(self, data: list[Row]) -> bool:
        """Whether it is a table of contents or an index: page numbers after dots, or rising."""
        pages = [(a, b) for row in data for a, b in pairwise(row) if b.is_figure]
        if sum(a.is_figure or not PAGES.fullmatch(b.text) for a, b in pages) > len(pages) / 10:
            return False
        numbers = [0, *(int(b.text.partition(",")[0]) for _, b in pages if PAGES.fullmatch(b.text))]
        is_rising = sum(a <= b for a, b in pairwise(numbers)) > 0.9 * len(pages)
        has_dots = 2 * sum(bool(DOTS.search(a.line.text)) for a, _ in pages) > len(pages)
        return has_dots or (is_rising and all(len(row) == 1 for row in self.header))

    def _is_ruled_off(self, above: Row, below: Row) -> bool:
        """Whether a rule as wide as the table runs between two rows."""
        top, bottom = above[0].box.baseline, below[0].box.baseline
        found = self._rules.under(self._columns.middle(0, 0), top, bottom)
        return any(rule.end > self._columns.middle(-1, -1) for rule in found)

    def _body_starts_with_header(self, above: list[Row]) -> bool:
        """Columns' names may be figures, such as ages. The rule under a header tells them apart."""
        first = self.body[0]
        ruled = [self._is_ruled_off(a, b) for a, b in pairwise(self.body[:4])]
        if not any(ruled) or sum(map(_is_data, self.body[ruled.index(True) + 1 :])) < 2:
            return False
        if not self._columns.is_label(first[0]):
            return True
        is_under_label = len(above) > 1 and len(above[-1]) == 1 < len(above[-2])
        top = (above or [first])[-2 if is_under_label else -1][0].box.baseline
        has_header = self._rules.under(self._columns.middle(-1, -1), top, first[0].box.baseline)
        has_words = not all(each.is_figure for each in first[1:])
        return not has_header and (has_words or ruled[:2] == [True, False])

    def _belongs_to_table(self, row: Row, below: Row) -> bool:
        """Whether a line above the table belongs to it, and is no title, caption or text."""
        first, columns = row[0], self._columns
        is_label = len(row) == 1 and columns.is_label(first)
        reach = 2 * ROW_STEP if is_label or len(row) >= len(columns) - 1 > 1 else ROW_STEP
        if step(row, below) > (ROW_STEP - 1 if self.header else reach):
            return False
        if CAPTION.match(first.text) or columns.is_sentence(first):
            return False
        if len(row) > 1 or not self.header or UNIT.fullmatch(first.text):
            return True
        if self._is_ruled_off(row, below):
            return False
        if columns.is_label(first):  # it may be the first line of the labels' own name
            is_close = step(row, below) < LINE_STEP and first.text[-1] not in ".:"
            return is_close and len(below) > 1 and columns.under(first) == columns.under(below[0])
        to_table, to_figures = (abs(first.box.middle - columns.middle(at, -1)) for at in (0, 1))
        is_centred = to_table < min(2 * first.box.height, to_figures / 2)
        is_title = is_centred and (first.word_count > 2 or not columns.under(first))
        return not is_title or 0 not in columns.between(*self._ruled_extent(first, [row]))

    def _belongs_to_body(self, row: Row, higher: Row) -> bool:
        """Whether a line without figures is a section's label or a row of words, not the header."""
        is_label = self._columns.is_label(row[0])
        if is_label and len(row) == 1:
            return True
        if len(higher) < max(2, len(row), len(self._columns) - 1) or UNIT.fullmatch(row[0].text):
            return False
        is_plainer = higher[-1].line.style.bold > row[-1].line.style.bold
        is_apart = self._is_ruled_off(higher, row) or (is_label and is_plainer)
        return is_apart and (is_label or self._columns.is_subheading(row))

    def header_cells(self) -> Grid:
        """From the bottom up, since the names below a phrase show how far it reaches."""
        columns = self._columns
        rows = [[part for each in row for part in self._split(each)] for row in self.header]
        fullest = max(rows, key=len, default=[])
        named = {at for each in fullest for at in columns.under(each)} - {0}
        # A column with no figures in it must not lend its name to its neighbour.
        columns.add([p for p in fullest if not columns.under(p) and columns.nearest(p) in named])
        cells: Grid = []
        names = [""] * len(columns)
        for at, row in reversed(list(enumerate(rows))):
            texts = [""] * len(columns)
            for phrase in row:
                span = self._span(phrase, rows[at:], names)
                is_unit = len(row) == 1 and UNIT.fullmatch(phrase.text)
                is_under_name = at > 0 and _is_stacked(phrase, rows[at - 1])
                if is_unit and (columns.is_subheading(row) or not is_under_name):
                    span = [0]  # the unit is the whole table's
                for column in span:
                    texts[column] = f"{texts[column]} {phrase.text}".strip()
            cells.insert(0, [Cell(text) for text in texts])
            names = [f"{text} {name}".strip() for text, name in zip(texts, names, strict=True)]
        return cells

    def _split(self, phrase: Phrase) -> Row:
        """The names of narrow columns may stand little further apart than the words of one."""
        columns, em = self._columns, phrase.box.height
        ends = [columns.extents[at][1] for at in columns.under(phrase)]
        words = [Phrase([word], phrase.line) for word in phrase.words]
        if len(ends) < 2 or len(words) < 2:
            return [phrase]
        slack = em / 2 if len(ends) == len(words) else em / 10
        aligned = [word for word in words if any(abs(word.right - end) < slack for end in ends)]
        space = min(b.left - a.right for a, b in pairwise(words))
        parts = [words[0].words]
        for a, b in pairwise(words):
            is_wide = b.left - a.right > max(0.3 * em, min(1.2 * space, 0.65 * em))
            ends_name = a in aligned and len(aligned) == len(ends)
            if ends_name or (is_wide and columns.nearest(a) != columns.nearest(b)):
                parts.append([])
            parts[-1] += b.words
        return [Phrase(part, phrase.line) for part in parts]

    def _ruled_extent(self, phrase: Phrase, rows: list[Row]) -> tuple[float, float]:
        """The ends of a rule that underlines this phrase alone, or else the rules at its sides."""
        box = phrase.box
        others = [each.box for each in chain(*rows) if each is not phrase]
        bottom = rows[-1][0].box.bottom - box.height
        for y, left, right in self._rules.under(box.middle, box.baseline, bottom)[:1]:
            over = [each for each in others if each.baseline > y and left < each.middle < right]
            is_shared = any(a.gap_to(b) > 0 for a, b in pairwise([box, *over]))
            if not is_shared and right - left > box.width + 2:
                return left, right
        borders = [-math.inf, *self._rules.crossing(box), math.inf]
        left, right = next(each for each in pairwise(borders) if each[1] > box.middle)
        is_shared = any(left < each.middle < right and each.is_level_with(box) for each in others)
        return (-math.inf, math.inf) if is_shared else (left, right)

    def _span(self, phrase: Phrase, rows: list[Row], names: list[str]) -> list[int]:
        """The columns that its rules give a phrase, or else the most that it is centred over."""
        columns, em, middle = self._columns, phrase.box.height, phrase.box.middle
        left, right = self._ruled_extent(phrase, rows)
        within = columns.between(left, right)
        margins = sorted([phrase.left - left, right - phrase.right])
        is_placed = margins[0] < em or margins[1] < 1.5 * margins[0] + em
        if within and 0 not in within and (is_placed or len(within) == 1):
            return within
        own = columns.under(phrase) or [columns.nearest(phrase)]
        if own[0] == 0:
            return [0] if len(own) == 1 or middle < columns.extents[1][0] else own[1:]
        if len(columns.under(phrase)) == 1 and names.count(names[own[0]]) == 1:
            return own  # one more line of a name that needs no group to tell it from others
        if len(own) == 1 and len(rows) > 1 and _is_stacked(phrase, rows[1]):
            middle = columns.middle(own[0], own[0])  # names are centred in cells, and figures not
        free = set(own)
        rivals = [each for each in rows[0] if each is not phrase and columns.nearest(each) > 0]
        for at in set(within) - {0}:
            x = columns.middle(at, at)
            is_taken = any(
                at in columns.under(p) or abs(p.box.middle - x) < abs(middle - x) - em
                for p in rivals
            )
            if not is_taken and (names[at] or not any(names[1:])):
                free.add(at)
        spans, groups = [own], list(map(set, grid.repeated_groups(names)))
        for a, b in combinations(sorted(free), 2):
            span = set(range(a, b + 1))
            pitch = (columns.middle(b, b) - columns.middle(a, a)) / (b - a)
            is_centred = abs(columns.middle(a, b) - middle) < max(em, 0.3 * pitch)
            cuts_group = any(span & group and span - group and group - span for group in groups)
            if is_centred and free >= span >= set(own) and not cuts_group:
                spans.append(sorted(span))
        return max(spans, key=len)

    def body_cells(self) -> Grid:
        columns = self._columns
        cells: Grid = []
        lines: list[Row] = []  # of the last row
        for row in self.body:
            if not (lines and self._is_same_row(lines, row)):
                cells.append([Cell() for _ in columns.extents])
                lines = []
            lines.append(row)
            for phrase in row:
                is_label = columns.is_label(phrase) and not phrase.is_figure
                is_label = is_label or (len(lines) == 1 and columns.is_subheading(row))
                cell = cells[-1][0 if is_label else columns.nearest(phrase)]
                cell.text = f"{cell.text} {phrase.text}".strip()
        return cells

    def _is_same_row(self, lines: list[Row], row: Row) -> bool:
        above, columns = lines[-1], self._columns
        had_figures, has_figures = (
            any(each.is_figure and columns.nearest(each) for each in phrases)
            for phrases in (chain(*lines), row)
        )
        if step(above, row) > LINE_STEP or (had_figures and has_figures):
            return False
        if self._is_ruled_off(above, row) or columns.is_subheading(lines[0]):
            return False
        if step(above, row) < 0.85 or (not has_figures and _wraps(above, row, columns)):
            return True
        if had_figures or above[0].text.endswith(":") or columns.is_subheading(row):
            return False
        if _is_continuation(row) or not columns.is_label(row[0]):
            return True
        end = above[0].right + row[0].words[0].box.width + 3 * above[0].box.height
        is_full = end > columns.extents[1][0] and above[0].line.style == row[0].line.style
        return (is_full and above[0].word_count > 2) or bool(UNFINISHED.search(above[0].text))
