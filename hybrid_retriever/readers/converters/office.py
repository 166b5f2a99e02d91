"""Writes what anydoc reads of an Office, OpenDocument or RTF file as Markdown."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import anydoc

from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.converters import markdown

NEXT_SLIDE = "\ufdd4"  # a noncharacter, as a paragraph
NUMERALS = {"lower_alpha": "a", "upper_alpha": "A", "lower_roman": "i", "upper_roman": "I"}
FOOTNOTE = re.compile("\ufdd5(.*?)\ufdd5")


def parse(data: bytes, format: anydoc.Format) -> anydoc.Document:
    """This call is local. It is `to_markdown` that can be told to send a file away for OCR."""
    try:
        return anydoc.to_document(data, format)
    except anydoc.EncryptedError:
        raise InputError("it is encrypted; save a copy with no password") from None
    except anydoc.ResourceLimitError as error:
        raise InputError(
            f"it is too large to read ({error.limit}); split it, or save a large table as CSV"
        ) from None


def to_markdown(data: bytes, format: anydoc.Format) -> str:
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
    return markdown.with_scripts(text).translate(markdown.SYMBOLS)


def rows(table: anydoc.Table) -> list[list[str]]:
    """A cell that spans rows is repeated in each."""
    texts: list[list[str]] = []
    for slots in table.grid:
        row: list[str] = []
        for slot in slots:
            if cell := slot.cell:
                row.append(_cell(cell.blocks))
            else:
                above = texts[slot.origin_row or 0][len(row)] if slot.origin_col == len(row) else ""
                row.append(above if len(above) <= markdown.LONGEST_REPEATED else "")
        texts.append(row)
    return texts


def inlines(content: Sequence[anydoc.Inline] | None) -> str:
    return "".join(map(_inline, content or ())).replace("~~~~", "").strip()


def margin_text(texts: Iterable[str]) -> list[str]:
    """What page headers and footers say, once each and without page numbers."""
    lines = (markdown.PAGE_NUMBER.sub("", markdown.one_line(text)) for text in texts)
    return [line.strip() for line in dict.fromkeys(lines) if any(map(str.isalnum, line))]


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
    cells = [slot.cell.blocks for row in table.grid for slot in row if slot.cell]
    if table.kind == "layout" or len(table.grid[0] if cells else ()) == 1:  # a frame around text
        return markdown.paragraphs(*map(_blocks, cells))
    return markdown.table(rows(table))


def _cell(blocks: list[Any]) -> str:
    texts = []
    for block in blocks:
        if block.kind == "table":
            texts.append("; ".join(", ".join(filter(None, row)) for row in rows(block.table)))
        else:
            texts.append(inlines(block.content) or block.text or _block(block))
    return "\n".join(filter(None, texts))


def _inline(inline: Any) -> str:
    match inline.kind:
        case "text":
            text = str(inline.text)
            return f"~~{text}~~" if inline.style.strike and text.strip() else text
        case "link":
            return "".join(map(_inline, inline.content))
        case "note_ref":
            return f"\ufdd5{inline.note_id}\ufdd5"
        case "line_break":
            return "\n"
        case "math":
            return f"${inline.text}$"
        case "checkbox":
            return f"{markdown.TICKED if inline.checked else markdown.UNTICKED} "
    return ""
