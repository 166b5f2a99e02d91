"""Text files, which are one document each, as written."""

import re

from hybrid_retriever.documents import Document
from hybrid_retriever.origin import Origin
from hybrid_retriever.readers.converters.markdown import without_pictures
from hybrid_retriever.readers.files import File, Items
from hybrid_retriever.readers.front_matter import front_matter
from hybrid_retriever.text.outline import find_headings, syntax_of

PROSE = re.compile(r"^\w", re.MULTILINE)  # unlike a badge, a comment or a directive


def read_text(file: File, format: str) -> Items:
    text = without_pictures(file.text())
    syntax = syntax_of(Document(text, origin=Origin(file.name, format)))
    fields, end = front_matter(text)
    title = fields.pop("title") if isinstance(fields.get("title"), str) else ""
    return file.document(text, format, title or opening_title(text[end:], syntax), own=fields)


def read_code(file: File, format: str) -> Items:
    text = without_pictures(file.text()).replace("\f", " ")
    return file.document(text, format, markup=False)


def opening_title(text: str, syntax: str = "markdown") -> str:
    """A heading that no prose comes before."""
    heading = next(find_headings(text[:2000], syntax), None)
    if not heading or PROSE.search(text, 0, heading.start):
        return ""
    return heading.name
