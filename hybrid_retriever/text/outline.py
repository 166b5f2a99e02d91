"""Finds a text's sections: the stretches that lie under one heading path and on one page."""

import re
from collections.abc import Iterator

from hybrid_retriever.documents import Passage

FENCE = re.compile(
    r"^[ ]{0,3}(?P<fence>`{3,}+(?=[^`\n]*$)|~{3,}+(?=[ ]?\w)|~~~(?=\r?$))", re.MULTILINE
)
# Code and front matter are matched too, so that a comment inside them is not taken for a heading.
# Just three backticks are a fence, and so are three tildes, unless under a title that short.
HEADING = re.compile(
    FENCE.pattern
    + r"""(?s:.*?)(?:^[ ]{0,3}(?P=fence)|\Z)
      | \A---\r?\n(?:[\w-]+:.*\n)(?:.*\n){0,60}?---\r?$
      | ^(?P<hashes>\#{1,6})[ \t]+(?P<hashed>\S.{0,200})$
      | (?:\A|(?<=\A\n)|(?<=\A\r\n)|(?<=\n\n)|(?<=\n\r\n))
        (?P<over>[=\-~^*\#"+]{3,}+\r?\n[ ]*)?
        (?P<underlined>[^\s|](?:.{0,2}\r?|.{0,200}+(?!\n~~~\r?$)))\n(?!```\r?$)
        (?P<under>[=\-~^*\#"+`])(?P=under){2,}+[ \t]*\r?$
    """,
    re.MULTILINE | re.VERBOSE,
)
MARKDOWN_STYLES = {("=", False): 1, ("-", False): 2}


def sections(text: str, markup: bool) -> Iterator[Passage]:
    """Cover `text`. A heading with nothing under it stays with the section that follows."""
    paged = "\f" in text
    page = 1
    for start, end, headings in _under_headings(text) if markup else [(0, len(text), ())]:
        while (page_end := text.find("\f", start, end)) >= 0:
            yield Passage(start, page_end, headings, page)
            start, page = page_end + 1, page + 1
        yield Passage(start, end, headings, page if paged else None)


def _under_headings(text: str) -> Iterator[tuple[int, int, tuple[str, ...]]]:
    path: dict[int, str] = {}
    styles: dict[tuple[str, bool], int] = {}  # reStructuredText ranks them as they first appear
    start = body = 0
    for match in HEADING.finditer(text.replace("\f", "\n")):
        if match["hashes"]:
            level, heading = len(match["hashes"]), match["hashed"].strip()
            heading = heading.rstrip("#").rstrip() if heading.rstrip("#").endswith(" ") else heading
            styles = MARKDOWN_STYLES | styles
        elif match["under"]:
            level = styles.setdefault((match["under"], bool(match["over"])), len(styles) + 1)
            heading = match["underlined"].strip()
        else:
            continue
        if text[body : match.start()].strip():
            yield start, match.start(), tuple(path.values())
            start = match.start()
        path = {above: name for above, name in path.items() if above < level} | {level: heading}
        body = match.end()
    yield start, len(text), tuple(path.values())
