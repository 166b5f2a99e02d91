"""Reports as paragraphs and tables, shown as text in a terminal and as HTML in a notebook."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, NamedTuple

from hybrid_retriever.evaluation.metrics import Comparison, Misquote
from hybrid_retriever.plain import plain
from hybrid_retriever.text.display import printable, text_table


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


class Report(ABC):
    @abstractmethod
    def _blocks(self) -> list[str | Table]: ...

    def _json(self, *names: str) -> dict[str, Any]:
        """The fields, and the properties in `names`, as JSON's types."""
        return dict(plain(self) | {name: plain(getattr(self, name)) for name in names})

    def __repr__(self) -> str:
        return "\n\n".join(
            printable(block) if isinstance(block, str) else text_table(*block)
            for block in self._blocks()
        )

    def _repr_html_(self) -> str:
        # The classes keep MathJax from reading a query's dollar signs as a formula.
        blocks = "\n".join(map(_html, self._blocks()))
        return f'<div class="tex2jax_ignore mathjax_ignore">\n{blocks}\n</div>'


@dataclass(repr=False, kw_only=True)
class LabelledReport(Report):
    """With what a reader must know about the labels."""

    missing: Sequence[str] = ()  # relevant documents that the index lacks
    misquotes: Sequence[Misquote] = ()  # answers that are not in their documents
    model_labelled: int = 0  # queries

    def _caveats(self) -> Iterator[str]:
        if self.missing:
            yield (
                "Relevant documents that the index lacks, counted as not found: "
                f"{len(self.missing):,}, such as {self.missing[0]!r}."
            )
        if self.misquotes:
            _, document, answer = self.misquotes[0]
            yield (
                "Answers that are not in their document, and are left out of the answers' scores: "
                f"{len(self.misquotes):,}, such as {answer[:60]!r} in {document!r}."
            )
        if self.model_labelled:
            yield (
                f"Model-labelled queries: {self.model_labelled:,}. They share more words with "
                "their answers than people's do, which raises scores and favours keywords."
            )


def format_gain(test: Comparison) -> tuple[str, str]:
    """The cells for its gain and its p-value."""
    return f"{test.gain:+.4f}", "<0.001" if test.p_value < 0.001 else f"{test.p_value:.3f}"


def _html(block: str | Table) -> str:
    def tag(name: str, value: object) -> str:
        return f"<{name}>{escape(printable(str(value)))}</{name}>"

    if isinstance(block, str):
        return tag("p", block)
    lines = [("th", block.header), *(("td", row) for row in block.rows)]
    rows = ("<tr>" + "".join(tag(name, cell) for cell in row) + "</tr>" for name, row in lines)
    return "\n".join(["<table>", *rows, "</table>"])
