"""Jupyter notebooks: their Markdown, their code, and the text that it printed."""

import json
import re
from collections.abc import Iterator
from typing import Any

from hybrid_retriever.readers.converters import markdown
from hybrid_retriever.readers.converters.markdown import Converted

COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
OVERWRITTEN = re.compile(r"^.*\r(?!\n)", re.MULTILINE)  # the steps of a progress bar
OBJECT = re.compile(r"<[\w.]+ [^<>]*>")  # such as <Figure size 640x480 with 1 Axes>


def from_ipynb(text: str) -> Converted:
    notebook = json.loads(text)
    about = notebook.get("metadata", {})
    language = about.get("language_info", {}).get("name", "")
    sheets = notebook.get("worksheets") or [notebook]  # before version 4
    cells = (cell for sheet in sheets for cell in sheet["cells"])
    parts = (part for cell in cells for part in _parts(cell, language))
    return Converted(markdown.without_pictures(markdown.paragraphs(*parts)), about.get("title", ""))


def _parts(cell: dict[str, Any], language: str) -> Iterator[str]:
    source = "".join(cell.get("source") or cell.get("input") or "")
    if cell["cell_type"] == "markdown":
        yield source.strip()
    elif cell["cell_type"] == "heading":
        yield markdown.heading(source, cell["level"])
    else:
        yield markdown.fenced(source, language if cell["cell_type"] == "code" else "")
    for output in cell.get("outputs", ()):
        shown = output.get("data", {})
        printed = "".join(
            output.get("text") or shown.get("text/markdown") or shown.get("text/plain", "")
        )
        if "evalue" in output:
            printed = f"{output['ename']}: {output['evalue']}"
        if printed and not OBJECT.fullmatch(printed):
            yield markdown.fenced(OVERWRITTEN.sub("", COLOUR.sub("", printed)))
        elif "text/html" in shown:
            from hybrid_retriever.readers.converters.html import from_html

            yield from_html("".join(shown["text/html"]), anchors=False).text
        else:
            yield "".join(shown.get("text/latex", ""))
