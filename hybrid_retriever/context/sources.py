"""A context and its sources."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import regex

from hybrid_retriever.documents import Hit, Passage
from hybrid_retriever.text.boundaries import Span
from hybrid_retriever.text.chunking import caption
from hybrid_retriever.text.display import printable
from hybrid_retriever.text.outline import find_tables, header_at, lines_of

LONGEST_NAME = 200
SLIDE_FORMATS = ("pptx", "ppt", "odp")
DERIVED_ID = regex.compile(r"[0-9a-f]{32}")  # a hash costs many tokens, and means nothing


@dataclass
class Source(Hit):
    """One stretch of a document in a context: `document.text[start:end] == text`.

    `headings`, `page` and `anchor` are where it starts. `score` and `legs` are its best hit's.
    """

    number: int = 0

    @property
    def label(self) -> str:
        """One line that names it for a reader: title or id, headings and pages."""
        title = self.title.strip() or ("" if DERIVED_ID.fullmatch(self.id) else self.id)
        name = printable(" ".join(caption(title, self.headings).split()))
        if len(name) > LONGEST_NAME:
            name = f"{name[: LONGEST_NAME // 2]}...{name[-LONGEST_NAME // 2 :]}"
        return ", ".join(filter(None, (name, pages_of(self))))


@dataclass(frozen=True)
class Context:
    """Text for a prompt, and its size. An answer's [2] is `sources[1]`."""

    text: str
    sources: list[Source]
    tokens: int
    on_topic: float | None = None  # how likely it is that the index covers the question's subject
    corrections: dict[str, str] = field(default_factory=dict)  # of the query's typos

    def __str__(self) -> str:
        return self.text


def source_of(hit: Hit, place: Hit | Passage, text: str, span: Span | None = None) -> Source:
    """`text`, which starts at `place` in the document of `hit`; or only a `span` of it."""
    start, end = span or (0, len(text))
    skipped, shown, table_header = text[:start], text[start:end], place.table_header
    if skipped:
        above = table_header and table_header + "\n"
        table_header = header_at(find_tables(above + text), len(above) + start)
    source = Source(**{name: getattr(hit, name) for name in hit.__dataclass_fields__})
    source.text, source.start, source.end = shown, place.start + start, place.start + end
    source.headings, source.anchor, source.table_header = place.headings, place.anchor, table_header
    source.highlighter = hit.highlighter
    source.page = place.page and place.page + skipped.count("\f")
    source.lines = place.lines and lines_of(shown, place.lines[0] + skipped.count("\n"))
    return source


def snippet_of(hit: Hit) -> Source:
    """Its snippet, with the place and the table's header that belong to that."""
    start = hit.text.find(hit.snippet)
    return source_of(hit, hit, hit.text, (start, start + len(hit.snippet)))


def pages_of(hit: Hit) -> str:
    if hit.page is None:
        return ""
    last = hit.page + hit.text.rstrip().count("\f")
    unit = "slide" if hit.origin and hit.origin.format in SLIDE_FORMATS else "page"
    return f"{unit}s {hit.page}-{last}" if last > hit.page else f"{unit} {hit.page}"


def corrections_note(corrections: Mapping[str, str]) -> str:
    """Tells a language model what was corrected. The words hold only letters, _ and apostrophes."""
    changes = ", ".join(f'"{typed}" to mean "{used}"' for typed, used in corrections.items())
    return f"Note: the search took {changes}."
