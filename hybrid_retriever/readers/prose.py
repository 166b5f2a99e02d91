"""Text files, which are one document each, as written."""

import re
from itertools import islice

from hybrid_retriever.documents import Document
from hybrid_retriever.origin import Origin
from hybrid_retriever.readers.converters.markdown import without_pictures
from hybrid_retriever.readers.files import File, Items, Note
from hybrid_retriever.readers.front_matter import front_matter
from hybrid_retriever.text.outline import find_headings, syntax_of

PROSE = re.compile(r"^\w", re.MULTILINE)  # unlike a badge, a comment or a directive
UP_TO_NUMBER = re.compile(r"\D*+(?=\d)")
BASE64_LINES = re.compile(r"^(?: *+[A-Za-z\d+/]{60,}+=* *$\n*)++(?:[A-Za-z\d+/]+=+$)?", re.M)
SHORTEST_BASE64 = 2000  # characters; a key or a few checksums may be searched for


def read_text(file: File, format: str) -> Items:
    text, notes = _without_base64(without_pictures(file.text()))
    syntax = syntax_of(Document(text, origin=Origin(file.name, format)))
    fields, end = front_matter(text)
    title = fields.pop("title") if isinstance(fields.get("title"), str) else ""
    yield from file.document(text, format, title or opening_title(text[end:], syntax), own=fields)
    yield from notes


def read_code(file: File, format: str) -> Items:
    text = without_pictures(file.text()).replace("\f", " ")
    return file.document(text, format, markup=False)


def _without_base64(text: str) -> tuple[str, list[Note]]:
    """Every line keeps its number."""
    notes = []

    def replacement(block: re.Match[str]) -> str:
        kinds = ("[A-Z]", "[a-z]", r"\d", "[+/]")  # unlike hexadecimal digits, or DNA
        if len(block[0]) < SHORTEST_BASE64 or not all(re.search(each, block[0]) for each in kinds):
            return block[0]
        notes.append(Note("its blocks of base64 data are left out"))
        return "\n" * block[0].count("\n")

    return BASE64_LINES.sub(replacement, text), notes[:1]


def opening_title(text: str, syntax: str = "markdown") -> str:
    """A heading that no prose comes before, unless it is the first of a series, as of versions."""
    heading = next(find_headings(text[:2000], syntax), None)
    if not heading or PROSE.search(text, 0, heading.start):
        return ""
    if stem := UP_TO_NUMBER.match(heading.name):
        later = islice(find_headings(text, syntax), 1, None)
        peer = next((each.name for each in later if each.level <= heading.level), "")
        if (other := UP_TO_NUMBER.match(peer)) and other[0] == stem[0]:
            return ""
    return "" if heading.name.strip("[]").lower() == "unreleased" else heading.name
