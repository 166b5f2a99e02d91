"""Text files, which are one document each, as written."""

import re

from hybrid_retriever.documents import Document
from hybrid_retriever.readers.converters.markdown import without_pictures
from hybrid_retriever.readers.files import File, Items
from hybrid_retriever.text.outline import find_headings
from hybrid_retriever.text.syntax import syntax_of

FRONT_MATTER = re.compile(r"(---|\+\+\+)\n(?P<fields>.*?\n)\1\n", re.DOTALL)  # YAML or TOML
TITLE_FIELD = re.compile(
    r"""^title(?::| ?=)[ \t]*(?:[>|]-?\n +)?["']?(.*?)["']?[ \t]*$""", re.MULTILINE
)
PROSE = re.compile(r"^\w", re.MULTILINE)  # unlike a badge, a comment or a directive


def read_text(file: File, format: str) -> Items:
    text = without_pictures(file.text())
    syntax = syntax_of(Document(text, metadata=file.metadata(format)))
    return file.document(text, format, opening_title(text, syntax))


def read_code(file: File, format: str) -> Items:
    text = without_pictures(file.text()).replace("\f", " ")
    return file.document(text, format, markup=False)


def opening_title(text: str, syntax: str = "markdown") -> str:
    """That of the front matter, or else a heading that no prose comes before."""
    if head := FRONT_MATTER.match(text):
        if field := TITLE_FIELD.search(head["fields"]):
            return field[1]
        text = text[head.end() :]
    heading = next(find_headings(text[:2000], syntax), None)
    if not heading or PROSE.search(text, 0, heading.start):
        return ""
    return heading.name
