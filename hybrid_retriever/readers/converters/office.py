"""Writes what anydoc reads of an Office, OpenDocument or RTF file as Markdown."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import anydoc

from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.converters import grid, markdown
from hybrid_retriever.readers.converters.grid import Cell, Grid
from hybrid_retriever.readers.converters.markdown import Converted
from hybrid_retriever.readers.converters.packages import Package, tag_like

# Noncharacters, which mark a place in a file, and come through anydoc as text.
NEXT_SLIDE, HIDDEN_SLIDE, PAGE_FIELD, NOTE_MARK = "\ufdd4\ufdd3\ufdd2\ufdd5"
PAGE_FIELD_CODE = r"\b(?:PAGE|NUMPAGES|SECTIONPAGES)\b"
# A page number field, the value that it was saved with, and its words, as in "Page 2 of 9".
PAGE_LABEL = re.compile(
    rf"(?:{markdown.PAGE_WORD})?{PAGE_FIELD}(?:\d+|[ivx]+\b)?"
    rf"(?:\s*(?:/|\w{{1,3}})\s*(?={PAGE_FIELD}))?",
    re.IGNORECASE,
)
NUMERALS = {"lower_alpha": "a", "upper_alpha": "A", "lower_roman": "i", "upper_roman": "I"}
ENCRYPTED = "it is encrypted; save a copy with no password"
EMBEDDED_FILE = re.compile(rb":(?:OLEObject|oleObj|object-ole|altChunk) |\\objdata\b")
FOOTNOTE = re.compile(f"{NOTE_MARK}(.*?){NOTE_MARK}")


def parse(data: bytes, format: anydoc.Format) -> anydoc.Document:
    """`to_document` never uses the network, unlike `anydoc.to_markdown` with hosted OCR."""
    try:
        return anydoc.to_document(data, format)
    except anydoc.EncryptedError:
        raise InputError(ENCRYPTED) from None
    except anydoc.ResourceLimitError as error:
        raise InputError(
            f"it is too large to read ({error.limit}); split it, or save a large table as CSV"
        ) from None


def convert(
    data: bytes, format: anydoc.Format, remarks: Sequence[str] = (), margins: Iterable[str] = ()
) -> Converted:
    """`margins` are the lines of its page headers and footers, which anydoc skips."""
    if EMBEDDED_FILE.search(data):
        remarks = [*remarks, "the files that are embedded in it are left out"]
    document = parse(data, format)
    notes = {note.id: _blocks(note.blocks) for note in document.notes}
    numbers: dict[str, int] = {}
    texts = []
    for block in document.blocks:  # each followed by its footnotes
        text = _block(block)
        new = [id for id in dict.fromkeys(FOOTNOTE.findall(text)) if id not in numbers]
        numbers.update({id: number for number, id in enumerate(new, len(numbers) + 1)})
        texts += [text, *(f"[^{numbers[id]}]: {notes.get(id, '').strip()}" for id in new)]
    text = FOOTNOTE.sub(lambda id: f"[^{numbers.get(id[1], '')}]", markdown.paragraphs(*texts))
    text = markdown.with_scripts(text).translate(markdown.SYMBOLS)
    return Converted(markdown.paragraphs(text, *headers_and_footers(margins)), "", remarks)


def cells(table: anydoc.Table) -> Grid:
    rows: Grid = []
    for slots in table.grid:
        rows.append([])
        for slot in slots:
            if slot.cell:
                rows[-1].append(Cell(_cell(slot.cell.blocks)))
            else:
                rows[-1].append(rows[slot.origin_row or 0][slot.origin_col or 0])
    return rows


def inlines(content: Sequence[anydoc.Inline] | None) -> str:
    return "".join(map(_inline, content or ())).replace("~~~~", "").strip()


def prepare_charts(package: Package) -> None:
    """anydoc skips the points of a scatter chart, and prints 4.4 as 4.4000000000000004."""
    for chart in map(package.tree, package.names(r".*/charts/[^/]*\.xml")):
        for axis in chart.iter("{*}xVal", "{*}yVal"):
            axis.tag = tag_like(axis, "cat" if axis.tag.endswith("xVal") else "val")
        for value in chart.iterfind(".//{*}numCache/{*}pt/{*}v"):
            with suppress(TypeError, ValueError):
                value.text = f"{float(value.text):.15g}"


def headers_and_footers(texts: Iterable[str]) -> list[str]:
    """Each once. A number that was typed stays: only a field is a page number."""
    lines = (markdown.one_line(PAGE_LABEL.sub("", markdown.with_scripts(text))) for text in texts)
    return [line for line in dict.fromkeys(lines) if any(map(str.isalnum, line))]


def _blocks(blocks: Iterable[anydoc.Block] | None) -> str:
    return markdown.paragraphs(*map(_block, blocks or ()))


def _block(block: Any) -> str:
    match block.kind:
        case "heading":
            return markdown.heading(inlines(block.content), block.level)
        case "paragraph":
            return markdown.escaped(inlines(block.content))
        case "list":
            return _list(block.list)
        case "table":
            return _table(block.table)
        case "block_quote":
            return _blocks(block.blocks)
        case "code_block":
            return markdown.fenced(block.text, block.lang or "")
        case "math":
            return f"$${block.text}$$"
    return ""


def _list(items: anydoc.List) -> str:
    texts = []
    for number, item in enumerate(items.items, items.start):
        label = markdown.numeral(number, NUMERALS.get(items.marker, "1")) + "."
        label = item.marker_label or ("-" if items.marker == "bullet" else label)
        text = "\n".join(filter(None, map(_block, item.blocks)))
        if text and item.blocks[0].kind != "list":
            first, _, rest = text.partition("\n")
            text = f"{label} {first}\n{textwrap.indent(rest, '  ')}".rstrip()
        texts.append(text)
    return "\n".join(filter(None, texts))


def _table(table: anydoc.Table) -> str:
    contents = [slot.cell.blocks for row in table.grid for slot in row if slot.cell]
    if table.kind == "layout" or len(table.grid[0] if contents else ()) == 1:  # a frame around text
        return markdown.paragraphs(*map(_blocks, contents))
    return grid.flatten([line for row in cells(table) for line in _split_lines(row)]).to_markdown()


def _split_lines(row: list[Cell]) -> Grid:
    """Some tables have one row, with a line in each cell for each label and its figures."""
    columns = [cell.text.split("\n") for cell in row]
    count = min((len(lines) for lines in columns if any(lines)), default=0)
    if count < 3 or all(sum(map(grid.is_figure, lines)) < count - 1 for lines in columns):
        return [row]
    surplus = [line for lines in columns for line in lines[:-count]]  # such as a currency
    if columns[0][:-count] or any(map(grid.is_figure, surplus)):  # they cannot be paired
        return grid.from_texts([["; ".join(lines) for lines in columns]])
    return grid.from_texts(list(zip_longest(*map(reversed, columns), fillvalue=""))[::-1])


def _cell(blocks: list[Any]) -> str:
    texts = []
    for block in blocks:
        if block.kind == "table":
            rows = ([cell.text for cell in dict.fromkeys(row)] for row in cells(block.table))
            texts.append("; ".join(", ".join(filter(None, row)) for row in rows))
        else:
            texts.append(inlines(block.content) or block.text or _block(block))
    return "\n".join(filter(None, texts))


def _inline(inline: Any) -> str:
    match inline.kind:
        case "text":
            return markdown.struck(inline.text) if inline.style.strike else str(inline.text)
        case "link":
            return "".join(map(_inline, inline.content))
        case "note_ref":
            return f"{NOTE_MARK}{inline.note_id}{NOTE_MARK}"
        case "line_break":
            return "\n"
        case "math":
            return f"${inline.text}$"
        case "checkbox":
            return f"{markdown.TICKED if inline.checked else markdown.UNTICKED} "
    return ""
