"""Shows users' text as text: control characters cannot reach a terminal."""

import re
from collections.abc import Iterable, Sequence

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """`text` with control and direction characters spelled out. Tabs and line ends stay."""
    text = text.replace("\r\n", "\n").replace("\f", "\n")  # a page's end is a line's too
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def text_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def cell(value: object) -> str:
        text = f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)
        return printable(" ".join(text.split()))

    lines = [[name.replace("_", " ") for name in header], *([*map(cell, row)] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
