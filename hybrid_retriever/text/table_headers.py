"""Finds tables, so that each part of one can carry the names of its columns."""

import re
from bisect import bisect_right
from operator import attrgetter
from typing import NamedTuple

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


class TableRows(NamedTuple):
    start: int
    end: int
    header: str


def find_tables(text: str) -> list[TableRows]:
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
