"""Shows hits: to a person, their source, ranks and best few lines; to a script, all they hold."""

import os
import re
import shutil
import sys
import textwrap
from collections.abc import Sequence
from itertools import pairwise

import typer

from hybrid_retriever.context.sources import pages_of, snippet_of
from hybrid_retriever.documents import Hit
from hybrid_retriever.search.highlighting import HEADINGS
from hybrid_retriever.text.boundaries import Span
from hybrid_retriever.text.chunking import caption
from hybrid_retriever.text.display import printable
from hybrid_retriever.text.outline import column_names, without_anchors

WIDEST = 100
INDENT = "   "
MARKED = re.compile("\x02([^\x03]*)\x03")
WRAPPED = re.compile(r"^(.{60,})\n *(?=[^\s|>*+#-])", re.MULTILINE)
RULE = re.compile(r"^[ \t]*([=\-~^*#`+])\1{2,}[ \t]*$", re.MULTILINE)  # as under a heading


def print_hits(hits: Sequence[Hit], whole: bool) -> None:
    width = min(shutil.get_terminal_size().columns, WIDEST) - len(INDENT)
    wrapper = textwrap.TextWrapper(max(width, 20), break_on_hyphens=False)

    def wrap(text: str) -> list[str]:
        return [piece for line in text.split("\n") for piece in wrapper.wrap(line)]

    for rank, hit in enumerate(hits, 1):
        name, place = citation(hit)
        legs = ", ".join(f"{leg} #{found.rank}" for leg, found in hit.legs.items())
        source = typer.style(f"{rank}. {name}", fg="cyan", bold=True)
        lines = [source + typer.style(f"  {place}  ({legs})" if place else f"  ({legs})", dim=True)]
        if not hit.id.endswith(heading := caption(hit.title, hit.headings)):
            lines += [typer.style(line, bold=True) for line in wrap(_one_line(heading))]
        shown = snippet_of(hit) if hit.snippet and not whole else hit
        lines += wrap(printable(column_names(shown.table_header)))
        text = _marked(shown, hit.matches)
        if whole:
            lines += text.splitlines()
        else:
            before, after = hit.text[: shown.start - hit.start], hit.text[shown.end - hit.start :]
            is_first = HEADINGS.fullmatch(before.rstrip() + "\n") or not before.strip()
            lines += wrap("…" * (not is_first) + _reflow(hit, text) + "…" * bool(after.strip()))
        styled = MARKED.sub(
            lambda word: typer.style(word[1], fg="yellow", bold=True), f"\n{INDENT}".join(lines)
        )
        typer.echo(styled + "\n", color=sys.stdout.isatty() and not os.environ.get("NO_COLOR"))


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


def _marked(hit: Hit, matches: list[Span]) -> str:
    """Its printable text, with control characters around the matches that lie in it."""
    edges = (at - hit.start for span in matches if hit.start <= span[0] < hit.end for at in span)
    pieces = (printable(hit.text[start:end]) for start, end in pairwise([0, *edges, None]))
    return "".join(f"\x02{piece}\x03" if n % 2 else piece for n, piece in enumerate(pieces))


def _reflow(hit: Hit, text: str) -> str:
    """Join the lines of wrapped prose, keep those of code and lists, and drop blank ones."""
    text = without_anchors(text).expandtabs(4)
    if not (hit.origin and hit.origin.format == "code"):
        text = WRAPPED.sub(r"\1 ", RULE.sub("", text))
    return "\n".join(filter(None, map(str.rstrip, text.splitlines())))


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))
