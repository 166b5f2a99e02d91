"""Shows hits: to a person, their source, ranks and best few lines; to a script, all they hold."""

import os
import re
import shutil
import sys
import textwrap
from collections.abc import Sequence

import typer

from hybrid_retriever.context.sources import pages_of
from hybrid_retriever.documents import Hit
from hybrid_retriever.sparse.query import parse_query
from hybrid_retriever.text.analyzers import Analyzer
from hybrid_retriever.text.chunking import caption
from hybrid_retriever.text.display import printable
from hybrid_retriever.text.outline import column_names, without_anchors

EXCERPT_CHARACTERS = 280
SLACK = 20  # characters, to reach the end of a word
WIDEST = 100
INDENT = "   "
WORD = re.compile(r"\S+")
CORE = re.compile(r"\w(?:.*\w)?")  # a word without the punctuation around it
WRAPPED = re.compile(r"^(.{60,})\n *(?=[^\s|>*+#-])", re.MULTILINE)
RULE = re.compile(r"^[ \t]*([=\-~^*#`+])\1{2,}[ \t]*$", re.MULTILINE)  # as under a heading


class HitPrinter:
    def __init__(self, analyzer: Analyzer, query: str, whole: bool) -> None:
        parsed = parse_query(analyzer, query)
        self._terms = {term for term, n in zip(parsed.labels, parsed.counts, strict=True) if n}
        self._analyzer = analyzer
        self._whole = whole
        self._width = min(shutil.get_terminal_size().columns, WIDEST) - len(INDENT)
        self._has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")

    def print(self, hits: Sequence[Hit]) -> None:
        for rank, hit in enumerate(hits, 1):
            name, place = citation(hit)
            legs = ", ".join(f"{leg} #{found.rank}" for leg, found in hit.legs.items())
            source = typer.style(f"{rank}. {name}", fg="cyan", bold=True)
            lines = [
                source + typer.style(f"  {place}  ({legs})" if place else f"  ({legs})", dim=True)
            ]
            if not hit.id.endswith(heading := caption(hit.title, hit.headings)):
                lines += [typer.style(line, bold=True) for line in self._wrap(_one_line(heading))]
            lines += self._wrap(printable(column_names(hit.table_header)))
            if self._whole:
                lines += map(self._highlight, printable(hit.text).splitlines())
            else:
                lines += map(self._highlight, self._wrap(self._excerpt(hit)))
            typer.echo(f"\n{INDENT}".join(lines) + "\n", color=self._has_colour)

    def _excerpt(self, hit: Hit) -> str:
        """The stretch with the most different terms of the query; among equals, the first."""
        text = _reflow(hit)
        above = re.escape(hit.headings[-1] if hit.headings else hit.title)
        text = re.sub(rf"\A#* *{above}\n", "", text)  # the heading is shown already
        found = [(m.start(), terms) for m in WORD.finditer(text) if (terms := self._found(m[0]))]

        def variety(start: int) -> int:
            shown = range(start, start + EXCERPT_CHARACTERS - SLACK)
            return len({term for at, terms in found if at in shown for term in terms})

        last = max(0, len(text) - EXCERPT_CHARACTERS)
        starts = [min(last, max(0, at - EXCERPT_CHARACTERS // 5)) for at, _ in found[:200]]
        start = max([0, *starts], key=variety)
        start = text.rfind(" ", max(0, start - SLACK), start) + 1 or start
        end = start + EXCERPT_CHARACTERS
        end = len(text) if end + SLACK >= len(text) else max(end, text.find(" ", end, end + SLACK))
        return "…" * (start > 0) + text[start:end].strip() + "…" * (end < len(text))

    def _found(self, word: str) -> set[str]:
        chunks = self._analyzer.chunks(word)
        return {term for chunk in chunks for term, _ in self._analyzer.terms(chunk)} & self._terms

    def _highlight(self, line: str) -> str:
        def mark(word: re.Match[str]) -> str:
            terms = self._found(word[0])
            # Where no spaces part the words, the terms themselves are marked.
            inner = [term for term in terms if len(term) <= 2 and not term.isascii()]
            pattern = re.compile("|".join(map(re.escape, inner))) if inner else CORE
            return pattern.sub(_marked, word[0]) if terms else word[0]

        return WORD.sub(mark, line)

    def _wrap(self, text: str) -> list[str]:
        wrapper = textwrap.TextWrapper(max(self._width, 20), break_on_hyphens=False)
        return [piece for line in text.split("\n") for piece in wrapper.wrap(line)]


def citation(hit: Hit) -> tuple[str, str]:
    """A hit's id, or its link where that says the same and more; then the rest of its place."""
    link, file = hit.link or "", hit.metadata.get("source")
    if hit.anchor:
        place = "lines {}-{}".format(*hit.lines) if hit.lines else ""
    else:
        place = "" if hit.lines else pages_of(hit) or f"{hit.start}-{hit.end}"
    if link.partition("#")[0] == hit.id:
        return link, place
    where = link or (f"{_one_line(file):.{WIDEST}}" if isinstance(file, str) else "")
    if not hit.id.startswith(where):
        place = f"in {where}  {place}".rstrip()
    return _one_line(hit.id), place


def _reflow(hit: Hit) -> str:
    """Join the lines of wrapped prose, keep those of code and lists, and drop blank ones."""
    text = printable(without_anchors(hit.text)).expandtabs(4)
    if not (hit.origin and hit.origin.format == "code"):
        text = WRAPPED.sub(r"\1 ", RULE.sub("", text))
    return "\n".join(filter(None, map(str.rstrip, text.splitlines())))


def _marked(match: re.Match[str]) -> str:
    return typer.style(match[0], fg="yellow", bold=True)


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))
