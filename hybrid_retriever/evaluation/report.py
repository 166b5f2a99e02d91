"""Reports as paragraphs and tables, shown as text in a terminal and as HTML in a notebook."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from hybrid_retriever.text.display import printable, text_table


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


class Report(ABC):
    @abstractmethod
    def _blocks(self) -> list[str | Table]: ...

    def __repr__(self) -> str:
        return "\n\n".join(
            printable(block) if isinstance(block, str) else text_table(*block)
            for block in self._blocks()
        )

    def _repr_html_(self) -> str:
        # The classes keep MathJax from reading a query's dollar signs as a formula.
        blocks = "\n".join(map(_html, self._blocks()))
        return f'<div class="tex2jax_ignore mathjax_ignore">\n{blocks}\n</div>'


def p_text(p_value: float) -> str:
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


def _html(block: str | Table) -> str:
    def tag(name: str, value: object) -> str:
        return f"<{name}>{escape(printable(str(value)))}</{name}>"

    if isinstance(block, str):
        return tag("p", block)
    lines = [("th", block.header), *(("td", row) for row in block.rows)]
    rows = ("<tr>" + "".join(tag(name, cell) for cell in row) + "</tr>" for name, row in lines)
    return "\n".join(["<table>", *rows, "</table>"])
