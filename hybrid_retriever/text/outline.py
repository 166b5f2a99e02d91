"""A document's structure: its syntax, headings, sections and tables, and where passages lie."""

import html
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import regex

from hybrid_retriever.documents import Document, Passage

MARKUPS = {"adoc": "asciidoc", "asciidoc": "asciidoc", "org": "org"}

FENCE = re.compile(
    r"^[ ]{0,3}(?P<fence>`{3,}+(?=[^`\n]*$)|~{3,}+(?=[ ]?\w)|~~~(?=\r?$))", re.MULTILINE
)
FRONT_MATTER = re.compile(
    r"""\s*+(---|\+\+\+)[ \t]*\r?\n (?:\#.*\n)*+ ["']?[\w.-]++["']?[ \t]*[:=]
        (?:.*+\n){1,2000}? (?:\1|\.\.\.)[ \t]*\r?$""",
    re.MULTILINE | re.VERBOSE,
)
# Code is matched too, so that a comment inside it is not taken for a heading.
# Just three backticks are a fence, and so are three tildes, unless under a title that short.
HEADING = re.compile(
    "^(?:"  # which each branch implies; said once, the rest of a line is passed over quickly
    + FENCE.pattern
    + r"""(?s:.*?)(?:^[ ]{0,3}(?P=fence)|\Z)
      | ^(?P<hashes>\#{1,6})[ \t]+(?P<hashed>\S.{0,200}(?:[ ]\{\#\S{1,300}\}\r?)?)$
      | (?:\A|(?<=\A\n)|(?<=\A\r\n)|(?<=\n\n)|(?<=\n\r\n))
        (?P<over>[=\-~^*\#"+]{3,}+\r?\n[ ]*)?
        (?P<underlined>[^\s|](?:.{0,2}\r?|.{0,200}+(?!\n~~~\r?$)))\n(?!```\r?$)
        (?P<rule>(?P<under>[=\-~^*\#"+`])(?P=under){2,}+)[ \t]*\r?$
    )""",
    re.MULTILINE | re.VERBOSE,
)
MARKDOWN_STYLES = {("=", False): 1, ("-", False): 2}
ANCHORED = re.compile(r"^(?P<heading>#{1,6} .{0,300}) \{#(?P<anchor>\S+)\}(?=\r?$)", re.MULTILINE)
OPENS_AS_MARKDOWN = re.compile(r"\s*# \S.*\n\r?\n")
COMMENT = re.compile(r"# [a-z]+ [a-z]")
ASCIIDOC = re.compile(
    r"""^(?P<marks>={1,6})[ \t]+(?P<name>\S.{0,200})$
      | ^(?P<underlined>\w.{0,200}+)(?<![.:])\n(?P<rule>(?P<under>[=\-~^+])(?P=under)++)\r?$
      | ^(?P<delimiter>-{4,}+|\.{4,}+|/{4,}+|\+{4,}+|```(?=\w*\r?$))\w*\r?$
    """,
    re.MULTILINE | re.VERBOSE,
)
ORG = re.compile(
    r"""^[ \t]*\#\+begin_(?s:.*?)(?:^[ \t]*\#\+end_|\Z)
      | ^(?:(?P<stars>\*++)|\#\+title:)[ \t]++(?P<name>\S.{0,200}?)(?:[ \t]++:[\w@:]+:)?\r?$
    """,
    re.MULTILINE | re.VERBOSE | re.IGNORECASE,
)

VERBATIM_FORMATS = ("code", "markdown", "rst", "text")  # the others are converted, line ends too
# GitHub makes a heading's anchor from the text that it shows.
UNSHOWN = regex.compile(
    r"`(?P<kept>[^`]*)`|!\[[^\]]*\]\([^)]*\)|(?<=\])(?:\([^)]*\)|\[[^\]]*\])|</?[A-Za-z][^<>]*>"
    r"|\b(?P<mark>__?)(?P<kept>[^_].*?)(?P=mark)\b"
)
PICTURE = r"!\[[^\]]*\]\([^)]*\)"
LINK = re.compile(rf"(`[^`]*`)|{PICTURE}|(?<!\w)\[(?:{PICTURE})?([^\[\]]*)\]\([^)]*\)")
NOT_IN_SLUG = regex.compile(r"[^\p{L}\p{M}\p{Nd}\p{Nl}\p{Pc} -]")

# Each has a `header` that ends in a line end. Its rows follow, to the end of the match.
TABLES = [
    re.compile(pattern, re.MULTILINE | re.VERBOSE)
    for pattern in (
        # Markdown, Org, psql and reStructuredText's grids.
        r"""^(?P<header>(?=[^\n|]*+\|).{1,2000}+\n
                        [ \t]*+(?!\+-)(?=.*[|+])[|+: ]*+[-=][-=|+: \t]*+\r?\n)
            (?:(?:[^\n|]*+\||[ \t]*+\+[-=]).*+\n?)++""",
        # reStructuredText's simple tables.
        r"""^(?P<header>(?P<rule>[ ]*+=++(?:[ ]++=++)++)\r?\n.{1,2000}+\n(?P=rule)\r?\n)
            (?!\r?\n)(?:(?!(?P=rule)).*+\n?)++""",
        # AsciiDoc.
        r"""^(?P<header>\|===++\r?\n\|.{1,2000}+\n)(?:(?!\|===).*+\n?)++""",
    )
]
RULE = re.compile(r"-[|+:]|[|+:] ?[-=]|- \||= +=")  # far quicker to find than a table
PADDING = re.compile(r"(?<= ) +|(?<=---)-+|(?<====)=+")


def ending_of(document: Document) -> str:
    """Of its file's name, or else of its id."""
    _, dot, ending = (document.origin.path if document.origin else document.id).rpartition(".")
    return ending.lower() if dot else ""


def syntax_of(document: Document) -> str:
    """One of "markdown", "asciidoc", "org" and "plain", or "" for a text without headings."""
    is_plain = document.origin and document.origin.format in ("text", "rst")
    usual = "plain" if is_plain else "markdown"
    return MARKUPS.get(ending_of(document), usual) if document.markup else ""


class Heading(NamedTuple):
    start: int
    end: int
    level: int
    written: str
    anchor: str = ""  # as written after it, in {#...}

    @property
    def name(self) -> str:
        """A link's address is no part of it. In a changelog, that holds another version."""
        return LINK.sub(r"\1\2", self.written).strip() if "](" in self.written else self.written


def find_headings(text: str, syntax: str) -> Iterator[Heading]:
    text = text.replace("\f", "\n")
    if syntax in ("markdown", "plain"):
        yield from _markdown(text, is_plain=syntax == "plain")
    elif syntax:
        yield from _asciidoc(text) if syntax == "asciidoc" else _org(text)


def body_start(text: str) -> int:
    """Where its front matter ends."""
    return match.end() if (match := FRONT_MATTER.match(text)) else 0


def without_anchors(text: str) -> str:
    """An anchor is for links. To a ranking or a language model it is noise."""
    return ANCHORED.sub(r"\g<heading>", text) if " {#" in text else text


def sections(text: str, headings: Iterable[Heading]) -> Iterator[Passage]:
    """Cover `text`. Front matter, or a heading with no text, stays with the heading under it."""
    paged = "\f" in text
    page = 1
    for start, end, path in under_headings(text, headings):
        names = tuple(heading.name for heading in path)
        while (page_end := text.find("\f", start, end)) >= 0:
            yield Passage(start, page_end, names, page)
            start, page = page_end + 1, page + 1
        yield Passage(start, end, names, page if paged else None)


def under_headings(
    text: str, headings: Iterable[Heading]
) -> Iterator[tuple[int, int, list[Heading]]]:
    path: list[Heading] = []
    start, body = 0, body_start(text)
    for heading in headings:
        closes_section = path and heading.level <= path[-1].level
        if closes_section or text[body : heading.start].strip():
            yield start, heading.start, path
            start = heading.start
        path = [*(above for above in path if above.level < heading.level), heading]
        body = heading.end
    yield start, len(text), path


def _markdown(text: str, is_plain: bool) -> Iterator[Heading]:
    """With reStructuredText's, which ranks its underlines as they first appear."""
    styles: dict[tuple[str, bool], int] = {}
    for match in HEADING.finditer(text, body_start(text)):
        if is_plain and not _is_plain_heading(match):
            continue
        if match["hashes"]:
            styles = MARKDOWN_STYLES | styles
            anchored = ANCHORED.match(match[0])
            name = without_anchors(match[0]).lstrip("#").strip()
            name = name.rstrip("#").rstrip() if name.rstrip("#").endswith(" ") else name
            anchor = anchored["anchor"] if anchored else ""
            yield Heading(*match.span(), len(match["hashes"]), name, anchor)
        elif match["under"]:
            level = styles.setdefault((match["under"], bool(match["over"])), len(styles) + 1)
            yield Heading(*match.span(), level, match["underlined"].strip())


def _is_plain_heading(match: re.Match[str]) -> bool:
    """In plain text, `#` opens a comment and a short rule opens a listing.

    A text file counts as Markdown if it opens with a heading, and has blank lines around each.
    """
    if match["under"]:
        return len(match["rule"]) + 2 >= len(match["underlined"].strip())
    text, (start, end) = match.string, match.span()
    is_apart = not text[max(0, start - 2) : start].strip() and not text[end : end + 2].strip()
    return is_apart and not COMMENT.match(match[0]) and bool(OPENS_AS_MARKDOWN.match(text, 0, 1000))


def _asciidoc(text: str) -> Iterator[Heading]:
    at, block = 0, ""  # the delimiter of the open block, in which nothing is a heading
    while match := ASCIIDOC.search(text, at):
        at = match.end()
        if match["delimiter"]:
            if block in ("", match["delimiter"]):
                block = "" if block else match["delimiter"]
        elif match["marks"]:
            if not block:
                yield Heading(*match.span(), len(match["marks"]), match["name"].strip(" =\r"))
        elif block or abs(len(match["rule"]) - len(match["underlined"].strip())) > 1:
            at = match.start("rule")  # no underline, so perhaps a delimiter
        else:
            level = "=-~^+".index(match["under"]) + 1
            yield Heading(*match.span(), level, match["underlined"].strip())


def _org(text: str) -> Iterator[Heading]:
    for match in ORG.finditer(text):
        if match["name"]:
            yield Heading(*match.span(), len(match["stars"] or ""), match["name"].strip())


def with_locations(text: str, passages: Sequence[Passage], format: str) -> Sequence[Passage]:
    """`passages`, with `lines` and `anchor`. `format` is empty unless `text` is a whole file."""
    if format in VERBATIM_FORMATS:
        passages = list(_with_lines(text, passages))
    if format == "markdown":
        return list(_with_anchors(text, passages, with_slugs(find_headings(text, "markdown"))))
    if format not in VERBATIM_FORMATS and " {#" in text:
        return list(_with_anchors(text, passages, find_headings(text, "markdown")))
    return passages


def lines_of(text: str, first: int) -> tuple[int, int]:
    """The lines that `text` covers, if it starts on line `first`."""
    return first, first + text.rstrip().count("\n")


def _with_lines(text: str, passages: Iterable[Passage]) -> Iterator[Passage]:
    line, at = 1, 0
    for passage in passages:
        line, at = line + text.count("\n", at, passage.start), passage.start
        yield passage._replace(lines=lines_of(text[at : passage.end], line))


def _with_anchors(
    text: str, passages: Iterable[Passage], headings: Iterable[Heading]
) -> Iterator[Passage]:
    """A passage gets the anchor of the nearest heading that is over all of its text."""
    starts, _, paths = zip(*under_headings(text, headings), strict=True)
    for passage in passages:
        first = paths[bisect_right(starts, passage.start) - 1]
        last = paths[bisect_left(starts, passage.end) - 1]
        anchors = (each.anchor for each in reversed(first) if each.anchor and each in last)
        yield passage._replace(anchor=next(anchors, ""))


def with_slugs(headings: Iterable[Heading]) -> Iterator[Heading]:
    repeats: dict[str, int] = {}
    for heading in headings:
        shown = html.unescape(UNSHOWN.sub(lambda match: match["kept"] or "", heading.written))
        slug = base = NOT_IN_SLUG.sub("", shown.lower()).replace(" ", "-")
        while slug in repeats:
            repeats[base] += 1
            slug = f"{base}-{repeats[base]}"
        repeats[slug] = 0
        yield heading._replace(anchor=heading.anchor or slug)


class TableRows(NamedTuple):
    start: int
    end: int
    header: str


def find_tables(text: str) -> list[TableRows]:
    """So that each part of a table can carry the names of its columns."""
    if not RULE.search(text):
        return []
    matches = (match for pattern in TABLES for match in pattern.finditer(text))
    return sorted(
        TableRows(each.end("header"), each.end(), _compact(each["header"])) for each in matches
    )


def header_at(tables: list[TableRows], offset: int) -> str:
    """The header of the table whose rows `offset` is in, if there is one."""
    after = bisect_right(tables, offset, key=attrgetter("start"))
    return tables[after - 1].header if after and offset < tables[after - 1].end else ""


def column_names(header: str) -> str:
    """The line of `header` that is no rule."""
    return next((line.strip() for line in header.split("\n") if line.strip("|+-=: \r")), "")


def _compact(header: str) -> str:
    """Where bars part the columns, their widths only cost tokens."""
    return PADDING.sub("", header.strip()) if "|" in header else header.rstrip("\r\n")
